"""Arrays as a kind of data. They are read in place."""

from collections.abc import Collection, Iterator
from typing import Any, get_args

import numpy as np

from datamodules.arrays import copies, images, inputs
from datamodules.arrays.arguments import ArrayArguments
from datamodules.arrays.categories import CodeField, TableSource, measure_encoding
from datamodules.arrays.cleaner import CleanedArrays, Cleaner, describe_task
from datamodules.arrays.column_flags import flag_columns
from datamodules.arrays.features import Features, differs_from_checkpoint, filling
from datamodules.arrays.files import number_type
from datamodules.arrays.opener import ArrayOpener, Opened, RawFormats
from datamodules.arrays.scaler import Scaler
from datamodules.arrays.source import ArraySource, CollatedArrays, Field
from datamodules.arrays.split_arrays import CATEGORIES, ONLY, SplitArrays
from datamodules.arrays.table_opener import have_changed, is_table, refuse_missing_tables
from datamodules.arrays.targets import (
    NAME_THE_TASK,
    label_form,
    labels_in,
    refuse_quantities,
    spelt_as,
)
from datamodules.arrays.validation import ValidationRule
from datamodules.arrays.viewer import ArrayViewer
from datamodules.arrays.window_field import WindowField
from datamodules.arrays.windows import WindowedArrays, WindowShape, cut_into_windows, rows_read_by
from datamodules.cache.listings import Listings
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.order import BlockShuffle
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.copies import GROUP_FLAGS
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.outcome import Outcome
from datamodules.preparing.restored import Restored
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.tables.encoding import CODES, NUMBERS, Encoding
from datamodules.tables.schema import (
    Categorical,
    ColumnType,
    Request,
    TableArguments,
    as_names,
)
from datamodules.targets.forms import LabelForm, Task

# What a checkpoint says of the columns. The data is opened again if that changes.
_COLUMN_METADATA = ("feature_names", "row_shapes", "not_inputs", "table")


class ArrayData(Kind):
    """Each split is some columns of one length: the inputs, and their labels and groups."""

    flag_kinds = (copies.OVERLAP, *GROUP_FLAGS)
    restorable = (
        *("normalize", "fill", "feature_axis", "channels_first", "classes", "task"),
        *("out_dtype", "label_out_dtype", "hold_out", "window", "horizon", "stride"),
        *("categorical", "min_frequency", "column_types", "time_column", "missing_values"),
    )

    def __init__(
        self,
        given: ArrayArguments,
        table: TableArguments,
        split_column: str | None,
        fold_column: str | None,
    ) -> None:
        table.check_table_arguments()
        self._table, self._split_column, self._fold_column = table, split_column, fold_column
        self._sizes = {
            name: checks.optional_whole_number(name, getattr(given, name))
            for name in ("window", "horizon", "stride")
        }
        self.clean, self.collate_fn = checks.switch("clean", given.clean), given.collate_fn
        self.hold_out = checks.one_of("hold_out", given.hold_out, ("random", "tail", None))
        self.block_shuffle = checks.optional_whole_number("block_shuffle", given.block_shuffle)
        self._task = checks.one_of("task", given.task, (*get_args(Task), None))
        self._classes = None if given.classes is None else inputs.class_list(given.classes)
        self._asked = Features(
            given.normalize, given.fill, given.feature_axis, given.out_dtype, given.channels_first
        )
        self._label_out_dtype = None
        if given.label_out_dtype is not None:
            self._label_out_dtype = number_type("label_out_dtype", given.label_out_dtype).name
        self._formats = RawFormats(given.shape, given.dtype, given.label_dtype)
        self._group_by = inputs.checked(given.group_by)
        self._given = {"train": (inputs.checked(given.data), inputs.checked(given.labels))}
        for split in ("val", "test", "predict"):
            data, labels = getattr(given, split), getattr(given, f"{split}_labels", None)
            if data is not None:
                self._given[split] = inputs.checked(data), inputs.checked(labels)
            elif labels is not None:
                raise DataError(f"{split}_labels was given without {split}.")
        self._opened: tuple[dict[str, Any], Opened] | None = None

    @property
    def remedies(self) -> dict[Outcome, str]:  # type: ignore[override]
        if self._classes or self._task:
            return {}
        return {
            "one class": "Check labels or, if that is meant, pass classes.",
            "too many classes": NAME_THE_TASK,
        }

    def check_paths(self) -> None:
        inputs.refuse_missing(self._group_by, may_be_key=True)
        for split, (data, labels) in self._given.items():
            if is_table(data, self._table.column_names is not None, Listings(), split):
                refuse_missing_tables(data)
            else:
                inputs.refuse_missing(data)
            inputs.refuse_missing(labels, may_be_key=True)

    def check_settings(self, settings: Settings) -> None:
        if self.block_shuffle and settings.classes.balance != "none":
            raise DataError("block_shuffle and balance both decide the order: give only one.")
        if copies.OVERLAP in settings.drop and not self.clean:
            raise DataError(f"drop names {copies.OVERLAP!r}, but clean=False does not look for it.")

    def replaced(self, restored: Restored) -> Collection[str]:
        """Types of batches can change, and so can the names of the labels' columns."""
        known, names = restored.metadata, []
        if self._asked.out_dtype is not None:
            names.append("out_dtype")
        if self._label_out_dtype is not None:
            names.append("label_out_dtype")
        trained_table = known.get("table") or {}
        for name, asked in self._table_state().items() if known else ():
            if asked and asked != trained_table.get(name):
                raise differs_from_checkpoint(name, asked, trained_table.get(name) or None)
        if self._sizes["stride"] is not None:
            names.append("stride")
        if not known.get("label_form"):
            return names
        trained = LabelForm(known["label_form"], known["classes"])
        if self._task not in (None, trained.task):
            raise differs_from_checkpoint("task", self._task, trained.task)
        if self._classes not in (None, trained.classes):
            if trained.form == "classes" or len(self._classes or ()) != len(trained.classes):
                raise differs_from_checkpoint("classes", self._classes, trained.classes)
            names.append("classes")
        return names

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        opened, form = self._open(settings, restored), self._form(settings, restored)
        train = opened.splits["train"]
        label_shape = list(train.labels.row_shape) if train.labels else None
        extra: dict[str, Any] = {}
        if train.schema and ("table" in restored.metadata or not restored.metadata):
            own = {"schema": train.schema.state(), "categorical": self._categorical(restored)}
            extra["table"] = self._table_state() | own
        if windows := self._windows(restored):
            extra |= {"windows": {"window": windows.window, "horizon": windows.horizon}}
            extra["stride"] = windows.stride
            if form and form.task == "regression":
                label_shape = [windows.horizon, *(label_shape or ())]
        return extra | {
            "classes": list(form.classes) if form else [],
            "label_form": form and form.form,
            "label_shape": label_shape,
            "row_shapes": train.row_shapes,
            "feature_names": train.feature_names,
            "not_inputs": [*train.not_inputs, *sorted(opened.ledger.ignored)],
            "features": self._features(settings, restored).state(),
            "out_dtype": self._asked.out_dtype_names(),
            "label_out_dtype": self._label_out_dtype,
        }

    def label_key(self, settings: Settings, restored: Restored) -> str | None:
        train = self._open(settings, restored).splits["train"]
        if train.schema is None or self._categorical(restored) != "codes":
            return train.label_key
        return None if train.schema.label in (NUMBERS, CODES) else train.schema.label

    def open(self, context: Context) -> Splits:
        settings, restored, report = context.settings, context.restored, context.report
        opened, form = self._open(settings, restored), self._form(settings, restored)
        train, features = opened.splits["train"], self._features(settings, restored)
        report.ledger.merge(opened.ledger.state())
        if train.labels is None and not context.only_predicts and not restored.metadata:
            self._refuse_label_arguments()
        windows = self._windows(restored)
        if restored.metadata and not context.only_predicts:
            self._refuse_another_run(opened, form, context)
        if form and train.labels:
            are_text = train.text_labels is not None
            is_settled = self._task is not None or (windows is not None and not are_text)
            report.note(describe_task(form, train.labels, is_settled, are_text))
        self._refuse_unfit(train, windows, form, context)
        images.refuse_unfit(settings.classes.operations, train, form, self.collate_fn)
        features.state_guesses(train, self._augments_images(settings), report)
        label_dtype = context.metadata["label_out_dtype"]
        cleaner = Cleaner(
            features,
            form,
            label_dtype and number_type("label_out_dtype", label_dtype),
            self.clean,
            settings.classes.mixes_labels,
            context.only_predicts,
            settings.cache,
            report,
        )
        splits: Any = {
            name: cleaner.rows_of(name, arrays, fills_all=bool(train.table and not windows))
            for name, arrays in opened.splits.items()
        }
        if windows:
            return splits
        rule = ValidationRule(
            self.hold_out, self._group_by is not None, self._fold_column is not None
        )
        return rule.applied(splits, self.clean, context)

    def rows(self, items: Splits, context: Context) -> Splits:
        shape = self._windows(context.restored)
        if shape is None:
            return items
        fills = self._features(context.settings, context.restored).fill is not None
        exclusions, windowed = context.settings.exclusions, {}
        for name, split in items.items():
            excluded = list(split.find(exclusions)) if exclusions else []
            needs_targets = name != "predict" and not context.only_predicts
            windowed[name] = cut_into_windows(
                name, split, shape, excluded, fills, needs_targets, context.report
            )
        context.report.note(
            f"Each sample is a window of {shape.window:,} steps, and its targets are the next "
            f"{shape.horizon:,}. Rows are taken to be in order of time."
        )
        return windowed

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return ArrayViewer(items, context.classes, context.metadata["label_form"])

    def measure(self, train: SplitData[CleanedArrays], context: Context) -> dict[str, Any]:
        features, cache = self._features(context.settings, context.restored), context.settings.cache
        arrays, rows, report = train.data.arrays, rows_read_by(train), context.report
        statistics = features.measure(arrays, rows, cache, report)
        if table := context.metadata.get("table"):
            options = table["categorical"], table["min_frequency"]
            statistics["encoding"] = measure_encoding(arrays, rows, *options, cache, report).state()
        return statistics

    def notes(self, prepared: Prepared) -> Iterator[str]:
        if self.clean and not prepared.only_predicts:
            self._flag_columns(prepared)
        if "windows" in prepared.metadata:
            return
        if "val" in self._open(prepared.settings, prepared.restored).splits:
            for name, value in (("hold_out", self.hold_out), ("group_by", self._group_by)):
                if value is not None:
                    yield f"{name} splits nothing, since the data has a validation set of its own."

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, settings = prepared.split(split), prepared.settings
        arrays, labels = data.data.arrays, data.data.labels
        scalers = {
            k: Scaler(**state) for k, state in prepared.statistics.get("scalers", {}).items()
        }
        features, training = self._features(settings, prepared.restored), split == "train"
        has_table = prepared.splits.get("train", data).data.arrays.table is not None
        if split == "predict" and has_table and ONLY in arrays.inputs:
            scalers[ONLY] = filling(scalers.get(ONLY), prepared.statistics, arrays.inputs[ONLY])
        fields = {
            key: features.field(key, column, scalers.get(key), settings.classes.mixes_labels)
            for key, column in arrays.inputs.items()
        }
        last: list[images.Finish] = []
        if training and self._augments_images(settings):
            axis = features.axis(ONLY, arrays.inputs[ONLY])
            fields[ONLY], *last = images.around_augmentations(fields[ONLY], axis)
        encoding = None
        if "encoding" in prepared.statistics:
            encoding = Encoding.from_state(prepared.statistics["encoding"])
            if CATEGORIES in fields:
                keys = arrays.inputs[CATEGORIES]
                fields[CATEGORIES] = CodeField(keys, keys.dtype, encoding=encoding)
        if isinstance(data.data, WindowedArrays):
            fields, labels = _in_windows(data, fields, None if split == "predict" else labels)
        blocks = self.block_shuffle if training else None
        source = ArraySource(fields, labels, arrays.label_key, len(data.rows))
        if encoding:
            dtype = number_type("out_dtype", prepared.metadata["out_dtype"] or np.float32)
            label_key = self.label_key(settings, prepared.restored)
            source = TableSource(fields, labels, label_key, len(data.rows), encoding, dtype)
        order = BlockShuffle(data.rows, blocks) if blocks and settings.shuffle else None
        stored = [field.spans for field in source.fields]
        if self.collate_fn is not None:
            collated = CollatedArrays(source, data.names, self.collate_fn)
            return Batches(collated, order, stored=stored)
        return Batches(source, order, then=last, stored=stored)

    def has_changed(self, prepared: Prepared) -> bool:
        splits = self._opened[1].splits.values() if self._opened else ()
        if self._opened and have_changed(self._opened[1].table_files):
            return True
        return any(column.was_touched() for arrays in splits for column in arrays.columns())

    def _flag_columns(self, prepared: Prepared) -> None:
        train, val = prepared.splits["train"], prepared.splits.get("val")
        if train.data.arrays.schema is None:
            return
        # The past of a series may well tell its future.
        labels = None if "windows" in prepared.metadata else train.data.labels
        flag_columns(
            (train.data.arrays, rows_read_by(train)),
            (val.data.arrays, rows_read_by(val)) if val else None,
            labels.column if labels and not labels.column.row_shape else None,
            prepared.metadata["label_form"] == "classes",
            prepared.settings.cache,
            prepared.report,
        )

    def _refuse_unfit(
        self,
        train: SplitArrays,
        windows: WindowShape | None,
        form: LabelForm | None,
        context: Context,
    ) -> None:
        """Arguments that do not go with tables or windows, or that need a table."""
        of_tables = {
            **vars(self._table),
            "split_column": self._split_column,
            "fold_column": self._fold_column,
        }
        given = [name for name, value in of_tables.items() if value is not None]
        if train.schema is None and given:
            raise DataError(f"{given[0]} is for tables, but data holds arrays. Leave it out.")
        if (train.schema or windows) and self._augments_images(context.settings):
            raise DataError("Tables and windows are no images. Leave out cutmix and augment.")
        if self._categorical(context.restored) == "codes" and context.settings.classes.operations:
            raise DataError("Codes cannot be mixed or augmented. Leave out mixup and augment.")
        has_wide_targets = train.labels is not None and bool(train.labels.row_shape)
        if windows and has_wide_targets and context.settings.classes.mixes_labels:
            raise DataError("mixup needs one target for each step. Name one column in labels.")
        if windows and self.hold_out == "random":
            raise DataError("Windows are split by time, so hold_out cannot be 'random'.")
        if windows and form and form.task == "classification" and windows.horizon > 1:
            raise DataError(
                "The class of a window is that of the step after it, so horizon must be 1. "
                "To forecast values, give numeric labels and leave task out."
            )

    @property
    def _column_types(self) -> dict[str, ColumnType]:
        return {str(name): kind for name, kind in (self._table.column_types or {}).items()}

    def _table_state(self) -> dict[str, Any]:
        """The arguments for tables that a model depends on, as plain values."""
        table = self._table
        return {
            "categorical": table.categorical,
            "min_frequency": table.min_frequency and int(table.min_frequency),
            "column_types": self._column_types,
            "missing_values": list(map(float, table.missing_values or ())),
        }

    def _categorical(self, restored: Restored) -> Categorical:
        trained = restored.metadata.get("table", {}).get("categorical")
        return self._table.categorical or trained or "one-hot"

    def _windows(self, restored: Restored) -> WindowShape | None:
        return WindowShape.resolve(self._sizes, restored.metadata)

    def _refuse_another_run(self, opened: Opened, form: LabelForm | None, context: Context) -> None:
        """A checkpoint's run has its own classes, and its own way of holding rows out."""
        restored = context.restored
        for arrays in opened.splits.values() if form and form.form == "classes" else ():
            if form and arrays.labels and arrays.labels.row_shape in ((), (1,)):
                found = arrays.text_labels or labels_in(arrays.labels, context.settings.cache)
                restored.refuse_new_classes(spelt_as(found, form.classes))
        if restored.split is None or self._windows(restored):
            return
        trained = restored.settings
        if self.hold_out not in (None, trained.get("hold_out") or "random"):
            raise differs_from_checkpoint("hold_out", self.hold_out, trained.get("hold_out"))
        if self._table.time_column and not trained.get("time_column"):
            raise differs_from_checkpoint("time_column", self._table.time_column, None)

    def _refuse_label_arguments(self) -> None:
        arguments = {
            "task": self._task,
            "classes": self._classes,
            "label_dtype": self._formats.label_dtype,
            "label_out_dtype": self._label_out_dtype,
        }
        for name, value in arguments.items():
            if value is not None:
                raise DataError(f"{name} needs labels, but there are none. Pass labels.")

    def _augments_images(self, settings: Settings) -> bool:
        return self.collate_fn is None and images.needs_images(settings.classes.operations)

    def _open(self, settings: Settings, restored: Restored) -> Opened:
        """The arrays of each split, with the columns that a checkpoint was trained on."""
        known = restored.metadata
        trained = {name: known[name] for name in _COLUMN_METADATA if name in known}
        is_series, table = self._windows(restored) is not None, self._table
        if self._opened is None or self._opened[0] != trained:
            request = Request(
                split_column=self._split_column,
                fold_column=self._fold_column,
                time_column=as_names(table.time_column),
                ignore=sorted(settings.ignore),
                column_types=self._column_types,
                column_names=as_names(table.column_names),
                missing_values=list(map(float, table.missing_values or ())),
                decimal=table.decimal,
                separator=table.separator,
                is_series=is_series,
                feeds_label=is_series and self._task != "classification" and not self._classes,
            )
            opener = ArrayOpener(self._formats, settings.cache, trained, request)
            opened = opener.open(self._given, self._group_by)
            if is_series and opened.splits["train"].labels is None:
                _forecast_the_inputs(opened)
            self._asked.refuse_unusable(opened.splits["train"])
            self._opened = trained, opened
        return self._opened[1]

    def _features(self, settings: Settings, restored: Restored) -> Features:
        return self._asked.as_trained(
            self._open(settings, restored).splits["train"], restored.metadata
        )

    def _form(self, settings: Settings, restored: Restored) -> LabelForm | None:
        if form := restored.metadata.get("label_form"):
            return LabelForm(form, restored.metadata.get("classes", self._classes))
        train = self._open(settings, restored).splits["train"]
        if train.labels is None:
            return None
        if train.text_labels is not None:
            if self._task == "regression":
                raise DataError(
                    f"task is 'regression', but the column {train.label_name!r} holds text. "
                    "Check labels or, if it holds numbers, say so in column_types."
                )
            return LabelForm("classes", self._classes or train.text_labels)
        task = self._task or ("classification" if self._classes else None)
        if task is None and self._windows(restored) and train.labels.dtype.kind in "iuf":
            task = "regression"
        elif task is None and train.labels_have_gaps:
            task = "classification"
        form = label_form(train.labels, task, self._classes, settings.cache)
        if form.form == "classes" and not (self._task or self._classes):
            refuse_quantities(form.classes, train.labels)
        return form


def _forecast_the_inputs(opened: Opened) -> None:
    """Without labels, the targets of a window are all numeric features of the steps after it."""
    for split, arrays in opened.splits.items():
        if ONLY not in arrays.inputs:
            raise DataError("window needs values to forecast. Name them in labels.")
        if split != "predict":
            arrays.labels = arrays.inputs[ONLY]


def _in_windows(
    data: SplitData[WindowedArrays], fields: dict[str, Field], labels: Field | None
) -> tuple[dict[str, Field], Field | None]:
    shape, order = data.data.shape, data.data.order
    x: dict[str, Field] = {
        k: WindowField.over(f, 0, shape.window, order) for k, f in fields.items()
    }
    if labels is None:
        return x, None
    return x, WindowField.over(labels, shape.window, shape.horizon, order, data.labels is None)
