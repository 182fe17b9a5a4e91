"""A row that is being read, and the choice between columns that could hold the same field."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.errors import DataError
from datamodules.text.chat.formats.reading import Reading
from datamodules.text.chat.formats.values import is_empty, is_missing


@dataclass(slots=True)
class Row:
    """Readers take the cells that they use out of it, so that the rest can be named.

    Attributes:
        cells: By column.
        layout: From `find_columns`.
        chosen: The user's `columns`.
    """

    cells: dict[str, Any]
    layout: Mapping[str, list[str]]
    chosen: Mapping[str, str]
    reading: Reading

    def filled(self, field: str) -> list[str]:
        """The columns that hold a value for this field."""
        return [name for name in self.layout.get(field, ()) if not is_empty(self.cells.get(name))]

    def take(self, field: str) -> Any:
        """Takes the field's value out of the row. Two different values for it are a tie."""
        first, *others = self.filled(field) or self.layout[field][:1]
        for other in others:
            if self.cells[other] != self.cells[first]:
                raise self.tie(first, other, field)
        return self.cells.pop(first, None)

    def forget_empty_cells(self) -> None:
        """In a table that mixes shapes, the other shapes' columns are empty, but not unused."""
        for columns in self.layout.values():
            for column in columns:
                if column in self.cells and is_missing(self.cells[column]):
                    del self.cells[column]

    def tie(self, first: str, other: str, field: str) -> DataError:
        return self.reading.error(
            f"the columns {first!r} and {other!r}, which differ and could each be the {field}. Say "
            f"which with columns={{{field!r}: {first!r}}}, or join them with convert=."
        )

    def state(self, field: str, column: str) -> None:
        """Says in the summary which column was taken, unless its name or the user said so."""
        if column != field and field not in self.chosen:
            self.reading.guess_column(field, column)
