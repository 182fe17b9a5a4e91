"""Takes the cells that decide the split out of rows of text, a chunk at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datamodules.common.missing import cell_text
from datamodules.common.names import column_key, find_column, split_named
from datamodules.common.plain_text import printable
from datamodules.loading.hashing import hash_names
from datamodules.preparing.split_columns import (
    SPLITS,
    SplitArguments,
    SplitColumns,
    fold_numbers,
    refuse_row_filters,
)
from datamodules.sources.ledger import Ledger

# "split" is an index into `SPLITS`. "fold" is a hash of the cell, since a chunk cannot number it.
CELLS = [("group", "u8"), ("fold", "u4"), ("split", "i1")]

# An API log's "usage" counts tokens, and a chat's "video" is something that the reply is about.
_OTHER_MEANINGS = ("usage", "video")
_MOST_COLUMNS, _MOST_MARKS, _LONGEST_MARK = 200, 20, 24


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
            texts = {
                name: [cell_text(row.pop(name, None)) for row in records]
                for name in dict.fromkeys(columns.used)
            }
            table = _table(texts)
            if split == "train":
                # One chunk cannot tell whether "is_valid" is true in most rows, so `check` does.
                marked = replace(columns, is_split_named=True).splits(table, where)
                cells["split"] = np.maximum(marked, cells["split"])
            if columns.group:
                cells["group"] = columns.groups(table)
            if columns.fold:
                cells["fold"] = hash_names(texts[columns.fold]).astype(np.uint32)
                account["folds"] = sorted(set(texts[columns.fold]))
        may_hide_split = split == "train" and not columns.split
        account["marks"] = self._marks(records, names) if may_hide_split else {}
        return cells, account

    def check(self, account: Any, splits: np.ndarray, ledger: Ledger, where: str) -> SplitColumns:
        """States which columns decide the split of the main data, and refuses any that seem to."""
        for name, cells in account["marks"].items():
            if len(cells) > 1:
                refuse_row_filters(_table({name: cells}), [name], where)
        columns = SplitColumns.find(self._free(account["columns"]), self.given, ledger, where)
        if name := find_column(columns.split, ["is_valid"]):
            flags = _table({name: splits == SPLITS.index("val")})
            replace(columns, split=[name]).splits(flags, where)
        return columns

    def _marks(self, records: list[dict[str, Any]], names: list[str]) -> dict[str, list[str]]:
        """Some distinct cells of each column whose name, or whose first cell, is a split's."""
        first, marks = next(filter(None, records), {}), {}
        for name in names:
            is_suspect = split_named(name) in ("val", "test") or split_named(_mark(first.get(name)))
            if is_suspect and name not in self.reserved:
                marks[name] = sorted({_mark(row.get(name)) for row in records})[:_MOST_MARKS]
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
        for name, cells in account["marks"].items():
            marks[name] = sorted({*marks.get(name, ()), *cells})[:_MOST_MARKS]
    columns = dict.fromkeys(name for account in accounts for name in account["columns"])
    folds = {fold for account in accounts for fold in account["folds"]}
    return {"columns": list(columns), "folds": sorted(folds), "marks": marks}


def folds_of(hashes: np.ndarray, account: Any) -> np.ndarray:
    """Each row's fold, from the "fold" of its `CELLS`."""
    known = np.append(np.uint32(0), hash_names(account["folds"]).astype(np.uint32))
    order = known.argsort()
    return fold_numbers(["", *account["folds"]])[order[known[order].searchsorted(hashes)]]


def _mark(cell: Any) -> str:
    return printable(cell_text(cell)[:_LONGEST_MARK])


def _table(columns: dict[str, Any]) -> Any:
    from datamodules.readers.table import from_columns  # Arrow is slow to import.

    return from_columns(columns)
