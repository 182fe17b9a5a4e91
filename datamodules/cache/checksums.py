"""Short names for settings and files, and the checksums of the blocks of an entry's files.

A local file is verified in small blocks, so that a random read costs little more than its bytes.
"""

import hashlib
import json
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from datamodules.cache.locks import Lease
from datamodules.errors import DataError

MANIFEST = "manifest.json"
CHECKSUMS = "checksums.bin"
BLOCK_BYTES = 1 << 16
CHECKSUM_TYPE = np.dtype("<u8")


class DamagedCacheError(DataError):
    """A cached file is not as it was written. Its entry is rebuilt when it is next asked for."""


def digest(value: Any) -> str:
    """A short name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:20]


def file_stamp(paths: Iterable[str | os.PathLike[str]]) -> str:
    """Changes whenever one of the files does, even if its modification time is put back."""
    stats = ((os.fspath(path), os.stat(path)) for path in paths)
    return digest([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats])


def count_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


class Checksums:
    """The checksums of all files of an entry, one file after another. It holds the entry's lease.

    Attributes:
        verified: A flag for each block. Forked workers share the flags with their parent, so that
            a block is verified once however often they are started.
    """

    def __init__(self, folder: Path, digest: str) -> None:
        self.folder, self.digest = folder, digest
        data = None
        with suppress(FileNotFoundError):
            self._lease = Lease(folder / CHECKSUMS)
            data = (folder / CHECKSUMS).read_bytes()
        if data is None or xxh3_64_hexdigest(data) != digest:
            raise DamagedCacheError(
                f"The cache {folder} was deleted or changed while it was in use. Start again."
            )
        self.expected = np.frombuffer(data, CHECKSUM_TYPE)
        self.verified = np.frombuffer(mmap.mmap(-1, len(data) + 1), np.bool_, len(self.expected))

    def refuse(self, name: str) -> NoReturn:
        """Withdraws the entry, so that it is rebuilt, and raises the error that says so."""
        remedy = "Start again, and it will be rebuilt."
        with suppress(OSError):
            (self.folder / MANIFEST).unlink()
        if (self.folder / MANIFEST).exists():
            remedy = "Have its owner delete that folder, or set cache_dir to another."
        raise DamagedCacheError(
            f"The cache {self.folder} is damaged: {name} is not as it was written. {remedy}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Checksums, (self.folder, self.digest)


@dataclass(frozen=True)
class FileChecksums:
    """One file's part of an entry's checksums."""

    of_entry: Checksums
    name: str
    first_block: int
    size: int

    @property
    def verified(self) -> np.ndarray:
        return self.of_entry.verified[self.first_block :][: count_blocks(self.size)]

    def verify(self, content: memoryview, blocks: Iterable[int]) -> None:
        """Compares these blocks of the file's content with their checksums."""
        expected, verified = self.of_entry.expected, self.of_entry.verified
        for block in blocks:
            found = xxh3_64_intdigest(content[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES])
            if found != expected.item(self.first_block + block):
                self.refuse()
            verified[self.first_block + block] = True

    def refuse(self) -> NoReturn:
        self.of_entry.refuse(self.name)


def all_set(flags: np.ndarray) -> bool:
    """Like `flags.all()`, but quick enough for each batch: `argmin` stops at the first False."""
    return not len(flags) or bool(flags[flags.argmin()])


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Starts [5, 2] and counts [2, 3] give [5, 6, 2, 3, 4]."""
    numbers = (starts - counts.cumsum() + counts).repeat(counts)
    numbers += np.arange(len(numbers))
    return numbers


def equal_runs(numbers: np.ndarray) -> list[tuple[int, slice]]:
    """[7, 7, 2] gives [(7, slice(0, 2)), (2, slice(2, 3))]."""
    starts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()][: len(numbers)]
    return [(numbers.item(a), slice(a, b)) for a, b in pairwise([*starts, len(numbers)])]


def unverified_blocks(verified: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The blocks that hold these spans of bytes and are not flagged in `verified`, ascending."""
    firsts = starts // BLOCK_BYTES
    counts = np.where(sizes > 0, (starts + sizes - 1) // BLOCK_BYTES - firsts + 1, 0)
    blocks = ranges(firsts, counts)
    blocks = blocks[~verified[blocks]]
    return np.unique(blocks) if len(blocks) else blocks
