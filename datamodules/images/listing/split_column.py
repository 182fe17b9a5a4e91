"""Finds the columns that say which split a row is in, by their names or by their values."""

import re
from collections import Counter
from typing import Any

from datamodules.common.missing import cell_text
from datamodules.common.names import column_key, find_column, split_named
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.listing.options import LabelOptions
from datamodules.sources.ledger import Ledger
from datamodules.sources.splits import SPLIT_WORDS, split_mentioned
from datamodules.targets.label_columns import LABEL_NAMES, NO, YES, Columns

RowSplits = list[str | None]

_MOST_SPELLINGS = 24
_INITIALS = {"y": "yes", "n": "no", "t": "true", "f": "false"}
_CERTAIN_NAMES = ("split", "partition")
_LIKELY_NAMES = (*_CERTAIN_NAMES, "subset", "set", "phase", "usage", "data_split", "split_name")
_FLAG_NAME = re.compile(
    r"(?P<verb>is|in|for|usefor|usedfor)?(?:"
    + "|".join(f"(?P<{split}>{'|'.join(SPLIT_WORDS[split])})" for split in ("train", "val", "test"))
    + r")(?P<noun>set|split|data|image|img|flag)?"
)


def may_hold_splits(name: str, first_cells: list[Any]) -> bool:
    """A quick look, for tables that are too large to read every column of."""
    if _FLAG_NAME.fullmatch(column_key(name)) or find_column([name], _LIKELY_NAMES):
        return True
    return any(isinstance(cell, str) and split_named(cell) for cell in first_cells)


def take_splits(
    columns: Columns, options: LabelOptions, ledger: Ledger, where: str
) -> RowSplits | None:
    """Removes the split columns from `columns`, and returns each row's split."""
    reserved = [*LABEL_NAMES, *options.label_columns, *filter(None, [options.fold_column])]
    readings: dict[str, RowSplits] = {}
    flags: dict[str, RowSplits] = {}
    for name, cells in columns.items():
        if find_column([name], reserved) or not (texts := _few_texts(cells)):
            continue
        if splits := _from_flag(name, cells, texts, columns, where):
            flags[name] = splits
        elif splits := _from_names(name, cells, texts, where):
            readings[name] = splits
    used = [*readings, *flags]
    if not used:
        return None
    if flags:
        readings[next(iter(flags))] = _combined(flags)
    (first, splits), *others = readings.items()
    for name, other in others:
        # A flag can only tell the held-out rows from the others.
        agree = _held_out(other) == _held_out(splits) if name in flags else other == splits
        if not agree:
            raise DataError(
                f"In {where}, {first!r} or {name!r} could be the column of splits, and they "
                f"disagree. Leave one out, as with ignore=[{name!r}]."
            )
    ledger.note_choice("the split", f"the column {some(used)} of {where}", f"ignore={used}")
    for name in used:
        del columns[name]
    return splits


def _held_out(splits: RowSplits) -> list[bool]:
    return [split not in ("train", None) for split in splits]


def _few_texts(cells: list[Any]) -> dict[Any, str]:
    """The text of each distinct cell, or nothing if there are too many to be splits."""
    if not {list, dict}.isdisjoint(map(type, cells)):
        return {}
    distinct = set(cells)
    if len(distinct) > _MOST_SPELLINGS:
        return {}
    return {cell: cell_text(cell) for cell in distinct}


def _split_of_cell(text: str) -> str | None:
    """Also "PublicTest" and "test_a", but not "trainval", which leaves the choice open."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", text)
    mentioned = {split_mentioned(word) for word in words} - {None}
    return split_named(text) or (mentioned.pop() if len(mentioned) == 1 else None)


def _from_names(name: str, cells: list[Any], texts: dict[Any, str], where: str) -> RowSplits | None:
    meanings = {text: _split_of_cell(text) for text in texts.values() if text}
    unknown = sorted(text for text, split in meanings.items() if not split)
    known = set(meanings.values()) - {None}
    if find_column([name], _LIKELY_NAMES):
        is_split = bool(known) or (len(unknown) > 1 and bool(find_column([name], _CERTAIN_NAMES)))
    elif not any(map(split_named, meanings)):
        is_split = False
    elif "train" in known:
        is_split = len(known) > 1 or not unknown  # Beside "car" and "bus", "train" is a vehicle.
    else:
        # "valid" beside "invalid" or a blank is a verdict, but "test" beside a blank is a split.
        is_split = not unknown and known != {"val"}
    if not is_split:
        return None
    if unknown:
        raise DataError(
            f"The column {name!r} of {where} names splits, but {some(unknown)} is none of train, "
            f"val, test and predict. Correct it, or leave the column out with ignore=[{name!r}]."
        )
    return [meanings.get(texts[cell]) for cell in cells]


def _from_flag(
    name: str, cells: list[Any], texts: dict[Any, str], columns: Columns, where: str
) -> RowSplits | None:
    """A column such as `is_valid`. Rows that it does not mark get None."""
    match = _FLAG_NAME.fullmatch(column_key(name))
    marks = {cell: _INITIALS.get(text.lower(), text.lower()) for cell, text in texts.items()}
    if not match:
        return None
    if strays := sorted(set(marks.values()) - YES - NO):
        if match["verb"] and not any(map(split_named, strays)):
            raise DataError(
                f"The column {name!r} of {where} marks a split, but holds {some(strays)} where 0 "
                f"or 1 belongs. Correct it, or leave the column out with ignore=[{name!r}]."
            )
        return None
    is_bare = not match["verb"] and not match["noun"]
    if is_bare and not find_column(columns, LABEL_NAMES) and (match["train"] or len(columns) < 2):
        return None  # Among 0/1 columns, "train" is a class.
    split = next(split for split in ("train", "val", "test") if match[split])
    counts = Counter(marks[cell] in YES for cell in cells)
    if match["val"] == "valid" and counts[True] > 2 * counts[False]:
        raise DataError(
            f"The column {name!r} of {where} is true in most rows, so it may mark the validation "
            "set or the rows that are fit to use. For the first, rename it to 'is_val'. For the "
            f"second, remove the other rows, and pass ignore=[{name!r}]."
        )
    if split == "train":
        return ["train" if marks[cell] in YES else "not train" for cell in cells]
    return [split if marks[cell] in YES else None for cell in cells]


def _combined(flags: dict[str, RowSplits]) -> RowSplits:
    """A row that is marked as held out is never trained on."""
    splits: RowSplits = []
    for marks in zip(*flags.values(), strict=True):
        if "val" in marks and "test" not in marks:
            splits.append("val")
        elif "test" in marks or "not train" in marks:
            splits.append("test")
        else:
            splits.append("train" if "train" in marks else None)
    return splits
