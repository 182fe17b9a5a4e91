from typing import get_args

import numpy as np
import pytest

from datamodules import DataError
from datamodules.preparing.outcome import Outcome
from datamodules.preparing.split_data import ClassAmounts
from tests.preparing.support import Given, part

REMEDIES = {outcome: f"Advice on {outcome}." for outcome in get_args(Outcome)}


def boxes(count, lost=0):
    rows = np.arange(count)
    return {"amounts": ClassAmounts(rows, rows % 2, np.ones(count), 60, 2, "boxes", lost)}


def module(fields, remedies):
    names = [str(label) for label in range(60)]
    return Given({"train": part(range(60), **fields)}, names, remedies=remedies)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": np.zeros(60, int)}, "All 60 training samples .* on one class"),
        ({"labels": np.arange(60) % 45}, "have 45 classes.* on too many classes"),
        (boxes(0), "have no boxes .* on no targets"),
        (boxes(4, lost=36), "36 of 40 boxes .* on targets lost"),
    ],
)
def test_an_outcome_that_nobody_wants_stops_the_run_unless_it_is_accepted(fields, message):
    with pytest.raises(DataError, match=message):
        module(fields, REMEDIES).prepare()
    assert module(fields, None).parts["train"]


@pytest.mark.parametrize("fields", [{"labels": np.arange(60) % 30}, boxes(4, lost=4), {}])
def test_small_classes_and_sparse_targets_pass(fields):
    assert module(fields, REMEDIES).parts["train"]


def test_one_class_may_be_evaluated_but_not_trained_on():
    data = module({"labels": np.zeros(60, int)}, REMEDIES)
    data.setup("validate")  # A Trainer loads the checkpoint only after this.
    with pytest.raises(DataError, match="one class"):
        data.setup("fit")
