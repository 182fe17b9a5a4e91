"""Fetches what a loader's coming steps will read from a remote cache, a pool of steps at a time."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from datamodules.cache.checksums import BLOCK_BYTES, Checksums, Spans, blocks_of
from datamodules.cache.fetching import Fetcher
from datamodules.cache.local_disk import Hold, LocalDisk
from datamodules.loading.loader import ReadAll
from datamodules.loading.order import Order
from datamodules.loading.plan import Plan
from datamodules.loading.source import FILLER, Step

SHARD_BYTES = 4 << 20
_MOST_SHARD_ROWS = 1 << 14  # The rows of a pool are listed, and tiny ones would be too many.
_LONGEST_GAP_FETCHED = 4  # So many blocks cost less than another request.
_SAMPLED_RUNS, _SAMPLED_ROWS = 8, 4096
_CONCURRENT_REQUESTS = 16
_MOST_POOLS_HELD = 3
# Evaluation may run in the middle of an epoch, so each has its part of a rank's room.
_TRAINING_SHARE, _EVALUATION_SHARE = 0.75, 0.25

# Says where in the cache's files some rows are stored.
Locate = Callable[[np.ndarray], Iterable[Spans]]


def rows_in_a_shard(stored: Sequence[Locate], order: Order) -> int | None:
    """How many of the order's neighbouring rows take `SHARD_BYTES`. None if none is cached."""
    size = min(_SAMPLED_ROWS, len(order))
    rows_at, blocks = order.as_stored(0), 0
    for start in np.linspace(0, len(order) - size, _SAMPLED_RUNS, dtype=np.int64) if size else ():
        blocks += sum(map(len, _blocks(stored, rows_at(start + np.arange(size))).values()))
    if not blocks:
        return None
    rows = SHARD_BYTES * _SAMPLED_RUNS * size // (blocks * BLOCK_BYTES)
    return min(max(rows, 1), _MOST_SHARD_ROWS)


@dataclass(frozen=True)
class FetchAhead:
    """Never changes a batch.

    Attributes:
        stored: Where the rows lie. Whatever else a source reads is fetched when it is read.
        pool_rows: How many rows a rank fetches together, if the order has no pools of its own.
    """

    stored: Sequence[Locate]
    disk: LocalDisk
    pool_rows: int

    def __call__(
        self, read_all: ReadAll, steps: Iterator[Step], plan: Plan, ranks_on_node: int
    ) -> Generator[tuple[Step, Any], None, None]:
        starts = plan.pool_starts
        if starts is None:
            starts = np.arange(0, len(plan.order), self.pool_rows * plan.world_size)
        groups = groupby(steps, lambda step: starts.searchsorted(step.positions[0], side="right"))
        pools = (self._pool(list(group)) for _, group in groups)
        share = _TRAINING_SHARE if plan.split == "train" else _EVALUATION_SHARE
        with closing(_Queue(pools, self.disk, share, ranks_on_node)) as queue:
            # If the room is so small that reading catches up with it, the readers start afresh.
            while queue.fill():
                with closing(read_all(queue.fetched_steps())) as batches:
                    for step, batch in batches:
                        queue.count_read(step)
                        yield step, batch

    def _pool(self, steps: list[Step]) -> "_Pool":
        rows = np.concatenate([step.rows for step in steps])
        found = _blocks(self.stored, rows[rows != FILLER])
        return _Pool(steps, {key: own for key, own in found.items() if isinstance(key, Fetcher)})


@dataclass
class _Pool:
    steps: list[Step]
    blocks: dict[Fetcher, np.ndarray]
    holds: list[Hold] = field(default_factory=list)
    requests: list[Future[None]] = field(default_factory=list)
    is_fetched: bool = False

    @property
    def size(self) -> int:
        return sum(map(len, self.blocks.values())) * BLOCK_BYTES

    def wait(self) -> None:
        for request in self.requests:
            request.result()
        for fetcher, blocks in self.blocks.items():
            fetcher.vouch(blocks, +1)
        self.is_fetched = True

    def release(self) -> None:
        for fetcher, blocks in self.blocks.items() if self.is_fetched else ():
            fetcher.vouch(blocks, -1)
        self.holds.clear()


class _Queue:
    """The pools that one pass holds, which take no more than its share of the room."""

    def __init__(self, pools: Iterator[_Pool], disk: LocalDisk, share: float, ranks: int) -> None:
        self._coming, self._next = pools, next(pools, None)
        self._disk, self._ranks = disk, ranks
        self._room = disk.room() / ranks
        self._budget = share * self._room
        self._held: deque[_Pool] = deque()
        self._requests = ThreadPoolExecutor(_CONCURRENT_REQUESTS, "datamodules-fetch")
        self._give_up = threading.Event()
        if self._next and self._next.steps[0].training and self._next.size > self._budget:
            self._refuse(self._next.size / share)

    def fill(self) -> bool:
        """Starts to fetch as many pools as there is room for. Returns whether any is held."""
        while (pool := self._next) and len(self._held) < _MOST_POOLS_HELD:
            if self._held and sum(held.size for held in self._held) + pool.size > self._budget:
                break
            if pool.size > max(self._room, 0):
                self._refuse(pool.size)
            self._held.append(pool)
            for fetcher, blocks in pool.blocks.items():
                hold, requests = fetcher.hold(blocks)
                pool.holds.append(hold)
                pool.requests += [self._requests.submit(one, self._give_up) for one in requests]
            self._next = next(self._coming, None)
        return bool(self._held)

    def fetched_steps(self) -> Iterator[Step]:
        while pool := next((held for held in self._held if not held.is_fetched), None):
            pool.wait()
            yield from pool.steps

    def count_read(self, step: Step) -> None:
        if step is self._held[0].steps[-1]:
            self._held.popleft().release()
            self.fill()

    def close(self) -> None:
        self._give_up.set()
        self._requests.shutdown(wait=False, cancel_futures=True)
        while self._held:
            self._held.popleft().release()

    def _refuse(self, size: float) -> None:
        ranks = f" for each of this node's {self._ranks} ranks" if self._ranks > 1 else ""
        raise self._disk.refuse(f"One window of shards{ranks}", int(size * self._ranks))


def _blocks(stored: Sequence[Locate], rows: np.ndarray) -> dict[Checksums, np.ndarray]:
    """For each entry, the blocks that hold these rows and the short gaps between them."""
    rows, pieces = np.unique(rows), defaultdict(list)
    for locate in stored if len(rows) else ():
        for spans in locate(rows):
            pieces[spans.entry].append(blocks_of(spans.starts, spans.sizes))
    found = {}
    for entry, some in pieces.items():
        if len(blocks := np.unique(np.concatenate(some))):
            strides = np.diff(blocks, append=blocks[-1] + 1)
            counts = np.where(strides <= _LONGEST_GAP_FETCHED + 1, strides, 1)
            found[entry] = blocks_of(blocks * BLOCK_BYTES, counts * BLOCK_BYTES)
    return found
