"""Reads classes, and the splits that they lie in, from the names of folders."""

import os
from collections.abc import Collection
from itertools import takewhile

import numpy as np
import pyarrow as pa

from datamodules.common.names import role_of_folder, split_named, splits_of_siblings
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.labels.columns import label_rows, select_values
from datamodules.images.samples.listing import Folder, Listing
from datamodules.images.samples.reading import Selected

Parts = tuple[str, ...]


class ClassFolders:
    """The class and the split of each of the listing's folders.

    Args:
        classes: These are classes, even if they are named like splits.
        labelled_splits: The splits that have a label file.

    Attributes:
        is_outside: Marks the images that lie beside the folders of the splits.
    """

    def __init__(
        self, listing: Listing, classes: Collection[str], labelled_splits: Collection[str | None]
    ) -> None:
        places: list[tuple[str | None, Parts]] = []
        for root, prefix in enumerate(listing.roots):
            if own := [folder for folder in listing.folders if folder.root == root]:
                places += _splits_and_paths(prefix, own, classes, labelled_splits)
        self.labels = _class_names(places, classes)
        self.splits = [split or "train" for split, _ in places]
        self.is_outside = listing.by_folder([split is None for split, _ in places], bool)

    @property
    def has_classes(self) -> bool:
        """A folder such as images/ only holds the images."""
        names = set(filter(None, self.labels))
        return len(names) > 1 and "images" not in map(role_of_folder, names)

    def target(self, as_values: bool) -> Selected | None:
        if not any(self.labels):
            return None
        target = Selected(label_rows(self.labels, np.arange(len(self.labels))), ())
        if as_values:
            target = select_values({"label": pa.array(self.labels, pa.string())}, "the folders")
        is_folder = pa.repeat(True, len(self.labels))
        return target._replace(rows=target.rows.append_column("is_folder", is_folder))


def _splits_and_paths(
    root: str, folders: list[Folder], classes: Collection[str], labelled: Collection[str | None]
) -> list[tuple[str | None, Parts]]:
    """Each folder's split, or None if it lies outside all, and its path below that of the split."""
    if folders[0].given != "train" or any(own.in_split_archive for own in folders):
        return [(own.split if own.in_split_archive else own.given, own.parts) for own in folders]
    # Such as pets/, when that is all an archive holds.
    common = os.path.commonprefix([folder.parts for folder in folders])  # noqa: RUF071
    wrapper = list(takewhile(lambda part: not split_named(part) and part not in classes, common))
    paths = [folder.parts[len(wrapper) :] for folder in folders]
    split_of = _split_folders(os.path.join(root, *wrapper), paths, classes, labelled)
    if not split_of:
        splits = _splits_inside_classes(paths)
        return [(split, folder.parts) for split, folder in zip(splits, folders, strict=True)]
    others = "train" if labelled and "train" not in split_of.values() else None
    return [
        (split_of[path[0]], path[1:]) if path and path[0] in split_of else (others, path)
        for path in paths
    ]


def _split_folders(
    root: str, paths: list[Parts], classes: Collection[str], labelled: Collection[str | None]
) -> dict[str, str]:
    """The split of each top folder that is one. "train" beside "car" and "plane" is a class."""
    tops = list(dict.fromkeys(path[0] for path in paths if path))
    free = [top for top in tops if top not in classes]
    named = splits_of_siblings(free) | {top: split for top in free if (split := split_named(top))}
    others, splits = [top for top in tops if top not in named], set(named.values())
    has_label_file = None in labelled or "train" in labelled
    if not others or has_label_file or ("train" in splits and len(splits) > 1):
        return named
    if not splits.isdisjoint(labelled):
        return {top: split for top, split in named.items() if split != "train"}
    for top, split in named.items():
        if split == "train" and (top,) in paths:
            continue
        if f"in{top.lower()}" in map(str.lower, others):  # "valid" and "invalid" are classes.
            continue
        argument = "root" if split == "train" else split
        raise DataError(
            f"In {root}, {top!r} may be the {split} split or a class beside {some(others)}. Pass "
            f"{argument}={os.path.join(root, top)!r}, or if it is a class, list them all in "
            "classes=."
        )
    return {}


def _splits_inside_classes(paths: list[Parts]) -> list[str]:
    """Each path's split, as in "cat/test". Such a folder counts only if there is a "cat/train"."""
    named = [split_named(path[1]) if len(path) > 1 else None for path in paths]
    if "train" not in named:
        return ["train"] * len(paths)
    return [split or "train" for split in named]


def _class_names(
    places: list[tuple[str | None, Parts]], known: Collection[str]
) -> list[str | None]:
    """Each path's first folder, inside any lone folder that an archive wrapped the classes in."""
    labels: list[str | None] = [None] * len(places)
    classes = set(known)
    for split in ("train", "val", "test"):
        paths = {index: path for index, (own, path) in enumerate(places) if own == split}
        wrapper = os.path.commonprefix(list(paths.values()))  # noqa: RUF071
        depth = next((n for n, part in enumerate(wrapper) if part in classes), len(wrapper))
        if not all(len(path) > depth for path in paths.values()):
            depth = 0
        for index, path in paths.items():
            # A folder such as val/images/ only holds the images.
            name = path[depth] if path else None
            if name and (split == "train" or name in classes or role_of_folder(name) != "images"):
                labels[index] = name
        classes.update(filter(None, labels))
    return labels
