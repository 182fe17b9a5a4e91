"""Thousands of `madvise` calls without the GIL. Import this module where it is first needed."""

from typing import Any

import numpy as np
from numba import types

from augment.kernels.jit import kernel

_madvise: Any = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


@kernel
def madvise_each(starts: np.ndarray, stops: np.ndarray, advice: int) -> None:
    """It is only advice, so a refusal does not matter."""
    for i in range(len(starts)):
        _madvise(starts[i], stops[i] - starts[i], advice)
