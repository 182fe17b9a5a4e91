"""Reads a row as a chat, or as a pair of chats: finds its shape, and accounts for the rest."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any

from datamodules.common.names import column_key, find_column
from datamodules.common.plain_text import some
from datamodules.readers.json_rows import Unreadable
from datamodules.text.chat.formats import names, shapes, vendors
from datamodules.text.chat.formats.chat import (
    BadChat,
    Chat,
    Message,
    TokenisedChat,
    as_list,
    as_structure,
    as_switch,
    is_empty,
    is_missing,
    shallow,
    show_row,
)
from datamodules.text.chat.formats.fields import Reading, is_metadata, is_scalar
from datamodules.text.chat.formats.messages import TOOLS_KEYS, read_messages
from datamodules.text.chat.formats.pictures import PICTURE_TAG
from datamodules.text.chat.formats.shapes import Layout, Row
from datamodules.text.chat.formats.vendors import read_definitions

# As a label, each of these may be a verdict on the reply, or a class that the reply is to name.
_DOUBTFUL_LABELS = frozenset(("0", "0.0", "-1", "-1.0", "no", "bad", "rejected", "undesirable"))
# The marks of a message may also be on a whole row, where `loss` could be a measurement.
_ROW_MARKS = frozenset(names.LOSS_MARKS) - {"loss"}


class ChatReader(Reading):
    """Reads the rows of one chunk. A row to drop raises `BadChat`; any other fault, `DataError`."""

    def read(self, raw: Any, item: str = "The row") -> Chat | TokenisedChat:
        row, rest, layout = self._open({"messages": raw} if type(raw) is list else raw, item)
        columns = layout.columns
        if not is_empty(row.pop("rejected", None)) and "completion" not in self.format.columns:
            chosen, argument = columns.get("completion"), f"ignore=[{columns['rejected']!r}]"
            if chosen in names.CHOSEN:
                argument = f"columns={{'completion': {chosen!r}}}"
            raise self.error(
                f"a preference pair: {columns['rejected']!r} holds a worse reply. Pairs are for "
                f"PreferenceDataModule. To fine-tune on the chosen replies alone, pass {argument}."
            )
        if "label" in row:
            _drop_if_labelled_bad(row, columns["label"], self)
        messages = layout.shape.read(row, self)
        if isinstance(messages, TokenisedChat):
            if self.pictures and self.pictures.sources:
                raise BadChat("it has both input_ids and pictures")
            column = find_column(rest, (*names.MESSAGES, *names.REPLY))
            if column and not is_empty(rest[column]):
                raise self.error(
                    f"both input_ids and the text in {column!r}. Pass ignore=[{column!r}] to train "
                    f"on the tokens, or ignore={list(columns.values())} to apply the chat template."
                )
            self._close(row, rest, layout, [])
            return messages
        if not messages and layout.shape is not shapes.CHAT:
            if layout.follows_empty_prompt:
                raise BadChat("its prompt is empty")
            raise BadChat(f"it has no prompt, and {self._name_columns(raw)}", "unknown columns")
        chat = _with_settings(messages, row, columns, self)
        self._close(row, rest, layout, chat.messages)
        return self._with_pictures(chat)

    def read_pair(self, raw: Any, item: str = "The row") -> tuple[Chat, Chat, str]:
        """The chosen chat, the rejected one, and the text of the prompt that they share."""
        row, rest, layout = self._open(raw, item)
        has_replies = "rejected" in row  # A row to predict on may have none.
        if (sides := _read_sides(row, layout.shape, self)) is None:
            raise BadChat(f"it has no prompt, and {self._name_columns(raw)}", "no shared prompt")
        chosen, rejected = sides
        count = _count_shared(chosen, rejected) if has_replies else min(map(len, sides)) - 1
        shared = _with_settings(shapes.without_loss(chosen[:count]), row, layout.columns, self)
        self._close(row, rest, layout, shared.messages + chosen[count:] + rejected[count:])
        better, worse = (
            self._with_pictures(shared._replace(messages=shared.messages + side[count:]))
            for side in sides
        )
        return better, worse, "\0".join([message.get("content", "") for message in shared.messages])

    def _open(self, raw: Any, item: str) -> tuple[Row, dict[str, Any], Layout]:
        """The cells that the row's shape knows, by field, and the others, by column."""
        self.item = item
        if type(raw) is not dict:
            if type(raw) is BadChat:  # From `convert`.
                raise raw
            is_unreadable = type(raw) is Unreadable
            raise BadChat(raw.reason if is_unreadable else f"it is not an object: {show_row(raw)}")
        cells = self.ledger.open(raw)
        if not vendors.REQUEST_KEYS.isdisjoint(cells):
            cells = vendors.open_request(cells, self)
        if self.pictures:
            self.pictures.start_row(cells)
        layout = self._layout_of(tuple(cells), *[name for name in cells if is_empty(cells[name])])
        if layout is None:
            raise BadChat(self._name_columns(cells), "unknown columns")
        row = {field: cells.pop(column, None) for field, column in layout.columns.items()}
        return row, cells, layout

    @cached_property
    def _layout_of(self) -> Any:
        return lru_cache(maxsize=1024)(partial(shapes.find_layout, self))

    def _name_columns(self, columns: Iterable[Any]) -> str:
        shown = [str(name)[:60] for name in columns]
        replies = "'chosen': ..., 'rejected': ..." if self.format.pairs else "'completion': ..."
        is_unpaired = self.format.pairs and "label" in map(names.meaning_of, shown)
        return (
            f"its columns are {some(shown, 12) or 'none'}. Say which is which with "
            f"columns={{'prompt': ..., {replies}}}, or pass convert="
            + (". Single replies with a label are for ChatSFTDataModule" if is_unpaired else "")
        )

    def _close(
        self, row: Row, rest: dict[str, Any], layout: Layout, messages: list[Message]
    ) -> None:
        """Tells the summary which columns were taken, and accounts for the other cells."""
        while layout.unstated:
            field = layout.unstated.pop(0)
            shown = "chosen" if field == "completion" and self.format.pairs else field
            if (column := layout.columns.get(field, shown)) != shown and field not in row:
                self.ledger.note_choice(shown, repr(column), f"columns={{{shown!r}: ...}}")
        if not row and not rest:
            return
        cells = {name: value for name, value in rest.items() if not is_missing(value)}
        cells |= {layout.columns[name]: cell for name, cell in row.items() if not is_empty(cell)}
        vendors.drop_unfinished(cells, self, vendors.STOP_KEYS)
        for column, value in cells.items():
            if column.lower() in _ROW_MARKS and as_switch(value) is False:
                raise BadChat(f"its {column} is {value!r}", "marked bad")
        self.close(cells, "column")
        for column, value in cells.items():
            if self.format.pairs and names.meaning_of(column) in ("label", "verdict"):
                raise self.error(
                    f"the column {column!r}, which may say which reply is better. Put that one "
                    f"under 'chosen' with convert=, or pass ignore=[{column!r}] if it always is."
                )
            if is_metadata(column, value) or (is_scalar(value) and not self.format.names_replies):
                continue
            if column in layout.alternatives or column == layout.columns.get("completion"):
                _refuse_second_column(column, value, layout, messages, self)
            else:
                is_text = type(value) is str and not is_scalar(value)
                is_copy = is_text and _are_in([{"content": value}], messages)
                self.note_value(column, None if is_copy else value)

    def _with_pictures(self, chat: Chat) -> Chat:
        if self.pictures:
            return self.pictures.finish_row(chat)
        for message in chat.messages:
            if message["role"] == "user" and "</img>" in message["content"]:
                for tag in PICTURE_TAG.findall(message["content"])[:1]:
                    self.close({"img": tag}, "tag")
        return chat


def _read_sides(
    row: Row, shape: shapes.Shape, reading: Reading
) -> tuple[list[Message], list[Message]] | None:
    """The chosen chat and the rejected one; None if they have no prompt."""
    has_chosen = "completion" in row
    better, worse = row.pop("completion", ""), row.pop("rejected", "")
    if shape is shapes.WHOLE_CHAT:
        if not (chosen := shapes.whole_chat_in(better, reading)):
            return None
        rejected = shapes.whole_chat_in(worse, reading)
        return chosen, rejected or chosen[:-1] + shapes.read_reply(worse, reading)
    prompt: Any = shape.read(row, reading)  # Without a reply, a shape gives its prompt alone.
    if not prompt:
        return None
    replies = [shapes.read_reply(cell, reading) for cell in (better, worse)]
    if shape is shapes.CHAT and prompt[-1]["role"] == "assistant":
        last = prompt.pop()  # UltraFeedback and ms-swift have the chosen chat there.
        replies[0] = replies[0] if has_chosen else [last]
    chosen, rejected = (list(chain(*shapes.join_turns(prompt, reply))) for reply in replies)
    return chosen, rejected


def _count_shared(chosen: list[Message], rejected: list[Message]) -> int:
    """With how many messages both chats begin. Each chat must then go on with a reply."""

    def gist(message: Message) -> Message:
        return message | {"content": message.get("content", "").strip(), "weight": None}

    count = 0
    for one, other in zip(chosen, rejected, strict=False):
        if one != other and gist(one) != gist(other):
            break
        count += 1
    if count == len(chosen) == len(rejected):
        raise BadChat("its two replies are the same", "equal replies")
    for messages in (chosen, rejected):
        if count in (0, len(messages)) or messages[count]["role"] != "assistant":
            reason = f"its chats part at message {count + 1}, which is no reply to a shared prompt"
            raise BadChat(reason, "no shared prompt")
    return count


def _with_settings(
    messages: list[Message], row: Row, columns: dict[str, str], reading: Reading
) -> Chat:
    """Adds what holds for the whole chat: its system prompt, tools, documents and variables."""
    if not row and (not messages or len(messages[0]) == 2):
        return Chat(messages)
    tools = read_definitions(row.pop("tools", None), reading)
    more = read_definitions(row.pop("tool_config", None), reading)
    tools += [tool for tool in more + _take_system_tools(messages, reading) if tool not in tools]
    if not is_empty(system := row.pop("system", None)):
        _add_system_prompt(system, columns["system"], messages, reading)
    system = messages[0]["content"] if messages and messages[0]["role"] == "system" else ""
    if tools and _are_written_in(system, tools):
        reading.ledger.note_choice("the tools", "those in the system prompt", "convert=")
        tools = []
    variables = shallow(as_structure(row.pop("chat_template_kwargs", None), "chat_template_kwargs"))
    if not isinstance(variables, dict | None):
        raise BadChat("its chat_template_kwargs are not an object")
    documents = row.pop("documents", None)
    if type(documents) is str and documents.lstrip().startswith(("[", "{")):
        documents = as_structure(documents, "documents")
    documents = None if is_empty(documents) else shallow(as_list(documents))
    return Chat(messages, tools or None, variables or None, documents)


def _are_written_in(system_text: str, tools: list[dict[str, Any]]) -> bool:
    """Whether a system prompt already spells out every one of these definitions as JSON."""
    written = set(re.findall(r"""["']name["']: ?["']([^"']+)""", system_text))
    if not written or "parameters" not in system_text:
        return False
    functions = (tool.get("function") for tool in tools)
    return all(isinstance(f, dict) and str(f.get("name")) in written for f in functions)


def _take_system_tools(messages: list[Message], reading: Reading) -> list[dict[str, Any]]:
    """The definitions on the system message, unless the template looks for them there."""
    system = messages[0] if messages and messages[0]["role"] == "system" else {}
    if system.keys().isdisjoint(TOOLS_KEYS) or reading.template_reads("system", "tools"):
        return []
    tools = [
        tool for key in TOOLS_KEYS for tool in read_definitions(system.pop(key, None), reading)
    ]
    if not system["content"]:
        del messages[0]
    return tools


def _add_system_prompt(value: Any, column: str, messages: list[Message], reading: Reading) -> None:
    # An object is Gemini's message without a role.
    system = (value if type(value) is dict else {"content": value}) | {"role": "system"}
    if type(value) is not str:
        system = read_messages([system], reading)[0]
        if system["role"] == "tool":
            raise BadChat(f"its {column} holds a tool's result")
    # OpenAI puts `instructions` before a developer's message.
    if not messages or messages[0]["role"] != "system" or column == "instructions":
        messages.insert(0, system)
    elif system["content"].strip() not in messages[0]["content"]:
        raise reading.error(
            f"a system message, and another system prompt in {column!r}. Pass "
            f"ignore=[{column!r}] to use the message, or join them with convert=."
        )


def _drop_if_labelled_bad(row: Row, column: str, reading: Reading) -> None:
    """Unpaired preference data has bad replies as well as good, with a label of false."""
    value = row["label"]
    word = str(value).strip().lower()
    is_verdict = "label" in reading.format.columns or column_key(column) != "label"
    if is_verdict or word in ("true", "false"):
        del row["label"]
        if word in _DOUBTFUL_LABELS or word == "false":
            raise BadChat(f"its {column} is {value!r}", "marked bad")
        if not (as_switch(value) or is_empty(value) or word in ("good", "chosen", "desirable")):
            raise BadChat(f"its {column} is {show_row(value)}, not true or false")
    elif word in _DOUBTFUL_LABELS:
        raise reading.error(
            f"{value!r} in the column {column!r}, which could mark a bad reply or be a class. Pass "
            f"columns={{'label': {column!r}}} to leave such rows out, or ignore=[{column!r}] to "
            "train on all."
        )


def _refuse_second_column(
    column: str, value: Any, layout: Layout, messages: list[Message], reading: Reading
) -> None:
    """For an unused column that could hold a field too. A copy of what is used is harmless."""
    field = layout.alternatives.get(column, "completion")
    if (column_key(layout.columns[field]), column_key(column)) == ("solution", "answer"):
        return  # A worked solution holds its short answer.
    with suppress(BadChat):
        copies = [{"content": value}] if type(value) is str else shapes.read_reply(value, reading)
        if is_empty(value) or _are_in(copies, messages):
            return
    used = repr(layout.columns[field]) if column in layout.alternatives else "its messages"
    raise reading.error(
        f"another {'reply' if field == 'completion' else field} in {column!r}, beside that in "
        f"{used}. Pass columns={{{field!r}: {column!r}}} to use it, or ignore=[{column!r}], or "
        "join the two with convert=."
    )


def _are_in(copies: list[Message], messages: list[Message]) -> bool:
    """Whether the messages hold the text, and the tool calls, of each of the copies.

    A short text could be in the middle of another by chance, as an option is in its question.
    """
    texts = [message.get("content", "").strip() for message in messages]
    for copy in copies:
        text = copy.get("content", "").strip()
        is_held = str.__contains__ if len(text) > names.LONGEST_TAG else str.endswith
        if not any(is_held(other, text) for other in texts):
            return False
        if "tool_calls" in copy and not any("tool_calls" in message for message in messages):
            return False
    return True
