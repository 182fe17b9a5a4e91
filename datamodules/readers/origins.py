"""Turns whatever was given as `data` into origins of rows: files, data sets or lists."""

import codecs
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import xxhash

from datamodules.common.plain_text import some
from datamodules.errors import DataError, MissingFileError
from datamodules.readers.delimited import DELIMITED_FORMATS, open_delimited, refuse_repeated_columns
from datamodules.readers.json_rows import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    JSON_FORMATS,
    Chunk,
    Unreadable,
    as_json_line,
    in_chunks,
    json_chunks,
)
from datamodules.readers.parquet import (
    PARQUET_FORMATS,
    Partition,
    open_parquet,
    parquet_rows,
    partition_of,
    plain_rows,
)
from datamodules.sources import hub
from datamodules.sources.contents import FileContents
from datamodules.sources.files import File
from datamodules.sources.finding import find_files, is_address, matches_something
from datamodules.sources.folders import without_wrapper
from datamodules.sources.hub import is_instance
from datamodules.sources.ledger import Ledger
from datamodules.sources.splits import (
    assign_splits,
    refuse_doubtful_files,
    splits_of_files,
    splits_of_keys,
)

FORMATS = (*JSON_FORMATS, *DELIMITED_FORMATS, *PARQUET_FORMATS)

_LARGEST_EMPTY_BYTES = 8192  # A larger file is not opened just to see whether it has rows.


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
        dataset: The `datasets.Dataset`, if it is one.
        partition: The columns that the folders above a parquet file give to all of its rows.
    """

    name: str
    identity: str
    stamp: Any
    chunks: Callable[[Collection[str]], Iterator[Chunk]]
    file: File | None = None
    dataset: Any = field(default=None, compare=False, repr=False)
    partition: Partition = field(default_factory=dict, compare=False)

    @property
    def namer(self) -> Namer:
        return Namer(self.name, self.file is not None)


def find_origins(
    data: Any,
    split: str = "train",
    formats: Collection[str] = FORMATS,
    ledger: Ledger | None = None,
    natural: bool = False,
    column_names: Sequence[str] | None = None,
    splits_any_glob: bool = False,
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
        column_names: For delimited files without a header. With it, a file of any ending is one.
        splits_any_glob: Whether a glob without a training file is sorted into splits too.
    """
    ledger = ledger or Ledger()
    found = _Finder(split, formats, ledger, natural, column_names, splits_any_glob).find(data)
    for side, origins in found.items():
        if all(origin.file and _has_no_rows(origin.file, column_names) for origin in origins):
            raise DataError(
                f"{origins[0].name} is empty, so there is no {side} data. Save or copy it again."
            )
        for origin in origins:
            if origin.file and not origin.file.size():
                ledger.close([origin.name], "empty file", origin.name)
    return found


def refuse_missing(data: Any) -> None:
    """Raises if `data` names a file that is not there, without reading anything."""
    is_list = isinstance(data, list | tuple) and all(map(_is_source, data))
    for source in data if is_list else [data]:
        if is_address(source) and not matches_something(source) and not hub.is_hub_name(source):
            advice = (
                "Check the path."
                if File.at(source).format
                else "A Hub name looks like 'owner/name'."
            )
            raise MissingFileError(f"No file matches {source}. {advice}")


def read_file(
    file: File,
    known_columns: Collection[str] = (),
    column_names: Sequence[str] | None = None,
    partition: Partition | None = None,
) -> Iterator[Chunk]:
    """Reads a file by its suffix. One of an unknown suffix is taken for JSON or JSON lines.

    Args:
        file: It may be compressed.
        known_columns: Names that help to tell a CSV file's header from a title above it.
        column_names: For a delimited file without a header.
        partition: Further columns for each row of a parquet file.
    """
    if file.format in PARQUET_FORMATS:
        rows: Iterable[Any] = parquet_rows(file)
        if partition:
            rows = (partition | row if isinstance(row, dict) else row for row in rows)
        yield from in_chunks(enumerate(rows, 1))
    elif file.format in DELIMITED_FORMATS or (column_names and file.format not in JSON_FORMATS):
        table = open_delimited(file, known_columns, column_names=column_names)
        yield from in_chunks(table.records())
    else:
        yield from json_chunks(file)


def contents_of(origins: Sequence[Origin], arrangement: Any = None) -> FileContents | None:
    """What knows the origins by their bytes, if all of them are files."""
    files = [origin.file for origin in origins if origin.file]
    if any(partitions := [origin.partition for origin in origins]):
        arrangement = [arrangement, partitions]
    stamps = [origin.stamp for origin in origins]
    return FileContents(files, stamps, arrangement) if len(files) == len(origins) else None


@dataclass(frozen=True)
class _Finder:
    """Holds the arguments of `find_origins`."""

    split: str
    formats: Collection[str]
    ledger: Ledger
    natural: bool
    column_names: Sequence[str] | None
    splits_any_glob: bool

    def find(self, data: Any) -> dict[str, list[Origin]]:
        if is_address(data):
            return self._at_address(data)
        if hub.is_dataset(data):
            return self._in_datasets(data)
        if is_instance(data, "pandas", "DataFrame"):
            refuse_repeated_columns(data.columns, "The DataFrame")
            data = data.to_dict("records")
        elif is_instance(data, "pyarrow", "Table"):
            refuse_repeated_columns(data.column_names, "The table")
            data = list(plain_rows(data.to_pylist(), data.schema))
        if isinstance(data, Mapping | bytes) or not hasattr(data, "__len__"):
            raise DataError(
                f"Rows cannot be read from a {type(data).__name__}. Give a file, a folder, a glob, "
                "a Hub name, a datasets.Dataset or a list of dicts."
            )
        if not len(data) or not all(map(_is_source, data)):
            return {self.split: [_from_rows(data, self.split)]}
        found: dict[str, list[Origin]] = {}
        for source in data:
            for side, origins in self.find(source).items():
                found.setdefault(side, []).extend(origins)
        return found

    def _at_address(self, given: Any) -> dict[str, list[Origin]]:
        place = File.at(given)
        if hub.is_saved_dataset(saved := without_wrapper(place)):
            return self._in_datasets(hub.load_saved(saved), saved.identity)
        if hub.is_hub_name(given) and not self.column_names:
            return self._in_datasets(hub.load_from_hub(given))
        found = find_files(place, self.formats, natural=self.natural)
        found.name_skipped(self.ledger)
        origins = list(map(self._from_file, found.files, found.names))
        named = splits_of_files(found.names)
        # A glob says which files are meant, unless it takes in training and held-out files alike.
        if found.kind == "folder" or "train" in named or self.splits_any_glob:
            self._name_doubtful_files(found.names, named)
            return self._by_split(named, origins)
        return {self.split: origins}

    def _name_doubtful_files(self, names: list[str], named: list[str | None]) -> None:
        """Such as "web_dev.jsonl", which is trained on."""
        words = zip(names, named, splits_of_keys(names), strict=True)
        doubtful = [name for name, split, word in words if not split and word in ("val", "test")]
        if doubtful and self.split == "train" and len(names) > 1:
            refuse_doubtful_files(names, named)
            role = "trained on, since a word within a longer name gives no split"
            self.ledger.note_choice(role, some(doubtful), "val= or test=")

    def _from_file(self, file: File, name: str) -> Origin:
        partition = partition_of(name)
        read = partial(read_file, file, column_names=self.column_names, partition=partition)
        return Origin(file.path, file.identity, file.stamp(), read, file, partition=partition)

    def _in_datasets(self, data: Any, folder: str | None = None) -> dict[str, list[Origin]]:
        """A `Dataset` or `DatasetDict`, and the folder that it was loaded from, if any."""
        if not isinstance(data, Mapping):
            return {self.split: [_from_dataset(data, self.split, folder)]}
        origins = [
            _from_dataset(dataset, str(name), folder and f"{folder}/{name}")
            for name, dataset in data.items()
        ]
        return self._by_split(splits_of_keys(map(str, data)), origins)

    def _by_split(self, named: list[str | None], origins: list[Origin]) -> dict[str, list[Origin]]:
        found: dict[str, list[Origin]] = {}
        for side, origin in zip(assign_splits(named, self.split), origins, strict=True):
            if side is not None and side in (self.split, "train", "val", "test"):
                found.setdefault(side, []).append(origin)
            else:
                self.ledger.close([origin.name], "file" if origin.file else "split", origin.name)
        for side, own in found.items():
            if self.split == "train" and side != self.split:
                shown = some(origin.name for origin in own)
                self.ledger.note_choice(f"the {side} split", shown, "a list of what to train on")
        return found


def _is_source(value: Any) -> bool:
    if isinstance(value, list):  # Rows, unless they are the messages of one chat.
        return bool(value) and all(
            isinstance(row, dict) and row.keys().isdisjoint(("role", "from", "speaker", "content"))
            for row in value
        )
    return is_address(value) or is_instance(value, "datasets", "Dataset")


def _has_no_rows(file: File, column_names: Sequence[str] | None) -> bool:
    """Whether a file of rows is blank, or holds only an empty list, a header or a schema."""
    size = file.size()
    if file.format not in FORMATS or size > _LARGEST_EMPTY_BYTES:
        return False
    if size and file.format in PARQUET_FORMATS:
        with open_parquet(file) as parquet:
            return parquet.metadata.num_rows == 0
    with file.open() as stream:
        head = stream.read(CHUNK_BYTES)
    if len(head) == CHUNK_BYTES:
        return False
    content = head.removeprefix(codecs.BOM_UTF8).strip()
    if file.format in DELIMITED_FORMATS:
        return len(content.splitlines()) <= (0 if column_names else 1)
    return b"".join(content.split()) in (b"", b"[]")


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
    return Origin(
        name, identity, stamp, lambda known: in_chunks(enumerate(rows(known), 1)), dataset=dataset
    )


def _from_rows(rows: Iterable[Any], name: str) -> Origin:
    lines = [as_json_line(row) for row in rows]
    digest = xxhash.xxh3_128()
    for line in lines:
        digest.update(line if isinstance(line, bytes) else b"\n")
    return Origin(
        name, f"rows {digest.hexdigest()}", None, lambda _: in_chunks(enumerate(lines, 1))
    )
