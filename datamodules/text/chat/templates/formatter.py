"""From a chat to the text that the model sees, and the spans of it that have loss."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import accumulate, repeat
from typing import Any, Literal, NamedTuple

import msgspec

from datamodules.errors import DataError
from datamodules.text.chat.formats.chat import PICTURE, BadChat, Chat, Message, Picture
from datamodules.text.chat.templates import rewriting
from datamodules.text.chat.templates.control_tokens import MARKS, ControlTokens, Span
from datamodules.text.chat.templates.dialect import Dialect
from datamodules.text.chat.templates.grammar import Grammar
from datamodules.text.chat.templates.masking import Reply, ReplyFinder
from datamodules.text.chat.templates.rendering import (
    THINKING_SWITCHES,
    Renderer,
    TemplateRefusal,
    variables_read,
)

TrainOn = Literal["assistant", "last", "all"]

# What the report says of a chat that a template changes, or does not wholly show.
CHANGES = {
    "system folded": "the template refuses or drops a system message, so it joins a user turn",
    "turns merged": "the template needs turns to alternate, so neighbours of one role are joined",
    "control token": "a control token typed in a message is kept as ordinary text",
    "call ids changed": "the template refuses the ids of its tool calls, so they get new ones",
    "tool markup removed": "a tool result already has the markers that the template adds",
    "several samples": "the template removes text from earlier replies, so each gets a sample",
    "reasoning removed": "chat_template_kwargs turns thinking off, so reasoning is left out",
}
FLAGS = {
    "tools unused": "the template does not show the chat's tool definitions",
    "names unused": "the template does not show the name of a message's author",
    "reasoning unused": "the template does not show the reasoning in a system or user message",
    "document fields unused": "the template does not show every field of the chat's documents",
    "tool markup twice": "a reply's text spells out a tool call, which the template writes again",
}
REMARK_BITS = {remark: 1 << bit for bit, remark in enumerate(CHANGES | FLAGS)}

_USE_TOOL_TEMPLATE = "Use a model that knows tools, or pass chat_template='chatml', which does."
_NEW_IDS = {"call ids changed": rewriting.fit_call_ids}
_MERGED = {"turns merged": rewriting.merge_neighbours}
# The fewest changes that work are taken.
_REWRITINGS: list[dict[str, Any]] = [{}, _NEW_IDS, _MERGED, _MERGED | _NEW_IDS]


class Formatted(NamedTuple):
    """One chat as the model sees it.

    Attributes:
        text: What `apply_chat_template` gives.
        spans: The character ranges that have loss.
        removed: The text of trained replies that the template leaves out.
        remarks: Keys of `CHANGES` and `FLAGS`.
        disguised: What to tokenise in place of `text`, if a message holds a control token.
        replies: Where each reply that has loss lies.
        pictures: Each picture, and where its tokens lie.
    """

    text: str
    spans: list[Span]
    removed: str
    remarks: tuple[str, ...]
    disguised: str | None
    replies: Sequence[Reply] = ()
    pictures: Sequence[tuple[Picture, Reply]] = ()


class Template:
    """One chat template with one set of variables. All of a tokenizer's share their `control`."""

    def __init__(self, render: Renderer, tokenizer: Any, control: ControlTokens | None) -> None:
        special = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
        self.dialect = Dialect(render)
        self.grammar = Grammar(self.dialect, special, tokenizer.eos_token)
        self.control = control or ControlTokens(tokenizer, self.grammar, render.source)
        self._finder = ReplyFinder(self.dialect, self.grammar, render.tested_strings())
        self._is_thinking_off = render.is_thinking_off

    def format(self, chat: Chat, train_on: TrainOn) -> Formatted:
        remarks: list[str] = []
        # Templates apply the switch to the generation prompt only, and would still write thoughts.
        if self._is_thinking_off and (stripped := rewriting.without_reasoning(chat.messages)):
            chat = chat._replace(messages=stripped)
            remarks.append("reasoning removed")
        is_plain, has_system = not (chat.pictures or chat.tools or chat.documents), False
        for message in chat.messages:
            role = message["role"]
            if len(message) != 2 or role == "tool" or "content" not in message:
                is_plain = False
            if role == "system":
                has_system = True
        if not is_plain:
            self._refuse_losing_tools(chat.messages)
            remarks += self._flag_messages(chat.messages)
        if has_system and (folded := self.dialect.fold_system(chat.messages, bool(chat.tools))):
            chat = chat._replace(messages=folded)
            remarks.append("system folded")
        if not is_plain:
            chat = self._with_tools_and_documents(chat, remarks)
        if is_marked := self._has_control_token(chat, is_plain):
            chat = self._marked(chat)

        text, places, messages = self._find_replies(chat, is_plain, remarks)
        count, disguised = len(places), None
        if chat.pictures:
            text, places = _with_pictures(text, places, chat)
        if is_marked:
            if disguised := self.control.disguised(text):
                remarks.append("control token")
            text, places = _substituted(text, MARKS, repeat(""), places)

        replies, untrained = places[:count], places[count:]
        pictures = list(zip(chat.pictures, untrained, strict=False)) if untrained else ()
        if not is_plain:
            weights = [m.get("weight", 1) for m in messages if m["role"] == "assistant"]
            untrained += [r for r, weight in zip(replies, weights, strict=True) if not weight]
            replies = [r for r, weight in zip(replies, weights, strict=True) if weight]
        if train_on == "last":
            replies = replies[-1:]
        spans = _outside(untrained, len(text)) if train_on == "all" else [r[:2] for r in replies]
        removed = "".join([reply.removed for reply in replies])
        return Formatted(text, spans, removed, tuple(remarks), disguised, replies, pictures)

    def _refuse_losing_tools(self, messages: list[Message]) -> None:
        if not self.grammar.ends_calls and any("tool_calls" in m for m in messages):
            fault = "puts no stop token after" if self.dialect.shows_calls else "would lose"
            raise DataError(f"The chat template {fault} tool calls. {_USE_TOOL_TEMPLATE}")
        if not self.dialect.shows_results and any(m["role"] == "tool" for m in messages):
            raise DataError(f"The chat template would lose tool results. {_USE_TOOL_TEMPLATE}")

    def _flag_messages(self, messages: list[Message]) -> list[str]:
        """What the messages hold that the template leaves out, or writes twice."""
        flags = set()
        for message in messages:
            role = message["role"]
            if len(message) == 2 or role == "tool":
                continue
            if message.get("name") and not self.dialect.reads_key(role, "name"):
                flags.add("names unused")
            if role != "assistant":
                if message.get("thinking") and not self.dialect.reads_thinking_parts(role):
                    flags.add("reasoning unused")
            elif "tool_calls" in message and self.grammar.call_marker:
                after_marker = message.get("content", "").partition(self.grammar.call_marker)[2]
                if any(call["function"]["name"] in after_marker for call in message["tool_calls"]):
                    flags.add("tool markup twice")
        return sorted(flags)

    def _hides_fields(self, document: dict[str, Any], has_system: bool) -> bool:
        """Whether the template leaves out a field. Leaving out the text is an error."""
        sizes = {field: len(str(value)) for field, value in document.items() if value is not None}
        hidden = sizes.keys() & self.dialect.hidden_fields(document, has_system)
        text_field = "text" if "text" in sizes else max(sizes, key=sizes.__getitem__, default=None)
        if text_field in hidden:
            raise DataError(
                f"The chat template does not show the field {text_field!r} of a chat's documents, "
                "so the replies would draw on text that the model never sees. Pass a template "
                "that shows it with chat_template=, or leave them out with ignore=['documents']."
            )
        return bool(hidden)

    def _with_tools_and_documents(self, chat: Chat, remarks: list[str]) -> Chat:
        """The chat with its results and documents as the template takes them. Adds to `remarks`."""
        has_system = chat.messages[0]["role"] == "system"
        if chat.tools and not self.dialect.shows_tools(has_system):
            remarks.append("tools unused")
        markers = self.grammar.result_markers
        if markers and (unwrapped := rewriting.unwrap_results(chat.messages, *markers)):
            chat = chat._replace(messages=unwrapped)
            remarks.append("tool markup removed")
        if chat.documents:
            documents = [d if isinstance(d, dict) else {"text": d} for d in chat.documents]
            chat = chat._replace(documents=documents)
            hidden = [self._hides_fields(d, has_system) for d in documents]
            if any(hidden):
                remarks.append("document fields unused")
        return chat

    def _has_control_token(self, chat: Chat, is_plain: bool) -> bool:
        if is_plain:
            typed = "\0".join([message["content"] for message in chat.messages])
        else:
            typed = _all_text(chat._replace(pictures=()))  # Their tokens are not typed.
            if "\\\\u00" in typed:  # JSON arguments may spell a token in escapes.
                typed += _all_text(self.dialect.adapt(chat.messages))
        return self.control.pattern.search(typed) is not None

    def _marked(self, chat: Chat) -> Chat:
        mark = self.control.mark
        adapted = (self.dialect.adapt_call(m) if "tool_calls" in m else m for m in chat.messages)
        messages = [mark(message) | {"role": message["role"]} for message in adapted]
        return chat._replace(
            messages=messages, tools=mark(chat.tools), documents=mark(chat.documents)
        )

    def _find_replies(
        self, chat: Chat, is_plain: bool, remarks: list[str]
    ) -> tuple[str, list[Reply], list[Message]]:
        """The text, its replies, and the messages, rewritten if the template needs that."""
        for changes in _REWRITINGS:
            messages: list[Message] | None = chat.messages
            for change in changes.values():
                messages = messages and change(messages)
            if messages is None:
                continue
            try:
                text = self.dialect.render(messages, chat.tools, chat.documents, is_plain=is_plain)
                changed = chat._replace(messages=messages) if changes else chat
                text, replies = self._finder.find(text, changed)
            except TemplateRefusal as refusal:
                error = BadChat(str(refusal), "refused by the template")
            except BadChat as fault:
                error = fault
            else:
                remarks += changes
                return text, replies, messages
        raise error


def _all_text(value: Any) -> str:
    """A text with all strings of a structure in it. JSON takes a sixth of the time of `repr`."""
    try:
        return msgspec.json.encode(value).decode()
    except (TypeError, ValueError):
        return repr(value)


def _with_pictures(text: str, replies: list[Reply], chat: Chat) -> tuple[str, list[Reply]]:
    """The text with each picture's tokens, and the places of the replies and then the pictures."""
    token = chat.pictures[0].token
    pattern = re.compile(re.escape(token))
    places = [Reply(*found.span()) for found in pattern.finditer(text)]
    # The start of a chat has only the first of its pictures.
    count = sum(message.get("content", "").count(PICTURE) for message in chat.messages)
    if len(places) != count:
        reason = f"the template writes {token} {len(places)} times for {count} pictures"
        raise BadChat(reason, "refused by the template")
    return _substituted(text, pattern, [p.text for p in chat.pictures[:count]], replies + places)


def _substituted(
    text: str, pattern: re.Pattern[str], new_texts: Iterable[str], places: list[Reply]
) -> tuple[str, list[Reply]]:
    """Replaces each match with the next of the new texts, and moves the places along."""
    edits = list(zip(pattern.finditer(text), new_texts, strict=False))
    starts, pending = [old.start() for old, _ in edits], (new for _, new in edits)
    growth = [0, *accumulate(len(new) - len(old[0]) for old, new in edits)]
    moved = [
        Reply(start + growth[bisect_left(starts, start)], end + growth[bisect_left(starts, end)], r)
        for start, end, r in places
    ]
    return pattern.sub(lambda _: next(pending), text), moved


def _outside(places: list[Reply], length: int) -> list[Span]:
    """What is left of `range(length)` without the places."""
    bounds = [0, *(bound for place in sorted(places) for bound in place[:2]), length]
    return [(a, b) for a, b in zip(bounds[::2], bounds[1::2], strict=True) if a < b]


class ChatFormatter:
    """Formats each chat with the template that its tools and its own variables call for.

    `sources` are from `find_templates`, `variables` are the user's `chat_template_kwargs`, and
    `now` is what the template's clock shows.
    """

    def __init__(
        self,
        tokenizer: Any,
        sources: Mapping[str, str],
        variables: Mapping[str, Any],
        train_on: TrainOn,
        now: datetime,
    ) -> None:
        self._tokenizer, self._sources, self._now = tokenizer, sources, now
        self._variables = {**tokenizer.special_tokens_map, **variables}
        self._train_on = train_on
        self._template = lru_cache(maxsize=32)(self._new_template)
        self.usual = Template(Renderer(sources["default"], self._variables, now), tokenizer, None)

    def __call__(self, chat: Chat) -> Formatted:
        name = "tool_use" if chat.tools and "tool_use" in self._sources else "default"
        if name == "default" and not chat.template_kwargs:
            return self.usual.format(chat, self._train_on)
        # Variables that have no effect must not cost a template each.
        read = {*variables_read(self._sources[name]), *THINKING_SWITCHES}
        own = {k: v for k, v in (chat.template_kwargs or {}).items() if v is not None and k in read}
        return self._template(name, json.dumps(own, default=str)).format(chat, self._train_on)

    def reads_key(self, role: str, key: str) -> bool:
        """Whether a template's text changes when a message of this role has this key."""
        return any(template.dialect.reads_key(role, key) for template in self._named_templates)

    @cached_property
    def stop_tokens(self) -> list[str]:
        """What ends generation: after a reply, then after a tool call."""
        grammars = [template.grammar for template in self._named_templates]
        endings = [ending for g in grammars for ending in (g.after_text, g.after_call)]
        return list(dict.fromkeys(ending.last for ending in endings))

    @cached_property
    def _named_templates(self) -> list[Template]:
        if "tool_use" in self._sources:
            with suppress(DataError):  # It is an error only once a chat needs this template.
                return [self.usual, self._template("tool_use", "{}")]
        return [self.usual]

    def _new_template(self, name: str, own_variables: str) -> Template:
        variables = self._variables | self.usual.control.mark(json.loads(own_variables))
        render = Renderer(self._sources[name], variables, self._now)
        return Template(render, self._tokenizer, self.usual.control)
