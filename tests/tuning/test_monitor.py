"""Time is made up here, so nothing depends on the machine. benchmarks/tuning.py uses real time."""

import csv
import io

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import SimpleProfiler
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset

from datamodules import DatasetDataModule, DataWaitMonitor
from tests.training import Toy, quiet_trainer


class Clock:
    wall = busy = 0.0

    def perf_counter(self):
        self.work(1e-6)
        return self.wall

    def work(self, seconds):
        self.wall, self.busy = self.wall + seconds, self.busy + seconds

    def sleep(self, seconds):
        self.wall += seconds


clock = Clock()


@pytest.fixture(autouse=True)
def _made_up_time(monkeypatch):
    monkeypatch.setattr("datamodules.tuning.monitor.time", clock)
    monkeypatch.setattr("datamodules.tuning.monitor._busy_seconds", lambda: clock.busy)


def heavy(sample):
    clock.work(0.01)
    return sample


class SlowFile(io.BytesIO):
    def read(self, size=-1):
        clock.work(0.01)
        return super().read(size)


class Planted(Dataset):
    def __init__(self, cause):
        self.cause, self.transform = cause, heavy if cause == "transform" else None
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG")
        self.jpeg = file.getvalue()

    def __len__(self):
        return 60

    def __getitem__(self, row):
        clock.work(0.01 if self.cause == "reading" else 0.002)
        if self.cause == "disk":
            clock.sleep(0.01)
        if self.cause == "decoding":
            Image.open(SlowFile(self.jpeg)).load()
        return self.transform(torch.ones(3)) if self.transform else torch.ones(3)


class Late(list):
    """A worker has a clock of its own, so its batches make the main one wait as they arrive."""

    def __init__(self, samples):
        super().__init__([torch.stack(samples)])

    def __reduce__(self):
        return arrive, (self[0],)


def arrive(x):
    clock.sleep(0.04)
    return [x]


class SlowTransfer(Toy):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        clock.sleep(0.02)
        return batch


class SlowModel(Toy):
    def on_before_backward(self, loss):
        clock.work(0.2)

    def on_validation_start(self):
        clock.work(1)


def fit(data, model_class=Toy, **options):
    monitor = DataWaitMonitor(patience=0)
    model = model_class(lambda batch: batch[0] if isinstance(batch, tuple | list) else batch)
    quiet_trainer(max_steps=12, callbacks=[monitor], **options).fit(model, data)
    return monitor


@pytest.mark.parametrize("cause", ["disk", "decoding", "transform", "reading"])
@pytest.mark.parametrize("make", [DataLoader, DatasetDataModule])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_planted_cause_is_named_once(cause, make, num_workers):
    options = {"num_workers": 1, "collate_fn": Late} if num_workers else {"num_workers": 0}
    with pytest.warns(UserWarning, match="waits for data") as said:
        monitor = fit(make(Planted(cause), batch_size=4, **options), limit_val_batches=0)
    assert monitor.cause == cause
    assert sum("waits for data" in str(warning.message) for warning in said) == 1


def test_the_users_profiler_sees_every_fetch_and_is_the_trainers_again():
    profiler, monitor = SimpleProfiler(), DataWaitMonitor()
    trainer = quiet_trainer(
        max_steps=3, callbacks=[monitor], profiler=profiler, limit_val_batches=0
    )
    trainer.fit(Toy(lambda batch: batch), DataLoader(torch.ones(60, 3), 4))
    fetches = profiler.recorded_durations["[_TrainingEpochLoop].train_dataloader_next"]
    assert trainer.profiler is profiler and len(fetches) == 3 and monitor.share > 0


def test_a_slow_transfer_is_named():
    with pytest.warns(UserWarning, match="pin_memory"):
        fit(DataLoader(torch.ones(60, 3), 4), SlowTransfer, limit_val_batches=0)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fed_model_gets_its_share_logged_and_no_advice(tmp_path, accelerator):
    data = DatasetDataModule(TensorDataset(torch.ones(60, 3)), batch_size=4)
    options = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 4, "val_check_interval": 4}
    monitor = fit(data, SlowModel, accelerator=accelerator, devices=1, **options)
    assert not monitor.cause and monitor.share > 0
    assert "data_wait" in next(tmp_path.rglob("metrics.csv")).read_text()


@pytest.mark.parametrize(("on_step", "steps"), [(True, [1, 3, 5, 7, 9, 11]), (False, [3, 7, 11])])
def test_the_share_joins_the_models_own_rows_in_step_order(tmp_path, on_step, steps):
    class Logs(SlowModel):
        def on_before_backward(self, loss):
            super().on_before_backward(loss)
            self.log("loss", 1.0, on_step=on_step, on_epoch=not on_step, batch_size=1)

    options = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 2, "limit_val_batches": 0}
    fit(DataLoader(torch.ones(48, 3), 4), Logs, accumulate_grad_batches=3, max_epochs=3, **options)
    rows = list(csv.DictReader(io.StringIO(next(tmp_path.rglob("metrics.csv")).read_text())))
    assert [int(row["step"]) for row in rows] == steps
    assert all(row["loss"] and row["data_wait"] for row in rows)
