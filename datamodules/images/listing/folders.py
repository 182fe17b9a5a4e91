"""Lists images that lie in folders, and reads splits and classes from the folders' names."""

import os
import posixpath
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.formats import Unreadable, read_file
from datamodules.images.listing.image_files import ImageFiles, find_images
from datamodules.images.listing.listing import Listing, PackedNames
from datamodules.images.listing.options import LabelOptions
from datamodules.images.listing.other_layouts import find_masks, mask_error, unused_annotations
from datamodules.loading.hashing import derive_key, hash_numbers
from datamodules.preparing.report import Report
from datamodules.sources.files import File
from datamodules.sources.splits import split_named
from datamodules.targets.classes import Label

# What people call the one folder that torchvision makes them put unlabelled images in.
_PLACEHOLDERS = frozenset(("images", "imgs", "unknown", "unlabeled", "unlabelled", "test", "data"))
_NO_CLASSES = ("images", "imgs", "jpegimages")


class Vanished(DataError):
    """A file has gone since the listing."""


class _Paths(Sequence[str]):
    """Each name behind its root. `ends` gives the row at which each root's names end."""

    def __init__(self, names: Sequence[str], prefixes: list[str], ends: list[int]) -> None:
        self._names, self._prefixes, self._ends = names, prefixes, ends

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        names = iter(self._names)
        for prefix, (start, end) in zip(self._prefixes, pairwise((0, *self._ends)), strict=True):
            yield from (prefix + name for name in islice(names, end - start))

    def __getitem__(self, row: Any) -> Any:
        row = range(len(self))[row]
        return self._prefixes[bisect_right(self._ends, row)] + self._names[row]


class Files:
    """Originals that are files."""

    def __init__(self, paths: Sequence[str], versions: np.ndarray) -> None:
        self.names, self.versions = paths, versions

    def read(self, row: int) -> bytes:
        path = self.names[row]
        try:
            return read_file(path)
        except Unreadable:
            if os.path.lexists(path):
                raise
        # It may come back unchanged, so it must not be cached as unreadable.
        raise Vanished(f"{path} was there when its folder was listed, and is gone. Start again.")

    def denied(self) -> np.ndarray:
        return np.flatnonzero([is_denied(path) for path in self.names])


def is_denied(path: str) -> bool:
    return not os.access(path, os.R_OK) and os.path.exists(path)


def list_folders(
    roots: Mapping[str, Path],
    cache_root: Path,
    options: LabelOptions,
    report: Report,
    label_files: Mapping[str | None, File] | None,
) -> Listing:
    """Lists each split's folder, and labels each image by its class folder.

    Args:
        roots: The folder of each split that the user named. That of "train" may hold the others.
        cache_root: Never listed, even if it lies among the images.
        options: Its classes are known to be classes, even if they look like splits.
        report: Gets what is passed over or assumed.
        label_files: By split, or under None one for all. None if there are to be no labels.
    """
    by_folder = label_files is not None and not label_files.keys() & {None, "train"}
    prefixes = [os.path.join(root, "") for root in roots.values()]
    label_paths = {os.path.abspath(file.path) for file in (label_files or {}).values()}
    ends: list[int] = []
    versions: list[np.ndarray] = []
    short_names: list[str] = []
    splits: list[str] = []
    below_split: list[str] = []
    for (given, root), prefix in zip(roots.items(), prefixes, strict=True):
        found = find_images(root, leave_out=(cache_root, *roots.values()))
        skipped = {prefix + name: reason for name, reason in found.skipped.items()}
        skipped = {path: reason for path, reason in skipped.items() if path not in label_paths}
        report.add("non-image", "skipped", given, list(skipped), list(skipped.values()))
        masks = find_masks(found) if by_folder and given != "predict" else {}
        if masks and not options.confirms_classes:
            raise mask_error(found, masks)
        if given == "train":
            training_files = found
        places = _places(found, given, by_folder, options.classes, label_files or {}, report)
        masks_in_classes = _masks_in_class_folders(masks, found.images, places)
        used = np.ones(len(found.images), bool)
        outside = []
        for at, (name, (split, below)) in enumerate(zip(found.images, places, strict=True)):
            if split is None or (split != given and split in roots):
                outside.append(prefix + name)
            elif name not in masks_in_classes:
                short_names.append(name)
                splits.append(split)
                below_split.append(below)
                continue
            used[at] = False
        ends.append(len(short_names))
        versions.append(hash_numbers(derive_key(given), found.versions[used]))
        report.add("unused", "skipped", given, outside, "outside the split folders in use")
        mask_paths = [prefix + name for name in sorted(masks_in_classes)]
        report.add("mask", "skipped", given, mask_paths, "the mask of another image")
    labels: list[Label] = [None] * len(splits)
    if label_files is not None:
        labels = _folder_labels(below_split, splits, options.classes, report)
    names = PackedNames(short_names)
    listing = Listing(
        source=", ".join(map(str, roots.values())),
        originals=Files(_Paths(names, prefixes, ends), np.concatenate(versions)),
        short_names=names,
        splits=splits,
        labels=labels,
        why_unlabelled="it lies beside the class folders",
        roots=prefixes,
        report=report,
    )
    if by_folder and not options.confirms_classes and not label_files:
        classes = {str(label) for label in set(labels) if label}
        has_classes = len(classes) > 1 and not any(name.lower() in _NO_CLASSES for name in classes)
        listing.objection = None if has_classes else unused_annotations(training_files)
    return listing


def _places(
    found: ImageFiles,
    given: str,
    by_folder: bool,
    classes: Collection[str],
    label_files: Collection[str | None],
    report: Report,
) -> list[tuple[str | None, str]]:
    """Each image's split, or None if it lies outside all, and its path below the split's folder."""
    wrapper = _wrapper_of_splits(found.images, classes)
    inner = [name[len(wrapper) :] for name in found.images] if wrapper else found.images
    folders = {}
    if given == "train":
        root = Path(found.root.path, wrapper)
        folders = _split_folders(root, inner, by_folder, classes, label_files)
    if not folders:
        return [(given, name) for name in found.images]
    taken = ", ".join(f"{wrapper + top!r} for {split}" for top, split in folders.items())
    report.ledger.guess("the split", f"the folders {taken}", "val=, test= or classes=")
    has_training_folder = "train" in folders.values()
    places: list[tuple[str | None, str]] = []
    for name in inner:
        top, _, rest = name.partition("/")
        if top in folders:
            places.append((folders[top], rest))
        elif not has_training_folder and label_files:
            places.append((given, name))
        else:
            # A label file may still name it, but its folder is no class.
            places.append((None if by_folder else given, ""))
    return places


def _masks_in_class_folders(
    masks: Collection[str], names: list[str], places: list[tuple[str | None, str]]
) -> set[str]:
    """The masks that share a class folder with images. Other folders of masks are classes."""
    if not masks:
        return set()
    tops = [below.partition("/")[0] if "/" in below else "" for _, below in places]
    with_images = {top for name, top in zip(names, tops, strict=True) if name not in masks}
    pairs = zip(names, tops, strict=True)
    return {name for name, top in pairs if name in masks and top in with_images}


def _wrapper_of_splits(names: list[str], classes: Collection[str]) -> str:
    """Such as "pets/", when that is all an archive holds, and train/ and test/ lie inside it."""
    wrapper = posixpath.commonpath([posixpath.dirname(names[0]), posixpath.dirname(names[-1])])
    if not wrapper or any(split_named(part) or part in classes for part in wrapper.split("/")):
        return ""
    tops = {name[len(wrapper) + 1 :].partition("/")[0] for name in names}
    return f"{wrapper}/" if len(set(map(split_named, tops)) - {None}) > 1 else ""


def _split_folders(
    root: Path,
    names: list[str],
    by_folder: bool,
    classes: Collection[str],
    with_label_file: Collection[str | None],
) -> dict[str, str]:
    """The split of each top folder that is one. "train" beside "car" and "plane" is a class."""
    depths: dict[str, set[int]] = defaultdict(set)
    for folder in dict.fromkeys(name.rpartition("/")[0] for name in names):
        if folder:
            depths[folder.partition("/")[0]].add(folder.count("/") + 1)
    named = {top: split for top in depths if top not in classes and (split := split_named(top))}
    others = [top for top in depths if top not in named]
    kinds = set(named.values())
    if not by_folder or not others or ("train" in kinds and len(kinds) > 1):
        return named
    if certain := {top: split for top, split in named.items() if split in with_label_file}:
        return certain
    for top, split in named.items():
        if split == "train" and 1 not in depths[top]:
            raise DataError(
                f"In {root}, {top!r} may be the training split or a class beside {some(others)}. "
                f"Pass {root / top} as the root, or list the class folders in classes=."
            )
        inside = {name.split("/")[1] for name in names if name.startswith(f"{top}/")}
        if split != "train" and inside <= set(others):
            raise DataError(
                f"In {root}, {top!r} holds folders named like the classes beside it. Pass "
                f"{split}={str(root / top)!r}, or if it is a class, list them all in classes=."
            )
        if split != "train" and f"in{top.lower()}" not in map(str.lower, others):  # "invalid"
            raise DataError(
                f"In {root}, {top!r} may be the {split} split or a class beside {some(others)}. "
                f"Pass {split}={str(root / top)!r}, or if it is a class, list them all in classes=."
            )
    return {}


def _folder_labels(
    names: list[str], splits: list[str], known: Collection[str], report: Report
) -> list[Label]:
    labels: list[Label] = [None] * len(names)
    classes = set(known)
    for split in ("train", "val", "test"):
        rows = [row for row, own in enumerate(splits) if own == split]
        tops = _top_folders([names[row] for row in rows], classes, report)
        found = set(tops) - {None}
        only_placeholder = len(found) == 1 and str(*found).lower() in _PLACEHOLDERS
        if split == "test" and only_placeholder and not found & classes:
            continue
        for row, top in zip(rows, tops, strict=True):
            labels[row] = top
        classes |= {top for top in found if top}
    return labels


def _top_folders(names: list[str], classes: set[str], report: Report) -> list[str | None]:
    """Each name's first folder, inside any lone folder that an archive wrapped the classes in."""
    tops = [sys.intern(name.partition("/")[0]) if "/" in name else None for name in names]
    if len(set(tops)) == 1 and tops[0] and tops[0] not in classes:
        inner = _top_folders([name.partition("/")[2] for name in names], classes, report)
        if None not in inner and (len(set(inner)) > 1 or inner[0] in classes):
            report.note(
                f"The classes are the folders inside {tops[0]!r}, the only folder above them."
            )
            return inner
    return tops
