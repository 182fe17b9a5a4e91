import gc
import multiprocessing
import os
import sys
import threading
from functools import partial

import pytest
import torch

from datamodules import DataError, DatasetDataModule
from datamodules.loading import processes

# torch raises this from a signal handler, so it can surface on any line.
NEWS = "DataLoader worker is killed by signal"


def loader(**options):
    options |= {"batch_size": 2, "num_workers": 2, "worker_type": "process", "val_split": 0}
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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_lambda_works_where_python_defaults_to_forkserver(monkeypatch):
    methods = ["forkserver", "fork", "spawn"]
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: methods)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: "forkserver")
    assert sum(loader(collate_fn=lambda samples: len(samples))) == 8


@pytest.mark.parametrize("collate_fn", [lambda samples: samples, partial(max, threading.Lock())])
def test_what_cannot_reach_a_spawned_worker_is_explained(collate_fn, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: "spawn")
    with pytest.raises(DataError, match="'spawn'.*must pickle: .*(lambda|lock).*num_workers=0"):
        list(loader(collate_fn=collate_fn))


def test_a_worker_never_collects_and_so_copies_what_it_inherited():
    inherited = [[]]

    def is_collected(_):
        return any(found is inherited for found in gc.get_objects())

    assert is_collected(None) and list(loader(collate_fn=is_collected)) == [False] * 4
