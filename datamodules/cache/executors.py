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
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import Any

import cloudpickle

from datamodules.cache.checksums import DamagedCacheError
from datamodules.cache.units import UnitResult, Work
from datamodules.errors import DataError

TASKS_IN_FLIGHT = 64
_MOST_KEPT_BUILDS = 2

_CHOSEN: ContextVar[tuple[Executor, int] | None] = ContextVar("executor", default=None)
# On a worker: by the inbox of a build, the function for each thread, or under None that for all.
_kept: dict[Path, dict[int | None, Work]] = {}
_kept_lock = threading.Lock()


@contextmanager
def building_on(executor: Executor | None, tasks_in_flight: int) -> Iterator[None]:
    """Every cache entry that is built within the block has its units built on `executor`."""
    if executor is not None and not callable(getattr(executor, "submit", None)):
        raise DataError(f"executor must be a concurrent.futures.Executor, not {executor!r}.")
    if hasattr(executor, "get_executor"):
        raise DataError("executor is a Dask client. Pass client.get_executor() in its place.")
    token = _CHOSEN.set(None if executor is None else (executor, tasks_in_flight))
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def chosen_executor() -> tuple[Executor, int] | None:
    """What `building_on` was given."""
    return _CHOSEN.get()


class _Lacks(Enum):
    """Why a worker could not begin a task."""

    THE_WORK = auto()
    A_FILE = auto()


@dataclass(frozen=True)
class _Job:
    """What a worker is told with each task."""

    inbox: Path
    working_folder: str
    is_thread_safe: bool


def map_on_executor(
    executor: Executor,
    tasks_in_flight: int,
    inbox: Path,
    is_thread_safe: bool,
    work: Work,
    tasks: Iterator[Any],
) -> Generator[UnitResult, None, None]:
    """Yields `work(task)` for each task, in order."""
    job, pickled_work = _Job(inbox, os.getcwd(), is_thread_safe), _pickled(work)
    order: deque[int] = deque()
    running: dict[Future[Any], tuple[int, Any]] = {}
    finished: dict[int, UnitResult] = {}
    numbered = enumerate(tasks)

    def submit(number: int, task: Any, attached: bytes | None = None) -> None:
        with _failures_explained():
            running[executor.submit(_build_unit, job, _pickled(task), attached)] = number, task

    try:
        while True:
            for number, task in islice(numbered, tasks_in_flight - len(order)):
                order.append(number)
                submit(number, task)
            if not order:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                number, task = running.pop(future)
                with _failures_explained():
                    result = future.result()
                if result is _Lacks.THE_WORK:
                    submit(number, task, pickled_work)
                elif result is _Lacks.A_FILE:
                    warnings.warn(
                        "A worker cannot open the cache's files, which this step reads, so this "
                        "machine builds its units. Put cache_dir on a disk that all of them see.",
                        stacklevel=1,
                    )
                    finished[number] = work(task)
                else:  # While a result waits for its turn, its pack should not take up memory.
                    finished[number] = replace(result, blobs=result.blobs and result.blobs.saved())
            while order and order[0] in finished:
                yield finished.pop(order.popleft())
    finally:
        for future in running:
            future.cancel()


class ExecutorError(DataError):
    """The workers failed, and not the data. What they have built is kept for the next try."""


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


def _build_unit(job: _Job, pickled_task: bytes, pickled_work: bytes | None) -> UnitResult | _Lacks:
    """Runs on a worker."""
    with suppress(OSError):  # Relative paths must name the same files as they do for the caller.
        os.chdir(job.working_folder)
    work = _load_work(job, pickled_work)
    if isinstance(work, _Lacks):
        return work
    try:
        return work(pickle.loads(pickled_task))
    except DataError as error:
        where = f"(This was on a worker on {socket.gethostname()}, which must see the same data.)"
        error.args = (f"{error} {where}",)
        raise


def _load_work(job: _Job, pickled_work: bytes | None) -> Work | _Lacks:
    thread = None if job.is_thread_safe else threading.get_ident()
    with _kept_lock:
        by_thread = _kept.setdefault(job.inbox, {})
        if len(_kept) > _MOST_KEPT_BUILDS:
            del _kept[next(iter(_kept))]
        if thread not in by_thread:
            if pickled_work is None:
                return _Lacks.THE_WORK
            try:
                by_thread[thread] = pickle.loads(pickled_work)
            except (OSError, DamagedCacheError):
                return _Lacks.A_FILE
        return by_thread[thread]
