"""Finds near-duplicate texts by one-permutation MinHash, in time close to linear.

Each phrase of a text is hashed into a bin, and a bin keeps its least hash. Two such sketches agree
in about the share of their bins that the texts have of their phrases in common. Only texts that
agree in a whole band of bins are compared.

The bins, the bands and the search for candidates are shared by two uses, which differ in what a
phrase is. Each gives a text two sketches side by side.

- The report sketches the whole text and the replies. Its phrases are three words of the cached
  tokens, so it sees what the model sees, and it runs only when it is asked for.
- The split of chats sketches the prompts and the replies. It runs in every preparation and must not
  depend on the tokenizer, so its phrases are bytes of the messages, which need no compiled code.
"""

import string
from collections.abc import Callable, Iterator

import numpy as np

Pairs = tuple[np.ndarray, np.ndarray]

CHAT_BINS, REPORT_BINS = 32, 64

_EMPTY, _LARGEST_VALUE = 0, 0x7FFF
_UNFILLED = 0xFFFF8000  # Nearly every hash is less, and its low bits are `_EMPTY`.
_STOCK = np.uint16(_LARGEST_VALUE + 1)  # Marks a phrase that very many chats have.
_BINS_IN_A_BAND = 4
_COMPARED_AT_ONCE = 1 << 12
# Two questions on one long passage are not one example, so the replies must be alike too.
_LEAST_REPLY_SHARE = 0.4

_MOST_CHARACTERS = 1 << 16
# No phrase reaches across it into the next text, and no UTF-8 text holds the byte 0xFF.
_SEPARATOR = b"\0" * 16 + b"\xff "
_FOLDED = bytes.maketrans(
    (string.ascii_uppercase + "\t\n\r").encode(), (string.ascii_lowercase + "   ").encode()
)
_PUNCTUATION = string.punctuation.encode()
_FACTORS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64)

# Similar chats share this much of the phrases that are their own, and at least so many bins.
_LEAST_SHARE, _LEAST_BINS = 0.7, 3
# With the very same replies less is needed, since greetings may be much of two short prompts.
_LEAST_SHARE_WITH_EQUAL_REPLIES = 0.5
# A short reply may suit many prompts, so the prompts must be alike too unless the reply is long.
_LEAST_PROMPT_SHARE, _BINS_OF_A_LONG_REPLY = 0.3, 18
_REPLY_BITS = np.uint64(((1 << CHAT_BINS) - 1) << CHAT_BINS)


def sketch_phrases(hashes: np.ndarray, in_reply: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The report's sketches, from a uint64 for each phrase and the number that each text has."""
    owners = np.repeat(2 * np.arange(len(counts)), counts) + in_reply
    least = _least_hashes(hashes, owners, 2 * len(counts), REPORT_BINS)
    np.minimum(least[::2], least[1::2], out=least[::2])
    return _shortened(least).reshape(len(counts), -1)


def closest_earlier(sketches: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of `rows`, the most similar one before it, and their similarity (0 if none is)."""

    def similarity(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        is_filled, shape = (one | other) != _EMPTY, (len(one), 2, REPORT_BINS)
        filled = np.count_nonzero(is_filled.reshape(shape), axis=2)
        shared = np.count_nonzero((is_filled & (one == other)).reshape(shape), axis=2)
        has_like_reply = shared[:, 1] >= _LEAST_REPLY_SHARE * filled[:, 1]
        return has_like_reply * shared[:, 0] / np.maximum(filled[:, 0], 1)

    twins, scores = rows.copy(), np.zeros(len(rows), np.float32)
    for later, earlier in _candidates(sketches[rows, :REPORT_BINS]):
        found = _compared(sketches, rows[later], rows[earlier], similarity)
        is_closer = found > scores[later]
        twins[later[is_closer]] = rows[earlier[is_closer]]
        scores[later[is_closer]] = found[is_closer]
    return twins, scores


def sketch_texts(texts: list[str]) -> np.ndarray:
    """A row of `CHAT_BINS` values for each text.

    A phrase is the 16 bytes from the start of a word, whatever their case and punctuation.
    """
    pieces = [text[:_MOST_CHARACTERS].encode("utf-8", "replace") for text in texts]
    joined = _SEPARATOR.join([b"", *pieces, b""]).translate(_FOLDED, _PUNCTUATION)
    data = np.frombuffer(joined, np.uint8)
    begins = (data[:-1] == ord(" ")) & (data[1:] > ord(" "))
    # Some scripts have no spaces, so a quarter of UTF-8's continuation bytes begin a phrase too.
    if not all(map(str.isascii, texts)):
        begins |= data[:-1] & 0xC3 == 0x80
    starts = np.flatnonzero(begins)
    words = np.ndarray(len(data) - 8, "<u8", joined, offset=1, strides=(1,))
    hashes = words[starts] * _FACTORS[0]
    hashes ^= hashes >> np.uint64(32)
    hashes += words[8:][starts]
    hashes *= _FACTORS[1]
    counts = np.diff(starts.searchsorted(np.flatnonzero(data == 0xFF)))
    owners = np.repeat(np.arange(len(texts)), counts)
    return _shortened(_least_hashes(hashes, owners, len(texts), CHAT_BINS))


def similar_chats(sketches: np.ndarray, rows: np.ndarray, most_copies: int) -> Pairs:
    """The pairs among `rows` that are near-duplicates.

    Args:
        sketches: By row, `sketch_texts` of its prompts and then of its replies.
        rows: Those of the distinct chats.
        most_copies: A phrase that more chats have is an instruction, a greeting or a stock reply,
            and makes no two chats alike.
    """
    # Chats with the same replies become neighbours, since only neighbours are compared.
    reply_hashes = sketches[:, CHAT_BINS:].view(np.uint64).sum(1)
    rows = rows[np.argsort(reply_hashes[rows], kind="stable")]
    own = sketches.take(rows, axis=0)
    repeats = _repeats_of_rare_replies(own, reply_hashes[rows], most_copies)
    pairs, is_linked_back = [(repeats, repeats - 1)], np.zeros(len(rows), bool)
    is_linked_back[repeats] = True
    runs = np.cumsum(~is_linked_back)
    _mark_stock(own, most_copies)
    for later, earlier in _candidates(own):
        is_new = runs[later] != runs[earlier]
        later, earlier = later[is_new], earlier[is_new]
        is_alike = _compared(own, later, earlier, _are_alike)
        pairs.append((later[is_alike], earlier[is_alike]))
    later, earlier = map(np.concatenate, zip(*pairs, strict=True))
    return rows[later], rows[earlier]


def _least_hashes(hashes: np.ndarray, owners: np.ndarray, count: int, bins: int) -> np.ndarray:
    """For each of `count` texts, the least hash in each bin. The top bits choose the bin."""
    hashes = hashes >> np.uint64(32)
    slots = owners * bins
    slots += hashes.view(np.int64) >> (33 - bins.bit_length())
    least = np.full(count * bins, _UNFILLED, np.uint32)
    np.minimum.at(least, slots, hashes.astype(np.uint32))
    return least.reshape(count, bins)


def _shortened(least: np.ndarray) -> np.ndarray:
    return least.astype(np.uint16) & np.uint16(_LARGEST_VALUE)


def _candidates(sketches: np.ndarray) -> Iterator[Pairs]:
    """For each band of bins, each text and the one before it that has the same phrases there."""
    last_partners = np.full(len(sketches), -1)
    for band in sketches.view(np.uint64).T:
        bins = np.ascontiguousarray(band).view(np.uint16)
        own = np.where(bins < _STOCK, bins, _EMPTY).view(np.uint64)
        rows = np.flatnonzero(own)
        hashes = own[rows] * _FACTORS[0] >> np.uint64(32)
        ordered = np.sort(hashes << np.uint64(32) | rows.astype(np.uint64))
        rows, hashes = ordered.astype(np.uint32), ordered >> np.uint64(32)
        is_pair = (hashes[1:] == hashes[:-1]) & (last_partners[rows[1:]] != rows[:-1])
        later, earlier = rows[1:][is_pair], rows[:-1][is_pair]
        last_partners[later] = earlier
        yield later, earlier


def _compared(
    sketches: np.ndarray,
    one: np.ndarray,
    other: np.ndarray,
    compare: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """What `compare` gives for the sketches of each pair of rows, in bounded memory."""
    cuts = range(_COMPARED_AT_ONCE, len(one), _COMPARED_AT_ONCE)
    blocks = zip(np.split(one, cuts), np.split(other, cuts), strict=True)
    return np.concatenate([compare(sketches.take(a, 0), sketches.take(b, 0)) for a, b in blocks])


def _repeats_of_rare_replies(
    sketches: np.ndarray, reply_hashes: np.ndarray, most_copies: int
) -> np.ndarray:
    """The chats that have the whole sentence of reply, and most of the prompt, of the one before.

    Chats that follow one pattern have hardly a phrase of their own, so stock phrases count here.
    """
    _, replies, copies = np.unique(reply_hashes, return_inverse=True, return_counts=True)
    is_repeat = (replies[1:] == replies[:-1]) & (copies[replies[1:]] <= most_copies)
    repeats = np.flatnonzero(is_repeat) + 1
    one, other = sketches[repeats], sketches[repeats - 1]
    is_sentence = np.count_nonzero(one[:, CHAT_BINS:] != _EMPTY, axis=1) >= _LEAST_BINS
    one, other = one[:, :CHAT_BINS], other[:, :CHAT_BINS]
    shared = np.count_nonzero((one == other) & (one != _EMPTY), axis=1)
    size = np.minimum((one != _EMPTY).sum(1), (other != _EMPTY).sum(1))
    return repeats[is_sentence & (shared >= _LEAST_SHARE_WITH_EQUAL_REPLIES * size)]


def _mark_stock(sketches: np.ndarray, most_copies: int) -> None:
    for band in sketches.view(np.uint64).T:  # Several bins at a time, to read memory less often.
        bins = np.ascontiguousarray(band).view(np.uint16).reshape(-1, _BINS_IN_A_BAND)
        for values in bins.T:
            is_stock = np.bincount(values, minlength=1) > most_copies
            is_stock[_EMPTY] = False
            if is_stock.any():
                values |= np.where(is_stock, _STOCK, _EMPTY).take(values)
        band[:] = bins.view(np.uint64).ravel()


def _are_alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    in_first, in_second = _as_bits(first != _EMPTY), _as_bits(second != _EMPTY)
    in_both = _as_bits(first == second) & in_first
    own = _as_bits((first | second) < _STOCK)

    def overlap(bins: np.ndarray | np.uint64) -> tuple[np.ndarray, np.ndarray]:
        """The bins that agree, and those of the shorter text, to which a greeting adds nothing."""
        sizes = np.bitwise_count(in_first & bins), np.bitwise_count(in_second & bins)
        return np.bitwise_count(in_both & bins), np.minimum(*sizes)

    shared, size = overlap(own)
    shared_in_reply, reply_size = overlap(_REPLY_BITS)
    shared_in_prompt, prompt_size = overlap(own & ~_REPLY_BITS)
    has_like_reply = shared_in_reply >= _LEAST_REPLY_SHARE * reply_size
    has_like_prompt = (shared_in_prompt >= _LEAST_PROMPT_SHARE * prompt_size) | (
        prompt_size < _LEAST_BINS
    )
    has_long_reply = shared - shared_in_prompt >= _BINS_OF_A_LONG_REPLY
    has_equal_reply = has_like_prompt & (shared_in_reply == reply_size)
    least_share = np.where(has_equal_reply, _LEAST_SHARE_WITH_EQUAL_REPLIES, _LEAST_SHARE)
    is_close = (shared >= _LEAST_BINS) & (shared >= least_share * size)
    return is_close & has_like_reply & (has_like_prompt | has_long_reply)


def _as_bits(flags: np.ndarray) -> np.ndarray:
    """Each row of 64 flags as one number."""
    return np.packbits(flags.ravel(), bitorder="little").view("<u8")
