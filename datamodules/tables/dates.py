"""Reads a column of dates, so that the steps of a series can be checked."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.tables import cells

_DIGITS_ALONE = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)$"
_YEAR_FIRST = r"^(\d{4})[/.](\d\d?)[/.](\d\d?)\b"
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b"
_DAYS = ("%y-%m-%d", "%Y-%m-%d", "%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%b %d %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", "T%H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_FORMATS = [*(day + clock for day in _DAYS for clock in _CLOCKS), "%Y-%m"]


def read_times(column: Any) -> np.ndarray:
    """Two numbers for each cell that rise with time, or NaN if it holds no date.

    The first reads 01/02/2024 with the day first, and the second with the month first. Only the
    whole column can tell which is right.
    """
    if not cells.is_number(column.type):
        for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            try:
                times = _microseconds(column.cast(kind, safe=False))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                continue
            return np.column_stack([times, times])
    encoded = cells.as_text(column).fill_null("").dictionary_encode()
    text = pc.replace_substring(pc.utf8_trim_whitespace(encoded.dictionary), ", ", " ")
    if cells.matches(text, rf"{_DIGITS_ALONE}|^\D*$").all():  # A counter only passes through these.
        text = pc.replace_substring_regex(text, _DIGITS_ALONE, r"\1-\2-\3")
    text = pc.replace_substring_regex(text, _YEAR_FIRST, r"\1-\2-\3")
    readings = [
        _parse(pc.replace_substring_regex(text, _YEAR_LAST, order))
        for order in (r"\3-\2-\1", r"\3-\1-\2")
    ]
    return np.column_stack(readings)[encoded.indices.to_numpy()]


def _parse(text: Any) -> np.ndarray:
    """Plain numbers, such as seconds since 1970, stay as they are."""
    times = np.full(len(text), np.nan)
    is_number = cells.matches(text, r"^\d+(\.\d+)?(e\+?\d+)?$")
    times[is_number] = text.filter(is_number).cast(pa.float64()).to_numpy()
    for pattern in _FORMATS:
        if (is_unread := np.isnan(times)).any():
            parsed = pc.strptime(text.filter(is_unread), pattern, "us", error_is_null=True)
            times[is_unread] = _microseconds(parsed)
    return times


def _microseconds(times: Any) -> np.ndarray:
    return times.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
