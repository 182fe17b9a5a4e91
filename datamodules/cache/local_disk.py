"""Keeps a machine's mirror of a remote cache within its limit, whichever processes use it.

A bulk file of the mirror has its full size, but holes where nothing was fetched. A reader holds the
blocks that it needs. To make room, those that nobody holds become holes again, the oldest first.
"""

import json
import mmap
import os
import shutil
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from filelock import FileLock

from datamodules.cache import locks
from datamodules.cache.checksums import BLOCK_BYTES, CHECKSUM_TYPE, MANIFEST, count_blocks
from datamodules.errors import DataError

# For each block of an entry, when it was last asked for, or 0 if it takes no room.
_LAST_USED = "last-used.bin"
_HOLDS, _HELD_BLOCKS = "holds", "blocks.bin"
_LOCK = "disk.lock"
_DEFAULT_SHARE_OF_DISK = 0.8
# A file takes whole pages of the disk. Beside those in its manifest, an entry has labels and holds.
_PAGE_BYTES, _UNLISTED_FILES = 4096, 12


class BulkFiles:
    """The bulk files of one entry, whose blocks are numbered through the whole entry.

    Attributes:
        entry_blocks: How many blocks all of the entry's files have.
        other_bytes: The size of the rest of the entry, which stays on the disk.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        text = (folder / MANIFEST).read_bytes()
        files = json.loads(text)["files"]
        bulk = {name: file for name, file in files.items() if file["bulk"] and file["size"]}
        self.names = sorted(bulk, key=lambda name: bulk[name]["first_block"])
        self.first_blocks = np.array([bulk[name]["first_block"] for name in self.names], np.int64)
        self.sizes = np.array([bulk[name]["size"] for name in self.names], np.int64)
        self.entry_blocks = sum(count_blocks(file["size"]) for file in files.values())
        others = [file["size"] for name, file in files.items() if name not in bulk]
        tables = len(text) + 2 * CHECKSUM_TYPE.itemsize * self.entry_blocks
        self.other_bytes = tables + sum(others) + (len(others) + _UNLISTED_FILES) * _PAGE_BYTES

    def among(self, blocks: np.ndarray) -> np.ndarray:
        """Those of these blocks that belong to bulk files."""
        files = self.first_blocks.searchsorted(blocks, side="right") - 1
        offsets = (blocks - self.first_blocks[files]) * BLOCK_BYTES
        return blocks[(files >= 0) & (offsets < self.sizes[files])]

    def runs(self, blocks: np.ndarray, most_blocks: int) -> Iterator[tuple[str, int, int, int]]:
        """Ascending blocks as runs: the file, its first and last byte + 1, and the first block."""
        files = self.first_blocks.searchsorted(blocks, side="right") - 1
        begins = (np.diff(blocks, prepend=-2) > 1) | (np.diff(files, prepend=-1) > 0)
        edges = [*np.flatnonzero(begins).tolist(), len(blocks)]
        for begin, end in pairwise(edges):
            file = files[begin]
            for at in range(begin, end, most_blocks):
                start = int(blocks[at] - self.first_blocks[file]) * BLOCK_BYTES
                stop = min(start + min(end - at, most_blocks) * BLOCK_BYTES, int(self.sizes[file]))
                yield self.names[file], start, stop, int(blocks[at])

    def last_used(self) -> np.ndarray:
        return np.memmap(self.folder / _LAST_USED, np.int64, "r+")


class Hold:
    """Keeps blocks on the disk for as long as this object, and its process, live.

    Attributes:
        was_there: For each block, whether it may have been fetched before.
    """

    def __init__(self, files: BulkFiles, blocks: np.ndarray) -> None:
        folder = files.folder / _HOLDS / uuid.uuid4().hex
        folder.mkdir(parents=True)
        weakref.finalize(self, _end_hold, folder, os.getpid())
        blocks.astype(np.int64).tofile(folder / _HELD_BLOCKS)
        self._lease = locks.Lease(folder / _HELD_BLOCKS)
        last_used = files.last_used()
        self.was_there: np.ndarray = last_used[blocks] > 0
        last_used[blocks] = time.time_ns()


@dataclass(frozen=True)
class LocalDisk:
    """The mirror at `root`. Without a `given_limit`, it leaves a fifth of the free space free."""

    root: Path
    given_limit: int | None

    @cached_property
    def limit(self) -> int:
        if self.given_limit is not None:
            return self.given_limit
        return int(_DEFAULT_SHARE_OF_DISK * (shutil.disk_usage(self.root).free + self._used()))

    def room(self) -> int:
        """What the limit leaves for blocks."""
        return self.limit - sum(map(_fixed_bytes, self._entries()))

    def refuse(self, what: str, size: int) -> DataError:
        """The error for when `what` needs a `room` of `size`."""
        needed = -(-(self.limit - self.room() + size) // 10**6)
        if self.given_limit is None:
            return DataError(
                f"{what} needs {needed:,} MB in {self.root}, but its disk can spare only "
                f"{self.limit // 10**6:,} MB. Free some, or set DATAMODULES_CACHE to a larger disk."
            )
        return DataError(
            f"local_cache_size is {self.limit / 10**6:,.6g} MB, but {what[0].lower()}{what[1:]} "
            f"needs {needed:,} MB. Raise local_cache_size."
        )

    def adopt(self, files: BulkFiles) -> None:
        """Makes the bulk files that are missing, and counts those that were built here."""
        if (files.folder / _LAST_USED).exists():
            return
        with self._locked():
            if (files.folder / _LAST_USED).exists():
                return
            last_used = np.zeros(files.entry_blocks, np.int64)
            for name, first, size in zip(files.names, files.first_blocks, files.sizes, strict=True):
                path = files.folder / name
                if path.exists() and path.stat().st_nlink == 1:
                    last_used[first : first + count_blocks(size)] = time.time_ns()
                    continue
                path.unlink(missing_ok=True)  # A hole would show in the entry that it is linked to.
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    file.truncate(size)
            last_used.tofile(unfinished := files.folder / f"{_LAST_USED}.part")
            unfinished.replace(files.folder / _LAST_USED)

    def hold(self, files: BulkFiles, blocks: np.ndarray) -> Hold:
        """Makes room for these blocks, which the caller is then to fetch."""
        with self._locked():
            hold = Hold(files, blocks)
            if (excess := self._used() - self.limit) > 0:
                self._evict(count_blocks(excess))
        return hold

    def _locked(self) -> AbstractContextManager[object]:
        return FileLock(self.root / _LOCK)

    def _entries(self) -> list[BulkFiles]:
        found = []
        for manifest in self.root.glob(f"*/*/{MANIFEST}"):
            with suppress(FileNotFoundError, ValueError):  # It is being deleted, or written.
                found.append(_bulk_files(manifest.parent))
        return found

    def _fetched_entries(self) -> Iterator[tuple[BulkFiles, np.ndarray]]:
        for files in self._entries():
            with suppress(FileNotFoundError):
                yield files, files.last_used()

    def _used(self) -> int:
        blocks = sum(int(np.count_nonzero(last_used)) for _, last_used in self._fetched_entries())
        return blocks * BLOCK_BYTES + sum(map(_fixed_bytes, self._entries()))

    def _evict(self, count: int) -> None:
        entries = list(self._fetched_entries())
        idle = [np.setdiff1d(np.flatnonzero(used), _held(files), True) for files, used in entries]
        times = np.concatenate([used[own] for (_, used), own in zip(entries, idle, strict=True)])
        is_evicted = np.zeros(len(times), bool)
        is_evicted[np.argsort(times, kind="stable")[:count]] = True
        choices = np.split(is_evicted, np.cumsum([len(own) for own in idle])[:-1])
        for (files, last_used), own, chosen in zip(entries, idle, choices, strict=True):
            for name, start, stop, _ in files.runs(own[chosen], files.entry_blocks):
                with suppress(FileNotFoundError):
                    _punch_hole(files.folder / name, start, stop)
            last_used[own[chosen]] = 0


_bulk_files = lru_cache(maxsize=256)(BulkFiles)


def _fixed_bytes(files: BulkFiles) -> int:
    is_fetched = (files.folder / _LAST_USED).exists()
    return files.other_bytes + (0 if is_fetched else int(files.sizes.sum()))


def _held(files: BulkFiles) -> np.ndarray:
    """The blocks that any process holds. The holds of those that were killed are deleted."""
    held = [np.empty(0, np.int64)]
    for path in files.folder.glob(f"{_HOLDS}/*/{_HELD_BLOCKS}"):
        with suppress(FileNotFoundError):
            if not locks.remove_unless_leased(path):
                held.append(np.fromfile(path, np.int64))
    return np.unique(np.concatenate(held))


def _end_hold(folder: Path, process: int) -> None:
    if os.getpid() == process:  # A forked worker has copies of its parent's holds.
        shutil.rmtree(folder, ignore_errors=True)


def _punch_hole(path: Path, start: int, stop: int) -> None:
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        try:
            content.madvise(mmap.MADV_REMOVE, start, stop - start)
        except (AttributeError, OSError) as error:
            raise DataError(
                f"The data outgrows local_cache_size, but parts of {path} cannot be freed "
                f"({error}). That takes Linux, and a local file system such as ext4 or XFS."
            ) from None
