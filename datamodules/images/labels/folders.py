"""Reads classes, and the splits that they lie in, from the names of folders and files."""

import os
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.common.names import (
    COLUMNS,
    MASK_ENDINGS,
    find_column,
    find_columns,
    role_of_folder,
    split_named,
    splits_of_siblings,
)
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.labels.columns import have_same_groups
from datamodules.images.samples.listing import Annotations, Folder, Listing
from datamodules.images.samples.matching import NO_IMAGE, Matcher, id_text, stem_of
from datamodules.images.samples.reading import OTHER_LAYOUTS, MissingTarget
from datamodules.images.samples.splits import find_lists
from datamodules.images.samples.user_tables import without_ids
from datamodules.loading.hashing import hash_names
from datamodules.readers.table import TableReader, distinct_cells, from_columns, read_table
from datamodules.sources.files import File

_MASK_ENDING = re.compile(rf"[ _.-](?:{'|'.join(MASK_ENDINGS)})(?:_\d+)?\.\w+$", re.IGNORECASE)
_ANNOTATION_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xml", ".yaml", ".txt")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_FILES_TO_TRY = 20

Parts = tuple[str, ...]


def class_folders(
    listing: Listing, classes: Collection[str], labelled_splits: Collection[str | None] = ()
) -> tuple[Annotations, np.ndarray]:
    """Each image's class and split by its folders, and marks for the images outside all splits.

    Args:
        classes: These are classes, even if they are named like splits.
        labelled_splits: The splits that have a label file.
    """
    splits: list[str | None] = []
    below: list[Parts] = []
    for root, prefix in enumerate(listing.roots):
        own = [folder for folder in listing.folders if folder.root == root]
        places = _splits_and_paths(prefix, own, classes, labelled_splits) if own else []
        splits += [split for split, _ in places]
        below += [parts for _, parts in places]
    labels = _class_names(splits, below, classes)
    rows = pa.table({"label": _by_image(labels, listing), "split": _by_image(splits, listing)})
    images = np.arange(len(listing), dtype=np.int32)
    is_outside = listing.by_folder([split is None for split in splits], bool)
    return Annotations(rows, "the folders", images, is_fallback=True), is_outside


def _by_image(of_folders: Sequence[str | None], listing: Listing) -> pa.Array:
    return pa.array(of_folders, pa.string()).dictionary_encode().take(listing.folder_of)


def _splits_and_paths(
    root: str, folders: list[Folder], classes: Collection[str], labelled: Collection[str | None]
) -> list[tuple[str | None, Parts]]:
    """Each folder's split, or None if it lies outside all, and its path below that of the split."""
    if folders[0].given != "train" or any(folder.shard_split for folder in folders):
        return [(folder.shard_split or folder.given, folder.parts) for folder in folders]
    wrapper = _wrapper_of_splits([folder.parts for folder in folders], classes)
    paths = [folder.parts[len(wrapper) :] for folder in folders]
    split_of = _split_folders(os.path.join(root, *wrapper), paths, classes, labelled)
    if not split_of:
        return [("train", folder.parts) for folder in folders]
    others = "train" if labelled and "train" not in split_of.values() else None
    return [
        (split_of[path[0]], path[1:]) if path and path[0] in split_of else (others, path)
        for path in paths
    ]


def _wrapper_of_splits(paths: list[Parts], classes: Collection[str]) -> Parts:
    """Such as pets/, when that is all an archive holds, and train/ and test/ lie inside it."""
    wrapper = tuple(os.path.commonprefix(paths))  # noqa: RUF071
    if any(split_named(part) or part in classes for part in wrapper):
        return ()
    inner = _named_splits([path[len(wrapper)] for path in paths if len(path) > len(wrapper)])
    return wrapper if len(set(inner.values())) > 1 else ()


def _named_splits(siblings: list[str]) -> dict[str, str]:
    whole = {name: split for name in siblings if (split := split_named(name))}
    return splits_of_siblings(siblings) | whole


def _split_folders(
    root: str, paths: list[Parts], classes: Collection[str], labelled: Collection[str | None]
) -> dict[str, str]:
    """The split of each top folder that is one. "train" beside "car" and "plane" is a class."""
    tops = list(dict.fromkeys(path[0] for path in paths if path))
    named = _named_splits([top for top in tops if top not in classes])
    others, splits = [top for top in tops if top not in named], set(named.values())
    has_label_file = None in labelled or "train" in labelled
    if not others or has_label_file or ("train" in splits and len(splits) > 1):
        return named
    if not splits.isdisjoint(labelled):
        return {top: split for top, split in named.items() if split != "train"}
    for top, split in named.items():
        if split == "train" and (top,) in paths:
            continue
        if f"in{top.lower()}" in map(str.lower, others):  # "valid" and "invalid" are classes.
            continue
        argument = "root" if split == "train" else split
        raise DataError(
            f"In {root}, {top!r} may be the {split} split or a class beside {some(others)}. Pass "
            f"{argument}={os.path.join(root, top)!r}, or if it is a class, list them all in "
            "classes=."
        )
    return {}


def _class_names(
    splits: list[str | None], paths: list[Parts], known: Collection[str]
) -> list[str | None]:
    """Each path's first folder, inside any lone folder that an archive wrapped the classes in."""
    labels: list[str | None] = [None] * len(paths)
    classes = set(known)
    for split in ("train", "val", "test"):
        own = [index for index, one in enumerate(splits) if one == split]
        inner = [paths[index] for index in own]
        wrapper = os.path.commonprefix(inner)  # noqa: RUF071
        depth = next((n for n, part in enumerate(wrapper) if part in classes), len(wrapper))
        if not all(len(path) > depth for path in inner):
            depth = 0
        for index, path in zip(own, inner, strict=True):
            only_holds_images = path and split != "train" and _is_no_class(path[depth], classes)
            labels[index] = path[depth] if path and not only_holds_images else None
        classes.update(filter(None, (labels[index] for index in own)))
    return labels


def _is_no_class(name: str, classes: Collection[str]) -> bool:
    return name not in classes and role_of_folder(name) == "images"


def find_masks(listing: Listing) -> tuple[np.ndarray, np.ndarray]:
    """Marks the pictures in masks/ beside images/, and those such as x_mask.png beside x.png."""

    def beside(folder: Folder, depth: int) -> tuple[int, Parts]:
        return folder.root, folder.parts[:depth]

    with_images = {
        beside(folder, depth)
        for folder in listing.folders
        for depth, part in enumerate(folder.parts)
        if role_of_folder(part) == "images" or split_named(part)
    }
    depths = [
        next((n for n, part in enumerate(folder.parts) if role_of_folder(part) == "masks"), None)
        for folder in listing.folders
    ]
    in_mask_folder = listing.by_folder([depth is not None for depth in depths], bool)
    pairs = zip(listing.folders, depths, strict=True)
    is_beside_images = any(
        n is not None and beside(folder, n) in with_images for folder, n in pairs
    )
    if in_mask_folder.any() and not is_beside_images:
        # A class may well be called "masks", but then its images have names of their own.
        names = hash_names(stem_of(name.rpartition("/")[2]) for name in listing.short_names)
        in_mask_folder &= np.isin(names[in_mask_folder], names[~in_mask_folder]).mean() > 0.5
    marked = {
        image: name[: ending.start()]
        for image, name in enumerate(listing.short_names)
        if (ending := _MASK_ENDING.search(name, max(len(name) - 30, 0)))
    }
    stems = set(map(stem_of, listing.short_names)) if marked else set()
    has_ending = np.zeros(len(listing), bool)
    has_ending[[image for image, stem in marked.items() if stem in stems]] = True
    return in_mask_folder, has_ending


def refuse_masks(listing: Listing, is_mask: np.ndarray) -> None:
    if is_mask.any():
        raise MissingTarget(
            f"{listing.source} holds {is_mask.sum():,} masks, such as "
            f"{listing.short_names[is_mask.argmax()]}, which need SegmentationDataModule. If the "
            'top folders really are classes, pass task="classification". Masks beside their images '
            "are then left out.",
            not_samples=is_mask,
        )


def has_classes(folders: Annotations) -> bool:
    """A folder such as images/ only holds the images."""
    names = folders.rows["label"].chunk(0).dictionary.to_pylist()
    return len(names) > 1 and not any(_is_no_class(name, ()) for name in names)


def refuse_unread_annotations(listing: Listing) -> None:
    """Without class folders, a file of annotations must not be overlooked."""
    for example in map(listing.short, listing.unread_files(*_ANNOTATION_SUFFIXES)[:1]):
        raise MissingTarget(
            f"{listing.source} has no class folders, but it has {example!r}. If that holds the "
            f"labels, pass labels={example!r}. Boxes need DetectionDataModule, and captions "
            f"ImageCaptionDataModule. For the images alone, pass labels=False. {OTHER_LAYOUTS}"
        )


def tables_beside(listing: Listing) -> list[str]:
    """The tables that nobody passed and that `ignore` does not name."""
    paths = listing.unread_files(*_TABLE_SUFFIXES)[:_FILES_TO_TRY]
    return list(listing.report.ledger.open({listing.short(path): path for path in paths}).values())


def refuse_rival_table(listing: Listing, folders: Annotations, path: str) -> None:
    """Folders may only hold parts of a download, whose labels are in a table."""
    name, labels = listing.short(path), folders.rows["label"]
    is_training = np.asarray(pc.equal(folders.rows["split"], "train").fill_null(False))
    try:
        if not (column := find_column(TableReader(File(path), name).columns, COLUMNS["image"])):
            return
        rows = read_table(File(path), [column])
    except DataError:
        return  # It is no table of labels.
    names, indices = distinct_cells(rows[column], id_text)
    images = Matcher(listing, is_training).find(names, File(path).parent.path).images[indices]
    rows, images = rows.filter(images != NO_IMAGE), images[images != NO_IMAGE]
    if 2 * len(np.unique(images)) <= is_training.sum():
        return
    others = [one for one in without_ids(rows.column_names) if one not in _no_labels(rows)]
    if others and not any(have_same_groups(rows[one], labels.take(images)) for one in others):
        raise MissingTarget(
            f"{name} describes the images, but none of its columns {some(others, 20)} agrees with "
            f"their folders, such as {labels[images[0]].as_py()!r}. If it holds the labels, pass "
            f'labels={name!r} and label_column=, and for values task="regression". If the folders '
            f"are the classes, pass ignore={[name]}."
        )


def _no_labels(rows: pa.Table) -> list[str]:
    roles = ("image height", "image width", "split", "group", "fold", "caption", "time")
    return find_columns(rows.column_names, [name for role in roles for name in COLUMNS[role]])


def note_unread_files(listing: Listing) -> None:
    """A file beside the class folders may hold splits or labels in a form that is not read."""
    lists = {path for paths in find_lists(listing).values() for path in paths}
    for path in listing.unread_files(*_ANNOTATION_SUFFIXES)[:_FILES_TO_TRY]:
        name = listing.short(path)
        if "/" not in name and path not in lists and listing.report.ledger.open({name: path}):
            listing.report.ledger.close([name], "file", listing.source)


def check_pattern(text: Any) -> re.Pattern[str]:
    example = r"An example: r'^(\w+)_\d+'."
    try:
        pattern = re.compile(text)
    except (re.error, TypeError) as error:
        raise DataError(
            f"label_pattern={text!r} is no regular expression ({error}). {example}"
        ) from None
    if not pattern.groupindex and pattern.groups != 1:
        raise DataError(
            f"label_pattern={text!r} needs one pair of brackets around the label, or named "
            f"groups such as (?P<age>...). {example}"
        )
    return pattern


def labels_in_names(listing: Listing, pattern: re.Pattern[str]) -> Annotations:
    """A column for each group of the pattern, from the file names or else from their paths."""
    groups: dict[str, int] = dict(pattern.groupindex) or {"label": 1}
    paths = listing.short_names
    for names in ((path.rpartition("/")[2] for path in paths), paths):
        matches = enumerate(map(pattern.search, names))
        if found := {image: match for image, match in matches if match}:
            columns = {name: [one[at] for one in found.values()] for name, at in groups.items()}
            return Annotations(
                from_columns(columns), "label_pattern", np.array(list(found), np.int32)
            )
    raise DataError(
        f"label_pattern={pattern.pattern!r} fits none of the names, such as {paths[0]!r}."
    )
