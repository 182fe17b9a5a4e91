"""An entry under construction."""

import shutil
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from datamodules.cache import locks
from datamodules.cache.builder import LOG, Builder, files_of, read_log
from datamodules.cache.entries import Entry
from datamodules.cache.executors import chosen_executor, map_on_executor
from datamodules.cache.mapped import Mapped
from datamodules.cache.remote import RemoteFolder
from datamodules.cache.units import BuiltUnit, MapWork, Unit, UnitResult, Work
from datamodules.errors import DataError
from datamodules.loading.machine import usable_cores
from datamodules.loading.threads import map_on_threads

FREE_SPACE = "Free some space (see `datamodules cache`), or set cache_dir or DATAMODULES_CACHE."


class Draft:
    """The folder that a build fills.

    Write with ordinary file calls: writing to a map on a full disk kills the process.

    Attributes:
        previous: The entry for an earlier state of the source, if there is one.
        remote: Where the entry will be uploaded to, if it will be.
        inbox: Where units write their blobs. No other build, on any machine, has such a folder.
    """

    def __init__(
        self, folder: Path, previous: Entry | None, remote: RemoteFolder | None = None
    ) -> None:
        self.folder, self.previous, self.remote = folder, previous, remote
        self.inbox = folder / f"{uuid.uuid4().hex}.inbox"
        folder.mkdir(exist_ok=True)
        # Of a build that was killed, only the finished units are of use.
        useful = {name for unit in read_log(folder) for name in files_of(unit)}
        if useful:
            useful.add(LOG)
        for path in folder.iterdir():
            if path.name in useful:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        self.builder = Builder(folder, previous)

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

        They are built on the executor that the user gave, if any, and otherwise on this machine.

        Args:
            units: The whole source, in order. They are drawn only as they are needed.
            work: Builds a unit from its task. Both must pickle. It writes blobs into `inbox`.
            threads: If `work` is thread-safe and releases the GIL, how many threads are worthwhile.
            map_here: Otherwise, the fastest way to do `map(work, tasks)` on this machine.
            on_result: Is called with each new result, for a progress bar.
            share: Whether other processes may build units.
        """
        if threads:
            workers = min(threads, usable_cores())
            map_here = partial(map_on_threads, workers=workers, ahead=3 * workers)
        if share and (executor := chosen_executor()):
            map_here = partial(map_on_executor, *executor, self.inbox, threads > 0)

        def build_all(keyed_tasks: Iterator[tuple[str, Any]]) -> Iterator[UnitResult]:
            results = map_here(work, (task for _, task in keyed_tasks))
            with closing(results) if isinstance(results, Generator) else nullcontext():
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
        free = shutil.disk_usage(self.folder).free
        if size > free:
            raise DataError(
                f"The cache needs {size / 1e6:,.0f} MB, but the disk of {self.folder.parents[1]} "
                f"has {free / 1e6:,.0f} MB free. {FREE_SPACE}"
            )
