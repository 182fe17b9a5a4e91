"""Converts a table once, and keeps the result in the cache. A warm start does not import Arrow."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from datamodules.cache import Cache, Draft, Entry, Unit, UnitResult, digest
from datamodules.errors import DataError
from datamodules.loading.machine import usable_cores
from datamodules.loading.threads import map_on_threads
from datamodules.readers.origins import Origin, contents_of
from datamodules.sources.ledger import Ledger
from datamodules.tables.schema import (
    KEY_SEPARATOR,
    Request,
    Schema,
    are_typos,
    two_readings,
)

FORMAT_VERSION = 1  # Raise it when a table would be converted to other values.

_MOST_THREADS = 8
_MOST_DISTINCT_TEXTS = 1 << 17
_BULK = [
    f"*-{name}.npy"
    for name in ("numbers", "categories", "spellings", "groups", "times", "keys", "key_lengths")
]


@dataclass(frozen=True)
class StoredTable:
    """The arrays of a table: in a cache entry or, for a DataFrame, in memory.

    Attributes:
        files: What messages call each of its files.
        columns: All that they have, whether they are read or not.
        details: For each split that it has rows of, what `_merge` gave.
        split: The one that this stands for. Rows that name no split count as "train".
    """

    schema: Schema
    files: list[str]
    columns: list[str]
    details: dict[str, dict[str, Any]]
    entry: Entry | None = None
    arrays: dict[str, np.ndarray] | None = None
    split: str = "train"

    @property
    def found(self) -> dict[str, Any]:
        return self.details[self.split]

    def file_name(self, array: str) -> str:
        return f"{self.split}-{array}.npy"

    def spellings(self) -> Iterator[list[list[str]]]:
        """For each block of rows, the categories that occur in each text column."""
        text, start = self._array("spellings"), 0
        for size in self.found["spelling_bytes"]:
            yield json.loads(text[start : start + size].tobytes())
            start += size

    def keys(self, rows: np.ndarray) -> dict[str, list[str]]:
        """The text of these rows' ids, groups and times, by column."""
        if not self.schema.keys:
            return {}
        text, lengths = self._array("keys"), self._array("key_lengths")[:]
        starts = (np.cumsum(lengths, dtype=np.int64) - lengths)[rows].tolist()
        spans = zip(starts, lengths[rows].tolist(), strict=True)
        cells = [text[at : at + n].tobytes().decode().split(KEY_SEPARATOR) for at, n in spans]
        return {name: [row[at] for row in cells] for at, name in enumerate(self.schema.keys)}

    def _array(self, name: str) -> Any:
        name = self.file_name(name)
        return self.entry.mapped(name) if self.entry else (self.arrays or {})[name]


class TableStore:
    """Converts some files or data sets, or one DataFrame. `argument` is what held them."""

    def __init__(self, data: Sequence[Origin] | Any, argument: str, cache: Cache) -> None:
        self._cache, self._origins = cache, data if isinstance(data, list) else []
        self._places: list[Any] = [
            (one.file, one.name, one.partition) if one.file else (one.dataset, argument, {})
            for one in self._origins
        ] or [(data, argument, {})]
        self._names = [name for _, name, _ in self._places]
        self._stamps = [[one.identity, one.stamp, one.partition] for one in self._origins]

    def open(self, request: Request, known: Schema | None, ledger: Ledger) -> StoredTable:
        """`known` is the schema of the training data or of a checkpoint, if it is another's."""
        found = self._describe(request, known)
        ledger.merge(found["ledger"])
        schema = Schema.from_state(found["schema"])
        table, columns = self._convert(schema, request)
        described = set(schema.used if known else found["columns"])
        for name, file in ledger.open(columns).items():
            if name not in described:
                ledger.close([name], "column", self._names[file])
        if known is None:
            _refuse_other_types(table, request, found["starts_with_words"])
        return table

    def _describe(self, request: Request, known: Schema | None) -> dict[str, Any]:
        def build(draft: Draft | None = None) -> dict[str, Any]:
            from datamodules.tables.conversion import describe_table

            return describe_table(self._places, request, known)

        if not self._origins:
            return build()
        settings = {"request": asdict(request), "known": known and known.state()}
        return self._entry("table-columns", settings, build).details

    def _convert(self, schema: Schema, request: Request) -> tuple[StoredTable, dict[str, int]]:
        """Also each column's name, with the number of the first file that has it."""
        files: list[int] = []

        def units() -> Iterator[Unit]:
            from datamodules.tables.conversion import numbered_blocks

            for file, number, converter, block in numbered_blocks(self._places, schema, request):
                files.append(file)
                yield Unit([self._stamps[file : file + 1], number], (converter, block))

        def build(draft: Draft) -> dict[str, Any]:
            # Each task would carry the whole of a data set that is not a file.
            are_files = all(one.file for one in self._origins)
            built = draft.build_units(units(), _convert, threads=_MOST_THREADS, share=are_files)
            return _merge(self._names, files, [unit.details for unit in built])

        entry, arrays = None, None
        if self._origins:
            syntax = [request.decimal, request.separator, request.column_names, request.ignore]
            entry = self._entry("table", {"schema": schema.state(), "syntax": syntax}, build)
            merged = entry.details
        else:
            threads, tasks = min(usable_cores(), _MOST_THREADS), (unit.task for unit in units())
            results = list(map_on_threads(_convert, tasks, threads, 2 * threads))
            merged = _merge(self._names, files, [result.details for result in results])
            names = {name for result in results for name in result.arrays}
            arrays = {
                n: np.concatenate([r.arrays[n] for r in results if n in r.arrays]) for n in names
            }
        columns = dict(merged["columns"])
        return StoredTable(
            schema, self._names, list(columns), merged["splits"], entry, arrays
        ), columns

    def _entry(self, kind: str, settings: dict[str, Any], build: Callable[..., Any]) -> Entry:
        source, content = self._origins[0].identity, contents_of(self._origins)
        settings = {**settings, "version": FORMAT_VERSION}
        return self._cache.entry(
            kind, source, settings, digest(self._stamps), build, _BULK, content
        )


def _convert(task: tuple[Any, Any]) -> UnitResult:
    converter, block = task
    return converter.convert(block)


def _merge(names: list[str], files: list[int], blocks: list[Any]) -> dict[str, Any]:
    """Joins the details of all blocks. `files` has the number of each block's file."""
    columns: dict[str, int] = {}
    by_split = defaultdict(list)
    for file, block in zip(files, blocks, strict=True):
        columns |= {name: file for name in block["columns"] if name not in columns}
        for split, details in block["splits"].items():
            by_split[split].append((file, details))
    if not by_split:
        raise DataError(f"{names[0]} has no rows.")
    splits = {split: _merge_split(names, parts) for split, parts in by_split.items()}
    return {"columns": list(map(list, columns.items())), "splits": splits}


def _merge_split(names: list[str], parts: list[tuple[int, Any]]) -> dict[str, Any]:
    rows, total, bad_cells = [0] * len(names), 0, []
    for file, block in parts:
        bad_cells += [[total + row, *rest] for row, *rest in block["bad_cells"]]
        rows[file] += block["rows"]
        total += block["rows"]

    def each(key: str) -> list[Any]:
        return [block[key] for _, block in parts if key in block]

    texts = {key: sorted(set().union(*each(key)) - {""}) for key in ("labels", "folds", "rounded")}
    for key, distinct in texts.items():
        if len(distinct) > _MOST_DISTINCT_TEXTS:
            raise DataError(
                f"The {key} of {names[0]} have over {_MOST_DISTINCT_TEXTS:,} different texts. "
                "Check that the right column is named."
            )
    return texts | {
        "rows": rows,
        "bad_cells": bad_cells,
        "codes": dict(pair for pairs in each("codes") for pair in pairs),
        "numeric_cells": list(map(sum, zip(*each("numeric_cells"), strict=True))),
        "has_fractions": any(each("has_fractions")),
        "has_labels": any(each("has_labels")),
        "spelling_bytes": each("spelling_bytes"),
    }


def _refuse_other_types(table: StoredTable, request: Request, starts_with_words: list[str]) -> None:
    """The types come from the first rows, and the others must bear them out."""
    splits, where = table.details.values(), table.files[0]
    total = sum(sum(found["rows"]) for found in splits)
    words = defaultdict(list)
    for _, name, text in (cell for found in splits for cell in found["bad_cells"]):
        words[name].append(text)
    for name, texts in words.items():
        if name not in request.column_types and not are_typos(texts, total):
            text, count = Counter(texts).most_common(1)[0]
            raise two_readings(name, where, f"among its numbers, {count:,} cells hold {text!r}")
    for name in starts_with_words:
        at = table.schema.categories.index(name)
        if 2 * sum(found["numeric_cells"][at] for found in splits) > total:
            raise two_readings(name, where, "it starts with words, but most cells are numbers")
