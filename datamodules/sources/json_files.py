"""Streams the rows of JSON lines, of a JSON array, or of indented objects one after another."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from datamodules.errors import DataError
from datamodules.sources.chunks import (
    CHUNK_BYTES,
    MAX_ROW_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    Chunk,
    decode_json,
    in_chunks,
    is_blank,
    parse_line,
)
from datamodules.sources.files import File

MAX_DOCUMENT_BYTES = 512 * 2**20
MAX_DOCUMENT_DEPTH = 100

_SAMPLE_LINES = 100
# An array, perhaps under a key as in {"version": 1, "data": [...]}.
_KEYS = "data|rows|examples|instances|items|train"
_ARRAY_START = re.compile(rf'\s*(\{{[^\[\]{{}}]*?"({_KEYS})"\s*:\s*)?\[')
_MORE_ROWS = re.compile(rf'"({_KEYS}|val|valid|validation|dev|eval|test)"\s*:\s*\[\s*[{{\[]')
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
# It only finds where a row ends. What is wrong within the row is found when that is parsed.
_skip_value = json.JSONDecoder(strict=False, parse_int=len).raw_decode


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
        raise DataError(f"{file} is refused: {TOO_DEEP}, over {MAX_DOCUMENT_DEPTH} levels.")
    return values


def _is_too_deep(values: list[Any]) -> bool:
    """What the parser just manages could still exhaust the stack of whatever reads it next."""
    level = values
    for _ in range(MAX_DOCUMENT_DEPTH):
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
    return DataError(f"{file}, line {line} is not valid JSON: {cause}. Mend it there.")


def is_document(head: bytes, suffix: str) -> bool:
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


def read_lines(file: IO[bytes]) -> Iterator[Chunk]:
    first = 1
    while block := file.read(CHUNK_BYTES):
        rest = file.readline(MAX_ROW_BYTES + 1)
        lines = (block + rest).splitlines()
        # An oversized line is kept just long enough to be refused.
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(CHUNK_BYTES)
        yield Chunk(range(first, first + len(lines)), lines)
        first += len(lines)


def read_document(file: IO[bytes], path: File) -> Iterator[Chunk]:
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
