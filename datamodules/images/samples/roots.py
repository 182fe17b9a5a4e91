"""Tells what `root`, `val`, `test` and `predict` point at, and lists it."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

import numpy as np

from datamodules.cache import Cache
from datamodules.errors import DataError, MissingFileError
from datamodules.images.samples import data_sets
from datamodules.images.samples.data_sets import Part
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
from datamodules.images.samples.user_tables import picture_columns, read_user_table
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
class Files:
    """A root that is no folder. "annotations" are one file, which may stand for its folder."""

    sort: Literal["images", "parquet", "annotations"]
    files: list[File]
    is_list: bool = False


def locate_root(argument: str, given: Any, is_table: bool) -> Any:
    """What an argument points at. A wrong path fails here, before any work.

    Returns:
        A list of `File` folders, `Files`, or else the table, data set or Hub name that was given.
        With `is_table`, a file of any ending is a table.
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
            return text
        raise MissingFileError(
            f"{argument}={text!r} does not exist (looked for {path}). Check the path."
        )
    files = find_files(path, ()).files
    if all(is_archive_name(file.name) for file in files):
        return [Shards.of(files, path.path, are_one_split=False)]
    if all(file.suffix == ".parquet" for file in files):
        return Files("parquet", files)
    if all(is_image_name(file.name) for file in files):
        return Files("images", files)
    if len(files) == 1 and (is_table or files[0].format in _TABLE_FORMATS + _ANNOTATION_FORMATS):
        return Files("annotations", files)
    raise DataError(
        f"{argument}={text!r} is neither a folder nor images, archives or a table. Give the "
        "folder of the images, or a CSV or parquet file with their paths."
    )


def _locate_several(argument: str, found: list[Any]) -> Any:
    sorts = {one.sort if isinstance(one, Files) else None for one in found}
    if sorts in ({"parquet"}, {"images"}):
        return Files(found[0].sort, [file for one in found for file in one.files], is_list=True)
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
    if _is(root, "annotations"):
        return [root.files[0].parent]
    return root if isinstance(root, list) else []


def _is(root: Any, sort: str) -> bool:
    return isinstance(root, Files) and root.sort == sort


def list_roots(
    roots: Mapping[str | None, Any], options: ColumnOptions, cache: Cache, report: Report
) -> Listing:
    """`roots` has what `locate_root` gave, by split. Those under None hold only masks."""
    parts = {split: _parts_of(root, split, cache, report) for split, root in roots.items()}
    hold_images = [bool(own) and own[0].holds_images for own in parts.values()]
    if all(hold_images):
        # A split that the user gave by itself replaces the one inside the root.
        every = ((split, part) for split, own in parts.items() for part in own)
        in_use = [part for split, part in every if part.split == split or part.split not in roots]
        return data_sets.list_cells(in_use, options, report)
    if any(hold_images):
        raise DataError("If one of root, val, test and predict is a data set, all must be.")

    places = [folder for root in roots.values() for folder in folders_in(root)]
    listed: list[tuple[str | None, RootFiles]] = []
    tables: list[Annotations] = []
    root_file = None
    for split, root in roots.items():
        if _is(root, "images"):
            listed.append((split, list_paths(file.path for file in root.files)))
            continue
        own = _tables_in(root, parts[split], split, options)
        start = sum(len(one.images) for _, one in listed)
        found, own = _list_tables(own, start, options, report.ledger.ignore)
        if found.images:
            listed.append((split, found))
            tables += own
        elif folders_in(root) and not parts[split]:
            for folder in folders_in(root):
                found = list_folder(folder, [File.at(cache.root), *places], split or "train")
                listed.append((split, found))
            if isinstance(root, Files) and split == "train":
                root_file = root.files[0]
        else:
            _refuse_table_without_files(own[0], options)
    listing = combine(listed, ", ".join(map(str, places)) or listed[0][1].prefix, report)
    return replace(listing, tables=tables, root_file=root_file)


def _parts_of(root: Any, split: str | None, cache: Cache, report: Report) -> list[Part]:
    """The parts of a root that is a data set. Any other has none."""
    if split is None:
        return []
    if isinstance(root, list):
        return _parts_in_folder(root[0], split, cache, report) if len(root) == 1 else []
    if _is(root, "parquet"):
        return data_sets.parts_of_parquet(root.files, split, cache, report, root.is_list)
    if isinstance(root, Files):
        return []
    if isinstance(root, str):
        return data_sets.parts_of_object(hub.load_from_hub(root), split, report, root)
    if is_frame(root):
        return data_sets.parts_of_frame(root, split, report)
    return data_sets.parts_of_object(root, split, report)


def _parts_in_folder(root: File, split: str, cache: Cache, report: Report) -> list[Part]:
    """What `save_to_disk` wrote, or a downloaded Hub repository: parquet, and no image files."""
    if isinstance(root, Shards):
        return []
    folder = folders.without_wrapper(root)
    if hub.is_saved_dataset(folder):
        return data_sets.parts_of_object(hub.load_saved(folder), split, report)
    # One image settles it, so a large folder of images is not listed twice.
    for _, inner, names in islice(os.walk(root, followlinks=True), _FOLDERS_TO_TRY):
        inner[:] = [name for name in inner if not folders.is_hidden(name)]
        if any(map(is_image_name, names)):
            return []
    contents = folders.list_folder(folder, [File.at(cache.root)])
    parquet = [name for name in contents.stamps if File(name).suffix == ".parquet"]
    # img2dataset writes a parquet file of addresses beside each shard.
    has_shards = any(File(name).with_suffix(".tar").path in contents.stamps for name in parquet)
    if not parquet or has_shards or any(map(is_image_name, contents.stamps)):
        return []
    others = {*contents.stamps, *contents.skipped}.difference(parquet)
    report.ledger.close(sorted(others), "file", str(folder))
    # A folder's own files come before those of the folders in it.
    parquet.sort(key=lambda name: (name.split("/")[:-1], name))
    return data_sets.parts_of_parquet([folder / name for name in parquet], split, cache, report)


def _tables_in(
    root: Any, parts: Sequence[Part], split: str | None, options: ColumnOptions
) -> list[Annotations]:
    """The tables of paths that a root consists of. Those for training may hold any split."""
    tables: list[tuple[Any, str | None]] = [(root, split)] if is_frame(root) else []
    if _is(root, "annotations") and root.files[0].format not in _ANNOTATION_FORMATS:
        tables = [(root.files[0], split)]
    tables += [(part.file, part.split) for part in [p for p in parts if len(p.dataset)] or parts]
    return [read_user_table(one, None if own == "train" else own, options) for one, own in tables]


def _list_tables(
    tables: Sequence[Annotations], start: int, options: ColumnOptions, ignored: Collection[str]
) -> tuple[RootFiles, list[Annotations]]:
    """Lists the files whose paths the tables hold. `start` is the index of the first."""
    names = [picture_columns(table, options, ignored) for table in tables]
    columns = [
        {column: _paths_in(table, column) for column in own if column}
        for table, own in zip(tables, names, strict=True)
    ]
    found = list_paths(p for own in columns for paths, _ in own.values() for p in paths if p)
    index_of = {found.prefix + name: start + row for row, name in enumerate(found.images)}

    def indices(paths: list[str], rows: np.ndarray) -> np.ndarray:
        return np.array([index_of.get(path, NO_IMAGE) for path in paths], np.int32)[rows]

    listed = []
    for table, (image, paired), own in zip(tables, names, columns, strict=True):
        table = replace(table, is_root=True, image_column=image, images=indices(*own[image]))
        listed.append(replace(table, paired=indices(*own[paired])) if paired else table)
    return found, listed


def _paths_in(table: Annotations, column: str) -> tuple[list[str], np.ndarray]:
    """The absolute path in each distinct cell, and the index of each row's cell."""
    names, rows = distinct_cells(table.rows[column], id_text)
    folder = File.at(table.folder or ".")
    names = [os.path.expanduser(name.replace("\\", "/")) for name in names]
    return [name and (folder / name).absolute().path for name in names], rows


def _refuse_table_without_files(table: Annotations, options: ColumnOptions) -> None:
    column = table.image_column
    example = table.rows[column][0].as_py() if len(table.rows) else None
    raise DataError(
        f"No cell in column {column!r} of {table.name} is the path of a file, seen from "
        f"{table.folder or os.getcwd()}. The first is {example!r:.100}. Give full paths, or pass "
        f"the folder of the images as the root and the table as {options.argument}=."
    )
