"""The tokens of many files as one stream, cut into windows."""

from collections.abc import Iterator, Sequence

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.derived import Results, derive
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache
from datamodules.errors import DataError

# Any more are checked batch by batch alone, so that opening them stays instant.
MOST_TOKENS_CHECKED_AT_ONCE = 1 << 28


class TokenStream:
    """Window `i` is tokens `i * seq_len` to `(i + 1) * seq_len`, whichever files they are in.

    Attributes:
        windows: Whole windows as views of the files. The few that span two, and the last one,
            which is padded, are copies.
        starts: Where documents start, ascending, if attention is kept within them.
    """

    def __init__(self, tokens: Column, seq_len: int, starts: np.ndarray | None = None) -> None:
        self.tokens, self.seq_len, self.starts = tokens, seq_len, starts
        if len(tokens) < 2:
            raise DataError(f"{tokens.name} holds one token, and so nothing to predict.")
        self.windows = Column(list(self._cut()))

    def __len__(self) -> int:
        """A last window of one token is none: it has nothing to predict."""
        return len(self.windows) - (len(self.tokens) % self.seq_len == 1)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """The tokens in each window. A filler row, -1, has none."""
        return np.minimum(len(self.tokens) - rows * self.seq_len, self.seq_len) * (rows >= 0)

    def starts_inside(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first of `starts` that lies after each window's first token, and how many do."""
        assert self.starts is not None
        begins = rows * self.seq_len
        firsts = np.searchsorted(self.starts, begins, side="right")
        return firsts, np.maximum(
            np.searchsorted(self.starts, begins + self.lengths(rows)) - firsts, 0
        )

    def refuse_ids_beyond(self, limit: int | None, ids: np.ndarray, places: Sequence[int]) -> None:
        """`ids` has a row of tokens from each of these places in the stream."""
        has_negative = ids.dtype.kind != "u" and ids.min() < 0
        if not has_negative and (limit is None or ids.max() < limit):
            return
        row, at = np.argwhere((ids < 0) | (ids >= (limit or np.inf)))[0]
        where = self.describe_place(places[row] + at)
        bound = f"the vocabulary has {limit:,} tokens" if limit else "ids cannot be negative"
        raise DataError(
            f"The id of {where} is {ids[row, at]:,}, but {bound}. Use the tokenizer that wrote the "
            "file, check dtype, or raise vocab_size and resize the model's embeddings."
        )

    def describe_place(self, place: int) -> str:
        return self.tokens.describe_row(place).replace("row", "token", 1)

    def rows_at(self, places: np.ndarray) -> np.ndarray:
        """The window that holds each of these tokens."""
        return places // self.seq_len

    def check_ids(self, limit: int | None, cache: Cache) -> None:
        if limit is None or len(self.tokens) > MOST_TOKENS_CHECKED_AT_ONCE:
            return
        places = derive(cache, "token-range", [self.tokens], {}, self._extremes)["places"].checked()
        ids = np.array([self.between(place, place + 1) for place in places.tolist()])
        self.refuse_ids_beyond(limit, ids, places.tolist())

    def between(self, start: int, stop: int) -> np.ndarray:
        return np.asarray(self.tokens.span(start, stop), self.tokens.dtype)

    def _extremes(self) -> Results:
        for start, block in self.tokens.blocks():
            yield {"places": start + np.array([block.argmin(), block.argmax()])}

    def _cut(self) -> Iterator[Shard]:
        size, done = self.seq_len, 0
        for shard, start in zip(self.tokens.shards, self.tokens.starts.tolist(), strict=False):
            stop = start + len(shard)
            if done < stop and (count := (stop - done) // size):
                whole = shard.array[done - start :][: count * size]
                yield shard.view(whole.reshape(count, size))
                done += count * size
            if done < stop:
                ids = self.between(done, min(done + size, len(self.tokens)))
                yield Shard(np.pad(ids, (0, size - len(ids)))[None], shard.name)
                done += size


def starts_after(tokens: Column, stop_id: int, cache: Cache) -> np.ndarray:
    """The places that follow a stop token."""

    def scan() -> Results:
        for start, block in tokens.blocks():
            yield {"starts": start + 1 + np.flatnonzero(block == stop_id)}

    found = derive(cache, "token-documents", [tokens], {"stop": stop_id}, scan)
    return found["starts"].checked()
