"""Reads batches of pairs from a store."""

from typing import Any

import numpy as np

from datamodules.loading.source import FILLER, Step, TokenSource
from datamodules.text.batches import packed_batch, padded_batch, with_loss_divisor
from datamodules.text.preference.store import PairStore


class PairSource(TokenSource):
    """The chosen chats and then the rejected ones, a row each or packed into a single row."""

    def __init__(self, store: PairStore, pad_id: int, max_length: int, packing: bool) -> None:
        self.store, self.pad_id, self.packing = store, pad_id, packing
        self.row_bytes = 2 * 3 * 8 * max_length

    def read(self, step: Step) -> dict[str, Any]:
        ids, has_loss, real_lengths = self.store.read_chats(step.rows[step.rows != FILLER])
        # Each chat of a filler pair is one token without loss, so that it keeps its place.
        is_real = np.tile(step.rows != FILLER, 2)
        lengths = np.ones(len(is_real), np.int64)
        lengths[is_real] = real_lengths
        if not is_real.all():
            places = (np.cumsum(lengths * is_real))[~is_real]
            ids = np.insert(ids.astype(np.int64), places, self.pad_id)
            has_loss = np.insert(has_loss, places, False)
        if self.packing:
            batch = packed_batch(ids, has_loss, lengths, [len(lengths)], self.pad_id)
        else:
            batch = padded_batch(ids, has_loss, lengths, self.pad_id)
        return with_loss_divisor(batch, step.loss_divisor)

    def loss_tokens(self, rows: np.ndarray) -> np.ndarray:
        """A preference loss has one term for each pair, however long its replies are."""
        return np.ones(len(rows), np.int64)

    def padded_lengths(self, rows: np.ndarray) -> np.ndarray | None:
        # Sorting saves nothing in a packed row, and would give one rank all the long pairs.
        return None if self.packing else self.store.pairs["lengths"][rows].max(1)
