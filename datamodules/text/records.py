"""Reads the rows of JSONL, JSON, CSV and parquet files, a chunk at a time."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from datamodules.errors import DataError
from datamodules.tables import read_table

CHUNK_BYTES = 2**19
CHUNK_ROWS = 512
MAX_ROW_BYTES = 8 * 2**20
WRAPPER_KEYS = ("data", "rows", "examples", "instances", "items", "train")
TOO_DEEP = "it is nested too deeply"


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a row that could not be parsed."""

    reason: str


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows, cheap to send to another process because JSON lines stay unparsed.

    Attributes:
        numbers: Each row's line in a JSONL or CSV file, else its position; counted from 1.
        rows: Parsed rows, or the bytes of JSON lines.
    """

    numbers: Sequence[int]
    rows: Sequence[Any]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Yields `(number, row)`; a row is whatever the JSON held, or `Unreadable`."""
        for number, row in zip(self.numbers, self.rows, strict=True):
            if type(row) is not bytes:
                yield number, row
            elif row and not row.isspace():
                yield number, _parse_line(row)


# Raw tabs and other control characters inside strings are common in hand-made files.
_decoder = json.JSONDecoder(strict=False)


def _parse_line(line: bytes) -> Any:
    if len(line) > MAX_ROW_BYTES:
        return Unreadable(f"it is larger than {MAX_ROW_BYTES >> 20} MiB")
    try:
        # Files that were joined with `cat` have a BOM on later lines too.
        text = line.removeprefix(codecs.BOM_UTF8).decode().strip().removesuffix(",")
        return _decoder.decode(text)
    except UnicodeDecodeError:
        return Unreadable("it is not UTF-8 text; save the file as UTF-8")
    except ValueError as error:
        return Unreadable(f"it is not valid JSON ({error})".replace("line 1 ", ""))
    except RecursionError:
        return Unreadable(TOO_DEEP)


def _open_zstd(path: Path) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def format_of(path: Path) -> str:
    """The suffix that tells a file's format: ".jsonl" for "a.JSONL.gz"."""
    is_compressed = path.suffix.lower() in DECOMPRESSORS
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file, decompressing it if its suffix says so."""
    opener = DECOMPRESSORS.get(path.suffix.lower(), lambda plain: plain.open("rb"))
    try:
        with opener(path) as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"{path} cannot be read ({error}). If it is damaged, copy it again.") from None


@contextmanager
def _decompressed(path: Path) -> Iterator[Path]:
    if path.suffix.lower() not in DECOMPRESSORS:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, path.stem)
        with open_bytes(path) as source, plain.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield plain


def read_file(path: Path, known_columns: Collection[str] = ()) -> Iterator[Chunk]:
    """Reads a file by its suffix; one that is not a table is taken for JSON or JSON lines.

    Args:
        path: The file, which may be compressed.
        known_columns: Names that help to tell a CSV file's header from a title above it.
    """
    if format_of(path) in (".csv", ".tsv"):
        with _decompressed(path) as plain:
            table = read_table(plain, known_columns)
            rows = table.rows(strip=False)
            yield from in_chunks((n, dict(zip(table.columns, row, strict=True))) for n, row in rows)
    elif format_of(path) in (".parquet", ".pq"):
        with _decompressed(path) as plain:
            yield from in_chunks(enumerate(_parquet_rows(plain), 1))
    elif (document := _json_document(path)) is not None:
        yield from in_chunks(enumerate(document, 1))
    else:
        yield from _json_lines(path)


def in_chunks(numbered_rows: Iterable[tuple[int, Any]]) -> Iterator[Chunk]:
    remaining = iter(numbered_rows)
    while some := list(islice(remaining, CHUNK_ROWS)):
        yield Chunk(*zip(*some, strict=True))


def _json_lines(path: Path) -> Iterator[Chunk]:
    first = 1
    with open_bytes(path) as file:
        while block := file.read(CHUNK_BYTES):
            rest = file.readline(MAX_ROW_BYTES + 1)
            lines = (block + rest).splitlines()
            # An oversized line is kept just long enough to be refused.
            while rest and not rest.endswith(b"\n"):
                rest = file.readline(CHUNK_BYTES)
            yield Chunk(range(first, first + len(lines)), lines)
            first += len(lines)


def _json_document(path: Path) -> list[Any] | None:
    """The rows of a file that is one JSON value or indented objects; None for JSON lines."""
    with open_bytes(path) as file:
        head = file.read(CHUNK_BYTES)
    lines = [line for line in head.splitlines()[:100] if line.strip(codecs.BOM_UTF8 + b" \t")]
    opening = b"".join(lines[:2]).removeprefix(codecs.BOM_UTF8).lstrip()[:1]
    whole = [isinstance(_parse_line(line), dict | list) for line in lines]
    if len(lines) > 1:
        is_array = opening == b"[" and not whole[0]
        is_lines = not is_array and any(
            is_whole and not line[:1].isspace() for is_whole, line in zip(whole, lines, strict=True)
        )
    else:
        is_lines = opening == b"{" and format_of(path) != ".json"
    if is_lines or opening not in (b"[", b"{"):
        return None
    try:
        with open_bytes(path) as file:
            values = list(_json_values(file.read().decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        if isinstance(error, DataError):
            raise
        if format_of(path) == ".jsonl":
            return None
        cause = TOO_DEEP if isinstance(error, RecursionError) else error
        raise DataError(f"{path} is not valid JSON: {cause}. Mend it there.") from None
    return _unwrap(values[0]) if len(values) == 1 else values


def _json_values(text: str) -> Iterator[Any]:
    visible = re.compile(r"\S")
    position = 0
    while start := visible.search(text, position):
        value, position = _decoder.raw_decode(text, start.start())
        yield value


def _unwrap(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    inner = (value[key] for key in WRAPPER_KEYS if isinstance(value.get(key), list))
    return next(inner, [value])


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(CHUNK_ROWS):
                yield from without_arrow_nulls(batch.to_pylist(), batch.schema)
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as parquet ({error}).") from None


def without_arrow_nulls(rows: Iterable[dict[str, Any]], schema: Any) -> Iterator[dict[str, Any]]:
    """Undoes Arrow's merging of schemas, which gives each tool the others' keys as nulls."""
    nested = [field.name for field in schema if str(field.type).count("struct<") > 1]
    for row in rows:
        yield row | {name: _without_nulls(row[name]) for name in nested}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
