"""From arrays to the rows that are trained on: what is left out, and how validation is held out."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from datamodules.arrays import targets
from datamodules.arrays.arguments import ArrayArguments
from datamodules.arrays.cleaning import altered, find_faults, largest_in
from datamodules.arrays.column import Column
from datamodules.arrays.copies import with_identities
from datamodules.arrays.features import Features
from datamodules.arrays.overlap import window_gap
from datamodules.arrays.source import CleanedArrays, Field
from datamodules.arrays.split_arrays import SplitArrays
from datamodules.arrays.windows import best_reading
from datamodules.cache import digest
from datamodules.errors import DataError
from datamodules.loading.rows import Rows
from datamodules.preparing.kind import Context
from datamodules.preparing.report import Described, Report
from datamodules.preparing.split_data import Numbered, Selection, SplitData, Splits
from datamodules.tables.schema import describe_lookalikes
from datamodules.targets.forms import LabelForm

NOT_FINITE, UNLABELLED, NOT_A_NUMBER = "not finite", "unlabelled", "not a number"
_FILL = "Set fill='mean' (or 'median', or a number), or name those features in ignore."
_FEWEST_GROUPS = 5
_NO_ROWS = np.empty(0, np.int64)


def clean_rows(
    split: str,
    arrays: SplitArrays,
    features: Features,
    form: LabelForm | None,
    reads_all: bool,
    context: Context,
) -> SplitData[CleanedArrays]:
    """Numbers the labels, and leaves out the rows that a model cannot learn from."""
    names, report = Numbered(split, len(arrays)), context.report
    labels, numbers, unlabelled = _labels(arrays, form, names, reads_all, context)
    _report_cells(arrays, names, report)
    # A table's rows are all predicted, with medians for what they lack.
    predicts_all = arrays.table is not None and "windows" not in context.metadata
    is_predicted = predicts_all and (split == "predict" or context.only_predicts)
    unusable = _NO_ROWS
    for key, column in arrays.inputs.items():
        dtype, limit = features.checked_dtype(key, column, context), features.limit(key, column)
        faults = find_faults(column, dtype, limit, "out_dtype", arrays, reads_all, context)
        new = faults.besides(np.concatenate([unlabelled, unusable]))
        action: Any = "changed" if is_predicted or features.fills(key, column) else "dropped"
        report.add(NOT_FINITE, action, split, Selection(names, new.rows), new, remedy=_FILL)
        if action == "dropped":
            unusable = np.concatenate([unusable, faults.rows])
    if split == "train" and len(unusable):
        report.note(f"Rows with missing values are left out. To keep them: {_FILL}")
    to_predict = Rows(len(arrays)).without(_NO_ROWS if predicts_all else unusable)
    return SplitData(
        CleanedArrays(arrays, labels),
        Rows(len(arrays)).without(np.concatenate([unlabelled, unusable])),
        names,
        numbers,
        split_keys=targets.group_keys(arrays, context.settings.cache),
        folds=targets.fold_numbers_of(arrays),
        target_values=labels.column.take_few if labels and form and form.form == "values" else None,
        fingerprint=digest([column.fingerprint for column in arrays.columns()]),
        rows_to_predict=to_predict if len(unlabelled) or predicts_all else None,
    )


def _labels(
    arrays: SplitArrays, form: LabelForm | None, names: Numbered, reads_all: bool, context: Context
) -> tuple[Field | None, np.ndarray | None, np.ndarray]:
    """The labels' field, each row's class number, and the rows that have no label."""
    column, numbers = arrays.labels, None
    if column is None or form is None:
        return None, None, _NO_ROWS
    usual = np.int64 if form.is_numbered or form.form == "ids" else np.float32
    dtype = np.dtype(context.metadata["label_out_dtype"] or usual)
    if form.is_numbered:
        if altered(np.arange(len(form.classes))[-2:], dtype).any():
            raise DataError(
                f"label_out_dtype is {dtype}, which cannot number {len(form.classes):,} classes. "
                "Leave it out."
            )
        reasons: Any = f"no label in {column.name}"
        shard, lost = targets.number_labels(arrays, form.classes, context.settings.cache)
        column, numbers = Column([shard]), shard.checked()
    else:
        limit = largest_in(dtype)
        reasons = find_faults(column, dtype, limit, "label_out_dtype", arrays, reads_all, context)
        lost = reasons.rows
    items, remedy = Selection(names, lost), "Label them, or leave them out."
    context.report.add(UNLABELLED, "dropped", names.prefix, items, reasons, remedy=remedy)
    return Field(column, dtype), numbers, lost


def _report_cells(arrays: SplitArrays, names: Numbered, report: Report) -> None:
    """Cells that are no numbers are stored as NaN, so their rows are then dropped or filled."""
    if arrays.table is None:
        return
    if lookalikes := describe_lookalikes(str(arrays.label_name), arrays.table.found["labels"]):
        report.note(lookalikes)
    cells = arrays.table.found["bad_cells"]
    reasons = Described(np.arange(len(cells)), partial(_bad_cell, next(arrays.columns()), cells))
    items = Selection(names, np.array([row for row, *_ in cells], np.int64))
    report.add(NOT_A_NUMBER, "noted", names.prefix, items, reasons)


def _bad_cell(column: Column, cells: list[Any], position: int) -> str:
    row, name, text = cells[position]
    return f"{text!r} in column {name!r} of {column.describe_row(row)}"


def with_validation_rule(
    splits: Splits, given: ArrayArguments, fold_column: str | None, context: Context
) -> Splits:
    """Sets up the training data so that what `prepare` holds out shares nothing with the rest."""
    train, report, hold_out = splits["train"], context.report, given.hold_out
    arrays = train.data.arrays
    holds_out = "val" not in splits and context.settings.split_rule.val_split != 0
    gap = window_gap(list(arrays.inputs.values()), arrays.labels) if holds_out else 0
    if gap and (hold_out == "random" or (arrays.groups and not hold_out)):
        argument = "hold_out='random'" if arrays.groups is None else "group_by"
        report.warn(
            f"The rows are overlapping windows, and {argument} decides the split. Rows on its "
            "two sides share values if they are neighbours in one series."
        )
    elif gap:
        choice = "one unbroken stretch, since the rows are overlapping windows of a series"
        report.ledger.note_choice("the validation split", choice, "hold_out or val")
        train = replace(train, hold_out="tail", gap=gap)
    if hold_out == "random" and fold_column is None:
        train = replace(train, folds=None)
    elif hold_out == "tail" or arrays.times:
        train = replace(train, hold_out="tail", times=None if gap else _times_of(arrays))
    if holds_out and given.group_by is None:
        _refuse_few_groups(train)
    looks = given.clean and bool((holds_out and not gap) or splits.keys() & {"val", "test"})
    return with_identities(splits | {"train": train}, looks, context.settings.cache, report)


def _times_of(arrays: SplitArrays) -> np.ndarray | None:
    """By which a tail is held out. A row without a date is trained on."""
    if arrays.times is None:
        return None
    times = best_reading(arrays.times)
    if np.isnan(times).mean() > 0.5:
        raise DataError(
            f"Most cells of the time_column of {arrays.times.name} are no dates. Write them as in "
            "2024-01-31."
        )
    return np.nan_to_num(times, nan=-np.inf)


def _refuse_few_groups(train: SplitData[CleanedArrays]) -> None:
    """A feature that only has the name of a group, such as a trial's arms, would ruin the split."""
    schema = train.data.arrays.schema
    if not (schema and schema.group and schema.group[0] in schema.inputs):
        return
    name, count = schema.group[0], len(np.unique(np.asarray(train.split_keys)))
    if count < _FEWEST_GROUPS:
        raise DataError(
            f"The column {name!r} has the name of a group, but only {count} values. To hold out "
            f"whole groups, pass group_by={name!r}. If it is just a feature, pass "
            f"column_types={{{name!r}: 'category'}}."
        )
