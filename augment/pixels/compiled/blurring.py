"""Blurring uint8 images a row at a time: first down the columns, then along the row."""

import numpy as np
from torch import Tensor

from augment.kernels.jit import helper, kernel
from augment.kernels.memory import copy_run, keep_alive
from augment.kernels.vectors import LANES, UNIT_WEIGHT, add, store_levels, weigh_pair
from augment.pixels import portable
from augment.pixels.compiled.arrays import Array, empty_like, images, planes, uint8_only


@uint8_only
def blur(x: Tensor, weights: Array, padding_mode: str) -> Tensor:
    """Filter both ways with a kernel for each image: its `weights` at each distance from 0 up."""
    source = planes(x)
    count, num_planes, height, width, depth = source.shape
    if x.shape[3] < LANES:
        return portable.blur(x, weights, padding_mode)
    # Each weight serves the two pixels at its distance. The middle pixel is its own partner.
    fixed = np.rint(weights * UNIT_WEIGHT).astype(np.int32)
    fixed[:, 0] = UNIT_WEIGHT // 2 - fixed[:, 1:].sum(1)
    radius = weights.shape[1] - 1
    rows, columns = (np.pad(np.arange(n), radius, padding_mode) for n in (height, width))  # type: ignore[call-overload]
    out, shape = empty_like(source), (count, num_planes, height, width * depth)
    _blur(source.reshape(shape), out.reshape(shape), fixed | fixed << 16, rows, columns, depth)
    return images(out)


@helper
def _blend(sides: Array, pairs: Array, taps: int, into: int, n: int) -> None:
    """`sides` has the two addresses for each distance. The last run overlaps the one before it."""
    for run in range(0, n, LANES):
        at = min(run, n - LANES)
        sums = weigh_pair(sides[0, 0] + at, sides[0, 0] + at, pairs[0])
        for tap in range(np.uint64(1), np.uint64(taps)):
            sums = add(sums, weigh_pair(sides[tap, 0] + at, sides[tap, 1] + at, pairs[tap]))
        store_levels(into + at, sums)


@kernel
def _blur(x: Array, out: Array, pairs: Array, rows: Array, columns: Array, depth: int) -> None:
    """`rows` and `columns` say which one each place of the padded image repeats."""
    count, num_planes, height, line = x.shape
    radius = pairs.shape[1] - 1
    padded = np.empty(len(columns) * depth, np.uint8)
    middle = np.int64(padded.ctypes.data) + radius * depth
    down, across = np.empty((radius + 1, 2), np.int64), np.empty((radius + 1, 2), np.int64)
    for tap in range(radius + 1):
        across[tap] = middle - tap * depth, middle + tap * depth
    for n in range(count):
        taps = np.count_nonzero(pairs[n])
        if taps == 1:
            copy_run(out[n], 0, x[n], 0, x[n].size)
            continue
        for plane in range(num_planes):
            source, target = np.int64(x[n, plane].ctypes.data), np.int64(out[n, plane].ctypes.data)
            for y in range(height):
                for tap in range(taps):
                    down[tap, 0] = source + rows[radius + y - tap] * line
                    down[tap, 1] = source + rows[radius + y + tap] * line
                _blend(down, pairs[n], taps, middle, line)
                for tap in range(1, taps):
                    for place in (radius - tap, len(columns) - radius - 1 + tap):
                        own = (radius + columns[place]) * depth
                        for channel in range(depth):
                            padded[place * depth + channel] = padded[own + channel]
                _blend(across, pairs[n], taps, target + y * line, line)
    keep_alive(padded)
