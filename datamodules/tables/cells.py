"""Reads Arrow columns as numbers, vectors or categories."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.common.missing import MISSING_WORDS
from datamodules.errors import DataError
from datamodules.tables.schema import category_key, category_of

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


class Spellings(NamedTuple):
    """Marks for each cell of a text column.

    Attributes:
        text: The cells without spaces around them or between thousands.
        with_point: It is a number if the decimal mark is a point.
        with_comma: Likewise for a comma.
        ambiguous: It is a different number with each, as "1,234" is.
    """

    text: Any
    missing: np.ndarray
    with_point: np.ndarray
    with_comma: np.ndarray
    ambiguous: np.ndarray

    @classmethod
    def of(cls, cells: Any) -> "Spellings":
        text = pc.utf8_trim_whitespace(as_text(cells).fill_null(""))
        text = pc.replace_substring(text, "−", "-")
        if (is_wide := matches(text, _FULL_WIDTH_NUMBER)).any():
            text = pc.if_else(is_wide, pc.utf8_normalize(text, "NFKC"), text)
        for _ in range(2):  # Neighbouring matches share a digit.
            text = pc.replace_substring_regex(text, _SPACED_THOUSANDS, r"\1\2")
        missing = flags(pc.is_in(pc.utf8_lower(text), pa.array(NO_NUMBER)))
        patterns = (*_PATTERNS.values(), _EITHER_MARK)
        return cls(text, missing, *(matches(text, pattern) for pattern in patterns))

    def evident_mark(self) -> str | None:
        """The decimal mark that more cells need, if any cell needs one."""
        points = np.count_nonzero(self.with_point & ~self.with_comma)
        commas = np.count_nonzero(self.with_comma & ~self.with_point)
        if not points and not commas:
            return None
        return "." if points >= commas else ","


def flags(booleans: Any) -> np.ndarray:
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)


def matches(text: Any, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(text, pattern))


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_number(kind: Any) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def is_vector(kind: Any) -> bool:
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and (is_number(kind.value_type) or pa.types.is_boolean(kind.value_type))


def as_text(cells: Any) -> Any:
    return cells.cast(pa.string())


def whole(column: Any) -> Any:
    """A table's column as one array."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def decimal_marks(
    columns: Mapping[str, Any], given: str | None, usual: str | None
) -> dict[str, str | None]:
    """Each text column's decimal mark: `given`, its own, that of the other columns, or `usual`."""
    spelt = {name: Spellings.of(cells) for name, cells in columns.items() if is_text(cells.type)}
    own = {name: spellings.evident_mark() for name, spellings in spelt.items()}
    evident = set(own.values()) - {None}
    shared = evident.pop() if len(evident) == 1 else None
    marks = {name: given or own.get(name) or shared for name in columns}
    for name, mark in marks.items():
        has_commas = name in spelt and matches(spelt[name].text, r"^[+-]?\d+,\d+$").any()
        if mark is None and not has_commas:
            marks[name] = usual
    return marks


def read_numbers(cells: Any, mark: str | None, where: str) -> tuple[np.ndarray, np.ndarray]:
    """The values as float64, and the rows whose cell holds something else. Those are NaN."""
    if is_number(cells.type) or pa.types.is_boolean(cells.type):
        return _floats(cells), _NO_ROWS
    if mark == "." and is_text(cells.type):
        try:
            return _floats(cells), _NO_ROWS
        except pa.ArrowInvalid:
            pass
    spelt = Spellings.of(cells)
    if mark is None and spelt.ambiguous.any():
        example = spelt.text[int(spelt.ambiguous.argmax())].as_py()
        raise DataError(
            f"{where} holds {example!r}, whose mark could set off decimals or thousands. "
            "Pass decimal='.' or decimal=',' to say which is the decimal mark."
        )
    values, is_read = np.full(len(cells), np.nan), spelt.missing.copy()
    for decimal, group, fits in ((".", ",", spelt.with_point), (",", ".", spelt.with_comma)):
        if mark in (None, decimal):
            plain = pc.replace_substring(spelt.text.filter(fits), group, "")
            values[fits] = _floats(pc.replace_substring(plain, decimal, "."))
            is_read |= fits
    return values, np.flatnonzero(~is_read)


def read_vectors(cells: Any, length: int, where: str) -> np.ndarray:
    """A row of float64 for each cell. A missing vector is all NaN."""
    values, present = np.full((len(cells), length), np.nan), flags(cells.is_valid())
    if not present.any():
        return values
    lengths = pc.list_value_length(cells).drop_null().to_numpy() if is_vector(cells.type) else None
    if lengths is None or (lengths != length).any():
        found = cells.type if lengths is None else f"one of {lengths[lengths != length][0]}"
        raise DataError(
            f"{where} needs vectors of {length} numbers, but holds {found}. "
            "Give them all one length, or name the column in ignore."
        )
    values[present] = _floats(cells.flatten()).reshape(-1, length)
    return values


def read_categories(cells: Any) -> tuple[np.ndarray, list[str]]:
    """Each cell's `category_key`, and the categories that occur."""
    if not pa.types.is_dictionary(cells.type):
        cells = as_text(cells).dictionary_encode()
    categories = [*map(category_of, as_text(cells.dictionary).to_pylist()), ""]
    places = cells.indices.cast(pa.int64()).fill_null(len(categories) - 1).to_numpy()
    keys = np.array([category_key(category) for category in categories], np.int64)
    return keys[places], [categories[at] for at in np.flatnonzero(np.bincount(places))]


def _floats(cells: Any) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
