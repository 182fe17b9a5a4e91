"""Further columns of a table: those that travel with each batch, and the folds that it gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules.common.missing import cell_text
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.targets.classes import class_numbers, in_numeric_order
from datamodules.targets.values import holds_numbers, parse_numbers, read_numbers

INDEX = "index"
_ALWAYS_TRAINED = ("", "-1")


def check_extras(extras: Any) -> list[str]:
    names = [extras] if isinstance(extras, str) else extras or []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise DataError(f"extras must list names of columns, not {extras!r}.")
    return list(dict.fromkeys(names))


def describe_extra(cells: Sequence[Any]) -> str | list[str]:
    """How a column becomes a tensor: as "int64", as "float32", or as places in a list of texts."""
    if not holds_numbers(cells):
        return sorted(set(map(cell_text, cells)) - {""})
    numbers = parse_numbers([cell for cell in cells if cell is not None])[0]
    return "int64" if (numbers % 1 == 0).all() else "float32"


def encode_extra(
    name: str, cells: Sequence[Any], form: str | list[str], items: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """A value for each cell, and marks for the gaps. Those are NaN, or -1 among whole numbers."""
    if isinstance(form, list):
        codes = class_numbers(map(cell_text, cells), form)
        return codes, codes < 0
    numbers = read_numbers(cells, items, f"The extra column {name!r}")
    gaps = np.isnan(numbers)
    if form == "float32":
        return numbers.astype(np.float32), gaps
    for row in np.flatnonzero(~gaps & (numbers % 1 != 0))[:1].tolist():
        raise DataError(
            f"The extra column {name!r} held whole numbers in training, but has {cells[row]!r} "
            f"for {items[row]}. Round it."
        )
    return np.where(gaps, -1, numbers).astype(np.int64), gaps


def fold_numbers(cells: Sequence[Any]) -> dict[str, int]:
    """The folds of a column in order, each with its own number or else with its place."""
    names = in_numeric_order(set(map(cell_text, cells)).difference(_ALWAYS_TRAINED))
    are_numbers = all(map(str.isdecimal, names))
    return {name: int(name) if are_numbers else place for place, name in enumerate(names)}


def rows_in_fold(
    cells: Sequence[Any], column: str, fold: int | None, num_folds: int | None
) -> np.ndarray:
    """Marks the rows of `fold`: a number in the column, or a place among its names."""
    folds = fold_numbers(cells)
    if num_folds not in (None, len(folds)):
        raise DataError(
            f"num_folds is {num_folds}, but the column {column!r} has {len(folds):,} folds. "
            "Leave num_folds out."
        )
    if fold not in folds.values():
        raise DataError(
            f"fold is {fold}, but the column {column!r} gives only the folds "
            f"{some(map(str, folds.values()), 10)}. Pass one of them."
        )
    return np.array([folds.get(cell_text(cell)) == fold for cell in cells], bool)
