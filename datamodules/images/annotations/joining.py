"""Finds the listed image that an annotation means."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property

from datamodules.common.names import split_named
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.matching import FileFinder, stem_of

_ROLE_OF_A_FOLDER = re.compile(
    r"(?<![a-z])(?:images?|imgs?|jpegimages|labels?|annotations?|anns?|xmls?)(?![a-z])"
)


def _place(folder: str) -> tuple[str, ...]:
    """What "set/images/train" and "set/labels/train" have in common."""
    return tuple(re.findall(r"[^\W_]+", _ROLE_OF_A_FOLDER.sub("", folder.lower())))


def _split_of(folder: str) -> str | None:
    return next(filter(None, map(split_named, folder.split("/"))), None)


class ImageFinder:
    """Matches names to rows. Splits often number their images alike, so folders count too."""

    def __init__(self, listing: Listing) -> None:
        self.paths, self._short_names = list(listing.originals.names), list(listing.short_names)
        self._place = cache(_place)
        split_of = cache(_split_of)
        self._splits = [
            split_of(name.rpartition("/")[0]) if split == "train" else split
            for name, split in zip(self._short_names, listing.splits, strict=True)
        ]
        self._split_folders = set(self._splits)
        self._roots = listing.roots
        self._by_file_name = defaultdict(list)
        for row, name in enumerate(self._short_names):
            self._by_file_name[name.rpartition("/")[2]].append(row)

    @cached_property
    def _by_place(self) -> dict[tuple[tuple[str, ...], str], list[int]]:
        rows = defaultdict(list)
        for row, path in enumerate(self.paths):
            folder, name = os.path.split(path)
            rows[self._place(folder), stem_of(name)].append(row)
        return dict(rows)

    @cached_property
    def _finder(self) -> FileFinder:
        depths = [name.count("/") + 1 for name in self._short_names]
        return FileFinder(self.paths, depths, range(len(self.paths)))

    def split_of_file(self, path: str) -> str | None:
        """The split of the folder in which an annotation file lies."""
        root = max((root for root in self._roots if path.startswith(root)), key=len, default=None)
        return _split_of(os.path.dirname(path[len(root) :])) if root else None

    def find(self, names: Sequence[str], file: str, split: str | None) -> list[int]:
        """The rows that fit best the first of `names` that fits any.

        Args:
            names: File names, paths or ids.
            file: The annotation file that gives them.
            split: The split of that file. It never means an image in another split's folder,
                unless its own split has no folder.
        """
        for name in names:
            rows = self._by_file_name.get(name, [])
            if len(rows) != 1:
                rows = self._beside(name, file) or rows or self._anywhere(name)
            if split is not None and split in self._split_folders:
                own = [row for row in rows if self._splits[row] == split]
                rows = own or [row for row in rows if self._splits[row] is None]
            if rows:
                return rows
        return []

    def _beside(self, name: str, file: str) -> list[int]:
        folder, last = os.path.split(os.path.join(os.path.dirname(file), name))
        rows = self._by_place.get((self._place(folder), stem_of(last)), [])
        return [row for row in rows if os.path.basename(self.paths[row]) == last] or rows

    def _anywhere(self, name: str) -> list[int]:
        rows, _ = self._finder.find(name)
        folder, _, last = name.replace("\\", "/").rpartition("/")
        if rows or not folder:
            return rows
        # A path from another machine. A namesake in another of our own folders is another image.
        is_ours = folder.rpartition("/")[2] in self._folder_names
        return [] if is_ours else self._finder.find(last)[0]

    @cached_property
    def _folder_names(self) -> set[str]:
        return {name.rpartition("/")[0].rpartition("/")[2] for name in self._short_names}
