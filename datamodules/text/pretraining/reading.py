"""Reads the documents of one file or data set, in batches that are tokenised one by one."""

import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from datamodules.arrays.accounting import names_a_split_column
from datamodules.common.names import column_key, split_named
from datamodules.errors import DataError
from datamodules.readers.json_rows import Unreadable
from datamodules.readers.origins import FORMATS, Origin
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger

SUFFIXES = (".txt", ".text", *FORMATS)
USUAL_COLUMNS = ("text", "content", "document", "raw_content", "body", "story", "code")
BATCH_CHARACTERS = 1 << 21
OTHER_VALUE = "other"

_PASSAGE_CHARACTERS = 1 << 16
# Tokenizers split words here anyway, so a cut changes no id.
_SAFE_CUTS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\w)"))
_SURROGATE = re.compile("[\ud800-\udfff]")
_MASKS = dict.fromkeys(
    ("mask", "loss_mask", "loss_weight", "completion_mask", "assistant_masks"),
    "It says what to train on, but all of the text would be. ChatSFTDataModule takes masks.",
)
_MOST_LAYOUTS = 1000
_MOST_MARKS = 32


class Passage(NamedTuple):
    """A document or a stretch of a long one, with that document's number in its origin."""

    number: int
    text: str
    opens: bool = True
    closes: bool = True


@dataclass
class Batch:
    """Consecutive passages, and what was noticed among them.

    Attributes:
        problems: The kind, the document's number (0 for the whole file) and the reason.
        marks: For each column that may say which split a row is in, the splits or values seen.
    """

    ledger: Ledger
    passages: list[Passage] = field(default_factory=list)
    problems: list[tuple[str, int, str]] = field(default_factory=list)
    marks: dict[str, set[str]] = field(default_factory=dict)
    characters: int = 0
    is_last: bool = False


def is_plain_text(origin: Origin) -> bool:
    return origin.file is not None and origin.file.format not in FORMATS


class DocumentReader:
    """Reads one origin from front to back, and no further than it is asked to.

    Args:
        column: The column of text in rows. By default one of the usual names.
        separators: What parts the documents of a plain text file.
        ignore: The columns that the user leaves out.
    """

    def __init__(
        self, origin: Origin, column: str | None, separators: list[str], ignore: Collection[str]
    ) -> None:
        self._origin, self._column, self._separators = origin, column, separators
        self._filling = Batch(Ledger(ignore))
        # By the names of a row's columns: the one with the text, and those that may mark splits.
        self._layouts: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}
        self._batches = enumerate(self._read())
        self._latest: tuple[int, Batch] = -1, self._filling

    def batch(self, position: int) -> Batch:
        """Positions must not go back."""
        while self._latest[0] < position:
            self._latest = next(self._batches)
        return self._latest[1]

    def _read(self) -> Iterator[Batch]:
        for passage in self._plain_text() if is_plain_text(self._origin) else self._rows():
            if self._filling.characters >= BATCH_CHARACTERS:
                full, self._filling = self._filling, Batch(Ledger(self._filling.ledger.ignore))
                yield full
            self._filling.passages.append(passage)
            self._filling.characters += len(passage.text)
        self._filling.is_last = True
        yield self._filling

    def _plain_text(self) -> Iterator[Passage]:
        assert self._origin.file is not None
        number = 0
        for text, opens, closes in _stretches(self._origin.file, self._separators):
            number += opens
            yield Passage(number, text, opens, closes)
        if not number:
            self._filling.problems.append(("empty", 0, "it has no text"))

    def _rows(self) -> Iterator[Passage]:
        for chunk in self._origin.chunks([self._column] if self._column else USUAL_COLUMNS):
            for number, row in chunk:
                text = self._text_of(row, number) if isinstance(row, dict) else row
                if text is None or (isinstance(text, str) and (not text or text.isspace())):
                    self._filling.problems.append(("empty", number, "it has no text"))
                elif reason := _unusable(text):
                    self._filling.problems.append(("unreadable", number, reason))
                else:
                    yield Passage(number, text)

    def _text_of(self, row: dict[Any, Any], number: int) -> Any:
        names = tuple(row)
        if names not in self._layouts:
            if len(self._layouts) > _MOST_LAYOUTS:
                self._layouts.clear()
            self._layouts[names] = self._layout(row, self._origin.namer(number))
        column, marks = self._layouts[names]
        for name in marks:
            seen = self._filling.marks.setdefault(str(name), set())
            if len(seen) < _MOST_MARKS and row[name] not in (None, ""):
                seen.add(_mark(name, row[name]))
        if column is None:
            wanted = self._column or "text"
            return Unreadable(f"it has no column {wanted!r}, only {list(row)[:12]}")
        return row[column]

    def _layout(self, row: dict[Any, Any], item: str) -> tuple[Any, list[Any]]:
        ledger = self._filling.ledger
        fields = ledger.open(row)
        wanted = set(map(column_key, [self._column] if self._column else USUAL_COLUMNS))
        candidates = [name for name in fields if column_key(str(name)) in wanted]
        column = self._column if self._column in fields else None
        if column is None and candidates:
            column = ledger.choose("the text column", candidates, "text_column", item)
        fields.pop(column, None)
        ledger.close(fields, "column", item, refused=_MASKS)
        return column, [
            name
            for name, value in fields.items()
            if names_a_split_column(name) or (isinstance(value, str) and split_named(value))
        ]


def _mark(name: Any, value: Any) -> str:
    text = str(value)[:40]
    is_number = isinstance(value, int) or text.isdigit() or text.lower() in ("true", "false")
    if is_number and names_a_split_column(name):
        return text
    return split_named(text) or OTHER_VALUE


def _unusable(text: Any) -> str | None:
    if isinstance(text, Unreadable):
        return text.reason
    if not isinstance(text, str):
        return f"its text is a {type(text).__name__}"
    return None if text.isascii() or not _SURROGATE.search(text) else "it is not valid Unicode"


def _stretches(file: File, separators: list[str]) -> Iterator[tuple[str, bool, bool]]:
    """A file's text, with whether each stretch opens a document, and whether it closes one.

    Long documents come in several stretches, so that memory does not depend on the file's size.
    """
    pattern = re.compile("|".join(map(re.escape, separators)) or r"(?!)")
    margin = max(map(len, separators), default=0)  # A separator may begin here.
    rest, is_open = "", False
    try:
        with file.open() as stream:
            decoded = io.TextIOWrapper(stream, "utf-8-sig")
            while block := decoded.read(_PASSAGE_CHARACTERS):
                *documents, rest = pattern.split(rest + block)
                for text in documents:
                    if is_open or text.strip():
                        yield text, not is_open, True
                    is_open = False
                if len(rest) > _PASSAGE_CHARACTERS + margin:
                    end = len(rest) - margin
                    cuts = (match.end() for cut in _SAFE_CUTS if (match := cut.match(rest, 0, end)))
                    at = next(cuts, end)
                    yield rest[:at], not is_open, False
                    rest, is_open = rest[at:], True
    except UnicodeDecodeError:
        raise DataError(
            f"{file} is not UTF-8 text. Save it as UTF-8 or, if it holds token ids, give dtype."
        ) from None
    if is_open or rest.strip():
        yield rest, not is_open, True
