"""Reads a row as two chats that share a prompt. The chat reader does the work on each."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from datamodules.common.names import column_key
from datamodules.text.chat.formats.chat import UNKNOWN_COLUMNS, BadChat, Chat, Message
from datamodules.text.chat.formats.messages import is_message, read_messages
from datamodules.text.chat.formats.reading import Reading
from datamodules.text.chat.formats.row import Row
from datamodules.text.chat.formats.shapes import ChatReader
from datamodules.text.chat.formats.turns import parsed_messages
from datamodules.text.chat.formats.values import is_empty, is_missing, show_row

EQUAL_REPLIES, NO_SHARED_PROMPT = "equal replies", "no shared prompt"
SHAPES = (
    'The pairs understood are TRL\'s {"prompt", "chosen", "rejected"} as text or messages, '
    '{"chosen", "rejected"} as whole chats that begin alike, LLaMA-Factory\'s {"conversations", '
    '"chosen", "rejected"}, and OpenAI\'s {"input", "preferred_output", "non_preferred_output"}. '
    "Name other columns with columns={'prompt': 'yours', 'chosen': 'yours', 'rejected': 'yours'}, "
    "or pass convert= a function that gives each row one of these shapes. Replies that each have "
    "a label, and no partner, are for ChatSFTDataModule."
)
_CHOSEN_COLUMNS = ("chosen", "preferredoutput", "chosenresponse", "responsechosen")
# The column under which the chat reader gets one of the two replies.
_REPLY = "chosen or rejected"
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


@dataclass(slots=True)
class Pair:
    """A row of the data. It is read once, when the first of its sides is asked for."""

    raw: Any
    chats: list[Chat] | BadChat | None = None
    prompt_hash: int = 0


class Side(NamedTuple):
    """The chosen (0) or rejected (1) chat of a pair."""

    pair: Pair
    number: int


class PairReader(ChatReader):
    """Turns each `Side` into a chat in which only what follows the shared prompt is trained."""

    def __init__(self, columns: Mapping[str, str], reading: Reading) -> None:
        super().__init__(columns, reading)
        self._chat_reader = ChatReader({**columns, "completion": _REPLY}, reading)

    def read(self, raw: Side) -> Chat:
        pair = raw.pair
        if pair.chats is None:
            try:
                pair.chats, prompt = self._read_pair(pair.raw)
                texts = "\0".join([message.get("content", "") for message in prompt])
                pair.prompt_hash = xxh3_64_intdigest(texts.encode())
            except BadChat as error:
                pair.chats = error
        if isinstance(pair.chats, BadChat):
            raise pair.chats
        return pair.chats[raw.number]

    def describe(self, raw: Side) -> str:
        return f"The row is {show_row(raw.pair.raw)}. Say what the role means with roles=."

    def _read_pair(self, raw: Any) -> tuple[list[Chat], list[Message]]:
        if type(raw) is not dict:
            raise BadChat(f"it is not an object: {show_row(raw)}")
        cells = self.reading.ledger.open(raw)
        layout = self._layout(tuple(raw))
        replies = self._take_replies(cells, layout, raw)
        cells = {name: value for name, value in cells.items() if not is_missing(value)}
        for column in layout.get("messages", ()):
            if cells.get(column) == replies[0]:  # UltraFeedback has the chosen chat twice.
                del cells[column]
        prompts = [name for field in ("prompt", "messages") for name in layout.get(field, ())]
        if all(is_empty(cells.get(name)) for name in (*prompts, "input")):
            if prompts and any(type(reply) is str for reply in replies):
                raise BadChat("its prompt is empty", NO_SHARED_PROMPT)
            replies = self._as_whole_chats(replies, cells)
        chats: list[Any] = [self._chat_reader.read(cells | {_REPLY: reply}) for reply in replies]
        if not all(isinstance(chat, Chat) for chat in chats):
            raise BadChat("it holds tokens, but pairs are read as text")
        shared = _shared_prompt(chats[0].messages, chats[1].messages)
        prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in shared]
        return [
            chat._replace(messages=prompt + self._ending(chat.messages[len(shared) :], reply))
            for chat, reply in zip(chats, replies, strict=True)
        ], prompt

    def _take_replies(
        self, cells: dict[str, Any], layout: Mapping[str, list[str]], raw: dict[str, Any]
    ) -> list[Any]:
        """Takes the chosen and the rejected cell out of the row."""
        chosen = layout.get("completion", [])
        if "completion" not in self.columns:
            chosen = list(filter(_is_chosen_column, raw))
        sides = {"chosen": chosen, "rejected": layout.get("rejected", [])}
        if not all(sides.values()):
            raise BadChat(f"the row is {show_row(raw)}", UNKNOWN_COLUMNS)
        row, replies = Row(cells, sides, self.columns, self.reading), []
        for side, columns in sides.items():
            if ("completion" if side == "chosen" else side) not in self.columns:
                row.state(side, (row.filled(side) or columns)[0])
            replies.append(parsed_messages(row.take(side), self.reading))
        row.forget_empty_cells()
        return replies

    def _as_whole_chats(self, replies: list[Any], cells: Mapping[str, Any]) -> list[Any]:
        """For a row with no prompt of its own, in which each side must hold the prompt too."""
        if not all(type(reply) is str for reply in replies):
            for reply in replies:
                if type(reply) is not list or len(reply) < 2:
                    raise BadChat("it has no prompt, and a side is a bare reply", NO_SHARED_PROMPT)
            return replies
        if all(_TRANSCRIPT_TURN.match(reply) for reply in replies):
            self.reading.guess("the turns", "the text after 'Human:' and 'Assistant:'", "convert=")
            return [_transcript(reply) for reply in replies]
        for column, value in cells.items():
            if type(value) is str and value.strip():
                raise self.reading.error(
                    f"no column that is known as a prompt, and text in {column!r}. Pass "
                    f"columns={{'prompt': {column!r}}} if that is the prompt, or "
                    f"ignore=[{column!r}] if the chosen and rejected texts begin with it."
                )
        if replies[0] == replies[1]:
            raise BadChat("its two replies are the same", EQUAL_REPLIES)
        start = os.path.commonprefix(replies)  # noqa: RUF071
        end = max(start.rfind(" "), start.rfind("\n"))  # A word is not cut in two.
        if not start.isascii() and end < 0:  # Some scripts have no spaces.
            end = len(start)
        if end < 0 or not start[:end].strip():
            raise BadChat("it has no prompt, and its texts begin differently", NO_SHARED_PROMPT)
        self.reading.guess("the prompt", "the start that both texts share", "convert=")
        asked = {"role": "user", "content": start[:end].rstrip()}
        return [[asked, {"role": "assistant", "content": text[end:].lstrip()}] for text in replies]

    def _ending(self, messages: list[Message], reply: Any) -> list[Message]:
        """The chat reader trains a whole chat's last exchange alone. Here all that differ count."""
        is_list = type(reply) is list and reply and is_message(reply[0], self.reading)
        if is_list and any(message.get("weight") == 0 for message in messages):
            return read_messages(reply, self.reading)[-len(messages) :]
        return messages


@lru_cache(maxsize=1024)
def _is_chosen_column(name: str) -> bool:
    return column_key(name) in _CHOSEN_COLUMNS


def _shared_prompt(chosen: list[Message], rejected: list[Message]) -> list[Message]:
    """The messages with which both chats begin. Each chat must then go on with a reply."""
    count = 0
    for one, other in zip(chosen, rejected, strict=False):
        if one != other and _gist(one) != _gist(other):
            break
        count += 1
    if count == len(chosen) == len(rejected):
        raise BadChat("its two replies are the same", EQUAL_REPLIES)
    for messages in (chosen, rejected):
        if count == len(messages) or messages[count]["role"] != "assistant":
            reason = f"its chats part at message {count + 1}, which is not a reply in both"
            raise BadChat(reason, NO_SHARED_PROMPT)
    if not count:
        raise BadChat("its chats begin with different replies", NO_SHARED_PROMPT)
    return chosen[:count]


def _gist(message: Message) -> Message:
    """The message without its weight, and without the spaces around its text."""
    return message | {"content": message.get("content", "").strip(), "weight": None}


def _transcript(text: str) -> list[Message]:
    """The messages in a text of the form "\\n\\nHuman: Hello\\n\\nAssistant: Hi"."""
    _, *pieces = _TRANSCRIPT_TURN.split(text)
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": content}
        for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]
