"""Arrays in files or in memory, read in place."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, get_args

from datamodules.arrays import images, inputs
from datamodules.arrays.features import Features
from datamodules.arrays.files import number_type
from datamodules.arrays.opener import TableOpener
from datamodules.arrays.parts import Arrays, PartMaker, describe_task
from datamodules.arrays.read_ahead import ReadAhead
from datamodules.arrays.scaler import Scaler, scalers_in
from datamodules.arrays.source import ArraySource, CollatedArrays
from datamodules.arrays.statistics import Method, Summary
from datamodules.arrays.table import ONLY, Table
from datamodules.arrays.targets import Targets, Task
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.labelled import LabelledDataModule
from datamodules.loading.block_shuffle import BlockShuffle
from datamodules.loading.order import Order
from datamodules.loading.source import Source, Split
from datamodules.preparing.report import Report
from datamodules.preparing.split import hold_out_tail
from datamodules.preparing.split_data import SplitData, Splits


class MemmapDataModule(LabelledDataModule):
    """Batches of `(x, y)`, of `x` without labels, or of a dict with the keys of `data`.

    Args:
        data: A .npy, .npz ("file.npz:name" for one of its arrays) or raw file, a glob or list of
            shards, an array, tensor or DataFrame, or a dict of those.
        labels: In any of those forms, or the name of a column or key of `data`.
        shape: That of a raw file. The row count may be -1. For a dict, it may be a dict too.
        dtype: That of a raw file, likewise.
        task: By default "regression" if the labels are floats, else "classification".
        normalize: For each feature or channel, by the training rows' mean and standard deviation,
            their range, or their median and quartiles. For a dict, it may be a dict too.
        clean: Leave out rows with NaN or infinity. False opens the data without reading it.
        group_by: A value for each row, or a column's name. A group stays on one side of the split.
        collate_fn: Makes a batch from a list of samples.
        val: Validation data, in any form that `data` takes.
        val_labels: Its labels, unless `labels` names a column.
        test: Test data, likewise.
        test_labels: Its labels.
        predict: The data to predict on. By default `test`, else all of `data`.
        hold_out: Which rows `val_split` takes: "random", or the last ones for a time series.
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
        batch_size: Samples a batch on each device.
    """

    location_arguments = (*LabelledDataModule.location_arguments, "group_by")

    def __init__(
        self,
        data: Any,
        labels: Any = None,
        shape: Any = None,
        dtype: Any = None,
        task: Task | None = None,
        normalize: Method | dict[str, Method | None] | None = None,
        clean: bool = True,
        group_by: Any = None,
        collate_fn: Callable | None = None,
        val: Any = None,
        val_labels: Any = None,
        test: Any = None,
        test_labels: Any = None,
        predict: Any = None,
        hold_out: Literal["random", "tail"] = "random",
        fill: Literal["mean", "median"] | float | None = None,
        classes: list[Any] | None = None,
        feature_axis: int | dict[str, int] | None = None,
        channels_first: bool = False,
        out_dtype: Any = None,
        label_dtype: Any = None,
        label_out_dtype: Any = None,
        block_shuffle: int | None = None,
        batch_size: int = 256,
        **options: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, **options)
        self.clean, self.collate_fn = checks.switch("clean", clean), collate_fn
        self.hold_out = checks.one_of("hold_out", hold_out, ("random", "tail"))
        self.block_shuffle = checks.optional_whole_number("block_shuffle", block_shuffle)
        self._task = checks.one_of("task", task, (*get_args(Task), None))
        self._classes = None if classes is None else inputs.class_list(classes)
        self._asked = Features(normalize, fill, feature_axis, out_dtype, channels_first)
        self._label_out_dtype = label_out_dtype and number_type("label_out_dtype", label_out_dtype)
        given = {"train": (data, labels), "val": (val, val_labels), "test": (test, test_labels)}
        given["predict"] = (predict, None)
        self._opener = TableOpener(self.cache, given, group_by, shape, dtype, label_dtype)
        self._scaler_states: dict[str, Any] = {}
        if block_shuffle and self.balance != "none":
            raise DataError("block_shuffle and balance both decide the order: give only one.")
        if hold_out == "tail" and group_by is not None:
            raise DataError("hold_out='tail' and group_by both decide the split: give only one.")

    @property
    def task(self) -> Task | None:
        """None if there are no labels."""
        return self._targets.task if self._targets else None

    @property
    def multi_label(self) -> bool:
        return self._targets is not None and self._targets.form == "multi-label"

    @property
    def num_features(self) -> int:
        """The values in one sample's inputs."""
        return sum(map(math.prod, self._tables["train"].row_shapes.values()))

    @property
    def num_outputs(self) -> int:
        """The number of classes, or of values in a regression target."""
        return self.num_classes or math.prod(self._label_shape or [1]) * (self.task == "regression")

    @property
    def label_key(self) -> str | None:
        """Where a dict batch holds its labels."""
        return self._tables["train"].label_key

    @property
    def scaler(self) -> Any:
        """The `Scaler` that normalises the inputs, a dict of them for a dict, or None."""
        scalers = scalers_in(self.statistics)
        return scalers.get(ONLY, scalers or None)

    def measure_targets(self) -> Scaler:
        """A scaler that standardises the regression targets. Batches hold them unscaled."""
        train = self._part("train")
        labels = train.data.labels.column
        axis = 0 if len(labels.row_shape) == 1 else None
        return Summary.measure(labels, train.rows, axis, self.cache).scaler("standard")

    def setup(self, stage: str | None = None) -> None:
        tables = vars(self).get("_tables", {}).values()
        if any(column.was_touched() for table in tables for column in table.columns()):
            self._forget()
        super().setup(stage)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._opened is None:
            self._forget()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_tables"}

    def _forget(self) -> None:
        self._opened = None
        for name in ("_tables", "_targets"):
            vars(self).pop(name, None)

    @property
    def _features(self) -> Features:
        return self._asked.as_trained(self._tables["train"], self._restored_fact("features", {}))

    @cached_property
    def _tables(self) -> dict[str, Table]:
        names, shapes = self._restored_fact("feature_names", ()), self._restored_fact("row_shapes")
        tables = self._opener.open_all(names, shapes, self._restored_fact("not_inputs", ()))
        self._asked.check_keys(tables["train"])
        return tables

    @cached_property
    def _targets(self) -> Targets | None:
        if form := self._restored_fact("label_form"):
            return Targets(form, self._restored_fact("classes"))
        labels, have_gaps = self._tables["train"].labels, self._tables["train"].labels_have_gaps
        task = self._task or ("classification" if self._classes or have_gaps else None)
        return None if labels is None else Targets.of(labels, task, self.cache).named(self._classes)

    @property
    def _label_shape(self) -> list[int] | None:
        labels = self._tables["train"].labels
        return self._restored_fact("label_shape", labels and list(labels.row_shape))

    def _list_classes(self) -> Sequence[Any]:
        return self._targets.classes if self._targets else []

    def _facts(self) -> dict[str, Any]:
        train = self._tables["train"]
        return super()._facts() | {
            "label_form": self._targets and self._targets.form,
            "label_shape": self._label_shape,
            "row_shapes": train.row_shapes,
            "feature_names": train.feature_names,
            "not_inputs": self._restored_fact("not_inputs", train.not_inputs),
            "features": self._features.state(),
        }

    def _open(self, report: Report) -> Splits:
        targets, labels = self._targets, self._tables["train"].labels
        if targets and labels:
            report.note(describe_task(targets, labels, self._task is not None))
        images.refuse_unfit(self._training_ops(), self._tables["train"], targets, self.collate_fn)
        maker = PartMaker(self._features, targets, self._label_out_dtype, self.clean, self.cache)
        parts: Any = {split: maker.part(split, t, report) for split, t in self._tables.items()}
        return parts

    def _summarise(self, parts: Splits, report: Report) -> None:
        super()._summarise(parts, report)
        train = parts["train"]
        if "statistics" not in self._restored:  # Measured here, so that the report is complete.
            states = self._features.measure(train.data.table, train.rows, self.cache, report)
            self._scaler_states = states

    def _measure(self, train: SplitData[Arrays]) -> dict[str, Any]:
        return {"scalers": self._scaler_states}

    def _hold_out(self, whole: SplitData[Arrays]) -> tuple[SplitData[Arrays], SplitData[Arrays]]:
        if self.hold_out == "tail":
            return hold_out_tail(whole, self.split_rule)
        return super()._hold_out(whole)

    def _order(self, split: Split, part: SplitData[Arrays]) -> Order:
        if split == "train" and self.shuffle and self.block_shuffle:
            return BlockShuffle(part.rows, self.block_shuffle)
        return super()._order(split, part)

    def _source(self, split: Split, part: SplitData[Arrays]) -> Source:
        table, labels, scalers = part.data.table, part.data.labels, scalers_in(self.statistics)
        fields = {
            key: self._features.field(key, column, scalers.get(key), self._mixes_labels)
            for key, column in table.inputs.items()
        }
        last: list[images.Finish] = []
        if split == "train" and not self.collate_fn and images.needs_images(self._training_ops()):
            axis = self._features.axis(ONLY, table.inputs[ONLY])
            fields[ONLY], *last = images.around_augmentations(fields[ONLY], axis)
        columns = [field.column for field in (*fields.values(), labels) if field]
        blocks = self.block_shuffle if split == "train" else None
        read_ahead = ReadAhead(columns, len(part.rows), blocks or 1)
        source = ArraySource(fields, labels, table.label_key, read_ahead)
        if self.collate_fn is not None:
            return self._augmented(CollatedArrays(source, part.names, self.collate_fn), split)
        return self._augmented(source, split, last)
