"""Byte strings of any size, such as images, numbered through the units of an entry.

Each unit writes its blobs to a pack file of its own, from whichever thread, process or machine
builds it. When an entry is updated, the packs of unchanged units are linked, not copied.
"""

import io
import os
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.cache.checksums import (
    BLOCK_BYTES,
    RunningChecksums,
    Spans,
    all_set,
    unverified_blocks,
)
from datamodules.cache.entries import Entry
from datamodules.cache.mapped import Mapped, allow_open_files

PACKS = "pack-*.bin"
SPANS = "blob-spans.npy"  # For each blob, its offset in its pack and its size.
COUNTS = "blob-counts.npy"  # For each pack, the number of its blobs.
ALIGNMENT = 16


def pack_name(number: int) -> str:
    return PACKS.replace("*", str(number))


@dataclass(frozen=True)
class Pack:
    """One unit's blobs, in a file of the draft that has yet to get its number.

    Attributes:
        content: The file's bytes, if they were made on a machine that cannot write to `path`.
    """

    path: Path
    spans: np.ndarray
    checksums: np.ndarray
    content: bytes | None = None

    def saved(self) -> "Pack":
        """The same pack, with its bytes in its file."""
        if self.content is not None:
            self.path.write_bytes(self.content)
        return replace(self, content=None)


def write_blobs(inbox: Path, blobs: Iterable[bytes | np.ndarray]) -> Pack:
    """Writes a unit's blobs into a draft's inbox, each as soon as `blobs` yields it."""
    path = inbox / f"{uuid.uuid4().hex}.pack"
    spans, end, checksums = [], 0, RunningChecksums()
    with path.open("wb") if os.access(inbox, os.W_OK) else io.BytesIO() as file:
        for blob in blobs:
            gap, content = bytes(-end % ALIGNMENT), np.frombuffer(blob, np.uint8).data
            end += file.write(gap)
            size = file.write(content)
            checksums.update(memoryview(gap))
            checksums.update(content)
            spans.append((end, size))
            end += size
        unsaved = file.getvalue() if isinstance(file, io.BytesIO) else None
    return Pack(path, np.array(spans, np.int64).reshape(-1, 2), checksums.array(), unsaved)


class Blobs:
    """Reads an entry's blobs, and verifies each the first time. It pickles as its path.

    Attributes:
        sizes: The bytes in each blob.
    """

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._offsets, self.sizes = entry.mapped(SPANS).array.T
        counts = entry.mapped(COUNTS).array
        self._ends = np.cumsum(counts)
        self._checksums = [entry.file_checksums(pack_name(n)) for n in range(len(self._ends))]
        pack_sizes = np.array([pack.size for pack in self._checksums], np.int64)
        if not _lie_inside(self._offsets, self.sizes, counts, pack_sizes):
            entry.checksums.refuse(SPANS)
        self._first_blocks = np.array([pack.first_block for pack in self._checksums], np.int64)
        # An empty pack has the same first block as the next, and must come before it.
        self._in_block_order = np.lexsort((pack_sizes, self._first_blocks))
        self._ascending_first_blocks = self._first_blocks[self._in_block_order]
        self._packs: dict[int, Mapped] = {}  # Each is mapped when it is first read.
        self._pack_addresses = np.zeros(len(self._ends), np.int64)
        allow_open_files(len(self._ends))

    @property
    def total_bytes(self) -> int:
        return sum(pack.size for pack in self._checksums)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> np.ndarray:
        """A blob's bytes, as a read-only uint8 array."""
        pack = self._pack(int(self._ends.searchsorted(number, side="right")))
        start = int(self._offsets[number])
        return pack[start : start + int(self.sizes[number])]

    def addresses(self, numbers: np.ndarray) -> np.ndarray:
        """Where these blobs lie in this process's memory, for a kernel to read them."""
        verified = self._entry.checksums.verified
        if not all_set(verified):
            ((_, starts, sizes),) = self.spans(numbers)
            self._verify(unverified_blocks(verified, starts, sizes))
        return self.unchecked_addresses(numbers)

    def spans(self, numbers: np.ndarray) -> list[Spans]:
        """Where these blobs lie in the cache."""
        packs = self._ends.searchsorted(numbers, side="right")
        starts = self._first_blocks[packs] * BLOCK_BYTES + self._offsets[numbers]
        return [Spans(self._entry.checksums, starts, self.sizes[numbers])]

    def unchecked_addresses(self, numbers: np.ndarray) -> np.ndarray:
        """The same without verifying, only to ask the system to read the blobs ahead."""
        packs = self._ends.searchsorted(numbers, side="right")
        return self._addresses_of_packs(packs) + self._offsets[numbers]

    def __reduce__(self) -> tuple[Any, ...]:
        return Blobs, (self._entry,)

    def _verify(self, blocks: np.ndarray) -> None:
        """`blocks` are numbered through the whole entry, and ascend."""
        if len(blocks) and self._entry.checksums.fetches(blocks[0]):
            self._entry.checksums.fetch(blocks)
            return
        packs = self._in_block_order[self._ascending_first_blocks.searchsorted(blocks, "right") - 1]
        places = zip(packs.tolist(), (blocks - self._first_blocks[packs]).tolist(), strict=True)
        for number, in_pack in groupby(places, key=itemgetter(0)):
            self._pack(number).verify_blocks([block for _, block in in_pack])

    def _addresses_of_packs(self, packs: np.ndarray) -> np.ndarray:
        for number in packs[self._pack_addresses[packs] == 0].tolist():
            self._pack_addresses[number] = self._pack(number).unchecked.ctypes.data
        return self._pack_addresses[packs]

    def _pack(self, number: int) -> Mapped:
        if number not in self._packs:
            # If two threads get here at once, both must go on with the same map.
            self._packs.setdefault(number, self._entry.mapped(pack_name(number), np.uint8))
        return self._packs[number]


def _lie_inside(
    offsets: np.ndarray, sizes: np.ndarray, counts: np.ndarray, pack_sizes: np.ndarray
) -> bool:
    """Whether every blob lies inside its pack. Kernels take addresses on trust."""
    if (counts < 0).any() or counts.sum() != len(sizes):
        return False
    room = np.repeat(pack_sizes, counts) - offsets
    return bool(((offsets >= 0) & (sizes >= 0) & (sizes <= room)).all())
