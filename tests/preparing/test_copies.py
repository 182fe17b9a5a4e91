"""Copies, groups, folds and tails, through a DataModule that only hands over its `SplitData`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError, SplitData
from datamodules.loading.rows import Rows
from datamodules.preparing.split_data import Copies, is_among
from tests.preparing.support import Given, issues, part, sides


def test_leaks_conflicts_and_duplicates_are_dropped():
    labels = np.array([0, 0, 0, 1, 1, 1, 0, 1, 0, 1])
    train = part([1, 1, 2, 2, 3, 4, 5, 6, 7, 8], labels=labels)
    data = Given({"train": train, "val": part([3, 9], name="val")}, ["cat", "dog"])
    assert sides(data) == ([0, 5, 6, 7, 8, 9], [0, 1])
    assert issues(data) == {"leak": [4], "conflict": [2, 3], "duplicate": [1]}
    assert data.report.dropped[0].reason == "same content as val/0"
    assert "under another label" in data.inspect(None)._repr_html_()


def test_keep_settles_a_conflict(tmp_path):
    (tmp_path / "issues.csv").write_text("item,action\ntrain/1,keep\n")
    train = part([1, 1, 2, 3], labels=np.array([0, 1, 0, 1]))
    data = Given({"train": train}, exclude=tmp_path / "issues.csv", val_split=0)
    assert sides(data)[0] == [1, 2, 3]


def test_a_keep_that_cannot_be_obeyed_is_pointed_out(tmp_path):
    (tmp_path / "issues.csv").write_text("item,action\ntrain/1,keep\n")
    data = Given({"train": part([1, 1, 2, 3])}, exclude=tmp_path / "issues.csv", val_split=0)
    with pytest.warns(UserWarning, match="marked keep stay out, such as train/1"):
        assert sides(data)[0] == [0, 2, 3]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_leaks_may_be_flagged_instead(is_sparse):
    hashes = [1, 2, 2, 3], [4, 2]
    if is_sparse:
        hashes = [Copies(np.array([2, 5]), np.array([1, 1]), start) for start in (0, 4)]
    train = part(hashes[0], count=4, drop_copies=False, leak_flag="overlap")
    data = Given({"train": train, "val": part(hashes[1], count=2, name="val")})
    assert sides(data)[0] == [0, 1, 2, 3] and issues(data) == {"overlap": [1, 2]}


def test_missing_and_shared_groups_are_flagged():
    train, test = part([1, 2, 3], groups=[0, 5, 6]), part([4, 5], groups=[6, 0], name="test")
    data = Given({"train": train, "test": test}, val_split=0)
    assert issues(data) == {"no group": [0], "shared group": [2]}


@settings(max_examples=30, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from(["random", "fold", "tail", "column"]))
def test_nothing_related_is_on_both_sides_of_any_split(seed, sort):
    rng = np.random.default_rng(seed)
    hashes, groups, similar = rng.integers(1, 3000, (3, 200))
    fields = {"tail": {"hold_out": "tail"}, "column": {"folds": rng.integers(-1, 5, 200)}}
    whole = part(hashes, groups, similar=lambda: similar, drop_copies=False, **fields.get(sort, {}))
    data = Given({"train": whole}, **({"fold": 1, "num_folds": 4} if sort == "fold" else {}))
    train, val = sides(data)
    assert val and sorted(train + val + issues(data).get("leak", [])) == list(range(200))
    for values in (hashes, groups, similar):
        assert not set(values[train]) & set(values[val])


def test_a_tail_spares_a_chain_of_similar_frames_but_not_a_group():
    similar = np.minimum(np.arange(20), 1)
    data = Given({"train": part(range(20), similar=lambda: similar, hold_out="tail")})
    assert sides(data) == (list(range(18)), [18, 19]) and "17 training samples" in data.summary()
    with pytest.raises(DataError, match="17 of 18 training samples"):
        sides(Given({"train": part(range(20), similar, hold_out="tail")}))


def test_groups_that_are_the_classes_are_refused():
    labels = np.arange(20) % 2
    splits = {"train": part(range(20), labels + 1, labels=labels)}
    with pytest.raises(DataError, match=r"Each class is one group.*val_split=0"):
        sides(Given(splits))
    assert len(sides(Given(splits, val_split=0))[0]) == 20


def test_a_copy_in_every_group_leaves_a_split_without_leaks():
    hashes = np.where(np.arange(100) % 10, np.arange(100), 0)
    whole = part(hashes, np.arange(100) // 10 + 1, drop_copies=False)
    train, val = sides(Given({"train": whole}))
    assert (len(train), len(val)) == (81, 10) and 0 not in hashes[train]


@pytest.mark.parametrize(
    ("options", "held_out"),
    [
        ({}, [0, 4]),
        ({"fold": 2, "num_folds": 3}, [2, 6]),
        ({"fold": 2, "fold_column": "part"}, [1, 5]),
    ],
)
def test_a_column_of_folds_decides(options, held_out):
    whole = part(range(8), folds=np.array([1, 2, 3, -1] * 2))
    assert sides(Given({"train": whole}, **options))[1] == held_out


def test_a_column_of_folds_that_does_not_fit_the_arguments():
    splits = {"train": part(range(8), folds=np.array([1, 2, 3, -1] * 2))}
    data = Given(splits, val_split=0.5)
    assert len(sides(data)[1]) == 4 and "folds is not used, since val_split" in data.summary()
    with pytest.raises(DataError, match="only the folds '1', '2', '3'"):
        sides(Given(splits, fold=0, fold_column="part"))


@pytest.mark.parametrize("by", ["names", "content"])
def test_a_split_survives_new_samples_among_the_old(by):
    def held_out(numbers, folder):
        whole = SplitData.of_array("train", numbers)
        if by == "names":
            whole = SplitData(numbers, whole.rows, [f"{folder}/{n}.wav" for n in numbers])
        return set(numbers[sides(Given({"train": whole}))[1]])

    old = np.arange(0, 2000, 2)
    new = np.union1d(old, np.arange(1, 2000, 200))
    assert len(held_out(old, "/here") - held_out(new, "/over/there")) <= 2


def test_common_rows_of_an_array_are_not_copies():
    assert len(sides(Given({"train": SplitData.of_array("train", np.arange(100) % 2)}))[1]) == 10


def test_copies_among_a_hundred_billion_rows_cost_nothing():
    copies = Copies(np.array([10**11 - 1]), np.array([5]))
    whole = part(copies, count=10**11, drop_copies=False, hold_out="tail")
    data = Given({"train": whole})
    assert issues(data) == {"leak": [5]}


@given(st.sets(st.integers(0, 40)))
def test_is_among_agrees_with_isin(rows):
    rows, numbers = np.array(sorted(rows), np.int64), np.arange(-1, 42)
    assert (is_among(numbers, Rows.of(rows)) == np.isin(numbers, rows)).all()
