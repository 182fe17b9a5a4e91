"""Reads the text, lists and objects that cells hold, however a table or a library wrote them."""

import ast
import json
import reprlib
from collections.abc import Iterable
from typing import Any

from datamodules.common.plain_text import printable
from datamodules.readers.json_rows import TOO_DEEP
from datamodules.text.chat.formats.chat import BadChat

MAX_DEPTH = 64
_SWITCH_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}

_short = reprlib.Repr()
_short.maxstring, _short.maxdict, _short.maxlist = 60, 12, 8


def show_row(row: Any) -> str:
    return printable(_short.repr(row)[:1000])


def pop_first(fields: dict[str, Any], names: Iterable[str]) -> Any:
    """Takes out the first of these fields that is there."""
    for name in names:
        if name in fields:
            return fields.pop(name)
    return None


def is_missing(value: Any) -> bool:
    """None, or the NaN with which pandas fills an empty cell."""
    return value is None or value != value


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return not value if isinstance(value, list | dict) else is_missing(value)


def as_switch(value: Any) -> bool | None:
    """True or False, also from a number or a table's text. None for any other value."""
    if isinstance(value, str):
        word = value.strip().lower()
        try:
            value = _SWITCH_WORDS[word] if word in _SWITCH_WORDS else float(word)
        except ValueError:
            return None
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def as_list(value: Any) -> list[Any]:
    return value if type(value) is list else [value]


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    return json.dumps(shallow(value), ensure_ascii=False)


def as_structure(value: Any, what: str) -> Any:
    """A list or dict, also from a cell that holds it as JSON or as pandas prints it."""
    if not isinstance(value, str):
        return None if is_missing(value) else value
    if not value.strip():
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (RecursionError, MemoryError):
            raise BadChat(TOO_DEEP) from None
        except (ValueError, SyntaxError, TypeError):
            continue
    raise BadChat(f"its {what} are text that is not JSON")


def shallow(value: Any) -> Any:
    """Returns `value` unless it is nested more than `MAX_DEPTH` deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [
            item
            for parent in level
            if type(parent) in (dict, list)
            for item in (parent.values() if type(parent) is dict else parent)
        ]
        if not level:
            return value
    raise BadChat(f"{TOO_DEEP} (over {MAX_DEPTH} levels)")
