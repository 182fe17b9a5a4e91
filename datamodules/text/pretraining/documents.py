"""Tokenised documents. They are checked and dropped whole, before they are cut into windows."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.derived import Results, derive
from datamodules.arrays.grouping import grouped
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache, Entry
from datamodules.loading.rows import Rows
from datamodules.readers.origins import Origin
from datamodules.text.quality.corpus import Corpus

TOKENS = "tokens.npy"
_COPIED_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Documents:
    """All tokens, in the cache.

    Attributes:
        starts: Where each document starts in them.
        hashes: Equal documents have equal hashes.
    """

    entry: Entry
    tokens: Shard
    starts: np.ndarray
    hashes: np.ndarray

    @classmethod
    def in_entry(cls, entry: Entry, name: str) -> "Documents":
        starts, hashes = (entry.mapped(file).array for file in ("starts.npy", "hashes.npy"))
        return cls(entry, Shard.in_entry(entry, TOKENS, name), starts, hashes)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.tokens))

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.entry.folder, self.entry.mapped(TOKENS), self.starts, self.lengths)

    def starts_among(self, rows: Rows) -> np.ndarray:
        """Where these documents start once they are laid end to end."""
        if len(rows) == len(self.starts):
            return self.starts
        lengths = self.lengths[rows.array()]
        return np.cumsum(lengths) - lengths

    def tokens_of(self, rows: Rows, cache: Cache) -> Shard:
        """These documents, end to end. If some are gone, that takes a second cache entry."""
        if len(rows) == len(self.starts):
            return self.tokens

        def pieces() -> Iterator[np.ndarray]:
            kept = rows.array()
            starts, stops = self.starts[kept], self.starts[kept] + self.lengths[kept]
            ends_run = np.diff(kept, append=-1) != 1
            for start, stop in zip(starts[np.roll(ends_run, 1)], stops[ends_run], strict=True):
                for at in range(start, stop, _COPIED_AT_ONCE):
                    yield self.tokens.span(at, min(at + _COPIED_AT_ONCE, stop))

        def compute() -> Results:
            groups = grouped(pieces(), len, _COPIED_AT_ONCE)
            return ({"tokens": np.concatenate(group)} for group in groups)

        columns, settings = [Column([self.tokens])], {"rows": rows.digest()}
        tokens = derive(cache, "tokens-kept", columns, settings, compute, ["tokens"])["tokens"]
        return tokens.view(tokens.array, self.tokens.name)


class DocumentNames(Sequence[str]):
    """Each as "file:line", as "file:3" for a plain file's third, or as "train/0" in a list.

    Args:
        origins: Where they were read from.
        counts: How many each origin has.
        numbers: Each document's number in its origin.

    Attributes:
        stops: For each origin, the row after its last document.
    """

    def __init__(self, origins: Sequence[Origin], counts: list[int], numbers: np.ndarray) -> None:
        self._namers, self._numbers = [origin.namer for origin in origins], numbers
        self.stops = list(accumulate(counts))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, row: Any) -> Any:
        number = int(self._numbers[row])
        return self._namers[bisect_right(self.stops, row % len(self))](number)

    def origin_of(self, row: int) -> str:
        return self._namers[bisect_right(self.stops, row)].origin
