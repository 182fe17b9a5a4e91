"""The compiled loops over rows. Import this module where it is first needed."""

from typing import Any

import numpy as np
from numba import extending, types
from numba.core import cgutils

from augment.kernels.jit import kernel
from augment.kernels.memory import prefetch

_BYTES_AHEAD = 1 << 14
_MOST_ROWS_AHEAD = 32
_CACHE_LINE = 64

intrinsic: Any = extending.intrinsic


@intrinsic
def _copy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """`memcpy` between addresses, so that one loop serves any number of shards."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, start = (builder.inttoptr(value, cgutils.voidptr_t) for value in arguments[:2])
        cgutils.raw_memcpy(builder, to, start, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate


@kernel
def locate_rows(addresses: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The address of each row."""
    found = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        row = rows[i]
        if not 0 <= row < starts[-1]:
            raise IndexError("There is no such row.")
        shard, count = 0, len(addresses)
        while count > 1:  # Bisection without a branch to mispredict.
            half = count >> 1
            shard += half * (starts[shard + half] <= row)
            count -= half
        found[i] = addresses[shard, 0] + (row - starts[shard]) * addresses[shard, 1]
    return found


@kernel
def copy_rows(
    addresses: np.ndarray, starts: np.ndarray, rows: np.ndarray, out: np.ndarray, size: int
) -> None:
    sources, target = locate_rows(addresses, starts, rows), np.int64(out.ctypes.data)
    # Rows to come are fetched while this one is copied. In a long row, the processor does that.
    ahead = min(_BYTES_AHEAD // size, _MOST_ROWS_AHEAD)
    whole_lines = size - size % _CACHE_LINE if ahead else 0
    for i in range(len(rows)):
        source, coming = sources[i], sources[min(i + ahead, len(rows) - 1)]
        for offset in range(0, whole_lines, _CACHE_LINE):
            prefetch(coming + offset)
            _copy(target + offset, source + offset, _CACHE_LINE)
        if whole_lines < size:
            prefetch(coming + whole_lines)
            _copy(target + whole_lines, source + whole_lines, size - whole_lines)
        target += size


@kernel
def add_moments(rows: np.ndarray, pivots: np.ndarray, limit: float, totals: np.ndarray) -> None:
    """Add each column's values within the limit to its count, sum, squares, minimum and maximum.

    The sums are of distances from the pivot, or a large mean would drown a small variance.
    """
    counts, sums, squares, lows, highs = totals[0], totals[1], totals[2], totals[3], totals[4]
    for i in range(len(rows)):
        row = rows[i]
        for j in range(len(row)):
            value = np.float64(row[j])
            finite = abs(value) <= limit
            distance = value - pivots[j] if finite else 0.0
            counts[j] += finite
            sums[j] += distance
            squares[j] += distance * distance
        for j in range(len(row)):
            value = np.float64(row[j])
            lows[j] = value if -limit <= value < lows[j] else lows[j]
            highs[j] = value if limit >= value > highs[j] else highs[j]


@kernel
def rescale(
    values: np.ndarray, constants: np.ndarray, run: int, limit: float, out: np.ndarray
) -> None:
    """`(value - center) * factor` in float64, or `fill` for NaN or a value beyond the limit.

    The columns of `constants` (center, factor, fill) take turns, each for `run` values.
    """
    centers, factors, fills = constants[0], constants[1], constants[2]
    period = len(centers) if run == 1 else run
    for start in range(0, len(values), period):
        source, target = values[start : start + period], out[start : start + period]
        if run == 1:
            for j in range(len(source)):
                value, fill = np.float64(source[j]), fills[j]
                result = (value - centers[j]) * factors[j]
                target[j] = result if abs(value) <= limit else fill
        else:
            turn = start // run % len(centers)
            center, factor, fill = centers[turn], factors[turn], fills[turn]
            for j in range(len(source)):
                value = np.float64(source[j])
                target[j] = (value - center) * factor if abs(value) <= limit else fill


@kernel
def rescale_runs(
    values: np.ndarray, starts: np.ndarray, constants: np.ndarray, limit: float, out: np.ndarray
) -> None:
    """`rescale` from each of `starts` into a row of `out`, which is as wide as `constants`."""
    centers, factors, fills = constants[0], constants[1], constants[2]
    size, address = out.shape[1], np.int64(values.ctypes.data)
    fetched_bytes = min(size * values.itemsize, _BYTES_AHEAD)
    for i in range(len(starts)):
        coming = address + starts[min(i + 1, len(starts) - 1)] * values.itemsize
        for offset in range(0, fetched_bytes, _CACHE_LINE):
            prefetch(coming + offset)
        source, target = values[starts[i] : starts[i] + size], out[i]
        for j in range(len(source)):
            value, fill = np.float64(source[j]), fills[j]
            result = (value - centers[j]) * factors[j]
            target[j] = result if abs(value) <= limit else fill


@kernel
def hash_rows(words: np.ndarray, hashes: np.ndarray) -> None:
    """Mix each row of uint64 words into its hash. Each word is scrambled with its place."""
    for i in range(len(words)):
        row, total = words[i], hashes[i] * np.uint64(0xD6E8FEB86659FD93)
        for j in range(len(row)):
            mixed = row[j] + np.uint64(j + 1) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            total += mixed ^ (mixed >> np.uint64(31))
        hashes[i] = total
