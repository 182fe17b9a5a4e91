"""The package's error, and the argument checks that raise it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


class AugmentError(ValueError):
    """An argument or a batch that an augmentation cannot work with."""


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` as a float, if it is a finite number from `low` to `high`."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise AugmentError(f"{name} must be a finite number, but is {value!r}.")
    if not low <= float(value) <= high:
        limits = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise AugmentError(f"{name} must be {limits}, but is {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    """Return `value` as a float, if it is above zero."""
    if number(name, value) <= 0:
        raise AugmentError(f"{name} must be above 0, but is {value!r}.")
    return float(value)


def probability(name: str, value: Any) -> float:
    """Return `value` as a float, if it is from 0 to 1."""
    return number(name, value, 0, 1)


def whole(name: str, value: Any, low: int) -> int:
    """Return `value` as an int, if it is a whole number of at least `low`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
        raise AugmentError(f"{name} must be a whole number of at least {low}, but is {value!r}.")
    return int(value)


def several(value: Any) -> list[Any]:
    """The items of a sequence, array or tensor, or a lone value as a list of one."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def for_channels(name: str, values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """One value for each channel, from one for all or one for each."""
    if len(values) not in (1, channels):
        raise AugmentError(
            f"{name} has {len(values)} values, but the images have {channels} channel(s). "
            "Give one value, or one for each channel; x must be (batch, channels, height, width)."
        )
    return values * (channels // len(values))


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    """Return `value`, if it is among `choices`."""
    if value not in choices:
        raise AugmentError(f"{name} must be one of {', '.join(choices)}, but is {value!r}.")
    return str(value)


def interval(
    name: str, value: Any, middle: float = 0, low: float = -math.inf, high: float = math.inf
) -> tuple[float, float]:
    """A range to draw from: a (low, high) pair, or a lone number for ``middle ± number``."""
    ends = several(value)
    if len(ends) == 1:
        reach = number(name, ends[0], low=0)
        return max(middle - reach, low), min(middle + reach, high)
    if len(ends) != 2 or number(name, ends[0], low, high) > number(name, ends[1], low, high):
        raise AugmentError(f"{name} must be a number or a (low, high) pair, but is {value!r}.")
    return float(ends[0]), float(ends[1])
