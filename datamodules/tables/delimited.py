"""Cuts a CSV or TSV file into blocks of whole rows, so that Arrow can parse several at once."""

import io
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from datamodules.errors import DataError
from datamodules.sources import tables
from datamodules.sources.files import File
from datamodules.tables import cells

BLOCK_BYTES = 4 << 20
_TAIL_BYTES = 1 << 14
_CATEGORY = pa.dictionary(pa.int32(), pa.string())
_NULLS = [spelt for word in cells.NO_NUMBER for spelt in (word, word.upper())] + ["NaN", "None"]


class DelimitedFile:
    """`known` has the names of columns that the file is expected to have."""

    def __init__(self, file: File, known: Collection[str]) -> None:
        table = tables.read_table(file, known)
        if _are_values(table.columns):
            table = tables.read_table(file, known, is_data=lambda cell: True)
        table.refuse_units()
        self.table = table
        self.names = [name or tables.unnamed_column(at) for at, name in enumerate(table.columns)]
        tables.refuse_repeated_columns(self.names, file)
        # A quote opens a cell only at the cell's start. The match ends at one that stays open.
        edge = re.escape(table.delimiter.encode()) + (rb"\r\n " if table.padded else rb"\r\n")
        self._closed_cells = re.compile(
            rb'(?:[^"]++|(?<![^%s])"(?:[^"]++|"")*+"|(?<=[^%s])")*+' % (edge, edge)
        )

    def blocks(self) -> Iterator[bytes]:
        """The file from its header on."""
        with self.table.file.open() as stream:
            rest = stream.read(max(BLOCK_BYTES, 4 * tables.SAMPLE_CHARACTERS))
            lines_above = (self.table.header_line or self.table.first_line) - 1
            above = re.match(rb"(\xef\xbb\xbf)?([^\r\n]*+(\r\n?+|\n)){%d}" % lines_above, rest)
            rest = rest[above.end() if above else 0 :]
            while more := stream.read(BLOCK_BYTES):
                end = self._end_of_rows(rest)
                if end:
                    yield rest[:end]
                elif len(rest) > tables.MAX_ROW_CHARACTERS:
                    self._refuse("a row is too long")
                rest = b"".join([memoryview(rest)[end:], more])
        self.table.refuse_totals_in(rest[-_TAIL_BYTES:].decode(errors="replace"))
        ending = rest[-_TAIL_BYTES:]
        rest = rest[: len(rest) - len(ending)] + re.sub(rb"(?<=[\r\n])```\s*$", b"", ending)
        if rest.strip():
            if b'"' in rest and self._open_quote(rest, len(rest)) < len(rest):
                self._refuse("a quote is not closed")
            yield rest

    def parse(
        self, block: bytes, marks: Mapping[str, str | None], categories: Collection[str]
    ) -> Any:
        """An Arrow table, in which any column may still be text.

        Args:
            marks: The decimal mark of each numeric column.
            categories: The columns with few different values.
        """
        as_text = dict.fromkeys(self.names, pa.string())
        mark = "," if "," in marks.values() else "."
        typed = as_text | dict.fromkeys(categories, _CATEGORY)
        typed |= {name: pa.float64() for name, own in marks.items() if own == mark}
        for types in () if self.table.padded else (typed, as_text):
            try:
                rows = csv.read_csv(
                    pa.BufferReader(block),
                    csv.ReadOptions(
                        use_threads=False, block_size=len(block) + 1, column_names=self.names
                    ),
                    csv.ParseOptions(
                        delimiter=self.table.delimiter, newlines_in_values=b'"' in block
                    ),
                    csv.ConvertOptions(column_types=types, null_values=_NULLS, decimal_point=mark),
                )
            except pa.ArrowInvalid:
                continue
            is_blank = self._equal_rows(rows, [""] * len(self.names))
            if types is typed and marks and is_blank.any():
                continue  # Only as text can a blank row be told from one that says "N/A".
            is_header = self._equal_rows(rows, self.table.columns)
            # With one column, an empty cell is a missing value.
            unwanted = is_header | is_blank if len(self.names) > 1 else is_header & ~is_blank
            return rows.filter(~unwanted) if unwanted.any() else rows
        return self._parse_uneven(block)

    def _parse_uneven(self, block: bytes) -> Any:
        """Arrow takes neither rows of several widths nor spaces before a quote."""
        try:
            rows = list(self.table.rows_in(io.StringIO(block.decode(), newline="")))
        except (DataError, UnicodeDecodeError) as error:
            self._refuse(str(error))
        columns = ([row[at] for row in rows] for at in range(len(self.names)))
        return pa.table([pa.array(column, pa.string()) for column in columns], self.names)

    def _equal_rows(self, rows: Any, texts: list[str]) -> np.ndarray:
        equal = np.ones(len(rows), bool)
        for column, text in zip(map(cells.whole, rows.columns), texts, strict=True):
            if cells.is_number(column.type):
                equal &= cells.flags(column.is_null()) & (text == "")
            else:
                equal &= cells.flags(pc.equal(pc.utf8_trim_whitespace(cells.as_text(column)), text))
            if not equal.any():
                break
        return equal

    def _end_of_rows(self, data: bytes) -> int:
        """The place after the last line break that is not within quotes, or 0."""
        stop = len(data)
        while end := data.rfind(b"\n", 0, stop) + 1 or data.rfind(b"\r", 0, stop) + 1:
            stop = self._open_quote(data, end) if b'"' in data else end
            if stop == end:
                break
        return end

    def _open_quote(self, data: bytes, stop: int) -> int:
        closed = self._closed_cells.match(data, 0, stop)
        assert closed is not None
        return closed.end()

    def _refuse(self, cause: str) -> NoReturn:
        deque(self.table.rows(), maxlen=0)  # Reading from the top gives an error with its line.
        raise DataError(f"{self.table.file} cannot be read as a table: {cause}.")


def _are_values(header: list[str]) -> bool:
    """Years can be names, and so can the 0, 1, 2 that pandas gives to columns without any."""
    filled = [cell for cell in header if cell]
    if all(cell.isdecimal() for cell in filled) and len(filled) > 1:
        return any(int(right) != int(left) + 1 for left, right in pairwise(filled))
    numbers = [cell for cell in filled if tables.is_number(cell)]
    has_decimals = any(not cell.isdecimal() for cell in numbers)
    return has_decimals or (len(numbers) == len(filled) and filled != ["0"])
