"""Brings in the rows of a loader's coming steps before they are read. It never changes a batch.

All that it knows of a kind of data is `Batches.stored`, which says where rows lie. The steps are
divided into windows, and threads fetch the next few windows while one is read.

- From a remote cache, a window fetches its shards, which stay open until it has been read.
- Local files are probed, since a page fault reads one row at a time, with neighbours that a shuffle
  has no use for. Once a row is missing from memory, data that fits in memory and is mostly needed
  is read from front to back. Of any other, a window requests just its own rows, thousands at once.
"""

import math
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
from datamodules.loading.threads import end_pool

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
_SHARDS_FETCHED_IN_ORDER, _SHARD_WINDOWS_AHEAD = 8, 2
# Evaluation may run in the middle of an epoch, so each has its part of a rank's room.
_TRAINING_SHARE, _EVALUATION_SHARE = 0.75, 0.25

_WINDOW_BYTES, _MOST_WINDOW_STEPS, _PAGE_WINDOWS_AHEAD = 16 << 20, 256, 3
_SWEEPING_THREADS = 4
_PROBED_ROWS, _WINDOWS_PER_PROBE = 8, 4
_SMALLEST_PROBED_BYTES = 16 << 20  # Less is soon in memory, however it is read.
_LONGEST_REQUEST = 128 << 10  # Linux cuts a longer one to its read-ahead limit.
_SWEPT_SHARE = 0.25  # Reading in order is so much faster that it pays for the other rows.


def reading_ahead(
    stored: Sequence[Locate], order: Order, is_shuffled: bool, repeats: int
) -> "tuple[Order, _FromShards | _FromDisk | None]":
    """The order to read in, which for a remote cache needs few shards at a time, and the reader."""
    if not (stored and len(order)):
        return order, None
    if (layout := _RemoteLayout.of(stored, order)) is None:
        return order, None if sys.platform == "win32" else _FromDisk(stored, order)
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
    return order, _FromShards(stored, layout.disk, pool_rows)


def neighbourhoods(locate: Locate, rows: np.ndarray) -> np.ndarray:
    """Numbers ascending rows from 0, alike for those that are cheap to read in one sample."""
    layout = _RemoteLayout.of([locate], EveryRow(Rows.of(rows), False)) if len(rows) else None
    if layout is None or len(rows) <= shard_shuffle.LEAST_POOL_SHARDS * layout.shard_rows:
        return np.zeros(len(rows), np.int64)
    return np.unique(layout(rows), return_inverse=True)[1]


@dataclass(eq=False)
class _Window:
    """Consecutive steps, and the calls that bring in their rows.

    Attributes:
        size: The bytes that the results of the calls keep on the local disk.
        requests: The calls, once they have been started. They hold their results.
    """

    steps: list[Step]
    fetches: Sequence[Callable[[], object]] = ()
    size: int = 0
    requests: list[Future[object]] = field(default_factory=list)

    def start(self, threads: ThreadPoolExecutor) -> None:
        _open_windows.add(self)
        self.requests = [threads.submit(fetch) for fetch in self.fetches]

    def wait(self) -> None:
        for request in self.requests:
            request.result()

    def release(self) -> None:
        self.requests = []


_open_windows: "weakref.WeakSet[_Window]" = weakref.WeakSet()


def _release_windows() -> None:
    """A forked worker would otherwise keep its parent's shards on the disk for its whole life."""
    for window in _open_windows:
        window.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_release_windows)


def _read_windows(
    read_all: ReadAll, windows: Iterator[_Window], ahead: int, room: float = math.inf
) -> Reads:
    """Reads each window once it is fetched, and meanwhile fetches up to `ahead` more.

    The windows that are held take no more than `room`, unless there is only one.
    """
    threads = ThreadPoolExecutor(SHARDS_AT_ONCE, _THREAD_NAME)
    reading, fetching, coming = deque[_Window](), deque[_Window](), next(windows, None)

    def fetch_more() -> None:
        nonlocal coming
        while coming and len(fetching) < ahead:
            held = [*reading, *fetching]
            if held and sum(window.size for window in held) + coming.size > room:
                break
            coming.start(threads)
            fetching.append(coming)
            coming = next(windows, None)

    def fetched_steps() -> Iterator[Step]:
        while fetching:
            reading.append(window := fetching.popleft())
            fetch_more()
            window.wait()
            yield from window.steps

    try:
        fetch_more()
        while fetching:  # If the room is so small that reading catches up, the readers start anew.
            with closing(read_all(fetched_steps())) as batches:
                for step, batch in batches:
                    if step is reading[0].steps[-1]:
                        reading.popleft().release()
                        fetch_more()
                    yield step, batch
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for window in (*reading, *fetching):
            window.release()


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
    """The bytes of some spans and of the unused rows between them. Each run counts only once."""
    by_first_shard: dict[Shard, int] = {}
    for file, starts, sizes in found:
        if needed := file.needed(starts, sizes):
            extent = (starts + sizes)[sizes > 0].max() - starts[sizes > 0].min()
            size = min(sum(shard.size for shard in needed), int(extent))
            by_first_shard.setdefault(needed[0], size)
    return sum(by_first_shard.values())


@dataclass(frozen=True)
class _FromShards:
    """Fetches the shards of the coming steps. Anything else is fetched when it is read.

    Attributes:
        pool_rows: How many rows a rank fetches together, if the order has no pools of its own.
    """

    stored: Sequence[Locate]
    disk: LocalDisk
    pool_rows: int

    def __call__(self, read_all: ReadAll, steps: Iterator[Step], plan: Plan, ranks: int) -> Reads:
        """The open windows take no more than this pass's share of the disk, which `ranks` share."""
        windows, room = self._windows(steps, plan), self.disk.room() / ranks
        share = _TRAINING_SHARE if plan.split == "train" else _EVALUATION_SHARE
        if (first := next(windows, None)) is None:
            return
        if first.steps[0].training and first.size > room:
            each = f" for each of this node's {ranks} ranks" if ranks > 1 else ""
            # Windows differ a little in size, so the error asks for more than this one needs.
            raise self.disk.refuse(f"One window of shards{each}", int(first.size / share * ranks))
        windows = chain([first], windows)
        yield from _read_windows(read_all, windows, _SHARD_WINDOWS_AHEAD, share * room)

    def _windows(self, steps: Iterator[Step], plan: Plan) -> Iterator[_Window]:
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
            fetches = [partial(_open_shard, store, shard) for store, shard in needed.values()]
            yield _Window(own, fetches, sum(shard.size for _, shard in needed.values()))


def _open_shard(store: ShardStore, shard: Shard) -> memoryview:
    content = store.read(shard)
    touch_pages(content)  # It may be on a cold disk.
    return content


@dataclass(frozen=True)
class _FromDisk:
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
        groups = iter(lambda: list(islice(steps, count)), [])
        return self._read(read_all, groups, -(-_WINDOW_BYTES // row_bytes))

    def _read(self, read_all: ReadAll, groups: Iterator[list[Step]], window_rows: int) -> Reads:
        sweepers = ThreadPoolExecutor(_SWEEPING_THREADS, _THREAD_NAME)
        try:
            windows = self._windows(groups, window_rows, sweepers)
            yield from _read_windows(read_all, windows, _PAGE_WINDOWS_AHEAD)
        finally:
            end_pool(sweepers, _THREAD_NAME)

    def _spans(self, rows: np.ndarray) -> Iterator[tuple[Mapped, np.ndarray, np.ndarray]]:
        for file, starts, sizes in _located(Mapped, self.stored, rows):
            if sizes.any():
                yield file, starts[sizes > 0], sizes[sizes > 0]

    def _windows(
        self, groups: Iterator[list[Step]], window_rows: int, sweepers: ThreadPoolExecutor
    ) -> Iterator[_Window]:
        sweeps: list[Future[None]] = []
        for number, steps in enumerate(groups):
            is_sweeping = sweeps and not sweeps[-1].done()
            if number % _WINDOWS_PER_PROBE or is_sweeping or not self._misses(steps):
                yield _Window(steps)
            elif sweeps or not self._is_worth_sweeping():
                # For good: a probe can hit by luck, which costs more than hundreds of requests.
                for earlier, own in pairwise(chain([[], steps], groups)):
                    yield _Window(own, [partial(self._request, own, earlier)])
            else:
                sweep = partial(self._sweep, self.order.as_stored(0), window_rows)
                firsts = range(0, len(self.order), window_rows)
                sweeps = [sweepers.submit(sweep, first) for first in firsts]
                yield _Window(steps)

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

    def _request(self, steps: list[Step], earlier: list[Step]) -> None:
        """Asks the disk for the rows, or whole blocks, that these steps add to the earlier ones."""
        size = self.order.block_rows if isinstance(self.order, BlockShuffle) else 1
        last_row = self.order.as_stored(0)(np.array([len(self.order) - 1])) if size > 1 else np.inf
        blocks = np.setdiff1d(_rows_of(steps) // size, _rows_of(earlier) // size)
        rows = ranges(blocks * size, np.full(len(blocks), size))
        if found := list(self._spans(rows[rows <= last_row])):
            addresses = np.concatenate([file.address + starts for file, starts, _ in found])
            will_need(*page_spans(addresses, np.concatenate([sizes for _, _, sizes in found])))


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
