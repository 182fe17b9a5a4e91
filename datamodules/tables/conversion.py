"""Turns blocks of a table's rows into arrays. Each block is one unit of the cache."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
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
from datamodules.tables.schema import Request, Schema, category_key, category_of

MOST_LISTED_CELLS = 1000  # Of each block. The rows of any others are still reported as not finite.
_MISSING_VALUE_CODES = (-99999, -9999, -9999.9, -999, -999.9, -99.99, 999.9, 9999, 9999.9, 99999)

# A file, data set or Arrow table; what messages call it; and the columns that its folders give.
Place = tuple[Any, str, dict[str, str | None]]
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
        # Rows that name no split count as "train".
        splits = SplitColumns(schema.split, is_split_named=True).splits(rows, reader.name).clip(0)
        arrays: dict[str, np.ndarray] = {}
        details = {}
        for number in np.flatnonzero(np.bincount(splits)).tolist():
            own = rows.filter(splits == number) if schema.split else rows
            try:
                found, details[SPLITS[number]] = self._arrays(own)
            except pa.ArrowException as error:
                raise DataError(
                    f"{reader.name} has a column of another type than it is read as ({error}). "
                    "Check column_types, or name the column in ignore."
                ) from None
            arrays |= {f"{SPLITS[number]}-{name}.npy": values for name, values in found.items()}
        return UnitResult(arrays, {"splits": details, "columns": reader.columns})

    def _arrays(self, rows: pa.Table) -> tuple[dict[str, Any], dict[str, Any]]:
        schema, arrays = self.schema, {}
        columns = {n: cells.whole(rows[n]) for n in set(schema.used) & set(self.reader.columns)}
        by_column = np.empty((len(schema.number_names), len(rows)), self._dtype)
        bad_cells: list[BadCell] = []
        at = 0
        for name, length in schema.numbers.items():
            if length:
                by_column[at : at + length] = self._vectors(name, columns[name], length).T
            else:
                by_column[at] = self._numbers(name, columns[name], bad_cells)
            at += max(length, 1)
        details: dict[str, Any] = {"rows": len(rows), "codes": list(_codes(by_column, schema))}
        if schema.numbers:
            arrays["numbers"] = np.ascontiguousarray(by_column.T)
        if schema.categories:
            keys, spelt = zip(*(_categories(columns[n]) for n in schema.categories), strict=True)
            arrays["categories"] = np.stack(keys, axis=1)
            arrays["spellings"] = np.frombuffer(json.dumps([*map(list, spelt)]).encode(), np.uint8)
            details["spelling_bytes"] = len(arrays["spellings"])
            details["numeric_cells"] = [
                sum(count for text, count in found.items() if is_number(text)) for found in spelt
            ]
        if schema.label and schema.has_text_labels:
            labels, found = _categories(columns[schema.label])
            details["labels"] = list(found)
            arrays["labels"] = np.where(labels == category_key(""), np.nan, labels)
        elif label := schema.label:
            listed = [] if label in schema.numbers else bad_cells  # An input's are listed already.
            arrays["labels"] = values = self._numbers(label, columns[label], listed).astype(float)
            details["has_fractions"] = bool((values > np.floor(values)).any())
        if schema.label:
            details["has_labels"] = not np.isnan(arrays["labels"]).all()
        if schema.fold:
            arrays["folds"], found = _categories(columns[schema.fold])
            details["folds"] = list(found)
        if schema.group:
            arrays["groups"] = _groups([columns[name] for name in schema.group])
        if schema.time:
            arrays["times"] = cells.read_times({name: columns[name] for name in schema.time})
        if schema.keys:
            texts = [_key_text(columns.get(name, pa.nulls(len(rows)))) for name in schema.keys]
            batch = pa.record_batch(texts, schema.keys)
            arrays["keys"] = np.frombuffer(batch.serialize(), np.uint8)
        return arrays, details | {"bad_cells": sorted(bad_cells)[:MOST_LISTED_CELLS]}

    def _numbers(self, name: str, column: Any, bad_cells: list[BadCell]) -> np.ndarray:
        """The cells that are no numbers become NaN, and are added to `bad_cells`."""
        missing_values, where = self.schema.missing_values, self.reader.name
        if pa.types.is_floating(column.type) and not missing_values:
            return column.to_numpy(zero_copy_only=False)
        mark = self.marks[name] or cells.decimal_mark(column, self.reader.usual_mark)
        values, rows = cells.read_numbers(column, mark, f"The column {name!r} of {where}")
        for row in rows[:MOST_LISTED_CELLS].tolist():
            bad_cells.append((row, name, str(column[row].as_py()).strip()[:100]))
        codes = [*missing_values, *np.array(missing_values, np.float32)]
        return np.where(np.isin(values, codes), np.nan, values) if codes else values

    def _vectors(self, name: str, column: Any, length: int) -> np.ndarray:
        """A row of float64 for each cell. A missing vector is all NaN."""
        values, present = np.full((len(column), length), np.nan), column.drop_null()
        if not len(present):
            return values
        is_vector = cells.is_vector(column.type)
        if not is_vector or (pc.list_value_length(present).to_numpy() != length).any():
            raise DataError(
                f"The column {name!r} of {self.reader.name} needs vectors of {length} numbers in "
                "all rows. Give them all one length, or name the column in ignore."
            )
        values[cells.flags(column.is_valid())] = cells.floats(present.flatten()).reshape(-1, length)
        return values


def read_raw_rows(rows: Any, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """The numbers and the keys of the categories, from a DataFrame or a list of dicts."""
    if hasattr(rows, "columns"):
        table = from_frame(rows, unnamed_index=False)
    else:
        records = [{str(name): cell for name, cell in row.items()} for row in rows]
        shared = [name for name in schema.inputs if all(name in row for row in records)]
        table = from_columns({name: [row[name] for row in records] for name in shared})
    if missing := [name for name in schema.inputs if name not in table.column_names]:
        raise DataError(f"A row lacks the columns {missing}, which the training data has.")
    for field in table.schema:
        is_scalar = field.name in schema.inputs and not schema.numbers.get(field.name)
        if is_scalar and pa.types.is_nested(field.type):
            raise DataError(
                f"A row has several values for {field.name!r}. Give several rows as a list of "
                "dicts or a DataFrame."
            )
    inputs = Schema(schema.numbers, schema.categories, missing_values=schema.missing_values)
    arrays = Converter((table, "The input", {}), inputs, Request()).convert(table).arrays
    numbers = arrays.get("train-numbers.npy", np.empty((len(table), len(inputs.number_names))))
    keys = np.empty((len(table), len(inputs.categories)), np.int64)
    return numbers, arrays.get("train-categories.npy", keys)


def _open(place: Place, request: Request, known: Schema | None) -> TableReader:
    source, name, partition = place
    expected = {*request.named, *(known.used if known else ())}
    return TableReader(source, name, expected, request.column_names, request.separator, partition)


def _categories(column: Any) -> tuple[np.ndarray, Counter[str]]:
    """Each cell's `category_key`, and how often each category occurs."""
    if not pa.types.is_dictionary(column.type):
        column = cells.as_text(column).dictionary_encode()
    categories = [*map(category_of, cells.as_text(column.dictionary).to_pylist()), ""]
    indices = column.indices.cast(pa.int64()).fill_null(len(categories) - 1).to_numpy()
    counts: Counter[str] = Counter()
    for category, count in zip(categories, np.bincount(indices).tolist(), strict=False):
        if count:
            counts[category] += count
    return np.array(list(map(category_key, categories)), np.int64)[indices], counts


def _groups(columns: Sequence[Any]) -> np.ndarray:
    """One key for each row's cells together. It is that of "" if any of them is empty."""
    groups, *others = (_categories(column)[0] for column in columns)
    for position, keys in enumerate(others):
        is_empty = (groups == category_key("")) | (keys == category_key(""))
        mixed = hash_numbers(position, groups).view(np.int64) ^ keys
        groups = np.where(is_empty, category_key(""), mixed)
    return groups


def _key_text(column: Any) -> Any:
    if pa.types.is_nested(column.type) or "binary" in str(column.type):
        column = pa.array(map(str, column.to_pylist()))
    return pc.utf8_trim_whitespace(cells.as_text(column).fill_null(""))


def _codes(by_column: np.ndarray, schema: Schema) -> Iterator[tuple[str, float]]:
    """The columns with a number such as -9999 that lies far from all their other values."""
    extremes = np.stack([by_column.min(1), by_column.max(1)], 1)
    for at in np.flatnonzero(np.isnan(extremes[:, 0])):
        extremes[at] = np.fmin.reduce(by_column[at]), np.fmax.reduce(by_column[at])
    for at, end in np.argwhere(np.isin(extremes, np.array(_MISSING_VALUE_CODES, extremes.dtype))):
        values, code = by_column[at], extremes[at, end].item()
        if not (np.abs(values[values != code]) > abs(code) / 2).any():
            yield schema.number_names[at], code
