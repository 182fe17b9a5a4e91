"""One pass over a column finds the rows with NaN or infinity, and the values that lose digits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.derived import Results, derive
from datamodules.arrays.scaler import NO_LIMIT
from datamodules.arrays.split_arrays import ONLY, SplitArrays
from datamodules.errors import DataError
from datamodules.loading.threads import map_on_cores
from datamodules.preparing.kind import Context

_MOST_NAMED_FEATURES = 20
_SAMPLED_ROWS = 512
_KEPT_SHARE_OF_VALUES = 0.9
_NONE = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Faults(Sequence[str]):
    """Rows with a value that is not finite. Their reasons are worded only when they are shown.

    Attributes:
        rows: The rows, ascending.
        places: The flat position of each one's first such value.
    """

    column: Column
    rows: np.ndarray
    places: np.ndarray
    names: Sequence[str]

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


def find_faults(
    column: Column,
    dtype: np.dtype,
    limit: float,
    argument: str,
    arrays: SplitArrays,
    reads_all: bool,
    context: Context,
) -> Faults:
    """The rows that would not arrive as finite numbers. The report is told of lost digits.

    Args:
        dtype: The type that the values are cast to.
        limit: Values of a larger magnitude count as infinite.
        argument: The one that chooses `dtype`.
        arrays: Those that the column is among.
        reads_all: Otherwise only a sample is read.
    """
    stored, names = column.dtype, arrays.feature_names if column is arrays.inputs.get(ONLY) else []
    if stored.kind == "c" and dtype.kind != "c":
        raise DataError(
            f"{column.name} is complex, which {dtype} cannot hold. Leave {argument} out, or pass "
            "the real and imaginary parts."
        )
    is_lossless = is_exact(stored, dtype)
    losses = [(_NONE, _NONE) if is_lossless else _sampled_losses(column, dtype)]
    faults = Faults(column, _NONE, _NONE, names)
    # Whole numbers beyond a 64-bit type are so throughout, and are not worth a pass.
    if reads_all and (stored.kind in "fc" or not (is_lossless or dtype.itemsize == 8)):
        settings, scan = {"limit": limit, "dtype": dtype.name}, partial(_scan, column, dtype, limit)
        found = derive(context.settings.cache, "array-faults", [column], settings, scan)
        faults = Faults(column, found["rows"].checked(), found["places"].checked(), names)
        losses.insert(0, (found["altered_rows"].checked(), found["altered_places"].checked()))
    rows, places = np.concatenate(losses, axis=1)
    if len(rows):
        places, firsts = np.unique(places, return_index=True)
        named = {at: name_of_value(column.row_shape, at, names) for at in places.tolist()}
        context.report.note(_describe_losses(column, dtype, rows[firsts], named, argument))
    return faults


def name_of_value(shape: Sequence[int], place: int, names: Sequence[str] = ()) -> str:
    if names:
        return f"column {names[place]!r}"
    if not shape:
        return "the values"
    index = tuple(map(int, np.unravel_index(place, shape)))
    return f"feature {index[0]}" if len(index) == 1 else f"position {index}"


def largest_in(dtype: np.dtype) -> float:
    return min(float(np.finfo(dtype).max), NO_LIMIT) if dtype.kind in "fc" else NO_LIMIT


def within(values: np.ndarray, limit: float) -> np.ndarray:
    """Which values are finite and of no larger magnitude than the limit."""
    return np.isfinite(values) if limit >= largest_in(values.dtype) else np.abs(values) <= limit


def _all_within(values: np.ndarray, limit: float) -> bool:
    """The extremes of real numbers tell, without a copy. A NaN among the values is one of them."""
    is_real = values.dtype.kind in "iuf" and values.itemsize > 2
    return bool(within(np.array([values.min(), values.max()]) if is_real else values, limit).all())


def _scan(column: Column, dtype: np.dtype, limit: float) -> Results:
    is_lossless, harmless = is_exact(column.dtype, dtype), limit
    if not is_lossless and dtype.kind in "fc":
        harmless = min(harmless, _largest_exact_whole_number(dtype))

    def scan_block(numbered: tuple[int, np.ndarray]) -> tuple[np.ndarray, ...]:
        start, block = numbered
        if (is_lossless or dtype.kind in "fc") and _all_within(block, harmless):
            return _NONE, _NONE, _NONE, _NONE
        finite = within(block, limit).reshape(len(block), -1)
        rows = np.flatnonzero(~finite.all(1))
        altered_rows, altered_places = _NONE, _NONE
        if not is_lossless:
            marks = altered(block, dtype)
            altered_rows, altered_places = _first_in_each_feature(marks)
        return start + rows, finite[rows].argmin(1), start + altered_rows, altered_places

    for found in map_on_cores(scan_block, column.blocks()):
        yield dict(zip(("rows", "places", "altered_rows", "altered_places"), found, strict=True))


def is_exact(stored: np.dtype, dtype: np.dtype) -> bool:
    """Whether `dtype` holds every value of `stored`. NumPy deems int64 safe in float64."""
    if stored.kind in "iu" and dtype.kind in "fc":
        return 8 * stored.itemsize <= np.finfo(dtype).nmant + 1
    return np.can_cast(stored, dtype)


def altered(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Marks the finite values that the cast changes, apart from rounding a float's decimals."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
        if dtype.kind not in "fc":
            return (cast != values) & np.isfinite(values)
        is_large = np.abs(values) > _largest_exact_whole_number(dtype)
        back = cast if values.dtype.kind == "c" else cast.real.astype(values.dtype)
        return is_large & np.isfinite(cast) & (back != values)


def _largest_exact_whole_number(dtype: np.dtype) -> float:
    return 2.0 ** (np.finfo(dtype).nmant + 1)


def _first_in_each_feature(marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row and the flat place of the first mark at each of the first few marked places."""
    marks = marks.reshape(len(marks), -1)
    places = np.flatnonzero(marks.any(0))[: _MOST_NAMED_FEATURES + 1]
    return marks[:, places].argmax(0), places


def _sampled_losses(column: Column, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The rows and places of values that are altered, or that merge with others, in a sample."""
    count = min(len(column), _SAMPLED_ROWS, column.block_rows)
    rows = np.linspace(0, len(column) - 1, count).astype(np.int64)
    values = column.take_few(rows).reshape(count, -1)
    marks = altered(values, dtype)
    if values.dtype.kind == dtype.kind == "f":
        # Coordinates and times can differ only in decimals that the cast rounds away.
        ordered = np.sort(values, axis=0)
        with np.errstate(over="ignore"):
            cast, rounded = ordered.astype(dtype), values.astype(dtype)
        before, after = ((some[1:] > some[:-1]).sum(0) for some in (ordered, cast))
        merges = (after < _KEPT_SHARE_OF_VALUES * before) & (before - after > 1)
        marks |= merges & (rounded != values) & np.isfinite(rounded)
    marked_rows, places = _first_in_each_feature(marks)
    return rows[marked_rows], places


def _describe_losses(
    column: Column,
    dtype: np.dtype,
    rows: np.ndarray,
    features: dict[int, str],
    argument: str,
) -> str:
    """A sentence on the first loss. Whole numbers that would wrap around are an error.

    Args:
        rows: A row with a loss for each of `features`.
        features: The name of each flat place in a row that has a loss.
        argument: The one that chooses the type.
    """
    values = column.take_few(rows).reshape(len(rows), -1)[np.arange(len(rows)), list(features)]
    names = list(features.values())
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        for at in np.flatnonzero((values < limits.min) | (values > limits.max))[:1]:
            raise DataError(
                f"{values[at]} in {names[at]} of {column.describe_row(int(rows[at]))} does not "
                f"fit in {dtype}. Pass {argument}={column.dtype.name!r}."
            )
    remedy = f"Pass {argument}={column.dtype.name!r} to keep them."
    if dtype == np.float64:
        remedy = "If they are ids, pass them as an array of their own, and do not normalise it."
    more = " and more" if len(names) > _MOST_NAMED_FEATURES else ""
    return (
        f"Digits are lost as {dtype} in {', '.join(names[:_MOST_NAMED_FEATURES])}{more}: "
        f"{values[0].item()} in {column.describe_row(int(rows[0]))} arrives as "
        f"{values[:1].astype(dtype).item()}. {remedy}"
    )
