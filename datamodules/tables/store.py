"""Converts a table once, and keeps the result in the cache. A warm start does not import Arrow."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from datamodules.cache import Cache, Draft, Entry, Unit, UnitResult, address_of, digest
from datamodules.cache.listings import Listed
from datamodules.common.limits import MAX_TEXT_LABELS
from datamodules.errors import DataError, MissingFileError
from datamodules.loading.threads import map_on_cores
from datamodules.readers.delimited import DELIMITED_FORMATS
from datamodules.readers.origins import Origin, contents_of, find_origins
from datamodules.readers.parquet import PARQUET_FORMATS
from datamodules.sources.finding import is_address
from datamodules.sources.hub import is_frame
from datamodules.sources.ledger import Ledger
from datamodules.tables.schema import Request, Schema, are_typos, mixed_column_error

FORMAT_VERSION = 4  # Raise it when a table would be converted to other values.
FORMATS = (*DELIMITED_FORMATS, *PARQUET_FORMATS)  # A folder is searched for these.

_MOST_THREADS = 8
_BULK = [f"*-{n}.npy" for n in ("numbers", "categories", "spellings", "groups", "times", "keys")]
# Competitions ship an example of their answers beside the data.
_EXAMPLE_ANSWERS = re.compile(r"(sample|gender)[\W_]?submission", re.IGNORECASE)


@dataclass(frozen=True)
class StoredTable:
    """The arrays of a table: in a cache entry or, for a DataFrame, in memory.

    Attributes:
        files: What messages call each of its files.
        columns: All that they have and that are not ignored.
        details: For each split that it has rows of, what `_merge_split` gave.
        split: The one that this stands for. Rows that name no split count as "train".
        origins: What it was converted from, if that is at hand.
    """

    schema: Schema
    files: list[str]
    columns: list[str]
    details: dict[str, dict[str, Any]]
    arrays: Entry | dict[str, np.ndarray]
    split: str = "train"
    origins: Sequence[Origin] = ()

    @property
    def found(self) -> dict[str, Any]:
        return self.details[self.split]

    def file_name(self, array: str) -> str:
        return f"{self.split}-{array}.npy"

    def spellings(self) -> Iterator[list[list[str]]]:
        """For each block of rows, the categories that occur in each text column."""
        text = self._array("spellings")
        for start, stop in pairwise(accumulate(self.found["spelling_bytes"], initial=0)):
            yield json.loads(text[start:stop].tobytes())

    @cached_property
    def keys(self) -> Any:
        """An Arrow table with the text of each row's ids, groups and times."""
        import pyarrow as pa

        schema = pa.schema(dict.fromkeys(self.schema.keys, pa.string()))
        stored = schema.serialize().to_pybytes() + self._array("keys")[:].tobytes()
        return pa.ipc.open_stream(stored).read_all().combine_chunks()

    def has_changed(self) -> bool:
        return any(not o.file.exists() or o.file.stamp() != o.stamp for o in self.origins if o.file)

    def _array(self, name: str) -> Any:
        name = self.file_name(name)
        return self.arrays[name] if isinstance(self.arrays, dict) else self.arrays.mapped(name)


def first_address(given: Any) -> Any:
    """The path or glob that was given, or the first of a list of them. Otherwise None."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    return first if is_address(first) else None


def open_listed_tables(
    asked: str, given: Any, request: Request, known: Schema | None, cache: Cache, ledger: Ledger
) -> dict[str, StoredTable]:
    """As `open_tables`, for files. What it finds can be opened again without them."""
    tables: dict[str, StoredTable] = {}

    def look() -> Listed:
        own = Ledger(ledger.ignore)
        tables.update(open_tables(asked, given, request, known, cache, own))
        return Listed([own.state(), {side: _reference(one) for side, one in tables.items()}])

    ledger_state, found = cache.listings.listed("table", [asked, asdict(request)], look).details
    ledger.merge(ledger_state)
    for side, (address, state, files, columns, split) in () if tables else found.items():
        schema, entry = Schema.from_state(state), cache.reopen(address)
        if entry is None or (known and known.inputs != schema.inputs):
            raise MissingFileError(f"The cache does not hold {files[0]} with the same columns.")
        tables[side] = StoredTable(schema, files, columns, entry.details["splits"], entry, split)
    return tables


def _reference(table: StoredTable) -> list[Any]:
    assert isinstance(table.arrays, Entry)
    address = address_of(table.arrays.folder)
    return [address, table.schema.state(), table.files, table.columns, table.split]


def open_tables(
    asked: str, given: Any, request: Request, known: Schema | None, cache: Cache, ledger: Ledger
) -> dict[str, StoredTable]:
    """The split that was `asked` for, and any others that the files' names or a column give.

    `known` is the schema of the training data or of a checkpoint, which the table must follow.
    """
    argument = "data" if request.is_main else asked
    found = {asked: given} if is_frame(given) else _find(asked, given, request, ledger)
    main = _open(found.pop(asked), argument, request, known, cache, ledger)
    if "train" not in main.details and len(main.details) > 1 and known is None:
        raise DataError(
            f"The column {main.schema.split[0]!r} of {main.files[0]} holds out every row. "
            f"Mark some for training, or pass ignore={main.schema.split}."
        )
    # Rows that all name one split were given for this purpose, as a lone test.csv would be.
    own = "train" if "train" in main.details else next(iter(main.details))
    tables = {asked: replace(main, split=own)}
    tables |= {split: replace(main, split=split) for split in main.details if split != own}
    like_main = replace(request, is_main=False, group_by=main.schema.group)
    for split, origins in found.items():
        if request.is_main and split not in tables:
            tables[split] = _open(origins, split, like_main, main.schema, cache, ledger)
        else:
            ledger.close([origin.name for origin in origins], "table", argument)
    return tables


def _find(asked: str, given: Any, request: Request, ledger: Ledger) -> dict[str, Any]:
    found = find_origins(given, asked, FORMATS, ledger, True, request.column_names, True)
    examples = [o for o in found[asked] if o.file and _EXAMPLE_ANSWERS.search(o.file.name)]
    if len(examples) < len(found[asked]) and is_address(given):
        ledger.close([origin.name for origin in examples], "table", "data")
        found[asked] = [origin for origin in found[asked] if origin not in examples]
    return found


def _open(
    data: Any, argument: str, request: Request, known: Schema | None, cache: Cache, ledger: Ledger
) -> StoredTable:
    """Converts a list of origins, or one DataFrame. `argument` is what held them."""
    origins: list[Origin] = data if isinstance(data, list) else []
    places = [(o.file or o.dataset, o.name if o.file else argument, o.partition) for o in origins]
    if not origins:
        from datamodules.readers.table import from_frame

        frame = from_frame(data, argument, unnamed_index=False)
        places = [(frame, argument, {})]
        request = replace(request, index=frame.column_names[: frame.shape[1] - data.shape[1]])
    names = [name for _, name, _ in places]
    stamps = [[one.identity, one.stamp, one.partition] for one in origins]
    files: list[int] = []  # The number of each block's file.

    def cached(kind: str, settings: dict[str, Any], build: Any) -> Entry:
        settings, source = {**settings, "version": FORMAT_VERSION}, origins[0].identity
        return cache.entry(
            kind, source, settings, digest(stamps), build, _BULK, contents_of(origins)
        )

    def describe(draft: Draft | None = None) -> dict[str, Any]:
        from datamodules.tables.conversion import describe_table

        return describe_table(places, request, known)

    def units() -> Iterator[Unit]:
        from datamodules.tables.conversion import Converter

        for file, place in enumerate(places):
            converter = Converter(place, schema, request)
            for number, block in enumerate(converter.reader.blocks()):
                files.append(file)
                yield Unit([stamps[file : file + 1], number], (converter, block))

    def build(draft: Draft) -> dict[str, Any]:
        # Each task would carry the whole of a data set that is not a file.
        are_files = all(one.file for one in origins)
        built = draft.build_units(units(), _convert, threads=_MOST_THREADS, share=are_files)
        return _merge(names, files, [unit.details for unit in built])

    settings = {"request": asdict(request), "known": known and known.state()}
    found = cached("table-columns", settings, describe).details if origins else describe()
    schema = Schema.from_state(found["schema"])
    arrays: Any
    if origins:
        syntax = [request.decimal, request.separator, request.column_names, request.ignore]
        arrays = cached("table", {"schema": schema.state(), "syntax": syntax}, build)
        merged = arrays.details
    else:
        details, arrays = _convert_in_memory(units())
        merged = _merge(names, files, details)
    ledger.merge(found["ledger"])
    columns = ledger.open(dict(merged["columns"]))
    described = set(schema.used if known else found["columns"])
    for name, file in columns.items():
        if name not in described:
            ledger.close([name], "column", names[file])
    table = StoredTable(schema, names, list(columns), merged["splits"], arrays, origins=origins)
    if known is None:
        _refuse_other_types(table, request, found["starts_with_words"])
    return table


def _convert_in_memory(units: Iterator[Unit]) -> tuple[list[Any], dict[str, np.ndarray]]:
    """The details of each block, and the arrays of all of them."""
    details, pieces = [], defaultdict(list)
    for result in map_on_cores(_convert, (unit.task for unit in units)):
        details.append(result.details)
        for name, values in result.arrays.items():
            pieces[name].append(values)
    return details, {name: np.concatenate(some) for name, some in pieces.items()}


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

    texts = {key: sorted(set().union(*each(key)) - {""}) for key in ("labels", "folds")}
    for key, distinct in texts.items():
        if len(distinct) > MAX_TEXT_LABELS:
            raise DataError(
                f"The {key} of {names[0]} have over {MAX_TEXT_LABELS:,} different texts. "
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
            raise mixed_column_error(
                name, where, f"among its numbers, {count:,} cells hold {text!r}"
            )
    for at, name in enumerate(table.schema.categories):
        numbers = sum(found["numeric_cells"][at] for found in splits)
        if name in starts_with_words and 2 * numbers > total:
            raise mixed_column_error(name, where, "it starts with words, but most are numbers")
