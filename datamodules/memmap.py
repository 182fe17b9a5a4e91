"""Arrays, tables and time series, in files or in memory."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Literal

from datamodules.arrays import inputs
from datamodules.arrays.kind import ArrayData, rows_read_by
from datamodules.arrays.scaler import Scaler, scalers_in
from datamodules.arrays.split_arrays import ONLY
from datamodules.arrays.statistics import Method, Summary
from datamodules.base import BaseDataModule
from datamodules.preparing.arguments import in_use
from datamodules.preparing.class_settings import ClassArguments
from datamodules.tables.encoding import Categorical, Encoding
from datamodules.tables.schema import ColumnType
from datamodules.targets.forms import LabelForm, Task


class MemmapDataModule(ClassArguments, BaseDataModule):
    """Arrays, tables and time series, read from memory-mapped files or from memory.

    A batch is `(x, y)`, `x` alone if there are no labels, or a dict with the keys of `data`.

    Args:
        data: A .npy, .npz ("file.npz:name" for one of its arrays) or raw file, a glob or list of
            shards, an array, tensor or DataFrame, or a dict of those. Or a table: CSV, TSV or
            parquet files, or a `datasets` object.
        labels: The targets, in any of those forms, or the name of a column or key of `data`.
        shape: The shape of a raw file, whose row count may be -1. For a dict, it may be a dict.
        dtype: The type of the values in a raw file. For a dict, it may be a dict.
        task: By default "regression" if the labels are floats, else "classification".
        normalize: Scale each feature or channel by the training rows' mean and standard deviation
            ("standard"), range ("minmax"), or median and quartiles ("robust"). For a dict, it may
            be a dict.
        clean: Leave out rows with NaN or infinity, and keep equal rows on one side of the split.
            False opens the data without reading it.
        group_by: A value for each row, or a column's name. A group stays on one side of the split.
            With `window`, each group is a series.
        collate_fn: Makes a batch from a list of samples.
        val: Validation data, in any form that `data` takes.
        val_labels: The labels of `val`, unless `labels` names a column.
        test: Test data, in any form that `data` takes.
        test_labels: The labels of `test`, unless `labels` names a column.
        predict: The data to predict on. By default `test`, else all of `data`.
        hold_out: Which rows `val_split` takes: "random" ones, or the "tail" of a time series. By
            default the tail if the rows are overlapping windows.
        fill: Keep rows with NaN or infinity, with this in its place: the training rows' "mean" or
            "median", or a number.
        classes: The class labels in order. By default the sorted distinct values of `labels`;
            class numbers from 0 keep their values, even if a few are missing.
        feature_axis: The axis of `data` with the features or channels. By default guessed.
        channels_first: Move the channels of images that have them last to axis 1.
        out_dtype: The type of `x`. By default floats arrive as float32 and whole numbers as int64,
            except that uint8 stays uint8.
        label_dtype: The type of the labels in a raw file.
        label_out_dtype: The type of `y`. By default int64 for classes, else float32.
        block_shuffle: For slow disks: shuffle blocks of this many rows, and the rows within each
            64 blocks.
        categorical: How a table's text and boolean columns arrive: "one-hot" behind the numbers,
            which is the default, or as "codes" in a dict batch.
        min_frequency: A value with fewer training rows shares one place with unseen values. By
            default 5, or less in a table of under 1,000 rows.
        column_types: Overrides the type of a table's columns, as in {"postcode": "category"} or
            {"user_id": "number"}. Those columns are fed to the model, whatever they look like.
        decimal: The decimal mark in a table, "." or ",". By default that which its cells show.
        window: Treat the rows as steps in time, and give `x` this many of them. Its shape is then
            `(batch, window, features)`.
        horizon: The steps after the window that `y` holds. By default 1.
        stride: The steps from one window to the next. By default 1.
    """

    kind_type = ArrayData
    location_arguments = ("labels", "val_labels", "test_labels", "group_by")

    data: Any
    labels: Any = None
    shape: Any = None
    dtype: Any = None
    task: Task | None = None
    normalize: Method | dict[str, Method | None] | None = None
    clean: bool = True
    group_by: Any = None
    collate_fn: Callable | None = None
    val: Any = None
    val_labels: Any = None
    test: Any = None
    test_labels: Any = None
    predict: Any = None
    hold_out: Literal["random", "tail"] | None = None
    fill: Literal["mean", "median"] | float | None = None
    classes: list[Any] | None = None  # type: ignore[assignment]
    feature_axis: int | dict[str, int] | None = None
    channels_first: bool | None = None
    out_dtype: Any = None
    label_dtype: Any = None
    label_out_dtype: Any = None
    block_shuffle: int | None = None
    _: KW_ONLY
    categorical: Categorical | None = None
    min_frequency: int | None = None
    column_types: dict[str, ColumnType] | None = None
    decimal: Literal[".", ","] | None = None
    window: int | None = None
    horizon: int | None = None
    stride: int | None = None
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
            return self._data_state.kind.label_key(self.checked_settings, self._data_state.restored)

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
        return Summary.measure(labels, rows_read_by(train), axis, cache).scaler("standard")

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
