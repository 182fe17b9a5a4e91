"""Flags or refuses what a chat holds and its template would not show."""

from typing import Any

from datamodules.errors import DataError
from datamodules.text.chat.formats.chat import Message
from datamodules.text.chat.templates.dialect import Dialect
from datamodules.text.chat.templates.grammar import Grammar
from datamodules.text.chat.templates.remarks import MARKUP_TWICE, NO_NAMES, NO_REASONING

_USE_TOOL_TEMPLATE = "Use a model that knows tools, or pass such a template with chat_template=."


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
