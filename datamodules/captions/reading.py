"""Finds and reads captions: in text files, in tables, in COCO's files and in WebDataset samples."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.common import limits
from datamodules.common.names import COLUMNS, column_key, find_column, find_columns, require_column
from datamodules.common.plain_text import some
from datamodules.errors import DataError, SourceError
from datamodules.images.samples.listing import Annotations, Listing
from datamodules.images.samples.matching import Matcher
from datamodules.images.samples.reading import (
    OTHER_LAYOUTS,
    ColumnOptions,
    MissingTarget,
    Reading,
    Selected,
)
from datamodules.images.samples.splits import find_lists
from datamodules.images.samples.user_tables import (
    by_split,
    read_user_table,
    saved_list,
    user_tables,
    without_ids,
)
from datamodules.images.samples.webdataset import JSON_KEY, TEXT_KEY, SampleFiles
from datamodules.readers.json_rows import read_json
from datamodules.readers.table import from_records
from datamodules.sources.files import File, map_files
from datamodules.sources.finding import find_files

WHERE_CAPTIONS_GO = (
    "Put a .txt file beside each image, or a metadata.jsonl among them, or pass captions=."
)
TEXT_SUFFIXES = (".txt", ".caption")

_TABLE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet")
_TABLE_NAME = re.compile(r"metadata|captions(_\w+)?", re.IGNORECASE)
_NUMBERED_COLUMN = re.compile(r"(caption|text|sentence)\d+")
_TEXT_FILES = pa.schema({"caption": pa.string(), "problem": pa.string()})


def find_captions(
    listing: Listing, given: Any, options: ColumnOptions, split_lines: bool
) -> Reading:
    """`given` is the `captions` argument."""
    samples = SampleFiles(listing)
    if given is None:
        given = _conventional_source(listing, samples, bool(options.named))
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if text == ".json":
        return samples.reading({})
    if text == ".txt" and TEXT_KEY in samples.keys:
        return samples.reading({TEXT_KEY: "caption"})
    if text in TEXT_SUFFIXES:
        texts = _beside_images(listing, listing.other_files(text))
    elif text and (folder := listing.locate(given, "captions")).is_folder():
        texts = _in_own_folder(listing, folder)
    else:
        return user_tables(listing, given, options, _read_table)
    if options.named:
        raise DataError("caption_column needs a table of captions. Pass it as captions=.")
    # A list of a split is a text file without an image too.
    lists = {path for paths in find_lists(listing).values() for path in paths}
    texts = {path: images for path, images in texts.items() if images or path not in lists}
    return Reading(lambda: [_read_text_files(listing, texts, split_lines)], list(texts))


def _conventional_source(listing: Listing, samples: SampleFiles, names_column: bool) -> Any:
    """A suffix of files beside the images, or the paths of tables."""
    if (JSON_KEY if names_column else TEXT_KEY) in samples.keys:
        return ".json" if names_column else ".txt"
    in_samples = set(samples.paths)  # Their text is in use already, unless it is ignored.
    texts = _beside_images(
        listing, [path for path in listing.other_files(*TEXT_SUFFIXES) if path not in in_samples]
    )
    suffixes = {os.path.splitext(path)[1].lower() for path, images in texts.items() if images}
    sources: dict[str, Any] = {suffix: suffix for suffix in sorted(suffixes)}
    # The files of several splits or folders are one source, if they are named alike.
    families = defaultdict(list)
    for path in listing.other_files(*_TABLE_SUFFIXES, "/captions.txt"):
        stem, suffix = os.path.splitext(os.path.basename(path))
        if _TABLE_NAME.fullmatch(stem) and not texts.get(path):
            families[stem.lower() == "metadata", suffix].append(path)
    for paths in families.values():
        places = {(os.path.dirname(path), split) for path, split in by_split(paths, "captions")}
        for own in [paths] if len(places) == len(paths) else [[path] for path in paths]:
            sources[listing.short(own[0])] = own
    if len(sources) > 1:
        raise MissingTarget(
            f"In {listing.source}, {' or '.join(map(repr, sources))} could hold the captions. "
            "Pass captions= to say which."
        )
    if not sources and JSON_KEY not in samples.keys:
        unread = some(map(listing.short, listing.unread_files(*_TABLE_SUFFIXES, ".txt")))
        examples = f" Its other files are {unread}." if unread else ""
        raise MissingTarget(
            f"No captions were found in {listing.source}.{examples} {WHERE_CAPTIONS_GO} "
            + OTHER_LAYOUTS
        )
    source = next(iter(sources.values()), ".json")
    taken = f"the {source} files" if isinstance(source, str) else some(map(listing.short, source))
    listing.report.ledger.note_choice("Captions", taken, "captions=")
    return source


def _beside_images(listing: Listing, paths: Sequence[str]) -> dict[str, list[int]]:
    """The images that each text file is named after: "a.txt" and "a.jpg.txt" belong to "a.jpg"."""
    images_by_name = defaultdict(list)
    for image, path in enumerate(listing.images.names if paths else ()):
        for name in {path, os.path.splitext(path)[0]}:
            images_by_name[name].append(image)
    return {path: images_by_name.get(os.path.splitext(path)[0], []) for path in paths}


def _in_own_folder(listing: Listing, folder: File) -> dict[str, list[int]]:
    found = find_files(folder, TEXT_SUFFIXES)
    images, ambiguous = Matcher(listing).find([os.path.splitext(name)[0] for name in found.names])
    if ambiguous:
        raise DataError(
            f"{found.files[min(ambiguous)]} may be the caption of several images. Give the folder "
            "of captions the same subfolders as that of the images."
        )
    pairs = zip(found.files, images.tolist(), strict=True)
    return {file.path: [image] if image >= 0 else [] for file, image in pairs}


def _read_text_files(
    listing: Listing, files: dict[str, list[int]], split_lines: bool
) -> Annotations:
    orphans = [path for path, images in files.items() if not images]
    # A README is a text file without an image too, so these cannot count as lost samples.
    reason = "a caption file, but no image has its name"
    listing.report.add("missing", "dropped", "train", orphans, reason, requested=True)
    paths = [path for path, images in files.items() if images]
    captions, problems, owners = [], [], []
    for path, (text, problem) in zip(paths, map_files(_text_and_problem, paths), strict=True):
        lines = [line.strip() for line in text.split("\n") if line.strip()] if split_lines else []
        if len(lines) > 1:
            taken = "each line of a text file"
            listing.report.ledger.note_choice("A caption", taken, "split_lines=False")
        for image, caption in product(files[path], lines or [text.strip()]):
            captions.append(caption)
            problems.append(problem)
            owners.append(image)
    rows = pa.table({"caption": captions, "problem": problems}, _TEXT_FILES)
    images = np.array(owners, np.int32)
    return Annotations(rows, "the text files", images, details={"is_text": True})


def _text_and_problem(path: str) -> tuple[str, str | None]:
    try:
        with File(path).open() as stream:
            text = io.TextIOWrapper(stream, "utf-8-sig").read(limits.MAX_CAPTION_LENGTH + 1)
    except DataError as error:
        if isinstance(error, SourceError) and not File(path).is_on_disk:
            raise
        return "", str(error)
    except UnicodeDecodeError:
        return "", f"{path} cannot be read: it is not UTF-8 text"
    if len(text) > limits.MAX_CAPTION_LENGTH:
        return "", f"{path} has over {limits.MAX_CAPTION_LENGTH:,} characters"
    return text, None


def _read_table(given: Any, split: str | None, options: ColumnOptions) -> Annotations:
    is_json = isinstance(given, File) and given.format == ".json"
    if is_json and (rows := _coco_rows(given)) is not None:
        return Annotations(rows, given.name, folder=given.parent.path, split=split)
    return read_user_table(given, split, options)


def _coco_rows(file: File) -> pa.Table | None:
    """A row for each annotation, with the fields of its image. None if the file is not COCO's."""
    document = read_json(file)[0]
    if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
        return None
    try:
        images = {image["id"]: image for image in document["images"]}
        rows = [
            images.get(one["image_id"], {"file_name": f"image_id {one['image_id']}"}) | one
            for one in document["annotations"]
        ]
    except (KeyError, TypeError):
        raise DataError(
            f"In {file}, each image needs an id, and each annotation an image_id."
        ) from None
    if any(images[image["id"]] != image for image in document["images"]):
        raise DataError(f"{file} gives one id to two images. Give each an id of its own.")
    table = from_records(rows, file.name)
    if "caption" not in table.column_names:
        raise DataError(f"The annotations of {file} have no 'caption'. Pass a captions_*.json.")
    return table.drop_columns([name for name in ("id", "image_id") if name in table.column_names])


def select_captions(table: Annotations, columns: list[str], named: Sequence[str]) -> Selected:
    """A row for each caption. `named` are the columns that the user named."""
    if table.details.get("is_text"):
        return Selected(table.rows, columns)
    chosen = _caption_columns(table, columns, named)
    if not named:
        table.ledger.note_choice("Caption column", some(chosen), "caption_column=")
    captions, parents = [], []
    for name in chosen:
        for row, cell in enumerate(table.rows[name].to_pylist()):
            own = _captions_in(cell, f"Row {row + 1} of {table.name}")
            captions += own
            parents += [row] * len(own)
    rows = pa.table({"caption": pa.array(captions, pa.string())})
    return Selected(rows, chosen, np.array(parents, np.int64))


def _caption_columns(table: Annotations, columns: list[str], named: Sequence[str]) -> list[str]:
    if named:
        try:
            return [require_column(columns, name, "caption_column", table.name) for name in named]
        except DataError as error:
            raise MissingTarget(str(error)) from None
    usual = find_columns(columns, COLUMNS["caption"])
    numbered = [name for name in columns if _NUMBERED_COLUMN.fullmatch(column_key(name))]
    if numbered and not usual:
        return numbered
    if len(candidates := usual + numbered or without_ids(columns)) == 1:
        return candidates
    raise MissingTarget(
        f"Which of the columns {some(candidates or table.rows.column_names, 20)} of {table.name} "
        "holds the captions? Name it with caption_column=, which also takes a list."
    )


def _captions_in(cell: Any, where: str) -> list[str]:
    """A cell holds a caption, a list of them, or nothing."""
    if isinstance(cell, str):
        if len(cell) > limits.MAX_CAPTION_LENGTH:
            raise DataError(
                f"{where} has a caption of over {limits.MAX_CAPTION_LENGTH:,} characters."
            )
        return saved_list(cell.strip(), only_text=True) or [cell.strip()]
    if cell is None:
        return []
    if isinstance(cell, list):
        return [text for part in cell for text in _captions_in(part, where)]
    if isinstance(cell, dict) and (key := find_column(cell, ("raw", *COLUMNS["caption"]))):
        return _captions_in(cell[key], where)
    if isinstance(cell, int | float):
        return [str(cell)]
    raise DataError(
        f"{where} has {cell!r:.60} where a caption belongs. "
        "Name a column of text, or of lists of text, with caption_column=."
    )
