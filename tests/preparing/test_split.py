import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.loading.hashing import hash_names
from datamodules.loading.rows import Rows, Scattered
from datamodules.preparing.split import SplitRule
from datamodules.preparing.split_data import Numbered, SplitData

class_sizes = st.lists(st.integers(1, 80), min_size=1, max_size=8)


def part(count, labels=None, keys=None):
    return SplitData(None, Rows(count), Numbered("train", count), labels, keys)


def labelled(sizes):
    return part(sum(sizes), np.repeat(np.arange(len(sizes)), sizes))


def held_out(data, share=None, seed=0):
    return SplitRule(share, seed, None, None).held_out(data)


@pytest.mark.parametrize(("count", "expected"), [(1, 0), (5, 1), (50_000, 5000), (10**9, 10_000)])
def test_the_default_is_a_tenth_and_at_most_ten_thousand(count, expected):
    assert len(set(held_out(part(count)))) == expected


@given(class_sizes, st.floats(0.05, 0.6))
def test_a_split_is_stratified_and_leaves_every_class_in_training(sizes, share):
    data = labelled(sizes)
    taken = np.bincount(data.labels[held_out(data, share)], minlength=len(sizes))
    assert np.all(taken < sizes)
    assert taken.sum() == min(max(round(sum(sizes) * share), 1), sum(sizes) - len(sizes))
    assert np.abs(taken - np.array(sizes) * share).max() <= len(sizes)


def test_even_classes_give_even_shares_and_a_rare_class_is_not_left_out():
    data = labelled([500] * 10)
    assert np.bincount(data.labels[held_out(data)]).tolist() == [50] * 10
    data = labelled([1000, 3])
    assert np.bincount(data.labels[held_out(data)]).tolist() == [99, 1]


@given(st.integers(0, 1000))
def test_adding_one_percent_moves_under_one_percent(seed):
    def sides(count):
        names = np.array([f"{i % 5}/{seed}-{i}.jpg" for i in range(count)])
        order = np.argsort(names)  # New files land in between the old.
        data = part(count, (np.arange(count) % 5)[order], hash_names(names[order]))
        return set(order[held_out(data)])

    assert len({row for row in sides(2000) ^ sides(2020) if row < 2000}) < 20


@given(st.integers(0, 1000), st.integers(8, 60))
def test_groups_stay_whole_in_splits_and_folds(seed, groups):
    rng = np.random.default_rng(seed)
    keys = rng.integers(groups, size=300).astype(np.uint64)
    data = part(300, rng.integers(3, size=300), keys)
    folds = [SplitRule(None, 0, fold, 2).held_out(data) for fold in range(2)]
    assert sorted(np.concatenate(folds)) == list(range(300))
    for rows in (held_out(data, 0.2), *folds):
        assert 0 < len(rows) < 300
        assert not set(keys[rows]) & set(np.delete(keys, rows))


@given(st.integers(0, 1000))
def test_one_huge_group_stays_in_training(seed):
    rows = held_out(part(1000, keys=np.maximum(np.arange(1000), 599).astype(np.uint64)), seed=seed)
    assert len(rows) == 100 and rows.min() >= 600


@given(st.integers(2, 300), st.data())
def test_scattered_rows_and_their_complement_make_the_whole(total, data):
    picked = Scattered(
        Rows.of(np.arange(total) * 2), data.draw(st.integers(1, total - 1)), key=total
    )
    sides = picked.array(), picked.complement().array()
    assert sorted(np.concatenate(sides)) == list(range(0, 2 * total, 2))
    assert all(np.all(np.diff(side) > 0) for side in sides)


def test_a_tenth_of_a_hundred_billion_rows_is_held_out_without_listing_them():
    whole = part(10**11)
    val = held_out(whole, 0.1)
    last_val = val.take(np.arange(10**10 - 100, 10**10))
    last_train = whole.without(val).rows.take(np.arange(9 * 10**10 - 900, 9 * 10**10))
    assert sorted([*last_val, *last_train]) == list(range(10**11 - 1000, 10**11))


@given(class_sizes, st.data())
def test_a_subset_has_its_size_and_every_class_that_fits(sizes, data):
    count = data.draw(st.integers(1, sum(sizes)))
    rows = SplitRule(None, 0, None, None).subset(labelled(sizes), count)
    assert len(set(rows)) == count
    assert count < len(sizes) or len(set(labelled(sizes).labels[rows])) == len(sizes)
