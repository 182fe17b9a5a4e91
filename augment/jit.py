"""The decorators for Numba kernels. Import them only from modules that load on first use."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import register_jitable


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call, to run without the GIL, and keep the code on disk."""
    compiled: Any = numba.njit(nogil=True, error_model="numpy")(function)
    # Where no folder is writable, as in a locked container, every process compiles for itself.
    with suppress(RuntimeError):
        compiled._cache = _QuickCache(function)
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """Let kernels call `function`. It is compiled into them, and has no cache entry of its own."""
    return register_jitable(error_model="numpy", forceinline=True)(function)


class _QuickCache(FunctionCache):
    """Numba's disk cache, without starting the whole compiler to load finished code.

    That start is two thirds of the time to the first batch. A miss still starts it.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)
        return None
