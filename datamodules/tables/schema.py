"""The arguments for tables, and what each column of a table is taken for."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any, Literal, get_args

from datamodules.common import checks
from datamodules.common.missing import cell_text
from datamodules.errors import DataError
from datamodules.loading.hashing import hash_name
from datamodules.preparing.arguments import ArgumentGroup

Categorical = Literal["one-hot", "codes"]
ColumnType = Literal["number", "category", "id"]
LabelType = Literal["whole number", "number", "boolean", "text"]

_MOST_TYPOS = 0.01  # As a share of a column's cells.


class TableArguments(ArgumentGroup):
    """The arguments that only a table takes.

    Args:
        column_types: Overrides the type of a table's columns, as in {"postcode": "category"} or
            {"user_id": "number"}. Those columns are fed to the model, whatever their names. An
            "id" is not, but names the rows of predictions.
        column_names: The columns of a table without a header. With it, a text file of any ending
            is a table.
        time_column: With `window`, the column that dates the rows, or several, as in
            ["date", "time"] or ["year", "month", "day"].
        categorical: How a table's text and boolean columns arrive: "one-hot" behind the numbers,
            which is the default, or as "codes" in a dict batch.
        min_frequency: A value with fewer training rows shares one place with unseen values. By
            default 5, or less in a table of under 1,000 rows.
        missing_values: Numbers that stand for a missing value in a table, as in [-9999].
        decimal: The decimal mark in a table, "." or ",". By default that which each column shows.
        separator: What separates the cells of a CSV file. By default that which fits its rows.
    """

    _: KW_ONLY
    column_types: dict[str, ColumnType] | None = None
    column_names: list[str] | None = None
    time_column: str | list[str] | None = None
    categorical: Categorical | None = None
    min_frequency: int | None = None
    missing_values: list[float] | None = None
    decimal: Literal[".", ","] | None = None
    separator: Literal[",", ";", "\t", "|", " "] | None = None


def checked_table_arguments(given: TableArguments) -> dict[str, Any]:
    """Each as a plain value, with lists and the names of columns in one form, or None."""
    values = {name: getattr(given, name) for name in TableArguments.declared_arguments}
    checks.one_of("categorical", given.categorical, (*get_args(Categorical), None))
    values["min_frequency"] = checks.optional_whole_number("min_frequency", given.min_frequency)
    checks.one_of("decimal", given.decimal, (".", ",", None))
    checks.one_of("separator", given.separator, (*",;\t| ", None))
    for name, kinds, example, plain in (
        ("column_types", Mapping, {"postcode": "category"}, _column_types),
        ("column_names", list | tuple, ["age", "income"], as_names),
        ("time_column", str | list | tuple, ["date", "time"], as_names),
        ("missing_values", list | tuple, [-9999], _missing_values),
    ):
        if values[name] is not None:
            if not isinstance(values[name], kinds):
                raise DataError(f"{name} must be like {example}, not {values[name]!r:.100}.")
            values[name] = plain(values[name])
    return values


def _column_types(given: Any) -> Any:
    kinds = get_args(ColumnType)
    return {str(k): checks.one_of(f"column_types[{k!r}]", one, kinds) for k, one in given.items()}


def _missing_values(given: Any) -> Any:
    return [float(checks.number("missing_values", value, least=-1e308)) for value in given]


@dataclass(frozen=True)
class Request:
    """What the arguments say of one table's columns. Most are those of `TableArguments`.

    Attributes:
        label: The name of the column with the labels, if they are in the table.
        group_by: The columns of groups. None leaves them to the conventional names.
        index: The columns that are a DataFrame's index.
        is_main: It is `data`, whose own columns may divide it into splits and folds.
        is_series: The rows are steps in time.
        feeds_label: A numeric label column is an input too, as the past of a series is.
    """

    label: str | None = None
    group_by: list[str] | None = None
    split_column: str | None = None
    fold_column: str | None = None
    time_column: list[str] | None = None
    ignore: list[str] = field(default_factory=list)
    column_types: Mapping[str, ColumnType] = field(default_factory=dict)
    column_names: list[str] | None = None
    missing_values: list[float] = field(default_factory=list)
    decimal: str | None = None
    separator: str | None = None
    index: list[str] = field(default_factory=list)
    is_main: bool = True
    is_series: bool = False
    feeds_label: bool = False

    @property
    def named(self) -> list[str]:
        """The columns that an argument names."""
        single = filter(None, (self.label, self.split_column, self.fold_column))
        listed = (self.group_by, self.time_column, self.ignore, self.column_types)
        return [*single, *(name for names in listed for name in names or ())]


@dataclass(frozen=True)
class Schema:
    """The columns that are read. Checkpoints carry it.

    Attributes:
        numbers: The numeric inputs in order, each with its vectors' length, or 0 for plain numbers.
        categories: The text and boolean inputs, in order.
        time: The columns that date a row.
        ids: The columns that identify a row.
        missing_values: The numbers that stand for none.
    """

    numbers: dict[str, int]
    categories: list[str] = field(default_factory=list)
    label: str | None = None
    label_type: LabelType | None = None
    group: list[str] = field(default_factory=list)
    time: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    split: list[str] = field(default_factory=list)
    fold: str | None = None
    missing_values: list[float] = field(default_factory=list)

    def state(self) -> dict[str, Any]:
        """Plain values. The numbers are pairs, so that their order survives sorting by key."""
        return asdict(self) | {"numbers": [list(pair) for pair in self.numbers.items()]}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Schema":
        """Older checkpoints have a single name, or None, for the group and the time."""
        lists: dict[str, Any] = {role: as_names(state[role]) or [] for role in ("group", "time")}
        return cls(**{**state, **lists, "numbers": dict(state["numbers"])})

    @property
    def inputs(self) -> list[str]:
        return [*self.numbers, *self.categories]

    @property
    def keys(self) -> list[str]:
        """The columns whose text is kept, to tell which row a prediction is for."""
        return list(dict.fromkeys([*self.ids, *self.group, *self.time]))

    @property
    def used(self) -> list[str]:
        return [*self.inputs, *self.keys, *self.split, *filter(None, (self.label, self.fold))]

    @property
    def number_names(self) -> list[str]:
        """A name for each numeric value of a row."""
        names: list[str] = []
        for name, length in self.numbers.items():
            names += [f"{name}[{at}]" for at in range(length)] if length else [name]
        return names

    @property
    def has_text_labels(self) -> bool:
        return self.label_type in ("text", "boolean")


def as_names(given: Any) -> list[str] | None:
    """An argument that names one column or lists several. A DataFrame's may be numbers."""
    if given is None:
        return None
    return list(map(str, given if isinstance(given, list | tuple) else [given]))


def are_typos(words: Sequence[str], cell_count: int) -> bool:
    """Whether the words in a column of numbers are slips: they are rare, and none comes twice."""
    return len(set(words)) == len(words) <= max(_MOST_TYPOS * cell_count, 1)


def mixed_column_error(name: str, where: str, evidence: str) -> DataError:
    return DataError(
        f"The column {name!r} of {where} could hold numbers or categories: {evidence}. Pass "
        f"column_types={{{name!r}: 'category'}}, or 'number' to count the words as missing, or "
        "name it in ignore."
    )


def category_of(cell: Any) -> str:
    """The one spelling of a cell's value. It is "" if the cell has none."""
    text = cell_text(cell)
    return text.lower() if text.lower() in ("true", "false") else text


def category_key(category: str) -> int:
    """What is stored for a category. It is the same in any file, and a float64 holds it exactly."""
    return hash_name(category) >> 11
