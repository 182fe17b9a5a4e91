"""Argument checks whose errors name the argument."""

import math
import os
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

from datamodules.errors import DataError

T = TypeVar("T")


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or (least is not None and int(value) < least)
    ):
        bound = "" if least is None else f" of {least} or more"
        raise DataError(f"{name} must be a whole number{bound}, not {value!r}.")
    return int(value)


def optional_whole_number(name: str, value: Any, least: int | None = 1) -> int | None:
    return None if value is None else whole_number(name, value, least)


def number(name: str, value: Any, least: float = 0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < below:
        bound = "" if below == math.inf else f" and below {below:g}"
        raise DataError(f"{name} must be a number of {least:g} or more{bound}, not {value!r}.")
    return float(value)


def one_of(name: str, value: T, choices: Collection[Any]) -> T:
    if not isinstance(value, str | int | None) or value not in choices:
        raise DataError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def switch(name: str, value: Any) -> bool:
    return bool(one_of(name, value, (True, False)))


def path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise DataError(f"{name} must be a path, not {value!r}.")
    return Path(value).expanduser().absolute()
