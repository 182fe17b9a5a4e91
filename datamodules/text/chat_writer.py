"""Tokenises clean chunks, turns their spans into loss flags, and appends them to the cache."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash

from datamodules.text.chat_store import KEPT, ROW
from datamodules.text.cleaning import CleanChunk
from datamodules.text.control_tokens import DisguisedEncoder
from datamodules.text.encoder import BatchEncoder

Overlong = Literal["truncate", "drop"]

TOO_LONG = "too long"
_MOST_REASONS = 2000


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
    bounds = np.maximum.accumulate(np.stack([first, stop], axis=1).ravel()).clip(max=len(ends))
    runs = np.diff(bounds, prepend=0, append=len(ends))
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


class ChatWriter:
    """Writes the files of one split, a chunk at a time."""

    def __init__(
        self,
        stem: Path,
        encoders: tuple[BatchEncoder, DisguisedEncoder],
        max_length: int,
        overlong: Overlong,
        closing: ExitStack,
    ) -> None:
        self._stem, (self._encoder, self._disguised_encoder) = stem, encoders
        self._max_length, self._overlong = max_length, overlong
        self._files = [
            closing.enter_context(stem.with_suffix(suffix).open("wb"))
            for suffix in (".ids", ".loss", ".rows")
        ]
        self._num_tokens = 0
        self._problems: dict[tuple[str, str], int] = {}
        self._identities: list[np.ndarray] = [np.empty((3, 0), np.uint64)]

    def write(self, chunk: CleanChunk, origin: int) -> None:
        if not chunk.texts:
            return
        table = np.zeros(len(chunk.texts), ROW)
        for at, name in enumerate(("number", "identity", "opening", "remarks", None, "variant")):
            if name:
                table[name] = chunk.facts[:, at]
        table["origin"], table["problem"] = origin, KEPT
        for row, problem in chunk.problems.items():
            table["problem"][row] = self._problem(*problem)
        if chunk.removed:
            _, counts = self._encoder.encode(list(chunk.removed.values()))
            table["removed_tokens"][list(chunk.removed)] = counts
        ids, has_loss = self._cut(table, *self._tokenise(chunk))
        table["start"] = self._num_tokens + np.cumsum(table["length"]) - table["length"]
        self._num_tokens += len(ids)
        for file, array in zip(self._files, (ids, has_loss, table), strict=True):
            file.write(array.data)
        self._identities.append(np.stack([table["identity"], table["variant"], table["length"] > 0]))

    def finish(self) -> dict[str, Any]:
        """Finds the duplicates, and returns the split's details for the manifest."""
        identities, variants, kept = np.concatenate(self._identities, axis=1)
        self._identities.clear()
        # Originals come first, so that a variant never displaces one.
        rows = np.flatnonzero(kept)
        rows = rows[np.argsort(variants[rows] > 0, kind="stable")]
        _, firsts, groups = np.unique(identities[rows], return_index=True, return_inverse=True)
        first_copies = np.arange(len(identities))
        first_copies[rows] = rows[firsts][groups]
        np.save(self._stem.with_suffix(".copies.npy"), first_copies)
        return {
            "rows": len(identities),
            "tokens": self._num_tokens,
            "content": xxhash.xxh3_64_hexdigest(identities.tobytes(), self._num_tokens),
            "problems": list(self._problems),
        }

    def _tokenise(self, chunk: CleanChunk) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        span_counts = chunk.facts[:, 4].astype(np.int64)
        if not chunk.disguised:
            ids, lengths, ends = self._encoder.encode_with_ends(chunk.texts)
            return ids, loss_flags(chunk.texts, chunk.spans, span_counts, ends), lengths
        is_disguised = np.isin(np.arange(len(chunk.texts)), list(chunk.disguised))
        groups = []
        for encoder, chosen in ((self._encoder, ~is_disguised), (self._disguised_encoder, is_disguised)):
            texts = [chunk.disguised.get(i, text) if chosen[i] else "" for i, text in enumerate(chunk.texts)]
            ids, lengths, ends = encoder.encode_with_ends(texts)
            spans = chunk.spans[np.repeat(chosen, span_counts)]
            groups.append((ids, loss_flags(texts, spans, span_counts * chosen, ends), lengths))
        ids, has_loss, _ = map(np.concatenate, zip(*groups, strict=True))
        owners = np.concatenate([np.repeat(np.arange(len(group[2])), group[2]) for group in groups])
        order = np.argsort(owners, kind="stable")
        return ids[order], has_loss[order], groups[0][2] + groups[1][2]

    def _cut(
        self, table: np.ndarray, ids: np.ndarray, has_loss: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Applies `max_length`, fills in the table's counts, and returns the tokens that stay."""
        starts = np.cumsum(lengths) - lengths
        has_loss[starts[lengths > 0]] = False  # Nothing predicts a first token.
        kept = np.minimum(lengths, self._max_length)
        if self._overlong == "drop":
            kept[lengths > self._max_length] = 0
        counts = _run_sums(has_loss, np.stack([kept, lengths - kept], axis=1).ravel())
        table["loss_tokens"], table["cut_tokens"] = counts[::2], counts[1::2]
        kept[table["loss_tokens"] == 0] = 0
        table["length"], table["full_length"] = kept, lengths
        if (too_long := (kept == 0) & (table["problem"] == KEPT)).any():
            what = "it is longer than" if self._overlong == "drop" else "its prompt fills"
            table["problem"][too_long] = self._problem(TOO_LONG, f"{what} max_length={self._max_length}")
        if kept.sum() < len(ids):
            runs = np.stack([kept, lengths - kept], axis=1).ravel()
            stays = np.repeat(np.arange(len(runs)) % 2 == 0, runs)
            ids, has_loss = ids[stays], has_loss[stays]
        return ids.astype(self._encoder.dtype, copy=False), has_loss

    def _problem(self, kind: str, reason: str) -> int:
        if (kind, reason) not in self._problems and len(self._problems) >= _MOST_REASONS:
            reason = "too many different reasons to keep each"
        return self._problems.setdefault((kind, reason), len(self._problems))


def _run_sums(flags: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """How many flags are set in each of consecutive runs, which may be empty."""
    sums = np.zeros(len(runs), np.int64)
    sums[runs > 0] = np.add.reduceat(flags, (np.cumsum(runs) - runs)[runs > 0], dtype=np.int64)
    return sums
