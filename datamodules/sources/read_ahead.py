"""Reads the many small files of a listing. From a server, those that come next are on their way."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from datamodules.common.access import Access
from datamodules.sources.files import File
from datamodules.sources.stores.stored import REQUESTS_AT_ONCE, size_in

_MOST_WAITING_FILES, _MOST_WAITING_BYTES = 1024, 256 * 2**20


class ListedFiles:
    """Any number of threads may read, each its own run of rows. No file is fetched ahead twice.

    Args:
        paths: By row.
        stamps: What each file's stamp was when it was listed, and must still be.
    """

    def __init__(self, paths: Sequence[str], stamps: Sequence[str], access: Access) -> None:
        self.paths, self.stamps, self.access = paths, stamps, access
        self._start()

    def _start(self) -> None:
        self._process, self._lock, self._thread = os.getpid(), threading.Lock(), threading.local()
        self._was_asked_for = np.zeros(len(self.paths), bool)
        self._waiting: dict[int, Future[bytes]] = {}
        self._waiting_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ListedFiles, (self.paths, self.stamps, self.access)

    def read(self, row: int) -> bytes:
        if "://" not in self.paths[row]:
            return self._fetch(row)
        if self._process != os.getpid():  # A forked process has none of the threads.
            self._start()
        is_in_order = 0 < row - getattr(self._thread, "row", -1) <= 2
        self._thread.row = row
        with self._lock:
            request, self._was_asked_for[row] = self._take(row), True
            if is_in_order:
                self._ask_for(range(row + 1, min(row + 1 + REQUESTS_AT_ONCE, len(self.paths))))
        try:
            return request.result() if request else self._fetch(row)
        except BaseException:
            with self._lock:  # A later try must not meet the failures of this one.
                self._forget(list(self._waiting))
            raise

    def _fetch(self, row: int) -> bytes:
        return File(self.paths[row], self.access).read(self.stamps[row])

    def _ask_for(self, rows: range) -> None:
        for row in rows:
            if self._was_asked_for[row] or not self.stamps[row][:1].isdecimal():
                continue
            size = size_in(self.stamps[row])
            if self._waiting_bytes + size > _MOST_WAITING_BYTES:
                break
            self._was_asked_for[row], self._waiting_bytes = True, self._waiting_bytes + size
            self._waiting[row] = _requests(self._process).submit(self._fetch, row)
        if len(self._waiting) > _MOST_WAITING_FILES:
            self._forget(list(self._waiting)[:REQUESTS_AT_ONCE])

    def _take(self, row: int) -> Future[bytes] | None:
        if request := self._waiting.pop(row, None):
            self._waiting_bytes -= size_in(self.stamps[row])
        return request

    def _forget(self, rows: list[int]) -> None:
        for request in filter(None, map(self._take, rows)):
            request.cancel()


@cache
def _requests(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS_AT_ONCE, "read-ahead")
