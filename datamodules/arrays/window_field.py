"""Reads windows from the steps of a series. No window is stored."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from datamodules.arrays.column import Column
from datamodules.arrays.scaler import Scaler
from datamodules.arrays.shard import Shard
from datamodules.arrays.source import Field
from datamodules.cache import Spans
from datamodules.loading.rows import Rows

# A series up to this size is normalised once, so that reading a window is a plain copy.
MOST_FINISHED_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class WindowField(Field):
    """`length` steps of a column, from `offset` steps after each window's first.

    Attributes:
        steps: Reads and finishes single steps.
        order: The row of each step, if that is not the step's own number.
        keeps_axis: False gives a single step without an axis for time.
    """

    steps: Field
    offset: int
    length: int
    order: np.ndarray | None
    keeps_axis: bool = True

    @property
    def row_bytes(self) -> int:
        return self.length * self.steps.row_bytes

    @property
    def can_be_resident(self) -> bool:
        return False

    def spans(self, rows: np.ndarray) -> list[Spans]:
        # Windows overlap, so each counts only up to the next.
        counts = np.diff(rows, append=rows[-1] + self.length).clip(max=self.length)
        firsts = rows + self.offset - np.cumsum(counts) + counts
        steps = np.repeat(firsts, counts) + np.arange(counts.sum())
        return self.column.spans(steps if self.order is None else self.order[steps])

    def read(self, rows: np.ndarray) -> Tensor:
        firsts = rows + self.offset
        if self._is_small:
            return torch.from_numpy(self._finished_windows.take(firsts))
        if self._one_pass_scaler is not None:
            series = self.column.shards[0].checked(firsts, self.length)
            return self._one_pass_scaler.finish_windows(series, firsts, self.length)
        steps = (firsts[:, None] + np.arange(self.length)).reshape(-1)
        values = self.steps.read(steps if self.order is None else self.order[steps])
        return values.unflatten(0, (len(rows), self.length))

    def finish(self, values: Tensor) -> Tensor:
        if not self._is_small and self._one_pass_scaler is None:
            values = self.steps.finish(values.flatten(0, 1)).unflatten(0, values.shape[:2])
        return values if self.keeps_axis else values[:, 0]

    def __getstate__(self) -> dict[str, object]:
        # A view of an array in memory would be pickled as a copy of every window.
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    @cached_property
    def _is_small(self) -> bool:
        return len(self.column) * self.steps.row_bytes <= MOST_FINISHED_BYTES

    @cached_property
    def _finished_windows(self) -> Column:
        chunks = Rows(len(self.column)).chunks(self.column.block_rows)
        in_order = (steps if self.order is None else self.order[steps] for steps in chunks)
        series = np.concatenate(
            [self.steps.finish(self.steps.read(rows)).numpy() for rows in in_order]
        )
        windows = np.moveaxis(sliding_window_view(series, self.length, axis=0), -1, 1)
        return Column([Shard(windows, self.column.name)])

    @cached_property
    def _one_pass_scaler(self) -> Scaler | None:
        """The scaler that takes plain rows of floats from the series straight into the batch."""
        series, width = self.column.shards[0].array, self.column.row_shape
        is_one_run = (
            len(self.column.shards) == 1 and self.order is None and series.flags.c_contiguous
        )
        is_plain = len(width) == 1 and series.dtype in (np.float32, np.float64)
        if not (is_one_run and is_plain and self.steps.dtype == np.float32):
            return None
        return self.steps.scaler or Scaler(np.zeros(width), np.ones(width))
