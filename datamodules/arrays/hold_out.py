"""Tells `prepare` how to hold out rows of arrays: by their copies, groups or overlap."""

from dataclasses import replace
from functools import partial

import numpy as np

from datamodules.arrays.arguments import ArrayArguments
from datamodules.arrays.copies import OVERLAP, content_hashes, find_copies
from datamodules.arrays.overlap import window_gap
from datamodules.arrays.source import CleanedArrays
from datamodules.errors import DataError
from datamodules.preparing.kind import Context
from datamodules.preparing.split_data import Copies, Identities, SplitData, Splits

_FEWEST_GROUPS = 5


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
    elif hold_out == "tail":
        train = replace(train, hold_out="tail")
    if holds_out and given.group_by is None:
        _refuse_few_groups(train)
    looks = given.clean and bool((holds_out and not gap) or splits.keys() & {"val", "test"})
    return _with_identities(splits | {"train": train}, looks, context)


def _with_identities(splits: Splits, looks_for_copies: bool, context: Context) -> Splits:
    """Gives `prepare` the copies and the groups, which it keeps on one side of a split."""
    keys = list(splits["train"].data.arrays.inputs)
    parts = {name: splits[name] for name in ("train", "val", "test") if name in splits}
    inputs = {name: [part.data.arrays.inputs[key] for key in keys] for name, part in parts.items()}
    copies, start = Copies(np.empty(0, np.int64), np.empty(0, np.int64)), 0
    if looks_for_copies:
        copies = find_copies(list(inputs.values()), context.settings.cache)
    count, report = np.count_nonzero(copies.rows < len(inputs["train"][0])), context.report
    if count and "val" not in parts:
        report.note(f"{count:,} rows are copies of others. Copies stay on one side of the split.")
    for name, part in parts.items():
        identities = Identities(
            replace(copies, start=start),
            groups=part.split_keys,
            drop_copies=False,
            noun="values",
            leak_flag=OVERLAP,
            hash_rows=partial(content_hashes, inputs[name]),
        )
        parts[name] = replace(part, split_keys=None, identities=identities)
        start += len(inputs[name][0])
    return splits | parts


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
