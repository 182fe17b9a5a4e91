"""Loads the compiled loops only once they would pay for it. Numba takes most of a second."""

import sys
from functools import cache
from importlib import import_module
from typing import Any

_MODULE = "datamodules.arrays.kernels"
# On this much data, NumPy loses about as much time as loading takes.
_BREAK_EVEN_BYTES = 512 << 20
_BYTES_OF_A_CALL = 256 << 10  # What the overhead of one call to NumPy is worth.

_bytes_so_far = 0


def compiled_kernels(size: int) -> Any:
    """`arrays.kernels` for work on so many bytes, or None if NumPy is to do the same."""
    global _bytes_so_far
    _bytes_so_far += size + _BYTES_OF_A_CALL
    is_due = _bytes_so_far > _BREAK_EVEN_BYTES or _MODULE in sys.modules
    return _load() if is_due else None


@cache
def _load() -> Any:
    return import_module(_MODULE)
