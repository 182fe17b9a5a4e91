"""Reads the columns that say whether a reply is good: labels, marks and preference pairs."""

import re

from datamodules.common.names import column_key
from datamodules.text.chat.formats.chat import (
    MARKED_BAD,
    BadChat,
)
from datamodules.text.chat.formats.reading import LOSS_MARKS
from datamodules.text.chat.formats.row import Row
from datamodules.text.chat.formats.values import (
    as_switch,
    show_row,
)

# As a label, each of these may be a verdict on the reply, or a class that the reply is to name.
_DOUBTFUL_LABELS = frozenset(("0", "0.0", "-1", "-1.0", "no", "bad", "rejected", "undesirable"))
# The marks of a message may also be on a whole row, where `loss` could be a measurement.
_ROW_MARKS = frozenset(LOSS_MARKS) - {"loss"}


def drop_if_labelled_bad(row: Row) -> None:
    """Unpaired preference data has bad replies as well as good, with a label of false."""
    for column in row.filled("label"):
        word = str(row.cells[column]).strip().lower()
        if word in ("true", "false") or "label" in row.chosen or column_key(column) != "label":
            value = row.cells.pop(column)
            if word in _DOUBTFUL_LABELS or word == "false":
                raise BadChat(f"its {column} is {value!r}", MARKED_BAD)
            if as_switch(value) is None and word not in ("good", "chosen", "desirable"):
                raise BadChat(f"its {column} is {show_row(value)}, not true or false")
        elif word in _DOUBTFUL_LABELS:
            raise row.reading.error(
                f"{row.cells[column]!r} in the column {column!r}, which could mark a bad reply or "
                f"be a class. Pass columns={{'label': {column!r}}} to leave such rows out, or "
                f"ignore=[{column!r}] to train on all."
            )


def refuse_pairs(row: Row) -> None:
    for rejected in row.filled("rejected"):
        better = (name for name in row.cells if re.search("chosen|^preferred", name.lower()))
        chosen = "chosen" if "chosen" in row.cells else next(better, "chosen")
        raise row.reading.error(
            f"a preference pair: the column {rejected!r} holds a worse reply. Pairs are for "
            "PreferenceDataModule. To fine-tune on the chosen replies alone, pass "
            f"columns={{'completion': {chosen!r}}}."
        )


def drop_if_marked(row: Row) -> None:
    for column, value in row.cells.items():
        if column.lower() in _ROW_MARKS and as_switch(value) is False:
            raise BadChat(f"its {column} is {value!r}", MARKED_BAD)
