"""Recognises the shape of a row, and turns it into a chat."""

import re
from collections.abc import Mapping
from typing import Any

from datamodules.common.names import column_key
from datamodules.text.chat.formats import logs, verdicts
from datamodules.text.chat.formats.chat import (
    UNKNOWN_COLUMNS,
    BadChat,
    Chat,
    TokenisedChat,
)
from datamodules.text.chat.formats.columns import SHAPES, find_columns
from datamodules.text.chat.formats.messages import (
    ROLES,
    read_messages,
)
from datamodules.text.chat.formats.reading import Reading
from datamodules.text.chat.formats.row import Row
from datamodules.text.chat.formats.settings import with_settings
from datamodules.text.chat.formats.tokenised import read_tokenised
from datamodules.text.chat.formats.turns import API_COLUMNS, as_paragraphs, take_turns
from datamodules.text.chat.formats.values import (
    is_empty,
    show_row,
)

_MOST_LAYOUTS = 1024


class ChatReader:
    """Turns rows into chats.

    Args:
        columns: The user's column for each of some fields, from `checked_columns`.
        reading: The roles, and the ledger.

    Attributes:
        columns_met: The fields of `columns` whose column some row had.
    """

    def __init__(
        self, columns: Mapping[str, str] | None = None, reading: Reading | None = None
    ) -> None:
        self.columns, self.reading = columns or {}, reading or Reading(ROLES)
        self.columns_met: set[str] = set()
        self._layouts: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def read(self, raw: Any) -> Chat | TokenisedChat:
        """Raises `BadChat` for a row to drop, and `DataError` for one that needs a decision."""
        chat = self._read(raw)
        if self.reading.pictures is None:
            return chat
        if isinstance(chat, TokenisedChat):
            if self.reading.pictures.sources:
                raise BadChat("it has both input_ids and pictures")
            return chat
        chat, is_guess = self.reading.pictures.finish_row(chat)
        if is_guess:
            self.reading.guess(
                "the pictures' place", "the first user turn's start", "<image> marks"
            )
        return chat

    def describe(self, raw: Any) -> str:
        """For an error: the row, and the shapes that are understood."""
        return f"The row is {show_row(raw)}. {SHAPES}"

    def _read(self, raw: Any) -> Chat | TokenisedChat:
        reading = self.reading
        if type(raw) is list:
            if reading.pictures:
                reading.pictures.start_row({})
            return with_settings(read_messages(raw, reading), Row({}, {}, {}, reading))
        if type(raw) is not dict:
            raise BadChat(f"it is not an object: {show_row(raw)}")
        cells = logs.with_request_unpacked(reading.ledger.open(raw), reading)
        if reading.pictures:
            reading.pictures.start_row(cells)
        row = Row(cells, self._layout(tuple(cells)), self.columns, reading)
        chat = _read_plain_pair(row) or _read_any_shape(row)
        if chat is None:
            raise BadChat(f"the row is {show_row(raw)}", UNKNOWN_COLUMNS)
        if cells:
            row.forget_empty_cells()
            logs.drop_unfinished(cells, reading)
            verdicts.drop_if_marked(row)
            reading.close_row(cells)
        return chat

    def _layout(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        if (layout := self._layouts.get(names)) is None:
            layout = find_columns(names, self.columns)
            keys = set(map(column_key, names))
            self.columns_met.update(f for f, c in self.columns.items() if column_key(c) in keys)
            if len(self._layouts) < _MOST_LAYOUTS:
                self._layouts[names] = layout
        return layout


def _read_plain_pair(row: Row) -> Chat | None:
    """A quick way for a row of nothing but a prompt, perhaps an input, and a reply, all as text.

    Such rows are often so short that reading them would be much of the work.
    """
    layout, cells = row.layout, row.cells
    if "prompt" not in layout or "completion" not in layout:
        return None
    more = layout.get("input")
    if len(cells) != (3 if more else 2):
        return None
    for text in cells.values():
        if type(text) is not str or text.startswith(("{", "[")):
            return None
    (prompt_column,), (reply_column,) = layout["prompt"], layout["completion"]
    if reply_column in API_COLUMNS:
        return None
    prompt = as_paragraphs(cells[prompt_column], cells[more[0]] if more else "")
    if not prompt.strip():
        return None
    reply = cells[reply_column]
    cells.clear()
    row.state("prompt", prompt_column)
    row.state("completion", reply_column)
    return Chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}])


def _read_any_shape(row: Row) -> Chat | TokenisedChat | None:
    if "label" in row.layout:
        verdicts.drop_if_labelled_bad(row)
    if "rejected" in row.layout and "completion" not in row.chosen:
        verdicts.refuse_pairs(row)
    if "input_ids" in row.cells and not is_empty(row.cells["input_ids"]):
        return _read_tokens(row)
    if messages := take_turns(row):
        return with_settings(messages, row)
    return Chat([]) if "messages" in row.layout else None


def _read_tokens(row: Row) -> TokenisedChat:
    for column in row.filled("messages") or row.filled("completion"):
        masks = [name for name in row.cells if re.fullmatch(r"input_ids|labels|\w+_masks?", name)]
        raise row.reading.error(
            f"both input_ids and the text in {column!r}. Pass ignore=[{column!r}] to train on "
            f"the tokens as they are, or ignore={masks!r} to apply the chat template."
        )
    return read_tokenised(row.cells, row.reading)
