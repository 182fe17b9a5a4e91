"""A memory-mapped array that is checked as it is read, and travels to workers as its path."""

import math
import mmap
import os
import sys
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from datamodules.cache.checksums import (
    BLOCK_BYTES,
    FileChecksums,
    Spans,
    all_set,
    unverified_blocks,
)
from datamodules.errors import DataError

_SPARE_OPEN_FILES = 256


class Mapped:
    """A read-only view of a `.npy` file or, given `dtype`, of raw binary.

    `array`, indexing and `checked` all refuse a file that has become shorter, since reading past
    its end would kill the process. In a file of the cache, they also verify each block the first
    time that it is asked for. So call one of them for each batch, and keep no array in between.

    Attributes:
        unchecked: The array with no check. It is for its shape, type and address, never its values.
        is_fetched: The file is in a remote cache, and its blocks are fetched as they are needed.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        shape: tuple[int, ...] | None = None,
        offset: int = 0,
        order: Literal["C", "F"] = "C",
        checksums: FileChecksums | None = None,
    ) -> None:
        self.path = Path(path).absolute()
        self._arguments = (self.path, dtype, shape, offset, order, checksums)
        self._checksums = checksums
        self._is_verified = checksums is None
        self.is_fetched = bool(
            checksums and checksums.size and checksums.of_entry.fetches(checksums.first_block)
        )
        self._map = self._open()
        self._content = memoryview(b"" if self._map is None else self._map)
        if checksums and len(self._content) != checksums.size:
            checksums.refuse()
        if dtype is None:
            self._verify_header()
            header = np.load(self.path, mmap_mode="r")
            dtype, shape, offset = header.dtype, header.shape, header.offset
            order = "C" if header.flags.c_contiguous else "F"
        if shape is None:
            shape = ((len(self._content) - offset) // np.dtype(dtype).itemsize,)
        self._offset = offset
        values = np.frombuffer(self._content, dtype, math.prod(shape), offset)
        self.unchecked: np.ndarray = values.reshape(shape, order=order)

    @property
    def has_checksums(self) -> bool:
        return self._checksums is not None

    @property
    def array(self) -> np.ndarray:
        """The whole array, all of it verified. To read a part of bulk data, index this object."""
        self.refuse_shortened()
        if self._checksums and not self._is_verified:
            if self.is_fetched:
                blocks = self._checksums.first_block + np.arange(len(self._checksums.verified))
                self._checksums.of_entry.fetch(blocks, for_good=True)
            else:
                self.verify_blocks(np.flatnonzero(~self._checksums.verified).tolist())
            self._is_verified = True
        return self.unchecked

    def checked(self, starts: ArrayLike, counts: ArrayLike = 1) -> np.ndarray:
        """The whole array, of which only `counts` rows from each of `starts` may be read."""
        if self._is_verified or not self.unchecked.flags.c_contiguous:
            return self.array
        self.refuse_shortened()
        starts, counts = np.asarray(starts, np.int64), np.asarray(counts, np.int64)
        if ((starts < 0) | (starts + counts > len(self))).any():
            raise IndexError(f"Some of the rows lie outside the {len(self):,} of {self.path}.")
        self._verify_bytes(*self._bytes_of(starts, counts))
        return self.unchecked

    def spans(self, starts: ArrayLike, counts: ArrayLike = 1) -> list[Spans]:
        """Where the rows that `checked` is asked for lie in the cache, if they do."""
        if not self._checksums:
            return []
        offsets, sizes = self._bytes_of(np.asarray(starts, np.int64), np.asarray(counts, np.int64))
        first_byte = self._checksums.first_block * BLOCK_BYTES
        return [Spans(self._checksums.of_entry, first_byte + offsets, sizes)]

    def is_at_hand(self, starts: np.ndarray, size: int) -> bool:
        """A quick way to tell that short runs of a fetched file's bytes are held and verified."""
        if not (self._checksums and self.is_fetched and size <= BLOCK_BYTES):
            return False
        self.refuse_shortened()
        ends = np.concatenate([starts, starts + (size - 1)])
        return all_set(self._checksums.verified.take(ends // BLOCK_BYTES))

    def verify_blocks(self, blocks: list[int]) -> None:
        if blocks and self._checksums:
            self.refuse_shortened()
            self._checksums.verify(self._content, blocks)

    def refuse_shortened(self) -> None:
        if self._map is not None and self._map.size() < len(self._content):
            if self._checksums:
                self._checksums.refuse()
            raise DataError(
                f"{self.path} changed while it was in use: it was made shorter. "
                "Call setup() again, and leave the file alone while it is read."
            )

    def is_still_at_its_path(self) -> bool:
        """A map outlives the deletion or replacement of its file."""
        try:
            return os.path.samestat(self._status, self.path.stat())
        except OSError:
            return False

    def __len__(self) -> int:
        return len(self.unchecked)

    def __getitem__(self, index: Any) -> np.ndarray:
        if self._is_verified:
            return self.array[index]
        if isinstance(index, slice) and index.step in (None, 1):
            start, stop, _ = index.indices(len(self))
            return self._kept(self.checked(start, max(stop - start, 0))[index])
        if isinstance(index, tuple) or (rows := np.asarray(index)).dtype.kind not in "iu":
            return self.array[index]
        rows = np.where(rows < 0, rows.astype(np.int64) + len(self), rows)
        return self._kept(self.checked(rows)[index])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def _kept(self, rows: np.ndarray) -> np.ndarray:
        """A view of a fetched file would turn to zeros when its blocks are evicted."""
        is_view = self.is_fetched and np.may_share_memory(rows, self.unchecked)
        return rows.copy() if is_view else rows

    def _open(self) -> mmap.mmap | None:
        """None for an empty file, which cannot be mapped."""
        try:
            file = self.path.open("rb", buffering=0)
        except FileNotFoundError:
            if self._checksums:
                self._checksums.refuse()
            raise
        with file:
            self._status = os.fstat(file.fileno())
            if not self._status.st_size:
                return None
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _bytes_of(self, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row_bytes = self.unchecked[:1].nbytes
        starts, counts = np.broadcast_arrays(starts, counts)
        return self._offset + starts.ravel() * row_bytes, counts.ravel() * row_bytes

    def _verify_header(self) -> None:
        """That of a `.npy` file, which is a line of text after ten bytes of binary."""
        if self._map is not None:
            self._verify_bytes(np.array([0]), np.array([1]))  # It may have to be fetched.
            end = max(self._map.find(b"\n", 10), 0)
            self._verify_bytes(np.array([0]), np.array([end + 1]))

    def _verify_bytes(self, starts: np.ndarray, sizes: np.ndarray) -> None:
        if not self._checksums:
            return
        verified = self._checksums.verified
        blocks = unverified_blocks(verified, starts, sizes)
        if self.is_fetched:
            self._checksums.of_entry.fetch(self._checksums.first_block + blocks)
            return
        self.verify_blocks(blocks.tolist())
        self._is_verified = all_set(verified)


def allow_open_files(count: int) -> None:
    """Each map keeps its file open, and the usual allowance is only 1,024 files."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/dev/fd")) + count + _SPARE_OPEN_FILES
    if soft != resource.RLIM_INFINITY and needed > soft:
        most = needed if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, most), hard))
