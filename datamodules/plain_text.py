"""Keeps users' text from acting as commands in a terminal or as formulas in a spreadsheet."""

import re

# Control characters, bidirectional overrides, and the surrogates of undecodable file names.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def printable(text: object, keep: str = "") -> str:
    """Show control characters, other than those in `keep`, as escapes."""
    return _ACTIVE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], str(text))


def csv_cell(text: object) -> str:
    """Put an apostrophe before text that a spreadsheet would run. `from_csv_cell` undoes it."""
    cell = str(text)
    return f"'{cell}" if _looks_like_formula(cell) else cell


def from_csv_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _looks_like_formula(cell) else cell


def _looks_like_formula(cell: str) -> bool:
    return cell.lstrip("' ").startswith(_FORMULA_STARTS)
