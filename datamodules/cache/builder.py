"""The one builder: it appends the results of units to a draft's files, in the units' order.

A unit's result comes from the first of three places that has its key: the draft of a build that
was killed, the previous entry, or the caller's function. Each is logged once it is in the files.
"""

import json
import os
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import xxhash

from datamodules.cache.blobs import COUNTS, SPANS, Pack, pack_name
from datamodules.cache.checksums import checksums_of
from datamodules.cache.entries import Entry, sync
from datamodules.cache.growing import GrowingArray
from datamodules.cache.mapped import Mapped
from datamodules.cache.sending import PackSender
from datamodules.cache.stamps import digest
from datamodules.cache.units import BuiltUnit, NewUnit, Unit, UnitResult, made

LOG = "units.log"

BuildAll = Callable[[Iterator[NewUnit]], Iterable[UnitResult]]


def read_log(folder: Path) -> list[BuiltUnit]:
    """The units that a folder's log lists, up to the first line that is not whole."""
    if not (folder / LOG).exists():
        return []
    units = []
    for line in (folder / LOG).read_bytes().splitlines():
        checksum, _, text = line.partition(b" ")
        if checksum != xxhash.xxh3_64_hexdigest(text).encode():
            break
        units.append(BuiltUnit(*json.loads(text)))
    return units


def files_of(unit: BuiltUnit) -> list[str]:
    packs = [_pack_of(unit)] if COUNTS in unit.spans else []
    return [*unit.spans, *packs]


def _pack_of(unit: BuiltUnit) -> str:
    return pack_name(unit.rows(COUNTS).start)


class Builder:
    """Fills one draft.

    Attributes:
        pack_checksums: Those of each pack, by its name, so that no pack is read again to publish.
    """

    def __init__(
        self, folder: Path, previous: Entry | None, sender: PackSender | None = None
    ) -> None:
        self.folder, self.previous, self._sender = folder, previous, sender
        self.pack_checksums: dict[str, np.ndarray] = {}
        self._killed = read_log(folder)
        self._inherited = {unit.key: unit for unit in read_log(previous.folder)} if previous else {}
        self._known_keys = {*self._inherited, *(unit.key for unit in self._killed)}
        self._inherited_arrays: dict[str, Mapped] = {}
        self._arrays: dict[str, GrowingArray] = {}
        self._built: list[BuiltUnit] = []

    def knows(self, key: Any) -> bool:
        return digest(key) in self._known_keys

    def build(self, units: Iterable[Unit], build_all: BuildAll) -> list[BuiltUnit]:
        # The keys of the units that have been drawn from `units`, but are not in the files yet.
        waiting: deque[str] = deque()

        def new_tasks(remaining: Iterator[tuple[str, Any]]) -> Iterator[NewUnit]:
            for number, (key, task) in enumerate(remaining, len(self._built)):
                waiting.append(key)
                if key not in self._inherited:
                    yield NewUnit(number, key, made(task))

        def append_inherited() -> None:
            while waiting and waiting[0] in self._inherited:
                key = waiting.popleft()
                self._append(key, self._inherit(self._inherited[key]), is_new=False)

        with ExitStack() as self._resources:
            remaining = self._resume((digest(key), task) for key, task in units)
            # Packs go to the disk while the next are built, so that publishing waits for few.
            self._syncer = self._resources.enter_context(ThreadPoolExecutor(1))
            self._syncs: list[Future[None]] = []
            if self._sender:
                self._sender.begin()
                self._resources.callback(self._sender.wait)
            results = build_all(new_tasks(remaining))
            if isinstance(results, Generator):
                self._resources.callback(results.close)
            for result in results:
                append_inherited()
                self._append(waiting.popleft(), result, is_new=True)
            append_inherited()
            if waiting:
                raise ValueError("There must be one result for each task.")
            for future in self._syncs:
                future.result()
        return self._built

    def _resume(self, units: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Keeps what a killed build did for the first units, and returns the other units."""
        first_missing = []
        for killed, (key, task) in zip(self._killed, units, strict=False):
            if key != killed.key or not self._survived(killed):
                first_missing.append((key, task))
                break
            self._built.append(killed)
        ends = {name: stop for unit in self._built for name, (_, stop) in unit.spans.items()}
        for name in list(self._arrays):
            if name in ends:
                self._arrays[name].truncate(ends[name])
            else:
                del self._arrays[name]
        kept = {name for unit in self._built for name in files_of(unit)}
        for name in {name for unit in self._killed for name in files_of(unit)} - kept:
            (self.folder / name).unlink(missing_ok=True)
            self.pack_checksums.pop(name, None)
        self._log = self._resources.enter_context((self.folder / LOG).open("wb"))
        for unit in self._built:
            self._write_to_log(unit)
        return chain(first_missing, units)

    def _survived(self, unit: BuiltUnit) -> bool:
        pack = None
        try:
            arrays = {name: self._array(name).read(*span) for name, span in unit.spans.items()}
            if COUNTS in unit.spans:
                name = _pack_of(unit)
                pack = self.pack_checksums[name] = checksums_of(self.folder / name)
        # NumPy parses a header as Python, so a damaged one can raise any of these.
        except (FileNotFoundError, EOFError, ValueError, TypeError, SyntaxError, TokenError):
            return False
        return _checksum(arrays, pack) == unit.checksum

    def _inherit(self, unit: BuiltUnit) -> UnitResult:
        assert self.previous is not None
        for name in unit.spans.keys() - self._inherited_arrays.keys():
            self._inherited_arrays[name] = self.previous.mapped(name)
        arrays = {name: self._inherited_arrays[name][unit.rows(name)] for name in unit.spans}
        if COUNTS not in unit.spans:
            return UnitResult(arrays, unit.details)
        old_name, path = _pack_of(unit), self.folder / f"{uuid.uuid4().hex}.pack"
        try:
            os.link(self.previous.folder / old_name, path)
        except OSError:  # The file system has no hard links.
            shutil.copyfile(self.previous.folder / old_name, path)
        pack = Pack(path, arrays[SPANS], self.previous.file_checksums(old_name).expected)
        return UnitResult(arrays, unit.details, pack)

    def _append(self, key: str, result: UnitResult, is_new: bool) -> None:
        arrays, pack = dict(result.arrays), result.blobs
        if pack:
            arrays |= {SPANS: pack.spans, COUNTS: np.array([len(pack.spans)], np.int64)}
        spans = {}
        for name, rows in arrays.items():
            array = self._array(name, like=rows)
            spans[name] = [array.rows, array.rows + len(rows)]
            arrays[name] = array.append(rows)
        if pack:
            name = pack_name(spans[COUNTS][0])
            pack.saved().path.replace(self.folder / name)
            self.pack_checksums[name] = pack.checksums
            if not (self._sender and self._sender.takes(self.folder / name)):
                self._syncs.append(self._syncer.submit(sync, self.folder / name))
        checksum = _checksum(arrays, pack.checksums if pack else None)
        logged = self._write_to_log(BuiltUnit(key, result.details, spans, checksum))
        self._built.append(replace(logged, is_new=is_new))

    def _array(self, name: str, like: np.ndarray | None = None) -> GrowingArray:
        if name not in self._arrays:
            self._arrays[name] = GrowingArray(self.folder / name, like)
            self._resources.callback(self._arrays[name].close)
        return self._arrays[name]

    def _write_to_log(self, unit: BuiltUnit) -> BuiltUnit:
        """Returns the unit as a later build will read it, so that both merge the same details."""
        text = json.dumps([unit.key, unit.details, unit.spans, unit.checksum]).encode()
        self._log.write(b"%s %s\n" % (xxhash.xxh3_64_hexdigest(text).encode(), text))
        self._log.flush()
        return BuiltUnit(*json.loads(text))


def _checksum(arrays: Mapping[str, np.ndarray], pack_checksums: np.ndarray | None) -> str:
    state = xxhash.xxh3_64(b"" if pack_checksums is None else pack_checksums.tobytes())
    for rows in arrays.values():
        state.update(f"{rows.dtype.descr}{rows.shape}".encode())
        state.update(rows.reshape(-1).view(np.uint8).data)
    return state.hexdigest()
