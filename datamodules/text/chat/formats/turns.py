"""Reads the turns of a row: its context (messages, or a prompt), and then its target."""

import re
from typing import Any

from datamodules.common.names import column_key
from datamodules.text.chat.formats import logs
from datamodules.text.chat.formats.chat import (
    BadChat,
    Message,
)
from datamodules.text.chat.formats.messages import (
    is_message,
    read_messages,
    set_reasoning,
)
from datamodules.text.chat.formats.parts import are_parts, read_text
from datamodules.text.chat.formats.reading import Reading
from datamodules.text.chat.formats.row import Row
from datamodules.text.chat.formats.values import (
    as_list,
    as_structure,
    as_text,
    is_empty,
)

# A table's cell that holds messages, as JSON or as pandas prints them.
_WRITTEN_MESSAGES = re.compile(r"""\[?\s*\{\s*["'](role|from|content|value)["']\s*:""")
# Beside a chat that has its reply, these hold what the reply is graded against.
_REFERENCE_COLUMNS = ("solution", "answer")
# These hold a reply only in an API's form. Those of a multiple-choice question are none.
API_COLUMNS = ("choices", "candidates")


def take_turns(row: Row) -> list[Message]:
    """All the messages of a row; none if it has no shape that is understood."""
    layout = row.layout
    names_prompt = "prompt" in row.chosen and "prompt" in layout
    if "messages" in layout and not names_prompt and (messages := _take_messages(row)):
        return _with_target(messages, row) if "completion" in layout else messages
    is_only_prompt = row.reading.takes_prompts and "prompt" in layout and not _target_columns(row)
    if not _target_columns(row) and not is_only_prompt:
        # OpenAI's Responses keep a whole chat as their input.
        is_chat = _holds_messages(row.cells.get("input"))
        return read_messages(row.cells.pop("input"), row.reading) if is_chat else []
    if "prompt" not in layout:  # The target may be the whole chat, as in TRL's pairs.
        target = _take_target(row)
        return _continued([], target) if target and target[0]["role"] != "assistant" else []
    history = _read_history(row.take("history"), row.reading) if "history" in layout else []
    prompt = _take_prompt(row)
    return history + (prompt if is_only_prompt else _continued(prompt, _take_target(row)))


def _take_messages(row: Row) -> list[Message]:
    columns = row.filled("messages")
    if not columns:
        return []
    messages = read_messages(row.cells.pop(columns[0]), row.reading)
    row.state("messages", columns[0])
    for other in columns[1:]:
        if (
            _holds_messages(row.cells[other])
            and read_messages(row.cells[other], row.reading) != messages
        ):
            raise row.tie(columns[0], other, "messages")
    return messages


def _with_target(messages: list[Message], row: Row) -> list[Message]:
    """Messages, and a column beside them that may hold the reply to the last of them."""
    columns = [name for name in _target_columns(row) if not is_empty(row.cells[name])]
    # In a table that mixes shapes, a chat has both an empty prompt and an empty completion.
    is_other_shape = not columns and "prompt" in row.layout and not row.filled("prompt")
    if messages[-1]["role"] != "assistant" and _target_columns(row) and not is_other_shape:
        return _continued(messages, _take_target(row))
    if not columns:
        return messages
    if column_key(columns[0]) == column_key(row.chosen.get("completion", "")):
        row.reading.guess("the last reply", repr(columns[0]), "columns without 'completion'")
        return _continued(messages[:-1], _take_target(row))
    last = messages[-1]
    for column in columns:
        if column_key(column) not in _REFERENCE_COLUMNS:
            reply = _read_target(row.cells[column], row.reading)[-1]
            is_copy = reply.get("content", "").strip() in last.get("content", "")
            if not is_copy or ("tool_calls" in reply and "tool_calls" not in last):
                raise row.reading.error(
                    f"messages that end with a reply, and another reply in {column!r}. Pass "
                    f"columns={{'completion': {column!r}}} to train on that in its place, or "
                    f"ignore=[{column!r}] to train on the messages."
                )
    return messages


def _target_columns(row: Row) -> list[str]:
    columns = row.layout.get("completion", [])
    if "completion" in row.chosen:
        return columns
    return [
        column
        for column in columns
        if column not in API_COLUMNS or logs.is_response(row.cells[column], row.reading)
    ]


def _take_target(row: Row) -> list[Message]:
    columns = _target_columns(row)
    if len(columns) > 1:
        columns = [name for name in columns if not is_empty(row.cells[name])] or columns[:1]
        for other in columns[1:]:
            # A worked solution holds its short answer.
            is_short_form = (column_key(columns[0]), column_key(other)) == _REFERENCE_COLUMNS
            if row.cells[other] != row.cells[columns[0]] and not is_short_form:
                raise row.tie(columns[0], other, "completion")
    row.state("completion", columns[0])
    target = _read_target(row.cells.pop(columns[0]), row.reading)
    for column in row.layout.get("reasoning", ()):
        # In a request, an object under such a name holds the settings for reasoning.
        is_text = not is_empty(row.cells[column]) and type(row.cells[column]) not in (dict, bool)
        if is_text and "reasoning_content" not in target[-1]:
            set_reasoning(target[-1], read_text(row.cells.pop(column), row.reading))
    return target


def _read_target(value: Any, reading: Reading) -> list[Message]:
    if type(value) is str and not value.startswith(("{", "[")):
        return [{"role": "assistant", "content": value}]
    value = parsed_messages(value, reading)
    if logs.is_response(value, reading):
        value = logs.messages_in_response(value, reading)
    elif are_parts(value) or (are_parts([value]) and "text" in value):
        value = [{"role": "assistant", "content": value}]
    elif type(value) is not list:
        if type(value) is dict:
            logs.drop_failed_request(value)
            reading.guess("a reply that is an object", "its JSON text", "convert=")
        return [{"role": "assistant", "content": as_text(value)}]
    return read_messages(value, reading) or [{"role": "assistant", "content": ""}]


def _take_prompt(row: Row) -> list[Message]:
    if "prompt" not in row.chosen and "input" in row.layout.get("input", ()):
        # In OpenAI's Responses the prompt is `input`, and `user` is an account's name.
        has_account = row.layout["prompt"] == ["user"] and _has_api_response(row)
        if has_account or _holds_messages(row.cells["input"]):
            row.layout = {**row.layout, "prompt": ["input"], "input": []}
    columns = row.layout["prompt"]
    if len(columns) > 1:
        columns = row.filled("prompt") or columns[:1]
    row.state("prompt", columns[0])
    prompt = parsed_messages(row.cells.pop(columns[0]), row.reading)
    if type(prompt) is not str:
        if are_parts(prompt):
            prompt = read_text(prompt, row.reading)
        elif type(prompt) is list or is_message(prompt, row.reading):
            return read_messages(as_list(prompt), row.reading)
    text = as_text(prompt)
    for column in row.layout.get("input", ()):
        text = as_paragraphs(text, as_text(row.cells.pop(column)))
    for column in columns[1:]:
        other = as_text(row.cells[column])
        if column_key(column) == "question":  # The prompt may be only an instruction.
            del row.cells[column]
            text = text if other.strip() in text else as_paragraphs(text, other)
        elif other.strip() not in text and as_text(prompt).strip() not in other:
            raise row.tie(columns[0], column, "prompt")
    if not text.strip():
        raise BadChat("its prompt is empty")
    return [{"role": "user", "content": text}]


def _has_api_response(row: Row) -> bool:
    return any(logs.is_response(row.cells[name], row.reading) for name in _target_columns(row))


def parsed_messages(value: Any, reading: Reading) -> Any:
    """The messages that a cell of text spells out, or else the value as it is."""
    if type(value) is str and _WRITTEN_MESSAGES.match(value):
        try:
            parsed = as_structure(value, "messages")
        except BadChat:
            return value
        if all(is_message(entry, reading) for entry in as_list(parsed)):
            reading.guess("messages", "text that spells them out as JSON", "convert=")
            return parsed
    return value


def _read_history(value: Any, reading: Reading) -> list[Message]:
    history = as_structure(value, "history") or []
    if type(history) is not list or not all(type(turn) in (list, tuple) for turn in history):
        return read_messages(history, reading)
    if any(len(pair) != 2 for pair in history):
        raise BadChat("its history is not a list of [prompt, reply] pairs")
    return [
        {"role": role, "content": as_text(text)}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _continued(context: list[Message], target: list[Message]) -> list[Message]:
    """The context and then the target. Only the target is asked for, so only it has loss."""
    asked = [message["content"] for message in context if message["role"] == "user"][:1]
    repeats_context = target[0]["role"] in ("system", "user") and all(
        any(message.get("content") == text for message in target) for text in asked
    )
    if repeats_context:
        has_system = target[0]["role"] == "system"
        systems = [m for m in context[:1] if m["role"] == "system" and not has_system]
        start = max((at for at, m in enumerate(target) if m["role"] == "user"), default=0)
        context, target = systems + target[:start], target[start:]
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in context] + target


def _holds_messages(value: Any) -> bool:
    """Whether a value is a list of objects that have roles, and so no plain data."""
    first = value[0] if type(value) is list and value else None
    return isinstance(first, dict) and not first.keys().isdisjoint(("role", "from", "speaker"))


def as_paragraphs(first: str, second: str) -> str:
    if not second.strip():
        return first
    return f"{first}\n\n{second}" if first.strip() else second
