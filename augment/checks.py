"""Argument checks whose errors name the argument. `datamodules` uses them with its own error."""

import math
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class AugmentError(ValueError):
    """An argument or a batch that an augmentation cannot work with."""


@dataclass(frozen=True)
class Checks:
    """Each check returns the value in its plain type, or raises `error`."""

    error: type[Exception]

    def whole_number(self, name: str, value: Any, least: int | None = 1) -> int:
        is_whole = isinstance(value, Integral) and not isinstance(value, bool)
        if not is_whole or (least is not None and value < least):
            bound = "" if least is None else f" of {least} or more"
            raise self.error(f"{name} must be a whole number{bound}, not {value!r}.")
        return int(value)

    def optional_whole_number(self, name: str, value: Any, least: int | None = 1) -> int | None:
        return None if value is None else self.whole_number(name, value, least)

    def number(
        self,
        name: str,
        value: Any,
        least: float = 0,
        below: float = math.inf,
        most: float = math.inf,
    ) -> float:
        """A finite number within the bounds."""
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        is_finite = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
        if not (is_finite and least <= value <= most and value < below):
            bounds = [(least, "of {:g} or more"), (below, "below {:g}"), (most, "at most {:g}")]
            stated = " and ".join(words.format(at) for at, words in bounds if math.isfinite(at))
            wanted = f"a number {stated}" if stated else "a finite number"
            raise self.error(f"{name} must be {wanted}, not {value!r}.")
        return float(value)

    def positive(self, name: str, value: Any) -> float:
        if self.number(name, value, least=-math.inf) <= 0:
            raise self.error(f"{name} must be above 0, not {value!r}.")
        return float(value)

    def probability(self, name: str, value: Any) -> float:
        return self.number(name, value, most=1)

    def interval(
        self,
        name: str,
        value: Any,
        middle: float = 0,
        least: float = -math.inf,
        most: float = math.inf,
    ) -> tuple[float, float]:
        """A range to draw from: a (low, high) pair, or a lone number for ``middle ± number``."""
        given = as_list(value)
        if len(given) == 1:
            reach = self.number(name, given[0])
            return max(middle - reach, least), min(middle + reach, most)
        ends = [self.number(name, end, least, most=most) for end in given]
        if len(ends) != 2 or ends[0] > ends[1]:
            raise self.error(f"{name} must be a number or a (low, high) pair, not {value!r}.")
        return ends[0], ends[1]

    def one_of(self, name: str, value: T, choices: Collection[Any]) -> T:
        if not isinstance(value, str | int | None) or value not in choices:
            listed = ", ".join(map(repr, choices))
            raise self.error(f"{name} must be one of {listed}, not {value!r}.")
        return value

    def switch(self, name: str, value: Any) -> bool:
        return bool(self.one_of(name, value, (True, False)))

    def path(self, name: str, value: Any) -> Path:
        if not isinstance(value, str | os.PathLike):
            raise self.error(f"{name} must be a path, not {value!r}.")
        return Path(value).expanduser().absolute()


checks = Checks(AugmentError)


def as_list(value: Any) -> list[Any]:
    """The items of a sequence, array or tensor, or a lone value as a list of one."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def colour(fill: Any) -> tuple[float, ...]:
    """A `fill` argument as a tuple of numbers."""
    return tuple(checks.number("fill", value, least=-math.inf) for value in as_list(fill))


def colour_for(x: Tensor, fill: tuple[float, ...]) -> tuple[float, ...]:
    """`fill` with one value for each channel of `x`."""
    if x.dtype == torch.uint8 and not all(0 <= value <= 255 and value % 1 == 0 for value in fill):
        raise AugmentError(f"For uint8 images, fill must be whole numbers from 0 to 255: {fill}.")
    return for_channels("fill", fill, x.shape[1])


def for_channels(name: str, values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    if len(values) not in (1, channels):
        raise AugmentError(
            f"{name} has {len(values)} values, but the images have {channels} channel(s). "
            "Give one value, or one for each channel; x must be (batch, channels, height, width)."
        )
    return values * (channels // len(values))
