"""Arrays as a kind of data. They are read in place."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, Literal, get_args

from datamodules.arrays import copies, images, inputs
from datamodules.arrays.cleaner import CleanedArrays, Cleaner, describe_task
from datamodules.arrays.features import Features, differs_from_checkpoint
from datamodules.arrays.files import number_type
from datamodules.arrays.opener import ArrayOpener, Opened, RawFormats
from datamodules.arrays.overlap import window_gap
from datamodules.arrays.read_ahead import ReadAhead
from datamodules.arrays.scaler import scalers_in
from datamodules.arrays.source import ArraySource, CollatedArrays
from datamodules.arrays.split_arrays import ONLY
from datamodules.arrays.targets import label_form
from datamodules.arrays.viewer import ArrayViewer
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
from datamodules.sources.ledger import Ledger
from datamodules.targets.forms import LabelForm, Task

# What a checkpoint says of the columns. The data is opened again if that changes.
_COLUMN_METADATA = ("feature_names", "row_shapes", "not_inputs")


class ArrayData(Kind):
    """Each split is some columns of one length: the inputs, and their labels and groups."""

    flag_kinds = (copies.OVERLAP,)
    restorable = (
        *("normalize", "fill", "feature_axis", "channels_first", "classes", "task"),
        *("out_dtype", "label_out_dtype", "hold_out"),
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
    ) -> None:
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
        self._group_by = inputs.checked(group_by, may_be_key=True)
        self._given = {"train": (inputs.checked(data), inputs.checked(labels, may_be_key=True))}
        others = {"val": (val, val_labels), "test": (test, test_labels), "predict": (predict, None)}
        for split, (rows, answers) in others.items():
            if rows is not None:
                self._given[split] = inputs.checked(rows), inputs.checked(answers, may_be_key=True)
            elif answers is not None:
                raise DataError(f"{split}_labels was given without {split}.")
        if hold_out == "tail" and group_by is not None:
            raise DataError("hold_out='tail' and group_by both decide the split: give only one.")
        self._opened: tuple[dict[str, Any], Opened] | None = None
        self._copies: copies.Copies | None = None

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
        return {
            "classes": list(form.classes) if form else [],
            "label_form": form and form.form,
            "label_shape": train.labels and list(train.labels.row_shape),
            "row_shapes": train.row_shapes,
            "feature_names": train.feature_names,
            "not_inputs": [*train.not_inputs, *sorted(opened.ledger.ignored)],
            "features": self._features(settings, restored).state(),
            "out_dtype": self._asked.out_dtype_names(),
            "label_out_dtype": self._label_out_dtype,
        }

    def label_key(self, settings: Settings, restored: Restored) -> str | None:
        return self._open(settings, restored).splits["train"].label_key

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
        if form and train.labels:
            report.note(describe_task(form, train.labels, self._task is not None))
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
        splits["train"] = self._without_leaks(splits, context)
        return splits

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return ArrayViewer(items, context.classes, context.metadata["label_form"])

    def measure(self, train: SplitData[CleanedArrays], context: Context) -> dict[str, Any]:
        features, cache = self._features(context.settings, context.restored), context.settings.cache
        return {"scalers": features.measure(train.data.arrays, train.rows, cache, context.report)}

    def notes(self, prepared: Prepared) -> Iterator[str]:
        splits = prepared.splits
        if "val" in self._given:
            for name, value in (("hold_out", self.hold_out), ("group_by", self._group_by)):
                if value is not None:
                    yield f"{name} splits nothing, since the data has a validation set of its own."
        elif self._copies is not None and "val" in splits:
            sentence = copies.describe_copies(self._copies, splits["train"], splits["val"])
            if sentence:
                yield sentence

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, settings = prepared.split(split), prepared.settings
        arrays, labels, scalers = (
            data.data.arrays,
            data.data.labels,
            scalers_in(prepared.statistics),
        )
        features, training = self._features(settings, prepared.restored), split == "train"
        fields = {
            key: features.field(key, column, scalers.get(key), settings.classes.mixes_labels)
            for key, column in arrays.inputs.items()
        }
        last: list[images.Finish] = []
        if training and self._augments_images(settings):
            axis = features.axis(ONLY, arrays.inputs[ONLY])
            fields[ONLY], *last = images.around_augmentations(fields[ONLY], axis)
        columns = [field.column for field in (*fields.values(), labels) if field]
        blocks = self.block_shuffle if training else None
        read_ahead = ReadAhead(columns, len(data.rows), blocks or 1)
        source = ArraySource(fields, labels, arrays.label_key, read_ahead)
        order = BlockShuffle(data.rows, blocks) if blocks and settings.shuffle else None
        if self.collate_fn is not None:
            return Batches(CollatedArrays(source, data.names, self.collate_fn), order)
        return Batches(source, order, then=last)

    def has_changed(self, prepared: Prepared) -> bool:
        splits = self._opened[1].splits.values() if self._opened else ()
        return any(column.was_touched() for arrays in splits for column in arrays.columns())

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
            report.ledger.guess(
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
        if self._opened is None or self._opened[0] != trained:
            opener = ArrayOpener(self._formats, settings.cache, Ledger(settings.ignore), trained)
            opened = opener.open_all(self._given, self._group_by)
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
        task = self._task or ("classification" if self._classes or train.labels_have_gaps else None)
        return label_form(train.labels, task, self._classes, settings.cache)
