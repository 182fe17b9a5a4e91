"""Reads messages in OpenAI's form, which is the one that chat templates read."""

from collections.abc import Mapping
from typing import Any

from datamodules.text.chat.formats.chat import (
    BadChat,
    Message,
    as_list,
    as_structure,
    as_switch,
    as_text,
    show_row,
    without_nulls,
)
from datamodules.text.chat.formats.fields import LOSS_MARKS, Reading
from datamodules.text.chat.formats.parts import (
    read_call,
    read_parts,
    read_text,
    without_repeated_markup,
)
from datamodules.text.chat.formats.vendors import holds_parts, in_openai_form, is_item

TOOLS_KEYS = ("tools", "functions")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_RESULT_KEYS = frozenset(("role", "content", "name", "tool_call_id"))
_CALLING_KEYS = frozenset(("role", "content", "tool_calls"))


def read_messages(raw: Any, reading: Reading) -> list[Message]:
    """Each result has a `role`, and text as its `content` unless it is a bare tool call."""
    raw = raw if type(raw) is list else as_structure(raw, "messages")
    if not isinstance(raw, list):
        raise BadChat("its messages are not a list")
    roles = reading.roles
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
        entry_is_item = is_item(entry)
        for fields in in_openai_form(entry, reading):
            message = _read_message(fields, call_names, reading)
            previous = messages[-1]["role"] if messages else None
            # The items of one reply, such as its thought and its calls, follow each other.
            if (entry_is_item or follows_item) and previous == message["role"] == "assistant":
                messages[-1] = join_messages([messages[-1], message])
            else:
                messages.append(message)
        follows_item = entry_is_item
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


def _read_message(fields: dict[str, Any], call_names: dict[str, str], reading: Reading) -> Message:
    """`call_names` has the tool of each call so far, by the call's id."""
    role, content = fields.pop("role"), fields.pop("content", None)
    message: Message = {"role": role}
    calls = as_list(as_structure(fields.pop("tool_calls", None), "tool calls") or [])
    if holds_parts(content, role):
        written = read_parts(content, reading)
        texts = [text for kind, text in written if kind == "text"]
        content = "".join(texts) if texts or not calls else None
        _add_thoughts(message, written)
    if calls:
        if role != "assistant":
            raise BadChat(f"a {role} message has tool calls")
        message["tool_calls"] = calls = [read_call(call, reading) for call in calls]
        call_names |= {str(call.get("id")): call["function"]["name"] for call in calls}
    if fields.get("name", "") is None:
        fields = without_nulls(fields | {"name": call_names.get(str(fields.get("tool_call_id")))})
    holds_only_tools = role == "system" and not fields.keys().isdisjoint(TOOLS_KEYS)
    if content is None and role in ("user", "system") and not holds_only_tools:
        raise BadChat(f"a {role} message has no content")
    if content is not None or not calls:
        message["content"] = as_text(content)
    if fields:
        _read_other_keys(fields, message, reading)
    if role == "assistant" and len(message) > 2 and "</" in message.get("content", ""):
        message["content"] = without_repeated_markup(message)
    return message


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
        if not fields:
            return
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
