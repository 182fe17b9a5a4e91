"""Says how validation rows are to be held out of arrays and tables. `prepare` then does it."""

from dataclasses import dataclass, replace

import numpy as np

from datamodules.arrays.cleaner import CleanedArrays
from datamodules.arrays.copies import with_identities
from datamodules.arrays.overlap import window_gap
from datamodules.arrays.split_arrays import SplitArrays
from datamodules.arrays.windows import best_reading
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.preparing.kind import Context
from datamodules.preparing.split_data import SplitData, Splits

_FEWEST_GROUPS = 5


@dataclass(frozen=True)
class ValidationRule:
    """`hold_out`, and whether `group_by` and `fold_column` were given."""

    hold_out: str | None
    has_group_by: bool
    has_fold_column: bool

    def applied(self, splits: Splits, clean: bool, context: Context) -> Splits:
        """Sets up the training data so that what is held out shares nothing with the rest."""
        train, report = splits["train"], context.report
        arrays = train.data.arrays
        holds_out = "val" not in splits and context.settings.split_rule.val_split != 0
        gap = window_gap(list(arrays.inputs.values()), arrays.labels) if holds_out else 0
        if gap and (self.hold_out == "random" or (arrays.groups and not self.hold_out)):
            argument = "hold_out='random'" if arrays.groups is None else "group_by"
            report.warn(
                f"The rows are overlapping windows, and {argument} decides the split. Rows on its "
                "two sides share values if they are neighbours in one series."
            )
        elif gap:
            choice = "one unbroken stretch, since the rows are overlapping windows of a series"
            report.ledger.note_choice("the validation split", choice, "hold_out or val")
            train = replace(train, hold_out="tail", gap=gap)
        if self.hold_out == "random" and not self.has_fold_column:
            train = replace(train, folds=None)
        elif self.hold_out == "tail" or arrays.times:
            train = replace(train, hold_out="tail", times=None if gap else _times_of(arrays))
        if holds_out and not self.has_group_by:
            _refuse_few_groups(train)
        looks = clean and bool((holds_out and not gap) or splits.keys() & {"val", "test"})
        cache = context.settings.cache
        return with_identities(splits | {"train": train}, looks, cache, report)


def _times_of(arrays: SplitArrays) -> np.ndarray | None:
    """By which a tail is held out. A row without a date is trained on."""
    if arrays.times is None or arrays.schema is None:
        return None
    times = best_reading(arrays.times)
    if np.isnan(times).mean() > 0.5:
        raise DataError(
            f"time_column names {some(arrays.schema.time)}, but most of those cells of "
            f"{arrays.times.name} are no dates. Write them as in 2024-01-31."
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
