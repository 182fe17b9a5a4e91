"""Tokenises batches of text into flat arrays, with the ids of the reference tokenizer."""

import json
import re
import threading
import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from itertools import chain, compress, count
from typing import Any

import msgspec
import numpy as np

from datamodules.cache import ranges
from datamodules.errors import DataError
from datamodules.text.tokenizer import backend_json, tokenizer_fingerprint

AWKWARD_TEXTS = (
    "Hello, wORLD!  It's 2,048.50 or  ½;\n\n1. they'LL\tsee\r\n  x=f(y)//z\n",
    " 你好，世界。 e\u0301 é \u00a0\u3000 😀👩‍👩‍👧 ٣ नमस्ते ",
)
CHECK_EVERY = 512
# Regular expression engines disagree on U+180E and on the newest scripts, so these are all checked.
RARE = re.compile("[\u180e\U00010000-\U0001efff\U0001fb00-\U0010ffff]")
FAST_FROM_CHARACTERS = 2_000_000  # Loading fastokens costs more than it saves on less.
DIGITS_THEN_WORDS = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?=\p{N})|\s+(?!\S)|\s+"
)

Encoded = tuple[np.ndarray, np.ndarray]
# All ids, the number that belong to each text, and where each token ends.
EncodedWithEnds = tuple[np.ndarray, np.ndarray, np.ndarray]
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
SPACE_TO_BAR = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_MOST_KEPT_TOKENS = 1 << 21
_LOCAL_NORMALIZERS = (None, "Precompiled", "NFC", "NFKC")
_SPACE_INSIDE = re.compile("[^▁\0]▁")


class BatchEncoder:
    """Text in, flat ids out. No special token is added, and nothing is cut or padded.

    fastokens does the work where it gives the reference's ids, which is checked on awkward text
    at the start and on a sample of every batch. Both libraries use all cores and release the GIL.

    `expected_characters` is about how much text will come, if that is known.
    """

    def __init__(self, tokenizer: Any, expected_characters: int = 0) -> None:
        self.tokenizer = tokenizer
        self.id_limit = max(len(tokenizer), max(tokenizer.added_tokens_decoder, default=0) + 1)
        self.dtype = np.dtype(np.uint16 if self.id_limit <= 2**16 else np.uint32)
        self._characters_seen, self._expected_characters = 0, expected_characters

    @cached_property
    def fingerprint(self) -> str:
        return tokenizer_fingerprint(self.tokenizer, self._saved)

    @cached_property
    def _saved(self) -> str | None:
        return backend_json(self.tokenizer)

    @cached_property
    def rules(self) -> dict[str, Any]:
        """The tokenizer.json without its post-processor, which trims offsets; {} if it has none."""
        unwanted = dict.fromkeys(("post_processor", "truncation", "padding"))
        return json.loads(self._saved) | unwanted if self._saved else {}

    @cached_property
    def reference(self) -> Any:
        """A private copy of the tokenizer's backend."""
        from tokenizers import Tokenizer

        return Tokenizer.from_str(json.dumps(self.rules))

    def expect(self, characters: int) -> None:
        """Gets ready for `encode_with_ends` on about so much text, while the caller reads it."""
        self._expected_characters = characters
        is_large = self.rules and characters >= FAST_FROM_CHARACTERS
        if is_large and self._widths is not None and word_pattern(self.rules) is None:
            self._loading_fast  # noqa: B018 (Asking for it starts it.)

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Returns all ids in one array, and the number that belong to each text."""
        self._characters_seen += sum(map(len, texts))
        size = max(self._characters_seen, self._expected_characters)
        is_worthwhile = self.rules and size >= FAST_FROM_CHARACTERS
        if is_worthwhile and (fast := self._fast) and (encoded := self._encode_fast(fast, texts)):
            return encoded
        return self._encode_by_reference(texts)

    def encode_with_ends(self, texts: Sequence[str]) -> EncodedWithEnds:
        """Also returns where each token ends, in characters from the start of the first text."""
        if not self.rules:
            raise DataError(
                f"{type(self.tokenizer).__name__} cannot tell where its tokens lie in the text, so "
                "replies cannot be masked for certain. Use the model's tokenizer.json version."
            )
        if self._words and (encoded := self._encode_by_words(self._words, texts)):
            return encoded
        if self._widths is None:
            return encode_with_offsets(self.reference, texts)
        ids, lengths = self.encode(texts)
        widths = self._widths.take(ids)
        bounds = np.concatenate([[0], np.cumsum(lengths)])
        ends = np.cumsum(widths, dtype=np.int64)
        measured = np.diff(np.concatenate([[0], ends])[bounds])
        unsure = measured != np.fromiter(map(len, texts), np.int64, len(texts))
        if self.rules["normalizer"] is not None:
            unsure |= [not unicodedata.is_normalized("NFC", text) for text in texts]
        if not unsure.any():
            return ids, lengths, ends
        # The tokenizer added, dropped or merged characters there, so ask it for offsets.
        exact = encode_with_offsets(self.reference, list(compress(texts, unsure)))
        if not np.array_equal(exact[1], lengths[unsure]):
            self._fast = None
            return encode_with_offsets(self.reference, texts)
        widths[np.repeat(unsure, lengths)] = np.diff(exact[2], prepend=0)
        return ids, lengths, np.cumsum(widths, dtype=np.int64)

    @cached_property
    def _words(self) -> "WordEncoder | None":
        if (pattern := word_pattern(self.rules)) is None:
            return None
        backend = self._backend
        if type(backend.post_processor).__name__ not in ("NoneType", "TemplateProcessing"):
            backend = self.reference  # Any other post-processor may trim the offsets.
        words = WordEncoder(pattern, partial(encode_with_offsets, backend))
        return words if self._encode_by_words(words, self._probes, check_every=1) else None

    @property
    def _backend(self) -> Any:
        """The tokenizer's own, unless a call has changed it. Copying a large one takes a second."""
        backend = self.tokenizer.backend_tokenizer
        is_changed = backend.truncation or backend.padding or backend.encode_special_tokens
        return self.reference if is_changed else backend

    def _encode_by_words(
        self, words: "WordEncoder", texts: Sequence[str], check_every: int = CHECK_EVERY
    ) -> EncodedWithEnds | None:
        ids, lengths, ends = words(texts)
        expected, _ = self._encode_by_reference(texts[::check_every])
        is_checked = np.arange(len(texts)) % check_every == 0
        if np.array_equal(ids[np.repeat(is_checked, lengths)], expected):
            return ids, lengths, ends
        self._words = None
        return None

    @property
    def _probes(self) -> list[str]:
        added = [token["content"] for token in self.rules["added_tokens"]]
        return [*AWKWARD_TEXTS, *(f"{token}a {token} b\n{token}\n{token}" for token in added)]

    @cached_property
    def _widths(self) -> np.ndarray | None:
        return token_widths(self.rules)

    def _encode_by_reference(self, texts: Sequence[str]) -> Encoded:
        if not self.rules:
            encoded = self.tokenizer(list(texts), add_special_tokens=False, verbose=False)
            return _flatten(encoded["input_ids"], self.dtype)
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return _flatten([encoding.ids for encoding in encodings], self.dtype)

    @cached_property
    def _loading_fast(self) -> Future[Any]:
        thread = ThreadPoolExecutor(1)
        loading = thread.submit(_load_fastokens, self.rules)
        thread.shutdown(wait=False)
        return loading

    @cached_property
    def _fast(self) -> Any:
        fast = self._loading_fast.result()
        return fast if fast and self._encode_fast(fast, self._probes, check_every=1) else None

    def _encode_fast(
        self, fast: Any, texts: Sequence[str], check_every: int = CHECK_EVERY
    ) -> Encoded | None:
        try:
            id_bytes, bound_bytes = fast.encode_batch_flat(list(texts))
        except (ValueError, RuntimeError):
            return None
        ids = np.frombuffer(id_bytes, np.uint32).astype(self.dtype)
        bounds = np.frombuffer(bound_bytes, np.uint64).astype(np.int64)

        def agrees(chosen: Sequence[int]) -> bool:
            expected, _ = self._encode_by_reference([texts[i] for i in chosen])
            found = [ids[bounds[i] : bounds[i + 1]] for i in chosen]
            return np.array_equal(np.concatenate([ids[:0], *found]), expected)

        if not agrees(range(0, len(texts), check_every)):
            self._fast = None
            return None
        rare = [i for i, text in enumerate(texts) if not text.isascii() and _is_rare(text)]
        return (ids, np.diff(bounds)) if not rare or agrees(rare) else None


def encode_with_offsets(backend: Any, texts: Sequence[str]) -> EncodedWithEnds:
    """`BatchEncoder.encode_with_ends`, more slowly, from a `tokenizers` backend's own offsets."""
    encodings = backend.encode_batch(list(texts), add_special_tokens=False)
    ids, lengths = _flatten([encoding.ids for encoding in encodings], np.dtype(np.uint32))
    ends = np.array([end for encoding in encodings for _, end in encoding.offsets], np.int64)
    sizes = np.fromiter(map(len, texts), np.int64, len(texts))
    ends += np.repeat(np.cumsum(sizes) - sizes, lengths)
    # A header token that swallows the spaces after it must not reach into the reply.
    greedy = [i for i, token in backend.get_added_tokens_decoder().items() if token.rstrip]
    joined = "".join(texts) if greedy else ""
    for at in np.flatnonzero(np.isin(ids, greedy)):
        start = ends[at - 1] if at else 0
        ends[at] = start + len(joined[start : ends[at]].rstrip())
    ends[np.cumsum(lengths)[lengths > 0] - 1] = np.cumsum(sizes)[lengths > 0]
    return ids, lengths, ends


def _is_rare(text: str) -> bool:
    # Only characters beyond U+FFFF take four bytes, and encoding is much faster than searching.
    may_be = "\u180e" in text or len(text.encode("utf-16-le")) > 2 * len(text)
    return may_be and RARE.search(text) is not None


def _flatten(id_lists: Sequence[Sequence[int]], dtype: np.dtype) -> Encoded:
    lengths = np.fromiter(map(len, id_lists), np.int64, len(id_lists))
    return np.fromiter(chain.from_iterable(id_lists), dtype, lengths.sum()), lengths


def _load_fastokens(rules: dict[str, Any]) -> Any:
    """None if it is missing, or cannot load these rules. It releases the GIL meanwhile."""
    try:
        from fastokens import Tokenizer

        rules = _with_merges_as_text(_with_one_regex(rules))
        return Tokenizer.from_json_str(msgspec.json.encode(rules).decode())
    except (ImportError, ValueError, RuntimeError):
        return None


def _with_merges_as_text(rules: dict[str, Any]) -> dict[str, Any]:
    """Writes each merge as "a b", which fastokens loads a third faster than a pair."""
    merges = list(map(" ".join, rules["model"].get("merges", ())))
    if not merges or "".join(merges).count(" ") != len(merges):  # A piece holds a space.
        return rules
    return rules | {"model": rules["model"] | {"merges": merges}}


def _with_one_regex(rules: dict[str, Any]) -> dict[str, Any]:
    """Joins "single digits, then GPT-2's words" into one pattern, which fastokens runs faster."""
    steps = (rules["pre_tokenizer"] or {}).get("pretokenizers", [])
    if len(steps) != 2 or steps[0] != {"type": "Digits", "individual_digits": True}:
        return rules
    words = steps[1]
    if words["type"] != "ByteLevel" or words["add_prefix_space"] or not words["use_regex"]:
        return rules
    pattern = {"Regex": DIGITS_THEN_WORDS}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    steps = [split, words | {"use_regex": False}]
    return rules | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def token_widths(rules: dict[str, Any]) -> np.ndarray | None:
    """For each id, the number of characters that begin in the token, which spares offsets.

    It is None for a tokenizer.json that routinely adds or removes text.
    """
    model, added = rules["model"], rules["added_tokens"]
    splitter = rules["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    is_byte_level = any(step.get("type") == "ByteLevel" for step in steps)
    if (
        model["type"] != "BPE"
        or not (is_byte_level or model.get("byte_fallback"))
        or rules["normalizer"] not in (None, {"type": "NFC"}, SPACE_TO_BAR)
        or any(
            step.get("add_prefix_space") or step.get("prepend_scheme") == "always" for step in steps
        )
        or any(token["lstrip"] or token["rstrip"] for token in added)
    ):
        return None
    vocabulary = model["vocab"]
    ids = np.fromiter(vocabulary.values(), np.int64, len(vocabulary))
    widths = np.zeros(max([ids.max(), *(token["id"] for token in added)]) + 1, np.int32)
    if is_byte_level:
        widths[ids] = _characters_begun(list(vocabulary))
    else:
        widths[ids] = [_piece_width(piece) for piece in vocabulary]
    for token in added:
        widths[token["id"]] = len(token["content"])
    return widths


def _piece_width(piece: str) -> int:
    byte = BYTE_TOKEN.fullmatch(piece)
    return int(not 0x80 <= int(byte[1], 16) < 0xC0) if byte else len(piece)


def _characters_begun(pieces: list[str]) -> np.ndarray:
    symbols = np.frombuffer("".join(pieces).encode("utf-32-le"), np.uint32)
    # The byte-level alphabet writes UTF-8's continuation bytes 0xA1 to 0xBF as themselves, and
    # 0x80 to 0xA0 and 0xAD as U+0122 to U+0143.
    continues = ((symbols >= 0xA1) & (symbols <= 0xBF)) | ((symbols >= 0x122) & (symbols <= 0x143))
    begun = np.concatenate([[0], np.cumsum(~continues)])
    return np.diff(begun[np.cumsum([0, *map(len, pieces)])])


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
    """Gives what `encode` would, and calls that only for new words. Threads may share it.

    The `tokenizers` library segments SentencePiece-style text at about a megabyte a second. No such
    token reaches from one word into the next, so a text's tokens are those of its words.
    """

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
        positions, bounds = ranges(firsts, counts), np.append(0, np.cumsum(counts))
        word_ends = np.cumsum(np.diff(text_bounds)[numbers])
        token_ends = ends[positions] + np.repeat(word_ends - text_bounds[numbers + 1], counts)
        stops = bounds[np.cumsum([len(some) for some in by_text], dtype=np.int64)]
        lengths = np.diff(stops, prepend=0)
        # A text's last token stands for any spaces after it too.
        token_ends[stops[lengths > 0] - 1] = np.cumsum(list(map(len, texts)))[lengths > 0]
        return ids[positions], lengths, token_ends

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
