"""Keeps users' text from acting as commands in a terminal or as formulas in a spreadsheet."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress

# Control characters, bidirectional overrides, and the surrogates of undecodable file names.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def printable(text: object, keep: str = "") -> str:
    """Show control characters, other than those in `keep`, as escapes."""
    return _ACTIVE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], str(text))


def some(names: Iterable[str], most: int = 5) -> str:
    """A few names for a message."""
    listed = list(names)
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(map(repr, listed[:most])) + more


def csv_cell(text: object) -> str:
    """Put an apostrophe before text that a spreadsheet would run. `from_csv_cell` undoes it."""
    cell = str(text)
    return f"'{cell}" if _looks_like_formula(cell) else cell


def from_csv_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _looks_like_formula(cell) else cell


def name_cell(name: str) -> str:
    """A cell from which `from_name_cell` gets any name back, also after a spreadsheet saved it.

    A name with control characters or outer spaces, which would not survive, becomes a JSON string.
    """
    if name != name.strip() or name.startswith('"') or _ACTIVE.search(name):
        return _ACTIVE.sub(lambda m: f"\\u{ord(m[0]):04x}", json.dumps(name, ensure_ascii=False))
    return csv_cell(name)


def from_name_cell(cell: str) -> str:
    if cell.startswith('"'):
        with suppress(ValueError):
            return json.loads(cell)
    return from_csv_cell(cell)


def _looks_like_formula(cell: str) -> bool:
    return cell.lstrip("' ").startswith(_FORMULA_STARTS)
