"""The arguments that describe arrays, and how their rows become batches."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, Literal, get_args

import numpy as np

from datamodules.arrays import inputs
from datamodules.arrays.files import RawFormat, number_type
from datamodules.arrays.split_arrays import CATEGORIES, ONLY, SplitArrays
from datamodules.arrays.statistics import Method
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.kind import Context
from datamodules.targets.forms import Task

_DATA = ("data", "labels", "group_by", "val", "val_labels", "test", "test_labels", "predict")


class ArrayArguments(ArgumentGroup):
    """Those of `MemmapDataModule` that hold for arrays and tables alike.

    Args:
        data: A .npy, .npz ("file.npz:name" for one of its arrays) or raw file, a glob or list of
            shards, an array or tensor, or a dict of those. Or a table: CSV, TSV, JSON or parquet
            files, a DataFrame, or a `datasets` object.
        labels: The targets, in any of those forms, or the name of a column or key of `data`.
        shape: The shape of a raw file, whose row count may be -1. For a dict, it may be a dict.
        dtype: The type of the values in a raw file. For a dict, it may be a dict.
        task: By default "regression" if the labels are floats, else "classification".
        normalize: Scale each feature or channel by the training rows' mean and standard deviation
            ("standard"), range ("minmax"), or median and quartiles ("robust"). For a dict, it may
            be a dict.
        clean: Leave out rows with NaN or infinity, and keep equal rows on one side of the split.
            False opens the data without reading it.
        group_by: A value for each row, or the name of a column, or of several. A group stays on
            one side of the split. With `window`, each group is a series.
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
        window: Treat the rows as steps in time, and give `x` this many of them. Its shape is then
            `(batch, window, features)`.
        horizon: The steps after the window that `y` holds. By default 1.
        stride: The steps from one window to the next. By default 1.
    """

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
    classes: list[Any] | None = None
    feature_axis: int | dict[str, int] | None = None
    channels_first: bool | None = None
    out_dtype: Any = None
    label_dtype: Any = None
    label_out_dtype: Any = None
    block_shuffle: int | None = None
    _: KW_ONLY
    window: int | None = None
    horizon: int | None = None
    stride: int | None = None


def checked_arguments(given: ArrayArguments) -> ArrayArguments:
    """A copy whose settings are plain values, which a checkpoint can hold."""
    values = {name: getattr(given, name) for name in ArrayArguments.declared_arguments}
    for name in _DATA:
        values[name] = inputs.checked(values[name])
    for split in ("val", "test"):
        if values[split] is None and values[f"{split}_labels"] is not None:
            raise DataError(f"{split}_labels was given without {split}.")
    for name in ("window", "horizon", "stride", "block_shuffle"):
        values[name] = checks.optional_whole_number(name, values[name])
    checks.switch("clean", given.clean)
    checks.one_of("hold_out", given.hold_out, ("random", "tail", None))
    checks.one_of("task", given.task, (*get_args(Task), None))
    if given.fill not in (None, "mean", "median"):
        checks.number("fill ('mean', 'median' or a number)", given.fill, least=-1e38)
        values["fill"] = np.asarray(given.fill).item()
    if given.channels_first is not None:
        checks.switch("channels_first", given.channels_first)
    if given.classes is not None:
        values["classes"] = inputs.class_list(given.classes)
    _each(given.shape, lambda one: RawFormat.parse(one, None))
    _each(given.dtype, lambda one: number_type("dtype", one))
    _each(given.label_dtype, lambda one: number_type("label_dtype", one))
    _each(given.normalize, lambda one: checks.one_of("normalize", one, get_args(Method)))
    values["feature_axis"] = _each(
        given.feature_axis, lambda one: checks.whole_number("feature_axis", one, least=None)
    )
    for name in ("out_dtype", "label_out_dtype"):
        values[name] = _each(values[name], lambda one, name=name: number_type(name, one).name)
    return ArrayArguments(**values)


def refuse_unused(
    given: ArrayArguments, table: Mapping[str, Any], train: SplitArrays, context: Context
) -> None:
    """Raises at an argument, or one of `table`, that could have no effect on this data."""
    asked = {**vars(given), **table, "channels_first": given.channels_first or None}
    shape = max((column.row_shape for column in train.inputs.values()), key=len)
    lacks_labels = not (train.labels or context.only_predicts or context.restored.metadata)
    label_dtype = _each(given.label_dtype, lambda one: number_type("label_dtype", one).name)
    is_other_type = train.labels and label_dtype != train.labels.dtype.name
    for names, is_unused, reason in (
        (["horizon", "stride", "time_column"], "windows" not in context.metadata, "needs window"),
        (["task", "classes", "label_dtype", "label_out_dtype"], lacks_labels, "needs labels"),
        (["label_dtype"], is_other_type, "is for raw files; label_out_dtype chooses the type of y"),
        (table, not train.table, "is for tables, but data holds arrays"),
        (["shape", "dtype"], train.table, "describes raw files, but data is a table"),
        (["channels_first"], len(shape) < 2, f"is for images, but the rows have shape {shape}"),
        (["feature_axis"], not shape, "was given, but each row is a single value"),
    ):
        for name in names:
            if is_unused and asked[name] is not None:
                raise DataError(f"{name} {reason}. Leave it out.")
    for name in ("shape", "dtype", "normalize", "feature_axis", "out_dtype"):
        keys = set(train.names if name in ("shape", "dtype") else train.inputs) - {ONLY, CATEGORIES}
        if isinstance(asked[name], Mapping) and (unknown := asked[name].keys() - keys):
            raise DataError(f"{name} names {sorted(unknown)}, but the keys are {sorted(keys)}.")


def _each(setting: Any, check: Callable[..., Any]) -> Any:
    """Checks a setting that may be None, or a dict by key."""
    if isinstance(setting, Mapping):
        return {key: _each(value, check) for key, value in setting.items()}
    return None if setting is None else check(setting)
