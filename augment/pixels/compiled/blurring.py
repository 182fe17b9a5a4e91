"""Blurring uint8 images, in 16-bit fixed point: first down the columns, then along the rows."""

from __future__ import annotations

import numpy as np
from numpy import uint16, uint32
from torch import Tensor

from augment.kernels.jit import helper, kernel
from augment.kernels.memory import copy_run
from augment.pixels.compiled.arrays import Array, empty_like, images, planes, uint8_only

FRACTION_BITS = 7  # The sum of two values then still fits 16 bits.
HALF_A_LEVEL = 1 << FRACTION_BITS - 1


@uint8_only
def blur(x: Tensor, weights: Array, padding_mode: str) -> Tensor:
    """Filter both ways with a kernel for each image: its `weights` at each distance from 0 up."""
    source = planes(x)
    out = empty_like(source)
    count, num_planes, height, width, depth = source.shape
    fixed = weights * 2**16
    fixed[:, 0] /= 2  # The middle is treated as a pair of pixels too.
    radius = weights.shape[1] - 1
    rows, columns = (np.pad(np.arange(n), radius, padding_mode) for n in (height, width))  # type: ignore[call-overload]
    shape = (count, num_planes, height, width * depth)
    _blur(
        source.reshape(shape),
        out.reshape(shape),
        np.rint(fixed).astype(uint16),
        rows,
        columns,
        depth,
    )
    return images(out)


@helper
def _weighed(pair: int, weight: int) -> uint16:
    return uint16(uint32(uint16(pair)) * uint32(weight) >> uint32(16))


@kernel
def _blur(x: Array, out: Array, weights: Array, rows: Array, columns: Array, depth: int) -> None:
    """`rows` and `columns` say which one each place of the padded image repeats."""
    count, num_planes, height, line = x.shape
    radius = weights.shape[1] - 1
    padded, total = np.empty(len(columns) * depth, uint16), np.empty(line, uint16)
    middle = padded[radius * depth :]
    for n in range(count):
        own, taps = weights[n], np.count_nonzero(weights[n])
        if taps == 1:
            copy_run(out[n], 0, x[n], 0, x[n].size)
            continue
        for plane in range(num_planes):
            for y in range(height):
                middle[:line] = 0
                for tap in range(taps):
                    above = x[n, plane, rows[radius + y - tap]]
                    below, weight = x[n, plane, rows[radius + y + tap]], own[tap]
                    for i in range(line):
                        middle[i] += _weighed((above[i] + below[i]) << FRACTION_BITS, weight)
                for tap in range(1, taps):
                    for place in (radius - tap, len(columns) - radius - 1 + tap):
                        for channel in range(depth):
                            padded[place * depth + channel] = middle[
                                columns[place] * depth + channel
                            ]
                total[:] = HALF_A_LEVEL
                for tap in range(taps):
                    left, right = padded[(radius - tap) * depth :], middle[tap * depth :]
                    weight = own[tap]
                    for i in range(line):
                        total[i] += _weighed(left[i] + right[i], weight)
                result = out[n, plane, y]
                for i in range(line):
                    result[i] = min(total[i] >> FRACTION_BITS, 255)
