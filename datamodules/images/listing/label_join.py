"""Gives listed files the labels, groups and splits of a label file's rows."""

import gc
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from datamodules.errors import DataError
from datamodules.images.listing import label_columns
from datamodules.images.listing.label_columns import (
    LABEL_NAMES,
    SPLIT_NAMES,
    Label,
    cell_text,
    find_column,
)
from datamodules.images.listing.label_file import Columns, read_columns
from datamodules.images.listing.listing import Listing, some, split_named
from datamodules.images.listing.matching import FileFinder
from datamodules.images.listing.spelling import in_one_spelling

IMAGE_NAMES = (
    *("path", "file_path", "image_path", "img_path", "file_name", "file", "image_name", "img_name"),
    *("image_file", "image", "img", "image_id", "img_id", "image_index", "id_code", "id", "name"),
)
_ROWS_TO_TRY = 200


@dataclass(frozen=True)
class ColumnChoice:
    """The user's say on how to read a table, with None for "recognise it"."""

    image_column: str | None = None
    label_column: str | Sequence[str] | None = None
    label_separator: str | None = None
    group_by: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_list = name == "label_column" and isinstance(value, list | tuple) and value
            if not all(isinstance(text, str | None) for text in (value if is_list else [value])):
                raise DataError(f"{name} must be text, not {value!r}.")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A small list for each row sets off full garbage collections, which double the time."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


@_collector_paused()
def join_labels(
    listing: Listing,
    files: Mapping[str | None, Path],
    choice: ColumnChoice,
    classes: Collection[str],
) -> None:
    """Fills in `listing` from label files, each for one split or, under None, for any."""
    depths = [name.count("/") + 1 for name in listing.short_names]
    finder = FileFinder(listing.originals.names, depths)
    where = " and ".join(dict.fromkeys(path.name for path in files.values()))
    ids, splits, columns = _read_all(files, finder, choice)
    rows_of_file = _rows_of_files(listing, finder, ids, splits, where)
    group_column = find_column(columns, [choice.group_by] if choice.group_by else [])
    if group_column:
        cells = {file: columns[group_column][rows[0]] for file, rows in rows_of_file.items()}
        listing.groups = [cell_text(cells.get(file)) for file in range(len(depths))]
        if choice.label_column is None and len(columns) > 1:
            del columns[group_column]

    # Only rows that name an image have a say, not a row of totals or units.
    used = [row for rows in rows_of_file.values() for row in rows]
    columns = {name: [cells[row] for row in used] for name, cells in columns.items()}
    labels = label_columns.read_labels(columns, choice.label_column, choice.label_separator, where)
    if not any(labels.values):
        raise DataError(f"The labels in {where} are all empty. {labels.note} See label_column.")
    listing.report.note(labels.note)
    values = in_one_spelling(labels.values, labels.classes or classes, listing.report)
    label_of_row = dict(zip(used, values, strict=True))

    listing.declared_classes = labels.classes
    listing.labels_select = True
    listing.why_unlabelled = f"no row of {where} gives it a label"
    for file, rows in rows_of_file.items():
        given = {label_of_row[row] for row in rows} - {None}
        listing.labels[file] = _merged(given)
        if given and listing.labels[file] is None:
            listing.disputed[file] = f"{where} labels it {some(sorted(map(str, given)))}"
        if named := [split for row in rows if (split := splits[row])]:
            # An image that is listed for both training and evaluation must not be trained on.
            listing.splits[file] = min(named, key=("test", "val", "train", "predict").index)


def _merged(labels: set[Label]) -> Label:
    """Several rows for one image add up their tags, but must agree on a class."""
    if len(labels) == 1:
        return next(iter(labels))
    tags = [label for label in labels if isinstance(label, tuple)]
    return tuple(sorted({tag for label in tags for tag in label})) if tags else None


def _read_all(
    files: Mapping[str | None, Path], finder: FileFinder, choice: ColumnChoice
) -> tuple[list[str], list[str | None], Columns]:
    """All files as one table, so that their labels are read in one way: ids, splits, the rest."""
    named = [choice.label_column] if isinstance(choice.label_column, str) else choice.label_column
    known = (
        *IMAGE_NAMES,
        *LABEL_NAMES,
        *filter(None, (choice.image_column, choice.group_by, *(named or ()))),
    )
    ids: list[str] = []
    splits: list[str | None] = []
    merged: Columns = {}
    for split, path in files.items():
        columns = read_columns(path, known, lambda cell: bool(finder.find(cell)[0]))
        own_ids = [
            _id_text(cell) for cell in columns.pop(_image_column(columns, finder, choice, path))
        ]
        own_splits = _take_splits(columns, path) or [None] * len(own_ids)
        splits += [split or own for own in own_splits]
        for name, cells in columns.items():
            merged.setdefault(find_column(merged, [name]) or name, [None] * len(ids)).extend(cells)
        ids += own_ids
        for cells in merged.values():
            cells += [None] * (len(ids) - len(cells))
    return ids, splits, merged


def _id_text(cell: object) -> str:
    """An image may well be called "nan"."""
    return cell_text(cell) or ("" if cell is None else str(cell).strip())


def _image_column(columns: Columns, finder: FileFinder, choice: ColumnChoice, path: Path) -> str:
    """The column that finds the most different files. Its name only settles a tie."""
    if choice.image_column is not None:
        return label_columns.require_column(columns, choice.image_column, "image_column", path.name)
    found = {}
    for name, cells in columns.items():
        sample = cells[:: max(len(cells) // _ROWS_TO_TRY, 1)]
        found[name] = len({tuple(finder.find(_id_text(cell))[0]) for cell in sample} - {()})
    # Row numbers find files that are named by number, so a column of file names goes first.
    spelled = [name for name in columns if found[name] and "." in _id_text(columns[name][0])]
    most = max(found[name] for name in spelled or columns)
    best = [name for name in spelled or columns if found[name] == most]
    recognised = find_column(best, IMAGE_NAMES)
    if most == 0 and not recognised:
        first = {name: cells[0] for name, cells in list(columns.items())[:5]}
        raise DataError(
            f"No column of {path} names any of the images; its first row is {first}. "
            "Check the root, and name the column with image_column=."
        )
    return recognised or best[0]


def _take_splits(columns: Columns, path: Path) -> list[str | None] | None:
    """Removes and reads a column that says which split each row is in."""
    name = find_column(columns, SPLIT_NAMES)
    if name is None:
        return None
    meanings = {text: split_named(text) for text in set(map(cell_text, columns[name]))}
    if not any(meanings.values()):
        return None
    if unknown := sorted(text for text, split in meanings.items() if text and not split):
        raise DataError(
            f"The column {name!r} of {path} names splits, but {some(unknown)} is none of "
            "train, val, test and predict. Correct it, or rename the column."
        )
    return [meanings[cell_text(cell)] for cell in columns.pop(name)]


def _rows_of_files(
    listing: Listing, finder: FileFinder, ids: list[str], splits: list[str | None], where: str
) -> dict[int, list[int]]:
    """The rows that mean each file. Rows that mean none are reported."""
    rows_of: dict[int, list[int]] = {}
    closest = [-1] * len(listing.splits)
    matches = [finder.find(image_id) for image_id in ids]
    # As on Kaggle, where train/ and test/ both count from 1. There an id means its own split's
    # file, even if that is missing.
    folders = ({listing.splits[file] for file in files} for files, _ in matches if len(files) > 1)
    clashing = {split for own in folders if len(own) > 1 for split in own}
    for row, (image_id, (files, closeness)) in enumerate(zip(ids, matches, strict=True)):
        wanted = splits[row] if splits[row] in clashing else "train"
        if wanted in clashing and (len(files) > 1 or not re.search(r"[/\\]", image_id)):
            files = [file for file in files if listing.splits[file] not in clashing - {wanted}]
        if len(files) > 1:
            raise DataError(
                f"{image_id!r} in {where} may mean any of "
                f"{some(listing.short_names[file] for file in files)}. "
                "Give the folder and the extension too."
            )
        for file in files:
            if closeness > closest[file]:
                closest[file], rows_of[file] = closeness, [row]
            elif closeness == closest[file]:
                rows_of[file].append(row)
    used = {row for rows in rows_of.values() for row in rows}
    example = f"Files are named like {listing.short_names[0]!r}"
    if not used:
        raise DataError(
            f"None of the ids in {where}, such as {ids[0]!r}, names an image. {example}. "
            "Check the root, and name the right column with image_column=."
        )
    missing = defaultdict(list)
    for row in sorted(set(range(len(ids))) - used):
        missing[splits[row] or "train"].append(ids[row] or f"row {row + 1}")
    for split, items in missing.items():
        remedy = f"{example}. Check the root, or remove those rows."
        listing.report.add(
            "missing", "dropped", split, items, f"in {where}, but no such file", remedy=remedy
        )
    return rows_of
