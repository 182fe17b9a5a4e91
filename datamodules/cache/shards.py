"""Shards: the pieces in which a remote cache holds a file, each named by the hash of its bytes.

On a local disk a file is whole, and its manifest only says where it would be cut. The cuts depend
on the content near them, so a file that changes in one place keeps its other shards.
"""

import math
from collections.abc import Iterable, Sequence
from io import BufferedIOBase
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from datamodules.cache import checksums
from datamodules.cache.checksums import CHECKSUM_TYPE, count_blocks
from datamodules.cache.mapped import npy_layout

SHARD_BYTES = 4 << 20
# An array's shard repeats this share of the next, so that a window that starts in it ends in it.
_OVERLAP = 1 / 64
_MOST_SCALE = 16


class Shard(NamedTuple):
    """`size` bytes of a file of an entry, from `start` on."""

    file: str
    name: str
    start: int
    size: int

    def matches(self, content: bytes | memoryview) -> bool:
        return xxh3_128_hexdigest(content) == self.name


class Summary(NamedTuple):
    """What a manifest needs to know of a file, as JSON values.

    Attributes:
        checksums: Those of its blocks, in hex.
        shards: The name, start and size of each.
    """

    size: int
    checksums: str
    shards: list[list[Any]]


def summarize(file: BufferedIOBase, starts: Sequence[int], overlap: int = 0) -> Summary:
    """Reads a file once. Its shards begin at `starts`."""
    size, block = file.seek(0, 2), checksums.BLOCK_BYTES
    sums, shards = np.zeros(count_blocks(size), CHECKSUM_TYPE), []
    buffer = memoryview(b"")  # It is used again, since fresh pages cost more than the hashing.
    for start, following in zip(starts, [*starts[1:], size], strict=False):
        stop, first = min(following + overlap, size), start // block
        file.seek(first * block)
        wanted = (count_blocks(stop) - first) * block
        if len(buffer) < wanted:
            buffer = np.empty(2 * wanted, np.uint8).data
        data = buffer[: file.readinto(buffer[:wanted])]
        found = [xxh3_64_intdigest(data[at : at + block]) for at in range(0, len(data), block)]
        sums[first : first + len(found)] = found
        name = xxh3_128_hexdigest(data[start - first * block : stop - first * block])
        shards.append([name, start, stop - start])
    return Summary(size, sums.tobytes().hex(), shards)


def summarize_pack(file: BufferedIOBase, blob_starts: np.ndarray) -> Summary:
    """No blob is cut."""
    size = file.seek(0, 2)
    wanted = _evenly(0, size, SHARD_BYTES)
    chosen = blob_starts[blob_starts.searchsorted(wanted, side="right") - 1]
    return summarize(file, np.unique(chosen).tolist())


def summarize_file(
    path: Path, unit_ends: Iterable[tuple[int, str]] = (), beside: int = 0
) -> Summary:
    """No row of a `.npy` file is cut.

    Args:
        unit_ends: If units filled the file, the row after each one's last, and a hash of its data.
        beside: The size of a larger file of the same samples. This one's shards are smaller in
            proportion, so that the samples of a shard of that file need about one of them.
    """
    with path.open("rb") as file:
        size = file.seek(0, 2)
        ratio = beside / max(size, 1) if beside > SHARD_BYTES else 1
        scale = 2 ** round(math.log2(min(ratio, _MOST_SCALE)))
        shard_bytes = SHARD_BYTES // scale
        header, row_bytes = _rows_in(file) if size > shard_bytes else (0, 1)
        cuts, end = {0, header, size}, header
        for rows, content_hash in unit_ends if header else ():
            start, end = end, min(header + rows * row_bytes, size)
            # Each unit decides for itself, so the cuts move with the data when it is shifted.
            if int(content_hash, 16) % SHARD_BYTES < (end - start) * scale:
                cuts.add(end)
        edges, step = sorted(cuts), max(shard_bytes // row_bytes, 1) * row_bytes
        starts = [at for a, b in pairwise(edges) for at in _evenly(a, b, step)]
        return summarize(file, starts, int(_OVERLAP * shard_bytes))


def _evenly(start: int, stop: int, step: int) -> Sequence[int]:
    """The starts of pieces of `step`. A short rest joins the last."""
    return range(start, max(stop - step // 2, min(start + 1, stop)), step)


def _rows_in(file: IO[bytes]) -> tuple[int, int]:
    """The size of a file's header, and that of a row. Raw binary has rows of one byte."""
    file.seek(0)
    try:
        dtype, shape, offset, order = npy_layout(file)
    except ValueError:
        return 0, 1
    return offset, max(math.prod(shape[1:]) * dtype.itemsize, 1) if order == "C" else 1
