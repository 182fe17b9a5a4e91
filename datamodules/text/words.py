"""Tokenises each distinct word once, for SentencePiece-style tokenizers.

The `tokenizers` library normalises and segments those at about a megabyte a second. No token of
theirs reaches from one word into the next, so a text's tokens are those of its words.
"""

import re
import threading
from collections.abc import Callable, Sequence
from itertools import chain, count
from typing import Any

import numpy as np

# All ids, the number that belong to each text, and where each token ends.
EncodedWithEnds = tuple[np.ndarray, np.ndarray, np.ndarray]

_MOST_KEPT_TOKENS = 1 << 21
_LOCAL_NORMALIZERS = (None, "Precompiled", "NFC", "NFKC")
_SPACE_INSIDE = re.compile("[^▁\0]▁")


def word_pattern(rules: dict[str, Any]) -> re.Pattern[str] | None:
    """What finds a word and the spaces before it; None if this tokenizer.json does not allow it."""
    splitter = rules["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    kinds = [step.get("type") for step in steps]
    if (
        kinds not in (["Metaspace"], ["WhitespaceSplit", "Metaspace"])
        or (rules["normalizer"] or {}).get("type") not in _LOCAL_NORMALIZERS
        or any(t["rstrip"] or re.search(r"\s", t["content"]) for t in rules["added_tokens"])
    ):
        return None
    if len(kinds) == 2:
        return (
            _words_between(" \t\r\n\xa0\u3000") if steps[1]["prepend_scheme"] == "always" else None
        )
    model = rules["model"]
    if model["type"] != "BPE" or rules["normalizer"] or not model["byte_fallback"]:
        return None
    has_phrases = _SPACE_INSIDE.search("\0".join(model["vocab"]))
    return None if has_phrases else _words_between(" ▁")  # A typed "▁" is a space to the tokenizer.


def _words_between(spaces: str) -> re.Pattern[str]:
    return re.compile(f"[{spaces}]*[^{spaces}]+|[{spaces}]+")


class WordEncoder:
    """Gives what `encode` would, and calls that only for new words. Threads may share it."""

    _known: list[np.ndarray]

    def __init__(
        self, pattern: re.Pattern[str], encode: Callable[[Sequence[str]], EncodedWithEnds]
    ) -> None:
        self._pattern, self._encode, self._lock = pattern, encode, threading.Lock()
        self._forget()

    def __call__(self, texts: Sequence[str]) -> EncodedWithEnds:
        by_text = list(map(self._pattern.findall, texts))
        words = list(chain.from_iterable(by_text))
        with self._lock:
            self._learn(words)
            numbers = np.fromiter(map(self._numbers.__getitem__, words), np.int64, len(words))
            ids, ends, token_bounds, text_bounds = self._known
        firsts, counts = token_bounds[numbers], np.diff(token_bounds)[numbers]
        bounds = np.concatenate([[0], np.cumsum(counts)])
        places = np.arange(bounds[-1]) + np.repeat(firsts - bounds[:-1], counts)
        word_ends = np.cumsum(np.diff(text_bounds)[numbers])
        token_ends = ends[places] + np.repeat(word_ends - text_bounds[numbers + 1], counts)
        stops = bounds[np.cumsum([len(some) for some in by_text], dtype=np.int64)]
        lengths = np.diff(stops, prepend=0)
        # A text's last token stands for any spaces after it too.
        token_ends[stops[lengths > 0] - 1] = np.cumsum(list(map(len, texts)))[lengths > 0]
        return ids[places], lengths, token_ends

    def _learn(self, words: list[str]) -> None:
        if len(self._known[0]) > _MOST_KEPT_TOKENS:
            self._forget()
        if new := list(set(words).difference(self._numbers)):
            ids, lengths, ends = self._encode(new)
            _, _, token_bounds, text_bounds = self._known
            more = (
                ids,
                text_bounds[-1] + ends,
                token_bounds[-1] + np.cumsum(lengths),
                text_bounds[-1] + np.cumsum(list(map(len, new))),
            )
            self._known = [np.concatenate(pair) for pair in zip(self._known, more, strict=True)]
            self._numbers.update(zip(new, count(len(self._numbers))))

    def _forget(self) -> None:
        self._numbers: dict[str, int] = {}
        # The known words one after another: their ids, where those end, and each word's bounds in
        # the tokens and in the characters.
        nothing, start = np.zeros(0, np.int64), np.zeros(1, np.int64)
        self._known = [nothing.astype(np.uint32), nothing, start, start]
