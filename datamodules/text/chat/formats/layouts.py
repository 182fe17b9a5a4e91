"""The user's arguments for reading rows, and which shapes fit a row's column names under them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

from datamodules.common.names import column_key, find_column
from datamodules.common.plain_text import printable, some
from datamodules.errors import DataError
from datamodules.sources.ledger import Ledger
from datamodules.text.chat.formats import shapes
from datamodules.text.chat.formats.fields import Account
from datamodules.text.chat.formats.messages import ROLES
from datamodules.text.chat.formats.shapes import COMMON_COLUMNS, REJECTED, SHAPES, Shape

# Each field that `columns` may name, and the other names by which it may do so.
_FIELDS = {
    "messages": shapes.MESSAGES,
    "prompt": (*shapes.PROMPT, "instruction", "user", "human"),
    "completion": (*shapes.REPLY, *shapes.CHOSEN, "choices", "candidates"),
    "rejected": REJECTED,
    "input": ("input", "context"),
    "history": ("history",),
    **COMMON_COLUMNS,
}
KNOWN_COLUMNS = (*(name for names in _FIELDS.values() for name in names), "input_ids", "labels")


@dataclass(slots=True)
class Layout:
    """How one shape fits a row's column names.

    Attributes:
        columns: By field.
        prompt_column: That of the shape's first field.
        alternatives: How many other shapes fit the same names.
        is_stated: Whether the summary has been told of these columns.
    """

    shape: Shape
    columns: dict[str, list[str]]
    prompt_column: str
    alternatives: int
    is_stated: bool = False


@dataclass(frozen=True)
class RowFormat:
    """The arguments that decide how rows are read.

    Attributes:
        columns: The user's column for each of some fields.
        roles: What each role means; None drops the chats that have it.
        pairs: Whether a row is a preference pair.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    roles: Mapping[str, str | None] = field(default_factory=ROLES.copy)
    ignore: frozenset[str] = frozenset()
    pairs: bool = False

    @classmethod
    def checked(cls, columns: Any, roles: Any, pairs: bool = False) -> Self:
        return cls(
            _checked_columns({} if columns is None else columns),
            _checked_roles({} if roles is None else roles),
            pairs=pairs,
        )

    def key(self) -> list[Any]:
        """As JSON, for the settings of a cache entry."""
        own_roles = [
            [name, role] for name, role in self.roles.items() if ROLES.get(name, 0) != role
        ]
        return [dict(self.columns), sorted(own_roles, key=str), sorted(self.ignore), self.pairs]

    @property
    def known_columns(self) -> tuple[str, ...]:
        return (*KNOWN_COLUMNS, *self.columns.values())

    @property
    def names_replies(self) -> bool:
        """Whether the user, and not the data, says which of a pair's replies is better."""
        return self.pairs and not self.columns.keys().isdisjoint(("completion", "rejected"))

    def named_columns(self, names: Collection[str]) -> dict[str, str]:
        """By field, the one of these columns that the user named for it."""
        found = {field: find_column(names, [column]) for field, column in self.columns.items()}
        return {field: column for field, column in found.items() if column}

    def layouts(self, names: Sequence[str], takes_prompts: bool) -> list[Layout]:
        """Those of all shapes that fit these columns, in the order of `SHAPES`."""
        named = self.named_columns(names)
        free = {column_key(name): name for name in reversed(names) if name not in named.values()}
        possible = list(SHAPES)
        if "completion" in named:
            possible = [shape for shape in SHAPES if shape.read is not shapes.read_api_call]
        if "messages" in named or "prompt" in named:
            own = {"messages": shapes.CHAT, "prompt": shapes.PROMPT_AND_REPLY}
            possible = [*(own[field] for field in own if field in named), shapes.REPLY_ALONE]
        fitting = []
        for shape in possible:
            columns = self._columns_for(shape, dict(free), named)
            prompt_field, *others = shape.needs
            if takes_prompts and shape.allows_bare_prompt:
                others = []
            elif self.pairs:
                others += ["completion", "rejected"]
            if columns.keys() >= {prompt_field, *others}:
                fitting.append((shape, columns, columns[prompt_field]))
        return [
            Layout(shape, columns, column, len(fitting) - 1)
            for shape, columns, prompt_columns in fitting
            for column in prompt_columns
        ]

    def _columns_for(
        self, shape: Shape, free: dict[str, str], named: Mapping[str, str]
    ) -> dict[str, list[str]]:
        """By field. `free` has the columns by their keys, apart from those that are `named`."""
        fields = {"rejected": REJECTED, **shape.needs, **shape.takes, **COMMON_COLUMNS}
        if self.pairs:
            if not shape.allows_bare_prompt and shape is not shapes.REPLY_ALONE:
                return {}
            fields |= {"completion": shapes.CHOSEN, "reasoning": ()}
            if self.names_replies:  # A label may then say which of them is better.
                fields["label"] = ()
            if shape is shapes.REPLY_ALONE and free.keys().isdisjoint(_keys(shapes.CHOSEN)):
                # In ms-swift, the messages end with the chosen reply.
                fields["completion"] = shapes.MESSAGES
                if "messages" in named and "completion" not in named:
                    named = {**named, "completion": named["messages"]}
        columns = {
            name: [named[name]]
            if name in named
            else [free.pop(key) for key in _keys(usual) if key in free]
            for name, usual in fields.items()
        }
        return {name: found for name, found in columns.items() if found}


def check_fields(account: Account, row_format: RowFormat, ledger: Ledger) -> None:
    """Refuses what needs the user's decision, and tells the ledger the rest."""
    columns = row_format.columns
    if absent := [name for field, name in columns.items() if field not in account["columns_met"]]:
        others = account["unused"].get("column")
        hint = f" The unused columns are {some(others, 20)}." if others else ""
        raise DataError(f"columns names {absent}, which no row has. Check the spelling.{hint}")
    if varying := [name for name, values in account["values"].items() if len(values) > 1]:
        first, second = map(printable, account["values"][varying[0]].values())
        if row_format.names_replies:
            risk = "It may say which reply is better, or belong in the prompt. Use it with convert="
        else:
            risk = "The replies may depend on it. Put it into the chat with columns= or convert="
        raise DataError(
            f"{second} has the column {varying[0]!r:.100}, which differs from that of {first} and "
            f"would be left out. {risk}, or pass ignore={sorted(row_format.ignore) + varying[:30]}."
        )
    ledger.merge(account)


@cache
def _keys(names: tuple[str, ...]) -> list[str]:
    return [column_key(name) for name in names]


def _checked_columns(columns: Any) -> dict[str, str]:
    """Accepts any known name of a field, and the map written either way round."""
    example = "{'prompt': 'yours', 'completion': 'yours'}"
    if not isinstance(columns, Mapping) or not all(isinstance(c, str) for c in columns.values()):
        raise DataError(f"columns must be a dict such as {example}, not {columns!r}.")
    field_of = {name: field for field, names in _FIELDS.items() for name in (field, *names)}
    if not all(name in field_of for name in columns):
        if not all(name in field_of for name in columns.values()):
            raise DataError(
                f"columns must map some of {', '.join(_FIELDS)} to your columns, not {columns!r}."
            )
        columns = {field: column for column, field in columns.items()}
    checked = {field_of[name]: column for name, column in columns.items()}
    if len(checked) < len(columns):
        raise DataError(f"columns gives two columns for one field: {columns!r}. Keep one of them.")
    if "input" in checked and "completion" in checked and "prompt" not in checked:
        checked["prompt"] = checked.pop("input")
    return checked


def _checked_roles(roles: Any) -> dict[str, str | None]:
    """`ROLES`, and the user's own."""
    if not isinstance(roles, Mapping):
        raise DataError(f"roles must be a dict such as {{'customer': 'user'}}, not {roles!r}.")
    for name, role in roles.items():
        if role is not None and role not in tuple(ROLES):
            raise DataError(
                f"roles maps {name!r} to {role!r}, not system, user, assistant, tool or None."
            )
    return ROLES | {name: None if role is None else ROLES[role] for name, role in roles.items()}
