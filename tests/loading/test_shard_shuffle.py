from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.loading.buckets import ByBucket
from datamodules.loading.order import ByQuota, EveryRow
from datamodules.loading.plan import Plan
from datamodules.loading.rows import Rows
from datamodules.loading.shard_shuffle import ShardShuffle
from tests.loading.test_plan import Tokens, rows_of

small = st.integers(1, 4)


def by_shards(count, shard_rows, **options):
    return ShardShuffle(EveryRow(Rows(count), shuffle=True), shard_rows, **options)


def on_ranks(order, batch_size, world_size, **options):
    return [
        Plan(order, "train", batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def optimiser_steps(plans):
    ranks, size = rows_of(plans), plans[0].accumulate
    return [
        sorted(row for rank in ranks for batch in rank[at : at + size] for row in batch)
        for at in range(0, len(ranks[0]), size)
    ]


@given(st.integers(1, 400), st.integers(1, 9), st.integers(1, 7), small, small, small)
def test_each_row_comes_once(count, shard_rows, batch_size, world_size, accumulate, repeats):
    order = by_shards(count, shard_rows, repeats=repeats, least_shards=4)
    rows_at = order.for_ranks(batch_size, world_size, accumulate).for_epoch(5)
    rows = rows_at(np.arange(len(order)))
    assert sorted(rows) == sorted([*range(count)] * repeats)
    assert [rows_at(np.array([at]))[0] for at in range(0, len(rows), 37)] == rows[::37].tolist()
    if accumulate == 1:
        assert (rows.reshape(-1, repeats) == rows[::repeats, None]).all()


@given(st.integers(100, 400), small)
def test_an_optimiser_step_has_the_same_rows_however_ranks_share_it(count, repeats):
    order = by_shards(count, 5, repeats=repeats, least_shards=8)
    layouts = [(24, 1, 1), (12, 2, 1), (4, 3, 2), (3, 1, 8)]
    first, *others = (
        optimiser_steps(on_ranks(order, size, ranks, accumulate=accumulate))[:-2]
        for size, ranks, accumulate in layouts
    )
    assert first and all(other == first for other in others)


@pytest.mark.parametrize(
    "repeats, options",
    [(1, {}), (3, {}), (1, {"accumulate": 5}), (1, {"accumulate": 2, "tokens": Tokens()})],
)
def test_ranks_read_shards_of_their_own(repeats, options):
    plans = on_ranks(by_shards(20_011, 50, repeats=repeats), 64, 4, **options)
    counts = [Counter(np.concatenate(rank) // 50) for rank in rows_of(plans)]
    assert sum(count > 2 * repeats for rank in counts for count in rank.values()) < 1.1 * 400


def test_ranks_read_shards_of_their_own_from_buckets():
    buckets = np.random.default_rng(0).choice(3, 20_011, p=[0.6, 0.3, 0.1])
    ranks = rows_of(on_ranks(ByBucket(np.arange(20_011), buckets, True, 50), 8, 4))
    assert sorted(np.concatenate([np.concatenate(rank) for rank in ranks])) == [*range(20_011)]
    assert all(len(set(buckets[batch])) == 1 for rank in ranks for batch in rank)
    assert sum(len(set(np.concatenate(rank) // 50)) for rank in ranks) < 1.2 * 400


def test_every_batch_of_sorted_data_mixes_many_shards_and_epochs_differ():
    plans = on_ranks(by_shards(20_021, 50), 16, 2, accumulate=4)
    first, second = rows_of(plans, 0)[0], rows_of(plans, 1)[0]
    assert min(len(set(np.array(batch) // 50)) for batch in first[:-4]) >= 12
    assert not {*map(frozenset, first)} & {*map(frozenset, second)}


def test_every_step_of_sorted_data_has_the_classes_in_proportion():
    for epoch in range(3):
        for batch in rows_of(on_ranks(by_shards(50_000, 36), 128, 1), epoch)[0][:-1]:
            counts = np.bincount(np.array(batch) // 5000, minlength=10)
            assert counts.min() >= 6 and counts.max() <= 20


def test_balancing_draws_the_same_rows_and_spreads_their_repeats():
    labels = np.repeat([0, 1], [3960, 40])
    balanced = ByQuota(Rows(4000), labels, np.array([2000, 2000]), shuffle=True)
    positions = np.arange(4000)
    rows = ShardShuffle(balanced, 10).for_ranks(32, 1, 1).for_epoch(3)(positions)
    assert sorted(rows) == sorted(balanced.for_epoch(3)(positions))
    assert max(max(Counter(part).values()) for part in np.split(rows, 10)) < 20


def test_no_merged_step_reaches_into_another_pool():
    (plan,) = on_ranks(by_shards(1000, 5, least_shards=8), 4, 1)
    steps = list(plan.steps(0, first_step=3, merge=7))
    assert np.concatenate([step.positions for step in steps]).tolist() == [*range(12, 1000)]
    for step in steps:
        assert len(set(plan.pool_starts.searchsorted(step.positions, side="right"))) == 1


def test_the_order_is_pinned():
    rows_at = by_shards(10**9, 10**4).for_ranks(32, 8, 2).for_epoch(1)
    assert rows_at(np.array([0, 1, 512, 10**9 - 1])).tolist() == [
        750651282,
        750656447,
        750650812,
        384389556,
    ]


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(1, 50), st.integers(0, 99)
)
def test_shards_of_any_sizes_stay_whole(sizes, shard_rows, key):
    shards = np.repeat(np.arange(len(sizes)), sizes)
    order = ShardShuffle(EveryRow(Rows(len(shards)), True), shard_rows, 1, 2, shard_of=shards.take)
    rows = order.for_epoch(key)(np.arange(len(shards)))
    assert sorted(rows) == list(range(len(shards)))
    pools = np.split(shards[rows], order.pool_starts[1:])
    # Only the shard at the end of a pool is needed by the next one too.
    assert sum(len(set(pool)) for pool in pools) <= len(sizes) + len(pools) - 1
