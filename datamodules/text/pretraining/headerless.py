"""Checks that a file with no header really holds ids of the type that it is read as.

Ids of another width, and the bytes of an unknown header, mostly read as valid ids. Nothing later
would notice them.
"""

import re

import numpy as np

from datamodules.arrays.shard import Shard
from datamodules.errors import DataError

_INSPECTED_TOKENS = 1 << 16
_FEWEST_INSPECTED_TOKENS = 16
_ENOUGH_FOR_ANY_BYTES = 1024
_MAGIC_WORD = re.compile(rb"[A-Z]{4}[A-Z0-9_]{2,}")
# UTF-8 with no control characters, in which the last character may be cut off.
_PLAIN_TEXT = re.compile(r"[^\0-\x08\x0e-\x1f\ufffd]+\ufffd?")


def refuse_misread(shard: Shard) -> None:
    ids = shard.array[:_INSPECTED_TOKENS]
    if len(ids) < _FEWEST_INSPECTED_TOKENS:
        return
    name, read_as = shard.name, ids.dtype.name
    if ids.itemsize == 2 and _are_single_bytes(ids):
        raise DataError(
            f"{name} seems to hold one id in each byte, but would be read as {read_as}. Pass "
            f"dtype='uint8', or dtype={read_as!r} if that is right."
        )
    if _has_header(ids):
        raise DataError(
            f"{name} begins with a header of an unknown format: {ids.tobytes()[:12]!r}. Pass "
            "np.memmap(path, dtype, 'r', offset=...) with the header's size, or pass dtype if "
            "it has none."
        )
    if _are_high_halves(ids[1::2], ids[::2]) or _are_high_halves(ids[::2], ids[1::2]):
        raise DataError(
            f"Read as {read_as}, every second token of {name} is about 0, so its ids are "
            "probably wider. Give their type, as in dtype='uint32' or 'int64'."
        )
    if ids.itemsize == 2 and _has_swapped_bytes(ids):
        raise DataError(
            f"Read as {read_as}, the ids of {name} seem to have their bytes swapped. Pass "
            f"dtype='>u2', or dtype={read_as!r} if they are right."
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
