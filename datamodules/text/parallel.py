"""Runs per-row Python on all cores, in order, with a bounded amount in flight."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from datamodules.errors import DataError
from datamodules.loading.machine import old_objects_frozen, usable_cores

T = TypeVar("T")

_FEWEST_TASKS_WORTH_FORKING = 6
_MOST_WORKERS = 12
_TASKS_AHEAD = 36
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Rows hold no cycles, so looking for some is wasted time.
_function: Callable[..., Any]


def map_on_processes(
    function: Callable[[Any], T], tasks: Iterable[Any], workers: int | None = None
) -> Generator[T, None, None]:
    """Yields `function(task)` for each task. Small jobs run in this process.

    Workers are forked, so `function` need not pickle and nothing is imported twice. Where that is
    not safe (macOS, Windows), everything runs in this process.
    """
    with old_objects_frozen():
        yield from _map(function, iter(tasks), workers)


def _map(function: Callable[[Any], T], tasks: Iterator[Any], workers: int | None) -> Iterator[T]:
    first = list(islice(tasks, _FEWEST_TASKS_WORTH_FORKING))
    workers = min(usable_cores(), _MOST_WORKERS) if workers is None else workers
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if workers < 2 or len(first) < _FEWEST_TASKS_WORTH_FORKING or not can_fork:
        yield from map(function, chain(first, tasks))
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (function,))
    try:
        with warnings.catch_warnings():  # Workers use none of the parent's threads.
            warnings.filterwarnings("ignore", ".*multi-threaded.*", DeprecationWarning)
            running: deque[Future[T]] = deque(pool.submit(_call, task) for task in first)
        for task in tasks:
            running.append(pool.submit(_call, task))
            if len(running) > _TASKS_AHEAD:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenProcessPool:
        raise DataError(
            "A process that prepares the data was killed, perhaps for want of memory. Try again, "
            "or set num_workers=0."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[..., Any]) -> None:
    global _function
    _function = function
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphan would hold the cache's lock for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(task: Any) -> Any:
    return _function(task)
