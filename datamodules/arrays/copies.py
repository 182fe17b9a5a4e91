"""Finds equal rows in one pass, so that no row is both trained on and validated on."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from datamodules.arrays.column import Column, compiled_kernels
from datamodules.arrays.derived import Results, derive, grouped
from datamodules.cache import Cache
from datamodules.loading.hashing import Permutation
from datamodules.loading.threads import map_on_cores
from datamodules.preparing.split_data import Copies

OVERLAP = "overlap"

_MOST_SORTED_ROWS = 1 << 21
_RECORD = np.dtype([("hash", np.uint64), ("row", np.int64)])
# Where columns have few values, a row that occurs more often than this is simply a common one.
_MOST_COPIES = 10
_FEW = 8
_MIXED_WORDS = 1 << 15  # So many stay in the processor's cache.
_LEAST_CHANCE_OF_A_REPEAT = 1e-6
_SAMPLED_ROWS = 512
_WIDEST_SAMPLED_ROW = 4096


def find_copies(splits: Sequence[Sequence[Column]], cache: Cache) -> Copies:
    """Compares rows across all their columns. They are numbered through the splits in turn.

    Rows that repeat just because the columns have few values are no copies.
    """
    columns = [column for split in splits for column in split]
    found = derive(cache, "array-copies", columns, {}, partial(_search, splits, cache.root))
    return Copies(found["rows"].checked(), found["firsts"].checked())


def content_hashes(columns: Sequence[Column], rows: np.ndarray) -> np.ndarray:
    """A uint64 for each of these rows, from its values in all the columns."""
    hashes, size = np.zeros(len(rows), np.uint64), min(column.block_rows for column in columns)
    for start in range(0, len(rows), size):
        for column in columns:
            _mix_in(column.take_few(rows[start : start + size]), hashes[start : start + size])
    return hashes


def _mix_in(block: np.ndarray, hashes: np.ndarray) -> None:
    """Mixes each row into its hash. NumPy gives the same result as `kernels.hash_rows`."""
    words = _as_words(block)
    if kernels := compiled_kernels(words.nbytes):
        with np.errstate(over="ignore"):
            kernels.hash_rows(words, hashes)
        return
    hashes *= np.uint64(0xD6E8FEB86659FD93)
    offsets = np.arange(1, words.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    size = max(_MIXED_WORDS // words.shape[1], 1)
    for start in range(0, len(words), size):
        mixed = words[start : start + size] + offsets
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed ^= mixed >> np.uint64(shift)
            mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(31)
        hashes[start : start + size] += np.einsum("ij->i", mixed)


def _search(splits: Sequence[Sequence[Column]], scratch: Path) -> Results:
    total = sum(len(columns[0]) for columns in splits)
    chance = _chance_of_a_repeat(splits[0])
    rows = firsts = np.empty(0, np.int64)
    if total * chance <= 10 * _MOST_COPIES:  # Otherwise repeats are chance, and need no search.
        found = [_repeats(records) for records in _buckets(_hashed(splits), total, scratch)]
        rows, firsts = np.concatenate(found, axis=1)
    if chance > _LEAST_CHANCE_OF_A_REPEAT or total - len(rows) <= _FEW:
        _, groups, repeats = np.unique(firsts, return_inverse=True, return_counts=True)
        is_copy = repeats[groups] < np.clip(total // 10, 3, _MOST_COPIES)
        if 2 * is_copy.sum() < len(is_copy):  # Where most repeats are chance, so are the rest.
            is_copy[:] = False
        rows, firsts = rows[is_copy], firsts[is_copy]
    order = rows.argsort()
    yield {"rows": rows[order], "firsts": firsts[order]}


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
    dtypes = [_shared_dtype(same) for same in zip(*splits, strict=True)]

    def hash_block(block: tuple[Sequence[Column], int, int, int]) -> np.ndarray:
        columns, first_row, start, stop = block
        hashes = np.zeros(stop - start, np.uint64)
        for column, dtype in zip(columns, dtypes, strict=True):
            _mix_in(np.ascontiguousarray(column.span(start, stop), dtype), hashes)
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

    return map_on_cores(hash_block, blocks())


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
