"""Processes that need the same entry, such as the ranks of a job, share its units.

The one with the slot's lock is the leader, and alone writes the entry. Those that wait for the lock
are helpers. All of them work out the same list of units, and each claims the next unit that nobody
has. A helper holds a lock on its unit, and leaves the result in the draft's inbox, named by the
unit's key. The system frees the locks of a helper that dies, and the leader then builds its units.
Nothing but the file system connects them, so ranks with separate caches never wait for each other.

Ranks are not used as an executor's workers. The leader would have to read the whole source for
them, and send them its tasks through the cache, although those may hold credentials.
"""

import json
import sys
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.cache.blobs import Pack
from datamodules.cache.locks import is_locked, locked_file
from datamodules.cache.shards import Summary
from datamodules.cache.units import MapWork, NewUnit, UnitResult, Work, results_of

# A helper that is alive, but has not finished a unit after so long, is not waited for again.
PATIENCE_SECONDS = 300.0
_POLL_SECONDS = 0.01
_LEADER = "leader"  # It is locked for as long as the leader takes help.


def lead(
    inbox: Path, map_here: MapWork, work: Work, units: Iterator[NewUnit]
) -> Generator[UnitResult, None, None]:
    """Yields the result of each unit in order, whoever builds it."""
    patience = PATIENCE_SECONDS
    order: deque[NewUnit | None] = deque()  # None stands for a unit that is built here.

    def own_tasks() -> Iterator[Any]:
        for unit in units:
            if _claim(inbox, unit):
                order.append(None)
                yield unit.task
            else:  # A task may be large, so it is kept only while it may still be needed.
                order.append(unit._replace(task=None) if _result(inbox, unit).exists() else unit)

    def from_helpers() -> Iterator[UnitResult]:
        nonlocal patience
        while order and (unit := order[0]):
            order.popleft()
            deadline = time.monotonic() + patience
            while is_locked(_claim_file(inbox, unit)) and patience:
                time.sleep(_POLL_SECONDS)
                if time.monotonic() > deadline:
                    patience = 0
            yield _load(inbox, unit) if _result(inbox, unit).exists() else work(unit.task)

    with ExitStack() as stack:
        if sys.platform != "win32":
            with suppress(OSError):  # Some network file systems have no locks.
                stack.enter_context(locked_file(inbox / _LEADER))
        for result in stack.enter_context(closing(results_of(map_here, work, own_tasks()))):
            yield from from_helpers()
            order.popleft()
            yield result
        yield from from_helpers()


def takes_help(inbox: Path) -> bool:
    return is_locked(inbox / _LEADER)


def offer_help(inbox: Path, map_here: MapWork, work: Work, units: Iterable[NewUnit]) -> None:
    """Builds units until there are none left, or the leader is gone."""
    claimed: deque[tuple[NewUnit, ExitStack]] = deque()

    def own_tasks() -> Iterator[Any]:
        for unit in units:
            if not takes_help(inbox):
                return
            if _claim(inbox, unit):
                claimed.append((unit, lock := ExitStack()))
                lock.enter_context(locked_file(_claim_file(inbox, unit)))
                yield unit.task

    try:
        with closing(results_of(map_here, work, own_tasks())) as results:
            for result in results:
                unit, lock = claimed.popleft()
                with lock:
                    _save(inbox, unit, result)
    finally:
        for _, lock in claimed:
            lock.close()


def _claim(inbox: Path, unit: NewUnit) -> bool:
    """Whether this process is the first to ask for the unit."""
    try:
        _claim_file(inbox, unit).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _claim_file(inbox: Path, unit: NewUnit) -> Path:
    return inbox / f"{unit.number}.claim"


def _result(inbox: Path, unit: NewUnit) -> Path:
    return inbox / f"{unit.number}-{unit.key}.npz"


def _save(inbox: Path, unit: NewUnit, result: UnitResult) -> None:
    """The result's file appears whole, and so marks the unit as done."""
    pack = result.blobs and result.blobs.saved()
    arrays = [*result.arrays.values(), *([pack.spans] if pack else [])]
    shapes = [array.shape for array in arrays]
    blobs = [pack.path.name, pack.summary] if pack and pack.path else None
    about = [list(result.arrays), shapes, result.details, blobs]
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
    names, shapes, details, blobs = json.loads(text.tobytes())
    arrays = [
        np.ndarray(shape, empty.dtype, data)
        for shape, empty, data in zip(shapes, pieces[::2], pieces[1::2], strict=True)
    ]
    pack = Pack(inbox / blobs[0], arrays[-1], Summary(*blobs[1])) if blobs else None
    return UnitResult(dict(zip(names, arrays, strict=False)), details, pack)
