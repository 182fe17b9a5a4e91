"""Finds the file that a label file's row means."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from datamodules.common.missing import cell_text
from datamodules.images.formats import IMAGE_SUFFIXES, suffix_of

SAME_STEM, SAME_NAME, EXACT = 1, 2, 1 << 30


def is_image_name(cell: object) -> bool:
    return isinstance(cell, str) and suffix_of(cell) in IMAGE_SUFFIXES


def id_text(cell: object) -> str:
    """A cell as the id of an image, which may well be called "nan"."""
    if isinstance(cell, str) and cell.isascii() and cell.isalnum():
        return cell
    return cell_text(cell) or ("" if cell is None else str(cell).strip())


def _portable(path: str) -> str:
    """macOS and Windows spell accents and separators in their own ways."""
    return unicodedata.normalize("NFC", path).replace("\\", "/")


def stem_of(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return stem if stem and suffix.lower() in IMAGE_SUFFIXES else name


def _loose(parts: list[str]) -> str:
    """Without case, extension, or the leading zeros that a spreadsheet strips from a number."""
    stem = stem_of(parts[-1])
    if stem.isdigit():
        stem = stem.lstrip("0") or "0"
    return ("/".join(parts[:-1]) + "/" + stem).casefold()


class FileFinder:
    """Matches ids to files by the longest run of trailing path parts that they share.

    The run must take in the whole id, or the file's whole path below its root. So "cat/1.jpg" and
    "D:\\old\\cat\\1.jpg" both find cat/1.jpg, as does "1", but "dog/1.jpg" does not.

    Args:
        paths: Each file's full path.
        depths: How many of its parts lie below its root.
        among: The files that may be found.
    """

    def __init__(self, paths: Sequence[str], depths: Sequence[int], among: Iterable[int]) -> None:
        self._among = list(among)
        self._paths = list(map(_portable, paths))
        self._depths = depths
        self._longest = max(depths, default=0) + 1
        self._by_length: dict[int, dict[str, list[int]]] = {}

    def find(self, image_id: str) -> tuple[list[int], int]:
        """The files that fit best, and a score that is higher for a closer fit."""
        parts = [part for part in _portable(image_id).split("/") if part not in ("", ".", "..")]
        for length in range(min(len(parts), self._longest), 0, -1):
            tail = parts[-length:]
            files = self._index(length).get(_loose(tail), [])
            if length < len(parts):
                files = [file for file in files if self._depths[file] <= length]
            if files:
                fits = [self._closeness(file, tail) for file in files]
                best = max(fits)
                if len(files) > 1:
                    files = [file for file, fit in zip(files, fits, strict=True) if fit == best]
                is_exact = length == len(parts) and best == SAME_NAME
                return files, EXACT if is_exact else (SAME_NAME + 1) * length + best
        return [], 0

    def knows(self, image_id: str) -> bool:
        return bool(self.find(image_id)[0])

    def _closeness(self, file: int, tail: list[str]) -> int:
        *folders, name = self._paths[file].rsplit("/", len(tail))[-len(tail) :]
        if folders != tail[:-1]:
            return 0
        if tail[-1] == name or tail[-1] == stem_of(name):
            return SAME_NAME
        return SAME_STEM if stem_of(name) == stem_of(tail[-1]) else 0

    def _index(self, length: int) -> dict[str, list[int]]:
        if length not in self._by_length:
            index = defaultdict(list)
            for file in self._among:
                index[_loose(self._paths[file].rsplit("/", length)[-length:])].append(file)
            self._by_length[length] = dict(index)
        return self._by_length[length]
