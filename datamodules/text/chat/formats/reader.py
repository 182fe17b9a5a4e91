"""Reads a row as a chat, or as a pair of chats: finds its shape, and accounts for the rest."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from xxhash import xxh3_64_intdigest

from datamodules.common.names import column_key
from datamodules.common.plain_text import some
from datamodules.readers.json_rows import Unreadable
from datamodules.sources.ledger import Ledger
from datamodules.text.chat.formats import logs, shapes
from datamodules.text.chat.formats.chat import (
    MARKED_BAD,
    UNKNOWN_COLUMNS,
    UNWANTED_ROW,
    BadChat,
    Chat,
    LeftOut,
    Message,
    Pair,
    TokenisedChat,
    as_list,
    as_structure,
    as_switch,
    is_empty,
    is_missing,
    shallow,
    show_row,
)
from datamodules.text.chat.formats.fields import (
    LONGEST_TAG,
    LOSS_MARKS,
    Account,
    Reading,
    is_metadata,
    is_scalar,
    meaning_of,
)
from datamodules.text.chat.formats.layouts import KNOWN_COLUMNS, Layout, RowFormat
from datamodules.text.chat.formats.messages import TOOLS_KEYS, read_messages
from datamodules.text.chat.formats.pairs import read_sides
from datamodules.text.chat.formats.parts import are_written_in, read_definitions, read_text
from datamodules.text.chat.formats.pictures import PICTURE_TAG, PictureReader
from datamodules.text.chat.formats.shapes import Row

__all__ = ["ChatReader", "RowFormat"]

_REQUEST_COLUMNS = {*map(column_key, KNOWN_COLUMNS), "images"} - {"user"}
# As a label, each of these may be a verdict on the reply, or a class that the reply is to name.
_DOUBTFUL_LABELS = frozenset(("0", "0.0", "-1", "-1.0", "no", "bad", "rejected", "undesirable"))
# The marks of a message may also be on a whole row, where `loss` could be a measurement.
_ROW_MARKS = frozenset(LOSS_MARKS) - {"loss"}
_MOST_LAYOUTS = 1024


class ChatReader:
    """Reads the rows of one chunk. A row to drop raises `BadChat`; any other fault, `DataError`.

    Args:
        row_format: The user's arguments.
        template_reads: Whether the template reads a key of a message, given the role and the key.
        trains_prompts: Whether prompts have loss too.
        takes_prompts: Whether a row may be a prompt with no reply, as in data to predict on.
        pictures: Reads pictures, if the model takes them.
    """

    def __init__(
        self,
        row_format: RowFormat | None = None,
        template_reads: Callable[[str, str], bool] = lambda role, key: False,
        trains_prompts: bool = False,
        takes_prompts: bool = False,
        pictures: PictureReader | None = None,
    ) -> None:
        self.format, self._takes_prompts = row_format or RowFormat(), takes_prompts
        ledger = Ledger(self.format.ignore)
        self.reading = Reading(self.format.roles, ledger, template_reads, trains_prompts, pictures)
        self._layouts: dict[tuple[str, ...], list[Layout]] = {}

    def account(self, origin_name: str) -> Account:
        """What was noted of the rows so far, as JSON. See `combined` and `check_fields`."""
        return self.reading.account(origin_name)

    def read(self, raw: Any, item: str = "The row") -> Chat | TokenisedChat:
        row, layout = self._open({"messages": raw} if type(raw) is list else raw, item)
        if "rejected" in row.columns:
            _refuse_pair(row)
        messages = layout.shape.read(row)
        if isinstance(messages, TokenisedChat):
            if self.reading.pictures and self.reading.pictures.sources:
                raise BadChat("it has both input_ids and pictures")
            self._close(row, [])
            return messages
        if not messages and layout.shape is not shapes.CHAT:
            raise BadChat("its prompt is empty") if layout.alternatives else self._unknown(raw)
        chat = _with_settings(messages, row)
        if row.cells:
            self._close(row, chat.messages)
        return self._with_pictures(chat)

    def read_pair(self, raw: Any, item: str = "The row") -> Pair:
        """Two chats, in which only what follows their shared prompt has loss."""
        row, layout = self._open(raw, item)
        prompt, chosen, rejected = read_sides(row, layout)
        shared = _with_settings(prompt, row)
        if row.cells:
            self._close(row, shared.messages + chosen + rejected)
        texts = "\0".join([message.get("content", "") for message in shared.messages])
        better, worse = (
            self._with_pictures(shared._replace(messages=shared.messages + side))
            for side in (chosen, rejected)
        )
        return Pair(better, worse, xxh3_64_intdigest(texts.encode()))

    def _open(self, raw: Any, item: str) -> tuple[Row, Layout]:
        reading = self.reading
        reading.item = item
        if type(raw) is not dict:
            if type(raw) is LeftOut:
                raise BadChat("convert returned None", UNWANTED_ROW)
            is_unreadable = type(raw) is Unreadable
            raise BadChat(raw.reason if is_unreadable else f"it is not an object: {show_row(raw)}")
        cells = reading.ledger.open(raw) if self.format.ignore else raw.copy()
        if not logs.REQUEST_KEYS.isdisjoint(cells):
            cells = logs.unpack_request(cells, reading, _REQUEST_COLUMNS)
        if reading.pictures:
            reading.pictures.start_row(cells)
        names = tuple(cells)
        layouts = self._layouts.get(names) or self._find_layouts(names)
        for layout in layouts:
            if not is_empty(cells[layout.prompt_column]):
                break
        else:
            layout = layouts[0]
        if layout.shape is shapes.CHAT and layout.alternatives > 1 and not self.format.pairs:
            # In a table that mixes shapes, an empty reply cell belongs to another shape.
            cells = {name: value for name, value in cells.items() if not is_empty(value)}
        row = Row(cells, layout.columns, self.format.columns, reading)
        if not layout.is_stated:
            self._state(layout, row)
        if "label" in layout.columns:
            _drop_if_labelled_bad(row)
        return row, layout

    def _find_layouts(self, names: tuple[str, ...]) -> list[Layout]:
        if names not in self._layouts:
            if not all(type(name) is str for name in names):
                raise self._unknown(names)
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            self._layouts[names] = self.format.layouts(names, self._takes_prompts)
            self.reading.columns_met.update(self.format.named_columns(names))
        if not self._layouts[names]:
            raise self._unknown(names)
        return self._layouts[names]

    def _state(self, layout: Layout, row: Row) -> None:
        """Says in the summary which columns were taken, unless their names or the user said so."""
        layout.is_stated = True
        for name in ("messages", "prompt", "completion", "rejected", "system"):
            shown = "chosen" if name == "completion" and self.format.pairs else name
            for column in row.filled(name)[:1]:
                if column != shown and name not in row.named:
                    argument = f"columns={{{shown!r}: ...}}"
                    self.reading.ledger.note_choice(f"the {shown}", repr(column), argument)

    def _unknown(self, columns: Iterable[str]) -> BadChat:
        names = list(map(str, columns))
        replies = "'chosen': ..., 'rejected': ..." if self.format.pairs else "'completion': ..."
        reason = (
            f"its columns are {some((name[:60] for name in names), 12) or 'none'}. Say which is "
            f"which with columns={{'prompt': ..., {replies}}}, or pass convert="
        )
        if self.format.pairs and "label" in map(meaning_of, names):
            reason += ". Single replies with a label are for ChatSFTDataModule"
        return BadChat(reason, UNKNOWN_COLUMNS)

    def _close(self, row: Row, messages: list[Message]) -> None:
        """Accounts for the cells that the chat does not hold."""
        reading, fields = self.reading, {c: f for f, own in row.columns.items() for c in own}
        cells = {
            name: value
            for name, value in row.cells.items()
            if not (is_missing(value) or (name in fields and is_empty(value)))
        }
        logs.drop_unfinished(cells, reading, logs.STOP_KEYS)
        for name, value in cells.items():
            if name.lower() in _ROW_MARKS and as_switch(value) is False:
                raise BadChat(f"its {name} is {value!r}", MARKED_BAD)
        reading.close(cells, "column")
        for name, value in cells.items():
            self._check_unused(name, value, fields.get(name), row, messages)

    def _check_unused(
        self, column: str, value: Any, field: str | None, row: Row, messages: list[Message]
    ) -> None:
        reading = self.reading
        if self.format.pairs and meaning_of(column) in ("label", "verdict"):
            raise reading.error(
                f"the column {column!r}, which may say which reply is better. Put that one under "
                f"'chosen' with convert=, or pass ignore=[{column!r}] if it always is."
            )
        if is_metadata(column, value) or field == "rejected":
            return
        if is_scalar(value):
            if self.format.names_replies:
                reading.note_value(column, value)
        elif field in ("messages", "prompt", "completion"):
            _refuse_second_column(column, field, row, messages)
        else:
            is_copy = type(value) is str and _are_in([{"content": value}], messages)
            reading.note_value(column, None if is_copy else value)

    def _with_pictures(self, chat: Chat) -> Chat:
        if pictures := self.reading.pictures:
            chat, is_unmarked = pictures.finish_row(chat)
            if is_unmarked:
                place = "the first user turn's start"
                self.reading.ledger.note_choice("the pictures' place", place, "<image> marks")
            return chat
        for message in chat.messages:
            if message["role"] == "user" and "</img>" in message["content"]:
                for tag in PICTURE_TAG.findall(message["content"])[:1]:
                    self.reading.close({"img": tag}, "tag")
        return chat


def _with_settings(messages: list[Message], row: Row) -> Chat:
    """Adds what holds for the whole chat: its system prompt, tools, documents and variables."""
    if not row.cells and (not messages or len(messages[0]) == 2):
        return Chat(messages)
    tools = _take_tools(row, messages)
    for column in row.filled("system")[:1]:
        _add_system_prompt(row.cells.pop(column), column, messages, row.reading)
    system = messages[0]["content"] if messages and messages[0]["role"] == "system" else ""
    if tools and are_written_in(system, tools):
        row.reading.ledger.note_choice("the tools", "those in the system prompt", "convert=")
        tools = []
    variables = shallow(as_structure(row.take("chat_template_kwargs"), "chat_template_kwargs"))
    if not isinstance(variables, dict | None):
        raise BadChat("its chat_template_kwargs are not an object")
    documents = row.take("documents")
    if type(documents) is str and documents.lstrip().startswith(("[", "{")):
        documents = as_structure(documents, "documents")
    documents = None if is_empty(documents) else shallow(as_list(documents))
    return Chat(messages, tools or None, variables or None, documents)


def _take_tools(row: Row, messages: list[Message]) -> list[dict[str, Any]]:
    """The definitions in the row's columns, and those on its system message."""
    given = row.take_all("tools")
    if messages and messages[0]["role"] == "system":
        system = messages[0]
        on_message = [system[key] for key in TOOLS_KEYS if key in system]
        if on_message and not row.reading.template_reads("system", "tools"):
            given += on_message
            messages[0] = {key: item for key, item in system.items() if key not in TOOLS_KEYS}
            if not system["content"]:
                del messages[0]
    tools: list[dict[str, Any]] = []
    for value in given:
        tools += [tool for tool in read_definitions(value, row.reading) if tool not in tools]
    return tools


def _add_system_prompt(value: Any, column: str, messages: list[Message], reading: Reading) -> None:
    if isinstance(value, dict) and not value.keys().isdisjoint(("parts", "content")):
        (system,) = read_messages([value | {"role": "system"}], reading)
    else:
        system = {"role": "system", "content": read_text(value, reading)}
    # OpenAI puts `instructions` before a developer's message.
    if not messages or messages[0]["role"] != "system" or column == "instructions":
        messages.insert(0, system)
    elif system["content"].strip() not in messages[0]["content"]:
        raise reading.error(
            f"a system message, and another system prompt in {column!r}. Pass "
            f"ignore=[{column!r}] to use the message, or join them with convert=."
        )


def _drop_if_labelled_bad(row: Row) -> None:
    """Unpaired preference data has bad replies as well as good, with a label of false."""
    for column in row.filled("label"):
        word = str(row.cells[column]).strip().lower()
        if word in ("true", "false") or "label" in row.named or column_key(column) != "label":
            value = row.cells.pop(column)
            if word in _DOUBTFUL_LABELS or word == "false":
                raise BadChat(f"its {column} is {value!r}", MARKED_BAD)
            if as_switch(value) is None and word not in ("good", "chosen", "desirable"):
                raise BadChat(f"its {column} is {show_row(value)}, not true or false")
        elif word in _DOUBTFUL_LABELS:
            raise row.reading.error(
                f"{row.cells[column]!r} in the column {column!r}, which could mark a bad reply or "
                f"be a class. Pass columns={{'label': {column!r}}} to leave such rows out, or "
                f"ignore=[{column!r}] to train on all."
            )


def _refuse_pair(row: Row) -> None:
    for rejected in row.filled("rejected") if "completion" not in row.named else ():
        chosen = next((c for c in row.cells if re.search("chosen|^preferred", c.lower())), None)
        argument = f"columns={{'completion': {chosen!r}}}" if chosen else f"ignore=[{rejected!r}]"
        raise row.reading.error(
            f"a preference pair: the column {rejected!r} holds a worse reply. Pairs are for "
            f"PreferenceDataModule. To fine-tune on the chosen replies alone, pass {argument}."
        )


def _refuse_second_column(column: str, field: str, row: Row, messages: list[Message]) -> None:
    """For an unused column that could hold a field too. A copy of what is used is harmless."""
    if column_key(column) == "answer" and "solution" in map(column_key, row.columns[field]):
        return  # A worked solution holds its short answer.
    with suppress(BadChat):
        if _are_in(shapes.read_reply(row.cells[column], row.reading), messages):
            return
    used = some(name for name in row.columns[field] if name not in row.cells) or "its messages"
    raise row.reading.error(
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
        is_held = str.__contains__ if len(text) > LONGEST_TAG else str.endswith
        if not any(is_held(other, text) for other in texts):
            return False
        if "tool_calls" in copy and not any("tool_calls" in message for message in messages):
            return False
    return True
