"""Reads the tables that users give, and finds the images that their cells name."""

import ast
import io
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from datamodules.common import limits
from datamodules.common.names import (
    COLUMNS,
    find_column,
    find_columns,
    require_column,
    split_named,
    splits_of_paths,
)
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.formats import IMAGE_SUFFIXES
from datamodules.images.samples.listing import Annotations, Listing
from datamodules.images.samples.matching import NO_IMAGE, Matcher, id_text, is_image_name
from datamodules.images.samples.originals import PackedNames
from datamodules.images.samples.reading import OTHER_LAYOUTS, ColumnOptions, Reading
from datamodules.loading.hashing import hash_names
from datamodules.preparing.split_columns import SPLITS
from datamodules.readers.table import from_columns, is_frame, read_table
from datamodules.sources.files import File

_CELLS_TO_TRY = 20
_ROWS_AT_ONCE = 1 << 14
# Flickr numbers an image's captions, as in "a.jpg#0".
_ROW_NUMBER = re.compile(r"(?<=\.[a-zA-Z]{3})#\d+$")
IMAGE_PATH = rf".+?\.(?:{'|'.join(IMAGE_SUFFIXES)})"
_PATH_AND_REST = re.compile(rf"({IMAGE_PATH}) +([^,;|\s].*)", re.IGNORECASE)
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[\d.]++""")
_SAVED_LIST = re.compile(rf"\[(?:{_ITEM.pattern}|[\s,]|None|nan)*+\]")


def by_split(given: Any, argument: str) -> list[tuple[Any, str | None]]:
    """Each path or table of an argument, with the split that its key or its name gives it."""
    if isinstance(given, Mapping):
        pairs = [(one, split_named(str(key))) for key, one in given.items()]
        splits = [split for _, split in pairs]
        if None in splits or len(set(splits)) < len(splits):
            raise DataError(
                f"The keys of {argument} must be different splits, as in "
                f"{{'train': ..., 'val': ...}}, not {some(map(str, given))}."
            )
    elif isinstance(given, list | tuple) and len(given) > 1:
        names = [os.path.basename(str(one)) for one in given]
        pairs = list(zip(given, splits_of_paths(names), strict=True))
    else:
        pairs = [(one, None) for one in (given if isinstance(given, list | tuple) else [given])]
    if not pairs or not all(
        is_frame(one) or isinstance(one, str | os.PathLike) for one, _ in pairs
    ):
        raise DataError(
            f"{argument} must be a path or a table, or such by split as in "
            f"{{'train': 'train.csv', 'val': 'val.csv'}}, not {given!r:.80}."
        )
    return pairs


def read_user_table(given: Any, split: str | None, options: ColumnOptions) -> Annotations:
    """A file, a DataFrame or an Arrow table."""
    if not isinstance(given, File):
        return Annotations(_with_own_labels(read_table(given)), "the table", split=split)
    if given.is_folder() or given.format in (".xlsx", ".xls", ".ods", ".xml", ".yaml", ".yml"):
        raise DataError(
            f"{options.argument} must be a CSV, TSV, JSON or parquet file, which {given} is not. "
            + OTHER_LAYOUTS
        )
    known = [*COLUMNS["image"], *options.target_names, *options.named]
    known += filter(None, [options.image_column])
    rows = _spaced_lines(given) if options.column_names is None else None
    if rows is None:
        rows = read_table(given, known, options.column_names, _names_an_image)
    if not len(rows):
        raise DataError(f"{given} has no rows. It needs one for each image.")
    return Annotations(_with_own_labels(rows), given.name, folder=given.parent.path, split=split)


def user_tables(
    listing: Listing,
    given: Any,
    options: ColumnOptions,
    read: Callable[..., Annotations] = read_user_table,
) -> Reading:
    """The reading of an argument that gives a table, a list of them, or one for each split."""
    tables = [
        (read_table(one) if is_frame(one) else listing.locate(one, options.argument), split)
        for one, split in by_split(given, options.argument)
    ]
    return Reading(
        lambda: [read(table, split, options) for table, split in tables],
        [table.path for table, _ in tables if isinstance(table, File)],
        choices=[(isinstance(one, File) or hash_table(one), split) for one, split in tables],
    )


def hash_table(table: pa.Table) -> str:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return xxhash.xxh3_128_hexdigest(sink.getvalue())


def _with_own_labels(rows: pa.Table) -> pa.Table:
    """A column of cells such as "7.jpg_3" becomes two, in a table of run lengths."""
    column = find_column(rows.column_names, COLUMNS["image and label"])
    if column is None or not find_column(rows.column_names, COLUMNS["run lengths"]):
        return rows
    parts = [id_text(cell).rpartition("_") for cell in rows[column].to_pylist()]
    rows = rows.drop_columns([column])
    for name, at in (("image", 0), ("label", 2)):
        rows = rows.append_column(name, pa.array([part[at] for part in parts], pa.string()))
    return rows


def without_ids(columns: Sequence[str]) -> list[str]:
    """The columns that are not named for ids or files. pandas gives its row numbers no name."""
    ids = find_columns(columns, [*COLUMNS["image"], *COLUMNS["id"], "column 1"])
    return [name for name in columns if name not in ids]


def _holds_file_names(column: Any) -> bool:
    if column.type not in (pa.string(), pa.large_string()):
        return False
    filled = (cell for block in _blocks(column) for cell in block.to_pylist() if cell)
    return any(map(_names_an_image, islice(filled, _CELLS_TO_TRY)))


def _names_an_image(cell: str) -> bool:
    return is_image_name(_ROW_NUMBER.sub("", cell))


def _spaced_lines(file: File) -> pa.Table | None:
    """A text file whose lines are a path, a space and the target, as ImageNet's lists are."""
    if file.format not in (".txt", ".lst", ".list") or file.size() > limits.MAX_DOCUMENT_BYTES:
        return None
    lines = [_PATH_AND_REST.fullmatch(line) for line in read_lines(file)]
    if not any(lines[:1]) or any(mark in lines[0][1] for mark in ",;\t|"):  # type: ignore[index]
        return None
    for number, line in enumerate(lines, 1):
        if line is None:
            raise DataError(f"{file}, entry {number}: expected a path, a space and a target.")
    return from_columns({f"column {n}": [line[n] for line in lines if line] for n in (1, 2)})


def picture_columns(
    table: Annotations, options: ColumnOptions, ignored: Collection[str]
) -> tuple[str, str | None]:
    """The column of images, and that of the pictures that go with them."""
    columns = [name for name in table.rows.column_names if name not in ignored]
    paired = paired_column_of(table.rows.select(columns), options)
    return _image_column(table, columns, options), paired


def _image_column(table: Annotations, columns: list[str], options: ColumnOptions) -> str:
    if options.image_column is not None:
        return require_column(columns, options.image_column, "image_column", table.name)
    named = find_columns(columns, options.named)
    free = [name for name in columns if name not in named]
    if column := find_column(free, COLUMNS["image"]):
        return column
    if free and free[0] in ("column 1", "index") and _holds_file_names(table.rows[free[0]]):
        return free[0]  # The file has no header, or the names are a frame's index.
    raise DataError(
        f"The columns of {table.name} are {some(columns, 20)}. Name the one that holds the images' "
        "paths or ids with image_column= or, if the file has no header, pass column_names=."
    )


def find_images(
    listing: Listing,
    matcher: Matcher,
    table: Annotations,
    paired_column: str | None,
    splits: np.ndarray,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's image and, if the table has a column of them, its paired picture."""
    column = str(table.image_column)
    images = _find_cells(listing, matcher, table, column, splits)
    if len(images) and images.max() == NO_IMAGE:
        raise DataError(
            f"No cell in column {column!r} of {table.name}, such as "
            f"{table.rows[column][0].as_py()!r:.100}, names an image. Files are named like "
            f"{listing.short_names[0]!r}. Check the root, and name the right column with "
            "image_column=."
        )
    if paired_column is None:
        return images, None
    others = Matcher(listing, ~np.isin(np.arange(len(listing)), images))
    return images, _find_cells(listing, others, table, paired_column, splits)


def _find_cells(
    listing: Listing, matcher: Matcher, table: Annotations, column: str, splits: np.ndarray
) -> np.ndarray:
    pa.default_memory_pool().release_unused()  # Arrow keeps what it took to read the table.
    names, row_splits, rows = _distinct_names(table.rows[column], splits)
    images, ambiguous = matcher.find(names, table.folder, table.split, row_splits)
    for position, candidates in ambiguous.items():
        raise DataError(
            f"{names[position]!r} in {table.name} may mean any of "
            f"{some(listing.short_names[image] for image in candidates)}. Give the folder and the "
            "extension too."
        )
    return images[rows]


def _distinct_names(cells: Any, splits: np.ndarray) -> tuple[PackedNames, list[Any], np.ndarray]:
    """Each name once for each split that has it, that split, and each row's index among them."""
    texts = (id_text(cell) for chunk in _blocks(cells) for cell in chunk.to_pylist())
    names = PackedNames(_ROW_NUMBER.sub("", text).replace("\0", "?") for text in texts)
    keys = hash_names(names) + splits.astype(np.uint64)
    _, firsts, rows = np.unique(keys, return_index=True, return_inverse=True)
    order = firsts.argsort()
    row_splits = [(*SPLITS, None)[number] for number in splits[firsts[order]].tolist()]
    return names.take(firsts[order]), row_splits, order.argsort().astype(np.int32)[rows]


def _blocks(cells: Any) -> Iterator[Any]:
    return (cells.slice(start, _ROWS_AT_ONCE) for start in range(0, len(cells), _ROWS_AT_ONCE))


def refuse_second_image_column(
    matcher: Matcher, table: Annotations, column: str, images: np.ndarray, others: list[str]
) -> None:
    """Two columns of file names may disagree, and "id" may find "1.jpg" and so on by chance."""
    may_be_row_number = find_column([column], ["id"]) and not _holds_file_names(table.rows[column])
    for other in others if may_be_row_number else find_columns(others, COLUMNS["image"]):
        if find_column([other], ("uid", "sample_id")) or _holds_file_names(table.rows[other]):
            names = list(map(id_text, table.rows[other][:_CELLS_TO_TRY].to_pylist()))
            found = matcher.find(names, table.folder, table.split).images
            if ((found != NO_IMAGE) & (found != images[: len(found)])).any():
                raise DataError(
                    f"In {table.name}, {column!r} and {other!r} name different images. Pass "
                    "image_column= to say which is meant."
                )


def paired_column_of(rows: pa.Table, options: ColumnOptions) -> str | None:
    """The column that holds the paths of paired pictures."""
    for name in find_columns(rows.column_names, options.paired_names):
        if _holds_file_names(rows[name]):
            return name
    return None


def saved_list(text: str, only_text: bool = False) -> list[str] | None:
    """The items, if the cell is a list or an array as pandas saves one in a CSV file."""
    if not _SAVED_LIST.fullmatch(text):
        return None
    items = _ITEM.findall(text)
    if only_text and not all(one[0] in "'\"" for one in items):
        return None
    try:
        items = [ast.literal_eval(one) if one[0] in "'\"" else one for one in items]
        # JSON spells an emoji as two halves.
        return [item.encode("utf-16", "surrogatepass").decode("utf-16").strip() for item in items]
    except (ValueError, SyntaxError):
        return None


def read_lines(file: File) -> list[str]:
    """The lines that are neither blank nor comments."""
    try:
        with file.open() as stream:
            lines = map(str.strip, io.TextIOWrapper(stream, "utf-8-sig"))
            return [line for line in lines if line and not line.startswith("#")]
    except UnicodeDecodeError:
        raise DataError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
