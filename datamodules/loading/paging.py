"""Tells the kernel which parts of mapped files will be read. None of it changes what is read."""

import mmap
from pathlib import Path

import numpy as np
import psutil

_LONGEST_REQUEST = 128 << 10  # Linux cuts a longer one to its read-ahead limit.


def request(addresses: np.ndarray, sizes: np.ndarray | int) -> None:
    """Start reading these bytes from the disk, all at once and without their neighbours."""
    advise(*page_spans(addresses, sizes), mmap.MADV_WILLNEED)


def advise(starts: np.ndarray, stops: np.ndarray, advice: int) -> None:
    from datamodules.loading.paging_kernel import madvise_each

    madvise_each(starts & -mmap.PAGESIZE, stops, advice)


def page_spans(addresses: np.ndarray, sizes: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and stops of short, ascending spans of whole pages that cover these bytes."""
    # Sorting both ends apart keeps the union of the stretches, even where they overlap.
    starts = np.sort(addresses) & -mmap.PAGESIZE
    stops = np.sort(addresses + sizes) + mmap.PAGESIZE - 1 & -mmap.PAGESIZE
    apart = np.flatnonzero(starts[1:] > stops[:-1])
    starts, stops = starts[np.append(0, apart + 1)], stops[np.append(apart, -1)]
    pieces = -((starts - stops) // _LONGEST_REQUEST)
    turns = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
    starts = np.repeat(starts, pieces) + turns * _LONGEST_REQUEST
    return starts, np.minimum(starts + _LONGEST_REQUEST, np.repeat(stops, pieces))


def fits_in_memory(size: int) -> bool:
    """Whether the page cache can be counted on to hold files of this size."""
    return 2 * size < free_memory()


def free_memory() -> int:
    """What the page cache could grow to, within a container's limit."""
    sizes = []
    for name in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(name).exists() and (limit := Path(name).read_text().strip()).isdecimal():
            sizes.append(int(limit))
    return min([*sizes, psutil.virtual_memory().available])
