"""Reads a CSV, TSV, JSON or JSONL label file into columns."""

import json
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from datamodules.errors import DataError
from datamodules.images.formats import IMAGE_SUFFIXES, suffix_of
from datamodules.sources.tables import column_key, read_table

Columns = dict[str, list[Any]]


def read_columns(path: Path, known: Collection[str], is_image: Callable[[str], bool]) -> Columns:
    """The file's columns by name. Those without a name are called "column 1" and so on.

    Args:
        path: The label file.
        known: Column names that mark a header.
        is_image: Whether a cell names an image, which shows that a first row is no header.
    """
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers", ".parquet"):
        raise DataError(f"{path} is a {suffix} file. Save the labels as CSV, TSV, JSON or JSONL.")
    if suffix in (".json", ".jsonl", ".ndjson"):
        columns = _from_records(_json_records(path), path)
    else:
        columns = _from_table(path, known, is_image)
    if not any(columns.values()):
        raise DataError(f"{path} has no rows. It needs one for each image.")
    return columns


def _unnamed(position: int) -> str:
    return f"column {position + 1}"


def _is_image_name(cell: Any) -> bool:
    return isinstance(cell, str) and suffix_of(cell) in IMAGE_SUFFIXES


def _from_table(path: Path, known: Collection[str], is_image: Callable[[str], bool]) -> Columns:
    table = read_table(path, known)
    header, rows = table.columns, [cells for _, cells in table.rows()]
    keys = {column_key(name) for name in known}
    names_an_image = any(_is_image_name(name) or is_image(name) for name in header)
    if names_an_image and not any(column_key(name) in keys for name in header):
        header, rows = [""] * len(header), [header, *rows]
    columns: Columns = {}
    for position, name in enumerate(header):
        values = [row[position] for row in rows]
        if columns.get(name, values) != values:
            raise DataError(f"{path} has two different columns called {name!r}. Rename one.")
        name = "" if name == "Unnamed: 0" else name  # Row numbers that pandas saved twice.
        is_row_count = not name and any(header) and _counts_rows(values)
        if (any(values) and not is_row_count) or name:
            columns[name or _unnamed(position)] = values
    return columns


def _counts_rows(values: list[str]) -> bool:
    """pandas and R save their row numbers in a column without a name."""
    return all(map(str.isdigit, values)) and len(set(values)) == len(values)


def _json_records(path: Path) -> Iterable[Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise _invalid_json(path, error.lineno, error) from None
        return _json_lines(path, text)
    if path.suffix.lower() != ".json" and isinstance(document, dict):
        return [document]
    return _unwrap(document, path)


def _json_lines(path: Path, text: str) -> Iterable[Any]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield json.loads(line)
        except json.JSONDecodeError as error:
            raise _invalid_json(path, number, error) from None


def _invalid_json(path: Path, line: int, error: json.JSONDecodeError) -> DataError:
    return DataError(f"{path}, line {line}: not valid JSON ({error.msg}). Correct that line.")


def _unwrap(document: Any, path: Path) -> list[Any]:
    """The records of a list, of a list under one key, of `{image: label}` or of `{column: ...}`."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    tables = [
        key
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict | list)
    ]
    if len(tables) > 1:
        raise DataError(
            f"{path} holds several lists ({', '.join(tables[:5])}). "
            "Save one list with a record for each image."
        )
    if tables:
        return document[tables[0]]
    values = list(document.values())
    kinds = {type(value) for value in values}
    if kinds == {list} and len(values) > 1 and all(v and _is_image_name(v[0]) for v in values):
        raise DataError(
            f"{path} lists files under {', '.join(list(document)[:5])}. Save a label for each "
            'image instead, as in {"a.jpg": "cat"}.'
        )
    # Labels for images outnumber their own lengths; columns are longer than they are many.
    if (
        kinds in ({list}, {dict})
        and len(set(map(len, values))) == 1
        and len(values[0]) > len(values)
    ):
        by_column = [list(value.values()) if kinds == {dict} else value for value in values]
        if any(len(set(map(str, column))) == len(column) > 2 for column in by_column):
            return [dict(zip(document, row, strict=True)) for row in zip(*by_column, strict=True)]
    return [
        {"image": image, **(value if isinstance(value, dict) else {"label": value})}
        for image, value in document.items()
    ]


def _from_records(records: Iterable[Any], path: Path) -> Columns:
    rows = []
    for number, record in enumerate(records, 1):
        if isinstance(record, list):
            record = {_unnamed(position): value for position, value in enumerate(record)}
        if not isinstance(record, dict):
            raise DataError(
                f"{path}, record {number}: expected something like "
                f'{{"image": "a.jpg", "label": "cat"}}, but found {str(record)[:40]!r}.'
            )
        rows.append({name.strip(): value for name, value in record.items()})
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}
