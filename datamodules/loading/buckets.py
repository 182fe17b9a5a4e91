"""Epochs in which every batch takes its rows from one bucket, such as the images of one shape."""

import numpy as np

from datamodules.errors import DataError
from datamodules.loading.hashing import Permutation, derive_key
from datamodules.loading.order import Order, RowsAt, ShardOf
from datamodules.loading.shard_shuffle import ShardShuffle

# Each rank has pools of its own here, so they are smaller than those that all ranks share.
POOL_SHARDS = 16


class ByBucket(Order):
    """Each row once, bucket after bucket. `BucketLayout` cuts that into batches and mixes them.

    Args:
        buckets: The bucket of every row, by row number.
        shuffle: Otherwise each bucket keeps the order of `rows`.
        shard_rows: Shuffle by shards of so many rows, and give each rank a run of the result.
    """

    def __init__(
        self,
        rows: np.ndarray,
        buckets: np.ndarray,
        shuffle: bool,
        shard_rows: int | None = None,
        shard_of: ShardOf | None = None,
    ) -> None:
        self.rows, self.buckets, self.shuffle, self.shard_rows = rows, buckets, shuffle, shard_rows
        self.shard_of = shard_of
        self.sizes = np.unique(buckets[rows], return_counts=True)[1]

    def __len__(self) -> int:
        return len(self.rows)

    def for_epoch(self, key: int) -> RowsAt:
        return self.members(key)[0].take

    def as_stored(self, key: int) -> RowsAt:
        return self.rows.take

    def members(self, key: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows, bucket after bucket, and the place of each in the shuffle of all of them."""
        rows, places = self.rows, np.arange(len(self.rows))
        if self.shard_rows:
            shuffle = ShardShuffle(
                self, self.shard_rows, least_shards=POOL_SHARDS, shard_of=self.shard_of
            )
            rows = shuffle.for_epoch(key)(places)
        elif self.shuffle:
            rows = rows[Permutation(key, len(rows))(places)]
        places = np.argsort(self.buckets[rows], kind="stable")
        return rows[places], places


class BucketLayout:
    """As `Layout`, but no batch reaches from one bucket into the next.

    The last two batches of a bucket share its remainder. Further batches are split until all ranks
    have the same number. The sizes are the same in every epoch, since shuffling only exchanges
    batches of equal size.

    Attributes:
        padding: In training, the rows that are repeated so that no batch has a single one. In
            evaluation, the ranks that have no batch in the last step.
    """

    def __init__(
        self, order: ByBucket, batch_size: int, world_size: int, training: bool, drop_last: bool
    ) -> None:
        self._order, self._world_size = order, world_size
        rows = order.sizes
        least = min(2, batch_size) if training else 1
        if training and drop_last:
            batches = rows // batch_size
            rows = batches * batch_size
            self.steps = int(batches.sum()) // world_size
            if not self.steps:
                raise DataError(
                    f"drop_last=True leaves no full step of {len(order)} training samples in their "
                    "buckets. Lower batch_size, use fewer buckets, or set drop_last=False."
                )
        else:
            batches = -(-rows // batch_size)
            for _ in range(-int(batches.sum()) % world_size):
                batches[np.argmax(rows / (batches + 1))] += 1
            self.steps = int(batches.sum()) // world_size
        self.padding = int(np.maximum(least * batches - rows, 0).sum())
        if training:
            rows = np.maximum(rows, least * batches)
        else:
            batches = np.minimum(batches, rows)

        counts = zip(rows.tolist(), batches.tolist(), strict=True)
        sizes = [_batch_sizes(count, parts, batch_size, least) for count, parts in counts]
        self._sizes = np.concatenate(sizes)
        self._buckets = np.repeat(np.arange(len(rows)), batches)
        self._offsets = np.concatenate([np.cumsum(own) - own for own in sizes])
        self._starts = np.append(0, np.cumsum(self._sizes))
        self.count = int(self._starts[-1])

    def starts(self, batches: np.ndarray) -> np.ndarray:
        """The first position of each batch. A batch's number is `step * world_size + rank`."""
        return self._starts[np.minimum(batches, len(self._sizes))]

    def for_epoch(self, key: int) -> RowsAt:
        """A function from positions in the epoch to rows."""
        (members, shuffled_places), bucket_sizes = self._order.members(key), self._order.sizes
        bucket_starts = np.cumsum(bucket_sizes) - bucket_sizes
        chosen = np.arange(len(self._sizes))
        if self._order.shuffle:
            if self._order.shard_rows:
                # Batches follow the shuffle, whose first part goes to rank 0, and so on.
                middles = (self._offsets + self._sizes // 2) % bucket_sizes[self._buckets]
                mixed = np.argsort(shuffled_places[bucket_starts[self._buckets] + middles])
                by_size = np.lexsort((chosen % self._world_size, self._sizes))
            else:
                mixed = Permutation(derive_key(key, "batches"), len(chosen))(chosen)
                by_size = np.argsort(self._sizes, kind="stable")
            chosen[by_size] = mixed[np.argsort(self._sizes[mixed], kind="stable")]

        def rows_at(positions: np.ndarray) -> np.ndarray:
            places = np.searchsorted(self._starts, positions, side="right") - 1
            batches = chosen[places]
            buckets = self._buckets[batches]
            offsets = self._offsets[batches] + positions - self._starts[places]
            return members[bucket_starts[buckets] + offsets % bucket_sizes[buckets]]

        return rows_at


def _batch_sizes(rows: int, batches: int, batch_size: int, least: int) -> np.ndarray:
    """Full batches, followed by evened ones that are at least half full where that can be."""
    sizes = np.full(batches, batch_size)
    if shortfall := batches * batch_size - rows:
        slack = batch_size - max(least, batch_size // 2)
        evened = min(-(-shortfall // slack), batches)
        size, larger = divmod(evened * batch_size - shortfall, evened)
        sizes[-evened:] = size + (np.arange(evened) < larger)
    return sizes
