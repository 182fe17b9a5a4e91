"""Tokenises clean chunks, turns their spans into loss flags, and applies `max_length`."""

import math
from typing import Literal, NamedTuple

import numpy as np

from datamodules.text.chat.cleaning import FACTS, CleanChunk
from datamodules.text.chat.store import ROW
from datamodules.text.chat.templates.control_tokens import DisguisedEncoder
from datamodules.text.encoder import BatchEncoder

Overlong = Literal["truncate", "drop"]

TOO_LONG = "too long"
# Of a longer text, the tokens that are not used are estimated and not counted.
_LONG_TEXT = 1 << 18
_GENEROUS_CHARACTERS_PER_TOKEN = 8
_COUNTED_CHARACTERS, _SPARE_TOKENS = 1 << 16, 256


class TokenChunk(NamedTuple):
    """The tokens of a chunk's rows one after another, a `ROW` for each, and why some have none."""

    ids: np.ndarray
    has_loss: np.ndarray
    table: np.ndarray
    problems: dict[int, tuple[str, str]]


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
    """`keeps_replies_whole` cuts a long chat after the last reply that fits, if one does."""

    def __init__(
        self,
        encoder: BatchEncoder,
        control_tokens: list[str],
        max_length: int,
        overlong: Overlong,
        keeps_replies_whole: bool = True,
    ) -> None:
        self._encoder, self._disguised_encoder = encoder, DisguisedEncoder(encoder, control_tokens)
        self._max_length, self._overlong = max_length, overlong
        self._keeps_replies_whole = keeps_replies_whole

    def __call__(self, chunk: CleanChunk) -> TokenChunk:
        table = np.zeros(len(chunk.texts), ROW)
        for name, column in zip(FACTS, chunk.facts.T, strict=True):
            table[name] = column
        if chunk.removed:
            texts = list(chunk.removed.values())
            _, counts = self._encoder.encode([text[:_LONG_TEXT] for text in texts])
            scales = [max(1, len(text) / _LONG_TEXT) for text in texts]
            table["removed_tokens"][list(chunk.removed)] = counts * scales
        unread = self._shorten_long_texts(chunk)
        ids, has_loss = self._cut(chunk, table, *self._tokenise(chunk))
        for row, (characters, with_loss) in unread.items():
            tokens_per_character = table["full_length"][row] / len(chunk.texts[row])
            table["full_length"][row] += math.ceil(characters * tokens_per_character)
            table["cut_tokens"][row] += math.ceil(with_loss * tokens_per_character)
        what = "it is longer than" if self._overlong == "drop" else "its prompt fills"
        too_long = TOO_LONG, f"{what} max_length={self._max_length}"
        problems = dict.fromkeys(np.flatnonzero(table["length"] == 0).tolist(), too_long)
        return TokenChunk(
            ids.astype(self._encoder.dtype), has_loss, table, problems | chunk.problems
        )

    def _shorten_long_texts(self, chunk: CleanChunk) -> dict[int, tuple[int, int]]:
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

    def _tokenise(self, chunk: CleanChunk) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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
        self,
        chunk: CleanChunk,
        table: np.ndarray,
        ids: np.ndarray,
        has_loss: np.ndarray,
        lengths: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fills in the table's counts, and returns the tokens that stay."""
        starts = np.cumsum(lengths) - lengths
        has_loss[starts[lengths > 0]] = False  # Nothing predicts a first token.
        kept = np.minimum(lengths, self._max_length)
        if self._overlong == "drop":
            kept[lengths > self._max_length] = 0
        elif self._keeps_replies_whole:
            for row in np.flatnonzero(lengths > self._max_length).tolist():
                flags = has_loss[starts[row] :][: self._max_length + 1]
                kept[row] = self._fitting_length(chunk, row, flags)
        for row in chunk.pictures:
            if 0 < kept[row] < lengths[row]:
                kept[row] = self._keep_pictures_whole(chunk, row, kept[row])
        counts = _run_sums(has_loss, _interleave(kept, lengths - kept))
        # A chat's first sample stands for it, so the others go if that does.
        is_orphan = counts[::2][np.arange(len(table)) - table["sample"]] == 0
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

    def _fitting_length(self, chunk: CleanChunk, row: int, has_loss: np.ndarray) -> int:
        """Where to cut a long chat. `has_loss` goes one token beyond `max_length`."""
        if row in chunk.tokenised:  # Its mask need not mark whole replies.
            return self._max_length
        if row in chunk.reply_ends:
            ends = self._token_ends(chunk, row).searchsorted(chunk.reply_ends[row]) + 1
        else:
            ends = np.flatnonzero(has_loss[:-1] & ~has_loss[1:]) + 1
        fitting = ends[ends <= self._max_length]
        return int(fitting[-1]) if len(fitting) else self._max_length

    def _keep_pictures_whole(self, chunk: CleanChunk, row: int, length: int) -> int:
        """Forgets the pictures that a cut at `length` would reach, and cuts before them."""
        ends, pictures = self._token_ends(chunk, row), chunk.pictures[row]
        while pictures and ends.searchsorted(pictures[-1][2]) >= length:
            length = min(length, int(ends.searchsorted(pictures.pop()[1], side="right")))
        return length

    def _token_ends(self, chunk: CleanChunk, row: int) -> np.ndarray:
        encoder = self._disguised_encoder if row in chunk.disguised else self._encoder
        return encoder.encode_with_ends([chunk.disguised.get(row, chunk.texts[row])])[2]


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
