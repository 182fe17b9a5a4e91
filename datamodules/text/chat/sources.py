"""Reads batches of chats or pairs from a store, padded or packed."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from datamodules.cache import Spans, ranges
from datamodules.cache.read_ahead import neighbourhoods
from datamodules.loading.source import FILLER, Step, TokenSource
from datamodules.text.batches import packed_batch, padded_batch, with_loss_divisor
from datamodules.text.chat.store import ChatStore, PairStore


class ChatSource(TokenSource):
    """One chat a row, padded. Row numbers are the store's."""

    def __init__(self, store: ChatStore, pad_id: int, max_length: int) -> None:
        self.store, self.pad_id = store, pad_id
        self.row_bytes = 3 * 8 * max_length
        if store.pictures:
            self.row_bytes += store.pictures.layout["picture_bytes"]
            self.thread_safe = store.pictures.layout["cached"]
            self.work = "native" if store.pictures.layout["cached"] else "python"

    def read(self, step: Step) -> dict[str, Any]:
        batch = self._batch(step.rows)
        if self.store.pictures:
            numbers = [self.store.pictures_of(self._chats_of(row)) for row in step.rows[:, None]]
            batch = self.store.pictures.add_to(batch, numbers)
        return with_loss_divisor(batch, step.loss_divisor)

    def spans(self, rows: np.ndarray) -> list[Spans]:
        """Where in the cache these chats lie. Their pictures come first, as the larger part."""
        store = self.store
        pictures = store.pictures.spans(store.pictures_of(rows)) if store.pictures else []
        return [*pictures, *store.spans(rows)]

    def pictures(self, rows: np.ndarray) -> Iterator[list[np.ndarray]]:
        if self.store.pictures:
            for chat in self._chats_of(rows):
                yield self.store.pictures.first_few(self.store.pictures_of(chat[None]))

    def loss_tokens(self, rows: np.ndarray) -> np.ndarray:
        return self.store.table["loss_tokens"][rows]

    def padded_lengths(self, rows: np.ndarray) -> np.ndarray | None:
        return self.store.table["length"][rows]

    def _chats_of(self, rows: np.ndarray) -> np.ndarray:
        """The store's rows that these rows of a batch hold."""
        return rows[rows != FILLER]

    def _batch(self, rows: np.ndarray) -> dict[str, Any]:
        is_real = rows != FILLER
        lengths = np.zeros(len(rows), np.int64)
        ids, has_loss, lengths[is_real] = self.store.read(rows[is_real])
        return padded_batch(ids, has_loss, lengths, self.pad_id)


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
        # The chats of a row must also lie together in a remote cache, and have their pictures at
        # the same places if the model needs that. The longest of those then comes first.
        near = neighbourhoods(super().spans, chats)
        layouts = store.pictures.packing_layouts(store, chats) if store.pictures else None
        sets = groups * (near.max(initial=0) + 1) + near
        sets = sets if layouts is None else sets * (layouts.max() + 1) + layouts
        order, num_rows = np.argsort(sets, kind="stable"), 0
        for members in np.split(order, np.flatnonzero(np.diff(sets[order])) + 1):
            rows[members] = num_rows + best_fit(lengths[members], max_length)
            num_rows = rows[members].max() + 1
        # Best fit leaves rows sorted by their longest chat. Follow the file's order instead.
        _, first_chats = np.unique(rows, return_index=True)
        rows = np.argsort(np.argsort(first_chats))[rows]
        order = np.argsort(rows, kind="stable") if layouts is None else np.lexsort((-lengths, rows))
        self._chats = chats[order]
        self._counts = np.bincount(rows)
        self._starts = np.cumsum(self._counts) - self._counts
        self._loss_tokens = np.bincount(rows, store.table["loss_tokens"][chats]).astype(np.int64)
        self.groups = groups[np.sort(first_chats)]
        self.fill = lengths.sum(dtype=np.int64) / (len(self._counts) * max_length)

    def _batch(self, rows: np.ndarray) -> dict[str, Any]:
        counts = np.where(rows == FILLER, 0, self._counts[rows])
        return packed_batch(*self.store.read(self._chats_of(rows)), counts, self.pad_id)

    def spans(self, rows: np.ndarray) -> list[Spans]:
        firsts = self._chats[self._starts[rows]]  # They tell which shard a row belongs to.
        return [*super().spans(firsts), *super().spans(self._chats_of(rows))]

    def _chats_of(self, rows: np.ndarray) -> np.ndarray:
        rows = rows[rows != FILLER]
        return self._chats[ranges(self._starts[rows], self._counts[rows])]

    def padded_lengths(self, rows: np.ndarray) -> None:
        return None

    def loss_tokens(self, rows: np.ndarray) -> np.ndarray:
        return self._loss_tokens[rows]


class PairSource(ChatSource):
    """The chosen chats and then the rejected ones, a row each or packed into a single row."""

    store: PairStore

    def __init__(self, store: PairStore, pad_id: int, max_length: int, packing: bool) -> None:
        super().__init__(store, pad_id, 2 * max_length)
        self.packing = packing

    def _batch(self, rows: np.ndarray) -> dict[str, Any]:
        ids, has_loss, real_lengths = self.store.read_chats(rows[rows != FILLER])
        # Each chat of a filler pair is one token without loss, so that it keeps its place.
        is_real = np.tile(rows != FILLER, 2)
        lengths = np.ones(len(is_real), np.int64)
        lengths[is_real] = real_lengths
        if not is_real.all():
            places = (np.cumsum(lengths * is_real))[~is_real]
            ids = np.insert(ids.astype(np.int64), places, self.pad_id)
            has_loss = np.insert(has_loss, places, False)
        if self.packing:
            return packed_batch(ids, has_loss, lengths, [len(lengths)], self.pad_id)
        return padded_batch(ids, has_loss, lengths, self.pad_id)

    def loss_tokens(self, rows: np.ndarray) -> np.ndarray:
        """A preference loss has one term for each pair, however long its replies are."""
        return np.ones(len(rows), np.int64)

    def padded_lengths(self, rows: np.ndarray) -> np.ndarray | None:
        # Sorting saves nothing in a packed row, and would give one rank all the long pairs.
        return None if self.packing else self.store.table["lengths"][rows].max(1)


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each sequence, longest first. No length may be 0 or above `capacity`.

    Sequences of one length are placed together, and rows with the same room are filled together,
    so the Python work grows with the capacity and not with the number of sequences.

        lengths [5, 2, 3, 4, 1], capacity 6  ->  rows [0, 1, 2, 1, 0]
    """
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    rows = np.empty(len(lengths), np.int64)
    # The rows that are not full, in groups, by the room left in them and then the newest first.
    open_rows: list[tuple[int, int, np.ndarray]] = []
    num_rows, ages = 0, count(0, -1)
    for waiting in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        while len(waiting):
            length = int(lengths[waiting[0]])
            at = bisect_left(open_rows, (length,))
            room, _, group = open_rows.pop(at) if at < len(open_rows) else (capacity, 0, None)
            per_row = min(room // length, len(waiting))
            wanted = len(waiting) // per_row
            if group is None:
                group, num_rows = np.arange(num_rows, num_rows + wanted), num_rows + wanted
            chosen = group[:wanted]
            placed = len(chosen) * per_row
            rows[waiting[:placed]], waiting = np.repeat(chosen, per_row), waiting[placed:]
            for left, some in ((room, group[wanted:]), (room - per_row * length, chosen)):
                if left and len(some):
                    insort(open_rows, (left, next(ages), some))
    return rows
