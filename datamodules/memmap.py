"""Arrays, tables and time series, in files or in memory."""

import math
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
import torch

from datamodules.arrays import inputs
from datamodules.arrays.arguments import ArrayArguments
from datamodules.arrays.kind import ArrayData
from datamodules.arrays.scaler import Scaler, scalers_in
from datamodules.arrays.split_arrays import ONLY
from datamodules.arrays.statistics import Statistics
from datamodules.arrays.windows import keys_of, rows_read_by
from datamodules.base import BaseDataModule
from datamodules.preparing.arguments import in_use
from datamodules.preparing.class_settings import ClassArguments
from datamodules.preparing.split_columns import SplitArguments
from datamodules.tables.encoding import Encoding
from datamodules.tables.schema import TableArguments
from datamodules.targets.forms import LabelForm, Task


class MemmapDataModule(  # type: ignore[misc]
    ArrayArguments, TableArguments, SplitArguments, ClassArguments, BaseDataModule
):
    """Arrays, tables and time series, read from memory-mapped files or from memory.

    A batch is `(x, y)`, `x` alone if there are no labels, or a dict with the keys of `data`.
    """

    kind_type = ArrayData
    location_arguments = ("labels", "val_labels", "test_labels", "group_by")

    _: KW_ONLY
    batch_size: int = 256

    @property
    def multi_label(self) -> bool:
        return self.model_metadata["label_form"] == "multi-label"

    @property
    def num_features(self) -> int:
        """The values in one sample's inputs."""
        if self._encoding:
            return self._steps * len(self.feature_names)
        return self._steps * sum(map(math.prod, self.model_metadata["row_shapes"].values()))

    @property
    def feature_names(self) -> list[str]:
        """A name for each value of a table's row: the numbers, then the categories."""
        encoding = self._encoding
        return encoding.feature_names if encoding else self.model_metadata["feature_names"]

    @property
    def code_counts(self) -> list[int]:
        """With `categorical="codes"`, the size of the embedding table that each code needs."""
        encoding = self._encoding
        return encoding.code_counts if encoding and encoding.categorical == "codes" else []

    @property
    def codes_per_sample(self) -> int:
        """How many of `num_features` are codes."""
        return self._steps * len(self.code_counts)

    @property
    def num_outputs(self) -> int:
        """The number of classes, or of values in a regression target."""
        if self.task == "regression":
            return math.prod(self.model_metadata["label_shape"] or [1])
        return self.num_classes

    @property
    def label_key(self) -> str | None:
        """Where a dict batch holds its labels."""
        with self._data_state.reaching():
            return self._data_state.kind.label_key(self._data_state.context)

    @property
    def scaler(self) -> Any:
        """The `Scaler` that normalises the inputs, a dict of them for a dict, or None."""
        scalers = scalers_in(self.statistics)
        return scalers.get(ONLY, scalers or None)

    def measure_targets(self) -> Scaler:
        """A scaler that standardises the regression targets. Batches hold them unscaled."""
        train = self.prepared.split("train")
        labels, cache = train.data.labels.column, self.checked_settings.cache
        axis = 0 if len(labels.row_shape) == 1 else None
        return Statistics.measure(labels, rows_read_by(train), axis, cache).scaler("standard")

    def keys_of(self, index: Any) -> Any:
        """A `pyarrow.Table` that says which rows of a table the `index` of a predict batch means.

        It has the text of the id columns. For windows, it has that of the series and of the time
        of each one's last input step. Plain arrays have no such columns.
        """
        import pyarrow

        numbers = index.cpu().numpy() if isinstance(index, torch.Tensor) else index
        data = self._data_state.prepared_for("predict").split("predict").data
        return pyarrow.table(keys_of(data, np.asarray(numbers, np.int64).reshape(-1)))

    def __getstate__(self) -> dict[str, Any]:
        # An `np.memmap` reaches another process as its path, not as a copy of its content.
        places = {name: vars(self)[name] for name in self.location_arguments if name in vars(self)}
        del places["exclude"]
        portable = {name: inputs.checked(given) for name, given in places.items()}
        return super().__getstate__() | portable

    @property
    def _encoding(self) -> Encoding | None:
        is_table = "table" in self.model_metadata
        return Encoding.from_state(self.statistics["encoding"]) if is_table else None

    @property
    def _steps(self) -> int:
        return self.model_metadata.get("windows", {}).get("window", 1)

    @in_use("channels_first")
    def _channels_first(self) -> bool:
        return self.model_metadata["features"]["channels_first"]

    @in_use("task")
    def _task(self) -> Task | None:
        form = self.model_metadata["label_form"]
        return LabelForm(form).task if form else None
