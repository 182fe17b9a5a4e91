"""Further columns of a table, which travel with each batch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError
from datamodules.preparing.kind import Context
from datamodules.preparing.split_data import Splits
from datamodules.readers.cells import to_numbers
from datamodules.readers.table import distinct_cells
from datamodules.targets.classes import class_numbers

INDEX = "index"


def with_extras(splits: Splits, names: Sequence[str], context: Context) -> Splits:
    """Gives the splits each sample's value in these columns, and reports the gaps."""
    data, extras = next(iter(splits.values())).data, {}
    for name in names:
        if name == INDEX:
            extras[name] = np.arange(len(data.samples))
            continue
        form = context.metadata["extras"][name]
        extras[name], gaps = _encode(name, data.samples.cells[f"extra {name}"], form)
        stand_in = "NaN" if form == "float32" else "-1"
        reason = f"its {name!r} is missing or unknown, so it is {stand_in} in batches"
        for split, own in splits.items():
            rows = own.rows.array()
            items = own.names_of(rows[gaps[rows]])
            context.report.add("missing extra", "noted", split, items, reason)
    data = replace(data, extras=extras)
    return {split: replace(own, data=data) for split, own in splits.items()}


def describe_extra(name: str, column: Any) -> str | list[str]:
    """How a column becomes a tensor: "int64", "float32", or indices into a list of texts."""
    texts, _ = distinct_cells(column)
    try:
        numbers = to_numbers(column, name)
    except DataError:
        return sorted(set(texts) - {""})
    return "int64" if (numbers % 1 == 0).all() else "float32"


def _encode(name: str, column: Any, form: str | list[str]) -> tuple[np.ndarray, np.ndarray]:
    """A value for each cell, and marks for the gaps. Those are NaN, or -1 among whole numbers."""
    texts, indices = distinct_cells(column)
    if isinstance(form, list):
        codes = class_numbers(texts, form)[indices]
        return codes, codes < 0
    numbers = to_numbers(column, f"The extra column {name!r}")
    gaps = np.isnan(numbers)
    if form == "float32":
        return numbers.astype(np.float32), gaps
    with suppress(pa.ArrowInvalid):  # Ids of 19 digits would not survive a float.
        return np.asarray(pa.array([text or "-1" for text in texts]).cast("int64"))[indices], gaps
    if (numbers % 1 > 0).any() or (abs(numbers) > 2**53).any():
        raise DataError(
            f"The extra column {name!r} must hold whole numbers that fit in int64, as it did in "
            "training. Round them."
        )
    return np.where(gaps, -1, numbers).astype(np.int64), gaps
