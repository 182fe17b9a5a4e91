"""The shapes that a row may have. Each is a set of column names, and a function that reads them.

Only names decide which shape a row has. docs/chat.md prints `SHAPES` and `COMMON_COLUMNS`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datamodules.text.chat.formats import logs
from datamodules.text.chat.formats.chat import (
    NO_REPLY,
    BadChat,
    Message,
    TokenisedChat,
    as_list,
    as_structure,
    as_text,
    is_empty,
    show_row,
)
from datamodules.text.chat.formats.fields import Reading
from datamodules.text.chat.formats.messages import is_message, read_messages, set_reasoning
from datamodules.text.chat.formats.parts import are_parts, read_text

MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "contents")
PROMPT = ("prompt", "question", "query", "problem")
CHOSEN = ("chosen", "preferred_output", "chosen_response", "response_chosen", "chosen_messages")
REJECTED = (
    *("rejected", "non_preferred_output", "rejected_response", "response_rejected"),
    "rejected_messages",
)
REPLY = (
    *("completion", "output", "response", "solution", "answer", "assistant"),
    *("response_body", "model_output", "chosen", "preferred_output"),
)
# By field, the columns that may stand beside those of any shape.
COMMON_COLUMNS = {
    "system": ("system", "system_prompt", "system_message", "system_instruction", "instructions"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions", "tool_config"),
    "documents": ("documents",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "label": ("label", "kto_tag"),
}

_NO_LOSS = -100
_MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")
# A table's cell that holds messages, as JSON or as pandas prints them.
_WRITTEN_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""")
_MAY_HOLD_TURNS = re.compile(r"\s*(?:[\[{]|Human:)")
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_MARKER = r"(?:<[|｜][^<>\s]{1,40}>|\[/?INST\]|<(?:start|end)_of_turn>)"
# These begin a text that is a whole chat already: as JSON, as a transcript, or in a template.
_FORMATTED_START = re.compile(
    r"""\s*(?:[\[{].{0,2000}?["'](?:role|from)["']\s*:\s*["'](?:user|human|system)["']"""
    r"|(?:### ?)?Human:.*\sAssistant:"
    rf"|(?:<s>\s*|<bos>)?{_MARKER}.*{_MARKER})",
    re.S,
)
_GENERATION_PROMPT = re.compile(
    rf"(?:{_MARKER}(?:assistant|model){_MARKER}?|<.assistant.>|\[/INST\]"
    r"|(?:\n|### |\. )assistant:)$",
    re.I,
)


@dataclass(slots=True)
class Row:
    """A row that is being read. Cells are taken out as they are used, so the rest can be named.

    Attributes:
        cells: By column.
        columns: By field, the columns of this row that may hold it.
        named: The user's `columns`.
    """

    cells: dict[str, Any]
    columns: Mapping[str, list[str]]
    named: Mapping[str, str]
    reading: Reading

    def filled(self, field: str) -> list[str]:
        """The columns that hold a value for the field."""
        return [name for name in self.columns.get(field, ()) if not is_empty(self.cells.get(name))]

    def has(self, field: str) -> bool:
        """Whether the row has a cell for the field, even an empty one."""
        return not self.cells.keys().isdisjoint(self.columns.get(field, ()))

    def take(self, field: str) -> Any:
        """The value in the field's first filled column; None if the row has no such column."""
        columns = self.columns.get(field)
        if not columns:
            return None
        if len(columns) > 1:
            columns = self.filled(field) or columns
        return self.cells.pop(columns[0], None)

    def take_all(self, field: str) -> list[Any]:
        return [self.cells.pop(name) for name in self.columns.get(field, ()) if name in self.cells]


def read_tokens(row: Row) -> TokenisedChat:
    """A token has loss only if the labels and all masks agree."""
    cells, reading = row.cells, row.reading
    for column in (n for n in cells if n.lower() in (*MESSAGES, *REPLY) and not is_empty(cells[n])):
        masks = [name for name in cells if re.fullmatch(r"input_ids|labels|\w+_masks?", name)]
        raise reading.error(
            f"both input_ids and the text in {column!r}. Pass ignore=[{column!r}] to train on "
            f"the tokens as they are, or ignore={masks!r} to apply the chat template."
        )

    def numbers(name: str, length: int | None = None) -> np.ndarray | None:
        value = cells.pop(name, None)
        return None if is_empty(value) else _whole_numbers(value, name, length)

    ids = _whole_numbers(row.take("input_ids"), "input_ids", None)
    flags = [mask != 0 for name in _MASK_COLUMNS if (mask := numbers(name, len(ids))) is not None]
    if (labels := numbers("labels", len(ids))) is not None:
        flags.append(labels != _NO_LOSS)
    if not flags and not reading.trains_prompts:
        raise reading.error(
            "input_ids but no labels, so nothing says which tokens are the reply. Add labels with "
            f"{_NO_LOSS} for the prompt, or pass train_on='all'."
        )
    attention = numbers("attention_mask", len(ids))
    is_real = np.ones(len(ids), bool) if attention is None else attention != 0
    has_loss = np.logical_and.reduce([is_real, *flags])
    if labels is not None and (labels != ids)[has_loss].any():
        raise reading.error(
            f"labels that are neither {_NO_LOSS} nor the input_ids at the same place. The model "
            "shifts labels itself, so save them unshifted, or fix them with convert=."
        )
    positions, lengths = numbers("position_ids", len(ids)), numbers("seq_lengths")
    if (
        (positions is not None and (np.diff(positions[is_real]) != 1).any())
        or (lengths is not None and len(lengths) > 1)
        or (attention is not None and attention.max(initial=0) > 1)
    ):
        raise reading.error(
            "several chats packed into its input_ids, which would attend to each other. Save one "
            "chat in each row, and pass packing=True."
        )
    return TokenisedChat(ids[is_real], has_loss[is_real])


def read_api_call(row: Row) -> list[Message]:
    """A request's messages, and beside them the replies that the server offered."""
    for column in row.filled("completion"):
        offered = row.cells[column] = as_structure(row.cells[column], column)
        if not logs.is_response(offered, row.reading):
            if all(
                type(o) is dict and not o.keys().isdisjoint(logs.STOP_KEYS)
                for o in as_list(offered)
            ):
                raise BadChat(f"its response has no message: {show_row(offered)}", NO_REPLY)
            raise row.reading.error(
                f"the column {column!r}, which holds no reply of an API but {show_row(offered)}. "
                f"Put it into the prompt with convert=, or pass ignore=[{column!r}]."
            )
    return read_chat(row)


def read_chat(row: Row) -> list[Message]:
    """A list of messages. A column beside it may hold the reply to the last of them."""
    messages = read_messages(row.take("messages"), row.reading)
    if not messages or not row.cells or not row.has("completion"):
        return messages
    if messages[-1]["role"] == "assistant":
        if "completion" not in row.named or not row.filled("completion"):
            return messages
        row.reading.ledger.note_choice("the last reply", repr(row.named["completion"]), "columns=")
        messages.pop()
    return _with_reply(messages, row)


def read_instruction(row: Row) -> list[Message]:
    """Earlier turns, a prompt, the texts that follow it after a blank line, and the reply."""
    reading, prompt = row.reading, row.take("prompt")
    if type(prompt) is not str or _MAY_HOLD_TURNS.match(prompt):
        prompt = _parse_prompt(prompt, reading)
    if type(prompt) is not str:
        messages = _with_reply(prompt, row)
    else:
        for column in (*row.columns.get("input", ()), *row.columns.get("question", ())):
            if (value := row.cells.pop(column, "")) != "":
                prompt = _with_paragraph(prompt, value, reading)
        if not prompt or prompt.isspace():
            raise BadChat("its prompt is empty")
        refuse_formatted(prompt, reading)
        messages = _with_reply([{"role": "user", "content": prompt}], row)
    if "history" in row.columns:
        return _read_history(row.take("history"), reading) + messages
    return messages


def read_input_and_output(row: Row) -> list[Message]:
    """Two texts, or the input and the output of a call to OpenAI's Responses."""
    if logs.is_response(row.cells.get("output"), row.reading):
        _close_api_columns(row)
    return read_instruction(row)


def read_input_items(row: Row) -> list[Message]:
    """OpenAI's Responses keep a whole chat as their input. [] for any other input."""
    items = parse_messages(row.take("prompt"), row.reading)
    if type(items) is not list:
        return []
    _close_api_columns(row)
    return read_messages(items, row.reading)


def read_reply_alone(row: Row) -> list[Message]:
    """A reply that is a whole chat, as in pairs with an implicit prompt. [] for a bare reply."""
    messages = _with_reply([], row)
    return messages if messages and messages[0]["role"] != "assistant" else []


@dataclass(frozen=True)
class Shape:
    """A row has this shape if it has a column for each field in `needs`.

    Attributes:
        needs: By field, the names that its column may have. The first field holds the prompt.
        takes: Likewise, the fields that it may have as well.
    """

    name: str
    read: Callable[[Row], list[Message] | TokenisedChat]
    needs: Mapping[str, tuple[str, ...]]
    takes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def allows_bare_prompt(self) -> bool:
        """Whether its function gives the prompt alone if there is no reply, as pairs need too."""
        return self.read in (read_chat, read_instruction, read_input_and_output)


_MORE_PROMPT = {"input": ("input", "context"), "history": ("history",)}
CHAT = Shape("Messages", read_chat, {"messages": MESSAGES}, {"completion": REPLY})
PROMPT_AND_REPLY = Shape(
    "Prompt and reply", read_instruction, {"prompt": PROMPT, "completion": REPLY}, _MORE_PROMPT
)
REPLY_ALONE = Shape("Whole chat as the reply", read_reply_alone, {"completion": REPLY})
# The first shape that fits a row's columns counts, unless its prompt is empty in that row.
SHAPES = (
    Shape("Tokenised", read_tokens, {"input_ids": ("input_ids",)}),
    Shape("Chat Completions", read_api_call, {"messages": MESSAGES, "completion": ("choices",)}),
    Shape("Gemini", read_api_call, {"messages": ("contents",), "completion": ("candidates",)}),
    CHAT,
    Shape(
        "Alpaca",
        read_instruction,
        {"prompt": ("instruction",), "completion": REPLY},
        _MORE_PROMPT | {"question": ("question",)},
    ),
    PROMPT_AND_REPLY,
    Shape(
        "User and assistant",
        read_instruction,
        {"prompt": ("user", "human"), "completion": ("assistant",)},
        {"history": ("history",)},
    ),
    Shape(
        "Input and output",
        read_input_and_output,
        {"prompt": ("input",), "completion": REPLY},
        {"input": ("context",), "history": ("history",)},
    ),
    Shape("Responses items", read_input_items, {"prompt": ("input",)}),
    REPLY_ALONE,
)


def read_reply(value: Any, reading: Reading) -> list[Message]:
    """The messages in a cell that holds text, parts, messages or an API's response."""
    if type(value) is str and not value.startswith(("{", "[")):
        return [{"role": "assistant", "content": value}]
    value = parse_messages(value, reading)
    if logs.is_response(value, reading):
        value = logs.messages_in_response(value, reading)
    elif are_parts(value) or (are_parts([value]) and "text" in value):
        value = [{"role": "assistant", "content": value}]
    elif type(value) is not list:
        if type(value) is dict:
            logs.drop_failed_request(value)
            reading.ledger.note_choice("a reply that is an object", "its JSON text", "convert=")
        return [{"role": "assistant", "content": as_text(value)}]
    return read_messages(value, reading) or [{"role": "assistant", "content": ""}]


def join_turns(prompt: list[Message], reply: list[Message]) -> tuple[list[Message], list[Message]]:
    """The turns before the last exchange, and the rest. A reply may repeat the whole prompt."""
    if reply[0]["role"] not in ("system", "user"):
        return prompt, reply
    asked = next((message["content"] for message in prompt if message["role"] == "user"), None)
    if asked is not None and all(message.get("content") != asked for message in reply):
        return prompt, reply
    system = [m for m in prompt[:1] if m["role"] == "system" != reply[0]["role"]]
    start = max((at for at, m in enumerate(reply) if m["role"] == "user"), default=0)
    return system + reply[:start], reply[start:]


def without_loss(messages: list[Message]) -> list[Message]:
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]


def parse_messages(value: Any, reading: Reading) -> Any:
    """The messages that a cell of text spells out, or else the value as it is."""
    if type(value) is str and _WRITTEN_MESSAGES.match(value):
        try:
            parsed = as_structure(value, "messages")
        except BadChat:
            return value
        if all(is_message(entry, reading) for entry in as_list(parsed)):
            reading.ledger.note_choice("messages", "text that spells them out as JSON", "convert=")
            return parsed
    return value


def parse_transcript(text: str, reading: Reading) -> list[Message] | None:
    """The messages in a text of the form "\\n\\nHuman: Hello\\n\\nAssistant: Hi"."""
    start, *pieces = _TRANSCRIPT_TURN.split(text)
    if start or not pieces:
        return None
    reading.ledger.note_choice("the turns", "the text after 'Human:' and 'Assistant:'", "convert=")
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": content}
        for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]


def _with_reply(prompt: list[Message], row: Row) -> list[Message]:
    """The prompt and then the row's reply, if it has a column for one. Only the reply has loss."""
    if not row.has("completion"):
        return prompt
    reply = read_reply(row.take("completion"), row.reading)
    for column in row.filled("reasoning") if row.cells else ():
        # In a request, an object under such a name holds the settings for reasoning.
        if type(row.cells[column]) not in (dict, bool) and "reasoning_content" not in reply[-1]:
            set_reasoning(reply[-1], read_text(row.cells.pop(column), row.reading))
    if len(prompt) == 1 and (prompt[0]["role"], reply[0]["role"]) == ("user", "assistant"):
        return prompt + reply
    prompt, reply = join_turns(prompt, reply)
    return without_loss(prompt) + reply


def _with_paragraph(prompt: str, value: Any, reading: Reading) -> str:
    text = as_text(value)
    if type(value) is not str:
        refuse_formatted(text, reading)
    if not text.strip():
        return prompt
    return f"{prompt}\n\n{text}" if prompt.strip() else text


def _close_api_columns(row: Row) -> None:
    own = {name: row.cells.pop(name) for name in ("status", "user") if row.cells.get(name)}
    logs.drop_unfinished(own, row.reading, logs.RESPONSE_STOP_KEYS)
    row.reading.close(own, "column")


def _parse_prompt(value: Any, reading: Reading) -> str | list[Message]:
    value = parse_messages(value, reading)
    if type(value) is str:
        is_transcript = value.rstrip().endswith("\n\nAssistant:")
        turns = parse_transcript(value, reading) if is_transcript else None
        return turns[:-1] if turns else value
    if are_parts(value):
        return read_text(value, reading)
    if type(value) is list or is_message(value, reading):
        return read_messages(as_list(value), reading)
    return as_text(value)


def refuse_formatted(text: str, reading: Reading) -> None:
    if ":" not in text and "<" not in text and "[" not in text:
        return
    ending = text[-64:].rstrip()
    may_open_reply = ending.endswith((">", "]", ":", "assistant", "model"))
    if _FORMATTED_START.match(text) or (may_open_reply and _GENERATION_PROMPT.search(ending)):
        raise reading.error(
            f"a prompt that is already formatted as a chat: {show_row(text)}. The chat template "
            "would wrap it again. Pass convert= a function that returns its turns as "
            '{"messages": [...]}, where a text is always taken as it is.'
        )


def _read_history(value: Any, reading: Reading) -> list[Message]:
    history = as_structure(value, "history") or []
    if type(history) is not list or not all(type(turn) in (list, tuple) for turn in history):
        return read_messages(history, reading)
    if any(len(pair) != 2 for pair in history):
        raise BadChat("its history is not a list of [prompt, reply] pairs")
    return [
        {"role": role, "content": as_text(text)}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _whole_numbers(value: Any, name: str, length: int | None) -> np.ndarray:
    listed = as_structure(value, name)
    if type(listed) is not list or not set(map(type, listed)) <= {int, bool}:
        raise BadChat(f"its {name} are not a list of whole numbers")
    if length not in (None, len(listed)):
        raise BadChat(f"it has {length:,} input_ids but {len(listed):,} {name}")
    try:
        return np.array(listed, np.int64)
    except OverflowError:
        raise BadChat(f"its {name} hold a number that is too large") from None
