"""Reads batches of token windows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from augment.kernels import buffers
from datamodules.arrays.read_ahead import ReadAhead
from datamodules.loading.source import Step, TokenSource
from datamodules.text.batches import NO_LOSS, packed_batch, with_loss_divisor
from datamodules.text.chat.store import ranges
from datamodules.text.pretraining.stream import TokenStream


class WindowSource(TokenSource):
    """Rows of `seq_len` tokens. `id_limit` is the size of the vocabulary, if it is known."""

    def __init__(
        self, stream: TokenStream, pad_id: int, id_limit: int | None, read_ahead: ReadAhead
    ) -> None:
        self.stream, self.pad_id, self.id_limit = stream, pad_id, id_limit
        self.read_ahead = read_ahead
        self.row_bytes = 3 * 8 * stream.seq_len

    def read(self, step: Step) -> dict[str, Any]:
        stream, rows = self.stream, np.maximum(step.rows, 0)
        ids, lengths = stream.windows.take(rows), stream.lengths(step.rows)
        stream.refuse_ids_beyond(self.id_limit, ids, rows * stream.seq_len)
        if stream.starts is None:
            return with_loss_divisor(self._plain(ids, lengths), step.loss_divisor)
        return with_loss_divisor(self._by_document(ids, lengths, step.rows), step.loss_divisor)

    def loss_tokens(self, rows: np.ndarray) -> np.ndarray:
        counts = self.stream.lengths(rows) - 1
        return counts if self.stream.starts is None else counts - self.stream.starts_inside(rows)[1]

    def look_ahead(self, steps: Iterator[Step]) -> Iterator[Step]:
        return self.read_ahead(steps)

    def _plain(self, ids: np.ndarray, lengths: np.ndarray) -> dict[str, Any]:
        input_ids, labels, mask = (buffers.empty(ids.shape, np.int64) for _ in range(3))
        input_ids[:] = ids
        labels[:], mask[:] = input_ids, 1
        for row in (lengths < ids.shape[1]).nonzero()[0]:
            length = lengths[row]
            input_ids[row, length:], labels[row, length:] = self.pad_id, NO_LOSS
            mask[row, max(length, 1) :] = 0  # A row that attends to nothing gives NaN.
        arrays = {"input_ids": input_ids, "labels": labels, "attention_mask": mask}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _by_document(
        self, ids: np.ndarray, lengths: np.ndarray, rows: np.ndarray
    ) -> dict[str, Any]:
        stream, width = self.stream, ids.shape[1]
        assert stream.starts is not None
        firsts, inside = stream.starts_inside(rows)
        begins = np.cumsum(lengths) - lengths
        cuts = stream.starts[ranges(firsts, inside)] + np.repeat(begins - rows * width, inside)
        bounds = np.sort(np.concatenate([begins[lengths > 0], cuts, [lengths.sum()]]))
        real = ids[np.arange(width) < lengths[:, None]]
        return packed_batch(real, None, np.diff(bounds), inside + (lengths > 0), self.pad_id, width)
