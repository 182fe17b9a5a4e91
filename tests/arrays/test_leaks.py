import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

from datamodules import DataError, MemmapDataModule
from datamodules.arrays import column, copies
from datamodules.arrays.column import Column
from datamodules.arrays.overlap import window_gap
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache
from tests.arrays.reading import joined, saved

RNG = np.random.default_rng


def sides(data):
    return [data.parts[split].rows.array() for split in ("train", "val")]


DISTINCT = {
    "floats": RNG(0).normal(size=(200, 5)),
    "one float": RNG(0).normal(size=200).astype("f4"),
    "pixels": RNG(0).integers(256, size=(200, 5, 5, 3), dtype=np.uint8),
    "categories": RNG(0).integers(3, size=(200, 14)),
    "fortran": np.asfortranarray(RNG(0).normal(size=(200, 3)).astype(">f8")),
}


@pytest.mark.parametrize("distinct", DISTINCT.values(), ids=DISTINCT)
@pytest.mark.parametrize("options", [{}, {"fold": 1, "num_folds": 10}])
def test_copies_stay_on_one_side(distinct, options, tmp_path):
    origin = RNG(1).permutation(600) % 200
    shards = [
        saved(tmp_path, "a", distinct[origin[:250]]),
        saved(tmp_path, "b", distinct[origin[250:]]),
    ]
    for x in (distinct[origin], shards):
        data = MemmapDataModule(x, origin % 2, **options)
        train, val = sides(data)
        assert not set(origin[train]) & set(origin[val])
        assert 54 <= len(val) <= 66 and len(train) + len(val) == 600
        assert "400 rows are copies" in data.summary()


def test_rows_that_were_oversampled_many_times_stay_together_too():
    origin = np.arange(2000) % 50
    train, val = sides(MemmapDataModule(RNG(0).normal(size=(50, 2))[origin]))
    assert not set(origin[train]) & set(origin[val]) and len(val) == 200


@pytest.mark.parametrize(
    "x",
    [
        RNG(0).integers(2, size=(1000, 3)),
        RNG(0).integers(3, size=(2000, 4)) / 2,
        np.eye(20)[RNG(0).integers(20, size=1000)],
        RNG(0).normal(size=(5000, 1)).round(1),
        np.zeros((40, 3, 40, 40), np.uint8),
        DISTINCT["floats"],
    ],
    ids=["bits", "halves", "one-hot", "rounded", "constant", "no repeats"],
)
def test_data_without_copies_is_split_by_row_number(x):
    assert_array_equal(sides(MemmapDataModule(x))[1], sides(MemmapDataModule(x, clean=False))[1])


@given(
    st.lists(st.integers(0, 60), min_size=40, max_size=120), st.integers(1, 9), st.integers(5, 200)
)
def test_the_search_in_buckets_finds_each_rows_first_copy(origin, width, most_sorted):
    origin = np.array([*origin, *range(30)])
    distinct = RNG(0).normal(size=(61, width + 1)).astype("f4")
    columns = [Column([Shard(piece, "x") for piece in np.array_split(distinct[origin], 3)])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copies, "_MOST_SORTED_ROWS", most_sorted)
        patch.setattr(column, "BLOCK_BYTES", 400)
        found = copies.find_copies([columns], Cache())
    _, firsts, groups = np.unique(origin, return_index=True, return_inverse=True)
    assert_array_equal(found[np.arange(len(origin))], firsts[groups])


def test_rows_that_differ_in_any_input_are_no_copies():
    x = np.tile(DISTINCT["floats"], (2, 1))
    assert "copies" not in MemmapDataModule({"x": x, "id": np.arange(400)}).summary()


def test_the_search_is_cached(tmp_path, monkeypatch):
    path = saved(tmp_path, "x", np.tile(DISTINCT["floats"], (3, 1)))
    expected = sides(MemmapDataModule(path))[1]
    monkeypatch.setattr(copies, "_search", None.__class__)
    assert_array_equal(sides(MemmapDataModule(path))[1], expected)


def test_training_rows_that_val_or_test_holds_are_flagged_and_can_be_dropped():
    x = DISTINCT["floats"].copy()
    x[7] = x[3]
    others = {"val": np.stack([x[0] + 1, x[3]]).astype("f4"), "test": x[[50]]}
    flagged = MemmapDataModule(x, **others).report.flagged
    assert [(issue.item, issue.reason) for issue in flagged] == [
        ("train/3", "same values as val/1"),
        ("train/7", "same values as val/1"),
        ("train/50", "same values as test/0"),
    ]
    assert len(joined(MemmapDataModule(x, drop="overlap", **others).train_dataloader())) == 197
    with pytest.raises(DataError, match="clean=False"):
        MemmapDataModule(x, drop="overlap", clean=False, **others)


@pytest.mark.parametrize(
    "options", [{"hold_out": "tail"}, {"group_by": np.random.default_rng(0).integers(20, size=400)}]
)
def test_no_copy_of_a_held_out_row_is_trained_on_in_a_split_that_the_user_chose(options):
    data = MemmapDataModule(np.tile(DISTINCT["floats"], (2, 1)), **options)
    train, val = sides(data)
    assert len(val) and not set(train % 200) & set(val % 200)
    assert len(train) + len(val) + len(data.report.dropped) == 400


@pytest.mark.parametrize("fold", range(3))
def test_groups_that_share_a_row_stay_on_one_side(fold):
    x, groups = RNG(0).normal(size=(600, 3)), np.arange(600) // 10
    x[10::30], x[21::30] = x[0::30], x[11::30]  # Each three groups form a chain.
    train, val = sides(MemmapDataModule(x, group_by=groups, fold=fold, num_folds=3))
    assert not set(train // 30) & set(val // 30) and 180 <= len(val) <= 210


SERIES = np.arange(600.0)
TWO = np.stack([SERIES, -SERIES], axis=1)
WINDOWS = {
    "view": sliding_window_view(SERIES, 20),
    "strided": sliding_window_view(SERIES, 20)[::3],
    "unfold": torch.tensor(SERIES).unfold(0, 20, 2),
    "features": sliding_window_view(TWO, 20, axis=0),
    "fortran": sliding_window_view(np.asfortranarray(TWO), 20, axis=0).swapaxes(1, 2),
    "flattened": sliding_window_view(TWO.reshape(-1), 40)[::2],
    "copied": sliding_window_view(TWO, 20, axis=0).swapaxes(1, 2)[::3].copy(),
    "lags": pd.DataFrame(sliding_window_view(SERIES, 20)[:, ::-1].copy()),
}


@pytest.mark.parametrize("windows", WINDOWS.values(), ids=WINDOWS)
@pytest.mark.parametrize("options", [{}, {"fold": 2, "num_folds": 5}])
def test_no_value_of_a_validation_window_is_trained_on(windows, options):
    data = MemmapDataModule(windows, **options)
    train, val = (
        set(abs(joined(d)).flat) for d in (data.train_dataloader(), data.val_dataloader())
    )
    assert not train & val and len(train | val) >= 590
    assert (max(val) > max(train)) == (not options) and "overlapping windows" in data.summary()


@pytest.mark.parametrize(
    "labels",
    [
        SERIES[20:520],
        SERIES[20:520].copy(),
        SERIES[50:550],
        sliding_window_view(SERIES, 6)[20:520],
        sliding_window_view(SERIES, 6)[20:520].copy(),
    ],
)
def test_no_training_target_lies_in_a_validation_window(labels):
    data = MemmapDataModule(WINDOWS["view"][:500], labels)
    assert joined(data.train_dataloader())[1].max() == joined(data.val_dataloader())[0].min() - 1


def test_windows_of_a_mapped_file_are_seen_unread_and_the_users_choice_is_obeyed(tmp_path):
    windows = sliding_window_view(np.load(saved(tmp_path, "x", np.zeros(600)), mmap_mode="r"), 20)
    train, val = sides(MemmapDataModule(windows, clean=False))
    assert val.min() - train.max() == 20
    data = MemmapDataModule(WINDOWS["view"], hold_out="random")
    assert sides(data)[1].min() < 100 and "share values" in data.summary()


@pytest.mark.parametrize(
    "x",
    [
        *DISTINCT.values(),
        np.eye(10)[np.arange(100) % 10],
        np.repeat(SERIES, 8).reshape(-1, 8),
        np.broadcast_to(SERIES, (50, 600)),
        sliding_window_view(SERIES, 20)[::20],
        SERIES.reshape(10, 60).T,
    ],
)
def test_other_rows_are_not_taken_for_windows(x):
    assert window_gap([Column([Shard(x, "x")])], None) == 0
