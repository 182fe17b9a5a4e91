"""From a chat to the text that the model sees, and the spans of it that have loss."""

import json
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import msgspec

from datamodules.errors import DataError
from datamodules.text.chat.formats.chat import PICTURE, BadChat, Chat, Message, Picture
from datamodules.text.chat.templates.control_tokens import ControlTokens, Span
from datamodules.text.chat.templates.dialect import Dialect
from datamodules.text.chat.templates.grammar import Grammar
from datamodules.text.chat.templates.masking import Reply, ReplyFinder, outside
from datamodules.text.chat.templates.rendering import (
    THINKING_SWITCHES,
    Renderer,
    TemplateRefusal,
    variables_read,
)
from datamodules.text.chat.templates.rewriting import (
    fit_call_ids,
    merge_neighbours,
    unwrap_results,
    without_reasoning,
)

TrainOn = Literal["assistant", "last", "all"]

REFUSED = "refused by the template"

# What the report says of a chat that a template changes, or does not wholly show.
FOLDED, MERGED, TYPED = "system folded", "turns merged", "control token"
NEW_IDS, UNWRAPPED = "call ids changed", "tool markup removed"
NO_TOOLS, NO_NAMES, NO_REASONING = "tools unused", "names unused", "reasoning unused"
NO_FIELDS, MARKUP_TWICE = "document fields unused", "tool markup twice"
SEVERAL, NO_THOUGHTS = "several samples", "reasoning removed"
REMARKS = {
    FOLDED: "the template refuses or drops a system message, so it joins the next user turn",
    MERGED: "the template needs turns to alternate, so neighbours of one role are joined",
    TYPED: "a control token typed in a message is kept as ordinary text",
    NO_TOOLS: "the template does not show the chat's tool definitions",
    NEW_IDS: "the template refuses the ids of its tool calls, so calls and results get new ones",
    UNWRAPPED: "a tool result already has the markers that the template adds, and keeps one pair",
    NO_NAMES: "the template does not show the name of a message's author",
    NO_REASONING: "the template does not show the reasoning in a system or user message",
    NO_FIELDS: "the template does not show every field of the chat's documents",
    MARKUP_TWICE: "a reply spells out a tool call in its text, and the template writes it again",
    SEVERAL: "the template removes text from earlier replies, so those get samples of their own",
    NO_THOUGHTS: "chat_template_kwargs turns thinking off, so the replies' reasoning is left out",
}
# These remarks only flag a chat. The others say how it was changed.
FLAGS = (NO_TOOLS, NO_NAMES, NO_REASONING, NO_FIELDS, MARKUP_TWICE)
REMARK_BITS = {remark: 1 << bit for bit, remark in enumerate(REMARKS)}

_USE_TOOL_TEMPLATE = "Use a model that knows tools, or pass chat_template='chatml', which does."
_REWRITINGS = {NEW_IDS: fit_call_ids, MERGED: merge_neighbours}
_MOST_TEMPLATES = 32


class Formatted(NamedTuple):
    """One chat as the model sees it.

    Attributes:
        text: What `apply_chat_template` gives.
        spans: The character ranges that have loss.
        removed: The text of trained replies that the template leaves out.
        remarks: Keys of `REMARKS`.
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
    pictures: Sequence[tuple[Picture, Span]] = ()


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
        pictures = chat.pictures
        if pictures:  # The start of a chat has only the first of them.
            count = sum(message.get("content", "").count(PICTURE) for message in chat.messages)
            pictures, chat = pictures[:count], chat._replace(pictures=())
        # Templates apply the switch to the generation prompt only, and would still write thoughts.
        if self._is_thinking_off and (stripped := without_reasoning(chat.messages)):
            chat = chat._replace(messages=stripped)
            remarks.append(NO_THOUGHTS)
        is_plain, has_system = not (pictures or chat.tools or chat.documents), False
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
            remarks.append(FOLDED)
        if not is_plain:
            chat = self._with_tools_and_documents(chat, remarks)

        if is_marked := self._has_control_token(chat, is_plain):
            chat = self._marked(chat)
        text, replies, messages = self._find_replies(chat, is_plain, remarks)

        ignored: list[Reply] = []
        picture_places: list[Reply] = []
        if pictures:
            text, replies, picture_places = _with_pictures(text, replies, pictures)
        if not is_plain:
            weights = [m.get("weight", 1) for m in messages if m["role"] == "assistant"]
            ignored = [r for r, weight in zip(replies, weights, strict=True) if not weight]
            replies = [r for r, weight in zip(replies, weights, strict=True) if weight]
        if train_on == "last":
            replies = replies[-1:]
        disguised = None
        if is_marked:
            groups = replies, ignored, picture_places
            text, disguised, spans = self.control.unmark(text, [r[:2] for g in groups for r in g])
            moved = iter(spans)
            replies, ignored, picture_places = (
                [Reply(*next(moved), old.removed) for old in group] for group in groups
            )
            if disguised is not None:
                remarks.append(TYPED)
        if train_on == "all":
            spans = outside(sorted(place[:2] for place in ignored + picture_places), len(text))
        else:
            spans = [reply[:2] for reply in replies]
        removed = "".join([reply.removed for reply in replies])
        shown = pictures and [(p, at[:2]) for p, at in zip(pictures, picture_places, strict=True)]
        return Formatted(text, spans, removed, tuple(remarks), disguised, replies, shown)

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
                flags.add(NO_NAMES)
            if role != "assistant":
                if message.get("thinking") and not self.dialect.reads_thinking_parts(role):
                    flags.add(NO_REASONING)
            elif "tool_calls" in message and self.grammar.call_marker:
                after_marker = message.get("content", "").partition(self.grammar.call_marker)[2]
                if any(call["function"]["name"] in after_marker for call in message["tool_calls"]):
                    flags.add(MARKUP_TWICE)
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
            remarks.append(NO_TOOLS)
        markers = self.grammar.result_markers
        if markers and (unwrapped := unwrap_results(chat.messages, *markers)):
            chat = chat._replace(messages=unwrapped)
            remarks.append(UNWRAPPED)
        if chat.documents:
            documents = [d if isinstance(d, dict) else {"text": d} for d in chat.documents]
            chat = chat._replace(documents=documents)
            hidden = [self._hides_fields(d, has_system) for d in documents]
            if any(hidden):
                remarks.append(NO_FIELDS)
        return chat

    def _has_control_token(self, chat: Chat, is_plain: bool) -> bool:
        if is_plain:
            typed = "\0".join([message["content"] for message in chat.messages])
        else:
            typed = _all_text(chat)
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
        # The fewest changes that work are taken.
        for changes in ([], [NEW_IDS], [MERGED], [MERGED, NEW_IDS]):
            messages: list[Message] | None = chat.messages
            for change in changes:
                messages = messages and _REWRITINGS[change](messages)
            if messages is None:
                continue
            try:
                text = self.dialect.render(messages, chat.tools, chat.documents, is_plain=is_plain)
                changed = chat._replace(messages=messages) if changes else chat
                text, replies = self._finder.find(text, changed)
            except TemplateRefusal as refusal:
                error = BadChat(str(refusal), REFUSED)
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


def _with_pictures(
    text: str, replies: list[Reply], pictures: Sequence[Picture]
) -> tuple[str, list[Reply], list[Reply]]:
    """The text with each picture's tokens, and the places of the replies and pictures in it."""
    token = pictures[0].token
    starts = [found.start() for found in re.finditer(re.escape(token), text)]
    if len(starts) != len(pictures):
        reason = f"the template writes {token} {len(starts)} times for {len(pictures)} pictures"
        raise BadChat(reason, REFUSED)
    growth = [0, *accumulate(len(picture.text) - len(token) for picture in pictures)]

    def moved(start: int, end: int, removed: str = "") -> Reply:
        before_start, before_end = bisect_left(starts, start), bisect_left(starts, end)
        return Reply(start + growth[before_start], end + growth[before_end], removed)

    first, *others = text.split(token)
    text = first + "".join(p.text + rest for p, rest in zip(pictures, others, strict=True))
    return text, [moved(*reply) for reply in replies], [moved(at, at + len(token)) for at in starts]


class ChatFormatter:
    """Formats each chat with the template that its tools and its own variables call for.

    Args:
        tokenizer: Gives the special tokens.
        sources: From `find_templates`.
        variables: The user's `chat_template_kwargs`.
        train_on: Which part of a chat has loss.
        now: What the template's clock shows.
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
        self._others: dict[tuple[str, str], Template] = {}
        self.usual = Template(Renderer(sources["default"], self._variables, now), tokenizer, None)

    def __call__(self, chat: Chat) -> Formatted:
        name = "tool_use" if chat.tools and "tool_use" in self._sources else "default"
        if name == "default" and not chat.template_kwargs:
            return self.usual.format(chat, self._train_on)
        return self._template(name, chat.template_kwargs or {}).format(chat, self._train_on)

    def reads_key(self, role: str, key: str) -> bool:
        """Whether a template's text changes when a message of this role has this key."""
        return any(template.dialect.reads_key(role, key) for template in self._named_templates)

    @cached_property
    def stop_tokens(self) -> list[str]:
        """What ends generation: after a reply, then after a tool call."""
        grammars = [template.grammar for template in self._named_templates]
        endings = [ending for g in grammars for ending in (g.after_text, g.after_call)]
        return list(dict.fromkeys(ending.last for ending in endings))

    @property
    def control_tokens(self) -> list[str]:
        return self.usual.control.tokens

    @cached_property
    def _named_templates(self) -> list[Template]:
        if "tool_use" in self._sources:
            with suppress(DataError):  # It is an error only once a chat needs this template.
                return [self.usual, self._template("tool_use", {})]
        return [self.usual]

    def _template(self, name: str, row_variables: Mapping[str, Any]) -> Template:
        # Variables that have no effect must not cost a template each.
        read = {*variables_read(self._sources[name]), *THINKING_SWITCHES}
        own = {key: item for key, item in row_variables.items() if item is not None and key in read}
        key = (name, json.dumps(own, sort_keys=True, default=str))
        if key not in self._others:
            if len(self._others) >= _MOST_TEMPLATES:
                self._others.clear()
            variables = self._variables | self.usual.control.mark(own)
            render = Renderer(self._sources[name], variables, self._now)
            self._others[key] = Template(render, self._tokenizer, self.usual.control)
        return self._others[key]
