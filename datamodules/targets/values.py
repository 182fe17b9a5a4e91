"""Reads a table's cells as numbers: values to regress on, and soft labels."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.common.missing import MISSING_WORDS
from datamodules.errors import DataError
from datamodules.targets.label_columns import Columns

_NO_NUMBER = MISSING_WORDS | {"na", "none", "-", "?"}
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
# Shares that were rounded to two places do not quite add up to 1.
_ROUNDING = 0.0051


@dataclass(frozen=True)
class Values:
    """Numbers for each sample.

    Attributes:
        names: Those of the columns.
        table: float32 (samples, columns), with NaN where there is no finite number.
        are_classes: The columns are classes, and the numbers their chances.
    """

    names: list[str]
    table: np.ndarray
    are_classes: bool = False

    @property
    def is_multi_label(self) -> bool:
        """Whether they are chances of classes that do not exclude each other."""
        tolerance = _ROUNDING * len(self.names)
        return self.are_classes and bool((np.abs(self.table.sum(1) - 1) > tolerance).any())


def parse_numbers(cells: Sequence[Any]) -> tuple[np.ndarray, list[int]]:
    """The cells as float64 with NaN for a gap, and the places of those that are no number."""
    texts = ["" if cell is None else str(cell).strip().lower() for cell in cells]
    # "1,234" is a decimal only beside a cell such as "0,5", which leaves no doubt.
    has_decimal_comma = not any("." in text for text in texts) and any(
        _DECIMAL_COMMA.fullmatch(text) and not _THOUSANDS.fullmatch(text) for text in texts
    )
    numbers, strays = np.full(len(texts), math.nan), []
    for place, text in enumerate(texts):
        if text in _TRUTH_VALUES:
            numbers[place] = _TRUTH_VALUES[text]
        elif "_" in text:  # Python would read the id "1_2" as 12.
            strays.append(place)
        elif text not in _NO_NUMBER:
            plain = text.replace("\N{MINUS SIGN}", "-")
            try:
                numbers[place] = float(plain.replace(",", ".") if has_decimal_comma else plain)
            except ValueError:
                strays.append(place)
    numbers[np.isinf(numbers)] = math.nan
    return numbers, strays


def holds_numbers(cells: Sequence[Any]) -> bool:
    """Whether a column has more numbers than other text."""
    numbers, strays = parse_numbers(cells)
    return int(np.count_nonzero(~np.isnan(numbers))) > len(strays)


def read_numbers(cells: Sequence[Any], items: Sequence[str], column: str) -> np.ndarray:
    """As `parse_numbers`, but text is an error. `items` and `column` are names for it."""
    numbers, strays = parse_numbers(cells)
    if strays:
        raise DataError(
            f"{column} must hold numbers, but has {cells[strays[0]]!r:.40} for {items[strays[0]]} "
            f"({len(strays):,} such cells in all). Write plain numbers, as in 1234.5, or leave "
            "those cells empty."
        )
    return numbers


def read_values(columns: Columns, items: Sequence[str], where: str) -> Values:
    """Values to regress on. A column of lists counts as one column for each place in them."""
    columns = _with_lists_spread(columns, where)
    numbers = [
        read_numbers(cells, items, f"The column {name!r} of {where}")
        for name, cells in columns.items()
    ]
    with np.errstate(over="ignore"):
        table = np.column_stack(numbers).astype(np.float32)
    table[np.isinf(table)] = math.nan
    return Values(list(columns), table)


def are_soft_labels(columns: Columns) -> bool:
    """Whether there are several columns of numbers from 0 to 1, with fractions among them."""
    if len(columns) < 2:
        return False
    distinct = [list(set(map(str, cells))) for cells in columns.values()]
    if not all(map(holds_numbers, distinct)):
        return False
    numbers = np.concatenate([parse_numbers(cells)[0] for cells in distinct])
    numbers = numbers[~np.isnan(numbers)]
    return bool(numbers.min() >= 0 and numbers.max() <= 1 and (numbers % 1).any())


def _with_lists_spread(columns: Columns, where: str) -> Columns:
    spread: Columns = {}
    for name, cells in columns.items():
        widths = sorted({len(cell) for cell in cells if isinstance(cell, list) and cell})
        if len(widths) > 1:
            raise DataError(
                f"The column {name!r} of {where} holds lists of {widths[0]} and of {widths[-1]} "
                "values. Give each sample as many."
            )
        if not widths:
            spread[name] = cells
            continue
        for place in range(widths[0]):
            spread[f"{name}_{place}"] = [
                cell[place] if isinstance(cell, list) and cell else cell or None for cell in cells
            ]
    return spread
