"""Lists the images, and works out where their captions are."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules.captions import sidecars
from datamodules.captions.columns import captions_in, choose_columns
from datamodules.captions.found import CaptionOptions, FoundCaptions
from datamodules.captions.tables import read_table
from datamodules.common.names import find_column, split_named
from datamodules.common.plain_text import some
from datamodules.errors import DataError, MissingFileError
from datamodules.images.listing import hub
from datamodules.images.listing.folders import list_folders
from datamodules.images.listing.image_column import IMAGE_NAMES
from datamodules.images.listing.label_sources import LabelFrame, is_frame
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.locate import data_set_tables, places_named
from datamodules.images.listing.matching import FileFinder
from datamodules.images.listing.options import LabelOptions
from datamodules.images.listing.webdataset import IMAGE_COLUMN, JSON_KEY, Samples
from datamodules.preparing.report import Report
from datamodules.preparing.settings import Settings
from datamodules.sources.files import File
from datamodules.sources.finding import find_files
from datamodules.sources.splits import split_mentioned

_TABLE_NAME = re.compile(
    r"(metadata|.*captions.*)\.(jsonl?|csv|tsv|parquet)|captions\.txt", re.IGNORECASE
)

Tables = list[tuple[File, str | None]]  # Each file, and the split that it is for.


def check_captions(captions: Any) -> Any:
    if is_frame(captions):
        return LabelFrame(captions)
    given = list(captions.values()) if isinstance(captions, Mapping) else captions
    paths = given if isinstance(given, list | tuple) else [given]
    are_paths = bool(paths) and all(isinstance(path, str | os.PathLike) and path for path in paths)
    has_splits = not isinstance(captions, Mapping) or all(split_named(str(k)) for k in captions)
    if captions is not None and not (are_paths and has_splits):
        raise DataError(
            "captions must be a DataFrame, a file, a list of files, files by split as in "
            f"{{'train': 'a.json', 'val': 'b.json'}}, a folder, '.txt' or a data set's "
            f"column, not {captions!r:.80}."
        )
    return captions


def list_captioned_images(
    places: Mapping[str, Any], captions: Any, options: CaptionOptions, settings: Settings
) -> FoundCaptions:
    """No image has a caption if none are found, which is enough for predicting."""
    report = Report(ignore=settings.ignore)
    if (tables := data_set_tables(places, settings.cache, report)) is not None:
        return _from_data_set(tables, captions, options, report)
    listing = list_folders(places, settings.cache.root, LabelOptions(), report, None)
    found = FoundCaptions(listing)
    samples = Samples(listing)
    ignored = tuple(f".{key}" for key in report.ledger.ignored) if samples.files else ()
    others = [path for path in listing.other_files() if not path.endswith(ignored)]
    if captions == ".json":
        return _from_samples(samples, options, found)
    frame = captions if isinstance(captions, LabelFrame) else None
    text_files, table_files = (
        ({}, []) if frame else _sources(listing, others, captions, places["train"])
    )
    sources = [(frame, None)] if frame else table_files
    has_texts = any(text_files.values()) and options.caption_column is None
    if captions is None and not has_texts and not table_files and samples.paths_of(JSON_KEY):
        return _from_samples(samples, options, found)
    for name in ("image_column", "caption_column"):
        if getattr(options, name) is not None and not sources:
            raise DataError(f"{name} needs a table of captions. Pass it as captions=.")
    if sources and not options.split_lines:
        raise DataError("split_lines is for captions in text files, but these are in a table.")
    sidecars.read_sidecars(text_files, options.split_lines, found)
    finder = _finder(listing) if sources else None
    for table, split in sources:
        assert finder is not None
        read_table(table, split, finder, options, found)
    listing.mark_used({*text_files, *(str(path) for path, _ in table_files)})
    samples.account(
        {key for own in samples.files.values() for key in own if own[key] in text_files}
    )
    return found


def _from_samples(samples: Samples, options: CaptionOptions, found: FoundCaptions) -> FoundCaptions:
    """The captions are a field of each sample's JSON."""
    options = replace(options, image_column=IMAGE_COLUMN)
    read_table(samples.table([JSON_KEY]), None, _finder(found.listing), options, found)
    samples.account([JSON_KEY])
    return found


def _sources(
    listing: Listing, others: list[str], captions: Any, root: File
) -> tuple[dict[str, list[int]], Tables]:
    """The text files with their images, or else the tables. `others` lie among the images."""
    if captions is None:
        return _recognised_sources(listing, others)
    if captions in sidecars.SUFFIXES:
        own = [path for path in others if path.lower().endswith(captions)]
        return sidecars.beside_images(listing, own), []
    if isinstance(captions, Mapping):
        return {}, [(_path(path, root), split_named(key)) for key, path in captions.items()]
    if isinstance(captions, list | tuple):
        return {}, _with_splits([_path(path, root) for path in captions])
    if (path := _path(captions, root)).is_folder():
        files = [file.path for file in find_files(path, sidecars.SUFFIXES).files]
        return sidecars.in_own_folder(path, files, _finder(listing)), []
    return {}, [(path, None)]


def _recognised_sources(listing: Listing, others: list[str]) -> tuple[dict[str, list[int]], Tables]:
    texts = sidecars.beside_images(listing, others)
    named = (File(path) for path in others if not texts.get(path))
    tables = [path for path in named if _TABLE_NAME.fullmatch(path.name)]
    suffixes = {os.path.splitext(path)[1].lower() for path, rows in texts.items() if rows}
    # The files of several splits or folders are one source, if they are named alike.
    families = {
        (path.with_suffix("").name.lower() == "metadata", path.suffix): path.name for path in tables
    }
    if candidates := [*sorted(suffixes), *families.values()]:
        places = [split_mentioned(path.name) or str(path.parent) for path in tables]
        if len(candidates) == 1 and len(set(places)) < len(places):
            candidates = [path.name for path in tables]
        if len(candidates) > 1:
            raise DataError(
                f"In {listing.source}, {' or '.join(map(repr, candidates))} could hold the "
                "captions. Pass captions= to say which."
            )
        taken = some(path.name for path in tables) if tables else f"the {candidates[0]} files"
        listing.report.ledger.note_choice("the source of captions", taken, "captions=")
    return (texts, []) if suffixes else ({}, _with_splits(tables))


def _with_splits(paths: list[File]) -> Tables:
    """Among several files, a name such as captions_val2017.json gives the split."""
    return [(path, split_mentioned(path.name) if len(paths) > 1 else None) for path in paths]


def _path(given: str | os.PathLike, root: File) -> File:
    for path in places_named(given, [root]):
        if path.exists():
            return path
    raise MissingFileError(f"captions={str(given)!r} is neither in {Path.cwd()} nor in {root}.")


def _finder(listing: Listing) -> FileFinder:
    depths = [name.count("/") + 1 for name in listing.short_names]
    return FileFinder(listing.originals.names, depths, range(len(depths)))


def _from_data_set(
    tables: list[hub.SplitTable], captions: Any, options: CaptionOptions, report: Report
) -> FoundCaptions:
    if captions is not None and (options.caption_column or not isinstance(captions, str | list)):
        raise DataError("For a data set, name the column in one of captions and caption_column.")
    if not options.split_lines:
        raise DataError("split_lines is for captions in text files, but these are in a data set.")
    features = min(tables, key=lambda table: table.split != "train").dataset.features
    names, given = list(report.ledger.open(features)), captions or options.caption_column
    types = {name: str(features.arrow_schema.field(name).type) for name in names}
    text_names = [
        name
        for name in names
        if "string" in types[name] and "binary" not in types[name]
        if not find_column([name], [*IMAGE_NAMES, "split", options.image_column or ""])
    ]
    columns = []
    if given or text_names:
        columns = choose_columns(names, text_names, given, report.ledger, "the data set")
    label_options = LabelOptions(options.image_column, group_by=options.group_by)
    found = FoundCaptions(hub.list_rows(tables, label_options, False, report, taken=columns))
    for name in columns:
        for row, cell in enumerate(hub.column_cells(tables, name)):
            found.by_image[row] += captions_in(cell, f"The column {name!r} of the data set")
    return found
