"""Cuts tokens into windows, holds out the last ones, and reads batches of them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from augment.kernels import buffers
from datamodules.arrays.column import Column
from datamodules.arrays.derived import Results, derive
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache, ranges
from datamodules.errors import DataError
from datamodules.loading.source import FILLER, Step, TokenSource
from datamodules.preparing.report import Report
from datamodules.preparing.split import SplitRule, hold_out_tail
from datamodules.preparing.split_data import SplitData
from datamodules.text.batches import NO_LOSS, arguments_for_bounds, with_loss_divisor
from datamodules.text.quality.checks import NEAR_DUPLICATE
from datamodules.text.store import Tokens

# Any more are checked batch by batch alone, so that opening them stays instant.
MOST_TOKENS_CHECKED_AT_ONCE = 1 << 28
_SAMPLED_WINDOWS = 256


@dataclass(frozen=True)
class Stream:
    """The tokens of one corpus, whichever files they are in.

    Attributes:
        starts: Where its documents start, ascending, if that is known.
        records: The row of each document in its store, if it came from one.
    """

    tokens: Column
    starts: np.ndarray | None = None
    records: np.ndarray | None = None


class TokenWindows:
    """The windows of one stream after another. Each stream ends with its own padded window.

    Positions are counted as if that padding were tokens, so window `i` begins at `i * seq_len`. A
    last window of one token is left out, since it has nothing to predict.

    Attributes:
        tokens: Those of all streams.
        windows: Whole windows as views of the files. The few that span two, and the padded ones,
            are copies.
        first_rows: The first window of each stream, and then the number of windows.
    """

    noun, address = "window", None

    def __init__(self, streams: Sequence[Stream], seq_len: int) -> None:
        self.streams, self.seq_len = streams, seq_len
        for stream in streams:
            if len(stream.tokens) < 2:
                raise DataError(f"{stream.tokens.name} holds one token, and so nothing to predict.")
        shards = [shard for stream in streams for shard in stream.tokens.shards]
        self.tokens = Column(shards) if len(streams) > 1 else streams[0].tokens
        self.windows = Column([shard for stream in streams for shard in self._cut(stream.tokens)])
        sizes = np.array([len(stream.tokens) for stream in streams])
        sizes -= sizes % seq_len == 1
        self.first_rows = np.append(0, np.cumsum(-(-sizes // seq_len)))
        self._begins = self.first_rows[:-1] * seq_len
        self._ends = self._begins + sizes

    def __len__(self) -> int:
        return len(self.windows)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """The tokens in each window. A filler row has none."""
        ends = self._ends[self.first_rows.searchsorted(rows, side="right") - 1]
        return np.minimum(ends - rows * self.seq_len, self.seq_len) * (rows != FILLER)

    def sources(self) -> np.ndarray:
        """For each window, the index of its stream."""
        numbers = np.arange(len(self.streams), dtype=np.min_scalar_type(len(self.streams)))
        return np.repeat(numbers, np.diff(self.first_rows))

    def starts(self) -> np.ndarray:
        """The positions at which documents start."""
        return np.concatenate(
            [
                begin + stream.starts[stream.starts < end - begin]
                for stream, begin, end in zip(self.streams, self._begins, self._ends, strict=True)
                if stream.starts is not None
            ]
        )

    def without_documents(self) -> "TokenWindows":
        """The same windows, in a form that is cheap to send to a worker."""
        bare = copy.copy(self)
        bare.streams = [Stream(stream.tokens) for stream in self.streams]
        return bare

    def documents(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each document's row in its store, its first window, and how many windows it is in.

        A stop token alone gives nothing away, and may be in no window, so it does not count.
        """
        found = []
        for stream, begin in zip(self.streams, self._begins, strict=True):
            assert stream.starts is not None and stream.records is not None
            lasts = np.maximum(np.append(stream.starts[1:], len(stream.tokens)) - 2, stream.starts)
            firsts, lasts = (begin + np.stack([stream.starts, lasts])) // self.seq_len
            found.append((stream.records, firsts, lasts + 1 - firsts))
        records, firsts, counts = map(np.concatenate, zip(*found, strict=True))
        return records, firsts, counts

    def records_in(self, rows: np.ndarray) -> np.ndarray:
        """The documents that these windows, which must ascend, hold any of."""
        records, firsts, counts = self.documents()
        return records[rows.searchsorted(firsts + counts) > rows.searchsorted(firsts)]

    def check_ids(self, limit: int | None, cache: Cache) -> None:
        for stream, begin in zip(self.streams, self._begins.tolist(), strict=True):
            if limit is not None and len(stream.tokens) <= MOST_TOKENS_CHECKED_AT_ONCE:
                positions = _positions_of_extremes(stream.tokens, cache)
                ids = np.array([stream.tokens.span(at, at + 1) for at in positions.tolist()])
                self.refuse_ids_beyond(limit, ids, begin + positions)

    def refuse_ids_beyond(self, limit: int | None, ids: np.ndarray, positions: np.ndarray) -> None:
        """`ids` has a row of tokens from each of these positions."""
        has_negative = ids.dtype.kind != "u" and ids.min() < 0
        if not has_negative and (limit is None or ids.max() < limit):
            return
        row, at = np.argwhere((ids < 0) | (ids >= (limit or np.inf)))[0]
        stream = int(self._begins.searchsorted(positions[row], side="right")) - 1
        where = self.streams[stream].tokens.describe_row(positions[row] + at - self._begins[stream])
        bound = f"the vocabulary has {limit:,} tokens" if limit else "ids cannot be negative"
        raise DataError(
            f"The id of {where.replace('row', 'token', 1)} is {ids[row, at]:,}, but {bound}. Use "
            "the tokenizer that wrote the file, check dtype, or raise vocab_size and resize the "
            "model's embeddings."
        )

    def sequences(self, row: int) -> dict[str, Tokens]:
        ids = self.windows.take(np.array([row]))[0][: self.lengths(np.array(row))]
        return {"": (ids, np.ones(len(ids), bool))}

    def measures(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        sampled = rows[:: -(-len(rows) // _SAMPLED_WINDOWS)].tolist()
        windows = [self.sequences(row)[""][0] for row in sampled]
        variety = np.array([len(np.unique(ids)) / len(ids) for ids in windows])
        return {
            "Token ids": np.concatenate(windows),
            "Share of distinct tokens in a window": variety,
        }

    def _cut(self, tokens: Column) -> Iterator[Shard]:
        size, done = self.seq_len, 0
        for shard, start in zip(tokens.shards, tokens.starts.tolist(), strict=False):
            stop = start + len(shard)
            if done < stop and (count := (stop - done) // size):
                yield shard.view(shard.array[done - start :][: count * size].reshape(count, size))
                done += count * size
            if done < min(stop, len(tokens) - 1):
                ids = np.asarray(tokens.span(done, min(done + size, len(tokens))), tokens.dtype)
                yield Shard(np.pad(ids, (0, size - len(ids)))[None], shard.name)
                done += size


class WindowSource(TokenSource):
    """Rows of `seq_len` tokens. `id_limit` is the size of the vocabulary, if it is known."""

    def __init__(self, data: TokenWindows, pad_id: int, id_limit: int | None) -> None:
        self.data, self.pad_id, self.id_limit = data.without_documents(), pad_id, id_limit
        self.row_bytes = 3 * 8 * data.seq_len
        self._may_be_short = {FILLER, *(data.first_rows[1:] - 1).tolist()}

    def read(self, step: Step) -> dict[str, Any]:
        data, is_full = self.data, self._may_be_short.isdisjoint(step.rows.tolist())
        rows = step.rows if is_full else np.maximum(step.rows, 0)
        ids = data.windows.take(rows)
        data.refuse_ids_beyond(self.id_limit, ids, rows * data.seq_len)
        # One block holds all three arrays of a batch, since each allocation has its price.
        input_ids, labels, spare = buffers.empty((3, *ids.shape), np.int64)
        input_ids[:] = ids
        labels[:] = input_ids
        short = {} if is_full else dict(enumerate(data.lengths(step.rows).tolist()))
        for row, length in short.items():
            input_ids[row, length:], labels[row, length:] = self.pad_id, NO_LOSS
        batch = {"input_ids": torch.from_numpy(input_ids), "labels": torch.from_numpy(labels)}
        batch |= self._attention(step.rows, short, labels, spare)
        return with_loss_divisor(batch, step.loss_divisor)

    def loss_tokens(self, rows: np.ndarray) -> np.ndarray:
        return self.data.lengths(rows) - 1

    def look_ahead(self, steps: Iterator[Step]) -> Iterator[Step]:
        self.data.windows.refuse_changed()
        return steps

    def _attention(
        self, rows: np.ndarray, short: dict[int, int], labels: np.ndarray, spare: np.ndarray
    ) -> dict[str, Any]:
        """The further keys, made in `spare`. `short` has each row's length, if any is padded."""
        spare[:] = 1
        for row, length in short.items():
            spare[row, max(length, 1) :] = 0  # A row that attends to nothing gives NaN.
        return {"attention_mask": torch.from_numpy(spare)}


class IsolatingSource(WindowSource):
    """Keeps attention within each document, as in a packed row."""

    def __init__(self, data: TokenWindows, pad_id: int, id_limit: int | None) -> None:
        super().__init__(data, pad_id, id_limit)
        self._starts = data.starts()

    def loss_tokens(self, rows: np.ndarray) -> np.ndarray:
        lengths = self.data.lengths(rows)
        return lengths - 1 - self._starts_inside(rows, lengths)[1]

    def _attention(
        self, rows: np.ndarray, short: dict[int, int], labels: np.ndarray, spare: np.ndarray
    ) -> dict[str, Any]:
        lengths, width = self.data.lengths(rows), self.data.seq_len
        firsts, inside = self._starts_inside(rows, lengths)
        begins = np.arange(len(rows)) * width
        cuts = self._starts[ranges(firsts, inside)] + np.repeat(begins - rows * width, inside)
        paddings = [row * width + length for row, length in short.items() if 0 < length < width]
        bounds = np.sort(np.concatenate([begins, cuts, [*paddings, labels.size]]))
        labels.ravel()[bounds[:-1]] = NO_LOSS  # Only its neighbour could predict a first token.
        return arguments_for_bounds(bounds, spare)

    def _starts_inside(
        self, rows: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first document that starts after each window's first token, and how many do."""
        begins, starts = rows * self.data.seq_len, self._starts
        firsts = starts.searchsorted(begins, side="right")
        return firsts, np.maximum(starts.searchsorted(begins + lengths) - firsts, 0)


def starts_after(tokens: Column, stop_id: int, cache: Cache) -> np.ndarray:
    """The positions that follow a stop token."""

    def scan() -> Results:
        for start, block in tokens.blocks():
            yield {"starts": start + 1 + np.flatnonzero(block == stop_id)}

    return derive(cache, "token-documents", [tokens], {"stop": stop_id}, scan)["starts"].checked()


def tail_without_repeats(
    documents: SplitData[Any], report: Report, whole: SplitData[TokenWindows], rule: SplitRule
) -> tuple[SplitData[TokenWindows], SplitData[TokenWindows]]:
    """Holds out the last windows, so that no repeated document is on both sides.

    Validation gives up the windows with repeats, unless they are most of it.
    """
    train, val = hold_out_tail(whole, rule)
    records, firsts, counts = whole.data.documents()
    val_rows, hashes = val.rows.array(), documents.data.table["identity"][records]
    in_val = val_rows.searchsorted(firsts + counts) - val_rows.searchsorted(firsts)
    is_validated, is_trained = in_val > 0, in_val < counts
    is_leaked = _has_copy(hashes, is_validated, is_trained)
    if not is_leaked.any():
        return train, val

    found = (
        f"{is_leaked.sum():,} of {is_validated.sum():,} val documents are duplicates of training "
        f"documents, such as {documents.names[int(records[is_leaked][0])]}."
    )
    is_copy = _has_copy(hashes, is_trained, is_validated)
    clean_val = val.without(ranges(firsts[is_leaked], counts[is_leaked]))
    clean_train = train.without(ranges(firsts[is_copy], counts[is_copy]))
    if 2 * len(clean_train.rows) >= len(train.rows) and 2 * len(clean_val.rows) < len(val.rows):
        report.note(f"{found} The training windows that hold copies are left out.")
        return clean_train, val
    if len(clean_val.rows):
        report.note(f"{found} The validation windows that hold them are left out.")
        return train, clean_val
    report.warn(f"{found} They flatter its scores: drop=[{NEAR_DUPLICATE!r}] keeps one of each.")
    return train, val


def _has_copy(hashes: np.ndarray, chosen: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Marks each of the `chosen` documents that equals another document `among` these."""
    others, own = np.sort(hashes[among]), hashes[chosen]
    copies = others.searchsorted(own, side="right") - others.searchsorted(own) - among[chosen]
    has_copy = chosen.copy()
    has_copy[chosen] = copies > 0
    return has_copy


def _positions_of_extremes(tokens: Column, cache: Cache) -> np.ndarray:
    def scan() -> Results:
        for start, block in tokens.blocks():
            yield {"places": start + np.array([block.argmin(), block.argmax()])}

    return derive(cache, "token-range", [tokens], {}, scan)["places"].checked()
