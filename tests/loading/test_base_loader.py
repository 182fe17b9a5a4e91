import subprocess
import sys
from itertools import islice

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from datamodules import DatasetDataModule
from tests.training import SaveAt, Toy, quiet_trainer

UNFINISHED = """
import sys, numpy as np
from datamodules import MemmapDataModule

np.save(sys.argv[1], np.zeros((1000, 8), "f4"))
passes = []
for kind in ("process", "thread"):
    data = MemmapDataModule(sys.argv[1], batch_size=2, num_workers=2, worker_type=kind)
    passes.append(iter(data.train_dataloader()))
print([len(next(batches)) for batches in passes])
"""


def test_a_script_may_end_in_the_middle_of_a_pass_without_a_traceback(tmp_path):
    command = [sys.executable, "-c", UNFINISHED, tmp_path / "x.npy"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ended.stdout == "[2, 2]\n" and "Traceback" not in ended.stderr


class Shuffled(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(12))


def data(train=None):
    train = list(range(12)) if train is None else train
    return DatasetDataModule(train, batch_size=4, val_split=0, num_workers=0)


def order(batches):
    return torch.cat(list(batches)).tolist()


@pytest.mark.parametrize("train", [None, Shuffled()], ids=["indexed", "stream"])
def test_a_new_loader_goes_on_after_the_last_finished_pass(train):
    loader, datamodule = data(train).train_dataloader(), data(train)
    expected = [order(loader) for _ in range(4)]
    assert expected[0] != expected[1]
    for epoch in range(3):
        next(iter(datamodule.train_dataloader()))
        assert order(datamodule.train_dataloader()) == expected[epoch]
    chosen = datamodule.train_dataloader()
    chosen.set_epoch(0)
    assert [order(chosen), order(datamodule.train_dataloader())] == expected[:2]


def test_a_pass_is_finished_once_its_last_batch_is_taken():
    datamodule = data()
    list(islice(datamodule.train_dataloader(), 3))
    assert datamodule.train_dataloader().state_dict() == {"epoch": 1, "step": 0}


@pytest.mark.parametrize("train", [list(range(12)), Shuffled()], ids=["indexed", "stream"])
def test_each_cycle_of_a_combined_loader_has_an_order_of_its_own(train, tmp_path):
    class Combined(DatasetDataModule):
        def train_dataloader(self):
            longer = DataLoader(range(9))
            return CombinedLoader([super().train_dataloader(), longer], "max_size_cycle")

    class Model(Toy):
        def __init__(self):
            super().__init__(lambda batch: torch.ones(2, 3), one_cycle=False)
            self.batches = []

        def on_train_batch_start(self, batch, batch_idx):
            self.batches.append(batch[0])

    def fit(checkpoint=None, **options):
        model, datamodule = Model(), Combined(train, batch_size=4, val_split=0, num_workers=0)
        quiet_trainer(max_epochs=2, **options).fit(model, datamodule, ckpt_path=checkpoint)
        return order(model.batches)

    saver = SaveAt(tmp_path)
    seen = fit(callbacks=[saver])
    cycles = [tuple(seen[start : start + 12]) for start in range(0, 72, 12)]
    assert len(set(cycles)) == 6 and all(sorted(cycle) == list(range(12)) for cycle in cycles)
    if isinstance(train, list):
        for path, behind in saver.saved[2:4]:
            assert fit(path) == seen[4 * behind :]
