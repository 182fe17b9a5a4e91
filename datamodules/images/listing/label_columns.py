"""Finds the labels among a table's columns: one class a row, one-hot columns, or several tags."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from datamodules.errors import DataError
from datamodules.images.listing.label_file import Columns
from datamodules.sources.tables import column_key

Label = str | tuple[str, ...] | None  # A class, the sorted tags of a multi-label row, or nothing.

# Most telling first.
LABEL_NAMES = (
    *("label", "labels", "class", "classes", "class_name", "label_name", "target", "targets"),
    *("category", "categories", "tags", "finding_labels", "class_id", "label_id", "category_id"),
    *("species", "breed", "diagnosis", "dx", "tag", "fine_label", "y"),
)
SPLIT_NAMES = ("split", "subset", "set", "partition")
_MISSING = frozenset(("", "nan", "null", "n/a", "<na>", "#n/a", "#div/0!", "#ref!", "#value!"))
_NO_LABEL = re.compile(r"(^|[\s_-]|[a-z](?=I))(?i:id)$|^(?i:notes?|remarks?|comments?|k?fold)$")
_YES = frozenset(("1", "1,0", "true", "yes"))
_NO = frozenset(("0", "0,0", "false", "no", ""))


@dataclass(frozen=True)
class Labels:
    """A label for each row, the classes if the table declares them, and how it was read."""

    values: list[Label]
    classes: list[str] | None
    note: str


def cell_text(value: Any) -> str:
    """A cell as text, where 3, 3.0 and " 3" are all "3", and a missing value is ""."""
    text = "" if value is None else unicodedata.normalize("NFC", str(value)).strip()
    if text.lower() in _MISSING:
        return ""
    if text.isascii() and (text.isdigit() or not text[-1].isdigit()):
        return text
    number = unicodedata.normalize("NFKC", text)
    if re.fullmatch(r"-?\d{1,15}(\.\d+)?([eE][+-]\d\d?)?", number) and float(number).is_integer():
        return number if number.isdigit() else str(int(float(number)))  # "007" keeps its zeros.
    return text


def find_column(columns: Iterable[str], names: Iterable[str]) -> str | None:
    """The column that bears the earliest of `names`, whatever its case and spacing."""
    exact = list(columns)
    by_key = {column_key(column): column for column in reversed(exact)}
    matches = (name if name in exact else by_key.get(column_key(name)) for name in names)
    return next(filter(None, matches), None)


def require_column(columns: Columns, name: str, argument: str, where: str) -> str:
    """The column that the user named."""
    if column := find_column(columns, [name]):
        return column
    raise DataError(f"{argument}={name!r}, but the columns of {where} are {list(columns)}.")


def read_labels(
    columns: Columns, named: str | Sequence[str] | None, separator: str | None, where: str
) -> Labels:
    """Interprets the label column or columns.

    Args:
        columns: The table without the columns that name the image, its group and its split.
        named: The user's choice of column, or of 0/1 columns.
        separator: What divides a cell's tags; "" for nothing; None to tell from the cells.
        where: The table's name, for messages.
    """
    if named is None:
        chosen = _recognise(columns, where)
    else:
        names = [named] if isinstance(named, str) else named
        chosen = [require_column(columns, name, "label_column", where) for name in names]
    if len(chosen) > 1:
        return _from_indicators({name: columns[name] for name in chosen}, where)
    return _from_column(chosen[0], columns[chosen[0]], separator, where)


def _recognise(columns: Columns, where: str) -> list[str]:
    rest = [name for name in columns if not _NO_LABEL.search(name)] or list(columns)
    if column := find_column(columns, LABEL_NAMES):
        # One class among many may happen to be called "y" or "target".
        return rest if column in rest and _are_one_hot([columns[n] for n in rest]) else [column]
    # A few stray cells are left for `_from_indicators` to name.
    if len(rest) == 1 or (
        rest and all(len(_strays(columns[n])) <= len(columns[n]) / 4 for n in rest)
    ):
        return rest
    if not columns:
        raise DataError(
            f"{where} has no column of labels. Add one, after a comma, semicolon or tab."
        )
    raise DataError(
        f"It is unclear which column of {where} holds the labels: {list(columns)}. "
        "Name it with label_column=, or give a list of its 0/1 columns."
    )


def _are_one_hot(columns: list[list[Any]]) -> bool:
    if len(columns) < 3 or any(map(_strays, columns)):
        return False
    rows = zip(*map(_marks, columns), strict=True)
    return all(sum(mark in _YES for mark in marks) == 1 for marks in rows)


def _marks(values: list[Any]) -> list[str]:
    texts = {value: cell_text(value).lower() for value in set(values)}
    return [texts[value] for value in values]


def _strays(values: list[Any]) -> list[Any]:
    """The cells that keep a column from being one of 0 and 1, -1 and 1, or true and false."""
    if any(isinstance(value, list | dict) for value in values):
        return values
    marks = _marks(values)
    allowed = _YES | _NO if "0" in marks else _YES | _NO | {"-1"}
    return [value for value, mark in zip(values, marks, strict=True) if mark not in allowed]


def _from_indicators(columns: Columns, where: str) -> Labels:
    for name, values in columns.items():
        if strays := _strays(values):
            raise DataError(
                f"The label column {name!r} of {where} holds {strays[0]!r:.40} where 0 or 1 "
                "belongs. Correct it, or name a single column of classes with label_column=."
            )
    table = list(zip(*map(_marks, columns.values()), strict=True))
    # Where zeros are written out, a row with a gap and no 1 has lost its label.
    has_zeros = any(mark and mark not in _YES for marks in table for mark in marks)
    rows: list[tuple[str, ...] | None] = []
    for marks in table:
        tags = tuple(
            sorted(name for name, mark in zip(columns, marks, strict=True) if mark in _YES)
        )
        rows.append(None if not tags and has_zeros and "" in marks else tags)
    if all(row is None or len(row) == 1 for row in rows):
        note = f"Labels are the {len(columns)} one-hot columns of {where}."
        return Labels([row[0] if row else None for row in rows], list(columns), note)
    note = f"Labels are {len(columns)} 0/1 columns of {where}, any number an image (multi-label)."
    return Labels(list(rows), list(columns), note)


def _from_column(name: str, values: list[Any], separator: str | None, where: str) -> Labels:
    note = f"Labels are the column {name!r} of {where}"
    if any(isinstance(value, dict) for value in values):
        raise DataError(
            f"The column {name!r} of {where} holds objects. Labels are names or numbers."
        )
    values = [_as_list(value) for value in values] if separator is None else values
    lists = [value for value in values if isinstance(value, list)]
    if lists and _are_indicator_vectors(lists):
        width = len(lists[0])
        vectors = [value if isinstance(value, list) else [None] * width for value in values]
        return _from_indicators(
            {str(at): [row[at] for row in vectors] for at in range(width)}, where
        )
    if lists:
        tags = [value if isinstance(value, list) else [value] for value in values]
        rows = [None if row == [None] else _tags(row) for row in tags]
        if all(row is None or len(row) == 1 for row in rows):
            return Labels([row[0] if row else None for row in rows], None, f"{note}.")
        return Labels(list(rows), None, f"{note}, any number an image (multi-label).")
    cleaned = {value: cell_text(value) for value in set(values)}
    distinct = set(cleaned.values()) - {""}
    if separator is None:
        _refuse_measurements(name, distinct, len(values), where)
        separator = _find_separator(name, distinct, where)
        if separator and all(len(_tags(text.split(separator))) < 2 for text in distinct):
            # A stray mark, as in "cat;", does not make the data multi-label.
            cleaned = {raw: "".join(_tags(text.split(separator))) for raw, text in cleaned.items()}
            separator = ""
    if not separator:
        return Labels([cleaned[value] or None for value in values], None, f"{note}.")
    split = {value: _tags(text.split(separator)) for value, text in cleaned.items()}
    note += f", divided at {separator!r} (multi-label; label_separator='' keeps them whole)."
    return Labels([None if value is None else split[value] for value in values], None, note)


def _as_list(value: Any) -> Any:
    """pandas saves a list in a CSV cell as "['a', 'b']"."""
    if isinstance(value, str) and re.fullmatch(r"""\[(['"].*['"]|[\d., ]*)\]""", value):
        return [a or b or c for a, b, c in re.findall(r"""'([^']*)'|"([^"]*)"|([\d.]+)""", value)]
    return value


def _are_indicator_vectors(lists: list[list[Any]]) -> bool:
    """[0, 1, 0] marks class 1, where [0, 1] might as well name classes 0 and 1."""
    return (
        len(set(map(len, lists))) == 1
        and any(len(set(map(str, row))) < len(row) for row in lists)
        and not _strays([cell for row in lists for cell in row])
    )


def _tags(cells: Iterable[Any]) -> tuple[str, ...]:
    return tuple(sorted(set(map(cell_text, cells)) - {""}))


def _refuse_measurements(name: str, distinct: set[str], rows: int, where: str) -> None:
    fractions = [text for text in distinct if re.fullmatch(r"-?\d*\.\d+", text)]
    if len(fractions) > max(rows / 2, 10) or len(fractions) > 100:
        raise DataError(
            f"The column {name!r} of {where} holds measurements such as {min(fractions)}, not "
            "classes. Name another with label_column=, or sort the values into classes first."
        )


def _find_separator(name: str, distinct: set[str], where: str) -> str:
    """Tells "cat dog", two tags, from "golden retriever", one class."""
    plural = column_key(name).endswith(("labels", "classes", "targets", "categories", "tags"))
    for mark in "|;, ":
        joined = [_tags(text.split(mark)) for text in distinct if mark in text]
        parts = {part for tags in joined for part in tags}
        if not joined:
            continue
        if mark == "|" or column_key(name) == "tags" or parts <= distinct:
            return mark
        if all(map(str.isdigit, parts)) and (plural or mark != ","):
            return mark
        if (plural or mark == ";") and (mark != " " or len(parts) < len(joined)):
            return mark
        if plural and parts & distinct:
            example = min(text for text in distinct if mark in text)
            raise DataError(
                f"In the column {name!r} of {where}, {example!r} may be one class or several. "
                f"Pass label_separator={mark!r} for several, or label_separator='' for one."
            )
    return ""
