"""A real Dask cluster on this machine's loopback."""

import os
import signal

import pytest

from datamodules import DataError
from datamodules.cache.executors import building_on
from recipes.command_line.cli import run
from tests.cache.elsewhere import entries_in
from tests.cache.test_builder import build_entry
from tests.promises.cases.image_folder import ImageFolder

distributed = pytest.importorskip("distributed")
LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None, "n_workers": 2}


def prepare(case, cache_dir, *more):
    data = "--data=datamodules.ImageFolderDataModule", f"--data.root={case.make().root}"
    return ["datamodules", "prepare", *data, f"--data.cache_dir={cache_dir}", *more]


def test_the_command_builds_the_cache_of_one_process(tmp_path, monkeypatch, capsys):
    (case := ImageFolder(tmp_path / "images")).folder.mkdir()
    case.write()
    monkeypatch.setattr("sys.argv", prepare(case, tmp_path / "alone"))
    run()
    alone = capsys.readouterr().out
    with distributed.LocalCluster(processes=False, **LOOPBACK) as cluster:
        address = cluster.scheduler_address
        monkeypatch.setattr("sys.argv", prepare(case, tmp_path / "shared", f"--cluster={address}"))
        run()
        assert sum(worker.state.executed_count for worker in cluster.workers.values()) > 2
    assert capsys.readouterr().out == alone
    assert entries_in(tmp_path / "shared") == entries_in(tmp_path / "alone")


def test_a_killed_worker_costs_nothing_but_time(tmp_path):
    numbers, killed = [5, 3, 6, 1, 2, 7], tmp_path / "killed"

    def work(inbox, number):  # It is sent by value, so the workers need not import this module.
        import numpy as np

        from datamodules.cache import UnitResult, write_blobs

        pack = write_blobs(inbox, [bytes([number]) * 1000])
        if number == 6 and killed.exists():
            killed.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return UnitResult({"values.npy": np.full(number, number)}, [number], pack)

    alone = build_entry(tmp_path / "alone", numbers, work)
    killed.touch()
    with (
        distributed.LocalCluster(threads_per_worker=1, **LOOPBACK) as cluster,
        distributed.Client(cluster) as client,
    ):
        with pytest.raises(DataError, match="get_executor"), building_on(client, 4):
            pass
        with building_on(client.get_executor(pure=False), 4):
            entry = build_entry(tmp_path / "shared", numbers, work)
    assert not killed.exists() and entry.key == alone.key
