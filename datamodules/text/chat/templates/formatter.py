"""From a chat to the text that the model sees, and the spans of it that have loss."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NamedTuple

from datamodules.errors import DataError
from datamodules.text.chat.formats.messages import BadChat, Message
from datamodules.text.chat.formats.shapes import Chat
from datamodules.text.chat.templates.control_tokens import ControlTokens, Span
from datamodules.text.chat.templates.dialect import Dialect, merge_neighbours
from datamodules.text.chat.templates.grammar import Grammar
from datamodules.text.chat.templates.masking import Reply, ReplyFinder, outside
from datamodules.text.chat.templates.rendering import Renderer, TemplateRefusal

TrainOn = Literal["assistant", "last", "all"]

REFUSED = "refused by the template"
FOLDED, MERGED, TYPED, NO_TOOLS = "system folded", "turns merged", "control token", "tools unused"
REMARKS = {
    FOLDED: "the template refuses or drops a system message, so it joins the next user turn",
    MERGED: "the template needs turns to alternate, so neighbours of one role are joined",
    TYPED: "a control token typed in a message is kept as ordinary text",
    NO_TOOLS: "the template does not show the chat's tool definitions",
}
_USE_TOOL_TEMPLATE = "Use a model that knows tools, or pass such a template with chat_template=."
_MOST_TEMPLATES = 32


class Formatted(NamedTuple):
    """One chat as the model sees it.

    Attributes:
        text: What `apply_chat_template` gives.
        spans: The character ranges that have loss.
        removed: The text of trained replies that the template leaves out.
        remarks: Keys of `REMARKS`.
        disguised: What to tokenise in place of `text`, if a message holds a control token.
    """

    text: str
    spans: list[Span]
    removed: str
    remarks: tuple[str, ...]
    disguised: str | None


class Template:
    """One chat template with one set of variables. All of a tokenizer's share their `control`."""

    def __init__(self, render: Renderer, tokenizer: Any, control: ControlTokens | None) -> None:
        special = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
        self.render = render
        self.dialect = Dialect(render)
        self.grammar = Grammar(self.dialect, special, tokenizer.eos_token)
        self.control = control or ControlTokens(tokenizer, self.grammar, render.source)
        self._finder = ReplyFinder(self.dialect, self.grammar)

    def format(self, chat: Chat, train_on: TrainOn) -> Formatted:
        messages, tools = chat.messages, chat.tools
        remarks: tuple[str, ...] = ()
        roles = {message["role"] for message in messages}
        try:
            is_plain = not tools and sum(map(len, messages)) == 2 * len(messages)
            typed = "\0".join([m["content"] for m in messages]) if is_plain else repr(chat)
        except KeyError:
            is_plain, typed = False, repr(chat)
        if not is_plain or "tool" in roles:
            self._refuse_losing_tools(messages, roles)
            remarks += (NO_TOOLS,) * bool(tools and not self.dialect.shows_tools)
        if "system" in roles and (folded := self.dialect.fold_system(messages)):
            messages, remarks = folded, (*remarks, FOLDED)
        if not is_plain and "\\\\u00" in typed:  # JSON arguments may spell a token in escapes.
            typed += repr(self.dialect.adapt(messages))
        if is_marked := self.control.pattern.search(typed) is not None:
            messages, tools = self._marked(messages), self.control.mark(tools)
        try:
            text, replies = self._find_replies(messages, tools, is_plain)
        except BadChat:
            if not (merged := merge_neighbours(messages)):
                raise
            messages, remarks = merged, (*remarks, MERGED)
            text, replies = self._find_replies(messages, tools, is_plain)

        ignored: list[Reply] = []
        if not is_plain:
            weights = [m.get("weight", 1) for m in messages if m["role"] == "assistant"]
            if not all(weights):
                ignored = [r for r, weight in zip(replies, weights, strict=True) if not weight]
                replies = [r for r, weight in zip(replies, weights, strict=True) if weight]
        replies = replies[-1:] if train_on == "last" else replies
        spans = [(reply[0], reply[1]) for reply in replies]
        if train_on == "all":
            spans = outside([(reply[0], reply[1]) for reply in ignored], len(text))
        disguised = None
        if is_marked:
            text, disguised, spans = self.control.unmark(text, spans)
            remarks += (TYPED,) * (disguised is not None)
        return Formatted(text, spans, "".join([r[2] for r in replies]), remarks, disguised)

    def _marked(self, messages: list[Message]) -> list[Message]:
        calls = (self.dialect.adapt_call(m) if "tool_calls" in m else m for m in messages)
        return [self.control.mark(message) | {"role": message["role"]} for message in calls]

    def _find_replies(
        self, messages: list[Message], tools: Any, is_plain: bool
    ) -> tuple[str, list[Reply]]:
        try:
            text = self.render(self.dialect.adapt(messages, is_plain), tools)
        except TemplateRefusal as error:
            raise BadChat(str(error), REFUSED) from None
        return self._finder.find(text, messages, tools)

    def _refuse_losing_tools(self, messages: list[Message], roles: set[str]) -> None:
        if not self.grammar.ends_calls and any("tool_calls" in m for m in messages):
            fault = "puts no stop token after" if self.dialect.shows_calls else "would lose"
            raise DataError(f"The chat template {fault} tool calls. {_USE_TOOL_TEMPLATE}")
        if "tool" in roles and not self.dialect.shows_results:
            raise DataError(f"The chat template would lose tool results. {_USE_TOOL_TEMPLATE}")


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
        own = {key: item for key, item in (chat.template_kwargs or {}).items() if item is not None}
        key = (name, json.dumps(own, sort_keys=True, default=str))
        if key not in self._others:
            if len(self._others) >= _MOST_TEMPLATES:
                self._others.clear()
            variables = self._variables | self.usual.control.mark(own)
            render = Renderer(self._sources[name], variables, self._now)
            self._others[key] = Template(render, self._tokenizer, self.usual.control)
        return self._others[key].format(chat, self._train_on)

    @cached_property
    def stop_tokens(self) -> list[str]:
        """What ends generation: after a reply, then after a tool call."""
        grammar = self.usual.grammar
        return list(dict.fromkeys([grammar.after_text.last, grammar.after_call.last]))

    @property
    def control_tokens(self) -> list[str]:
        return self.usual.control.tokens
