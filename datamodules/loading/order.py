"""Which rows an epoch holds, and in what order."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, Protocol

import numpy as np

from datamodules.loading.hashing import Permutation, derive_key, hash_numbers
from datamodules.loading.rows import Rows

Balance = Literal["none", "oversample", "sqrt", "undersample"]
RowsAt = Callable[[np.ndarray], np.ndarray]
BLOCKS_MIXED = 64


class ShardOf(Protocol):
    """Numbers rows by the shard of a remote cache in which they start.

    Attributes:
        layout: Changes whenever the cache is cut into shards at other places.
    """

    @property
    def layout(self) -> str: ...

    def __call__(self, rows: np.ndarray) -> np.ndarray: ...


class Order(ABC):
    """A sequence of rows for each epoch, always of the same length."""

    shard_rows: int | None = None  # The rows in a shard, if it is shuffled by shards.
    shard_of: ShardOf | None = None

    @property
    def shards(self) -> str | None:
        """Names the shards by which it is shuffled. An epoch resumes only with the same."""
        layout = f" (layout {self.shard_of.layout})" if self.shard_of else ""
        return f"{self.shard_rows:,} samples{layout}" if self.shard_rows else None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def for_epoch(self, key: int) -> RowsAt:
        """A function from positions in the epoch to rows. The same key gives the same rows."""

    def at(self, epoch: int) -> "Order":
        """The order of a pass over this epoch. Only a user's sampler needs more than the key."""
        return self

    def as_stored(self, key: int) -> RowsAt:
        """The rows of `for_epoch`, with those that are stored side by side kept together."""
        return self.for_epoch(key)


class EveryRow(Order):
    """Each row once."""

    def __init__(self, rows: Rows, shuffle: bool) -> None:
        self.rows, self.shuffle = rows, shuffle

    def __len__(self) -> int:
        return len(self.rows)

    def for_epoch(self, key: int) -> RowsAt:
        if not self.shuffle:
            return self.rows.take
        permutation = Permutation(key, len(self.rows))
        return lambda positions: self.rows.take(permutation(positions))

    def as_stored(self, key: int) -> RowsAt:
        return self.rows.take


class Repeated(Order):
    """Each position of another order several times in a row."""

    def __init__(self, order: Order, times: int) -> None:
        self.order, self.times = order, times

    def __len__(self) -> int:
        return len(self.order) * self.times

    def for_epoch(self, key: int) -> RowsAt:
        rows_at = self.order.for_epoch(key)
        return lambda positions: rows_at(positions // self.times)


class ByQuota(Order):
    """A set number of rows from each stratum, such as a class, drawn afresh each epoch.

    Repeats are as even as can be: a quota of 7 from 3 rows takes each twice, and one a third time.

    Args:
        strata: The stratum of every row, by row number.
        quotas: Rows an epoch for each stratum.
        shuffle: Otherwise the drawn rows come in ascending order.
    """

    def __init__(self, rows: Rows, strata: np.ndarray, quotas: np.ndarray, shuffle: bool) -> None:
        self.rows, self.strata, self.quotas, self.shuffle = rows, strata, quotas, shuffle
        self.sizes = rows.count_by(strata, len(quotas))

    def __len__(self) -> int:
        return int(self.quotas.sum())

    def for_epoch(self, key: int) -> RowsAt:
        rows_at = self._drawn(key)
        if not self.shuffle:
            return np.sort(rows_at(np.arange(len(self)))).take
        permutation = Permutation(key, len(self))
        return lambda positions: rows_at(permutation(positions))

    def as_stored(self, key: int) -> RowsAt:
        """All first draws, then all second ones, so that no shard is full of one row's repeats."""
        rows = np.sort(self._drawn(key)(np.arange(len(self))))
        draws = np.arange(len(rows)) - rows.searchsorted(rows)
        return rows[np.argsort(draws, kind="stable")].take

    def _drawn(self, key: int) -> RowsAt:
        """The epoch's rows, stratum after stratum."""
        members = self._shuffled_members(derive_key(key, "members"))
        member_starts = np.cumsum(self.sizes) - self.sizes
        quota_ends = np.cumsum(self.quotas)

        def rows_at(slots: np.ndarray) -> np.ndarray:
            strata = np.searchsorted(quota_ends, slots, side="right")
            turns = (quota_ends[strata] - 1 - slots) % self.sizes[strata]
            return members[member_starts[strata] + turns].astype(np.int64)

        return rows_at

    def _shuffled_members(self, key: int) -> np.ndarray:
        """All rows, stratum after stratum: a counting sort, by chunks to spare memory."""
        members = np.empty(len(self.rows), np.min_scalar_type(len(self.strata)))
        filled = np.cumsum(self.sizes) - self.sizes
        permutation = Permutation(key, len(self.rows))
        for positions in Rows(len(self.rows)).chunks():
            rows = self.rows.take(permutation(positions))
            strata = self.strata[rows].astype(np.min_scalar_type(len(self.sizes)))
            order = np.argsort(strata, kind="stable")
            counts = np.bincount(strata, minlength=len(self.sizes))
            offsets = np.repeat(filled - (np.cumsum(counts) - counts), counts)
            members[offsets + np.arange(len(rows))] = rows[order]
            filled += counts
        return members


def balanced_counts(counts: np.ndarray, balance: Balance) -> np.ndarray:
    """Samples an epoch for each class."""
    present = counts > 0
    if balance == "none":
        return counts
    if balance == "undersample":
        return present * counts[present].min()
    return apportion(np.sqrt(counts) if balance == "sqrt" else present * 1.0, int(counts.sum()))


def apportion(weights: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers in proportion to `weights` that add up to `total` (largest remainders)."""
    exact = weights * (total / max(weights.sum(), 1e-300))
    shares = np.floor(exact).astype(np.int64)
    remainders = np.where(weights > 0, exact - shares, -1)
    shares[np.argsort(-remainders, kind="stable")[: total - shares.sum()]] += 1
    return shares


class BlockShuffle(Order):
    """Shuffles blocks of neighbouring rows, and then the rows within each 64 blocks."""

    def __init__(self, rows: Rows, block_rows: int) -> None:
        self.rows, self.block_rows = rows, block_rows

    def __len__(self) -> int:
        return len(self.rows)

    def as_stored(self, key: int) -> RowsAt:
        return self.rows.take

    def for_epoch(self, key: int) -> RowsAt:
        count, size = len(self.rows), self.block_rows
        pool = min(size * BLOCKS_MIXED, count)
        blocks = Permutation(derive_key(key, "blocks"), -(-count // size))
        mix_full, mix_last = Permutation(key, pool), Permutation(key, count % pool)
        # The last block is short, so those that follow it in the shuffle move up.
        last, lacking = blocks.count - 1, -count % size
        chunks = Rows(blocks.count).chunks()
        short = next(int(at[0]) for chunk in chunks if len(at := chunk[blocks(chunk) == last]))

        def rows_at(positions: np.ndarray) -> np.ndarray:
            pools, offsets = np.divmod(positions, pool)
            full = pools < count // pool
            turns = (hash_numbers(key, pools[full]) % np.uint64(pool)).astype(np.int64)
            offsets[full] = mix_full((offsets[full] + turns) % pool)
            offsets[~full] = mix_last(offsets[~full])
            mixed = pools * pool + offsets
            mixed += lacking * (mixed >= (short + 1) * size - lacking)
            return self.rows.take(blocks(mixed // size) * size + mixed % size)

        return rows_at
