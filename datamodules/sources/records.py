"""Reads the rows of JSONL, JSON, CSV and parquet files, a chunk at a time."""

from collections.abc import Collection, Iterator
from typing import Any

from datamodules.sources.chunks import CHUNK_BYTES, Chunk, Unreadable, in_chunks  # noqa: F401
from datamodules.sources.files import File
from datamodules.sources.json_files import is_document, read_document, read_lines
from datamodules.sources.parquet import parquet_rows
from datamodules.sources.tables import read_table

JSON_FORMATS = (".jsonl", ".ndjson", ".json")
TABLE_FORMATS = (".csv", ".tsv")
PARQUET_FORMATS = (".parquet", ".pq")
FORMATS = (*JSON_FORMATS, *TABLE_FORMATS, *PARQUET_FORMATS)


def format_of(path: Any) -> str:
    return File.at(path).format


def open_bytes(path: Any) -> Any:
    return File.at(path).open()


def read_file(file: File, known_columns: Collection[str] = ()) -> Iterator[Chunk]:
    """Reads a file by its suffix; one that is not a table is taken for JSON or JSON lines.

    Args:
        file: It may be compressed.
        known_columns: Names that help to tell a CSV file's header from a title above it.
    """
    if file.format in TABLE_FORMATS:
        yield from in_chunks(read_table(file, known_columns).records())
    elif file.format in PARQUET_FORMATS:
        yield from in_chunks(enumerate(parquet_rows(file), 1))
    else:
        with file.open() as stream:
            head = stream.read(CHUNK_BYTES)
        with file.open() as stream:
            if is_document(head, file.format):
                yield from read_document(stream, file)
            else:
                yield from read_lines(stream)
