"""From a listing to its cached annotations."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import xxhash

from datamodules.cache import Cache, Draft, digest
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.annotations import (
    box_lines,
    box_tables,
    coco,
    labelme,
    records,
    table,
    voc,
    yolo,
)
from datamodules.images.annotations.collector import Collector
from datamodules.images.annotations.finding import Layout, LayoutFinder
from datamodules.images.annotations.joining import ImageFinder
from datamodules.images.annotations.options import AnnotationOptions
from datamodules.images.annotations.table import SPLITS, Annotations
from datamodules.images.annotations.text_files import read_lines
from datamodules.images.annotations.writing import TableWriter
from datamodules.images.listing.listing import Listing
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger

_VERSION = 2
_WITH_COLUMNS = ("csv", "jsonl", "createml")
_READERS = {
    "coco": coco.read_coco,
    "csv": box_tables.read_box_table,
    "jsonl": records.read_metadata,
    "createml": records.read_metadata,
}


def find_layout(listing: Listing, given: Any, options: AnnotationOptions) -> Layout | None:
    """The annotation files of a listing of folders, or None if it has none.

    `given` is None, the name of a format, a file or folder, or such paths by split.
    """
    others = listing.other_files()
    images, ledger = listing.originals.names, listing.report.ledger
    return LayoutFinder(listing.roots, images, others, options, ledger).find(given)


def open_annotations(
    listing: Listing, layout: Layout, options: AnnotationOptions, cache: Cache
) -> Annotations:
    """Reads the files, or opens their cache. It updates the listing's splits and report."""
    _refuse_needless_options(layout, options)
    description = yolo.Description()
    if layout.description:
        description = yolo.read_description(layout.description, listing.report.ledger)
    places = layout.split_lists or description.places
    lists = [path for paths in places.values() for path in paths if File(path).is_file()]
    files = [*layout.all_files, *lists]
    stamp = [
        digest([[path, File(path).stamp()] for path in files if File(path).is_file()]),
        layout.splits,
        places,
        len(files),
    ]
    fill = partial(_read_files, layout, description, places)
    annotations = _open(listing, layout.files, stamp, fill, options, cache)
    listing.mark_used(set(files))
    return annotations


def open_columns(
    listing: Listing,
    datasets: Sequence[Any],
    column: str | None,
    options: AnnotationOptions,
    cache: Cache,
) -> Annotations | None:
    """The same for `datasets.Dataset`s in the listing's order. None if they hold no objects."""
    main = max(datasets, key=lambda dataset: len(dataset.features))
    if column is None and not records.object_columns(main.features, None, None):
        return None
    records.require_objects(main.features, column, options.argument)
    columns = records.object_columns(main.features, column, options.label_column)
    ledger = listing.report.ledger
    ledger.note_choice("the objects", some(map(repr, columns)), f"{options.argument}=")
    unused = ledger.unused.pop("column", {})
    if left := {name: item for name, item in unused.items() if name not in columns}:
        ledger.unused["column"] = left

    def fill(writer: TableWriter) -> None:
        records.read_datasets(datasets, column, writer.found)
        for number, image in enumerate(writer.found.images):
            writer.claim(int(image.row or 0), number)
        writer.fill_images()

    starts = np.cumsum([0, *map(len, datasets)])[:-1].clip(max=len(listing.splits) - 1)
    names = [f"the {listing.splits[start]} split" for start in starts]
    stamp = [xxhash.xxh3_64_hexdigest(listing.originals.versions.tobytes()), columns]
    return _open(listing, names, stamp, fill, options, cache)


def _refuse_needless_options(layout: Layout, options: AnnotationOptions) -> None:
    needless = ["image_column", "label_column"] if layout.format not in _WITH_COLUMNS else []
    if layout.has_file_for_each_image or layout.format == "keras":
        needless.append("box_format")
    for name in needless:
        if getattr(options, name) is not None:
            raise DataError(f"{name} has no use with {layout.format.upper()} files. Leave it out.")


def _open(
    listing: Listing,
    files: Sequence[str],
    stamp: list[Any],
    fill: Callable[[TableWriter], None],
    options: AnnotationOptions,
    cache: Cache,
) -> Annotations:
    report = listing.report

    def build(draft: Draft) -> dict[str, Any]:
        writer = TableWriter(listing, Collector(options, Ledger(report.ledger.ignore)), files)
        fill(writer)
        return writer.write(draft.folder)

    rows = "\0".join((*listing.short_names, *listing.splits)).encode(errors="surrogatepass")
    settings = {"version": _VERSION, **asdict(options), "ignore": sorted(report.ledger.ignore)}
    stamp = [*stamp, xxhash.xxh3_64_hexdigest(rows)]
    source = f"{listing.source} ({os.path.basename(files[0])})"
    entry = cache.entry("annotations", source, settings, stamp, build, bulk=[table.SHAPES])
    annotations = Annotations(entry, files)
    listing.splits = [SPLITS[split] for split in annotations.images["split"].tolist()]
    report.ledger.merge(entry.details["ledger"])
    strays = entry.details["strays"]
    items = [f"{files[number]}, {problem.partition(': ')[0]}" for number, problem in strays]
    reasons = [problem.partition(": ")[2] for _, problem in strays]
    report.add("no image", "skipped", "train", items, reasons)
    twice = [listing.originals.names[row] for row in entry.details["in_two_splits"]]
    report.add(
        "leak", "changed", "train", twice, "it is annotated for two splits, so it is held out"
    )
    return annotations


def _read_files(
    layout: Layout,
    description: yolo.Description,
    places: Mapping[str, list[str]],
    writer: TableWriter,
) -> None:
    found = writer.found
    if layout.format == "yolo":
        yolo.read_yolo(layout.files, description, found)
    elif layout.format == "voc":
        voc.read_voc(layout.files, found)
    elif layout.format == "labelme":
        labelme.read_labelme(layout.files, found)
    elif layout.format == "keras":
        box_lines.read_box_lines(layout.files, layout.splits, description.names, found)
    else:
        for number, path in enumerate(layout.files):
            _READERS[layout.format](File(path), number, layout.splits.get(path), found)
    finder = ImageFinder(writer.listing)
    _claim_rows(layout, finder, writer)
    writer.fill_images()
    if any(places.values()):
        _follow_split_lists(places, finder, writer.images)


def _claim_rows(layout: Layout, finder: ImageFinder, writer: TableWriter) -> None:
    found, argument = writer.found, writer.found.options.argument
    splits = [layout.splits.get(path) or finder.split_of_file(path) for path in layout.files]
    for number, image in enumerate(found.images):
        path = layout.files[image.file]
        image.split = image.split or layout.splits.get(path)
        rows = finder.find(image.names, path, image.split or splits[image.file])
        if not rows:
            found.strays.append((image.file, f"{image.names[-1]}: no such image was found"))
        elif len(rows) > 1:
            fitting = some([finder.paths[row] for row in rows], 3)
            if not layout.has_file_for_each_image:
                raise DataError(
                    f"{path} names {image.names[0]!r}, which could be {fitting}. Pass the folder "
                    f"of its images as the root, or a file for each split as {argument}=."
                )
            found.fail(number, f"{image.names[0]}: it fits {len(rows)} images")
        for row in rows:
            writer.claim(row, number)
    if found.images and not writer.has_claims:
        raise DataError(
            f"None of the images that {layout.files[0]} names, such as "
            f"{found.images[0].names[0]!r}, is in {writer.listing.source}. Check the root and "
            f"{argument}=."
        )


def _follow_split_lists(
    places: Mapping[str, list[str]], finder: ImageFinder, images: np.ndarray
) -> None:
    """A place is a folder, or a file that lists images. An image that is in two is held out."""
    rows: dict[str, set[int]] = {split: set() for split in SPLITS}
    for split, paths in places.items():
        for path in paths:
            if File(path).is_folder():
                prefix = os.path.join(path, "")
                rows[split].update(
                    r for r, own in enumerate(finder.paths) if own.startswith(prefix)
                )
            else:
                for line in read_lines(path):
                    rows[split].update(finder.find([line], path, None))
    if rows["train"]:
        is_listed = np.zeros(len(images), bool)
        is_listed[list(set().union(*rows.values()))] = True
        images["state"][~is_listed & (images["split"] == 0)] = table.UNLISTED
    for split, own in rows.items():
        # Small sets name their training images for validation too, for want of others.
        if split == "train" or own != rows["train"]:
            images["split"][list(own)] = SPLITS.index(split)
