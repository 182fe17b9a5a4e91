"""Kernels for modules that must not import Numba until it is needed."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any


def lazy_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jit.kernel`. On a small batch, one such call beats a dozen NumPy calls."""

    @cache
    def compiled() -> Any:
        from augment.kernels.jit import kernel

        return kernel(function)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return compiled()(*arguments)

    return call
