import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.common.missing import is_present
from datamodules.targets import classes
from datamodules.targets.forms import form_of_rows


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(-3, 9) | st.integers(0, 2**21), min_size=1))
def test_class_numbers_lead_back_to_the_labels(labels):
    names, numbers = classes.encode_labels(labels)
    assert names == sorted(set(labels))
    assert [names[number] for number in numbers] == labels
    backwards = classes.encode_labels(np.array(labels, float), names[::-1])[1]
    assert backwards.tolist() == (len(names) - 1 - numbers).tolist()


def test_a_label_outside_the_classes_is_named():
    with pytest.raises(DataError, match="'c' is not among the 2 classes"):
        classes.encode_labels(["a", "c"], ["a", "b"])


def test_the_orders_of_classes():
    assert classes.in_numeric_order(["b", "10", "-1", "2", "a"]) == ["-1", "2", "10", "a", "b"]
    assert classes.without_gaps([0, 1, 3]) == [0, 1, 2, 3]
    assert classes.without_gaps([0, 4, 9]) == [0, 4, 9]


def test_missing_means_the_same_in_text_numbers_and_objects():
    for labels in (["a", "", "NaN"], [1, np.nan, np.inf], np.array(["a", None, np.nan], object)):
        assert is_present(np.asarray(labels)).tolist() == [True, False, False]
    assert is_present(np.array(["nan", "null"]), classes=["nan"]).tolist() == [True, False]


@pytest.mark.parametrize(
    ("last", "form"),
    [([0, 1], "one-hot"), ([1, 1], "multi-label"), ([0.5, 0.5], "soft"), ([0, 7], "ids")],
)
def test_the_form_of_rows_is_told_from_all_blocks(last, form):
    assert form_of_rows([np.array([[1, 0]]), np.array([last])]) == form
