"""Arrays as a kind of data. They are read in place."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from datamodules.arrays import features, images, inputs, targets
from datamodules.arrays.arguments import ArrayArguments, checked_arguments, refuse_unused
from datamodules.arrays.cleaning import clean_rows
from datamodules.arrays.column_flags import flag_columns
from datamodules.arrays.copies import OVERLAP
from datamodules.arrays.hold_out import with_validation_rule
from datamodules.arrays.opener import Opener, given_splits
from datamodules.arrays.scaler import Scaler
from datamodules.arrays.source import ArraySource, CleanedArrays, CodeField, CollatedArrays
from datamodules.arrays.split_arrays import CATEGORIES, ONLY, SplitArrays
from datamodules.arrays.viewer import ArrayViewer
from datamodules.arrays.windows import WindowedArrays, WindowShape, cut_into_windows, rows_read_by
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
from datamodules.sources.ledger import Ledger
from datamodules.tables.encoding import CODES, NUMBERS, Encoding
from datamodules.tables.schema import Request, TableArguments, checked_table_arguments
from datamodules.targets.classes import notes_on_odd_classes
from datamodules.targets.forms import LabelForm

# A checkpoint's model depends on these arguments. Its metadata has them under these keys.
_FIXED = {
    "features": ("normalize", "fill", "feature_axis", "channels_first"),
    "windows": ("window", "horizon"),
    "table": ("categorical", "min_frequency", "column_types", "missing_values"),
}
_CHANGEABLE = ("out_dtype", "label_out_dtype", "stride")
# What a checkpoint says of the columns. The data is opened again if that changes.
_COLUMN_METADATA = ("feature_names", "row_shapes", "not_inputs", "table")


class ArrayData(Kind):
    """Each split is some columns of one length: the inputs, and their labels and groups."""

    flag_kinds = (OVERLAP, *GROUP_FLAGS)
    restorable = (
        *(name for names in _FIXED.values() for name in names),
        *(*_CHANGEABLE, "classes", "task", "hold_out", "time_column"),
    )

    def __init__(
        self,
        given: ArrayArguments,
        table: TableArguments,
        split_column: str | None,
        fold_column: str | None,
    ) -> None:
        self.given, self.collate_fn = checked_arguments(given), given.collate_fn
        self._table = checked_table_arguments(table)
        self._table |= {"split_column": split_column, "fold_column": fold_column}
        self._opened: tuple[dict[str, Any], dict[str, SplitArrays], Ledger] | None = None

    @property
    def remedies(self) -> dict[Outcome, str]:  # type: ignore[override]
        if self.given.classes or self.given.task:
            return {}
        return {
            "one class": "Check labels or, if that is meant, pass classes.",
            "too many classes": targets.NAME_THE_TASK,
        }

    def check_paths(self) -> None:
        inputs.refuse_missing(self.given.group_by, may_be_key=True)
        for data, labels in given_splits(self.given).values():
            inputs.refuse_missing(data)
            inputs.refuse_missing(labels, may_be_key=True)

    def check_settings(self, settings: Settings) -> None:
        if self.given.block_shuffle and settings.classes.balance != "none":
            raise DataError("block_shuffle and balance both decide the order: give only one.")
        if OVERLAP in settings.drop and not self.given.clean:
            raise DataError(f"drop names {OVERLAP!r}, but clean=False does not look for it.")

    def replaced(self, restored: Restored) -> Collection[str]:
        """Types of batches can change, and so can the names of the labels' columns."""
        known, given = restored.metadata, self.given
        asked = vars(given) | self._table
        for key, names in _FIXED.items() if known else ():
            for name in names:
                _refuse_other(name, asked[name], known.get(key, {}).get(name))
        changed = [name for name in _CHANGEABLE if asked[name] is not None]
        if known.get("label_form"):
            trained = LabelForm(known["label_form"], known["classes"])
            _refuse_other("task", given.task, trained.task)
            if trained.form != "classes" and len(given.classes or ()) == len(trained.classes):
                return [*changed, *restored.changed_by({"classes": given.classes or []})]
            _refuse_other("classes", given.classes, trained.classes)
        return changed

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        """By the arguments and the data. A checkpoint's values then take the place of these."""
        (splits, ledger), given = self._open(settings, restored), self.given
        train, form = splits["train"], self._form(settings, restored)
        roles = [name for name in (train.label_name, *train.group_names) if name is not None]
        metadata: dict[str, Any] = {
            "classes": list(form.classes) if form else [],
            "label_form": form and form.form,
            "label_shape": list(train.labels.row_shape) if train.labels else None,
            "row_shapes": train.row_shapes,
            "feature_names": train.feature_names,
            "not_inputs": [*(n for n in roles if n not in train.inputs), *sorted(ledger.ignored)],
            "features": {
                "normalize": given.normalize,
                "fill": given.fill,
                "feature_axis": given.feature_axis,
                "channels_first": bool(given.channels_first),
                "floats": [key for key, column in train.inputs.items() if column.dtype.kind == "f"],
            },
            "out_dtype": given.out_dtype,
            "label_out_dtype": given.label_out_dtype,
        }
        if train.schema and not restored.metadata:
            metadata["table"] = {name: self._table[name] for name in _FIXED["table"]}
            metadata["table"]["categorical"] = self._table["categorical"] or "one-hot"
            metadata["table"]["schema"] = train.schema.state()
        if self._is_series(restored):
            metadata["windows"] = {"window": given.window, "horizon": given.horizon or 1}
            metadata["stride"] = given.stride or 1
            if form and form.task == "regression":
                metadata["label_shape"] = [given.horizon or 1, *(metadata["label_shape"] or ())]
        return metadata

    def label_key(self, context: Context) -> str | None:
        """Where a dict batch holds its labels."""
        train = self._open(context.settings, context.restored)[0]["train"]
        if train.schema is None or not _has_codes(context):
            return train.label_key
        return None if train.schema.label in (NUMBERS, CODES) else train.schema.label

    def open(self, context: Context) -> Splits:
        settings, restored, report = context.settings, context.restored, context.report
        (opened, ledger), form = self._open(settings, restored), self._form(settings, restored)
        train, is_series = opened["train"], self._is_series(restored)
        report.ledger.merge(ledger.state())
        refuse_unused(self.given, self._table, train, context)
        self._refuse_conflicts(train, form, context)
        if restored.metadata and not context.only_predicts:
            self._refuse_another_run(opened, form, context)
        if form and train.labels:
            is_settled = bool(self.given.task or (is_series and train.text_labels is None))
            report.note(targets.describe_task(form, train, is_settled))
        images.refuse_unfit(settings.classes.operations, train, form, self.collate_fn)
        features.report_choices(train, self._augments_images(settings), context)
        splits: Any = {
            name: clean_rows(name, arrays, form, self.given.clean, context)
            for name, arrays in opened.items()
        }
        if is_series:
            return splits
        return with_validation_rule(splits, self.given, self._table["fold_column"], context)

    def rows(self, items: Splits, context: Context) -> Splits:
        if "windows" not in context.metadata:
            return items
        shape = WindowShape(**context.metadata["windows"], stride=context.metadata["stride"])
        windowed = {
            name: cut_into_windows(name, split, shape, context) for name, split in items.items()
        }
        context.report.note(
            f"Each sample is a window of {shape.window:,} steps, and its targets are the next "
            f"{shape.horizon:,}. Rows are taken to be in order of time."
        )
        return windowed

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return ArrayViewer(items, context.classes, context.metadata["label_form"])

    def measure(self, train: SplitData[CleanedArrays], context: Context) -> dict[str, Any]:
        return features.measure(train.data.arrays, rows_read_by(train), context)

    def notes(self, prepared: Prepared) -> Iterator[str]:
        opened = self._open(prepared.settings, prepared.restored)[0]
        if self.given.clean and opened["train"].table and not prepared.only_predicts:
            flag_columns(prepared)
        yield from notes_on_odd_classes([one for one in prepared.classes if isinstance(one, str)])
        for name in ("hold_out", "group_by") if "windows" not in prepared.metadata else ():
            if "val" in opened and getattr(self.given, name) is not None:
                yield f"{name} splits nothing, since the data has a validation set of its own."

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, settings, statistics = prepared.split(split), prepared.settings, prepared.statistics
        arrays, labels = data.data.arrays, data.data.labels
        scalers = {key: Scaler(**state) for key, state in statistics.get("scalers", {}).items()}
        if split == "predict" and arrays.table and ONLY in arrays.inputs:
            scalers[ONLY] = features.with_medians(
                scalers.get(ONLY), statistics, arrays.inputs[ONLY]
            )
        by_key, training = features.features_of(arrays, prepared.metadata), split == "train"
        fields = {
            key: feature.field(scalers.get(key), settings.classes.mixes_labels)
            for key, feature in by_key.items()
        }
        last: list[images.Finish] = []
        if training and self._augments_images(settings):
            fields[ONLY], *last = images.around_augmentations(fields[ONLY], by_key[ONLY].axis)
        encoding = Encoding.from_state(statistics["encoding"]) if "encoding" in statistics else None
        if encoding and (keys := arrays.inputs.get(CATEGORIES)):
            fields[CATEGORIES] = CodeField(keys, keys.dtype, encoding=encoding)
        if isinstance(data.data, WindowedArrays):
            labels = None if split == "predict" else labels
            fields, labels = data.data.in_windows(fields, labels, data.labels is not None)
        label_key = self.label_key(prepared)
        dtype = np.dtype((encoding and prepared.metadata["out_dtype"]) or np.float32)
        source = ArraySource(fields, labels, label_key, len(data.rows), encoding, dtype)
        blocks = self.given.block_shuffle if training and settings.shuffle else None
        order = BlockShuffle(data.rows, blocks) if blocks else None
        stored = [field.spans for field in source.fields]
        if self.collate_fn is not None:
            return Batches(
                CollatedArrays(source, data.names, self.collate_fn), order, stored=stored
            )
        return Batches(source, order, then=last, stored=stored)

    def has_changed(self, prepared: Prepared) -> bool:
        return bool(self._opened and any(one.has_changed() for one in self._opened[1].values()))

    def _is_series(self, restored: Restored) -> bool:
        return bool(self.given.window) or "windows" in restored.metadata

    def _form(self, settings: Settings, restored: Restored) -> LabelForm | None:
        if form := restored.metadata.get("label_form"):
            return LabelForm(form, restored.metadata.get("classes", self.given.classes))
        train, is_series = self._open(settings, restored)[0]["train"], self._is_series(restored)
        given = self.given
        return targets.label_form(train, given.task, given.classes, is_series, settings.cache)

    def _open(
        self, settings: Settings, restored: Restored
    ) -> tuple[dict[str, SplitArrays], Ledger]:
        """The arrays of each split, with the columns that a checkpoint was trained on."""
        known, given = restored.metadata, self.given
        trained = {name: known[name] for name in _COLUMN_METADATA if name in known}
        if self._opened is None or self._opened[0] != trained:
            is_series, fields = self._is_series(restored), Request.__dataclass_fields__
            asked = {name: value for name, value in self._table.items() if value is not None}
            request = Request(
                **{name: value for name, value in asked.items() if name in fields},
                ignore=sorted(settings.ignore),
                is_series=is_series,
                feeds_label=is_series and given.task != "classification" and not given.classes,
            )
            ledger = Ledger(request.ignore)
            splits = Opener(given, request, trained, settings.cache, ledger).open()
            self._opened = trained, splits, ledger
        return self._opened[1:]

    def _augments_images(self, settings: Settings) -> bool:
        return self.collate_fn is None and images.needs_images(settings.classes.operations)

    def _refuse_conflicts(
        self, train: SplitArrays, form: LabelForm | None, context: Context
    ) -> None:
        """Arguments that do not go with tables or windows."""
        mixing, windows = context.settings.classes, context.metadata.get("windows")
        if (train.table or windows) and self._augments_images(context.settings):
            raise DataError("Tables and windows are no images. Leave out cutmix and augment.")
        if _has_codes(context) and mixing.operations:
            raise DataError("Codes cannot be mixed or augmented. Leave out mixup and augment.")
        if windows and train.labels and train.labels.row_shape and mixing.mixes_labels:
            raise DataError("mixup needs one target for each step. Name one column in labels.")
        if windows and self.given.hold_out == "random":
            raise DataError("Windows are split by time, so hold_out cannot be 'random'.")
        if windows and form and form.task == "classification" and windows["horizon"] > 1:
            raise DataError(
                "The class of a window is that of the step after it, so horizon must be 1. "
                "To forecast values, give numeric labels and leave task out."
            )

    def _refuse_another_run(
        self, opened: Mapping[str, SplitArrays], form: LabelForm | None, context: Context
    ) -> None:
        """A checkpoint's run has its own classes, and its own way of holding rows out."""
        restored = context.restored
        for arrays in opened.values():
            if form and form.form == "classes":
                found = targets.labels_in(arrays, form.classes, context.settings.cache)
                restored.refuse_new_classes(found)
        if restored.split is not None and not self._is_series(restored):
            trained = restored.settings.get("hold_out") or "random"
            _refuse_other("hold_out", self.given.hold_out, trained)


def _has_codes(context: Context) -> bool:
    return context.metadata.get("table", {}).get("categorical") == "codes"


def _refuse_other(argument: str, given: Any, trained: Any) -> None:
    if given is None or given == trained or (given in ({}, []) and not trained):
        return
    before = f"without {argument}" if trained is None else f"with {argument}={trained!r:.200}"
    raise DataError(
        f"{argument} is {given!r:.200}, but the checkpoint was trained {before}, and its run "
        f"depends on that. Leave {argument} out or, to train on in another way, take only the "
        "weights, with --init_from or load_from_checkpoint."
    )
