"""Brings in the rows of a loader's coming steps before they are read. It never changes a batch.

All that it knows of a kind of data is `Batches.stored`, which says where rows lie.

- Shards of a remote cache are fetched a pool of steps at a time, and stay open until it is read.
- Local files are probed, since a page fault reads one row at a time, with neighbours that a shuffle
  has no use for. Once a row is missing from memory, data that fits in memory and is mostly needed
  is read from front to back. Of any other, just the coming rows are requested, thousands at once.
"""

import mmap
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from datamodules.cache import shards
from datamodules.cache.checksums import digest, ranges
from datamodules.cache.fetching import Shards, ShardStore
from datamodules.cache.local_disk import LocalDisk
from datamodules.cache.mapped import Mapped, Spans, touch_pages
from datamodules.cache.remote import SHARDS_AT_ONCE
from datamodules.cache.shards import Shard
from datamodules.loading import shard_shuffle
from datamodules.loading.buckets import POOL_SHARDS, ByBucket
from datamodules.loading.order import BlockShuffle, Order, RowsAt
from datamodules.loading.plan import Plan
from datamodules.loading.source import FILLER, Step
from datamodules.loading.threads import end_pool

# Says where some ascending rows are stored.
Locate = Callable[[np.ndarray], Iterable[Spans]]
Reads = Generator[tuple[Step, Any], None, None]
ReadAll = Callable[[Iterable[Step]], Reads]

_THREAD_NAME = "read-ahead"
_SAMPLED_RUNS, _SAMPLED_ROWS = 8, 4096

_MOST_SHARD_ROWS = 1 << 14  # The rows of a pool are listed, and tiny ones would be too many.
_SHARDS_FETCHED_IN_ORDER = 8
_MOST_POOLS_HELD = 3
# Evaluation may run in the middle of an epoch, so each has its part of a rank's room.
_TRAINING_SHARE, _EVALUATION_SHARE = 0.75, 0.25

_WINDOW_BYTES, _MOST_WINDOW_STEPS, _WINDOWS_AHEAD = 16 << 20, 256, 3
_PROBED_ROWS, _WINDOWS_PER_PROBE = 8, 4
_SMALLEST_PROBED_BYTES = 16 << 20  # Less is soon in memory, however it is read.
_LONGEST_SHORT_ROW = 32 << 10
_LONGEST_REQUEST = 128 << 10  # Linux cuts a longer one to its read-ahead limit.
_DISK_THREADS = 4
_SWEPT_SHARE = 0.25  # Reading in order is so much faster that it pays for the other rows.


def reading_ahead(
    stored: Sequence[Locate], order: Order, is_shuffled: bool, repeats: int
) -> "tuple[Order, FetchAhead | PageAhead | None]":
    """The order to read in, which for a remote cache needs few shards at a time, and the reader."""
    if not (stored and len(order)):
        return order, None
    first = order.as_stored(0)(np.arange(1))
    remote = [one for one in stored if any(_remote(one(first)))]
    if not remote:
        return order, None if sys.platform == "win32" else PageAhead(stored, order)
    runs = _sampled_runs(order)
    sizes = [sum(map(_extent, chain(*(_remote(one(run)) for run in runs)))) for one in remote]
    shard_rows = shards.SHARD_BYTES * sum(map(len, runs)) // max(sum(sizes), 1)
    shard_rows = min(max(shard_rows, 1), _MOST_SHARD_ROWS)
    largest = remote[int(np.argmax(sizes))]
    files = dict.fromkeys(file for run in runs for file, _, _ in _remote(largest(run)))
    shard_of = _ShardOf(largest, digest([file.starts.tobytes().hex() for file in files])[:8])
    pool_rows, least_shards = _SHARDS_FETCHED_IN_ORDER * shard_rows, shard_shuffle.LEAST_POOL_SHARDS
    if is_shuffled:
        if len(order) <= least_shards * shard_rows:  # It is one pool, and keeps its full shuffle.
            pool_rows = len(order) * repeats
        elif isinstance(order, ByBucket):
            order = ByBucket(order.rows, order.buckets, True, shard_rows, shard_of)
            pool_rows = POOL_SHARDS * shard_rows
        else:
            order = shard_shuffle.ShardShuffle(
                order, shard_rows, repeats, least_shards, shard_of=shard_of
            )
    disk = next(_remote(remote[0](first)))[0].store.disk
    return order, FetchAhead(remote, disk, pool_rows)


def _sampled_runs(order: Order) -> list[np.ndarray]:
    size, rows_at = min(_SAMPLED_ROWS, len(order)), order.as_stored(0)
    starts = np.unique(np.linspace(0, len(order) - size, _SAMPLED_RUNS, dtype=np.int64))
    return [np.unique(rows_at(start + np.arange(size))) for start in starts]


def _rows_of(steps: Sequence[Step]) -> np.ndarray:
    rows = np.concatenate([step.rows for step in steps])
    return np.unique(rows[rows != FILLER])


def _located(stored: Sequence[Locate], rows: np.ndarray) -> Iterator[Spans]:
    return (spans for locate in (stored if len(rows) else ()) for spans in locate(rows))


def _remote(found: Iterable[Spans]) -> Iterator[tuple[Shards, np.ndarray, np.ndarray]]:
    return ((file, starts, sizes) for file, starts, sizes in found if isinstance(file, Shards))


def _extent(spans: tuple[Shards, np.ndarray, np.ndarray]) -> int:
    """The bytes that come with these spans, including those of the unused rows between them."""
    file, starts, sizes = spans
    starts, sizes = starts[sizes > 0], sizes[sizes > 0]
    whole = sum(shard.size for shard in file.needed(starts, sizes))
    return min(whole, int((starts + sizes).max() - starts.min())) if whole else 0


@dataclass(frozen=True)
class _ShardOf:
    """Numbers rows by the shard in which they start. None if they do not have a span each."""

    locate: Locate
    layout: str

    def __call__(self, rows: np.ndarray) -> np.ndarray | None:
        distinct, places = np.unique(rows, return_inverse=True)
        numbers, count = [], 0
        for file, starts, _ in _remote(self.locate(distinct)):
            numbers.append(file.ids[file.numbers(starts)])
            if (count := count + len(starts)) == len(distinct):
                return np.concatenate(numbers)[places]
        return None


@dataclass(frozen=True)
class FetchAhead:
    """Fetches the shards of the coming steps. Anything else is fetched when it is read.

    Attributes:
        pool_rows: How many rows a rank fetches together, if the order has no pools of its own.
    """

    stored: Sequence[Locate]
    disk: LocalDisk
    pool_rows: int

    def __call__(self, read_all: ReadAll, steps: Iterator[Step], plan: Plan, ranks: int) -> Reads:
        """`ranks` share this node's disk."""
        starts = plan.pool_starts
        if starts is None:
            starts = np.arange(0, len(plan.order), self.pool_rows * plan.world_size)
        groups = groupby(steps, lambda step: starts.searchsorted(step.positions[0], side="right"))
        pools = (self._pool(list(group)) for _, group in groups)
        share = _TRAINING_SHARE if plan.split == "train" else _EVALUATION_SHARE
        with closing(_Queue(pools, self.disk, share, ranks)) as queue:
            # If the room is so small that reading catches up with it, the readers start afresh.
            while queue.fill():
                with closing(read_all(queue.fetched_steps())) as batches:
                    for step, batch in batches:
                        queue.count_read(step)
                        yield step, batch

    def _pool(self, steps: list[Step]) -> "_Pool":
        needed = {
            (id(file.store), shard.name): (file.store, shard)
            for file, starts, sizes in _remote(_located(self.stored, _rows_of(steps)))
            for shard in file.needed(starts, sizes)
        }
        return _Pool(steps, list(needed.values()))


@dataclass(eq=False)
class _Pool:
    steps: list[Step]
    shards: list[tuple[ShardStore, Shard]]
    requests: list[Future[None]] = field(default_factory=list)
    contents: list[memoryview] = field(default_factory=list)
    is_fetched: bool = False

    @property
    def size(self) -> int:
        return sum(shard.size for _, shard in self.shards)

    def open(self, store: ShardStore, shard: Shard) -> None:
        self.contents.append(content := store.read(shard))
        touch_pages(content)  # It may be on a cold disk.


_open_pools: "weakref.WeakSet[_Pool]" = weakref.WeakSet()


def _forget_pools() -> None:
    """A forked worker would otherwise keep its parent's shards on the disk for its whole life."""
    for pool in _open_pools:
        pool.contents.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_pools)


class _Queue:
    """The pools that one pass has open, which take no more than its share of the room."""

    def __init__(self, pools: Iterator[_Pool], disk: LocalDisk, share: float, ranks: int) -> None:
        self._coming, self._next = pools, next(pools, None)
        self._disk, self._ranks = disk, ranks
        self._budget = share * disk.room() / ranks
        self._held: deque[_Pool] = deque()
        self._requests = ThreadPoolExecutor(SHARDS_AT_ONCE, _THREAD_NAME)
        # Pools differ a little in size, so the error asks for more than this one needs.
        if self._next and self._next.steps[0].training and self._next.size > self._budget / share:
            each = f" for each of this node's {ranks} ranks" if ranks > 1 else ""
            raise disk.refuse(f"One window of shards{each}", int(self._next.size / share * ranks))

    def fill(self) -> bool:
        """Starts to fetch as many pools as there is room for. Returns whether any is held."""
        while (pool := self._next) and len(self._held) < _MOST_POOLS_HELD:
            if self._held and sum(held.size for held in self._held) + pool.size > self._budget:
                break
            self._held.append(pool)
            _open_pools.add(pool)
            pool.requests = [self._requests.submit(pool.open, *shard) for shard in pool.shards]
            self._next = next(self._coming, None)
        return bool(self._held)

    def fetched_steps(self) -> Iterator[Step]:
        while pool := next((held for held in self._held if not held.is_fetched), None):
            for request in pool.requests:
                request.result()
            pool.is_fetched = True
            yield from pool.steps

    def count_read(self, step: Step) -> None:
        if step is self._held[0].steps[-1]:
            self._held.popleft().contents.clear()
            self.fill()

    def close(self) -> None:
        self._requests.shutdown(wait=False, cancel_futures=True)
        while self._held:
            self._held.popleft().contents.clear()


@dataclass(frozen=True)
class PageAhead:
    """Asks a local disk for the rows of the coming steps, if they are not in memory."""

    stored: Sequence[Locate]
    order: Order

    def __call__(self, read_all: ReadAll, steps: Iterator[Step], plan: Plan, ranks: int) -> Reads:
        if (first := next(steps, None)) is None:
            return read_all(steps)
        rows, steps = _rows_of([first])[:_PROBED_ROWS], chain([first], steps)
        size = sum(int(spans.sizes.sum()) for spans in _located(self.stored, rows))
        row_bytes = size // max(len(rows), 1)
        if row_bytes * len(self.order) < _SMALLEST_PROBED_BYTES:
            return read_all(steps)
        count = min(-(-_WINDOW_BYTES // (row_bytes * len(first.rows))), _MOST_WINDOW_STEPS)
        windows = iter(lambda: list(islice(steps, count)), [])
        return self._read(read_all, self._requested(windows, row_bytes))

    def _read(self, read_all: ReadAll, steps: Generator[Step, None, None]) -> Reads:
        with closing(steps):
            yield from read_all(steps)

    def _requested(
        self, windows: Iterator[list[Step]], row_bytes: int
    ) -> Generator[Step, None, None]:
        threads, stop = ThreadPoolExecutor(_DISK_THREADS, _THREAD_NAME), threading.Event()
        waiting: deque[tuple[list[Step], Future[None]]] = deque()
        short_rows: set[Mapped] = set()
        sweeps: list[Future[None]] = []
        try:
            for number, window in enumerate(windows):
                is_due = number % _WINDOWS_PER_PROBE == 0 and all(one.done() for one in sweeps)
                if is_due and self._misses(window):
                    if sweeps or not self._is_worth_sweeping():
                        # For good: a probe can hit by luck, and one such window costs more than
                        # requesting hundreds.
                        windows = chain([window], windows)
                        break
                    sweep = partial(self._sweep, self.order.as_stored(0), row_bytes, stop)
                    sweeps = [threads.submit(sweep, thread) for thread in range(_DISK_THREADS)]
                yield from window
            size = self.order.block_rows if isinstance(self.order, BlockShuffle) else 1
            advised = short_rows if row_bytes * size <= _LONGEST_SHORT_ROW else None
            blocks = np.empty(0, np.int64)
            for window in windows:
                earlier, blocks = blocks, np.unique(_rows_of(window) // size)
                new = np.setdiff1d(blocks, earlier, assume_unique=True)
                waiting.append((window, threads.submit(self._request_blocks, new, size, advised)))
                if len(waiting) > _WINDOWS_AHEAD:
                    yield from _once_requested(*waiting.popleft())
            while waiting:
                yield from _once_requested(*waiting.popleft())
        finally:
            stop.set()
            end_pool(threads, _THREAD_NAME)
            for file in short_rows:
                _advise_file(file, mmap.MADV_NORMAL)

    def _local(self, rows: np.ndarray) -> Iterator[tuple[Mapped, np.ndarray, np.ndarray]]:
        for file, starts, sizes in _located(self.stored, rows):
            if isinstance(file, Mapped) and sizes.any():
                yield file, starts[sizes > 0], sizes[sizes > 0]

    def _misses(self, window: list[Step]) -> bool:
        """Whether touching a few of these rows goes to the disk.

        `mincore` would not tell: it calls every page present in a file that one cannot write to.
        """
        import resource

        rows = np.concatenate([step.rows for step in window])
        rows = rows[:: -(-len(rows) // _PROBED_ROWS)]
        thread = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
        found = list(self._local(np.unique(rows[rows != FILLER])))
        before = resource.getrusage(thread).ru_majflt
        for file, starts, _ in found:
            for start in starts[:_PROBED_ROWS].tolist():
                file.touch(start, start + 1)
        return resource.getrusage(thread).ru_majflt > before

    def _is_worth_sweeping(self) -> bool:
        runs, needed, swept = _sampled_runs(self.order), 0, 0
        for _, starts, sizes in chain(*map(self._local, runs)):
            needed += int(sizes.sum())
            swept += int((starts + sizes).max() - starts.min())
        fits = 2 * swept * len(self.order) < free_memory() * sum(map(len, runs))
        return fits and needed >= _SWEPT_SHARE * swept

    def _sweep(self, rows_at: RowsAt, row_bytes: int, stop: threading.Event, thread: int) -> None:
        count, step = len(self.order), -(-_WINDOW_BYTES // row_bytes)
        for first in range(thread * step, count, _DISK_THREADS * step):
            rows = np.unique(rows_at(np.arange(first, min(first + step, count))))
            for file, starts, sizes in self._local(rows):
                if stop.is_set():
                    return
                file.touch(starts.min(), (starts + sizes).max())

    def _request_blocks(self, blocks: np.ndarray, size: int, advised: set[Mapped] | None) -> None:
        """Starts to read these blocks of `size` rows from the disk, all at once."""
        rows = blocks
        if size > 1:
            rows = ranges(blocks * size, np.full(len(blocks), size))
            rows = rows[rows <= self.order.as_stored(0)(np.array([len(self.order) - 1]))]
        if not (found := list(self._local(rows))):
            return
        for file, _, _ in found:
            if advised is not None and file not in advised:
                advised.add(file)  # With short rows, the neighbours that a fault brings are waste.
                _advise_file(file, mmap.MADV_RANDOM)
        addresses = np.concatenate([file.address + starts for file, starts, _ in found])
        sizes = np.concatenate([sizes for _, _, sizes in found])
        advise(*page_spans(addresses, sizes), mmap.MADV_WILLNEED)


def _once_requested(window: list[Step], request: Future[None]) -> list[Step]:
    request.result()
    return window


def _advise_file(file: Mapped, advice: int) -> None:
    stop = file.unchecked.ctypes.data + file.unchecked.nbytes
    advise(np.array([file.address]), np.array([stop]), advice)


def advise(starts: np.ndarray, stops: np.ndarray, advice: int) -> None:
    from datamodules.cache.madvise import madvise_each

    madvise_each(starts, stops, advice)


def page_spans(addresses: np.ndarray, sizes: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and stops of short, ascending spans of whole pages that cover these bytes."""
    # Sorting both ends apart keeps the union of the spans, even where they overlap.
    starts = np.sort(addresses) & -mmap.PAGESIZE
    stops = np.sort(addresses + sizes) + mmap.PAGESIZE - 1 & -mmap.PAGESIZE
    apart = np.flatnonzero(starts[1:] > stops[:-1])
    starts, stops = starts[np.append(0, apart + 1)], stops[np.append(apart, -1)]
    pieces = -((starts - stops) // _LONGEST_REQUEST)
    starts = np.repeat(starts, pieces) + ranges(np.zeros_like(pieces), pieces) * _LONGEST_REQUEST
    return starts, np.minimum(starts + _LONGEST_REQUEST, np.repeat(stops, pieces))


def free_memory() -> int:
    """What the page cache could grow to, within a container's limit."""
    sizes = []
    for name in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(name).exists() and (limit := Path(name).read_text().strip()).isdecimal():
            sizes.append(int(limit))
    return min([*sizes, psutil.virtual_memory().available])
