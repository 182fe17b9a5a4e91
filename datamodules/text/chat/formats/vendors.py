"""The vendors' logs. Each vendor has one function, which gives messages in OpenAI's form.

OpenAI, Anthropic and Bedrock name their columns alike, so it is the names inside a message that
choose its function. A key that the function does not know stays, and the summary then names it.
docs/chat.md prints `VENDORS`.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from datamodules.common.names import column_key
from datamodules.text.chat.formats.chat import (
    NO_REPLY,
    UNFINISHED,
    BadChat,
    Message,
    as_list,
    as_structure,
    as_text,
    is_empty,
    pop_first,
    shallow,
    show_row,
    without_nulls,
)
from datamodules.text.chat.formats.fields import LOSS_MARKS, Reading
from datamodules.text.chat.formats.parts import (
    WRITTEN_CALL,
    WRITTEN_THOUGHT,
    Part,
    are_parts,
    listed_parts,
    read_text,
)

# The keys under which a log keeps a request, and those that lead from a response to its message.
REQUEST_KEYS = frozenset(
    ("request", "request_body", "body", "params", "modelInput", "input", "inputBodyJson")
)
RESPONSE_KEYS = ("choices", "candidates", "output", "message", "content", "body", "outputBodyJson")
STOP_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_UNFINISHED = (
    *("length", "max_tokens", "model_context_window_exceeded", "incomplete", "in_progress"),
    *("content_filter", "content_filtered", "safety", "recitation", "guardrail_intervened"),
)

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_ITEMS = ("reasoning", "function_call", "function_call_output")
_GEMINI_CALLS = ("functionCall", "function_call")
_GEMINI_RESULTS = ("functionResponse", "function_response")
_RESULTS = frozenset(("tool_result", "toolResult", *_GEMINI_RESULTS))
_RESULT_KEYS = ("content", "output", "response", "result", "value")

# Of the definitions of tools.
_WRAPPER_KEYS = ("functionDeclarations", "function_declarations", "toolSpec", "tools")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_CACHE_KEYS = ("cache_control", "cachePoint")


def from_chat_completions(message: Message, reading: Reading) -> list[Message]:
    """A refusal has a key of its own, and so has the single call of older logs."""
    if "function_call" in message and not message.get("tool_calls"):
        message["tool_calls"] = message.pop("function_call")
    if "refusal" in message and message["role"] == "assistant" and is_empty(message["content"]):
        message["content"] = message.pop("refusal")
    return [message]


def from_responses(item: Part, reading: Reading) -> list[Message]:
    """A thought, a call or a result is an item without a role, between the messages."""
    marks = reading.ledger.open({key: item.pop(key) for key in LOSS_MARKS if key in item})
    if item["type"] == "function_call_output":
        return [_tool_message(item, "call_id", reading) | {"role": reading.role("tool")} | marks]
    reply = {"role": reading.role("assistant")} | marks
    if item["type"] == "function_call":
        return [reply | {"tool_calls": [item]}]
    if is_empty(item.get("content")) and "summary" in item:
        # OpenAI shows only a summary of most models' reasoning, as a list of paragraphs.
        paragraphs = [read_text([part], reading) for part in as_list(item.pop("summary"))]
        item["content"] = "\n\n".join(paragraphs)
    return [reply | {"content": [item]}]


def from_anthropic(message: Message, reading: Reading) -> list[Message]:
    """Calls are parts of a reply, and their results are parts of the next user turn."""
    parts, calls, results = [], [], []
    for part in listed_parts(message["content"], reading):
        if part.get("type") == "tool_use":
            calls.append(part)
        elif part.get("type") == "tool_result":
            results.append(_tool_message(part, "tool_use_id", reading))
        else:
            parts.append(part)
    return _regrouped(message, parts, calls, results)


def from_gemini(message: Message, reading: Reading) -> list[Message]:
    """A key says that a part is a call or a result, and a switch that its text is a thought."""
    parts, calls, results = [], [], []
    for part in listed_parts(message["content"], reading):
        is_thought = part.pop("thought", False)
        if call := _unwrapped(part, *_GEMINI_CALLS):
            calls.append(call)
        elif result := _unwrapped(part, *_GEMINI_RESULTS):
            results.append(_tool_message(result, "id", reading))
        else:
            parts.append(part | {"type": "thinking"} if is_thought else part)
    return _regrouped(message, parts, calls, results)


def from_bedrock(message: Message, reading: Reading) -> list[Message]:
    """Each part is an object under the name of its kind."""
    parts, calls, results = [], [], []
    for part in listed_parts(message["content"], reading):
        if call := _unwrapped(part, "toolUse"):
            calls.append({"id": call.pop("toolUseId", None)} | call)
        elif result := _unwrapped(part, "toolResult"):
            results.append(_tool_message(result, "toolUseId", reading))
        elif thought := _unwrapped(part, "reasoningContent"):
            parts.append((_unwrapped(thought, "reasoningText") or thought) | {"type": "thinking"})
        elif "cachePoint" in part and "text" not in part:
            reading.close(part, "part")
        else:
            parts.append(part)
    return _regrouped(message, parts, calls, results)


def from_sharegpt(message: Message, reading: Reading) -> list[Message]:
    """A turn of calls is text: perhaps a thought, and then the calls as JSON, perhaps in tags."""
    text, opening = message.pop("content"), ""
    message["role"] = "assistant"
    if not isinstance(text, str):
        return [message if text is None else message | {"tool_calls": text}]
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
    return [message | {"content": opening or None, "tool_calls": calls}]


def from_llama_factory(message: Message, reading: Reading) -> list[Message]:
    """A call is a part whose value is JSON."""
    parts, calls = [], []
    for part in listed_parts(message["content"], reading):
        if part.get("type") != "tool_call":
            parts.append(part)
        elif "value" in part:
            calls.append(part.pop("value"))
            reading.close({key: part[key] for key in part if key != "type"}, "part key")
        else:
            calls.append(part)
    return _regrouped(message, parts, calls, [])


class Vendor(NamedTuple):
    """A message is this vendor's if it has one of these `names` as a key, item, role or part."""

    name: str
    read: Callable[[Message, Reading], list[Message]]
    place: str
    names: tuple[str, ...]


# The first that fits a message counts. A message that fits none is in OpenAI's form already.
VENDORS = (
    Vendor("OpenAI Responses", from_responses, "item", _ITEMS),
    Vendor("ShareGPT", from_sharegpt, "role", ("function_call",)),
    Vendor("Anthropic", from_anthropic, "part", ("tool_use", "tool_result")),
    Vendor("Gemini", from_gemini, "part", ("thought", *_GEMINI_CALLS, *_GEMINI_RESULTS)),
    Vendor(
        "Bedrock Converse",
        from_bedrock,
        "part",
        ("reasoningContent", "toolUse", "toolResult", "cachePoint"),
    ),
    Vendor("LLaMA-Factory", from_llama_factory, "part", ("tool_call",)),
    Vendor("OpenAI Chat Completions", from_chat_completions, "key", ("function_call", "refusal")),
)
_VENDOR_OF = {(v.place, name): number for number, v in enumerate(VENDORS) for name in v.names}


def in_openai_form(entry: dict[str, Any], reading: Reading) -> list[Message]:
    """The messages that one entry of a chat stands for. Each has one of OpenAI's four roles."""
    message = without_nulls(entry)
    if is_item(message):
        kind = str(message["type"])
        if reading.ignores(kind):
            return []
        if kind not in _ITEMS:
            raise BadChat(f"a message has no role, and is of the type {kind[:60]!r}")
        names = [("item", kind)]
    else:
        # Gemini lets the user's role go unsaid.
        role = reading.role(pop_first(message, _ROLE_KEYS) or ("parts" in message and "user"))
        content = pop_first(message, _CONTENT_KEYS)
        message = reading.ledger.open(message)
        names = [("role", role), *[("key", key) for key in message]]
        if type(content) in (list, dict):
            names += [("part", name) for name in _names_of_parts(content, role)]
        message["role"], message["content"] = role, content
    fitting = [_VENDOR_OF[name] for name in names if name in _VENDOR_OF]
    return VENDORS[min(fitting)].read(message, reading) if fitting else [message]


def holds_parts(content: Any, role: str) -> bool:
    """Whether a message's content is parts. That of a tool is more often data."""
    if role == "tool":
        return are_parts(content)
    return isinstance(content, list) or (isinstance(content, dict) and "type" in content)


def _names_of_parts(content: Any, role: str) -> set[str]:
    parts = [without_nulls(part) for part in as_list(content) if type(part) is dict]
    names = {name for part in parts for name in (str(part.get("type")), *part)}
    holds_results = type(content) is list and not names.isdisjoint(_RESULTS)
    return names if holds_results or holds_parts(content, role) else set()


def _unwrapped(part: Part, *keys: str) -> Part | None:
    """The fields of the object that a part has under one of these keys, and those beside it."""
    for key in keys:
        if type(part.get(key)) is dict:
            return {name: part[name] for name in part if name != key} | without_nulls(part[key])
    return None


def _tool_message(result: Part, id_key: str, reading: Reading) -> Message:
    """From a part that holds a tool's result. A `name` of None is yet to be found by the id."""
    message = {"role": "tool", "name": result.pop("name", None)}
    if id_key in result:
        message["tool_call_id"] = result.pop(id_key)
    may_lack_type = type(result.get("content")) is list
    value = pop_first(result, _RESULT_KEYS)
    text = read_text(value, reading) if are_parts(value, may_lack_type) else as_text(value)
    result.pop("type", None)
    reading.close(result, "part key")
    return message | {"content": text}


def _regrouped(
    message: Message, parts: list[Part], calls: list[Part], results: list[Message]
) -> list[Message]:
    """OpenAI keeps calls beside the content, and gives each result a message of its own."""
    if results and message["role"] == "assistant":
        raise BadChat("a reply holds a tool's result, which the model did not write")
    if results and not parts and not calls:
        message.pop("name", None)  # It is the user's, and not the tool's.
        return [message | result for result in results]
    if calls and not message.get("tool_calls"):
        message["tool_calls"] = calls
    return [*results, message | {"content": parts}]


def is_item(entry: dict[str, Any]) -> bool:
    return bool(entry.get("type")) and not any(map(entry.get, _ROLE_KEYS))


def is_message(value: Any) -> bool:
    """Tells a message, or an item of OpenAI's Responses, from the envelopes around it."""
    if type(value) is not dict:
        return False
    if any(map(value.get, _ROLE_KEYS)) or str(value.get("type")) in _ITEMS:
        return True
    return "parts" in value and all(type(part) is dict for part in as_list(value["parts"]))


def open_request(cells: dict[str, Any], known: Collection[str], reading: Reading) -> dict[str, Any]:
    """A log's row with the fields of its request, such as `messages` and `tools`, as columns.

    `known` are the keys of the columns that may hold a chat. Any other field is a setting.
    """
    for key, request in cells.items():
        if key not in REQUEST_KEYS or type(request) is not dict:
            continue
        if any(request.get(name) for name in ("messages", "contents", *REQUEST_KEYS)):
            inner = without_nulls(reading.ledger.open(request))
            settings = [name for name in inner if column_key(name) not in known]
            reading.close({name: inner.pop(name) for name in settings}, "request key")
            outer = {name: value for name, value in cells.items() if name != key}
            replaced = [name for name in inner if outer.get(name, inner[name]) != inner[name]]
            reading.close({name: outer[name] for name in replaced}, "column")
            return open_request(outer | inner, known, reading)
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
    return BadChat(f"{reason}, pass convert=", NO_REPLY)


def drop_unfinished(fields: dict[str, Any], reading: Reading, keys: Collection[str]) -> None:
    """A reply that the server cut off would teach the model to stop in the middle."""
    for key in keys:
        if key in fields and key not in reading.ledger.ignore:
            reason = fields.pop(key)
            if str(reason).lower() in _UNFINISHED:
                raise BadChat(f"its reply was cut off: {key} is {reason!r}", UNFINISHED)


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
