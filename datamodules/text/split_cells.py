"""Takes the cells that decide the split out of rows of text, a chunk at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datamodules.common.missing import cell_text
from datamodules.common.names import column_key, find_column, split_named
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.loading.hashing import hash_names
from datamodules.preparing.split_columns import SPLITS, SplitArguments, SplitColumns, fold_numbers
from datamodules.sources.ledger import Ledger

# "split" is an index into `SPLITS`. "fold" is a hash of the cell, since a chunk cannot number it.
CELLS = [("group", "u8"), ("fold", "u4"), ("split", "i1")]

# An API log's "usage" counts tokens, and a chat's "video" is something that the reply is about.
_OTHER_MEANINGS = ("usage", "video")
_MOST_COLUMNS, _LONGEST_SPLIT_NAME = 200, 24


@dataclass(frozen=True)
class SplitCells:
    """Rows may differ in their columns, so only the data as a whole must have the named ones.

    Attributes:
        given: The user's arguments.
        reserved: The columns that are ignored, or named for another use.
    """

    given: SplitArguments
    reserved: Collection[str]

    def key(self) -> list[Any]:
        given = self.given
        return [given.split_column, given.group_by, given.fold_column]

    def uses(self, column: str) -> bool:
        return column in self._find([column]).used

    def take(self, rows: Sequence[Any], split: str, where: str) -> tuple[np.ndarray, Any]:
        """The `CELLS` of each row, and an account as JSON. Only the main data names splits."""
        records = [row if type(row) is dict else {} for row in rows]
        names = sorted(map(str, set().union(*records)))
        columns, cells = self._find(names), np.zeros(len(rows), CELLS)
        cells["split"] = SPLITS.index(split)
        used = [name for name in columns.used if name in names]
        account: dict[str, Any] = {"columns": [*used, *names[:_MOST_COLUMNS]], "folds": []}
        if used:
            from datamodules.readers.table import from_columns  # Arrow is slow to import.

            texts = {
                name: [cell_text(row.pop(name, None)) for row in records]
                for name in dict.fromkeys(columns.used)
            }
            table = from_columns(texts)
            if split == "train":
                # One chunk cannot tell whether "is_valid" is true in most rows, so `check` does.
                marked = replace(columns, is_split_named=True).splits(table, where)
                cells["split"] = np.maximum(marked, cells["split"])
            if columns.group:
                cells["group"] = columns.groups(table)
            if columns.fold:
                cells["fold"] = hash_names(texts[columns.fold]).astype(np.uint32)
                account["folds"] = sorted(set(texts[columns.fold]))
        account["marks"] = self._marks(records) if split == "train" and not columns.split else {}
        return cells, account

    def check(self, account: Any, splits: np.ndarray, ledger: Ledger, where: str) -> SplitColumns:
        """States which columns decide the split of the main data, and refuses any that seem to."""
        for name, named in account["marks"].items():
            if "train" in named and len(named) > 1 and "" not in named:
                raise DataError(
                    f"Column {name!r} of {where} says which split each row is in ({some(named)}), "
                    f"but all rows would be trained on. Pass split_column={name!r} to obey it, "
                    f"or ignore={[name]}."
                )
        columns = SplitColumns.find(self._free(account["columns"]), self.given, ledger, where)
        if name := find_column(columns.split, ["is_valid"]):
            from datamodules.readers.table import from_columns

            flags = from_columns({name: splits == SPLITS.index("val")})
            replace(columns, split=[name]).splits(flags, where)
        return columns

    def _marks(self, records: list[dict[str, Any]]) -> dict[str, list[str]]:
        """The splits that each column names whose first cell does. "" stands for other cells."""
        marks = {}
        for name, first in next(filter(None, records), {}).items():
            if _split_in(first) and name not in self.reserved:
                cells = {cell if type(cell := row.get(name)) is str else "" for row in records}
                marks[name] = sorted({_split_in(cell) for cell in cells if cell})
        return marks

    @property
    def _named(self) -> list[str]:
        listed = ([value] if isinstance(value, str) else value or () for value in self.key())
        return [name for names in listed for name in names]

    def _free(self, columns: list[str]) -> list[str]:
        taken = set(map(column_key, [*self.reserved, *_OTHER_MEANINGS]))
        taken -= set(map(column_key, self._named))
        return [name for name in columns if column_key(name) not in taken]

    def _find(self, columns: list[str]) -> SplitColumns:
        absent = [name for name in self._named if not find_column(columns, [name])]
        return SplitColumns.find([*self._free(columns), *absent], self.given, Ledger(), "")


def joined_accounts(accounts: Sequence[Any]) -> Any:
    marks: dict[str, list[str]] = {}
    for account in accounts:
        for name, splits in account["marks"].items():
            marks[name] = sorted({*marks.get(name, ()), *splits})
    columns = dict.fromkeys(name for account in accounts for name in account["columns"])
    folds = {fold for account in accounts for fold in account["folds"]}
    return {"columns": list(columns), "folds": sorted(folds), "marks": marks}


def folds_of(hashes: np.ndarray, account: Any) -> np.ndarray:
    """Each row's fold, from the "fold" of its `CELLS`."""
    known = np.append(np.uint32(0), hash_names(account["folds"]).astype(np.uint32))
    order = known.argsort()
    return fold_numbers(["", *account["folds"]])[order[known[order].searchsorted(hashes)]]


def _split_in(cell: Any) -> str:
    return (type(cell) is str and len(cell) <= _LONGEST_SPLIT_NAME and split_named(cell)) or ""
