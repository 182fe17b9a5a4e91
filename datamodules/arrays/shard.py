"""One array, in memory or as a view of a mapped file."""

import mmap
import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from datamodules.cache import Entry, Mapped, Spans
from datamodules.errors import DataError

_LONGEST_WRITE_BACK_SECONDS = 600


@dataclass(frozen=True, eq=False)
class Shard:
    """A view of a file pickles as its place there, so that no worker is sent a copy.

    Attributes:
        array: Any layout. Its values may be read only after `checked` or `check`.
        name: What messages call it.
        file: The bytes of the whole file that `array` looks into, if there is one.
        is_cached: The file is one of ours, whose blocks are verified as they are first read.
    """

    array: np.ndarray
    name: str
    file: Mapped | None = None
    is_cached: bool = False

    @classmethod
    def in_file(
        cls,
        file: Mapped,
        name: str,
        offset: int,
        dtype: np.dtype,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
        is_cached: bool = False,
    ) -> "Shard":
        array = np.ndarray(shape, dtype, file.unchecked.data, offset, strides)
        return cls(array, name, file, is_cached or file.has_checksums)

    @classmethod
    def in_entry(cls, entry: Entry, file_name: str, name: str) -> "Shard":
        """A `.npy` file of the cache."""
        array, file = entry.mapped(file_name).unchecked, entry.mapped(file_name, np.uint8)
        offset = len(file) - array.nbytes
        return cls.in_file(file, name, offset, *_layout(array), is_cached=True)

    @classmethod
    def of(cls, array: np.ndarray, name: str) -> "Shard":
        """An array that the user holds. A `np.memmap`, or any view of one, stays a file."""
        root: Any = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        plain = cls(np.asarray(array), name)
        shared = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
        if not (shared and root.mode != "c" and root.filename and array.size):
            return plain
        offset = root.offset + address(array) - address(root)
        try:
            file = map_file(Path(root.filename))
            twin = cls.in_file(file, str(file.path), offset, *_layout(array))
        except (FileNotFoundError, TypeError, ValueError):  # It was deleted or replaced since.
            return plain
        ends = (0, array.size - 1)
        same = all(twin.array.flat[[at]].tobytes() == array.flat[[at]].tobytes() for at in ends)
        return twin if same else plain

    def checked(self) -> np.ndarray:
        """The whole array, once all of it is safe to read."""
        if self.file is not None and self.file.is_fetched:
            self.file.array  # noqa: B018 (Asking for all of it keeps it on the disk.)
            return self.array
        return self.span(0, len(self))

    def span(self, start: int, stop: int) -> np.ndarray:
        """The rows from `start` up to `stop`, once they are safe to read."""
        rows = self.array[start:stop]
        if self.file is not None and rows.size:
            first, last = byte_bounds(rows)
            self.file.checked(first - self._file_address, last - first)
            if self.file.is_fetched:  # A view would turn to zeros when its blocks are evicted.
                return rows.copy()
        return rows

    def check(self, rows: np.ndarray) -> None:
        """Raise unless these rows are safe to read: the file may be damaged, or cut short."""
        if self.file is not None and self.is_cached:
            first, last = self._first_row_bounds
            starts = first + rows * self.array.strides[0]
            if not self.file.is_at_hand(starts, last - first):
                self.file.checked(starts, last - first)
        elif self.file is not None:
            self.file.refuse_shortened()

    def spans(self, rows: np.ndarray) -> list[Spans]:
        """Where these rows lie in the cache, if they do."""
        if self.file is None or not self.is_cached:
            return []
        first, last = self._first_row_bounds
        return self.file.spans(first + rows * self.array.strides[0], last - first)

    def write_back(self) -> None:
        """Make sure that the next edit through somebody's open map moves the file's time.

        The system sets that time only at the first write to a page since it went to the disk.
        """
        if self.file is None or self.is_cached:
            return
        # The file may be gone by now, and some systems sync only for a writer.
        with suppress(OSError), self.file.path.open("rb") as stream:
            if time.time() - os.fstat(stream.fileno()).st_mtime < _LONGEST_WRITE_BACK_SECONDS:
                os.fsync(stream.fileno())

    @cached_property
    def _file_address(self) -> int:
        assert self.file is not None
        return address(self.file.unchecked)

    @cached_property
    def _first_row_bounds(self) -> tuple[int, int]:
        first, last = byte_bounds(self.array[:1])
        return first - self._file_address, last - self._file_address

    def view(self, array: np.ndarray, name: str | None = None) -> "Shard":
        """`array` must be a view of this one's."""
        return replace(self, array=array, name=name or self.name)

    @property
    def place(self) -> tuple[Any, ...]:
        """Where in its file the array lies: offset, type, shape and strides."""
        offset = address(self.array) - self._file_address if self.array.size else 0
        return offset, *_layout(self.array)

    def __len__(self) -> int:
        return len(self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.file is None:
            return Shard, (self.array, self.name)
        return Shard.in_file, (self.file, self.name, *self.place, self.is_cached)


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def map_file(path: Path) -> Mapped:
    try:
        return Mapped(path, np.uint8)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise DataError(f"{path} cannot be mapped into memory: {error.strerror}.") from None


def _layout(array: np.ndarray) -> tuple[np.dtype, tuple[int, ...], tuple[int, ...]]:
    return array.dtype, array.shape, array.strides
