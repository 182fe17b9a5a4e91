"""One pass over a column finds the rows with NaN or infinity, and the values that lose digits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from datamodules.arrays import casts
from datamodules.arrays.column import Column
from datamodules.arrays.derived import Results, derive
from datamodules.arrays.scaler import NO_LIMIT
from datamodules.cache import Cache
from datamodules.errors import DataError
from datamodules.loading.machine import usable_cores
from datamodules.loading.threads import map_on_threads

MOST_SCANNING_THREADS = 8
_NONE = np.empty(0, np.int64)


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

    def besides(self, rows: np.ndarray) -> "Faults":
        kept = ~np.isin(self.rows, rows)
        return Faults(self.column, self.rows[kept], self.places[kept], self.names)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: Any) -> Any:
        row, place = int(self.rows[position]), int(self.places[position])
        value = self.column.take_few(np.array([row])).reshape(-1)[place]
        where = self.column.describe_row(row)
        if self.column.row_shape:
            where = f"{name_of_value(self.column.row_shape, place, self.names)} of {where}"
        if np.isfinite(value):
            return f"{value:g} in {where}, too large for its output type"
        return f"{'NaN' if np.isnan(value) else 'infinity'} in {where}"


@dataclass(frozen=True)
class ColumnCheck:
    """What is wrong with a column on its way into a batch.

    Attributes:
        dtype: The type that its values are cast to.
        limit: Values of a larger magnitude count as infinite.
        argument: The one that chooses `dtype`.
        names: Those of its features, if they have any.
    """

    column: Column
    dtype: np.dtype
    limit: float
    argument: str
    names: Sequence[str] = ()

    def run(self, reads_all: bool, cache: Cache) -> tuple[Faults, str | None]:
        """The faults, and a sentence on lost digits. Only a sample is read unless `reads_all`."""
        column, stored = self.column, self.column.dtype
        if stored.kind == "c" and self.dtype.kind != "c":
            raise DataError(
                f"{column.name} is complex, which {self.dtype} cannot hold. Leave "
                f"{self.argument} out, or pass the real and imaginary parts."
            )
        is_exact = casts.is_exact(stored, self.dtype)
        losses = [(_NONE, _NONE) if is_exact else casts.sampled_losses(column, self.dtype)]
        faults = Faults(column, _NONE, _NONE)
        # Whole numbers beyond a 64-bit type are so throughout, and are not worth a pass.
        if reads_all and (stored.kind in "fc" or not (is_exact or self.dtype.itemsize == 8)):
            settings = {"limit": self.limit, "dtype": self.dtype.name}
            found = derive(cache, "array-faults", [column], settings, partial(_scan, self))
            faults = Faults(column, found["rows"].checked(), found["places"].checked(), self.names)
            losses.insert(0, (found["altered_rows"].checked(), found["altered_places"].checked()))
        rows, places = np.concatenate(losses, axis=1)
        if not len(rows):
            return faults, None
        places, firsts = np.unique(places, return_index=True)
        names = {at: name_of_value(column.row_shape, at, self.names) for at in places.tolist()}
        return faults, casts.describe_losses(column, self.dtype, rows[firsts], names, self.argument)


def name_of_value(shape: Sequence[int], place: int, names: Sequence[str] = ()) -> str:
    if names:
        return f"column {names[place]!r}"
    if not shape:
        return "the values"
    index = tuple(map(int, np.unravel_index(place, shape)))
    return f"feature {index[0]}" if len(index) == 1 else f"position {index}"


def scanning_threads() -> int:
    return min(usable_cores(), MOST_SCANNING_THREADS)


def largest_in(dtype: np.dtype) -> float:
    return min(float(np.finfo(dtype).max), NO_LIMIT) if dtype.kind in "fc" else NO_LIMIT


def within(values: np.ndarray, limit: float) -> np.ndarray:
    """Which values are finite and of no larger magnitude than the limit."""
    return np.isfinite(values) if limit >= largest_in(values.dtype) else np.abs(values) <= limit


def _scan(check: ColumnCheck) -> Results:
    is_exact, harmless = casts.is_exact(check.column.dtype, check.dtype), check.limit
    if not is_exact and check.dtype.kind in "fc":
        harmless = min(harmless, casts.largest_exact_whole_number(check.dtype))

    def scan_block(numbered: tuple[int, np.ndarray]) -> tuple[np.ndarray, ...]:
        start, block = numbered
        if (is_exact or check.dtype.kind in "fc") and within(block, harmless).all():
            return _NONE, _NONE, _NONE, _NONE
        finite = within(block, check.limit).reshape(len(block), -1)
        rows = np.flatnonzero(~finite.all(1))
        altered_rows, altered_places = _NONE, _NONE
        if not is_exact:
            marks = casts.altered(block, check.dtype)
            altered_rows, altered_places = casts.first_in_each_feature(marks)
        return start + rows, finite[rows].argmin(1), start + altered_rows, altered_places

    threads = scanning_threads()
    for found in map_on_threads(scan_block, check.column.blocks(), threads, 2 * threads):
        yield dict(zip(("rows", "places", "altered_rows", "altered_places"), found, strict=True))
