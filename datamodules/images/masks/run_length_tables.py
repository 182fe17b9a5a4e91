"""Masks in a table, as Kaggle gives them: pairs of a first pixel, counted from 1, and a length."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from datamodules.cache import Cache, Draft
from datamodules.common.missing import cell_text
from datamodules.common.names import column_key, find_column, require_column
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.formats import Unreadable
from datamodules.images.listing.image_column import IMAGE_NAMES, find_image_column
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.matching import FileFinder
from datamodules.images.listing.options import LabelOptions
from datamodules.images.listing.split_column import take_splits
from datamodules.images.listing.split_hints import find_group_column
from datamodules.images.listing.table_labels import account_for_columns
from datamodules.images.masks.drawn import overlaid, with_background
from datamodules.images.masks.originals import FOREGROUND, NO_MASK, MaskListing, RawMask
from datamodules.images.masks.rotation import LEAST_EXPLAINED_SHARE, explained_share
from datamodules.images.storage.decode import decode
from datamodules.loading.hashing import hash_names
from datamodules.readers.delimited import open_delimited
from datamodules.sources.files import unless_unreadable
from datamodules.sources.splits import split_mentioned
from datamodules.targets.classes import in_numeric_order
from datamodules.targets.label_columns import LABEL_NAMES, Columns

RunOrder = Literal["columns", "rows"]

SUFFIXES = (".csv", ".tsv", ".csv.gz")
_RUNS_COLUMN = re.compile(r"mask|segment|rle|encod|runlength|annotation|^runs$|^pixels$")
_RUNS = re.compile(r"\s*\d+\s+\d+(?:\s+\d+\s+\d+)*\s*")
_NO_RUNS = ("-1", "0", "0 0", "1 0")
_KNOWN_COLUMNS = (*IMAGE_NAMES, "EncodedPixels", "rle", "rle_mask", "segmentation")
_CLASS_COLUMNS = ("class_id", "category_id", "class_name", *LABEL_NAMES)
_NAME_AND_CLASS = re.compile(r"(.+\.(?:jpe?g|png|tiff?|bmp))_(.+)", re.IGNORECASE)
_ROWS_TO_TRY, _MASKS_TO_TRY = 2000, 12
_CLEARLY_MORE = 1.5


class _Object(NamedTuple):
    file: str
    line: int
    label: str
    runs: str
    first_pixel: int


@dataclass
class RunLengthMasks:
    """`objects` has an entry for each row that has a mask."""

    objects: dict[int, list[_Object]]
    categories: Sequence[str] | None
    order: RunOrder
    versions: np.ndarray

    def name(self, row: int) -> str:
        return self.objects[row][0].file if self.objects[row] else "its empty mask"

    def read(self, row: int, image_shape: tuple[int, int]) -> RawMask:
        names = self.categories or ()
        filled = (own for own in self.objects[row] if own.runs)
        drawn = ((names.index(own.label), _decode(own, image_shape, self.order)) for own in filled)
        return RawMask(overlaid(drawn, image_shape))


def _decode(found: _Object, shape: tuple[int, int], order: RunOrder) -> np.ndarray:
    size, numbers = shape[0] * shape[1], found.runs.split()
    if len(numbers) % 2 or not all(map(str.isdecimal, numbers)) or max(map(len, numbers)) > 12:
        raise Unreadable(f"line {found.line}: its runs are not pairs of whole numbers")
    starts, lengths = np.array(numbers, np.int64).reshape(-1, 2).T
    starts -= found.first_pixel
    if starts.min() < 0 or (starts + lengths).max() > size:
        raise Unreadable(f"line {found.line}: its runs go past the image's {size:,} pixels")
    changes = np.zeros(size + 1, np.int32)
    np.add.at(changes, starts, 1)
    np.add.at(changes, starts + lengths, -1)
    pixels = np.cumsum(changes[:-1], dtype=np.int32) > 0
    return pixels.reshape(shape, order="F" if order == "columns" else "C")


def holds_run_lengths(path: str) -> bool:
    if not path.lower().endswith(SUFFIXES) or "submission" in os.path.basename(path).lower():
        return False
    with unless_unreadable():
        table = open_delimited(path, _KNOWN_COLUMNS)
        named = [at for at, name in enumerate(table.columns) if _is_named_for_runs(name)]
        rows = islice(table.rows(), _ROWS_TO_TRY if named else 0)
        return any(_RUNS.fullmatch(cells[at]) for _, cells in rows for at in named)
    return False


def _is_named_for_runs(column: str) -> bool:
    return bool(_RUNS_COLUMN.search(column_key(column)))


def list_run_lengths(
    listing: Listing, files: list[str], options: LabelOptions, order: RunOrder | None, cache: Cache
) -> MaskListing:
    """The listing's splits and groups follow the tables' columns."""
    objects: dict[int, list[_Object]] = defaultdict(list)
    for path in files:
        _read_objects(path, listing, options, objects)
    if not objects:
        raise DataError(f"{files[0]} names none of the images in {listing.source}. Check masks=.")
    everything = [own for listed in objects.values() for own in listed]
    if all(own.runs for own in everything):
        annotated = {listing.splits[row] for row in objects}
        rows = (row for row, split in enumerate(listing.splits) if split in annotated)
        if empty := [row for row in rows if row not in objects]:
            listing.report.note(
                f"{len(empty):,} images are in no row of {files[0]}, and are all background."
            )
            objects |= {row: [] for row in empty}
    categories = with_background(in_numeric_order({own.label for own in everything} - {""}))
    order = order or _likely_order(listing, objects, cache)
    shared = xxhash.xxh3_64_hexdigest(repr((order, categories)).encode())
    every = range(len(listing.splits))
    versions = hash_names(f"{shared} {[own[1:] for own in objects.get(row, ())]}" for row in every)
    versions[[row not in objects for row in every]] = NO_MASK
    return MaskListing(listing, RunLengthMasks(dict(objects), categories, order, versions))


def _read_objects(
    path: str, listing: Listing, options: LabelOptions, objects: dict[int, list[_Object]]
) -> None:
    report, ledger = listing.report, listing.report.ledger
    records = list(open_delimited(path, _KNOWN_COLUMNS).records())
    names = dict.fromkeys(name for _, record in records for name in record)
    columns = {name: [record.get(name, "") for _, record in records] for name in ledger.open(names)}
    cells = map(cell_text, columns.pop(_runs_column(columns, path)))
    runs = ["" if cell in _NO_RUNS else cell for cell in cells]
    # A table that counts its pixels from 0 shows it by a run that starts there.
    first_pixel = 0 if any(cell.startswith("0 ") for cell in runs) else 1
    labels = _take_labels(columns, options, listing, path)

    split = split_mentioned(os.path.basename(path))
    among = listing.rows_of(split).tolist() if split else []
    if not among:  # Folders that are called test/ often number their images from 1 again.
        among = [row for row, own in enumerate(listing.splits) if own == "train" or not split]
    depths = [name.count("/") + 1 for name in listing.short_names]
    finder = FileFinder(list(listing.originals.names), depths, among)
    splits = take_splits(columns, options, ledger, path) or [None] * len(records)
    image_column = find_image_column(columns, finder, options, path)
    ledger.note_choice("the image column", repr(image_column), "image_column=")
    ids = columns.pop(image_column)
    group_column = find_group_column(listing, columns, options, path)
    groups = columns.pop(group_column) if group_column else None
    if groups and listing.groups is None:
        listing.groups = [""] * len(listing.splits)
    account_for_columns(columns, report, path)

    strays = []
    for at, (line, _) in enumerate(records):
        rows = finder.find(ids[at].strip())[0]
        rows = [row for row in rows if listing.splits[row] == (splits[at] or "train")] or rows
        if len(rows) > 1:
            raise DataError(
                f"{path}, line {line}: {ids[at]!r} could be "
                f"{some(listing.short_names[row] for row in rows)}. Pass one folder as root."
            )
        if not rows:
            strays.append(f"{path}, line {line}")
            continue
        row = rows[0]
        label = labels[at] or (FOREGROUND if runs[at] else "")
        objects[row].append(_Object(path, line, label, runs[at], first_pixel))
        if listing.splits[row] == "train":
            listing.splits[row] = splits[at] or split or "train"
        if groups and listing.groups:
            listing.groups[row] = cell_text(groups[at])
    report.add("no image", "skipped", "train", strays, "a mask whose image was not found")


def _runs_column(columns: Columns, path: str) -> str:
    fitting = [name for name, cells in columns.items() if any(map(_RUNS.fullmatch, cells))]
    first, *rivals = list(filter(_is_named_for_runs, fitting)) or fitting or [""]
    if not first:
        raise DataError(
            f"None of the columns of {path}, {some(columns)}, holds run lengths such as "
            "'1 3 10 5'. Check masks=."
        )
    if rivals:
        raise DataError(
            f"In {path}, {first!r} or {rivals[0]!r} could be the column of run lengths. Leave one "
            f"out, as with ignore=[{rivals[0]!r}]."
        )
    return first


def _take_labels(columns: Columns, options: LabelOptions, listing: Listing, path: str) -> list[str]:
    """Each row's class, or "". A cell such as "7.jpg_3" is left with the image's name alone."""
    if options.label_columns:
        name = require_column(columns, options.label_columns[0], "label_column", path)
        return list(map(cell_text, columns.pop(name)))
    if named := [name for name in columns if find_column([name], _CLASS_COLUMNS)]:
        name = listing.report.ledger.choose("the column of classes", named, "label_column=", path)
        return list(map(cell_text, columns.pop(name)))
    for name, cells in columns.items():
        matches = list(filter(None, map(_NAME_AND_CLASS.fullmatch, cells)))
        if len(matches) == len(cells) and not all("." in match[2] for match in matches):
            columns[name] = [match[1] for match in matches]
            return [match[2] for match in matches]
    return [""] * max(map(len, columns.values()), default=0)


def _likely_order(listing: Listing, objects: dict[int, list[_Object]], cache: Cache) -> RunOrder:
    """Kaggle's runs go down the columns in most sets, and along the rows in some."""
    filled = [(row, own) for row in sorted(objects) for own in objects[row] if own.runs]
    sample = filled[:: len(filled) // _MASKS_TO_TRY + 1]

    def build(draft: Draft) -> dict[str, Any]:
        return {"order": "rows" if _go_along_rows(listing, sample) else "columns"}

    stamp = [[int(listing.originals.versions[row]), own.runs] for row, own in sample]
    order = cache.entry("run-order", listing.source, {}, stamp, build).details["order"]
    listing.report.ledger.note_choice(
        "the direction of the runs", f"along the {order}", "run_order="
    )
    return order


def _go_along_rows(listing: Listing, sample: list[tuple[int, _Object]]) -> bool:
    """The wrong order tears an object into stripes or, in a square, mirrors it off its place."""
    orders: tuple[RunOrder, ...] = ("columns", "rows")
    borders, explained = np.zeros(2), np.zeros(2)
    for row, found in sample:
        with suppress(Unreadable):
            photo = decode(listing.originals.read(row)).pixels
            for at, order in enumerate(orders):
                mask = _decode(found, (photo.shape[0], photo.shape[1]), order)
                borders[at] += sum(np.count_nonzero(np.diff(mask, axis=axis)) for axis in (0, 1))
                explained[at] += explained_share(mask, photo) / len(sample)
    if borders.max() > _CLEARLY_MORE * borders.min():
        return borders[1] < borders[0]
    return explained[1] > max(_CLEARLY_MORE * explained[0], LEAST_EXPLAINED_SHARE)
