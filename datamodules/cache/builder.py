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
from numpy.lib import format as npy

from datamodules.cache.blobs import COUNTS, SPANS, Pack, pack_name
from datamodules.cache.checksums import digest
from datamodules.cache.entries import Entry, sync
from datamodules.cache.mapped import Mapped
from datamodules.cache.remote import Uploader
from datamodules.cache.shards import Shard, Summary, summarize, summarize_file
from datamodules.cache.units import BuiltUnit, NewUnit, Unit, UnitResult, made

LOG = "units.log"

BuildAll = Callable[[Iterator[NewUnit]], Iterable[UnitResult]]


def read_log(folder: Path) -> list[BuiltUnit]:
    """The units that a draft's log lists."""
    return _units_in((folder / LOG).read_bytes()) if (folder / LOG).exists() else []


def _units_in(log: bytes) -> list[BuiltUnit]:
    """Up to the first line that is not whole."""
    units = []
    for line in log.splitlines():
        checksum, _, text = line.partition(b" ")
        if checksum != xxhash.xxh3_64_hexdigest(text).encode():
            break
        units.append(BuiltUnit(*json.loads(text)))
    return units


def files_of(unit: BuiltUnit) -> list[str]:
    return [*unit.spans, _pack_of(unit)] if unit.pack else [*unit.spans]


def _pack_of(unit: BuiltUnit) -> str:
    return pack_name(unit.rows(COUNTS).start)


def _shards_in(pack: str, summary: Summary) -> list[Shard]:
    return [Shard(pack, *shard) for shard in summary.shards]


class GrowingArray:
    """A `.npy` file that grows by rows. Its header gives their number only after `close`."""

    def __init__(self, path: Path, like: np.ndarray | None = None) -> None:
        """Starts a file for rows like those of `like` or, without that, opens a file again."""
        self.rows = 0
        if like is None:
            like = np.load(path, mmap_mode="r")
            self._file = path.open("r+b")
        else:
            self._file = path.open("w+b")
        self._dtype, self._row_shape = like.dtype, like.shape[1:]
        self._row_bytes = np.empty((1, *self._row_shape), self._dtype).nbytes
        self._write_header()
        self._header_bytes = self._file.tell()

    def append(self, rows: np.ndarray) -> np.ndarray:
        """Returns the rows as they were written."""
        if rows.shape[1:] != self._row_shape:
            raise ValueError(f"Rows of shape {rows.shape[1:]} follow rows of {self._row_shape}.")
        rows = rows.astype(self._dtype, order="C", casting="safe", copy=False)
        self._file.write(rows.reshape(-1).view(np.uint8).data)
        self._file.flush()
        self.rows += len(rows)
        return rows

    def read(self, start: int, stop: int) -> np.ndarray:
        """Raises `ValueError` if the file ends before `stop`."""
        self._file.seek(self._header_bytes + start * self._row_bytes)
        data = self._file.read((stop - start) * self._row_bytes)
        return np.frombuffer(data, self._dtype).reshape(stop - start, *self._row_shape)

    def truncate(self, rows: int) -> None:
        self.rows = rows
        self._file.seek(self._header_bytes + rows * self._row_bytes)
        self._file.truncate()

    def close(self) -> None:
        with self._file:
            self._write_header()

    def _write_header(self) -> None:
        header = {"descr": npy.dtype_to_descr(self._dtype), "fortran_order": False}
        self._file.seek(0)
        npy.write_array_header_1_0(self._file, {**header, "shape": (self.rows, *self._row_shape)})


class Builder:
    """Fills one draft. With an `uploader`, each pack leaves the draft as soon as it is written."""

    def __init__(
        self, folder: Path, previous: Entry | None, uploader: Uploader | None = None
    ) -> None:
        self.folder, self.previous, self._uploader = folder, previous, uploader
        self._killed = read_log(folder)
        self._inherited: dict[str, BuiltUnit] = {}
        if previous and LOG in previous.manifest["files"]:
            log = previous.mapped(LOG, np.uint8).array.tobytes()
            self._inherited = {unit.key: unit for unit in _units_in(log)}
        self._known_keys = {*self._inherited, *(unit.key for unit in self._killed)}
        self._inherited_arrays: dict[str, Mapped] = {}
        self._arrays: dict[str, GrowingArray] = {}
        self._built: list[BuiltUnit] = []

    def packs(self) -> dict[str, Summary]:
        return {_pack_of(unit): Summary(*unit.pack) for unit in self._built if unit.pack}

    def summarize(self, path: Path) -> Summary:
        """That of any other file of the draft, whose shards end with units where they can."""
        name = path.relative_to(self.folder).as_posix()
        units = (unit for unit in self._built if name in unit.spans)
        return summarize_file(path, ((unit.rows(name).stop, unit.checksum) for unit in units))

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
            if self._uploader:  # What is logged should reach the bucket, even after Ctrl-C.
                self._resources.callback(self._uploader.wait)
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
        self._log = self._resources.enter_context((self.folder / LOG).open("wb"))
        for unit in self._built:
            self._write_to_log(unit)
        return chain(first_missing, units)

    def _survived(self, unit: BuiltUnit) -> bool:
        pack = Summary(*unit.pack) if unit.pack else None
        try:
            arrays = {name: self._array(name).read(*span) for name, span in unit.spans.items()}
            if pack and not self._pack_survived(_pack_of(unit), pack):
                return False
        # NumPy parses a header as Python, so a damaged one can raise any of these.
        except (FileNotFoundError, EOFError, ValueError, TypeError, SyntaxError, TokenError):
            return False
        return _checksum(arrays, pack) == unit.checksum

    def _pack_survived(self, name: str, summary: Summary) -> bool:
        shards = _shards_in(name, summary)
        if self._uploader and self._uploader.has(shards):
            (self.folder / name).unlink(missing_ok=True)
            return True
        with (self.folder / name).open("rb") as file:
            return summarize(file, [shard.start for shard in shards]) == summary

    def _inherit(self, unit: BuiltUnit) -> UnitResult:
        assert self.previous is not None
        for name in unit.spans.keys() - self._inherited_arrays.keys():
            self._inherited_arrays[name] = self.previous.mapped(name)
        arrays = {name: self._inherited_arrays[name][unit.rows(name)] for name in unit.spans}
        if not unit.pack:
            return UnitResult(arrays, unit.details)
        path = None
        if not self.previous.store:
            path = self.folder / f"{uuid.uuid4().hex}.pack"
            try:
                os.link(self.previous.folder / _pack_of(unit), path)
            except OSError:  # The file system has no hard links.
                shutil.copyfile(self.previous.folder / _pack_of(unit), path)
        return UnitResult(arrays, unit.details, Pack(path, arrays[SPANS], Summary(*unit.pack)))

    def _append(self, key: str, result: UnitResult, is_new: bool) -> None:
        arrays, pack = dict(result.arrays), result.blobs and result.blobs.saved()
        if pack:
            arrays |= {SPANS: pack.spans, COUNTS: np.array([len(pack.spans)], np.int64)}
        spans = {}
        for name, rows in arrays.items():
            array = self._array(name, like=rows)
            spans[name] = [array.rows, array.rows + len(rows)]
            arrays[name] = array.append(rows)
        if pack and pack.path:
            path = pack.path.replace(self.folder / pack_name(spans[COUNTS][0]))
            if self._uploader:
                self._uploader.move(path, _shards_in(path.name, pack.summary))
            else:
                self._syncs.append(self._syncer.submit(sync, path))
        summary = pack.summary if pack else None
        checksum = _checksum(arrays, summary)
        unit = BuiltUnit(key, result.details, spans, checksum, list(summary) if summary else None)
        self._built.append(replace(self._write_to_log(unit), is_new=is_new))

    def _array(self, name: str, like: np.ndarray | None = None) -> GrowingArray:
        if name not in self._arrays:
            self._arrays[name] = GrowingArray(self.folder / name, like)
            self._resources.callback(self._arrays[name].close)
        return self._arrays[name]

    def _write_to_log(self, unit: BuiltUnit) -> BuiltUnit:
        """Returns the unit as a later build will read it, so that both merge the same details."""
        text = json.dumps([unit.key, unit.details, unit.spans, unit.checksum, unit.pack]).encode()
        self._log.write(b"%s %s\n" % (xxhash.xxh3_64_hexdigest(text).encode(), text))
        self._log.flush()
        return BuiltUnit(*json.loads(text))


def _checksum(arrays: Mapping[str, np.ndarray], pack: Summary | None) -> str:
    state = xxhash.xxh3_64(pack.checksums.encode() if pack else b"")
    for rows in arrays.values():
        state.update(f"{rows.dtype.descr}{rows.shape}".encode())
        state.update(rows.reshape(-1).view(np.uint8).data)
    return state.hexdigest()
