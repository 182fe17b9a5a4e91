"""Captions in a table with a row for each: CSV, JSONL, parquet or COCO's JSON. Or a DataFrame."""

import os
import re
from dataclasses import replace
from typing import Any

from datamodules.captions.columns import CAPTION_NAMES, captions_in, choose_columns, holds_text
from datamodules.captions.found import CaptionOptions, FoundCaptions
from datamodules.common.missing import cell_text
from datamodules.common.names import find_column
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.annotations import coco
from datamodules.images.listing.image_column import IMAGE_NAMES, find_image_column
from datamodules.images.listing.label_file import read_columns
from datamodules.images.listing.label_sources import LabelFrame
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.matching import FileFinder, id_text
from datamodules.images.listing.options import LabelOptions
from datamodules.images.listing.split_column import take_splits
from datamodules.images.listing.split_hints import find_group_column
from datamodules.images.listing.table_labels import account_for_columns
from datamodules.sources.files import File, absolute
from datamodules.sources.ledger import Ledger
from datamodules.targets.label_columns import Columns

_CAPTION_NUMBER = re.compile(r"(?<=\.[a-zA-Z]{3})#\d+$")  # Flickr's "a.jpg#0".
_HELD_OUT_FIRST = ("test", "val", "train", "predict")


def read_table(
    file: File | LabelFrame,
    split: str | None,
    finder: FileFinder,
    options: CaptionOptions,
    found: FoundCaptions,
) -> None:
    """Adds the file's captions, splits and groups to their images. `split` is that of the file."""
    listing, report, where = found.listing, found.listing.report, file.name
    given = options.caption_column
    label_options = LabelOptions(options.image_column, given, group_by=options.group_by)
    columns = report.ledger.open(_columns(file, finder, label_options, report.ledger))
    # A caption such as "cat" must not pass for the name of cat.jpg.
    possible = {name: _ids(cells) for name, cells in columns.items() if not _is_caption(name)}
    image_column = find_image_column(possible or columns, finder, label_options, where)
    report.ledger.note_choice("the image column", f"{image_column!r} of {where}", "image_column=")
    ids = list(map(id_text, _ids(columns.pop(image_column))))
    # Captions may speak of trains and tests.
    reserved = replace(label_options, label_column=given or [*CAPTION_NAMES])
    row_splits = take_splits(columns, reserved, report.ledger, where) or [None] * len(ids)
    splits = [own or split for own in row_splits]
    images = _find_images(ids, splits, file, finder, listing)

    if group_column := find_group_column(listing, columns, label_options, where):
        listing.groups = listing.groups or [""] * len(listing.splits)
        for image, cell in zip(images, columns.pop(group_column), strict=True):
            if image is not None:
                listing.groups[image] = cell_text(cell)
    text_names = [name for name, cells in columns.items() if holds_text(cells)]
    for name in choose_columns(columns, text_names, given, report.ledger, where):
        for row, (image, cell) in enumerate(zip(images, columns.pop(name), strict=True), 1):
            if image is not None:
                found.by_image[image] += captions_in(cell, f"Row {row} of {where}")
    account_for_columns(columns, report, where)
    for image, own in zip(images, splits, strict=True):
        if image is not None and own is not None:
            # An image that is listed for both training and evaluation must not be trained on.
            was = listing.splits[image]
            is_new = was == "train"
            listing.splits[image] = own if is_new else min(own, was, key=_HELD_OUT_FIRST.index)
    found.from_table = True


def _is_caption(name: str) -> bool:
    return find_column([name], CAPTION_NAMES) is not None


def _ids(cells: list[Any]) -> list[Any]:
    return [_CAPTION_NUMBER.sub("", cell) if isinstance(cell, str) else cell for cell in cells]


def _columns(
    table: File | LabelFrame, finder: FileFinder, options: LabelOptions, ledger: Ledger
) -> Columns:
    if isinstance(table, File) and table.format == ".json" and _is_coco(table):
        return _coco_columns(table, ledger)
    named = (*options.reserved_columns, *filter(None, [options.image_column]))
    known = (*IMAGE_NAMES, *CAPTION_NAMES, *named)
    return read_columns(table, known, lambda cell: finder.knows(_ids([cell])[0]), ledger)


def _is_coco(file: File) -> bool:
    with file.open() as stream:
        content = stream.read()
    return all(re.search(rb'"%b"\s*:\s*\[' % key, content) for key in (b"images", b"annotations"))


def _coco_columns(file: File, ledger: Ledger) -> Columns:
    """A row for each annotation, with the fields of its image."""
    lists, rows = coco.load_lists(file, ledger), []
    images: dict[str, dict[str, Any]] = {}
    for image in map(coco.plain_fields, lists["images"]):
        if not {"id", "file_name"} <= image.keys():
            raise DataError(f"In {file}, each image needs an id and a file_name. Mend it.")
        if images.setdefault(str(image["id"]), image) != image:
            raise DataError(f"{file} gives the id {image['id']} to two images. Mend it.")
    for annotation in map(coco.plain_fields, lists["annotations"]):
        image_id = str(annotation.get("image_id"))
        image = images.get(image_id, {"file_name": f"image_id {image_id}"})
        rows.append({**image, **annotation, "file_name": image["file_name"]})
    if not any("caption" in row for row in rows):
        raise DataError(f"The annotations of {file} have no 'caption'. Pass a captions_*.json.")
    if lists["categories"]:
        ledger.close(ledger.open({"categories": None}), "key", file.name)
    names = dict.fromkeys(name for row in rows for name in row if name not in ("id", "image_id"))
    # An address ends in the file's name, but only file_name says which file is meant.
    addresses = [name for name in ledger.open(names) if name.endswith("url")]
    ledger.close(addresses, "column", file.name)
    return {name: [row.get(name) for row in rows] for name in names if name not in addresses}


def _find_images(
    ids: list[str],
    splits: list[str | None],
    file: File | LabelFrame,
    finder: FileFinder,
    listing: Listing,
) -> list[int | None]:
    """The image that each row means. Rows that mean none are reported."""
    paths, folder = listing.originals.names, ""
    if isinstance(file, File):
        folder = os.path.join(absolute(file.parent), "")
    matches = {image_id: finder.find(image_id)[0] for image_id in dict.fromkeys(ids)}
    # A file among its images, such as train/metadata.jsonl, never means those of another folder.
    is_among_them = any(paths[row].startswith(folder) for rows in matches.values() for row in rows)
    images: list[int | None] = []
    for image_id, split in zip(ids, splits, strict=True):
        rows = matches[image_id]
        if is_among_them:
            rows = [row for row in rows if paths[row].startswith(folder)]
        if len(rows) > 1:
            exact = [row for row in rows if paths[row] == absolute(folder + image_id)]
            rows = exact or [row for row in rows if listing.splits[row] == split] or rows
        if len(rows) > 1:
            raise DataError(
                f"{image_id!r} in {file.name} may mean any of "
                f"{some(listing.short_names[row] for row in rows)}. "
                "Give the folder and the extension too."
            )
        images.append(rows[0] if rows else None)
    example = f"Files are named like {listing.short_names[0]!r}"
    if all(image is None for image in images):
        raise DataError(
            f"None of the ids in {file.name}, such as {ids[0]!r}, names an image. {example}. "
            "Check the root, and name the right column with image_column=."
        )
    missing: dict[str, dict[str, None]] = {}
    for row, (image_id, split, image) in enumerate(zip(ids, splits, images, strict=True), 1):
        if image is None:
            missing.setdefault(split or "train", {})[image_id or f"row {row}"] = None
    reason = f"it has a caption in {file.name}, but there is no such image"
    remedy = f"{example}. Check the root, or remove those rows."
    for split, items in missing.items():
        listing.report.add("missing", "dropped", split, list(items), reason, remedy=remedy)
    return images
