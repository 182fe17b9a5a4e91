"""Reads content that is a list of parts: text, thoughts, tool calls and tool results.

OpenAI, Anthropic, Mistral and LLaMA-Factory name a part's kind under "type". Gemini and Bedrock
name it by the key that holds the part's value.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from datamodules.common.names import column_key
from datamodules.text.chat.formats.chat import BadChat, Message
from datamodules.text.chat.formats.pictures import PART_KEYS, PICTURE_PARTS
from datamodules.text.chat.formats.reading import Reading
from datamodules.text.chat.formats.tools import CALL_ID_KEYS, NAME_KEYS, read_call
from datamodules.text.chat.formats.values import as_list, as_text, is_empty, pop_first, shallow

_TEXT_KEYS = ("text", "value", "content", "refusal", "json")
_THOUGHT_KEYS = ("thinking", "reasoning", "reasoningText", *_TEXT_KEYS)
_RESULT_KEYS = ("content", "output", "response", "result", "value")
_MEDIA_KINDS = ("image", "imageurl", "inputimage", "inputaudio", "inputfile")


@dataclass
class Content:
    """What the parts of one message hold.

    Attributes:
        written: Text and thoughts in their order, as ("text", ...) and ("thinking", ...).
    """

    written: list[tuple[str, str]] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)

    def joined(self, kind: str) -> str | None:
        texts = [text for its_kind, text in self.written if its_kind == kind]
        return "".join(texts) if texts else None


def read_parts(parts: Any, reading: Reading) -> Content:
    content = Content()
    for part in as_list(parts):
        if isinstance(part, str):
            content.written.append(("text", part))
            continue
        if not isinstance(part, dict):
            raise _not_text(type(part).__name__)
        fields = reading.open(part)
        if not fields:
            continue
        kind = _kind_of(fields)
        if kind in reading.ledger.ignore and kind not in _TEXT_KEYS:
            reading.ledger.ignored.add(kind)
            continue
        if reading.pictures and column_key(kind) in PICTURE_PARTS:
            content.written.append(("text", reading.pictures.place_of(fields)))
            reading.close({k: v for k, v in fields.items() if k not in PART_KEYS}, "part key")
            continue
        if (read := PART_READERS.get(column_key(kind))) is None:
            raise _not_text(kind)
        if fields.pop("type", None) is None and kind != "json" and type(fields[kind]) is dict:
            fields |= reading.open(fields.pop(kind))
        read(fields, content, reading)
        reading.close(fields, "part key")
    return content


def read_text(value: Any, reading: Reading) -> str:
    """The text of a value that may be a list of parts, but holds no tool call or result."""
    if not are_parts(value, may_lack_type=True):
        return as_text(value)
    content = read_parts(shallow(value), reading)
    if content.calls or content.results:
        raise BadChat("it has a tool call or result where only text can be")
    return "".join(text for _, text in content.written)


def are_parts(value: Any, may_lack_type: bool = False) -> bool:
    """Tells parts from data, such as a tool's list of search hits that each have a "text"."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict) or not item:
            return may_lack_type and isinstance(item, str)
        kind = column_key(_kind_of(item))
        is_named = may_lack_type or item.get("type") or kind in ("functionresponse", "toolresult")
        return bool(is_named) and (kind in PART_READERS or kind in _MEDIA_KINDS)

    return type(value) is list and all(map(is_part, value))


def _kind_of(part: dict[str, Any]) -> str:
    if part.get("type"):
        return str(part["type"])
    known = (key for key in part if part[key] is not None and column_key(key) in PART_READERS)
    return next(known, next(iter(part)))


def _not_text(kind: str) -> BadChat:
    return BadChat(
        f"a message has a part of type {kind[:60]!r}, and only text can be trained on (and "
        "pictures, if tokenizer is a vision-language processor)"
    )


def _read_text_part(fields: dict[str, Any], content: Content, reading: Reading) -> None:
    kind = "thinking" if fields.pop("thought", False) else "text"  # As Gemini marks a thought.
    if fields and fields.keys().isdisjoint(_TEXT_KEYS):
        raise BadChat(f"a text part has no text, only {', '.join(map(repr, fields))}")
    key = next((key for key in _TEXT_KEYS if not is_empty(fields.get(key))), None)
    value = fields.pop(key) if key else pop_first(fields, _TEXT_KEYS)
    if key == "text" and isinstance(value, dict) and "value" in value:  # OpenAI's threads.
        fields |= reading.open(value)
        value = fields.pop("value", None)
    content.written.append((kind, as_text(value)))


def _read_thought(fields: dict[str, Any], content: Content, reading: Reading) -> None:
    thought = pop_first(fields, _THOUGHT_KEYS)
    if is_empty(thought) and "summary" in fields:
        # OpenAI shows only a summary of most models' reasoning, as a list of paragraphs.
        paragraphs = as_list(fields.pop("summary"))
        thought = "\n\n".join(read_text([paragraph], reading) for paragraph in paragraphs)
    text = read_text([thought] if isinstance(thought, dict) else thought, reading)
    if text:
        content.written.append(("thinking", text))


def _read_call_part(fields: dict[str, Any], content: Content, reading: Reading) -> None:
    if "value" in fields and "name" not in fields:  # LLaMA-Factory holds the call as JSON.
        content.calls.append(read_call(fields.pop("value"), reading))
    else:
        content.calls.append(read_call(fields, reading))
        fields.clear()


def _read_result(fields: dict[str, Any], content: Content, reading: Reading) -> None:
    result: Message = {"role": "tool"}
    if (call_id := pop_first(fields, CALL_ID_KEYS)) is not None:
        result["tool_call_id"] = call_id
    if (name := pop_first(fields, NAME_KEYS)) is not None:
        result["name"] = name
    holds_parts = type(fields.get("content")) is list
    value = pop_first(fields, _RESULT_KEYS)
    is_text = are_parts(value, may_lack_type=holds_parts)
    result["content"] = read_text(value, reading) if is_text else as_text(value)
    content.results.append(result)


def _read_nothing(fields: dict[str, Any], content: Content, reading: Reading) -> None:
    """For a part that holds nothing that a model could read."""
    reading.ledger.close(["redacted thinking or cache point"], "part", reading.item)


# By the part's kind, as `column_key` spells it.
PART_READERS: dict[str, Callable[[dict[str, Any], Content, Reading], None]] = {
    **dict.fromkeys(("text", "inputtext", "outputtext", "refusal", "json"), _read_text_part),
    **dict.fromkeys(("summarytext", "reasoningtext"), _read_text_part),
    **dict.fromkeys(("thinking", "reasoning", "reasoningcontent"), _read_thought),
    **dict.fromkeys(("tooluse", "toolcall", "functioncall"), _read_call_part),
    **dict.fromkeys(("toolresult", "functionresponse", "functioncalloutput"), _read_result),
    **dict.fromkeys(("redactedthinking", "cachepoint"), _read_nothing),
}
