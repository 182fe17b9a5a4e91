"""Finds the prompt that the two sides of a preference pair share, and what follows it in each."""

import os
from typing import Any

from datamodules.text.chat.formats import shapes
from datamodules.text.chat.formats.chat import EQUAL_REPLIES, NO_SHARED_PROMPT, BadChat, Message
from datamodules.text.chat.formats.fields import is_metadata
from datamodules.text.chat.formats.layouts import Layout
from datamodules.text.chat.formats.shapes import Row


def read_sides(row: Row, layout: Layout) -> tuple[list[Message], list[Message], list[Message]]:
    """The shared messages, which have no loss, and the rest of the chosen and the rejected chat."""
    reading, has_replies = row.reading, row.has("rejected")  # A row to predict on may have none.
    replies = [
        shapes.parse_messages(row.take(side), reading) for side in ("completion", "rejected")
    ]
    # Without its reply columns, the row gives its prompt alone.
    prompt: Any = layout.shape.read(Row(row.cells, {**row.columns, "completion": []}, {}, reading))
    if layout.shape is shapes.CHAT and prompt and prompt[-1]["role"] == "assistant":
        prompt.pop()  # UltraFeedback has the chosen chat there once more.
    if prompt or not has_replies:
        sides = [shapes.read_reply(reply, reading) for reply in replies]
    else:
        prompt, sides = _read_implicit_prompt(replies, row, bool(layout.alternatives))
    chosen, rejected = (
        [message for turns in shapes.join_turns(prompt, side) for message in turns]
        for side in sides
    )
    count = _count_shared(chosen, rejected) if has_replies else len(prompt)
    return shapes.without_loss(chosen[:count]), chosen[count:], rejected[count:]


def _read_implicit_prompt(
    replies: list[Any], row: Row, has_prompt_column: bool
) -> tuple[list[Message], list[list[Message]]]:
    """The prompt and the sides of a pair whose row has no prompt of its own."""
    reading = row.reading
    if any(type(reply) is list for reply in replies):
        sides = [shapes.read_reply(reply, reading) for reply in replies]
        if sides[0][0]["role"] == "assistant":
            raise BadChat("it has no prompt, and a side is a bare reply", NO_SHARED_PROMPT)
        return sides[0][:-1], sides
    if has_prompt_column or not all(type(r) is str for r in replies):
        raise BadChat("its prompt is empty", NO_SHARED_PROMPT)
    chosen, rejected = (shapes.parse_transcript(reply, reading) for reply in replies)
    if chosen and rejected:
        return [], [chosen, rejected]
    for column, value in row.cells.items():
        if type(value) is str and value.strip() and not is_metadata(column, value):
            raise reading.error(
                f"no column that is known as a prompt, and text in {column!r}. Pass "
                f"columns={{'prompt': {column!r}}} if that is the prompt, or "
                f"ignore=[{column!r}] if the chosen and rejected texts begin with it."
            )
    end = _end_of_shared_words(*replies)
    reading.ledger.note_choice("the prompt", "the start that both texts share", "convert=")
    prompt = replies[0][:end].rstrip()
    shapes.refuse_formatted(prompt, reading)
    sides = [[{"role": "assistant", "content": text[end:].lstrip()}] for text in replies]
    return [{"role": "user", "content": prompt}], sides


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
        raise BadChat("its two replies are the same", EQUAL_REPLIES)
    for messages in (chosen, rejected):
        if count == len(messages) or messages[count]["role"] != "assistant":
            reason = f"its chats part at message {count + 1}, which is not a reply in both"
            raise BadChat(reason, NO_SHARED_PROMPT)
    if not count:
        raise BadChat("its chats begin with different replies", NO_SHARED_PROMPT)
    return count


def _end_of_shared_words(chosen: str, rejected: str) -> int:
    if chosen == rejected:
        raise BadChat("its two replies are the same", EQUAL_REPLIES)
    start = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    end = max(start.rfind(" "), start.rfind("\n"))
    if not start.isascii() and end < 0:  # Some scripts have no spaces.
        end = len(start)
    if end < 0 or not start[:end].strip():
        raise BadChat("it has no prompt, and its texts begin differently", NO_SHARED_PROMPT)
    return end
