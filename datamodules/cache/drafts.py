"""An entry under construction, and the one way in which processes share its units.

The process with the slot's lock is the leader, and alone writes the draft. Those that wait for the
lock, such as the other ranks of a job, are helpers. All of them work out the same list of units.
Each claims the next unit that is neither finished nor claimed, and builds it on its own cores or on
its executor. A helper locks its claims, and leaves its results in the draft's inbox. If it dies,
the system frees the locks, and the leader builds those units. Only the file system connects them,
so ranks with separate caches never wait for each other.
"""

import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from datamodules.cache import locks
from datamodules.cache.checksums import digest
from datamodules.cache.entries import Entry, sync
from datamodules.cache.executors import has_executor, map_on_executor
from datamodules.cache.mapped import Mapped
from datamodules.cache.units import (
    LOG,
    BuiltUnit,
    MapWork,
    Unit,
    UnitReader,
    UnitResult,
    UnitWriter,
    Work,
)
from datamodules.cache.uploads import Uploader
from datamodules.errors import DataError
from datamodules.loading.machine import usable_cores
from datamodules.loading.threads import map_on_threads

INBOX = ".inbox"
LEADER = "leader"  # In an inbox, it is locked for as long as the leader takes help.
FREE_SPACE = "Free some space (see `datamodules cache`), or set cache_dir or DATAMODULES_CACHE."
# A helper that is alive, but has not finished a unit after so long, is not waited for again.
PATIENCE_SECONDS = 300.0
_POLL_SECONDS = 0.01

Results = Callable[[Iterator[Any]], Generator[UnitResult, None, None]]


class HelpIsOver(Exception):
    """Ends a helper's build after its units, since the merge is the leader's."""


class Draft:
    """The folder that a build fills.

    Write with ordinary file calls: writing to a map on a full disk kills the process.

    Args:
        killed: The folder of an earlier draft, whose finished units are used.
        uploader: With it, each pack leaves the draft as soon as it is written.
        is_helping: The draft is another process's, and this one only adds units.

    Attributes:
        previous: The entry for an earlier state of the source, if there is one.
        inbox: Where units write their blobs. Nothing that arrives there late gets into the entry.
        units: Those that are in the files.
    """

    def __init__(
        self,
        folder: Path,
        previous: Entry | None,
        killed: Path | None,
        uploader: Uploader | None = None,
        is_helping: bool = False,
    ) -> None:
        self.folder, self.previous, self.inbox = folder, previous, folder.with_suffix(INBOX)
        self._uploader, self._is_helping, self._patience = uploader, is_helping, PATIENCE_SECONDS
        self._writer = UnitWriter(folder)
        self.units = self._writer.units
        self._finished: dict[str, UnitReader] = {}
        if previous and LOG in previous.manifest["files"]:
            self._take_units_of(UnitReader(previous.folder, previous), may_be_incomplete=False)
        if killed:
            self._take_units_of(UnitReader(killed), may_be_incomplete=True)

    def build_units(
        self,
        units: Iterable[Unit],
        work: Work,
        *,
        threads: int = 0,
        map_here: MapWork = map,
        on_result: Callable[[UnitResult], object] = lambda result: None,
        share: bool = True,
    ) -> list[BuiltUnit]:
        """Puts the results of all units into the files, and builds only those that are not known.

        Call this once in a build, and write no file before it.

        Args:
            units: The whole source, in order. They are drawn only as they are needed.
            work: Builds a unit from its task. Both must pickle. It writes blobs into `inbox`.
            threads: If `work` is thread-safe and releases the GIL, how many threads are worthwhile.
            map_here: Otherwise, the fastest way to do `map(work, tasks)` on this machine. While
                that is under way, `work` may also be called from the thread that called this.
            on_result: Is called with each new result, for a progress bar.
            share: Whether helpers, and the executor that the user gave, may build units.
        """

        def results(tasks: Iterator[Any]) -> Generator[UnitResult, None, None]:
            """Closing this ends the threads or processes that it has started."""
            if share and has_executor():
                yield from map_on_executor(work, tasks, self.inbox, is_thread_safe=threads > 0)
            elif workers := min(threads, usable_cores()):
                yield from map_on_threads(work, tasks, workers, ahead=3 * workers)
            else:
                yield from map_here(work, tasks)

        hashed = (Unit(digest(key), task) for key, task in units)
        if self._is_helping:
            self._help(hashed, results)
        self.inbox.mkdir()
        with ExitStack() as stack:
            stack.callback(locks.remove, self.inbox)
            if share and sys.platform != "win32":
                with suppress(OSError):  # Some network file systems have no locks.
                    stack.enter_context(locks.locked_file(self.inbox / LEADER))
            if self._uploader:  # What is logged should reach the bucket, even after Ctrl-C.
                stack.callback(self._uploader.wait)
            # Packs go to the disk while the next are built, so that publishing waits for few.
            syncer, syncs = stack.enter_context(ThreadPoolExecutor(1)), []
            for key, result in stack.enter_context(closing(self._lead(hashed, results, work))):
                if key not in self._finished:
                    on_result(result)
                unit = self._writer.append(key, result)
                if unit.pack and (pack := self.folder / unit.pack_name).exists():
                    if self._uploader:
                        self._uploader.move(pack, unit.pack_shards)
                    else:
                        syncs.append(syncer.submit(sync, pack))
            for future in syncs:
                future.result()
        return self.units

    def knows(self, key: Any) -> bool:
        """Whether a killed build or the previous entry has the unit with this key."""
        return digest(key) in self._finished

    def mapped(self, name: str) -> Mapped:
        """A `.npy` file of the draft, for the merge to read."""
        return Mapped(self.folder / name)

    def require_space(self, size: int) -> None:
        if self._uploader and self._uploader.disk.given_limit:
            size = min(size, self._uploader.disk.given_limit)
        free = shutil.disk_usage(self.folder).free
        if size > free and not self._is_helping:  # The leader has used some of it already.
            raise DataError(
                f"The cache needs {size / 1e6:,.0f} MB, but the disk of {self.folder.parents[1]} "
                f"has {free / 1e6:,.0f} MB free. {FREE_SPACE}"
            )

    def _take_units_of(self, reader: UnitReader, may_be_incomplete: bool) -> None:
        def is_usable(unit: BuiltUnit) -> bool:
            if may_be_incomplete and not reader.is_whole(unit):
                return False
            is_here = not unit.pack or (reader.folder / unit.pack_name).exists()
            return is_here or bool(self._uploader and self._uploader.has(unit.pack_shards))

        for key, unit in reader.units.items():
            if self._is_helping or is_usable(unit):  # A helper leaves the checks to the leader.
                self._finished[key] = reader

    def _lead(
        self, units: Iterator[Unit], results: Results, work: Work
    ) -> Generator[tuple[str, UnitResult], None, None]:
        """Yields the key and the result of each unit in order, whoever has built it."""
        # The units that were drawn and not yet yielded. Those built elsewhere have a way to get it.
        waiting: deque[tuple[str, Callable[[], UnitResult] | None]] = deque()

        def own_tasks() -> Iterator[Any]:
            for number, (key, task) in enumerate(units):
                if reader := self._finished.get(key):
                    waiting.append((key, partial(reader.result, key, self.inbox)))
                elif self._claim(number):
                    waiting.append((key, None))
                    yield task
                else:  # A task may be large, so it is kept only while it may still be needed.
                    task = None if self._result_folder(number, key).exists() else task
                    waiting.append((key, partial(self._from_helper, number, key, work, task)))

        def from_elsewhere() -> Iterator[tuple[str, UnitResult]]:
            while waiting and (get := waiting[0][1]):
                yield waiting.popleft()[0], get()

        with closing(results(own_tasks())) as own:
            for result in own:
                yield from from_elsewhere()
                yield waiting.popleft()[0], result
        yield from from_elsewhere()
        if waiting:
            raise ValueError("There must be one result for each task.")

    def _from_helper(self, number: int, key: str, work: Work, task: Any) -> UnitResult:
        deadline = time.monotonic() + self._patience
        while self._patience and locks.is_locked(self._claim_file(number)):
            time.sleep(_POLL_SECONDS)
            if time.monotonic() > deadline:
                self._patience = 0
        if not (folder := self._result_folder(number, key)).exists():
            return work(task)
        result = UnitReader(folder).result(key, self.inbox)
        shutil.rmtree(folder)
        return result

    def _help(self, units: Iterator[Unit], results: Results) -> NoReturn:
        """Builds units until there are none left, or the leader is gone."""
        claimed: deque[tuple[int, str, ExitStack]] = deque()

        def own_tasks() -> Iterator[Any]:
            for number, (key, task) in enumerate(units):
                if not locks.is_locked(self.inbox / LEADER):
                    return
                if key not in self._finished and self._claim(number):
                    claimed.append((number, key, lock := ExitStack()))
                    lock.enter_context(locks.locked_file(self._claim_file(number)))
                    yield task

        try:
            with closing(results(own_tasks())) as own:
                for result in own:
                    number, key, lock = claimed.popleft()
                    with lock:  # The result's folder appears whole, and so marks the unit as done.
                        (folder := self.inbox / f"{number}.part").mkdir()
                        UnitWriter(folder).append(key, result)
                        folder.rename(self._result_folder(number, key))
        finally:
            for _, _, lock in claimed:
                lock.close()
        raise HelpIsOver

    def _claim(self, number: int) -> bool:
        """Whether this process is the first to ask for the unit."""
        with suppress(FileExistsError):
            self._claim_file(number).touch(exist_ok=False)
            return True
        return False

    def _claim_file(self, number: int) -> Path:
        return self.inbox / f"{number}.claim"

    def _result_folder(self, number: int, key: str) -> Path:
        return self.inbox / f"{number}-{key}"
