"""Delimited tables as people and spreadsheets save them."""

import csv
import io
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO

from datamodules.common.names import column_key
from datamodules.errors import DataError
from datamodules.sources.files import File

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 50
SAMPLE_CHARACTERS = 2**20
MAX_ROW_CHARACTERS = 32 * 2**20

Row = tuple[int, list[str]]

_NUMBER = re.compile(r"[+−-]?(\d[\d.,'’\s]*|[.,]\d+)([eE][+-]?\d+)?")
_FENCE = re.compile(r"```\w*")
_TOTALS = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)
_NO_UNIT = ("", "-", "–", "?", "na", "n/a", "nan", "null", "none", "#n/a")


def is_number(cell: str) -> bool:
    """With either decimal mark, and any mark between thousands."""
    return bool(_NUMBER.fullmatch(cell.strip()))


@dataclass(frozen=True)
class Table:
    """A delimited file whose delimiter and header have been found.

    Attributes:
        columns: The header's cells, without surrounding spaces. An unnamed column is "".
        header_line: The line on which the header starts, counted from 1. It is 0 if there is none.
        first_line: Rows that start above this line are not data.
        padded: Whether the header has spaces around its delimiters, so that the cells will too.
    """

    file: File
    delimiter: str
    columns: list[str]
    header_line: int
    first_line: int
    padded: bool

    def rows(self, strip: bool = True) -> Iterator[Row]:
        """Streams `(line, cells)` below the header, with one cell for each column.

        Blank rows and repeats of the header are passed over. With `strip=False` the spaces
        around a cell's text are kept, unless the whole file is padded.
        """
        trim = strip or self.padded
        rows = _read(self.file, self.delimiter, trim, strict=not self.padded)
        below_header = (row for row in rows if row[0] >= self.first_line)
        return self._evened(below_header, trim)

    def rows_in(self, text: IO[str]) -> Iterator[list[str]]:
        """The cells of each row in a part of the file that starts with a row."""
        rows = _parse(text, self.file, self.delimiter, strict=not self.padded)
        return (cells for _, cells in self._evened(rows, trim=True))

    def refuse_units(self) -> None:
        """Raise if the row below the header gives the columns' units."""
        _refuse_units(self.file, list(islice(self.rows(), SAMPLE_ROWS)))

    def refuse_totals_in(self, ending: str) -> None:
        """Raise if the file, which has this text at its end, closes with a row of totals."""
        rows = _parse(io.StringIO(ending, newline=""), self.file, self.delimiter)
        deque(self._without_totals(rows), maxlen=0)

    def _without_totals(self, rows: Iterable[Row]) -> Iterator[Row]:
        """A "Total" that occurs above the last row as well is a value like any other."""
        count, title = 0, None
        for row in rows:
            title = _title_of_totals(row[1])
            count += title is not None
            yield row
        if title is not None and count == 1:
            raise DataError(
                f"The last row of {self.file} says {title!r}, so it holds totals and is no sample. "
                "Delete it or, if it is a sample, move it up."
            )

    def _evened(self, rows: Iterable[Row], trim: bool) -> Iterator[Row]:
        width = len(self.columns)
        for line, cells in rows:
            trimmed = [cell.strip() for cell in cells]
            if any(trimmed[width:]):
                raise DataError(
                    f"{self.file}, line {line}: {len(cells)} cells, but line "
                    f"{self.header_line or self.first_line} has {width}. Put quotes around any "
                    f"cell that holds {self.delimiter!r}, or name the extra column."
                )
            if trimmed[:width] != self.columns:
                yield line, (trimmed if trim else cells)[:width] + [""] * (width - len(cells))

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Streams `(line, {column: cell})`. A cell without a column name is under "column 3"."""
        names = [name or unnamed_column(at) for at, name in enumerate(self.columns)]
        unnamed = [name for name, given in zip(names, self.columns, strict=True) if not given]
        self.refuse_units()
        for line, cells in self._without_totals(self.rows(strip=False)):
            record = dict(zip(names, cells, strict=True))
            if len(record) < len(names):
                for name, cell in zip(names, cells, strict=True):
                    if record[name] != cell:
                        raise DataError(
                            f"{self.file} has two columns called {name!r}, which differ on line "
                            f"{line}. Rename one."
                        )
            for name in unnamed:
                if not record.get(name, "").strip():
                    record.pop(name, None)
            yield line, record


def unnamed_column(position: int) -> str:
    return f"column {position + 1}"


def refuse_repeated_columns(names: Iterable[object], where: object) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"{where} has {count} columns called {name!r}. Rename all but one.")


def read_table(
    given: File | str | os.PathLike[str],
    known: Collection[str] = (),
    is_data: Callable[[str], bool] | None = None,
) -> Table:
    """Opens a UTF-8 table separated by commas, semicolons, tabs or bars. It may be compressed.

    Args:
        given: The file. Titles, comments and blank rows may stand above its header.
        known: Column names that the caller expects. They tell the header from a title as wide.
        is_data: Whether a cell is surely a value. A first row with such a cell and no known name
            is no header, and the columns are then unnamed.
    """
    file = File.at(given)
    keys = {column_key(name) for name in known}
    with _open_text(file) as text:
        head = text.read(SAMPLE_CHARACTERS)
    samples = {
        mark: list(islice(_parse(io.StringIO(head, newline=""), file, mark), SAMPLE_ROWS))
        for mark in DELIMITERS
    }
    delimiter = max(DELIMITERS, key=lambda mark: _fit(samples[mark], keys))
    if not samples[","] or not samples[delimiter]:
        raise DataError(f"{file} is empty. It needs a header and at least one row.")
    line, _ = _header(samples[delimiter], keys)
    columns = [cell.strip() for cell in _row_at(file, delimiter, line, trim=True)]
    padded = any(cell != cell.strip() for cell in _row_at(file, delimiter, line, trim=False))
    if is_data and any(map(is_data, columns)) and not _known_cells(columns, keys):
        return Table(file, delimiter, [""] * len(columns), 0, line, padded)
    return Table(file, delimiter, columns, line, line + 1, padded)


def _title_of_totals(cells: list[str]) -> str | None:
    """The first filled cell, if it is a word like "Total" and only numbers follow."""
    filled = filter(None, map(str.strip, cells))
    title = next(filled, "")
    if not _TOTALS.fullmatch(title):
        return None
    sums = list(filled)
    return title if sums and all(map(is_number, sums)) else None


def _refuse_units(file: File, rows: list[Row]) -> None:
    """A first row with words above the columns of numbers, and nothing else, gives their units."""
    if len(rows) < 3 or any(map(is_number, rows[0][1])):
        return
    (line, first), *others = rows
    words = {at: cell for at, cell in enumerate(first) if cell.strip().lower() not in _NO_UNIT}
    for at in words:
        below = [cells[at] for _, cells in others if at < len(cells)]
        if sum(map(is_number, below)) <= len(others) / 2:
            return
    if words and len(first) > 1:
        raise DataError(
            f"{file}, line {line}: the row holds words such as {next(iter(words.values()))[:50]!r} "
            "above columns of numbers, so it gives units and is no sample. Delete it."
        )


def _row_at(file: File, delimiter: str, line: int, trim: bool) -> list[str]:
    return next((cells for at, cells in _read(file, delimiter, trim) if at >= line), [])


@contextmanager
def _open_text(file: File) -> Iterator[IO[str]]:
    try:
        with file.open() as stream:
            yield io.TextIOWrapper(stream, "utf-8-sig", newline="")
    except UnicodeDecodeError:
        raise DataError(f"{file} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from None


def _read(file: File, delimiter: str, trim: bool, strict: bool = False) -> Iterator[Row]:
    with _open_text(file) as text:
        yield from _parse(text, file, delimiter, trim, strict)


def _parse(
    text: IO[str], file: File, delimiter: str, trim: bool = True, strict: bool = False
) -> Iterator[Row]:
    """Yields the rows that are not blank, and refuses an oversized one before it is all read."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    line, room = 1, MAX_ROW_CHARACTERS

    def lines() -> Iterator[str]:
        nonlocal room
        while content := text.readline(room + 1):
            room -= len(content)
            if room < 0:
                raise DataError(
                    f"{file}, line {line}: the row is longer than {MAX_ROW_CHARACTERS:,} "
                    "characters. Remove it or, if a quote was left open there, close it."
                )
            yield content

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=trim, strict=strict)
    try:
        for cells in reader:
            is_excel_hint = line == 1 and "".join(cells)[:4] == "sep="
            is_fence = len(cells) == 1 and _FENCE.fullmatch(cells[0].strip())
            if not is_excel_hint and not is_fence and any(map(str.strip, cells)):
                yield line, cells
            line, room = reader.line_num + 1, MAX_ROW_CHARACTERS
    except csv.Error as error:
        raise DataError(
            f"{file}, line {line}: a quoted cell does not end properly ({error}). "
            'Close the quote, and write a quote inside a cell as "".'
        ) from None


def _known_cells(cells: list[str], keys: set[str]) -> int:
    return sum(column_key(cell) in keys for cell in cells)


def _fit(sample: list[Row], keys: set[str]) -> tuple[bool, int, float, int]:
    """How well a delimiter explains the file: it splits rows, shows known names, and is regular."""
    if not sample:
        return False, 0, 0, 0
    width, count = Counter(len(cells) for _, cells in sample).most_common(1)[0]
    known = _known_cells(_header(sample, keys)[1], keys)
    return width > 1 or known > 1, known, count / len(sample), width


def _header(sample: list[Row], keys: set[str]) -> Row:
    """The first row as full as the data, or the best match for the known names above the data."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in sample]
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    # One short of full is allowed: pandas leaves the name of its index column empty.
    first_full = next(
        at for at, count in enumerate(filled) if count >= max(usual - 1, min(usual, 2))
    )
    known = [
        _known_cells(cells, keys) if count >= min(usual, 2) else 0
        for (_, cells), count in zip(sample, filled, strict=True)
    ]
    best = known.index(max(known))
    # A known word that recurs in its column, such as a class called "label", is data.
    words = [tuple(cell for cell in cells if column_key(cell) in keys) for _, cells in sample]
    is_value = known[best] < 2 and any(
        word == words[best] and cells != sample[best][1]
        for word, (_, cells) in zip(words, sample, strict=True)
    )
    return sample[best if known[best] and not is_value else first_full]
