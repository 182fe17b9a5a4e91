"""Rows on their way from a file to whoever reads them, perhaps in another process."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

CHUNK_BYTES = 2**19
CHUNK_ROWS = 1024
_LARGEST_CHUNK_BYTES = 4 * 2**20
MAX_ROW_BYTES = 8 * 2**20
TOO_DEEP = "it is nested too deeply"
TOO_LARGE = f"it is larger than {MAX_ROW_BYTES >> 20} MiB"


class RepeatedKey(ValueError):
    """One JSON object gives a key two different values, of which `json` would keep the last."""


def _object_from(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if record[key] is not value and record[key] != value:
                raise RepeatedKey(f"it has the key {key[:100]!r} twice, with different values")
    return record


# Raw tabs and other control characters inside strings are common in hand-made files.
decode_json = json.JSONDecoder(strict=False, object_pairs_hook=_object_from).raw_decode


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a row that could not be parsed."""

    reason: str


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows, cheap to send to another process because JSON stays unparsed.

    Attributes:
        numbers: Each row's line in a text file, else its position; counted from 1.
        rows: Parsed rows, or the bytes of their JSON.
    """

    numbers: Sequence[int]
    rows: Sequence[Any]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Yields `(number, row)`; a row is whatever the JSON held, or `Unreadable`."""
        for number, row in zip(self.numbers, self.rows, strict=True):
            if type(row) is not bytes:
                yield number, row
            elif not is_blank(row):
                yield number, parse_line(row)


def in_chunks(numbered_rows: Iterable[tuple[int, Any]]) -> Iterator[Chunk]:
    """A chunk ends at so many rows or, if they are long, at about so many bytes."""
    numbers, rows, size = [], [], 0
    for number, row in numbered_rows:
        numbers.append(number)
        rows.append(row)
        size += _rough_size(row)
        if len(rows) == CHUNK_ROWS or size >= _LARGEST_CHUNK_BYTES:
            yield Chunk(numbers, rows)
            numbers, rows, size = [], [], 0
    if rows:
        yield Chunk(numbers, rows)


def _rough_size(row: Any) -> int:
    if isinstance(row, dict):
        return sum(len(cell) for cell in row.values() if isinstance(cell, str))
    return len(row) if isinstance(row, bytes) else 0


def is_blank(line: bytes) -> bool:
    return line.isspace() or line in (b"", codecs.BOM_UTF8)


def parse_line(line: bytes) -> Any:
    if len(line) > MAX_ROW_BYTES:
        return Unreadable(TOO_LARGE)
    try:
        # Files that were joined with `cat` have a BOM on later lines too.
        text = line.removeprefix(codecs.BOM_UTF8).decode().strip()
        row, end = decode_json(text)
    except UnicodeDecodeError:
        return Unreadable("it is not UTF-8 text; save the file as UTF-8")
    except RepeatedKey as error:
        return Unreadable(str(error))
    except ValueError as error:
        return Unreadable(f"it is not valid JSON: {getattr(error, 'msg', error)}")
    except RecursionError:
        return Unreadable(TOO_DEEP)
    return row if text[end:] in ("", ",") else Unreadable("it is not valid JSON: more follows it")
