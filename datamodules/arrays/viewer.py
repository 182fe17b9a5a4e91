"""Shows rows of arrays to scorers and to the report."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from datamodules.arrays.split_arrays import CATEGORIES, ONLY
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Histogram, Viewer, count_ones, sample_rows

_SAMPLED_VALUES, _MOST_SAMPLED_ROWS = 1 << 21, 20_000
_SHOWN_FEATURES, _MOST_FEATURES_APART = 9, 64


class ArrayViewer(Viewer):
    """`label_form` is the `form` of the targets, if there are any."""

    noun = "rows"

    def __init__(self, items: Splits, classes: Sequence[Any], label_form: str | None) -> None:
        super().__init__(items, classes)
        self.label_form = label_form
        self.feature_names = items["train"].data.arrays.feature_names

    def data(self, split: SplitData[Any], row: int) -> Any:
        inputs = split.data.arrays.inputs
        values = {key: column.take(np.array([row]))[0] for key, column in inputs.items()}
        return values.get(ONLY, values)

    def label(self, split: SplitData[Any], row: int) -> Any:
        if split.labels is not None or split.data.labels is None:
            return super().label(split, row)
        return split.data.labels.column.take(np.array([row]))[0]

    def class_counts(self, train: SplitData[Any]) -> np.ndarray | None:
        if self.label_form != "multi-label":
            return super().class_counts(train)
        return count_ones(train.data.labels.column.take, train)

    def histograms(self) -> Iterator[Histogram]:
        train = self.items["train"]
        if self.label_form == "values":
            yield Histogram("Target", _sample(train, train.data.labels.column))
        inputs = {k: column for k, column in train.data.arrays.inputs.items() if k != CATEGORIES}
        for key, column in list(inputs.items())[:_SHOWN_FEATURES]:
            values, name = _sample(train, column), key or "x"
            is_table = values.ndim == 2 and len(inputs) == 1
            if is_table and (self.feature_names or values.shape[1] <= _MOST_FEATURES_APART):
                names = self.feature_names or [f"{name}[{at}]" for at in range(values.shape[1])]
                yield from map(Histogram, names[:_SHOWN_FEATURES], values.T)
            else:
                yield Histogram(f"Values of {name}", values)


def _sample(split: SplitData[Any], column: Any) -> np.ndarray:
    most = min(max(_SAMPLED_VALUES // math.prod(column.row_shape), 1), _MOST_SAMPLED_ROWS)
    values = column.take(sample_rows(split, most))
    return np.abs(values) if np.iscomplexobj(values) else values
