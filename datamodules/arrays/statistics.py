"""Statistics for each feature or channel, from one pass over the training rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from importlib import import_module
from typing import Any, Literal

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.derived import Results, derive
from datamodules.arrays.scaler import NO_LIMIT, Scaler, for_kernel, within
from datamodules.cache import Cache
from datamodules.loading.hashing import Permutation
from datamodules.loading.rows import Rows
from datamodules.loading.threads import map_on_cores

Method = Literal["standard", "minmax", "robust"]
Fill = Literal["mean", "median"] | float

QUANTILES = (0.01, 0.25, 0.5, 0.75, 0.99)
_SAMPLED_VALUES = 1 << 22
_FEWEST_SAMPLED_ROWS = 256
_MOST_SAMPLED_VALUES = 1 << 25
_NARROWEST_ACCUMULATOR = 256
_MOST_UNCOMPILED_VALUES = 1 << 25
_SQUASHED_SHARE = 0.1
_SIGNAL_LENGTH_RATIO = 16


def guess_feature_axis(shape: Sequence[int], dtype: np.dtype) -> int | None:
    """The axis of a row along which features or channels lie. None if the row is one channel.

    (features,); (steps, features); (channels, samples) if samples are far more; a grey uint8 image;
    and an image or volume with its channels at either end.
    """
    if len(shape) < 2:
        return 0 if shape else None
    if len(shape) == 2:
        return None if dtype == np.uint8 else int(shape[1] <= _SIGNAL_LENGTH_RATIO * shape[0])
    square_first, square_last = shape[0] == shape[1], shape[-1] == shape[-2]
    at_end = shape[-1] < shape[0] if square_first == square_last else square_first
    if min(shape[0], shape[-1]) <= 4:
        at_end = shape[-1] < shape[0] and (shape[0] > 4 or square_first)
    return len(shape) - 1 if at_end else 0


@dataclass(frozen=True)
class Statistics:
    """Of each feature's values within the limit. Quantiles come from a sample of the rows."""

    axis: int | None
    row_shape: tuple[int, ...]
    limit: float
    mean: np.ndarray
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray
    quantiles: np.ndarray

    @classmethod
    def measure(
        cls,
        column: Column,
        rows: Rows,
        axis: int | None,
        cache: Cache,
        limit: float = NO_LIMIT,
        needs_quantiles: bool = True,
    ) -> "Statistics":
        """Unless it `needs_quantiles`, they come from a far smaller sample, which is quicker."""
        sampled = _SAMPLED_VALUES if needs_quantiles else _SAMPLED_VALUES // 16
        settings = {"rows": rows.digest(), "axis": axis, "limit": limit, "sampled": sampled}
        compute = partial(_measure, column, rows, axis, limit, sampled)
        found = derive(cache, "array-statistics", [column], settings, compute)["table"].checked()
        table = found.reshape(5 + len(QUANTILES), -1)
        return cls(axis, column.row_shape, limit, *table[1:5], table[5:])  # type: ignore[call-arg]

    def scaler(self, method: Method | None, fill: Fill | None = None) -> Scaler:
        _, first, median, third, _ = self.quantiles
        center, scale = {
            None: (np.zeros_like(median), np.ones_like(median)),
            "standard": (self.mean, self.std),
            "minmax": (self.low, self.high - self.low),
            "robust": (median, third - first),
        }[method]
        # A constant feature, or one whose middle half is, is only shifted.
        scale = np.where((scale > 0) & (self.high > self.low), scale, 1)
        fills = {"mean": self.mean, "median": median}.get(str(fill), fill)
        shape = [size if at == self.axis else 1 for at, size in enumerate(self.row_shape)]
        return Scaler(
            center.reshape(shape),
            scale.reshape(shape),
            None if fills is None else np.broadcast_to(fills, center.shape).reshape(shape),
            NO_LIMIT if fills is None else self.limit,
        )

    def squashed(self) -> np.ndarray:
        """The features of which min-max would press 98% of the values into a narrow band."""
        bulk = self.quantiles[-1] - self.quantiles[0]
        return np.flatnonzero((bulk > 0) & (bulk < _SQUASHED_SHARE * (self.high - self.low)))


def _measure(column: Column, rows: Rows, axis: int | None, limit: float, sampled: int) -> Results:
    shape, width = column.row_shape, math.prod(column.row_shape)
    # The size alone decides, so that the sums are rounded alike in every run.
    add_moments: Any = _add_moments
    if len(rows) * width > _MOST_UNCOMPILED_VALUES:
        add_moments = import_module("datamodules.arrays.kernels").add_moments
    features = 1 if axis is None else shape[axis]
    by_feature = (features, 1 if axis is None else math.prod(shape[axis + 1 :]))
    quantiles = _quantiles(column, rows, by_feature, limit, sampled)
    median = quantiles[len(QUANTILES) // 2]
    # Narrow rows are laid side by side, so that the loop over one of them is vectorised.
    abreast = -(-_NARROWEST_ACCUMULATOR // width)
    pivots = np.resize(np.repeat(median, by_feature[1]), abreast * width)

    def moments(chunk: np.ndarray) -> np.ndarray:
        values = for_kernel(column.take(chunk)).reshape(-1)
        totals = np.zeros((5, len(pivots)))
        totals[3], totals[4] = np.inf, -np.inf
        whole = len(values) - len(values) % len(pivots)
        for part in (values[:whole].reshape(-1, len(pivots)), values[whole:].reshape(1, -1)):
            if part.size:
                add_moments(part, pivots, limit, totals)
        return _combine(totals.reshape(5, -1, *by_feature), (1, 3))

    count, sums, squares, low, high = reduce(
        lambda *pair: _combine(np.stack(pair, 1), (1,)),
        map_on_cores(moments, rows.chunks(column.block_rows)),
    )
    offset = sums / np.maximum(count, 1)
    std = np.sqrt(np.maximum(squares / np.maximum(count, 1) - offset**2, 0))
    low, high = np.where(count > 0, low, 0), np.where(count > 0, high, 0)
    yield {"table": np.stack([count, median + offset, std, low, high, *quantiles])}


def _add_moments(rows: np.ndarray, pivots: np.ndarray, limit: float, totals: np.ndarray) -> None:
    """As `kernels.add_moments`, for data that is too small to repay loading it."""
    counts, sums, squares, lows, highs = totals[:, : rows.shape[1]]
    values = rows.astype(np.float64, copy=False)
    low, high = values.min(0), values.max(0)
    counts += len(values)
    if not ((low >= -limit) & (high <= limit)).all():
        is_finite = np.abs(values) <= limit
        counts -= (~is_finite).sum(0)
        low = values.min(0, initial=np.inf, where=is_finite)
        high = values.max(0, initial=-np.inf, where=is_finite)
        values = np.where(is_finite, values, pivots[: len(low)])
    distances = values - pivots[: len(low)]
    sums += distances.sum(0)
    squares += np.einsum("ij,ij->j", distances, distances)
    np.minimum(lows, low, out=lows)
    np.maximum(highs, high, out=highs)


def _combine(totals: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    parts = totals[:3].sum(axes), totals[3:4].min(axes), totals[4:].max(axes)
    return np.concatenate(parts)


def _quantiles(
    column: Column, rows: Rows, by_feature: tuple[int, int], limit: float, sampled: int
) -> np.ndarray:
    """Exact for data of up to `sampled` values, and otherwise from rows drawn at random."""
    width = math.prod(column.row_shape)
    fewest = max(1, min(_FEWEST_SAMPLED_ROWS, _MOST_SAMPLED_VALUES // width))
    count = min(len(rows), max(sampled // width, fewest))
    drawn = rows.take(np.sort(Permutation(0, len(rows))(np.arange(count))))
    sample = column.take(drawn).reshape(-1, *by_feature).swapaxes(0, 1)
    values: np.ndarray = sample.astype(np.result_type(sample.dtype, np.float32), order="C")
    values = values.reshape(by_feature[0], -1)
    finite = within(values, limit)
    values[~finite] = np.inf
    values.sort(axis=1)
    last = np.maximum(finite.sum(1) - 1, 0)
    places = np.multiply.outer(QUANTILES, last)
    below = places.astype(np.int64)
    lower, upper = (
        np.nan_to_num(values[np.arange(len(values)), at].astype(np.float64), posinf=0)
        for at in (below, np.minimum(below + 1, last))
    )
    return lower + (upper - lower) * (places - below)
