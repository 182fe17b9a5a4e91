"""Reads what a message holds: text, thoughts, tool calls and results; and the tools' definitions.

OpenAI, Anthropic, Mistral and LLaMA-Factory name a part's kind under "type". Gemini and Bedrock
name it by the key that holds the part's value.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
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

_TEXT_KEYS = ("text", "value", "content", "refusal", "json")
_THOUGHT_KEYS = ("thinking", "reasoning", "reasoningText", *_TEXT_KEYS)
_RESULT_KEYS = ("content", "output", "response", "result", "value")
_MEDIA_KINDS = ("image", "imageurl", "inputimage", "inputaudio", "inputfile")
_CALL_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "toolCallId", "id")
_NAME_KEYS = ("name", "toolName")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
# Gemini and Bedrock wrap their definitions in these.
_WRAPPER_KEYS = ("functionDeclarations", "function_declarations", "toolSpec", "tools")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_CACHE_KEYS = ("cache_control", "cachePoint")


def _tagged(*tags: str) -> re.Pattern[str]:
    """Matches <tag>text</tag>, in linear time even where many tags are never closed."""
    return re.compile(rf"<({'|'.join(tags)})>((?:(?!<\1>).)*?)</\1>", re.S)


_WRITTEN_CALL = _tagged("tool_call", "tool_calls", "function_call", "functioncall", "TOOLCALL")
_WRITTEN_THOUGHT = _tagged("think")


@dataclass
class Content:
    """What the parts of one message hold.

    Attributes:
        written: Text and thoughts in their order, as ("text", ...) and ("thinking", ...).
    """

    written: list[tuple[str, str]] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def read_parts(parts: Any, reading: Reading) -> Content:
    content = Content()
    for part in as_list(parts):
        if isinstance(part, str):
            content.written.append(("text", part))
            continue
        if not isinstance(part, dict):
            raise _not_text(type(part).__name__)
        fields = without_nulls(part)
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
            fields |= without_nulls(fields.pop(kind))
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
    if key == "text" and isinstance(value, dict):
        raise BadChat("a text part holds an object")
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
    if (call_id := pop_first(fields, _CALL_ID_KEYS)) is not None:
        result["tool_call_id"] = call_id
    if (name := pop_first(fields, _NAME_KEYS)) is not None:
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


def read_definitions(value: Any, reading: Reading) -> list[dict[str, Any]]:
    """The tools of any API, each as {"type": "function", "function": ...}."""
    definitions = []
    for entry in as_list(shallow(as_structure(value, "tools")) or []):
        tool = as_structure(entry, "tools")
        if not isinstance(tool, dict):
            raise BadChat("its tools are not a list of objects")
        if "function" in tool:
            definitions.append(tool)
            continue
        fields = without_nulls(tool)
        if "name" in fields:
            definitions.append({"type": "function", "function": _bare_function(fields, reading)})
        elif "type" in fields:  # A tool that is built into a server, such as a web search.
            definitions.append(tool)
        else:
            definitions += read_definitions(pop_first(fields, _WRAPPER_KEYS), reading)
            reading.close(fields, "tool key")
    return definitions


def _bare_function(fields: dict[str, Any], reading: Reading) -> dict[str, Any]:
    reading.close({key: fields.pop(key) for key in _CACHE_KEYS if key in fields}, "tool key")
    if fields.get("type") in ("function", "custom"):
        del fields["type"]
    schema = pop_first(fields, _SCHEMA_KEYS)
    if isinstance(schema, dict) and "json" in schema:
        wrapper = without_nulls(schema)
        schema = as_structure(wrapper.pop("json", None), "tools")
        reading.close(wrapper, "tool key")
    return fields if schema is None else fields | {"parameters": schema}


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
    name, arguments = pop_first(function, _NAME_KEYS), pop_first(function, _ARGUMENT_KEYS)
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


def split_written_calls(text: str, reading: Reading) -> Message:
    """A ShareGPT `function_call`: perhaps a thought, then calls as JSON, perhaps in tags."""
    message: Message = {}
    opening = ""
    if thought := _WRITTEN_THOUGHT.match(text.lstrip()):
        text = text.lstrip()[thought.end() :]
        if any(reading.template_reads("assistant", k) for k in ("reasoning_content", "thinking")):
            message["reasoning_content"] = thought[2].strip("\n")
        else:
            opening = thought[0]
    written = [text]
    if not text.lstrip().startswith(("{", "[")) and _WRITTEN_CALL.search(text):
        written = [block[2] for block in _WRITTEN_CALL.finditer(text)]
        opening = (opening + _WRITTEN_CALL.sub("", text)).strip()
    if opening:
        message["content"] = opening
    parsed = (as_structure(calls, "tool calls") or [] for calls in written)
    return message | {"tool_calls": [call for calls in parsed for call in as_list(calls)]}


def without_repeated_markup(reply: Message) -> str:
    """A reply's text without the calls and the thought that the template adds from their fields."""
    thought, closing, text = reply["content"].rpartition("</think>")
    written = _WRITTEN_THOUGHT.fullmatch((thought + closing).lstrip())
    if written and written[2].strip() == reply.get("reasoning_content", "").strip() != "":
        thought, closing, text = "", "", text.lstrip()
    names = {call["function"]["name"] for call in reply.get("tool_calls", ())}
    rest = _WRITTEN_CALL.sub(
        lambda block: "" if any(name in block[2] for name in names) else block[0], text
    )
    return thought + closing + (text if rest == text else rest.rstrip())


def are_written_in(system_text: str, tools: list[dict[str, Any]]) -> bool:
    """Whether a system prompt already spells out every one of these definitions as JSON."""
    written = set(re.findall(r"""["']name["']: ?["']([^"']+)""", system_text))
    if not written or "parameters" not in system_text:
        return False
    functions = (tool.get("function") for tool in tools)
    return all(isinstance(f, dict) and str(f.get("name")) in written for f in functions)
