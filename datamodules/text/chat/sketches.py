"""Sketches of chats, from which near-duplicates are found without reading the text again.

A phrase is the 16 bytes from the start of a word, whatever their case and punctuation. Each phrase
is hashed into one of 32 bins, and a bin keeps its least hash (one-permutation MinHash). Two texts
agree in about the share of their bins that they have of their phrases in common.

Every preparation pays for this, so it is a few NumPy passes. It reads messages and not tokens, so
the split does not depend on the model.
"""

import string

import numpy as np

BINS = 32
EMPTY, LARGEST_VALUE = 0, 0x7FFF

_BIN_BITS = 5
_MOST_CHARACTERS = 1 << 16
# No phrase reaches across it into the next text, and no UTF-8 text holds the byte 0xFF.
_SEPARATOR = b"\0" * 16 + b"\xff "
_UNFILLED = 0xFFFF8000  # Nearly every hash is less, and its low bits are `EMPTY`.
_FOLDED = bytes.maketrans(
    (string.ascii_uppercase + "\t\n\r").encode(), (string.ascii_lowercase + "   ").encode()
)
_PUNCTUATION = string.punctuation.encode()
_FACTORS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64)


def sketch_texts(texts: list[str]) -> np.ndarray:
    """A row of `BINS` values for each text."""
    pieces = [text[:_MOST_CHARACTERS].encode("utf-8", "replace") for text in texts]
    joined = _SEPARATOR.join([b"", *pieces, b""]).translate(_FOLDED, _PUNCTUATION)
    data = np.frombuffer(joined, np.uint8)
    # Some scripts have no spaces, so a quarter of UTF-8's continuation bytes begin a phrase too.
    is_space = data == ord(" ")
    begins = is_space[:-1] & (data[1:] > ord(" "))
    if not all(map(str.isascii, texts)):
        begins |= data[:-1] & 0xC3 == 0x80
    starts = np.flatnonzero(begins)
    words = np.ndarray(len(data) - 8, "<u8", joined, offset=1, strides=(1,))
    hashes = words[starts] * _FACTORS[0]
    hashes ^= hashes >> np.uint64(32)
    hashes += words[8:][starts]
    hashes *= _FACTORS[1]
    hashes >>= np.uint64(32)
    counts = np.diff(starts.searchsorted(np.flatnonzero(data == 0xFF)))
    bins = np.repeat(np.arange(len(texts)) * BINS, counts)
    bins += hashes.view(np.int64) >> (32 - _BIN_BITS)
    least = np.full(len(texts) * BINS, _UNFILLED, np.uint32)
    np.minimum.at(least, bins, hashes.astype(np.uint32))
    return (least.astype(np.uint16) & np.uint16(LARGEST_VALUE)).reshape(-1, BINS)
