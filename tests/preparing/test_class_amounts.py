import numpy as np

from datamodules.loading.rows import Rows
from datamodules.preparing.class_settings import ClassSettings
from datamodules.preparing.split import SplitRule
from datamodules.preparing.split_data import ClassAmounts, Numbered, SplitData


def scenes():
    """99 rows have 10 of class 0. Rows 0 and 1 also have 5 of class 1, and row 99 has nothing."""
    rows, classes = np.array([*range(99), 0, 1]), np.array([0] * 99 + [1, 1])
    amounts = ClassAmounts(rows, classes, np.where(classes, 5, 10), 100, 2, "pixels")
    labels = amounts.rarest(np.arange(100))
    return SplitData(None, Rows(100), Numbered("train", 100), labels, amounts=amounts)


def test_a_row_counts_for_its_rarest_class():
    assert scenes().labels.tolist() == [1, 1] + [0] * 97 + [2]


def test_a_rare_class_is_on_both_sides_of_any_split():
    data = scenes()
    for seed in range(10):
        val = SplitRule(0.1, seed, None, None).held_out(data)
        assert data.only(val).class_totals(2)[1] == data.without(val).class_totals(2)[1] == 5


def test_weights_even_out_what_balancing_leaves():
    data = scenes().only(np.arange(98))
    assert ClassSettings().balanced_totals(data, 2).tolist() == [980, 10]
    assert ClassSettings("oversample").balanced_totals(data, 2).tolist() == [980, 245]
    weights = ClassSettings("oversample").weights(data, 2)
    assert np.isclose(weights[1] / weights[0], 4)
