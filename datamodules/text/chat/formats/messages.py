"""Brings the messages of any dialect into OpenAI's form, which chat templates read."""

from collections.abc import Mapping
from typing import Any

from datamodules.text.chat.formats.chat import (
    UNWANTED_ROLE,
    BadChat,
    Message,
    as_list,
    as_structure,
    as_switch,
    as_text,
    is_empty,
    pop_first,
    show_row,
    without_nulls,
)
from datamodules.text.chat.formats.fields import LOSS_MARKS, Reading
from datamodules.text.chat.formats.parts import (
    are_parts,
    read_call,
    read_parts,
    read_text,
    split_written_calls,
    without_repeated_markup,
)

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
CALL_KEYS = ("tool_calls", "function_call")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TOOLS_KEYS = ("tools", "functions")
_RESULT_KEYS = frozenset(("role", "content", "name", "tool_call_id"))
_CALLING_KEYS = frozenset(("role", "content", "tool_calls"))
# OpenAI's Responses list these beside messages. Each is read as a message with that one part.
ITEM_ROLES = {
    "reasoning": "assistant",
    "function_call": "assistant",
    "function_call_output": "tool",
}


def is_message(value: Any) -> bool:
    """Tells a message, or an item of OpenAI's Responses, from the envelopes around it."""
    if type(value) is not dict:
        return False
    if any(map(value.get, ROLE_KEYS)) or str(value.get("type")) in ITEM_ROLES:
        return True
    return "parts" in value and all(type(part) is dict for part in as_list(value["parts"]))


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
        is_item = bool(entry.get("type")) and not any(map(entry.get, ROLE_KEYS))
        if is_item:
            entry = _item_as_message(entry, reading)
        for message in _read_message(entry, call_names, reading) if entry else ():
            previous = messages[-1]["role"] if messages else None
            if (is_item or follows_item) and previous == message["role"] == "assistant":
                messages[-1] = join_messages([messages[-1], message])
            else:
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


def _item_as_message(item: dict[str, Any], reading: Reading) -> dict[str, Any] | None:
    kind = str(item["type"])
    if kind in reading.ledger.ignore:
        reading.ledger.ignored.add(kind)
        return None
    if kind not in ITEM_ROLES:
        raise BadChat(f"a message has no role, and is of the type {kind[:60]!r}")
    part = dict(item)
    marks = {key: part.pop(key) for key in LOSS_MARKS if key in part}
    return {"role": ITEM_ROLES[kind], "content": [part], **marks}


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


def _read_message(
    raw: dict[str, Any], call_names: dict[str, str], reading: Reading
) -> list[Message]:
    """The message, after any tool results among its parts. `call_names` are the calls so far."""
    fields = without_nulls(raw)
    # Gemini lets the user's role go unsaid.
    role = _read_role(pop_first(fields, ROLE_KEYS) or ("parts" in fields and "user"), reading)
    content = pop_first(fields, CONTENT_KEYS)
    fields = reading.ledger.open(fields)
    if role == "function_call":
        role = "assistant"
        if isinstance(content, str):
            fields |= split_written_calls(content, reading)
        elif content is not None:
            fields["tool_calls"] = content
        content = fields.pop("content", None)
    message: Message = {"role": role}
    calls: list[Any] = []
    while not fields.keys().isdisjoint(CALL_KEYS) and not calls:
        written = as_structure(pop_first(fields, CALL_KEYS), "tool calls")
        calls = [read_call(call, reading) for call in as_list(written or [])]

    results: list[Message] = []
    if role != "tool" and isinstance(content, dict) and "type" in content:
        content = [content]
    if isinstance(content, list) and (role != "tool" or are_parts(content)):
        parts = read_parts(content, reading)
        results, calls = parts.results, calls or parts.calls
        texts = [text for kind, text in parts.written if kind == "text"]
        content = "".join(texts) if texts or not (calls or results) else None
        _add_thoughts(message, parts.written)
    if calls:
        if role != "assistant":
            raise BadChat(f"a {role} message has tool calls")
        message["tool_calls"] = calls
        call_names |= {str(call.get("id")): call["function"]["name"] for call in calls}
    for result in results:
        if role == "assistant":
            raise BadChat("a reply holds a tool's result, which the model did not write")
        if name := call_names.get(str(result.get("tool_call_id"))):
            result.setdefault("name", name)
    if is_empty(content) and role == "assistant" and "refusal" in fields:
        content = fields.pop("refusal")
    holds_only_tools = role == "system" and not fields.keys().isdisjoint(TOOLS_KEYS)
    if content is None and role in ("user", "system") and not results and not holds_only_tools:
        raise BadChat(f"a {role} message has no content")
    if content is not None or not calls:
        message["content"] = as_text(content)
    if fields:
        _read_other_keys(fields, message, reading)

    if role == "assistant" and len(message) > 2 and "</" in message.get("content", ""):
        message["content"] = without_repeated_markup(message)
    return results if results and content is None else [*results, message]


def _read_role(name: Any, reading: Reading) -> str:
    if not isinstance(name, str):
        raise BadChat("a message has no role")
    key = name if name in reading.roles else name.strip().lower()
    if key not in reading.roles:
        raise reading.error(
            f"a message with the unknown role {name[:60]!r}. Say what it means with "
            f"roles={{{name[:60]!r}: 'user'}}, or 'assistant', 'system' or 'tool'. "
            "None drops its chats."
        )
    if (role := reading.roles[key]) is None:
        raise BadChat(f"roles leaves out chats with {name!r} messages", UNWANTED_ROLE)
    return role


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
    for key in REASONING_KEYS:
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
