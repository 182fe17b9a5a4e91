"""Texts as sets of phrases: hashes of three words in a row, whatever their case and punctuation."""

from typing import NamedTuple

import numpy as np

from augment.kernels.jit import helper, kernel
from datamodules.text.quality.characters import IDEOGRAPH, LETTER, Turns, character_tables

_STOCK_BITS = 20
_STOCK_SHARE, _LEAST_STOCK_TEXTS = 0.02, 5
NO_STOCK = np.zeros(1 << _STOCK_BITS, bool)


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
