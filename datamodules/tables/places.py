"""Tells tables from arrays, and finds the files of each split. It reads no rows."""

import re
from collections.abc import Collection
from typing import Any

from datamodules.errors import DataError, MissingFileError
from datamodules.readers.delimited import DELIMITED_FORMATS
from datamodules.readers.parquet import PARQUET_FORMATS
from datamodules.sources import hub
from datamodules.sources.files import File, is_archive_name
from datamodules.sources.finding import find_files, is_address
from datamodules.sources.folders import without_wrapper
from datamodules.sources.ledger import Ledger
from datamodules.sources.splits import assign_splits, splits_of_files

FORMATS = (*DELIMITED_FORMATS, *PARQUET_FORMATS)
# Competitions ship an example of their answers beside the data.
_EXAMPLE_ANSWERS = re.compile(r"(sample|gender)[\W_]?submission", re.IGNORECASE)


def is_table(given: Any, array_suffixes: Collection[str]) -> bool:
    """Whether it is a `datasets` object or names table files. A folder with arrays does not."""
    if isinstance(given, list | tuple):
        return bool(given) and is_address(given[0]) and is_table(given[0], array_suffixes)
    if not is_address(given):
        return _is_dataset(given) or hub.is_instance(given, "datasets", "DatasetDict")
    place = File.at(given)
    if place.suffix in array_suffixes:
        return False
    if not place.is_folder():
        is_open_ended = place.path.endswith("*") or is_archive_name(place.name)
        return place.format in FORMATS or (is_open_ended and _finds_tables(place, FORMATS))
    return hub.is_saved_dataset(without_wrapper(place)) or _finds_tables(
        place, [*FORMATS, *array_suffixes]
    )


def require_files(given: Any) -> None:
    """Raise `MissingFileError` if a path or glob leads to nothing."""
    for item in given if isinstance(given, list | tuple) else [given]:
        if is_address(item) and not File.at(item).is_folder():
            find_files(item, FORMATS)


def places_by_split(given: Any, asked: str, ledger: Ledger) -> dict[str, list[Any]]:
    """The files or data sets of each split. A folder, glob or `DatasetDict` may hold several."""
    if is_address(given) and hub.is_saved_dataset(saved := without_wrapper(File.at(given))):
        given = hub.load_saved(saved)
    if _is_dataset(given):
        return {asked: [given]}
    if isinstance(given, dict):
        names, places = list(map(str, given)), list(given.values())
    else:
        found = find_files(given, FORMATS, natural=True)
        found.name_skipped(ledger)
        if others := [file for file in found.files if file.format not in FORMATS]:
            raise DataError(f"{others[0]} is no CSV, TSV or parquet file. Leave it out of {given}.")
        if found.kind in ("file", "list"):
            return {asked: found.files}
        names, places = found.names, found.files
    by_split: dict[str, list[Any]] = {}
    for name, place, split in zip(
        names, places, assign_splits(splits_of_files(names), asked), strict=True
    ):
        is_example = len(names) > 1 and _EXAMPLE_ANSWERS.search(name)
        if split is None or is_example or (split != asked and asked != "train"):
            ledger.close([name], "table", asked)
            continue
        if split != asked and split not in by_split:
            ledger.note_choice(f"the {split} data", repr(name), "a list of files, or one data set")
        by_split.setdefault(split, []).append(place)
    return by_split


def _is_dataset(given: Any) -> bool:
    return hub.is_instance(given, "datasets", "Dataset")


def _finds_tables(place: File, formats: Collection[str]) -> bool:
    try:
        files = find_files(place, formats).files
    except MissingFileError:
        return False
    return all(file.format in FORMATS for file in files)
