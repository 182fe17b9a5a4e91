"""What the labels mean: classes, rows of several classes, or values to regress on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.derived import Pieces, derive
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache, digest
from datamodules.errors import DataError
from datamodules.loading.hashing import hash_names
from datamodules.targets.classes import encode_labels

Task = Literal["classification", "regression"]
Form = Literal["classes", "one-hot", "multi-label", "soft", "ids", "values"]

MOST_CLASSES = 1 << 24
_MOST_COUNTED_VALUES = 1 << 20


@dataclass(frozen=True)
class Targets:
    """How to read a column of labels.

    Attributes:
        form: "classes" and "one-hot" become class numbers. "multi-label" and "soft" rows stay
            rows, as float32. "ids", such as masks, stay as they are, and "values" are regressed on.
        classes: The names, in label order.
    """

    form: Form
    classes: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, column: Column, task: Task | None, cache: Cache) -> "Targets":
        kind = column.dtype.kind
        single = column.row_shape in ((), (1,))
        if kind not in ("biufUS" if single and task != "regression" else "biuf"):
            raise DataError(
                f"{column.name} holds rows of shape {column.row_shape} and type {column.dtype}. "
                "Labels are numbers or, for classification, one text for each sample."
            )
        if task == "regression" or (task is None and kind == "f"):
            return cls("values")
        if single:
            found = derive(cache, "array-classes", column, {}, partial(_distinct, column))
            return cls("classes", _without_gaps(_plain(found["distinct"].array)))
        if len(column.row_shape) > 1:
            return cls("ids")
        found = derive(cache, "array-label-rows", column, {}, partial(_row_facts, column))
        binary, one_each = found["facts"].array
        if not binary and kind != "f":
            return cls("ids")
        form: Form = "soft" if not binary else "one-hot" if one_each else "multi-label"
        return cls(form, list(range(column.row_shape[0])))

    @property
    def task(self) -> Task:
        return "regression" if self.form == "values" else "classification"

    @property
    def is_numbered(self) -> bool:
        return self.form in ("classes", "one-hot")

    def named(self, classes: list[Any] | None) -> "Targets":
        """With the user's own list of classes, if there is one."""
        fits = self.form == "classes" or len(self.classes) == len(classes or ())
        if classes is not None and not fits:
            raise DataError(
                f"classes names {len(classes):,} classes, but the labels have "
                f"{len(self.classes):,}. Mend the list, or leave it out."
            )
        return self if classes is None else Targets(self.form, classes)

    def number(self, column: Column, cache: Cache) -> tuple[Shard, np.ndarray]:
        """Each row's class number in the smallest type, and the rows that have no label."""
        settings, compute = (
            {"classes": digest(self.classes)},
            partial(_numbers, column, self.classes),
        )
        found = derive(cache, "array-labels", column, settings, compute)
        return found["numbers"], found["missing"].array


def group_keys(column: Column, cache: Cache) -> np.ndarray:
    """A uint64 for each row that stands for its group."""
    if column.row_shape not in ((), (1,)):
        raise DataError(f"group_by needs one value for each row, not {column.row_shape}.")

    def compute() -> Pieces:
        for _, values in _values(column):
            found, places = np.unique(values, return_inverse=True)
            yield "keys", hash_names(map(str, _plain(found)))[places]

    return derive(cache, "array-groups", column, {}, compute)["keys"].array


def _values(column: Column) -> Iterator[tuple[int, np.ndarray]]:
    for start, block in column.blocks():
        values = block.reshape(-1).astype(column.dtype, copy=False)
        if values.dtype.kind == "S":
            values = np.strings.decode(values, "utf-8", "backslashreplace")
        yield start, np.strings.strip(values) if values.dtype.kind == "U" else values


def _present(values: np.ndarray) -> np.ndarray:
    return values != "" if values.dtype.kind == "U" else np.isfinite(values)


def _plain(values: np.ndarray) -> list[Any]:
    """Whole numbers that were stored as floats are whole numbers again."""
    return [int(v) if isinstance(v, float) and v.is_integer() else v for v in values.tolist()]


def _without_gaps(labels: list[Any]) -> list[Any]:
    """0, 1 and 3 are class numbers already, with no sample of 2. 0, 4 and 9 are ids."""
    are_numbers = bool(labels) and type(labels[0]) is int and labels[0] == 0
    return (
        list(range(labels[-1] + 1)) if are_numbers and labels[-1] + 1 < 2 * len(labels) else labels
    )


def _unique(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct values; and a table and indices into it that give each value's place there."""
    is_whole = values.dtype.kind in "iu" and len(values)
    if is_whole and values.min() >= 0 and values.max() < _MOST_COUNTED_VALUES:
        indices = values.astype(np.intp, copy=False)
        seen = np.bincount(indices) > 0  # Counting is much faster than sorting.
        return np.flatnonzero(seen).astype(values.dtype), np.cumsum(seen) - 1, indices
    found, places = np.unique(values, return_inverse=True)
    return found, np.arange(len(found)), places


def _distinct(column: Column) -> Pieces:
    distinct = None
    for _, values in _values(column):
        found = _unique(values[_present(values)])[0]
        distinct = found if distinct is None else np.union1d(distinct, found)
        if len(distinct) > MOST_CLASSES:
            raise DataError(
                f"{column.name} has over {MOST_CLASSES:,} different labels. "
                "If they are values to predict, set task='regression'."
            )
    assert distinct is not None
    if distinct.dtype.kind == "f" and (fractions := distinct[distinct % 1 != 0]).size:
        raise DataError(
            f"{column.name} holds fractions such as {fractions[0]}, which are no class labels. "
            "Set task='regression', or give the labels as text."
        )
    yield "distinct", distinct


def _row_facts(column: Column) -> Pieces:
    """Whether the rows hold only zeros and ones, and whether each has a single one."""
    binary = one_each = True
    for _, block in column.blocks():
        rows = block[np.isfinite(block).all(1)]
        if not (binary := bool(((rows == 0) | (rows == 1)).all())):
            break
        one_each = one_each and bool((np.count_nonzero(rows, axis=1) == 1).all())
    yield "facts", np.array([binary, one_each])


def _numbers(column: Column, classes: Sequence[Any]) -> Pieces:
    dtype = np.min_scalar_type(len(classes))
    if column.row_shape not in ((), (1,)):
        for start, block in column.blocks():
            if column.row_shape != (len(classes),) or (block > 0).sum(1).max() > 1:
                raise DataError(f"{column.name} must be one-hot over {len(classes):,} classes.")
            yield "numbers", block.argmax(1).astype(dtype)
            yield "missing", start + np.flatnonzero(block.sum(1) != 1)
        return
    for start, values in _values(column):
        present, numbers = _present(values), np.zeros(len(values), dtype)
        if present.any():
            found, table, indices = _unique(values[present])
            try:
                numbers[present] = encode_labels(_plain(found), classes)[1][table][indices]
            except DataError as error:
                raise DataError(f"{column.name}: {error} List them all in classes.") from None
        yield "numbers", numbers
        yield "missing", start + np.flatnonzero(~present)
