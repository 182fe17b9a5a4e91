"""Turns blocks of a table's rows into arrays. Each block is one unit of the cache."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.cache import UnitResult
from datamodules.common.names import column_key
from datamodules.errors import DataError
from datamodules.readers.cells import read_times
from datamodules.readers.delimited import is_number
from datamodules.readers.table import TableReader as Reader
from datamodules.tables import cells, inference
from datamodules.tables.schema import Request, Schema, category_key

MOST_LISTED_CELLS = 1000  # Of each block. The rows of any others are still reported as not finite.


def describe_table(
    places: Sequence[tuple[Any, str]], request: Request, known: Schema | None
) -> dict[str, Any]:
    """The schema and what the summary says of it, as JSON values."""
    readers = (Reader(place, name, _expected(request, known)) for place, name in places)
    first = next(readers)
    names = _own_names(first, _expected(request, known))
    columns = list(names)
    wanted = [name for name in columns if name not in request.ignore]
    if known:
        wanted = [name for name in wanted if name == request.label and not known.label_type]
    found = inference.sample_columns(chain([first], readers), [names[name] for name in wanted])
    if wanted and not any(map(len, found.values())):
        raise DataError(f"{first.name} has no rows with values.")
    sample = {name: found[names[name]] for name in wanted}
    schema, left_out = inference.infer_schema(columns, sample, request, known, first.name)
    examples = {
        name: inference.first_values(sample[name]) for name in schema.inputs if name in sample
    }
    words = [
        name
        for name in schema.categories
        if name in sample
        and name not in request.column_types
        and cells.is_text(sample[name].type)
        and not all(map(is_number, examples[name]))
    ]
    return {
        "schema": schema.state(),
        "columns": columns,
        "left_out": left_out,
        "first": examples,
        "taken_for_words": words,
    }


@dataclass(frozen=True)
class Converter:
    """Converts the blocks of one file.

    Attributes:
        names: The file's own spelling of each column's name.
        marks: The decimal mark of each numeric column.
    """

    reader: Reader
    schema: Schema
    names: dict[str, str]
    marks: dict[str, str | None]

    @classmethod
    def open(cls, place: Any, name: str, schema: Schema, request: Request) -> "Converter":
        expected = _expected(request, schema)
        reader = Reader(place, name, expected)
        names = _own_names(reader, expected)
        needed = [*schema.inputs, schema.label, schema.group]
        if missing := [column for column in needed if column is not None and column not in names]:
            raise DataError(f"{name} lacks the columns {missing}, which the training data has.")
        numeric = [column for column, length in schema.numbers.items() if not length]
        if schema.label and not schema.has_text_labels:
            numeric.append(schema.label)
        sample = {}
        for block in reader.blocks():
            rows = reader.parse(block, {}).slice(0, inference.sample_size(len(numeric)))
            sample = {column: cells.whole(rows[names[column]]) for column in numeric}
            break
        marks = cells.decimal_marks(sample, request.decimal, reader.usual_mark)
        return cls(reader, schema, names, marks)

    def convert(self, block: Any) -> UnitResult:
        schema, names = self.schema, self.names
        marks = {names[name]: mark for name, mark in self.marks.items()}
        rows = self.reader.parse(block, marks, [names[name] for name in schema.categories])
        columns = {name: cells.whole(rows[own]) for name, own in names.items()}
        try:
            arrays, details = self._arrays(columns, len(rows))
        except pa.ArrowException as error:
            raise DataError(
                f"{self.reader.name} has a column of another type than it is read as ({error}). "
                "Check column_types, or name the column in ignore."
            ) from None
        return UnitResult(arrays, details | {"rows": len(rows), "columns": list(names)})

    def _arrays(self, columns: dict[str, Any], count: int) -> tuple[dict[str, Any], dict[str, Any]]:
        schema, arrays = self.schema, {}
        numbers, bad_cells = read_inputs(columns, count, schema, self.marks, self.reader.name)
        keys = np.empty((count, len(schema.categories)), np.int64)
        categories, numeric_cells = [], []
        for at, name in enumerate(schema.categories):
            keys[:, at], found = cells.read_categories(columns[name])
            categories.append(found)
            numeric = [category_key(one) for one in found if is_number(one)]
            numeric_cells.append(int(np.isin(keys[:, at], numeric).sum()))
        details: dict[str, Any] = {"numeric_cells": numeric_cells, "labels": []}
        if schema.numbers:
            arrays["numbers.npy"] = numbers
        if schema.categories:
            arrays["categories.npy"] = keys
            arrays["spellings.npy"] = np.frombuffer(json.dumps(categories).encode(), np.uint8)
        if schema.label and schema.has_text_labels:
            labels, details["labels"] = cells.read_categories(columns[schema.label])
            arrays["labels.npy"] = np.where(labels == category_key(""), np.nan, labels)
        elif schema.label:
            values, bad = _read_numbers(columns, schema.label, self.marks, self.reader.name)
            arrays["labels.npy"] = values
            details["has_fractions"] = bool((values[np.isfinite(values)] % 1).any())
            if schema.label not in schema.numbers:
                bad_cells += bad
        if schema.group:
            arrays["groups.npy"] = cells.read_categories(columns[schema.group])[0]
        if schema.time:
            times = columns.get(schema.time, pa.nulls(count))
            arrays["times.npy"] = read_times({"time": times})
        return arrays, details | {"bad_cells": sorted(bad_cells)[:MOST_LISTED_CELLS]}


def read_inputs(
    columns: dict[str, Any], count: int, schema: Schema, marks: dict[str, str | None], where: str
) -> tuple[np.ndarray, list[tuple[int, str, str]]]:
    """The numeric inputs side by side, and the row, column and text of cells that are no number."""
    by_column, bad_cells, at = np.empty((len(schema.number_names), count)), [], 0
    for name, length in schema.numbers.items():
        if length:
            place = f"The column {name!r} of {where}"
            by_column[at : at + length] = cells.read_vectors(columns[name], length, place).T
        else:
            by_column[at], bad = _read_numbers(columns, name, marks, where)
            bad_cells += bad
        at += max(length, 1)
    return np.ascontiguousarray(by_column.T), bad_cells


def numbered_blocks(
    places: Sequence[tuple[Any, str]], schema: Schema, request: Request
) -> Iterator[tuple[int, int, Converter, Any]]:
    """Each block, behind the number of its file and its own number within that."""
    for file_number, (place, name) in enumerate(places):
        converter = Converter.open(place, name, schema, request)
        for block_number, block in enumerate(converter.reader.blocks()):
            yield file_number, block_number, converter, block


def _read_numbers(
    columns: dict[str, Any], name: str, marks: dict[str, str | None], where: str
) -> tuple[np.ndarray, list[tuple[int, str, str]]]:
    column = columns[name]
    values, rows = cells.read_numbers(column, marks.get(name), f"The column {name!r} of {where}")
    listed = rows[:MOST_LISTED_CELLS].tolist()
    return values, [(row, name, str(column[row].as_py())[:100]) for row in listed]


def _expected(request: Request, schema: Schema | None) -> list[str]:
    names = [request.label, request.group, *request.ignore, *request.column_types]
    return [name for name in (*names, *(schema.inputs if schema else ())) if name is not None]


def _own_names(reader: Reader, expected: Sequence[str]) -> dict[str, str]:
    """The reader's columns by the expected spelling: "Unit Price" can stand for "unit_price"."""
    absent = {column_key(name): name for name in expected if name not in reader.columns}
    return {
        own if own in expected else absent.pop(column_key(own), own): own for own in reader.columns
    }
