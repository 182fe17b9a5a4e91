"""Opens the envelopes in which APIs and their logs keep a request and its response."""

from collections.abc import Collection
from typing import Any

from datamodules.common.names import column_key
from datamodules.text.chat.formats.chat import (
    NO_REPLY,
    UNFINISHED,
    BadChat,
    as_list,
    as_structure,
    show_row,
    without_nulls,
)
from datamodules.text.chat.formats.fields import Reading
from datamodules.text.chat.formats.messages import is_message
from datamodules.text.chat.formats.parts import are_parts

REQUEST_KEYS = frozenset(
    ("request", "request_body", "body", "params", "modelInput", "input", "inputBodyJson")
)
# The keys that lead from a response to its message, and the APIs that use them.
_RESPONSE_KEYS = (
    "choices",  # OpenAI's Chat Completions.
    "candidates",  # Gemini.
    "output",  # OpenAI's Responses, and Bedrock.
    "message",  # Chat Completions, Bedrock, Ollama and Anthropic's batches.
    "content",  # Gemini.
    "body",  # OpenAI's batches.
    "outputBodyJson",  # Bedrock's invocation logs.
)
STOP_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
RESPONSE_STOP_KEYS = (*STOP_KEYS, "status")  # Outside a response, a status may mean anything.
_UNFINISHED = frozenset(
    (
        *("length", "max_tokens", "model_context_window_exceeded", "incomplete", "in_progress"),
        *("content_filter", "content_filtered", "safety", "recitation", "guardrail_intervened"),
    )
)
_RESPONSE_MARKS = ("candidates", "promptFeedback", "usage")
_MOST_ENVELOPES = 6


def unpack_request(row: dict[str, Any], reading: Reading, known: Collection[str]) -> dict[str, Any]:
    """The row with the fields of its request, such as `messages` and `tools`, as its columns.

    `known` has the keys of the columns that a chat is read from. The rest are the API's settings.
    """
    for key in row:
        if key in REQUEST_KEYS and (request := _request_in(key, row[key])):
            fields = {name: value for name, value in row.items() if name != key}
            inner = without_nulls(reading.ledger.open(request))
            settings = [n for n in inner if column_key(n) not in known and n not in REQUEST_KEYS]
            reading.close({name: inner.pop(name) for name in settings}, "request key")
            reading.close(
                {n: fields[n] for n in inner if fields.get(n, inner[n]) != inner[n]}, "column"
            )
            if isinstance(row[key], str):  # A table holds the response as text too.
                for name in fields.keys() & {"response", "response_body"}:
                    if str(fields[name]).startswith("{"):
                        fields[name] = as_structure(fields[name], "response's fields")
            return unpack_request(fields | inner, reading, known)
    return row


def _request_in(key: str, value: Any) -> dict[str, Any] | None:
    if key.startswith("request") and isinstance(value, str) and value.startswith("{"):
        value = as_structure(value, "request's fields")
    if not isinstance(value, dict):
        return None
    # An Alpaca row's `input` may be any object, so only a list of messages makes it a request.
    has_messages = type(value.get("messages") or value.get("contents")) is list
    is_envelope = "inputBodyJson" in value if key == "input" else REQUEST_KEYS & value.keys()
    return value if has_messages or is_envelope else None


def is_response(value: Any, reading: Reading, depth: int = _MOST_ENVELOPES) -> bool:
    """Whether a value is a message, or an API's envelope around one."""
    if type(value) is list:
        return depth > 0 and any(is_response(item, reading, depth - 1) for item in value)
    if type(value) is not dict or depth <= 0:
        return False
    if is_message(value, reading) or _is_reply_without_role(value):
        return True
    if value.get("type") in ("function_call", "reasoning"):  # Items of OpenAI's Responses.
        return True
    return any(is_response(value.get(key), reading, depth - 1) for key in _RESPONSE_KEYS)


def messages_in_response(value: Any, reading: Reading) -> list[Any]:
    """The raw messages of a value for which `is_response` holds."""
    entries = as_list(value)
    keys = [_key_to_message(entry, reading) for entry in entries]
    if not any(keys):
        return [_opened(entry, reading) for entry in entries]
    if len(entries) > 1:
        raise reading.error(
            f"{len(entries)} replies to choose from. Pick one with convert=, or save each in a row."
        )
    fields = _opened(entries[0], reading)
    inner = fields.pop(keys[0], None)
    reading.close(fields, "response key")
    return messages_in_response(inner, reading)


def drop_failed_request(response: Any) -> None:
    """A log keeps a server's error where the reply would be, and that must not be trained on."""
    if isinstance(response, dict):
        body = response.get("body", response)
        has_failed = isinstance(body, dict) and isinstance(body.get("error"), dict)
        if has_failed or not response.keys().isdisjoint(_RESPONSE_MARKS):
            raise BadChat(f"its response has no message: {show_row(response)}", NO_REPLY)


def drop_unfinished(fields: dict[str, Any], reading: Reading, keys: Collection[str]) -> None:
    """A reply that the server cut off would teach the model to stop in the middle."""
    for key in keys:
        if key in fields and key not in reading.ledger.ignore:
            reason = fields.pop(key)
            if type(reason) is str and reason.lower() in _UNFINISHED:
                raise BadChat(f"its reply was cut off: {key} is {reason!r}", UNFINISHED)


def _key_to_message(entry: Any, reading: Reading) -> str | None:
    if type(entry) is not dict or is_message(entry, reading):
        return None
    return next((key for key in _RESPONSE_KEYS if is_response(entry.get(key), reading)), None)


def _opened(entry: Any, reading: Reading) -> Any:
    if type(entry) is not dict:
        return entry
    fields = without_nulls(entry)
    drop_unfinished(fields, reading, RESPONSE_STOP_KEYS)
    return {"role": "assistant", **fields} if _is_reply_without_role(entry) else fields


def _is_reply_without_role(value: dict[str, Any]) -> bool:
    """As some loggers keep a response. A reply that is JSON may have a list of words there."""
    parts = value.get("content") or value.get("parts")
    if value.get("role") or value.get("type") or type(parts) is not list or not parts:
        return False
    return isinstance(parts[0], dict) and are_parts(parts, may_lack_type="parts" in value)
