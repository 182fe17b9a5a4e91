"""Cuts series into windows, and reads them. A window is known by its first step."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from datamodules.arrays.column import Column
from datamodules.arrays.scaler import Scaler
from datamodules.arrays.shard import Shard
from datamodules.arrays.source import CleanedArrays, Field
from datamodules.cache import Spans
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.loading.order import apportion
from datamodules.loading.rows import Rows
from datamodules.preparing.kind import Context
from datamodules.preparing.split import SplitRule
from datamodules.preparing.split_data import Selection, SplitData
from datamodules.tables.schema import Schema

_LONGEST_EVEN_STEP = 1.5  # Times the usual step. Months and days differ a little in length.
_MOST_BREAKS = 0.05  # With a larger share of uneven steps, as over weekends, they are the rule.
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


@dataclass(frozen=True)
class WindowShape:
    """The arguments of these names."""

    window: int
    horizon: int
    stride: int

    @property
    def length(self) -> int:
        return self.window + self.horizon


@dataclass(frozen=True)
class WindowedArrays(CleanedArrays):
    """A split's arrays, whose rows are steps. Steps are numbered through one series after another.

    Attributes:
        order: The row of each step, or None if each series lies in one piece.
        series_starts: The first step of each series.
    """

    shape: WindowShape
    order: np.ndarray | None
    series_starts: np.ndarray

    def in_windows(
        self, inputs: dict[str, Field], labels: Field | None, are_classes: bool
    ) -> tuple[dict[str, Field], Field | None]:
        """The fields that read whole windows, from those that read single steps."""

        def over(steps: Field, offset: int, length: int, keeps_axis: bool) -> Field:
            place: Any = {"offset": offset, "length": length, "order": self.order}
            return WindowField(
                steps.column, steps.dtype, steps=steps, keeps_axis=keeps_axis, **place
            )

        window, horizon = self.shape.window, self.shape.horizon
        x = {key: over(field, 0, window, True) for key, field in inputs.items()}
        return x, labels and over(labels, window, horizon, not are_classes)

    def rows_within(self, windows: Rows) -> Rows:
        """The rows that these windows hold as inputs or targets."""
        starts = windows.array()
        edges = np.zeros(len(self.arrays) + 1, np.int32)
        edges[starts] += 1
        edges[np.minimum(starts + self.shape.length, len(self.arrays))] -= 1
        steps = np.flatnonzero(np.cumsum(edges, out=edges))
        return Rows.of(steps if self.order is None else self.order[steps])


def rows_read_by(split: SplitData[Any]) -> Rows:
    """The rows of the arrays that a split's samples hold."""
    is_windowed = isinstance(split.data, WindowedArrays)
    return split.data.rows_within(split.rows) if is_windowed else split.rows


def keys_of(data: CleanedArrays, rows: np.ndarray) -> dict[str, Any]:
    """By column, the text of these rows' ids, or of these windows' series and last input time."""
    arrays, keys = data.arrays, {}
    schema = arrays.schema or Schema({})
    names = schema.ids
    if isinstance(data, WindowedArrays):
        steps = np.minimum(rows + data.shape.window, len(arrays)) - 1
        rows = steps if data.order is None else data.order[steps]
        names = [*schema.group, *schema.time]
        if arrays.groups and not schema.group:
            keys["series"] = arrays.groups.take_few(rows).reshape(-1).astype(str)
    return keys | {name: arrays.table.keys[name].take(rows) for name in names if arrays.table}


def cut_into_windows(
    name: str, split: SplitData[CleanedArrays], shape: WindowShape, context: Context
) -> SplitData[WindowedArrays]:
    """The windows that lie within one series and hold no dropped row or missing date.

    With `fill`, a row whose label is missing can still be an input.
    """
    arrays, report, exclusions = split.data.arrays, context.report, context.settings.exclusions
    excluded = list(split.find(exclusions)) if exclusions else []
    order, series_starts = _series(split.split_keys, len(arrays))
    follows_on, on_dates = np.ones(len(arrays), bool), None
    if arrays.times is not None and arrays.schema is not None:
        breaks, on_dates = _find_breaks(arrays.times, arrays.schema, order, series_starts)
        follows_on[breaks] = False
    if on_dates:
        report.note(f"{name}: {on_dates}")

    def steps_among(rows: Rows) -> np.ndarray:
        marks = np.zeros(len(arrays), bool)
        for chunk in rows.chunks():
            marks[chunk] = True
        return marks if order is None else marks[order]

    has_label = has_inputs = steps_among(split.rows)
    if split.rows_to_predict is not None:
        has_inputs = steps_among(split.rows_to_predict.without(np.array(excluded, np.int64)))
    lengths = np.diff(series_starts, append=len(arrays))
    since_start = np.arange(len(arrays)) - np.repeat(series_starts, lengths)
    until_end = np.repeat(lengths, lengths) - since_start
    on_stride = since_start % shape.stride == 0
    # To predict, a window needs no targets, and the last of a series is the one that matters most.
    can_predict = (on_stride | (until_end == shape.window)) & (until_end >= shape.window)
    can_predict &= _all_ahead(has_inputs, 0, shape.window)
    can_predict &= _all_ahead(follows_on, 1, shape.window - 1)
    fits = on_stride & (until_end >= shape.length) & _all_ahead(follows_on, 1, shape.length - 1)
    fills = context.metadata["features"]["fill"] is not None
    can_train = fits & _all_ahead(has_inputs if fills else has_label, 0, shape.window)
    can_train &= _all_ahead(has_label, shape.window, shape.horizon)
    has_targets = name != "predict" and not context.only_predicts and bool(split.data.labels)
    starts = np.flatnonzero(can_train if has_targets else can_predict)
    if not len(starts):
        raise DataError(
            f"No window fits in the {name} data: window={shape.window} and horizon={shape.horizon} "
            f"need that many steps in one series with no dropped row among them, and the longest "
            f"series has {lengths.max():,}. Shorten them, check group_by, or set fill. "
            f"{on_dates or ''}".rstrip()
        )
    if has_targets and (short := np.count_nonzero(lengths < shape.length)):
        report.note(f"{name}: {short:,} series are shorter than one window, and are not used.")
    if has_targets and (lost := np.count_nonzero(fits) - len(starts)):
        report.note(f"{name}: {lost:,} windows would hold a dropped row, and are not used.")
    labels = split.labels
    if labels is not None:
        labels = np.roll(labels if order is None else labels[order], -shape.window)
    return SplitData(
        WindowedArrays(arrays, split.data.labels, shape, order, series_starts),
        Rows.of(starts),
        split.names if order is None else Selection(split.names, order),
        labels,
        fingerprint=split.fingerprint,
        carve=partial(_split_by_time, shape, series_starts),
        rows_to_predict=Rows.of(np.flatnonzero(can_predict)),
    )


def _series(keys: np.ndarray | None, count: int) -> tuple[np.ndarray | None, np.ndarray]:
    """The order that brings each group's rows together, and where each group then starts."""
    if keys is None:
        return None, np.zeros(1, np.int64)
    starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
    _, firsts, series = np.unique(keys[starts], return_index=True, return_inverse=True)
    if len(firsts) == len(starts):
        return None, starts
    first_rows = np.repeat(starts[firsts][series], np.diff(starts, append=count))
    order = np.argsort(first_rows, kind="stable")
    return order, np.flatnonzero(np.diff(first_rows[order], prepend=-1))


def _all_ahead(marks: np.ndarray, offset: int, count: int) -> np.ndarray:
    """For each step, whether the `count` steps from `offset` ahead of it are all marked."""
    if not count:
        return np.ones(len(marks), bool)
    result = np.zeros(len(marks), bool)
    gaps_before = np.r_[0, np.cumsum(~marks)][offset:]
    if len(gaps_before) > count:
        result[: len(gaps_before) - count] = gaps_before[count:] == gaps_before[:-count]
    return result


def _split_by_time(
    shape: WindowShape, series_starts: np.ndarray, whole: SplitData[Any], rule: SplitRule
) -> tuple[SplitData[Any], SplitData[Any]]:
    """Hold out the last windows of each series or, in cross-validation, one stretch of each."""
    starts = whole.rows.array()
    series = series_starts.searchsorted(starts, side="right") - 1
    sizes = np.bincount(series)
    firsts = np.cumsum(sizes) - sizes
    if rule.num_folds is None:
        begins, ends = sizes - apportion(sizes, rule.count(len(starts))), sizes
    else:
        fold = rule.fold or 0
        begins, ends = (sizes * edge // rule.num_folds for edge in (fold, fold + 1))
    places = np.arange(len(starts)) - firsts[series]
    is_held_out = (places >= begins[series]) & (places < ends[series])
    # No training window holds a validation target, whether as a target or as an input.
    first_held_out = starts.take(firsts + begins, mode="clip")[series]
    last_held_out = starts.take(firsts + ends - 1, mode="clip")[series]
    is_before = starts + shape.horizon <= first_held_out
    is_after = starts >= last_held_out + shape.length
    is_trained = is_before | is_after | (begins == ends)[series]
    plain = replace(whole, carve=None)
    return plain.only(starts[is_trained]), plain.only(starts[is_held_out])


def _find_breaks(
    times: Column, schema: Schema, order: np.ndarray | None, series_starts: np.ndarray
) -> tuple[np.ndarray, str | None]:
    """The steps that come after missing dates or repeat one, and what the summary should say.

    Raises `DataError` if the rows are out of order.

    Args:
        times: Each row's date, in each way that it can be read.
        order: The row of each step, unless they are the same.
    """

    def describe(step: int) -> str:
        return times.describe_row(int(step if order is None else order[step]))

    # Dates are read with the day or the month first, whichever makes the better series.
    readings = times.span(0, len(times)).reshape(len(times), -1).T
    values = min(readings if order is None else readings[:, order], key=_count_faults)
    name = some(schema.time, 6)
    no_breaks = np.empty(0, np.int64)
    dated = np.flatnonzero(~np.isnan(values))
    if 2 * len(dated) < len(values):
        return no_breaks, f"The dates in {name} cannot be read, so their order is not checked."
    is_within_series = np.diff(series_starts.searchsorted(dated, side="right")) == 0
    steps = dated[1:][is_within_series]
    # Rows without a date share the time between their neighbours.
    lengths = (np.diff(values[dated]) / np.diff(dated))[is_within_series]
    if not len(steps):
        return no_breaks, None
    fault, faulty = "goes back in time", steps[lengths < 0]
    if not len(faulty) and np.mean(lengths == 0) >= 0.5:
        if set(schema.time) <= set(schema.inputs):  # Features such as the month date it roughly.
            return no_breaks, None
        fault, faulty = "repeats its dates", steps[lengths == 0]
    if len(faulty):
        raise DataError(
            f"{name} {fault} at {describe(faulty[0])}. Sort the rows from the "
            f"oldest to the newest, and pass group_by if there are several series. If several "
            "columns give the time, list them in time_column. time_column=[] checks nothing."
        )
    uneven = steps[(lengths == 0) | (lengths > _LONGEST_EVEN_STEP * np.median(lengths))]
    if not len(uneven):
        return no_breaks, None
    found = f"{name} skips or repeats dates at {len(uneven):,} rows, first {describe(uneven[0])}."
    if len(uneven) > max(_MOST_BREAKS * len(steps), 1):
        return no_breaks, f"{found} That is taken to be the series' rhythm, and windows span them."
    return uneven, f"{found} No window spans them, unless you pass time_column=[]."


def _count_faults(values: np.ndarray) -> tuple[int, int, int]:
    """The better reading has more dates, then fewer steps back, then fewer long steps."""
    lengths = np.diff(values)
    forward = lengths[lengths > 0]
    usual = np.median(forward) if len(forward) else 0
    long_steps = forward > _LONGEST_EVEN_STEP * usual
    return int(np.isnan(values).sum()), int((lengths < 0).sum()), int(long_steps.sum())
