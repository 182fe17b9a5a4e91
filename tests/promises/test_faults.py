"""Each fault ends in the right batches or in one clear error, and the source stays as it was."""

import multiprocessing
import os
import random
import re
import signal
import sys
from itertools import count

import pytest

from datamodules import DataError
from tests.promises.case import all_cases
from tests.promises.test_data import epoch, files_in
from tests.training import as_bytes

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@pytest.fixture(scope="session")
def fresh():
    """Starts clean processes quickly, from a server that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    libraries = [
        "augment.kernels.jit",
        "numba.np.arrayobj",
        "pi_heif",
        "simplejpeg",
        "pandas",
    ]
    context.set_forkserver_preload(
        [__name__, *libraries, *(kind.__module__ for kind in all_cases())]
    )
    return context


@pytest.fixture
def expected(case):
    source = files_in(case.folder)
    yield epoch(case.make(batch_size=8))
    assert files_in(case.folder) == source


def outcome(fresh, target, *arguments):
    process = fresh.Process(target=target, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def prepare_until_killed(case, cache_dir, fatal_call, calls):
    """Time is counted in our own calls, so that the moments are the same on any machine."""
    data, counter = case.make(cache_dir=cache_dir), count(1)

    def watch(frame, event, _):
        if event == "c_return" and frame.f_globals.get("__name__", "").startswith("datamodules"):
            calls.value = next(counter)
            if calls.value == fatal_call:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    data.prepare_data()
    sys.setprofile(None)


def test_a_kill_at_random_moments_of_preparing(case, expected, fresh, tmp_path):
    if not case.caches:
        pytest.skip("has no cache")
    calls = fresh.RawValue("q")
    assert outcome(fresh, prepare_until_killed, case, tmp_path / "whole", -1, calls) == 0
    for moment in random.Random(0).sample(range(1, calls.value), 6):
        cache_dir = tmp_path / str(moment)
        assert outcome(fresh, prepare_until_killed, case, cache_dir, moment, calls) in (-9, 0)
        assert epoch(case.make(batch_size=8, cache_dir=cache_dir)) == expected


def prepare_on_a_full_disk(case, cache_dir):
    import resource

    case.make(cache_dir=cache_dir / "warm-up").prepare_data()
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, 150))
    with pytest.raises(DataError, match="is full"):
        case.make(cache_dir=cache_dir).prepare_data()


def test_a_full_disk(case, expected, fresh, tmp_path):
    if not case.caches:
        pytest.skip("has no cache")
    assert outcome(fresh, prepare_on_a_full_disk, case, tmp_path) == 0
    assert epoch(case.make(batch_size=8, cache_dir=tmp_path)) == expected


def prepare_together(case, cache_dir, barrier, expected):
    data = case.make(batch_size=8, cache_dir=cache_dir)
    barrier.wait()
    assert epoch(data) == expected


def test_four_processes_preparing_at_once(case, expected, fresh, tmp_path):
    arguments = (case, tmp_path, fresh.Barrier(4), expected)
    processes = [fresh.Process(target=prepare_together, args=arguments) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4


def test_a_killed_worker(case):
    data, seen = case.make(batch_size=2, num_workers=2, worker_type="process"), []
    try:
        for batch in data.train_dataloader():
            seen.append(as_bytes(batch))
            if len(seen) == 2:
                multiprocessing.active_children()[0].kill()
    except RuntimeError as error:
        assert re.search("worker.*(killed|exited)", str(error))
    else:  # It had already done its share.
        assert len(seen) == len(data.train_dataloader())
    assert not multiprocessing.active_children()
    assert seen == epoch(case.make(batch_size=2))[: len(seen)]


def test_spawned_workers(case, expected, fresh):
    """Both methods pickle all that a worker needs. Only "spawn" spends seconds on its imports."""
    before = multiprocessing.get_start_method()
    method = "spawn" if type(case).__name__ in ("ImageFolder", "Chat") else fresh.get_start_method()
    multiprocessing.set_start_method(method, force=True)
    data = case.make(batch_size=8, num_workers=1, worker_type="process")
    try:
        assert epoch(data) == expected
    finally:
        multiprocessing.set_start_method(before, force=True)
        data.teardown()
