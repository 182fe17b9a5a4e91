"""The vendors' logs. Each vendor has one function, which gives a message or a part in one form.

OpenAI, Anthropic and Bedrock name their columns alike, so it is the names inside a message or a
part that choose its function. A key that the function does not know stays, and the summary then
names it. docs/chat.md prints `VENDORS`.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from datamodules.common.names import column_key
from datamodules.text.chat.formats.chat import (
    BadChat,
    Message,
    as_list,
    as_structure,
    is_empty,
    pop_first,
    shallow,
    show_row,
    without_nulls,
)
from datamodules.text.chat.formats.fields import Reading
from datamodules.text.chat.formats.names import KNOWN_COLUMNS, LOSS_MARKS

Part = dict[str, Any]

# The types of the parts that the vendors' functions give for a tool's call and for its result.
CALL, RESULT = "tool call", "tool result"

# The keys under which a log keeps a request, and those that lead from a response to its message.
REQUEST_KEYS = frozenset(
    ("request", "request_body", "body", "params", "modelInput", "input", "inputBodyJson")
)
RESPONSE_KEYS = ("choices", "candidates", "output", "message", "content", "body", "outputBodyJson")
STOP_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_REQUEST_COLUMNS = {*map(column_key, (*KNOWN_COLUMNS, *REQUEST_KEYS)), "images"}
_UNFINISHED = (
    *("length", "max_tokens", "model_context_window_exceeded", "incomplete", "in_progress"),
    *("content_filter", "content_filtered", "safety", "recitation", "guardrail_intervened"),
)

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_ITEMS = ("reasoning", "function_call", "function_call_output")
_GEMINI_CALLS = ("functionCall", "function_call")
_GEMINI_RESULTS = ("functionResponse", "function_response")
_BEDROCK_PARTS = ("reasoningContent", "toolUse", "toolResult", "cachePoint")
RESULT_KINDS = (RESULT, "tool_result", "toolResult", *_GEMINI_RESULTS)

# These match <tag>text</tag>, in linear time even where many tags are never closed.
WRITTEN_THOUGHT = re.compile(r"<(think)>((?:(?!<\1>).)*?)</\1>", re.S)
WRITTEN_CALL = re.compile(r"<(tool_calls?|function_?call|TOOLCALL)>((?:(?!<\1>).)*?)</\1>", re.S)

# Of the definitions of tools.
_WRAPPER_KEYS = ("functionDeclarations", "function_declarations", "toolSpec", "tools")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_CACHE_KEYS = ("cache_control", "cachePoint")


def from_chat_completions(message: Message, reading: Reading) -> Message:
    """A refusal has a key of its own, and so has the single call of older logs."""
    if "function_call" in message and not as_structure(message.get("tool_calls"), "tool calls"):
        message["tool_calls"] = message.pop("function_call")
    if "refusal" in message and message["role"] == "assistant" and is_empty(message["content"]):
        message["content"] = message.pop("refusal")
    return message


def from_responses(item: Part, reading: Reading) -> Message:
    """A thought, a call or a result is an item without a role, between the messages."""
    marks = {key: item.pop(key) for key in LOSS_MARKS if key in item}
    if item["type"] == "function_call_output":
        return {"role": "tool", "content": [_result(item, "call_id")]} | marks
    if item["type"] == "function_call":
        return {"role": "assistant", "tool_calls": [item]} | marks
    if is_empty(item.get("content")) and "summary" in item:
        # OpenAI shows only a summary of most models' reasoning, as a list of paragraphs.
        paragraphs = as_list(item.pop("summary"))
        item["content"] = [text for paragraph in paragraphs for text in ("\n\n", paragraph)][1:]
    return {"role": "assistant", "content": [item]} | marks


def from_sharegpt(message: Message, reading: Reading) -> Message:
    """A turn of calls is text: perhaps a thought, and then the calls as JSON, perhaps in tags."""
    text, opening = message.pop("content"), ""
    message["role"] = "assistant"
    if not isinstance(text, str):
        return message if text is None else message | {"tool_calls": text}
    if thought := WRITTEN_THOUGHT.match(text.lstrip()):
        text = text.lstrip()[thought.end() :]
        if any(reading.template_reads("assistant", k) for k in ("reasoning_content", "thinking")):
            message["reasoning_content"] = thought[2].strip("\n")
        else:
            opening = thought[0]
    blocks = [text]
    if not text.lstrip().startswith(("{", "[")) and WRITTEN_CALL.search(text):
        blocks = [block[2] for block in WRITTEN_CALL.finditer(text)]
        opening = (opening + WRITTEN_CALL.sub("", text)).strip()
    calls = [call for block in blocks for call in as_list(as_structure(block, "tool calls") or [])]
    return message | {"content": opening or None, "tool_calls": calls}


def from_anthropic(part: Part, reading: Reading) -> Part:
    """Calls are parts of a reply, and their results are parts of the next user turn."""
    if part.get("type") == "tool_result":
        return _result(part, "tool_use_id")
    return _call(part) if part.get("type") == "tool_use" else part


def from_gemini(part: Part, reading: Reading) -> Part:
    """A key says that a part is a call or a result, and a switch that its text is a thought."""
    is_thought = part.pop("thought", False)
    if call := _unwrapped(part, *_GEMINI_CALLS):
        return _call(call)
    if result := _unwrapped(part, *_GEMINI_RESULTS):
        return _result(result, "id")
    return part | {"type": "thinking"} if is_thought else part


def from_bedrock(part: Part, reading: Reading) -> Part:
    """Each part is an object under the name of its kind."""
    if call := _unwrapped(part, "toolUse"):
        return _call({"id": call.pop("toolUseId", None)} | call)
    if result := _unwrapped(part, "toolResult"):
        return _result(result, "toolUseId")
    if thought := _unwrapped(part, "reasoningContent"):
        return (_unwrapped(thought, "reasoningText") or thought) | {"type": "thinking"}
    if kind_of(part) == "cachePoint":
        reading.close({"cachePoint": part.pop("cachePoint", None)}, "part")
    return part


def from_llama_factory(part: Part, reading: Reading) -> Part:
    """A call is a part whose value is JSON."""
    if part.get("type") != "tool_call":
        return part
    return part | {"type": CALL} if "value" in part else _call(part)


class Vendor(NamedTuple):
    """A message or a part is this vendor's if it has one of these `names` in that `place`."""

    name: str
    read: Callable[[Part, Reading], Part]
    place: str
    names: tuple[str, ...]


VENDORS = (
    Vendor("OpenAI Responses", from_responses, "item", _ITEMS),
    Vendor("ShareGPT", from_sharegpt, "role", ("function_call",)),
    Vendor("Anthropic", from_anthropic, "part", ("tool_use", "tool_result")),
    Vendor("Gemini", from_gemini, "part", ("thought", *_GEMINI_CALLS, *_GEMINI_RESULTS)),
    Vendor("Bedrock Converse", from_bedrock, "part", _BEDROCK_PARTS),
    Vendor("LLaMA-Factory", from_llama_factory, "part", ("tool_call",)),
    Vendor("OpenAI Chat Completions", from_chat_completions, "key", ("function_call", "refusal")),
)
_READERS = {(vendor.place, name): vendor.read for vendor in VENDORS for name in vendor.names}


def in_openai_form(entry: dict[str, Any], reading: Reading) -> Message | None:
    """The message, with one of OpenAI's four roles. None for an item that is ignored."""
    message = without_nulls(entry)
    if is_item(message):
        kind = str(message["type"])
        if reading.ignores(kind):
            return None
        if kind not in _ITEMS:
            raise BadChat(f"a message has no role, and is of the type {kind[:60]!r}")
        message = _converted(message, "item", [kind], reading)
    # Gemini lets the user's role go unsaid.
    role = reading.role(pop_first(message, _ROLE_KEYS) or ("parts" in message and "user"))
    content = pop_first(message, _CONTENT_KEYS)
    message = reading.ledger.open(message) | {"role": role, "content": content}
    message = _converted(message, "role", [role], reading)
    return _converted(message, "key", message, reading)


def plain_part(part: Part, reading: Reading) -> Part:
    """A part as text, a thought, a picture, a `CALL` or a `RESULT`. It may be left empty."""
    return _converted(part, "part", [kind_of(part), *part], reading)


def kind_of(part: Part) -> str:
    """Its type. Gemini and Bedrock write none, and name the key that holds the part's value."""
    if part.get("type"):
        return str(part["type"])
    keys = [key for key, value in part.items() if value is not None and key != "type"]
    holders = [key for key in keys if type(part[key]) is dict]
    return "text" if "text" in keys else next(iter(holders or keys), "")


def _converted(record: Part, place: str, names: Iterable[str], reading: Reading) -> Part:
    read = next((_READERS[place, name] for name in names if (place, name) in _READERS), None)
    return read(record, reading) if read else record


def _unwrapped(part: Part, *keys: str) -> Part | None:
    """The fields of the object that a part has under one of these keys, and those beside it."""
    for key in keys:
        if type(part.get(key)) is dict:
            return {name: part[name] for name in part if name != key} | without_nulls(part[key])
    return None


def _call(call: Part) -> Part:
    return {"type": CALL, "value": call}


def _result(result: Part, id_key: str) -> Part:
    return {"tool_call_id": result.pop(id_key, None)} | result | {"type": RESULT}


def is_item(entry: dict[str, Any]) -> bool:
    return bool(entry.get("type")) and not any(map(entry.get, _ROLE_KEYS))


def is_message(value: Any) -> bool:
    """Tells a message, or an item of OpenAI's Responses, from the envelopes around it."""
    if type(value) is not dict:
        return False
    if any(map(value.get, _ROLE_KEYS)) or str(value.get("type")) in _ITEMS:
        return True
    return "parts" in value and all(type(part) is dict for part in as_list(value["parts"]))


def open_request(cells: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """A log's row with the fields of its request, such as `messages` and `tools`, as columns."""
    for key, request in cells.items():
        if key not in REQUEST_KEYS or type(request) is not dict:
            continue
        if any(request.get(name) for name in ("messages", "contents", *REQUEST_KEYS)):
            inner = without_nulls(reading.ledger.open(request))
            settings = [name for name in inner if column_key(name) not in _REQUEST_COLUMNS]
            reading.close({name: inner.pop(name) for name in settings}, "request key")
            outer = {name: value for name, value in cells.items() if name != key}
            replaced = [name for name in inner if outer.get(name, inner[name]) != inner[name]]
            reading.close({name: outer[name] for name in replaced}, "column")
            return open_request(outer | inner, reading)
    return cells


def open_response(value: Any, reading: Reading) -> list[Any]:
    """Opens the envelopes around a response's messages. A failed request has none."""
    if not all(type(entry) is dict for entry in as_list(value)):
        raise _no_message(value)
    entries = [without_nulls(entry) for entry in as_list(value)]
    if all(map(is_message, entries)):
        for entry in entries:
            drop_unfinished(entry, reading, (*STOP_KEYS, "status"))
        return [{"role": "assistant"} | entry if "parts" in entry else entry for entry in entries]
    fields = entries[0]
    if (key := next((key for key in RESPONSE_KEYS if fields.get(key)), None)) is None:
        raise _no_message(value)
    if len(entries) > 1:
        raise reading.error(
            f"{len(entries)} replies to choose from. Pick one with convert=, or save each in a row."
        )
    drop_unfinished(fields, reading, (*STOP_KEYS, "status"))
    messages = open_response(fields.pop(key), reading)
    reading.close(fields, "response key")
    return messages


def _no_message(value: Any) -> BadChat:
    reason = f"its reply {show_row(value)} is neither text nor a message. To train on it as text"
    return BadChat(f"{reason}, pass convert=", "no reply")


def drop_unfinished(fields: dict[str, Any], reading: Reading, keys: Collection[str]) -> None:
    """A reply that the server cut off would teach the model to stop in the middle."""
    for key in keys:
        if key in fields and key not in reading.ledger.ignore:
            reason = fields.pop(key)
            if str(reason).lower() in _UNFINISHED:
                raise BadChat(f"its reply was cut off: {key} is {reason!r}", "unfinished reply")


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
