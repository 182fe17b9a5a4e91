"""What a template accepts and what it shows, found by trying it on made-up messages."""

import json
import re
from functools import lru_cache
from itertools import product
from typing import Any

from datamodules.errors import DataError
from datamodules.readers.json_rows import TOO_DEEP
from datamodules.text.chat.formats.chat import PICTURE, BadChat, Message, shallow
from datamodules.text.chat.templates.rendering import Renderer, TemplateRefusal
from datamodules.text.chat.templates.rewriting import fold_system

# Words that no template writes by itself, so that each can be found again in the text.
SYSTEM, THOUGHT = "ZqsystemqZ", "ZqthoughtqZ"
ASK, ASK_2 = "ZqaskqZ", "ZqaskmoreqZ"
REPLY, REPLY_2 = "ZqreplyqZ", "ZqreplymoreqZ"
RESULT, RESULT_2 = "ZqresultqZ", "ZqresultmoreqZ"
NAME, VALUE, ABOUT = "ZqnameqZ", "ZqvalueqZ", "ZqaboutqZ"

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": NAME, "description": ABOUT, "parameters": _PARAMETERS},
    }
]
_ABSENT = object()
_remembered = lru_cache(maxsize=1024)


def say(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


_ASK, _REPLY, _SYSTEM = say("user", ASK), say("assistant", REPLY), say("system", SYSTEM)
THOUGHTFUL_REPLY = say("assistant", REPLY, reasoning_content=THOUGHT, thinking=THOUGHT)


def probe_call(count: int = 1) -> Message:
    function = {"name": NAME, "arguments": {"key": VALUE}}
    calls = [{"id": f"call0000{i}", "type": "function", "function": function} for i in range(count)]
    return {"role": "assistant", "tool_calls": calls}


def probe_result(content: str = RESULT, number: int = 0) -> Message:
    return say("tool", content, name=NAME, tool_call_id=f"call0000{number}")


_TOOL_EXCHANGE = [_ASK, probe_call(), probe_result(), _REPLY]


def _exchange(has_system: bool) -> list[Message]:
    return [_SYSTEM, _ASK, _REPLY] if has_system else [_ASK, _REPLY]


def between(text: str, first: str, second: str | None = None) -> str | None:
    """What follows `first`, up to `second`; None if either is missing."""
    _, found, rest = text.partition(first)
    if not found or (second is not None and second not in rest):
        return None
    return rest if second is None else rest.partition(second)[0]


class Dialect:
    """The form in which one template wants its messages.

    Attributes:
        shows_calls: Whether it writes tool calls.
        shows_results: Whether it writes their results.
    """

    def __init__(self, render: Renderer) -> None:
        self._renderer = render
        self._argument_types: list[type] = [dict]
        self._call_contents: list[Any] = [_ABSENT]
        self._wants_parts = self._wants_lists = self._wants_thinking_parts = False
        self._wants_blocks = False
        self._hidden_fields: dict[tuple[Any, ...], list[str]] = {}
        self._find_plain_form()
        self._shown_system_places = {
            has_tools: self._find_system_places(has_tools) for has_tools in (False, True)
        }
        reads_reasoning = self._shows([_ASK, THOUGHTFUL_REPLY], THOUGHT)
        self._wants_thinking_parts = not reads_reasoning and self.reads_thinking_parts("assistant")
        if not reads_reasoning and not self._wants_thinking_parts:
            self._wants_blocks = self._reads_blocks()
        self.shows_calls = self._find_call_forms()
        before = probe_call() if self.shows_calls else _REPLY
        self.shows_results = self._shows([_ASK, before, probe_result(), _REPLY], RESULT)

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        documents: list[Any] | None = None,
        prompt: bool = False,
        is_plain: bool = False,
    ) -> str:
        """The chat's text. It `is_plain` if its messages have nothing but a role and text."""
        absent: list[Any] | None = [] if self._wants_lists else None
        messages = self.adapt(messages, is_plain)
        return self._renderer(messages, tools or absent, documents or absent, prompt)

    def try_render(self, messages: list[Message], **options: Any) -> str:
        """The text of a probe; "" if the template refuses it."""
        try:
            return self.render(messages, **options)
        except TemplateRefusal:
            return ""

    def adapt(self, messages: list[Message], is_plain: bool = False) -> list[Message]:
        """The same messages, with content and tool arguments in a form that renders rightly."""
        if not is_plain:
            messages = [self._adapt_message(message) for message in messages]
            if self._wants_blocks and any(m.get("thinking") for m in messages):
                messages = [_as_blocks(m) if m["role"] == "assistant" else m for m in messages]
        if self._wants_parts:
            messages = [m | {"content": _as_parts(m.get("content") or "")} for m in messages]
        return messages

    def _adapt_message(self, message: Message) -> Message:
        if "tool_calls" in message:
            message = self.adapt_call(message)
        if "thinking" in message:
            message = self._adapt_reasoning(message)
        content = message.get("content")
        if type(content) is str and PICTURE in content:
            message = message | {"content": _with_picture_parts(content)}
        return message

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

    def fold_system(self, messages: list[Message], has_tools: bool = False) -> list[Message] | None:
        """Moves system text that would be lost into the next user turn; None if none would be."""
        shows_first, shows_later = self._shown_system_places[has_tools]
        return fold_system(messages, lambda at: shows_later if at else shows_first)

    @_remembered
    def shows_tools(self, has_system: bool) -> bool:
        """Whether it writes the tools' definitions. Some do so only in their own system message."""
        return self._shows(_exchange(has_system), ABOUT, tools=TOOLS)

    def hidden_fields(self, document: dict[str, Any], has_system: bool) -> list[str]:
        """The fields of a document that have no effect on the text."""
        layout = (has_system, *document)
        if layout not in self._hidden_fields:

            def text_with(fields: dict[str, str]) -> str:
                return self.try_render(_exchange(has_system), documents=[document | fields])

            if not (usual := text_with({})):
                return []  # The template will refuse the chat, and give its reason.
            shows_any, source = ABOUT in text_with({NAME: ABOUT}), self._renderer.source
            # A template that writes any field may still leave out one that it names.
            self._hidden_fields[layout] = [
                field
                for field in document
                if (text_with({field: ABOUT}) == usual if field in source else not shows_any)
            ]
        return self._hidden_fields[layout]

    @_remembered
    def reads_key(self, role: str, key: str) -> bool:
        """Whether the text changes when a message of this role has this key."""
        messages = _TOOL_EXCHANGE if role == "tool" else _exchange(role == "system")
        changed = [m | {key: ABOUT} if m["role"] == role else m for m in messages]
        return self.try_render(changed) != self.try_render(messages)

    @_remembered
    def reads_thinking_parts(self, role: str) -> bool:
        """Whether it writes a part of the type "thinking" in a message of this role."""
        parts = [{"type": "thinking", "thinking": THOUGHT}, *_as_parts(ABOUT)]
        messages = _exchange(role == "system")
        text = self.try_render([say(role, parts) if m["role"] == role else m for m in messages])
        is_printed_as_list = f"{THOUGHT}'" in text or f'{THOUGHT}"' in text
        return THOUGHT in text and ABOUT in text and not is_printed_as_list

    def _reads_blocks(self) -> bool:
        """Whether it takes a reply's reasoning in a list of blocks, as that of Apertus does."""
        text = self.try_render([_ASK, say("assistant", _as_blocks(THOUGHTFUL_REPLY)["content"])])
        return THOUGHT in text and REPLY in text and "blocks" not in text.partition(ASK)[2]

    def _shows(self, messages: list[Message], *words: str, **options: Any) -> bool:
        text = self.try_render(messages, **options)
        return all(word in text for word in words)

    def _find_plain_form(self) -> None:
        """Some templates need content as a list of parts, or loop over tools that may be None."""
        for form in product((False, True), repeat=2):
            self._wants_lists, self._wants_parts = form
            if self._shows([_ASK, _REPLY], ASK, REPLY):
                return
        try:
            self._renderer([_ASK, _REPLY])
            reason = "it leaves the user's or the assistant's text out"
        except TemplateRefusal as error:
            reason = f"on a user turn and a reply it fails with {str(error)!r}"
        raise DataError(f"The chat template cannot be used: {reason}.")

    def _find_system_places(self, has_tools: bool) -> tuple[bool, bool]:
        """Whether it shows a system message at the start of a chat, and one further on."""
        tools = TOOLS if has_tools and self.try_render([_ASK, _REPLY], tools=TOOLS) else None
        shows_first = self._shows([_SYSTEM, _ASK, _REPLY], SYSTEM, tools=tools)
        later = [_ASK, _REPLY, say("system", THOUGHT), _ASK, _REPLY]
        if shows_first:
            # Some templates keep only one system message, so a later one could cost the first.
            return True, self._shows([_SYSTEM, *later], SYSTEM, THOUGHT, tools=tools)
        return False, self._shows(later, THOUGHT, tools=tools)

    def _find_call_forms(self) -> bool:
        """Tries a call with each form of empty content and of arguments. True if any works."""
        as_last, before_result = [], []
        texts: dict[Any, str] = {}
        for content, kind in product((_ABSENT, "", None), (dict, str)):
            self._call_contents, self._argument_types = [content], [kind]
            text = self.try_render([_ASK, probe_call()]).partition(ASK)[2]
            # Arguments of the wrong type come out encoded twice, or as Python prints a dict.
            is_mangled = f'\\"{VALUE}' in text or f"{{'key': '{VALUE}" in text or "None" in text
            is_unlike_dict = kind is str and texts.get(content, text) != text
            if NAME in text and VALUE in text and not is_mangled and not is_unlike_dict:
                as_last.append((content, kind))
                texts[content] = text
                if self.try_render(_TOOL_EXCHANGE):
                    before_result.append((content, kind))
        if working := before_result or as_last:
            self._call_contents = [content for content, _ in working]
            self._argument_types = [kind for _, kind in working]
        return bool(working)

    def _adapt_reasoning(self, message: Message) -> Message:
        """Puts reasoning into the content, for a template that looks for it there."""
        role = message["role"]
        has_own_order = "content_parts" in message
        is_needed = has_own_order or role != "assistant" or self._wants_thinking_parts
        if not (is_needed and message["thinking"] and self.reads_thinking_parts(role)):
            return message
        parts = message.get("content_parts") or [
            {"type": "thinking", "thinking": message["thinking"]},
            *_as_parts(message.get("content") or ""),
        ]
        others = {k: v for k, v in message.items() if k not in ("reasoning_content", "thinking")}
        return others | {"content": parts}

    def _adapt_arguments(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if type(arguments) is str and str not in self._argument_types:
            arguments = _parse_arguments(arguments)
        elif type(arguments) is not str and dict not in self._argument_types:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}


def _as_parts(content: str | list[Any]) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _with_picture_parts(content: str) -> list[Any]:
    return [
        {"type": "image"} if text == PICTURE else {"type": "text", "text": text}
        for text in re.split(f"({PICTURE})", content)
        if text
    ]


def _as_blocks(reply: Message) -> Message:
    parts = reply.get("content_parts") or [
        {"type": "thinking", "thinking": reply.get("thinking")},
        {"type": "text", "text": reply.get("content")},
    ]
    names = {"thinking": "thoughts", "text": "response"}
    blocks = [{"type": names[p["type"]], "text": p[p["type"]]} for p in parts if p[p["type"]]]
    return reply | {"content": {"blocks": blocks}}


def _parse_arguments(text: str) -> Any:
    try:
        arguments = json.loads(text)
    except ValueError:
        raise BadChat(f"a tool call's arguments are not JSON: {text[:80]}") from None
    except RecursionError:
        raise BadChat(TOO_DEEP) from None
    return shallow(arguments) if len(text) > 128 else arguments
