"""Scores texts for four kinds of garbage, in ways that spare Chinese, code and mathematics."""

from typing import Any

import numpy as np

from augment.kernels.jit import helper, kernel
from datamodules.text.quality.characters import (
    CONTROL,
    IDEOGRAPH,
    LETTER,
    SPACE,
    SYMBOL,
    Turns,
    character_tables,
)

# Counts are for so many characters, so that one slip does not condemn a book.
_COUNTED_PER = 10_000
_SHORTEST_SOUP = 40
_LEAST_REPEATS, _SHORTEST_LOOP, _SHORTEST_RULE = 4, 64, 400
_PLACES_BITS = 12
_RECENT_SYMBOLS = 8

# The UTF-8 continuation byte that each character is, if read as Latin-1 or Windows-1252.
_CONTINUES = np.zeros(0x2200, np.bool_)
_CONTINUES[0x80:0xC0] = True
_CONTINUES[[ord(c) for c in bytes(range(0x80, 0xA0)).decode("cp1252", "ignore")]] = True
# What code and data pile up in the ordinary way.
_STRUCTURE = np.zeros(0x80, np.bool_)
_STRUCTURE[list(b"()[]{}\"'`,.:;\\_-|*")] = True


def garbage_scores(turns: Turns) -> np.ndarray:
    """For each text: broken encoding, control characters, symbol soup and repetition."""
    by_turn = _score_turns(turns.characters, turns.bounds, character_tables()[0])
    sizes = np.diff(turns.bounds[turns.firsts])
    counts = np.add.reduceat(by_turn[:, :2], turns.firsts[:-1])
    shares = np.maximum.reduceat(by_turn[:, 2:], turns.firsts[:-1])
    densities = counts / np.maximum(sizes / _COUNTED_PER, 1)[:, None]
    return np.concatenate([densities, shares], axis=1, dtype=np.float32)


@kernel
def _score_turns(characters: np.ndarray, bounds: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    scores = np.zeros((len(bounds) - 1, 4), np.float32)
    places = np.full(1 << _PLACES_BITS, -1, np.int64)
    for turn in range(len(scores)):
        start, stop = bounds[turn], bounds[turn + 1]
        text = characters[start:stop]
        scores[turn, 0], scores[turn, 1] = _count_faults(text, kinds)
        scores[turn, 2] = max(_soup_share(text, kinds), _jumble_share(text, kinds))
        if len(text) >= _SHORTEST_LOOP:
            scores[turn, 3] = _looping_share(text, kinds, places, start)
    return scores


@helper
def _misread_length(text: np.ndarray, at: int) -> int:
    """The length of the UTF-8 sequence that the characters from here on spell, or 0."""
    if at >= len(text) or not 0xC2 <= text[at] <= 0xF4:
        return 0
    length = 2 + (text[at] >= 0xE0) + (text[at] >= 0xF0)
    for place in range(at + 1, at + length):
        if place >= len(text) or text[place] >= len(_CONTINUES) or not _CONTINUES[text[place]]:
            return 0
    return length


@helper
def _count_faults(text: np.ndarray, kinds: np.ndarray) -> tuple[int, int]:
    """Characters that were decoded wrongly, and control characters."""
    broken = controls = at = 0
    misread_until = -1
    while at < len(text):
        code = text[at]
        length = _misread_length(text, at) if code >= 0xC2 else 0
        if length:
            # "CAFÉ’s", "groß“" and "été »" spell UTF-8 by chance, so most leads need a neighbour.
            before = text[at - 1] if at else 0
            closes_word = 0x41 <= before <= 0x5A and text[at + 1] in (0x2019, 0x201D, 0xBB)
            is_sure = code in (0xC2, 0xC3, 0xE2, 0xEF, 0xF0) and not closes_word
            inside_word = 0x61 <= before <= 0x7A and code < 0xD7
            if is_sure or inside_word or at == misread_until or _misread_length(text, at + length):
                broken += 1
                at = misread_until = at + length
                continue
        broken += code == 0xFFFD
        controls += kinds[code] == CONTROL
        at += 1
    return broken, controls


@helper
def _soup_share(text: np.ndarray, kinds: np.ndarray) -> float:
    """The share of characters that end a row of three different symbols, like "#@~".

    Rules and tables repeat their symbols, code mostly piles up brackets and quotes, and formulas
    put letters between theirs.
    """
    visible = soupy = previous = before = 0
    for at in range(len(text)):
        kind = kinds[text[at]]
        if kind == SPACE:
            continue
        visible += 1
        code: Any = np.int64(text[at]) if kind == SYMBOL else 0
        if code and previous and before and code != previous and previous != before != code:
            is_ascii = max(code, previous, before) < 0x80
            soupy += not (
                is_ascii and _STRUCTURE[code] and _STRUCTURE[previous] and _STRUCTURE[before]
            )
        previous, before = code, previous
    return soupy / max(visible, _SHORTEST_SOUP)


@helper
def _jumble_share(text: np.ndarray, kinds: np.ndarray) -> float:
    """The same for random ASCII, like "x9$kL@2p": fresh symbols, and changes of case or to digits.

    Code has only the first and base64 only the second, so the rarer of the two counts, twice.
    """
    visible = fresh = changes = previous = recent = 0
    for at in range(len(text)):
        code, kind = text[at], kinds[text[at]]
        visible += kind != SPACE
        # Digits, capitals and small letters are the second, third and fourth 32 of ASCII.
        case = code >> 5 if kind == LETTER and code < 0x80 else 0
        changes += case != previous and case != 0 and previous != 0
        previous = case
        if kind == SYMBOL and code < 0x80:
            repeats = 0
            for age in range(_RECENT_SYMBOLS):
                repeats += recent >> 7 * age & 0x7F == code
            fresh += repeats == 0
            recent = recent << 7 | code
    return 2 * min(fresh, changes) / max(visible, _SHORTEST_SOUP)


@helper
def _looping_share(text: np.ndarray, kinds: np.ndarray, places: np.ndarray, offset: int) -> float:
    """The share of the text that lies in stretches which say one thing over and over.

    A stretch's period is guessed from where its last eight characters were last seen (`places`,
    counted from `offset`), and then followed both ways for as long as it holds.
    """
    covered = done = at = 0
    window = np.uint64(0)
    while at < len(text):
        window = (window << np.uint64(8)) + np.uint64(text[at])
        slot = window * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - _PLACES_BITS)
        seen, places[slot] = places[slot] - offset, at + offset
        period, at = at - seen, at + 1
        if seen < 0 or at <= done or text[seen] != text[at - 1]:
            continue
        # Looking a whole period ahead first spares following what merely recurs, like a name.
        ahead = at - 1 + period * (_LEAST_REPEATS - 2)
        if ahead - period >= len(text) or text[ahead - period] != text[seen]:
            continue
        start, stop = at - 1, at
        while stop < len(text) and text[stop] == text[stop - period]:
            stop += 1
        while start - period > done and text[start - 1] == text[start - 1 - period]:
            start -= 1
        start = max(start - period, done)
        if stop - start >= max(_LEAST_REPEATS * period, _SHORTEST_LOOP):
            if stop - start >= _SHORTEST_RULE or _has_words(text[start : start + period], kinds):
                covered += stop - start
            done = stop
    return covered / len(text)


@helper
def _has_words(text: np.ndarray, kinds: np.ndarray) -> bool:
    """Padding, rules and rows of zeros have none."""
    for code in text:  # noqa: SIM110 (Numba has no generators in `any`)
        if kinds[code] == IDEOGRAPH or (kinds[code] == LETTER and code > 0x39):
            return True
    return False
