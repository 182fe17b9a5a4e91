"""From a split's arrays to its cleaned rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from datamodules.arrays.cleaning import ColumnCheck, altered, largest_in
from datamodules.arrays.column import Column
from datamodules.arrays.features import Features
from datamodules.arrays.source import Field
from datamodules.arrays.split_arrays import ONLY, SplitArrays
from datamodules.arrays.targets import fold_numbers_of, group_keys, number_labels
from datamodules.cache import Cache, digest
from datamodules.errors import DataError
from datamodules.loading.rows import Rows
from datamodules.preparing.report import Described, Report
from datamodules.preparing.split_data import Numbered, Selection, SplitData
from datamodules.tables.schema import category_key, category_of, describe_lookalikes
from datamodules.targets.forms import LabelForm

NOT_FINITE, UNLABELLED, NOT_A_NUMBER = "not finite", "unlabelled", "not a number"
_FEW_VALUES = 20
_NO_ROWS = np.empty(0, np.int64)
_FORM_SENTENCES = {
    "one-hot": "One-hot rows arrive as class numbers.",
    "multi-label": "A sample can have several classes: labels are rows of zeros and ones.",
    "soft": "Labels are rows of class probabilities.",
    "ids": "Labels arrive as they are, in shape {shape}.",
}


@dataclass(frozen=True)
class CleanedArrays:
    """A split's arrays, with its labels as batches hold them."""

    arrays: SplitArrays
    labels: Field | None


@dataclass(frozen=True)
class Cleaner:
    """Numbers the labels, and leaves out what a model cannot learn from.

    Attributes:
        clean: Whether all values are read. Otherwise only class labels and a few rows are.
        mixed: Whether rows are blended, which makes them floats.
    """

    features: Features
    form: LabelForm | None
    label_out_dtype: np.dtype | None
    clean: bool
    mixed: bool
    only_predicts: bool
    cache: Cache
    report: Report

    def rows_of(self, split: str, arrays: SplitArrays, fills_all: bool) -> SplitData[CleanedArrays]:
        """With `fills_all`, prediction fills in for missing inputs, so every row gets an answer."""
        names = Numbered(split, len(arrays))
        if lookalikes := describe_lookalikes(
            str(arrays.label_name), map(str, arrays.text_labels or ())
        ):
            self.report.note(lookalikes)
        for name in arrays.table.found["rounded"] if arrays.table else ():
            self.report.note(
                f"Digits are lost in column {name!r}, whose numbers are too long for float64. "
                "If they are ids, pass a dict, with them under a key of their own."
            )
        labels, numbers, unlabelled = self._labels(arrays, names)
        self._name_bad_cells(arrays, names)
        is_predicted = split == "predict" or self.only_predicts
        unusable = self._unusable(arrays, names, unlabelled, fills_all and is_predicted)
        to_predict = Rows(len(arrays)).without(_NO_ROWS if fills_all else unusable)
        is_regression = self.form is not None and self.form.form == "values"
        return SplitData(
            CleanedArrays(arrays, labels),
            Rows(len(arrays)).without(np.concatenate([unlabelled, unusable])),
            names,
            numbers,
            split_keys=group_keys(arrays, self.cache),
            folds=fold_numbers_of(arrays),
            target_values=labels.column.take_few if labels and is_regression else None,
            fingerprint=digest([column.fingerprint for column in arrays.columns()]),
            rows_to_predict=to_predict if len(unlabelled) or fills_all else None,
        )

    def _labels(
        self, arrays: SplitArrays, names: Numbered
    ) -> tuple[Field | None, np.ndarray | None, np.ndarray]:
        """The labels' field, each row's class number, and the rows that have no label."""
        column = arrays.labels
        if column is None or self.form is None:
            return None, None, _NO_ROWS
        is_whole = self.form.is_numbered or self.form.form == "ids"
        dtype = self.label_out_dtype or np.dtype(np.int64 if is_whole else np.float32)
        numbers = None
        if self.form.is_numbered:
            if altered(np.arange(len(self.form.classes))[-2:], dtype).any():
                raise DataError(
                    f"label_out_dtype is {dtype}, which cannot number "
                    f"{len(self.form.classes):,} classes. Leave it out."
                )
            reasons: Any = f"no label in {column.name}"
            shard, lost = number_labels(column, _as_stored(self.form.classes, arrays), self.cache)
            column, numbers = Column([shard]), shard.checked()
        else:
            features = arrays.feature_names if column is arrays.inputs.get(ONLY) else ()
            check = ColumnCheck(column, dtype, largest_in(dtype), "label_out_dtype", features)
            reasons = self._run(check)
            lost = reasons.rows
        items, remedy = Selection(names, lost), "Label them, or leave them out."
        self.report.add(UNLABELLED, "dropped", names.prefix, items, reasons, remedy=remedy)
        return Field(column, dtype), numbers, lost

    def _unusable(
        self, arrays: SplitArrays, names: Numbered, unlabelled: np.ndarray, fills: bool
    ) -> np.ndarray:
        """The rows with NaN or infinity that nothing fills. Each is reported only once."""
        unusable = _NO_ROWS
        remedy = "Set fill='mean' (or 'median', or a number), or name those features in ignore."
        for key, column in arrays.inputs.items():
            faults = self._run(self.features.check(key, arrays, self.mixed))
            new = faults.besides(np.concatenate([unlabelled, unusable]))
            action: Any = "changed" if fills or self.features.fills(key, column) else "dropped"
            items = Selection(names, new.rows)
            self.report.add(NOT_FINITE, action, names.prefix, items, new, remedy=remedy)
            if action == "dropped":
                unusable = np.concatenate([unusable, faults.rows])
        return unusable

    def _name_bad_cells(self, arrays: SplitArrays, names: Numbered) -> None:
        """They are stored as NaN, so their rows are then dropped or filled like any others."""
        cells = arrays.table.found["bad_cells"] if arrays.table else []
        reasons = Described(
            np.arange(len(cells)), partial(_bad_cell, next(arrays.columns()), cells)
        )
        items = Selection(names, np.array([row for row, *_ in cells], np.int64))
        self.report.add(NOT_A_NUMBER, "noted", names.prefix, items, reasons)

    def _run(self, check: ColumnCheck) -> Any:
        faults, lost_digits = check.run(self.clean, self.cache)
        if lost_digits:
            self.report.note(lost_digits)
        return faults


def _bad_cell(column: Column, cells: list[Any], position: int) -> str:
    row, name, text = cells[position]
    return f"{text!r} in column {name!r} of {column.describe_row(row)}"


def _as_stored(classes: list[Any], arrays: SplitArrays) -> list[Any]:
    """The classes as the column of labels holds them."""
    if arrays.text_labels is None or arrays.table is None:
        return classes
    spellings = list(map(category_of, classes))
    if unknown := sorted(set(arrays.table.found["labels"]) - set(spellings)):
        raise DataError(
            f"{next(arrays.columns()).name} has the label {unknown[0]!r}, which is not among the "
            f"classes {classes[:_FEW_VALUES]}. List them all in classes."
        )
    return list(map(category_key, spellings))


def describe_task(form: LabelForm, labels: Column, was_asked: bool, are_text: bool = False) -> str:
    """What the labels were taken for, and how to say otherwise."""
    has_gaps = form.task == "classification" and labels.dtype.kind == "f"
    stored: Any = "whole numbers" if has_gaps else labels.dtype
    if are_text:
        stored = "text"
    sentences = [f"task={form.task}" + ("." if was_asked else f", since the labels are {stored}.")]
    if form.form == "values":
        values = np.unique(next(labels.blocks())[1])
        values = values[np.isfinite(values)]
        if not was_asked and len(values) <= _FEW_VALUES and (values == values.round()).all():
            sentences.append("If they are classes, set task='classification'.")
    elif form.form == "classes":
        moved = next((at for at, label in enumerate(form.classes) if label != at), None)
        if moved is not None:
            sentences.append(
                "Labels are numbered by their place in `classes`, "
                f"so {form.classes[moved]!r} arrives as {moved}."
            )
        are_numbers = labels.dtype.kind in "iuf" and not are_text
        if not was_asked and are_numbers and len(form.classes) > _FEW_VALUES:
            sentences.append("If they are quantities, set task='regression'.")
    else:
        sentences.append(_FORM_SENTENCES[form.form].format(shape=labels.row_shape))
    return " ".join(sentences)
