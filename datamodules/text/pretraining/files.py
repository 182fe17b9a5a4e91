"""Maps token files: nanoGPT, llm.c, Megatron, lit-gpt and `.npy`."""

import re
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from datamodules.arrays.files import RawFormat, is_npy, map_source, open_file, open_raw
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache
from datamodules.errors import DataError
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger

SUFFIXES = (".bin", ".npy", ".npz")

_LLMC_HEADER = struct.Struct("<iiI1012x")  # Magic, version and tokens.
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LITGPT_MAGIC = b"LITPKDS"
_LITGPT_HEADER = struct.Struct("<7sQBQ")  # Magic, version, type and tokens.
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
# Magic, version, type, sequences, documents. Then lengths, byte offsets and document starts.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
# Megatron, fairseq and lit-gpt agree on these codes. The two that are missing are floats.
_TYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_SAMPLED_ROWS = 64
_SHORTEST_PADDING = 4
_INSPECTED_TOKENS = 1 << 16
_FEWEST_INSPECTED_TOKENS = 16
_ENOUGH_FOR_ANY_BYTES = 1024
_MAGIC_WORD = re.compile(rb"[A-Z]{4}[A-Z0-9_]{2,}")
# UTF-8 with no control characters, in which the last character may be cut off.
_PLAIN_TEXT = re.compile(r"[^\0-\x08\x0e-\x1f\ufffd]+\ufffd?")


class _MegatronIndex(NamedTuple):
    """Each sequence's length and byte offset, and the sequence that starts each document."""

    dtype: np.dtype
    lengths: np.ndarray
    offsets: np.ndarray
    documents: np.ndarray


@dataclass(frozen=True)
class TokenFile:
    """Token ids, flat.

    Attributes:
        index: The bytes of Megatron's index, which knows where the documents start.
        filler: How many tokens at the end of the file only filled it up, and were left out.
    """

    shard: Shard
    index: Shard | None = None
    filler: int = 0

    def indexed_starts(self) -> np.ndarray:
        assert self.index is not None
        dtype, _, offsets, documents = _read_index(self.index)
        if ((documents >= 0) & (documents <= len(offsets))).all():
            starts, rests = np.divmod(offsets[documents[documents < len(offsets)]], dtype.itemsize)
            if not rests.any() and ((starts >= 0) & (starts <= len(self.shard))).all():
                return starts
        raise DataError(
            f"{self.index.name} puts documents outside {self.shard.name}. Write it again."
        )


def open_tokens(
    source: File | Shard,
    dtype: np.dtype | None,
    vocab_size: int | None,
    cache: Cache,
    ledger: Ledger,
) -> TokenFile:
    """The ids of an array, or of a file in any format. `dtype` must agree with what it declares."""
    if isinstance(source, Shard):
        tokens = _flattened(source)
    elif with_header := _open_with_header(source, dtype, cache, ledger):
        tokens = with_header
    else:
        usual = np.dtype("<u4" if (vocab_size or 0) > 2**16 else "<u2")
        tokens = _flattened(open_raw(source, RawFormat((-1,), dtype or usual)))
        if dtype is None:
            refuse_misread(tokens.shard)
            ledger.note_choice("the ids of files with no header", usual.name, "dtype")
    stored = tokens.shard.array.dtype.name
    if dtype is not None and dtype.name != stored:
        raise DataError(
            f"{tokens.shard.name} says that it holds {stored}, but dtype is {dtype}. "
            "Leave dtype out: it is for files with no header."
        )
    return tokens


def _flattened(shard: Shard) -> TokenFile:
    """Rows of tokens follow one another."""
    if shard.array.dtype.kind not in "iu":
        raise DataError(f"{shard.name} holds {shard.array.dtype}, but token ids are whole numbers.")
    if shard.array.ndim > 1 and shard.array.size:
        _refuse_padding(shard)
    if shard.array.ndim == 1 or shard.array.flags.c_contiguous:
        return TokenFile(shard.view(shard.array.reshape(-1)))
    if shard.file is not None:
        raise DataError(f"The rows of {shard.name} do not follow one another. Save it in C order.")
    return TokenFile(Shard(shard.array.reshape(-1), shard.name))


def _open_with_header(
    path: File, dtype: np.dtype | None, cache: Cache, ledger: Ledger
) -> TokenFile | None:
    suffix = path.suffix
    if suffix == ".npz" or (suffix == ".npy" and dtype is None) or is_npy(path):
        found = open_file(path, None, RawFormat(), cache, ledger)
        if isinstance(found, dict):
            raise DataError(
                f"{path} must hold one array of token ids, but holds {list(found)}. "
                "Name the others in ignore."
            )
        return _flattened(found)
    index = path.with_suffix(".idx")
    is_signed = path.path in path.access.secrets and path.access.secrets[path.path][1]
    if not is_signed and index.is_file():  # A signature opens no other file than its own.
        return _open_megatron(path, index)
    head = map_source(path)[: _LLMC_HEADER.size].tobytes().ljust(_LLMC_HEADER.size, b"\0")
    if head.startswith(_LITGPT_MAGIC):
        return _open_litgpt(path, head)
    magic, _, count = _LLMC_HEADER.unpack(head)
    if magic in _LLMC_TYPES:
        stored = np.dtype(_LLMC_TYPES[magic])
        return TokenFile(_after_header(path, _LLMC_HEADER.size, count, stored, "its llm.c header"))
    _refuse_chunk_of_items(path, head)
    return None


def _after_header(path: File, start: int, count: int, dtype: np.dtype, header: str) -> Shard:
    """The `count` ids from byte `start` on. `header` names what declared them."""
    size, expected = path.size(), start + count * dtype.itemsize
    if size != expected:
        raise DataError(
            f"{path} has {size:,} bytes, but {header} says {expected:,}. Copy it again."
        )
    return Shard.in_file(map_source(path), str(path), start, dtype, (count,))


def _refuse_chunk_of_items(path: File, head: bytes) -> None:
    """litdata and MosaicML write a count of items, and then offsets that end at the file's size."""
    count, first_offset = struct.unpack_from("<II", head)
    table_bytes = 4 * (count + 2)
    size = path.size()
    if not count or not table_bytes <= first_offset <= size:
        return
    if map_source(path)[table_bytes - 4 : table_bytes].view("<u4")[0] == size:
        raise DataError(
            f"{path} is a chunk of litdata or MosaicML Streaming, with offsets among its ids. "
            "Read it with that library, and pass the data set to DatasetDataModule."
        )


def _refuse_padding(shard: Shard) -> None:
    """Rows that were padded to one length would be trained on with their padding."""
    array = shard.array
    sampled = np.linspace(0, len(array) - 1, min(len(array), _SAMPLED_ROWS)).astype(np.int64)
    rows = shard.take(sampled).reshape(-1, array.shape[-1])
    if rows.shape[1] <= _SHORTEST_PADDING:
        return
    for ends in (rows[:, -_SHORTEST_PADDING:], rows[:, :_SHORTEST_PADDING]):
        is_run = (ends == ends[:, :1]).all(1) & (rows != ends[:, :1]).any(1)
        ids, counts = np.unique(ends[is_run, 0], return_counts=True)
        if len(ids) and counts.max() > max(1, len(rows) / 4):
            pad = ids[counts.argmax()]
            raise DataError(
                f"The rows of {shard.name} are padded with the id {pad}, which would be trained "
                f"on. Pass ids[ids != {pad}], or ids.reshape(-1) if that is no padding."
            )


def _open_litgpt(path: File, head: bytes) -> TokenFile:
    _, version, code, count = _LITGPT_HEADER.unpack_from(head)
    if version != 1 or code not in _TYPE_CODES:
        raise DataError(f"{path} is no lit-gpt file of version 1 with whole ids. Write it again.")
    dtype = np.dtype(_TYPE_CODES[code])
    shard = _after_header(path, _LITGPT_HEADER.size, count, dtype, "its lit-gpt header")
    length = _length_without_filler(shard.checked())
    return TokenFile(shard.view(shard.array[:length]), filler=count - length)


def _length_without_filler(ids: np.ndarray) -> int:
    """lit-gpt fills up the last file with the token that parts the documents."""
    if len(ids) < 2 or ids[-1] != ids[-2]:
        return len(ids)
    is_other = ids != ids[-1]
    length = len(ids) - int(is_other[::-1].argmax()) if is_other.any() else 0
    # Where that token ends the documents, the first of the run is the last one's own.
    ends_documents = is_other[0] and not is_other[:length].all()
    return length + int(ends_documents)


def _read_index(index: Shard) -> _MegatronIndex:
    content, size = index.checked(), _MEGATRON_HEADER.size
    head = content[:size].tobytes().ljust(size, b"\0")
    magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(head)
    offsets_start, documents_start = size + 4 * sequences, size + 12 * sequences
    end = documents_start + 8 * documents
    if magic != _MEGATRON_MAGIC or version != 1 or code not in _TYPE_CODES or len(content) < end:
        raise DataError(
            f"{index.name} is no complete Megatron index of version 1 with integer ids. Remove or "
            "rewrite it."
        )
    return _MegatronIndex(
        np.dtype(_TYPE_CODES[code]),
        lengths=content[size:offsets_start].view("<i4"),
        offsets=content[offsets_start:documents_start].view("<i8"),
        documents=content[documents_start:end].view("<i8"),
    )


def _open_megatron(path: File, index_path: File) -> TokenFile:
    file = map_source(index_path)
    content = Shard.in_file(file, str(index_path), 0, np.dtype(np.uint8), (len(file),))
    index, count = _read_index(content), 0
    if len(index.offsets):
        count = int(index.offsets[-1]) // index.dtype.itemsize + int(index.lengths[-1])
    return TokenFile(_after_header(path, 0, count, index.dtype, content.name), content)


def refuse_misread(shard: Shard) -> None:
    """Checks that a file with no header holds ids of the type that it is read as.

    Ids of another width, and the bytes of an unknown header, mostly read as valid ids. Nothing
    later would notice them.
    """
    ids = shard.span(0, _INSPECTED_TOKENS)
    if len(ids) < _FEWEST_INSPECTED_TOKENS:
        return
    if ids.itemsize == 2 and _are_single_bytes(ids):
        cause = "it seems to hold one id in each byte"
    elif _has_header(ids):
        cause = f"it begins with a header of an unknown format, {ids.tobytes()[:12]!r}"
    elif _are_high_halves(ids[1::2], ids[::2]) or _are_high_halves(ids[::2], ids[1::2]):
        cause = "every second id would be about 0, so they are probably wider"
    elif ids.itemsize == 2 and _has_swapped_bytes(ids):
        cause = "its ids seem to have their bytes swapped"
    else:
        return
    raise DataError(
        f"{shard.name} would be read as {ids.dtype.name}, but {cause}. Pass its dtype, such as "
        "'uint8', 'uint16', '>u2' or 'uint32'. To skip a header, pass np.memmap(path, dtype, 'r', "
        "offset=...)."
    )


def _has_header(ids: np.ndarray) -> bool:
    """It starts with a word in capitals, or with a few numbers and then a long run of zeros."""
    is_padded = ids[:16].any() and not ids[32:128].any() and ids[512:1024].any()
    return bool(is_padded or _MAGIC_WORD.match(ids[:8].tobytes()))


def _are_high_halves(high: np.ndarray, low: np.ndarray) -> bool:
    if not high.any():
        return len(np.unique(low)) > 2
    # No vocabulary is beyond 4 x 65,536 by much.
    return high.itemsize == 2 and len(high) >= 32 and high.max() < 4 < len(np.unique(low)) // 2


def _has_swapped_bytes(ids: np.ndarray) -> bool:
    """The low byte of an id takes every value before the high byte does."""
    low, high = (len(np.unique(octets)) for octets in (ids & 255, ids >> 8))
    return high > 16 and (low == 1 or (high == 256 and low < 224 and len(ids) >= 4096))


def _are_single_bytes(ids: np.ndarray) -> bool:
    """The two bytes of a real id follow different laws, but neighbouring bytes of text do not."""
    low, high = (np.bincount(octets, minlength=256) for octets in (ids & 255, ids >> 8))
    if np.count_nonzero(high) < 3:
        return False
    if _PLAIN_TEXT.fullmatch(ids.tobytes().decode(errors="replace")):
        return True
    both = low + high
    if len(ids) < _ENOUGH_FOR_ANY_BYTES and (both[128:].any() or len(ids) < 32):
        return False
    # Pearson's test of whether the two counts come from one distribution.
    seen = both > 0
    chi_square, freedom = ((low - high)[seen] ** 2 / both[seen]).sum(), seen.sum() - 1
    return bool(chi_square < freedom + 5 * np.sqrt(2 * freedom))
