"""Arrays as a kind of data. They are read in place."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from datamodules.arrays import copies, images, inputs
from datamodules.arrays.categories import CodeField, TableSource, measure_encoding
from datamodules.arrays.cleaner import CleanedArrays, Cleaner, describe_task
from datamodules.arrays.column_flags import flag_columns
from datamodules.arrays.features import Features, differs_from_checkpoint
from datamodules.arrays.files import number_type
from datamodules.arrays.opener import ArrayOpener, Opened, RawFormats
from datamodules.arrays.overlap import window_gap
from datamodules.arrays.scaler import Scaler
from datamodules.arrays.source import ArraySource, CollatedArrays, Field
from datamodules.arrays.split_arrays import CATEGORIES, ONLY, SplitArrays
from datamodules.arrays.table_options import TableOptions
from datamodules.arrays.targets import label_form
from datamodules.arrays.viewer import ArrayViewer
from datamodules.arrays.window_field import WindowField
from datamodules.arrays.windows import WindowedArrays, WindowShape, cut_into_windows
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.block_shuffle import BlockShuffle
from datamodules.loading.rows import Rows
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.sources.ledger import Ledger
from datamodules.tables.encoding import CODES, NUMBERS, Categorical, Encoding
from datamodules.tables.schema import Request
from datamodules.targets.forms import LabelForm, Task

# What a checkpoint says of the columns. The data is opened again if that changes.
_COLUMN_METADATA = ("feature_names", "row_shapes", "not_inputs", "table")


class ArrayData(Kind):
    """Each split is some columns of one length: the inputs, and their labels and groups."""

    flag_kinds = (copies.OVERLAP,)
    restorable = (
        *("normalize", "fill", "feature_axis", "channels_first", "classes", "task"),
        *("out_dtype", "label_out_dtype", "hold_out"),
        *("categorical", "min_frequency", "column_types", "window", "horizon", "stride"),
    )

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
        hold_out: Literal["random", "tail"] | None,
        fill: Any,
        classes: list[Any] | None,
        feature_axis: Any,
        channels_first: bool | None,
        out_dtype: Any,
        label_dtype: Any,
        label_out_dtype: Any,
        block_shuffle: int | None,
        categorical: Categorical | None,
        min_frequency: int | None,
        column_types: dict[str, Any] | None,
        decimal: str | None,
        window: int | None,
        horizon: int | None,
        stride: int | None,
    ) -> None:
        self._table_options = TableOptions(categorical, min_frequency, column_types, decimal)
        sizes = {"window": window, "horizon": horizon, "stride": stride}
        self._sizes = {name: checks.optional_whole_number(name, n) for name, n in sizes.items()}
        self.clean, self.collate_fn = checks.switch("clean", clean), collate_fn
        self.hold_out = checks.one_of("hold_out", hold_out, ("random", "tail", None))
        self.block_shuffle = checks.optional_whole_number("block_shuffle", block_shuffle)
        self._task = checks.one_of("task", task, (*get_args(Task), None))
        self._classes = None if classes is None else inputs.class_list(classes)
        self._asked = Features(normalize, fill, feature_axis, out_dtype, channels_first)
        self._label_out_dtype = None
        if label_out_dtype is not None:
            self._label_out_dtype = number_type("label_out_dtype", label_out_dtype).name
        self._formats = RawFormats(shape, dtype, label_dtype)
        self._group_by = inputs.checked(group_by)
        self._given = {"train": (inputs.checked(data), inputs.checked(labels))}
        others = {"val": (val, val_labels), "test": (test, test_labels), "predict": (predict, None)}
        for split, (rows, answers) in others.items():
            if rows is not None:
                self._given[split] = inputs.checked(rows), inputs.checked(answers)
            elif answers is not None:
                raise DataError(f"{split}_labels was given without {split}.")
        if hold_out == "tail" and group_by is not None and window is None:
            raise DataError("hold_out='tail' and group_by both decide the split: give only one.")
        self._opened: tuple[dict[str, Any], Opened] | None = None
        self._copies: copies.Copies | None = None

    def check_paths(self) -> None:
        inputs.refuse_missing(self._group_by, may_be_key=True)
        for data, labels in self._given.values():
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
        self._table_options.refuse_changes(known)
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
        if train.schema:
            extra["table"] = self._table_options.state(train.schema)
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
        # A checkpoint decides the inputs, and data to predict on need not have labels.
        if not context.only_predicts and not restored.metadata:
            if opened.objection:
                raise DataError(opened.objection)
            if train.labels is None:
                self._refuse_label_arguments()
        windows = self._windows(restored)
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
            settings.cache,
            report,
        )
        splits: Any = {
            name: cleaner.rows_of(name, arrays) for name, arrays in opened.splits.items()
        }
        if windows is None:
            splits["train"] = self._without_leaks(splits, context)
        return splits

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
        statistics = {"scalers": features.measure(arrays, rows, cache, report)}
        if table := context.metadata.get("table"):
            options = table["categorical"], table["min_frequency"]
            statistics["encoding"] = measure_encoding(arrays, rows, *options, cache, report).state()
        return statistics

    def notes(self, prepared: Prepared) -> Iterator[str]:
        splits = prepared.splits
        if self.clean and not prepared.only_predicts:
            self._flag_columns(prepared)
        if "windows" in prepared.metadata:
            return
        if "val" in self._open(prepared.settings, prepared.restored).splits:
            for name, value in (("hold_out", self.hold_out), ("group_by", self._group_by)):
                if value is not None:
                    yield f"{name} splits nothing, since the data has a validation set of its own."
        elif self._copies is not None and "val" in splits:
            sentence = copies.describe_copies(self._copies, splits["train"], splits["val"])
            if sentence:
                yield sentence

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, settings = prepared.split(split), prepared.settings
        arrays, labels = data.data.arrays, data.data.labels
        scalers = {
            k: Scaler(**state) for k, state in prepared.statistics.get("scalers", {}).items()
        }
        features, training = self._features(settings, prepared.restored), split == "train"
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
        if self._opened and any(store.has_changed() for store in self._opened[1].stores):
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
        if train.schema is None and (given := self._table_options.given):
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

    def _categorical(self, restored: Restored) -> Categorical:
        trained = restored.metadata.get("table", {}).get("categorical")
        return self._table_options.categorical or trained or "one-hot"

    def _windows(self, restored: Restored) -> WindowShape | None:
        return WindowShape.resolve(self._sizes, restored.metadata)

    def _without_leaks(self, splits: Splits, context: Context) -> SplitData[CleanedArrays]:
        """The training data, set up so that what is carved from it shares nothing with the rest."""
        train, report = splits["train"], context.report
        arrays, keys = train.data.arrays, list(train.data.arrays.inputs)
        will_be_carved = "val" not in splits and context.settings.split_rule.val_split != 0
        gap = window_gap(list(arrays.inputs.values()), arrays.labels) if will_be_carved else 0
        if gap and (self.hold_out == "random" or arrays.groups is not None):
            argument = "hold_out='random'" if arrays.groups is None else "group_by"
            report.note(
                f"The rows are overlapping windows, and {argument} decides the split. Rows on its "
                "two sides share values if they are neighbours in one series."
            )
        elif gap:
            report.ledger.note_choice(
                "the validation split",
                "one unbroken stretch, since the rows are overlapping windows of a series",
                "hold_out or val",
            )
            train = replace(train, hold_out="tail", gap=gap)
        if self.hold_out == "tail":
            train = replace(train, hold_out="tail")
        if self.clean and ((will_be_carved and not gap) or splits.keys() & {"val", "test"}):
            columns = {name: [s.data.arrays.inputs[k] for k in keys] for name, s in splits.items()}
            train, self._copies = copies.with_copies_together(
                {**splits, "train": train}, columns, context.settings.cache, report
            )
        return train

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
        is_series, options = self._windows(restored) is not None, self._table_options
        if self._opened is None or self._opened[0] != trained:
            request = Request(
                ignore=tuple(sorted(settings.ignore)),
                column_types=options.types,
                decimal=options.decimal,
                is_series=is_series,
                feeds_label=is_series and self._task != "classification" and not self._classes,
            )
            ledger, prefers_tables = Ledger(settings.ignore), is_series or bool(options.given)
            opener = ArrayOpener(
                self._formats, settings.cache, ledger, trained, request, prefers_tables
            )
            opened = opener.open_or_recall(self._given, self._group_by)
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
                    f"task is 'regression', but the column {train.side_names[0]!r} holds text. "
                    "Check labels or, if it holds numbers, say so in column_types."
                )
            return LabelForm("classes", self._classes or train.text_labels)
        task = self._task or ("classification" if self._classes else None)
        if task is None and self._windows(restored) and train.labels.dtype.kind in "iuf":
            task = "regression"
        elif task is None and train.labels_have_gaps:
            task = "classification"
        return label_form(train.labels, task, self._classes, settings.cache)


def rows_read_by(split: SplitData[Any]) -> Rows:
    """The rows of the arrays that a split's samples hold."""
    is_windowed = isinstance(split.data, WindowedArrays)
    return split.data.rows_within(split.rows) if is_windowed else split.rows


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
