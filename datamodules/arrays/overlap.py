"""Tells whether the rows are overlapping windows of a series, which a random split would leak."""

import math
from collections.abc import Sequence

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.shard import address

_SAMPLED_PAIRS = 16
_LARGEST_SAMPLED_ROW_BYTES = 1 << 20
_FEW_VALUES = 4  # With no more than these, as in one-hot rows, a shifted match proves nothing.
_MOST_TRIED_SHIFTS = 8


def window_gap(inputs: Sequence[Column], labels: Column | None) -> int:
    """How many rows must lie between two that share no value. It is 0 if rows do not overlap."""
    gap = max(map(_overlap, inputs))
    if not gap or labels is None:
        return gap
    # Labels are taken to be the steps that follow each window, unless they lie further ahead.
    lead = max(gap + 1, *(_lead(column, labels) for column in inputs))
    return lead + _overlap(labels)


def _overlap(column: Column) -> int:
    """How many of the following rows share a value with a row."""
    by_strides = max(_overlap_in_memory(shard.array) for shard in column.shards)
    return by_strides or _overlap_in_values(column)


def _overlap_in_memory(array: np.ndarray) -> int:
    """As `sliding_window_view` and `unfold` make it: a step along a row leads into another row."""
    row_stride, most = abs(array.strides[0]), 0
    for size, stride in zip(array.shape[1:], map(abs, array.strides[1:]), strict=True):
        if row_stride and stride:
            # Going so many rows down reaches the same address as going so many places along.
            distance = math.lcm(row_stride, stride)
            rows, places = distance // row_stride, distance // stride
            most = max(most, rows * min((size - 1) // places, (len(array) - 1) // rows))
    return most


def _overlap_in_values(column: Column) -> int:
    """Windows that were copied or saved: each row is the one before it, shifted along an axis."""
    if len(column) <= _SAMPLED_PAIRS or column.row_bytes > _LARGEST_SAMPLED_ROW_BYTES:
        return 0
    if column.dtype.kind not in "iufc":
        return 0
    rows = np.linspace(0, len(column) - 2, _SAMPLED_PAIRS).astype(np.int64)
    pairs = np.nan_to_num(np.stack([column.take_few(rows), column.take_few(rows + 1)]))
    for axis in range(2, pairs.ndim):
        steps = np.moveaxis(pairs, axis, 2).reshape(2, len(rows), pairs.shape[axis], -1)
        # Columns of lags run from the newest step to the oldest.
        if shift := _shift(*steps) or _shift(*steps[:, :, ::-1]):
            return (steps.shape[2] - 1) // shift
    return 0


def _shift(windows: np.ndarray, following: np.ndarray) -> int:
    """The steps by which the following windows have moved on, or 0. Some may start a new series."""
    least = 0.75 * len(windows)
    starts_here = (windows[:, 1:] == following[:, :1]).all(2).sum(0) >= least
    for shift in (1 + np.flatnonzero(starts_here)[:_MOST_TRIED_SHIFTS]).tolist():
        shared = windows[:, shift:]
        matches = (shared == following[:, :-shift]).all((1, 2))
        # Rows that are constant, or that are mere copies, match at any shift.
        matches &= (windows != following).any((1, 2))
        varies = len({window.tobytes() for window in shared[matches]}) > _FEW_VALUES
        if matches.sum() >= least and varies and len(np.unique(shared)) > _FEW_VALUES:
            return shift
    return 0


def _lead(inputs: Column, labels: Column) -> int:
    """By how many rows the labels are ahead of the windows, if both are views of one series."""
    x, y = inputs.shards[0].array, labels.shards[0].array
    if x.strides[0] <= 0 or x.strides[0] != y.strides[0] or not np.may_share_memory(x, y):
        return 0
    lead = (address(y) - address(x)) // x.strides[0]
    return lead if lead < len(x) // 2 else 0  # Any further is another column of the series.
