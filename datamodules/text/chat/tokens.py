"""Tokenises rendered chats, turns their spans into loss flags, and applies `max_length`."""

import math
from itertools import chain
from typing import Any, Literal

import numpy as np
from xxhash import xxh3_64_intdigest

from datamodules.loading.hashing import hash_numbers
from datamodules.text.chat.formats.chat import TokenisedChat
from datamodules.text.chat.store import CHAT_ROW, PAIR_ROW, PICTURES, SKETCHES
from datamodules.text.chat.templates.control_tokens import DisguisedEncoder
from datamodules.text.chat.templates.formatter import REMARK_BITS, Formatted
from datamodules.text.encoder import BatchEncoder
from datamodules.text.minhash import CHAT_BINS, sketch_texts
from datamodules.text.store import IDS, LOSS, Block, Problem

Overlong = Literal["truncate", "drop"]
# What a chat says, apart from any template: its first user turn, its prompts and its replies.
# It decides which chats stay on one side of the split.
Gist = tuple[str, str, str]
NO_GIST = "", "", ""

_FACTS = ("number", "identity", "opening", "remarks", "variant", "part")
_NO_TEXT = Formatted("", [], "", (), None)
# Of a longer text, the tokens that are not used are estimated and not counted.
_LONG_TEXT = 1 << 18
_GENEROUS_CHARACTERS_PER_TOKEN = 8
_COUNTED_CHARACTERS, _SPARE_TOKENS = 1 << 16, 256
_SUMMED_IN_A_PAIR = ("length", "full_length", "loss_tokens", "cut_tokens", "removed_tokens")


class Rendered:
    """Collects the samples of a chunk of chats, as columns. A dropped one has an empty text.

    Args:
        splits: For each record of the chunk, its split.
        notes_reply_ends: Whether prompts have loss too, so that the spans do not show replies.

    Attributes:
        record: The place in the chunk of the record that rows are being added for.
        texts: What the template gave.
        removed: By row, reply text that the template left out.
        disguised: By row, what to tokenise in place of the text.
        tokenised: By row, the tokens that it came with. Its text is empty.
        reply_ends: By row, where its replies end, if that is noted.
        pictures: By row, the number of each picture, and where its tokens start and end.
        problems: By row, why it is dropped.
        prompts: A hash of each pair's prompt.
    """

    def __init__(self, splits: list[str], notes_reply_ends: bool) -> None:
        self.splits, self._notes_reply_ends = splits, notes_reply_ends
        self.record = 0
        self.texts: list[str] = []
        self.removed: dict[int, str] = {}
        self.disguised: dict[int, str] = {}
        self.tokenised: dict[int, TokenisedChat] = {}
        self.reply_ends: dict[int, list[int]] = {}
        self.pictures: dict[int, list[tuple[int, int, int]]] = {}
        self.problems: dict[int, Problem] = {}
        self.prompts: list[int] = []
        self._facts: list[tuple[int, ...]] = []
        self._spans: list[list[tuple[int, int]]] = []
        self._sketched: list[str] = []

    def add(self, samples: list[Formatted], gist: Gist, variant: int = 0) -> int:
        """Adds a row for each sample of one chat, and returns the hash of them all."""
        identity, opening = 0, xxh3_64_intdigest(gist[0].encode())
        for sample in samples:
            seed = identity + sum(map(sum, sample.spans))
            for picture, _ in sample.pictures:
                seed = 31 * seed + picture.identity
            identity = xxh3_64_intdigest(sample.text.encode(), seed % 2**64)
        for part, sample in enumerate(samples):
            row, remarks = len(self.texts), sample.remarks
            if sample.removed:
                self.removed[row] = sample.removed.encode(errors="replace").decode()
            if sample.disguised:
                self.disguised[row] = sample.disguised
            if sample.pictures:
                self.pictures[row] = [(p.number, at.start, at.end) for p, at in sample.pictures]
            if self._notes_reply_ends:
                self.reply_ends[row] = [reply.end for reply in sample.replies]
            bits = sum(REMARK_BITS[remark] for remark in set(remarks)) if remarks else 0
            facts = self.record, identity, opening, bits, variant, part
            self._append(facts, sample, NO_GIST if part else gist)
        return identity

    def add_tokenised(self, chat: TokenisedChat) -> None:
        ids, has_loss = self.tokenised[len(self.texts)] = chat
        identity = xxh3_64_intdigest(ids.tobytes() + has_loss.tobytes())
        first_prompt = ids[: has_loss.argmax()]
        opening = xxh3_64_intdigest(first_prompt.tobytes()) if len(first_prompt) else identity
        prompts, replies = (str(ids[chosen].tolist()) for chosen in (~has_loss, has_loss))
        self._append((self.record, identity, opening, 0, 0, 0), _NO_TEXT, ("", prompts, replies))

    def add_problem(self, problem: Problem) -> None:
        self.problems[len(self.texts)] = problem
        self._append((self.record, xxh3_64_intdigest(b""), 0, 0, 0, 0), _NO_TEXT, NO_GIST)

    def finish(self, account: Any) -> None:
        """Turns the lists into arrays, which are cheap to send from a worker to the tokenizer."""
        self.account = account
        facts = np.array(self._facts, np.uint64).reshape(-1, len(_FACTS))
        self.table = np.zeros(len(facts), CHAT_ROW)  # It still lacks its counts of tokens.
        for name, column in zip(_FACTS, facts.T, strict=True):
            self.table[name] = column
        self.span_counts = np.fromiter(map(len, self._spans), np.int64)
        bounds = chain.from_iterable(chain.from_iterable(self._spans))
        self.spans = np.fromiter(bounds, np.int64).reshape(-1, 2)
        # Those of a row's prompts and of its replies lie side by side.
        self.sketches = sketch_texts(self._sketched).reshape(-1, 2 * CHAT_BINS)
        self._facts, self._spans, self._sketched = [], [], []

    def _append(self, facts: tuple[int, ...], sample: Formatted, gist: Gist) -> None:
        self._facts.append(facts)
        self._spans.append(sample.spans)
        self._sketched += gist[1:] if self.splits[self.record] == "train" else ("", "")
        self.texts.append(sample.text)


def loss_flags(
    texts: list[str], spans: np.ndarray, span_counts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """Flags each token that overlaps a span, such as one that joins a header's "\\n" to a reply's.

    Args:
        texts: The texts.
        spans: Character ranges, each within its own text.
        span_counts: How many of them each text has.
        ends: Where each token ends, counted through all the texts.
    """
    sizes = np.fromiter(map(len, texts), np.int64, len(texts))
    spans = spans + np.repeat(np.cumsum(sizes) - sizes, span_counts)[:, None]
    first = np.searchsorted(ends, spans[:, 0], side="right")
    stop = np.searchsorted(ends, spans[:, 1], side="left") + 1
    bounds = np.maximum.accumulate(_interleave(first, stop)).clip(max=len(ends))
    return _every_other(np.diff(bounds, prepend=0, append=len(ends)))


class ChatTokeniser:
    """It cuts a long chat after the last reply that fits, if one does."""

    def __init__(
        self, encoder: BatchEncoder, control_tokens: list[str], max_length: int, overlong: Overlong
    ) -> None:
        self._encoder, self._disguised_encoder = encoder, DisguisedEncoder(encoder, control_tokens)
        self._max_length, self._overlong = max_length, overlong

    def __call__(self, chunk: Rendered) -> Block:
        table = chunk.table
        if chunk.removed:
            texts = list(chunk.removed.values())
            _, counts = self._encoder.encode([text[:_LONG_TEXT] for text in texts])
            scales = [max(1, len(text) / _LONG_TEXT) for text in texts]
            table["removed_tokens"][list(chunk.removed)] = counts * scales
        unread = self._shorten_long_texts(chunk)
        ids, has_loss = self._cut(chunk, *self._tokenise(chunk))
        for row, (characters, with_loss) in unread.items():
            tokens_per_character = table["full_length"][row] / len(chunk.texts[row])
            table["full_length"][row] += math.ceil(characters * tokens_per_character)
            table["cut_tokens"][row] += math.ceil(with_loss * tokens_per_character)
        what = "it is longer than" if self._overlong == "drop" else "its prompt fills"
        too_long = "too long", f"{what} max_length={self._max_length}"
        problems = dict.fromkeys(np.flatnonzero(table["length"] == 0).tolist(), too_long)
        shown = (some for row, some in chunk.pictures.items() if table["pictures"][row])
        arrays = {
            IDS: ids.astype(self._encoder.dtype, copy=False),
            LOSS: has_loss,
            PICTURES: np.array([number for some in shown for number, _, _ in some], np.int64),
            SKETCHES: chunk.sketches,
        }
        return Block(table, arrays, problems | chunk.problems, chunk.account)

    def _shorten_long_texts(self, chunk: Rendered) -> dict[int, tuple[int, int]]:
        """Tokenising megabytes that `max_length` will cut would take seconds, and gigabytes.

        Returns:
            By row, the characters that were cut off, and how many of them had loss.
        """
        unread = {}
        longest = max(_LONG_TEXT, _GENEROUS_CHARACTERS_PER_TOKEN * self._max_length)
        for row, text in enumerate(chunk.texts):
            if len(text) > longest and (size := self._enough_of(text)) < len(text):
                first = chunk.span_counts[:row].sum()
                spans = chunk.spans[first : first + chunk.span_counts[row]]
                unread[row] = len(text) - size, int(np.diff(spans.clip(min=size)).sum())
                spans[:] = spans.clip(max=size)
                chunk.texts[row] = text[:size]
                if row in chunk.disguised:
                    chunk.disguised[row] = chunk.disguised[row][:size]
        return unread

    def _enough_of(self, text: str) -> int:
        """How many characters give more than `max_length` tokens, with a wide margin."""
        size = tokens = 0
        while size < len(text) and tokens < 1.1 * self._max_length + _SPARE_TOKENS:
            ids, _ = self._encoder.encode([text[size : size + _COUNTED_CHARACTERS]])
            size, tokens = size + _COUNTED_CHARACTERS, tokens + len(ids)
        return size

    def _tokenise(self, chunk: Rendered) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if not chunk.disguised and not chunk.tokenised:
            ids, lengths, ends = self._encoder.encode_with_ends(chunk.texts)
            return ids, loss_flags(chunk.texts, chunk.spans, chunk.span_counts, ends), lengths
        # Each group holds ids, their loss flags, and the row that each belongs to.
        groups = [(*chat, np.full(len(chat.ids), row)) for row, chat in chunk.tokenised.items()]
        rows = np.arange(len(chunk.texts))
        is_disguised = np.isin(rows, list(chunk.disguised))
        encoders = (self._encoder, ~is_disguised), (self._disguised_encoder, is_disguised)
        for encoder, chosen in encoders:
            # Each encoder gets its own rows, and empty texts in place of the others.
            texts = [
                chunk.disguised.get(row, text) if chosen[row] else ""
                for row, text in enumerate(chunk.texts)
            ]
            if any(texts):
                ids, lengths, ends = encoder.encode_with_ends(texts)
                spans = chunk.spans[np.repeat(chosen, chunk.span_counts)]
                has_loss = loss_flags(texts, spans, np.where(chosen, chunk.span_counts, 0), ends)
                groups.append((ids, has_loss, np.repeat(rows, lengths)))
        ids, has_loss, owners = map(np.concatenate, zip(*groups, strict=True))
        order = np.argsort(owners, kind="stable")
        return ids[order], has_loss[order], np.bincount(owners, minlength=len(rows))

    def _cut(
        self, chunk: Rendered, ids: np.ndarray, has_loss: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fills in the table's counts, and returns the tokens that stay."""
        table, starts = chunk.table, np.cumsum(lengths) - lengths
        has_loss[starts[lengths > 0]] = False  # Nothing predicts a first token.
        kept = np.minimum(lengths, self._max_length)
        if self._overlong == "drop":
            kept[lengths > self._max_length] = 0
        else:
            for row in np.flatnonzero(lengths > self._max_length).tolist():
                flags = has_loss[starts[row] :][: self._max_length + 1]
                kept[row] = self._fitting_length(chunk, row, flags)
        for row in chunk.pictures:
            if 0 < kept[row] < lengths[row]:
                kept[row] = self._keep_pictures_whole(chunk, row, kept[row])
        counts = _run_sums(has_loss, _interleave(kept, lengths - kept))
        # A chat's first sample stands for it, so the others go if that does.
        is_orphan = counts[::2][np.arange(len(table)) - table["part"]] == 0
        counts[1::2][is_orphan] += counts[::2][is_orphan]
        counts[::2][is_orphan] = 0
        table["loss_tokens"], table["cut_tokens"] = counts[::2], counts[1::2]
        kept[table["loss_tokens"] == 0] = 0
        table["length"], table["full_length"] = kept, lengths
        for row, pictures in chunk.pictures.items():
            table["pictures"][row] = len(pictures) if kept[row] else 0
        if kept.sum() == len(ids):
            return ids, has_loss
        stays = ~_every_other(_interleave(kept, lengths - kept))
        return ids[stays], has_loss[stays]

    def _fitting_length(self, chunk: Rendered, row: int, has_loss: np.ndarray) -> int:
        """Where to cut a long chat. `has_loss` goes one token beyond `max_length`."""
        if row in chunk.tokenised:  # Its mask need not mark whole replies.
            return self._max_length
        if row in chunk.reply_ends:
            ends = self._token_ends(chunk, row).searchsorted(chunk.reply_ends[row]) + 1
        else:
            ends = np.flatnonzero(has_loss[:-1] & ~has_loss[1:]) + 1
        fitting = ends[ends <= self._max_length]
        return int(fitting[-1]) if len(fitting) else self._max_length

    def _keep_pictures_whole(self, chunk: Rendered, row: int, length: int) -> int:
        """Forgets the pictures that a cut at `length` would reach, and cuts before them."""
        ends, pictures = self._token_ends(chunk, row), chunk.pictures[row]
        while pictures and ends.searchsorted(pictures[-1][2]) >= length:
            length = min(length, int(ends.searchsorted(pictures.pop()[1], side="right")))
        return length

    def _token_ends(self, chunk: Rendered, row: int) -> np.ndarray:
        encoder = self._disguised_encoder if row in chunk.disguised else self._encoder
        return encoder.encode_with_ends([chunk.disguised.get(row, chunk.texts[row])])[2]


def as_pairs(sides: Block, chunk: Rendered) -> Block:
    """Joins the chosen chat and the rejected one, which follow each other, into one row."""
    chats, ids = sides.table, sides.arrays[IDS]
    chosen, rejected = chats[::2], chats[1::2]
    table = np.zeros(len(chosen), PAIR_ROW)
    table[list(CHAT_ROW.fields or ())] = chosen
    for name in _SUMMED_IN_A_PAIR:
        table[name] += rejected[name]
    table["remarks"] |= rejected["remarks"]
    table["identity"] = hash_numbers(0, chosen["identity"]) + rejected["identity"]
    table["reversed_identity"] = hash_numbers(0, rejected["identity"]) + chosen["identity"]
    table["prompt"] = np.array(chunk.prompts, np.uint64)
    table["lengths"] = chats["length"].reshape(-1, 2)
    table["reply_lengths"] = (chats["loss_tokens"] + chats["cut_tokens"]).reshape(-1, 2)

    problems, ends = {}, np.cumsum(table["length"], dtype=np.int64)
    may_be_equal = np.array(chunk.splits) == "predict"  # Those pairs need no replies.
    for pair in np.flatnonzero((chosen["length"] == rejected["length"]) & ~may_be_equal).tolist():
        if np.array_equal(*ids[ends[pair] - table["length"][pair] : ends[pair]].reshape(2, -1)):
            if chosen["identity"][pair] == rejected["identity"][pair]:
                problems[pair] = "equal replies", "the template gives both replies the same text"
            else:
                problems[pair] = "too long", "its replies differ only after max_length"
    problems |= {row // 2: why for row, why in sorted(sides.problems.items(), reverse=True)}

    arrays = sides.arrays | {SKETCHES: chunk.sketches[::2]}
    if problems:
        stays = np.repeat(~np.isin(np.arange(len(table)), list(problems)), table["length"])
        arrays |= {name: arrays[name][stays] for name in (IDS, LOSS)}
    for pair, (kind, _) in problems.items():
        table["cut_tokens"][pair] += table["loss_tokens"][pair] * (kind == "too long")
        table["length"][pair] = table["loss_tokens"][pair] = table["lengths"][pair] = 0
    return Block(table, arrays, problems, sides.account)


def _interleave(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.stack([first, second], axis=1).ravel()


def _every_other(runs: np.ndarray) -> np.ndarray:
    """Runs [2, 1, 1] give [False, False, True, False]."""
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


def _run_sums(flags: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """How many flags are set in each of consecutive runs, which may be empty."""
    sums = np.zeros(len(runs), np.int64)
    sums[runs > 0] = np.add.reduceat(flags, (np.cumsum(runs) - runs)[runs > 0], dtype=np.int64)
    return sums
