from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.loading.buckets import ByBucket
from datamodules.loading.plan import Plan

bucket_sizes = st.lists(st.integers(1, 40), min_size=1, max_size=5)


def plans(sizes, split, batch_size, world_size, drop_last=False):
    buckets = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    order = ByBucket(np.arange(len(buckets)), buckets, shuffle=split == "train")
    ranks = range(world_size)
    return buckets, [Plan(order, split, batch_size, 0, drop_last, r, world_size) for r in ranks]


def batches_of(plan, epoch=0, first_step=0):
    return [step.rows.tolist() for step in plan.steps(epoch, first_step)]


@given(bucket_sizes, st.integers(1, 9), st.integers(1, 4))
def test_training_sees_every_row_in_equal_steps_of_one_bucket_each(sizes, batch_size, world_size):
    buckets, ranks = plans(sizes, "train", batch_size, world_size)
    by_rank = list(map(batches_of, ranks))
    assert {len(own) for own in by_rank} == {len(ranks[0])}
    batches = [batch for own in by_rank for batch in own]
    assert all(len(set(buckets[batch])) == 1 for batch in batches)
    assert all(min(2, batch_size) <= len(batch) <= batch_size for batch in batches)
    seen = Counter(row for batch in batches for row in batch)
    assert len(seen) == len(buckets) == seen.total() - ranks[0].repeats
    if batch_size > 2 and min(sizes) > 1 and max(sizes) >= 6 * world_size:
        assert ranks[0].repeats == 0
    assert batches_of(ranks[0], first_step=1) == by_rank[0][1:]
    in_step = sum(len(own[-1]) for own in by_rank)
    assert ranks[0].sample_divisor(len(ranks[0]) - 1) == in_step / world_size


@given(bucket_sizes, st.integers(1, 9), st.integers(1, 4))
def test_evaluation_sees_each_row_once_in_one_order(sizes, batch_size, world_size):
    assume(sum(sizes) >= world_size)
    buckets, ranks = plans(sizes, "val", batch_size, world_size)
    by_rank = list(map(batches_of, ranks))
    assert list(map(len, by_rank)) == list(map(len, ranks))
    batches = [own[step] for step in range(len(ranks[0])) for own in by_rank if step < len(own)]
    assert all(len(set(buckets[batch])) == 1 and len(batch) <= batch_size for batch in batches)
    rows = [row for batch in batches for row in batch]
    assert rows == np.argsort(buckets, kind="stable").tolist()


def test_buckets_take_turns_differently_in_each_epoch():
    buckets, (plan,) = plans([40, 40, 41], "train", 4, 1)
    turns = [[buckets[batch[0]] for batch in batches_of(plan, epoch)] for epoch in (0, 1)]
    assert turns[0] != turns[1] and turns[0] != sorted(turns[0])


def test_drop_last_gives_full_batches_and_drops_other_rows_in_each_epoch():
    _, ranks = plans([9, 14], "train", 4, 2, drop_last=True)
    batches = [batch for epoch in range(30) for plan in ranks for batch in batches_of(plan, epoch)]
    assert set(map(len, batches)) == {4} and len(batches) == 30 * 4
    assert len({row for batch in batches for row in batch}) == 23
    with pytest.raises(DataError, match="drop_last"):
        len(plans([7, 3], "train", 4, 2, drop_last=True)[1][0])
