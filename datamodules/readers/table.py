"""Reads a whole table into Arrow. It is for tables that describe samples, and fit in memory."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.common.missing import cell_text
from datamodules.errors import DataError
from datamodules.sources import tables
from datamodules.sources.files import File
from datamodules.sources.hub import is_instance
from datamodules.sources.json_files import read_json
from datamodules.sources.parquet import open_parquet
from datamodules.sources.records import JSON_FORMATS, PARQUET_FORMATS


def read_table(
    given: Any,
    known: Collection[str] = (),
    column_names: Sequence[str] | None = None,
    is_data: Callable[[str], bool] | None = None,
) -> pa.Table:
    """The cells of a delimited file stay text, so that "007" keeps its zeros.

    Args:
        given: A `File`, a pandas DataFrame or Series, or an Arrow table. A frame's index is a
            column, unless it only numbers the rows.
        known: Column names that tell a delimited file's header from a title above it.
        column_names: The names of the columns of a delimited file that has no header.
        is_data: Whether a cell is surely a value. A first row with such a cell and no known name
            is no header, and the columns are then called "column 1" and so on.
    """
    if isinstance(given, pa.Table):
        return given
    if not isinstance(given, File):
        return _from_frame(given)
    if given.format in PARQUET_FORMATS:
        with open_parquet(given) as parquet:
            return parquet.read()
    if given.format in JSON_FORMATS:
        values = read_json(given)
        is_list = len(values) == 1 and isinstance(values[0], list)
        return from_records(values[0] if is_list else values, str(given))
    found = tables.read_table(given, known, (lambda _: True) if column_names else is_data)
    names = column_names or [n or tables.unnamed_column(i) for i, n in enumerate(found.columns)]
    tables.refuse_repeated_columns(names, given)
    rows = [cells for _, cells in found.rows()]
    return from_columns({name: [row[i] for row in rows] for i, name in enumerate(names)})


def is_frame(value: Any) -> bool:
    """Whether it is a table in memory."""
    is_pandas = any(is_instance(value, "pandas", name) for name in ("DataFrame", "Series"))
    return is_pandas or isinstance(value, pa.Table)


def from_records(records: Sequence[Any], where: str) -> pa.Table:
    """A column for each key that any record has."""
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise DataError(f"{where}, record {number}: expected an object, not {record!r:.40}.")
    names = dict.fromkeys(name for record in records for name in record)
    return from_columns({name: [record.get(name) for record in records] for name in names})


def from_columns(columns: Mapping[str, Any]) -> pa.Table:
    """From lists or pandas columns. One that mixes numbers and text becomes text."""
    arrays = {}
    for name, values in columns.items():
        try:
            arrays[name] = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            arrays[name] = pa.array([None if one is None else str(one) for one in values])
    return pa.table(arrays)


def distinct_cells(column: Any, text: Callable[[Any], str] = cell_text) -> tuple[list[str], Any]:
    """The text of each distinct cell, and for each row the index of its cell. A null is ""."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        column = pa.array(map(text, column.to_pylist()), pa.string())
    encoded = column.dictionary_encode()
    texts = [*map(text, encoded.dictionary.to_pylist()), ""]
    indices = encoded.indices.cast(pa.int32()).fill_null(len(texts) - 1)
    return texts, np.asarray(indices)


def _from_frame(frame: Any) -> pa.Table:
    frame = frame.to_frame() if frame.ndim == 1 else frame
    index = frame.index
    numbers_rows = index.name is None and index.dtype.kind in "iu" and frame.shape[1] > 1
    if not numbers_rows and index.name not in frame.columns:
        frame = frame.reset_index()
    names = [str(name).strip() for name in frame.columns]
    tables.refuse_repeated_columns(names, "The DataFrame")
    return from_columns({name: frame.iloc[:, i] for i, name in enumerate(names)})
