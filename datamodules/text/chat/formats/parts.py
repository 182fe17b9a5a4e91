"""Reads what a message holds: text, thoughts, pictures and tool calls."""

import re
from typing import Any

from datamodules.common.names import column_key
from datamodules.text.chat.formats.chat import (
    BadChat,
    Message,
    as_list,
    as_structure,
    as_text,
    is_empty,
    pop_first,
    shallow,
    without_nulls,
)
from datamodules.text.chat.formats.fields import Reading
from datamodules.text.chat.formats.pictures import PART_KEYS, PICTURE_PARTS

Part = dict[str, Any]

# The kinds of part, as `column_key` spells them.
_TEXTS = ("text", "inputtext", "outputtext", "summarytext", "reasoningtext", "refusal", "json")
_THOUGHTS = ("thinking", "reasoning", "redactedthinking")
# These are refused wherever no vendor's function has read them, so that they never pass for data.
_OTHERS = ("inputaudio", "inputfile", "toolresult", "functionresponse", "functioncalloutput")
_KINDS = (*_TEXTS, *_THOUGHTS, *PICTURE_PARTS, *_OTHERS)

_TEXT_KEYS = ("text", "value", "content", "refusal", "json")
_CALL_ID_KEYS = ("call_id", "tool_call_id", "id")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")

# These match <tag>text</tag>, in linear time even where many tags are never closed.
WRITTEN_THOUGHT = re.compile(r"<(think)>((?:(?!<\1>).)*?)</\1>", re.S)
WRITTEN_CALL = re.compile(r"<(tool_calls?|function_?call|TOOLCALL)>((?:(?!<\1>).)*?)</\1>", re.S)


def listed_parts(content: Any, reading: Reading) -> list[Part]:
    """Each part as an object without nulls. Those of a kind in `ignore` are left out."""
    parts = []
    for given in as_list(content):
        if not isinstance(given, str | dict):
            raise _not_text(type(given).__name__)
        part = {"text": given} if isinstance(given, str) else without_nulls(given)
        if part and (_kind_of(part) in _TEXT_KEYS or not reading.ignores(_kind_of(part))):
            parts.append(part)
    return parts


def read_parts(content: Any, reading: Reading) -> list[tuple[str, str]]:
    """The texts and thoughts in their order, as ("text", ...) and ("thinking", ...)."""
    written = []
    for part in listed_parts(content, reading):
        kind = column_key(_kind_of(part))
        if kind in _TEXTS:
            written.append(("text", _pop_text(part)))
        elif kind in _THOUGHTS:
            thought = pop_first(part, ("thinking", "reasoning", *_TEXT_KEYS))
            if text := read_text([thought] if isinstance(thought, dict) else thought, reading):
                written.append(("thinking", text))
        elif kind in PICTURE_PARTS and reading.pictures:
            written.append(("text", reading.pictures.place_of(part)))
            part = {key: value for key, value in part.items() if key not in PART_KEYS}
        else:
            raise _not_text(_kind_of(part))
        part.pop("type", None)
        reading.close(part, "part key")
    return written


def read_text(value: Any, reading: Reading) -> str:
    """The text of a value that may be a list of parts."""
    if not are_parts(value, may_lack_type=True):
        return as_text(value)
    return "".join(text for _, text in read_parts(shallow(value), reading))


def are_parts(value: Any, may_lack_type: bool = False) -> bool:
    """Tells parts from data, such as a tool's list of search hits that each have a "text"."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict) or not item:
            return may_lack_type and isinstance(item, str)
        return bool(may_lack_type or item.get("type")) and column_key(_kind_of(item)) in _KINDS

    return type(value) is list and all(map(is_part, value))


def _kind_of(part: Part) -> str:
    """Its type. Gemini and Bedrock write none, and name the key that holds the part's value."""
    if part.get("type"):
        return str(part["type"])
    keys = [key for key, value in part.items() if value is not None and key != "type"]
    holders = [key for key in keys if key == "text" or type(part[key]) is dict]
    return next(iter(holders or keys or part))


def _not_text(kind: str) -> BadChat:
    return BadChat(
        f"a message has a part of type {kind[:60]!r}, and only text can be trained on (and "
        "pictures, if tokenizer is a vision-language processor)"
    )


def _pop_text(part: Part) -> str:
    if part.keys() - {"type"} and part.keys().isdisjoint(_TEXT_KEYS):
        raise BadChat(f"a text part has no text, only {', '.join(map(repr, part))}")
    key = next((key for key in _TEXT_KEYS if not is_empty(part.get(key))), None)
    if key == "text" and isinstance(part[key], dict):
        raise BadChat("a text part holds an object")
    return as_text(part.pop(key) if key else pop_first(part, _TEXT_KEYS))


def read_call(raw: Any, reading: Reading) -> dict[str, Any]:
    call = as_structure(raw, "tool calls")
    if not isinstance(call, dict):
        raise BadChat("a tool call has no function name")
    fields = without_nulls(call)
    fields.pop("type", None)
    call_id = pop_first(fields, _CALL_ID_KEYS)
    function = fields
    if isinstance(fields.get("function"), dict):
        function = without_nulls(fields.pop("function"))
    name, arguments = function.pop("name", None), pop_first(function, _ARGUMENT_KEYS)
    if not isinstance(name, str):
        raise BadChat("a tool call has no function name")
    if type(arguments) is not str or not arguments.strip():
        arguments = shallow(arguments or {})
    if fields or function:
        reading.close(fields | function, "tool call key")
    read = {} if call_id is None else {"id": call_id}
    read |= {"type": "function", "function": {"name": name, "arguments": arguments}}
    # Some templates print a call as JSON, so a call in OpenAI's form keeps its order of keys.
    return call if call == read else read


def without_repeated_markup(reply: Message) -> str:
    """A reply's text without the calls and the thought that the template adds from their fields."""
    thought, closing, text = reply["content"].rpartition("</think>")
    written = WRITTEN_THOUGHT.fullmatch((thought + closing).lstrip())
    if written and written[2].strip() == reply.get("reasoning_content", "").strip() != "":
        thought, closing, text = "", "", text.lstrip()
    names = {call["function"]["name"] for call in reply.get("tool_calls", ())}
    rest = WRITTEN_CALL.sub(
        lambda block: "" if any(name in block[2] for name in names) else block[0], text
    )
    return thought + closing + (text if rest == text else rest.rstrip())
