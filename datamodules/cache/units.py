"""Units: the parts into which a source is split, so that each can be built by itself.

A folder holds the results of units as arrays that grow by rows, a pack of blobs for each unit, and
a log that says which rows are whose. Entries, drafts and the results of other ranks are all such
folders, so a build takes finished units from each of them in the same way.
"""

import functools
import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.lib import format as npy

from datamodules.cache import entries
from datamodules.cache.blobs import COUNTS, SPANS, Pack, pack_name
from datamodules.cache.entries import Entry
from datamodules.cache.mapped import npy_layout
from datamodules.cache.shards import Shard, Summary, summarize

LOG = "units.log"


class Unit(NamedTuple):
    """A part of the source.

    Attributes:
        key: A JSON value. Under the same settings, units with equal keys must give equal results.
        task: What the builder is given, if no result is known for the key.
    """

    key: Any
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


# Builds one unit from its task. It is pickled, to run on other machines, so it holds no `Draft`.
Work = Callable[[Any], UnitResult]
# Yields the result for each task, in order, as `map` does.
MapWork = Callable[[Any, Iterator[Any]], Iterable[UnitResult]]


@dataclass(frozen=True)
class BuiltUnit:
    """A unit whose result is in a folder's files. It is one line of the log.

    Attributes:
        key: The digest of the unit's key.
        spans: For each file that the unit added to, its first row and the row after its last.
        checksum: Of the unit's rows and blobs, to tell after a kill whether they reached the disk.
        pack: The `Summary` of the file with its blobs, if it has any.
    """

    key: str
    details: Any
    spans: dict[str, list[int]]
    checksum: str
    pack: list[Any] | None

    def rows(self, name: str) -> slice:
        return slice(*self.spans.get(name, (0, 0)))

    @property
    def pack_name(self) -> str:
        return pack_name(self.rows(COUNTS).start)

    @property
    def pack_shards(self) -> list[Shard]:
        shards = Summary(*self.pack).shards if self.pack else []
        return [Shard(self.pack_name, *shard) for shard in shards]


class UnitWriter:
    """Appends the results of units to a new folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.units: list[BuiltUnit] = []
        self._arrays: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}

    def append(self, key: str, result: UnitResult) -> BuiltUnit:
        arrays, pack = dict(result.arrays), result.blobs and result.blobs.saved()
        if pack:
            arrays |= {SPANS: pack.spans, COUNTS: np.array([len(pack.spans)], np.int64)}
        spans = {}
        for name in arrays:
            arrays[name], spans[name] = self._append_rows(name, arrays[name])
        if pack and pack.path:
            pack.path.replace(self.folder / pack_name(spans[COUNTS][0]))
        summary = pack.summary if pack else None
        fields = [key, result.details, spans, _checksum(arrays, summary), summary]
        line = json.dumps(fields).encode()
        with (self.folder / LOG).open("ab") as log:
            log.write(b"%s %s\n" % (_seal(line), line))
        # The details go through JSON, so that the merge sees the same as after a later build.
        self.units.append(BuiltUnit(*json.loads(line)))
        return self.units[-1]

    def _append_rows(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """Returns the rows as they were written, and where."""
        dtype, (start, *row_shape) = self._arrays.get(name, (rows.dtype, (0, *rows.shape[1:])))
        if list(rows.shape[1:]) != row_shape:
            raise ValueError(f"Rows of shape {rows.shape[1:]} follow rows of shape {row_shape}.")
        rows = rows.astype(dtype, order="C", casting="safe", copy=False)
        shape = (start + len(rows), *row_shape)
        with (self.folder / name).open("r+b" if name in self._arrays else "wb") as file:
            # NumPy pads a header, so that it keeps its size while the number of rows grows.
            header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(file, header)
            file.seek(0, os.SEEK_END)
            file.write(rows.reshape(-1).view(np.uint8).data)
        self._arrays[name] = dtype, shape
        return rows, [start, shape[0]]


class UnitReader:
    """Gives the results of the units in a folder. If that is an `entry`, they are verified.

    Attributes:
        units: By key, up to the first line of the log that is not whole.
    """

    def __init__(self, folder: Path, entry: Entry | None = None) -> None:
        self.folder = folder
        self.units: dict[str, BuiltUnit] = {}
        self._mapped = functools.cache(entry.mapped) if entry else None
        log = entry.mapped(LOG, np.uint8).array.tobytes() if entry else (folder / LOG).read_bytes()
        for line in log.splitlines():
            seal, _, text = line.partition(b" ")
            if seal != _seal(text):
                break
            unit = BuiltUnit(*json.loads(text))
            self.units[unit.key] = unit

    def result(self, key: str, inbox: Path) -> UnitResult:
        """Its pack is linked into `inbox`, unless it is in a remote cache."""
        unit = self.units[key]
        arrays, path = self._arrays_of(unit), None
        if not unit.pack:
            return UnitResult(arrays, unit.details)
        if (own := self.folder / unit.pack_name).exists():
            path = inbox / f"{uuid.uuid4().hex}.pack"
            try:
                os.link(own, path)
            except OSError:  # The file system has no hard links.
                shutil.copyfile(own, path)
        return UnitResult(arrays, unit.details, Pack(path, arrays[SPANS], Summary(*unit.pack)))

    def is_whole(self, unit: BuiltUnit) -> bool:
        """Whether what the folder has of a unit is as it was logged, after a crash."""
        summary = Summary(*unit.pack) if unit.pack else None
        if summary and (self.folder / unit.pack_name).exists():
            with (self.folder / unit.pack_name).open("rb") as file:
                if summarize(file, [shard.start for shard in unit.pack_shards]) != summary:
                    return False
        try:
            return _checksum(self._arrays_of(unit), summary) == unit.checksum
        # NumPy parses a header as Python, so a damaged one can raise any of these.
        except (FileNotFoundError, EOFError, ValueError, TypeError, SyntaxError, TokenError):
            return False

    def _arrays_of(self, unit: BuiltUnit) -> dict[str, np.ndarray]:
        if self._mapped:
            return {name: self._mapped(name)[unit.rows(name)] for name in unit.spans}
        return {name: _read_rows(self.folder / name, *span) for name, span in unit.spans.items()}


def _read_rows(path: Path, start: int, stop: int) -> np.ndarray:
    """It does not rely on the number of rows in the header, which a kill may have left wrong."""
    with path.open("rb") as file:
        dtype, (_, *row_shape), offset, _ = npy_layout(file)
        row_bytes = math.prod(row_shape) * dtype.itemsize
        file.seek(offset + start * row_bytes)
        data = file.read((stop - start) * row_bytes)
    return np.frombuffer(data, dtype).reshape(stop - start, *row_shape)


def _seal(line: bytes) -> bytes:
    """It also refuses the log of a build that was killed under another format."""
    return xxhash.xxh3_64_hexdigest(line, seed=entries.FORMAT_VERSION).encode()


def _checksum(arrays: Mapping[str, np.ndarray], pack: Summary | None) -> str:
    state = xxhash.xxh3_64(pack.checksums.encode() if pack else b"")
    for rows in arrays.values():
        state.update(f"{rows.dtype.descr}{rows.shape}".encode())
        state.update(rows.reshape(-1).view(np.uint8).data)
    return state.hexdigest()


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
