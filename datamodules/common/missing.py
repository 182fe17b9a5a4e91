"""What counts as a missing label, and the one spelling of a label that was typed."""

import re
import unicodedata
from collections.abc import Collection
from typing import Any

import numpy as np

# What pandas, databases and spreadsheets write into a cell that has no value.
MISSING_WORDS = frozenset(("", "nan", "null", "n/a", "<na>", "#n/a", "#div/0!", "#ref!", "#value!"))
YES = frozenset(("1", "1,0", "true", "yes", "y", "t"))
NO = frozenset(("0", "0,0", "false", "no", "n", "f", ""))


def cell_text(value: Any) -> str:
    """A cell as text, where 3, 3.0 and " 3" are all "3", and a missing value is ""."""
    text = "" if value is None else unicodedata.normalize("NFC", str(value)).strip()
    if text.lower() in MISSING_WORDS:
        return ""
    if text.isascii() and (text.isdigit() or not text[-1].isdigit()):
        return text
    number = unicodedata.normalize("NFKC", text)
    if re.fullmatch(r"-?\d{1,15}(\.\d+)?([eE][+-]\d\d?)?", number) and float(number).is_integer():
        return number if number.isdigit() else str(int(float(number)))  # "007" keeps its zeros.
    return text


def is_present(labels: np.ndarray, classes: Collection[Any] = ()) -> np.ndarray:
    """Marks the labels that have a value.

    Args:
        labels: Numbers, text or objects.
        classes: Names that the user gave as classes. They count even if they read like "nan".
    """
    if labels.dtype.kind == "U":
        distinct = np.unique(labels).tolist()
        absent = [text for text in distinct if text.lower() in MISSING_WORDS]
        return ~np.isin(labels, [text for text in absent if text not in classes])
    if labels.dtype.kind == "O":
        # Among objects a gap is None or NaN, so any text is meant as text.
        return np.array([isinstance(one, str) or bool(cell_text(one)) for one in labels], bool)
    return np.isfinite(labels)
