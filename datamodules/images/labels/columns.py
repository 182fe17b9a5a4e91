"""Reads labels from a table's columns: a class, several classes, soft labels or values.

Classes become rows of the column "label", one for each class of an image. Numbers become the
columns that `value_columns` names.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.common.missing import NO, YES, cell_text
from datamodules.common.names import COLUMNS, find_column, find_columns, require_column
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.samples.listing import Annotations
from datamodules.images.samples.reading import MissingTarget, Selected
from datamodules.images.samples.user_tables import saved_list, without_ids
from datamodules.readers.cells import to_numbers
from datamodules.readers.table import distinct_cells

_IF_CLASSES = 'If the labels really are classes, pass task="classification".'
_OTHER_TASKS = {
    "DetectionDataModule": ("xmin", "x1", *COLUMNS["box"], *COLUMNS["objects"]),
    "SegmentationDataModule": (*COLUMNS["mask"], *COLUMNS["run lengths"]),
}
_DECIMAL = re.compile(r"[+-]?\d*[.,]\d+([eE][+-]?\d+)?")
_SHARE = re.compile(r"[01]|0?\.\d+")
_MOST_NUMBERED_CLASSES = 20


@dataclass(frozen=True)
class LabelOptions:
    """The arguments of `ImageFolderDataModule` that say how labels are read."""

    columns: Sequence[str]
    separator: str | None
    pattern: str | None
    task: str | None
    classes: Sequence[str]

    @property
    def confirms_classes(self) -> bool:
        return self.task == "classification" or bool(self.classes)


def select_labels(table: Annotations, columns: list[str], options: LabelOptions) -> Selected:
    if not (options.confirms_classes or options.task):
        _refuse_other_tasks(table, columns, is_named=bool(options.columns))
    names = _label_columns(table, columns, options)
    if not names and table.rows.num_columns == 1 and not table.is_root:
        raise MissingTarget(
            f"{table.name} has no column of labels. Add one, after a comma or a tab."
        )
    if not names:
        return Selected(pa.table({}), ())
    if not options.columns:
        table.ledger.note_choice("Labels", f"{some(names, 20)} of {table.name}", "label_column=")
    cells = {name: table.rows[name] for name in names}
    if options.task == "regression":
        return select_values(cells, table.name)
    if len(names) > 1:
        return _class_columns(cells, options, table.name)
    return _class_column(table, names[0], options)


def _refuse_other_tasks(table: Annotations, columns: list[str], is_named: bool) -> None:
    if table.paired is not None:
        raise MissingTarget(
            f"{table.name} has masks, which need SegmentationDataModule. {_IF_CLASSES}"
        )
    for data_module, names in _OTHER_TASKS.items():
        if not is_named and (column := find_column(columns, names)):
            raise MissingTarget(
                f"Column {column!r} of {table.name} is for {data_module}. {_IF_CLASSES}"
            )


def _label_columns(table: Annotations, columns: list[str], options: LabelOptions) -> list[str]:
    """Those that the user named, or the one with a conventional name, or all of a label file's."""
    if options.columns:
        try:
            return [require_column(columns, n, "label_column", table.name) for n in options.columns]
        except DataError as error:
            raise MissingTarget(str(error)) from None
    named = find_columns(columns, COLUMNS["label"])
    for other in named[1:]:
        if not have_same_groups(table.rows[named[0]], table.rows[other]):
            raise MissingTarget(
                f"In {table.name}, {named[0]!r} or {other!r} could hold the labels, and they "
                "disagree. Pass label_column= to say which."
            )
    declared = [name for name in columns if _declared_classes(table, name)]
    others = without_ids(columns)
    if named or len(declared) == 1 or not others:
        return (named or declared)[:1]
    if caption := find_column(others, COLUMNS["caption"]):
        raise MissingTarget(
            f"Column {caption!r} of {table.name} is for ImageCaptionDataModule. Name a column of "
            "classes with label_column=, or pass labels=False for the images alone."
        )
    if table.is_root or (len(others) > 1 and options.task == "regression"):
        raise MissingTarget(_which_column(table.name, others))
    return others


def _which_column(where: str, columns: Sequence[str]) -> str:
    return (
        f"Which of the columns {some(columns, 20)} of {where} holds the labels? Name it with "
        "label_column=, which also takes a list, or pass labels=False for the images alone."
    )


def have_same_groups(one: Any, other: Any) -> bool:
    """Whether two columns are two spellings of the same classes, as names and numbers are."""
    first, second = (distinct_cells(column)[1].astype(np.int64) for column in (one, other))
    counts = {len(np.unique(cells)) for cells in (first, second, (first << 32) + second)}
    return len(counts) == 1


def _declared_classes(table: Annotations, name: str) -> list[str] | None:
    """Those of a `ClassLabel`, or of an ordered categorical column."""
    column = table.rows[name]
    if pa.types.is_list(column.type):
        column = pc.list_flatten(column)
    if pa.types.is_dictionary(column.type) and column.type.ordered:
        return list(map(str, column.combine_chunks().dictionary.to_pylist()))
    return table.details.get("class_names", {}).get(name)


def _class_column(table: Annotations, name: str, options: LabelOptions) -> Selected:
    column, declared = table.rows[name].combine_chunks(), _declared_classes(table, name)
    where = f"Column {name!r} of {table.name}"
    if pa.types.is_nested(column.type):
        return _several_classes(name, _lists_in(column, declared, where), declared, where)
    texts, indices = distinct_cells(column, str if declared else cell_text)
    separator = options.separator
    if separator or (separator is None and any(saved_list(text) is not None for text in texts)):
        lists = [_labels_in(text, separator) for text in texts]
        return _several_classes(name, [lists[index] for index in indices], None, where)
    if not declared:
        _refuse_doubtful_classes(name, set(texts) - {""}, options, where)
    rows = label_rows([text or None for text in texts], indices)
    return Selected(rows, [name], details={"classes": declared})


def label_rows(names: Sequence[str | None], indices: np.ndarray) -> pa.Table:
    return pa.table({"label": pa.array(names, pa.string()).dictionary_encode().take(indices)})


def _refuse_doubtful_classes(name: str, texts: set[str], options: LabelOptions, where: str) -> None:
    for mark in "|;, " if options.separator is None else ():
        for text in sorted(text for text in texts if mark in text):
            parts = set(_split(text, mark))
            is_list = mark == "|" or find_column([name], ["tags"]) or parts <= texts
            if len(parts) > 1 and (is_list or (mark != "," and all(map(str.isdigit, parts)))):
                raise MissingTarget(
                    f"{where} holds {text!r:.60}, which may be one class or several. Pass "
                    f"label_separator={mark!r} for several, or label_separator='' for one."
                )
    if options.confirms_classes:
        return
    decimals = sorted(filter(_DECIMAL.fullmatch, texts))
    are_many_numbers = len(texts) > _MOST_NUMBERED_CLASSES and all(map(str.isdecimal, texts))
    if decimals or (are_many_numbers and not texts & {"0", "1"}):
        raise MissingTarget(
            f"{where} holds numbers such as {(decimals or sorted(texts))[0]}. To predict them as "
            f'values, pass task="regression". {_IF_CLASSES}'
        )


def _split(text: str, separator: str) -> list[str]:
    return [part for part in map(cell_text, text.split(separator)) if part]


def _labels_in(text: str, separator: str | None) -> list[str] | None:
    if separator:
        return _split(text, separator)
    if (items := saved_list(text)) is None:
        return [text] if text else None
    return list(map(cell_text, items))


def _lists_in(column: pa.Array, declared: list[str] | None, where: str) -> list[list[str] | None]:
    if not hasattr(column.type, "value_type") or pa.types.is_nested(column.type.value_type):
        raise MissingTarget(
            f"{where} holds objects or lists of lists. Labels are names or numbers: name another "
            "column with label_column=."
        )
    names: dict[Any, str] = dict(enumerate(declared or ()))
    return [
        None if cell is None else [names.get(one) or cell_text(one) for one in cell]
        for cell in column.to_pylist()
    ]


def _several_classes(
    name: str, cells: list[list[str] | None], classes: list[str] | None, where: str
) -> Selected:
    """A cell of None gives a row without a label, and an empty list gives no row."""
    filled = list(filter(None, cells))
    vectors = [cell for cell in filled if len(cell) > 1 and all(map(_SHARE.fullmatch, cell))]
    # Among other cells, [0, 1] is a list of two classes.
    if vectors and (len(vectors) == len(filled) or any(sorted(v) != ["0", "1"] for v in vectors)):
        raise MissingTarget(
            f"{where} holds vectors of 0 and 1 or of probabilities, such as {vectors[0]!r:.60}. "
            "Give each class a column of its own, or list the classes of each image."
        )
    lists = pa.array([[None] if cell is None else cell for cell in cells], pa.list_(pa.string()))
    rows = pa.table({"label": lists.flatten().dictionary_encode()})
    parents = np.asarray(pc.list_parent_indices(lists))
    return Selected(rows, [name], parents, {"classes": classes, "multi_label": True})


def _class_columns(cells: dict[str, Any], options: LabelOptions, where: str) -> Selected:
    """A column for each class, of 0 and 1 or, for soft labels, of probabilities."""
    columns = {name: distinct_cells(column) for name, column in cells.items()}
    every = {text.lower() for texts, _ in columns.values() for text in texts}
    allowed = YES | NO | (set() if "0" in every else {"-1"})  # Beside 0, -1 means "uncertain".
    for name, (texts, _) in columns.items():
        if strays := [text for text in texts if text.lower() not in allowed]:
            if options.confirms_classes and all(map(_DECIMAL.fullmatch, strays)):
                return select_values(cells, where, are_classes=True)
            raise MissingTarget(
                f"Column {name!r} of {where} holds {strays[0]!r:.40}, so it is no column of 0 and "
                f"1. {_which_column(where, list(cells))} For probabilities of classes, pass "
                'task="classification".'
            )

    def marks(wanted: Any) -> np.ndarray:
        by_column = (np.array([wanted(text) for text in own])[at] for own, at in columns.values())
        return np.column_stack(list(by_column))

    is_marked, is_blank = marks(lambda text: text.lower() in YES), marks(lambda text: not text)
    # Where a blank is the usual way to say "no", a blank row has none of the classes.
    blank_means_no = is_blank[is_marked.any(1)].any()
    is_unlabelled = is_blank.all(1) & ~blank_means_no
    parents, classes = np.nonzero(np.column_stack([is_marked, is_unlabelled]))
    is_one_hot = bool((is_marked.sum(1) + is_unlabelled == 1).all())
    details = {"classes": list(cells), "multi_label": not is_one_hot}
    return Selected(label_rows([*cells, None], classes), list(cells), parents, details)


def select_values(cells: dict[str, Any], where: str, are_classes: bool = False) -> Selected:
    """A column of lists counts as one column for each place in them."""
    columns = {}
    for name, column in cells.items():
        place = f"Column {name!r} of {where}"
        if not hasattr(column.type, "value_type") or pa.types.is_dictionary(column.type):
            columns[name] = to_numbers(column, place)
            continue
        lists = [cell or None for cell in column.to_pylist()]
        widths = sorted({len(cell) for cell in lists if cell})
        if len(widths) > 1:
            raise DataError(f"{place} has lists of {widths[0]} and of {widths[1]} numbers.")
        for at in range(widths[0] if widths else 0):
            columns[f"{name}[{at}]"] = to_numbers(pa.array([c and c[at] for c in lists]), place)
    rows = pa.table(list(columns.values()), value_columns(list(columns)))
    return Selected(rows, list(cells), None, {"values": list(columns), "are_classes": are_classes})


def value_columns(names: Sequence[str]) -> list[str]:
    """The files of two splits may list the columns in different orders, or name a lone one anew."""
    return ["value"] if len(names) == 1 else [f"value {name}" for name in names]
