"""Brings the messages of any dialect into OpenAI's form, which chat templates read."""

from collections.abc import Mapping
from typing import Any

from datamodules.text.chat.formats.chat import BadChat, Message
from datamodules.text.chat.formats.values import as_structure, as_text, shallow

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class UnknownRole(Exception):
    pass


def read_messages(raw: Any, roles: Mapping[str, str | None]) -> list[Message]:
    """Each result has a `role`, and text as its `content` unless it is a bare tool call."""
    raw = raw if type(raw) is list else as_structure(raw, "messages")
    if not isinstance(raw, list):
        raise BadChat("its messages are not a list")
    messages = []
    for message in raw:
        # Nearly all messages are a role and a text, in OpenAI's words or ShareGPT's.
        if type(message) is dict and len(message) == 2:
            role = message.get("role") or message.get("from")
            content = message.get("content") or message.get("value")
            role = roles.get(role) if type(role) is str else None
            if type(content) is str and role and role != "function_call":
                messages.append({"role": role, "content": content})
                continue
        messages.append(_read_message(message, roles))
    return messages


def _read_message(raw: Any, roles: Mapping[str, str | None]) -> Message:
    if not isinstance(raw, dict):
        raise BadChat("a message is not an object with a role and content")
    message = {key: value for key, value in raw.items() if value is not None}
    role = message["role"] = _read_role(_pop_first(message, ROLE_KEYS), roles)
    content = _pop_first(message, CONTENT_KEYS)
    if type(content) is str and role in ("tool", "user", "system") and "tool_calls" not in message:
        message["content"] = content
        return message
    calls = as_structure(_pop_first(message, ("tool_calls", "function_call")), "tool calls")
    if role == "function_call":
        message["role"], calls, content = "assistant", as_structure(content, "tool calls"), None
    if role != "tool" and isinstance(content, dict) and "type" in content:
        content = [content]
    if isinstance(content, list) and (role != "tool" or _are_parts(content)):
        content = _join_parts(content, message)
    if calls:
        if message["role"] != "assistant":
            raise BadChat(f"a {role} message has tool calls")
        message["tool_calls"] = [_read_call(c) for c in (calls if type(calls) is list else [calls])]
    elif content is None and role in ("user", "system"):
        raise BadChat(f"a {role} message has no content")
    if content is not None or not calls:
        message["content"] = as_text(message.get("refusal") if content is None else content)
    if len(message) > 2:
        _read_extras(message)
    return message


def _pop_first(message: Message, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in message:
            return message.pop(key)
    return None


def _read_role(name: Any, roles: Mapping[str, str | None]) -> str:
    if not isinstance(name, str):
        raise BadChat("a message has no role")
    key = name if name in roles else name.strip().lower()
    if key not in roles:
        raise UnknownRole(name)
    if (role := roles[key]) is None:
        raise BadChat(f"roles leaves out chats with {name!r} messages", "unwanted role")
    return role


def _read_extras(message: Message) -> None:
    for key in REASONING_KEYS:
        if key in message:
            # Templates differ in which name they read.
            message["reasoning_content"] = message["thinking"] = as_text(message[key])
            break
    if message.get("weight", 1) not in (0, 1):
        raise BadChat(f"a message's weight is {message['weight']!r}, not 0 or 1")


def _are_parts(content: list[Any]) -> bool:
    return all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def _join_parts(parts: list[Any], message: Message) -> str:
    texts = []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        kind = (part.get("type") or "text") if isinstance(part, dict) else type(part).__name__
        if kind in ("thinking", "reasoning"):
            thought = as_text(part.get(kind) or part.get("text"))
            message["reasoning_content"] = as_text(message.get("reasoning_content")) + thought
        elif kind in ("text", "input_text", "output_text", "refusal"):
            texts.append(as_text(part.get("text") or part.get("refusal") or part.get("content")))
        else:
            raise BadChat(f"a message has a part of type {kind!r}, and only text can be trained on")
    return "".join(texts)


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadChat("a tool call has no function name")
    arguments = function.get("arguments", function.get("parameters"))
    if type(arguments) is not str or not arguments.strip():
        function = {"name": function["name"], "arguments": shallow(arguments or {})}
    if "function" in call:
        return call | {"function": function}
    return {
        **({"id": call["id"]} if "id" in call else {}),
        "type": "function",
        "function": function,
    }
