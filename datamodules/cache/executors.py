"""Builds units on a `concurrent.futures.Executor`, whose workers may be on other machines.

The function that builds a unit can be large: it may hold a tokenizer, or the names of all images.
So it is pickled once, and each worker asks for it and keeps it. It never lies in a file, since it
may hold credentials. A worker that sees the draft's inbox writes its packs there. Those of any
other travel with its results.
"""

import os
import pickle
import socket
import threading
import warnings
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import cloudpickle

from datamodules.cache.checksums import DamagedCacheError
from datamodules.cache.units import UnitResult, Work
from datamodules.errors import DataError

TASKS_IN_FLIGHT = 64
_LACKS_THE_WORK, _LACKS_A_FILE = "work", "file"  # Why a worker could not begin a task.

_CHOSEN: ContextVar[tuple[Executor, int] | None] = ContextVar("executor", default=None)
_loading = threading.Lock()


class ExecutorError(DataError):
    """The workers failed, and not the data. What they have built is kept for the next try."""


@contextmanager
def building_on(executor: Executor | None, tasks_in_flight: int) -> Iterator[None]:
    """Every cache entry that is built within the block has its units built on `executor`."""
    is_dask_client = hasattr(executor, "get_executor")
    if executor is not None and (is_dask_client or not hasattr(executor, "submit")):
        raise DataError(
            "executor must be a concurrent.futures.Executor, such as a Dask client's "
            f"get_executor(), not {executor!r}."
        )
    token = _CHOSEN.set(None if executor is None else (executor, tasks_in_flight))
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def has_executor() -> bool:
    return _CHOSEN.get() is not None


def map_on_executor(
    work: Work, tasks: Iterator[Any], inbox: Path, is_thread_safe: bool
) -> Generator[UnitResult, None, None]:
    """Yields `work(task)` for each task, in order, from the executor of `building_on`."""
    chosen = _CHOSEN.get()
    assert chosen is not None
    executor, tasks_in_flight = chosen
    build_unit = partial(_build_unit, inbox, os.getcwd(), is_thread_safe)
    pickled_work, numbered, due = _pickled(work), enumerate(tasks), 0
    running: dict[Future[Any], tuple[int, Any]] = {}
    finished: dict[int, UnitResult] = {}

    def submit(number: int, task: Any, attached: bytes | None = None) -> None:
        with _failures_explained():
            running[executor.submit(build_unit, _pickled(task), attached)] = number, task

    try:
        while True:
            for number, task in islice(numbered, tasks_in_flight - len(running) - len(finished)):
                submit(number, task)
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                number, task = running.pop(future)
                with _failures_explained():
                    result = future.result()
                if result == _LACKS_THE_WORK:
                    submit(number, task, pickled_work)
                elif result == _LACKS_A_FILE:
                    warnings.warn(
                        "A worker cannot open the cache's files, which this step reads, so this "
                        "machine builds its units. Put cache_dir on a disk that all of them see.",
                        stacklevel=1,
                    )
                    finished[number] = work(task)
                else:  # While a result waits for its turn, its pack should not take up memory.
                    finished[number] = replace(result, blobs=result.blobs and result.blobs.saved())
            while due in finished:
                yield finished.pop(due)
                due += 1
    finally:
        for future in running:
            future.cancel()


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        raise ExecutorError(
            f"The executor failed while it built the cache ({type(error).__name__}: {error}). "
            "Check that its workers are running, and have enough memory, the same packages and "
            "the data. Then prepare again: what is finished is kept."
        ) from error


def _pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise DataError(
            f"The data or an argument cannot be sent to the executor's workers ({error}). Make it "
            "picklable, or prepare without an executor."
        ) from error


@lru_cache(maxsize=2)
def _kept_work(inbox: Path) -> dict[int | None, Work]:
    """On a worker, the function of a build for each thread, or under None that for all."""
    return {}


def _build_unit(
    inbox: Path, working_folder: str, is_thread_safe: bool, task: bytes, work: bytes | None
) -> UnitResult | str:
    """Runs on a worker."""
    with suppress(OSError):  # Relative paths must name the same files as they do for the caller.
        os.chdir(working_folder)
    with _loading:
        kept, thread = _kept_work(inbox), None if is_thread_safe else threading.get_ident()
        if thread not in kept:
            if work is None:
                return _LACKS_THE_WORK
            try:
                kept[thread] = pickle.loads(work)
            except (OSError, DamagedCacheError):
                return _LACKS_A_FILE
    try:
        return kept[thread](pickle.loads(task))
    except DataError as error:
        where = f"(This was on a worker on {socket.gethostname()}, which must see the same data.)"
        error.args = (f"{error} {where}",)
        raise
