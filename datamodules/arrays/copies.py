"""Finds equal rows in one pass, so that no row is both trained on and validated on."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.arrays.cleaning import scanning_threads
from datamodules.arrays.column import Column
from datamodules.arrays.derived import Results, derive
from datamodules.arrays.grouping import grouped
from datamodules.cache import Cache
from datamodules.loading.hashing import Permutation
from datamodules.loading.rows import Rows
from datamodules.loading.threads import map_on_threads
from datamodules.preparing.report import Described, Report
from datamodules.preparing.split_data import SplitData

OVERLAP = "overlap"

_MOST_SORTED_ROWS = 1 << 21
_RECORD = np.dtype([("hash", np.uint64), ("row", np.int64)])
# Where columns have few values, a row that occurs more often than this is simply a common one.
_MOST_COPIES = 10
_FEW = 8
_LARGEST_JOINED_SHARE = 0.5
_LEAST_CHANCE_OF_A_REPEAT = 1e-6
_SAMPLED_ROWS = 512
_WIDEST_SAMPLED_ROW = 4096


@dataclass(frozen=True)
class Copies:
    """The rows that equal an earlier one.

    Attributes:
        rows: Their numbers, ascending.
        firsts: For each, the first row that it equals.
        has_common_rows: Rows also repeat just because the columns have few values. Those are not
            copies, and are not listed.
    """

    rows: np.ndarray
    firsts: np.ndarray
    has_common_rows: bool = False

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Each row's split key: the number of the first row that equals it."""
        places = np.minimum(self.rows.searchsorted(rows), len(self.rows) - 1)
        return np.where(self.rows[places] == rows, self.firsts[places], rows).astype(np.uint64)


def find_copies(splits: Sequence[Sequence[Column]], cache: Cache) -> Copies:
    """Compare rows across all their columns. They are numbered through the splits in turn."""
    columns = [column for split in splits for column in split]
    found = derive(cache, "array-copies", columns, {}, partial(_search, splits, cache.root))
    rows, firsts, common = (found[name].checked() for name in ("rows", "firsts", "common"))
    return Copies(rows, firsts, bool(common[0]))


def with_copies_together(
    parts: Mapping[Any, SplitData[Any]],
    inputs: Mapping[Any, Sequence[Column]],
    cache: Cache,
    report: Report,
) -> tuple[SplitData[Any], Copies]:
    """Flag the training rows that the user's val or test data holds too.

    Args:
        parts: The data of each split, before validation rows are held out.
        inputs: Each split's input columns, in one order.

    Returns:
        The training data, in which copies share a split key, and those copies.
    """
    train = parts["train"]
    splits = [split for split in ("train", "val", "test") if split in parts]
    copies = find_copies([inputs[split] for split in splits], cache)
    starts = np.cumsum([0, *(len(inputs[split][0]) for split in splits)])
    in_training = (copies.rows < starts[1]) & _among(train.rows, copies.rows)
    own = Copies(copies.rows[in_training], copies.firsts[in_training], copies.has_common_rows)
    for split, start, stop in zip(splits[1:], starts[1:], starts[2:], strict=False):
        is_theirs = (copies.rows >= start) & (copies.rows < stop)
        firsts, places = np.unique(copies.firsts[is_theirs], return_index=True)
        twins = copies.rows[is_theirs][places] - start
        rows = np.union1d(firsts, own.rows[np.isin(own.firsts, firsts)])
        rows = rows[_among(train.rows, rows)]
        keys = own[rows].astype(np.int64) if len(own.rows) else rows
        names = parts[split].names_of(twins[firsts.searchsorted(keys)])
        reasons = Described(np.arange(len(rows)), partial(_equals, names))
        report.add(
            OVERLAP, "flagged", "train", train.names_of(rows), reasons, rows=rows, twins=names
        )
    if len(own.rows) and "val" not in parts:
        joined: Any = own if train.split_keys is None else _joined_groups(train.split_keys, own)
        train = replace(train, split_keys=joined)
    return train, own


def describe_copies(copies: Copies, train: SplitData[Any], held_out: SplitData[Any]) -> str | None:
    """What became of the copies when `held_out` was carved from the training data."""
    if not len(copies.rows):
        if copies.has_common_rows:
            return "Rows repeat because the columns have few values, so they are not copies."
        return None
    members = np.union1d(copies.rows, copies.firsts)
    trained = copies[members[_among(train.rows, members)]]
    validated = members[_among(held_out.rows, members)]
    leaked = validated[np.isin(copies[validated], trained)]
    if not len(leaked):
        return (
            f"{len(copies.rows):,} rows are copies of others. Copies stay on one side of the split."
        )
    return (
        f"{len(leaked):,} validation rows, such as {held_out.names[int(leaked[0])]}, have copies "
        "in training, because group_by or the order of the rows decides the split."
    )


def _joined_groups(keys: np.ndarray, copies: Copies) -> np.ndarray:
    """The keys, with one for all groups that share a row, unless that leaves too few to split."""
    distinct, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    leaders, left, right = np.arange(len(distinct)), groups[copies.rows], groups[copies.firsts]
    while (apart := leaders[left] != leaders[right]).any():
        pairs = np.sort([leaders[left[apart]], leaders[right[apart]]], axis=0)
        np.minimum.at(leaders, pairs[1], pairs[0])
        while (leaders[leaders] != leaders).any():
            leaders = leaders[leaders]
    is_too_large = np.bincount(leaders, sizes)[leaders] > _LARGEST_JOINED_SHARE * len(keys)
    return np.where(is_too_large, distinct, distinct[leaders])[groups]


def _among(rows: Rows, numbers: np.ndarray) -> np.ndarray:
    """Which of some ascending numbers are in `rows`, without listing all of those."""
    found = np.zeros(len(numbers), bool)
    for chunk in rows.chunks() if len(numbers) else ():
        start, stop = numbers.searchsorted([chunk[0], chunk[-1] + 1])
        found[start:stop] = np.isin(numbers[start:stop], chunk)
    return found


def _equals(twins: Sequence[str], position: int) -> str:
    return f"it equals {twins[position]}"


def _search(splits: Sequence[Sequence[Column]], scratch: Path) -> Results:
    total = sum(len(columns[0]) for columns in splits)
    chance = _chance_of_a_repeat(splits[0])
    rows = firsts = np.empty(0, np.int64)
    has_common_rows = total * chance > 10 * _MOST_COPIES  # Then the pass can be spared.
    if not has_common_rows:
        found = [_repeats(records) for records in _buckets(_hashed(splits), total, scratch)]
        rows, firsts = np.concatenate(found, axis=1)
    if chance > _LEAST_CHANCE_OF_A_REPEAT or total - len(rows) <= _FEW:
        _, groups, repeats = np.unique(firsts, return_inverse=True, return_counts=True)
        is_copy = repeats[groups] < np.clip(total // 10, 3, _MOST_COPIES)
        has_common_rows |= not is_copy.all()
        if 2 * is_copy.sum() < len(is_copy):  # Where most repeats are chance, so are the rest.
            is_copy[:] = False
        rows, firsts = rows[is_copy], firsts[is_copy]
    order = rows.argsort()
    yield {"rows": rows[order], "firsts": firsts[order], "common": np.array([has_common_rows])}


def _chance_of_a_repeat(columns: Sequence[Column]) -> float:
    """That two rows are equal if each feature is drawn by itself. It is 0 for measurements."""
    count = len(columns[0])
    if count < 2 or sum(math.prod(column.row_shape) for column in columns) > _WIDEST_SAMPLED_ROW:
        return 0
    rows = Permutation(0, count)(np.arange(min(count, _SAMPLED_ROWS)))
    sample = np.hstack([column.take_few(rows).real.reshape(len(rows), -1) for column in columns])
    sample = np.nan_to_num(sample.astype(np.float64))
    distinct_rows = len({row.tobytes() for row in sample})
    ordered = np.sort(sample, axis=0)
    distinct_values = 1 + (ordered[1:] != ordered[:-1]).sum(0)
    is_measurement = (sample % 1 != 0).any(0) & (distinct_values > max(_FEW, distinct_rows / 2))
    if is_measurement.sum() > 1:
        return 0
    matches = (sample[1:] == sample[:-1]).sum(0)
    return float(np.prod(np.maximum(matches / (len(sample) - 1), 1 / count)))


def _hashed(splits: Sequence[Sequence[Column]]) -> Iterator[np.ndarray]:
    """A record of each row's hash and number, in order, a block at a time."""
    from datamodules.arrays.kernels import hash_rows

    dtypes = [_shared_dtype(same) for same in zip(*splits, strict=True)]

    def hash_block(block: tuple[Sequence[Column], int, int, int]) -> np.ndarray:
        columns, first_row, start, stop = block
        hashes = np.zeros(stop - start, np.uint64)
        for column, dtype in zip(columns, dtypes, strict=True):
            with np.errstate(over="ignore"):
                hash_rows(_as_words(np.ascontiguousarray(column.span(start, stop), dtype)), hashes)
        records = np.empty(len(hashes), _RECORD)
        records["hash"], records["row"] = hashes, np.arange(first_row + start, first_row + stop)
        return records

    def blocks() -> Iterator[tuple[Sequence[Column], int, int, int]]:
        first_row = 0
        for columns in splits:
            count, size = len(columns[0]), min(column.block_rows for column in columns)
            for start in range(0, count, size):
                yield columns, first_row, start, min(start + size, count)
            first_row += count

    threads = scanning_threads()
    return iter(map_on_threads(hash_block, blocks(), threads, 2 * threads))


def _shared_dtype(columns: Sequence[Column]) -> np.dtype:
    """A row that was saved in two precisions is equal only in the lower one."""
    floats = [column.dtype for column in columns if column.dtype.kind == "f"]
    if floats:
        return min(floats, key=lambda dtype: dtype.itemsize)
    return np.result_type(*(column.dtype for column in columns))


def _as_words(block: np.ndarray) -> np.ndarray:
    octets = block.reshape(len(block), -1).view(np.uint8)
    if padding := -octets.shape[1] % 8:
        octets = np.pad(octets, ((0, 0), (0, padding)))
    words = np.require(octets.view(np.uint64), requirements="A")
    words.flags.writeable = False  # Files are read-only, and one compiled version then serves all.
    return words


def _buckets(blocks: Iterable[np.ndarray], total: int, scratch: Path) -> Iterator[np.ndarray]:
    """The records in sets that fit in memory, with equal hashes in one set, and rows ascending."""
    count = -(-total // _MOST_SORTED_ROWS)
    if count == 1:
        yield np.concatenate(list(blocks))
        return
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch, prefix=".copies-") as folder:
        for group in grouped(blocks, len, _MOST_SORTED_ROWS):
            records = np.concatenate(group)
            buckets = (records["hash"] % np.uint64(count)).astype(np.min_scalar_type(count))
            records = records.take(buckets.argsort(kind="stable"))
            for bucket, some in enumerate(np.split(records, np.cumsum(np.bincount(buckets))[:-1])):
                with Path(folder, str(bucket)).open("ab") as file:
                    file.write(some.data)
        for path in Path(folder).iterdir():
            yield np.fromfile(path, _RECORD)


def _repeats(records: np.ndarray) -> np.ndarray:
    """The rows whose hash came before, above the rows where it came first."""
    ordered = np.sort(records["hash"])
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(repeated):
        return np.empty((2, 0), np.int64)
    records = records[np.isin(records["hash"], repeated)]
    _, places, groups = np.unique(records["hash"], return_index=True, return_inverse=True)
    pairs = np.stack([records["row"], records["row"][places[groups]]])
    return pairs[:, pairs[0] != pairs[1]]
