"""Reads a label file into columns: a table, JSON, parquet, or lines of `path label`."""

import io
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any

from datamodules.common.limits import MAX_CSV_ROW_BYTES
from datamodules.common.names import column_key
from datamodules.errors import DataError
from datamodules.images.formats import IMAGE_SUFFIXES
from datamodules.images.listing.label_sources import LabelFrame
from datamodules.images.listing.matching import is_image_name
from datamodules.readers.delimited import SAMPLE_ROWS, SEPARATORS, open_delimited, unnamed_column
from datamodules.readers.json_rows import JSON_FORMATS, read_json
from datamodules.readers.parquet import open_parquet
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger
from datamodules.targets.label_columns import Columns
from datamodules.targets.tasks import OtherTask, other_task_error

_DEEPEST_CELL = 20
_MOST_EMPTY_CELLS = 10_000_000
_PATH_AND_REST = re.compile(rf"(.+?\.(?:{'|'.join(IMAGE_SUFFIXES)})|\S+) +(.+)", re.IGNORECASE)
_SAVE_A_TABLE = "For classes, save a table with an image and its label in each row."


def read_columns(
    file: File | LabelFrame, known: Collection[str], is_image: Callable[[str], bool], ledger: Ledger
) -> Columns:
    """The file's columns by name. Those without a name are called "column 1" and so on.

    Args:
        file: The label file.
        known: Column names that mark a header.
        is_image: Whether a cell names an image, which shows that a first row is no header.
        ledger: Gets the keys of a JSON file that hold no rows.
    """
    if isinstance(file, LabelFrame):
        columns = file.columns()
    else:
        columns = _read_file(file, known, is_image, ledger)
    if not any(columns.values()):
        raise DataError(f"{file} has no rows. It needs one for each image.")
    return columns


def _read_file(
    file: File, known: Collection[str], is_image: Callable[[str], bool], ledger: Ledger
) -> Columns:
    if file.format in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DataError(
            f"{file} is a {file.format} file. Save the labels as CSV, TSV, JSON or parquet."
        )
    if file.format in (".yaml", ".yml", ".xml"):
        evidence = f"{file} is a {file.format} file, as the YOLO and Pascal VOC layouts have"
        raise other_task_error("detection", evidence, _SAVE_A_TABLE)
    if file.format == ".parquet":
        with open_parquet(file) as parquet:
            columns = parquet.read().to_pydict()
        # pandas saves an index without a name like this.
        return {re.sub(r"__index_level_(\d+)__", r"level_\1", n): c for n, c in columns.items()}
    if file.format in JSON_FORMATS:
        return columns_of_records(_json_records(file, ledger), file)
    if rows := _spaced_rows(file, is_image):
        return _from_spaced_rows(rows, known, is_image, file)
    table = open_delimited(file, known, lambda cell: is_image_name(cell) or is_image(cell))
    return _from_rows(table.columns, [cells for _, cells in table.rows()], file)


def _from_rows(header: list[str], rows: list[list[str]], file: File) -> Columns:
    columns: Columns = {}
    for position, name in enumerate(header):
        values = [row[position] for row in rows]
        if columns.get(name, values) != values:
            raise DataError(f"{file} has two different columns called {name!r}. Rename one.")
        if not name and any(header) and _are_row_numbers(values):
            name = f"Unnamed: {position}"  # What pandas calls it, and so known for a row counter.
            name = f"{name}.1" if name in header else name
        if name or any(values):
            columns[name or unnamed_column(position)] = values
    return columns


def _are_row_numbers(values: list[str]) -> bool:
    """pandas and R save their row numbers in a column without a name."""
    return all(map(str.isdigit, values)) and len(set(values)) == len(values)


def _lines(file: File) -> Iterator[str]:
    with file.open() as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig")
        try:
            while line := text.readline(MAX_CSV_ROW_BYTES):
                if line.strip() and not line.startswith("# "):
                    yield line.strip()
                if len(line) == MAX_CSV_ROW_BYTES:
                    raise DataError(f"{file} has a line of over {len(line):,} characters.")
        except UnicodeDecodeError:
            raise DataError(f"{file} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from None


def _spaced_rows(file: File, is_image: Callable[[str], bool]) -> list[list[str]] | None:
    """The rows of a list such as ImageNet's `path label`, or None if the file is no such list."""

    def is_spaced(line: str) -> bool:
        match = _PATH_AND_REST.fullmatch(line[:1000])
        if not match or any(mark in match[1] + match[2][0] for mark in SEPARATORS):
            return False
        if is_image_name(match[1]):
            return True
        return not any(mark in line for mark in SEPARATORS) and not is_image(line)

    first_lines = list(islice(_lines(file), SAMPLE_ROWS))
    if 2 * sum(map(is_spaced, first_lines)) <= len(first_lines):
        return None
    matches = ((line, _PATH_AND_REST.fullmatch(line)) for line in _lines(file))
    return [list(match.groups()) if match else [line, ""] for line, match in matches]


def _from_spaced_rows(
    rows: list[list[str]], known: Collection[str], is_image: Callable[[str], bool], file: File
) -> Columns:
    """What follows the path is one label, unless it is as many numbers or names in each row."""
    first = [rows[0][0], *rows[0][1].split()]
    has_header = not any(is_image_name(word) or is_image(word) for word in first) and (
        not {column_key(name) for name in known}.isdisjoint(map(column_key, first))
    )
    rows = rows[1:] if has_header else rows
    words = [[path, *rest.split()] for path, rest in rows]
    widths = set(map(len, words))
    if has_header and widths == {len(first)}:
        return _from_rows(first, words, file)
    if has_header and len(first) != 2:
        raise DataError(
            f"The rows of {file} do not all have the {len(first)} cells of its header. "
            "Put commas or tabs between the cells."
        )
    are_numbers = all(re.fullmatch(r"[-\d.]+", word) for row in words for word in row[1:])
    if len(widths) == 1 and are_numbers:
        return _from_rows([""] * widths.pop(), words, file)
    return _from_rows(first if has_header else ["", ""], rows, file)


def _json_records(file: File, ledger: Ledger) -> list[Any]:
    values = read_json(file)
    if len(values) > 1 or (file.format != ".json" and isinstance(values[0], dict)):
        return values
    if not isinstance(values[0], dict):
        return values[0] if isinstance(values[0], list) else values
    return _unwrap(ledger.open(values[0]), file, ledger)


def _unwrap(document: dict[str, Any], file: File, ledger: Ledger) -> list[Any]:
    """The records of a list under one key, of `{image: label}` or of `{column: ...}`."""
    _refuse_deep_nesting(document, file)
    tables = [
        key
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict | list)
    ]
    if "images" in tables and "annotations" in tables:
        tasks: dict[str, OtherTask] = {"caption": "captioning", "segments_info": "segmentation"}
        found = (task for key, task in tasks.items() if key in document["annotations"][0])
        evidence = f"{file} holds annotations in COCO's format"
        raise other_task_error(next(found, "detection"), evidence, _SAVE_A_TABLE)
    if len(tables) > 1:
        raise DataError(
            f"{file} holds several lists ({', '.join(tables[:5])}). Save one list with a record "
            "for each image, or name the others in ignore=."
        )
    if tables:
        records = document.pop(tables[0])
        ledger.close(document, "key", file.name)
        return records
    values = list(document.values())
    kinds = {type(value) for value in values}
    if kinds == {list} and len(values) > 1 and all(v and is_image_name(v[0]) for v in values):
        raise DataError(
            f"{file} lists files under {', '.join(list(document)[:5])}. Save a label for each "
            'image instead, as in {"a.jpg": "cat"}.'
        )
    # Labels for images outnumber their own lengths; columns are longer than they are many.
    is_regular = kinds in ({list}, {dict}) and len(set(map(len, values))) == 1
    if is_regular and len(values[0]) > len(values):
        by_column = [list(value.values()) if kinds == {dict} else value for value in values]
        if any(len(set(map(str, column))) == len(column) > 2 for column in by_column):
            return [dict(zip(document, row, strict=True)) for row in zip(*by_column, strict=True)]
    return [
        {"image": image, **(value if isinstance(value, dict) else {"label": value})}
        for image, value in document.items()
    ]


def _refuse_deep_nesting(value: Any, file: File | str) -> None:
    """Python cannot compare or print what is nested nearly as deeply as its parser allows."""
    level = [value]
    for _ in range(_DEEPEST_CELL):
        contents = (item.values() if isinstance(item, dict) else item for item in level)
        level = [inner for items in contents for inner in items if isinstance(inner, dict | list)]
    if level:
        raise DataError(
            f"{file} is nested more than {_DEEPEST_CELL} levels deep. Save a list of records such "
            'as {"image": "a.jpg", "label": "cat"}.'
        )


def columns_of_records(records: list[Any], file: File | str) -> Columns:
    _refuse_deep_nesting(records, file)
    rows = []
    for number, record in enumerate(records, 1):
        if isinstance(record, list):
            record = {unnamed_column(position): value for position, value in enumerate(record)}
        if not isinstance(record, dict):
            raise DataError(
                f"{file}, record {number}: expected something like "
                f'{{"image": "a.jpg", "label": "cat"}}, but found {str(record)[:40]!r}.'
            )
        rows.append({name.strip(): value for name, value in record.items()})
    names = dict.fromkeys(name for row in rows for name in row)
    if len(names) * len(rows) > max(100 * sum(map(len, rows)), _MOST_EMPTY_CELLS):
        raise DataError(
            f"The {len(rows):,} records of {file} have {len(names):,} different keys. Give each "
            'record the same keys, as in {"image": "a.jpg", "label": "cat"}.'
        )
    return {name: [row.get(name) for row in rows] for name in names}
