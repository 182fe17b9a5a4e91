"""What happens to the inputs: their type, filling, normalisation and categories."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.derived import derive_json
from datamodules.arrays.inputs import for_key
from datamodules.arrays.scaler import Scaler, largest_in
from datamodules.arrays.source import Field
from datamodules.arrays.split_arrays import CATEGORIES, ONLY, SplitArrays
from datamodules.arrays.statistics import Fill, Method, Statistics, guess_feature_axis
from datamodules.common.limits import MAX_CATEGORIES
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.loading.rows import Rows
from datamodules.preparing.kind import Context
from datamodules.tables.encoding import Encoding
from datamodules.tables.schema import category_key
from datamodules.targets.classes import notes_on_odd_classes

_SAMPLED_ROWS = 64
_HUGE = 1e30
_LARGEST_TO_SQUARE = 1e140
_RARE_COUNT, _RARE_SHARE = 5, 0.005
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Feature:
    """One array of the inputs, with the arguments of these names as they apply to it.

    Attributes:
        is_float: It holds floats in the training data. Other splits follow that, whatever type
            they were saved in.
    """

    column: Column
    normalize: Method | None
    fill: Fill | None
    feature_axis: int | None
    out_dtype: str | None
    channels_first: bool
    is_float: bool

    @property
    def axis(self) -> int | None:
        """The axis of a row along which the features or channels lie."""
        column, axis = self.column, self.feature_axis
        ndim = len(column.row_shape) + 1
        if axis is None or ndim == 1:
            return guess_feature_axis(column.row_shape, column.dtype)
        if not -ndim < axis < ndim or axis == 0:
            raise DataError(
                f"feature_axis must be from 1 to {ndim - 1} for {column.name}, not {axis}. "
                "Axis 0 is that of the rows."
            )
        return axis % ndim - 1

    def dtype(self, needs_floats: bool = False) -> np.dtype:
        """By default float32 for floats and int64 for whole numbers. Pixels keep their bytes."""
        stored = self.column.dtype
        if self.out_dtype is not None:
            dtype = np.dtype(self.out_dtype)
            if needs_floats and dtype.kind != "f":
                raise DataError(f"Normalised, filled or mixed data cannot have out_dtype {dtype}.")
            return dtype
        if needs_floats or self.is_float or stored.kind == "f":
            return _FLOAT32
        if stored.kind == "b" or (stored == np.uint8 and self.column.row_shape):
            return stored
        return np.dtype(np.complex64 if stored.kind == "c" else np.int64)

    def narrowest_dtype(self, is_mixed: bool) -> np.dtype:
        """The type in which digits could be lost. Values are centred before they are narrowed."""
        dtype = self.dtype(is_mixed or self.fill is not None)
        return np.dtype(np.float64) if self.normalize else dtype

    @property
    def limit(self) -> float:
        """The magnitude beyond which a value would reach the model as infinity."""
        column = self.column
        if not self.normalize:
            return largest_in(self.dtype())
        if column.dtype.kind == "f" and column.dtype.itemsize > 4:
            # Normalising brings in a feature that is huge throughout, but not a stray huge value.
            sizes = np.abs(column.take_few(column.spread_rows(_SAMPLED_ROWS)))
            is_huge = (sizes > _HUGE) & (sizes < _LARGEST_TO_SQUARE)
            if self.dtype().itemsize > 4 or (is_huge.mean(0) > 0.5).any():
                return _LARGEST_TO_SQUARE
        return largest_in(_FLOAT32)

    def field(self, scaler: Scaler | None, is_mixed: bool) -> Field:
        """Rows that are mixed in training are floats in every split."""
        ndim = len(self.column.row_shape)
        moves_channels = self.channels_first and ndim > 1 and self.axis == ndim - 1
        return Field(self.column, self.dtype(is_mixed or bool(scaler)), scaler, moves_channels)


def features_of(arrays: SplitArrays, metadata: Mapping[str, Any]) -> dict[str, Feature]:
    """By key. One setting for a whole dict is meant for its measurements, not its ids or masks."""
    settings = {**metadata["features"], "out_dtype": metadata["out_dtype"]}
    features = {}
    for key, column in arrays.inputs.items():
        is_float, is_complex = key in settings["floats"], column.dtype.kind == "c"
        is_measurement = key == ONLY or is_float
        is_pixels = column.dtype == np.uint8 and len(column.row_shape) > 1
        normalize, axis, out_dtype = (
            for_key(one, key) if is_measurement or is_pixels or isinstance(one, Mapping) else None
            for one in map(settings.get, ("normalize", "feature_axis", "out_dtype"))
        )
        if normalize and is_complex:
            raise DataError(f"normalize needs real numbers, but {column.name} is complex.")
        fill = settings["fill"] if is_measurement and not is_complex else None
        channels_first = bool(settings["channels_first"])
        features[key] = Feature(column, normalize, fill, axis, out_dtype, channels_first, is_float)
    return features


def report_choices(arrays: SplitArrays, augments_images: bool, context: Context) -> None:
    """Tells the report of the arrays that are not normalised, and of each guessed feature axis."""
    report = context.report
    normalizes_all = isinstance(context.metadata["features"]["normalize"], str)
    for key, feature in features_of(arrays, context.metadata).items():
        shape, is_scaled = feature.column.row_shape, feature.normalize or feature.fill is not None
        if normalizes_all and not is_scaled and key != CATEGORIES:
            report.note(f"{key!r} holds whole numbers, so it is not normalised. See normalize.")
        axis_matters = is_scaled or feature.channels_first or augments_images
        if not axis_matters or len(shape) < 2 or feature.feature_axis is not None:
            continue
        if len(shape) > 2 and shape[0] == shape[-1] > 1 and not context.restored.metadata:
            raise DataError(
                f"{feature.column.name} has rows of shape {shape}, so axis 1 or axis {len(shape)} "
                "could hold the channels. Pass feature_axis to say which."
            )
        role = f"Feature axis of {key!r}" if key else "Feature axis"
        taken = "none, as for grey images" if feature.axis is None else str(feature.axis + 1)
        report.ledger.note_choice(role, taken, "feature_axis")


def measure(arrays: SplitArrays, rows: Rows, context: Context) -> dict[str, Any]:
    """The state of each input's scaler, and a table's medians and categories."""
    statistics: dict[str, Any] = {"scalers": {}}
    for key, feature in features_of(arrays, context.metadata).items():
        method, fill = feature.normalize, feature.fill
        is_scaled, needs_medians = method or fill is not None, arrays.table and key == ONLY
        if not (is_scaled or needs_medians):
            continue
        needs_quantiles, cache = method == "robust" or fill == "median", context.settings.cache
        measured = Statistics.measure(
            feature.column, rows, feature.axis, cache, feature.limit, needs_quantiles
        )
        if needs_medians:
            statistics["medians"] = measured.scaler("robust").center.tolist()
        if is_scaled:
            statistics["scalers"][key] = measured.scaler(method, fill).state()
        if method == "minmax" and (squashed := measured.squashed().tolist()):
            names = [arrays.feature_names[at] for at in squashed] if arrays.table else squashed
            context.report.note(
                f"With normalize='minmax', outliers squash 98% of the values of {len(names):,} "
                f"features ({some(names)}) of {feature.column.name} into a tenth of the range. "
                "Use normalize='robust'."
            )
    if arrays.schema and (table := context.metadata.get("table")):
        categories = _categories(arrays, rows, context) if arrays.schema.categories else []
        statistics["encoding"] = Encoding(arrays.schema, categories, table["categorical"]).state()
    return statistics


def with_medians(scaler: Scaler | None, statistics: Mapping[str, Any], numbers: Column) -> Scaler:
    """The scaler for a table to predict on. Unless `fill` says otherwise, it fills in medians."""
    if scaler and scaler.fill is not None:
        return scaler
    scaler = scaler or Scaler(np.zeros(numbers.row_shape), np.ones(numbers.row_shape))
    limit = largest_in(_FLOAT32) * max(np.abs(scaler.scale).max(), 1)
    return Scaler(scaler.center, scaler.scale, statistics.get("medians", scaler.center), limit)


def _categories(arrays: SplitArrays, rows: Rows, context: Context) -> list[list[str]]:
    """For each text column, the values that these rows hold often enough, in sorted order."""
    table, column, options = arrays.table, arrays.inputs[CATEGORIES], context.metadata["table"]
    assert table is not None
    most = MAX_CATEGORIES[options["categorical"]]
    least = options["min_frequency"] or min(_RARE_COUNT, max(int(_RARE_SHARE * len(rows)), 1))

    def count() -> Any:
        counters: list[Counter[int]] = [Counter() for _ in table.schema.categories]
        for chunk in rows.chunks(column.block_rows):
            for counter, keys in zip(counters, column.take(chunk).T, strict=True):
                distinct, counts = np.unique(keys, return_counts=True)
                counter.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
        wanted = [
            {key for key, count in counter.most_common(most) if count >= least}
            for counter in counters
        ]
        kept: list[set[str]] = [set() for _ in wanted]
        for block in table.spellings():
            for found, keys, spellings in zip(kept, wanted, block, strict=True):
                found.update(one for one in set(spellings) - found if category_key(one) in keys)
        # An empty cell comes last, where scikit-learn puts a missing value.
        ordered = [sorted(found, key=lambda one: (not one, one)) for found in kept]
        return ordered, list(map(len, counters))

    settings, cache = {"rows": rows.digest(), "least": least, "most": most}, context.settings.cache
    categories, seen = derive_json(cache, "table-categories", [column], settings, count)
    for name, kept, count_seen in zip(table.schema.categories, categories, seen, strict=True):
        context.report.notes += [f"Column {name!r}: {one}" for one in notes_on_odd_classes(kept)]
        if count_seen > len(kept):
            context.report.note(
                f"{count_seen - len(kept):,} of the {count_seen:,} values of {name!r} are rare, "
                f"and are encoded as unseen ones. A column keeps up to {most:,} values with at "
                f"least {least:,} training rows. See categorical and min_frequency."
            )
    return categories
