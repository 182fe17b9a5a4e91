"""Turns blocks of a table's rows into arrays. Each block is one unit of the cache."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.cache import UnitResult
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.loading.hashing import hash_numbers
from datamodules.preparing.split_columns import SPLITS, SplitColumns
from datamodules.readers import cells
from datamodules.readers.delimited import is_number
from datamodules.readers.table import TableReader, from_columns, from_frame
from datamodules.sources.ledger import Ledger
from datamodules.tables.inference import Inference, sample_columns, sample_size
from datamodules.tables.schema import KEY_SEPARATOR, Request, Schema, category_key, category_of

MOST_LISTED_CELLS = 1000  # Of each block. The rows of any others are still reported as not finite.
_MISSING_VALUE_CODES = (-99999, -9999, -9999.9, -999, -999.9, -99.99, 999.9, 9999, 9999.9, 99999)

# A file, data set or Arrow table; what messages call it; and the columns that its folders give.
Place = tuple[Any, str, dict[str, str | None]]
Columns = Mapping[str, Any]
BadCell = tuple[int, str, str]  # The row, column and text of a cell that is no number.


def describe_table(places: Sequence[Place], request: Request, known: Schema | None) -> Any:
    """The schema, and a ledger's state on how it was found."""
    readers = (_open(place, request, known) for place in places)
    first, ledger = next(readers), Ledger(request.ignore)
    columns = list(ledger.open(dict.fromkeys(first.columns)))
    # Where the inputs are known, only the other columns need a look.
    inputs = set(known.inputs if known else ())
    wanted = [name for name in columns if name not in inputs]
    if known and not (request.is_main or known.label_type is None):
        wanted = []
    sample = sample_columns(chain([first], readers), wanted)
    if wanted and not sample:
        raise DataError(f"{first.name} has no rows.")
    inference = Inference(columns, sample, request, ledger, first.name)
    schema = inference.schema_like(known) if known else inference.new_schema()
    return {
        "schema": schema.state(),
        "columns": first.columns,
        "ledger": ledger.state(),
        "starts_with_words": [] if known else inference.start_with_words(schema.categories),
    }


class Converter:
    """Converts the blocks of one file.

    Attributes:
        marks: The decimal mark of each numeric column, unless its first cells are whole numbers.
    """

    def __init__(self, place: Place, schema: Schema, request: Request) -> None:
        reader = _open(place, request, schema)
        self.reader, self.schema = reader, schema
        # New data need not have the ids.
        accepted = set(reader.columns) | (set(schema.ids) - set(schema.inputs))
        if missing := [name for name in schema.used if name not in accepted]:
            raise DataError(
                f"{reader.name} lacks the columns {missing}, which the training data has. Its own "
                f"are {some(reader.columns, 30)}. If it has no header, pass column_names=."
            )
        numeric = [name for name, length in schema.numbers.items() if not length]
        if schema.label and not schema.has_text_labels:
            numeric.append(schema.label)
        self.marks: dict[str, str | None] = dict.fromkeys(numeric, request.decimal)
        for block in islice(reader.blocks(), 1) if request.decimal is None else ():
            rows = reader.parse(block, {}).slice(0, sample_size(len(numeric)))
            for name in numeric:
                column = cells.whole(rows[name])
                if cells.is_text(column.type) and cells.matches(column, "[.,]").any():
                    self.marks[name] = cells.decimal_mark(column, reader.usual_mark)
        # Only a table in memory is sure to have the same types in all its rows.
        table = place[0].rename_columns(reader.columns) if isinstance(place[0], pa.Table) else None
        is_narrow = table and all(table[name].type == pa.float32() for name in schema.numbers)
        self._dtype = np.float32 if is_narrow else np.float64

    def convert(self, block: Any) -> UnitResult:
        """The arrays and the details are those of each split that the block has rows of."""
        schema, reader = self.schema, self.reader
        keys = set(schema.keys)  # They are kept as they are spelt.
        marks = {n: mark or reader.usual_mark for n, mark in self.marks.items() if n not in keys}
        rows = reader.parse(block, marks, schema.categories)
        arrays: dict[str, np.ndarray] = {}
        details = {}
        for split, own in self._by_split(rows):
            columns = {
                name: cells.whole(own[name]) for name in set(schema.used) & set(reader.columns)
            }
            try:
                found, details[split] = self._arrays(columns, len(own))
            except pa.ArrowException as error:
                raise DataError(
                    f"{self.reader.name} has a column of another type than it is read as "
                    f"({error}). Check column_types, or name the column in ignore."
                ) from None
            arrays |= {f"{split}-{name}.npy": values for name, values in found.items()}
        return UnitResult(arrays, {"splits": details, "columns": reader.columns})

    def _by_split(self, rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        """Rows that name no split count as "train"."""
        names = self.schema.split
        numbers = SplitColumns(names, is_split_named=True).splits(rows, self.reader.name).clip(0)
        for number in range(numbers.max(initial=0) + 1):
            if (is_own := numbers == number).any():
                yield SPLITS[number], rows.filter(is_own) if names else rows

    def _arrays(self, columns: Columns, count: int) -> tuple[dict[str, Any], dict[str, Any]]:
        schema, arrays, where = self.schema, {}, self.reader.name
        usual = self.reader.usual_mark
        marks = {n: mark or cells.decimal_mark(columns[n], usual) for n, mark in self.marks.items()}
        by_column = np.empty((len(schema.number_names), count), self._dtype)
        bad_cells = _read_inputs(columns, schema, marks, where, by_column)
        details: dict[str, Any] = {"rows": count, "codes": list(_codes(by_column, schema))}
        if schema.numbers:
            arrays["numbers"] = np.ascontiguousarray(by_column.T)
        if schema.categories:
            keys, counts = zip(
                *(_read_categories(columns[n]) for n in schema.categories), strict=True
            )
            arrays["categories"] = np.stack(keys, axis=1)
            arrays["spellings"] = np.frombuffer(
                json.dumps(list(map(list, counts))).encode(), np.uint8
            )
            details["spelling_bytes"] = len(arrays["spellings"])
            details["numeric_cells"] = [
                sum(count for text, count in found.items() if is_number(text)) for found in counts
            ]
        if schema.label and schema.has_text_labels:
            labels, found = _read_categories(columns[schema.label])
            arrays["labels"] = np.where(labels == category_key(""), np.nan, labels)
            details["labels"] = list(found)
        elif schema.label:
            values, bad = _read_numbers(columns, schema.label, schema, marks, where)
            arrays["labels"] = values
            details["has_fractions"] = bool((values > np.floor(values)).any())
            bad_cells += [] if schema.label in schema.numbers else bad
        if schema.label:
            details["has_labels"] = not np.isnan(arrays["labels"]).all()
        if schema.fold:
            arrays["folds"], found = _read_categories(columns[schema.fold])
            details["folds"] = list(found)
        if schema.group:
            arrays["groups"] = _read_groups([columns[name] for name in schema.group])
        if schema.time:
            arrays["times"] = cells.read_times({name: columns[name] for name in schema.time})
        if schema.keys:
            keys = tuple(columns.get(name, pa.nulls(count)) for name in schema.keys)
            arrays["keys"], arrays["key_lengths"] = _joined_text(keys)
        return arrays, details | {"bad_cells": sorted(bad_cells)[:MOST_LISTED_CELLS]}


def read_raw_rows(rows: Any, schema: Schema, fills: bool) -> tuple[np.ndarray, np.ndarray]:
    """The numbers and the keys of the categories, from a DataFrame or a list of dicts.

    Unless the caller `fills` in for them, a missing number is an error.
    """
    if hasattr(rows, "columns"):
        table = from_frame(rows, unnamed_index=False)
    else:
        records = [{str(name): cell for name, cell in row.items()} for row in rows]
        shared = [name for name in schema.inputs if all(name in row for row in records)]
        table = from_columns({name: [row[name] for row in records] for name in shared})
    if missing := [name for name in schema.inputs if name not in table.column_names]:
        raise DataError(f"A row lacks the columns {missing}, which the training data has.")
    columns = {name: cells.whole(table[name]) for name in schema.inputs}
    for name, column in columns.items():
        if pa.types.is_nested(column.type) and not schema.numbers.get(name):
            raise DataError(
                f"A row has several values for {name!r}. Give several rows as a list of dicts or "
                "a DataFrame."
            )
    plain = [name for name, length in schema.numbers.items() if not length]
    marks = {name: cells.decimal_mark(columns[name], ".") for name in plain}
    by_column = np.empty((len(schema.number_names), len(table)))
    _read_inputs(columns, schema, marks, "the rows", by_column)
    if not fills and not np.isfinite(by_column).all():
        row, at = np.argwhere(~np.isfinite(by_column.T))[0]
        raise DataError(
            f"Column {schema.number_names[at]!r} of row {row} has no finite value. Give it one, "
            "or train with fill."
        )
    keys = np.array([_read_categories(columns[name])[0] for name in schema.categories], np.int64)
    return np.ascontiguousarray(by_column.T), keys.reshape(len(schema.categories), len(table)).T


def _open(place: Place, request: Request, known: Schema | None) -> TableReader:
    source, name, partition = place
    expected = {*request.named, *(known.used if known else ())}
    return TableReader(source, name, expected, request.column_names, request.separator, partition)


def _read_inputs(
    columns: Columns, schema: Schema, marks: Mapping[str, str | None], where: str, out: np.ndarray
) -> list[BadCell]:
    """Writes each numeric input into a row of `out`."""
    bad_cells, at = [], 0
    for name, length in schema.numbers.items():
        if length:
            place = f"The column {name!r} of {where}"
            out[at : at + length] = _read_vectors(columns[name], length, place).T
        elif pa.types.is_floating(columns[name].type) and not schema.missing_values:
            out[at] = columns[name].to_numpy(zero_copy_only=False)
        else:
            out[at], bad = _read_numbers(columns, name, schema, marks, where)
            bad_cells += bad
        at += max(length, 1)
    return bad_cells


def _read_numbers(
    columns: Columns, name: str, schema: Schema, marks: Mapping[str, str | None], where: str
) -> tuple[np.ndarray, list[BadCell]]:
    column = columns[name]
    values, rows = cells.read_numbers(column, marks.get(name), f"The column {name!r} of {where}")
    if schema.missing_values:
        codes = [*schema.missing_values, *np.array(schema.missing_values, np.float32)]
        values = np.where(np.isin(values, codes), np.nan, values)
    listed = rows[:MOST_LISTED_CELLS].tolist()
    return values, [(row, name, str(column[row].as_py()).strip()[:100]) for row in listed]


def _read_vectors(column: Any, length: int, where: str) -> np.ndarray:
    """A row of float64 for each cell. A missing vector is all NaN."""
    values, present = np.full((len(column), length), np.nan), cells.flags(column.is_valid())
    if not present.any():
        return values
    is_vector = cells.is_vector(column.type)
    lengths = pc.list_value_length(column).drop_null().to_numpy() if is_vector else None
    if lengths is None or (lengths != length).any():
        found = column.type if lengths is None else f"one of {lengths[lengths != length][0]}"
        raise DataError(
            f"{where} needs vectors of {length} numbers, but holds {found}. "
            "Give them all one length, or name the column in ignore."
        )
    values[present] = cells.floats(column.flatten()).reshape(-1, length)
    return values


def _read_categories(column: Any) -> tuple[np.ndarray, dict[str, int]]:
    """Each cell's `category_key`, and how often each category occurs."""
    if not pa.types.is_dictionary(column.type):
        column = cells.as_text(column).dictionary_encode()
    categories = [*map(category_of, cells.as_text(column.dictionary).to_pylist()), ""]
    indices = column.indices.cast(pa.int64()).fill_null(len(categories) - 1).to_numpy()
    counts: dict[str, int] = {}
    for category, count in zip(categories, np.bincount(indices).tolist(), strict=False):
        if count:
            counts[category] = counts.get(category, 0) + count
    return np.array(list(map(category_key, categories)), np.int64)[indices], counts


def _read_groups(columns: Sequence[Any]) -> np.ndarray:
    """One key for each row's cells together. It is that of "" if any of them is empty."""
    groups, *others = (_read_categories(column)[0] for column in columns)
    for position, keys in enumerate(others):
        is_empty = (groups == category_key("")) | (keys == category_key(""))
        mixed = hash_numbers(position, groups).view(np.int64) ^ keys
        groups = np.where(is_empty, category_key(""), mixed)
    return groups


def _joined_text(columns: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The UTF-8 of each row's cells, one row after another, and each row's length."""
    texts = [
        pa.array(map(str, column.to_pylist()), pa.string())
        if pa.types.is_nested(column.type) or "binary" in str(column.type)
        else pc.utf8_trim_whitespace(cells.as_text(column).fill_null(""))
        for column in columns
    ]
    cleaned = (pc.replace_substring(text, KEY_SEPARATOR, " ") for text in texts)
    joined = pc.binary_join_element_wise(*cleaned, "", KEY_SEPARATOR)
    lengths = pc.binary_length(joined).to_numpy()
    return np.frombuffer(joined.buffers()[2], np.uint8, lengths.sum()), lengths


def _codes(by_column: np.ndarray, schema: Schema) -> Iterator[tuple[str, float]]:
    """The columns with a number such as -9999 that lies far from all their other values."""
    extremes = np.stack([by_column.min(1), by_column.max(1)], 1)
    for at in np.flatnonzero(np.isnan(extremes[:, 0])):
        extremes[at] = np.fmin.reduce(by_column[at]), np.fmax.reduce(by_column[at])
    for at, end in np.argwhere(np.isin(extremes, np.array(_MISSING_VALUE_CODES, extremes.dtype))):
        values, code = by_column[at], extremes[at, end].item()
        if not (np.abs(values[values != code]) > abs(code) / 2).any():
            yield schema.number_names[at], code
