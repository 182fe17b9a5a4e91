"""Byte strings of any size, such as images, numbered through the units of an entry.

Each unit writes its blobs to a pack file of its own, from whichever thread, process or machine
builds it. When an entry is updated, the packs of unchanged units are linked, not copied.
"""

import io
import os
import threading
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.cache import checksums
from datamodules.cache.checksums import all_set, equal_runs, unverified_blocks
from datamodules.cache.entries import Entry
from datamodules.cache.mapped import Mapped, Spans
from datamodules.cache.shards import Summary, summarize_pack

SPANS = "blob-spans.npy"  # For each blob, its offset in its pack and its size.
COUNTS = "blob-counts.npy"  # For each pack, the number of its blobs.
ALIGNMENT = 16


def pack_name(number: int) -> str:
    return f"pack-{number}.bin"


@dataclass(frozen=True)
class Pack:
    """One unit's blobs, in a file that has yet to get its number.

    Attributes:
        path: None if the file lies in a remote cache already.
        content: The file's bytes, if they were made on a machine that cannot write to `path`.
    """

    path: Path | None
    spans: np.ndarray
    summary: Summary
    content: bytes | None = None

    def saved(self) -> "Pack":
        """The same pack, with its bytes in its file."""
        if self.path and self.content is not None:
            self.path.write_bytes(self.content)
        return replace(self, content=None)


def write_blobs(inbox: Path, blobs: Iterable[bytes | np.ndarray]) -> Pack:
    """Writes a unit's blobs into a draft's inbox, each as soon as `blobs` yields it."""
    path, written, end = inbox / f"{uuid.uuid4().hex}.pack", [], 0
    with path.open("w+b") if os.access(inbox, os.W_OK) else io.BytesIO() as file:
        for blob in blobs:
            end += file.write(bytes(-end % ALIGNMENT))
            size = file.write(np.frombuffer(blob, np.uint8).data)
            written.append((end, size))
            end += size
        spans = np.array(written, np.int64).reshape(-1, 2)
        summary = summarize_pack(file, spans[:, 0])
        return Pack(path, spans, summary, file.getvalue() if isinstance(file, io.BytesIO) else None)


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
        names = list(map(pack_name, range(len(counts))))
        files = list(map(entry.file_checksums, names))
        pack_sizes = np.array([file.size for file in files], np.int64)
        if not _lie_inside(self._offsets, self.sizes, counts, pack_sizes):
            entry.refuse(SPANS)

        self._shards = entry.shards(names) if entry.store else None
        self._pack_starts = np.cumsum(pack_sizes) - pack_sizes
        self._thread = threading.local()
        self._first_blocks = np.array([file.first_block for file in files], np.int64)  # Ascending.
        self._packs: dict[int, Mapped] = {}  # Each is mapped when it is first read.
        self._pack_addresses = np.zeros(len(names), np.int64)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> np.ndarray:
        """A blob's bytes, as a read-only uint8 array."""
        if self._shards:
            return self._fetch(np.array([number]))[0]
        pack = self._pack(int(self._ends.searchsorted(number, side="right")))
        start = int(self._offsets[number])
        return pack[start : start + int(self.sizes[number])]

    def addresses(self, numbers: np.ndarray) -> np.ndarray:
        """Where these blobs lie in memory, for a kernel, until this thread asks for others."""
        if self._shards:
            self._thread.blobs = blobs = self._fetch(numbers)
            return np.array([blob.ctypes.data for blob in blobs], np.int64)
        packs, offsets = self._ends.searchsorted(numbers, side="right"), self._offsets[numbers]
        if not all_set(verified := self._entry.checksums.verified):
            starts = self._first_blocks[packs] * checksums.BLOCK_BYTES + offsets
            self._verify(unverified_blocks(verified, starts, self.sizes[numbers]))
        for number in packs[self._pack_addresses[packs] == 0].tolist():
            self._pack_addresses[number] = self._pack(number).address
        return self._pack_addresses[packs] + offsets

    def spans(self, numbers: np.ndarray) -> list[Spans]:
        """Where these blobs are stored."""
        packs = self._ends.searchsorted(numbers, side="right")
        offsets, sizes = self._offsets[numbers], self.sizes[numbers]
        if self._shards:
            return [Spans(self._shards, self._pack_starts[packs] + offsets, sizes)]
        return [Spans(self._pack(n), offsets[run], sizes[run]) for n, run in equal_runs(packs)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Blobs, (self._entry,)

    def _fetch(self, numbers: np.ndarray) -> list[np.ndarray]:
        assert self._shards is not None
        ((_, starts, sizes),) = self.spans(numbers)
        pieces = self._shards.read(starts, sizes)
        return [np.frombuffer(memoryview(piece).toreadonly(), np.uint8) for piece in pieces]

    def _verify(self, blocks: np.ndarray) -> None:
        """`blocks` are numbered through the whole entry, and ascend."""
        packs = self._first_blocks.searchsorted(blocks, side="right") - 1
        in_packs = (blocks - self._first_blocks[packs]).tolist()
        for number, run in equal_runs(packs):
            self._pack(number).verify_blocks(in_packs[run])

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
