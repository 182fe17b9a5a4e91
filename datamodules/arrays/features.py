"""What happens to the inputs: their type, cleaning, filling and normalisation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.arrays.cleaning import largest_in
from datamodules.arrays.column import Column
from datamodules.arrays.inputs import for_key
from datamodules.arrays.scaler import Scaler
from datamodules.arrays.source import Field, default_dtype
from datamodules.arrays.split_arrays import CATEGORIES, ONLY, SplitArrays
from datamodules.arrays.statistics import Fill, Method, Summary, guess_feature_axis
from datamodules.cache import Cache
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.loading.rows import Rows
from datamodules.preparing.kind import Context
from datamodules.preparing.report import Report

_SAMPLED_ROWS = 64
_HUGE = 1e30
_LARGEST_TO_SQUARE = 1e140


@dataclass(frozen=True)
class Features:
    """The arguments of these names. Some may be a dict by key.

    Attributes:
        floats: The keys that hold floats in the training data. Other splits follow it, whatever
            type they were saved in.
    """

    normalize: Any
    fill: Fill | None
    feature_axis: Any
    out_dtype: Any
    channels_first: bool | None
    floats: Sequence[str]

    def state_guesses(
        self, arrays: SplitArrays, augments_images: bool, is_restored: bool, report: Report
    ) -> None:
        for key, column in arrays.inputs.items():
            if key == CATEGORIES:
                continue
            of_key, shape = f" of {key!r}" if key else "", column.row_shape
            dtype = self.field(key, column, None, False).dtype
            is_narrowed = dtype.kind in "fc" and dtype.itemsize < column.dtype.itemsize
            if is_narrowed and self._setting(self.out_dtype, key, column) is None:
                taken = f"{dtype}, from {column.dtype}"
                report.ledger.note_choice(f"the type{of_key or ' of x'}", taken, "out_dtype")
            is_scaled = self.method(key, column) or self.fills(key, column)
            if self.normalize and not isinstance(self.normalize, Mapping) and not is_scaled:
                report.note(f"{key!r} holds whole numbers, so it is not normalised. See normalize.")
            matters = is_scaled or self.channels_first or augments_images
            if matters and len(shape) > 1 and self._setting(self.feature_axis, key, column) is None:
                axis = self.axis(key, column)
                taken = "none, as for grey images" if axis is None else str(axis + 1)
                report.ledger.note_choice(f"the feature axis{of_key}", taken, "feature_axis")
                if len(shape) > 2 and shape[0] == shape[-1] > 1 and not is_restored:
                    raise DataError(
                        f"{column.name} has rows of shape {shape}, so axis 1 or axis {len(shape)} "
                        "could hold the channels. Pass feature_axis to say which."
                    )

    def method(self, key: str, column: Column) -> Method | None:
        method = self._setting(self.normalize, key, column)
        if method and column.dtype.kind == "c":
            raise DataError(f"normalize needs real numbers, but {column.name} is complex.")
        return method

    def fills(self, key: str, column: Column) -> bool:
        is_measurement = key == ONLY or key in self.floats
        return self.fill is not None and is_measurement and column.dtype.kind != "c"

    def axis(self, key: str, column: Column) -> int | None:
        axis, ndim = self._setting(self.feature_axis, key, column), len(column.row_shape) + 1
        if axis is None or ndim == 1:
            return guess_feature_axis(column.row_shape, column.dtype)
        if not -ndim < axis < ndim or axis == 0:
            raise DataError(
                f"feature_axis must be from 1 to {ndim - 1} for {column.name}, not {axis}. "
                "Axis 0 is that of the rows."
            )
        return axis % ndim - 1

    def field(self, key: str, column: Column, scaler: Scaler | None, mixed: bool) -> Field:
        """`mixed` rows are blended, so they are floats in every split."""
        needs_floats = scaler is not None or mixed
        asked = self._setting(self.out_dtype, key, column)
        dtype = (
            np.dtype(np.float32) if needs_floats or key in self.floats else default_dtype(column)
        )
        dtype = dtype if asked is None else np.dtype(asked)
        if needs_floats and dtype.kind != "f":
            raise DataError(f"Normalised, filled or mixed data cannot have out_dtype {dtype}.")
        at_end = len(column.row_shape) > 1 and self.axis(key, column) == len(column.row_shape) - 1
        return Field(column, dtype, scaler, bool(self.channels_first) and at_end)

    def checked_dtype(self, key: str, column: Column, context: Context) -> np.dtype:
        """The type in which digits could be lost. Values are centred before they are narrowed."""
        needs_floats = context.settings.classes.mixes_labels or self.fills(key, column)
        dtype = self.field(key, column, None, needs_floats).dtype
        return np.dtype(np.float64) if self.method(key, column) else dtype

    def limit(self, key: str, column: Column) -> float:
        """The magnitude beyond which a value would reach the model as infinity."""
        dtype = self.field(key, column, None, False).dtype
        if not self.method(key, column):
            return largest_in(dtype)
        if column.dtype.kind == "f" and column.dtype.itemsize > 4:
            # Normalising brings in a feature that is huge throughout, but not a stray huge value.
            count = min(_SAMPLED_ROWS, column.block_rows)
            sizes = np.abs(column.take_few(np.linspace(0, len(column) - 1, count).astype(np.int64)))
            is_huge = (sizes > _HUGE) & (sizes < _LARGEST_TO_SQUARE)
            if dtype.itemsize > 4 or (is_huge.mean(0) > 0.5).any():
                return _LARGEST_TO_SQUARE
        return largest_in(np.dtype(np.float32))

    def measure(
        self, arrays: SplitArrays, rows: Rows, cache: Cache, report: Report
    ) -> dict[str, Any]:
        """The state of each input's scaler, and a table's medians, with notes on what was found."""
        states: dict[str, Any] = {}
        statistics: dict[str, Any] = {"scalers": states}
        for key, column in arrays.inputs.items():
            method, fill = self.method(key, column), self.fill if self.fills(key, column) else None
            needs_medians = arrays.table is not None and key == ONLY
            if method or fill is not None or needs_medians:
                axis, limit = self.axis(key, column), self.limit(key, column)
                needs_quantiles = method == "robust" or fill == "median"
                summary = Summary.measure(column, rows, axis, cache, limit, needs_quantiles)
            if needs_medians:
                statistics["medians"] = summary.scaler("robust").center.tolist()
            if method or fill is not None:
                states[key] = summary.scaler(method, fill).state()
            if method:
                _describe(summary, method, key, arrays.feature_names, report)
        return statistics

    def _setting(self, setting: Any, key: str, column: Column) -> Any:
        """One setting for a whole dict is meant for its measurements, not its ids or masks."""
        is_pixels = column.dtype == np.uint8 and len(column.row_shape) > 1
        applies = key == ONLY or isinstance(setting, Mapping) or key in self.floats or is_pixels
        return for_key(setting, key) if applies else None


def filling(scaler: Scaler | None, statistics: Mapping[str, Any], numbers: Column) -> Scaler:
    """The scaler for a table to predict on. Unless `fill` says otherwise, it fills in medians."""
    if scaler and scaler.fill is not None:
        return scaler
    scaler = scaler or Scaler(np.zeros(numbers.row_shape), np.ones(numbers.row_shape))
    limit = largest_in(np.dtype(np.float32)) * max(np.abs(scaler.scale).max(), 1)
    return Scaler(scaler.center, scaler.scale, statistics.get("medians", scaler.center), limit)


def _describe(summary: Summary, method: Method, key: str, names: list[str], report: Report) -> None:
    def listed(features: np.ndarray) -> str:
        shown = some([names[at] for at in features] if names else features.tolist())
        return f"{len(features):,} features ({shown})"

    title = f"normalize={method} ({key})" if key else f"normalize={method}"
    if len(constant := np.flatnonzero(summary.low == summary.high)):
        report.note(f"{title}: {listed(constant)} are constant.")
    if method == "minmax" and len(squashed := summary.squashed()):
        report.note(
            f"{title}: outliers squash 98% of the values of {listed(squashed)} into a tenth of the "
            "range. Use normalize='robust'."
        )
