"""Reads splits, groups and folds from a table's columns, in the same way for every DataModule."""

import re
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from datamodules.common import names
from datamodules.common.missing import NO, YES
from datamodules.common.names import COLUMNS, column_key, find_column, find_columns, require_column
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.loading.hashing import hash_names, hash_numbers
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.copies import NO_GROUP
from datamodules.sources.ledger import Ledger

SPLITS = tuple(names.SPLITS)
NO_SPLIT = NO_FOLD = -1

_FLAG_NAME = re.compile(r"(?:is|in)(.+)")
_LONGER_FLAG_NAME = re.compile(r"(?:is|in)[ _-]([a-z]+)[ _-].+", re.IGNORECASE)
_MOST_VALIDATED = 2 / 3
_FIRST_ROWS = 1000


class SplitArguments(ArgumentGroup):
    """The arguments that name the columns of a table which decide the split.

    Args:
        split_column: The column that says "train", "val", "test" or "predict" for each row. By
            default one with a conventional name, such as "split" or "is_test".
        group_by: The column, or the columns, that name a group such as a patient. A group stays on
            one side of the split. By default one with a conventional name, such as "patient_id".
        fold_column: The column that gives each row's fold, of which `fold` is held out. By default
            one with a conventional name, such as "fold".
    """

    _: KW_ONLY
    split_column: str | None = None
    group_by: str | list[str] | None = None
    fold_column: str | None = None


@dataclass(frozen=True)
class SplitColumns:
    """The names of the columns of one table that decide the split.

    Attributes:
        is_split_named: The user named the split column, so it surely gives the split.
    """

    split: list[str] = field(default_factory=list)
    group: list[str] = field(default_factory=list)
    fold: str | None = None
    is_split_named: bool = False

    @classmethod
    def find(
        cls, columns: Collection[str], given: SplitArguments, ledger: Ledger, where: str
    ) -> "SplitColumns":
        """By the arguments, or else by the conventional names.

        `columns` should lack those that are ignored, and those that the user named for other uses.
        """
        if given.split_column is not None:
            split = [require_column(columns, given.split_column, "split_column", where)]
        else:
            split = find_columns(columns, COLUMNS["split"])[:1] or list(filter(_flagged, columns))
        if given.group_by is not None:
            listed = [given.group_by] if isinstance(given.group_by, str) else given.group_by
            group = [require_column(columns, name, "group_by", where) for name in listed]
        else:
            group = find_columns(columns, COLUMNS["group"])[:1]
        fold = find_column(columns, COLUMNS["fold"])
        if given.fold_column is not None:
            fold = require_column(columns, given.fold_column, "fold_column", where)
        for role, argument, found in (
            ("Split column", "split_column", split),
            ("Group column", "group_by", group),
            ("Fold column", "fold_column", [fold] if fold else []),
        ):
            if found and getattr(given, argument) is None:
                ledger.note_choice(role, some(found), f"{argument}= or ignore=")
        return cls(split, group, fold, given.split_column is not None)

    @property
    def used(self) -> list[str]:
        return [*self.split, *self.group, *([self.fold] if self.fold else [])]

    def splits(self, table: Any, where: str) -> np.ndarray:
        """Each row's index in `SPLITS`, or `NO_SPLIT`. Where flags disagree, it is held out."""
        splits = np.full(len(table), NO_SPLIT, np.int8)
        for name in self.split:
            texts, indices = _distinct_cells(table[name])
            numbers = [_split_number(text, name, where) for text in texts]
            own = np.array(numbers, np.int8)[indices]
            is_mostly_true = np.count_nonzero(own != NO_SPLIT) > _MOST_VALIDATED * len(own)
            if column_key(name) == "isvalid" and is_mostly_true and not self.is_split_named:
                raise DataError(
                    f"Column {name!r} of {where} is true in most rows, so it may mark usable rows "
                    f"and not the validation set. Pass split_column={name!r} if it gives the "
                    f"split. Otherwise remove the unwanted rows, and pass ignore={[name]}."
                )
            splits = np.maximum(splits, own)
        return splits

    def groups(self, table: Any) -> np.ndarray | None:
        """A uint64 for each row's group, or `NO_GROUP` if one of its cells is empty."""
        if not self.group:
            return None
        keys, is_empty = np.zeros(len(table), np.uint64), np.zeros(len(table), bool)
        for position, name in enumerate(self.group):
            texts, indices = _distinct_cells(table[name])
            own = hash_names(texts)[indices]
            keys = hash_numbers(position, keys) ^ own if position else own
            is_empty |= np.array([not text for text in texts])[indices]
        return np.where(is_empty, np.uint64(NO_GROUP), keys)

    def folds(self, table: Any) -> np.ndarray | None:
        """Each row's fold: its own number, or the index of its name. `NO_FOLD` if it has none."""
        if self.fold is None:
            return None
        texts, indices = _distinct_cells(table[self.fold])
        return fold_numbers(texts)[indices]


def fold_numbers(texts: Sequence[str]) -> np.ndarray:
    folds = sorted(set(texts) - {"", str(NO_FOLD)})
    are_numbers = all(fold.isdecimal() and len(fold) < 10 for fold in folds)
    number_of = {fold: int(fold) if are_numbers else index for index, fold in enumerate(folds)}
    return np.array([number_of.get(text, NO_FOLD) for text in texts], np.int32)


def refuse_row_filters(table: Any, unused: Collection[str], where: str) -> None:
    """An unused column must not ask for rows to be left out, weighted or held out."""
    for role, harmless, meaning in (
        ("exclude", NO, "marks rows to leave out. Remove those rows"),
        ("weight", YES | {""}, "is a sample weight, which is not supported. Remove unwanted rows"),
    ):
        for name in find_columns(unused, COLUMNS[role]):
            if {text.lower() for text in _distinct_cells(table[name])[0]} - harmless:
                raise DataError(f"Column {name!r} of {where} {meaning}, and pass ignore={[name]}.")
    for name in unused:
        if _holds_out_rows(name, table[name]):
            raise DataError(
                f"Column {name!r} of {where} seems to hold rows out, but they would be trained on. "
                f"Pass split_column={name!r} to follow it, or ignore={[name]}."
            )


def _holds_out_rows(name: str, column: Any) -> bool:
    """Whether the cells are names of splits, or are 0 and 1 under the name of a split."""
    import pyarrow as pa

    marked = _marked(name)
    if pa.types.is_nested(column.type) or "binary" in str(column.type):
        return False
    for cells in (column[:_FIRST_ROWS], column):  # The first rows rule out most columns cheaply.
        texts, indices = _distinct_cells(cells)
        found = {texts[index].lower() for index in np.unique(indices).tolist()} - {""}
        are_flags = marked not in (None, "predict") and found <= YES | NO
        if not are_flags and not all(map(names.split_named, found)):
            return False
    if are_flags:
        return bool(found & (NO if marked == "train" else YES))
    return not {"val", "test"}.isdisjoint(map(names.split_named, found))


def _marked(column: str) -> str | None:
    """The split that a column of 0 and 1 would mark, as "test" and "is_training_image" do."""
    longer = _LONGER_FLAG_NAME.fullmatch(column)
    return _flagged(column) or names.split_named(longer[1] if longer else column)


def _flagged(column: str) -> str | None:
    """The split that a column such as "is_test" marks."""
    match = _FLAG_NAME.fullmatch(column_key(column))
    return names.split_named(match[1]) if match else None


def _split_number(text: str, column: str, where: str) -> int:
    flagged = _marked(column)
    if not text:
        return NO_SPLIT
    if flagged and text.lower() in YES:
        return SPLITS.index(flagged)
    if flagged and text.lower() in NO:
        return SPLITS.index("test") if flagged == "train" else NO_SPLIT
    if split := names.split_named(text):
        return SPLITS.index(split)
    expected = "0 or 1" if flagged else "train, val, test or predict"
    raise DataError(
        f"Column {column!r} of {where} gives the split, but holds {text!r:.60} where {expected} "
        f"belongs. Correct it, or pass ignore={[column]}."
    )


def _distinct_cells(column: Any) -> tuple[list[str], np.ndarray]:
    from datamodules.readers.table import distinct_cells  # Arrow is slow to import.

    return distinct_cells(column)
