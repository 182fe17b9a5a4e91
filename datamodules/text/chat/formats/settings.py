"""Reads what holds for a whole chat: its system prompt, tools, documents and variables."""

from typing import Any

from datamodules.text.chat.formats import tools
from datamodules.text.chat.formats.chat import (
    BadChat,
    Chat,
    Message,
)
from datamodules.text.chat.formats.messages import (
    TOOLS_KEYS,
    read_messages,
)
from datamodules.text.chat.formats.parts import read_text
from datamodules.text.chat.formats.row import Row
from datamodules.text.chat.formats.values import (
    as_list,
    as_structure,
    is_empty,
    shallow,
)


def with_settings(messages: list[Message], row: Row) -> Chat:
    """Adds the system prompt, tools, documents and template variables."""
    has_system = bool(messages) and messages[0]["role"] == "system"
    if not row.cells and not (has_system and len(messages[0]) > 2):
        return Chat(messages)
    definitions = _take_tools(row, messages) if "tools" in row.layout or has_system else []
    if "system" in row.layout:
        _add_system_prompt(row, messages)
    system = messages[0]["content"] if messages and messages[0]["role"] == "system" else ""
    if definitions and tools.are_written_in(system, definitions):
        row.reading.guess("the tools", "those that the system prompt lists", "convert=")
        definitions = []
    variables = documents = None
    if "chat_template_kwargs" in row.layout:
        written = row.take("chat_template_kwargs")
        variables = shallow(as_structure(written, "chat_template_kwargs"))
        if not isinstance(variables, dict | None):
            raise BadChat("its chat_template_kwargs are not an object")
    if "documents" in row.layout:
        documents = row.take("documents")
        if type(documents) is str and documents.lstrip().startswith(("[", "{")):
            documents = as_structure(documents, "documents")
        documents = None if is_empty(documents) else shallow(as_list(documents))
    return Chat(messages, definitions or None, variables or None, documents)


def _take_tools(row: Row, messages: list[Message]) -> list[dict[str, Any]]:
    given = [row.cells.pop(column) for column in row.layout.get("tools", ()) if column in row.cells]
    if messages[0]["role"] == "system":
        system = messages[0]
        on_message = [system[key] for key in TOOLS_KEYS if key in system]
        if on_message and not row.reading.template_reads("system", "tools"):
            given += on_message
            messages[0] = {key: item for key, item in system.items() if key not in TOOLS_KEYS}
            if not system["content"]:
                del messages[0]
    definitions: list[dict[str, Any]] = []
    for value in given:
        read = tools.read_definitions(value, row.reading)
        definitions += [tool for tool in read if tool not in definitions]
    return definitions


def _add_system_prompt(row: Row, messages: list[Message]) -> None:
    columns, value = row.filled("system"), row.take("system")
    if not columns:
        return
    column = columns[0]
    row.state("system", column)
    if isinstance(value, dict) and not value.keys().isdisjoint(("parts", "content")):
        (system,) = read_messages([value | {"role": "system"}], row.reading)
    else:
        system = {"role": "system", "content": read_text(value, row.reading)}
    # OpenAI puts `instructions` before a developer's message.
    if not messages or messages[0]["role"] != "system" or column == "instructions":
        messages.insert(0, system)
    elif system["content"].strip() not in messages[0]["content"]:
        raise row.reading.error(
            f"a system message, and another system prompt in {column!r}. Pass "
            f"ignore=[{column!r}] to use the message, or join them with convert=."
        )
