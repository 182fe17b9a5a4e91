"""Lists images that lie in folders."""

import os
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress, islice, pairwise, repeat
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.common.access import current_access
from datamodules.common.plain_text import some
from datamodules.errors import DataError, MissingFileError
from datamodules.images.formats import Unavailable, Unreadable, read_file, refuse_large
from datamodules.images.listing.folder_names import folder_labels, image_places
from datamodules.images.listing.image_files import ImageFiles, find_images
from datamodules.images.listing.label_sources import LabelSource
from datamodules.images.listing.listing import OTHER_FILES, Listing, PackedNames
from datamodules.images.listing.options import LabelOptions
from datamodules.images.listing.other_layouts import find_masks, mask_error, unused_annotations
from datamodules.images.listing.webdataset import ignored_images
from datamodules.loading.hashing import derive_key, hash_names, hash_numbers
from datamodules.preparing.report import Report
from datamodules.sources.backends import BROKEN_LINK, size_in
from datamodules.sources.files import File, ListedFiles, absolute
from datamodules.sources.splits import SPLIT_WORDS
from datamodules.targets.classes import Label

# A "class" of this name is only the folder that holds the images.
_NO_CLASSES = ("images", "imgs", "jpegimages")


class Vanished(DataError):
    """A file has gone since the listing."""


class Paths(Sequence[str]):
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
    """Originals that are files. Those with a stamp lie on a server or in an archive."""

    def __init__(self, paths: Sequence[str], versions: np.ndarray, stamps: Sequence[str]) -> None:
        self.names, self.versions = paths, versions
        self._elsewhere = (
            ListedFiles(paths, PackedNames(stamps), current_access()) if any(stamps) else None
        )

    def read(self, row: int) -> bytes:
        path = self.names[row]
        if self._elsewhere and (stamp := self._elsewhere.stamps[row]):
            if stamp == BROKEN_LINK:
                raise Unavailable("a missing file, or a broken link")
            refuse_large(size_in(stamp))
            with suppress(MissingFileError):
                return self._elsewhere.read(row)
            raise _vanished(path)
        try:
            return read_file(path)
        except Unreadable:
            if os.path.lexists(path):
                raise
        # It may come back unchanged, so it must not be cached as unreadable.
        raise _vanished(path)

    def denied(self) -> np.ndarray:
        return np.flatnonzero([is_denied(path) for path in self.names])


def _vanished(path: str) -> Vanished:
    return Vanished(f"{path} was there when its folder was listed, and is gone. Start again.")


def is_denied(path: str) -> bool:
    effective_ids = os.access in os.supports_effective_ids
    return not os.access(path, os.R_OK, effective_ids=effective_ids) and os.path.exists(path)


def folders_of(place: File | list[File]) -> list[File]:
    return place if isinstance(place, list) else [place]


def list_folders(
    roots: Mapping[str, File | list[File]],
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
    short_names: list[Iterable[str]] = []
    stamps: list[str] = []
    places: list[tuple[Any, str]] = []
    found_in: dict[str, ImageFiles] = {}
    for given, root in pairs:
        found = find_images(root, (cache_root, *all_roots), given)
        found = found_in[given] = _without_ignored_keys(found, report)
        _report_other_files(found, given, (label_files or {}).values(), report)
        masks = find_masks(found) if by_folder and given != "predict" else {}
        if masks and not options.confirms_classes:
            raise mask_error(found, masks)
        own = image_places(
            _inside_shards(found), given, by_folder, options.classes, label_files or {}, report
        )
        own = _with_splits_of_shards(own, found, given, report)
        # A split that the user gave by itself replaces its folder inside the root.
        in_use = {given, *(split for split in SPLIT_WORDS if split not in roots)}
        is_outside = np.fromiter((split not in in_use for split, _ in own), bool)
        is_mask = _are_masks_in_class_folders(masks, found.images, own) & ~is_outside
        for kind, marks, reason in (
            ("unused", is_outside, "outside the split folders in use"),
            ("mask", is_mask, "the mask of another image"),
        ):
            paths = [os.path.join(root, name) for name in compress(found.images, marks.tolist())]
            report.add(kind, "skipped", given, paths, reason)
        is_used = ~is_outside & ~is_mask
        marks = is_used.tobytes()
        short_names.append(compress(found.images, marks))
        stamps += compress(found.stamps or repeat(""), marks)
        places += compress(own, marks)
        ends.append(len(places))
        versions.append(hash_numbers(derive_key(given), found.versions[is_used]))
    splits = [split for split, _ in places]
    labels: list[Label] = [None] * len(splits)
    if label_files is not None:
        labels = folder_labels(places, options.classes, report)
    objection = None
    if label_files == {} and not _are_classes(set(labels), options.classes):
        objection = unused_annotations(found_in["train"])
    names = PackedNames(chain.from_iterable(short_names))
    return Listing(
        source=", ".join(map(str, all_roots)),
        originals=Files(Paths(names, prefixes, ends), np.concatenate(versions), stamps),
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
        root: The absolute address that the names start from. It also names the cache.
        names: "/"-separated paths below `root`, of files that exist.
        splits: The split of each.
        report: What was passed over or assumed while they were found.
    """
    if not names:
        raise DataError(f"There are no images to use in {root}.")
    prefix, packed = os.path.join(root, ""), PackedNames(names)
    try:
        stamps = [File(prefix + name).stamp() for name in names]
    except MissingFileError as error:
        raise Vanished(str(error)) from None
    versions = hash_names(f"{name} {stamp}" for name, stamp in zip(names, stamps, strict=True))
    stamps = ["" if File(prefix + n).is_on_disk else s for n, s in zip(names, stamps, strict=True)]
    originals = Files(Paths(packed, [prefix], [len(packed)]), versions, stamps)
    labels: list[Label] = [None] * len(packed)
    return Listing(
        str(root), originals, packed, list(splits), labels, roots=[prefix], report=report
    )


def _without_ignored_keys(found: ImageFiles, report: Report) -> ImageFiles:
    prefix = os.path.join(found.root, "")
    images, others = (prefix + name for name in found.images), [prefix + n for n in found.skipped]
    ignored = ignored_images(images, others, report.ledger)
    return found.without({path[len(prefix) :] for path in ignored}) if ignored else found


def _shard_prefixes(found: ImageFiles) -> Iterator[str]:
    """That of each image. The images follow the order of their shards."""
    prefixes = iter(found.shards)
    prefix = next(prefixes)
    for name in found.images:
        while not name.startswith(prefix):
            prefix = next(prefixes)
        yield prefix


def _inside_shards(found: ImageFiles) -> ImageFiles:
    """The images as they would lie if all shards were unpacked into one folder."""
    if not found.shards:
        return found
    pairs = zip(found.images, _shard_prefixes(found), strict=True)
    return replace(found, images=[name[len(prefix) :] for name, prefix in pairs])


def _with_splits_of_shards(
    places: list[tuple[str | None, str]], found: ImageFiles, given: str, report: Report
) -> list[tuple[str | None, str]]:
    named = {prefix: split for prefix, split in found.shards.items() if split != given}
    if not named:
        return places
    for split in dict.fromkeys(filter(None, named.values())):
        taken = some(prefix[:-1] for prefix in named if named[prefix] == split)
        report.ledger.note_choice(f"the {split} split", taken, "a list of the shards to train on")
    pairs = zip(places, _shard_prefixes(found), strict=True)
    return [(named.get(prefix, split), below) for (split, below), prefix in pairs]


def _report_other_files(
    found: ImageFiles, split: str, label_files: Iterable[LabelSource], report: Report
) -> None:
    in_use = {absolute(file) for file in label_files if isinstance(file, File)}
    reasons = {os.path.join(found.root.path, name): why for name, why in found.skipped.items()}
    paths = [path for path in reasons if path not in in_use]
    report.add(OTHER_FILES, "skipped", split, paths, [reasons[path] for path in paths])


def _are_classes(labels: set[Label], given_classes: Collection[str]) -> bool:
    folders = {label for label in labels if isinstance(label, str)}
    if not folders.isdisjoint(given_classes):
        return True
    return len(folders) > 1 and not any(name.lower() in _NO_CLASSES for name in folders)


def _are_masks_in_class_folders(
    masks: Collection[str], names: Sequence[str], places: list[tuple[str | None, str]]
) -> np.ndarray:
    """Marks the masks that share a class folder with images. Other folders of masks are classes."""
    if not masks:
        return np.zeros(len(names), bool)
    tops = [below.partition("/")[0] if "/" in below else "" for _, below in places]
    with_images = {top for name, top in zip(names, tops, strict=True) if name not in masks}
    pairs = zip(names, tops, strict=True)
    return np.array([name in masks and top in with_images for name, top in pairs])
