"""Maps token files: nanoGPT, llm.c, Megatron and `.npy`."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from datamodules.arrays.files import RawFormat, is_npy, open_file, open_raw
from datamodules.arrays.shard import Shard, map_file
from datamodules.cache import Cache
from datamodules.errors import DataError

SUFFIXES = (".bin", ".npy", ".npz")

_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
# Magic, version, type, sequences, documents. Then lengths, byte offsets and document starts.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_INSPECTED_TOKENS = 4096


@dataclass(frozen=True)
class Tokens:
    """Token ids, flat.

    Attributes:
        index: A Megatron index, which knows where the documents start.
    """

    shard: Shard
    index: Path | None = None

    def indexed_starts(self) -> np.ndarray:
        assert self.index is not None
        _, _, offsets, documents = _read_index(self.index)
        firsts = documents[(documents >= 0) & (documents < len(offsets))]
        return offsets[firsts] // self.shard.array.itemsize


def open_tokens(path: Path, dtype: np.dtype | None, vocab_size: int | None, cache: Cache) -> Tokens:
    if (path.suffix.lower() in (".npy", ".npz") and dtype is None) or is_npy(path):
        found = open_file(path, None, RawFormat(), cache)
        if isinstance(found, dict):
            raise DataError(f"{path} must hold one array of token ids, but holds {list(found)}.")
        return flat_tokens(found)
    if (index := path.with_suffix(".idx")).is_file():
        return Tokens(_open_megatron(path, index), index)
    with path.open("rb") as file:
        magic, _, count = struct.unpack("<iiI", file.read(12).ljust(12, b"\0"))
    if magic in _LLMC_TYPES:
        dtype = np.dtype(_LLMC_TYPES[magic])
        _refuse_other_size(path, _LLMC_HEADER_BYTES + count * dtype.itemsize, "its llm.c header")
        return Tokens(open_raw(path, RawFormat((-1,), dtype), _LLMC_HEADER_BYTES))
    usual = np.dtype("<u4" if (vocab_size or 0) > 2**16 else "<u2")
    tokens = flat_tokens(open_raw(path, RawFormat((-1,), dtype or usual)))
    if dtype is None:
        _refuse_wider_ids(tokens.shard)
    return tokens


def flat_tokens(shard: Shard) -> Tokens:
    """Rows of tokens follow one another."""
    if shard.array.dtype.kind not in "iu":
        raise DataError(f"{shard.name} holds {shard.array.dtype}, but token ids are whole numbers.")
    if shard.array.ndim == 1 or shard.array.flags.c_contiguous:
        return Tokens(shard.view(shard.array.reshape(-1)))
    if shard.file is not None:
        raise DataError(f"The rows of {shard.name} do not follow one another. Save it in C order.")
    return Tokens(Shard(shard.array.reshape(-1), shard.name))


def _refuse_other_size(path: Path, expected: int, authority: str) -> None:
    if (size := path.stat().st_size) != expected:
        raise DataError(
            f"{path} has {size:,} bytes, but {authority} says {expected:,}. Copy it again."
        )


def _refuse_wider_ids(shard: Shard) -> None:
    """Wider ids read as narrower ones are all valid, and would be trained on without a sign."""
    ids = shard.array[:_INSPECTED_TOKENS]
    high_halves = 4 if ids.itemsize == 2 else 1  # No vocabulary is beyond 4 x 65,536 by much.
    if len(ids) >= 64 and ids[1::2].max() < high_halves < len(np.unique(ids[::2])) // 2:
        raise DataError(
            f"Read as {ids.dtype}, every second token of {shard.name} is about 0, so its ids are "
            "probably wider. Give their type, as in dtype='uint32' or 'int64'."
        )


def _read_index(path: Path) -> tuple[np.dtype, np.ndarray, np.ndarray, np.ndarray]:
    content = map_file(path).array
    size = _MEGATRON_HEADER.size
    magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(
        content[:size].tobytes().ljust(size, b"\0")
    )
    if magic != _MEGATRON_MAGIC or version != 1 or code not in _MEGATRON_TYPES:
        raise DataError(f"{path} is no Megatron index of version 1. Remove it, or write it again.")
    bounds = [
        size,
        size + 4 * sequences,
        size + 12 * sequences,
        size + 12 * sequences + 8 * documents,
    ]
    if len(content) < bounds[-1]:
        _refuse_other_size(path, bounds[-1], "its header")
    lengths, offsets, starts = (
        content[start:stop].view(kind)
        for start, stop, kind in zip(bounds, bounds[1:], ("<i4", "<i8", "<i8"), strict=False)
    )
    return np.dtype(_MEGATRON_TYPES[code]), lengths, offsets, starts


def _open_megatron(path: Path, index: Path) -> Shard:
    dtype, lengths, offsets, _ = _read_index(index)
    end = int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize if len(offsets) else 0
    _refuse_other_size(path, end, str(index))
    return open_raw(path, RawFormat((-1,), dtype))
