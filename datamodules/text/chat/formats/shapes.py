"""The shapes that a row may have. Each is a set of column names, and a function that reads them.

Only names decide which shape a row has, and text in a prompt or a reply stays text.
docs/chat.md prints `SHAPES`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from datamodules.common.names import column_key, find_column
from datamodules.text.batches import NO_LOSS
from datamodules.text.chat.formats import names
from datamodules.text.chat.formats.chat import (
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
from datamodules.text.chat.formats.messages import read_messages, read_text, set_reasoning
from datamodules.text.chat.formats.names import COMMON_COLUMNS, MESSAGES, PROMPT, REPLY
from datamodules.text.chat.formats.vendors import drop_unfinished, is_message, open_response

Row = dict[str, Any]  # A row's cells by field. A shape's function takes out those that it uses.


_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_TOKEN_COLUMNS = ("labels", *_MASKS, "attention_mask", "position_ids", "seq_lengths")
_WRITTEN_MESSAGES = re.compile(
    r"""\s*(?:\[\s*)?\{(?=.*["'](?:content|value|parts)["']\s*:)"""
    r""".*["'](?:role|from)["']\s*:\s*["'](?:user|human|system|assistant|gpt)["']""",
    re.S,
)
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_MARKER = r"(?:<[|｜][^<>\s]{1,40}>|\[/?INST\]|<(?:start|end)_of_turn>)"
# These begin a text that is a whole chat already: as JSON, as a transcript, or in a template.
_FORMATTED_START = re.compile(
    rf"{_WRITTEN_MESSAGES.pattern}|\s*(?:### ?)?Human:.*\sAssistant:"
    rf"|\s*(?:<s>\s*|<bos>)?{_MARKER}.*{_MARKER}",
    re.S,
)
_GENERATION_PROMPT = re.compile(
    rf"(?:{_MARKER}(?:assistant|model){_MARKER}?|<.assistant.>|\[/INST\]"
    r"|(?:\n|### |\. )assistant:)$",
    re.I,
)


def read_tokens(row: Row, reading: Reading) -> TokenisedChat:
    """A token has loss only if the labels and all masks agree."""
    ids = _whole_numbers(row.pop("input_ids"), "input_ids")
    cells = {name: row.pop(name, None) for name in _TOKEN_COLUMNS}
    given = {name: _whole_numbers(cell, name) for name, cell in cells.items() if not is_empty(cell)}
    chats = len(given.pop("seq_lengths", ()))
    for name, numbers in given.items():
        if len(numbers) != len(ids):
            raise BadChat(f"it has {len(ids):,} input_ids but {len(numbers):,} {name}")
    flags = [given[name] != 0 for name in _MASKS if name in given]
    if "labels" in given:
        flags.append(given["labels"] != NO_LOSS)
    if not flags and not reading.trains_prompts:
        raise reading.error(
            "input_ids but no labels, so nothing says which tokens are the reply. Add labels with "
            f"{NO_LOSS} for the prompt, or pass train_on='all'."
        )
    attention = given.get("attention_mask", np.ones_like(ids))
    is_real = attention != 0
    has_loss = np.logical_and.reduce([is_real, *flags])
    if (given.get("labels", ids) != ids)[has_loss].any():
        raise reading.error(
            f"labels that are neither {NO_LOSS} nor the input_ids at the same place. The model "
            "shifts labels itself, so save them unshifted, or fix them with convert=."
        )
    starts_again = "position_ids" in given and (np.diff(given["position_ids"][is_real]) != 1).any()
    if starts_again or chats > 1 or attention.max(initial=0) > 1:
        raise reading.error(
            "several chats packed into its input_ids, which would attend to each other. Save one "
            "chat in each row, and pass packing=True."
        )
    return TokenisedChat(ids[is_real], has_loss[is_real])


def read_chat(row: Row, reading: Reading) -> list[Message]:
    """A list of messages. A column beside it may hold the reply to the last of them."""
    messages = read_messages(row.pop("messages"), reading)
    if not messages or "completion" not in row:
        return messages
    if messages[-1]["role"] == "assistant":
        if "completion" not in reading.format.columns or is_empty(row["completion"]):
            return messages
        messages.pop()  # The user has named the reply that is to take its place.
    return _with_reply(messages, row, reading)


def read_instruction(row: Row, reading: Reading) -> list[Message]:
    """Earlier turns, a prompt, the texts that follow it after a blank line, and the reply."""
    prompt = row.pop("prompt" if "prompt" in row else "input")
    if type(prompt) is list or is_message(prompt):
        turns = read_messages(as_list(prompt), reading)
    else:
        cells = [prompt, *[row.pop(key) for key in ("input", "context", "question") if key in row]]
        text = "\n\n".join([as_text(cell) for cell in cells if not is_empty(cell)])
        if not text:
            raise BadChat("its prompt is empty")
        if any(type(cell) is list and any(map(is_message, cell)) for cell in cells):
            raise _formatted_error("prompt", text, reading)
        _refuse_formatted(text, reading)
        turns = [{"role": "user", "content": text}]
    messages = _with_reply(turns, row, reading)
    return _read_history(row.pop("history"), reading) + messages if "history" in row else messages


def read_input_and_output(row: Row, reading: Reading) -> list[Message]:
    """Two texts, or the items of a call to OpenAI's Responses, whose status then counts."""
    if type(row.get("completion")) is list:
        drop_unfinished(row, reading, ["status"])
    return read_instruction(row, reading)


def read_whole_chat(row: Row, reading: Reading) -> list[Message]:
    """One cell with the prompt and the reply. Only its last exchange has loss."""
    messages = whole_chat_in(row.pop("completion"), reading)
    earlier, last = join_turns([], messages) if messages else ([], [])
    return without_loss(earlier) + last


def read_input_items(row: Row, reading: Reading) -> list[Message]:
    """OpenAI's Responses keep a whole chat as their input."""
    return whole_chat_in(row.pop("input"), reading)


class Shape(NamedTuple):
    """A row has this shape if it has a column for each field in `needs`.

    Attributes:
        read: Gives the messages; none if the cells do not hold what the shape needs.
        needs: By field, the names that its column may have. The first field holds the prompt.
        takes: Likewise, the fields that it may have as well.
    """

    name: str
    read: Callable[[Row, Reading], list[Message] | TokenisedChat]
    needs: Mapping[str, tuple[str, ...]]
    takes: Mapping[str, tuple[str, ...]]


_MORE_PROMPT = {"input": ("input",), "context": ("context",), "history": ("history",)}
TOKENS = Shape(
    "Tokenised", read_tokens, {"input_ids": ("input_ids",)}, {n: (n,) for n in _TOKEN_COLUMNS}
)
CHAT = Shape(
    "Messages", read_chat, {"messages": MESSAGES}, {"completion": (*REPLY, "choices", "candidates")}
)
PROMPT_AND_REPLY = Shape(
    "Prompt and reply", read_instruction, {"prompt": PROMPT, "completion": REPLY}, _MORE_PROMPT
)
WHOLE_CHAT = Shape("Whole chat as the reply", read_whole_chat, {"completion": REPLY}, {})
# The first shape that fits a row's columns counts, unless its prompt is empty in that row.
SHAPES = (
    TOKENS,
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
        {"input": ("input",), "completion": REPLY},
        {"context": ("context",), "history": ("history",), "status": ("status",)},
    ),
    Shape("Responses items", read_input_items, {"input": ("input",)}, {}),
    WHOLE_CHAT,
)
_SHAPES_BY_NAME = {"messages": CHAT, "prompt": PROMPT_AND_REPLY}
_STATED_FIELDS = ("messages", "prompt", "completion", "rejected", "system")
_PAIR_COLUMNS = {"completion": names.CHOSEN, "reasoning": (), "label": ()}


class Layout(NamedTuple):
    """How a shape fits a row's column names.

    Attributes:
        columns: By field, the column that holds it.
        alternatives: The other columns whose names fit a field, each with that field.
        follows_empty_prompt: Whether an earlier shape fits too, but its prompt is empty.
        unstated: The fields whose columns the summary has yet to be told of.
    """

    shape: Shape
    columns: dict[str, str]
    alternatives: dict[str, str]
    follows_empty_prompt: bool
    unstated: list[str]


def find_layout(reading: Reading, header: tuple[str, ...], *empty: str) -> Layout | None:
    """That of the first shape that fits. Columns that are `empty` in this row come last."""
    if not all(type(name) is str for name in header):
        return None
    pairs, without_prompt = reading.format.pairs, None
    found = {field: find_column(header, [name]) for field, name in reading.format.columns.items()}
    named = {field: column for field, column in found.items() if column}
    reading.columns_met.update(named)
    free = {column_key(name): name for name in reversed(header) if name not in named.values()}
    unstated = [field for field in _STATED_FIELDS if field not in reading.format.columns]
    for shape in [shape for field, shape in _SHAPES_BY_NAME.items() if field in named] or SHAPES:
        fields = {"rejected": names.REJECTED, **shape.needs, **shape.takes, **COMMON_COLUMNS}
        layout = Layout(shape, {}, {}, without_prompt is not None, unstated)
        for field, usual in (fields | _PAIR_COLUMNS if pairs else fields).items():
            if field in named:
                layout.columns[field] = named[field]
            elif fitting := [free[key] for key in map(column_key, usual) if key in free]:
                layout.columns[field], *others = sorted(fitting, key=empty.__contains__)
                layout.alternatives.update(dict.fromkeys(others, field))
        prompt, *replies = shape.needs
        if pairs:  # In ms-swift's pairs, the messages end with the chosen reply.
            replies = ["rejected"] if shape is CHAT else ["completion", "rejected"]
        needed = {prompt} if reading.takes_prompts else {prompt, *replies}
        if needed <= layout.columns.keys() and not (pairs and shape is TOKENS):
            if layout.columns[prompt] not in empty:
                return layout
            without_prompt = without_prompt or layout
    return without_prompt


def read_reply(value: Any, reading: Reading) -> list[Message]:
    """The messages in a cell that holds text, messages or an API's response."""
    if type(value) in (list, dict):
        messages = read_messages(open_response(value, reading), reading)
        return messages or [{"role": "assistant", "content": ""}]
    text = as_text(value)
    if text.startswith(("[", "{")) and _WRITTEN_MESSAGES.match(text):
        raise _formatted_error("reply", text, reading)
    return [{"role": "assistant", "content": text}]


def whole_chat_in(value: Any, reading: Reading) -> list[Message]:
    """The messages of a cell that must hold a prompt and its reply; none if it does not.

    Text can do so as JSON, or as a transcript: "\\n\\nHuman: Hello\\n\\nAssistant: Hi".
    """
    messages = []
    if type(value) is list or (str(value)[:1] == "[" and _WRITTEN_MESSAGES.match(value)):
        messages = read_messages(value, reading)
    elif type(value) is str and _TRANSCRIPT_TURN.match(value):
        _, *pieces = _TRANSCRIPT_TURN.split(value)
        messages = [
            {"role": "user" if speaker == "Human" else "assistant", "content": content}
            for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
        ]
    return messages if messages and messages[0]["role"] != "assistant" else []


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


def _with_reply(prompt: list[Message], row: Row, reading: Reading) -> list[Message]:
    """The prompt and then the row's reply, if it has a column for one. Only the reply has loss."""
    if "completion" not in row:
        return prompt
    reply = read_reply(row.pop("completion"), reading)
    # In a request, an object or a switch under such a name holds the settings for reasoning.
    is_reasoning = type(row.get("reasoning")) in (str, list) and not is_empty(row["reasoning"])
    if is_reasoning and "reasoning_content" not in reply[-1]:
        set_reasoning(reply[-1], read_text(row.pop("reasoning"), reading))
    prompt, reply = join_turns(prompt, reply)
    return without_loss(prompt) + reply


def _refuse_formatted(text: str, reading: Reading) -> None:
    if ":" not in text and "<" not in text and "[" not in text:
        return
    ending = text[-64:].rstrip()
    may_open_reply = ending.endswith((">", "]", ":", "assistant", "model"))
    if _FORMATTED_START.match(text) or (may_open_reply and _GENERATION_PROMPT.search(ending)):
        raise _formatted_error("prompt", text, reading)


def _formatted_error(what: str, text: str, reading: Reading) -> Exception:
    return reading.error(
        f"a {what} that is already formatted as a chat: {show_row(text)}. The chat template would "
        "wrap it again. Pass convert= a function that gives it as a list of messages, whose text "
        "is always taken as it is."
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


def _whole_numbers(value: Any, name: str) -> np.ndarray:
    listed = as_structure(value, name)
    if type(listed) is not list or not set(map(type, listed)) <= {int, bool}:
        raise BadChat(f"its {name} are not a list of whole numbers")
    try:
        return np.array(listed, np.int64)
    except OverflowError:
        raise BadChat(f"its {name} hold a number that is too large") from None
