"""Tells what `root`, `val`, `test` and `predict` point at, and lists it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from datamodules.cache import Cache
from datamodules.errors import DataError, MissingFileError
from datamodules.images.samples import data_sets
from datamodules.images.samples.data_sets import HubName, ParquetFiles
from datamodules.images.samples.listing import (
    Annotations,
    Listing,
    RootFiles,
    combine,
    list_folder,
    list_paths,
)
from datamodules.images.samples.matching import NO_IMAGE, id_text, is_image_name
from datamodules.images.samples.reading import ColumnOptions
from datamodules.images.samples.user_tables import (
    image_column_of,
    paired_column_of,
    read_user_table,
)
from datamodules.preparing.report import Report
from datamodules.readers.table import distinct_cells, is_frame
from datamodules.sources import folders, hub
from datamodules.sources.files import File, is_archive_name
from datamodules.sources.finding import find_files, matches_something
from datamodules.sources.folders import Shards, archives_of

_FOLDERS_TO_TRY = 1000  # Links may lead in a circle.
_TABLE_FORMATS = (".csv", ".tsv", ".jsonl", ".txt")
_ANNOTATION_FORMATS = (".json", ".yaml", ".yml")


@dataclass(frozen=True)
class ImagePaths:
    files: list[File]


@dataclass(frozen=True)
class RootFile:
    """A table of samples, or a file of annotations that stands for its folder."""

    file: File


def locate_root(argument: str, given: Any, is_table: bool) -> Any:
    """What an argument points at. A wrong path fails here, before any work.

    Returns:
        A list of `File` folders, `ImagePaths`, `RootFile`, `ParquetFiles`, a `HubName`, or else
        the table or data set that was given. With `is_table`, a file of any ending is a table.
    """
    if isinstance(given, list | tuple):
        return _locate_several(argument, [locate_root(argument, one, is_table) for one in given])
    if isinstance(given, Mapping) or hasattr(given, "features") or is_frame(given):
        return given
    if not isinstance(given, str | os.PathLike) or given == "":
        raise DataError(
            f"{argument} must be a folder, a table or a Hugging Face data set, not "
            f"{given!r:.60}. For a torch Dataset, use DatasetDataModule."
        )
    text = os.fspath(given)
    path = File.at(text).absolute()
    if path.is_folder():
        return [path]
    if not matches_something(path):
        if hub.is_hub_name(given):
            return HubName(text)
        raise MissingFileError(
            f"{argument}={text!r} does not exist (looked for {path}). Check the path."
        )
    files = find_files(path, ()).files
    if all(is_archive_name(file.name) for file in files):
        return [Shards.of(files, path.path, are_one_split=False)]
    if all(file.suffix == ".parquet" for file in files):
        return ParquetFiles(files)
    if all(is_image_name(file.name) for file in files):
        return ImagePaths(files)
    if len(files) == 1 and (is_table or files[0].format in _TABLE_FORMATS + _ANNOTATION_FORMATS):
        return RootFile(files[0])
    raise DataError(
        f"{argument}={text!r} is neither a folder nor images, archives or a table. Give the "
        "folder of the images, or a CSV or parquet file with their paths."
    )


def _locate_several(argument: str, found: list[Any]) -> Any:
    for kind in (ParquetFiles, ImagePaths):
        if found and all(isinstance(one, kind) for one in found):
            return kind([file for one in found for file in one.files])
    if not found or not all(isinstance(one, list) for one in found):
        raise DataError(
            f"A list as {argument} must name folders, archives, parquet files or images, and "
            "only one of those sorts."
        )
    places = [place for one in found for place in one]
    if len(places) > 1 and all(isinstance(one, Shards) or one.is_archive() for one in places):
        archives = [archive for one in places for archive in archives_of(one)]
        return [Shards.of(archives, ", ".join(map(str, places)), are_one_split=True)]
    if len({place.identity for place in places}) < len(places):
        raise DataError(f"{argument} names a folder twice. Name each once.")
    return places


def folders_in(root: Any) -> list[File]:
    """The folders in which an argument's relative path is looked for."""
    if isinstance(root, RootFile):
        return [root.file.parent]
    return root if isinstance(root, list) else []


def list_roots(
    roots: Mapping[str | None, Any], options: ColumnOptions, cache: Cache, report: Report
) -> Listing:
    """`roots` has what `locate_root` gave, by split. Those under None hold only masks."""
    roots = {split: _data_set_inside(root, cache) or root for split, root in roots.items()}
    parts = {split: data_sets.parts_of(root, split, cache, report) for split, root in roots.items()}
    embedded = [own is not None and data_sets.holds_images(own) for own in parts.values()]
    if all(embedded):
        in_use = [
            part
            for split, own in parts.items()
            for part in own or ()
            if part.split == split or part.split not in roots
        ]
        return data_sets.list_cells(in_use, options, report)
    if any(embedded):
        raise DataError("If one of root, val, test and predict is a data set, all must be.")
    tables = {
        split: data_sets.as_tables(own) if own else _table_in(roots[split], split, options)
        for split, own in parts.items()
    }
    return _list_files(roots, tables, options, cache, report)


def _list_files(
    roots: Mapping[str | None, Any],
    tables: Mapping[str | None, list[Annotations]],
    options: ColumnOptions,
    cache: Cache,
    report: Report,
) -> Listing:
    leave_out = [File.at(cache.root), *(f for root in roots.values() for f in folders_in(root))]
    listed: list[tuple[str | None, RootFiles]] = []
    joined: list[Annotations] = []
    root_file = None
    for split, root in roots.items():
        if isinstance(root, ImagePaths):
            listed.append((split, list_paths(file.path for file in root.files)))
            continue
        start = sum(len(found.images) for _, found in listed)
        found, own = _list_tables(tables[split], start, options)
        if found.images:
            listed.append((split, found))
            joined += own
        elif folders_in(root):
            listed += [
                (split, list_folder(f, leave_out, split or "train")) for f in folders_in(root)
            ]
            if isinstance(root, RootFile) and split == "train":
                root_file = root.file
        else:
            _refuse_table_without_files(tables[split][0], options)
    source = ", ".join(str(f) for root in roots.values() for f in folders_in(root))
    listing = combine(listed, source or listed[0][1].prefix, report)
    return replace(listing, tables=joined, root_file=root_file)


def _table_in(root: Any, split: str | None, options: ColumnOptions) -> list[Annotations]:
    if isinstance(root, RootFile) and root.file.format not in _ANNOTATION_FORMATS:
        return [read_user_table(root.file, None if split == "train" else split, options)]
    if is_frame(root):
        return [read_user_table(root, None if split == "train" else split, options)]
    return []


def _list_tables(
    tables: Sequence[Annotations], start: int, options: ColumnOptions
) -> tuple[RootFiles, list[Annotations]]:
    """Lists the files whose paths the tables hold. `start` is the index of the first."""
    cells = []
    for table in tables:
        columns = [image_column_of(table, options), paired_column_of(table.rows, options)]
        cells.append([_paths_in(table, column) if column else None for column in columns])
    found = list_paths(path for pair in cells for own in pair if own for path in own[0] if path)
    index_of = {found.prefix + name: start + row for row, name in enumerate(found.images)}

    def indices(column: tuple[list[str], np.ndarray] | None) -> np.ndarray | None:
        if column is None:
            return None
        return np.array([index_of.get(path, NO_IMAGE) for path in column[0]], np.int32)[column[1]]

    return found, [
        replace(
            table,
            images=indices(images),
            paired=indices(paired),
            is_root=True,
            image_column=image_column_of(table, options),
        )
        for table, (images, paired) in zip(tables, cells, strict=True)
    ]


def _paths_in(table: Annotations, column: str) -> tuple[list[str], np.ndarray]:
    """The absolute path in each distinct cell, and the index of each row's cell."""
    names, indices = distinct_cells(table.rows[column], id_text)
    folder = File.at(table.folder or ".")
    places = (folder / os.path.expanduser(name.replace("\\", "/")) for name in names)
    return [
        name and place.absolute().path for name, place in zip(names, places, strict=True)
    ], indices


def _refuse_table_without_files(table: Annotations, options: ColumnOptions) -> None:
    column = image_column_of(table, options)
    example = table.rows[column][0].as_py() if len(table.rows) else None
    raise DataError(
        f"No cell in column {column!r} of {table.name} is the path of a file, seen from "
        f"{table.folder or os.getcwd()}. The first is {example!r:.100}. Give full paths, or pass "
        f"the folder of the images as the root and the table as {options.argument}=."
    )


def _data_set_inside(root: Any, cache: Cache) -> Any:
    """What `save_to_disk` wrote, or a downloaded Hub repository: parquet, and no image files."""
    if not isinstance(root, list) or len(root) > 1 or isinstance(root[0], Shards):
        return None
    folder = folders.without_wrapper(root[0])
    if hub.is_saved_dataset(folder):
        return hub.load_saved(folder)
    # One image settles it, so a large folder of images is not listed twice.
    for _, inner, names in islice(os.walk(root[0], followlinks=True), _FOLDERS_TO_TRY):
        inner[:] = [name for name in inner if not folders.is_hidden(name)]
        if any(map(is_image_name, names)):
            return None
    contents = folders.list_folder(folder, [File.at(cache.root)])
    parquet = [name for name in contents.stamps if File(name).suffix == ".parquet"]
    # img2dataset writes a parquet file of addresses beside each shard.
    has_shards = any(File(name).with_suffix(".tar").path in contents.stamps for name in parquet)
    if not parquet or has_shards or any(map(is_image_name, contents.stamps)):
        return None
    # A folder's own files come before those of the folders in it.
    parquet.sort(key=lambda name: (name.split("/")[:-1], name))
    others = sorted({*contents.stamps, *contents.skipped}.difference(parquet))
    return ParquetFiles([folder / name for name in parquet], others)
