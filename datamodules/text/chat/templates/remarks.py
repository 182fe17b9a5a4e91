"""What the report says of a chat that a template changes, or does not wholly show."""

from typing import Any

from datamodules.errors import DataError
from datamodules.text.chat.formats.chat import Message
from datamodules.text.chat.templates.dialect import Dialect
from datamodules.text.chat.templates.grammar import Grammar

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
_USE_TOOL_TEMPLATE = "Use a model that knows tools, or pass chat_template='chatml', which does."


def refuse_losing_tools(dialect: Dialect, grammar: Grammar, messages: list[Message]) -> None:
    if not grammar.ends_calls and any("tool_calls" in m for m in messages):
        fault = "puts no stop token after" if dialect.shows_calls else "would lose"
        raise DataError(f"The chat template {fault} tool calls. {_USE_TOOL_TEMPLATE}")
    if not dialect.shows_results and any(m["role"] == "tool" for m in messages):
        raise DataError(f"The chat template would lose tool results. {_USE_TOOL_TEMPLATE}")


def flag_messages(dialect: Dialect, grammar: Grammar, messages: list[Message]) -> list[str]:
    """What the messages hold that the template leaves out, or writes twice."""
    flags = set()
    for message in messages:
        role = message["role"]
        if len(message) == 2 or role == "tool":
            continue
        if message.get("name") and not dialect.reads_key(role, "name"):
            flags.add(NO_NAMES)
        if role != "assistant":
            if message.get("thinking") and not dialect.reads_thinking_parts(role):
                flags.add(NO_REASONING)
        elif "tool_calls" in message and grammar.call_marker:
            after_marker = message.get("content", "").partition(grammar.call_marker)[2]
            if any(call["function"]["name"] in after_marker for call in message["tool_calls"]):
                flags.add(MARKUP_TWICE)
    return sorted(flags)


def hides_fields(dialect: Dialect, document: dict[str, Any], has_system: bool) -> bool:
    """Whether the template leaves out a field. Leaving out the text is an error."""
    sizes = {field: len(str(value)) for field, value in document.items() if value is not None}
    hidden = sizes.keys() & dialect.hidden_fields(document, has_system)
    text_field = "text" if "text" in sizes else max(sizes, key=sizes.__getitem__, default=None)
    if text_field in hidden:
        raise DataError(
            f"The chat template does not show the field {text_field!r} of a chat's documents, "
            "so the replies would draw on text that the model never sees. Pass a template that "
            "shows it with chat_template=, or leave them out with ignore=['documents']."
        )
    return bool(hidden)
