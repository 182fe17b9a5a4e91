"""Delimited tables as people and spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from datamodules.errors import DataError

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 50
LARGEST_CELL = 2**31 - 1

Row = tuple[int, list[str]]


def column_key(name: str) -> str:
    """The form in which column names are compared: "Image ID" and "image_id" are one name."""
    return re.sub(r"[\s_.-]+", "", name).casefold()


@dataclass(frozen=True)
class Table:
    """A delimited file whose delimiter and header have been found.

    Attributes:
        columns: The header's cells, without surrounding spaces. An unnamed column is "".
        header_line: The line on which the header starts, counted from 1.
        padded: Whether the header has spaces around its delimiters, so that the cells will too.
    """

    path: Path
    delimiter: str
    columns: list[str]
    header_line: int
    padded: bool

    def rows(self, strip: bool = True) -> Iterator[Row]:
        """Streams `(line, cells)` below the header, with one cell for each column.

        Blank rows and repeats of the header are passed over. With `strip=False` the spaces
        around a cell's text are kept, unless the whole file is padded.
        """
        width = len(self.columns)
        trim = strip or self.padded
        for line, cells in _parse(self.path, self.delimiter, trim, strict=not self.padded):
            if line <= self.header_line:
                continue
            trimmed = [cell.strip() for cell in cells]
            if any(trimmed[width:]):
                raise DataError(
                    f"{self.path}, line {line}: {len(cells)} cells, but the header on line "
                    f"{self.header_line} has {width}. Put quotes around any cell that holds "
                    f"{self.delimiter!r}, or name the extra column."
                )
            if trimmed[:width] != self.columns:
                yield line, (trimmed if trim else cells)[:width] + [""] * (width - len(cells))


def read_table(path: str | Path, known: Collection[str] = ()) -> Table:
    """Opens a UTF-8 table separated by commas, semicolons, tabs or bars.

    Args:
        path: The file. Titles, comments and blank rows may stand above its header.
        known: Column names that the caller expects. They tell the header from a title as wide.
    """
    path = Path(path)
    keys = {column_key(name) for name in known}
    samples = {mark: list(islice(_parse(path, mark), SAMPLE_ROWS)) for mark in DELIMITERS}
    if not samples[","]:
        raise DataError(f"{path} is empty. It needs a header and at least one row.")
    delimiter = max(DELIMITERS, key=lambda mark: _fit(samples[mark], keys))
    line, _ = _header(samples[delimiter], keys)
    spaced = next(cells for at, cells in _parse(path, delimiter, trim=False) if at >= line)
    columns = [cell.strip() for cell in dict(samples[delimiter])[line]]
    return Table(path, delimiter, columns, line, any(cell != cell.strip() for cell in spaced))


def _parse(path: Path, delimiter: str, trim: bool = True, strict: bool = False) -> Iterator[Row]:
    csv.field_size_limit(LARGEST_CELL)
    line = 1
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=trim, strict=strict)
            for cells in reader:
                is_excel_hint = line == 1 and "".join(cells)[:4] == "sep="
                if not is_excel_hint and any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: a quoted cell does not end properly ({error}). "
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
