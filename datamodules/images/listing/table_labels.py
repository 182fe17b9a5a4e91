"""From the columns of a label file or data set to labels, with every other column accounted for."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from datamodules.common.missing import cell_text
from datamodules.common.names import column_key, require_column
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.listing import other_columns
from datamodules.images.listing.options import LabelOptions
from datamodules.preparing.report import Report
from datamodules.targets.label_columns import (
    NO,
    YES,
    Columns,
    choose_label_columns,
    possible_label_columns,
)
from datamodules.targets.values import Values, are_soft_labels, holds_numbers, read_values

# Columns that keep rows from training, with the marks that leave every row in.
_ROW_MARKS = {
    re.compile(r"(is)?(exclude|ignore|skip|discard|drop|reject|delete|remove)(d|ed|ped)?"): NO,
    re.compile(r"(donot|dont|no)(use|train)"): NO,
    re.compile(r"(is)?(use|keep|include|usable)d?"): YES | {""},
    re.compile(r"(sample|loss)weights?"): YES | {""},
}


def pick_label_columns(columns: Columns, options: LabelOptions, where: str) -> list[str]:
    """The column or columns of labels. Raises if the table is made for another task."""
    if options.regresses and options.label_column is None:
        return [_column_of_values(columns, where)]
    if options.regresses:
        return choose_label_columns(columns, options.label_column, where)
    possible = possible_label_columns(columns)
    if options.label_column is not None:
        possible = choose_label_columns(columns, options.label_column, where)
    if options.confirms_classes and are_soft_labels({name: columns[name] for name in possible}):
        return possible
    if not options.confirms_classes and options.label_separator is None:
        other_columns.refuse_other_targets(columns, possible, where)
    return choose_label_columns(columns, options.label_column, where)


def _column_of_values(columns: Columns, where: str) -> str:
    possible = possible_label_columns(columns)
    numeric = [name for name in possible if holds_numbers(columns[name])] or possible
    if len(numeric) != 1:
        raise DataError(
            f"It is unclear which column of {where} holds the values to predict: {numeric[:20]}. "
            "Name it with label_column=, or give a list of several."
        )
    return numeric[0]


def numeric_labels(
    chosen: Columns, items: Sequence[str], options: LabelOptions, report: Report, where: str
) -> Values | None:
    """The label columns as numbers, if they are values to regress on or soft labels."""
    if not options.regresses and not (options.confirms_classes and are_soft_labels(chosen)):
        return None
    values = replace(read_values(chosen, items, where), are_classes=not options.regresses)
    description = f"the numbers in {some(chosen, 20)} of {where}"
    if np.isnan(values.table).all():
        raise DataError(f"{some(chosen, 20)} of {where} holds no number. See label_column.")
    report.ledger.note_choice("the labels", description, "label_column=")
    return values


def further_columns(columns: Columns, options: LabelOptions, where: str) -> dict[str, str]:
    """The table's own spelling of each column that `extras` or `fold_column` names."""
    named = options.further_columns.items()
    return {name: require_column(columns, name, argument, where) for name, argument in named}


def may_mark_rows(name: str) -> bool:
    return any(pattern.fullmatch(column_key(name)) for pattern in _ROW_MARKS)


def account_for_columns(unused: Columns, report: Report, where: str) -> None:
    """Names the unused columns in the summary, and refuses those that keep rows from training."""
    for name, cells in unused.items():
        key = column_key(name)
        for pattern, harmless in _ROW_MARKS.items():
            if pattern.fullmatch(key) and {cell_text(cell).lower() for cell in cells} - harmless:
                raise DataError(
                    f"The column {name!r} of {where} seems to say how much of a row to train on, "
                    "but all rows would count alike. Remove the rows that are not to be used, and "
                    f"pass ignore=[{name!r}]."
                )
    report.ledger.close(unused, "column", where)
