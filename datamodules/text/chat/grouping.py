"""Which chats must stay on one side of a split: those that open alike, and near-duplicates."""

from collections.abc import Iterator

import numpy as np

from datamodules.preparing.split import DEFAULT_MOST_ROWS, DEFAULT_SHARE
from datamodules.text.chat.sketches import BINS, EMPTY, LARGEST_VALUE
from datamodules.text.chat.store import KEPT, is_original, original_rows

# Near-duplicates share this much of the phrases that are their own, and at least so many bins.
_LEAST_SHARE, _LEAST_BINS = 0.7, 3
# Two questions on one long passage are not one example, so the replies must be alike too.
_LEAST_REPLY_SHARE = 0.4
# With the very same replies less is needed, since greetings may be much of two short prompts.
_LEAST_SHARE_WITH_EQUAL_REPLIES = 0.5
# A short reply may suit many prompts, so the prompts must be alike too unless the reply is long.
_LEAST_PROMPT_SHARE, _BINS_OF_A_LONG_REPLY = 0.3, 18
_REPLY_BITS = np.uint64(((1 << BINS) - 1) << BINS)
_STOCK = np.uint16(LARGEST_VALUE + 1)
_BINS_IN_A_BAND = 4
_BLOCK_ROWS = 1 << 12


def largest_group(count: int) -> int:
    """More chats than this would be over half of the usual validation split."""
    return max(10, int(min(count * DEFAULT_SHARE, DEFAULT_MOST_ROWS) / 2))


def keys_by_opening(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each line of the table: a hash of its first user turn, unless that is very common."""
    keys = table["opening"].copy()
    ordered, most = np.sort(keys[rows]), largest_group(len(rows))
    common = np.unique(ordered[most:][ordered[most:] == ordered[:-most]])
    is_common = np.isin(keys, common)
    keys[is_common] = table["identity"][is_common]
    return keys


def join_near_duplicates(
    keys: np.ndarray, sketches: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, int]:
    """Gives groups that hold near-duplicates of each other the least of their keys.

    Args:
        keys: One for each of `rows`.
        sketches: By row, the sketch of its prompts and then that of its replies.
        rows: Those of the distinct chats.

    Returns:
        The new keys, and how many chats keep theirs because their group would be too large.
    """
    most_copies = min(20, max(2, len(keys) // 4))
    if len(keys) * DEFAULT_SHARE / 2 > most_copies:
        most_copies = largest_group(len(keys))
    distinct, groups = np.unique(keys, return_inverse=True)
    # Chats with the same replies become neighbours, since only neighbours are compared.
    reply_hashes = sketches[:, BINS:].view(np.uint64).sum(1)
    order = np.argsort(reply_hashes[rows], kind="stable")
    marked = sketches.take(rows[order], axis=0)
    ordered_groups = groups[order]
    repeats = _repeats_of_rare_replies(marked, reply_hashes[rows[order]], most_copies)
    roots = united(np.arange(len(distinct)), ordered_groups[repeats], ordered_groups[repeats - 1])
    _mark_stock(marked, most_copies)
    for one, other in _candidates(marked):
        apart = roots[ordered_groups[one]] != roots[ordered_groups[other]]
        one, other = one[apart], other[apart]
        alike = _are_alike(marked, one, other)
        roots = united(roots, ordered_groups[one[alike]], ordered_groups[other[alike]])
    sizes = np.bincount(roots[groups], minlength=len(distinct))[roots[groups]]
    is_joined = np.bincount(roots)[roots[groups]] > 1
    # The split leaves a large group in training, but one that holds most chats leaves no choice.
    is_too_large = is_joined & (2 * sizes > len(keys))
    return np.where(is_too_large, keys, distinct[roots[groups]]), int(is_too_large.sum())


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
    is_sentence = np.count_nonzero(one[:, BINS:] != EMPTY, axis=1) >= _LEAST_BINS
    one, other = one[:, :BINS], other[:, :BINS]
    shared = np.count_nonzero((one == other) & (one != EMPTY), axis=1)
    size = np.minimum((one != EMPTY).sum(1), (other != EMPTY).sum(1))
    return repeats[is_sentence & (shared >= _LEAST_SHARE_WITH_EQUAL_REPLIES * size)]


def join_by_pictures(keys: np.ndarray, table: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """Gives chats that share a picture the least of their keys, unless that joins most chats.

    Args:
        keys: One for each line of the table.
        table: The training split's.
        pictures: A number for each picture of each line, which is equal for equal pictures.
    """
    if not len(pictures):
        return keys
    is_usable = is_original(table) & (table["problem"] == KEPT)
    chats = np.repeat(original_rows(table), table["pictures"])
    chats, pictures = chats[is_usable[chats]], pictures[is_usable[chats]]
    distinct, groups = np.unique(keys, return_inverse=True)
    _, firsts, copies = np.unique(pictures, return_index=True, return_inverse=True)
    roots = united(np.arange(len(distinct)), groups[chats], groups[chats[firsts[copies]]])[groups]
    sizes = np.bincount(roots, is_usable)[roots]
    return np.where(2 * sizes > is_usable.sum(), keys, distinct[roots])


def _mark_stock(sketches: np.ndarray, most_copies: int) -> None:
    """Sets a bit on each phrase that very many chats have.

    Such a phrase is an instruction, a greeting or a stock reply, and makes no two chats alike.
    """
    for band in sketches.view(np.uint64).T:  # Several bins at a time, to read memory less often.
        bins = np.ascontiguousarray(band).view(np.uint16).reshape(-1, _BINS_IN_A_BAND)
        for values in bins.T:
            is_stock = np.bincount(values, minlength=1) > most_copies
            is_stock[EMPTY] = False
            if is_stock.any():
                values |= np.where(is_stock, _STOCK, EMPTY).take(values)
        band[:] = bins.view(np.uint64).ravel()


def _candidates(marked: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each band of bins, each chat and the one before it that has the same phrases there."""
    last_partners = np.full(len(marked), -1)
    for band in marked.view(np.uint64).T:
        bins = np.ascontiguousarray(band).view(np.uint16)
        own = np.where(bins < _STOCK, bins, EMPTY).view(np.uint64)
        rows = np.flatnonzero(own)
        hashes = own[rows] * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
        ordered = np.sort(hashes << np.uint64(32) | rows.astype(np.uint64))
        rows, hashes = ordered.astype(np.uint32), ordered >> np.uint64(32)
        is_pair = (hashes[1:] == hashes[:-1]) & (last_partners[rows[1:]] != rows[:-1])
        one, other = rows[1:][is_pair], rows[:-1][is_pair]
        last_partners[one] = other
        yield one, other


def _are_alike(marked: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    alike = np.zeros(len(one), bool)
    for start in range(0, len(one), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        alike[block] = _compare(marked.take(one[block], axis=0), marked.take(other[block], axis=0))
    return alike


def _compare(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    in_first, in_second = _as_bits(first != EMPTY), _as_bits(second != EMPTY)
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


def united(roots: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each group, the least group that it is linked with, once these pairs are linked too."""
    while (apart := roots[one] != roots[other]).any():
        one, other = one[apart], other[apart]
        ends = roots[one], roots[other]
        np.minimum.at(roots, np.maximum(*ends), np.minimum(*ends))
        while not np.array_equal(jumped := roots[roots], roots):
            roots = jumped
    return roots
