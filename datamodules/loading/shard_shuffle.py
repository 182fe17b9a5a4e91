"""The order for data in remote storage: shards are shuffled, and then mixed in pools."""

import math
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from datamodules.loading.hashing import Permutation, derive_key, hash_numbers
from datamodules.loading.order import Order, RowsAt, ShardOf

LEAST_POOL_SHARDS = 64
_MOST_LANES_PER_SHARD = 4


@dataclass(frozen=True)
class ShardShuffle(Order):
    """The rows of another order, such that each rank reads long runs of its own.

    The rows are cut into shards as they are stored, and the shards are shuffled and joined into
    pools. A pool is cut into one lane for each sample of an optimiser step, and every step takes a
    random row from every lane. With four lanes, and a pool of three steps:

        lane     0      1      2      3
        rows   a a a  a b b  b b c  c c c      (of the shards a, b and c)
        rank   '--- 0 ---'   '--- 1 ---'

    So the samples of an optimiser step depend on their number, but not on how ranks share them.

    Attributes:
        order: Says which rows an epoch holds.
        shard_rows: About how many rows a shard has. Without `shard_of`, exactly so many.
        repeats: How many times in a row each row is read.
        least_shards: The shards in a pool, unless the steps are so large that they need more.
        shard_of: Says in which of the cache's shards rows lie, so that none is cut in two.
    """

    order: Order
    shard_rows: int = field()
    repeats: int = 1
    least_shards: int = LEAST_POOL_SHARDS
    batch_size: int = 1
    world_size: int = 1
    accumulate: int = 1
    shard_of: ShardOf | None = None

    def __len__(self) -> int:
        return len(self.order) * self.repeats

    def for_ranks(self, batch_size: int, world_size: int, accumulate: int) -> "ShardShuffle":
        return replace(self, batch_size=batch_size, world_size=world_size, accumulate=accumulate)

    @property
    def lanes(self) -> int:
        return self.batch_size * self.world_size * self.accumulate

    @property
    def pool_starts(self) -> np.ndarray:
        """The position in the epoch at which each pool begins."""
        return self._first_turns[:-1] * self.lanes * self.repeats

    @cached_property
    def _first_turns(self) -> np.ndarray:
        """The first turn of each pool, and then the number of turns.

        A turn is one optimiser step's draw of a row from every lane. The pools are about equal in
        size, since a small one mixes badly.
        """
        turns = len(self.order) // self.lanes
        shards = max(self.least_shards, self.lanes // _MOST_LANES_PER_SHARD)
        pools = max(1, min(turns, -(-len(self.order) // (shards * self.shard_rows))))
        size, larger = divmod(turns, pools)
        numbers = np.arange(pools + 1)
        return numbers * size + np.minimum(numbers, larger)

    def for_epoch(self, key: int) -> RowsAt:
        stored = self.order.as_stored(key)
        shuffled = self._shuffled_shards(derive_key(key, "shards"), stored)
        lanes, first_turns = self.lanes, self._first_turns
        last_pool, spare_rows = len(first_turns) - 2, len(self.order) % lanes
        permutation = cache(lambda size: Permutation(derive_key(key, "turns"), size))

        def rows_at(positions: np.ndarray) -> np.ndarray:
            turns, lane = np.divmod(self._without_repeats(self._dealt(positions)), lanes)
            pools = np.minimum(first_turns.searchsorted(turns, side="right") - 1, last_pool)
            firsts = first_turns[pools]
            sizes, places = first_turns[pools + 1] - firsts, turns - firsts
            # The rows of a last, short turn lie at the ends of evenly spaced lanes.
            is_spare = places == sizes
            lane[is_spare] = lane[is_spare] * lanes // max(spare_rows, 1)
            spare_before = np.where(pools == last_pool, -(-lane * spare_rows // lanes), 0)
            shifts = (hash_numbers(key, pools * lanes + lane) >> np.uint64(1)).view(np.int64)
            for size in {first_turns[1], first_turns[-1] - first_turns[-2]} - {0}:
                chosen = (sizes == size) & ~is_spare
                places[chosen] = permutation(int(size))((places + shifts % size)[chosen] % size)
            return stored(shuffled(firsts * lanes + lane * sizes + spare_before + places))

        return rows_at

    def _shuffled_shards(self, key: int, stored: RowsAt) -> RowsAt:
        """A shuffle of the stored order's positions that keeps those of each shard together."""
        count = len(self.order)
        starts = self._shard_starts(stored)
        chosen = _evenly_spread(key, len(starts))
        sizes = np.diff(starts, append=count)[chosen]
        ends = np.cumsum(sizes)
        shifts = starts[chosen] - (ends - sizes)
        return lambda positions: positions + shifts[ends.searchsorted(positions, side="right")]

    def _shard_starts(self, stored: RowsAt) -> np.ndarray:
        """The positions at which the stored order enters a shard, found by bisection."""
        even_starts, shard_of = np.arange(0, len(self.order), self.shard_rows), self.shard_of
        if shard_of is None:
            return even_starts
        probes = np.union1d(even_starts, [len(self.order) - 1])
        shards = shard_of(stored(probes))
        while True:
            borders = np.flatnonzero(shards[1:] != shards[:-1]) + 1
            wide = borders[probes[borders] - probes[borders - 1] > 1]
            if not len(wide):
                return np.append(0, probes[borders])
            middles = (probes[wide - 1] + probes[wide]) // 2
            found = shard_of(stored(middles))
            probes, shards = np.insert(probes, wide, middles), np.insert(shards, wide, found)

    def _dealt(self, positions: np.ndarray) -> np.ndarray:
        """Gives a rank neighbouring lanes, and spreads each of its batches over all of them."""
        if self.accumulate == 1:
            return positions
        places = positions % self.lanes
        batches, samples = np.divmod(places, self.batch_size)
        rounds, ranks = np.divmod(batches, self.world_size)
        rounds_left = (len(self) - positions + places) // (self.batch_size * self.world_size)
        whole_rounds = np.minimum(rounds_left, self.accumulate)  # The last step may have fewer.
        lanes = (ranks * self.batch_size + samples) * whole_rounds + rounds
        return np.where(rounds < whole_rounds, positions - places + lanes, positions)

    def _without_repeats(self, positions: np.ndarray) -> np.ndarray:
        """A turn lasts `repeats` steps. Each row comes from the lane in which it is first read."""
        if self.repeats == 1:
            return positions
        numbers = positions // self.repeats
        places = numbers % self.lanes
        period = self.lanes // math.gcd(self.lanes, self.repeats)
        lanes = places * self.repeats % self.lanes + places // period
        is_in_whole_turn = numbers < len(self.order) - len(self.order) % self.lanes
        return np.where(is_in_whole_turn, numbers - places + lanes, numbers)


def _evenly_spread(key: int, count: int) -> np.ndarray:
    """A shuffle of `range(count)` of which every stretch covers the whole range evenly.

    So a pool of sorted data has each class in proportion. It goes round in strides whose ratio to
    `count` is a random continued fraction of ones and twos, which no simple fraction comes near.
    """
    ratio = 0.0
    for bit in range(32):
        ratio = 1 / (1 + (key >> bit & 1) + ratio)
    stride = round(ratio * count)
    while math.gcd(stride, count) != 1:
        stride += 1
    first = (key >> 32) % count
    return (first + np.arange(count) * stride) % count
