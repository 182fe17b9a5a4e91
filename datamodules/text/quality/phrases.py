"""Texts as sets of phrases: hashes of three words in a row, whatever their case and punctuation.

They find training texts that hold an evaluation text or its prompts, even inside a longer one.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from augment.kernels.jit import helper, kernel
from datamodules.text.quality.characters import IDEOGRAPH, LETTER, Turns, character_tables

_STOCK_BITS = 20
_STOCK_SHARE, _LEAST_STOCK_TEXTS = 0.02, 5
NO_STOCK = np.zeros(1 << _STOCK_BITS, bool)
_MOST_INDEXED = 1 << 22
# A phrase in more evaluation texts than this tells nothing about any of them.
_MOST_OWNERS = 8
# Fewer phrases than this turn up anywhere, so they count only if they are the whole other text.
_LEAST_PHRASES = 8


class Phrases(NamedTuple):
    """The phrases of some texts.

    Attributes:
        hashes: All phrases, text after text.
        in_reply: Whether each lies in a reply.
        bounds: Where each text's phrases begin, and then their number.
        exact: For each text, a hash of all its prompts and one of all its replies.
    """

    hashes: np.ndarray
    in_reply: np.ndarray
    bounds: np.ndarray
    exact: np.ndarray

    @property
    def owners(self) -> np.ndarray:
        """The text of each phrase."""
        return np.repeat(np.arange(len(self.exact)), np.diff(self.bounds))


def phrases_of(turns: Turns, stock: np.ndarray = NO_STOCK) -> Phrases:
    """`stock` phrases are passed over in prompts."""
    return Phrases(*_phrases(*turns, *character_tables(), stock))


def stock_phrases(sample: Phrases) -> np.ndarray:
    """A table of the phrases that many prompts share: a system prompt, tools or an instruction."""
    slots = sample.hashes >> np.uint64(64 - _STOCK_BITS)
    pairs = np.unique((sample.owners << _STOCK_BITS | slots.astype(np.int64))[~sample.in_reply])
    texts = np.bincount(pairs & (len(NO_STOCK) - 1), minlength=len(NO_STOCK))
    return texts >= max(_LEAST_STOCK_TEXTS, _STOCK_SHARE * len(sample.exact))


@helper
def _mixed(value: np.uint64) -> np.uint64:
    value = (value ^ value >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return value ^ value >> np.uint64(29)


@kernel
def _phrases(
    characters: np.ndarray,
    turn_bounds: np.ndarray,
    is_reply: np.ndarray,
    firsts: np.ndarray,
    kinds: np.ndarray,
    lower: np.ndarray,
    stock: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    texts, count, nothing, prime = len(firsts) - 1, 0, np.uint64(0), np.uint64(0x100000001B3)
    hashes = np.empty(len(characters) + texts, np.uint64)
    in_reply = np.empty(len(hashes), np.bool_)
    bounds, exact = np.zeros(texts + 1, np.int64), np.zeros((texts, 2), np.uint64)
    for text in range(texts):
        for turn in range(firsts[text], firsts[text + 1]):
            reply, stop = is_reply[turn], turn_bounds[turn + 1]
            whole, word, previous, before = exact[text, int(reply)], nothing, nothing, nothing
            for at in range(turn_bounds[turn], stop):
                code = characters[at]
                whole, kind = (whole + np.uint64(code)) * prime, kinds[code]
                if kind != LETTER and kind != IDEOGRAPH:
                    continue
                word = (word + np.uint64(lower[code])) * prime
                if kind == LETTER and at + 1 < stop and kinds[characters[at + 1]] == LETTER:
                    continue
                phrase = _mixed(word + _mixed(previous + _mixed(before)))
                hashes[count], in_reply[count] = phrase, reply
                count += reply or not stock[phrase >> np.uint64(64 - _STOCK_BITS)]
                word, previous, before = nothing, word, previous
            exact[text, int(reply)] = _mixed(whole)
        if count == bounds[text]:  # Without words of its own, a text is like only its copies.
            hashes[count], in_reply[count] = exact[text, 0] + _mixed(exact[text, 1]), True
            count += 1
        bounds[text + 1] = count
    return hashes[:count], in_reply[:count], bounds, exact


class EvaluationIndex:
    """Which evaluation texts hold each phrase. Of very many phrases, a fixed sample is kept.

    Args:
        blocks: The texts' phrases. Texts are numbered from 0 through all blocks.
        tokens: About how many tokens they have.
    """

    def __init__(self, blocks: Iterable[Phrases], tokens: int) -> None:
        self._thinning = np.uint64((1 << (tokens // _MOST_INDEXED).bit_length()) - 1)
        count, found = 0, []
        for phrases in blocks:
            kept = phrases.hashes & self._thinning == 0
            tags = (phrases.owners + count) * 2 + phrases.in_reply
            found.append((phrases.hashes[kept], tags[kept]))
            count += len(phrases.exact)
        hashes, tags = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(hashes, kind="stable")
        hashes, tags = hashes[order], tags[order]
        is_new = np.append(True, (hashes[1:] != hashes[:-1]) | (tags[1:] // 2 != tags[:-1] // 2))
        hashes, tags = hashes[is_new[: len(hashes)]], tags[is_new[: len(hashes)]]
        owners = np.unique(hashes, return_counts=True)[1]
        is_telling = np.repeat(owners <= _MOST_OWNERS, owners)
        self._hashes, self._tags = hashes[is_telling], tags[is_telling]
        self._totals = np.bincount(self._tags, minlength=2 * count)
        # Most phrases fall in an empty bucket, which is known from one look.
        bits = len(self._hashes).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        sizes = np.bincount((self._hashes >> self._shift).astype(np.int64), minlength=1 << bits)
        self._buckets = np.append(0, np.cumsum(sizes)).astype(np.int32)

    def most_contained(self, phrases: Phrases) -> tuple[np.ndarray, np.ndarray]:
        """For each text, the evaluation text of which it holds the greatest share, and that."""
        index = self._hashes, self._tags, self._totals, self._buckets, self._shift, self._thinning
        return _most_contained(phrases.hashes, phrases.bounds, *index)


@kernel
def _most_contained(
    phrases: np.ndarray,
    bounds: np.ndarray,
    hashes: np.ndarray,
    tags: np.ndarray,
    totals: np.ndarray,
    buckets: np.ndarray,
    shift: np.uint64,
    thinning: np.uint64,
) -> tuple[np.ndarray, np.ndarray]:
    twins, shares = np.zeros(len(bounds) - 1, np.int64), np.zeros(len(bounds) - 1, np.float32)
    counted_for, hits = np.zeros(len(hashes), np.int32), np.zeros(len(totals), np.int32)
    met = np.empty(len(totals) // 2, np.int64)
    for text in range(len(twins)):
        own = meetings = 0
        for phrase in phrases[bounds[text] : bounds[text + 1]]:
            if phrase & thinning:
                continue
            own, bucket = own + 1, np.int64(phrase >> shift)
            for at in range(buckets[bucket], buckets[bucket + 1]):
                if hashes[at] == phrase and counted_for[at] <= text:
                    counted_for[at], tag = text + 1, tags[at]
                    if hits[tag] + hits[tag ^ 1] == 0:
                        met[meetings] = tag // 2
                        meetings += 1
                    hits[tag] += 1
        for twin in met[:meetings]:
            prompt, reply = 2 * twin, 2 * twin + 1
            total = totals[prompt] + totals[reply]
            total = total if total >= _LEAST_PHRASES else max(total, own)
            share = (hits[prompt] + hits[reply]) / total
            if totals[prompt] >= _LEAST_PHRASES:
                share = max(share, hits[prompt] / totals[prompt])
            if share > shares[text]:
                twins[text], shares[text] = twin, share
            hits[prompt] = hits[reply] = 0
    return twins, shares
