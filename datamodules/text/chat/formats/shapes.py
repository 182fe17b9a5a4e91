"""Recognises the shape of a row, and turns it into a chat.

A chat is its context (messages, or a prompt) and then its target, if a column holds one.
"""

import re
from collections.abc import Mapping
from typing import Any

from datamodules.sources.tables import column_key
from datamodules.text.chat.formats import logs, tools
from datamodules.text.chat.formats.chat import (
    MARKED_BAD,
    UNKNOWN_COLUMNS,
    BadChat,
    Chat,
    Message,
    TokenisedChat,
)
from datamodules.text.chat.formats.columns import find_columns
from datamodules.text.chat.formats.messages import (
    ROLES,
    TOOLS_KEYS,
    is_message,
    read_messages,
    set_reasoning,
)
from datamodules.text.chat.formats.parts import are_parts, read_text
from datamodules.text.chat.formats.reading import LOSS_MARKS, Reading
from datamodules.text.chat.formats.tokenised import read_tokenised
from datamodules.text.chat.formats.values import (
    as_list,
    as_structure,
    as_switch,
    as_text,
    is_empty,
    shallow,
    show_row,
)

Row = dict[str, Any]

_MOST_LAYOUTS = 1024
# A table's cell that holds messages, as JSON or as pandas prints them.
_WRITTEN_MESSAGES = re.compile(r"""\[?\s*\{\s*["'](role|from|content|value)["']\s*:""")
# Beside a chat that has its reply, these hold what the reply is graded against.
_REFERENCE_COLUMNS = ("solution", "answer")
# As a label, each of these may be a verdict on the reply, or a class that the reply is to name.
_DOUBTFUL_LABELS = frozenset(("0", "0.0", "-1", "-1.0", "no", "bad", "rejected", "undesirable"))


class ChatReader:
    """Turns rows into chats. Each step takes the columns that it uses out of the row.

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
        self._layout: dict[str, list[str]] = {}

    def read(self, row: Any) -> Chat | TokenisedChat:
        """Raises `BadChat` for a row to drop, and `DataError` for one that needs a decision."""
        reading = self.reading
        if type(row) is list:
            return self._with_settings(read_messages(row, reading), {}, {})
        if type(row) is not dict:
            raise BadChat(f"it is not an object: {show_row(row)}")
        fields = reading.ledger.open(row)
        if not logs.REQUEST_KEYS.isdisjoint(fields):
            fields = logs.with_request_unpacked(fields, reading)
        layout = self._layout = self._find_layout(tuple(fields))
        if "label" in layout:
            self._drop_if_labelled_bad(fields)
        if "rejected" in layout and "completion" not in self.columns:
            self._refuse_pairs(fields)
        chat: Chat | TokenisedChat
        if "input_ids" in fields and not is_empty(fields["input_ids"]):
            chat = self._read_tokens(fields)
        elif messages := self._read_turns(fields):
            chat = self._with_settings(messages, fields, layout)
        elif "messages" in layout:
            chat = Chat([])
        else:
            raise BadChat(f"the row is {show_row(row)}", UNKNOWN_COLUMNS)
        if fields:
            self._close(fields)
        return chat

    def _find_layout(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        if (layout := self._layouts.get(names)) is None:
            layout = find_columns(names, self.columns)
            keys = set(map(column_key, names))
            self.columns_met.update(f for f, c in self.columns.items() if column_key(c) in keys)
            if len(self._layouts) < _MOST_LAYOUTS:
                self._layouts[names] = layout
        return layout

    def _filled(self, row: Row, field: str) -> list[str]:
        """The columns that hold a value for this field."""
        return [name for name in self._layout.get(field, ()) if not is_empty(row.get(name))]

    def _take(self, row: Row, field: str) -> Any:
        """Takes the field's value out of the row. Two different values for it are a tie."""
        columns = self._layout.get(field)
        if not columns:
            return None
        if len(columns) == 1:
            return row.pop(columns[0], None)
        first, *others = self._filled(row, field) or columns[:1]
        for other in others:
            if row[other] != row[first]:
                raise self._tie(first, other, field)
        return row.pop(first, None)

    def _tie(self, first: str, other: str, field: str) -> Exception:
        return self.reading.error(
            f"the columns {first!r} and {other!r}, which differ and could each be the {field}. Say "
            f"which with columns={{{field!r}: {first!r}}}, or join them with convert=."
        )

    def _state(self, field: str, column: str) -> None:
        if field not in self.columns and column != field:
            self.reading.guess(f"the {field}", repr(column), f"columns={{{field!r}: ...}}")

    def _drop_if_labelled_bad(self, row: Row) -> None:
        """Unpaired preference data has bad replies as well as good, with a label of false."""
        for column in self._filled(row, "label"):
            word = str(row[column]).strip().lower()
            if (
                word in ("true", "false")
                or "label" in self.columns
                or column_key(column) != "label"
            ):
                value = row.pop(column)
                if word in _DOUBTFUL_LABELS or word == "false":
                    raise BadChat(f"its {column} is {value!r}", MARKED_BAD)
                if as_switch(value) is None and word not in ("good", "chosen", "desirable"):
                    raise BadChat(f"its {column} is {show_row(value)}, not true or false")
            elif word in _DOUBTFUL_LABELS:
                raise self.reading.error(
                    f"{row[column]!r} in the column {column!r}, which could mark a bad reply or be "
                    f"a class. Pass columns={{'label': {column!r}}} to leave such rows out, or "
                    f"ignore=[{column!r}] to train on all."
                )

    def _refuse_pairs(self, row: Row) -> None:
        for rejected in self._filled(row, "rejected"):
            better = (name for name in row if re.search("chosen|^preferred", name.lower()))
            chosen = "chosen" if "chosen" in row else next(better, "chosen")
            raise self.reading.error(
                f"a preference pair: the column {rejected!r} holds a worse reply. Pairs are for "
                "PreferenceDataModule. To fine-tune on the chosen replies alone, pass "
                f"columns={{'completion': {chosen!r}}}."
            )

    def _read_tokens(self, row: Row) -> TokenisedChat:
        for column in self._filled(row, "messages") or self._filled(row, "completion"):
            masks = [name for name in row if re.fullmatch(r"input_ids|labels|\w+_masks?", name)]
            raise self.reading.error(
                f"both input_ids and the text in {column!r}. Pass ignore=[{column!r}] to train on "
                f"the tokens as they are, or ignore={masks!r} to apply the chat template."
            )
        return read_tokenised(row, self.reading)

    def _read_turns(self, row: Row) -> list[Message]:
        """All the messages of a row; none if it has no shape that is understood."""
        layout = self._layout
        names_prompt = "prompt" in self.columns and "prompt" in layout
        if "messages" in layout and not names_prompt and (messages := self._take_messages(row)):
            return self._with_target(messages, row) if "completion" in layout else messages
        if "completion" not in layout:  # OpenAI's Responses keep a whole chat as their input.
            is_chat = _holds_messages(row.get("input"))
            return read_messages(row.pop("input"), self.reading) if is_chat else []
        if "prompt" not in layout:  # The target may be the whole chat, as in TRL's pairs.
            target = self._take_target(row)
            return _continued([], target) if target and target[0]["role"] != "assistant" else []
        history = self._read_history(self._take(row, "history")) if "history" in layout else []
        prompt = self._take_prompt(row)
        return history + _continued(prompt, self._take_target(row))

    def _take_messages(self, row: Row) -> list[Message]:
        columns = self._filled(row, "messages")
        if not columns:
            return []
        messages = read_messages(row.pop(columns[0]), self.reading)
        self._state("messages", columns[0])
        for other in columns[1:]:
            if _holds_messages(row[other]) and read_messages(row[other], self.reading) != messages:
                raise self._tie(columns[0], other, "messages")
        return messages

    def _with_target(self, messages: list[Message], row: Row) -> list[Message]:
        """Messages, and a column beside them that may hold the reply to the last of them."""
        columns = self._target_columns(row)
        if not columns:
            return messages
        if messages[-1]["role"] != "assistant":
            return _continued(messages, self._take_target(row))
        if column_key(columns[0]) == column_key(self.columns.get("completion", "")):
            self.reading.guess("the last reply", repr(columns[0]), "columns without 'completion'")
            return _continued(messages[:-1], self._take_target(row))
        last = messages[-1]
        for column in columns:
            if column_key(column) not in _REFERENCE_COLUMNS:
                reply = self._read_target(row[column])[-1]
                is_copy = reply.get("content", "").strip() in last.get("content", "")
                if not is_copy or ("tool_calls" in reply and "tool_calls" not in last):
                    raise self.reading.error(
                        f"messages that end with a reply, and another reply in {column!r}. Pass "
                        f"columns={{'completion': {column!r}}} to train on that in its place, or "
                        f"ignore=[{column!r}] to train on the messages."
                    )
        return messages

    def _target_columns(self, row: Row) -> list[str]:
        columns = self._filled(row, "completion")
        if "completion" in self.columns:
            return columns
        # The `choices` of a multiple-choice question are no reply.
        return [
            column
            for column in columns
            if column not in ("choices", "candidates")
            or logs.is_response(row[column], self.reading)
        ]

    def _take_target(self, row: Row) -> list[Message]:
        columns = self._layout["completion"]
        if len(columns) > 1:
            columns = self._target_columns(row) or columns[:1]
            for other in columns[1:]:
                # A worked solution holds its short answer.
                is_short_form = (column_key(columns[0]), column_key(other)) == _REFERENCE_COLUMNS
                if row[other] != row[columns[0]] and not is_short_form:
                    raise self._tie(columns[0], other, "completion")
        self._state("completion", columns[0])
        target = self._read_target(row.pop(columns[0]))
        for column in self._layout.get("reasoning", ()):
            # In a request, an object under such a name holds the settings for reasoning.
            is_text = not is_empty(row[column]) and type(row[column]) not in (dict, bool)
            if is_text and "reasoning_content" not in target[-1]:
                set_reasoning(target[-1], read_text(row.pop(column), self.reading))
        return target

    def _read_target(self, value: Any) -> list[Message]:
        if type(value) is str and not value.startswith(("{", "[")):
            return [{"role": "assistant", "content": value}]
        value, reading = self._parsed(value), self.reading
        if logs.is_response(value, reading):
            value = logs.messages_in_response(value, reading)
        elif are_parts(value):
            value = [{"role": "assistant", "content": value}]
        elif type(value) is not list:
            logs.drop_failed_request(value)
            return [{"role": "assistant", "content": as_text(value)}]
        return read_messages(value, reading) or [{"role": "assistant", "content": ""}]

    def _take_prompt(self, row: Row) -> list[Message]:
        for column in self._layout.get("input", ()):
            # In OpenAI's Responses the prompt is `input`, and `user` is an account's name.
            if _holds_messages(row[column]) and "prompt" not in self.columns:
                self._state("prompt", column)
                return read_messages(row.pop(column), self.reading)
        columns = self._layout["prompt"]
        if len(columns) > 1:
            columns = self._filled(row, "prompt") or columns[:1]
        self._state("prompt", columns[0])
        prompt = self._parsed(row.pop(columns[0]))
        if type(prompt) is not str:
            if are_parts(prompt):
                prompt = read_text(prompt, self.reading)
            elif type(prompt) is list or is_message(prompt, self.reading):
                return read_messages(as_list(prompt), self.reading)
        text = as_text(prompt)
        for column in self._layout.get("input", ()):
            text = _paragraphs(text, as_text(row.pop(column)))
        for column in columns[1:]:
            other = as_text(row[column])
            if column_key(column) == "question":  # The prompt may be only an instruction.
                del row[column]
                text = text if other.strip() in text else _paragraphs(text, other)
            elif other.strip() not in text and as_text(prompt).strip() not in other:
                raise self._tie(columns[0], column, "prompt")
        if not text.strip():
            raise BadChat("its prompt is empty")
        return [{"role": "user", "content": text}]

    def _parsed(self, value: Any) -> Any:
        """The messages that a cell of text spells out, or else the value as it is."""
        if type(value) is str and _WRITTEN_MESSAGES.match(value):
            try:
                parsed = as_structure(value, "messages")
            except BadChat:
                return value
            if all(is_message(entry, self.reading) for entry in as_list(parsed)):
                self.reading.guess("messages", "text that spells them out as JSON", "convert=")
                return parsed
        return value

    def _read_history(self, value: Any) -> list[Message]:
        history = as_structure(value, "history") or []
        if type(history) is not list or not all(type(turn) in (list, tuple) for turn in history):
            return read_messages(history, self.reading)
        if any(len(pair) != 2 for pair in history):
            raise BadChat("its history is not a list of [prompt, reply] pairs")
        return [
            {"role": role, "content": as_text(text)}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def _with_settings(self, messages: list[Message], row: Row, layout: Mapping[str, Any]) -> Chat:
        """Adds the system prompt, tools, documents and template variables."""
        has_system = bool(messages) and messages[0]["role"] == "system"
        if not row and not (has_system and len(messages[0]) > 2):
            return Chat(messages)
        definitions = self._take_tools(row, messages) if "tools" in layout or has_system else []
        if "system" in layout:
            self._add_system_prompt(row, messages)
        system = messages[0]["content"] if messages and messages[0]["role"] == "system" else ""
        if definitions and tools.are_written_in(system, definitions):
            self.reading.guess("the tools", "those that the system prompt lists", "convert=")
            definitions = []
        variables = documents = None
        if "chat_template_kwargs" in layout:
            written = self._take(row, "chat_template_kwargs")
            variables = shallow(as_structure(written, "chat_template_kwargs"))
            if not isinstance(variables, dict | None):
                raise BadChat("its chat_template_kwargs are not an object")
        if "documents" in layout:
            documents = self._take(row, "documents")
            if type(documents) is str and documents.lstrip().startswith(("[", "{")):
                documents = as_structure(documents, "documents")
            documents = None if is_empty(documents) else shallow(as_list(documents))
        return Chat(messages, definitions or None, variables or None, documents)

    def _take_tools(self, row: Row, messages: list[Message]) -> list[dict[str, Any]]:
        given = [row.pop(column) for column in self._layout.get("tools", ()) if column in row]
        if messages[0]["role"] == "system":
            system = messages[0]
            on_message = [system[key] for key in TOOLS_KEYS if key in system]
            if on_message and not self.reading.template_reads("system", "tools"):
                given += on_message
                messages[0] = {key: item for key, item in system.items() if key not in TOOLS_KEYS}
                if not system["content"]:
                    del messages[0]
        definitions: list[dict[str, Any]] = []
        for value in given:
            read = tools.read_definitions(value, self.reading)
            definitions += [tool for tool in read if tool not in definitions]
        return definitions

    def _add_system_prompt(self, row: Row, messages: list[Message]) -> None:
        column = (self._filled(row, "system") or [""])[0]
        value = self._take(row, "system")
        if not column:
            return
        self._state("system", column)
        if isinstance(value, dict) and not value.keys().isdisjoint(("parts", "content")):
            (system,) = read_messages([value | {"role": "system"}], self.reading)
        else:
            system = {"role": "system", "content": read_text(value, self.reading)}
        if not messages or messages[0]["role"] != "system" or column == "instructions":
            messages.insert(0, system)
        elif system["content"].strip() not in messages[0]["content"]:
            raise self.reading.error(
                f"a system message, and another system prompt in {column!r}. Pass "
                f"ignore=[{column!r}] to use the message, or join them with convert=."
            )

    def _close(self, row: Row) -> None:
        logs.drop_unfinished(row)
        for column in row.keys() & LOSS_MARKS:
            if as_switch(row[column]) is False and column != "loss":  # That may be a measurement.
                raise BadChat(f"its {column} is {row[column]!r}", MARKED_BAD)
        self.reading.close_row(row)


def _continued(context: list[Message], target: list[Message]) -> list[Message]:
    """The context and then the target. Only the target is asked for, so only it has loss."""
    asked = [message["content"] for message in context if message["role"] == "user"][:1]
    repeats_context = target[0]["role"] in ("system", "user") and all(
        any(message.get("content") == text for message in target) for text in asked
    )
    if repeats_context:
        has_system = target[0]["role"] == "system"
        systems = [m for m in context[:1] if m["role"] == "system" and not has_system]
        start = max((at for at, m in enumerate(target) if m["role"] == "user"), default=0)
        context, target = systems + target[:start], target[start:]
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in context] + target


def _holds_messages(value: Any) -> bool:
    """Whether a value is a list of objects that have roles, and so no plain data."""
    first = value[0] if type(value) is list and value else None
    return isinstance(first, dict) and not first.keys().isdisjoint(("role", "from", "speaker"))


def _paragraphs(first: str, second: str) -> str:
    if not second.strip():
        return first
    return f"{first}\n\n{second}" if first.strip() else second
