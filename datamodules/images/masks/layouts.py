"""Works out where a set keeps its masks and in which form, and lists it."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.cache import Cache
from datamodules.common.names import find_column, require_column
from datamodules.errors import DataError, MissingFileError
from datamodules.images.annotations import opening, table
from datamodules.images.annotations.options import AnnotationOptions
from datamodules.images.listing import hub, locate
from datamodules.images.listing.image_column import IMAGE_NAMES
from datamodules.images.listing.options import LabelOptions
from datamodules.images.listing.other_columns import is_named_for_masks
from datamodules.images.listing.other_layouts import start_and_end
from datamodules.images.masks import picture_layout, run_length_tables
from datamodules.images.masks.drawn import DrawnMasks
from datamodules.images.masks.folders import Folders
from datamodules.images.masks.originals import MaskListing
from datamodules.images.masks.pictures import MaskPictures
from datamodules.images.masks.run_length_tables import RunOrder
from datamodules.preparing.report import Report
from datamodules.sources.files import File

_FORMATS_OF_SHAPES = ("coco", "yolo", "labelme")
_COCO_SHAPE = re.compile(r'"segmentation"\s*:\s*(?:\{|\[[\s\[]*\d)')
_FILES_TO_OPEN = 20
_WHERE = "the data set"


@dataclass(frozen=True)
class MaskOptions:
    """The arguments that say how the masks are read, with None for "recognise it"."""

    masks: str | Mapping[str, str] | None
    columns: LabelOptions
    run_order: RunOrder | None
    class_names: Sequence[str] | None = None

    def refuse_table_options(self, allowed: str = "") -> None:
        given = {"run_order": self.run_order, **vars(self.columns)}
        for name in ("image_column", "label_column", "run_order"):
            if given[name] is not None and name != allowed:
                raise DataError(f"{name} is for masks in a table of run lengths. Leave it out.")


def list_masks(
    places: Mapping[str, Any], options: MaskOptions, cache: Cache, ignore: Collection[str]
) -> MaskListing:
    report = Report(ignore=ignore)
    if (tables := locate.data_set_tables(places, cache, report)) is not None:
        return _list_columns(tables, options, report)
    folders = Folders(places, cache.root, report)
    pictures, given = picture_layout.usual_masks(folders), options.masks
    if given is None:
        return _recognise(folders, pictures, options, cache)
    if isinstance(given, str) and not _names_annotations(folders, given):
        options.refuse_table_options()
        named = picture_layout.named_masks(folders, given)
        # The images themselves may lie in a folder whose name speaks of masks.
        leaves_images = len(named | pictures) < len(folders.pictures)
        return picture_layout.list_pairs(folders, named, pictures if leaves_images else ())
    folders.skip("unused", pictures, "a mask of another kind; see masks=")
    images = [path for path in folders.pictures if path not in pictures]
    if isinstance(given, str) and given.lower().endswith(run_length_tables.SUFFIXES):
        if (file := folders.named(given)) is None:
            raise MissingFileError(f"masks={given!r} is not in {folders.root} or {os.getcwd()}.")
        return _list_tables(folders, images, [file], options, cache)
    return _list_shapes(folders, images, given, options, cache)


def _names_annotations(folders: Folders, given: str) -> bool:
    """Whether `masks=` is a format, a file, or a folder of such files."""
    if (place := folders.named(given)) is None:
        suffixes = (".json", ".yaml", *run_length_tables.SUFFIXES)
        return given in _FORMATS_OF_SHAPES or given.lower().endswith(suffixes)
    prefix = os.path.join(place, "")
    has_pictures = any(path.startswith(prefix) for path in folders.pictures)
    has_others = any(path.startswith(prefix) for path in folders.others)
    return not File(place).is_folder() or (has_others and not has_pictures)


def _recognise(
    folders: Folders, pictures: set[str], options: MaskOptions, cache: Cache
) -> MaskListing:
    tables = list(filter(run_length_tables.holds_run_lengths, folders.others))
    jsons = [path for path in folders.others if path.lower().endswith(".json")]
    cocos = [
        path for path in jsons[:_FILES_TO_OPEN] if _COCO_SHAPE.search(start_and_end(File(path)))
    ]
    found = [own[0] for own in (sorted(pictures), tables, cocos) if own]
    if len(found) > 1:
        raise DataError(
            f"{folders.root} has masks in several forms, such as {folders.examples(found)}. Pass "
            "the folder, the suffix or the file of one as masks=."
        )
    images = list(folders.pictures)
    if pictures:
        options.refuse_table_options()
        return picture_layout.list_pairs(folders, pictures)
    if tables:
        folders.report.ledger.note_choice("the masks", folders.examples(tables), "masks=")
        return _list_tables(folders, images, tables, options, cache)
    return _list_shapes(folders, images, "coco" if cocos else None, options, cache)


def _list_tables(
    folders: Folders, images: list[str], files: list[str], options: MaskOptions, cache: Cache
) -> MaskListing:
    listing = folders.listing(folders.splits_of(images), files)
    return run_length_tables.list_run_lengths(
        listing, files, options.columns, options.run_order, cache
    )


def _list_shapes(
    folders: Folders, images: list[str], given: Any, options: MaskOptions, cache: Cache
) -> MaskListing:
    listing = folders.listing(folders.splits_of(images))
    reading = AnnotationOptions(shapes=True, argument="masks", classes=options.class_names)
    if (layout := opening.find_layout(listing, given, reading)) is None:
        return MaskListing(listing, None)
    options.refuse_table_options()
    annotations = opening.open_annotations(listing, layout, reading, cache)
    states = annotations.images["state"]
    if empty := np.count_nonzero(states == table.ASSUMED_EMPTY):
        listing.report.note(f"{empty:,} images have no annotation file, and are all background.")
    unlisted = np.flatnonzero(states == table.UNLISTED).tolist()
    reasons = dict.fromkeys(unlisted, "it is in no list of a split")
    return MaskListing(listing, DrawnMasks(annotations), {}, reasons, bool(unlisted))


def _list_columns(
    tables: Sequence[hub.SplitTable], options: MaskOptions, report: Report
) -> MaskListing:
    options.refuse_table_options(allowed="image_column")
    main = min(tables, key=lambda own: own.split != "train").dataset
    column = _mask_column(report.ledger.open(main.features), options, report)
    listing = hub.list_rows(tables, options.columns, False, report, [column] if column else [])
    if column is None:
        return MaskListing(listing, None)
    has_mask = np.concatenate([_are_filled(own.dataset, column) for own in tables])
    with_column = [own for own in tables if column in own.dataset.features]
    has_column = np.repeat([own in with_column for own in tables], [len(t.dataset) for t in tables])
    places = np.where(has_mask, np.cumsum(has_column) - 1, -1)
    return MaskListing(listing, MaskPictures(hub.encoded_images(with_column, column), places))


def _mask_column(features: dict[str, Any], options: MaskOptions, report: Report) -> str | None:
    pictures = [name for name, feature in features.items() if _holds_pictures(feature)]
    if options.masks is not None:
        column = require_column(features, str(options.masks), "masks", _WHERE)
        if column not in pictures and getattr(features[column], "dtype", None) != "string":
            raise DataError(f"masks={column!r} must be a column of images or of their paths.")
        return column
    image_column = find_column(pictures, [options.columns.image_column or "", *IMAGE_NAMES])
    others = [name for name in pictures if name != image_column]
    possible = list(filter(is_named_for_masks, others)) or (others if image_column else [])
    if not possible:
        return None
    return report.ledger.choose("the column of masks", possible, "masks=", _WHERE)


def _holds_pictures(feature: Any) -> bool:
    is_struct = isinstance(feature, Mapping) and {"bytes", "path"} <= feature.keys()
    return is_struct or getattr(feature, "dtype", None) in ("PIL.Image.Image", "binary")


def _are_filled(dataset: Any, column: str) -> np.ndarray:
    if column not in dataset.features:
        return np.zeros(len(dataset), bool)
    batches = dataset.with_format("arrow").select_columns([column]).iter(1000)
    return np.concatenate([np.zeros(0, bool), *(rows[column].is_valid() for rows in batches)])
