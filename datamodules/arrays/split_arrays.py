"""One split's arrays: its inputs, and the labels and groups that go with them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from datamodules.arrays.column import Column
from datamodules.errors import DataError
from datamodules.tables.schema import Schema
from datamodules.tables.store import StoredTable

ONLY = ""  # The key of the inputs when they are one array, not a dict.
CATEGORIES = " categories"  # That of a table's text columns. Its numbers are under `ONLY`.


@dataclass
class SplitArrays:
    """Columns of one length.

    Attributes:
        inputs: By key, or under `ONLY`.
        label_key: The labels' key in a dict batch, if they came as one of the dict's arrays.
        label_name: The column or key of the data that holds the labels, if one does.
        group_names: Likewise for the groups.
        labels_have_gaps: They are whole numbers, held as floats only because some are missing.
        keys: Those of all arrays that the data holds, if it is no table.
        table: Its converted form, if it is one. Text is held as a `category_key`.
        feature_names: A name for each of a table's numbers.
        times: A table's dates, in each way that they can be read.
        folds: A table's column of folds.
    """

    inputs: dict[str, Column]
    labels: Column | None = None
    groups: Column | None = None
    label_key: str | None = None
    label_name: str | None = None
    group_names: list[str] = field(default_factory=list)
    labels_have_gaps: bool = False
    keys: list[str] = field(default_factory=list)
    table: StoredTable | None = None
    feature_names: list[str] = field(default_factory=list)
    times: Column | None = None
    folds: Column | None = None

    def __len__(self) -> int:
        return len(next(self.columns()))

    def columns(self) -> Iterator[Column]:
        every = (*self.inputs.values(), self.labels, self.groups)
        return (column for column in every if column is not None)

    @property
    def schema(self) -> Schema | None:
        return self.table.schema if self.table else None

    @property
    def text_labels(self) -> list[Any] | None:
        """The different labels in order, if they are in a table's text or boolean column."""
        if not (self.table and self.table.schema.has_text_labels):
            return None
        is_boolean = self.table.schema.label_type == "boolean"
        return [False, True] if is_boolean else self.table.found["labels"]

    @property
    def not_inputs(self) -> list[str]:
        """The names of the data's own columns that hold labels or groups alone."""
        names = (self.label_name, *self.group_names)
        return [name for name in names if name is not None and name not in self.inputs]

    @property
    def row_shapes(self) -> dict[str, list[int]]:
        return {key: list(column.row_shape) for key, column in self.inputs.items()}


def refuse_unusable(arrays: SplitArrays) -> None:
    first = next(arrays.columns())
    for column in arrays.columns():
        if len(column) != len(first):
            raise DataError(
                f"{first.name} has {len(first):,} rows, but {column.name} has {len(column):,}. "
                "They need one row for each sample."
                + (" 'file.npz:name' picks one array of a file." if ".npz:" in column.name else "")
            )
    for column in arrays.inputs.values():
        if column.dtype.kind not in "biufc":
            kind = "text" if column.dtype.kind in "US" else column.dtype
            raise DataError(
                f"{column.name} holds {kind}, which no tensor can. Name it as labels or group_by, "
                "turn it into numbers, or name it in ignore."
            )


def refuse_other_shapes(
    name: str, arrays: SplitArrays, shapes: Mapping[str, list[int]], of: str
) -> None:
    def worded(by_key: Mapping[str, list[int]]) -> str:
        return ", ".join(f"{key} {tuple(shape)}".strip() for key, shape in by_key.items())

    if arrays.row_shapes != shapes:
        raise DataError(
            f"{name} has rows of shape {worded(arrays.row_shapes)}, but {of} has {worded(shapes)}. "
            "Give data of the same kind."
        )


def refuse_other_labels(split: str, labels: Column | None, usual: Column | None) -> None:
    if labels is None:
        if usual is not None and split == "val":
            raise DataError("val has no labels, though data has. Give val_labels.")
    elif usual is None:
        raise DataError(f"{split}_labels was given, but labels was not.")
    elif (labels.dtype.kind in "US") != (usual.dtype.kind in "US"):
        raise DataError(
            f"{labels.name} holds {labels.dtype}, but {usual.name} holds {usual.dtype}. "
            "Give all labels as text, or all as numbers."
        )
    elif labels.row_shape != usual.row_shape and {labels.row_shape, usual.row_shape} != {(), (1,)}:
        raise DataError(
            f"{labels.name} has rows of shape {labels.row_shape}, but {usual.name} has "
            f"{usual.row_shape}. Give all labels in one form."
        )
