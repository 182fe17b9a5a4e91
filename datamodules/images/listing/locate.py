"""Works out what the user pointed at, and lists it."""

import gc
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from datamodules.cache import Cache
from datamodules.common.names import find_column, split_named
from datamodules.errors import DataError, MissingFileError
from datamodules.images.listing import hub, webdataset
from datamodules.images.listing.folders import folders_of, list_folders
from datamodules.images.listing.label_join import join_labels
from datamodules.images.listing.label_sources import LabelFrame, LabelSource, NamePattern, is_frame
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.matching import is_image_name
from datamodules.images.listing.options import LabelOptions
from datamodules.preparing.report import Report
from datamodules.sources import folders
from datamodules.sources.files import File, is_archive_name
from datamodules.sources.finding import find_files, matches_something
from datamodules.sources.folders import Shards, archives_of, inside
from datamodules.sources.hub import (
    is_hub_name,
    is_saved_dataset,
    load_from_hub,
    load_saved,
)
from datamodules.targets.label_columns import PLAIN_LABEL_NAMES
from datamodules.targets.tasks import NEEDS
from datamodules.targets.values import read_values

_FOLDERS_TO_TRY = 1000  # Links may lead in a circle.
_TABLE_ADVICE = "A table about the images goes in labels=, captions=, masks= or annotations=."


class HubData(Protocol):
    """A `datasets.Dataset` or `DatasetDict`, named without importing that library."""

    def cast_column(self, column: str, feature: Any) -> Any: ...


@dataclass(frozen=True)
class Parquet:
    files: list[File]
    skipped: Collection[str] = ()


@dataclass(frozen=True)
class HubName:
    name: str


def locate_all(
    root: Any, labels: Any, others: Mapping[str, Any], several_folders: bool = False
) -> dict[str, Any]:
    """The place of each split that was given. A wrong path fails here, before any work.

    With `several_folders`, a place may also be a list of `File`.
    """
    places = {"train": locate("root", root, several_folders)}
    for split, given in others.items():
        if given is not None:
            places[split] = locate(split, given, several_folders)
    may_be_column = isinstance(labels, str) and "." not in labels
    if isinstance(places["train"], File | list) and not may_be_column:
        locate_labels(labels, places["train"])
    return places


def locate(argument: str, given: Any, several_folders: bool = False) -> Any:
    """A `File` of a folder or of archives, `Parquet`, a `HubName`, or else the object itself."""
    if isinstance(given, list | tuple):
        found = [locate(argument, one) for one in given]
        if len(found) > 1 and all(map(_are_archives, found)):
            archives = [archive for one in found for archive in archives_of(one)]
            return Shards.of(archives, ", ".join(map(str, found)), are_one_split=True)
        if found and several_folders and all(isinstance(one, File) for one in found):
            if len({folder.identity for folder in found}) < len(found):
                raise DataError(f"{argument} names a folder twice. Name each once.")
            return found
        if not found or not all(isinstance(one, Parquet) for one in found):
            also = ", or else folders of images" if several_folders else ""
            raise DataError(f"A list as {argument} must name archives or parquet files{also}.")
        return Parquet([file for one in found for file in one.files])
    if isinstance(given, Mapping) or hasattr(given, "features"):
        return given
    if is_frame(given):
        raise DataError(f"{argument} is the folder of the images. {_TABLE_ADVICE}")
    if not isinstance(given, str | os.PathLike) or given == "":
        raise DataError(
            f"{argument} must be a folder, parquet files or a Hugging Face data set, not "
            f"{given!r:.60}. For a torch Dataset, use DatasetDataModule."
        )
    text = os.fspath(given)
    path = File.at(text).absolute()
    if path.is_folder():
        return path
    if matches_something(path):
        files = find_files(path, ()).files
        if all(is_archive_name(file.name) for file in files):
            return Shards.of(files, path.path, are_one_split=False)
        if all(file.suffix == ".parquet" for file in files):
            return Parquet(files)
        raise DataError(
            f"{argument}={text!r} is neither a folder nor parquet files, nor zip or tar files. "
            f"Give the folder of the images. {_TABLE_ADVICE}"
        )
    if is_hub_name(given):
        return HubName(text)
    raise MissingFileError(
        f"{argument}={text!r} does not exist (looked for {path}). Check the path."
    )


def _are_archives(place: Any) -> bool:
    return isinstance(place, Shards) or (isinstance(place, File) and place.is_archive())


def locate_labels(labels: Any, root: File | list[File]) -> dict[str | None, LabelSource]:
    """The table of labels of each split, or under None one for all."""
    if labels is None or labels is False:
        return {}
    tables: dict[str | None, LabelSource] = {}
    for key, given in labels.items() if isinstance(labels, Mapping) else [(None, labels)]:
        split = None if key is None else split_named(str(key))
        if not (is_frame(given) or isinstance(given, str | os.PathLike)) or (
            key is not None and not split
        ):
            raise DataError(
                "labels must be a file or a pandas DataFrame, or such by split as in "
                f"{{'train': 'train.csv', 'val': 'val.csv'}}, not {str(labels)[:80]}."
            )
        if split in tables:
            raise DataError(f"labels gives two files for the {split} split. Join them into one.")
        tables[split] = (
            LabelFrame(given) if is_frame(given) else _label_file(given, folders_of(root))
        )
    return tables


def places_named(given: str | os.PathLike, roots: Iterable[File]) -> list[File]:
    """Where a file that an argument names may lie: in the working folder, or inside a root."""
    return [File.at(given).absolute(), *(inside(root, given) for root in roots)]


def _label_file(given: str | os.PathLike, roots: list[File]) -> File:
    """It lies in the working folder, or else inside a root."""
    places = list(dict.fromkeys(places_named(given, roots)))
    found = [place for place in places if place.is_file()]
    if not found and any(map(File.is_folder, places)):
        raise DataError(
            f"labels={str(given)!r} is a folder, but classes come from one file. A folder of "
            f"masks needs {NEEDS['segmentation']}, and one of boxes {NEEDS['detection']}."
        )
    if not found:
        folders = " or ".join(map(str, roots))
        raise MissingFileError(
            f"The label file {given} is neither in {Path.cwd()} nor in {folders}."
        )
    if len(found) > 1 and not places[0].is_file():
        raise DataError(
            f"labels={str(given)!r} may be {found[0]} or {found[1]}. Join them into one table, "
            "and give its full path."
        )
    return found[0]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A small list for each row sets off full garbage collections, which double the time."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


@_collector_paused()
def list_images(
    places: Mapping[str, Any],
    labels: Any,
    options: LabelOptions,
    cache: Cache,
    ignore: Collection[str] = (),
) -> Listing:
    """Lists what `locate` found for each split.

    Args:
        places: By split. That of "train" may hold the other splits too.
        labels: Label files; for a data set, a column; or False to ignore all labels.
        options: How to read the labels.
        cache: Its folder is never listed.
        ignore: The columns to leave out on purpose.
    """
    report = Report(ignore=ignore)
    tables = data_set_tables(places, cache, report)
    if tables is None:
        listing = _list_files(places, labels, options, cache, report)
    elif options.label_pattern is not None or is_frame(labels):
        raise DataError("The labels of a data set come from its columns. Name one as labels=.")
    else:
        options = replace(options, label_column=labels) if labels else options
        listing = hub.list_rows(tables, options, labels is not False, report)
    listing.encode_accents_like(listing.declared_classes or options.classes)
    if options.task is None and listing.has_classes:
        task = "multi-label classification" if listing.multi_label else "classification"
        report.ledger.note_choice("the task", task, "task= or labels=False")
    return listing


def data_set_tables(
    places: Mapping[str, Any], cache: Cache, report: Report
) -> list[hub.SplitTable] | None:
    """The splits of Hugging Face data sets, or None if the places are folders of image files."""
    places = {split: _data_set_inside(place, cache) or place for split, place in places.items()}
    are_folders = [isinstance(place, File | list) for place in places.values()]
    if all(are_folders):
        return None
    if any(are_folders):
        raise DataError("root, val, test and predict must all be folders, or all be data sets.")
    return [
        table
        for split, place in places.items()
        for table in _split_tables(place, split, cache, report)
        if table.split == split or table.split not in places
    ]


def _list_files(
    roots: Mapping[str, Any], labels: Any, options: LabelOptions, cache: Cache, report: Report
) -> Listing:
    tables = locate_labels(labels, roots["train"])
    if options.label_pattern is not None:
        if labels is not None or options.image_column is not None:
            raise DataError("label_pattern takes the place of labels and image_column. Give one.")
        tables = {None: NamePattern.of(options.label_pattern)}
    listing = list_folders(roots, cache.root, options, report, None if labels is False else tables)
    samples, used_keys = webdataset.Samples(listing), []
    if samples.files and not tables and labels is not False and options.image_column is None:
        table = samples.table([webdataset.JSON_KEY, webdataset.CLASS_KEY])
        has_classes = webdataset.CLASS_KEY in table.frame
        if has_classes or options.reserved_columns or find_column(table.frame, PLAIN_LABEL_NAMES):
            label_column = options.label_column or (webdataset.CLASS_KEY if has_classes else None)
            options = replace(
                options, image_column=webdataset.IMAGE_COLUMN, label_column=label_column
            )
            tables, listing.objection = {None: table}, None
            used_keys = [webdataset.CLASS_KEY, webdataset.JSON_KEY]
    samples.account(used_keys)
    for name in ("image_column", "label_column", "label_separator"):
        if not tables and labels is not False and getattr(options, name) is not None:
            raise DataError(f"{name} needs a label file. Pass it as labels=.")
    if not tables and options.further_columns:
        name, argument = next(iter(options.further_columns.items()))
        raise DataError(f"{argument} names the column {name!r}. Pass a table with it as labels=.")
    if tables:
        join_labels(listing, tables, options)
    elif listing.has_classes:
        report.ledger.note_choice("the labels", "the names of the folders", "labels=")
    if options.regresses and listing.values is None and labels is not False:
        _regress_on_folder_names(listing)
    return listing


def _regress_on_folder_names(listing: Listing) -> None:
    """Images that are only to be predicted need no values, so a failure is no error yet."""
    try:
        if not listing.has_classes:
            raise DataError("The images lie in no folders whose names could be the values.")
        columns = {"label": listing.labels}
        listing.values = read_values(columns, listing.short_names, "the folders' names")
    except DataError as error:
        advice = 'task="regression" needs a table as labels=, label_pattern=, or numbered folders.'
        listing.objection = DataError(f"{advice} {error}")
    listing.labels = [None] * len(listing.labels)


def _data_set_inside(place: Any, cache: Cache) -> Any:
    """What `save_to_disk` wrote, or a downloaded Hub repository: parquet, and no image files."""
    if not isinstance(place, File) or isinstance(place, Shards):
        return None
    root = folders.without_wrapper(place)
    if is_saved_dataset(root):
        return load_saved(root)
    # One image settles it, so a large folder of images is not listed twice.
    for _, inner, names in islice(os.walk(place, followlinks=True), _FOLDERS_TO_TRY):
        inner[:] = [name for name in inner if not folders.is_hidden(name)]
        if any(map(is_image_name, names)):
            return None
    contents = folders.list_folder(root, [File.at(cache.root)])
    parquet = [name for name in contents.stamps if File(name).suffix == ".parquet"]
    # img2dataset writes a parquet file of addresses beside each shard.
    has_shards = any(File(name).with_suffix(".tar").path in contents.stamps for name in parquet)
    if not parquet or has_shards or any(map(is_image_name, contents.stamps)):
        return None
    # A folder's own files come before those of the folders in it.
    parquet.sort(key=lambda name: (name.split("/")[:-1], name))
    others = sorted({*contents.stamps, *contents.skipped}.difference(parquet))
    return Parquet([root / name for name in parquet], others)


def _split_tables(place: Any, split: str, cache: Cache, report: Report) -> list[hub.SplitTable]:
    if isinstance(place, Parquet):
        report.ledger.close(place.skipped, "file", str(place.files[0].parent))
        return hub.tables_of_parquet(place.files, split, cache, report)
    if isinstance(place, HubName):
        return hub.tables_of_object(load_from_hub(place.name), split, report, place.name)
    return hub.tables_of_object(place, split, report)
