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
        array: Any layout. Its values are read through `checked`, `span` or `take`.
        name: What messages call it.
        file: The bytes of the whole file that `array` looks into, if there is one.
    """

    array: np.ndarray
    name: str
    file: Mapped | None = None

    @classmethod
    def in_file(
        cls, file: Mapped, name: str, offset: int, dtype: Any, shape: Any, strides: Any = None
    ) -> "Shard":
        return cls(np.ndarray(shape, dtype, file.unchecked.data, offset, strides), name, file)

    @classmethod
    def in_entry(cls, entry: Entry, file_name: str, name: str) -> "Shard":
        """A `.npy` file of the cache."""
        array, file = entry.mapped(file_name).unchecked, entry.mapped(file_name, np.uint8)
        return cls.in_file(file, name, len(file) - array.nbytes, *_layout(array))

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

    @property
    def is_cached(self) -> bool:
        """Whether the file is one of ours, whose blocks are verified as they are first read."""
        return self.file is not None and self.file.has_checksums

    def checked(self, starts: np.ndarray | None = None, count: int = 1) -> np.ndarray:
        """The array, in which `count` rows from each of `starts`, or all rows, are safe to read."""
        if self.file is None or not self.array.size:
            return self.array
        if starts is None:
            starts, count = np.zeros(1, np.int64), len(self)
        content = self.file.checked(*self._bytes_of(starts, count))
        if content is self.file.unchecked:
            return self.array
        offset, dtype, shape, strides = self.place
        return np.ndarray(shape, dtype, content.data, offset, strides)

    def span(self, start: int, stop: int) -> np.ndarray:
        """The rows from `start` up to `stop`."""
        start, stop, _ = slice(start, stop).indices(len(self))
        array = self.checked(np.array([start]), stop - start) if start < stop else self.array
        return array[start:stop]

    def take(self, rows: np.ndarray) -> np.ndarray:
        """A new array of these rows."""
        if self.file is None or self.file.is_contiguous or not self.array[:1].flags.c_contiguous:
            array = self.checked(rows)
            return array.take(rows, axis=0) if is_plain(array) else array[rows]
        content = self.file.runs(*self._bytes_of(rows))
        return content.view(self.array.dtype).reshape(len(rows), *self.array.shape[1:])

    def spans(self, rows: np.ndarray) -> list[Spans]:
        """Where these rows are stored, if they are in a file."""
        return [] if self.file is None else self.file.spans(*self._bytes_of(rows))

    def _bytes_of(self, starts: np.ndarray, count: int = 1) -> tuple[np.ndarray, int]:
        (first, last), stride = self._first_row_bounds, self.array.strides[0]
        reach = (count - 1) * stride
        return starts * stride + (first + min(reach, 0)), last - first + abs(reach)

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
    def _first_row_bounds(self) -> tuple[int, int]:
        """Where in its file the first row begins and ends."""
        first, last = byte_bounds(self.array[:1])
        file_start = address(self.array) - self.place[0]
        return first - file_start, last - file_start

    def view(self, array: np.ndarray, name: str | None = None) -> "Shard":
        """`array` must be a view of this one's."""
        return replace(self, array=array, name=name or self.name)

    @cached_property
    def place(self) -> tuple[Any, ...]:
        """Where in its file the array lies: offset, type, shape and strides."""
        assert self.file is not None
        offset = address(self.array) - address(self.file.unchecked) if self.array.size else 0
        return offset, *_layout(self.array)

    def __len__(self) -> int:
        return len(self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.file is None:
            return Shard, (self.array, self.name)
        return Shard.in_file, (self.file, self.name, *self.place)


def is_plain(array: np.ndarray) -> bool:
    """`np.take` would first copy the whole of any other array."""
    return array.flags.c_contiguous and array.flags.aligned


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
