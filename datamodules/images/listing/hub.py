"""Lists the images of Hugging Face data sets: objects, names on the Hub, and parquet files."""

import bisect
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import Any, BinaryIO, cast

import numpy as np

from datamodules.cache import Cache
from datamodules.common.missing import cell_text
from datamodules.common.names import find_column, require_column, split_named
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.formats import Denied, Unreadable, read_file, read_limited
from datamodules.images.listing import other_columns
from datamodules.images.listing.folders import is_denied
from datamodules.images.listing.image_column import IMAGE_NAMES
from datamodules.images.listing.listing import Listing, PackedNames
from datamodules.images.listing.options import IF_CLASSES, LabelOptions
from datamodules.images.listing.split_column import may_hold_splits, take_splits
from datamodules.images.listing.split_hints import take_split_hints
from datamodules.images.listing.table_labels import (
    account_for_columns,
    further_columns,
    may_mark_rows,
    numeric_labels,
    pick_label_columns,
)
from datamodules.loading.hashing import hash_names
from datamodules.preparing.report import Report
from datamodules.readers.parquet import load_parquet
from datamodules.sources.files import File
from datamodules.sources.hub import dataset_identity, dataset_stamp, is_instance
from datamodules.targets.classes import Label
from datamodules.targets.label_columns import LABEL_NAMES, Columns, read_labels
from datamodules.targets.tasks import other_task_error

_WHERE = "the data set"
_IF_UNLABELLED = "For classes, pass label_column=. For the images alone, pass labels=False."
_ROWS_TO_TRY = 200
_ROWS_AT_A_TIME = 1000


@dataclass(frozen=True)
class SplitTable:
    """A `datasets.Dataset` of one split. `stamp` changes with its content, but `place` stays."""

    split: str
    dataset: Any
    place: str
    stamp: str


class DatasetRows:
    """Originals that are cells of Arrow tables, read without decoding them."""

    def __init__(self, columns: Sequence[Any], names: Sequence[str], versions: np.ndarray) -> None:
        self.names: Sequence[str] = PackedNames(names)
        self.versions = versions
        self._columns = columns
        self._starts = [0, *accumulate(map(len, columns))]

    def read(self, row: int) -> bytes:
        table = bisect.bisect_right(self._starts, row) - 1
        cell = self._columns[table][int(row - self._starts[table])].column(0)[0].as_py()
        if isinstance(cell, dict):
            cell = cell["path"] if cell["bytes"] is None else cell["bytes"]
        if cell is None:
            raise Unreadable("the row has no image")
        return _read_path(cell) if isinstance(cell, str) else cell

    def denied(self) -> np.ndarray:
        cells = (cell for column in self._columns for cell in _paths(column))
        return np.flatnonzero(
            [is_file and is_denied(_archive_and_member(path)[0]) for path, is_file in cells]
        )


def _archive_and_member(path: str) -> tuple[str, str | None]:
    """`datasets` leaves a zip file packed, and names an image in it "zip://a.png::/data.zip"."""
    match = re.fullmatch(r"zip://(.+?)::(?:file://)?(.+)", path)
    return (match[2], match[1]) if match else (path, None)


@lru_cache(maxsize=16)
def _opened_archive(path: str, stamp: str, process: int) -> zipfile.ZipFile:
    """Its index is read only once. A forked worker must not share its parent's file position."""
    return zipfile.ZipFile(path)


def _read_path(path: str) -> bytes:
    file, member = _archive_and_member(path)
    if member is None or not os.path.isfile(file):
        return read_file(file)
    try:
        archive = _opened_archive(file, File(file).stamp(), os.getpid())
        with archive.open(member) as stream:
            return read_limited(cast(BinaryIO, stream), archive.getinfo(member).file_size)
    except PermissionError:
        raise Denied from None
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        raise Unreadable(f"it cannot be read from {file} ({error})") from None


def tables_of_object(data: Any, given: str, report: Report, place: str = "") -> list[SplitTable]:
    """The splits of a `DatasetDict`, or one `Dataset` as the split it was given for."""
    if not isinstance(data, Mapping):
        if not is_instance(data, "datasets", "Dataset"):
            raise DataError(
                f"A {type(data).__name__} cannot be listed as images. Give a folder, parquet files "
                "or a datasets.Dataset, or use DatasetDataModule."
            )
        return [SplitTable(given, data, place or dataset_identity(data), dataset_stamp(data))]
    splits = {name: split_named(str(name)) if len(data) > 1 else given for name in data}
    if not any(splits.values()):
        raise DataError(
            f"None of the splits {some(map(str, data))} is train, val or test. Pass one of them."
        )
    used = {name: split for name, split in splits.items() if split and given in ("train", split)}
    report.ledger.close([name for name in data if name not in used], "split", place or _WHERE)
    if len(used) > 1:
        taken = ", ".join(f"{name!r} for {split}" for name, split in used.items())
        report.ledger.note_choice("the split", taken, "val= or test=")
    return [
        table
        for name, split in used.items()
        for table in tables_of_object(data[name], split, report, place)
    ]


def tables_of_parquet(
    files: Sequence[File], given: str, cache: Cache, report: Report
) -> list[SplitTable]:
    """Files such as train-00000-of-00002.parquet or test/0000.parquet go to their splits."""
    tables = []
    for file in files:
        words = (*re.split(r"[\W_]+", file.with_suffix("").name), file.parent.name)
        named = next(filter(None, map(split_named, words)), None)
        split = named if named and given == "train" and len(files) > 1 else given
        if split != given:
            report.ledger.note_choice(
                "the split", "the names of the parquet files", "val= or test="
            )
        stamp = f"{file} {file.stamp()}"
        tables.append(SplitTable(split, load_parquet(file, cache), str(file.parent), stamp))
    return tables


def list_rows(
    tables: Sequence[SplitTable],
    options: LabelOptions,
    has_labels: bool,
    report: Report,
    taken: Collection[str] = (),
) -> Listing:
    """Rows are named "train/0", followed by the file name if they have one.

    `taken` are the columns that the caller reads itself, with `column_cells` or `encoded_images`.
    """
    # A test split may lack the labels, so the training data says which columns there are.
    main = min(tables, key=lambda table: table.split != "train").dataset
    features = report.ledger.open(main.features)
    for name in taken:
        features.pop(name, None)
    image_column = _image_column(main.features, features, options, has_labels)
    report.ledger.note_choice("the image column", repr(image_column), "image_column=")
    del features[image_column]
    originals = encoded_images(tables, image_column)
    source = ", ".join(dict.fromkeys(table.place for table in tables))
    splits = [table.split for table in tables for _ in range(len(table.dataset))]
    unlabelled: list[Label] = [None] * len(splits)
    listing = Listing(source, originals, originals.names, splits, unlabelled, report=report)
    listing.labels_select = True

    # Only the first rows of a column are read until it is known to be of use.
    first = {name: _first_cells(main, name) for name in features}
    columns = {
        name: column_cells(tables, name) for name in first if may_hold_splits(name, first[name])
    }
    possible = list(columns)
    own_splits = take_splits(columns, options, report.ledger, _WHERE)
    for row, split in enumerate(own_splits or ()):
        if split and splits[row] == "train":
            splits[row] = split
    used = [name for name in possible if name not in columns]
    if group_column := find_column(features, filter(None, [options.group_by])):
        listing.groups = list(map(cell_text, column_cells(tables, group_column)))
        used.append(group_column)
    for name, column in further_columns(first, options, _WHERE).items():
        listing.cells[name] = column_cells(tables, column)
        used.append(column)
    if has_labels and options.regresses:
        candidates = {name: cells for name, cells in first.items() if name not in used}
        names = pick_label_columns(first if options.label_column else candidates, options, _WHERE)
        _fill_in_values(listing, {name: column_cells(tables, name) for name in names}, options)
        used += names
    elif has_labels:
        used += _fill_in_labels(listing, tables, features, first, options)
    others = [name for name in first if name not in used or name in options.extras]
    used += take_split_hints(listing, others, partial(column_cells, tables), options, _WHERE)
    unused = {name: cells for name, cells in first.items() if name not in used}
    unused |= {name: column_cells(tables, name) for name in unused if may_mark_rows(name)}
    account_for_columns(unused, report, _WHERE)
    known = {*main.features, *report.ledger.ignore}
    for table in tables:
        report.ledger.close(sorted(set(table.dataset.features) - known), "column", table.split)
    return listing


def encoded_images(tables: Sequence[SplitTable], column: str) -> DatasetRows:
    @cache
    def stamp_of(path: str) -> str:
        return File(path).stamp() if os.path.exists(path) else ""

    names: list[str] = []
    versions: list[str] = []
    images = []
    counts = dict.fromkeys((table.split for table in tables), 0)
    for table in tables:
        require_column(table.dataset.features, column, "image_column", f"the {table.split} split")
        images.append(table.dataset.with_format("arrow").select_columns([column]))
        for row, (path, is_file) in enumerate(_paths(images[-1])):
            file, member = _archive_and_member(path)
            name = f"{table.split}/{counts[table.split] + row}"
            names.append(f"{name}/{os.path.basename(member or file)}" if path else name)
            versions.append(f"{table.stamp} {column} {row} {stamp_of(file) if is_file else ''}")
        counts[table.split] += len(table.dataset)
    if not names:
        raise DataError("The data set has no rows.")
    return DatasetRows(images, names, hash_names(versions))


def _image_column(schema: Any, features: Columns, options: LabelOptions, has_labels: bool) -> str:
    import pyarrow as pa

    def is_encoded(kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return {"bytes", "path"} <= set(kind.names)
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    kinds = {field.name: field.type for field in schema.arrow_schema if field.name in features}
    encoded = [name for name, kind in kinds.items() if is_encoded(kind)]
    paths = [name for name, kind in kinds.items() if kind in (pa.string(), pa.large_string())]
    masks = [name for name in encoded if other_columns.is_named_for_masks(name)]
    if masks and len(masks) < len(encoded) and has_labels and not options.confirms_classes:
        evidence = f"The column {masks[0]!r} of {_WHERE} holds masks"
        raise other_task_error("segmentation", evidence, IF_CLASSES)
    pictures = [name for name in encoded if name not in masks] or encoded
    if options.image_column is not None:
        found: str | None = require_column(features, options.image_column, "image_column", _WHERE)
    elif len(pictures) > 1:
        raise DataError(
            f"In {_WHERE}, {pictures[0]!r} or {pictures[1]!r} could be the column of images. "
            "Pass image_column= to say which."
        )
    else:
        found = pictures[0] if pictures else find_column(paths, IMAGE_NAMES)
    if found is None or found not in encoded + paths:
        raise DataError(
            f"Of the columns {list(features)}, name one that holds encoded images or their paths "
            "with image_column=. For arrays of pixels, use MemmapDataModule."
        )
    return found


def _paths(images: Any) -> list[tuple[str, bool]]:
    """Each cell's file name or "", and whether that file has to be read for want of bytes."""
    import pyarrow as pa

    found: list[tuple[str, bool]] = []
    for table in images.iter(_ROWS_AT_A_TIME):
        for cells in table.column(0).chunks:
            if pa.types.is_struct(cells.type):
                paths = [path or "" for path in cells.field("path").to_pylist()]
                found += zip(paths, cells.field("bytes").is_null().to_pylist(), strict=True)
            elif cells.type in (pa.string(), pa.large_string()):
                found += [(path or "", True) for path in cells.to_pylist()]
            else:
                found += [("", False)] * len(cells)
    return found


def _class_names(feature: Any) -> list[str] | None:
    """Those of a `ClassLabel`, or of a list of them."""
    return getattr(getattr(feature, "feature", feature), "names", None)


def _named(values: list[Any], feature: Any) -> list[Any]:
    """Class numbers as their names, and -1 as no label."""
    if not (names := _class_names(feature)):
        return values
    name_of = dict(enumerate(names)).get
    return [list(map(name_of, one)) if isinstance(one, list) else name_of(one) for one in values]


def _column(dataset: Any, name: str, rows: slice) -> list[Any]:
    values = dataset.with_format("arrow").select_columns([name])[rows].column(0).to_pylist()
    return _named(values, dataset.features[name])


def _first_cells(dataset: Any, name: str) -> list[Any]:
    """Pictures and sound are large, and say nothing about what a column is for."""
    is_binary = "binary" in str(dataset.features.arrow_schema.field(name).type)
    return [] if is_binary else _column(dataset, name, slice(_ROWS_TO_TRY))


def column_cells(tables: Sequence[SplitTable], name: str) -> list[Any]:
    """One column of all tables."""
    cells: list[Any] = []
    for table in tables:
        if name in table.dataset.features:
            cells += _column(table.dataset, name, slice(None))
        else:
            cells += [None] * len(table.dataset)
    return cells


def _fill_in_values(listing: Listing, chosen: Columns, options: LabelOptions) -> bool:
    """Returns whether the labels are numbers."""
    listing.values = numeric_labels(chosen, listing.short_names, options, listing.report, _WHERE)
    return listing.values is not None


def _fill_in_labels(
    listing: Listing,
    tables: Sequence[SplitTable],
    features: Mapping[str, Any],
    first_cells: Columns,
    options: LabelOptions,
) -> list[str]:
    """Returns the columns that the labels came from."""
    if not options.confirms_classes and options.label_column is None:
        other_columns.refuse_boxes_and_masks(first_cells, _WHERE)
    typed = [name for name, feature in features.items() if _class_names(feature)]
    typed = [name for name in typed if not may_hold_splits(name, first_cells[name])] or typed
    named = [require_column(first_cells, n, "label_column", _WHERE) for n in options.label_columns]
    possible = named or [name for name in features if find_column([name], LABEL_NAMES)] or typed
    if not possible:
        for name in first_cells:
            if other_columns.is_named_for_targets(name):
                other_columns.refuse_other_targets(first_cells, [name], _WHERE, _IF_UNLABELLED)
        listing.report.note("No column of labels was recognised; label_column= names one.")
        return []
    columns = {name: column_cells(tables, name) for name in possible}
    if set(possible) <= set(typed):  # The data set itself says that they are classes.
        options = replace(options, task="classification")
    columns = {name: columns[name] for name in pick_label_columns(columns, options, _WHERE)}
    if _fill_in_values(listing, columns, options):
        return list(columns)
    name, *others = columns
    if not others and (declared := _class_names(features[name])):
        listing.labels = [
            tuple(sorted(filter(None, cell))) if isinstance(cell, list) else cell
            for cell in columns[name]
        ]
        listing.declared_classes, description = declared, f"the column {name!r} of {_WHERE}"
    else:
        labels = read_labels(columns, options.label_separator, _WHERE)
        listing.labels, listing.declared_classes = labels.values, labels.classes
        description = labels.description
        for row in listing.rows_of("test") if others else ():
            if all(cells[row] is None for cells in columns.values()):
                listing.labels[row] = None
    listing.report.ledger.note_choice("the labels", description, "label_column=")
    return list(columns)
