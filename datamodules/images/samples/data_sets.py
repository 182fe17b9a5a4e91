"""Lists the images of Hugging Face data sets: objects, names on the Hub, and parquet files."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.cache import Cache
from datamodules.common.names import (
    COLUMNS,
    find_column,
    require_column,
    split_named,
    splits_of_paths,
)
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.samples.listing import Annotations, Folder, Listing, stamp_of
from datamodules.images.samples.matching import NO_IMAGE
from datamodules.images.samples.originals import ImageCells, PackedNames, Paths
from datamodules.images.samples.reading import ColumnOptions
from datamodules.images.samples.user_tables import paired_column_of
from datamodules.loading.hashing import hash_names
from datamodules.preparing.report import Report
from datamodules.readers.parquet import load_parquet
from datamodules.readers.table import read_table
from datamodules.sources import hub
from datamodules.sources.files import File, common_folder
from datamodules.sources.splits import refuse_doubtful_files, splits_of_files

_NAME = "the data set"
_ROWS_AT_ONCE = 1000


@dataclass(frozen=True)
class Part:
    """A `datasets.Dataset` of one split.

    Attributes:
        source: Names its cache. It stays the same when the content changes.
        stamp: Changes with the content.
        file: The parquet file that it is, if any.
    """

    split: str
    dataset: Any
    source: str
    stamp: str
    file: File | None = None

    @property
    def schema(self) -> pa.Schema:
        return self.dataset.features.arrow_schema

    @property
    def holds_images(self) -> bool:
        """A parquet file without encoded images is a table of paths, like a CSV file."""
        return self.file is None or any(map(_is_encoded, self.schema.types))


def parts_of_frame(frame: Any, given: str, report: Report) -> list[Part]:
    """A table with encoded images, as `to_table` gives for a data set, is one too."""
    table = read_table(frame)
    if not any(map(_is_encoded, table.schema.types)):
        return []
    from datasets import Dataset

    return parts_of_object(Dataset(table.replace_schema_metadata()), given, report)


def parts_of_object(data: Any, given: str, report: Report, source: str = "") -> list[Part]:
    """Those of a `Dataset` or a `DatasetDict` that was given for the split `given`."""
    if not isinstance(data, Mapping):
        if not hub.is_instance(data, "datasets", "Dataset"):
            raise DataError(
                f"A {type(data).__name__} cannot be listed as images. Give a folder, a table or a "
                "datasets.Dataset, or use DatasetDataModule."
            )
        return [Part(given, data, source or hub.dataset_identity(data), hub.dataset_stamp(data))]
    splits = {name: split_named(str(name)) if len(data) > 1 else given for name in data}
    if not any(splits.values()):
        raise DataError(
            f"None of the splits {some(map(str, data))} is train, val or test. Pass one of them."
        )
    used = {name: split for name, split in splits.items() if split and given in ("train", split)}
    report.ledger.close([name for name in data if name not in used], "split", source or _NAME)
    if len(used) > 1:
        taken = ", ".join(f"{name!r} for {split}" for name, split in used.items())
        report.ledger.note_choice("Split", taken, "val= or test=")
    parts = (parts_of_object(data[name], split, report, source) for name, split in used.items())
    return [part for own in parts for part in own]


def parts_of_parquet(
    files: list[File], given: str, cache: Cache, report: Report, is_list: bool = False
) -> list[Part]:
    """Files such as train-00000-of-00002.parquet or test/0000.parquet go to their splits."""
    splits: Sequence[str | None] = [None] * len(files)
    if given == "train" and len(files) > 1:
        top = common_folder([file.parent.path for file in files])
        names = [file.path[len(top) :] for file in files]
        splits = splits_of_paths(names) if is_list else splits_of_files(names)
        if not is_list:
            refuse_doubtful_files(names, splits)
    if set(splits) - {None, given}:
        report.ledger.note_choice("Split", "the names of the parquet files", "val= or test=")
    return [
        Part(split or given, load_parquet(f, cache), str(f.parent), f"{f} {f.stamp()}", f)
        for f, split in zip(files, splits, strict=True)
    ]


def list_cells(parts: Sequence[Part], options: ColumnOptions, report: Report) -> Listing:
    """Images are named "train/0", followed by their file's name if they have one."""
    # A test split may lack the target, so the training data says which columns there are.
    main = min(parts, key=lambda part: part.split != "train")
    image_column, paired_column = _picture_columns(main, options, report)
    columns, folders, versions, tables = [], [], [], []
    names: list[str] = []
    counts: Counter[tuple[str, str]] = Counter()
    stamp = cache(stamp_of)

    def add_column(part: Part, column: str, split: str | None) -> np.ndarray:
        """Lists the cells, and gives each one's index. An empty paired picture is `NO_IMAGE`."""
        require_column(part.schema.names, column, "image_column", f"the {part.split} split")
        columns.append(part.dataset.with_format("arrow").select_columns([column]))
        folders.append(Folder(0, (), split, split))
        indices = []
        for row, (path, has_bytes) in enumerate(_paths_in(columns[-1])):
            indices.append(len(names) if split or has_bytes or path else NO_IMAGE)
            name = f"{part.split}/{counts[part.split, column] + row}"
            file = File.at(path) if path and not has_bytes else None
            names.append(f"{name}/{os.path.basename(path.partition('::')[0])}" if path else name)
            versions.append(f"{part.stamp} {column} {row} {stamp(file.path) if file else ''}")
        counts[part.split, column] += len(indices)
        return np.array(indices, np.int32)

    for part in parts:
        images, paired = add_column(part, image_column, part.split), None
        if paired_column and paired_column in part.schema.names:
            paired = add_column(part, paired_column, None)
        rows = _other_columns(part, {image_column, paired_column})
        split = None if part.split == "train" else part.split
        details = {"class_names": dict(_nested_class_names(part.dataset.features))}
        tables.append(
            Annotations(rows, _NAME, images, True, paired=paired, split=split, details=details)
        )
    if not names:
        raise DataError("The data set has no rows.")
    source = ", ".join(dict.fromkeys(part.source for part in parts))
    paths = Paths([""], np.zeros(len(names), np.int16), PackedNames(names))
    cells = ImageCells(paths, hash_names(versions), columns, np.arange(len(names)))
    folder_of = np.repeat(np.arange(len(columns), dtype=np.int32), list(map(len, columns)))
    return Listing(source, cells, folders, folder_of, {}, tables, report)


def _picture_columns(main: Part, options: ColumnOptions, report: Report) -> tuple[str, str | None]:
    """The column of images, and that of the pictures that go with them."""
    types = report.ledger.open(dict(zip(main.schema.names, main.schema.types, strict=True)))
    encoded = [name for name, kind in types.items() if _is_encoded(kind)]
    texts = [name for name, kind in types.items() if kind in (pa.string(), pa.large_string())]
    paired = find_column(encoded, options.paired_names)
    candidates = [name for name in encoded if name != paired]
    if options.image_column is not None:
        image: str | None = require_column(types, options.image_column, "image_column", _NAME)
    elif len(candidates) == 1:
        image = candidates[0]
    else:
        image = find_column(candidates or texts, COLUMNS["image"])
    if image is None or image not in encoded + texts:
        raise DataError(
            f"The columns of {_NAME} are {some(types, 20)}. Name the one that holds encoded images "
            "or their paths with image_column=. For arrays of pixels, use MemmapDataModule."
        )
    if options.image_column is None:
        report.ledger.note_choice("Image column", repr(image), "image_column=")
    first_row = main.dataset.with_format("arrow")[:1].select(list(types))
    return image, paired or paired_column_of(first_row, options)


def _is_encoded(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return {"bytes", "path"} <= set(kind.names)
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _paths_in(column: Any) -> Iterator[tuple[str, bool]]:
    """Each cell's file name or "", and whether the cell holds the image's bytes."""
    for table in column.iter(_ROWS_AT_ONCE):
        cells, nothing = table.column(0), pa.nulls(len(table))
        content, paths = (cells, nothing) if _is_encoded(cells.type) else (nothing, cells)
        if pa.types.is_struct(cells.type):
            content, paths = pc.struct_field(cells, "bytes"), pc.struct_field(cells, "path")
        names = [path or "" for path in paths.to_pylist()]
        yield from zip(names, content.is_valid().to_pylist(), strict=True)


def _other_columns(part: Part, pictures: Collection[str | None]) -> pa.Table:
    """A `ClassLabel` becomes an ordered dictionary. Further pictures keep only their name."""
    columns = {"": pa.nulls(len(part.dataset))}  # It keeps the number of rows.
    for field in part.schema:
        if field.name in pictures:
            continue
        if "binary" in str(field.type):
            columns[field.name] = pa.nulls(len(part.dataset), pa.binary())
            continue
        column = part.dataset.with_format("arrow").select_columns([field.name])[:].column(0)
        if names := getattr(part.dataset.features[field.name], "names", None):
            numbers = np.asarray(column.fill_null(-1))
            indices = pa.array(numbers, mask=(numbers < 0) | (numbers >= len(names)))
            column = pa.DictionaryArray.from_arrays(indices, names, ordered=True)
        columns[field.name] = column
    return pa.table(columns).drop_columns([""])


def _nested_class_names(feature: Any, name: str = "") -> Iterator[tuple[str, list[str]]]:
    """The names of each `ClassLabel`, by the column or key that holds it."""
    if isinstance(feature, Mapping):
        for key, inner in feature.items():
            yield from _nested_class_names(inner, key)
    elif hasattr(feature, "names"):
        yield name, list(feature.names)
    elif hasattr(feature, "feature"):
        yield from _nested_class_names(feature.feature, name)
