"""Finds the listed image that a name means."""

import filecmp
import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from datamodules.common.missing import cell_text
from datamodules.common.names import role_of_folder, split_of_folder
from datamodules.images.formats import IMAGE_SUFFIXES, suffix_of
from datamodules.images.samples.listing import Listing
from datamodules.images.samples.originals import Paths
from datamodules.loading.hashing import hash_name, hash_names
from datamodules.sources.files import absolute

NO_IMAGE = -1


def is_image_name(cell: object) -> bool:
    return isinstance(cell, str) and suffix_of(cell) in IMAGE_SUFFIXES


def id_text(cell: object) -> str:
    """A cell as the id of an image, which may well be called "nan"."""
    if isinstance(cell, str) and cell.isascii() and cell[-1:].isalpha():
        return cell.strip()
    return cell_text(cell) or ("" if cell is None else str(cell).strip())


def stem_of(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return stem if stem and suffix.lower() in IMAGE_SUFFIXES else name


class Matches(NamedTuple):
    """For each name, its image or `NO_IMAGE`; and by position, the names that fit several."""

    images: np.ndarray
    ambiguous: dict[int, list[int]]


class Matcher:
    """Matches names to images by the end of their paths.

    Letter case, the extension and the leading zeros of a number may differ, but a closer spelling
    wins. Folders with conventional names, such as images/, labels/ and train/, are left out of the
    comparison. The rest must agree for the whole name, or for the image's whole path below its
    root. So "cat/1.jpg", "D:\\old\\cat\\1.jpg" and "1" find cat/1.jpg, but "dog/1.jpg" does not.

    Args:
        among: Marks the pictures that may be found. By default all may.
    """

    def __init__(self, listing: Listing, among: np.ndarray | None = None) -> None:
        self._listing = listing
        self._among = np.ones(len(listing), bool) if among is None else among
        self._folders = [_without_usual_names(folder.parts) for folder in listing.folders]
        self._deepest = max(map(len, self._folders))
        self._splits = np.array([folder.split for folder in listing.folders], object)
        self._folder_of = listing.folder_of
        self._in_use = set(np.unique(listing.folder_of[self._among]).tolist())
        self._split_folders = {self._splits[folder] for folder in self._in_use} - {None}
        self._indices: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def find(
        self,
        names: Sequence[str],
        folder: str = "",
        split: str | None = None,
        row_splits: Sequence[str | None] | None = None,
    ) -> Matches:
        """The image that each name means.

        Args:
            names: Distinct paths or ids.
            folder: Where the file lies that gives them. If that is among the images, they never
                mean an image of another folder.
            split: The split of that file. They never mean an image in another split's folder.
            row_splits: The split of each name, which counts if the splits number their images
                alike. By default it is the training split.
        """
        nearby = self._folders_below(folder)
        images, several = np.full(len(names), NO_IMAGE, np.int32), {}
        for position, name in enumerate(names):
            if len(own := self._candidates(name, folder, split, nearby)) > 1:
                several[position] = own
            elif own:
                images[position] = own[0]
        # If a name fits images of several splits, the splits number their images alike.
        if any(len(set(self._splits[self._folder_of[own]])) > 1 for own in several.values()):
            for position, name in enumerate(names):
                if "/" not in name and images[position] != NO_IMAGE:
                    several[position] = [images[position]]
                if position in several:
                    wanted = (row_splits[position] if row_splits else None) or split
                    several[position] = self._in_split(several[position], wanted, ("train", None))
        ambiguous = {}
        for position, own in several.items():
            if len(own) > 1:
                own = self._closest(own, posixpath.join(folder, names[position]))
            images[position] = own[0] if len(own) == 1 else NO_IMAGE
            if len(own) > 1:
                ambiguous[position] = own
        self._unmatch_looser_names(names, images)
        return Matches(images, ambiguous)

    def _candidates(self, name: str, folder: str, split: str | None, nearby: set[int]) -> list[int]:
        *parts, last = _parts(name) or [""]
        path = posixpath.join(folder, name)
        if (parts or nearby) and (exact := self._look_up(0, absolute(path))):
            return exact
        folders = _without_usual_names(parts)
        for depth in range(min(len(folders), self._deepest), -1, -1):
            images = self._look_up(depth + 1, _key(folders, depth, last))
            if depth < len(folders):
                images = [i for i in images if len(self._folders[self._folder_of[i]]) == depth]
            if images:
                break
        if nearby:
            images = [image for image in images if self._folder_of[image] in nearby]
        named = next(filter(None, map(split_of_folder, reversed(parts[-3:]))), None)
        return self._in_split(images, named or split)

    def _in_split(
        self, images: list[int], split: str | None, otherwise: Collection[str | None] = ()
    ) -> list[int]:
        """Those in the split's folders. If it has none, those in `otherwise`, by default all."""
        wanted = [split] if split in self._split_folders else otherwise
        return [i for i in images if not wanted or self._splits[self._folder_of[i]] in wanted]

    def _closest(self, images: Sequence[int], name: str) -> list[int]:
        scores = [_closeness(name, self._listing.images.names[image]) for image in images]
        best = max(scores)
        return [image for image, score in zip(images, scores, strict=True) if score == best]

    def _unmatch_looser_names(self, names: Sequence[str], images: np.ndarray) -> None:
        """If "1.jpg" names an image, "1.png" means another one, which is missing."""
        counts = np.bincount(images + 1)
        shared = defaultdict(list)
        for position in np.flatnonzero((images >= 0) & (counts[images + 1] > 1)).tolist():
            shared[int(images[position])].append(position)
        for image, positions in shared.items():
            path = self._listing.images.names[image]
            scores = [_closeness(names[position], path)[0] for position in positions]
            images[np.array(positions)[np.array(scores) < max(scores)]] = NO_IMAGE

    def _look_up(self, length: int, key: str) -> list[int]:
        """The images with this key of so many parts or, for a length of 0, with this full path."""
        if length not in self._indices:
            self._indices[length] = self._index(length)
        hashes, images = self._indices[length]
        wanted = np.uint64(hash_name(key))
        return images[hashes.searchsorted(wanted) : hashes.searchsorted(wanted, "right")].tolist()

    def _index(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Sorted hashes take a tenth of the memory of a dict."""
        listing = self._listing
        keys: Iterable[str] = listing.images.names
        if length:
            pairs = zip(listing.folder_of, listing.short_names, strict=True)
            keys = (
                _key(self._folders[folder], length - 1, _portable(name.rpartition("/")[2]))
                for folder, name in pairs
            )
        images = np.flatnonzero(self._among).astype(np.int32)
        hashes = hash_names(keys)[images]
        order = hashes.argsort(kind="stable")
        return hashes[order], images[order]

    def _folders_below(self, folder: str) -> set[int]:
        """The folders of images at or below `folder`, unless those are all."""
        listing, prefix = self._listing, os.path.join(folder, "")
        paths = (listing.roots[own.root] + "/".join((*own.parts, "")) for own in listing.folders)
        below = {index for index, path in enumerate(paths) if folder and path.startswith(prefix)}
        return set() if self._in_use <= below else below & self._in_use


def _portable(path: str) -> str:
    """macOS and Windows spell accents and separators in their own ways."""
    return unicodedata.normalize("NFC", path).replace("\\", "/")


def _parts(path: str) -> list[str]:
    return [part for part in _portable(path).split("/") if part not in ("", ".", "..")]


def _without_usual_names(parts: Iterable[str]) -> list[str]:
    return [_portable(p) for p in parts if not role_of_folder(p) and not split_of_folder(p)]


def _key(folders: Sequence[str], depth: int, name: str) -> str:
    stem = stem_of(name)
    if stem.isdigit():  # A spreadsheet strips the zeros.
        stem = stem.lstrip("0") or "0"
    return "/".join((*folders[max(len(folders) - depth, 0) :], stem)).casefold()


def _closeness(name: str, path: str) -> tuple[int, int]:
    """How exactly the file's name is spelt, and how many folders before it are the same."""
    (*folders, last), (*own_folders, own_last) = _parts(name), _parts(path)
    spelling = (last in (own_last, stem_of(own_last))) + (stem_of(last) == stem_of(own_last))
    shared = os.path.commonprefix([folders[::-1], own_folders[::-1]])  # noqa: RUF071
    return spelling, len(shared)


def find_items(paths: Paths, items: Iterable[str]) -> dict[int, str]:
    """The row of each item that `exclude` or an earlier report names.

    A file may be named by its full path, from the working folder or from its root, or by the path
    that it had before its folder was moved. Unlike with annotations, the spelling must be exact.
    """
    given = {item: item for item in items}
    spellings = {absolute(item): item for item in given} | given
    both = zip(paths, paths.short, strict=True)
    matches = (spellings.get(full) or given.get(short) for full, short in both)
    rows = {row: item for row, item in enumerate(matches) if item}
    if any(paths.prefixes) and (others := given.keys() - rows.values()):
        return _find_moved(paths, others) | rows
    return rows


def _find_moved(paths: Paths, items: set[str]) -> dict[int, str]:
    file_names = {posixpath.basename(item.replace("\\", "/")) for item in items}
    by_short_name = defaultdict(list)
    for row, short in enumerate(paths.short):
        if posixpath.basename(short) in file_names:
            by_short_name[short].append(row)
    rows = {}
    for item in sorted(items):
        parts = item.replace("\\", "/").split("/")
        for start in range(1, len(parts)):  # The longest path below a root comes first.
            if candidates := by_short_name.get("/".join(parts[start:])):
                old_root = "/".join(parts[:start])
                same = [row for row in candidates if _was_below(paths, row, old_root, item)]
                if len(same) == 1:
                    rows[same[0]] = item
                break
    return rows


def _was_below(paths: Paths, row: int, old_root: str, old_path: str) -> bool:
    """Whether the image in `row` is the one that lay at `old_path`, below `old_root`."""
    path, root = paths[row], paths.prefixes[paths.roots[row]]
    root_names = {os.path.basename(os.path.normpath(one)): one for one in paths.prefixes}
    # A root that kept its name tells val/cat/1.jpg from train/cat/1.jpg.
    if len(root_names) > 1 and root_names.get(posixpath.basename(old_root), root) != root:
        return False
    if os.path.isfile(old_path):  # The folder was copied, or this is other data with such names.
        return os.path.isfile(path) and filecmp.cmp(old_path, path, shallow=False)
    # If the old folder is still a part of the data, the file was deleted and not moved.
    old_folder = os.path.join(os.path.abspath(os.path.join(root, old_root)), "")
    return not (os.path.isdir(old_folder) and old_folder.startswith(tuple(paths.prefixes)))
