"""Work done ahead on threads, with results in order."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from datamodules.loading.machine import keep_thread_to_one_core, usable_cores

Task = TypeVar("Task")
Result = TypeVar("Result")

_pool_numbers = itertools.count()


def map_on_threads(
    work: Callable[[Task], Result],
    tasks: Iterable[Task],
    workers: int,
    ahead: int,
    slow_start: bool = False,
) -> Generator[Result, None, None]:
    """Like `map`, at most `ahead` tasks ahead. The threads end when the generator does.

    With `slow_start` the first task runs alone, and two more start for each that is done.
    """
    name = f"datamodules-{next(_pool_numbers)}"
    pool = ThreadPoolExecutor(workers, name, keep_thread_to_one_core)
    waiting, depth = iter(tasks), 1 if slow_start else ahead
    pending: deque[Future[Result]] = deque()
    try:
        pending.extend(pool.submit(work, task) for task in itertools.islice(waiting, depth))
        while pending:
            results = [pending.popleft().result()]
            depth = min(depth + 1, ahead)
            pending.extend(
                pool.submit(work, task) for task in itertools.islice(waiting, depth - len(pending))
            )
            yield results.pop()  # Keeping it here would keep its memory from being recycled.
    finally:
        end_pool(pool, name)


def map_on_cores(
    work: Callable[[Task], Result], tasks: Iterable[Task], most_threads: int = 8
) -> Generator[Result, None, None]:
    """`map_on_threads` with a thread for each core, for a pass that memory's speed soon limits."""
    threads = min(usable_cores(), most_threads)
    return map_on_threads(work, tasks, threads, 2 * threads)


def end_pool(pool: ThreadPoolExecutor, name: str) -> None:
    """Safe in a generator's `finally`, which the garbage collector may run anywhere."""
    on_worker = threading.current_thread().name.startswith(f"{name}_")
    pool.shutdown(wait=not on_worker, cancel_futures=True)  # A worker cannot wait for itself.
