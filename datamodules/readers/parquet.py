"""Reads parquet files in batches of bounded size, and turns Arrow's rows into those of JSON."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any
from urllib.parse import unquote

from datamodules.cache import Cache, Draft
from datamodules.common import limits
from datamodules.errors import DataError
from datamodules.readers.delimited import refuse_repeated_columns
from datamodules.readers.json_rows import CHUNK_ROWS, Unreadable, parse_line
from datamodules.sources.files import File

PARQUET_FORMATS = (".parquet", ".pq")

Partition = dict[str, str | None]

_BATCH_BYTES = 64 << 20
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# A chunk with fewer values, or with more bytes for each of them, cannot grow much by repeating any.
_FEW_VALUES, _BYTES_OF_A_REPEAT = 256, 4
_SAMPLED_ROWS = 16


def partition_of(path: str) -> Partition:
    """The columns that Hive's folders, such as "region=north/", give to a file below them."""
    if File(path).format not in PARQUET_FORMATS:
        return {}
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        unquote(name): None if value == _NULL_PARTITION else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }


@contextmanager
def open_parquet(file: File) -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile`. A failure while it is read is an error that names it."""
    with _open(file) as (parquet, _):
        yield parquet


def parquet_batches(file: File, most_rows: int, most_bytes: int = _BATCH_BYTES) -> Iterator[Any]:
    """Arrow record batches. A file that would decode to far more than its size is refused first."""
    with _open(file) as (parquet, stream):
        room = max(limits.MAX_SMALL_PARQUET_BYTES, limits.MAX_PARQUET_EXPANSION * file.size())
        row_bytes = 1
        for number in range(parquet.num_row_groups):
            size = _decoded_bytes(stream, parquet.metadata, number)
            row_bytes = max(row_bytes, size // max(parquet.metadata.row_group(number).num_rows, 1))
            room -= size
            if room < 0:
                raise DataError(
                    f"{file} would decode to over {limits.MAX_PARQUET_EXPANSION:,} times its size. "
                    "Remove the value that it repeats, or save it in several files."
                )
        if row_bytes > limits.MAX_PARQUET_ROW_BYTES:
            raise DataError(
                f"{file} has rows of about {row_bytes >> 20:,} MiB, and the limit is "
                f"{limits.MAX_PARQUET_ROW_BYTES >> 20} MiB. Remove them, or cut them into several."
            )
        yield from parquet.iter_batches(max(min(most_rows, most_bytes // row_bytes), 1))


def parquet_rows(file: File) -> Iterator[dict[str, Any] | Unreadable]:
    for batch in parquet_batches(file, CHUNK_ROWS):
        yield from plain_rows(batch.to_pylist(), batch.schema)


def load_parquet(file: File, cache: Cache) -> Any:
    """A `Dataset` that is mapped from a copy in the cache, so that any row is quick to reach.

    `Dataset.from_parquet` would take the path for a glob, and misses some changes to the file.
    """
    import datasets
    import pyarrow

    def convert(draft: Draft) -> dict[str, Any]:
        with (
            open_parquet(file) as parquet,
            (draft.folder / "rows.arrow").open("wb") as target,
            pyarrow.ipc.new_stream(target, parquet.schema_arrow) as writer,
        ):
            for batch in parquet_batches(file, CHUNK_ROWS):
                writer.write_batch(batch)
        return {}

    entry = cache.entry("parquet", file.identity, {}, file.stamp(), convert)
    dataset = datasets.Dataset.from_file(str(entry.folder / "rows.arrow"))
    dataset.cache_entry = entry  # It keeps the file on disk for workers that start later.
    return dataset


@contextmanager
def _open(file: File) -> Iterator[tuple[Any, IO[bytes]]]:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        stream = stack.enter_context(file.open())
        if file.compression or file.is_in_zip:  # Parquet is read out of order.
            plain = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, plain)
            stream = plain
        try:
            parquet = pyarrow.parquet.ParquetFile(stream)
            refuse_repeated_columns(parquet.schema_arrow.names, file)
            yield parquet, stream
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise DataError(f"{file} cannot be read as parquet ({error}).") from None


def _decoded_bytes(stream: IO[bytes], metadata: Any, number: int) -> int:
    """The size of a row group in memory. Its metadata counts a repeated text only once."""
    group, total = metadata.row_group(number), 0
    for chunk in map(group.column, range(group.num_columns)):
        size = max(chunk.total_uncompressed_size, 4 * chunk.num_values)
        stored = chunk.total_compressed_size
        if chunk.has_dictionary_page:
            stored -= chunk.data_page_offset - chunk.dictionary_page_offset
        may_repeat = (
            chunk.num_values > _FEW_VALUES and stored < _BYTES_OF_A_REPEAT * chunk.num_values
        )
        if may_repeat and chunk.physical_type == "BYTE_ARRAY":
            size = max(size, _text_bytes(stream, metadata, number, chunk))
        total += size
    return total


def _text_bytes(stream: IO[bytes], metadata: Any, number: int, chunk: Any) -> int:
    """Read as a dictionary, each distinct text takes memory only once. Others are sampled."""
    import pyarrow.parquet

    path, rows = [chunk.path_in_schema], metadata.row_group(number).num_rows
    if not chunk.has_dictionary_page:
        plain = pyarrow.parquet.ParquetFile(stream, metadata=metadata)
        sample = next(plain.iter_batches(_SAMPLED_ROWS, [number], path))
        return sample.nbytes * rows // len(sample)
    encoded = pyarrow.parquet.ParquetFile(stream, metadata=metadata, read_dictionary=path)
    columns = encoded.read_row_group(number, path, use_threads=False).columns
    return sum(_expanded_bytes(array) for column in columns for array in column.chunks)


def _expanded_bytes(array: Any) -> int:
    import pyarrow
    import pyarrow.compute as pc

    if pyarrow.types.is_dictionary(array.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pyarrow.types.is_struct(array.type):
        return sum(map(_expanded_bytes, array.flatten()))
    return _expanded_bytes(array.values) if pyarrow.types.is_nested(array.type) else array.nbytes


def plain_rows(
    rows: list[dict[str, Any]], schema: Any, parse_json: bool = True
) -> Iterator[dict[str, Any] | Unreadable]:
    """Parses cells of Arrow's JSON type, and undoes Arrow's merging of nested records.

    That merging gives each tool in a list the keys of all the others, as nulls.

    Args:
        rows: As `to_pylist` gives them.
        schema: Their Arrow schema.
        parse_json: False if the JSON in the rows has been parsed already.
    """
    nested = {field.name: field.type for field in schema if _differs_from_json(str(field.type))}
    for row in rows:
        try:
            yield row | {
                name: _plain(row[name], kind, parse_json)
                for name, kind in nested.items()
                if name in row
            }
        except _BadJson as error:
            yield Unreadable(f"a cell of it is refused: {error}")


class _BadJson(Exception):
    """A cell of the JSON type that cannot be parsed."""


def _differs_from_json(arrow_type: str) -> bool:
    return arrow_type.count("struct<") > 1 or "arrow.json" in arrow_type


def _plain(value: Any, kind: Any, parse_json: bool) -> Any:
    if getattr(kind, "extension_name", None) == "arrow.json":
        if value is None or not parse_json:
            return value
        parsed = parse_line(value.encode())
        if isinstance(parsed, Unreadable):
            raise _BadJson(parsed.reason)
        return parsed
    if isinstance(value, dict) and hasattr(kind, "fields"):
        kinds = {field.name: field.type for field in kind.fields}
        return {
            key: _plain(item, kinds.get(key), parse_json)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type, parse_json) for item in value]
    return value
