"""Converts a table once, and keeps the result in the cache. A warm start does not import Arrow."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from datamodules.cache import Cache, Draft, Entry, Unit, UnitResult, digest
from datamodules.errors import DataError
from datamodules.loading.machine import usable_cores
from datamodules.loading.threads import map_on_threads
from datamodules.sources import hub
from datamodules.sources.contents import FileContents
from datamodules.sources.files import File
from datamodules.tables.schema import Request, Schema

_MOST_THREADS = 8
_MOST_TEXT_CLASSES = 1 << 17
_BULK = [f"{name}.npy" for name in ("numbers", "categories", "spellings", "groups", "times")]


@dataclass(frozen=True)
class StoredTable:
    """The arrays of a table: in a cache entry or, for a DataFrame, in memory.

    Attributes:
        details: What `_merge` gave.
    """

    details: dict[str, Any]
    entry: Entry | None = None
    arrays: dict[str, np.ndarray] | None = None

    def spellings(self) -> Iterator[list[list[str]]]:
        """For each block of rows, the categories that occur in each text column."""
        text: Any = self.entry.mapped("spellings.npy") if self.entry else None
        if self.arrays:
            text = self.arrays["spellings.npy"]
        start = 0
        for size in self.details["spelling_bytes"]:
            yield json.loads(text[start : start + size].tobytes())
            start += size


class TableStore:
    """`places` are files, `datasets.Dataset`s or one DataFrame. `argument` is what held them."""

    def __init__(self, places: Sequence[Any], argument: str, cache: Cache) -> None:
        self.names = [str(place) if isinstance(place, File) else argument for place in places]
        self._places, self._cache = list(zip(places, self.names, strict=True)), cache
        self._is_in_memory = hasattr(places[0], "iloc")
        self._stamps = [None] if self._is_in_memory else list(map(_identity_and_stamp, places))

    def has_changed(self) -> bool:
        return any(
            not place.exists() or _identity_and_stamp(place) != stamp
            for (place, _), stamp in zip(self._places, self._stamps, strict=True)
            if isinstance(place, File)
        )

    def describe(self, request: Request, known: Schema | None) -> dict[str, Any]:
        """What `conversion.describe_table` gives."""

        def build(draft: Draft | None = None) -> dict[str, Any]:
            from datamodules.tables.conversion import describe_table

            return describe_table(self._places, request, known)

        if self._is_in_memory:
            return build()
        settings = {"request": asdict(request), "known": known and known.state()}
        return self._entry("table-columns", settings, build).details

    def convert(self, schema: Schema, request: Request) -> StoredTable:
        merge = partial(_merge, self.names, schema)

        def units() -> Iterator[Unit]:
            from datamodules.tables.conversion import numbered_blocks

            for file, number, converter, block in numbered_blocks(self._places, schema, request):
                files.append(file)
                yield Unit([self._stamps[file], number], (converter, block))

        def build(draft: Draft) -> dict[str, Any]:
            # Each task would carry the whole of a data set that is not a file.
            are_files = all(isinstance(place, File) for place, _ in self._places)
            built = draft.build_units(units(), _convert, threads=_MOST_THREADS, share=are_files)
            return merge(files, [unit.details for unit in built])

        files: list[int] = []
        if not self._is_in_memory:
            settings: dict[str, Any] = {"schema": schema.state(), "decimal": request.decimal}
            settings["ignore"] = request.ignore
            entry = self._entry("table", settings, build)
            return StoredTable(entry.details, entry)
        threads, tasks = min(usable_cores(), _MOST_THREADS), (unit.task for unit in units())
        results = list(map_on_threads(_convert, tasks, threads, 2 * threads))
        details = merge(files, [result.details for result in results])
        arrays = {n: np.concatenate([one.arrays[n] for one in results]) for n in results[0].arrays}
        return StoredTable(details, arrays=arrays)

    def _entry(self, kind: str, settings: dict[str, Any], build: Callable[..., Any]) -> Entry:
        first: Any = self._stamps[0]
        files, content = [place for place, _ in self._places], None
        if all(isinstance(file, File) for file in files):
            content = FileContents(files, [stamp[1] for stamp in self._stamps if stamp])
        stamp = digest(self._stamps)
        return self._cache.entry(kind, first[0], settings, stamp, build, _BULK, content)


def _identity_and_stamp(place: Any) -> Any:
    if isinstance(place, File):
        return [place.identity, place.stamp()]
    return [hub.dataset_identity(place), hub.dataset_stamp(place)]


def _convert(task: tuple[Any, Any]) -> UnitResult:
    converter, block = task
    result = converter.convert(block)
    result.details["spelling_bytes"] = len(result.arrays.get("spellings.npy", ()))
    return result


def _merge(names: list[str], schema: Schema, files: list[int], blocks: list[Any]) -> dict[str, Any]:
    """Join the details of all blocks. `files` has the number of each block's file."""
    rows, total, bad_cells = [0] * len(names), 0, []
    columns: dict[str, int] = {}
    numeric_cells: dict[str, int] = defaultdict(int)
    for file, block in zip(files, blocks, strict=True):
        bad_cells += [[total + row, *rest] for row, *rest in block["bad_cells"]]
        rows[file] += block["rows"]
        total += block["rows"]
        for name in block["columns"]:
            columns.setdefault(name, file)
        for name, count in zip(schema.categories, block["numeric_cells"], strict=True):
            numeric_cells[name] += count
    if not total:
        raise DataError(f"{names[0]} has no rows.")
    labels = sorted({label for block in blocks for label in block["labels"]} - {""})
    if len(labels) > _MOST_TEXT_CLASSES:
        raise DataError(
            f"The column {schema.label!r} of {names[0]} has over {_MOST_TEXT_CLASSES:,} different "
            "texts. Check labels, or give the classes as numbers."
        )
    return {
        "rows": rows,
        "columns": list(map(list, columns.items())),
        "numeric_cells": numeric_cells,
        "bad_cells": bad_cells,
        "labels": labels,
        "has_fractions": any(block.get("has_fractions") for block in blocks),
        "spelling_bytes": [block["spelling_bytes"] for block in blocks],
    }
