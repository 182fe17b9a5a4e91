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
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

from datamodules.cache import shards
from datamodules.cache.checksums import digest, ranges
from datamodules.cache.fetching import SHARDS_AT_ONCE, Shards, ShardStore
from datamodules.cache.local_disk import LocalDisk
from datamodules.cache.mapped import Mapped, Spans, touch_pages
from datamodules.cache.shards import Shard
from datamodules.loading import shard_shuffle
from datamodules.loading.buckets import POOL_SHARDS, ByBucket
from datamodules.loading.order import BlockShuffle, EveryRow, Order, RowsAt
from datamodules.loading.plan import Plan
from datamodules.loading.rows import Rows
from datamodules.loading.source import FILLER, Step
from datamodules.loading.threads import end_pool, map_on_threads

# Says where some ascending rows are stored. If it can, it begins with one span for each row.
Locate = Callable[[np.ndarray], Iterable[Spans]]
Reads = Generator[tuple[Step, Any], None, None]
ReadAll = Callable[[Iterable[Step]], Reads]
File = TypeVar("File", Mapped, Shards)

_THREAD_NAME = "read-ahead"
_SAMPLED_RUNS, _SAMPLED_ROWS = 8, 4096

_MOST_SHARD_ROWS = 1 << 16  # The rows of a pool are listed, and tiny ones would be too many.
# A run of rows that does not end with a shard needs one more, which adds a quarter to four.
_SHARDS_IN_A_RUN = 4
_SHARDS_FETCHED_IN_ORDER, _MOST_POOLS_HELD = 8, 3
# Evaluation may run in the middle of an epoch, so each has its part of a rank's room.
_TRAINING_SHARE, _EVALUATION_SHARE = 0.75, 0.25

_WINDOW_BYTES, _MOST_WINDOW_STEPS, _DISK_THREADS = 16 << 20, 256, 4
_PROBED_ROWS, _WINDOWS_PER_PROBE = 8, 4
_SMALLEST_PROBED_BYTES = 16 << 20  # Less is soon in memory, however it is read.
_LONGEST_REQUEST = 128 << 10  # Linux cuts a longer one to its read-ahead limit.
_SWEPT_SHARE = 0.25  # Reading in order is so much faster that it pays for the other rows.


def reading_ahead(
    stored: Sequence[Locate], order: Order, is_shuffled: bool, repeats: int
) -> "tuple[Order, FetchAhead | PageAhead | None]":
    """The order to read in, which for a remote cache needs few shards at a time, and the reader."""
    if not (stored and len(order)):
        return order, None
    if (layout := _RemoteLayout.of(stored, order)) is None:
        return order, None if sys.platform == "win32" else PageAhead(stored, order)
    shard_rows, least_shards = layout.shard_rows, shard_shuffle.LEAST_POOL_SHARDS
    pool_rows = _SHARDS_FETCHED_IN_ORDER * shard_rows
    if is_shuffled and len(order) <= least_shards * shard_rows:  # It keeps its full shuffle.
        pool_rows = len(order) * repeats
    elif is_shuffled and isinstance(order, ByBucket):
        order = ByBucket(order.rows, order.buckets, True, shard_rows, layout)
        pool_rows = POOL_SHARDS * shard_rows
    elif is_shuffled:
        order = shard_shuffle.ShardShuffle(
            order, shard_rows, repeats, least_shards, shard_of=layout
        )
    return order, FetchAhead(stored, layout.disk, pool_rows)


def neighbourhoods(locate: Locate, rows: np.ndarray) -> np.ndarray:
    """Numbers ascending rows from 0, alike for those that are cheap to read in one sample."""
    layout = _RemoteLayout.of([locate], EveryRow(Rows.of(rows), False)) if len(rows) else None
    if layout is None or len(rows) <= shard_shuffle.LEAST_POOL_SHARDS * layout.shard_rows:
        return np.zeros(len(rows), np.int64)
    return np.unique(layout(rows), return_inverse=True)[1]


def _located(
    kind: type[File], stored: Iterable[Locate], rows: np.ndarray
) -> Iterator[tuple[File, np.ndarray, np.ndarray]]:
    """The spans of these rows in files of one kind."""
    for locate in stored if len(rows) else ():
        for file, starts, sizes in locate(rows):
            if isinstance(file, kind):
                yield file, starts, sizes


def _sampled_runs(order: Order) -> list[np.ndarray]:
    size, rows_at = min(_SAMPLED_ROWS, len(order)), order.as_stored(0)
    starts = np.unique(np.linspace(0, len(order) - size, _SAMPLED_RUNS, dtype=np.int64))
    return [np.unique(rows_at(start + np.arange(size))) for start in starts]


def _rows_of(steps: Sequence[Step]) -> np.ndarray:
    """Each once, ascending. `np.unique` hashes them first, and takes several times as long."""
    rows = np.sort(np.concatenate([np.arange(0), *(step.rows for step in steps)]))
    return rows[np.diff(rows, prepend=FILLER) > 0]


@dataclass(frozen=True)
class _RemoteLayout:
    """How rows lie in the shards of a remote cache. Calling it numbers them by their shard.

    Attributes:
        locate: Finds the largest part of each row.
        shard_rows: About how many of the rows in use take the bytes of a shard.
        run_rows: If rows do not have one span each, as windows of a series do not, runs of so many
            stand in for shards.
        layout: Changes whenever the cache is cut into shards at other places.
    """

    locate: Locate
    shard_rows: int
    run_rows: int
    layout: str
    disk: LocalDisk

    @classmethod
    def of(cls, stored: Sequence[Locate], order: Order) -> "_RemoteLayout | None":
        """None if the rows are local."""
        if not any(_located(Shards, stored, order.as_stored(0)(np.arange(1)))):
            return None
        runs = _sampled_runs(order)

        def size_of(some: Sequence[Locate]) -> int:
            return sum(_bytes_around(_located(Shards, some, run)) for run in runs)

        size, largest = max(size_of(stored), 1), max(stored, key=lambda one: size_of([one]))
        shard_rows = shards.SHARD_BYTES * sum(map(len, runs)) // size
        spanned_rows = sum(int(run[-1] - run[0]) + 1 for run in runs)
        run_rows = max(_SHARDS_IN_A_RUN * shards.SHARD_BYTES * spanned_rows // size, 1)
        found = (spans for run in runs for spans in _located(Shards, [largest], run))
        files = list(dict.fromkeys(file for file, _, _ in found))
        layout = digest([file.starts.tobytes().hex() for file in files])[:8]
        shard_rows = min(max(shard_rows, 1), _MOST_SHARD_ROWS)
        return cls(largest, shard_rows, run_rows, layout, files[0].store.disk)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(rows, return_inverse=True)
        numbers, count = [], 0
        for file, starts, _ in _located(Shards, [self.locate], distinct):
            numbers.append(file.ids[file.numbers(starts)])
            if (count := count + len(starts)) == len(distinct):
                return np.concatenate(numbers)[places]
        return rows // self.run_rows


def _bytes_around(found: Iterable[tuple[Shards, np.ndarray, np.ndarray]]) -> int:
    """The bytes of some spans and of the unused rows between them. A stretch counts only once."""
    stretches: dict[Shard, int] = {}
    for file, starts, sizes in found:
        if needed := file.needed(starts, sizes):
            extent = (starts + sizes)[sizes > 0].max() - starts[sizes > 0].min()
            stretches.setdefault(needed[0], min(sum(shard.size for shard in needed), int(extent)))
    return sum(stretches.values())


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
        """The open pools take no more than this pass's share of the disk, which `ranks` share."""
        pools, held = self._pools(steps, plan), deque[_Pool]()
        share = _TRAINING_SHARE if plan.split == "train" else _EVALUATION_SHARE
        room, coming = self.disk.room() / ranks, next(pools, None)
        if coming and coming.steps[0].training and coming.size > room:
            each = f" for each of this node's {ranks} ranks" if ranks > 1 else ""
            # Pools differ a little in size, so the error asks for more than this one needs.
            raise self.disk.refuse(f"One window of shards{each}", int(coming.size / share * ranks))
        requests = ThreadPoolExecutor(SHARDS_AT_ONCE, _THREAD_NAME)

        def request_more() -> None:
            nonlocal coming
            while coming and len(held) < _MOST_POOLS_HELD:
                if held and sum(pool.size for pool in (*held, coming)) > share * room:
                    break
                held.append(coming.requested_on(requests))
                coming = next(pools, None)

        def fetched_steps() -> Iterator[Step]:
            while pool := next((pool for pool in held if pool.requests is not None), None):
                yield from pool.once_fetched()

        try:
            request_more()
            while held:  # If the room is so small that reading catches up, the readers start anew.
                with closing(read_all(fetched_steps())) as batches:
                    for step, batch in batches:
                        if step is held[0].steps[-1]:
                            held.popleft().contents.clear()
                            request_more()
                        yield step, batch
        finally:
            requests.shutdown(wait=False, cancel_futures=True)
            while held:
                held.pop().contents.clear()

    def _pools(self, steps: Iterator[Step], plan: Plan) -> Iterator["_Pool"]:
        starts = plan.pool_starts
        if starts is None:
            starts = np.arange(0, len(plan.order), self.pool_rows * plan.world_size)
        groups = groupby(steps, lambda step: starts.searchsorted(step.positions[0], side="right"))
        for _, group in groups:
            own = list(group)
            needed = {
                (id(file.store), shard.name): (file.store, shard)
                for file, *spans in _located(Shards, self.stored, _rows_of(own))
                for shard in file.needed(*spans)
            }
            yield _Pool(own, list(needed.values()))


@dataclass(eq=False)
class _Pool:
    """Some steps, and the shards that they read. Their `contents` keep those on the disk."""

    steps: list[Step]
    shards: list[tuple[ShardStore, Shard]]
    requests: list[Future[None]] | None = None
    contents: list[memoryview] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(shard.size for _, shard in self.shards)

    def requested_on(self, threads: ThreadPoolExecutor) -> "_Pool":
        _open_pools.add(self)
        self.requests = [threads.submit(self._open, *shard) for shard in self.shards]
        return self

    def once_fetched(self) -> list[Step]:
        for request in self.requests or ():
            request.result()
        self.requests = None
        return self.steps

    def _open(self, store: ShardStore, shard: Shard) -> None:
        self.contents.append(content := store.read(shard))
        touch_pages(content)  # It may be on a cold disk.


_open_pools: "weakref.WeakSet[_Pool]" = weakref.WeakSet()


def _forget_pools() -> None:
    """A forked worker would otherwise keep its parent's shards on the disk for its whole life."""
    for pool in _open_pools:
        pool.contents.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_pools)


@dataclass(frozen=True)
class PageAhead:
    """Asks a local disk for the rows of the coming steps, if they are not in memory."""

    stored: Sequence[Locate]
    order: Order

    def __call__(self, read_all: ReadAll, steps: Iterator[Step], plan: Plan, ranks: int) -> Reads:
        if (first := next(steps, None)) is None:
            return read_all(steps)
        rows, steps = _rows_of([first])[:_PROBED_ROWS], chain([first], steps)
        row_bytes = sum(int(sizes.sum()) for _, _, sizes in self._spans(rows)) // max(len(rows), 1)
        if row_bytes * len(self.order) < _SMALLEST_PROBED_BYTES:
            return read_all(steps)
        count = min(-(-_WINDOW_BYTES // (row_bytes * len(first.rows))), _MOST_WINDOW_STEPS)
        windows = iter(lambda: list(islice(steps, count)), [])
        return self._read(read_all, self._probed(windows, -(-_WINDOW_BYTES // row_bytes)))

    def _read(self, read_all: ReadAll, windows: Generator[list[Step], None, None]) -> Reads:
        with closing(windows):
            yield from read_all(chain.from_iterable(windows))

    def _spans(self, rows: np.ndarray) -> Iterator[tuple[Mapped, np.ndarray, np.ndarray]]:
        for file, starts, sizes in _located(Mapped, self.stored, rows):
            if sizes.any():
                yield file, starts[sizes > 0], sizes[sizes > 0]

    def _probed(
        self, windows: Iterator[list[Step]], window_rows: int
    ) -> Generator[list[Step], None, None]:
        threads, sweeps = ThreadPoolExecutor(_DISK_THREADS, _THREAD_NAME), list[Future[None]]()
        try:
            for number, window in enumerate(windows):
                is_sweeping = sweeps and not sweeps[-1].done()
                if number % _WINDOWS_PER_PROBE or is_sweeping or not self._misses(window):
                    yield window
                elif sweeps or not self._is_worth_sweeping():
                    # For good: a probe can hit by luck, which costs more than hundreds of requests.
                    yield from self._requested(chain([window], windows))
                else:
                    sweep = partial(self._sweep, self.order.as_stored(0), window_rows)
                    firsts = range(0, len(self.order), window_rows)
                    sweeps = [threads.submit(sweep, first) for first in firsts]
                    yield window
        finally:
            end_pool(threads, _THREAD_NAME)

    def _misses(self, window: list[Step]) -> bool:
        """Whether touching a few of these rows goes to the disk.

        `mincore` would not tell: it calls every page present in a file that one cannot write to.
        """
        import resource

        rows = np.concatenate([step.rows for step in window])
        rows = rows[:: -(-len(rows) // _PROBED_ROWS)]
        thread = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
        found = list(self._spans(np.unique(rows[rows != FILLER])))
        before = resource.getrusage(thread).ru_majflt
        for file, starts, _ in found:
            for start in starts[:_PROBED_ROWS].tolist():
                file.touch(start, start + 1)
        return resource.getrusage(thread).ru_majflt > before

    def _is_worth_sweeping(self) -> bool:
        runs, needed, swept = _sampled_runs(self.order), 0, 0
        for _, starts, sizes in chain(*map(self._spans, runs)):
            needed += int(sizes.sum())
            swept += int((starts + sizes).max() - starts.min())
        fits = 2 * swept * len(self.order) < free_memory() * sum(map(len, runs))
        return fits and needed >= _SWEPT_SHARE * swept

    def _sweep(self, rows_at: RowsAt, count: int, first: int) -> None:
        rows = np.unique(rows_at(np.arange(first, min(first + count, len(self.order)))))
        for file, starts, sizes in self._spans(rows):
            file.touch(starts.min(), (starts + sizes).max())

    def _requested(self, windows: Iterator[list[Step]]) -> Iterator[list[Step]]:
        """Yields each window once the disk has been asked for its rows, or their whole blocks."""
        size = self.order.block_rows if isinstance(self.order, BlockShuffle) else 1
        last_row = self.order.as_stored(0)(np.array([len(self.order) - 1])) if size > 1 else np.inf

        def request(pair: tuple[list[Step], list[Step]]) -> list[Step]:
            earlier, window = pair
            blocks = np.setdiff1d(_rows_of(window) // size, _rows_of(earlier) // size)
            rows = ranges(blocks * size, np.full(len(blocks), size))
            if found := list(self._spans(rows[rows <= last_row])):
                addresses = np.concatenate([file.address + starts for file, starts, _ in found])
                will_need(*page_spans(addresses, np.concatenate([sizes for _, _, sizes in found])))
            return window

        return map_on_threads(request, pairwise(chain([[]], windows)), _DISK_THREADS, _DISK_THREADS)


def will_need(starts: np.ndarray, stops: np.ndarray) -> None:
    from datamodules.cache.madvise import madvise_each

    madvise_each(starts, stops, mmap.MADV_WILLNEED)


def page_spans(addresses: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
