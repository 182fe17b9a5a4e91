"""Checks of the arguments that only image folders have. Results are plain, for checkpoints."""

import math
from typing import Any

from datamodules.common import checks
from datamodules.errors import DataError

LARGEST_SIDE = 16_384


def _pair(value: Any) -> tuple[float, float]:
    """Two numbers, or two NaNs, which fail every comparison."""
    try:
        first, second = map(float, () if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return math.nan, math.nan
    return first, second


def height_and_width(size: Any, argument: str = "image_size") -> tuple[int, int] | None:
    if size is None:
        return None
    sides = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    height, width = (checks.whole_number(argument, side) for side in sides)
    if max(height, width) > LARGEST_SIDE:
        raise DataError(f"{argument} must be at most {LARGEST_SIDE:,}, not {size!r}.")
    return height, width


def crop_scale(value: Any) -> tuple[float, float]:
    low, high = _pair(value)
    if not 0 < low <= high <= 1:
        raise DataError(f"crop_scale must be (low, high) with 0 < low <= high <= 1, not {value!r}.")
    return low, high


def value_range(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    low, high = _pair(value)
    if not -math.inf < low < high < math.inf:
        raise DataError(f"value_range must be (low, high), such as (0, 4095), not {value!r}.")
    return low, high
