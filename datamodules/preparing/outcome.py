"""Stops at training data that nobody could want, whichever reader produced it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.preparing.split_data import SplitData

Outcome = Literal["one class", "too many classes", "no targets", "targets lost"]

_FEWEST_SUSPECT_CLASSES = 20
_FEWEST_ROWS_IN_A_CLASS = 3


def check_outcome(
    train: SplitData[Any], classes: Sequence[Any], remedies: Mapping[Outcome, str]
) -> None:
    """Raise `DataError` at the first of the outcomes that `remedies` has advice for."""
    if not remedies or (train.labels is None and train.amounts is None):
        return
    for outcome, problem in _problems(train, classes).items():
        if outcome in remedies:
            raise DataError(f"{problem} {remedies[outcome]}")


def _problems(train: SplitData[Any], classes: Sequence[Any]) -> dict[Outcome, str]:
    totals, amounts = train.class_totals(len(classes)), train.amounts
    present = [str(classes[label]) for label in np.flatnonzero(totals[: len(classes)]).tolist()]
    unit, total = "samples" if amounts is None else amounts.unit, int(totals.sum())
    problems: dict[Outcome, str] = {}
    if not total:
        problems["no targets"] = (
            f"The {len(train.rows):,} training samples have no {unit} of any class."
        )
    if amounts is not None and amounts.lost > total:
        problems["targets lost"] = (
            f"{amounts.lost:,} of {amounts.lost + total:,} {unit} would be left out of training."
        )
    if len(present) == 1:
        problems["one class"] = f"All {total:,} training {unit} have one class, {some(present)}."
    singles = int(np.count_nonzero(totals == 1))
    are_many = len(present) >= max(_FEWEST_SUSPECT_CLASSES, total / _FEWEST_ROWS_IN_A_CLASS)
    if are_many and 2 * singles >= len(present):
        problems["too many classes"] = (
            f"The {total:,} training {unit} have {len(present):,} classes, such as "
            f"{some(present)}, and {singles:,} of those occur once. They look like ids or values."
        )
    return problems
