"""Reads any table into Arrow: whole, or a block of rows at a time."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from datamodules.common.limits import MAX_EMPTY_CELLS
from datamodules.common.missing import cell_text
from datamodules.common.names import COLUMNS, column_key, find_column
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.readers import cells, delimited
from datamodules.readers.delimited import (
    Block,
    DelimitedFile,
    open_delimited,
    refuse_repeated_columns,
    unnamed_column,
)
from datamodules.readers.json_rows import JSON_FORMATS, read_json
from datamodules.readers.parquet import (
    PARQUET_FORMATS,
    Partition,
    open_parquet,
    parquet_batches,
    partition_of,
)
from datamodules.sources import hub
from datamodules.sources.files import File
from datamodules.sources.finding import find_files
from datamodules.sources.hub import is_instance

# In a table's metadata: a JSON list of the keys that a document had beside its list of rows.
UNUSED_KEYS = b"unused_keys"

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 1 << 10, 1 << 16
_CATEGORY = pa.dictionary(pa.int32(), pa.string())
_NULLS = [spelt for word in cells.NO_NUMBER for spelt in (word, word.upper())] + ["NaN", "None"]


def read_table(
    given: Any,
    known: Collection[str] = (),
    column_names: Sequence[str] | None = None,
    is_data: Callable[[str], bool] | None = None,
) -> pa.Table:
    """A table that fits in memory. A delimited file's cells stay text, so "007" keeps its zeros.

    JSON may hold records, a list of them under one key, a dict of columns, or a mapping such as
    {"a.jpg": "cat"}. That gives the columns "id" and "label", or "id" and the inner keys.

    Args:
        given: A `File`, a folder of parquet files, a DataFrame or Series, or an Arrow table. A
            frame's index is a column, unless it only numbers the rows.
        known: Column names that tell a delimited file's header from a title above it.
        column_names: The names of the columns of a delimited file that has no header.
        is_data: Whether a cell is surely a value. A first row with such a cell and no known name
            is no header, and the columns are then called "column 1" and so on.
    """
    if not isinstance(given, File):
        return from_frame(given)
    if given.format in _SPREADSHEETS:
        raise DataError(f"{given} is a {given.format} file. Save it as CSV, TSV, JSON or parquet.")
    if given.format in PARQUET_FORMATS or given.is_folder():
        found = find_files(given, PARQUET_FORMATS, natural=True)
        return _join(list(map(_read_parquet, found.files, map(partition_of, found.names))), given)
    if given.format in JSON_FORMATS:
        return _from_json(given, column_names)
    file = open_delimited(given, known, is_data, column_names)
    blocks = [_parse(file, block, file.names, {}, ()) for block in file.blocks()]
    table = pa.concat_tables(blocks or [_from_rows([], file.names)])
    columns: dict[str, Any] = {}
    for name, given_name, column in zip(file.names, file.columns, table.columns, strict=True):
        column = pc.utf8_trim_whitespace(column)
        if name in columns and not column.equals(columns[name]):
            raise DataError(f"{given} has two different columns called {name!r}. Rename one.")
        if given_name or not file.header_line or pc.any(pc.not_equal(column, "")).as_py():
            columns[name] = column
    table = pa.table(columns)
    return table.filter(pc.not_equal(table[0], "")) if len(file.columns) == 1 else table


class TableReader:
    """Reads a table of any size. Drawing its blocks is cheap, and parsing can run on any thread.

    Args:
        place: A file, a `datasets.Dataset` or an Arrow table.
        name: What messages call it.
        known: The columns that it is expected to have. "Unit Price" then reads as "unit_price".
        column_names: For a delimited file without a header.
        separator: For a delimited file, if it should not be detected.
        partition: Further columns for each row of a parquet file.

    Attributes:
        columns: The names of its columns.
        usual_mark: The decimal mark to assume if no cell of a column shows it.
    """

    def __init__(
        self,
        place: Any,
        name: str,
        known: Collection[str] = (),
        column_names: Sequence[str] | None = None,
        separator: str | None = None,
        partition: Partition | None = None,
    ) -> None:
        self.name, self._place, self._partition = name, place, partition or {}
        self.usual_mark: str | None = "."
        if not isinstance(place, File):
            names = list(place.column_names)
        elif place.format in PARQUET_FORMATS:
            with open_parquet(place) as parquet:
                names = list(dict.fromkeys([*parquet.schema_arrow.names, *self._partition]))
        elif place.format in JSON_FORMATS:
            self._place = _from_json(place, column_names)
            names = self._place.column_names
        else:
            file = open_delimited(place, known, None, column_names, separator)
            self._place = file if column_names else file.with_header_checked(known)
            self._place.refuse_units()
            names = self._place.names
            refuse_repeated_columns(names, name, "If it has no header, pass column_names=.")
            self.usual_mark = None if file.separator == ";" else "."
        absent = {column_key(one): one for one in sorted(set(known) - set(names))}
        self.columns = [one if one in known else absent.pop(column_key(one), one) for one in names]

    def blocks(self) -> Iterator[Any]:
        """What `parse` takes."""
        place = self._place
        if isinstance(place, DelimitedFile):
            yield from place.blocks(refuse_totals=True)
        elif isinstance(place, File):
            for batch in parquet_batches(place, self._block_rows(0), 4 * delimited.BLOCK_BYTES):
                yield _with_partition(pa.Table.from_batches([batch]), self._partition)
        elif isinstance(place, pa.Table):
            rows = self._block_rows(place.nbytes // max(len(place), 1))
            yield from (place.slice(start, rows) for start in range(0, len(place), rows))
        else:
            rows = self._block_rows(place.data.nbytes // max(len(place.data), 1))
            for table in place.with_format("arrow").iter(rows):
                yield _with_class_labels(table, place.features)

    def parse(
        self, block: Any, marks: Mapping[str, str | None], categories: Collection[str] = ()
    ) -> pa.Table:
        """The block as an Arrow table, in which any column may still be text.

        Args:
            block: One of `blocks`.
            marks: The decimal mark of each numeric column. It only makes parsing faster.
            categories: The columns with few different values. So does this.
        """
        if isinstance(block, Block):
            return _parse(self._place, block, self.columns, marks, categories)
        return block.rename_columns(self.columns)

    def _block_rows(self, row_bytes: int) -> int:
        rows = delimited.BLOCK_BYTES // max(row_bytes, 8 * len(self.columns), 1)
        return min(max(rows, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)


def is_frame(value: Any) -> bool:
    """Whether `read_table` takes it as a table in memory."""
    return hub.is_frame(value) or is_instance(value, "pandas", "Series")


def from_frame(frame: Any, where: str = "The DataFrame", unnamed_index: bool = True) -> pa.Table:
    """From pandas, Polars or Arrow. A pandas index with a name, or with dates, is a column.

    Args:
        frame: The table.
        where: What messages call it.
        unnamed_index: Whether any other index is one too, unless it only numbers the rows.
    """
    if not hasattr(frame, "iloc"):
        table = frame if isinstance(frame, pa.Table) else frame.to_arrow()
        refuse_repeated_columns(table.column_names, where)
        return table
    frame = frame.to_frame() if frame.ndim == 1 else frame
    index = frame.index
    numbers_rows = index.dtype.kind in "iu" and frame.shape[1] > 1
    is_dated = index.dtype.kind == "M" or is_instance(index, "pandas", "PeriodIndex")
    is_wanted = any(index.names) or is_dated or (unnamed_index and not numbers_rows)
    columns = []
    for level, name in enumerate(index.names if is_wanted else ()):
        name = name or ("index" if index.nlevels == 1 else f"level_{level}")
        if name not in frame.columns:
            columns.append((name, index.get_level_values(level).to_series()))
    columns += frame.items()
    refuse_repeated_columns((str(name).strip() for name, _ in columns), where)
    return from_columns({str(name).strip(): _in_plain_types(values) for name, values in columns})


def from_records(records: Sequence[Any], where: str) -> pa.Table:
    """A column for each key that any record has."""
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise DataError(f"{where}, record {number}: expected an object, not {record!r:.40}.")
    names = dict.fromkeys(name for record in records for name in record)
    if len(names) * len(records) > max(100 * sum(map(len, records)), MAX_EMPTY_CELLS):
        raise DataError(
            f"The {len(records):,} records of {where} have {len(names):,} different keys. Give "
            "each record the same keys."
        )
    return from_columns({str(name): [record.get(name) for record in records] for name in names})


def from_columns(columns: Mapping[str, Any]) -> pa.Table:
    """From lists or pandas columns. One of mixed types becomes text, with JSON for nested cells."""
    arrays = {}
    for name, values in columns.items():
        try:
            arrays[name] = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
            arrays[name] = pa.array(list(map(_as_text, values)), pa.string())
    return pa.table(arrays)


def distinct_cells(column: Any, text: Callable[[Any], str] = cell_text) -> tuple[list[str], Any]:
    """The text of each distinct cell, and for each row the index of its cell. A null is ""."""
    column = cells.whole(column)
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        column = pa.array(map(text, column.to_pylist()), pa.string())
    encoded = column.dictionary_encode()
    texts = [*map(text, encoded.dictionary.to_pylist()), ""]
    indices = encoded.indices.cast(pa.int32()).fill_null(len(texts) - 1)
    return texts, np.asarray(indices)


def _parse(
    file: DelimitedFile,
    block: Block,
    names: list[str],
    marks: Mapping[str, str | None],
    categories: Collection[str],
) -> pa.Table:
    """Arrow parses what it can. It takes neither rows of several widths nor spaces at quotes."""
    has_one_column = len(names) == 1
    as_text = dict.fromkeys(names, pa.string())
    mark = "," if "," in marks.values() else "."
    typed = as_text | dict.fromkeys(categories, _CATEGORY)
    typed |= {name: pa.float64() for name, own in marks.items() if own == mark}
    is_typed = typed != as_text and not file.padded
    attempts = [typed, as_text] if is_typed else [as_text]
    is_regular = block.is_regular and not (file.padded and b'"' in block.data)
    for types in attempts if is_regular and file.separator != " " else ():
        try:
            rows = csv.read_csv(
                pa.BufferReader(block.data),
                csv.ReadOptions(
                    use_threads=False, block_size=len(block.data) + 1, column_names=names
                ),
                csv.ParseOptions(
                    delimiter=file.separator,
                    newlines_in_values=b'"' in block.data,
                    ignore_empty_lines=not has_one_column,
                ),
                csv.ConvertOptions(column_types=types, null_values=_NULLS, decimal_point=mark),
            )
        except pa.ArrowInvalid:
            continue
        is_blank = _equal_rows(rows, [""] * len(names))
        if types is typed and is_blank.any():
            continue  # Only as text can a blank row be told from one that says "N/A".
        is_header = _equal_rows(rows, file.columns) & ~is_blank
        # With one column, an empty line is a missing value.
        unwanted = is_header if has_one_column else is_header | is_blank
        return rows.filter(~unwanted) if unwanted.any() else rows
    return _from_rows([row for _, row in file.rows_in(block, keep_blank=has_one_column)], names)


def _from_rows(rows: Sequence[Sequence[str]], names: list[str]) -> pa.Table:
    columns = zip(*rows, strict=True) if rows else [()] * len(names)
    return pa.table([pa.array(column, pa.string()) for column in columns], names)


def _equal_rows(rows: pa.Table, texts: Sequence[str]) -> np.ndarray:
    equal = np.ones(len(rows), bool)
    for column, text in zip(map(cells.whole, rows.columns), texts, strict=True):
        if cells.is_number(column.type):
            equal &= cells.flags(column.is_null()) & (text == "")
        else:
            equal &= cells.flags(pc.equal(pc.utf8_trim_whitespace(cells.as_text(column)), text))
        if not equal.any():
            break
    return equal


def _read_parquet(file: File, partition: Partition) -> pa.Table:
    with open_parquet(file) as parquet:
        schema = parquet.schema_arrow
    table = pa.Table.from_batches(list(parquet_batches(file, _MOST_BLOCK_ROWS)), schema)
    # pandas saves an index without a name like this.
    names = [re.sub(r"__index_level_(\d+)__", r"level_\1", name) for name in table.column_names]
    return _with_partition(table.rename_columns(names), partition)


def _join(tables: list[pa.Table], where: File) -> pa.Table:
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"The files in {where} disagree ({error}). Save them alike.") from None


def _with_partition(table: pa.Table, partition: Partition) -> pa.Table:
    """As in pandas, the columns are categorical."""
    for name, value in partition.items():
        if name not in table.column_names:
            column = pa.repeat(pa.scalar(value, pa.string()), len(table))
            table = table.append_column(name, column.dictionary_encode())
    return table


def _with_class_labels(rows: pa.Table, features: Mapping[str, Any]) -> pa.Table:
    """The numbers of a `ClassLabel` column are categories, and -1 stands for none."""
    for at, name in enumerate(rows.column_names):
        if is_instance(features[name], "datasets", "ClassLabel"):
            numbers = pc.if_else(pc.less(rows[name], 0), None, rows[name])
            rows = rows.set_column(at, name, numbers.dictionary_encode())
    return rows


def _as_text(cell: Any) -> str | None:
    if cell is None:
        return None
    text = json.dumps(cell, default=str) if isinstance(cell, dict | list) else str(cell)
    # JSON can spell half of a surrogate pair, which Arrow cannot hold.
    return text.encode(errors="backslashreplace").decode()


def _in_plain_types(values: Any) -> Any:
    """Arrow can compute with neither pandas' periods nor the intervals that `cut` gives."""
    if is_instance(getattr(values.dtype, "categories", None), "pandas", "IntervalIndex"):
        return values.cat.rename_categories(str)
    is_period = is_instance(values.dtype, "pandas", "PeriodDtype")
    return values.dt.to_timestamp() if is_period else values


def _from_json(file: File, column_names: Sequence[str] | None) -> pa.Table:
    records = read_json(file)
    unused: list[str] = []
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    elif len(records) == 1 and isinstance(records[0], dict) and file.format == ".json":
        document, records = records[0], _records_in(records[0], file)
        if any(value is records for value in document.values()):
            unused = [key for key, value in document.items() if value is not records]
    width = max((len(record) for record in records if isinstance(record, list)), default=0)
    names = column_names or list(map(unnamed_column, range(width)))
    if width > len(names):
        raise DataError(f"column_names has {len(names)} names, but {file} has rows of {width}.")
    by_name = [dict(zip(names, r, strict=False)) if isinstance(r, list) else r for r in records]
    table = from_records(by_name, str(file))
    refuse_repeated_columns(stripped := [name.strip() for name in table.column_names], file)
    metadata = {UNUSED_KEYS: json.dumps(unused)} if unused else None
    return table.rename_columns(stripped).replace_schema_metadata(metadata)


def _records_in(document: dict[str, Any], file: File) -> list[Any]:
    """Of a list under one key, of `{column: cells}`, or of `{id: label}`."""
    values = list(document.values())
    kinds = {type(value) for value in values}
    have_same_keys = kinds == {dict} and all(one.keys() == values[0].keys() for one in values)
    if have_same_keys and all(map(str.isdecimal, values[0])) and _are_column_names(document):
        values, kinds = [list(one.values()) for one in values], {list}  # pandas numbers the cells.
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = [key for key, value in lists.items() if isinstance(value[0], dict | list)]
    is_rectangle = kinds == {list} and len(set(map(len, values))) == 1
    if is_rectangle and len(tables) < len(values) and _are_column_names(document):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if len(tables) > 1:
        raise DataError(
            f"{file} holds several lists of rows: {some(tables)}. Save one list with a record for "
            "each sample."
        )
    if tables:
        return document[tables[0]]
    return [
        {"id": key, **(value if isinstance(value, dict) else {"label": value})}
        for key, value in document.items()
    ]


def _are_column_names(keys: Collection[str]) -> bool:
    """Rather than ids, each of which has a list of labels. One conventional name shows it."""
    conventional = (name for names in COLUMNS.values() for name in names)
    return find_column(keys, conventional) is not None
