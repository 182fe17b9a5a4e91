"""The arguments that describe arrays, and how their rows become batches."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Literal

from datamodules.arrays.statistics import Method
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.targets.forms import Task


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
