"""Keeps a control token that was typed inside a message from acting as one.

Before rendering, a mark is put inside each ("<" MARK "|im_end|>"), so that the search for turns
passes over it. Afterwards the marks come out again, and the template's own control tokens are
disguised instead. A copy of the tokenizer that knows only the disguises then reads the typed ones
as ordinary text.
"""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from datamodules.text.chat.formats.chat import BadChat
from datamodules.text.chat.templates.grammar import REPLY_MARKER, Grammar
from datamodules.text.encoder import BatchEncoder, encode_with_offsets

# Unicode sets this character aside for programs' internal use, as it does the disguises' plane.
MARK = "\ufdd0"
_FIRST_DISGUISE = 0x100000
MARKS = re.compile(r"\ufdd0|\\ufdd0")  # The second is how JSON and repr write the first.
_ENDS_GENERATION = re.compile(r"end.?of.?(text|turn|sentence)|\beo[mst](_id)?\b", re.I)

Span = tuple[int, int]


def disguise(token: str, token_id: int) -> str:
    """As long as the token, so that offsets hold."""
    return chr(_FIRST_DISGUISE + token_id % 0xFFF0) + token[1:]


class ControlTokens:
    """The strings that open or close a turn in one template.

    Other added tokens, such as `<think>` or the user's own `<answer>`, stay tokens anywhere.
    """

    def __init__(self, tokenizer: Any, grammar: Grammar, source: str) -> None:
        endings = (grammar.after_text, grammar.after_call)
        sought = [grammar.after_user.header, grammar.after_result.header, grammar.user_header]
        sought += [stop for ending in endings for stop in (ending.last, *ending.earlier)]
        strings = {s for text in sought for s in grammar.marker.findall(text) or text.split()[-1:]}
        named = {token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)}
        self._disguises = {}
        for token_id, token in tokenizer.added_tokens_decoder.items():
            text = token.content
            is_listed = token.special and (text in source or _ENDS_GENERATION.search(text))
            if text in strings or text in named or text in grammar.frame_markers or is_listed:
                self._disguises[text] = disguise(text, token_id)
        strings = {s for s in (*strings, *self._disguises) if len(s.strip()) > 1}
        strings = {s for s in strings if not REPLY_MARKER.search(s)}
        self._disguises = {text: new for text, new in self._disguises.items() if text in strings}
        self.tokens = list(self._disguises)
        self.pattern, self._tokens = _any_of(strings), _any_of(self.tokens)

    def mark(self, value: Any) -> Any:
        """A copy of messages or tools with a mark inside each control string."""
        if isinstance(value, str):
            if MARKS.search(value) or any(new in value for new in self._disguises.values()):
                raise BadChat("it holds both a control token and a reserved Unicode character")
            return self.pattern.sub(lambda found: f"{found[0][0]}{MARK}{found[0][1:]}", value)
        if isinstance(value, dict):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        return [self.mark(item) for item in value] if isinstance(value, list) else value

    def disguised(self, marked: str) -> str | None:
        """What to tokenise in place of a marked text; None if the true text will do."""
        twin = MARKS.sub("", self._tokens.sub(lambda found: self._disguises[found[0]], marked))
        return twin if self._tokens.search(twin) else None


class DisguisedEncoder:
    """Encodes disguised text: disguises become control tokens, and their spellings do not."""

    def __init__(self, encoder: BatchEncoder, tokens: Sequence[str]) -> None:
        self._encoder, self._tokens = encoder, set(tokens)

    def encode_with_ends(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        backend, true_ids = self._backend
        ids, lengths, ends = encode_with_offsets(backend, texts)
        return true_ids[ids], lengths, ends

    @cached_property
    def _backend(self) -> tuple[Any, np.ndarray]:
        from tokenizers import Tokenizer

        rules = self._encoder.rules
        names = {
            token["content"]: disguise(token["content"], token["id"])
            for token in rules["added_tokens"]
            if token["content"] in self._tokens
        }
        added = [
            t | {"content": names.get(t["content"], t["content"])} for t in rules["added_tokens"]
        ]
        # The vocabulary itself must not be able to spell them either.
        model = dict(rules["model"])
        if model["type"] == "Unigram":
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        elif model["type"] == "BPE":
            model["merges"] = [pair for pair in model["merges"] if "".join(pair) not in names]
        backend = Tokenizer.from_str(json.dumps(rules | {"added_tokens": added, "model": model}))
        new_ids = np.array([backend.token_to_id(token["content"]) for token in added])
        true_ids = np.arange(max(backend.get_vocab().values()) + 1)
        true_ids[new_ids] = [token["id"] for token in added]
        return backend, true_ids


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")
