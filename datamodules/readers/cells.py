"""Reads Arrow columns as numbers and as times. Each column is judged by its own cells alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.common.missing import MISSING_WORDS
from datamodules.common.names import COLUMNS, column_key
from datamodules.errors import DataError

# Among numbers these mean "no value" too. In a text column they may be real values.
NO_NUMBER = sorted(MISSING_WORDS | {"na", "none", "-", "--", "–", "—", "?", "."})

_SPACED_THOUSANDS = r"(\d)[ '’\x{a0}\x{202f}\x{2009}](\d{3})"
_NUMBER = (
    r"(?i)^[+-]?(((\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)({mark}\d*)?|{mark}\d+)(e[+-]?\d+)?"
    r"|inf|infinity)$"
)
_PATTERNS = {".": _NUMBER.format(mark=r"\.", group=","), ",": _NUMBER.format(mark=",", group=r"\.")}
_EITHER_MARK = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_FULL_WIDTH_NUMBER = r"^[-－＋.,．，]*[０-９][０-９.,．，]*$"
_NO_ROWS = np.empty(0, np.int64)

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_OR_CLOCK = (
    r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d{4}-(\d\d|q\d)$|\d\d?:\d\d"
    rf"|\d\d?[-. ]+{_MONTH}[-., ]+\d\d|{_MONTH}[-. ]+\d\d)"
)
_DIGITS_ALONE = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)$"
_YEAR_FIRST = r"^(\d{4})[/.](\d\d?)[/.](\d\d?)\b"
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b"
_DAYS = ("%y-%m-%d", "%Y-%m-%d", "%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%b %d %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", "T%H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_DATE_FORMATS = [*(day + clock for day in _DAYS for clock in _CLOCKS), "%Y-%m"]
_CLOCK = (
    r"(?i)^\s*(?P<h>\d\d?)(?:[:.](?P<m>\d\d)(?:[:.](?P<s>\d\d(?:\.\d+)?))?)? ?(?P<half>[ap]m)?\s*$"
)
_MICROSECONDS = {"day": 86_400e6, "hour": 3_600e6, "minute": 60e6, "second": 1e6}


def to_numbers(column: Any, where: str) -> np.ndarray:
    """The cells as float64, with NaN where one is missing. Any other text is an error.

    Args:
        column: An Arrow array of numbers, booleans or text.
        where: What messages call it, such as "Column 'age' of labels.csv".
    """
    column = whole(column)
    if pa.types.is_nested(column.type) or pa.types.is_temporal(column.type):
        raise DataError(f"{where} holds {column.type}, where one number for each row belongs.")
    values, others = read_numbers(column, decimal_mark(column, "."), where)
    if len(others):
        text = column[int(others[0])].as_py()
        raise DataError(f"{where} holds {text!r:.60} in row {others[0] + 1}, which is no number.")
    return values


class Spellings(NamedTuple):
    """Marks for each cell of a text column.

    Attributes:
        text: The cells without spaces around them or between thousands.
        with_point: It is a number if the decimal mark is a point.
        with_comma: Likewise for a comma.
    """

    text: Any
    missing: np.ndarray
    with_point: np.ndarray
    with_comma: np.ndarray

    @classmethod
    def of(cls, column: Any) -> "Spellings":
        text = pc.utf8_trim_whitespace(as_text(column).fill_null(""))
        text = pc.replace_substring(text, "−", "-")
        if (is_wide := matches(text, _FULL_WIDTH_NUMBER)).any():
            text = pc.if_else(is_wide, pc.utf8_normalize(text, "NFKC"), text)
        for _ in range(2):  # Neighbouring matches share a digit.
            text = pc.replace_substring_regex(text, _SPACED_THOUSANDS, r"\1\2")
        return cls(text, is_missing(text), *(matches(text, one) for one in _PATTERNS.values()))

    @property
    def is_number(self) -> np.ndarray:
        return self.with_point | self.with_comma

    def evident_mark(self) -> str | None:
        """The decimal mark that more cells need, if any cell needs one."""
        points = np.count_nonzero(self.with_point & ~self.with_comma)
        commas = np.count_nonzero(self.with_comma & ~self.with_point)
        if not points and not commas:
            return None
        return "." if points >= commas else ","


def decimal_mark(column: Any, usual: str | None) -> str | None:
    """The mark that the cells need, or else `usual`. A comma, as in "1,250", leaves it open."""
    if is_number(column.type) or (usual and plain_floats(column) is not None):
        return "."
    if not matches(as_text(column), "[.,．，]").any():
        return "."
    spelt = Spellings.of(column)
    has_commas = matches(spelt.text.filter(spelt.is_number), ",").any()
    return spelt.evident_mark() or (None if has_commas else usual)


def read_numbers(column: Any, mark: str | None, where: str) -> tuple[np.ndarray, np.ndarray]:
    """The values as float64, and the rows whose cell holds something else. Those are NaN."""
    is_typed = is_number(column.type) or pa.types.is_boolean(column.type)
    if (is_typed or mark == ".") and (values := plain_floats(column)) is not None:
        return values, _NO_ROWS
    spelt = Spellings.of(column)
    mark = mark or spelt.evident_mark()
    if mark is None and (is_ambiguous := matches(spelt.text, _EITHER_MARK)).any():
        raise DataError(
            f"{where} holds {spelt.text[int(is_ambiguous.argmax())].as_py()!r}, whose mark could "
            "set off decimals or thousands. Write it plainly or, for a table of features, give the "
            "decimal mark as decimal='.' or decimal=','."
        )
    mark, group, fits = (
        (",", ".", spelt.with_comma) if mark == "," else (".", ",", spelt.with_point)
    )
    values = np.full(len(column), np.nan)
    ungrouped = pc.replace_substring(spelt.text.filter(fits), group, "")
    values[fits] = floats(pc.replace_substring(ungrouped, mark, "."))
    return values, np.flatnonzero(~(fits | spelt.missing))


def plain_floats(column: Any) -> np.ndarray | None:
    """The values, if Arrow takes all of the cells for numbers as they are."""
    try:
        return floats(column)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def read_times(columns: Mapping[str, Any]) -> np.ndarray:
    """Two numbers for each row that rise with time, or NaN if it has no date.

    The first reads 01/02/2024 with the day first, and the second with the month first. Only the
    whole series can tell which is right.

    Args:
        columns: By name, one column of dates; or dates and the time of day; or whole numbers for
            the year, the month, the day and so on.
    """
    first, *others = columns.values()
    if not others:
        return _dates(first)
    times = _from_parts(columns)
    if times is not None:
        return np.column_stack([times, times])
    return _dates(first) + _time_of_day(others[0])[:, None]


def _from_parts(columns: Mapping[str, Any]) -> np.ndarray | None:
    """Columns without the names of parts count from the year down."""
    units = [column_key(name) for name in columns]
    if not set(units) <= set(COLUMNS["time parts"]):
        units = list(COLUMNS["time parts"])
    parts = {
        unit: read_numbers(column, ".", unit)[0]
        for unit, column in zip(units, columns.values(), strict=False)
        if not pa.types.is_temporal(column.type)
    }
    if len(parts) < len(columns) or any(np.isnan(part).all() for part in parts.values()):
        return None
    months = 12 * (parts.pop("year", 1970) - 1970) + parts.pop("month", np.ones(1)) - 1
    starts = np.nan_to_num(months).astype(np.int64).astype("datetime64[M]").astype("datetime64[us]")
    times = np.where(np.isnan(months), np.nan, starts.astype(np.float64))
    return times + sum(part * _MICROSECONDS[unit] for unit, part in parts.items())


def is_time_of_day(column: Any) -> bool:
    return bool(matches(as_text(column), _CLOCK).all())


def _time_of_day(column: Any) -> np.ndarray:
    found = pc.extract_regex(as_text(column), _CLOCK)
    hours, minutes, seconds = (
        floats(pc.utf8_lpad(pc.struct_field(found, name), 1, "0")) for name in "hms"
    )
    half = pc.struct_field(found, "half")
    hours = np.where(matches(half, "."), hours % 12 + 12 * matches(half, "(?i)p"), hours)
    return (3600 * hours + 60 * minutes + seconds) * 1e6


def _dates(column: Any) -> np.ndarray:
    if not is_number(column.type):
        for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            try:
                times = floats(column.cast(kind, safe=False).cast(pa.int64()))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                continue
            return np.column_stack([times, times])
    encoded = as_text(column).fill_null("").dictionary_encode()
    text = pc.replace_substring(pc.utf8_trim_whitespace(encoded.dictionary), ", ", " ")
    if matches(text, rf"{_DIGITS_ALONE}|^\D*$").all():  # A counter only passes through these.
        text = pc.replace_substring_regex(text, _DIGITS_ALONE, r"\1-\2-\3")
    text = pc.replace_substring_regex(text, _YEAR_FIRST, r"\1-\2-\3")
    readings = [
        _parse_dates(pc.replace_substring_regex(text, _YEAR_LAST, order))
        for order in (r"\3-\2-\1", r"\3-\1-\2")
    ]
    return np.column_stack(readings)[encoded.indices.to_numpy()]


def _parse_dates(text: Any) -> np.ndarray:
    """Plain numbers, such as seconds since 1970, stay as they are."""
    times = np.full(len(text), np.nan)
    is_plain = matches(text, r"^-?\d+(\.\d+)?(e[+-]?\d+)?$")
    times[is_plain] = floats(text.filter(is_plain))
    for pattern in _DATE_FORMATS:
        if (is_unread := np.isnan(times)).any():
            parsed = pc.strptime(text.filter(is_unread), pattern, "us", error_is_null=True)
            times[is_unread] = floats(parsed.cast(pa.int64()))
    return times


def whole(column: Any) -> Any:
    """A table's column as one array."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def flags(booleans: Any) -> np.ndarray:
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)


def floats(column: Any) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def as_text(column: Any) -> Any:
    return column.cast(pa.string())


def matches(text: Any, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(text, pattern))


def is_missing(trimmed_text: Any) -> np.ndarray:
    """Marks the cells that stand for no value, if the column holds numbers."""
    return flags(pc.is_in(pc.utf8_lower(trimmed_text), pa.array(NO_NUMBER)))


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_number(kind: Any) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def is_vector(kind: Any) -> bool:
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and (is_number(kind.value_type) or pa.types.is_boolean(kind.value_type))
