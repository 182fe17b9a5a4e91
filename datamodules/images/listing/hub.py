"""Lists the images of Hugging Face data sets: objects, names on the Hub, and parquet files."""

import bisect
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.cache import file_stamp
from datamodules.errors import DataError, MissingFileError
from datamodules.images.formats import Unreadable
from datamodules.images.listing.folders import read_file
from datamodules.images.listing.label_columns import (
    LABEL_NAMES,
    Label,
    cell_text,
    find_column,
    read_labels,
    require_column,
)
from datamodules.images.listing.label_file import Columns
from datamodules.images.listing.label_join import IMAGE_NAMES, ColumnChoice
from datamodules.images.listing.listing import Listing, PackedNames, some, split_named
from datamodules.loading.hashing import hash_names
from datamodules.preparing.report import Report

_ROWS_AT_A_TIME = 1000


@dataclass(frozen=True)
class Shard:
    """A `datasets.Dataset`. When its content changes, so does `stamp`, but not `place`."""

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
        shard = bisect.bisect_right(self._starts, row) - 1
        cell = self._columns[shard][int(row - self._starts[shard])].column(0)[0].as_py()
        if isinstance(cell, dict):
            cell = cell["path"] if cell["bytes"] is None else cell["bytes"]
        if cell is None:
            raise Unreadable("the row has no image")
        return read_file(cell) if isinstance(cell, str) else cell


def _library() -> Any:
    try:
        import datasets
    except ImportError:
        raise DataError(
            "Hugging Face data sets and parquet files need `pip install datasets`."
        ) from None
    return datasets


def shards_of_object(data: Any, given: str, report: Report, place: str = "") -> list[Shard]:
    """The splits of a `DatasetDict`, or one `Dataset` as the split it was given for."""
    if not isinstance(data, Mapping):
        if not isinstance(data, _library().Dataset):
            raise DataError(
                f"A {type(data).__name__} cannot be listed as images. Give a folder, parquet files "
                "or a datasets.Dataset, or use DatasetDataModule."
            )
        return [Shard(given, data, place or f"dataset {data._fingerprint}", data._fingerprint)]
    splits = (
        {name: split_named(str(name)) for name in data}
        if len(data) > 1
        else dict.fromkeys(data, given)
    )
    if not any(splits.values()):
        raise DataError(
            f"None of the splits {some(map(str, data))} is train, val or test. Pass one of them."
        )
    if unused := [str(name) for name, split in splits.items() if not split]:
        report.note(f"Splits that are not used: {some(unused)}.")
    return [
        shard
        for name, split in splits.items()
        if split and given in ("train", split)
        for shard in shards_of_object(data[name], split, report, place)
    ]


def shards_of_name(name: str, given: str, report: Report) -> list[Shard]:
    """A data set on the Hub, such as "owner/name"."""
    try:
        data = _library().load_dataset(name)
    except (OSError, ValueError) as error:
        raise MissingFileError(
            f"There is no folder {Path(name).absolute()}, and {name!r} could not be loaded from "
            f"the Hugging Face Hub either: {error}"
        ) from error
    return shards_of_object(data, given, report, place=name)


def shards_of_parquet(paths: Sequence[Path], given: str) -> list[Shard]:
    """Files such as train-00000-of-00002.parquet or test/0000.parquet go to their splits."""
    shards = []
    for path in paths:
        words = (*re.split(r"[\W_]+", path.stem), path.parent.name)
        named = next(filter(None, map(split_named, words)), None)
        try:
            dataset = _library().Dataset.from_parquet(str(path))
        except DataError:
            raise
        except Exception as error:  # The library wraps Arrow's errors in several types of its own.
            cause = error.__cause__ or error
            raise DataError(
                f"{path} is no readable parquet file ({cause}). Fetch it again."
            ) from error
        split = named if named and given == "train" and len(paths) > 1 else given
        shards.append(Shard(split, dataset, str(path.parent), file_stamp([path])))
    return shards


def list_shards(shards: Sequence[Shard], choice: ColumnChoice, report: Report) -> Listing:
    """Rows are named "train/0", followed by the file name if they have one."""
    names: list[str] = []
    versions: list[str] = []
    splits: list[str] = []
    images = []
    counts = dict.fromkeys((shard.split for shard in shards), 0)
    for shard in shards:
        column = _image_column(shard.dataset.features, choice)
        images.append(shard.dataset.with_format("arrow").select_columns([column]))
        for row, (path, is_file) in enumerate(_paths(images[-1])):
            name = f"{shard.split}/{counts[shard.split] + row}"
            names.append(f"{name}/{os.path.basename(path)}" if path else name)
            stamp = file_stamp([path]) if is_file and os.path.exists(path) else ""
            versions.append(f"{shard.stamp} {column} {row} {stamp}")
        counts[shard.split] += len(shard.dataset)
        splits += [shard.split] * len(shard.dataset)
    if not names:
        raise DataError("The data set has no rows.")
    originals = DatasetRows(images, names, hash_names(versions))
    source = ", ".join(dict.fromkeys(shard.place for shard in shards))
    labels, classes = _labels(shards, choice, report)
    group_column = find_column(_features(shards), [choice.group_by] if choice.group_by else [])
    groups = list(map(cell_text, _cells(shards, group_column))) if group_column else None
    return Listing(
        source,
        originals,
        originals.names,
        splits,
        labels,
        classes,
        groups,
        labels_select=True,
        report=report,
    )


def _features(shards: Sequence[Shard]) -> Any:
    """Those of the training data, since a test split may lack the labels."""
    return min(shards, key=lambda shard: shard.split != "train").dataset.features


def _image_column(features: Any, choice: ColumnChoice) -> str:
    import pyarrow as pa

    def is_encoded(kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return {"bytes", "path"} <= set(kind.names)
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    kinds = {field.name: field.type for field in features.arrow_schema}
    encoded = [name for name, kind in kinds.items() if is_encoded(kind)]
    paths = [name for name, kind in kinds.items() if kind in (pa.string(), pa.large_string())]
    if choice.image_column is not None:
        found: str | None = require_column(
            features, choice.image_column, "image_column", "the data set"
        )
    else:
        found = encoded[0] if len(encoded) == 1 else find_column(encoded or paths, IMAGE_NAMES)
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


def _cells(shards: Sequence[Shard], column: str) -> list[Any]:
    """One column of all shards, with class numbers as their names and -1 as no label."""
    cells: list[Any] = []
    for shard in shards:
        if column not in shard.dataset.features:
            cells += [None] * len(shard.dataset)
            continue
        values = (
            shard.dataset.with_format("arrow").select_columns([column])[:].column(0).to_pylist()
        )
        if names := _class_names(shard.dataset.features[column]):
            name_of = dict(enumerate(names)).get
            values = [list(map(name_of, v)) if isinstance(v, list) else name_of(v) for v in values]
        cells += values
    return cells


def _labels(
    shards: Sequence[Shard], choice: ColumnChoice, report: Report
) -> tuple[list[Label], list[str] | None]:
    features = _features(shards)
    typed = [name for name, feature in features.items() if _class_names(feature)]
    named = (
        choice.label_column
        or find_column(features, LABEL_NAMES)
        or (typed if len(typed) == 1 else None)
    )
    if named is None:
        report.note(f"No labels were recognised in {some(features)}; label_column= names them.")
        return [None] * sum(len(shard.dataset) for shard in shards), None
    wanted = [named] if isinstance(named, str) else named
    chosen = [require_column(features, name, "label_column", "the data set") for name in wanted]
    columns: Columns = {name: _cells(shards, name) for name in chosen}
    declared = _class_names(features[chosen[0]]) if len(chosen) == 1 else None
    if declared:
        cells = columns[chosen[0]]
        return [
            tuple(sorted(filter(None, c))) if isinstance(c, list) else c for c in cells
        ], declared
    labels = read_labels(columns, chosen, choice.label_separator, "the data set")
    report.note(labels.note)
    return labels.values, labels.classes
