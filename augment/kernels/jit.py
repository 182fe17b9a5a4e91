"""The decorators for Numba kernels. Import them only from modules that load on first use."""

import hashlib
import inspect
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import register_jitable

_LIBRARIES = ("builtins", "math", "numpy", "numba", "llvmlite")


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call, to run without the GIL, and keep the code on disk."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled: Any = numba.njit(**options)(function)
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

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # Numba watches only the kernel's own file, but compiles other files' helpers into it.
        ingredients = b"\0".join(_ingredients(self._py_func, set()))
        return super()._index_key(sig, codegen), hashlib.sha256(ingredients).hexdigest()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        loaded = None
        with self._guard_against_spurious_io_errors():
            loaded = self._load_overload(sig, target_context)
        if loaded is None:
            _announce_compiling()
        return loaded


@cache
def _announce_compiling() -> None:
    """Explain the pause once, to a user at a terminal. Workers and further ranks keep quiet."""
    is_first = multiprocessing.parent_process() is None and os.getenv("LOCAL_RANK", "0") == "0"
    if is_first and sys.stderr is not None and sys.stderr.isatty():
        from tqdm import tqdm

        message = "Compiling for this machine. That takes some seconds, and later runs skip it."
        tqdm.write(message, sys.stderr)  # A progress bar may be on the line.


def _ingredients(function: FunctionType, seen: set[object]) -> Iterator[bytes]:
    """The source of `function` and of all that it calls, and the constants that they use."""
    seen.add(function)
    if (file := function.__code__.co_filename) not in seen:
        seen.add(file)
        with suppress(OSError):
            yield Path(file).read_bytes()
    for value in _globals_used(function):
        if isinstance(value, np.ndarray):
            yield value.tobytes()
        elif isinstance(value, int | float | str | bytes | tuple | np.generic | np.dtype):
            yield repr(value).encode()
        elif callable(value):
            called = inspect.unwrap(value)
            if inspect.isfunction(called) and called not in seen and _is_ours(called.__module__):
                yield from _ingredients(called, seen)


def _globals_used(function: FunctionType) -> list[Any]:
    """The values of the global names in a function, also of those written as `module.name`."""
    names = sorted(set(_names_in(function.__code__)))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [v for v in values if isinstance(v, ModuleType) and _is_ours(v.__name__)]
    return values + [vars(m)[name] for m in modules for name in names if name in vars(m)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES
