"""Turns whatever was given as `data` into origins of rows: files, data sets or lists."""

import glob
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from datamodules.cache import file_stamp
from datamodules.errors import DataError, MissingFileError
from datamodules.sources.chunks import CHUNK_ROWS, Chunk, Unreadable, in_chunks
from datamodules.sources.records import format_of, read_file, without_arrow_nulls

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".pq")
SPLIT_NAMES = {
    "train": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "eval": "val",
    "test": "test",
}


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
        path: The file, if it is one.
    """

    name: str
    identity: str
    stamp: Any
    chunks: Callable[[Collection[str]], Iterator[Chunk]]
    path: Path | None = None

    @property
    def namer(self) -> Namer:
        return Namer(self.name, self.path is not None)


def find_origins(
    data: Any, split: str = "train", formats: Collection[str] = FORMATS
) -> dict[str, list[Origin]]:
    """The origins of each split ("train", "val", "test") that `data` holds.

    Args:
        data: A file, folder, glob, Hub name, `datasets` object, DataFrame or list of rows, or a
            list of any of those.
        split: Where rows go unless `data` says otherwise, as a `DatasetDict` does, or a folder
            with train.jsonl and test.jsonl.
        formats: The suffixes that a folder is searched for.
    """
    if isinstance(data, str | os.PathLike):
        return _from_name(os.fspath(data), split, formats)
    if _is_a(data, "datasets", "DatasetDict"):
        return _by_split([(name, _from_dataset(rows, name)) for name, rows in data.items()], split)
    if _is_a(data, "datasets", "Dataset"):
        return {split: [_from_dataset(data, split)]}
    if _is_a(data, "pandas", "DataFrame"):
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
        for side, origins in find_origins(source, split, formats).items():
            found.setdefault(side, []).extend(origins)
    return found


def refuse_missing(data: Any) -> None:
    """Raises if `data` names a file that is not there, without reading anything."""
    for source in data if isinstance(data, list | tuple) and all(map(_is_source, data)) else [data]:
        if isinstance(source, str | os.PathLike):
            name = os.path.expanduser(source)
            if not os.path.exists(name) and not any(glob.iglob(name, recursive=True)):
                _refuse_unless_hub_name(name)


def _refuse_unless_hub_name(name: str) -> None:
    is_local = format_of(Path(name)) in (*FORMATS, ".txt", ".bin", ".npy") or os.path.isdir(
        name.split("/")[0]
    )
    if is_local or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise MissingFileError(f"No file matches {name}. A Hub name looks like 'owner/name'.")


def _is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` without importing a heavy library that the user is not using."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_source(value: Any) -> bool:
    if isinstance(value, list):  # Rows, unless they are the messages of one chat.
        return bool(value) and all(
            isinstance(row, dict) and row.keys().isdisjoint(("role", "from", "speaker", "content"))
            for row in value
        )
    return isinstance(value, str | os.PathLike) or _is_a(value, "datasets", "Dataset")


def _split_of(name: str) -> str | None:
    words = re.split(r"[^a-z]+", name.lower())
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)


def _by_split(named: list[tuple[str, Origin]], split: str) -> dict[str, list[Origin]]:
    """Sorts origins by their names. The result always has `split`."""
    sides = [_split_of(name) for name, _ in named]
    if split not in sides:
        # Only a clear name counts now: "test.txt" and "a_test.txt", but not "test_pilots.txt".
        words = (re.findall(r"([a-z]+)(?:[^a-z./]|of)*(?:[./]|$)", n.lower()) for n, _ in named)
        sides = [_split_of(" ".join(last_words)) for last_words in words]
    unnamed = "train" if split in sides else split
    found: dict[str, list[Origin]] = {}
    for side, (_, origin) in zip(sides, named, strict=True):
        found.setdefault(side or unnamed, []).append(origin)
    if split in found:
        return found
    # Evaluation data that has its own training split must not bring that along.
    sides_wanted = [side for side in found if side != "train"] or ["train"]
    return {split: [origin for side in sides_wanted for origin in found[side]]}


def _from_name(name: str, split: str, formats: Collection[str]) -> dict[str, list[Origin]]:
    path = Path(name).expanduser()
    if path.is_file():
        return {split: [_from_file(path)]}
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return find_origins(_datasets(name).load_from_disk(str(path)), split)
    if path.is_dir():
        files = [file for file in files_inside(path) if format_of(file) in formats]
        if not files:
            raise MissingFileError(f"{path} holds no {', '.join(formats)} file.")
        return _by_split([(file.as_posix(), _from_file(path / file)) for file in files], split)
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
    if origins := [_from_file(match) for match in matches if match.is_file()]:
        return {split: origins}
    _refuse_unless_hub_name(name)
    datasets = _datasets(name)
    try:
        return find_origins(datasets.load_dataset(name), split)
    except (OSError, ValueError) as error:
        raise MissingFileError(f"{name} is no file, and the Hub did not give it: {error}") from None


def files_inside(folder: Path) -> list[Path]:
    """Relative to the folder, at any depth, without hidden ones."""
    files = (file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file())
    return [file for file in files if not _is_hidden(file)]


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _datasets(name: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise DataError(f"Reading {name} needs `pip install datasets`.") from None
    return datasets


def _from_file(path: Path) -> Origin:
    identity = str(path.resolve())
    return Origin(str(path), identity, file_stamp([identity]), partial(read_file, path), path)


def _from_dataset(dataset: Any, name: str) -> Origin:
    def rows() -> Iterator[dict[str, Any]]:
        has_transform = dataset.format["type"] == "custom"
        for batch in (dataset if has_transform else dataset.with_format(None)).iter(CHUNK_ROWS):
            cells = zip(*batch.values(), strict=True)
            yield from (dict(zip(batch, row, strict=True)) for row in cells)

    def chunks(_: Collection[str]) -> Iterator[Chunk]:
        return in_chunks(enumerate(without_arrow_nulls(rows(), dataset.features.arrow_schema), 1))

    return Origin(name, f"dataset {dataset._fingerprint}", None, chunks)


def _from_rows(rows: Iterable[Any], name: str) -> Origin:
    lines = [_as_json_line(row) for row in rows]
    digest = xxhash.xxh3_128()
    for line in lines:
        digest.update(line if isinstance(line, bytes) else b"\n")
    return Origin(
        name, f"rows {digest.hexdigest()}", None, lambda _: in_chunks(enumerate(lines, 1))
    )


def _as_json_line(row: Any) -> bytes | Unreadable:
    try:
        return _encoder.encode(row).encode()
    except (TypeError, ValueError, RecursionError) as error:
        return Unreadable(f"it is not plain data ({error})")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("tolist", "model_dump", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    return None  # Such as pandas' NA, or a picture in a column that nobody reads.


_encoder = json.JSONEncoder(default=_plain)
