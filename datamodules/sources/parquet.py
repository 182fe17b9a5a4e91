"""Opens parquet files, and turns Arrow's rows into what the same rows would be in JSON."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from datamodules.errors import DataError
from datamodules.sources.chunks import CHUNK_ROWS, Unreadable, parse_line
from datamodules.sources.files import File
from datamodules.sources.tables import refuse_repeated_columns

_BATCH_BYTES = 64 * 2**20


@contextmanager
def open_parquet(file: File) -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile`. A failure while it is read is an error that names it."""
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
            yield parquet
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise DataError(f"{file} cannot be read as parquet ({error}).") from None


def parquet_rows(file: File) -> Iterator[dict[str, Any] | Unreadable]:
    with open_parquet(file) as parquet:
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        row_bytes = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
        if row_bytes > _BATCH_BYTES:
            raise DataError(
                f"{file} has rows of about {row_bytes >> 20:,} MiB, and the limit is "
                f"{_BATCH_BYTES >> 20} MiB. Remove them, or cut them into several."
            )
        for batch in parquet.iter_batches(min(CHUNK_ROWS, _BATCH_BYTES // max(row_bytes, 1))):
            yield from plain_rows(batch.to_pylist(), batch.schema)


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
    nested = {field.name: field.type for field in schema if _needs_mending(str(field.type))}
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


def _needs_mending(arrow_type: str) -> bool:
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
