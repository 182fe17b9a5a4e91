"""Shards that read as one array."""

import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from augment.kernels import buffers
from datamodules.arrays.shard import Shard, address, is_plain
from datamodules.cache import Mapped, Spans
from datamodules.cache.checksums import equal_runs
from datamodules.cache.mapped import Tripwires
from datamodules.errors import DataError

BLOCK_BYTES = 1 << 22
_MOST_HASHED_BYTES = 1 << 22
_SAMPLED_ROWS, _SAMPLED_VALUES = 16, 64
_FEW_FILES = 32  # Up to here, checking all is quicker than finding those of a batch.
_PROBED_ROWS, _PROBED_VALUES = 128, 1024

_KERNELS = "datamodules.arrays.kernels"
# On this much data, NumPy loses about as much time as loading Numba takes.
_BREAK_EVEN_BYTES = 512 << 20
_BYTES_OF_A_CALL = 256 << 10  # What the overhead of one call to NumPy is worth.
_bytes_so_far = 0


def compiled_kernels(size: int, calls: int = 1) -> Any:
    """`arrays.kernels` for work on so many bytes, or None until loading them would pay."""
    global _bytes_so_far
    _bytes_so_far += size + calls * _BYTES_OF_A_CALL
    is_due = _bytes_so_far > _BREAK_EVEN_BYTES or _KERNELS in sys.modules
    return _load(_KERNELS) if is_due else None


_load = cache(import_module)


class _FileState(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int


class Column:
    """Rows of one shape and type, numbered through all shards.

    Attributes:
        dtype: The stored type, in this machine's byte order.
        starts: The first row of each shard, and then the number of rows.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.name = shards[0].name + (f" and {len(shards) - 1:,} more" if len(shards) > 1 else "")
        self.empty_shards = [shard.name for shard in shards if not shard.array.size]
        self.shards = _agreeing(shards, self.name)
        arrays = [shard.array for shard in self.shards]
        self.row_shape: tuple[int, ...] = arrays[0].shape[1:]
        self.dtype: np.dtype = np.result_type(*{a.dtype for a in arrays}).newbyteorder("=")
        self.row_bytes = math.prod(self.row_shape) * self.dtype.itemsize
        self.starts = np.cumsum([0, *map(len, arrays)])
        self.paths = list(dict.fromkeys(s.file.path for s in self.shards if s.file is not None))
        self._files = list({id(s.file): s.file for s in self.shards if s.file is not None}.values())
        self._is_contiguous = all(file.is_contiguous for file in self._files)
        # Once so many more rows are read, verifying the rest is cheaper than finding each row's.
        has_cached = any(shard.is_cached for shard in self.shards)
        self._rows_until_verified = len(self) // 2 + 1 if has_cached else 0
        # Where each shard's first row lies in memory, and the distance to the next.
        self.addresses = np.array([(address(a), a.strides[0]) for a in arrays], np.int64)
        self.rows_are_runs = all(a.dtype == self.dtype and a[:1].flags.c_contiguous for a in arrays)
        is_flat = self.rows_are_runs and len(arrays) == 1 and not self.row_shape
        self._flat = arrays[0] if is_flat and is_plain(arrays[0]) else None
        for shard in self.shards if not self._is_hashed_whole else ():
            shard.write_back()
        self._states = self._file_states()
        if not has_cached:  # The user's data may change later.
            self.fingerprint  # noqa: B018
        self._first_probe = self._probe()

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.shards,)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content or, if that is large, of a few rows. Checkpoints hold it."""
        return self._hash(_SAMPLED_ROWS, _SAMPLED_VALUES)

    def spans(self, rows: np.ndarray) -> list[Spans]:
        """Where these ascending rows are stored. Those in memory take no bytes of any file."""
        found = []
        for at, run in equal_runs(self.shards_of(rows)) if self._files else ():
            own = rows[run] - self.starts[at]
            found += self.shards[at].spans(own) or self._files[0].spans(np.zeros_like(own), 0)
        return found

    def take(self, rows: np.ndarray) -> np.ndarray:
        """A new contiguous array of these rows, which must all exist."""
        if not (self.rows_are_runs and self._is_contiguous):
            return self.take_few(rows)
        if self._flat is not None:
            self._check(rows)
            return self._flat.take(rows)
        calls = min(len(rows), len(self.shards))  # NumPy needs one for each shard that is read.
        if not (kernels := compiled_kernels(len(rows) * self.row_bytes, calls)):
            return self.take_few(rows)
        self._check(rows)
        out = buffers.empty((len(rows), *self.row_shape), self.dtype)
        target = out.ravel().view(np.uint8)
        kernels.copy_rows(self.addresses, self.starts, rows, target, self.row_bytes)
        return out

    def _check(self, rows: np.ndarray) -> None:
        """Raises unless these rows are safe to read: a file may be damaged, or cut short."""
        if self._rows_until_verified > 0:
            self._rows_until_verified -= len(rows)
            for shard, own, _ in self._by_shard(rows):
                shard.checked(own)
            return
        files: Iterable[Mapped | None] = self._files
        if len(self._files) > _FEW_FILES:
            read = self.shards_of(rows)
            if self._tripwires and self._tripwires.are_intact(read):
                return
            files = (self.shards[at].file for at in np.flatnonzero(np.bincount(read)).tolist())
        for file in files:
            if file is not None:
                file.array  # noqa: B018 (Asking for it checks it.)

    @cached_property
    def _tripwires(self) -> Tripwires | None:
        if not hasattr(os, "memfd_create") or any(shard.is_cached for shard in self.shards):
            return None
        return Tripwires([shard.file for shard in self.shards])

    def _by_shard(self, rows: np.ndarray) -> Iterator[tuple[Shard, np.ndarray, Any]]:
        """Each shard with some of the rows, their numbers in it, and their indices in `rows`."""
        if len(self.shards) == 1 or rows.max(initial=0) < self.starts[1]:
            yield self.shards[0], rows, slice(None)
            return
        shards = self.shards_of(rows)
        order = np.argsort(shards, kind="stable")
        for at, run in equal_runs(shards[order]):
            yield self.shards[at], rows[order[run]] - self.starts[at], order[run]

    def span(self, start: int, stop: int) -> np.ndarray:
        """The rows from `start` up to `stop`, without a copy if they lie in one shard."""
        first, last = self.shards_of(np.array([start, stop - 1]))
        shards = zip(self.shards[first : last + 1], self.starts[first:], strict=False)
        pieces = [shard.span(max(start - at, 0), stop - at) for shard, at in shards]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, dtype=self.dtype)

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """All rows in order, a few megabytes at a time, each block with its first row's number."""
        for shard, first in zip(self.shards, self.starts.tolist(), strict=False):
            for start in range(0, len(shard), self.block_rows):
                yield first + start, shard.span(start, start + self.block_rows)

    @property
    def block_rows(self) -> int:
        return max(1, BLOCK_BYTES // max(self.row_bytes, 8))

    def spread_rows(self, count: int) -> np.ndarray:
        """Up to `count` rows at even distances, and no more than a block has."""
        count = min(count, len(self), self.block_rows)
        return np.linspace(0, len(self) - 1, count).astype(np.int64)

    def shards_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def describe_row(self, row: int) -> str:
        shard = int(self.shards_of(np.asarray(row)))
        return f"row {row - self.starts[shard]} of {self.shards[shard].name}"

    @property
    def stamp(self) -> list[Any]:
        """Stands for the state of the files when they were opened."""
        return [self._states, self.fingerprint, self._first_probe]

    def was_touched(self) -> bool:
        """Whether a file may have changed since it was opened."""
        if self._file_states() != self._states:
            return True
        return self._probe() != self._first_probe

    def refuse_changed(self) -> None:
        """Raise if a file was written under its map, since what was measured no longer holds."""
        if not self.paths:
            return
        for path, old, new in zip(self.paths, self._states, self._file_states(), strict=True):
            if not old or not new or old.inode != new.inode:
                continue  # The map still shows the file that was opened.
            # Of large data, a few rows cannot show that all the others are as they were.
            may_differ = old.modified != new.modified and not self._is_hashed_whole
            if old.size != new.size or may_differ:
                raise _changed(path)
        if self._probe() != self._first_probe:
            raise _changed(self.name)

    @property
    def _is_hashed_whole(self) -> bool:
        return len(self) * self.row_bytes <= _MOST_HASHED_BYTES

    def _file_states(self) -> list[_FileState | None]:
        return list(map(_state_of, self.paths))

    def take_few(self, rows: np.ndarray) -> np.ndarray:
        """As `take`, but slower. It suits any layout, and loads no compiled code."""
        parts = [(shard.take(own), indices) for shard, own, indices in self._by_shard(rows)]
        if len(parts) == 1:
            return np.array(parts[0][0], self.dtype, copy=None, order="C")
        out = np.empty((len(rows), *self.row_shape), self.dtype)
        for values, indices in parts:
            out[indices] = values
        return out

    def _probe(self) -> str:
        """A hash of more rows, for edits that leave the times of a user's file as they were."""
        is_users_file = any(shard.file is not None and not shard.is_cached for shard in self.shards)
        return self._hash(_PROBED_ROWS, _PROBED_VALUES) if is_users_file else ""

    def _hash(self, row_count: int, value_count: int) -> str:
        digest = xxhash.xxh3_64(f"{len(self)} {self.row_shape} {self.dtype}".encode())
        if self._is_hashed_whole:
            for _, block in self.blocks():
                digest.update(block.astype(self.dtype).tobytes())
            return digest.hexdigest()
        rows = np.linspace(0, len(self) - 1, row_count).astype(np.int64)
        for shard, own, _ in self._by_shard(rows):
            array = shard.checked(own)
            for row in own.tolist():
                values = array[row : row + 1]
                first = values.reshape(-1)[:value_count] if self.rows_are_runs else values.flat[:1]
                digest.update(first.astype(self.dtype, copy=False).tobytes())
        return digest.hexdigest()


def _state_of(path: Path) -> _FileState | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _FileState(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _changed(name: object) -> DataError:
    return DataError(f"{name} changed while it was in use. Call setup() again.")


def _agreeing(shards: Sequence[Shard], name: str) -> list[Shard]:
    for shard in shards:
        if not shard.array.ndim:
            raise DataError(f"{shard.name} is a single value, not rows.")
    filled = [shard for shard in shards if shard.array.size]
    if not filled:
        raise DataError(f"{name} is empty: its shape is {shards[0].array.shape}.")
    first = filled[0]
    for shard in filled:
        if _row_format(shard) != _row_format(first):
            raise DataError(
                f"Shards disagree: {first.name} has {_row_format(first)}, but {shard.name} has "
                f"{_row_format(shard)}. Save them alike, or leave one out."
            )
    return filled


def _row_format(shard: Shard) -> str:
    dtype = shard.array.dtype
    return f"rows of shape {shard.array.shape[1:]} and type " + (
        "text" if dtype.kind in "US" else dtype.name
    )
