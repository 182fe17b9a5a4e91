"""What each column of a table is taken for. Checkpoints carry it."""

import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from datamodules.common.missing import cell_text
from datamodules.errors import DataError
from datamodules.loading.hashing import hash_name

ColumnType = Literal["number", "category"]
LabelType = Literal["whole number", "number", "boolean", "text"]


@dataclass(frozen=True)
class Request:
    """What the arguments say of a table's columns.

    Attributes:
        label: The name of the column with the labels, if they are in the table.
        group: Likewise for `group_by`.
        is_series: The rows are steps in time.
        feeds_label: A numeric label column is an input too, as the past of a series is.
    """

    label: str | None = None
    group: str | None = None
    ignore: tuple[str, ...] = ()
    column_types: Mapping[str, ColumnType] = field(default_factory=dict)
    decimal: str | None = None
    is_series: bool = False
    feeds_label: bool = False


@dataclass(frozen=True)
class Schema:
    """The columns that are read.

    Attributes:
        numbers: The numeric inputs in order, each with its vectors' length, or 0 for plain numbers.
        categories: The text and boolean inputs, in order.
        time: The column of dates by which the order of a series is checked.
    """

    numbers: dict[str, int]
    categories: list[str] = field(default_factory=list)
    label: str | None = None
    label_type: LabelType | None = None
    group: str | None = None
    time: str | None = None

    def state(self) -> dict[str, Any]:
        """Plain values. The numbers are pairs, so that their order survives sorting by key."""
        return asdict(self) | {"numbers": [list(pair) for pair in self.numbers.items()]}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Schema":
        return cls(**{**state, "numbers": dict(state["numbers"])})

    @property
    def inputs(self) -> list[str]:
        return [*self.numbers, *self.categories]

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


def two_readings(name: str, where: str, evidence: str) -> DataError:
    return DataError(
        f"The column {name!r} of {where} could hold numbers or categories: {evidence}. Pass "
        f"column_types={{{name!r}: 'number'}} or 'category', or name it in ignore."
    )


def category_of(cell: Any) -> str:
    """The one spelling of a cell's value. It is "" if the cell has none."""
    text = cell_text(cell)
    return text.lower() if text.lower() in ("true", "false") else text


def describe_lookalikes(name: str, categories: Iterable[str]) -> str | None:
    """A sentence on values that differ only in case, width or a final full stop."""
    by_plain_form: dict[str, str] = {}
    for one in categories:
        plain = unicodedata.normalize("NFKC", one).casefold().removesuffix(".")
        if (other := by_plain_form.setdefault(plain, one)) != one:
            return (
                f"The column {name!r} has both {other[:50]!r} and {one[:50]!r}, which count as "
                "different values. If they are one, spell them alike."
            )
    return None


def category_key(category: str) -> int:
    """What is stored for a category. It is the same in any file, and a float64 holds it exactly."""
    return hash_name(category) >> 11
