"""Brings tool definitions, calls and results into OpenAI's form."""

import re
from typing import Any

from datamodules.text.chat.formats.chat import BadChat, Message
from datamodules.text.chat.formats.reading import Reading
from datamodules.text.chat.formats.values import as_list, as_structure, pop_first, shallow

CALL_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "toolCallId", "id")
NAME_KEYS = ("name", "toolName")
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
        fields = reading.open(tool)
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
        wrapper = reading.open(schema)
        schema = as_structure(wrapper.pop("json", None), "tools")
        reading.close(wrapper, "tool key")
    return fields if schema is None else fields | {"parameters": schema}


def read_call(raw: Any, reading: Reading) -> dict[str, Any]:
    if _is_usual_call(raw):
        return raw
    call = as_structure(raw, "tool calls")
    if not isinstance(call, dict):
        raise BadChat("a tool call has no function name")
    fields = reading.open(call)
    fields.pop("type", None)
    call_id = pop_first(fields, CALL_ID_KEYS)
    function = fields
    if isinstance(fields.get("function"), dict):
        function = reading.open(fields.pop("function"))
    name, arguments = pop_first(function, NAME_KEYS), pop_first(function, _ARGUMENT_KEYS)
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


def _is_usual_call(call: Any) -> bool:
    """Whether it is just as OpenAI writes it, as most are."""
    if type(call) is not dict or len(call) != 3 or call.get("type") != "function":
        return False
    function = call.get("function")
    if type(function) is not dict or len(function) != 2 or call.get("id") is None:
        return False
    arguments = function.get("arguments")
    return type(function.get("name")) is str and type(arguments) is str and arguments.strip() != ""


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
