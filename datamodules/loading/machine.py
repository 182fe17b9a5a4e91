"""What this process may use of the machine."""

import ctypes
import gc
import math
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores(ranks_on_node: int = 1) -> int:
    """This rank's share of the cores that affinity and the container's quota allow."""
    total = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    # A launcher that pins each rank has shared the cores out already.
    share = min(allowed, total // ranks_on_node) if allowed * ranks_on_node <= total else 0
    quota = _quota_cores() / ranks_on_node
    return max(1, math.ceil(min(share or allowed // ranks_on_node, quota)))


def _quota_cores() -> float:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
        except (OSError, ValueError):
            continue
        if quota.isdecimal():
            return int(quota) / int(period)
    return math.inf


def start_method() -> str:
    """How worker processes start: as the user chose, else by forking on Linux.

    From Python 3.14 the default there is "forkserver", which would break scripts without a main
    guard and classes from notebooks, and give each worker its own copy of the data set.
    """
    default = multiprocessing.get_all_start_methods()[0]
    chosen = multiprocessing.get_start_method(allow_none=True) or default
    return "fork" if sys.platform == "linux" and chosen == default else chosen


def can_start_workers() -> bool:
    """A daemon, as in a `multiprocessing.Pool`, may have no children. Queues need /dev/shm."""
    try:
        multiprocessing.get_context(start_method()).Queue().close()
    except OSError as error:
        warnings.warn(
            f"/dev/shm is full or unusable ({error}), so batches are read without workers. Free "
            "or enlarge it (in Docker, with --shm-size).",
            stacklevel=1,
        )
        return False
    return not multiprocessing.current_process().daemon


def keep_thread_to_one_core() -> None:
    """Stop torch from fanning out in the calling thread. Other threads keep their setting."""
    import torch

    torch.get_num_threads()  # A thread's first call resets its limit, so make that call now.
    # Not through threadpoolctl: its scan of the libraries deadlocks with another thread's import.
    if set_limit := _openmp_limiter():
        set_limit(1)


@cache
def _openmp_limiter() -> Any:
    import torch

    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None)


def keep_process_to_one_core() -> None:
    """Hold BLAS, OpenMP and OpenCV to one thread each, in a worker process."""
    threadpool_limits(1)
    os.environ["OPENCV_FOR_THREADS_NUM"] = "1"
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)


@contextmanager
def old_objects_frozen() -> Iterator[None]:
    """One collection over all that torch imports takes 0.3 s, and in a fork copies it too."""
    if is_ours := not gc.get_freeze_count():
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()
