"""Columns that the user did not name, but that say which images belong on one side of a split."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from datamodules.common.missing import cell_text
from datamodules.common.names import column_key, find_column
from datamodules.errors import DataError
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.options import LabelOptions
from datamodules.targets.label_columns import Columns

_GROUP_NAME = re.compile(r"(patient|subject|person|case|study|lesion|slide|video|group)(id)?")
# With only a few values, these are more likely categories, such as "treated" and "control".
_VAGUE_NAMES, _FEW_VALUES = ("subject", "person", "case", "study", "lesion", "group"), 10
_FOLD_NAMES = ("fold", "kfold", "fold_id", "cv_fold")


def take_split_hints(
    listing: Listing,
    names: Iterable[str],
    cells_of: Callable[[str], list[Any]],
    options: LabelOptions,
    where: str,
) -> list[str]:
    """Gives `listing` the groups and folds among the columns `names`, and returns those taken.

    `cells_of` gives a column's cell for each image.
    """
    if options.group_by is not None or options.fold_column is not None:
        return []
    names = list(names)
    if column := find_column(names, _FOLD_NAMES):
        listing.fold_column, listing.cells[column] = column, cells_of(column)
    columns = {name: cells_of(name) for name in names if _GROUP_NAME.fullmatch(column_key(name))}
    if column := find_group_column(listing, columns, options, where):
        listing.groups = list(map(cell_text, columns[column]))
    return [name for name in (listing.fold_column, listing.group_column) if name]


def find_group_column(
    listing: Listing, columns: Columns, options: LabelOptions, where: str
) -> str | None:
    """The column that `group_by` names or, without it, the one with the widest groups."""
    if options.group_by is not None:
        return find_column(columns, [options.group_by])
    candidates = {
        name: list(map(cell_text, cells))
        for name, cells in columns.items()
        if _holds_groups(name, cells) and not find_column([name], options.label_columns)
    }
    for name, groups in candidates.items():
        if all(_lie_within(others, groups) for others in candidates.values()):
            listing.group_column = name
            return name
    if candidates:
        raise DataError(
            f"In {where}, {' or '.join(map(repr, candidates))} could say which images belong on "
            "one side of the split. Pass group_by= to say which."
        )
    return None


def _holds_groups(name: str, cells: list[Any]) -> bool:
    key = column_key(name)
    if not _GROUP_NAME.fullmatch(key):
        return False
    filled = list(filter(None, map(cell_text, cells)))
    return (_FEW_VALUES if key in _VAGUE_NAMES else 1) < len(set(filled)) < len(filled)


def _lie_within(inner: list[str], outer: list[str]) -> bool:
    """Whether each inner group, such as a lesion, is part of one outer one, such as a patient."""
    pairs = {pair for pair in zip(inner, outer, strict=True) if pair[0]}
    return len(pairs) == len(dict(pairs)) and all(group for _, group in pairs)
