"""Finds the labels among a table's columns: one class a row, one-hot columns, or several tags."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from datamodules.common.missing import cell_text
from datamodules.common.names import column_key, find_column, require_column
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.targets.classes import Label

Columns = dict[str, list[Any]]

# A column with one of the first names is preferred to one with a name of the second sort.
PLAIN_LABEL_NAMES = (
    *("label", "labels", "class", "classes", "class_name", "label_name", "target", "targets"),
)
_LIKELY_LABEL_NAMES = (
    *("category", "categories", "tags", "finding_labels", "class_id", "label_id", "category_id"),
    *("species", "breed", "diagnosis", "dx", "tag", "fine_label", "y"),
)
LABEL_NAMES = (*PLAIN_LABEL_NAMES, *_LIKELY_LABEL_NAMES)
YES = frozenset(("1", "1,0", "true", "yes"))
NO = frozenset(("0", "0,0", "false", "no", ""))

_NO_LABEL = re.compile(
    r"(^|[\s_-]|[a-z](?=I))(?i:id)$|^(?i:notes?|remarks?|comments?|k?fold|index|idx|uu?id)$"
    r"|^(?i:(caption|comment)_number)$"
)


@dataclass(frozen=True)
class Labels:
    """A label for each row, the classes if the table declares them, and how it was read."""

    values: list[Label]
    classes: list[str] | None
    description: str


def possible_label_columns(columns: Columns) -> list[str]:
    """The columns that are named like labels, or else all that are not ids or notes."""
    others = [name for name in columns if not _NO_LABEL.search(name)] or list(columns)
    for names in (PLAIN_LABEL_NAMES, _LIKELY_LABEL_NAMES):
        found = (find_column(columns, [name]) for name in names)
        if named := list(dict.fromkeys(filter(None, found))):
            # One class among many may happen to be called "y" or "target".
            is_one_hot = named[0] in others and _are_one_hot([columns[name] for name in others])
            return others if is_one_hot else named
    return others


def choose_label_columns(
    columns: Columns, named: str | Sequence[str] | None, where: str
) -> list[str]:
    """The column of labels, or the 0/1 columns.

    Args:
        columns: The table without the columns that name the sample, its group and its split.
        named: The user's choice.
        where: The table's name, for messages.
    """
    if named is not None:
        names = [named] if isinstance(named, str) else named
        return [require_column(columns, name, "label_column", where) for name in names]
    if not columns:
        raise DataError(
            f"{where} has no column of labels. Add one, after a comma, semicolon or tab."
        )
    possible = possible_label_columns(columns)
    if all(find_column([name], LABEL_NAMES) for name in possible):
        if all(_group_alike(columns[possible[0]], columns[name]) for name in possible[1:]):
            return possible[:1]
    # A few stray cells are left for `_from_indicators` to name.
    elif len(possible) == 1 or all(
        len(_strays(columns[name])) <= len(columns[name]) / 4 for name in possible
    ):
        return possible
    raise DataError(
        f"It is unclear which column of {where} holds the labels: {possible[:20]}. "
        "Name it with label_column=, or give a list of its 0/1 columns."
    )


def read_labels(columns: Columns, separator: str | None, where: str) -> Labels:
    """Interprets one column of labels, or several 0/1 columns.

    Args:
        columns: Only those columns.
        separator: What divides a cell's tags; "" for nothing; None to tell from the cells.
        where: The table's name, for messages.
    """
    if len(columns) > 1:
        return _from_indicators(columns, where)
    ((name, values),) = columns.items()
    return _from_column(name, values, separator, where)


def _group_alike(one: list[Any], other: list[Any]) -> bool:
    """Whether two columns are two spellings of the same classes, as names and numbers are."""
    pairs = set(zip(map(cell_text, one), map(cell_text, other), strict=True))
    return len(pairs) == len(dict(pairs)) == len({second for _, second in pairs})


def _are_one_hot(columns: list[list[Any]]) -> bool:
    if len(columns) < 3 or any(map(_strays, columns)):
        return False
    rows = zip(*map(_marks, columns), strict=True)
    return all(sum(mark in YES for mark in marks) == 1 for marks in rows)


def _marks(values: list[Any]) -> list[str]:
    texts = {value: cell_text(value).lower() for value in set(values)}
    return [texts[value] for value in values]


def _strays(values: list[Any]) -> list[Any]:
    """The cells that keep a column from being one of 0 and 1, -1 and 1, or true and false."""
    if not {list, dict}.isdisjoint(map(type, values)):
        return values
    marks = _marks(values)
    allowed = YES | NO if "0" in marks else YES | NO | {"-1"}
    return [value for value, mark in zip(values, marks, strict=True) if mark not in allowed]


def _from_indicators(columns: Columns, where: str) -> Labels:
    marks_by_column = {name: _marks(values) for name, values in columns.items()}
    has_zeros = any("0" in marks for marks in marks_by_column.values())
    for name, values in columns.items():
        # Beside zeros and blanks, -1 means "uncertain" and not "no".
        if strays := _strays([*values, 0] if has_zeros and "" in marks_by_column[name] else values):
            raise DataError(
                f"The label column {name!r} of {where} holds {strays[0]!r:.40} where 0 or 1 "
                "belongs. Correct it, or name a single column of classes with label_column=."
            )
    table = list(zip(*marks_by_column.values(), strict=True))
    rows = [
        tuple(sorted(name for name, mark in zip(columns, marks, strict=True) if mark in YES))
        for marks in table
    ]
    description = f"the columns {some(columns, 20)} of {where}"
    if _has_one_class_a_row(table, rows):
        classes: list[Label] = [tags[0] if tags else None for tags in rows]
        return Labels(classes, list(columns), f"{description}, which are one-hot")
    return Labels(list(rows), list(columns), description)


def _has_one_class_a_row(table: list[tuple[str, ...]], rows: list[tuple[str, ...]]) -> bool:
    """Whether the columns are one-hot, so that a row without a 1 has lost its class."""
    if any(len(tags) > 1 for tags in rows):
        return False
    unmarked = [marks for marks, tags in zip(table, rows, strict=True) if not tags]
    if not unmarked:
        return True
    blank_means_no = any("" in marks for marks, tags in zip(table, rows, strict=True) if tags)
    # One row with zeros and a gap is a slip. Several, or one without a gap, say "none of these".
    with_zeros = [marks for marks in unmarked if any(marks)]
    return not blank_means_no and len(with_zeros) < 2 and all("" in marks for marks in unmarked)


def _from_column(name: str, values: list[Any], separator: str | None, where: str) -> Labels:
    description = f"the column {name!r} of {where}"
    if not {list, dict}.isdisjoint(map(type, values)) and any(map(_is_nested, values)):
        raise DataError(
            f"The column {name!r} of {where} holds objects or lists of lists. Labels are names or "
            "numbers: name another column with label_column=."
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
            return Labels([row[0] if row else None for row in rows], None, description)
        return Labels(list(rows), None, description)
    cleaned = {value: cell_text(value) for value in set(values)}
    distinct = set(cleaned.values()) - {""}
    if separator is None:
        separator = _find_separator(name, distinct, where)
        if separator and all(len(_tags(text.split(separator))) < 2 for text in distinct):
            # A stray mark, as in "cat;", does not make the data multi-label.
            cleaned = {raw: "".join(_tags(text.split(separator))) for raw, text in cleaned.items()}
            separator = ""
    if not separator:
        return Labels([cleaned[value] or None for value in values], None, description)
    split = {value: _tags(text.split(separator)) for value, text in cleaned.items()}
    description += f", divided at {separator!r} (label_separator='' keeps the cells whole)"
    return Labels([None if value is None else split[value] for value in values], None, description)


def _is_nested(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, list | dict) for item in value)
    return isinstance(value, dict)


def _as_list(value: Any) -> Any:
    """pandas saves a list in a CSV cell as "['a', 'b']"."""
    if (
        isinstance(value, str)
        and value[:1] == "["
        and re.fullmatch(r"""\[(['"].*['"]|[\d., ]*)\]""", value)
    ):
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
