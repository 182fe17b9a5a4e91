"""Opens tables as arrays. From there on, tables and arrays take one path."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from datamodules.arrays import files, inputs, stored
from datamodules.arrays.column import Column
from datamodules.arrays.shard import Shard
from datamodules.arrays.split_arrays import CATEGORIES, ONLY, SplitArrays
from datamodules.cache import Cache, address_of
from datamodules.cache.listings import Listed, Listings
from datamodules.errors import DataError, MissingFileError
from datamodules.readers.delimited import DELIMITED_FORMATS
from datamodules.readers.json_rows import JSON_FORMATS
from datamodules.readers.origins import Origin, find_origins
from datamodules.readers.parquet import PARQUET_FORMATS
from datamodules.sources import hub
from datamodules.sources.files import File
from datamodules.sources.finding import find_files, is_address
from datamodules.sources.folders import without_wrapper
from datamodules.sources.ledger import Ledger
from datamodules.tables.schema import Request, Schema
from datamodules.tables.store import StoredTable, TableStore

_FORMATS = (*DELIMITED_FORMATS, *PARQUET_FORMATS)  # A folder is searched for these.
# Competitions ship an example of their answers beside the data.
_EXAMPLE_ANSWERS = re.compile(r"(sample|gender)[\W_]?submission", re.IGNORECASE)


def is_table(given: Any, has_column_names: bool, listings: Listings, split: str) -> bool:
    """Whether it is a table in memory, or names table files. A folder with arrays does not."""
    if not _names_files(given):
        kinds = ("Dataset", "DatasetDict")
        return inputs.is_frame(given) or any(hub.is_instance(given, "datasets", k) for k in kinds)
    place = File.at(given if is_address(given) else given[0])
    if files.split_member(place.path)[0].lower().endswith((".npy", ".npz")):
        return False
    if has_column_names or place.format in (*_FORMATS, *JSON_FORMATS):
        return True
    if place.suffix in files.SUFFIXES:
        return False
    return listings.listed("is a table", split, lambda: Listed(_holds_tables(place))).details


def _holds_tables(place: File) -> bool:
    if place.is_folder() and hub.is_saved_dataset(without_wrapper(place)):
        return True
    try:
        found = find_files(place, [*_FORMATS, *files.SUFFIXES]).files
    except MissingFileError:
        return False
    return all(file.format in _FORMATS for file in found)


@dataclass
class TableOpener:
    """Opens the tables of all splits. The first decides the columns, unless a checkpoint does.

    Attributes:
        schema: The columns that a table must have, once they are known.
        files: Those that were read.
    """

    cache: Cache
    ledger: Ledger
    schema: Schema | None
    has_checkpoint: bool
    files: list[Origin] = field(default_factory=list)

    def open(self, asked: str, given: Any, request: Request) -> dict[str, SplitArrays]:
        """The split that was `asked` for comes first. Files' names or a column may give others."""
        # What is stored serves any checkpoint that was trained on the data's own columns.
        follows_checkpoint = self.has_checkpoint and not self.cache.listings.are_recalled
        if _names_files(given) and not follows_checkpoint:
            tables = self._listed(asked, given, request)
        else:
            tables = self._convert(asked, given, request, self.ledger)
        self.schema = (
            tables[asked].schema if request.is_main else self.schema or tables[asked].schema
        )
        return {split: _as_arrays(table) for split, table in tables.items()}

    def _listed(self, asked: str, given: Any, request: Request) -> dict[str, StoredTable]:
        converted: dict[str, StoredTable] = {}

        def look() -> Listed:
            own = Ledger(self.ledger.ignore)
            converted.update(self._convert(asked, given, request, own))
            return Listed([own.state(), {split: _state(t) for split, t in converted.items()}])

        ledger_state, states = self.cache.listings.listed(
            "table", [asked, asdict(request)], look
        ).details
        self.ledger.merge(ledger_state)
        tables = converted or {split: self._reopen(*state) for split, state in states.items()}
        if self.schema and self.schema.inputs != tables[asked].schema.inputs:
            raise MissingFileError("The checkpoint has other columns than the cached data.")
        return tables

    def _reopen(
        self, address: str, schema: Any, split: str, names: list[str], columns: list[str]
    ) -> StoredTable:
        entry = stored.reopen(self.cache, address)
        return StoredTable(
            Schema.from_state(schema), names, columns, entry.details["splits"], entry, split=split
        )

    def _convert(
        self, asked: str, given: Any, request: Request, ledger: Ledger
    ) -> dict[str, StoredTable]:
        found = (
            {asked: given} if inputs.is_frame(given) else self._find(asked, given, request, ledger)
        )
        argument = "data" if request.is_main else asked
        main = TableStore(found.pop(asked), argument, self.cache).open(request, self.schema, ledger)
        if "train" not in main.details and len(main.details) > 1 and not self.has_checkpoint:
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
                store = TableStore(origins, split, self.cache)
                tables[split] = store.open(like_main, main.schema, ledger)
            else:
                ledger.close([origin.name for origin in origins], "table", argument)
        return tables

    def _find(self, asked: str, given: Any, request: Request, ledger: Ledger) -> dict[str, Any]:
        found = find_origins(given, asked, _FORMATS, ledger, True, request.column_names, True)
        examples = [o for o in found[asked] if o.file and _EXAMPLE_ANSWERS.search(o.file.name)]
        if len(examples) < len(found[asked]) and is_address(given):
            ledger.close([origin.name for origin in examples], "table", str(File.at(given)))
            found[asked] = [origin for origin in found[asked] if origin not in examples]
        self.files += [origin for origins in found.values() for origin in origins if origin.file]
        return found


def refuse_missing_tables(given: Any) -> None:
    """Raise `MissingFileError` if a path or glob leads to nothing."""
    for item in given if isinstance(given, list | tuple) else [given]:
        if is_address(item) and not File.at(item).is_folder():
            find_files(item, _FORMATS)


def have_changed(origins: Sequence[Origin]) -> bool:
    return any(not o.file.exists() or o.file.stamp() != o.stamp for o in origins if o.file)


def _names_files(given: Any) -> bool:
    return is_address(given[0] if isinstance(given, list | tuple) and given else given)


def _state(table: StoredTable) -> list[Any]:
    assert table.entry is not None
    return [
        address_of(table.entry.folder),
        table.schema.state(),
        table.split,
        table.files,
        table.columns,
    ]


def _as_arrays(table: StoredTable) -> SplitArrays:
    schema, names = table.schema, table.files
    if len(table.details) > 1:
        names = [f"the {table.split} rows of {name}" for name in names]

    def column(array: str, is_there: object) -> Any:
        if not is_there:
            return None
        if table.entry:
            whole = Shard.in_entry(table.entry, table.file_name(array), names[0])
        else:
            whole = Shard((table.arrays or {})[table.file_name(array)], names[0])
        by_file = np.split(whole.array, np.cumsum(table.found["rows"])[:-1])
        views = [whole.view(*named) for named in zip(by_file, names, strict=True)]
        return Column([view for view in views if len(view) or len(table.details) == 1])

    found = {ONLY: column("numbers", schema.numbers)}
    found[CATEGORIES] = column("categories", schema.categories)
    return SplitArrays(
        {key: one for key, one in found.items() if one is not None},
        column("labels", schema.label),
        column("groups", schema.group),
        feature_names=schema.number_names,
        label_name=schema.label,
        group_names=schema.group,
        labels_have_gaps=schema.label_type == "whole number" and not table.found["has_fractions"],
        table=table,
        times=column("times", schema.time),
        folds=column("folds", schema.fold),
    )
