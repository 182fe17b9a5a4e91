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
        feature_names: The columns of a DataFrame.
        side_names: The names that `labels` and `group_by` gave, if they named columns.
        labels_have_gaps: They are whole numbers, held as floats only because some are missing.
        notes: Sentences for the summary on how the columns were read.
        schema: What the columns were taken for, if the data is a table.
        table: Its converted form. Text is held as a `category_key`, in the labels too.
        times: Its dates, if it is a series.
    """

    inputs: dict[str, Column]
    labels: Column | None = None
    groups: Column | None = None
    label_key: str | None = None
    feature_names: list[str] = field(default_factory=list)
    side_names: tuple[Any, Any] = (None, None)
    labels_have_gaps: bool = False
    notes: list[str] = field(default_factory=list)
    schema: Schema | None = None
    table: StoredTable | None = None
    times: Column | None = None

    def __len__(self) -> int:
        return len(next(self.columns()))

    def columns(self) -> Iterator[Column]:
        every = (*self.inputs.values(), self.labels, self.groups)
        return (column for column in every if column is not None)

    @property
    def text_labels(self) -> list[Any] | None:
        """The different labels in order, if they are in a table's text or boolean column."""
        if not (self.schema and self.table and self.schema.has_text_labels):
            return None
        return (
            [False, True] if self.schema.label_type == "boolean" else self.table.details["labels"]
        )

    @property
    def not_inputs(self) -> list[str]:
        """The names of the data's own columns that hold labels or groups alone."""
        return [n for n in self.side_names if isinstance(n, str) and n not in self.inputs]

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
