"""Tokenised documents. They are checked and dropped whole, before they are cut into windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.derived import Pieces, derive
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache
from datamodules.loading.rows import Rows
from datamodules.sources.origins import Origin
from datamodules.text.quality.corpus import Corpus

_COPIED_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Documents:
    """All tokens, in the cache, and where each document starts in them."""

    tokens: Shard
    starts: np.ndarray

    @cached_property
    def corpus(self) -> Corpus:
        assert self.tokens.file is not None
        lengths = np.diff(self.starts, append=len(self.tokens))
        return Corpus(self.tokens.file.path.parent, self.tokens.array, self.starts, lengths)

    def only(self, rows: Rows, cache: Cache) -> "Documents":
        """These documents, end to end. If some are gone, that takes a second cache entry."""
        if len(rows) == len(self.starts):
            return self

        def compute() -> Pieces:
            kept = rows.array()
            starts, lengths = self.starts[kept], self.corpus.lengths[kept]
            yield "starts", np.cumsum(lengths) - lengths
            ends_run = np.diff(kept, append=-1) != 1
            runs = zip(starts[np.roll(ends_run, 1)], (starts + lengths)[ends_run], strict=True)
            for start, stop in runs:
                for at in range(start, stop, _COPIED_AT_ONCE):
                    yield "tokens", self.tokens.array[at : min(at + _COPIED_AT_ONCE, stop)]

        arrays = derive(
            cache, "tokens-kept", Column([self.tokens]), {"rows": rows.digest()}, compute
        )
        tokens = arrays["tokens"]
        return Documents(tokens.view(tokens.array, self.tokens.name), arrays["starts"].array)


class DocumentNames(Sequence[str]):
    """Each as "file:line", as "file:3" for a plain file's third, or as "train/0" in a list.

    Args:
        origins: Where they were read from.
        places: For each document, the index of its origin and its number there.
    """

    def __init__(self, origins: Sequence[Origin], places: np.ndarray) -> None:
        self._namers, self._places = [origin.namer for origin in origins], places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, row: Any) -> Any:
        origin, number = self._places[row].tolist()
        return self._namers[origin](number)
