"""Finds the column of a label file that names the images."""

import re
from enum import IntEnum
from typing import Any

from datamodules.common.names import column_key, find_column, require_column
from datamodules.errors import DataError
from datamodules.images.listing.matching import FileFinder, id_text, is_image_name
from datamodules.images.listing.options import LabelOptions
from datamodules.targets.label_columns import LABEL_NAMES, Columns

IMAGE_NAMES = (
    *("path", "file_path", "image_path", "img_path", "file_name", "file", "image_name", "img_name"),
    *("image_file", "image", "img", "image_id", "img_id", "image_index", "id_code", "id", "name"),
)
_FILE_WORD = re.compile(r"(image|img|file|photo|picture|pic)(id|name|no|num|number|index|idx)?")
_ID_WORD = re.compile(r"(?i:(^|[\s_.-])(\w|uu|gu)?id|name|key|code)$|[a-z]I[Dd]$")
_COUNTER_NAME = re.compile(r"index|idx|row(id|no|num\w*|index)?|level0|unnamed:[\d.]+|#|s?no|nr")
_ROWS_TO_TRY = 200


class _Evidence(IntEnum):
    """How much it means that a column's cells find files. Any small number finds "7.png"."""

    ROW_COUNTER = 0
    NUMBERS = 1
    NAMED_FOR_FILES = 2
    FILE_NAMES = 3


def is_row_index(name: str, cells: list[Any]) -> bool:
    """Whether a column has the name and the numbers that pandas, R or a spreadsheet give rows."""
    if not _COUNTER_NAME.fullmatch(column_key(name)):
        return False
    numbers = [text for text in map(id_text, cells) if text.isdecimal()]
    # A row of units or totals has no number.
    return 2 * len(numbers) > len(cells) and len(set(numbers)) >= min(len(numbers), 3)


def _counts_rows(name: str, cells: list[Any]) -> bool:
    if is_row_index(name, cells):
        return True
    if _is_named_for_ids(name) or len(cells) < 3:
        return False
    first = 1 if id_text(cells[0]) == "1" else 0
    return all(id_text(cell) == str(number) for number, cell in enumerate(cells, first))


def find_image_column(
    columns: Columns, finder: FileFinder, options: LabelOptions, where: str
) -> str:
    """The column that finds the most different files. Two that disagree on them are an error."""
    if options.image_column is not None:
        return require_column(columns, options.image_column, "image_column", where)
    evidence = {name: _evidence(name, cells, finder) for name, cells in columns.items()}
    hits = {name: weight for name, weight in evidence.items() if weight is not None}
    hits = {
        name: hits[name] for name in hits if not _is_label(name, columns[name], options)
    } or hits
    if not hits:
        if recognised := find_column(columns, IMAGE_NAMES):
            return recognised
        first = {name: cells[0] for name, cells in list(columns.items())[:5]}
        raise DataError(
            f"No column of {where} names any of the images; its first row is {first!s:.300}. "
            "Check the root, and name the column with image_column=."
        )
    chosen, *rivals = _best_fitting(columns, hits, finder) if len(hits) > 1 else hits
    if hits[chosen] == _Evidence.ROW_COUNTER:
        rivals += [name for name in columns if name != chosen and _may_be_ids(name, columns[name])]
    if rivals:
        raise DataError(
            f"In {where}, {chosen!r} or {rivals[0]!r} could be the column that names the images, "
            "and they disagree. Pass image_column= to say which."
        )
    return chosen


def _evidence(name: str, cells: list[Any], finder: FileFinder) -> _Evidence | None:
    sample = map(id_text, cells[:: max(len(cells) // _ROWS_TO_TRY, 1)])
    found = [text for text in set(sample) if finder.knows(text)]
    if not found:
        return None
    if not all(map(str.isdecimal, found)):
        return _Evidence.FILE_NAMES
    if _FILE_WORD.fullmatch(column_key(name)):
        return _Evidence.NAMED_FOR_FILES
    return _Evidence.ROW_COUNTER if _counts_rows(name, cells) else _Evidence.NUMBERS


def _is_named_for_ids(name: str) -> bool:
    return bool(_FILE_WORD.fullmatch(column_key(name)) or _ID_WORD.search(name))


def _may_be_ids(name: str, cells: list[Any]) -> bool:
    looks_so = _is_named_for_ids(name) or is_image_name(cells[0])
    is_label = find_column([name], LABEL_NAMES)
    return looks_so and not is_label and 2 * len(_distinct_ids(cells)) > len(cells)


def _is_label(name: str, cells: list[Any], options: LabelOptions) -> bool:
    """Labels and flags find the files "0.png" and "1.png" by chance."""
    if find_column([name], [*LABEL_NAMES, *options.reserved_columns]):
        return True
    return not _is_named_for_ids(name) and all(id_text(cell) in ("0", "1", "") for cell in cells)


def _best_fitting(columns: Columns, hits: dict[str, _Evidence], finder: FileFinder) -> list[str]:
    """The column to take, followed by any that fit as well and mean other files."""
    ids = {name: _distinct_ids(columns[name]) for name in hits}
    counts = {name: _files_found(ids[name], finder) for name in hits}
    most = max(counts.values())

    def fits(name: str) -> bool:
        """An id whose files are partly missing fits, but an age that many rows share does not."""
        if counts[name] >= 0.9 * most:
            return True
        is_unique = len(ids[name]) >= 0.9 * len(columns[name])
        return is_unique and (counts[name] >= most / 2 or hits[name] > _Evidence.NUMBERS)

    fitting = sorted(filter(fits, hits), key=lambda name: (-hits[name], -counts[name]))
    best = fitting[0]
    is_clear = hits[best] > _Evidence.NUMBERS or _is_named_for_ids(best)
    rivals = [
        name
        for name in fitting[1:]
        if (hits[name] == hits[best] or not is_clear)
        and _disagree(columns[best], columns[name], finder)
    ]
    return [best, *rivals]


def _distinct_ids(cells: list[Any]) -> list[str]:
    return list(dict.fromkeys(map(str, cells)))


def _files_found(ids: list[str], finder: FileFinder) -> float:
    """How many different files the ids name, estimated from some of them."""
    sample = ids[:: max(len(ids) // _ROWS_TO_TRY, 1)]
    files = {tuple(finder.find(id_text(cell))[0]) for cell in sample} - {()}
    return len(ids) * len(files) / len(sample)


def _disagree(one: list[Any], other: list[Any], finder: FileFinder) -> bool:
    """Whether two columns name different files in any row."""
    for cells in zip(one, other, strict=True):
        first, second = (finder.find(id_text(cell))[0] for cell in cells)
        if first and second and set(first).isdisjoint(second):
            return True
    return False
