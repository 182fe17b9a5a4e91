"""From the columns of a label file or data set to labels, with every other column accounted for."""

import re

from datamodules.errors import DataError
from datamodules.images.listing import other_columns
from datamodules.images.listing.options import LabelOptions
from datamodules.preparing.report import Report
from datamodules.sources.tables import column_key
from datamodules.targets.label_columns import (
    NO,
    YES,
    Columns,
    choose_label_columns,
    possible_label_columns,
)
from datamodules.targets.missing import cell_text

# Columns that keep rows from training, with the marks that leave every row in.
_ROW_MARKS = {
    re.compile(r"(is)?(exclude|ignore|skip|discard|drop|reject|delete|remove)(d|ed|ped)?"): NO,
    re.compile(r"(donot|dont|no)(use|train)"): NO,
    re.compile(r"(is)?(use|keep|include|usable)d?"): YES | {""},
    re.compile(r"(sample|loss)weights?"): YES | {""},
}
_GROUP_NAME = re.compile(r"(patient|subject|person|case|study|lesion|slide|video|group)(id)?")


def pick_label_columns(columns: Columns, options: LabelOptions, where: str) -> list[str]:
    """The column or columns of classes. Raises if the table is made for another task."""
    possible = possible_label_columns(columns)
    if options.label_column is not None:
        possible = choose_label_columns(columns, options.label_column, where)
    if not options.confirms_classes and options.label_separator is None:
        other_columns.refuse_other_targets(columns, possible, where)
    return choose_label_columns(columns, options.label_column, where)


def may_mark_rows(name: str) -> bool:
    return any(pattern.fullmatch(column_key(name)) for pattern in _ROW_MARKS)


def account_for_columns(unused: Columns, options: LabelOptions, report: Report, where: str) -> None:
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
        may_be_groups = options.group_by is None and _GROUP_NAME.fullmatch(key)
        if may_be_groups and 1 < len(set(map(cell_text, cells))) < len(cells):
            report.note(
                f"Images that share a {name!r} may land on both sides of a split that is made "
                f"here. Pass group_by={name!r} to keep them together."
            )
    report.ledger.close(unused, "column", where)
