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

from datamodules.errors import DataError
from datamodules.images.formats import Unreadable, read_file
from datamodules.images.listing.label_columns import Label
from datamodules.images.listing.listing import Listing, PackedNames, some, split_named
from datamodules.images.listing.scan import Scan, scan
from datamodules.loading.hashing import derive_key, hash_numbers
from datamodules.preparing.report import Report

# What people call the one folder that torchvision makes them put unlabelled images in.
_PLACEHOLDERS = frozenset(("images", "imgs", "unknown", "unlabeled", "unlabelled", "test", "data"))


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


def list_folders(
    roots: Mapping[str, Path], cache_root: Path, by_folder: bool, classes: Collection[str] = ()
) -> Listing:
    """Scans each split's folder. The one for "train" may hold split folders itself.

    Args:
        roots: The folder of each split that the user named.
        cache_root: Never listed, even if it lies among the images.
        by_folder: Whether folder names are labels.
        classes: Names that are known to be classes, even if they look like splits.
    """
    report = Report()
    prefixes = [os.path.join(root, "") for root in roots.values()]
    ends: list[int] = []
    versions: list[np.ndarray] = []
    short_names: list[str] = []
    splits: list[str] = []
    below_split: list[str] = []
    for (given, root), prefix in zip(roots.items(), prefixes, strict=True):
        found = scan(root, ignore=(cache_root, *roots.values()))
        skipped = [prefix + name for name in found.skipped]
        report.add("non-image", "skipped", given, skipped, list(found.skipped.values()))
        _refuse_no_images(root, found)
        wrapper = _wrapper_of_splits(found.images, classes)
        inner = [name[len(wrapper) :] for name in found.images]
        folders = (
            _split_folders(root / wrapper, inner, by_folder, classes) if given == "train" else {}
        )
        used = np.ones(len(found.images), bool)
        for at, name in enumerate(found.images):
            top, _, rest = name[len(wrapper) :].partition("/")
            split = folders.get(top) if folders and by_folder else folders.get(top, given)
            if split is None or (split != given and split in roots):
                used[at] = False
                continue
            short_names.append(name)
            splits.append(split)
            below_split.append(rest if folders else name)
        ends.append(len(short_names))
        versions.append(hash_numbers(derive_key(given), found.versions[used]))
        outside = [prefix + found.images[at] for at in np.flatnonzero(~used)]
        report.add("unused", "skipped", given, outside, "outside the split folders in use")
    labels: list[Label] = [None] * len(splits)
    if by_folder:
        labels = _folder_labels(below_split, splits, classes, report)
    names = PackedNames(short_names)
    return Listing(
        source=", ".join(map(str, roots.values())),
        originals=Files(_Paths(names, prefixes, ends), np.concatenate(versions)),
        short_names=names,
        splits=splits,
        labels=labels,
        why_unlabelled="it lies beside the class folders",
        report=report,
    )


def _refuse_no_images(root: Path, found: Scan) -> None:
    if found.images:
        return
    examples = [f"{name}: {reason}" for name, reason in found.skipped.items()]
    contents = f"it holds only {some(examples, 3)}" if examples else "it holds no files"
    raise DataError(
        f"There are no images in {root}; {contents}. Check the path, and unpack any archives."
    )


def _wrapper_of_splits(names: list[str], classes: Collection[str]) -> str:
    """Such as "pets/", when that is all an archive holds, and train/ and test/ lie inside it."""
    wrapper = posixpath.commonpath([posixpath.dirname(names[0]), posixpath.dirname(names[-1])])
    if not wrapper or any(split_named(part) or part in classes for part in wrapper.split("/")):
        return ""
    tops = {name[len(wrapper) + 1 :].partition("/")[0] for name in names}
    return f"{wrapper}/" if len(set(map(split_named, tops)) - {None}) > 1 else ""


def _split_folders(
    root: Path, names: list[str], by_folder: bool, classes: Collection[str]
) -> dict[str, str]:
    """The split of each top folder that is one. "train" beside "car" and "plane" is a class."""
    depths: dict[str, set[int]] = defaultdict(set)
    for name in names:
        if depth := name.count("/"):
            depths[name.partition("/")[0]].add(depth)
    named = {top: split for top in depths if top not in classes and (split := split_named(top))}
    others = [top for top in depths if top not in named]
    kinds = set(named.values())
    if not by_folder or not others or ("train" in kinds and len(kinds) > 1):
        return named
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
    return {}


def _folder_labels(
    names: list[str], splits: list[str], known: Collection[str], report: Report
) -> list[Label]:
    labels: list[Label] = [None] * len(names)
    classes = set(known)
    for split in ("train", "val", "test"):
        rows = np.flatnonzero([own == split for own in splits])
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
