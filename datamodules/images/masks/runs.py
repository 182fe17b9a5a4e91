"""A mask as runs of equal pixels. It is small at any size, and a crop of it is painted by runs.

The encoding is int32. It starts with the number of the first run of each row, and the number of
all runs. Then come two numbers for each run: the column after its last, and the place of its value
among the mask's distinct values.
"""

from typing import NamedTuple

import numpy as np


class Runs(NamedTuple):
    """An encoded mask, and three numbers for each of its distinct values.

    Attributes:
        inner_pixels: How many of a value's pixels have it on all four sides too.
    """

    encoded: np.ndarray
    values: np.ndarray
    pixels: np.ndarray
    inner_pixels: np.ndarray


def encode(mask: np.ndarray) -> Runs:
    height, width = mask.shape
    is_last = np.ones(mask.shape, bool)
    np.not_equal(mask[:, 1:], mask[:, :-1], out=is_last[:, :-1])
    ends = np.flatnonzero(is_last) + 1
    starts = np.concatenate(([0], ends[:-1]))
    values, places = np.unique(mask[starts // width, starts % width], return_inverse=True)

    is_inner = ~is_last
    is_inner[:, 1:] &= ~is_last[:, :-1]
    is_as_above = mask[1:] == mask[:-1]
    is_inner[1:] &= is_as_above
    is_inner[:-1] &= is_as_above
    inner_pixels = np.add.reduceat(is_inner.ravel(), starts, dtype=np.int32)

    first_runs = starts.searchsorted(np.arange(height + 1) * width)
    runs = np.column_stack(((ends - 1) % width + 1, places))
    encoded = np.concatenate((first_runs, runs.ravel()), dtype=np.int32)
    return Runs(
        encoded, values, np.bincount(places, ends - starts), np.bincount(places, inner_pixels)
    )
