"""torch reports a worker's death from a signal handler, so the error can surface on any line."""

import multiprocessing
import os

import pytest
import torch

from datamodules import DatasetDataModule
from datamodules.loading import processes

NEWS = "DataLoader worker is killed by signal"


def loader():
    options = {"batch_size": 2, "num_workers": 2, "worker_type": "process", "val_split": 0}
    return DatasetDataModule(list(torch.arange(8.0)), **options).train_dataloader()


def test_no_worker_stays_listed_when_the_news_comes_as_another_is_reaped(monkeypatch):
    waitpid = os.waitpid

    def interrupted(pid, flags):
        reaped, status = waitpid(pid, flags)
        if reaped:
            monkeypatch.undo()
            raise RuntimeError(NEWS)
        return reaped, status

    batches = iter(loader())
    next(batches)
    monkeypatch.setattr(os, "waitpid", interrupted)
    with pytest.raises(RuntimeError, match=NEWS):
        list(batches)
    assert not multiprocessing.active_children()


def test_no_worker_lives_on_when_the_news_follows_a_broken_connection(monkeypatch):
    def broken(*_):
        raise ConnectionResetError

    def interrupted(_):
        monkeypatch.undo()
        raise RuntimeError(NEWS)

    monkeypatch.setattr(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", broken)
    monkeypatch.setattr(processes, "_end_workers", interrupted)
    with pytest.raises(RuntimeError, match=NEWS) as kept_with_its_traceback:  # noqa: F841
        list(loader())
    assert not multiprocessing.active_children()
