"""Finds the values that lose digits on the way into a batch, and says so."""

from collections.abc import Sequence

import numpy as np

from datamodules.arrays.column import Column
from datamodules.errors import DataError

MOST_NAMED_FEATURES = 20
_SAMPLED_ROWS = 512
_KEPT_SHARE_OF_VALUES = 0.9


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
        is_large = np.abs(values) > largest_exact_whole_number(dtype)
        back = cast if values.dtype.kind == "c" else cast.real.astype(values.dtype)
        return is_large & np.isfinite(cast) & (back != values)


def largest_exact_whole_number(dtype: np.dtype) -> float:
    return 2.0 ** (np.finfo(dtype).nmant + 1)


def first_in_each_feature(marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row and the flat place of the first mark at each of the first few marked places."""
    marks = marks.reshape(len(marks), -1)
    places = np.flatnonzero(marks.any(0))[: MOST_NAMED_FEATURES + 1]
    return marks[:, places].argmax(0), places


def sampled_losses(column: Column, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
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
    marked_rows, places = first_in_each_feature(marks)
    return rows[marked_rows], places


def describe_losses(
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
    stored, arrives = values[0].item(), values[:1].astype(dtype)[0].item()
    remedy = f"Pass {argument}={column.dtype.name!r} to keep them."
    if dtype == np.float64:
        remedy = "If they are ids, pass them as an array of their own, and do not normalise it."
    return (
        f"Digits are lost as {dtype} in {listed(names)}: {_plain(stored)} in "
        f"{column.describe_row(int(rows[0]))} arrives as {_plain(arrives)}. {remedy}"
    )


def listed(names: Sequence[str], most: int = MOST_NAMED_FEATURES) -> str:
    return ", ".join(names[:most]) + (" and more" if len(names) > most else "")


def _plain(value: complex) -> complex:
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e20
    return int(value.real) if is_whole else value
