"""Reads columns of labels and groups, a block at a time, and caches what it finds."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.derived import Results, derive, derive_json
from datamodules.arrays.shard import Shard
from datamodules.arrays.split_arrays import SplitArrays
from datamodules.cache import Cache, digest
from datamodules.common.limits import MAX_ARRAY_CLASSES
from datamodules.common.missing import is_present
from datamodules.errors import DataError
from datamodules.loading.hashing import hash_names
from datamodules.preparing.copies import NO_GROUP
from datamodules.preparing.split_columns import fold_numbers
from datamodules.tables.schema import category_key, category_of
from datamodules.targets.classes import distinct_labels, encode_labels, plain_labels, without_gaps
from datamodules.targets.forms import LabelForm, Task, form_of_rows

NAME_THE_TASK = "Pass task='regression' to predict them as values, or else task='classification'."
_MANY_CLASSES, _ROWS_OF_A_CLASS = 20, 10
_FORM_SENTENCES = {
    "one-hot": "One-hot rows arrive as class numbers.",
    "multi-label": "A sample can have several classes: labels are rows of zeros and ones.",
    "soft": "Labels are rows of class probabilities.",
    "ids": "Labels arrive as they are.",
}


def label_form(
    arrays: SplitArrays, task: Task | None, classes: list[Any] | None, is_series: bool, cache: Cache
) -> LabelForm | None:
    """What the labels hold, given the user's `task` and `classes`, if any."""
    if (column := arrays.labels) is None:
        return None
    kind = column.dtype.kind if arrays.text_labels is None else "U"
    single = column.row_shape in ((), (1,))
    if kind not in ("biufUS" if single and task != "regression" else "biuf"):
        raise DataError(
            f"The labels in {column.name} are {'text' if kind in 'US' else column.dtype}, in rows "
            f"of shape {column.row_shape}. Labels are numbers or, for classification, one text for "
            "each sample. Check labels, task and column_types."
        )
    is_whole = kind != "f" or (arrays.has_whole_labels and not column.row_shape)
    is_open = task is None and not classes
    if task == "regression" or (is_open and (not is_whole or (is_series and kind in "iuf"))):
        return LabelForm("values").named(classes)
    if arrays.text_labels is not None:
        return LabelForm("classes", classes or arrays.text_labels)
    if single:
        found = without_gaps(labels_in(arrays, [], cache))
        if is_open:
            _refuse_quantities(found, column)
        return LabelForm("classes", classes or found)
    if len(column.row_shape) > 1:
        return LabelForm("ids").named(classes)
    blocks = (rows for _, rows in column.blocks())
    form = derive_json(cache, "array-labels", [column], {}, partial(form_of_rows, blocks))
    return LabelForm(form, [] if form == "ids" else list(range(column.row_shape[0]))).named(classes)


def describe_task(form: LabelForm, arrays: SplitArrays, was_asked: bool) -> str:
    """What the labels were taken for, and how to say otherwise."""
    said = f"task={form.task}."
    if not was_asked and arrays.labels and arrays.text_labels is None:
        other = "classification" if form.task == "regression" else "regression"
        said = f"task={form.task}, by the labels' type (set task={other!r} to change it)."
    moved = next((at for at, label in enumerate(form.classes) if label != at), None)
    if form.form == "classes" and moved is not None:
        label = form.classes[moved]
        return f"{said} Labels are numbered as in `classes`, so {label!r} arrives as {moved}."
    return f"{said} {_FORM_SENTENCES.get(form.form, '')}".strip()


def labels_in(arrays: SplitArrays, classes: Sequence[Any], cache: Cache) -> list[Any]:
    """The distinct labels in order. A table spells the class True as "true", and 7 as "7"."""
    column = arrays.labels
    if column is None or column.row_shape not in ((), (1,)):
        return []
    if (labels := arrays.text_labels) is None:
        found = derive(cache, "array-distinct-labels", [column], {}, partial(_distinct, column))
        labels = plain_labels(found["distinct"].checked())
    by_spelling = {category_of(one): one for one in classes}
    return [by_spelling.get(category_of(one), one) for one in labels] if classes else labels


def _refuse_quantities(classes: list[Any], labels: Column) -> None:
    """Many whole numbers that lie far apart, with few rows each, are prices or the like."""
    count = len(classes)
    if count < _MANY_CLASSES or isinstance(classes[0], str):
        return
    if classes[-1] - classes[0] > 2 * count and len(labels) < _ROWS_OF_A_CLASS * count:
        raise DataError(
            f"The labels in {labels.name} are {count:,} different numbers from {classes[0]:,} to "
            f"{classes[-1]:,}. {NAME_THE_TASK}"
        )


def number_labels(
    arrays: SplitArrays, classes: list[Any], cache: Cache
) -> tuple[Shard, np.ndarray]:
    """Each row's class number in the smallest type, and the rows that have no label."""
    column: Any = arrays.labels
    if arrays.table and arrays.text_labels is not None:
        spellings = list(map(category_of, classes))
        for label in sorted(set(arrays.table.found["labels"]) - set(spellings)):
            raise DataError(
                f"{column.name} has the label {label!r}, which is not among the classes "
                f"{classes[:_MANY_CLASSES]}. List them all in classes, or spell them alike."
            )
        classes = list(map(category_key, spellings))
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
        if values.dtype.kind == "f" and (np.abs(values[np.isfinite(values)]) >= 2**53).any():
            raise DataError(
                f"{column.name} holds numbers with too many digits to tell them apart. Give them "
                "as text or, in a table, give them the type 'category' in column_types."
            )
        yield start, _as_text(values, column.name) if values.dtype.kind in "SU" else values


def _distinct(column: Column) -> Results:
    distinct = None
    for _, values in _values(column):
        found = distinct_labels(values[is_present(values)])[0]
        distinct = found if distinct is None else np.union1d(distinct, found)
        if len(distinct) > MAX_ARRAY_CLASSES:
            raise DataError(
                f"{column.name} has over {MAX_ARRAY_CLASSES:,} different labels. "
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
