from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.loading.hashing import Permutation
from datamodules.loading.order import ByQuota, EveryRow, balanced_counts
from datamodules.loading.plan import Plan
from datamodules.loading.rows import Rows
from datamodules.loading.source import FILLER, TokenSource

counts, batch_sizes, worlds = st.integers(1, 200), st.integers(1, 12), st.integers(1, 5)


class Tokens(TokenSource):
    def read(self, step):
        return step.rows

    def loss_tokens(self, rows):
        return rows % 7 + 1

    def padded_lengths(self, rows):
        return rows % 11


def on_ranks(count, batch_size, world_size, split="train", **options):
    order = EveryRow(Rows(count), shuffle=split == "train")
    return [
        Plan(order, split, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def rows_of(plans, epoch=0):
    return [[step.rows.tolist() for step in plan.steps(epoch)] for plan in plans]


@given(st.integers(1, 20_000), st.integers(0, 2**64 - 1))
def test_a_permutation_has_every_number_once(count, key):
    assert np.array_equal(np.sort(Permutation(key, count)(np.arange(count))), np.arange(count))


def test_a_large_permutation_mixes_sorted_classes_like_a_true_shuffle():
    shuffled = Permutation(1, 1_000_000)(np.arange(1_000_000))
    per_batch = (shuffled.reshape(-1, 500) < 100_000).sum(1)
    assert per_batch.var() == pytest.approx(500 * 0.1 * 0.9, rel=0.1)
    assert abs(np.corrcoef(shuffled[1:], shuffled[:-1])[0, 1]) < 0.005


def test_the_order_is_pinned_so_that_old_checkpoints_resume_exactly():
    assert rows_of(on_ranks(10, 10, 1)) == [[[5, 4, 6, 7, 3, 9, 2, 8, 0, 1]]]
    assert next(on_ranks(10**9, 4, 1)[0].steps(3)).rows.tolist() == [
        793151177,
        299224683,
        375734901,
        252289427,
    ]


@given(counts, batch_sizes, worlds)
def test_training_has_every_row_and_the_fewest_repeats(count, batch_size, world_size):
    plans = on_ranks(count, batch_size, world_size)
    ranks = rows_of(plans)
    batches = [batch for rank in ranks for batch in rank]
    assert (
        {len(rank) for rank in ranks} == {len(plans[0])} == {-(-count // (batch_size * world_size))}
    )
    assert {row for batch in batches for row in batch} == set(range(count))
    least = min(2, batch_size)
    assert all(least <= len(batch) <= batch_size for batch in batches)
    assert sum(map(len, batches)) == max(count, least * len(batches)) == count + plans[0].repeats


@given(counts, batch_sizes, worlds)
def test_evaluation_has_every_row_once(count, batch_size, world_size):
    plans = on_ranks(count, batch_size, world_size, "val")
    if count < world_size:
        with pytest.raises(DataError, match="a rank would get none"):
            len(plans[0])
        return
    ranks = rows_of(plans)
    assert sorted(row for rank in ranks for batch in rank for row in batch) == list(range(count))
    assert [len(rank) for rank in ranks] == [len(plan) for plan in plans]
    assert batch_size == 1 or len({len(rank) for rank in ranks}) == 1


@given(counts, batch_sizes, worlds, st.integers(1, 5), st.none() | st.integers(1, 9))
def test_token_windows_know_their_loss_tokens_on_all_ranks(count, size, world_size, k, limit):
    options = {"accumulate": k, "limit": limit}
    plans = on_ranks(count, size, world_size, tokens=Tokens(), **options)
    ranks = [list(plan.steps(0)) for plan in plans]
    real = [row for steps in ranks for step in steps for row in step.rows if row != FILLER]
    assert len(real) == len(set(real)) and (limit or len(real) == count)
    for start in range(0, len(ranks[0]), k):
        window = [step for steps in ranks for step in steps[start : start + k]]
        rows = np.concatenate([step.rows for step in window])
        total = Tokens().loss_tokens(rows[rows != FILLER]).sum()
        assert {step.loss_divisor for step in window} == {total / (k * world_size)}
        assert plans[0].sample_divisor(start) == len(rows) / (k * world_size)


def test_sorting_by_length_stays_within_an_optimiser_step():
    (by_length,), (plain,) = (
        rows_of(on_ranks(96, 4, 1, accumulate=3, tokens=tokens)) for tokens in (Tokens(), None)
    )
    for window, drawn in zip(*(np.reshape(r, (-1, 12)) for r in (by_length, plain)), strict=True):
        assert set(window) == set(drawn) and np.all(np.diff(window % 11) <= 0)


@given(counts, batch_sizes, st.integers(0, 30), st.integers(1, 6), st.booleans())
def test_starting_late_or_merging_changes_no_step(count, batch_size, first, merge, tokens):
    plan = on_ranks(count, batch_size, 2, accumulate=3, tokens=Tokens() if tokens else None)[1]
    expected = [step.rows.tolist() for step in plan.steps(1)][first:]
    steps = plan.steps(1, first, 1 if tokens else merge)
    cut = [np.split(step.rows, np.cumsum(step.sizes or [0])[:-1]) for step in steps]
    assert [batch.tolist() for batches in cut for batch in batches] == expected


def test_ranks_together_take_the_steps_of_one_process():
    (alone,), (first, second) = rows_of(on_ranks(101, 8, 1)), rows_of(on_ranks(101, 4, 2))
    assert [a + b for a, b in zip(first, second, strict=True)] == alone


def test_a_thousand_ranks_cover_every_row_once():
    ranks = rows_of(on_ranks(50_001, 16, 1024))
    assert sorted(row for rank in ranks for batch in rank for row in batch) == list(range(50_001))


def test_drop_last_keeps_full_steps_and_refuses_to_keep_nothing():
    assert [len(b) for rank in rows_of(on_ranks(21, 4, 2, drop_last=True)) for b in rank] == [4] * 4
    with pytest.raises(DataError, match="drop_last"):
        len(on_ranks(7, 4, 2, drop_last=True)[0])


@given(st.lists(st.integers(0, 99), unique=True), st.integers(0, 10**9))
def test_huge_row_sets_skip_their_gaps(gaps, far):
    rows = Rows(2 * 10**9).without(np.array(gaps, np.int64))
    expected = [row for row in range(250) if row not in gaps][:100]
    assert rows.take(np.arange(100)).tolist() == expected
    assert rows.take(np.array([far + 100]))[0] == far + 100 + len(gaps)
    assert rows.between(5, 10**9).take(np.arange(95)).tolist() == expected[5:]
    assert len(rows.between(5, 10**9)) == 10**9 - 5


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=6).filter(any),
    st.sampled_from(["oversample", "sqrt", "undersample"]),
)
def test_balancing_meets_its_quotas_with_even_repeats(sizes, balance):
    sizes = np.array(sizes)
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    quotas = balanced_counts(sizes, balance)
    order = ByQuota(Rows(len(labels)), labels, quotas, shuffle=True)
    rows = order.for_epoch(5)(np.arange(len(order)))
    assert np.bincount(labels[rows], minlength=len(sizes)).tolist() == quotas.tolist()
    assert balance == "undersample" or len(rows) == len(labels)
    assert balance == "sqrt" or np.ptp(quotas[sizes > 0]) <= 1
    times = Counter(rows.tolist())
    for label in np.flatnonzero(sizes):
        assert np.ptp([times[row] for row in np.flatnonzero(labels == label)]) <= 1
