"""What a template accepts, found by trying it, and chats rewritten to suit."""

import json
from itertools import product
from typing import Any

from datamodules.errors import DataError
from datamodules.sources.chunks import TOO_DEEP
from datamodules.text.chat.formats.messages import BadChat, Message, shallow
from datamodules.text.chat.templates.rendering import Renderer, TemplateRefusal

# Words that no template writes by itself, so that each can be found again in the text.
SYSTEM, ASK, REPLY, ASK_2, REPLY_2, THOUGHT, NAME, VALUE, RESULT, RESULT_2, ABOUT = (
    f"Zq{word}qZ"
    for word in [
        "system",
        "ask",
        "reply",
        "askmore",
        "replymore",
        "thought",
        "name",
        "value",
        "result",
        "resultmore",
        "about",
    ]
)
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": NAME, "description": ABOUT, "parameters": _PARAMETERS},
    }
]
_ABSENT = object()


def say(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def probe_call(count: int = 1) -> Message:
    function = {"name": NAME, "arguments": {"key": VALUE}}
    calls = [{"id": f"call0000{i}", "type": "function", "function": function} for i in range(count)]
    return {"role": "assistant", "tool_calls": calls}


def probe_result(content: str = RESULT, number: int = 0) -> Message:
    return say("tool", content, name=NAME, tool_call_id=f"call0000{number}")


class Dialect:
    """The form in which one template wants its messages.

    Attributes:
        shows_calls: Whether it writes tool calls; likewise `shows_results` and `shows_tools`.
    """

    def __init__(self, render: Renderer) -> None:
        self.render = render
        self._argument_types: list[type] = [dict]
        self._call_contents: list[Any] = [_ABSENT]
        ask, reply = say("user", ASK), say("assistant", REPLY)
        self._wants_parts = False
        if not self._shows([ask, reply], ASK, REPLY):
            self._wants_parts = True
            if not self._shows([ask, reply], ASK, REPLY):
                raise DataError(f"The chat template cannot be used: {self._failure([ask, reply])}.")
        system = say("system", SYSTEM)
        self._takes_first_system = self._shows([system, ask, reply], SYSTEM)
        # Some templates keep only one system message, so a later one could cost the first.
        first = [system] * self._takes_first_system
        later = [*first, ask, reply, say("system", THOUGHT), ask, reply]
        self._takes_later_system = self._shows(later, THOUGHT, *[SYSTEM] * len(first))
        self.shows_tools = self._shows([ask, reply], ABOUT, tools=TOOLS)
        self.shows_calls = self._find_call_forms()
        before = probe_call() if self.shows_calls else reply
        self.shows_results = self._shows([ask, before, probe_result(), reply], RESULT)

    def try_render(
        self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False
    ) -> str:
        """The text of a probe; "" if the template refuses it."""
        try:
            return self.render(self.adapt(messages), tools, prompt)
        except TemplateRefusal:
            return ""

    def adapt(self, messages: list[Message], is_plain: bool = False) -> list[Message]:
        """The same messages, with content and tool arguments in a form that renders rightly."""
        if not is_plain:
            messages = [self.adapt_call(m) if "tool_calls" in m else m for m in messages]
        if self._wants_parts:
            parts = ([{"type": "text", "text": m.get("content") or ""}] for m in messages)
            messages = [m | {"content": part} for m, part in zip(messages, parts, strict=True)]
        return messages

    def fold_system(self, messages: list[Message]) -> list[Message] | None:
        """Moves system text that would be lost into the next user turn; None if none would be."""
        lost = [
            at
            for at, message in enumerate(messages)
            if message["role"] == "system"
            and not (self._takes_later_system if at else self._takes_first_system)
        ]
        if not lost:
            return None
        folded = list(messages)
        for at in reversed(lost):
            text = folded.pop(at)["content"]
            users = [i for i, message in enumerate(folded) if message["role"] == "user"]
            if not users:
                raise BadChat("it has no user turn to hold its system message")
            to = next((i for i in users if i >= at), users[-1])
            both = (text, folded[to]["content"])[:: 1 if to >= at else -1]
            folded[to] = folded[to] | {"content": "\n\n".join(filter(None, both))}
        return folded

    def _shows(self, messages: list[Message], *words: str, tools: Any = None) -> bool:
        text = self.try_render(messages, tools)
        return all(word in text for word in words)

    def _failure(self, messages: list[Message]) -> str:
        try:
            self.render(messages)
        except TemplateRefusal as error:
            return f"on a user turn and a reply it fails with {str(error)!r}"
        return "it leaves the user's or the assistant's text out"

    def _find_call_forms(self) -> bool:
        working = []
        texts: dict[Any, str] = {}
        for content, kind in product((_ABSENT, "", None), (dict, str)):
            self._call_contents, self._argument_types = [content], [kind]
            text = self.try_render([say("user", ASK), probe_call()]).partition(ASK)[2]
            # Arguments of the wrong type come out encoded twice, or as Python prints a dict.
            is_mangled = f'\\"{VALUE}' in text or f"{{'key': '{VALUE}" in text or "None" in text
            is_unlike_dict = kind is str and texts.get(content, text) != text
            if NAME in text and VALUE in text and not is_mangled and not is_unlike_dict:
                working.append((content, kind))
                texts[content] = text
        if working:
            self._call_contents = [content for content, _ in working]
            self._argument_types = [kind for _, kind in working]
        return bool(working)

    def adapt_call(self, message: Message) -> Message:
        calls = message["tool_calls"]
        if any(type(call["function"]["arguments"]) not in self._argument_types for call in calls):
            message = message | {"tool_calls": [self._adapt_arguments(call) for call in calls]}
        content = message.get("content", _ABSENT)
        if content in (_ABSENT, "") and content not in self._call_contents:
            message = {key: value for key, value in message.items() if key != "content"}
            if self._call_contents[0] is not _ABSENT:
                message["content"] = self._call_contents[0]
        return message

    def _adapt_arguments(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if type(arguments) is str and str not in self._argument_types:
            arguments = parse_arguments(arguments)
        elif type(arguments) is not str and dict not in self._argument_types:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}


def parse_arguments(text: str) -> Any:
    try:
        arguments = json.loads(text)
    except ValueError:
        raise BadChat(f"a tool call's arguments are not JSON: {text[:80]}") from None
    except RecursionError:
        raise BadChat(TOO_DEEP) from None
    return shallow(arguments) if len(text) > 128 else arguments


def merge_neighbours(messages: list[Message]) -> list[Message] | None:
    """Joins messages of one role that follow each other; None if there are none to join."""
    merged: list[Message] = []
    for message in messages:
        last = merged[-1] if merged else {}
        if (
            message["role"] == last.get("role") != "tool"
            and message.get("weight", 1) == last.get("weight", 1)
            and "tool_calls" not in last
        ):
            merged[-1] = last | message
            for key in ("content", "reasoning_content", "thinking"):
                if last.get(key):
                    merged[-1][key] = "\n\n".join(filter(None, (last[key], message.get(key))))
        else:
            merged.append(message)
    return merged if len(merged) < len(messages) else None
