"""Applies the user's `convert` function to the rows of an origin.

A function can depend on anything: a helper, a global, a file. So the cache is keyed by what it
returns, not by its code, and it runs whenever the data is opened. Only rows whose results have
changed are tokenised again. It runs in this process, once for each row and in order, so it need
not pickle and may keep state.
"""

import pickle
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import xxhash

from datamodules.errors import SampleError
from datamodules.readers.json_rows import Chunk, Unreadable, as_json_line
from datamodules.readers.origins import Origin
from datamodules.sources.ledger import Ledger
from datamodules.text.chat.formats.chat import BadChat, show_row
from datamodules.text.chat.formats.fields import Reading
from datamodules.text.chat.formats.names import RowFormat
from datamodules.text.inputs import Found
from datamodules.text.split_cells import SplitCells


class _WatchedRow(dict[str, Any]):
    """A row that notes which of its columns are read."""

    def __init__(self, row: dict[str, Any]) -> None:
        super().__init__(row)
        self.unread = dict(row)

    def __getitem__(self, name: str) -> Any:
        self.unread.pop(name, None)
        return super().__getitem__(name)

    def get(self, name: str, *default: Any) -> Any:
        self.unread.pop(name, None)
        return super().get(name, *default)

    def pop(self, name: str, *default: Any) -> Any:
        self.unread.pop(name, None)
        return super().pop(name, *default)

    def __iter__(self) -> Iterator[str]:  # With this, `dict(row)` and `**row` use `__getitem__`.
        return super().__iter__()

    def items(self) -> Any:
        self.unread.clear()
        return super().items()

    def values(self) -> Any:
        self.unread.clear()
        return super().values()


class Converter:
    """The function's results wait in one temporary file, until this is closed."""

    def __init__(self, convert: Callable[[Any], Any], rows: RowFormat, cells: SplitCells) -> None:
        self._convert, self._decides_split = convert, cache(cells.uses)
        self._reading = Reading(rows)
        self._file = tempfile.SpooledTemporaryFile(max_size=1 << 16)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def apply(self, splits: dict[str, Found], ledger: Ledger) -> dict[str, Found]:
        """The ledger is told of the columns that the function neither reads nor passes on."""
        converted = {}
        for split, found in splits.items():
            origins = list(map(self._converted_origin, found.origins))
            converted[split] = replace(found, name=f"{found.name}, converted", origins=origins)
        ledger.merge(self._reading.ledger.state())
        return converted

    def _converted_origin(self, origin: Origin) -> Origin:
        stamp, starts = xxhash.xxh3_128(), []
        for chunk in origin.chunks(self._reading.format.known_columns):
            rows = list(chunk)
            results = [self._converted_row(row, origin.namer(number)) for number, row in rows]
            saved = pickle.dumps(Chunk([number for number, _ in rows], results))
            stamp.update(saved)
            starts.append(self._file.tell())
            self._file.write(saved)

        def chunks(_: Collection[str]) -> Iterator[Chunk]:
            for start in starts:
                self._file.seek(start)
                yield pickle.load(self._file)

        return replace(origin, stamp=stamp.hexdigest(), chunks=chunks)

    def _converted_row(self, row: Any, item: str) -> Any:
        if type(row) is Unreadable:
            return row
        given = _WatchedRow(row) if type(row) is dict else row
        try:
            result = self._convert(given)
        except Exception as error:
            raise SampleError(
                f"convert failed on {item} with {error!r}. The row is {show_row(row)}. "
                "To leave a row out, return None."
            ) from error
        if result is None:
            return BadChat("convert returned None", "left out by convert")
        if type(row) is dict:
            reading = self._reading
            reading.item = item
            reading.ledger.ignored.update(reading.ledger.ignore & row.keys())
            if kept := {name: value for name, value in row.items() if self._decides_split(name)}:
                result = {"messages": result} if isinstance(result, list) else result
                result = kept | result if isinstance(result, dict) else result
            passed_on = result if isinstance(result, dict) else ()
            unread = {name: value for name, value in given.unread.items() if name not in passed_on}
            reading.close(unread, "column")
        return as_json_line(result)
