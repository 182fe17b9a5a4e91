"""Units: the parts into which a source is split, so that each can be built by itself."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from datamodules.cache.blobs import Pack


class Unit(NamedTuple):
    """A part of the source.

    Attributes:
        key: A JSON value. Under the same settings, units with equal keys must give equal results.
        task: What the builder is given, if no result is known for the key.
    """

    key: Any
    task: Any


class Deferred(NamedTuple):
    """Stands for a task that is costly to make, which is made only if the unit must be built."""

    make: Callable[[], Any]


def made(task: Any) -> Any:
    return task.make() if isinstance(task, Deferred) else task


class NewUnit(NamedTuple):
    """A unit that must be built, with its place among all units and the digest of its key."""

    number: int
    key: str
    task: Any


@dataclass(frozen=True)
class UnitResult:
    """What building one unit gives. Nothing in it may depend on the units before it.

    Attributes:
        arrays: Rows to append to the `.npy` file of each name.
        details: JSON values for the merge, such as counts and problems.
        blobs: What `write_blobs` returned, if the unit has blobs.
    """

    arrays: Mapping[str, np.ndarray]
    details: Any = None
    blobs: Pack | None = None


@dataclass(frozen=True)
class BuiltUnit:
    """A unit whose result is in the files.

    Attributes:
        key: The digest of the unit's key.
        spans: For each file that the unit added to, its first row and the row after its last.
        checksum: Of the unit's rows and blobs, to tell after a kill whether they reached the disk.
        pack: The `Summary` of the file with its blobs, if it has any.
        is_new: Whether this build had to compute it.
    """

    key: str
    details: Any
    spans: dict[str, list[int]]
    checksum: str
    pack: list[Any] | None = None
    is_new: bool = field(default=False, compare=False)

    def rows(self, name: str) -> slice:
        return slice(*self.spans.get(name, (0, 0)))


# Builds one unit from its task. It is pickled, to run on other machines, so it holds no `Draft`.
Work = Callable[[Any], UnitResult]
# Yields the result for each task, in order, as `map` does.
MapWork = Callable[[Any, Iterator[Any]], Iterable[UnitResult]]


def results_of(
    map_work: MapWork, work: Work, tasks: Iterator[Any]
) -> Generator[UnitResult, None, None]:
    """Closing this ends the threads or processes of `map_work`, if it has any."""
    yield from map_work(work, tasks)


def stable_groups(hashes: np.ndarray, size: int) -> list[slice]:
    """Splits items into runs of about `size`, given a well-mixed uint64 for each.

    The hashes decide where runs end, so adding, changing or removing an item alters only the runs
    near it. No run is longer than twice `size`.
    """
    cuts = np.flatnonzero(hashes % np.uint64(size) == 0) + 1
    return [
        slice(start, min(start + 2 * size, stop))
        for first, stop in pairwise([0, *cuts.tolist(), len(hashes)])
        for start in range(first, stop, 2 * size)
    ]
