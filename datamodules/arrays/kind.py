"""Arrays as a kind of data. They are read in place."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from datamodules.arrays import images, inputs
from datamodules.arrays.features import Features
from datamodules.arrays.files import number_type
from datamodules.arrays.opener import TableOpener
from datamodules.arrays.parts import Arrays, PartMaker, describe_task
from datamodules.arrays.read_ahead import ReadAhead
from datamodules.arrays.scaler import scalers_in
from datamodules.arrays.source import ArraySource, CollatedArrays
from datamodules.arrays.table import ONLY, Table
from datamodules.arrays.targets import Targets, Task
from datamodules.arrays.viewer import ArrayViewer
from datamodules.cache import Cache
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.block_shuffle import BlockShuffle
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Viewer


class ArrayData(Kind):
    """Each split is a table of columns: the inputs, and their labels and groups."""

    def __init__(
        self,
        data: Any,
        labels: Any,
        shape: Any,
        dtype: Any,
        task: Task | None,
        normalize: Any,
        clean: bool,
        group_by: Any,
        collate_fn: Callable | None,
        val: Any,
        val_labels: Any,
        test: Any,
        test_labels: Any,
        predict: Any,
        hold_out: Literal["random", "tail"],
        fill: Any,
        classes: list[Any] | None,
        feature_axis: Any,
        channels_first: bool,
        out_dtype: Any,
        label_dtype: Any,
        label_out_dtype: Any,
        block_shuffle: int | None,
        cache_dir: str | Path | None,
    ) -> None:
        self.cache = Cache(cache_dir)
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
        self._tables: dict[str, Table] = {}
        self._opened_as: tuple[Any, ...] | None = None
        if hold_out == "tail" and group_by is not None:
            raise DataError("hold_out='tail' and group_by both decide the split: give only one.")

    def check_settings(self, settings: Settings) -> None:
        if self.block_shuffle and settings.classes.balance != "none":
            raise DataError("block_shuffle and balance both decide the order: give only one.")

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        train = self._open_tables(restored)["train"]
        targets, labels = self._targets(restored), train.labels
        return {
            "classes": list(targets.classes) if targets else [],
            "label_form": targets and targets.form,
            "label_shape": labels and list(labels.row_shape),
            "row_shapes": train.row_shapes,
            "feature_names": train.feature_names,
            "not_inputs": train.not_inputs,
            "features": self._features(restored).state(),
        }

    def label_key(self, restored: Restored) -> str | None:
        return self._open_tables(restored)["train"].label_key

    def open(self, context: Context) -> Splits:
        tables, targets = self._open_tables(context.restored), self._targets(context.restored)
        report, operations = context.report, context.settings.classes.operations
        if targets and (labels := tables["train"].labels):
            report.note(describe_task(targets, labels, self._task is not None))
        images.refuse_unfit(operations, tables["train"], targets, self.collate_fn)
        features = self._features(context.restored)
        maker = PartMaker(features, targets, self._label_out_dtype, self.clean, self.cache)
        splits: Any = {split: maker.part(split, table, report) for split, table in tables.items()}
        splits["train"] = replace(splits["train"], hold_out=self.hold_out)
        return splits

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return ArrayViewer(items, context.classes, context.metadata["label_form"])

    def measure(self, train: SplitData[Arrays], context: Context) -> dict[str, Any]:
        features, table = self._features(context.restored), train.data.table
        return {"scalers": features.measure(table, train.rows, self.cache, context.report)}

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, settings = prepared.split(split), prepared.settings
        table, labels, scalers = data.data.table, data.data.labels, scalers_in(prepared.statistics)
        features, training = self._features(prepared.restored), split == "train"
        fields = {
            key: features.field(key, column, scalers.get(key), settings.classes.mixes_labels)
            for key, column in table.inputs.items()
        }
        last: list[images.Finish] = []
        if training and not self.collate_fn and images.needs_images(settings.classes.operations):
            axis = features.axis(ONLY, table.inputs[ONLY])
            fields[ONLY], *last = images.around_augmentations(fields[ONLY], axis)
        columns = [field.column for field in (*fields.values(), labels) if field]
        blocks = self.block_shuffle if training else None
        read_ahead = ReadAhead(columns, len(data.rows), blocks or 1)
        source = ArraySource(fields, labels, table.label_key, read_ahead)
        order = BlockShuffle(data.rows, blocks) if blocks and settings.shuffle else None
        if self.collate_fn is not None:
            return Batches(CollatedArrays(source, data.names, self.collate_fn), order)
        return Batches(source, order, then=last)

    def has_changed(self, prepared: Prepared) -> bool:
        tables = self._tables.values()
        return any(column.was_touched() for table in tables for column in table.columns())

    def _open_tables(self, restored: Restored) -> dict[str, Table]:
        """The tables, with the columns that a checkpoint was trained on."""
        known = restored.metadata
        wanted = (
            known.get("feature_names", ()),
            known.get("row_shapes"),
            known.get("not_inputs", ()),
        )
        if wanted != self._opened_as:
            self._tables = self._opener.open_all(*wanted)
            self._asked.check_keys(self._tables["train"])
            self._opened_as = wanted
        return self._tables

    def _features(self, restored: Restored) -> Features:
        train = self._open_tables(restored)["train"]
        return self._asked.as_trained(train, restored.metadata.get("features", {}))

    def _targets(self, restored: Restored) -> Targets | None:
        if form := restored.metadata.get("label_form"):
            return Targets(form, restored.metadata["classes"])
        train = self._open_tables(restored)["train"]
        if train.labels is None:
            return None
        task = self._task or ("classification" if self._classes or train.labels_have_gaps else None)
        return Targets.of(train.labels, task, self.cache).named(self._classes)
