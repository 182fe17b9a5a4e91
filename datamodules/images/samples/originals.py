"""The user's encoded images, by row number: files, or cells of a data set."""

import io
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import Any, Protocol

import numpy as np

from datamodules.common.access import current_access
from datamodules.errors import DataError, MissingFileError, SourceError
from datamodules.images.formats import Unavailable, Unreadable, read_file, refuse_large
from datamodules.sources.backends import BROKEN_LINK, size_in
from datamodules.sources.files import File, ListedFiles

_NAMES_AT_ONCE = 4096


class Vanished(DataError):
    """A file has gone since it was listed."""


class Originals(Protocol):
    """Encoded images.

    Attributes:
        names: Each image's path or id.
        versions: A uint64 for each, which changes when the image does.
    """

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def versions(self) -> np.ndarray: ...

    def read(self, row: int) -> bytes: ...

    def denied(self) -> np.ndarray:
        """The rows whose files this user may not read."""
        ...


class PackedNames(Sequence[str]):
    """Names in one buffer. Each forked worker would end up with its own copy of a list."""

    def __init__(self, names: Iterable[str] | bytes) -> None:
        """`names` may be the `buffer` of other packed names."""
        self.buffer = names if isinstance(names, bytes) else _pack(names)
        ends = np.flatnonzero(np.frombuffer(self.buffer, np.uint8) == 0)
        self._bounds = ends.astype(np.min_scalar_type(len(self.buffer)))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[str]:
        for start, end in pairwise((*self._bounds[:-1:_NAMES_AT_ONCE], self._bounds[-1])):
            yield from os.fsdecode(self.buffer[start + 1 : end]).split("\0")

    def __getitem__(self, row: Any) -> Any:
        row = range(len(self))[row]
        return os.fsdecode(self.buffer[self._bounds[row] + 1 : self._bounds[row + 1]])

    def take(self, rows: np.ndarray) -> "PackedNames":
        if np.array_equal(rows, np.arange(len(self))):
            return self
        return PackedNames(self[row] for row in rows)


def _pack(names: Iterable[str]) -> bytes:
    buffer, waiting = io.BytesIO(), iter(names)
    buffer.write(b"\0")
    while chunk := list(islice(waiting, _NAMES_AT_ONCE)):
        buffer.write(os.fsencode("\0".join((*chunk, ""))))
    return buffer.getvalue()


@dataclass(frozen=True)
class Paths(Sequence[str]):
    """Full paths, kept as a root's prefix and the short name below it.

    Attributes:
        roots: The index of each path's prefix.
    """

    prefixes: Sequence[str]
    roots: np.ndarray
    short: PackedNames

    def __len__(self) -> int:
        return len(self.short)

    def __iter__(self) -> Iterator[str]:
        pairs = zip(self.roots.tolist(), self.short, strict=True)
        return (self.prefixes[root] + name for root, name in pairs)

    def __getitem__(self, row: Any) -> Any:
        return self.prefixes[self.roots[row]] + self.short[row]

    def take(self, rows: np.ndarray) -> "Paths":
        return Paths(self.prefixes, self.roots[rows], self.short.take(rows))


class ImageFiles:
    """Originals that are files. `stamps` has those of files on a server or in an archive."""

    def __init__(self, names: Paths, versions: np.ndarray, stamps: PackedNames | None) -> None:
        self.names, self.versions, self._stamps = names, versions, stamps
        self._elsewhere = ListedFiles(names, stamps, current_access()) if stamps else None

    def take(self, rows: np.ndarray) -> "ImageFiles":
        stamps = self._stamps.take(rows) if self._stamps else None
        return ImageFiles(self.names.take(rows), self.versions[rows], stamps)

    def read(self, row: int) -> bytes:
        path = self.names[row]
        try:
            if self._elsewhere and (stamp := self._elsewhere.stamps[row]):
                if stamp == BROKEN_LINK:
                    raise Unavailable("a missing file, or a broken link")
                refuse_large(size_in(stamp))
                return self._elsewhere.read(row)
            if os.path.lexists(path):
                return read_file(path)
        except MissingFileError:
            pass
        # It may come back unchanged, so it must not be cached as unreadable.
        raise Vanished(f"{path} was there when its folder was listed, and is gone. Start again.")

    def denied(self) -> np.ndarray:
        return np.flatnonzero([is_denied(path) for path in self.names])


@dataclass(frozen=True)
class ImageCells:
    """Originals that are cells of data sets: encoded images, or their paths.

    Attributes:
        columns: Data sets of one column each, in Arrow's format.
        cells: Each row's cell, counted through all columns.
    """

    names: Paths
    versions: np.ndarray
    columns: Sequence[Any]
    cells: np.ndarray

    def take(self, rows: np.ndarray) -> "ImageCells":
        names, versions = self.names.take(rows), self.versions[rows]
        return ImageCells(names, versions, self.columns, self.cells[rows])

    def read(self, row: int) -> bytes:
        cell = self._cell(row)
        if cell is None:
            raise Unreadable("the row has no image")
        if isinstance(cell, bytes):
            return cell
        if (file := File.at(cell)).is_on_disk:
            return read_file(file.path)
        try:  # `datasets` leaves a zip file packed, and names a member "zip://a.png::/data.zip".
            refuse_large(file.size())
            return file.read()
        except SourceError:
            raise
        except DataError as error:
            raise Unavailable(str(error)) from None

    def denied(self) -> np.ndarray:
        cells = map(self._cell, range(len(self.cells)))
        return np.flatnonzero([isinstance(cell, str) and is_denied(cell) for cell in cells])

    def _cell(self, row: int) -> bytes | str | None:
        starts, number = [0, *accumulate(map(len, self.columns))], int(self.cells[row])
        column = bisect_right(starts, number) - 1
        cell = self.columns[column][number - starts[column]].column(0)[0].as_py()
        if isinstance(cell, dict):
            return cell["path"] if cell["bytes"] is None else cell["bytes"]
        return cell


@dataclass(frozen=True)
class AbsentImages:
    """Originals of which only the cache is here."""

    names: Paths
    versions: np.ndarray

    def take(self, rows: np.ndarray) -> "AbsentImages":
        return AbsentImages(self.names.take(rows), self.versions[rows])

    def read(self, row: int) -> bytes:
        raise MissingFileError(f"{self.names[row]} is needed, but only its cache is here.")

    def denied(self) -> np.ndarray:
        return np.empty(0, np.int64)


def is_denied(path: str) -> bool:
    effective_ids = os.access in os.supports_effective_ids
    return not os.access(path, os.R_OK, effective_ids=effective_ids) and os.path.exists(path)
