"""Knows images by their bytes, so that moving or copying them costs no decoding."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.cache import Entry, digest
from datamodules.loading.threads import map_on_threads

_THREADS, _ROWS_AT_ONCE = 16, 32


@dataclass(frozen=True)
class RowContents:
    """The `Content` of an entry that has a record, with a "version", for each row of a listing.

    Attributes:
        records: The name of the file that holds them.
        is_same: Given an entry, a row and its record, reads the row's file and compares it.
    """

    source: str
    versions: np.ndarray
    records: str
    is_same: Callable[[Entry, int, np.void], bool]

    def outline(self) -> Any:
        return len(self.versions)

    def record(self, earlier: list[Any]) -> Any:
        return digest(self.source)

    def is_in(self, entry: Entry) -> bool:
        records = entry.mapped(self.records).array
        # Only within one source does a version vouch for a file.
        is_elsewhere = entry.manifest["content"] != digest(self.source)
        rows = np.flatnonzero(is_elsewhere | (records["version"] != self.versions)).tolist()

        def are_same(first: int) -> bool:
            some = rows[first : first + _ROWS_AT_ONCE]
            return all(self.is_same(entry, row, records[row]) for row in some)

        firsts = range(0, len(rows), _ROWS_AT_ONCE)
        with closing(map_on_threads(are_same, firsts, _THREADS, _THREADS, True)) as answers:
            return all(answers)
