"""Reads batches of chats from a store, padded or packed."""

from abc import abstractmethod
from typing import Any

import numpy as np

from datamodules.loading.source import FILLER, Step, TokenSource
from datamodules.text.batches import packed_batch, padded_batch, with_loss_divisor
from datamodules.text.chat.packing import best_fit
from datamodules.text.chat.store import ChatStore, ranges


class ChatSource(TokenSource):
    def __init__(self, store: ChatStore, pad_id: int, max_length: int) -> None:
        self.store, self.pad_id = store, pad_id
        self.row_bytes = 3 * 8 * max_length

    @abstractmethod
    def _batch(self, rows: np.ndarray) -> dict[str, Any]: ...

    def read(self, step: Step) -> dict[str, Any]:
        return with_loss_divisor(self._batch(step.rows), step.loss_divisor)


class PaddedChats(ChatSource):
    """One chat a row. Row numbers are the store's."""

    def _batch(self, rows: np.ndarray) -> dict[str, Any]:
        ids, has_loss, real_lengths = self.store.read(rows[rows != FILLER])
        lengths = np.zeros(len(rows), np.int64)
        lengths[rows != FILLER] = real_lengths
        return padded_batch(ids, has_loss, lengths, self.pad_id)

    def loss_tokens(self, rows: np.ndarray) -> np.ndarray:
        return self.store.table["loss_tokens"][rows]

    def padded_lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.store.table["length"][rows]


class PackedChats(ChatSource):
    """Several chats a row. Rows are numbered from 0, and are the same in every epoch.

    Args:
        chats: The store's rows to pack, ascending.
        groups: For each chat, its group; a packed row holds chats of one group.

    Attributes:
        groups: The group of each packed row.
        fill: The share of the rows' capacity that holds tokens.
    """

    def __init__(
        self, store: ChatStore, pad_id: int, max_length: int, chats: np.ndarray, groups: np.ndarray
    ) -> None:
        super().__init__(store, pad_id, max_length)
        lengths = store.table["length"][chats]
        rows = np.full(len(chats), -1)
        for group in np.unique(groups):
            rows[groups == group] = rows.max() + 1 + best_fit(lengths[groups == group], max_length)
        # Best fit leaves rows sorted by their longest chat. Follow the file's order instead.
        _, first_chats = np.unique(rows, return_index=True)
        rows = np.argsort(np.argsort(first_chats))[rows]
        self._chats = chats[np.argsort(rows, kind="stable")]
        self._counts = np.bincount(rows)
        self._starts = np.cumsum(self._counts) - self._counts
        self._loss_tokens = np.bincount(rows, store.table["loss_tokens"][chats]).astype(np.int64)
        self.groups = groups[np.sort(first_chats)]
        self.fill = lengths.sum(dtype=np.int64) / (len(self._counts) * max_length)

    def _batch(self, rows: np.ndarray) -> dict[str, Any]:
        counts = np.where(rows == FILLER, 0, self._counts[rows])
        chats = self._chats[ranges(self._starts[rows], counts)]
        return packed_batch(*self.store.read(chats), counts, self.pad_id)

    def loss_tokens(self, rows: np.ndarray) -> np.ndarray:
        return self._loss_tokens[rows]
