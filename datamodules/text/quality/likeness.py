"""Finds near-duplicates by MinHash, in time close to linear however many texts are alike."""

import numpy as np

from augment.kernels.jit import helper, kernel
from datamodules.loading.hashing import hash_numbers
from datamodules.text.quality.phrases import Phrases

# A signature's bytes: first for the whole text, then for its replies alone.
_WHOLE, _REPLY = 96, 32
SIGNATURE_BYTES = _WHOLE + _REPLY
# Two questions on one long passage are not one example, so the replies must be alike too.
_LEAST_REPLY_AGREEMENT = 0.4 * _REPLY

_FACTORS = hash_numbers(0, np.arange(1, _WHOLE + 1)).astype(np.uint32) | np.uint32(1)


def signatures(phrases: Phrases) -> np.ndarray:
    """Two texts' signatures agree in about the share of their phrases that they have in common."""
    return _signatures(phrases.hashes, phrases.in_reply, phrases.bounds, _FACTORS)


def closest_earlier(signatures: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of `rows`, the most similar one before it, and their similarity (0 if none is)."""
    twins, agreements = rows.copy(), np.zeros(len(rows), np.int64)
    bands, positions = signatures.view(np.uint32), np.arange(len(rows), dtype=np.uint64)
    for band in range(_WHOLE // 4):
        keyed = np.sort(bands[rows, band].astype(np.uint64) << np.uint64(32) | positions)
        _compare_in_buckets(keyed, signatures, rows, twins, agreements)
    return twins, (agreements / _WHOLE).astype(np.float32)


@kernel
def _signatures(
    hashes: np.ndarray, in_reply: np.ndarray, bounds: np.ndarray, factors: np.ndarray
) -> np.ndarray:
    result = np.empty((len(bounds) - 1, SIGNATURE_BYTES), np.uint8)
    of_prompts, of_replies = np.empty(_WHOLE, np.uint32), np.empty(_WHOLE, np.uint32)
    for text in range(len(result)):
        of_prompts[:] = of_replies[:] = 0xFFFFFFFF
        for at in range(bounds[text], bounds[text + 1]):
            least, phrase = of_replies if in_reply[at] else of_prompts, np.uint32(hashes[at])
            for lane in range(len(factors)):
                least[lane] = min(least[lane], np.uint32(phrase * factors[lane]))
        for lane in range(_WHOLE):
            result[text, lane] = _byte_of(min(of_prompts[lane], of_replies[lane]))
        for lane in range(_REPLY):
            result[text, _WHOLE + lane] = _byte_of(of_replies[lane])
    return result


@helper
def _byte_of(value: np.uint32) -> np.uint8:
    return np.uint8(np.uint64(value) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(56))


@kernel
def _compare_in_buckets(
    keyed: np.ndarray,
    signatures: np.ndarray,
    rows: np.ndarray,
    twins: np.ndarray,
    agreements: np.ndarray,
) -> None:
    """Compares each text with its bucket's first and with the one before it, not with all."""
    first, low_half = 0, np.uint64(0xFFFFFFFF)
    for at in range(1, len(keyed)):
        if keyed[at] ^ keyed[first] > low_half:
            first = at
            continue
        own = keyed[at] & low_half
        for other in (first, at - 1):
            twin = rows[keyed[other] & low_half]
            if twin == twins[own]:
                continue
            one, two = signatures[rows[own]], signatures[twin]
            whole = replies = 0
            for lane in range(_WHOLE):
                whole += one[lane] == two[lane]
            for lane in range(_WHOLE, SIGNATURE_BYTES):
                replies += one[lane] == two[lane]
            if whole > agreements[own] and replies >= _LEAST_REPLY_AGREEMENT:
                twins[own], agreements[own] = twin, whole
