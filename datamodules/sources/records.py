"""Reads the rows of JSONL, JSON, CSV and parquet files, a chunk at a time."""

import bz2
import gzip
import io
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from datamodules.errors import DataError
from datamodules.sources.chunks import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    MAX_ROW_BYTES,
    Chunk,
    Unreadable,
    in_chunks,
)
from datamodules.sources.json_files import is_document, read_document, read_lines
from datamodules.sources.tables import read_table

__all__ = [
    "MAX_ROW_BYTES",
    "Chunk",
    "Unreadable",
    "format_of",
    "open_bytes",
    "read_file",
    "without_arrow_nulls",
]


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
        raise DataError(
            f"{path} cannot be read ({error}). If it is damaged, copy it again."
        ) from None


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
    else:
        with open_bytes(path) as file:
            head = file.read(CHUNK_BYTES)
        with open_bytes(path) as file:
            is_whole = is_document(head, format_of(path))
            yield from read_document(file, path) if is_whole else read_lines(file)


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
