"""Asks the disk for rows before the plan needs them.

A page fault reads one row at a time, with its neighbours, which a shuffle has no use for. So the
coming steps are probed, and once a row is missing from memory:

- a file that fits in memory, and is mostly needed, is read from front to back on a few threads;
- of any other, just the coming rows are requested, thousands at once.
"""

import mmap
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.lib.array_utils import byte_bounds

from datamodules.arrays.column import Column
from datamodules.arrays.grouping import grouped
from datamodules.cache import Mapped
from datamodules.loading import paging
from datamodules.loading.source import Step
from datamodules.loading.threads import end_pool

_WINDOW_BYTES = 16 << 20
_WINDOW_ROWS = 1 << 15
_WINDOWS_AHEAD = 3
_PROBED_ROWS = 8
_SMALLEST_PROBED_BYTES = 16 << 20  # Less is soon in memory, however it is read.
_LONGEST_SHORT_ROW = 32 << 10
_THREADS = 4
_THREAD_NAME = "read-ahead"
_SWEPT_SHARE = 0.25  # Reading in order is so much faster that it pays for the other rows.
_SWEEP_BYTES = 8 << 20


class ReadAhead:
    """Never changes a batch.

    Args:
        columns: What the steps read.
        epoch_rows: How many different rows an epoch reads.
        block_rows: Rows that are read together, under a block shuffle.
    """

    def __init__(self, columns: Sequence[Column], epoch_rows: int, block_rows: int = 1) -> None:
        self.columns = [column for column in columns if column.paths and not column.is_fetched]
        self.epoch_rows, self.block_rows = epoch_rows, block_rows

    def __call__(self, steps: Iterator[Step]) -> Iterator[Step]:
        for column in self.columns:
            column.refuse_changed()
        return self._watch(steps) if self.columns and sys.platform != "win32" else steps

    def _watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        pool, stop = ThreadPoolExecutor(_THREADS, _THREAD_NAME), threading.Event()
        waiting: deque[tuple[list[Step], Future[None] | None]] = deque()
        sweeps: list[Future[None]] = []
        requested, is_requesting = np.empty(0, np.int64), False
        try:
            for window in self._windows(steps):
                request = None
                if all(sweep.done() for sweep in sweeps):
                    rows = np.maximum(np.concatenate([step.rows for step in window]), 0)
                    if not is_requesting and self._misses(rows):
                        if not sweeps and self._is_worth_sweeping():
                            spans = self._spans()
                            sweeps = [pool.submit(_sweep, spans, stop) for _ in range(_THREADS)]
                        else:
                            # For good: a probe can hit by luck, and one such window costs more
                            # than requesting hundreds.
                            is_requesting = True
                            self._advise(mmap.MADV_RANDOM)
                    if is_requesting:
                        previous, requested = requested, np.unique(rows // self.block_rows)
                        request = pool.submit(
                            self._request, np.setdiff1d(requested, previous, True)
                        )
                waiting.append((window, request))
                while waiting and (waiting[0][1] is None or len(waiting) > _WINDOWS_AHEAD):
                    yield from _once_requested(*waiting.popleft())
            while waiting:
                yield from _once_requested(*waiting.popleft())
        finally:
            stop.set()
            end_pool(pool, _THREAD_NAME)
            if is_requesting:
                self._advise(mmap.MADV_NORMAL)

    def _advise(self, advice: int) -> None:
        """For the files of short rows, where the neighbours that a fault brings are all waste."""
        for column in self.columns:
            if column.rows_are_runs and column.row_bytes * self.block_rows <= _LONGEST_SHORT_ROW:
                mapped = (shard.array for shard in column.shards if shard.file is not None)
                starts, stops = np.array(list(map(byte_bounds, mapped))).T.copy()
                paging.advise(starts, stops, advice)

    def _windows(self, steps: Iterator[Step]) -> Iterator[list[Step]]:
        row_bytes = sum(column.row_bytes for column in self.columns)
        size = min(_WINDOW_BYTES // row_bytes, _WINDOW_ROWS)
        return grouped(steps, lambda step: len(step.rows), size)

    def _misses(self, rows: np.ndarray) -> bool:
        """Whether touching a few of these rows goes to the disk.

        `mincore` would not tell: it calls every page present in a file that one cannot write to.
        """
        probed = rows[:: -(-len(rows) // _PROBED_ROWS)]
        before = _disk_faults()
        for column in self.columns:
            if len(column) * column.row_bytes < _SMALLEST_PROBED_BYTES:
                continue
            shards, corner = column.shards_of(probed), (0,) * len(column.row_shape)
            column.refuse_shortened(shards)
            for shard, row in zip(shards.tolist(), probed - column.starts[shards], strict=True):
                column.shards[shard].array.item(row, *corner)
                if _disk_faults() > before:
                    return True
        return False

    def _is_worth_sweeping(self) -> bool:
        bounds = [byte_bounds(shard.array) for column in self.columns for shard in column.shards]
        size = sum(stop - start for start, stop in bounds)
        is_mostly_needed = self.epoch_rows >= _SWEPT_SHARE * len(self.columns[0])
        return is_mostly_needed and paging.fits_in_memory(size)

    def _spans(self) -> deque[tuple[Mapped, np.ndarray]]:
        """The files' bytes in pieces, in order."""
        spans: deque[tuple[Mapped, np.ndarray]] = deque()
        for shard in (shard for column in self.columns for shard in column.shards):
            if shard.file is not None:
                whole = shard.file.unchecked
                base, _ = byte_bounds(whole)
                start, stop = (bound - base for bound in byte_bounds(shard.array))
                starts = range(start, stop, _SWEEP_BYTES)
                spans.extend(
                    (shard.file, whole[at : min(at + _SWEEP_BYTES, stop)]) for at in starts
                )
        return spans

    def _request(self, blocks: np.ndarray) -> None:
        from datamodules.arrays.kernels import locate_rows

        rows = (blocks[:, None] * self.block_rows + np.arange(self.block_rows)).reshape(-1)
        for column in self.columns:
            if column.rows_are_runs and len(rows):
                found = locate_rows(column.addresses, column.starts, rows[rows < len(column)])
                paging.request(found, column.row_bytes)


def _once_requested(window: list[Step], request: Future[None] | None) -> list[Step]:
    if request is not None:
        request.result()
    return window


def _sweep(spans: deque[tuple[Mapped, np.ndarray]], stop: threading.Event) -> None:
    while not stop.is_set():
        try:
            file, span = spans.popleft()
        except IndexError:
            return
        file.refuse_shortened()
        span[:: mmap.PAGESIZE].max()


def _disk_faults() -> int:
    import resource

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_majflt
