"""Works out what the user pointed at, and lists it."""

import glob
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from datamodules.errors import DataError, MissingFileError
from datamodules.images.formats import IMAGE_SUFFIXES, suffix_of
from datamodules.images.listing import hub
from datamodules.images.listing.folders import list_folders
from datamodules.images.listing.label_join import ColumnChoice, join_labels
from datamodules.images.listing.listing import Listing, split_named
from datamodules.preparing.report import Report


class HubData(Protocol):
    """A `datasets.Dataset` or `DatasetDict`, named without importing that library."""

    def cast_column(self, column: str, feature: Any) -> Any: ...


@dataclass(frozen=True)
class Parquet:
    paths: list[Path]


@dataclass(frozen=True)
class HubName:
    name: str


def locate_all(root: Any, labels: Any, others: Mapping[str, Any]) -> dict[str, Any]:
    """The place of each split that was given. A wrong path fails here, before any work."""
    places = {"train": locate("root", root)}
    places |= {split: locate(split, given) for split, given in others.items() if given is not None}
    if isinstance(places["train"], Path) and not (isinstance(labels, str) and "." not in labels):
        locate_labels(labels, places["train"])
    return places


def locate(argument: str, given: Any) -> Any:
    """A folder's `Path`, `Parquet`, a `HubName`, or else the object itself. Nothing is read yet."""
    if isinstance(given, list | tuple):
        found = [locate(argument, one) for one in given]
        if not found or not all(isinstance(one, Parquet) for one in found):
            raise DataError(f"A list as {argument} must name parquet files.")
        return Parquet([path for one in found for path in one.paths])
    if isinstance(given, Mapping) or hasattr(given, "features"):
        return given
    if not isinstance(given, str | os.PathLike) or given == "":
        raise DataError(
            f"{argument} must be a folder, parquet files or a Hugging Face data set, not "
            f"{given!r:.60}. For a torch Dataset, use DatasetDataModule."
        )
    text = os.fspath(given)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if path.is_dir():
        return path
    matches = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))
    if matches and all(match.endswith(".parquet") for match in matches):
        return Parquet([Path(match) for match in matches])
    if matches:
        raise DataError(
            f"{argument}={text!r} is neither a folder nor parquet files. Give the folder "
            "of the images: unpack an archive first, and pass a label file as labels=."
        )
    owner_and_name = isinstance(given, str) and re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", text)
    if owner_and_name and not os.path.exists(owner_and_name[1]) and path.suffix != ".parquet":
        return HubName(text)
    raise MissingFileError(
        f"{argument}={text!r} does not exist (looked for {path}). Check the path."
    )


def locate_labels(labels: Any, root: Any) -> dict[str | None, Path]:
    """The label file of each split, or under None one for all. It may lie inside the root."""
    if labels is None or labels is False:
        return {}
    files: dict[str | None, Path] = {}
    for key, given in labels.items() if isinstance(labels, Mapping) else [(None, labels)]:
        split = None if key is None else split_named(str(key))
        if not isinstance(given, str | os.PathLike) or (key is not None and split is None):
            raise DataError(
                "labels must be a file, or files by split as in "
                f"{{'train': 'train.csv', 'val': 'val.csv'}}, not {str(labels)[:80]}."
            )
        places = [Path(given).expanduser().absolute(), root / given]
        if not (found := [place for place in places if place.is_file()]):
            raise MissingFileError(
                f"The label file {given} is neither in {Path.cwd()} nor in {root}."
            )
        files[split] = found[0]
    return files


def list_images(
    places: Mapping[str, Any],
    labels: Any,
    choice: ColumnChoice,
    cache_root: Path,
    classes: Collection[str],
) -> Listing:
    """Lists what `locate` found for each split.

    Args:
        places: By split. That of "train" may hold the other splits too.
        labels: Label files; for a data set, a column; or False to ignore all labels.
        choice: How to read a table's columns.
        cache_root: Never listed.
        classes: Folder names that are known to be classes.
    """
    places = {split: _parquet_inside(place) or place for split, place in places.items()}
    folders = [place for place in places.values() if isinstance(place, Path)]
    if len(folders) == len(places):
        files = locate_labels(labels, places["train"])
        listing = list_folders(places, cache_root, by_folder=labels is None, classes=classes)
        if files:
            join_labels(listing, files, choice, classes)
        elif choice.label_column or choice.image_column:
            raise DataError("image_column and label_column need a label file. Pass it as labels=.")
        return listing
    if folders:
        raise DataError("root, val, test and predict must all be folders, or all be data sets.")
    report = Report()
    shards = [
        shard
        for split, place in places.items()
        for shard in _shards(place, split, report)
        if shard.split == split or shard.split not in places
    ]
    listing = hub.list_shards(
        shards, replace(choice, label_column=labels) if labels else choice, report
    )
    if labels is False:
        listing.labels, listing.declared_classes = [None] * len(listing.labels), None
    return listing


def _parquet_inside(place: Any) -> Parquet | None:
    """A downloaded Hub repository: parquet files, and no image files."""
    if not isinstance(place, Path):
        return None
    files: list[Path] = []
    for folder, folders, names in os.walk(place):
        folders[:] = sorted(name for name in folders if name[0] != ".")
        if any(suffix_of(name) in IMAGE_SUFFIXES for name in names):
            return None
        if any(os.path.islink(os.path.join(folder, name)) for name in folders):
            return None  # It may lead to images.
        files += [Path(folder, name) for name in sorted(names) if suffix_of(name) == "parquet"]
    return Parquet(files) if files else None


def _shards(place: Any, split: str, report: Report) -> list[hub.Shard]:
    if isinstance(place, Parquet):
        return hub.shards_of_parquet(place.paths, split)
    if isinstance(place, HubName):
        return hub.shards_of_name(place.name, split, report)
    return hub.shards_of_object(place, split, report)
