import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError
from tests.arrays.reading import in_order, joined, numbered, read

IDS = 123_456_789 + np.arange(100)
NOISE = np.random.default_rng(0).normal(size=100)
FRAME = pd.DataFrame({"amount": NOISE, "account": IDS})


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (FRAME, {}, "float32 in column 'account': 123456789.* as 123456792.*out_dtype='float64'"),
        (FRAME, {"clean": False}, "float32 in column 'account'"),
        (FRAME, {"fill": 0}, "float32 in column 'account'"),
        (np.stack([NOISE, 47.6 + NOISE / 1e5], 1), {}, "float32 in feature 1"),
        (IDS[:, None], {"out_dtype": "float32"}, "float32 in feature 0"),
        (IDS[:, None], {"mixup": 1.0, "labels": IDS % 2}, "float32 in feature 0"),
        (NOISE[:, None], {"out_dtype": "int64"}, "int64 in feature 0"),
        (NOISE, {"labels": IDS, "task": "regression"}, "float32.*label_out_dtype='int64'"),
        (FRAME.assign(account=IDS * 10**9 + 1), {"out_dtype": "f8"}, "float64, in: 'account'"),
    ],
)
def test_lost_digits_are_reported(data, options, words):
    assert pd.Series([in_order(data, **options).summary()]).str.contains(f"Digits.*{words}")[0]


@pytest.mark.parametrize(
    "options",
    [
        {"out_dtype": "float64"},
        {"normalize": "standard"},
        {"ignore": "account"},
        {"labels": "account", "task": "classification"},
        {"group_by": "account"},
    ],
)
def test_nothing_is_reported_where_the_digits_are_kept(options):
    assert "Digits" not in in_order(FRAME, **options).summary()


@given(
    st.sampled_from(["i2", "i4", "i8", "u4", "f4", "f8"]),
    st.sampled_from(["i1", "u1", "i4", "f2", "f4", "f8"]),
    st.integers(-(2**31), 2**31 - 1) | st.integers(-5000, 5000),
    st.integers(0, 1999),
)
def test_one_whole_number_arrives_exactly_or_is_named(stored, out_dtype, value, row):
    x = (numbered(2000, 2, dtype=int) % 100).astype(stored)
    x[row, 1] = np.array(value).astype(stored)
    data = in_order(x, out_dtype=out_dtype, batch_size=2000)
    try:
        is_named = f"row {row} of data" in data.summary()
    except DataError as error:
        assert f"row {row} of data does not fit" in str(error)
    else:
        assert is_named != (joined(data.train_dataloader()).tolist() == x.tolist())


@pytest.mark.parametrize(
    "options",
    [
        {"labels": [2**60 + 1, 2**60 + 2, None]},
        {"group_by": pd.Series([2**60 + 1, 2**60 + 2, None], dtype="Int64")},
        {"group_by": np.ma.masked_equal([2**60 + 1, 2**60 + 2, 0], 0)},
    ],
)
def test_long_ids_among_gaps_are_not_merged(options):
    with pytest.raises(DataError, match="too many digits"):
        read(numbered(3, 2), **options)


def test_types_that_cannot_hold_the_data_are_refused():
    with pytest.raises(DataError, match="label_out_dtype"):
        read(numbered(300, 2), np.arange(300), label_out_dtype="int8")
    with pytest.raises(DataError, match="complex"):
        read(numbered(3, 2, dtype=complex), out_dtype="float32")
