"""Finds the rows that hold NaN or infinity."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.derived import Pieces, derive
from datamodules.arrays.scaler import NO_LIMIT
from datamodules.cache import Cache
from datamodules.loading.machine import usable_cores
from datamodules.loading.threads import map_on_threads

MOST_SCANNING_THREADS = 8


class Faults(Sequence[str]):
    """Rows with a value that is not finite. Their reasons are worded only when they are shown.

    Attributes:
        rows: The rows, ascending.
        places: The flat position of each one's first such value.
    """

    def __init__(
        self, column: Column, rows: np.ndarray, places: np.ndarray, names: Sequence[str] = ()
    ) -> None:
        self.column, self.rows, self.places, self.names = column, rows, places, names

    @classmethod
    def find(
        cls, column: Column, limit: float, cache: Cache, names: Sequence[str] = ()
    ) -> "Faults":
        """Values count as infinite too if their magnitude is beyond the limit."""
        if column.dtype.kind not in "fc":
            return cls(column, np.empty(0, np.int64), np.empty(0, np.int64))
        scan = partial(_scan, column, limit)
        found = derive(cache, "array-faults", column, {"limit": limit}, scan)
        return cls(column, found["rows"].array, found["places"].array, names)

    def besides(self, rows: np.ndarray) -> "Faults":
        kept = ~np.isin(self.rows, rows)
        return Faults(self.column, self.rows[kept], self.places[kept], self.names)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: Any) -> Any:
        row, place = int(self.rows[position]), int(self.places[position])
        value = self.column.take(np.array([row])).reshape(-1)[place]
        what = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}"
        where = f"in {self.column.describe_row(row)}"
        if self.column.row_shape:
            where = f"in {name_of_value(self.column.row_shape, place, self.names)} of {where[3:]}"
        return f"{what} {where}" + (", too large for its output type" if np.isfinite(value) else "")


def name_of_value(shape: Sequence[int], place: int, names: Sequence[str] = ()) -> str:
    if names:
        return f"column {names[place]!r}"
    index = tuple(map(int, np.unravel_index(place, shape)))
    return f"feature {index[0]}" if len(index) == 1 else f"position {index}"


def scanning_threads() -> int:
    return min(usable_cores(), MOST_SCANNING_THREADS)


def largest_in(dtype: np.dtype) -> float:
    return min(float(np.finfo(dtype).max), NO_LIMIT) if dtype.kind in "fc" else NO_LIMIT


def within(values: np.ndarray, limit: float) -> np.ndarray:
    """Which floats are finite and of no larger magnitude than the limit."""
    return np.isfinite(values) if limit >= largest_in(values.dtype) else np.abs(values) <= limit


def _scan(column: Column, limit: float) -> Pieces:
    def scan_block(numbered: tuple[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        start, block = numbered
        finite = within(block, limit)
        if finite.all():
            return np.empty(0, np.int64), np.empty(0, np.int64)
        finite = finite.reshape(len(block), -1)
        rows = np.flatnonzero(~finite.all(1))
        return start + rows, finite[rows].argmin(1)

    threads = scanning_threads()
    for rows, places in map_on_threads(scan_block, column.blocks(), threads, 2 * threads):
        yield "rows", rows
        yield "places", places
