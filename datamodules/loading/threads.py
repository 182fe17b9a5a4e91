"""Work done ahead on threads, with results in order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from datamodules.loading.machine import keep_thread_to_one_core

Task = TypeVar("Task")
Result = TypeVar("Result")

_THREAD_NAME = "datamodules"


def map_on_threads(
    work: Callable[[Task], Result], tasks: Iterable[Task], workers: int, ahead: int
) -> Generator[Result, None, None]:
    """Like `map`, at most `ahead` tasks ahead. The threads end when the generator does."""
    pool = ThreadPoolExecutor(workers, _THREAD_NAME, keep_thread_to_one_core)
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(work, task))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector may run this on a worker, which cannot wait for itself.
        on_worker = threading.current_thread().name.startswith(_THREAD_NAME)
        pool.shutdown(wait=not on_worker, cancel_futures=True)
