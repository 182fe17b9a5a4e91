"""Turns token ids back into characters, many times faster than a tokenizer's `decode`."""

import unicodedata
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from augment.kernels.jit import kernel
from datamodules.text.encoder import BYTE_TOKEN

# Kinds of character. An ideograph is a word by itself, as its script has no spaces.
SPACE, LETTER, IDEOGRAPH, SYMBOL, CONTROL, OTHER = range(6)

_LISTED = 0x20000
_UNSPACED_SCRIPTS = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x9FFF))
_DRAWING = ((0x2500, 0x259F), (0x2800, 0x28FF))  # Boxes, blocks and Braille.


class Turns(NamedTuple):
    """Some texts, cut at special tokens and wherever loss begins or ends.

    Attributes:
        characters: The code points of all turns.
        bounds: Where each turn begins in them, and then their number.
        is_reply: Whether each turn has loss.
        firsts: Each text's first turn, and then the number of turns. A text has at least one.
    """

    characters: np.ndarray
    bounds: np.ndarray
    is_reply: np.ndarray
    firsts: np.ndarray


class Speller:
    """Knows the bytes of each token. Special tokens have none."""

    def __init__(self, tokenizer: Any) -> None:
        pieces = _token_bytes(tokenizer)
        self._bytes = np.frombuffer(b"".join(pieces), np.uint8)
        self._bounds = np.cumsum([0, *map(len, pieces)])

    def __call__(self, ids: np.ndarray, has_loss: np.ndarray, lengths: np.ndarray) -> Turns:
        """`ids` and `has_loss` hold texts of these lengths, one after another."""
        stops = np.cumsum(lengths, dtype=np.int64)
        return Turns(*_spell(ids, has_loss, stops - lengths, stops, self._bytes, self._bounds))


@cache
def character_tables() -> tuple[np.ndarray, np.ndarray]:
    """The kind of each code point, and its lower case."""
    by_category = {"L": LETTER, "M": LETTER, "N": LETTER, "P": SYMBOL, "S": SYMBOL, "Z": SPACE}
    listed = list(map(chr, range(_LISTED)))
    kinds = np.full(0x200000, OTHER, np.uint8)
    kinds[:_LISTED] = [by_category.get(unicodedata.category(c)[0], OTHER) for c in listed]
    kinds[_LISTED:0x40000] = IDEOGRAPH
    kinds[:0x20] = kinds[0x7F:0xA0] = CONTROL
    kinds[list(b"\t\n\f\r")] = SPACE
    for first, last in _UNSPACED_SCRIPTS:
        script = kinds[first : last + 1]
        script[script == LETTER] = IDEOGRAPH
    for first, last in _DRAWING:
        kinds[first : last + 1] = OTHER
    lower = np.arange(len(kinds), dtype=np.uint32)
    lower[:0x2000] = [ord(c.lower()[0]) for c in listed[:0x2000]]
    return kinds, lower


def _token_bytes(tokenizer: Any) -> list[bytes]:
    vocabulary = tokenizer.get_vocab()
    pieces = [b""] * (max(vocabulary.values()) + 1)
    # Only a byte-level tokenizer reads this token as a space, and only WordPiece joins on "##".
    is_byte_level = tokenizer.convert_tokens_to_string(["a", "Ġ", "a"]) == "a a"
    is_word_piece = tokenizer.convert_tokens_to_string(["a", "##a", "a"]) == "aa a"
    to_bytes = _byte_level_alphabet()
    for token, number in vocabulary.items():
        if is_byte_level:
            pieces[number] = token.translate(to_bytes).encode("latin-1", "replace")
        elif byte := BYTE_TOKEN.fullmatch(token):
            pieces[number] = bytes.fromhex(byte[1])
        elif is_word_piece:
            pieces[number] = (token[2:] if token.startswith("##") else f" {token}").encode()
        else:
            pieces[number] = token.replace("▁", " ").encode()
    for number, token in tokenizer.added_tokens_decoder.items():
        pieces[number] = b"" if token.special else token.content.encode()
    return pieces


def _byte_level_alphabet() -> dict[int, int]:
    """Visible Latin-1 characters stand for themselves, and the other bytes follow U+0100."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return dict(enumerate(hidden, 0x100))


@kernel
def _spell(
    ids: np.ndarray,
    has_loss: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    token_bytes: np.ndarray,
    token_bounds: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    last_id, size = len(token_bounds) - 1, 0
    for text in range(len(starts)):
        for at in range(starts[text], stops[text]):
            token: Any = np.int64(ids[at])
            size += token_bounds[min(token + 1, last_id)] - token_bounds[min(token, last_id)]
    characters = np.empty(size + 1, np.uint32)
    bounds = np.empty((stops - starts).sum() + len(starts) + 1, np.int64)
    is_reply, firsts = np.empty(len(bounds), np.bool_), np.empty(len(starts) + 1, np.int64)
    count = turns = bounds[0] = 0
    for text in range(len(starts)):
        firsts[text], in_reply, code, missing = turns, False, 0, 0
        for at in range(starts[text], stops[text]):
            token = np.int64(ids[at])
            first, stop = token_bounds[min(token, last_id)], token_bounds[min(token + 1, last_id)]
            loss = has_loss[at]
            if (first == stop or loss != in_reply) and count > bounds[turns]:
                is_reply[turns] = in_reply
                turns += 1
                bounds[turns] = count
            in_reply = loss
            for place in range(first, stop):
                byte: Any = np.int64(token_bytes[place])
                if byte < 0x80:
                    code, missing = byte, 0
                elif byte >= 0xC0:
                    missing = 1 + (byte >= 0xE0) + (byte >= 0xF0)
                    code = byte & (0x3F >> missing)
                elif missing:
                    code, missing = code << 6 | byte & 0x3F, missing - 1
                else:
                    continue
                characters[count] = code
                count += missing == 0
        is_reply[turns] = in_reply
        turns += 1
        bounds[turns] = count
    firsts[-1] = turns
    return characters[:count], bounds[: turns + 1], is_reply[:turns], firsts
