"""An xxh3 checksum for each block of an entry's files, and which blocks have been verified."""

import mmap
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest

from datamodules.cache.locks import Lease
from datamodules.errors import DataError

MANIFEST = "manifest.json"
CHECKSUMS = "checksums.bin"
BLOCK_BYTES = 1 << 16
CHECKSUM_TYPE = np.dtype("<u8")


class DamagedCacheError(DataError):
    """A cached file is not as it was written. Its entry is rebuilt when it is next asked for."""


def count_blocks(size: int) -> int:
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES


def checksums_of(path: Path) -> np.ndarray:
    with path.open("rb", buffering=0) as file:
        blocks = iter(lambda: file.read(BLOCK_BYTES), b"")
        return np.fromiter(map(xxh3_64_intdigest, blocks), CHECKSUM_TYPE)


class RunningChecksums:
    """Gives what `checksums_of` would, from a file's bytes as they are written."""

    def __init__(self) -> None:
        self._whole_blocks: list[int] = []
        self._last_block, self._room = xxh3_64(), BLOCK_BYTES

    def update(self, content: memoryview) -> None:
        while len(content) >= self._room:
            self._last_block.update(content[: self._room])
            self._whole_blocks.append(self._last_block.intdigest())
            self._last_block.reset()
            content, self._room = content[self._room :], BLOCK_BYTES
        self._last_block.update(content)
        self._room -= len(content)

    def array(self) -> np.ndarray:
        rest = [self._last_block.intdigest()] if self._room < BLOCK_BYTES else []
        return np.array(self._whole_blocks + rest, CHECKSUM_TYPE)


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
            self._refuse_replaced()
        self.expected = np.frombuffer(data, CHECKSUM_TYPE)
        self.verified = np.frombuffer(mmap.mmap(-1, len(data) + 1), np.bool_, len(self.expected))

    def fetches(self, block: int) -> bool:
        """Whether this block's file is fetched in parts, so that `fetch` must precede each read."""
        return False

    def fetch(self, blocks: np.ndarray, for_good: bool = False) -> None:
        """Makes ascending blocks readable for the caller's next few reads or, if told, for good."""
        raise NotImplementedError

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

    def _refuse_replaced(self) -> NoReturn:
        raise DamagedCacheError(
            f"The cache {self.folder} was deleted or changed while it was in use. Start again."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Checksums, (self.folder, self.digest)


class Spans(NamedTuple):
    """Stretches of an entry's bytes, counted through its files as the blocks are."""

    entry: Checksums
    starts: np.ndarray
    sizes: np.ndarray


@dataclass(frozen=True)
class FileChecksums:
    """One file's part of an entry's checksums."""

    of_entry: Checksums
    name: str
    first_block: int
    size: int

    @property
    def expected(self) -> np.ndarray:
        return self.of_entry.expected[self.first_block :][: count_blocks(self.size)]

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


def blocks_of(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The blocks of each of these spans of bytes, one span after another."""
    firsts = starts // BLOCK_BYTES
    counts = np.where(sizes > 0, (starts + sizes - 1) // BLOCK_BYTES - firsts + 1, 0)
    ends = np.cumsum(counts)
    return np.repeat(firsts - (ends - counts), counts) + np.arange(counts.sum())


def unverified_blocks(verified: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The blocks that hold these spans of bytes and are not flagged in `verified`, ascending."""
    blocks = blocks_of(starts, sizes)
    blocks = blocks[~verified[blocks]]
    return np.unique(blocks) if len(blocks) else blocks
