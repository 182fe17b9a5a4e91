"""One split's arrays: its inputs, and the labels and groups that go with them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.shard import Shard
from datamodules.tables.schema import Schema
from datamodules.tables.store import StoredTable

ONLY = ""  # The key of the inputs when they are one array, not a dict.
CATEGORIES = " categories"  # That of a table's text columns. Its numbers are under `ONLY`.


@dataclass
class SplitArrays:
    """Columns of one length.

    Attributes:
        inputs: By key, or under `ONLY`.
        label_name: The column or key of the data that holds the labels, if one does.
        group_names: Likewise for the groups.
        names: Those of all columns or keys that the data holds.
        label_key: The labels' key in a dict batch, if they came as one of the dict's arrays.
        has_whole_labels: They are whole numbers, even if they are held as floats.
        table: Its converted form, if it is one. Text is held as a `category_key`.
        times: A table's dates, in each way that they can be read.
        folds: A table's column of folds.
    """

    inputs: dict[str, Column]
    labels: Column | None
    groups: Column | None
    label_name: str | None
    group_names: list[str]
    names: list[str] = field(default_factory=list)
    label_key: str | None = None
    has_whole_labels: bool = False
    table: StoredTable | None = None
    times: Column | None = None
    folds: Column | None = None

    @classmethod
    def of_table(cls, table: StoredTable) -> "SplitArrays":
        """From here on, tables and arrays take one path."""
        schema, names, has_splits = table.schema, table.files, len(table.details) > 1
        if has_splits:
            names = [f"the {table.split} rows of {name}" for name in names]

        def column(array: str, is_there: object) -> Any:
            if not is_there:
                return None
            if isinstance(table.arrays, dict):
                whole = Shard(table.arrays[table.file_name(array)], names[0])
            else:
                whole = Shard.in_entry(table.arrays, table.file_name(array), names[0])
            by_file = np.split(whole.array, np.cumsum(table.found["rows"])[:-1])
            views = map(whole.view, by_file, names)
            return Column([view for view in views if len(view) or not has_splits])

        inputs = {ONLY: column("numbers", schema.numbers)}
        inputs[CATEGORIES] = column("categories", schema.categories)
        is_whole = schema.label_type == "whole number" and not table.found["has_fractions"]
        return cls(
            {key: one for key, one in inputs.items() if one is not None},
            column("labels", schema.label),
            column("groups", schema.group),
            schema.label,
            schema.group,
            table.columns,
            has_whole_labels=is_whole,
            table=table,
            times=column("times", schema.time),
            folds=column("folds", schema.fold),
        )

    def __len__(self) -> int:
        return len(next(self.columns()))

    def columns(self) -> Iterator[Column]:
        every = (*self.inputs.values(), self.labels, self.groups)
        return (column for column in every if column is not None)

    def has_changed(self) -> bool:
        is_stale = self.table is not None and self.table.has_changed()
        return is_stale or any(column.was_touched() for column in self.columns())

    @property
    def schema(self) -> Schema | None:
        return self.table.schema if self.table else None

    @property
    def feature_names(self) -> list[str]:
        """A name for each of a table's numbers."""
        return self.table.schema.number_names if self.table else []

    @property
    def text_labels(self) -> list[Any] | None:
        """The different labels in order, if they are in a table's text or boolean column."""
        if not (self.table and self.table.schema.has_text_labels):
            return None
        is_boolean = self.table.schema.label_type == "boolean"
        return [False, True] if is_boolean else self.table.found["labels"]

    @property
    def row_shapes(self) -> dict[str, list[int]]:
        return {key: list(column.row_shape) for key, column in self.inputs.items()}
