"""Gives listed files the labels, groups and splits of a label file's rows."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from datamodules.common.missing import cell_text
from datamodules.common.names import find_column
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.listing.image_column import IMAGE_NAMES, find_image_column, is_row_index
from datamodules.images.listing.label_file import read_columns
from datamodules.images.listing.label_sources import LabelFrame, LabelSource, NamePattern
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.matching import FileFinder, id_text
from datamodules.images.listing.options import LabelOptions
from datamodules.images.listing.other_columns import refuse_boxes_and_masks
from datamodules.images.listing.split_column import take_splits
from datamodules.images.listing.split_hints import take_split_hints
from datamodules.images.listing.table_labels import (
    account_for_columns,
    further_columns,
    numeric_labels,
    pick_label_columns,
)
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger
from datamodules.targets.classes import Label
from datamodules.targets.label_columns import LABEL_NAMES, PLAIN_LABEL_NAMES, Columns, read_labels
from datamodules.targets.spelling import respelt, usual_spellings
from datamodules.targets.values import Values


@dataclass
class _Rows:
    """The rows of all label files as one table, so that their labels are read in one way.

    Attributes:
        ids: What each row calls its image.
        splits: The split that a row's file or its split column gives it.
        columns: All other columns.
    """

    ids: list[str] = field(default_factory=list)
    splits: list[str | None] = field(default_factory=list)
    columns: Columns = field(default_factory=dict)

    def extend(self, other: "_Rows") -> None:
        """A column that only one side has is empty on the other, unless both are the labels."""
        new = [name for name in other.columns if not find_column(self.columns, [name])]
        old = [name for name in self.columns if not find_column(other.columns, [name])]
        if len(self.columns) == len(other.columns) == 1:
            renamed = dict(zip(new, old, strict=True))
        else:
            renamed = {find_column(new, LABEL_NAMES) or "": find_column(old, LABEL_NAMES) or ""}
        for name, cells in other.columns.items():
            name = renamed.get(name) or find_column(self.columns, [name]) or name
            self.columns.setdefault(name, [None] * len(self.ids)).extend(cells)
        self.ids += other.ids
        self.splits += other.splits
        for cells in self.columns.values():
            cells += [None] * (len(self.ids) - len(cells))


def join_labels(
    listing: Listing, sources: Mapping[str | None, LabelSource], options: LabelOptions
) -> None:
    """Fills in `listing` from label files, each for one split or, under None, for any.

    A split in which no row names an image keeps the labels of its class folders.
    """
    report, where = listing.report, " and ".join(dict.fromkeys(s.name for s in sources.values()))
    rows, rows_of_file = _read_rows(listing, sources, options, where)
    listing.table_rows = np.full(len(listing.splits), -1)
    listing.table_rows[list(rows_of_file)] = [own[0] for own in rows_of_file.values()]
    listing.labels_select = True
    listing.why_unlabelled = f"no row of {where} gives it a label"
    if options.label_pattern is not None:
        listing.why_unlabelled = "its name does not fit label_pattern"

    all_columns, first_rows = dict(rows.columns), listing.table_rows

    def cells_of(column: str) -> list[Any]:
        return [all_columns[column][at] if at >= 0 else None for at in first_rows.tolist()]

    further = further_columns(rows.columns, options, where)
    listing.cells = {name: cells_of(column) for name, column in further.items()}
    for column in set(further.values()):
        other_uses = [*PLAIN_LABEL_NAMES, *options.label_columns, *filter(None, [options.group_by])]
        if not find_column([column], other_uses):
            del rows.columns[column]
    group_column = find_column(rows.columns, filter(None, [options.group_by]))
    if group_column:
        listing.groups = list(map(cell_text, cells_of(group_column)))
        if options.label_column is None and len(rows.columns) > 1:
            del rows.columns[group_column]

    # Only rows that name an image have a say, not a row of totals or units.
    used = [row for own_rows in rows_of_file.values() for row in own_rows]
    columns = {name: [cells[row] for row in used] for name, cells in rows.columns.items()}
    if further and not columns and options.label_column is None:
        # The table only adds to the labels that the folders give.
        listing.labels_select, listing.why_unlabelled = False, "it lies beside the class folders"
        take_split_hints(listing, all_columns, cells_of, options, where)
        return
    chosen = {name: columns.pop(name) for name in pick_label_columns(columns, options, where)}
    others = [name for name in all_columns if name not in chosen]
    hints = take_split_hints(listing, others, cells_of, options, where)
    for column in (group_column or "", *further.values(), *hints):
        columns.pop(column, None)
    account_for_columns(columns, report, where)
    if values := numeric_labels(chosen, [rows.ids[row] for row in used], options, report, where):
        _join_values(listing, values, rows_of_file, where)
    else:
        _join_classes(listing, chosen, rows_of_file, options, where)


def _read_rows(
    listing: Listing, sources: Mapping[str | None, LabelSource], options: LabelOptions, where: str
) -> tuple[_Rows, dict[int, list[int]]]:
    """All rows, and those that mean each file. It moves files to the splits that rows name."""
    ledger = listing.report.ledger
    if isinstance(pattern := sources.get(None), NamePattern):
        files, columns = pattern.match(listing.short_names)
        names = [listing.short_names[file] for file in files]
        rows = _Rows(names, [None] * len(files), ledger.open(columns))
        return rows, {file: [row] for row, file in enumerate(files)}
    finder, rows = _finder(listing, sources), _Rows()
    for split in sorted(sources, key=lambda split: split != "train"):
        table = cast(File | LabelFrame, sources[split])
        rows.extend(_read_file(table, split, finder, options, ledger))
    rows_of_file = _rows_of_files(listing, finder, rows.ids, rows.splits, where)
    for file, own_rows in rows_of_file.items():
        if named := [split for row in own_rows if (split := rows.splits[row])]:
            # An image that is listed for both training and evaluation must not be trained on.
            listing.splits[file] = min(named, key=("test", "val", "train", "predict").index)
    return rows, rows_of_file


def _join_values(
    listing: Listing, values: Values, rows_of_file: dict[int, list[int]], where: str
) -> None:
    """`values` has the rows of one file after those of another."""
    files = np.repeat(list(rows_of_file), list(map(len, rows_of_file.values())))
    table = np.full((len(listing.splits), len(values.names)), np.nan, np.float32)
    is_whole = ~np.isnan(values.table).any(1)
    table[files] = values.table
    table[files[is_whole]] = values.table[is_whole]  # Such a row outweighs one with a gap.
    for file in files[is_whole & (table[files] != values.table).any(1)].tolist():
        listing.disputed[file] = f"{where} gives it different values in several rows"
    listing.values, listing.labels = replace(values, table=table), [None] * len(table)


def _join_classes(
    listing: Listing,
    chosen: Columns,
    rows_of_file: dict[int, list[int]],
    options: LabelOptions,
    where: str,
) -> None:
    """`chosen` has the rows of one file after those of another."""
    report, used = listing.report, [row for own_rows in rows_of_file.values() for row in own_rows]
    labels = read_labels(chosen, options.label_separator, where)
    if not any(labels.values):
        raise DataError(f"The labels in {labels.description} are all empty. See label_column.")
    report.ledger.note_choice("the labels", labels.description, "label_column=")

    folder_classes = _keep_folder_labels(listing, {listing.splits[file] for file in rows_of_file})
    spellings = usual_spellings(labels.values, labels.classes or options.classes or folder_classes)
    if spellings:
        report.note(
            f"The labels {some(spellings)} were read as {some(spellings.values())}. "
            "To keep them apart, list them all in classes=."
        )
    label_of_row = dict(zip(used, respelt(labels.values, spellings), strict=True))
    listing.declared_classes = folder_classes or labels.classes
    for file, own_rows in rows_of_file.items():
        given = {label_of_row[row] for row in own_rows} - {None}
        listing.labels[file] = _merged(given)
        if given and listing.labels[file] is None:
            listing.disputed[file] = f"{where} labels it {some(sorted(map(str, given)))}"
    _unlabel_blank_test_rows(listing, rows_of_file, chosen)
    _drop_foreign_folder_labels(listing, rows_of_file)


def _finder(listing: Listing, files: Mapping[str | None, LabelSource]) -> FileFinder:
    """If each file is for a held-out split with its own folder, no id means a training image."""
    has_own_folders = "train" not in files and set(files) <= set(listing.splits)
    among = (row for row, own in enumerate(listing.splits) if own in files or not has_own_folders)
    depths = [name.count("/") + 1 for name in listing.short_names]
    return FileFinder(listing.originals.names, depths, among)


def _read_file(
    file: File | LabelFrame,
    split: str | None,
    finder: FileFinder,
    options: LabelOptions,
    ledger: Ledger,
) -> _Rows:
    named = (*options.reserved_columns, *filter(None, [options.image_column]))
    known = (*IMAGE_NAMES, *LABEL_NAMES, *named)
    columns = ledger.open(read_columns(file, known, finder.knows, ledger))
    is_sure = options.confirms_classes
    if not is_sure and options.label_column is None:  # Before a mask can pass for the image.
        refuse_boxes_and_masks(columns, file.name)
    image_column = find_image_column(columns, finder, options, file.name)
    ledger.note_choice("the image column", f"{image_column!r} of {file.name}", "image_column=")
    ids = list(map(id_text, columns.pop(image_column)))
    if not is_sure and len(set(ids)) < len(ids):  # A named column does not make objects classes.
        refuse_boxes_and_masks(columns, file.name)

    for name in [name for name in columns if is_row_index(name, columns[name])]:
        if not find_column([name], named):
            ledger.close([name], "column", file.name)
            del columns[name]
    # The file for the training split may itself hold some rows out.
    own = take_splits(columns, options, ledger, file.name) if split in (None, "train") else None
    splits = [named_split or split for named_split in own] if own else [split] * len(ids)
    return _Rows(ids, splits, columns)


def _keep_folder_labels(listing: Listing, splits_with_rows: set[str]) -> list[str]:
    """Forgets the folder names in splits that have rows. Returns the training folders' classes."""
    pairs = zip(listing.labels, listing.splits, strict=True)
    listing.labels = [None if split in splits_with_rows else label for label, split in pairs]
    return sorted(listing.classes_in("train"))


def _drop_foreign_folder_labels(listing: Listing, rows_of_file: dict[int, list[int]]) -> None:
    """Beside a label file, test folders such as "batch1" are classes only if training has one."""
    classes = listing.classes_in("train")
    for split in {"val", "test"} - {listing.splits[file] for file in rows_of_file}:
        if classes.isdisjoint(listing.classes_in(split)):
            for row in listing.rows_of(split):
                listing.labels[row] = None


def _unlabel_blank_test_rows(
    listing: Listing, rows_of_file: dict[int, list[int]], label_cells: Columns
) -> None:
    """Blank cells mean "none of the classes", unless a whole test set has nothing else."""
    files = [file for file, own_rows in rows_of_file.items() for _ in own_rows]
    tested = [at for at, file in enumerate(files) if listing.splits[file] == "test"]
    if not any(cell_text(cells[at]) for cells in label_cells.values() for at in tested):
        for at in tested:
            listing.labels[files[at]] = None


def _merged(labels: set[Label]) -> Label:
    """Several rows for one image add up their tags, but must agree on a class."""
    if len(labels) == 1:
        return next(iter(labels))
    tags = [label for label in labels if isinstance(label, tuple)]
    return tuple(sorted({tag for label in tags for tag in label})) if tags else None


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
