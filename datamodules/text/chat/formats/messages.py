"""Reads messages in OpenAI's form, which is the one that chat templates read."""

from collections.abc import Mapping
from typing import Any

from datamodules.common.names import column_key
from datamodules.text.chat.formats import vendors
from datamodules.text.chat.formats.chat import (
    BadChat,
    Message,
    as_list,
    as_structure,
    as_switch,
    as_text,
    is_empty,
    pop_first,
    shallow,
    show_row,
    without_nulls,
)
from datamodules.text.chat.formats.fields import Reading
from datamodules.text.chat.formats.names import LOSS_MARKS
from datamodules.text.chat.formats.pictures import PART_KEYS, PICTURE_PARTS
from datamodules.text.chat.formats.vendors import CALL, RESULT, Part, kind_of

TOOLS_KEYS = ("tools", "functions")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_RESULT_KEYS = frozenset(("role", "content", "name", "tool_call_id"))
_CALLING_KEYS = frozenset(("role", "content", "tool_calls"))

# The kinds of part, as `column_key` spells them.
_TEXTS = ("text", "inputtext", "outputtext", "summarytext", "reasoningtext", "refusal", "json")
_THOUGHTS = ("thinking", "reasoning", "redactedthinking")
# These are refused wherever no vendor's function has read them, so that they never pass for data.
_OTHERS = ("inputaudio", "inputfile", "toolresult", "functionresponse", "functioncalloutput")
_KINDS = (*_TEXTS, *_THOUGHTS, *PICTURE_PARTS, *_OTHERS)

_TEXT_KEYS = ("text", "value", "content", "refusal", "json")
_CALL_ID_KEYS = ("call_id", "tool_call_id", "id")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_OUTPUT_KEYS = ("content", "output", "response", "result", "value")


def read_messages(raw: Any, reading: Reading) -> list[Message]:
    """Each result has a `role`, and text as its `content` unless it is a bare tool call."""
    raw = raw if type(raw) is list else as_structure(raw, "messages")
    if not isinstance(raw, list):
        raise BadChat("its messages are not a list")
    roles = reading.format.roles
    messages: list[Message] = []
    call_names: dict[str, str] = {}
    follows_item = False
    for entry in raw:
        if type(entry) is not dict:
            raise BadChat("a message is not an object with a role and content")
        # Nearly all messages are a role and a text, in OpenAI's words or ShareGPT's.
        if len(entry) == 2 and not follows_item:
            role = entry.get("role") or entry.get("from")
            content = entry.get("content") or entry.get("value")
            role = roles.get(role) if type(role) is str else None
            if type(content) is str and role in ("user", "assistant", "system"):
                messages.append({"role": role, "content": content})
                continue
        if not follows_item and not reading.ledger.ignore and _is_usual_tool_message(entry, roles):
            messages.append(without_nulls(entry))
            continue
        is_item, fields = vendors.is_item(entry), vendors.in_openai_form(entry, reading)
        for message in _read_message(fields, call_names, reading) if fields else ():
            previous = messages[-1]["role"] if messages else None
            # The items of one reply, such as its thought and its calls, follow each other.
            if (is_item or follows_item) and previous == message["role"] == "assistant":
                message = join_messages([messages.pop(), message])
            messages.append(message)
        follows_item = is_item
    return messages


def _is_usual_tool_message(raw: dict[str, Any], roles: Mapping[str, str | None]) -> bool:
    """Calls and results just as OpenAI writes them fill agents' logs, and need no change."""
    role, content, calls = raw.get("role"), raw.get("content"), raw.get("tool_calls", [])
    if role == "tool" == roles["tool"]:
        return type(content) is str and raw.keys() <= _RESULT_KEYS
    is_call = role == "assistant" == roles["assistant"] and content is None and type(calls) is list
    return (
        is_call and raw.keys() <= _CALLING_KEYS and calls != [] and all(map(_is_usual_call, calls))
    )


def _is_usual_call(call: Any) -> bool:
    function = call.get("function") if type(call) is dict else None
    if type(function) is not dict or len(call) != 3 or len(function) != 2:
        return False
    text: Any = function.get("arguments")
    are_texts = type(call.get("id")) is type(function.get("name")) is type(text) is str
    return are_texts and call.get("type") == "function" and text.strip() != ""


def join_messages(run: list[Message]) -> Message:
    """One message with the reasoning, the text and the calls of several that have one role."""
    joined = {key: value for message in run for key, value in message.items()}
    joined.pop("content_parts", None)
    for key in joined.keys() & {"content", "reasoning_content", "thinking"}:
        joined[key] = "\n\n".join(message[key] for message in run if message.get(key))
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for message in run for call in message.get("tool_calls", ())]
        if not joined.get("content"):
            joined.pop("content", None)
    if "weight" in joined:
        joined["weight"] = min(message.get("weight", 1) for message in run)
    return joined


def _read_message(fields: Message, call_names: dict[str, str], reading: Reading) -> list[Message]:
    """The message, after the results among its parts. `call_names` has each call's tool, by id."""
    role, content = fields.pop("role"), fields.pop("content", None)
    message: Message = {"role": role}
    calls = as_list(as_structure(fields.pop("tool_calls", None), "tool calls") or [])
    results = []
    if _holds_parts(content, role):
        parts = _read_parts(content, reading)
        calls = calls or [call for kind, call in parts if kind == CALL]
        results = [result for kind, result in parts if kind == RESULT]
        texts = [text for kind, text in parts if kind == "text"]
        content = "".join(texts) if texts or not (calls or results) else None
        _add_thoughts(message, [part for part in parts if part[0] in ("text", "thinking")])
    if (calls and role != "assistant") or (results and role == "assistant"):
        raise BadChat(f"a message of the role {role!r} has tool {'calls' if calls else 'results'}")
    if calls:
        message["tool_calls"] = calls = [_read_call(call, reading) for call in calls]
        call_names |= {str(call.get("id")): call["function"]["name"] for call in calls}
    for result in results:
        if name := call_names.get(str(result.get("tool_call_id"))):
            result.setdefault("name", name)
    holds_only_tools = role == "system" and not fields.keys().isdisjoint(TOOLS_KEYS)
    if content is None and role in ("user", "system") and not results and not holds_only_tools:
        raise BadChat(f"a {role} message has no content")
    if content is not None or not calls:
        message["content"] = as_text(content)
    if fields:
        _read_other_keys(fields, message, reading)
    if role == "assistant" and len(message) > 2 and "</" in message.get("content", ""):
        message["content"] = _without_repeated_markup(message)
    if results and content is None and "thinking" not in message:
        return [message | result for result in results] if role == "tool" else results
    return [*results, message]


def _holds_parts(content: Any, role: str) -> bool:
    """Whether a message's content is parts. That of a tool is more often data."""
    if not isinstance(content, list):
        return role != "tool" and isinstance(content, dict) and "type" in content
    kinds = (kind_of(part) for part in content if type(part) is dict)
    return role != "tool" or _are_parts(content) or any(k in vendors.RESULT_KINDS for k in kinds)


def _read_parts(content: Any, reading: Reading) -> list[tuple[str, Any]]:
    """Each part's kind, which is "text", "thinking", `CALL` or `RESULT`, and its value."""
    read: list[tuple[str, Any]] = []
    for given in as_list(content):
        if not isinstance(given, str | dict):
            raise _not_text(type(given).__name__)
        part = without_nulls(given) if isinstance(given, dict) else {"text": given}
        if kind_of(part) not in _TEXT_KEYS and reading.ignores(kind_of(part)):
            continue
        if not (part := vendors.plain_part(part, reading)):
            continue
        kind = kind_of(part)
        if kind == CALL:
            read.append((CALL, part.pop("value", None)))
        elif kind == RESULT:
            read.append((RESULT, _pop_result(part, reading)))
        elif column_key(kind) in _TEXTS:
            read.append(("text", _pop_text(part)))
        elif column_key(kind) in _THOUGHTS:
            thought = pop_first(part, ("thinking", "reasoning", *_TEXT_KEYS))
            if text := read_text([thought] if isinstance(thought, dict) else thought, reading):
                read.append(("thinking", text))
        elif column_key(kind) in PICTURE_PARTS and reading.pictures:
            read.append(("text", reading.pictures.place_of(part)))
            part = {key: value for key, value in part.items() if key not in PART_KEYS}
        else:
            raise _not_text(kind)
        part.pop("type", None)
        reading.close(part, "part key")
    return read


def read_text(value: Any, reading: Reading) -> str:
    """The text of a value that may be a list of parts."""
    if not _are_parts(value, may_lack_type=True):
        return as_text(value)
    parts = _read_parts(shallow(value), reading)
    if any(kind in (CALL, RESULT) for kind, _ in parts):
        raise BadChat("it has a tool call or result where only text can be")
    return "".join(text for _, text in parts)


def _are_parts(value: Any, may_lack_type: bool = False) -> bool:
    """Tells parts from data, such as a tool's list of search hits that each have a "text"."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict) or not item:
            return may_lack_type and isinstance(item, str)
        return bool(may_lack_type or item.get("type")) and column_key(kind_of(item)) in _KINDS

    return type(value) is list and all(map(is_part, value))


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


def _pop_result(part: Part, reading: Reading) -> Message:
    names = without_nulls({key: part.pop(key, None) for key in ("name", "tool_call_id")})
    may_lack_type = type(part.get("content")) is list
    value = pop_first(part, _OUTPUT_KEYS)
    text = read_text(value, reading) if _are_parts(value, may_lack_type) else as_text(value)
    return {"role": "tool", "content": text} | names


def _read_call(raw: Any, reading: Reading) -> dict[str, Any]:
    call = as_structure(raw, "tool calls")
    fields = without_nulls(call) if isinstance(call, dict) else {}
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


def _without_repeated_markup(reply: Message) -> str:
    """A reply's text without the calls and the thought that the template adds from their fields."""
    thought, closing, text = reply["content"].rpartition("</think>")
    written = vendors.WRITTEN_THOUGHT.fullmatch((thought + closing).lstrip())
    if written and written[2].strip() == reply.get("reasoning_content", "").strip() != "":
        thought, closing, text = "", "", text.lstrip()
    names = {call["function"]["name"] for call in reply.get("tool_calls", ())}
    rest = vendors.WRITTEN_CALL.sub(
        lambda block: "" if any(name in block[2] for name in names) else block[0], text
    )
    return thought + closing + (text if rest == text else rest.rstrip())


def _add_thoughts(message: Message, written: list[tuple[str, str]]) -> None:
    kinds = [kind for kind, _ in written]
    if "thinking" in kinds:
        set_reasoning(message, "".join(text for kind, text in written if kind == "thinking"))
        if "thinking" in kinds[1:]:
            message["content_parts"] = [{"type": kind, kind: text} for kind, text in written]


def set_reasoning(message: Message, text: str) -> None:
    """Templates differ in which name they read."""
    message["reasoning_content"] = message["thinking"] = text


def _read_other_keys(fields: dict[str, Any], message: Message, reading: Reading) -> None:
    role = message["role"]
    if role == "tool":
        message |= {key: fields.pop(key) for key in ("name", "tool_call_id") if key in fields}
    if fields.get("type") == "message":
        del fields["type"]
    for key in _REASONING_KEYS:
        if key in fields:
            text, known = read_text(fields[key], reading), message.get("reasoning_content")
            if not known:
                set_reasoning(message, text)
            if not known or text in ("", known):
                message.setdefault(key, text)
                del fields[key]
    _read_marks(fields, message, reading)
    if role == "system":  # The chat's reader takes the tools from there.
        message |= {key: fields.pop(key) for key in TOOLS_KEYS if key in fields}
    if "name" in fields:  # The template's code flags a speaker's name that it does not show.
        message["name"] = fields.pop("name")
    unread = {key: value for key, value in fields.items() if not reading.template_reads(role, key)}
    reading.close(unread, "message key")
    for key, value in fields.items():
        message.setdefault(key, value)


def _read_marks(fields: dict[str, Any], message: Message, reading: Reading) -> None:
    keys = [key for key in LOSS_MARKS if key in fields]
    if isinstance(fields.get("label"), bool):
        keys.append("label")
    for key in keys:
        value = fields.pop(key)
        is_trained = as_switch(value)
        if message["role"] == "assistant":
            if is_trained is None:
                raise BadChat(f"a message's {key} is {show_row(value)}, not 0 or 1")
            message["weight"] = min(message.get("weight", 1), int(is_trained))
        elif reading.trains_prompts and is_trained is False:
            raise reading.error(
                f"a {message['role']} message whose {key!r} says not to train on it, but "
                f"train_on='all' would. Pass train_on='assistant', or ignore=[{key!r}]."
            )
        elif is_trained is not reading.trains_prompts:
            reading.ledger.close([key], "mark on a prompt", reading.item)
