"""Lists images that lie in folders."""

import os
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import compress, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.errors import DataError
from datamodules.images.formats import Unreadable, read_file
from datamodules.images.listing.folder_names import folder_labels, image_places
from datamodules.images.listing.image_files import ImageFiles, find_images
from datamodules.images.listing.label_sources import LabelSource
from datamodules.images.listing.listing import Listing, PackedNames
from datamodules.images.listing.options import LabelOptions
from datamodules.images.listing.other_layouts import find_masks, mask_error, unused_annotations
from datamodules.loading.hashing import derive_key, hash_names, hash_numbers
from datamodules.preparing.report import Report
from datamodules.sources.files import File, local_stamp
from datamodules.sources.splits import SPLIT_WORDS
from datamodules.targets.classes import Label

# A "class" of this name is only the folder that holds the images.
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
    effective_ids = os.access in os.supports_effective_ids
    return not os.access(path, os.R_OK, effective_ids=effective_ids) and os.path.exists(path)


def folders_of(place: Path | list[Path]) -> list[Path]:
    return place if isinstance(place, list) else [place]


def list_folders(
    roots: Mapping[str, Path | list[Path]],
    cache_root: Path,
    options: LabelOptions,
    report: Report,
    label_files: Mapping[str | None, LabelSource] | None,
) -> Listing:
    """Lists each split's folder, and labels each image by its class folder.

    Args:
        roots: The folders of each split that the user named. Those of "train" may hold the others.
        cache_root: Never listed, even if it lies among the images.
        options: Its classes are known to be classes, even if they look like splits.
        report: Gets what is passed over or assumed.
        label_files: By split, or under None one for all. None if there are to be no labels.
    """
    by_folder = label_files is not None and not label_files.keys() & {None, "train"}
    pairs = [(split, root) for split, place in roots.items() for root in folders_of(place)]
    all_roots = [root for _, root in pairs]
    prefixes = [os.path.join(root, "") for root in all_roots]
    ends: list[int] = []
    versions: list[np.ndarray] = []
    short_names: list[str] = []
    places: list[tuple[Any, str]] = []
    found_in: dict[str, ImageFiles] = {}
    for given, root in pairs:
        found = found_in[given] = find_images(root, leave_out=(cache_root, *all_roots))
        _report_other_files(found, given, (label_files or {}).values(), report)
        masks = find_masks(found) if by_folder and given != "predict" else {}
        if masks and not options.confirms_classes:
            raise mask_error(found, masks)
        own = image_places(found, given, by_folder, options.classes, label_files or {}, report)
        # A split that the user gave by itself replaces its folder inside the root.
        in_use = {given, *(split for split in SPLIT_WORDS if split not in roots)}
        is_outside = np.array([split not in in_use for split, _ in own])
        is_mask = _are_masks_in_class_folders(masks, found.images, own) & ~is_outside
        for kind, marks, reason in (
            ("unused", is_outside, "outside the split folders in use"),
            ("mask", is_mask, "the mask of another image"),
        ):
            paths = [os.path.join(root, found.images[at]) for at in np.flatnonzero(marks)]
            report.add(kind, "skipped", given, paths, reason)
        is_used = ~is_outside & ~is_mask
        short_names += compress(found.images, is_used.tolist())
        places += compress(own, is_used.tolist())
        ends.append(len(short_names))
        versions.append(hash_numbers(derive_key(given), found.versions[is_used]))
    splits = [split for split, _ in places]
    labels: list[Label] = [None] * len(splits)
    if label_files is not None:
        labels = folder_labels([below for _, below in places], splits, options.classes, report)
    objection = None
    if label_files == {} and not _are_classes(set(labels), options.classes):
        objection = unused_annotations(found_in["train"])
    names = PackedNames(short_names)
    return Listing(
        source=", ".join(map(str, all_roots)),
        originals=Files(_Paths(names, prefixes, ends), np.concatenate(versions)),
        short_names=names,
        splits=splits,
        labels=labels,
        why_unlabelled="it lies beside the class folders",
        roots=prefixes,
        objection=objection,
        report=report,
    )


def list_files(
    root: str | Path, names: Sequence[str], splits: Sequence[str], report: Report
) -> Listing:
    """Lists the given files, in their order and without labels.

    Args:
        root: The folder that the names start from. It also names the cache.
        names: "/"-separated paths below `root`, of files that exist.
        splits: The split of each.
        report: What was passed over or assumed while they were found.
    """
    if not names:
        raise DataError(f"There are no images to use in {root}.")
    prefix, packed = os.path.join(os.path.abspath(root), ""), PackedNames(names)
    try:
        versions = hash_names(f"{name} {local_stamp(os.stat(prefix + name))}" for name in names)
    except OSError as error:
        raise Vanished(f"{error.filename} cannot be found ({error.strerror}).") from None
    originals = Files(_Paths(packed, [prefix], [len(packed)]), versions)
    labels: list[Label] = [None] * len(packed)
    return Listing(
        str(root), originals, packed, list(splits), labels, roots=[prefix], report=report
    )


def _report_other_files(
    found: ImageFiles, split: str, label_files: Iterable[LabelSource], report: Report
) -> None:
    in_use = {os.path.abspath(file.path) for file in label_files if isinstance(file, File)}
    reasons = {os.path.join(found.root.path, name): why for name, why in found.skipped.items()}
    paths = [path for path in reasons if path not in in_use]
    report.add("non-image", "skipped", split, paths, [reasons[path] for path in paths])


def _are_classes(labels: set[Label], given_classes: Collection[str]) -> bool:
    folders = {label for label in labels if isinstance(label, str)}
    if not folders.isdisjoint(given_classes):
        return True
    return len(folders) > 1 and not any(name.lower() in _NO_CLASSES for name in folders)


def _are_masks_in_class_folders(
    masks: Collection[str], names: list[str], places: list[tuple[str | None, str]]
) -> np.ndarray:
    """Marks the masks that share a class folder with images. Other folders of masks are classes."""
    if not masks:
        return np.zeros(len(names), bool)
    tops = [below.partition("/")[0] if "/" in below else "" for _, below in places]
    with_images = {top for name, top in zip(names, tops, strict=True) if name not in masks}
    pairs = zip(names, tops, strict=True)
    return np.array([name in masks and top in with_images for name, top in pairs])
