"""Recycled memory for large batches.

The kernel hands out fresh memory a page at a time, which costs more than filling it. A block is
recycled only when the last array or tensor that refers to it is gone, so nobody sees it change.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

SMALLEST_RECYCLED_BYTES = 1 << 18
MOST_IDLE_BYTES = 1 << 29
_ALIGNMENT = 64

# Appends and pops are atomic, so neither threads nor finalisers need a lock.
_idle: deque[np.ndarray] = deque(maxlen=32)


def empty(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, but a large array reuses the memory of one that is no longer in use."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < SMALLEST_RECYCLED_BYTES:
        return np.empty(shape, dtype)
    block = _take(size)
    # Views of an array over a memoryview refer to that array, so its death is the last view's.
    lease = np.frombuffer(block.data, dtype, math.prod(shape))
    weakref.finalize(lease, _give_back, block).atexit = False
    return lease.reshape(shape)


def _take(size: int) -> np.ndarray:
    unsuitable = []
    try:
        block = _idle.pop()
        while not size <= len(block) <= 2 * size:
            unsuitable.append(block)
            block = _idle.pop()
    except IndexError:  # No idle block fits.
        block = np.empty(size + _ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _ALIGNMENT
        block = block[start : start + size]
    _idle.extend(reversed(unsuitable))
    return block


def _give_back(block: np.ndarray) -> None:
    _idle.append(block)
    try:
        while sum(map(len, _idle.copy())) > MOST_IDLE_BYTES:
            _idle.popleft()
    except IndexError:  # Another thread took the rest.
        pass
