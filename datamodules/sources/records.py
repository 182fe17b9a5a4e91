"""Reads the rows of JSONL, JSON, CSV and parquet files, a chunk at a time."""

import codecs
from collections.abc import Collection, Iterator

from datamodules.sources.chunks import CHUNK_BYTES, Chunk, in_chunks
from datamodules.sources.files import File
from datamodules.sources.json_files import is_document, read_document, read_lines
from datamodules.sources.parquet import open_parquet, parquet_rows
from datamodules.sources.tables import read_table

JSON_FORMATS = (".jsonl", ".ndjson", ".json")
TABLE_FORMATS = (".csv", ".tsv")
PARQUET_FORMATS = (".parquet", ".pq")
FORMATS = (*JSON_FORMATS, *TABLE_FORMATS, *PARQUET_FORMATS)

# A larger file is not opened just to see whether it has rows.
_LARGEST_EMPTY_BYTES = 8192


def has_no_rows(file: File) -> bool:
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
    if file.format in TABLE_FORMATS:
        return len(content.splitlines()) <= 1
    return b"".join(content.split()) in (b"", b"[]")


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
