"""Processes that need the same entry, such as the ranks of a job, share its units.

The one with the slot's lock is the leader, and alone writes the entry. Those that wait for the lock
are helpers. All of them work out the same list of units, and each takes the next unit that nobody
has. A helper holds a lock on its unit, and leaves the result in the draft's inbox, named by the
unit's key. The system frees the locks of a helper that dies, and the leader then builds its units.
Nothing but the file system connects them, so ranks with separate caches never wait for each other.
"""

import json
import os
import sys
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.cache.blobs import Pack
from datamodules.cache.units import MapWork, NewUnit, UnitResult, Work, results_of

if sys.platform != "win32":
    import fcntl

# A helper that is alive, but has not finished a unit after so long, is not waited for again.
PATIENCE_SECONDS = 300.0
_POLL_SECONDS = 0.01
_LEADER = "leader"  # It is locked for as long as the leader takes help.
_OFFER = "offer"  # A helper has come. Until then, the leader spares itself the counting.
_NEXT = "next"  # The number of the first unit that nobody has taken.


def lead(
    inbox: Path, map_here: MapWork, work: Work, units: Iterator[NewUnit]
) -> Generator[UnitResult, None, None]:
    """Yields the result of each unit in order, whoever builds it."""
    counter, patience = _Counter(inbox), PATIENCE_SECONDS
    order: deque[NewUnit | None] = deque()  # None stands for a unit that is built here.

    def own_tasks() -> Iterator[Any]:
        for unit in units:
            if not (inbox / _OFFER).exists() or counter.take(unit.number):
                order.append(None)
                yield unit.task
            else:  # A task may be large, so it is kept only while it may still be needed.
                order.append(unit._replace(task=None) if _result(inbox, unit).exists() else unit)

    def from_helpers() -> Iterator[UnitResult]:
        nonlocal patience
        while order and (unit := order[0]):
            order.popleft()
            deadline = time.monotonic() + patience
            while _is_locked(_claim(inbox, unit.number)) and patience:
                time.sleep(_POLL_SECONDS)
                if time.monotonic() > deadline:
                    patience = 0
            yield _load(inbox, unit) if _result(inbox, unit).exists() else work(unit.task)

    with ExitStack() as stack:
        if sys.platform != "win32":
            with suppress(OSError):  # Some network file systems have no locks.
                stack.enter_context(_locked(inbox / _LEADER))
        for result in stack.enter_context(closing(results_of(map_here, work, own_tasks()))):
            yield from from_helpers()
            order.popleft()
            yield result
        yield from from_helpers()


def takes_help(inbox: Path) -> bool:
    return _is_locked(inbox / _LEADER)


def offer_help(inbox: Path, map_here: MapWork, work: Work, units: Iterable[NewUnit]) -> None:
    """Builds units until there are none left, or the leader is gone."""
    (inbox / _OFFER).touch()
    # The leader alone knows how far it has come, so it is the first to write a number.
    while takes_help(inbox) and not _has_content(inbox / _NEXT):
        time.sleep(_POLL_SECONDS)
    counter = _Counter(inbox)
    taken: deque[tuple[NewUnit, ExitStack]] = deque()

    def own_tasks() -> Iterator[Any]:
        for unit in units:
            if unit.number < counter.seen:
                continue
            if not takes_help(inbox):
                return
            if counter.take(unit.number, held := ExitStack()):
                taken.append((unit, held))
                yield unit.task

    try:
        with closing(results_of(map_here, work, own_tasks())) as results:
            for result in results:
                unit, held = taken.popleft()
                with held:
                    _save(inbox, unit, result)
    finally:
        for _, held in taken:
            held.close()


class _Counter:
    """Hands out each unit once.

    Attributes:
        seen: All units below this number were taken when this process last looked.
    """

    def __init__(self, inbox: Path) -> None:
        self._inbox, self.seen = inbox, 0

    def take(self, number: int, held: ExitStack | None = None) -> bool:
        """Whether the unit was still free. If so, it stays locked until `held` is closed."""
        if number < self.seen:
            return False
        with _locked(self._inbox / _NEXT) as file:
            self.seen = int.from_bytes(os.read(file, 8), "little")
            if number < self.seen:
                return False
            if held is not None:
                held.enter_context(_locked(_claim(self._inbox, number)))
            self.seen = number + 1
            os.pwrite(file, self.seen.to_bytes(8, "little"), 0)
        return True


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _claim(inbox: Path, number: int) -> Path:
    return inbox / f"{number}.claim"


def _result(inbox: Path, unit: NewUnit) -> Path:
    return inbox / f"{unit.number}-{unit.key}.npz"


def _save(inbox: Path, unit: NewUnit, result: UnitResult) -> None:
    """The result's file appears whole, and so marks the unit as done."""
    pack = result.blobs and result.blobs.saved()
    arrays = [*result.arrays.values(), *((pack.spans, pack.checksums) if pack else ())]
    shapes = [array.shape for array in arrays]
    about = [list(result.arrays), shapes, result.details, pack and pack.path.name]
    pieces = [np.frombuffer(json.dumps(about).encode(), np.uint8)]
    for array in arrays:  # As a type and bytes, since NumPy does not keep the gaps in records.
        pieces += np.empty(0, array.dtype), np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    partial = inbox / f"{unit.number}-partial.npz"
    np.savez(partial, *pieces, allow_pickle=False)
    partial.rename(_result(inbox, unit))


def _load(inbox: Path, unit: NewUnit) -> UnitResult:
    with np.load(_result(inbox, unit)) as saved:
        text, *pieces = saved.values()
    _result(inbox, unit).unlink()
    names, shapes, details, pack_name = json.loads(text.tobytes())
    arrays = [
        np.ndarray(shape, empty.dtype, data)
        for shape, empty, data in zip(shapes, pieces[::2], pieces[1::2], strict=True)
    ]
    pack = Pack(inbox / pack_name, arrays[-2], arrays[-1]) if pack_name else None
    return UnitResult(dict(zip(names, arrays, strict=False)), details, pack)


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    """Unlike `FileLock`, this never creates the folder, which the leader may have removed."""
    file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:  # Closing alone would leave the lock with any process that was forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)
    finally:
        os.close(file)


def _is_locked(path: Path) -> bool:
    if sys.platform == "win32":
        return False
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
