"""Recognises the shape of a row, and turns it into a chat."""

import reprlib
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.sources.tables import column_key
from datamodules.text.chat.formats.chat import BadChat, Chat, Message
from datamodules.text.chat.formats.messages import ROLES, UnknownRole, read_messages
from datamodules.text.chat.formats.values import as_structure, as_text, is_missing, shallow

# For each field of a chat, the columns that may hold it, likeliest first.
FIELDS = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialogue", "dialog"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "user", "human", "input"),
    "completion": ("completion", "output", "response", "solution", "answer", "assistant"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
KNOWN_COLUMNS = tuple(name for names in FIELDS.values() for name in names)
UNKNOWN_COLUMNS = "unknown columns"
SHAPES = (
    'The shapes understood are OpenAI {"messages": [{"role", "content"}, ...]}, ShareGPT '
    '{"conversations": [{"from", "value"}, ...]}, Alpaca {"instruction", "input", "output"}, '
    '{"prompt", "completion"} and {"question", "answer"}. Name other columns with '
    "columns={'prompt': 'yours', 'completion': 'yours'}, and other roles with "
    "roles={'yours': 'user'}."
)
_MOST_LAYOUTS = 1024

_short = reprlib.Repr()
_short.maxstring, _short.maxdict, _short.maxlist = 60, 12, 8


def show_row(row: Any) -> str:
    return printable(_short.repr(row)[:1000])


class ChatReader:
    """Turns rows into chats.

    Args:
        columns: The user's column for each of some fields, such as {"prompt": "ask"}.
        roles: What each of the user's own roles means; None drops the chats that have it.
    """

    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        roles: Mapping[str, str | None] | None = None,
    ) -> None:
        for argument, given in (("columns", columns), ("roles", roles)):
            if not isinstance(given, Mapping | None):
                raise DataError(f"{argument} must be a dict, not {given!r}. {SHAPES}")
        self.columns = _checked_columns(columns or {})
        for name, role in (roles or {}).items():
            if role is not None and role not in ROLES:
                raise DataError(
                    f"roles maps {name!r} to {role!r}, not system, user, assistant, tool or None."
                )
        self.roles = ROLES | {name: role and ROLES[role] for name, role in (roles or {}).items()}
        self._layouts: dict[tuple[str, ...], dict[str, str]] = {}

    def read(self, row: Any) -> Chat:
        """Raises `BadChat` for a row to drop, and `UnknownRole`."""
        if type(row) is list:
            return Chat(read_messages(row, self.roles))
        if type(row) is not dict:
            raise BadChat(f"it is not an object: {show_row(row)}")
        layout = self._layout(tuple(row))
        if len(layout) == 1 and "messages" in layout:
            return Chat(read_messages(row[layout["messages"]], self.roles))
        fields = {field: row[column] for field, column in layout.items()}
        has_pair = "prompt" in fields and "completion" in fields
        if "messages" in fields and not (has_pair and is_missing(fields["messages"])):
            messages = read_messages(fields["messages"], self.roles)
        elif has_pair:
            messages = self._from_pair(fields)
        else:
            raise BadChat(f"the row is {show_row(row)}", UNKNOWN_COLUMNS)
        if len(fields) == 2 and has_pair:
            return Chat(messages)
        system = as_text(fields.get("system"))
        if system.strip() and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": system})
        kwargs = shallow(as_structure(fields.get("chat_template_kwargs"), "chat_template_kwargs"))
        if not isinstance(kwargs, dict | None):
            raise BadChat("its chat_template_kwargs are not an object")
        return Chat(messages, _read_tools(fields.get("tools")), kwargs or None)

    def refuse_absent_columns(self, rows: Iterable[Any]) -> None:
        """A mistyped name must not let a usual column stand in. Reads until all have been seen."""
        main = (self.columns.get(field) for field in ("messages", "prompt", "completion"))
        unseen, example = {column_key(name): name for name in main if name}, None
        for row in takewhile(lambda _: unseen, rows if unseen else ()):
            if type(row) is dict:
                example = example or row
                for name in row:
                    unseen.pop(column_key(str(name)), None)
        if unseen and example:
            raise DataError(
                f"columns names {list(unseen.values())}, which no row has. Check the spelling. "
                f"The first row is {show_row(example)}. {SHAPES}"
            )

    def _layout(self, names: tuple[str, ...]) -> dict[str, str]:
        """The column of each field that rows with these columns have."""
        if (layout := self._layouts.get(names)) is None:
            free = {column_key(str(name)): name for name in reversed(names)}
            layout = {}
            for field, wanted in self.columns.items():
                if column_key(wanted) in free:
                    layout[field] = free.pop(column_key(wanted))
            names_a_pair = "prompt" in layout or "completion" in layout
            for field, candidates in FIELDS.items():
                found = [key for key in map(column_key, candidates) if key in free]
                if found and field not in layout and not (field == "messages" and names_a_pair):
                    layout[field] = free.pop(found[0])
            if "question" in free and "prompt" in layout and "prompt" not in self.columns:
                layout["question"] = free["question"]  # The prompt may be only an instruction.
            if len(self._layouts) < _MOST_LAYOUTS:
                self._layouts[names] = layout
        return layout

    def _from_pair(self, fields: dict[str, Any]) -> list[Message]:
        prompt, completion = fields["prompt"], fields["completion"]
        messages = self._history(fields["history"]) if "history" in fields else []
        if type(prompt) is list:
            # Replies inside a prompt are context: only the completion is asked for.
            context = read_messages(prompt, self.roles)
            messages += [m | {"weight": 0} if m["role"] == "assistant" else m for m in context]
        else:
            prompt, more = as_text(prompt), as_text(fields.get("input"))
            if more.strip():
                prompt = f"{prompt}\n\n{more}" if prompt.strip() else more
            if (question := as_text(fields.get("question"))).strip() not in prompt:
                prompt = f"{prompt}\n\n{question}" if prompt.strip() else question
            if not prompt.strip():
                raise BadChat("its prompt is empty")
            messages.append({"role": "user", "content": prompt})
        if type(completion) is list:
            return messages + read_messages(completion, self.roles)
        reply = {"role": "assistant", "content": as_text(completion)}
        if reasoning := as_text(fields.get("reasoning")):
            reply |= {"reasoning_content": reasoning, "thinking": reasoning}
        return [*messages, reply]

    def _history(self, value: Any) -> list[Message]:
        history = as_structure(value, "history") or []
        if type(history) is not list or not all(type(turn) in (list, tuple) for turn in history):
            return read_messages(history, self.roles)
        if any(len(pair) != 2 for pair in history):
            raise BadChat("its history is not a list of [prompt, reply] pairs")
        return [
            {"role": role, "content": as_text(text)}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]


def unknown_role_error(error: UnknownRole, item: str, row: Any) -> DataError:
    return DataError(
        f"{printable(item)} has a message with the unknown role {error.args[0][:60]!r}. The row is "
        f"{show_row(row)}. {SHAPES} A role mapped to None drops its chats."
    )


def _read_tools(value: Any) -> list[Any] | None:
    tools = shallow(as_structure(value, "tools"))
    if not tools:
        return None
    tools = [as_structure(tool, "tools") for tool in (tools if type(tools) is list else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadChat("its tools are not a list of objects")
    return tools


def _checked_columns(columns: Mapping[str, str]) -> dict[str, str]:
    """Accepts any known name of a field, and the map written either way round."""
    field_of = {name: field for field, names in FIELDS.items() for name in names} | {
        field: field for field in FIELDS
    }
    if not all(name in field_of for name in columns):
        if not all(name in field_of for name in columns.values()):
            raise DataError(
                f"columns must map some of {', '.join(FIELDS)} to your columns, not {columns!r}."
            )
        columns = {field: column for column, field in columns.items()}
    checked = {field_of[name]: column for name, column in columns.items()}
    if "input" in checked and "completion" in checked and "prompt" not in checked:
        checked["prompt"] = checked.pop("input")
    return checked
