"""The steps that one rank takes in an epoch. Every rank can work out those of any other."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from datamodules.errors import DataError
from datamodules.loading.buckets import BucketLayout, ByBucket
from datamodules.loading.hashing import derive_key
from datamodules.loading.order import Order, RowsAt
from datamodules.loading.shard_shuffle import ShardShuffle
from datamodules.loading.source import FILLER, Split, Step, TokenSource

_ROWS_PER_BLOCK = 1 << 15


class Layout:
    """Consecutive runs of positions go to rank 0, rank 1 and so on, step after step.

    The last steps are evened out, so that every rank has a batch of at least `least` in each.
    Nine positions in batches of 4, on two ranks, with `least=2`:

        step 0:  rank 0 has 0 1 2   rank 1 has 3 4
        step 1:  rank 0 has 5 6     rank 1 has 7 8

    Where that cannot work, `padding` further positions follow the last real one.
    """

    def __init__(self, count: int, batch_size: int, world_size: int, least: int) -> None:
        self.count, self.batch_size, self.world_size = count, batch_size, world_size
        self.steps = -(-count // (batch_size * world_size))
        batches = self.steps * world_size
        self.padding = max(0, least * batches - count)
        shortfall = batches * batch_size - count - self.padding
        slack_per_step = max(batch_size - least, 1) * world_size
        self._evened_batches = max(1, -(-shortfall // slack_per_step)) * world_size
        self._full_batches = batches - self._evened_batches
        evened_rows = count + self.padding - self._full_batches * batch_size
        self._evened_size, self._one_larger = divmod(evened_rows, self._evened_batches)

    def starts(self, batches: np.ndarray) -> np.ndarray:
        """The first position of each batch. A batch's number is `step * world_size + rank`."""
        evened = np.maximum(batches - self._full_batches, 0)
        full = (batches - evened) * self.batch_size
        return full + evened * self._evened_size + np.minimum(evened, self._one_larger)


def epoch_key(seed: int, epoch: int, cycle: int = 0) -> int:
    """What a training pass's order and random draws are derived from."""
    return derive_key(seed, epoch, cycle) if cycle else derive_key(seed, epoch)


@dataclass(frozen=True)
class Plan:
    """Index arithmetic only: nothing is read, and no more than a block of rows is ever held.

    Attributes:
        tokens: The source, if its loss is counted by token.
        accumulate: Batches in an optimiser step, which is here called a window.
        limit: The Trainer's limit on batches an epoch.
    """

    order: Order
    split: Split
    batch_size: int
    seed: int = 0
    drop_last: bool = False
    rank: int = 0
    world_size: int = 1
    accumulate: int = 1
    limit: int | None = None
    tokens: TokenSource | None = None

    @cached_property
    def layout(self) -> Layout | BucketLayout:
        count, per_step = len(self.order), self.batch_size * self.world_size
        training = self.split == "train"
        if not training and 0 < count < self.world_size:
            raise DataError(
                f"The {self.split} split has {count} samples for {self.world_size} ranks, so "
                "a rank would get none. Use more samples (see val_split) or fewer devices."
            )
        if isinstance(self.order, ByBucket):
            return BucketLayout(
                self.order, self.batch_size, self.world_size, training, self.drop_last
            )
        if not training:
            return Layout(count, self.batch_size, self.world_size, least=1)
        if self.drop_last:
            if count < per_step:
                raise DataError(
                    f"drop_last=True leaves nothing of {count} training samples in steps of "
                    f"{per_step}. Lower batch_size, or set drop_last=False."
                )
            count -= count % per_step
        # A batch of one crashes BatchNorm. Token models have none, so they get no filler for it.
        layout = Layout(count, self.batch_size, self.world_size, min(2, self.batch_size))
        if layout.padding and self.tokens:
            return Layout(count, self.batch_size, self.world_size, least=1)
        return layout

    @cached_property
    def _shard_shuffle(self) -> ShardShuffle | None:
        if not isinstance(self.order, ShardShuffle):
            return None
        return self.order.for_ranks(self.batch_size, self.world_size, self.accumulate)

    @property
    def pool_starts(self) -> np.ndarray | None:
        """Under a shard shuffle, the positions at which the ranks go on to other shards."""
        return None if self._shard_shuffle is None else self._shard_shuffle.pool_starts

    @property
    def repeats(self) -> int:
        """Samples that are seen once more each epoch, to even out the batches."""
        return self.layout.padding if self.split == "train" and not self.tokens else 0

    @property
    def is_even(self) -> bool:
        """Whether all ranks are sure to have batches of one size in each step."""
        return isinstance(self.layout, Layout) and not self.layout.count % self.world_size

    def __len__(self) -> int:
        steps = self.layout.steps
        if self.split == "train" or self.tokens or not self.layout.padding:
            return steps
        # Only at batch size 1: a repeat would bias the metrics, so some ranks stop a step early.
        return steps - 1 if self.rank >= self.world_size - self.layout.padding else steps

    def sample_divisor(self, step: int) -> float:
        """`Step.loss_divisor` of a training step whose samples all count alike."""
        first = step - step % self.accumulate
        window = np.array([first, min(first + self.accumulate, self.stop)]) * self.world_size
        start, stop = self.layout.starts(window)
        return int(stop - start) / (self.accumulate * self.world_size)

    def rows_at(self, key: int, epoch: int = 0) -> RowsAt:
        """A function from positions to rows, in the epoch with this key."""
        order = self.layout if isinstance(self.layout, BucketLayout) else self.order.at(epoch)
        return (self._shard_shuffle or order).for_epoch(derive_key(key, "order"))

    def steps(
        self, epoch: int, first_step: int = 0, merge: int = 1, cycle: int = 0
    ) -> Iterator[Step]:
        """The epoch's steps from `first_step` on, with up to `merge` of them in each `Step`.

        `cycle` counts the earlier passes within this epoch, as a `CombinedLoader` makes them.
        """
        training = self.split == "train"
        key = epoch_key(self.seed, epoch, cycle) if training else self.seed
        rows_at = self.rows_at(key if training else 0, epoch)
        by_window = training and self.tokens is not None
        unit = self.accumulate if by_window else merge
        rows_per_unit = unit * self.batch_size * (self.world_size if by_window else 1)
        block = unit * max(1, _ROWS_PER_BLOCK // rows_per_unit)
        first_block = first_step - first_step % unit if by_window else first_step
        for start, stop in self._blocks(first_block, block):
            numbers = np.arange(start, stop)
            positions, bounds = self._positions(numbers)
            if by_window:
                rows, divisors = self._window_rows(rows_at, numbers, positions)
            else:
                rows, divisors = self._rows(rows_at, positions), [None] * len(numbers)
            sizes = np.diff(bounds).tolist()
            for i in range(max(first_step - start, 0), len(numbers), merge):
                span = slice(bounds[i], bounds[min(i + merge, len(numbers))])
                merged = sizes[i : i + merge] if merge > 1 else None
                yield Step(rows[span], positions[span], self.split, epoch, key, divisors[i], merged)

    @property
    def stop(self) -> int:
        """The number of steps that are really taken."""
        return len(self) if self.limit is None else min(len(self), self.limit)

    def _blocks(self, first: int, size: int) -> Iterator[tuple[int, int]]:
        """Runs of up to `size` steps. None reaches into another pool, so no merged step does."""
        pools = [] if self.pool_starts is None else self.pool_starts.tolist()
        firsts = (position // (self.batch_size * self.world_size) for position in pools)
        edges = [first, *(step for step in firsts if first < step < self.stop), self.stop]
        for start, stop in pairwise(edges):
            yield from ((at, min(at + size, stop)) for at in range(start, stop, size))

    def _positions(self, numbers: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """This rank's positions in these steps, and where each step begins among them."""
        batches = numbers * self.world_size + self.rank
        starts = self.layout.starts(batches)
        sizes = self.layout.starts(batches + 1) - starts
        ends = np.cumsum(sizes)
        return np.arange(ends[-1]) + np.repeat(starts - ends + sizes, sizes), [0, *ends.tolist()]

    def _rows(self, rows_at: RowsAt, positions: np.ndarray) -> np.ndarray:
        count = self.layout.count
        if positions[-1] < count:
            return rows_at(positions)
        rows = rows_at(positions % count)
        return np.where(positions < count, rows, FILLER) if self.tokens else rows

    def _window_rows(
        self, rows_at: RowsAt, numbers: np.ndarray, positions: np.ndarray
    ) -> tuple[np.ndarray, list[Any]]:
        """This rank's rows and loss divisors, which depend on every rank's rows in the window."""
        assert self.tokens is not None
        edges = np.append(numbers[:: self.accumulate], numbers[-1] + 1)
        bounds = self.layout.starts(edges * self.world_size)
        rows = self._rows(rows_at, np.arange(bounds[0], bounds[-1]))
        windows = np.repeat(np.arange(len(edges) - 1), np.diff(bounds))
        real = np.count_nonzero(rows != FILLER)  # Fillers come last.
        totals = np.bincount(windows[:real], self.tokens.loss_tokens(rows[:real]), len(edges) - 1)
        if (lengths := self.tokens.padded_lengths(rows[:real])) is not None:
            # Under a shard shuffle a rank keeps its rows, since others have not fetched them.
            own = positions - bounds[0] if self._shard_shuffle else np.arange(real)
            own = own[own < real]
            rows[own] = rows[own[np.lexsort((-lengths[own].astype(np.int64), windows[own]))]]
        divisors = np.maximum(totals, 1) / (self.accumulate * self.world_size)
        return rows[positions - bounds[0]], np.repeat(divisors, np.diff(edges)).tolist()
