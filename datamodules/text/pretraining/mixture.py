"""Several corpora as one stream of windows, each with its share of an epoch."""

from collections.abc import Iterator, Sequence

import numpy as np

from datamodules.arrays.column import Column
from datamodules.cache import Cache
from datamodules.errors import DataError
from datamodules.loading.order import ByQuota, apportion
from datamodules.loading.rows import Rows
from datamodules.text.pretraining.stream import TokenStream


class JoinedStream(TokenStream):
    """The windows of one corpus after another. Each ends with its own padded window.

    Places are counted as if that padding were tokens, so window `i` still begins at `i * seq_len`.

    Attributes:
        first_rows: The first window of each corpus, and then the number of windows.
    """

    def __init__(self, corpora: Sequence[TokenStream]) -> None:
        self.corpora, self.seq_len = corpora, corpora[0].seq_len
        self.tokens = Column([shard for corpus in corpora for shard in corpus.tokens.shards])
        self.first_rows = np.cumsum([0, *map(len, corpora)])
        windows = []
        for corpus in corpora:
            has_lone_token = len(corpus) < len(corpus.windows)
            windows += corpus.windows.shards[:-1] if has_lone_token else corpus.windows.shards
        self.windows = Column(windows)
        self._begins = self.first_rows[:-1] * self.seq_len
        sizes = [min(len(corpus.tokens), len(corpus) * self.seq_len) for corpus in corpora]
        self._ends = self._begins + sizes
        starts = [
            begin + corpus.starts[corpus.starts < size]
            for corpus, begin, size in zip(corpora, self._begins, sizes, strict=True)
            if corpus.starts is not None
        ]
        self.starts = np.concatenate(starts) if starts else None

    def __len__(self) -> int:
        return len(self.windows)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        ends = self._ends[self.first_rows.searchsorted(rows, side="right") - 1]
        return np.where(rows < 0, 0, np.minimum(ends - rows * self.seq_len, self.seq_len))

    def describe_place(self, place: int) -> str:
        corpus = int(self._begins.searchsorted(place, side="right")) - 1
        return self.corpora[corpus].describe_place(place - self._begins[corpus])

    def check_ids(self, limit: int | None, cache: Cache) -> None:
        for corpus in self.corpora:
            corpus.check_ids(limit, cache)

    def rows_at(self, places: np.ndarray) -> np.ndarray:
        token_starts = np.cumsum([0, *(len(corpus.tokens) for corpus in self.corpora)])
        corpora = token_starts.searchsorted(places, side="right") - 1
        return self.first_rows[corpora] + (places - token_starts[corpora]) // self.seq_len


def mixed_order(stream: JoinedStream, rows: Rows, weights: np.ndarray, shuffle: bool) -> ByQuota:
    """An epoch of as many windows as `rows` has, drawn from the corpora by their weights."""
    numbers = np.arange(len(weights), dtype=np.min_scalar_type(len(weights)))
    corpus_of_row = np.repeat(numbers, np.diff(stream.first_rows))
    order = ByQuota(rows, corpus_of_row, apportion(weights, len(rows)), shuffle)
    for corpus in np.flatnonzero((order.sizes == 0) & (weights > 0))[:1]:
        name = stream.corpora[corpus].tokens.name
        raise DataError(f"{name} has a weight but no training windows. Remove it, or raise subset.")
    return order


def describe_mixture(stream: JoinedStream, order: ByQuota) -> Iterator[str]:
    for corpus, size, quota in zip(stream.corpora, order.sizes, order.quotas, strict=True):
        yield (
            f"weights: {corpus.tokens.name} gives {quota / len(order):.1%} of an epoch, "
            f"{quota:,} windows drawn from its {size:,}."
        )
