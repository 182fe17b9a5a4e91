"""An epoch that changes its number of ranks, as often as it likes, holds the same samples."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from datamodules import DataError, DatasetDataModule
from datamodules.loading.buckets import ByBucket
from datamodules.loading.order import ByQuota, EveryRow, Repeated
from datamodules.loading.plan import Plan
from datamodules.loading.rest_of_epoch import EpochSegment, StepShape, rest_of_epoch
from datamodules.loading.rows import Rows
from datamodules.loading.shard_shuffle import ShardShuffle
from datamodules.loading.source import FILLER
from tests.training import ready

EPOCH, SAMPLES = 1, 24
SHAPES = [
    StepShape(ranks, size, SAMPLES // (ranks * size))
    for ranks in (1, 2, 3, 4)
    for size in (1, 2, 3, 4, 6, 12)
    if SAMPLES % (ranks * size) == 0
]


class Tokens:
    def loss_tokens(self, rows):
        return rows % 5 + 1

    def padded_lengths(self, rows):
        return rows % 7


def plan_of(kind, count):
    rows, strata = Rows(count), np.arange(count) % 7 % 3
    orders = {
        "balanced": ByQuota(rows, strata, np.full(3, count // 2), True),
        "buckets": ByBucket(np.arange(count), strata, True),
        "shards": ShardShuffle(EveryRow(rows, True), 5, least_shards=2),
        "repeated shards": ShardShuffle(EveryRow(rows, True), 5, repeats=3, least_shards=2),
        "repeated": Repeated(EveryRow(rows, True), 3),
    }
    tokens = Tokens() if kind == "tokens" else None
    return Plan(orders.get(kind, EveryRow(rows, True)), "train", 1, seed=3, tokens=tokens)


def optimiser_steps(plan, shape, earlier=()):
    """The batches of all ranks in each optimiser step that remains, and the repeats among them."""
    plans = [replace(plan, **shape._asdict(), rank=rank) for rank in range(shape.world_size)]
    plans = [rest_of_epoch(own, EPOCH, earlier) for own in plans]
    steps = list(zip(*(own.steps(EPOCH) for own in plans), strict=True))
    assert len(steps) == len(plans[0]) - (earlier[-1].stop_in(shape) if earlier else 0)
    windows = (steps[at : at + shape.accumulate] for at in range(0, len(steps), shape.accumulate))
    return [[batch for step in window for batch in step] for window in windows], plans[0].repeats


def rows_in(windows):
    rows = (row for window in windows for batch in window for row in batch.rows.tolist())
    return Counter(row for row in rows if row != FILLER)


@pytest.mark.parametrize(
    "kind", ["plain", "balanced", "buckets", "repeated", "shards", "repeated shards", "tokens"]
)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(49, 150), st.lists(st.sampled_from(SHAPES), min_size=2, max_size=4), st.data())
def test_each_remaining_sample_comes_once(kind, count, shapes, data):
    plan, earlier, done, seen, repeats = plan_of(kind, count), [], 0, Counter(), 0
    if kind == "buckets":
        shapes = [shape for shape in shapes if shape.batch_size > 1] or SHAPES[-2:]
    for shape in shapes:
        windows, padding = optimiser_steps(plan, shape, earlier)
        repeats += padding
        assert all(len(batch.rows) <= shape.batch_size for window in windows for batch in window)
        taken = len(windows) - data.draw(st.integers(1, len(windows)))
        seen += rows_in(windows[:taken])
        done += taken
        earlier.append(EpochSegment(*shape, done * shape.accumulate))
    seen += rows_in(windows[taken:])
    whole = rows_in(optimiser_steps(plan, StepShape(1, 1, SAMPLES))[0])
    assert not whole - seen and (seen - whole).total() <= repeats
    if kind == "buckets":
        buckets = plan.order.buckets
        assert all(len(set(buckets[batch.rows])) == 1 for window in windows for batch in window)
    else:  # A learning-rate schedule has no room for more steps.
        assert done - taken + len(windows) <= -(-len(plan.order) // SAMPLES)


@pytest.mark.parametrize("kind", ["plain", "balanced", "shards", "tokens"])
def test_optimiser_steps_keep_their_samples_and_their_loss_divisors(kind):
    plan, then, now = plan_of(kind, 120), StepShape(4, 3, 2), StepShape(1, 6, 4)
    unbroken = optimiser_steps(plan, then)[0][2:]
    resumed = optimiser_steps(plan, now, [EpochSegment(*then, 4)])[0]
    for old, new in zip(unbroken, resumed, strict=True):
        assert rows_in([old]) == rows_in([new])
        if kind == "tokens":
            assert old[0].loss_divisor * len(old) == new[0].loss_divisor * len(new)


def test_drop_last_gives_full_batches_unless_none_would_be_left():
    plan, then, now = replace(plan_of("plain", 67), drop_last=True), (1, 4, 6), StepShape(2, 12, 1)
    for stop, sizes in [(6, [12, 12]), (12, [8, 8])]:
        (window,), _ = optimiser_steps(plan, now, [EpochSegment(*then, stop)])
        assert [len(batch.rows) for batch in window] == sizes


def test_your_own_loop_goes_on_in_another_shape_or_is_told_why_not():
    def loader(**options):
        data = DatasetDataModule(TensorDataset(torch.arange(50)), val_split=0, **options)
        return ready(data).train_dataloader()

    first = loader(batch_size=8)
    seen = [batch for _, (batch,) in zip(range(3), first, strict=False)]
    second = loader(batch_size=4, accumulate=2)
    second.load_state_dict(first.state_dict())
    seen += [batch for (batch,) in second]
    assert sorted(torch.cat(seen).tolist()) == list(range(50))
    assert sum(len(batch) for (batch,) in second) == 50
    with pytest.raises(DataError, match="was 1 x 8 x 1 = 8, and that is now 1 x 4 x 1 = 4"):
        loader(batch_size=4).load_state_dict(first.state_dict())
