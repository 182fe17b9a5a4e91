"""Finds the labels: in tables, WebDataset samples, file names or class folders.

Folders are the classes only if nothing beside them says that the data is meant otherwise.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.common.names import (
    COLUMNS,
    MASK_ENDINGS,
    find_column,
    find_columns,
    role_of_folder,
    split_named,
)
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.labels.columns import LabelOptions, have_same_groups, select_labels
from datamodules.images.labels.folders import ClassFolders
from datamodules.images.samples.listing import Annotations, Listing, stamp_of
from datamodules.images.samples.matching import NO_IMAGE, Matcher, id_text, stem_of
from datamodules.images.samples.reading import (
    OTHER_LAYOUTS,
    ColumnOptions,
    MissingTarget,
    Reading,
    Selected,
)
from datamodules.images.samples.splits import find_lists
from datamodules.images.samples.user_tables import by_split, user_tables, without_ids
from datamodules.images.samples.webdataset import CLASS_KEY, JSON_KEY, SampleFiles
from datamodules.loading.hashing import hash_names
from datamodules.preparing.split_data import Selection
from datamodules.readers.table import TableReader, distinct_cells, from_columns, read_table
from datamodules.sources.files import File

_MASK_ENDING = re.compile(rf"[ _.-](?:{'|'.join(MASK_ENDINGS)})(?:_\d+)?\.\w+$", re.IGNORECASE)
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_ANNOTATION_SUFFIXES = (*_TABLE_SUFFIXES, ".json", ".xml", ".yaml", ".txt")
_OTHER_ROLES = ("image height", "image width", "split", "group", "fold", "caption", "time")
_FILES_TO_TRY = 20


def find_labels(
    listing: Listing, labels: Any, options: LabelOptions, columns: ColumnOptions
) -> Reading:
    """`labels` is the argument of that name."""
    samples = SampleFiles(listing)
    if labels is False:
        samples.note_unused(())
        return Reading(list, samples.paths, not_samples=samples.ignored_images)
    if pattern := options.pattern:
        return Reading(lambda: [_labels_in_names(listing, pattern)])
    if (labels := listing.root_file if labels is None else labels) is not None:
        return _with_label_files(listing, labels, options, columns)
    is_flat = not any(folder.parts for folder in listing.folders)
    if CLASS_KEY in samples.keys or (JSON_KEY in samples.keys and is_flat):
        return samples.reading({CLASS_KEY: CLASS_KEY})
    if options.columns or options.separator is not None:
        name = "label_column" if options.columns else "label_separator"
        raise DataError(f"{name} needs a label file. Pass it as labels=.")
    return _with_class_folders(listing, options)


def select(table: Annotations, columns: list[str], labels: Any, options: LabelOptions) -> Selected:
    if labels is False:
        return Selected(pa.table({}), ())
    if table.is_root and (options.pattern or not isinstance(labels, str | None)):
        raise DataError("The labels of a table or data set are a column. Name it as labels=.")
    has_label_column = table.image_column and find_column(columns, COLUMNS["label"])
    if table.is_root and labels is not None:
        options = replace(options, columns=[labels])
    elif not options.columns and not has_label_column and find_column(columns, [CLASS_KEY]):
        options = replace(options, columns=[CLASS_KEY])
    return select_labels(table, columns, options)


def _with_label_files(
    listing: Listing, labels: Any, options: LabelOptions, columns: ColumnOptions
) -> Reading:
    """A split that the label files do not cover keeps its class folders."""
    reading = user_tables(listing, labels, columns)
    if options.task == "regression":
        return reading
    splits = {split for _, split in by_split(labels, "labels")}
    folders = ClassFolders(listing, options.classes, splits)
    reading = replace(reading, folder_target=folders.target(as_values=False))
    if splits & {None, "train"}:  # Then no folder is a class that only looks like a split.
        return reading
    return replace(reading, folder_splits=folders.splits, not_samples=folders.is_outside)


def _with_class_folders(listing: Listing, options: LabelOptions) -> Reading:
    is_mask = _has_mask_ending(listing)
    if not options.confirms_classes and (masks := is_mask | _in_mask_folder(listing)).any():
        raise MissingTarget(
            f"{listing.source} holds {masks.sum():,} masks, such as "
            f"{listing.short_names[masks.argmax()]}, which need SegmentationDataModule. If the "
            'top folders really are classes, pass task="classification". Masks beside their images '
            "are then left out.",
            not_samples=masks,
        )
    folders = ClassFolders(listing, options.classes, ())
    unread = listing.unread_files(*_ANNOTATION_SUFFIXES)[:_FILES_TO_TRY]
    if unread and not folders.has_classes and not options.classes:
        example = listing.short(unread[0])
        raise MissingTarget(
            f"{listing.source} has no class folders, but it has {example!r}. If that holds the "
            f"labels, pass labels={example!r}. Boxes need DetectionDataModule, and captions "
            f"ImageCaptionDataModule. For the images alone, pass labels=False. {OTHER_LAYOUTS}"
        )
    for issue, marks, reason in (
        ("unused", folders.is_outside, "it is in none of the splits in use"),
        ("mask", is_mask, "it is the mask of another image"),
    ):
        paths = Selection(listing.images.names, np.flatnonzero(marks))
        listing.report.add(issue, "skipped", "train", paths, reason)
    tables = [] if options.confirms_classes else listing.unread_files(*_TABLE_SUFFIXES)
    tables = tables[:_FILES_TO_TRY]

    def check_other_files() -> list[Annotations]:
        """They may hold labels or splits in a form that is not read."""
        ledger = listing.report.ledger
        for path in ledger.open({listing.short(path): path for path in tables}).values():
            _refuse_other_labels(listing, folders, path)
        lists = {path for paths in find_lists(listing).values() for path in paths}
        names = ledger.open({listing.short(path): path for path in unread if path not in lists})
        ledger.close([name for name in names if "/" not in name], "file", listing.source)
        return []

    return Reading(
        check_other_files,
        not_samples=folders.is_outside | is_mask,
        choices=list(map(stamp_of, tables)),
        folder_splits=folders.splits,
        folder_target=folders.target(as_values=options.task == "regression"),
    )


def _has_mask_ending(listing: Listing) -> np.ndarray:
    """Marks the pictures such as x_mask.png beside x.png."""
    marked = {
        image: name[: ending.start()]
        for image, name in enumerate(listing.short_names)
        if (ending := _MASK_ENDING.search(name, max(len(name) - 30, 0)))
    }
    stems = set(map(stem_of, listing.short_names)) if marked else set()
    is_mask = np.zeros(len(listing), bool)
    is_mask[[image for image, stem in marked.items() if stem in stems]] = True
    return is_mask


def _in_mask_folder(listing: Listing) -> np.ndarray:
    """Marks the pictures in a folder such as masks/, unless that is a class."""
    with_masks, with_images = set(), set()
    for folder in listing.folders:
        for depth, part in enumerate(folder.parts):
            if role_of_folder(part) == "masks":
                with_masks.add((folder.root, folder.parts[:depth]))
            elif role_of_folder(part) == "images" or split_named(part):
                with_images.add((folder.root, folder.parts[:depth]))
    holds_masks = ["masks" in map(role_of_folder, folder.parts) for folder in listing.folders]
    is_mask = listing.by_folder(holds_masks, bool)
    if with_masks and with_masks.isdisjoint(with_images):
        # The images of a class have names of their own.
        names = hash_names(stem_of(name.rpartition("/")[2]) for name in listing.short_names)
        is_mask &= np.isin(names[is_mask], names[~is_mask]).mean() > 0.5
    return is_mask


def _refuse_other_labels(listing: Listing, folders: ClassFolders, path: str) -> None:
    """Folders may only hold parts of a download, whose labels are in a table."""
    name, file = listing.short(path), File(path)
    try:
        if not (column := find_column(TableReader(file, name).columns, COLUMNS["image"])):
            return
        rows = read_table(file, [column])
    except DataError:
        return  # It is no table of labels.
    is_training = listing.by_folder([split == "train" for split in folders.splits], bool)
    is_training &= ~folders.is_outside
    names, indices = distinct_cells(rows[column], id_text)
    images = Matcher(listing, is_training).find(names, file.parent.path).images[indices]
    rows, images = rows.filter(images != NO_IMAGE), images[images != NO_IMAGE]
    if 2 * len(np.unique(images)) <= is_training.sum():
        return
    labels = pa.array(folders.labels, pa.string()).take(listing.folder_of[images])
    no_labels = find_columns(rows.column_names, [n for role in _OTHER_ROLES for n in COLUMNS[role]])
    others = [one for one in without_ids(rows.column_names) if one not in no_labels]
    if others and not any(have_same_groups(rows[one], labels) for one in others):
        raise MissingTarget(
            f"{name} describes the images, but none of its columns {some(others, 20)} agrees with "
            f"their folders, such as {labels[0].as_py()!r}. If it holds the labels, pass "
            f'labels={name!r} and label_column=, and for values task="regression". If the folders '
            f"are the classes, pass ignore={[name]}."
        )


def check_pattern(text: Any) -> None:
    try:
        pattern = re.compile(text)
    except (re.error, TypeError):
        pattern = None
    if pattern is None or not (pattern.groupindex or pattern.groups == 1):
        raise DataError(
            f"label_pattern={text!r} must be a regular expression with one pair of brackets around "
            r"the label, as in r'^(\w+)_\d+', or with named groups such as (?P<age>...)."
        )


def _labels_in_names(listing: Listing, expression: str) -> Annotations:
    """A column for each group of the pattern, from the file names or else from their paths."""
    pattern, paths = re.compile(expression), listing.short_names
    groups: dict[str, int] = dict(pattern.groupindex) or {"label": 1}
    for names in ((path.rpartition("/")[2] for path in paths), paths):
        matches = enumerate(map(pattern.search, names))
        if found := {image: match for image, match in matches if match}:
            columns = {name: [one[at] for one in found.values()] for name, at in groups.items()}
            images = np.array(list(found), np.int32)
            return Annotations(from_columns(columns), "label_pattern", images)
    raise DataError(f"label_pattern={expression!r} fits none of the names, such as {paths[0]!r}.")
