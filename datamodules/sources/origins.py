"""Turns whatever was given as `data` into origins of rows: files, data sets or lists."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import xxhash

from datamodules.errors import DataError, MissingFileError
from datamodules.sources import hub
from datamodules.sources.chunks import CHUNK_ROWS, Chunk, Unreadable, in_chunks
from datamodules.sources.files import File
from datamodules.sources.finding import find_files, is_address, matches_something
from datamodules.sources.folders import without_wrapper
from datamodules.sources.hub import is_instance
from datamodules.sources.ledger import Ledger
from datamodules.sources.parquet import plain_rows
from datamodules.sources.records import FORMATS, has_no_rows, read_file
from datamodules.sources.splits import assign_splits, split_mentioned
from datamodules.sources.tables import refuse_repeated_columns

_SHOWN_NAMES = 5


class Namer(NamedTuple):
    """Names the rows of an origin: "a.jsonl:1" for a file's first line, else "train/0"."""

    origin: str
    is_file: bool

    def __call__(self, number: int) -> str:
        return f"{self.origin}:{number}" if self.is_file else f"{self.origin}/{number - 1}"


@dataclass(frozen=True)
class Origin:
    """One file, data set or list.

    Attributes:
        name: What reports call it.
        identity: Tells it from other origins in the cache.
        stamp: Changes when its content does.
        chunks: Reads it, given the column names that the caller knows.
        file: The file, if it is one.
    """

    name: str
    identity: str
    stamp: Any
    chunks: Callable[[Collection[str]], Iterator[Chunk]]
    file: File | None = None

    @property
    def namer(self) -> Namer:
        return Namer(self.name, self.file is not None)


def find_origins(
    data: Any,
    split: str = "train",
    formats: Collection[str] = FORMATS,
    ledger: Ledger | None = None,
    natural: bool = False,
) -> dict[str, list[Origin]]:
    """The origins of each split ("train", "val", "test") that `data` holds.

    Args:
        data: A file, folder, glob, Hub name, `datasets` object, DataFrame or list of rows, or a
            list of any of those.
        split: Where rows go unless `data` says otherwise, as a `DatasetDict` does, or a folder
            with train.jsonl and test.jsonl. The result always has this split.
        formats: The suffixes that a folder is searched for.
        ledger: It is told of the files that are passed over, and of those taken for other splits.
        natural: Whether the file "x_2" of a folder or glob comes before "x_10".
    """
    ledger = ledger or Ledger()
    found = _find(data, split, formats, ledger, natural)
    for side, origins in found.items():
        if all(origin.file and has_no_rows(origin.file) for origin in origins):
            raise DataError(
                f"{origins[0].name} is empty, so there is no {side} data. Save or copy it again."
            )
        for origin in origins:
            if origin.file and not origin.file.size():
                ledger.close([origin.name], "empty file", origin.name)
    return found


def _find(
    data: Any, split: str, formats: Collection[str], ledger: Ledger, natural: bool
) -> dict[str, list[Origin]]:
    if is_address(data):
        return _from_address(data, split, formats, ledger, natural)
    if is_instance(data, "datasets", "DatasetDict") or is_instance(data, "datasets", "Dataset"):
        return _from_datasets(data, split, ledger)
    if is_instance(data, "pandas", "DataFrame"):
        refuse_repeated_columns(data.columns, "The DataFrame")
        data = data.to_dict("records")
    if isinstance(data, Mapping | bytes) or not hasattr(data, "__len__"):
        raise DataError(
            f"Rows cannot be read from a {type(data).__name__}. Give a file, a folder, a glob, a "
            "Hub name, a datasets.Dataset or a list of dicts."
        )
    if not len(data) or not all(map(_is_source, data)):
        return {split: [_from_rows(data, split)]}
    found: dict[str, list[Origin]] = {}
    for source in data:
        for side, origins in _find(source, split, formats, ledger, natural).items():
            found.setdefault(side, []).extend(origins)
    return found


def refuse_missing(data: Any) -> None:
    """Raises if `data` names a file that is not there, without reading anything."""
    is_list = isinstance(data, list | tuple) and all(map(_is_source, data))
    for source in data if is_list else [data]:
        if is_address(source) and not matches_something(source) and not hub.is_hub_name(source):
            raise MissingFileError(f"No file matches {source}. A Hub name looks like 'owner/name'.")


def _is_source(value: Any) -> bool:
    if isinstance(value, list):  # Rows, unless they are the messages of one chat.
        return bool(value) and all(
            isinstance(row, dict) and row.keys().isdisjoint(("role", "from", "speaker", "content"))
            for row in value
        )
    return is_address(value) or is_instance(value, "datasets", "Dataset")


def _from_address(
    given: Any, split: str, formats: Collection[str], ledger: Ledger, natural: bool
) -> dict[str, list[Origin]]:
    place = File.at(given)
    if hub.is_saved_dataset(saved := without_wrapper(place)):
        return _from_datasets(hub.load_saved(saved), split, ledger, saved.identity)
    if hub.is_hub_name(given):
        return _from_datasets(hub.load_from_hub(given), split, ledger)
    found = find_files(place, formats, natural=natural)
    found.name_skipped(ledger)
    origins = [
        Origin(file.path, file.identity, file.stamp(), partial(read_file, file), file)
        for file in found.files
    ]
    # A glob says which files are meant, unless it takes in training and held-out files alike.
    if found.kind == "folder" or "train" in map(split_mentioned, found.names):
        return _by_split(found.names, origins, split, ledger)
    return {split: origins}


def _by_split(
    names: list[str], origins: list[Origin], split: str, ledger: Ledger
) -> dict[str, list[Origin]]:
    found: dict[str, list[Origin]] = {}
    for side, origin in zip(assign_splits(names, split), origins, strict=True):
        if side is not None and side in (split, "train", "val", "test"):
            found.setdefault(side, []).append(origin)
        else:
            ledger.close([origin.name], "file" if origin.file else "split", origin.name)
    for side, some in found.items():
        if split == "train" and side != split:
            shown = ", ".join(origin.name for origin in some[:_SHOWN_NAMES])
            if len(some) > _SHOWN_NAMES:
                shown += f" and {len(some) - _SHOWN_NAMES:,} more"
            ledger.note_choice(f"the {side} split", shown, "a list of what to train on")
    return found


def _from_datasets(
    data: Any, split: str, ledger: Ledger, folder: str | None = None
) -> dict[str, list[Origin]]:
    """A `Dataset` or `DatasetDict`, and the folder that it was loaded from, if any."""
    if not isinstance(data, Mapping):
        return {split: [_from_dataset(data, split, folder)]}
    origins = [
        _from_dataset(dataset, str(name), folder and f"{folder}/{name}")
        for name, dataset in data.items()
    ]
    return _by_split(list(map(str, data)), origins, split, ledger)


def _from_dataset(dataset: Any, name: str, folder: str | None) -> Origin:
    def rows(known_columns: Collection[str]) -> Iterator[dict[str, Any] | Unreadable]:
        has_transform = dataset.format["type"] == "custom"
        schema = dataset.features.arrow_schema
        if "images" in known_columns and "Image(" in str(dataset.features) and not has_transform:
            # The caller takes pictures as their files, which are far smaller than their pixels.
            for table in dataset.with_format("arrow").iter(CHUNK_ROWS):
                yield from plain_rows(table.to_pylist(), schema)
            return
        for batch in (dataset if has_transform else dataset.with_format(None)).iter(CHUNK_ROWS):
            cells = zip(*batch.values(), strict=True)
            records = [dict(zip(batch, row, strict=True)) for row in cells]
            yield from plain_rows(records, schema, parse_json=False)

    identity, stamp = folder or hub.dataset_identity(dataset), hub.dataset_stamp(dataset)
    return Origin(name, identity, stamp, lambda known: in_chunks(enumerate(rows(known), 1)))


def _from_rows(rows: Iterable[Any], name: str) -> Origin:
    lines = [as_json_line(row) for row in rows]
    digest = xxhash.xxh3_128()
    for line in lines:
        digest.update(line if isinstance(line, bytes) else b"\n")
    return Origin(
        name, f"rows {digest.hexdigest()}", None, lambda _: in_chunks(enumerate(lines, 1))
    )


def as_json_line(row: Any) -> bytes | Unreadable:
    try:
        return _encoder.encode(row).encode()
    except (TypeError, ValueError, RecursionError) as error:
        return Unreadable(f"it is not plain data ({error})")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__name__ in ("NAType", "NaTType"):  # How pandas marks an empty cell.
        return None
    for method in ("tolist", "model_dump", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    # A picture, say, must not look like an empty cell, or it would be left out unnoticed.
    return {"object": type(value).__name__}


_encoder = json.JSONEncoder(default=_plain)
