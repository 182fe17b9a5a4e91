"""Finds the columns of captions in a table or a data set, and reads their cells."""

import ast
import re
from collections.abc import Collection, Sequence
from typing import Any

from datamodules.common.names import column_key, find_column, require_column
from datamodules.errors import DataError
from datamodules.sources.ledger import Ledger
from datamodules.targets.label_columns import Columns

CAPTION_NAMES = (
    *("caption", "captions", "text", "texts", "txt", "sentence", "sentences", "sentences_raw"),
    *("prompt", "description", "comment", "alt_text"),
)
LONGEST_CAPTION = 100_000
_NUMBERED = re.compile(r"(caption|text|sentence)\d+")
_LIST_AS_TEXT = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)


def check_caption_column(given: Any) -> Any:
    names = given if isinstance(given, list | tuple) and given else [given]
    if given is not None and not all(isinstance(name, str) for name in names):
        raise DataError(f"caption_column must be a column's name or a list of them, not {given!r}.")
    return given


def choose_columns(
    names: Collection[str],
    text_names: Collection[str],
    given: str | Sequence[str] | None,
    ledger: Ledger,
    where: str,
) -> list[str]:
    """The columns of captions. `text_names` are those of `names` that hold any text."""
    if given is not None:
        columns: Columns = {name: [] for name in names}
        wanted = [given] if isinstance(given, str) else given
        return [require_column(columns, name, "caption_column", where) for name in wanted]
    named = [name for name in text_names if find_column([name], CAPTION_NAMES)]
    numbered = [name for name in text_names if _NUMBERED.fullmatch(column_key(name))]
    if numbered and not named:
        ledger.note_choice("the captions", ", ".join(map(repr, numbered)), "caption_column=")
        return numbered
    if candidates := named + numbered or text_names:
        return [ledger.choose("the captions", candidates, "caption_column=", where)]
    raise DataError(
        f"None of the columns {list(names)} of {where} holds captions. "
        "Name the right one with caption_column=."
    )


def holds_text(cells: Sequence[Any]) -> bool:
    """Whether any cell has a letter. A CSV file's numbers are strings too."""
    texts = (str(cell)[:200] for cell in cells if isinstance(cell, str | list | dict))
    return any(character.isalpha() for text in texts for character in text)


def captions_in(cell: Any, where: str) -> list[str]:
    """A cell holds a caption, a list of them, or nothing."""
    if isinstance(cell, str):
        if len(cell) > LONGEST_CAPTION:
            raise DataError(f"{where} has a caption of over {LONGEST_CAPTION:,} characters.")
        return _saved_list(cell.strip()) or [cell.strip()]
    if cell is None or cell != cell:  # pandas writes NaN for a missing value.
        return []
    if isinstance(cell, list):
        return [text for part in cell for text in captions_in(part, where)]
    if isinstance(cell, dict) and (key := find_column(cell, ("raw", *CAPTION_NAMES))):
        return captions_in(cell[key], where)
    if isinstance(cell, int | float):
        return [str(cell)]
    raise DataError(
        f"{where} has {cell!r:.60} where a caption belongs. "
        "Name a column of text, or of lists of text, with caption_column=."
    )


def _saved_list(text: str) -> list[str] | None:
    """A list as pandas saves it in a CSV file."""
    if not _LIST_AS_TEXT.fullmatch(text):
        return None
    try:
        parts = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return [part.strip() for part in parts] if all(type(part) is str for part in parts) else None
