"""An entry under construction."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from datamodules.cache.builder import LOG, BuildAll, Builder, files_of, read_log
from datamodules.cache.entries import Entry
from datamodules.cache.mapped import Mapped
from datamodules.cache.remote import RemoteFolder
from datamodules.cache.units import BuiltUnit, Unit
from datamodules.errors import DataError

FREE_SPACE = "Free some space (see `datamodules cache`), or set cache_dir or DATAMODULES_CACHE."


class Draft:
    """The folder that a build fills.

    Write with ordinary file calls: writing to a map on a full disk kills the process.

    Attributes:
        previous: The entry for an earlier state of the source, if there is one.
        remote: Where the entry will be uploaded to, if it will be.
    """

    def __init__(
        self, folder: Path, previous: Entry | None, remote: RemoteFolder | None = None
    ) -> None:
        self.folder, self.previous, self.remote = folder, previous, remote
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

    def build_units(self, units: Iterable[Unit], build_all: BuildAll) -> list[BuiltUnit]:
        """Puts the results of all units into the files, and builds only those that are not known.

        Args:
            units: The whole source, in order. They are drawn only as they are needed.
            build_all: Given the tasks, yields a `UnitResult` for each, in order. It decides where
                the work runs: `partial(map, work)` or `partial(map_on_executor, executor, work)`.
        """
        return self.builder.build(units, build_all)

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
