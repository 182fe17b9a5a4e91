"""Applies the user's `convert` function to the rows of an origin.

A function can depend on anything: a helper, a global, a file. So the cache is keyed by what it
returns, not by its code, and it runs whenever the data is opened. Only rows whose results have
changed are tokenised again. It runs in this process, once for each row and in order, so it need
not pickle and may keep state.
"""

import pickle
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import xxhash

from datamodules.errors import SampleError
from datamodules.readers.json_rows import Chunk, Unreadable, as_json_line
from datamodules.readers.origins import Origin
from datamodules.text.chat.formats.chat import LeftOut, show_row
from datamodules.text.chat.formats.fields import Reading
from datamodules.text.chat.formats.reader import ChatReader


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


def converted(
    origin: Origin,
    convert: Callable[[Any], Any],
    reader: ChatReader,
    open_files: ExitStack,
    keep: Callable[[str], bool] = lambda column: False,
) -> Origin:
    """An origin of the function's results, which wait in a temporary file.

    The columns to `keep`, such as those that give the split, pass from a row to its result.
    """
    reading = reader.reading
    file = open_files.enter_context(tempfile.SpooledTemporaryFile(max_size=1 << 16))  # noqa: SIM115
    stamp, count = xxhash.xxh3_128(), 0
    for chunk in origin.chunks(reader.format.known_columns):
        numbers, results = [], []
        for number, row in chunk:
            reading.item = origin.namer(number)
            numbers.append(number)
            results.append(
                row if type(row) is Unreadable else _convert(row, convert, reading, keep)
            )
        saved = pickle.dumps(Chunk(numbers, results))
        stamp.update(saved)
        file.write(saved)
        count += 1

    def chunks(_: Collection[str]) -> Iterator[Chunk]:
        file.seek(0)
        return (pickle.load(file) for _ in range(count))

    return replace(origin, stamp=stamp.hexdigest(), chunks=chunks)


def _convert(
    row: Any, convert: Callable[[Any], Any], reading: Reading, keep: Callable[[str], bool]
) -> Any:
    given = _WatchedRow(row) if type(row) is dict else row
    try:
        result = convert(given)
    except Exception as error:
        raise SampleError(
            f"convert failed on {reading.item} with {error!r}. The row is {show_row(row)}. "
            "To leave a row out, return None."
        ) from error
    if result is None:
        return LeftOut()
    if type(row) is dict:
        reading.ledger.ignored.update(reading.ledger.ignore & row.keys())
        if kept := {name: value for name, value in row.items() if keep(name)}:
            result = {"messages": result} if isinstance(result, list) else result
            result = kept | result if isinstance(result, dict) else result
        # The reader accounts for columns that are passed on, whether or not they were looked at.
        passed_on = result if isinstance(result, dict) else ()
        unread = {name: value for name, value in given.unread.items() if name not in passed_on}
        reading.close(unread, "column")
    return as_json_line(result)
