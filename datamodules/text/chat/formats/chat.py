"""The one form into which every row is read, and from which templates render."""

from typing import Any, NamedTuple

import numpy as np

Message = dict[str, Any]

# The kinds under which readers drop a row.
MALFORMED, UNKNOWN_COLUMNS, NO_REPLY = "malformed", "unknown columns", "no reply"
MARKED_BAD, UNFINISHED = "marked bad", "unfinished reply"
UNWANTED_ROLE, UNWANTED_ROW = "unwanted role", "left out by convert"
UNMATCHED, BAD_PICTURE = "unmatched pictures", "unreadable picture"

# In a message's text, it stands for a picture. Unicode sets it aside for programs' internal use.
PICTURE = "\ufdd2"


class Picture(NamedTuple):
    """A picture that can be used.

    Attributes:
        number: Its place in the store of pictures.
        identity: A hash of its pixels.
        token: What the template writes for it.
        text: What the processor puts in the place of that.
    """

    number: int
    identity: int
    token: str
    text: str


class Chat(NamedTuple):
    """One conversation, in OpenAI's form.

    Attributes:
        messages: Each has a `role` (system, user, assistant or tool), and text as its `content`
            unless it is a bare tool call. A reply may have `tool_calls`, its reasoning under both
            `reasoning_content` and `thinking`, and a `weight` of 0, which makes it context only.
            Where thoughts and text alternate, `content_parts` has them in order.
            Other keys of the row's messages, such as `name`, are passed on for the template.
        tools: The definitions of the tools, as {"type": "function", "function": ...}.
        template_kwargs: The row's own variables for the template.
        documents: The texts that the replies draw on, for a template that shows `documents`.
        pictures: One for each `PICTURE` in the messages: as the row gives it, and then a `Picture`.
    """

    messages: list[Message]
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] | None = None
    documents: list[Any] | None = None
    pictures: tuple[Any, ...] = ()


class TokenisedChat(NamedTuple):
    """A row that came with its own tokens and mask, and so needs no template."""

    ids: np.ndarray
    has_loss: np.ndarray


class BadChat(Exception):
    """One row cannot be used. It is dropped and reported under `kind`."""

    def __init__(self, reason: str, kind: str = MALFORMED) -> None:
        super().__init__(reason)
        self.kind = kind
