import io
import time

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset

from datamodules import DatasetDataModule, DataWaitMonitor
from datamodules.tuning import causes
from tests.training import Toy, quiet_trainer


def heavy(sample):
    for _ in range(200_000):
        pass
    return sample


class Planted(Dataset):
    def __init__(self, cause):
        self.cause, self.transform = cause, heavy if cause == "transform" else None
        noise = np.random.default_rng(0).integers(256, size=(700, 700, 3), dtype=np.uint8)
        Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
        self.jpeg = file.getvalue()

    def __len__(self):
        return 60

    def __getitem__(self, row):
        if self.cause == "disk":
            time.sleep(0.005)
        if self.cause == "decoding":
            Image.open(io.BytesIO(self.jpeg)).load()
        return self.transform(torch.ones(3)) if self.transform else torch.ones(3)


class SlowTransfer(Toy):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        time.sleep(0.02)
        return batch


class SlowModel(Toy):
    def on_before_backward(self, loss):
        time.sleep(0.02)

    def on_validation_start(self):
        time.sleep(0.1)


def fit(data, model_class=Toy, **options):
    monitor = DataWaitMonitor(patience=0)
    model = model_class(lambda batch: batch[0] if isinstance(batch, tuple | list) else batch)
    quiet_trainer(max_steps=12, callbacks=[monitor], **options).fit(model, data)
    return monitor


@pytest.mark.parametrize("cause", ["disk", "decoding", "transform"])
@pytest.mark.parametrize("make", [DataLoader, DatasetDataModule])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_planted_cause_is_named_once(monkeypatch, cause, make, num_workers):
    monkeypatch.setattr(causes, "PROBE_SECONDS", 0.2)
    with pytest.warns(UserWarning, match="waits for data") as said:
        monitor = fit(
            make(Planted(cause), batch_size=4, num_workers=num_workers), limit_val_batches=0
        )
    assert monitor.cause == cause
    assert sum("waits for data" in str(warning.message) for warning in said) == 1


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
