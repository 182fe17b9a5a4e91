"""Rows of JSON: JSON lines, arrays, or indented objects one after another.

Rows travel in chunks, in which JSON stays unparsed until whoever reads them asks, perhaps in
another process.
"""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import msgspec
import numpy as np

from datamodules.common.limits import MAX_DOCUMENT_BYTES, MAX_NESTING, MAX_ROW_BYTES
from datamodules.errors import DataError
from datamodules.sources.files import File

JSON_FORMATS = (".jsonl", ".ndjson", ".json")
CHUNK_BYTES = 2**19
CHUNK_ROWS = 1024
_LARGEST_CHUNK_BYTES = 4 * 2**20
TOO_DEEP = "it is nested too deeply"
TOO_LARGE = f"it is larger than {MAX_ROW_BYTES >> 20} MiB"

_SAMPLE_LINES = 100
# An array, perhaps under a key as in {"version": 1, "data": [...]}.
_KEYS = "data|rows|examples|instances|items|train"
_ARRAY_START = re.compile(rf'\s*(\{{[^\[\]{{}}]*?"({_KEYS})"\s*:\s*)?\[')
_MORE_ROWS = re.compile(rf'"({_KEYS}|val|valid|validation|dev|eval|test)"\s*:\s*\[\s*[{{\[]')
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_ESCAPED_COLON = re.compile(rb"\\u003[aA]")
# It only finds where a row ends. What is wrong within the row is found when that is parsed.
_skip_value = json.JSONDecoder(strict=False, parse_int=len).raw_decode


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
        if (parsed := _parse_sound_lines(self.rows)) is not None:
            yield from zip(self.numbers, parsed, strict=True)
            return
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


def _parse_sound_lines(lines: Sequence[Any]) -> list[Any] | None:
    """What `parse_line` gives for each, in half the time. None unless all are strict JSON.

    msgspec keeps only the last of a repeated key. The rows then have fewer colons than the lines,
    unless a colon that was written as an escape makes up for it.
    """
    if set(map(type, lines)) != {bytes} or max(map(len, lines)) > MAX_ROW_BYTES:
        return None
    try:
        rows = list(map(msgspec.json.decode, lines))
        kept = msgspec.json.encode(rows)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    given = b"".join(lines)
    colons = [np.count_nonzero(np.frombuffer(text, np.uint8) == ord(":")) for text in (given, kept)]
    return rows if colons[0] == colons[1] and not _ESCAPED_COLON.search(given) else None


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


def json_chunks(file: File) -> Iterator[Chunk]:
    """Streams the rows of a file, however it is laid out."""
    with file.open() as stream:
        head = stream.read(CHUNK_BYTES)
    with file.open() as stream:
        if _is_document(head, file.format):
            yield from _read_document(stream, file)
        else:
            yield from _read_lines(stream)


def read_json(file: File) -> list[Any]:
    """The values at the top of a file that is read whole: one for JSON, one a line for JSONL."""
    with file.open() as stream:
        content = bytearray()
        while block := stream.read(CHUNK_BYTES):
            content += block
            if len(content) > MAX_DOCUMENT_BYTES:
                raise DataError(
                    f"{file} is larger than {MAX_DOCUMENT_BYTES >> 20} MiB. Save it as CSV instead."
                )
    try:
        text = content.decode()
    except UnicodeDecodeError:
        raise DataError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    del content
    values, position = [], _end_of(_BETWEEN_VALUES, text, 0)
    while position < len(text):
        try:
            value, end = decode_json(text, position)
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, getattr(error, "pos", position)) + 1
            raise _invalid(file, line, _cause(error)) from None
        values.append(value)
        position = _end_of(_BETWEEN_VALUES, text, end)
    if not values:
        raise DataError(f"{file} is empty. It needs at least one row.")
    if _is_too_deep(values):
        raise DataError(f"{file} is refused: {TOO_DEEP}, over {MAX_NESTING} levels.")
    return values


def _is_too_deep(values: list[Any]) -> bool:
    """What the parser just manages could still exhaust the stack of whatever reads it next."""
    level = values
    for _ in range(MAX_NESTING):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
    return bool(level)


def _end_of(gap: re.Pattern[str], text: str, position: int) -> int:
    match = gap.match(text, position)
    return match.end() if match else position


def _cause(error: Exception) -> str:
    return TOO_DEEP if isinstance(error, RecursionError) else getattr(error, "msg", str(error))


def _invalid(file: File, line: int, cause: str) -> DataError:
    return DataError(f"{file}, line {line} is not valid JSON: {cause}. Fix that line.")


def _is_document(head: bytes, suffix: str) -> bool:
    """Whether a file that begins so has rows that span lines or share one, unlike JSON lines."""
    lines = [line for line in head.splitlines()[:_SAMPLE_LINES] if not is_blank(line)]
    first = b"".join(lines[:1]).removeprefix(codecs.BOM_UTF8).strip()
    whole = [isinstance(parse_line(line), dict | list) for line in lines]
    if first[:1] not in (b"[", b"{"):
        return False
    if len(lines) == 1:
        return suffix == ".json" or first[:1] == b"["
    if first[:1] == b"[" and not whole[0]:
        return suffix == ".json" or first == b"[" or first.endswith(b",")
    is_row = (ok and not line[:1].isspace() for ok, line in zip(whole, lines, strict=True))
    return not any(is_row) and (first == b"{" or suffix == ".json")


def _read_lines(file: IO[bytes]) -> Iterator[Chunk]:
    first = 1
    while block := file.read(CHUNK_BYTES):
        rest = file.readline(MAX_ROW_BYTES + 1)
        lines = (block + rest).splitlines()
        # An oversized line is kept just long enough to be refused.
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(CHUNK_BYTES)
        yield Chunk(range(first, first + len(lines)), lines)
        first += len(lines)


def _read_document(file: IO[bytes], path: File) -> Iterator[Chunk]:
    try:
        yield from in_chunks(_document_rows(io.TextIOWrapper(file, "utf-8-sig"), path))
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _document_rows(file: IO[str], path: File) -> Iterator[tuple[int, bytes]]:
    """Each row's JSON with its line; rows that share a line count on from it."""
    text = file.read(CHUNK_BYTES)
    array = _ARRAY_START.match(text)
    position, counted, line, number = array.end() if array else 0, 0, 1, 0
    while True:
        position = _end_of(_BETWEEN_ROWS, text, position)
        line, counted = line + text.count("\n", counted, position), position
        if array and text.startswith("]", position):
            rest = text[position + 1 :] + file.read(CHUNK_BYTES)
            if array[1] and (other := _MORE_ROWS.search(rest)):
                raise DataError(
                    f"{path} has rows under {array[2]!r}, and more under {other[1]!r}. "
                    "Save each list as a file of its own."
                )
            if array[1] or not rest.strip():
                return
            # Another array follows, as when files were joined with `cat`.
            text, counted, array = rest, 0, re.match(r"[\s\ufeff]*()\[", rest)
            position = array.end() if array else 0
            continue
        try:
            end = _skip_value(text, position)[1]
        except (ValueError, RecursionError) as error:
            held = len(text) - position
            may_go_on = isinstance(error, ValueError) and held <= MAX_ROW_BYTES
            # Doubling what is held keeps a long row from being parsed over and over.
            wanted = max(CHUNK_BYTES, min(held, MAX_ROW_BYTES - held))
            if may_go_on and (more := file.read(wanted)):
                text, position, counted = text[position:] + more, 0, 0
                continue
            if not array and position == len(text):
                return
            raise _broken(path, line, text[position:], error, position) from None
        number = max(line, number + 1)
        yield number, text[position:end].encode()
        position = end


def _broken(path: File, line: int, rest: str, error: Exception, offset: int) -> DataError:
    """In a document, unlike in JSON lines, nothing tells for sure where the next row begins."""
    cause, at = _cause(error), getattr(error, "pos", offset) - offset
    ran_out = cause.startswith("Unterminated") or at >= len(rest) - 8
    if ran_out and len(rest) > MAX_ROW_BYTES:
        return DataError(f"{path}, line {line}: a row is refused as {TOO_LARGE}. Remove it.")
    line += rest.count("\n", 0, at)
    cause = "it ends too early" if not rest.strip() else cause
    return _invalid(path, line, cause)
