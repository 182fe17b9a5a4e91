"""Reads columns of labels and groups, a block at a time, and caches what it finds."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, get_args

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.derived import Results, derive
from datamodules.arrays.shard import Shard
from datamodules.arrays.split_arrays import SplitArrays
from datamodules.cache import Cache, digest
from datamodules.common.missing import is_present
from datamodules.errors import DataError
from datamodules.loading.hashing import hash_names
from datamodules.preparing.copies import NO_GROUP
from datamodules.preparing.split_columns import fold_numbers
from datamodules.tables.schema import category_key, category_of
from datamodules.targets.classes import distinct_labels, encode_labels, plain_labels, without_gaps
from datamodules.targets.forms import Form, LabelForm, Task, form_of_rows

MOST_CLASSES = 1 << 24
NAME_THE_TASK = "Pass task='regression' to predict them as values, or else task='classification'."
_MANY_CLASSES, _ROWS_OF_A_CLASS = 20, 10
_FORMS = get_args(Form)


def label_form(
    column: Column, task: Task | None, classes: list[Any] | None, cache: Cache
) -> LabelForm:
    """What a column of labels holds, given the user's `task` and `classes`, if any."""
    kind = column.dtype.kind
    single = column.row_shape in ((), (1,))
    if kind not in ("biufUS" if single and task != "regression" else "biuf"):
        raise DataError(
            f"{column.name} holds rows of shape {column.row_shape} and type {column.dtype}. "
            "Labels are numbers or, for classification, one text for each sample."
        )
    if task == "regression" or (task is None and kind == "f"):
        return LabelForm("values").named(classes)
    if single:
        found = labels_in(column, cache)
        return LabelForm("classes", classes or without_gaps(found))
    if len(column.row_shape) > 1:
        return LabelForm("ids").named(classes)

    def find_form() -> Results:
        yield {"form": np.array([_FORMS.index(form_of_rows(rows for _, rows in column.blocks()))])}

    form = _FORMS[derive(cache, "array-label-form", [column], {}, find_form)["form"].checked()[0]]
    return LabelForm(form, [] if form == "ids" else list(range(column.row_shape[0]))).named(classes)


def labels_in(column: Column, cache: Cache) -> list[Any]:
    """The distinct labels of a column with one for each row, in order."""
    found = derive(cache, "array-distinct-labels", [column], {}, partial(_distinct, column))
    return plain_labels(found["distinct"].checked())


def spelt_as(labels: Iterable[Any], classes: Sequence[Any]) -> list[Any]:
    """A table spells the class True as "true", and the class 7 as "7"."""
    by_spelling = {category_of(one): one for one in classes}
    return [by_spelling.get(category_of(label), label) for label in labels]


def refuse_quantities(classes: list[Any], labels: Column) -> None:
    """Many whole numbers that lie far apart, with few rows each, are prices or the like."""
    if len(classes) < _MANY_CLASSES or isinstance(classes[0], str):
        return
    if classes[-1] - classes[0] > 2 * len(classes) and len(labels) < _ROWS_OF_A_CLASS * len(
        classes
    ):
        raise DataError(
            f"The labels in {labels.name} are {len(classes):,} different numbers from "
            f"{classes[0]:,} to {classes[-1]:,}. {NAME_THE_TASK}"
        )


def number_labels(column: Column, classes: list[Any], cache: Cache) -> tuple[Shard, np.ndarray]:
    """Each row's class number in the smallest type, and the rows that have no label."""
    settings, compute = {"classes": digest(classes)}, partial(_numbers, column, classes)
    found = derive(cache, "array-class-numbers", [column], settings, compute)
    return found["numbers"], found["missing"].checked()


def group_keys(arrays: SplitArrays, cache: Cache) -> np.ndarray | None:
    """A uint64 for each row that stands for its group. A table's empty cell gives `NO_GROUP`."""
    if (column := arrays.groups) is None:
        return None
    if column.row_shape not in ((), (1,)):
        raise DataError(f"group_by needs one value for each row, not {column.row_shape}.")

    def compute() -> Results:
        for _, values in _values(column):
            found, places = np.unique(values, return_inverse=True)
            keys = hash_names(map(str, plain_labels(found)))
            if is_in_table:
                keys[found == category_key("")] = NO_GROUP
            yield {"keys": keys[places]}

    is_in_table = bool(arrays.schema and arrays.schema.group)
    return derive(cache, "array-groups", [column], {}, compute)["keys"].checked()


def fold_numbers_of(arrays: SplitArrays) -> np.ndarray | None:
    """Each row's fold, if a table has a column of them."""
    if arrays.table is None or arrays.folds is None:
        return None
    texts = [*arrays.table.found["folds"], ""]
    keys = np.array(list(map(category_key, texts)))
    order = keys.argsort()
    return fold_numbers(texts)[order[keys[order].searchsorted(arrays.folds.span(0, len(arrays)))]]


def _as_text(values: np.ndarray, name: str) -> np.ndarray:
    """Flat bytes or text, as text without spaces around it."""
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", "backslashreplace")
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    if values.itemsize and values.view(np.uint32).max() > sys.maxunicode:
        raise DataError(f"{name} holds damaged text. Copy or save it again.")
    return np.strings.strip(values)


def _values(column: Column) -> Iterator[tuple[int, np.ndarray]]:
    for start, block in column.blocks():
        values = block.reshape(-1).astype(column.dtype, copy=False)
        yield start, _as_text(values, column.name) if values.dtype.kind in "SU" else values


def _distinct(column: Column) -> Results:
    distinct = None
    for _, values in _values(column):
        found = distinct_labels(values[is_present(values)])[0]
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
    yield {"distinct": distinct}


def _numbers(column: Column, classes: Sequence[Any]) -> Results:
    dtype = np.min_scalar_type(len(classes))
    if column.row_shape not in ((), (1,)):
        for start, block in column.blocks():
            if column.row_shape != (len(classes),) or (block > 0).sum(1).max() > 1:
                raise DataError(f"{column.name} must be one-hot over {len(classes):,} classes.")
            missing = start + np.flatnonzero(block.sum(1) != 1)
            yield {"numbers": block.argmax(1).astype(dtype), "missing": missing}
        return
    for start, values in _values(column):
        present, numbers = is_present(values, classes), np.zeros(len(values), dtype)
        if present.any():
            found, places = distinct_labels(values[present])
            try:
                numbers[present] = encode_labels(plain_labels(found), classes)[1][places]
            except DataError as error:
                raise DataError(f"{column.name}: {error} List them all in classes.") from None
        yield {"numbers": numbers, "missing": start + np.flatnonzero(~present)}
