"""The one form into which every row is read, and helpers for the values that cells hold."""

import ast
import json
import reprlib
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from datamodules.common.limits import MAX_TOOL_NESTING
from datamodules.common.plain_text import printable
from datamodules.readers.json_rows import TOO_DEEP

Message = dict[str, Any]
# The issues for which a row is dropped.
Issue = Literal[
    "malformed",
    "unknown columns",
    "no reply",
    "empty reply",
    "unfinished reply",
    "marked bad",
    "unwanted role",
    "left out by convert",
    "unmatched pictures",
    "unreadable picture",
    "equal replies",
    "no shared prompt",
    "refused by the template",
    "unmaskable",
    "too long",
]

# In a message's text, it stands for a picture. Unicode sets it aside for programs' internal use.
PICTURE = "\ufdd2"
_SWITCH_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}

_short = reprlib.Repr()
_short.maxstring, _short.maxdict, _short.maxlist = 60, 12, 8


class Picture(NamedTuple):
    """A picture that can be used.

    Attributes:
        number: Its place in the store of pictures.
        identity: A hash of its pixels.
        token: What the template writes for it.
        text: What the processor puts in the place of that.
    """

    number: int
    identity: int
    token: str
    text: str


class Chat(NamedTuple):
    """One conversation, in OpenAI's form.

    Attributes:
        messages: Each has a `role` (system, user, assistant or tool), and text as its `content`
            unless it is a bare tool call. A reply may have `tool_calls`, its reasoning under both
            `reasoning_content` and `thinking`, and a `weight` of 0, which makes it context only.
            Where thoughts and text alternate, `content_parts` has them in order.
            Other keys of the row's messages, such as `name`, are passed on for the template.
        tools: The definitions of the tools, as {"type": "function", "function": ...}.
        template_kwargs: The row's own variables for the template.
        documents: The texts that the replies draw on, for a template that shows `documents`.
        pictures: One for each `PICTURE` in the messages: as the row gives it, and then a `Picture`.
    """

    messages: list[Message]
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] | None = None
    documents: list[Any] | None = None
    pictures: tuple[Any, ...] = ()


class TokenisedChat(NamedTuple):
    """A row that came with its own tokens and mask, and so needs no template."""

    ids: np.ndarray
    has_loss: np.ndarray


class BadChat(Exception):
    """One row cannot be used. It is dropped and reported under `kind`."""

    def __init__(self, reason: str, kind: Issue = "malformed") -> None:
        super().__init__(reason)
        self.kind = kind


def show_row(row: Any) -> str:
    return printable(_short.repr(row)[:1000])


def pop_first(fields: dict[str, Any], names: Iterable[str]) -> Any:
    """Takes out the first of these fields that is there."""
    for name in names:
        if name in fields:
            return fields.pop(name)
    return None


def without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """A copy without the nulls with which Arrow fills records."""
    return {name: value for name, value in record.items() if value is not None}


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
    """Returns `value` unless it is nested more than `MAX_TOOL_NESTING` deep."""
    level = [value]
    for _ in range(MAX_TOOL_NESTING + 1):
        level = [
            item
            for parent in level
            if type(parent) in (dict, list)
            for item in (parent.values() if type(parent) is dict else parent)
        ]
        if not level:
            return value
    raise BadChat(f"{TOO_DEEP} (over {MAX_TOOL_NESTING} levels)")
