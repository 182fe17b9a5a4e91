"""An ascending set of row numbers that stays small when it is nearly all of them."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from datamodules.loading.hashing import hash_numbers

_CHUNK_ROWS = 1 << 16
_MOST_LISTED_ROWS = 1 << 22
_INDEX_BITS = 17


class Rows:
    """`Rows(n)` is every row below n; `Rows.of(numbers)` and `without` give fewer."""

    def __init__(self, stop: int, start: int = 0) -> None:
        self._start, self._stop = start, stop
        self._gaps = np.empty(0, np.int64)
        self._listed: np.ndarray | None = None

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Rows":
        rows = cls(0)
        rows._listed = _ascending(numbers)
        return rows

    def __len__(self) -> int:
        if self._listed is not None:
            return len(self._listed)
        return self._stop - self._start - len(self._gaps)

    def take(self, positions: np.ndarray) -> np.ndarray:
        """The rows at these positions: of rows 0, 2 and 3, position 1 is row 2."""
        if self._listed is not None:
            return self._listed.take(positions)
        rows = positions + self._start
        if len(self._gaps):
            rows += self._gaps_before(rows)
        return rows

    def between(self, start: int, stop: int) -> "Rows":
        """The rows at the positions from `start` up to `stop`."""
        if self._listed is not None or start >= stop:
            return Rows.of(self.take(np.arange(start, stop)))
        first, last = self.take(np.array([start, stop - 1])).tolist()
        return Rows(last + 1, first).without(self._gaps)

    def without(self, numbers: np.ndarray) -> "Rows":
        if not len(numbers):
            return self
        if self._listed is not None or len(self) <= _MOST_LISTED_ROWS:
            rows = self.array()
            return Rows.of(rows[~np.isin(rows, numbers)])
        fewer = Rows(self._stop, self._start)
        inside = numbers[(numbers >= self._start) & (numbers < self._stop)]
        fewer._gaps = _ascending(np.concatenate([self._gaps, inside]))
        return fewer

    def array(self) -> np.ndarray:
        return self.take(np.arange(len(self))) if self._listed is None else self._listed

    def chunks(self, size: int = _CHUNK_ROWS) -> Iterator[np.ndarray]:
        for start in range(0, len(self), size):
            yield self.take(np.arange(start, min(start + size, len(self))))

    def spread(self, count: int) -> list[int]:
        """Up to `count` rows, evenly spaced from the first to the last."""
        return self.take(np.unique(np.linspace(0, len(self) - 1, count, dtype=np.int64))).tolist()

    def count_by(self, labels: np.ndarray, num_classes: int = 0) -> np.ndarray:
        """How many of these rows each class has."""
        counts = np.zeros(num_classes, np.int64)
        for chunk in self.chunks():
            more = np.bincount(labels[chunk], minlength=len(counts))
            more[: len(counts)] += counts
            counts = more
        return counts

    def digest(self) -> str:
        held = self._gaps if self._listed is None else self._listed
        return f"{self._start}:{self._stop}:{xxhash.xxh3_64_hexdigest(held.data)}"

    def _gaps_before(self, places: np.ndarray) -> np.ndarray:
        thresholds, shift, by_block = self._gap_index
        counts = by_block.take(places >> shift)
        unsure = np.flatnonzero(counts < 0)
        counts[unsure] = np.searchsorted(thresholds, places[unsure], side="right")
        return counts

    @cached_property
    def _gap_index(self) -> tuple[np.ndarray, int, np.ndarray]:
        """Most blocks of places hold no gap, so a table spares most of the binary searches."""
        thresholds = self._gaps - np.arange(len(self._gaps))
        shift = max(self._stop.bit_length() - _INDEX_BITS, 0)
        edges = np.searchsorted(thresholds, np.arange((self._stop >> shift) + 2) << shift)
        return thresholds, shift, np.where(edges[:-1] == edges[1:], edges[:-1], -1)


class Scattered(Rows):
    """One random row from each of `count` equal intervals of `whole` or, with `rest`, the others.

    Both are arithmetic, so a tenth of a billion rows can be held out without being listed.
    """

    def __init__(self, whole: Rows, count: int, key: int, rest: bool = False) -> None:
        super().__init__(len(whole) - count if rest else count)
        self.whole, self.count, self.key, self.rest = whole, count, key, rest

    def complement(self) -> "Scattered":
        return Scattered(self.whole, self.count, self.key, not self.rest)

    def take(self, positions: np.ndarray) -> np.ndarray:
        if not self.rest:
            return self.whole.take(self._picks(positions))
        intervals = self._scaled(positions + 1, self.count, len(self), less=1)
        places = positions + intervals
        return self.whole.take(places + (places >= self._picks(intervals)))

    def without(self, numbers: np.ndarray) -> Rows:
        return Rows.of(self.array()).without(numbers) if len(numbers) else self

    def between(self, start: int, stop: int) -> Rows:
        return Rows.of(self.take(np.arange(start, stop)))

    def digest(self) -> str:
        return f"{self.whole.digest()}:{self.count}:{self.key}:{self.rest}"

    def _picks(self, intervals: np.ndarray) -> np.ndarray:
        starts = self._scaled(intervals, len(self.whole), self.count)
        stops = self._scaled(intervals + 1, len(self.whole), self.count)
        draws = (hash_numbers(self.key, intervals) >> np.uint64(1)).view(np.int64)
        return starts + draws % (stops - starts)

    @staticmethod
    def _scaled(numbers: np.ndarray, times: int, over: int, less: int = 0) -> np.ndarray:
        """`(numbers * times - less) // over`, also where the product overflows."""
        near = (numbers * (times / over)).astype(np.int64)
        return near + (numbers * times - less - near * over) // over


class RowList(Sequence[int]):
    """`Rows` as a sequence of Python numbers, looked up when asked for."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: Any) -> Any:
        rows = self.rows.take(np.array(range(len(self))[position], np.int64, ndmin=1)).tolist()
        return rows if isinstance(position, slice) else rows[0]


def _ascending(numbers: np.ndarray) -> np.ndarray:
    ordered = np.sort(np.asarray(numbers, np.int64))
    return ordered[np.diff(ordered, prepend=-1) > 0]
