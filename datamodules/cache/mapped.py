"""A memory-mapped array that is checked as it is read, and travels to workers as its path."""

import io
import math
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike, DTypeLike

from datamodules.cache.checksums import FileChecksums, all_set, ranges, unverified_blocks
from datamodules.errors import DataError

# Shorter runs are gathered row by row, which is faster than a slice for each.
_ROWS_WORTH_A_SLICE = 128
_LONGEST_NPY_HEADER = 10_012  # NumPy reads no longer one.

_maps_with_open_files: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


class Spans(NamedTuple):
    """Where rows are stored: `sizes` bytes from each of `starts`, in a `Mapped` or in `Shards`."""

    file: object
    starts: np.ndarray
    sizes: np.ndarray


class Layout(NamedTuple):
    """How an array lies in its file."""

    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    order: Literal["C", "F"]


class Mapped:
    """A read-only view of a `.npy` file or, given `dtype`, of raw binary.

    `array`, indexing, `runs` and `checked` all refuse a file that has become shorter, since
    reading past its end would kill the process. In a file of the cache, they also verify each block
    the first time that it is asked for. So call one of them for each batch, and keep no array in
    between.

    Attributes:
        unchecked: The array with no check. It is for its shape, type and address, never its values.
        is_contiguous: Whether `checked` returns `unchecked` itself, so that addresses stay valid.
    """

    is_contiguous = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        checksums: FileChecksums | None = None,
    ) -> None:
        self.path = Path(path).absolute()
        self._arguments: tuple[Any, ...] = (self.path, dtype, checksums)
        self._checksums, self._is_verified = checksums, checksums is None
        self.has_checksums = checksums is not None
        self._content = self._open()
        if dtype is None:
            head = self._first_bytes(min(_LONGEST_NPY_HEADER, len(self._content)))
            self._layout = npy_layout(io.BytesIO(head))
        else:
            count = len(self._content) // np.dtype(dtype).itemsize
            self._layout = Layout(np.dtype(dtype), (count,), 0, "C")
        self.unchecked = self._array_in(self._content)
        self._row_bytes = math.prod(self._layout.shape[1:]) * self.unchecked.itemsize

    @property
    def array(self) -> np.ndarray:
        """The whole array, all of it verified. To read a part of bulk data, index this object."""
        self.refuse_shortened()
        if self._checksums and not self._is_verified:
            self.verify_blocks(np.flatnonzero(~self._checksums.verified).tolist())
            self._is_verified = True
        return self.unchecked

    def checked(self, starts: ArrayLike, counts: ArrayLike = 1) -> np.ndarray:
        """The whole array, of which only `counts` rows from each of `starts` may be read."""
        if self._is_verified or not self.unchecked.flags.c_contiguous:
            return self.array
        self.refuse_shortened()
        self._verify_bytes(*self._bytes_of(starts, counts))
        return self.unchecked

    def runs(self, starts: np.ndarray, counts: ArrayLike) -> np.ndarray:
        """A new array of `counts` rows from each of `starts`, one run after another."""
        counts = np.broadcast_to(counts, starts.shape).astype(np.int64)
        whole = self.checked(starts, counts)
        if counts.sum() <= _ROWS_WORTH_A_SLICE * len(starts):
            return whole.take(ranges(starts, counts), axis=0)
        runs = map(slice, starts.tolist(), (starts + counts).tolist())
        return np.concatenate([whole[run] for run in runs])

    def spans(self, starts: ArrayLike, counts: ArrayLike = 1) -> list[Spans]:
        """Where the rows that `checked` is asked for are stored."""
        return [Spans(self, *self._bytes_of(starts, counts))]

    @property
    def address(self) -> int:
        """Where the file's first byte lies in this process's memory."""
        return self.unchecked.ctypes.data - self._layout.offset

    def touch(self, start: int, stop: int) -> None:
        """Brings the pages with these bytes into memory."""
        self.refuse_shortened()
        touch_pages(self._content[start:stop])

    def verify_blocks(self, blocks: list[int]) -> None:
        if blocks and self._checksums:
            self.refuse_shortened()
            self._checksums.verify(self._content, blocks)

    def refuse_shortened(self) -> None:
        mapping = self._content.obj
        size = mapping.size() if isinstance(mapping, mmap.mmap) else self._size_at_path()
        if size < len(self._content):
            if self._checksums:
                self._checksums.refuse()
            raise DataError(
                f"{self.path} changed while it was in use: it was made shorter. "
                "Call setup() again, and leave the file alone while it is read."
            )

    def __len__(self) -> int:
        return len(self.unchecked)

    def __getitem__(self, index: Any) -> np.ndarray:
        if self._is_verified:
            return self.array[index]
        if isinstance(index, slice) and index.step in (None, 1):
            start, stop, _ = index.indices(len(self))
            return self.checked(start, max(stop - start, 0))[index]
        if isinstance(index, tuple) or (rows := np.asarray(index)).dtype.kind not in "iu":
            return self.array[index]
        return self.checked(np.where(rows < 0, rows.astype(np.int64) + len(self), rows))[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def _open(self) -> memoryview:
        try:
            with self.path.open("rb", buffering=0) as file:
                self._status, content = os.fstat(file.fileno()), map_file(file)
        except FileNotFoundError:
            if self._checksums:
                self._checksums.refuse()
            raise
        if self._checksums and len(content) != self._checksums.size:
            self._checksums.refuse()
        return content

    def _size_at_path(self) -> int:
        try:
            status = os.stat(self.path)
        except OSError:
            status = self._status
        # A map outlives the deletion or replacement of its file.
        return (status if os.path.samestat(status, self._status) else self._status).st_size

    def _first_bytes(self, count: int) -> bytes:
        self._verify_bytes(np.array([0]), np.array([count]))
        return self._content[:count].tobytes()

    def _array_in(self, content: memoryview) -> np.ndarray:
        dtype, shape, offset, order = self._layout
        return np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape, order=order)

    def _bytes_of(self, starts: ArrayLike, counts: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        starts, counts = np.asarray(starts, np.int64), np.asarray(counts, np.int64)
        stops = starts + counts
        if stops.size and (starts.min() < 0 or stops.max() > len(self)):
            raise IndexError(f"Some of the rows lie outside the {len(self):,} of {self.path}.")
        sizes = (stops - starts).ravel() * self._row_bytes
        return self._layout.offset + (stops - counts).ravel() * self._row_bytes, sizes

    def _verify_bytes(self, starts: np.ndarray, sizes: np.ndarray) -> None:
        if self._checksums:
            verified = self._checksums.verified
            self.verify_blocks(unverified_blocks(verified, starts, sizes).tolist())
            self._is_verified = all_set(verified)


class Tripwires:
    """Tells with one system call that many files are still whole, where each would take its own.

    Asked to copy from a page that a file has lost, Linux gives an error instead of killing the
    process. The rest of a page that was cut reads as zeros, so the last other byte is watched.
    """

    def __init__(self, files: Sequence[Mapped | None]) -> None:
        self._bytes = np.fromiter(map(_last_byte_in, files), object)
        self._sink = os.memfd_create("datamodules")
        weakref.finalize(self, os.close, self._sink)

    def are_intact(self, numbers: np.ndarray) -> bool:
        """False if one of these files may have become shorter."""
        watched = (
            self._bytes[numbers] if len(numbers) < len(self._bytes) else self._bytes
        ).tolist()
        try:
            return os.pwritev(self._sink, watched, 0) == len(watched) and 0 not in b"".join(watched)
        except OSError:  # A page is gone, or they are too many for one call.
            return False


def _last_byte_in(file: Mapped | None) -> memoryview | bytes:
    if file is None:
        return b"1"
    last_page = file.array.data.cast("B")[(file.unchecked.nbytes - 1) & -mmap.PAGESIZE :]
    return last_page[len(bytes(last_page).rstrip(b"\0")) - 1 :][:1]


def npy_layout(file: IO[bytes]) -> Layout:
    """That of one of our `.npy` files, which all have the first version of the format."""
    npy.read_magic(file)
    shape, is_fortran, dtype = npy.read_array_header_1_0(file)
    return Layout(dtype, shape, file.tell(), "F" if is_fortran else "C")


def touch_pages(content: memoryview) -> None:
    np.frombuffer(content, np.uint8)[:: mmap.PAGESIZE].max(initial=0)


def map_file(file: io.FileIO) -> memoryview:
    """The bytes of a file, which may be closed afterwards.

    Python's maps keep a descriptor open, and a process may have as few as 256. Once a third of
    them is taken, Arrow maps the file, which needs none but is slower to import and to check.
    """
    if not os.fstat(file.fileno()).st_size:
        return memoryview(b"")
    if len(_maps_with_open_files) < _most_open_files() // 3:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        _maps_with_open_files.add(mapping)
        return memoryview(mapping)
    import pyarrow

    with pyarrow.memory_map(f"/dev/fd/{file.fileno()}") as mapped:
        return memoryview(mapped.read_buffer()).cast("B")


def _most_open_files() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit
