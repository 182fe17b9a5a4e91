"""CSV and TSV files as people and spreadsheets save them: finds the header, and cuts out the rows.

The standard `csv` module is not used, since its limit on a cell's size is global state.
"""

import codecs
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from datamodules.common.limits import MAX_COLUMNS, MAX_CSV_ROW_BYTES
from datamodules.common.names import column_key
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.sources.files import File
from datamodules.sources.finding import Address

DELIMITED_FORMATS = (".csv", ".tsv")
SEPARATORS = ",;\t|"
BLOCK_BYTES = 4 << 20
SAMPLE_ROWS = 50
SAMPLE_BYTES = 1 << 20
_TAIL_BYTES = 1 << 14
_EARLIEST_YEAR = 1800
_LONG_SERIES = 10  # So many measurements are seldom in order by chance.

Row = tuple[int, list[str]]  # The line on which a row starts, counted from 1, and its cells.

_LINE = re.compile(r"([^\r\n]*+)(?:\r\n?|\n|\Z)")
_QUOTED = re.compile(rb'"(?:[^"]++|"")*+"')
_NUMBER = re.compile(r"[+−-]?(\d[\d.,'’\s]*|[.,]\d+)([eE][+-]?\d+)?")
_FENCE = re.compile(r"\s*```\w*\s*")
_TOTALS = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)
_NO_UNIT = ("", "-", "–", "?", "na", "n/a", "nan", "null", "none", "#n/a")


def is_number(cell: str) -> bool:
    """With either decimal mark, and any mark between thousands."""
    return bool(_NUMBER.fullmatch(cell.strip()))


def unnamed_column(position: int) -> str:
    return f"column {position + 1}"


def refuse_repeated_columns(names: Iterable[object], where: object, advice: str = "") -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(
                f"{where} has {count} columns called {name!r}. Rename all but one. {advice}".strip()
            )


class Block(NamedTuple):
    """Whole rows of a file.

    Attributes:
        line: That of its first row.
        is_regular: Its quotes, if any, mean the same to any CSV parser.
    """

    data: bytes
    line: int
    is_regular: bool


@dataclass(frozen=True)
class DelimitedFile:
    """A delimited file whose separator and header have been found. See `open_delimited`.

    Attributes:
        separator: A space stands for any run of spaces and tabs.
        columns: The header's cells, without surrounding spaces. An unnamed column is "".
        header_line: The line on which the header starts. It is 0 if there is none.
        first_line: The line on which the rows below the header start.
        padded: Whether there are spaces around the separators, which are no part of the cells.
    """

    file: File
    separator: str
    columns: list[str] = field(default_factory=list)
    header_line: int = 0
    first_line: int = 1
    padded: bool = True

    @property
    def names(self) -> list[str]:
        """As `columns`, but one without a name is called "column 3" or so."""
        return [name or unnamed_column(at) for at, name in enumerate(self.columns)]

    def rows(self, strip: bool = True) -> Iterator[Row]:
        """The rows that are not blank. With `strip=False`, the spaces around a cell's text stay."""
        for block in self.blocks():
            yield from self.rows_in(block, strip)

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row's line, and its cells by name. Empty cells without a name are left out."""
        names = self.names
        unnamed = [name for name, given in zip(names, self.columns, strict=True) if not given]
        self.refuse_units()
        for block in self.blocks(refuse_totals=True):
            for line, cells in self.rows_in(block, strip=False):
                record = dict(zip(names, cells, strict=True))
                if len(record) < len(names):
                    self._refuse_differing_repeats(record, cells, line)
                for name in unnamed:
                    if not record.get(name, "").strip():
                        record.pop(name, None)
                yield line, record

    def blocks(self, refuse_totals: bool = False) -> Iterator[Block]:
        """The rows below the header, in blocks that parse independently. The first is small."""
        with self.file.open() as stream:
            rest = stream.read(SAMPLE_BYTES).removeprefix(codecs.BOM_UTF8)
            line = self.first_line
            above = re.match(rb"(?:[^\r\n]*+(?:\r\n?|\n|\Z)){%d}" % (line - 1), rest)
            rest = rest[above.end() if above else 0 :]
            while more := stream.read(BLOCK_BYTES):
                # The end is held back, so that the last block has the last rows and any blank ones.
                end, is_regular = self._end_of_rows(rest, max(len(rest) - _TAIL_BYTES, 0))
                if not end and len(rest) > MAX_CSV_ROW_BYTES:
                    end = self._end_of_lone_quote(rest, line)
                if end:
                    yield (block := Block(_without_boms(rest[:end]), line, is_regular))
                    line += _count_lines(block.data)
                rest = b"".join([memoryview(rest)[end:], more])
        ending = re.sub(rb"(?<=[\r\n])```\s*\Z", b"", rest[-_TAIL_BYTES:]).rstrip(b"\r\n")
        rest = rest[:-_TAIL_BYTES] + ending
        if refuse_totals:
            self._refuse_totals(ending.decode(errors="replace"))
        if rest.strip():
            position, is_regular = self._first_open_quote(rest, len(rest))
            yield Block(_without_boms(rest) + b"\n", line, is_regular and position == len(rest))

    def rows_in(self, block: Block, strip: bool = True, keep_blank: bool = False) -> Iterator[Row]:
        """Each has one cell for each column. Repeats of the header are passed over."""
        width, header = len(self.columns), self.columns
        for line, cells in self._split(_decode(block.data, self.file), block.line):
            trimmed = [cell.strip() for cell in cells]
            if any(trimmed[width:]):
                raise DataError(
                    f"{self.file}, line {line}: {len(cells)} cells, but the table has {width} "
                    f"columns. Put quotes around any cell that holds {self.separator!r}, or name "
                    "the extra column."
                )
            if trimmed[:width] != header if any(trimmed) else keep_blank:
                cells = trimmed if strip or self.padded else cells
                yield line, cells[:width] + [""] * (width - len(cells))

    def with_header_checked(self, known: Collection[str]) -> "DelimitedFile":
        """For a table of any columns, where only the cells can show that there is no header."""
        keys = set(map(column_key, known))
        if not self.header_line or _count_known(self.columns, keys):
            return self
        headerless = replace(
            self, columns=[""] * len(self.columns), header_line=0, first_line=self.header_line
        )
        filled = [cell for cell in self.columns if cell]
        numbers = [cell for cell in filled if is_number(cell)]
        wholes = [cell for cell in numbers if cell.isdecimal()]
        if numbers == [str(at) for at in range(len(numbers))] and numbers:
            return self  # pandas numbers the columns that have no names.
        are_values = len(wholes) < len(numbers) or len(numbers) == len(filled)
        if are_values and not _may_be_names(numbers):
            return headerless
        if not numbers and not self._header_recurs():
            return self
        if _count_known(headerless.names, keys):
            return headerless
        raise DataError(
            f"Line {self.header_line} of {self.file} could be a header or a sample: "
            f"{some(self.columns, 8)}. Pass column_names= with a name for each of the "
            f"{len(self.columns)} columns. If the line is the header, list its own names."
        )

    def refuse_units(self) -> None:
        """Raise if the first row has only words, above columns of numbers."""
        rows = self._first_rows
        if len(rows) < 3 or len(self.columns) < 2 or any(map(is_number, rows[0][1])):
            return
        (line, first), *others = rows
        words = {at: cell for at, cell in enumerate(first) if cell.lower() not in _NO_UNIT}
        counts = [sum(is_number(cells[at]) for _, cells in others) for at in words]
        if counts and min(counts) > len(others) / 2:
            raise DataError(
                f"{self.file}, line {line}: the row holds words such as "
                f"{next(iter(words.values()))[:50]!r} above columns of numbers, so it gives names "
                "or units and is no sample. Delete it."
            )

    @cached_property
    def _first_rows(self) -> list[Row]:
        width, rows = len(self.columns), self._sample(_head(self.file))
        below = ((line, cells) for line, cells in rows if line >= self.first_line)
        return [
            (line, (cells + [""] * width)[:width]) for line, cells in below if cells != self.columns
        ]

    def _header_recurs(self) -> bool:
        """Whether most of the header's cells are values of their own columns too."""
        below = zip(*(cells for _, cells in self._first_rows), strict=True)
        recurring = sum(name in cells for name, cells in zip(self.names, below, strict=False))
        return 2 * recurring > len(self.columns)

    def _refuse_totals(self, ending: str) -> None:
        """A "Total" that occurs above the last row as well is a value like any other."""
        titles = [_title_of_totals(cells) for _, cells in self._split(ending, 1, is_part=True)]
        if titles and titles[-1] and not any(titles[:-1]):
            raise DataError(
                f"The last row of {self.file} says {titles[-1]!r}, so it holds totals and is no "
                "sample. Delete it or, if it is a sample, move it up."
            )

    def _refuse_differing_repeats(
        self, record: dict[str, str], cells: list[str], line: int
    ) -> None:
        for name, cell in zip(self.names, cells, strict=True):
            if record[name] != cell:
                raise DataError(
                    f"{self.file} has two columns called {name!r}, which differ on line {line}. "
                    "Rename one."
                )

    def _sample(self, head: str) -> list[Row]:
        """The first rows that are not blank, with stripped cells."""
        rows = (
            (line, [cell.strip() for cell in cells])
            for line, cells in self._split(head, 1, is_part=True)
            if not (line == 1 and cells[0].startswith("sep="))  # Excel's hint.
        )
        return list(islice((row for row in rows if any(row[1])), SAMPLE_ROWS))

    def _split(self, text: str, line: int, is_part: bool = False) -> Iterator[Row]:
        """All rows. If the text `is_part` of a file, a broken quote is text and no error."""
        position, separator = 0, None if self.separator == " " else self.separator
        while position < len(text):
            match = _LINE.match(text, position)
            assert match is not None
            if '"' in match[1]:
                cells, end = self._split_quoted(text, position, line, is_part)
                yield line, cells
                line += max(_count_lines(text[position:end].encode()), 1)
            else:
                end = match.end()
                if not _FENCE.fullmatch(match[1]):
                    yield line, match[1].split(separator) or [""]
                line += 1
            position = end

    def _split_quoted(
        self, text: str, start: int, line: int, is_part: bool
    ) -> tuple[list[str], int]:
        """The cells of the row at `start`, and where the next row starts."""
        quoted, plain = self._cell_patterns
        cells, position = [], start
        while True:
            match = quoted.match(text, position)
            if match and not self._is_lone_quote(text, start, match):
                cells.append(match[1].replace('""', '"'))
            else:
                match = plain.match(text, position)
                assert match is not None
                if match[1].startswith('"') and not (is_part or self.separator == "\t"):
                    raise DataError(
                        f"{self.file}, line {line}: a quoted cell does not end properly. Close "
                        'the quote, and write a quote inside a cell as "".'
                    )
                cells.append(match[1])
            position = match.end()
            if match["end"] is not None:
                return cells, position

    def _is_lone_quote(self, text: str, row_start: int, cell: re.Match[str]) -> bool:
        """Many programs write TSV without quoting. There, each line that is a whole row is one."""
        if self.separator != "\t" or len(self.columns) < 2 or not re.search("[\r\n]", cell[1]):
            return False
        last_line = _LINE.match(text, cell.end(1))
        assert last_line is not None
        lines = re.split(r"[\r\n]+", text[row_start : last_line.end(1)])
        return all(one.count("\t") == len(self.columns) - 1 and one[0] != "\t" for one in lines)

    @cached_property
    def _cell_patterns(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """For a quoted and a plain cell. Each takes in the separator or line break after it."""
        mark = r" \t" if self.separator == " " else re.escape(self.separator)
        pad = r"[ \t]*+" if self.separator == " " else " *+" if self.padded else ""
        follows = rf"(?:{pad}(?P<end>\r\n?|\n|\Z)|{pad if self.separator != ' ' else ''}[{mark}])"
        return (
            re.compile(rf'{pad}"((?:[^"]++|"")*+)"{follows}'),
            re.compile(rf"{pad}([^{mark}\r\n]*+){follows}"),
        )

    def _end_of_rows(self, data: bytes, stop: int) -> tuple[int, bool]:
        """The place after the last line break outside quotes, or 0; and `Block.is_regular`."""
        while end := _end_of_line_before(data, stop):
            stop, is_regular = self._first_open_quote(data, end)
            if stop == end:
                return end, is_regular
        return 0, False

    def _first_open_quote(self, data: bytes, stop: int) -> tuple[int, bool]:
        """Its place, or `stop` if there is none; and whether the quotes before it are regular."""
        position, is_regular = 0 if b'"' in data else stop, True
        while True:
            regular = self._regular_quotes.match(data, position, stop)
            assert regular is not None
            if not (quoted := _QUOTED.match(data, regular.end(), stop)):
                return regular.end(), is_regular
            ends_cell = data[quoted.end() : quoted.end() + 1] in self._cell_edges
            position, is_regular = quoted.end() if ends_cell else regular.end() + 1, False

    def _end_of_lone_quote(self, data: bytes, line: int) -> int:
        if self.separator == "\t" and (end := _end_of_line_before(data, len(data))):
            return end
        raise DataError(
            f"{self.file}, line {line}: the row is longer than {MAX_CSV_ROW_BYTES:,} bytes. "
            "Remove it or, if a quote was left open there, close it."
        )

    @property
    def _cell_edges(self) -> bytes:
        return self.separator.encode() + (b"\r\n " if self.padded else b"\r\n")

    @cached_property
    def _regular_quotes(self) -> re.Pattern[bytes]:
        """A quote opens a cell only at the cell's start. In TSV, it must close on the same line."""
        edge, inside = (
            re.escape(self._cell_edges),
            rb'[^"\r\n]' if self.separator == "\t" else b'[^"]',
        )
        cell = rb'(?<![^%s])"(?:%s++|"")*+"(?![^%s])' % (edge, inside, edge)
        return re.compile(rb'(?:[^"]++|%s|(?<=[^%s])")*+' % (cell, edge))


def open_delimited(
    given: Address,
    known: Collection[str] = (),
    is_data: Callable[[str], bool] | None = None,
    column_names: Sequence[str] | None = None,
    separator: str | None = None,
) -> DelimitedFile:
    """Opens a UTF-8 table, which may be compressed. Titles and blank rows may stand above it.

    Args:
        given: The file.
        known: Column names that the caller expects. They tell the header from a title as wide.
        is_data: Whether a cell is surely a value. A first row with such a cell and no known name
            is no header, and the columns are then unnamed.
        column_names: The names of the columns, for a file without a header.
        separator: By default the comma, semicolon, tab or bar that fits best. With
            `column_names`, it may also be spaces.
    """
    file, keys = File.at(given), set(map(column_key, known))
    head = _head(file)
    marks = separator or ("\t" if file.format == ".tsv" else "") + SEPARATORS
    marks += " " if column_names and not separator else ""
    samples = {mark: DelimitedFile(file, mark)._sample(head) for mark in marks}
    if not all(samples.values()):
        raise DataError(f"{file} is empty. It needs a header and at least one row.")
    if column_names:
        mark, line, cells = _first_row_of_width(samples, len(column_names), file)
    else:
        mark = max(samples, key=lambda one: _fit(samples[one], keys, one))
        line, cells = _header(samples[mark], keys)
    if len(cells) > MAX_COLUMNS:
        raise DataError(f"{file} has over {MAX_COLUMNS:,} columns. Save it as an array instead.")
    unpadded = DelimitedFile(file, mark, padded=False)._split(head, 1, is_part=True)
    from_header = (row for row in unpadded if row[0] >= line)
    as_written = next(from_header, (line, cells))[1]
    padded = mark == " " or any(cell != cell.strip(" ") for cell in as_written)
    if column_names and cells != (names := list(map(str, column_names))):
        return DelimitedFile(file, mark, names, 0, line, padded)
    if is_data and not column_names and any(map(is_data, cells)) and not _count_known(cells, keys):
        return DelimitedFile(file, mark, [""] * len(cells), 0, line, padded)
    height = 1 + sum(_count_lines(cell.encode()) for cell in as_written)
    return DelimitedFile(file, mark, cells, line, line + height, padded)


def _head(file: File) -> str:
    """The first lines."""
    with file.open() as stream:
        head = stream.read(SAMPLE_BYTES).removeprefix(codecs.BOM_UTF8)
        head += stream.readline(MAX_CSV_ROW_BYTES)
    if len(head) >= MAX_CSV_ROW_BYTES and not (
        head := head[: _end_of_line_before(head, len(head))]
    ):
        raise DataError(f"{file}, line 1: the row is longer than {MAX_CSV_ROW_BYTES:,} bytes.")
    return _decode(head, file)


def _without_boms(rows: bytes) -> bytes:
    """Files that were joined with `cat` have a byte-order mark before each later header."""
    if codecs.BOM_UTF8[0] not in rows:  # One byte is far quicker to look for.
        return rows
    return rows.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")


def _decode(data: bytes, file: File) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise DataError(f"{file} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from None


def _end_of_line_before(data: bytes, stop: int) -> int:
    return data.rfind(b"\n", 0, stop) + 1 or data.rfind(b"\r", 0, max(stop - 1, 0)) + 1


def _count_lines(data: bytes) -> int:
    """NumPy counts several times faster than `bytes.count`, and lets other threads run."""
    if b"\r" in data:
        return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _title_of_totals(cells: list[str]) -> str | None:
    """The first filled cell, if it is a word like "Total" and only numbers follow."""
    filled = filter(None, map(str.strip, cells))
    title = next(filled, "")
    if not _TOTALS.fullmatch(title):
        return None
    sums = list(filled)
    return title if sums and all(map(is_number, sums)) else None


def _may_be_names(numbers: list[str]) -> bool:
    """Numbers in order may name columns, as years and wavelengths do."""
    if not all(re.fullmatch(r"\d+([.,]\d+)?", cell) for cell in numbers):
        return False
    values = [float(cell.replace(",", ".")) for cell in numbers]
    steps = {(after > before) - (after < before) for before, after in pairwise(values)}
    if not all(map(str.isdecimal, numbers)):
        return len(values) >= _LONG_SERIES and steps in ({1}, {-1})
    return steps <= {1} or (steps == {-1} and min(values) > _EARLIEST_YEAR)


def _count_known(cells: Sequence[str], keys: set[str]) -> int:
    return sum(column_key(cell) in keys for cell in cells if cell) if keys else 0


def _usual_width(sample: list[Row]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    return Counter(len(cells) for _, cells in sample).most_common(1)[0]


def _first_row_of_width(
    samples: dict[str, list[Row]], width: int, file: File
) -> tuple[str, int, list[str]]:
    """The separator that gives most rows that many cells, and the first row that is no title."""
    mark = max(samples, key=lambda one: sum(len(cells) == width for _, cells in samples[one]))
    if not any(len(cells) == width for _, cells in samples[mark]):
        best = samples[max(samples, key=lambda one: _fit(samples[one], set(), one))]
        raise DataError(
            f"column_names has {width} names, but the rows of {file} have "
            f"{_usual_width(best)[0]} cells. Give one name for each column."
        )
    return mark, *next(row for row in samples[mark] if len(row[1]) >= min(width, 2))


def _fit(sample: list[Row], keys: set[str], mark: str) -> tuple[float, ...]:
    """How well a separator explains the file: it splits rows, shows known names, and is regular.

    Tabs win a tie, since text seldom holds them.
    """
    width, count = _usual_width(sample)
    known = _count_known(_header(sample, keys)[1], keys)
    return width > 1 or known > 1, known, count / len(sample), mark == "\t", width


def _header(sample: list[Row], keys: set[str]) -> Row:
    """The first row as full as the data, or the best match for the known names above the data."""
    filled = [sum(map(bool, cells)) for _, cells in sample]
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    # One short of full is allowed: pandas leaves the name of its index column empty.
    least = max(usual - 1, min(usual, 2))
    first_full = next(at for at, count in enumerate(filled) if count >= least)
    known = [
        _count_known(cells, keys) if count >= min(usual, 2) else 0
        for (_, cells), count in zip(sample, filled, strict=True)
    ]
    best = known.index(max(known))
    if not known[best]:
        return sample[first_full]
    # A known word that recurs in its column, such as a class called "label", is data.
    words = [tuple(cell for cell in cells if column_key(cell) in keys) for _, cells in sample]
    is_value = known[best] < 2 and any(
        word == words[best] and cells != sample[best][1]
        for word, (_, cells) in zip(words, sample, strict=True)
    )
    return sample[first_full if is_value else best]
