"""Further columns of a table, which travel with each batch."""

from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError
from datamodules.readers.cells import to_numbers
from datamodules.readers.table import distinct_cells
from datamodules.targets.classes import class_numbers

INDEX = "index"


def check_extras(extras: Any) -> list[str]:
    names = [extras] if isinstance(extras, str) else extras or []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise DataError(f"extras must list names of columns, not {extras!r}.")
    return list(dict.fromkeys(names))


def describe_extra(name: str, column: Any) -> str | list[str]:
    """How a column becomes a tensor: "int64", "float32", or indices into a list of texts."""
    texts, _ = distinct_cells(column)
    try:
        numbers = to_numbers(column, name)
    except DataError:
        return sorted(set(texts) - {""})
    return "int64" if (numbers % 1 == 0).all() else "float32"


def encode_extra(name: str, column: Any, form: str | list[str]) -> tuple[np.ndarray, np.ndarray]:
    """A value for each cell, and marks for the gaps. Those are NaN, or -1 among whole numbers."""
    texts, indices = distinct_cells(column)
    if isinstance(form, list):
        codes = class_numbers(texts, form)[indices]
        return codes, codes < 0
    if form == "float32":
        numbers = to_numbers(column, f"The extra column {name!r}")
        return numbers.astype(np.float32), np.isnan(numbers)
    try:  # Ids of 19 digits would not survive a float.
        whole = pa.array([text or None for text in texts]).cast(pa.int64())
    except pa.ArrowInvalid:
        numbers = to_numbers(pa.array(texts), f"The extra column {name!r}")
        if (numbers % 1 > 0).any() or (abs(numbers) > 2**53).any():
            raise DataError(
                f"The extra column {name!r} must hold whole numbers that fit in int64, as it did "
                "in training. Round them."
            ) from None
        whole = pa.array(numbers, from_pandas=True).cast(pa.int64())
    return np.asarray(whole.fill_null(-1))[indices], np.asarray(whole.is_null())[indices]
