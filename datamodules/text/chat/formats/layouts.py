"""The user's arguments for reading rows, and which shape a row's column names fit under them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from datamodules.common.names import column_key, find_column
from datamodules.common.plain_text import printable, some
from datamodules.errors import DataError
from datamodules.sources.ledger import Ledger
from datamodules.text.chat.formats import shapes
from datamodules.text.chat.formats.fields import Account
from datamodules.text.chat.formats.shapes import COMMON_COLUMNS, SHAPES, Shape

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
_FIELDS = (
    *("messages", "prompt", "completion", "chosen", "rejected", "input", "history"),
    *COMMON_COLUMNS,
)
_PAIR_COLUMNS = {"completion": shapes.CHOSEN, "reasoning": (), "label": ()}
_SHAPES_BY_NAME = {"messages": shapes.CHAT, "prompt": shapes.PROMPT_AND_REPLY}


@dataclass(slots=True)
class Layout:
    """How a shape fits a row's column names.

    Attributes:
        columns: By field, the column that holds it.
        alternatives: The other columns whose names fit a field, each with that field.
        is_fallback: Whether an earlier shape fits too, but its prompt is empty.
        is_stated: Whether the summary has been told of these columns.
    """

    shape: Shape
    columns: dict[str, str]
    alternatives: dict[str, str]
    is_fallback: bool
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
        columns, roles = ({} if given is None else given for given in (columns, roles))
        if not isinstance(columns, Mapping) or not all(
            name in _FIELDS and isinstance(column, str) for name, column in columns.items()
        ):
            raise DataError(
                f"columns must map some of {', '.join(_FIELDS)} to your columns, not {columns!r}."
            )
        if not isinstance(roles, Mapping) or not all(r in (*ROLES, None) for r in roles.values()):
            raise DataError(
                "roles must map your roles to system, user, assistant, tool or None, as in "
                f"{{'customer': 'user'}}, not {roles!r}."
            )
        columns = {"completion" if name == "chosen" else name: c for name, c in columns.items()}
        return cls(columns, ROLES | {name: ROLES.get(r) for name, r in roles.items()}, pairs=pairs)

    def key(self) -> list[Any]:
        """As JSON, for the settings of a cache entry."""
        roles = sorted(map(list, self.roles.items() - ROLES.items()), key=str)
        return [dict(self.columns), roles, sorted(self.ignore), self.pairs]

    @property
    def known_columns(self) -> tuple[str, ...]:
        return (*shapes.KNOWN_COLUMNS, *self.columns.values())

    @property
    def names_replies(self) -> bool:
        """Whether the user, and not the data, says which of a pair's replies is better."""
        return self.pairs and not self.columns.keys().isdisjoint(("completion", "rejected"))

    def named_columns(self, names: Collection[str]) -> dict[str, str]:
        """By field, the one of these columns that the user named for it."""
        found = {field: find_column(names, [column]) for field, column in self.columns.items()}
        return {field: column for field, column in found.items() if column}

    def layout(
        self, names: Sequence[str], empty: Collection[str], takes_prompts: bool
    ) -> Layout | None:
        """That of the first shape that fits. Columns that are `empty` in this row come last."""
        named = self.named_columns(names)
        possible = [shape for name, shape in _SHAPES_BY_NAME.items() if name in named] or SHAPES
        without_prompt = None
        for shape in possible:
            columns, alternatives = self._assign_columns(shape, names, empty)
            prompt_field, *reply_fields = shape.needs
            if self.pairs:  # In ms-swift's pairs, the messages end with the chosen reply.
                reply_fields = ["rejected"] if shape is shapes.CHAT else ["completion", "rejected"]
            needed = {prompt_field} if takes_prompts else {prompt_field, *reply_fields}
            if not needed <= columns.keys() or (self.pairs and shape is shapes.TOKENS):
                continue
            layout = Layout(shape, columns, alternatives, is_fallback=without_prompt is not None)
            if columns[prompt_field] not in empty:
                return layout
            without_prompt = without_prompt or layout
        return without_prompt

    def _assign_columns(
        self, shape: Shape, names: Sequence[str], empty: Collection[str]
    ) -> tuple[dict[str, str], dict[str, str]]:
        """The `columns` and the `alternatives` of a `Layout`."""
        named = self.named_columns(names)
        free = {column_key(name): name for name in reversed(names) if name not in named.values()}
        fields = {"rejected": shapes.REJECTED, **shape.needs, **shape.takes, **COMMON_COLUMNS}
        columns: dict[str, str] = {}
        alternatives: dict[str, str] = {}
        for name, usual in (fields | _PAIR_COLUMNS if self.pairs else fields).items():
            found = [free[key] for key in map(column_key, usual) if key in free]
            if name in named:
                columns[name] = named[name]
            elif found:
                columns[name], *others = sorted(found, key=empty.__contains__)
                alternatives |= dict.fromkeys(others, name)
        return columns, alternatives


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
