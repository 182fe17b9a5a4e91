import sys

import pytest
import torch
import yaml
from torch.utils.data import TensorDataset

from datamodules import DatasetDataModule
from datamodules.loading import machine
from datamodules.loading.settings import PREFETCH_BUDGET_BYTES, WorkerSettings
from datamodules.loading.source import Source
from datamodules.loading.threads import map_on_threads
from datamodules.tuning import search
from datamodules.tuning.search import Setting, Trial
from recipes.command import main
from tests import cifar_files
from tests.training import Toy


@pytest.fixture
def machine_of_eight(monkeypatch):
    """Trials that take no time, on a made-up machine where threads scale up to four."""

    def run(trial, datamodule, seconds):
        kind, workers, prefetch = vars(trial.setting).values()
        rate = 100 * (min(workers, 4) or 1) * (0.5 if kind == "process" else 1)
        trial.rates.append(rate * (0.8 if prefetch == 1 else 1))

    monkeypatch.setattr(Trial, "run", run)
    monkeypatch.setattr(search, "usable_cores", lambda ranks: 8)


def data():
    return DatasetDataModule(TensorDataset(torch.rand(2000, 3)))


class Cramped(Toy):
    def on_train_batch_start(self, batch, batch_idx):
        if len(batch[0]) > 100:
            raise RuntimeError("CUDA out of memory. Tried to allocate too much.")


def test_tuning_adopts_and_writes_the_cheapest_of_the_fastest(machine_of_eight, tmp_path, capsys):
    tuned = data()
    assert tuned.tune(out=tmp_path / "tuned.yaml").best == Setting("thread", 4)
    assert (tuned.worker_type, tuned.num_workers) == ("thread", 4)
    assert (
        yaml.safe_load((tmp_path / "tuned.yaml").read_text())["data"]["init_args"]["num_workers"]
        == 4
    )
    assert "memory" in capsys.readouterr().out


def test_a_slow_model_gets_the_cheapest_setting_that_feeds_it(machine_of_eight, monkeypatch):
    monkeypatch.setattr(search, "largest_batch", lambda *_: (64, 120.0, "cpu"))
    assert data().tune(Toy(None), out=None).settings == {
        "worker_type": "thread",
        "num_workers": 2,
        "prefetch_factor": 2,
        "batch_size": 64,
    }


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_largest_batch_that_fits_is_found_and_the_model_is_unchanged(
    machine_of_eight, accelerator
):
    model, tuned = Cramped(lambda batch: batch[0], one_cycle=False), data()
    before = model.weights()
    assert tuned.tune(model, out=None, seconds=600, accelerator=accelerator).batch_size == 64
    assert tuned.batch_size == 64 and model.weights().cpu().equal(before)


def test_tuning_finishes_no_fit_and_puts_back_weights_that_thaw_late(machine_of_eight):
    class Thawing(Toy):
        def on_train_epoch_start(self):
            next(self.parameters()).requires_grad_(self.current_epoch > 1)

        def on_fit_end(self):
            raise AssertionError("This is where a model exports itself.")

    model = Thawing(lambda batch: batch[0], one_cycle=False)
    before, small = model.weights(), DatasetDataModule(TensorDataset(torch.rand(40, 3)))
    small.drop_last = True
    assert small.tune(model, out=None, seconds=600, accelerator="cpu").batch_size == 32
    assert model.weights().equal(before)


@pytest.mark.parametrize("model", [[], ["--model=ImageClassifier", "--effective_batch_size=12"]])
def test_the_command_writes_a_config_that_fit_takes(tmp_path, monkeypatch, model):
    cifar_files.write_python(tmp_path / "data", *cifar_files.made_up())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["datamodules"])
    source = ["--data=CIFAR10DataModule", "--data.download=false"]
    main(["tune", *source, *model, "--seconds=1"])
    tuned = yaml.safe_load((tmp_path / "tuned.yaml").read_text())["data"]["init_args"]
    assert 12 % tuned["batch_size"] == 0 if model else "batch_size" not in tuned
    main(
        ["fit", *source, "--model=ImageClassifier", "--trainer.max_steps=1", "--config=tuned.yaml"]
    )
    used = yaml.safe_load(next(tmp_path.rglob("config.yaml")).read_text())["data"]["init_args"]
    assert tuned.items() <= used.items() and used["download"] is False


@pytest.mark.parametrize(
    ("allowed", "quota", "ranks", "expected"),
    [
        (64, "max 100000", 8, 8),
        (64, "400000 100000", 2, 2),
        (8, "max 100000", 8, 8),
        (16, "50000 100000", 1, 1),
    ],
)
def test_cores_follow_affinity_quota_and_ranks(
    tmp_path, monkeypatch, allowed, quota, ranks, expected
):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(allowed), raising=False)
    assert machine.usable_cores(ranks) == expected


def test_prefetching_keeps_to_its_memory_budget_and_a_cpu_pins_nothing(monkeypatch):
    class Huge(Source):
        row_bytes, work, read = 3 << 20, "native", None

    monkeypatch.setattr("datamodules.loading.settings.usable_cores", lambda ranks: 64)
    chosen = WorkerSettings().settle(Huge(), 128, 1000, torch.device("cpu"))
    assert (
        0 < chosen.workers * chosen.prefetch_factor * 128 * Huge.row_bytes <= PREFETCH_BUDGET_BYTES
    )
    assert not chosen.pin


def test_worker_threads_use_one_core_and_the_model_keeps_all():
    torch.set_num_threads(2)
    try:
        assert set(map_on_threads(lambda _: torch.get_num_threads(), range(4), 2, 2)) == {1}
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
