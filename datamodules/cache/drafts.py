"""An entry under construction."""

import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from datamodules.cache import locks, sharing
from datamodules.cache.builder import LOG, Builder, files_of, read_log
from datamodules.cache.checksums import DamagedCacheError, digest
from datamodules.cache.entries import Entry
from datamodules.cache.executors import chosen_executor, map_on_executor
from datamodules.cache.mapped import Mapped
from datamodules.cache.remote import Uploader
from datamodules.cache.units import (
    BuiltUnit,
    MapWork,
    NewUnit,
    Unit,
    UnitResult,
    Work,
    made,
    results_of,
)
from datamodules.errors import DataError
from datamodules.loading.machine import usable_cores
from datamodules.loading.threads import map_on_threads

INBOX_SUFFIX = ".inbox"
FREE_SPACE = "Free some space (see `datamodules cache`), or set cache_dir or DATAMODULES_CACHE."


class Draft:
    """The folder that a build fills.

    Write with ordinary file calls: writing to a map on a full disk kills the process.

    Attributes:
        previous: The entry for an earlier state of the source, if there is one.
        inbox: Where units write their blobs. No other build, on any machine, has such a folder.
    """

    def __init__(
        self,
        folder: Path,
        previous: Entry | None,
        uploader: Uploader | None = None,
        leaders_inbox: Path | None = None,
    ) -> None:
        """With `leaders_inbox`, the draft is another process's, and this one only adds units."""
        self.folder, self.previous, self._uploader = folder, previous, uploader
        self._is_helping = leaders_inbox is not None
        # It lies beside the draft, so that nothing that arrives late can get into the entry.
        self.inbox = leaders_inbox or Path(f"{folder}.{uuid.uuid4().hex}{INBOX_SUFFIX}")
        if not self._is_helping:
            folder.mkdir(exist_ok=True)
            # Of a build that was killed, only the finished units are of use.
            useful = {name for unit in read_log(folder) for name in (LOG, *files_of(unit))}
            for path in folder.iterdir():
                if path.is_dir():
                    shutil.rmtree(path)
                elif path.name not in useful:
                    path.unlink()
        self.builder = Builder(folder, previous, uploader)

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

        They are built on the executor that the user gave, if any. Otherwise they are built here,
        and by any other process that waits for this entry. Call this once in a build, and write
        no file before it.

        Args:
            units: The whole source, in order. They are drawn only as they are needed.
            work: Builds a unit from its task. Both must pickle. It writes blobs into `inbox`.
            threads: If `work` is thread-safe and releases the GIL, how many threads are worthwhile.
            map_here: Otherwise, the fastest way to do `map(work, tasks)` on this machine. While
                that is under way, `work` may also be called from the thread that called this.
            on_result: Is called with each new result, for a progress bar.
            share: Whether other processes may build units.
        """
        if threads:
            workers = min(threads, usable_cores())
            map_here = partial(map_on_threads, workers=workers, ahead=3 * workers)
        if self._is_helping:
            self._help(units, work, map_here)

        def build_all(new_units: Iterator[NewUnit]) -> Iterator[UnitResult]:
            tasks = (unit.task for unit in new_units)
            if not share:
                results = results_of(map_here, work, tasks)
            elif executor := chosen_executor():
                results = map_on_executor(*executor, self.inbox, threads > 0, work, tasks)
            else:
                results = sharing.lead(self.inbox, map_here, work, new_units)
            with closing(results):
                for result in results:
                    on_result(result)
                    yield result

        self.inbox.mkdir()
        try:
            return self.builder.build(units, build_all)
        finally:  # An executor may run a task twice, so packs may be left over.
            locks.remove(self.inbox)

    def knows(self, key: Any) -> bool:
        """Whether a killed build or the previous entry has the unit with this key."""
        return self.builder.knows(key)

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

    def _help(self, units: Iterable[Unit], work: Work, map_here: MapWork) -> NoReturn:
        new_units = (
            NewUnit(number, digest(key), made(task))
            for number, (key, task) in enumerate(units)
            if not self.knows(key)
        )
        sharing.offer_help(self.inbox, map_here, work, new_units)
        raise _HelpIsOver


class _HelpIsOver(Exception):
    """Ends a helper's build after its units, since the merge is the leader's."""


def help_to_build(inbox: Path, previous: Entry | None, build: Callable[[Draft], object]) -> None:
    """Runs `build` as far as its units, and builds some of them for the owner of `inbox`."""
    # The leader removes the inbox when it is done, and reports a full disk or damage itself.
    with suppress(_HelpIsOver, OSError, DamagedCacheError):
        build(Draft(inbox.with_suffix("").with_suffix(""), previous, leaders_inbox=inbox))
