"""Arrays and the user's own data sets: as pictures where they look like some, else as numbers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from datamodules.arrays.table import ONLY
from datamodules.inspection.charts import histogram
from datamodules.inspection.markup import Html, number, shortened, tag, thumbnail
from datamodules.inspection.viewers.viewer import Viewer, as_array, as_pictures, count_ones, spread
from datamodules.loading import global_random
from datamodules.preparing.split_data import SplitData

_SAMPLED_VALUES, _MOST_SAMPLED_ROWS = 1 << 21, 20_000
_SHOWN_FEATURES, _MOST_FEATURES_APART, _SHOWN_VALUES = 9, 64, 24


class ArrayViewer(Viewer):
    noun, layout = "rows", "cases"

    def data(self, part: SplitData[Any], row: int) -> Any:
        inputs = part.data.table.inputs
        values = {key: column.take(np.array([row]))[0] for key, column in inputs.items()}
        return values.get(ONLY, values)

    def label(self, part: SplitData[Any], row: int) -> Any:
        if part.labels is not None:
            return super().label(part, row) if part.labels[row] >= 0 else None
        return part.data.labels and part.data.labels.column.take(np.array([row]))[0]

    def figure(self, part: SplitData[Any], row: int, kind: str) -> Html | None:
        values, names = self.data(part, row), part.data.table.feature_names
        if names and len(names) <= _SHOWN_FEATURES and isinstance(values, np.ndarray):
            pairs = zip(names, values, strict=False)
            return tag("div.text", "\n".join(f"{shortened(n, 30)} {number(v)}" for n, v in pairs))
        return _figure(values)

    def class_counts(self, train: SplitData[Any]) -> np.ndarray | None:
        if not self.datamodule.multi_label:
            return super().class_counts(train)
        return count_ones(train.data.labels.column.take, train)

    def histograms(self, batch: Any) -> Iterator[Html | None]:
        part = self.parts["train"]
        if self.datamodule.task == "regression":
            yield histogram("Target", _sample(part, part.data.labels.column))
        inputs = part.data.table.inputs
        for key, column in list(inputs.items())[:_SHOWN_FEATURES]:
            values = _sample(part, column)
            is_table = values.ndim == 2 and len(inputs) == 1
            named = part.data.table.feature_names
            if is_table and (named or values.shape[1] <= _MOST_FEATURES_APART):
                names = self.column_names(key or "x", values.shape[1])[:_SHOWN_FEATURES]
                yield from map(histogram, (shortened(name, 60) for name in names), values.T)
                continue
            yield histogram(f"Values of {shortened(key or 'x', 60)}", values)
            if values.ndim > 1 and len(inputs) == 1:
                flat = values.reshape(len(values), -1)
                with np.errstate(invalid="ignore", over="ignore"):
                    means, deviations = flat.mean(1, np.float64), flat.std(1, np.float64)
                yield histogram("Mean of each row", means)
                yield histogram("Standard deviation of each row", deviations)

    def column_names(self, field: str, count: int) -> list[str]:
        names = self.parts["train"].data.table.feature_names
        return list(map(str, names)) if len(names) == count else super().column_names(field, count)


class DatasetViewer(Viewer):
    layout = "cases"

    def data(self, part: SplitData[Any], row: int) -> Any:
        return part.data[row]

    def figure(self, part: SplitData[Any], row: int, kind: str) -> Html | None:
        if kind == "excluded":  # It may be excluded because reading it fails.
            return None
        with global_random.seeded(0):
            return _figure(self.data(part, row))


def _sample(part: SplitData[Any], column: Any) -> np.ndarray:
    most = min(max(_SAMPLED_VALUES // math.prod(column.row_shape), 1), _MOST_SAMPLED_ROWS)
    return as_array(column.take(spread(part, most)))


def _figure(sample: Any) -> Html:
    while isinstance(sample, tuple | dict) and sample:  # Its first part stands for it.
        sample = next(iter(sample.values() if isinstance(sample, dict) else sample))
    if not (torch.is_tensor(sample) or hasattr(sample, "__array_interface__")):
        return tag("div.text", shortened(sample, 300))
    values = as_array(sample)
    if values.dtype.kind not in "biuf":
        return tag("div.text", shortened(sample, 300))
    if (pictures := as_pictures(values[None])) is not None:
        return thumbnail(pictures[0])
    shown = "  ".join(map(number, values.reshape(-1)[:_SHOWN_VALUES]))
    return tag("div.text", shown + " …" * (values.size > _SHOWN_VALUES))
