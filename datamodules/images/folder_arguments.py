"""Checks of the arguments that only image folders have. Results are plain, for checkpoints."""

import math
from collections import Counter
from collections.abc import Iterable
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


def height_and_width(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    height, width = (checks.whole_number("image_size", side) for side in sides)
    if max(height, width) > LARGEST_SIDE:
        raise DataError(f"image_size must be at most {LARGEST_SIDE:,}, not {size!r}.")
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


def class_names(classes: Any) -> list[str] | None:
    if classes is None:
        return None
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, str | set | dict)
    names = list(map(str, classes)) if is_ordered else []
    if not names:
        raise DataError(f"classes must be a list of class names in label order, not {classes!r}.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise DataError(f"classes names {name!r} {count} times. Name each class once.")
    return names
