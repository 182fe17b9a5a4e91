"""Drawn parameters, as both engines take them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Blend(NamedTuple):
    """Sample i becomes ``kept[i] * x[i] + (1 - kept[i]) * x[partners[i]]``."""

    partners: np.ndarray
    kept: np.ndarray


class Paste(NamedTuple):
    """Image i gets a box of ``x[partners[i]]``. `boxes` has rows top, left, bottom and right."""

    partners: np.ndarray
    boxes: np.ndarray


class Erase(NamedTuple):
    """Each image's box, given as in `Paste`, gets the colour `fill`."""

    boxes: np.ndarray
    fill: tuple[float, ...]


Edit = Blend | Paste | Erase  # What normalising can do in the same pass.


class Scaling(NamedTuple):
    """Channel c becomes ``x * times[c] + plus[c]``."""

    times: tuple[float, ...]
    plus: tuple[float, ...]


class Windows(NamedTuple):
    """Crops of `size` at (`tops`, `lefts`), counted on the padded images."""

    tops: np.ndarray
    lefts: np.ndarray
    size: tuple[int, int]
    padding: int
    padding_mode: str
    fill: tuple[float, ...]


LUMA = (0.2989, 0.587, 0.114)  # How much red, green and blue count towards grey.
