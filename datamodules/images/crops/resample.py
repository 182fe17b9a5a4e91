"""Antialiased bilinear crop-and-resize of uint8 images, a whole batch in one call without the GIL.

The filter is Pillow's `BILINEAR` applied to the crop. Each output row is first blended from
source rows, which vectorises by itself. It is then blended sideways a whole pixel at a time:
its channels lie 16 bits apart in one 64-bit word, and weights sum to 256, so one integer
multiplication weighs all of them and no channel spills into the next. Where the processor
and the scale allow it, `sideways` gives the same sums faster.
"""

# Numba calls an intrinsic without its first argument, and its integers are all one type.
# mypy: disable-error-code="call-arg, arg-type"

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.extending import intrinsic
from numpy import uint8, uint16, uint64

from augment.kernels.jit import helper, kernel
from augment.kernels.memory import keep_alive, prefetch
from datamodules.images.crops.sideways import WINDOW, blend_groups, plan_groups

# A job is one int64 row: where the crop's first pixel lies in memory, and where it goes.
ADDRESS, ROW_BYTES, CHANNELS, HEIGHT, WIDTH, FLIP = range(6)
TOP, LEFT, OUT_HEIGHT, OUT_WIDTH, IMAGE = range(6, 11)
HALVES = 0x0080_0080_0080_0080
CACHE_LINE = 64
ROWS_AHEAD = 8


@intrinsic
def pointer(context: Any, address: Any) -> Any:
    """An integer address as a pointer to bytes."""
    result = types.CPointer(types.uint8)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64), generate


@intrinsic
def _load_word(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], ir.IntType(64).as_pointer()), align=1)

    return types.uint64(types.int64), generate


@intrinsic
def _store_word(context: Any, address: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], ir.IntType(64).as_pointer()), align=1)

    return types.void(types.int64, types.uint64), generate


@helper
def _filter(size: int, out_size: int, flip: int) -> tuple[np.ndarray, np.ndarray]:
    """For each output position, its first source position and the weights from there on."""
    scale = size / out_size
    reach = max(scale, 1.0)
    taps = min(int(np.ceil(2 * reach)), size)
    starts = np.empty(out_size, np.int64)
    weights = np.empty((out_size, taps), uint16)
    running = np.empty(taps)
    for position in range(out_size):
        centre = (position + 0.5) * scale
        start = max(min(int(centre - reach + 0.5), size - taps), 0)
        total = 0.0
        for tap in range(taps):
            total += max(reach - abs(start + tap + 0.5 - centre), 0.0)
            running[tap] = total
        slot = out_size - 1 - position if flip else position
        starts[slot] = start
        given, unit = 0, 256 / total
        for tap in range(taps):  # Rounding the running total keeps the sum at exactly 256.
            due = int(running[tap] * unit + 0.5)
            weights[slot, tap] = due - given
            given = due
    return starts, weights


@njit(inline="always")
def _blend_rows(first: int, step: int, weights: Any, y: int, taps: int, row: Any, n: int) -> None:
    """Four source rows at a time, carrying the sum in `row`. Absent rows get no weight."""
    for tap in range(0, taps, 4):
        last = taps - 1
        a = carray(pointer(first + tap * step), n)
        b = carray(pointer(first + min(tap + 1, last) * step), n)
        c = carray(pointer(first + min(tap + 2, last) * step), n)
        d = carray(pointer(first + min(tap + 3, last) * step), n)
        wa = weights[y, tap]
        wb = weights[y, tap + 1] if tap + 1 < taps else uint16(0)
        wc = weights[y, tap + 2] if tap + 2 < taps else uint16(0)
        wd = weights[y, tap + 3] if tap + 3 < taps else uint16(0)
        shift = uint16(8 if tap + 4 >= taps else 0)
        for i in range(uint64(n)):
            carried = row[i] if tap else uint16(128)
            row[i] = uint16(carried + a[i] * wa + b[i] * wb + c[i] * wc + d[i] * wd) >> shift


@njit(inline="always")
def _blend_columns(starts: Any, weights: Any, taps: int, step: int, into: int) -> None:
    """`starts` are addresses. Each word's spare lanes are overwritten by the next pixel's."""
    for x in range(uint64(len(starts))):
        word = uint64(HALVES)
        start = starts[x]
        for tap in range(taps):
            word += _load_word(start + tap * step) * uint64(weights[x * uint64(taps) + uint64(tap)])
        _store_word(into + np.int64(x) * step, word)


@njit(inline="always")
def put_row(
    blended: np.ndarray, shift: int, channels: int, width: int, target: int, out: np.ndarray
) -> None:
    """Writes a finished row, less its `shift` lowest bits, to the address `target` in `out`."""
    _, _, pixel_step, channel_step = out.strides
    if pixel_step == channels and (channel_step == 1 or channels == 1):
        for copy in range(out.shape[3] // channels):
            values = carray(pointer(target + copy * channel_step), width * channels)
            for i in range(len(values)):
                values[i] = uint8(blended[i] >> shift)
    elif pixel_step == 1:
        red = carray(pointer(target), width)
        green = carray(pointer(target + channel_step), width)
        blue = carray(pointer(target + 2 * channel_step), width)
        for x in range(width):
            red[x] = uint8(blended[3 * x] >> shift)
            green[x] = uint8(blended[3 * x + 1] >> shift)
            blue[x] = uint8(blended[3 * x + 2] >> shift)
    else:
        values = carray(pointer(target), 3 * width)
        for x in range(width):
            values[3 * x] = values[3 * x + 1] = values[3 * x + 2] = uint8(blended[x] >> shift)


@kernel
def resample(jobs: np.ndarray, out: np.ndarray) -> None:
    """Runs the jobs into `out`: (images, height, width, channels), interleaved or in planes.

    A grey source fills all channels. The caller keeps the memory that the jobs point to alive, and
    the jobs inside it.
    """
    for job in jobs:
        address, row_bytes, channels = job[ADDRESS], job[ROW_BYTES], job[CHANNELS]
        height, width, out_width = job[HEIGHT], job[WIDTH], job[OUT_WIDTH]
        row_starts, row_weights = _filter(height, job[OUT_HEIGHT], 0)
        starts, column_weights = _filter(width, out_width, job[FLIP])
        row_taps, taps = row_weights.shape[1], column_weights.shape[1]
        weights = column_weights.ravel()
        n, out_n, step = width * channels, out_width * channels, 2 * channels
        row, blended = np.zeros(n + 32, uint16), np.empty(out_n + 4, uint16)
        into = np.int64(blended.ctypes.data)
        group, windows, tables = plan_groups(starts, column_weights, channels)
        if row_taps > 4:  # Bytes cannot carry a sum on to further rows.
            group = 0
        levels, new_levels = np.zeros(n + 2 * WINDOW, uint8), np.empty(out_n + 2 * WINDOW, uint8)
        starts = starts * step + np.int64(row.ctypes.data)
        corner = np.int64(out[job[IMAGE], job[TOP], job[LEFT]].ctypes.data)
        fetched = 0
        for y in range(job[OUT_HEIGHT]):
            while fetched < min(row_starts[y] + row_taps + ROWS_AHEAD, height):
                for offset in range(0, n + CACHE_LINE, CACHE_LINE):
                    prefetch(address + fetched * row_bytes + offset)
                fetched += 1
            first = address + row_starts[y] * row_bytes
            target = corner + y * out.strides[1]
            # Constant tap counts let the compiler unroll the usual cases.
            if group:
                if row_taps == 2:
                    _blend_rows(first, row_bytes, row_weights, y, 2, levels, n)
                else:
                    _blend_rows(first, row_bytes, row_weights, y, row_taps, levels, n)
                source, result = np.int64(levels.ctypes.data), np.int64(new_levels.ctypes.data)
                blend_groups(source, channels, group, windows, tables, result)
                put_row(new_levels, 0, channels, out_width, target, out)
                continue
            if row_taps == 2:
                _blend_rows(first, row_bytes, row_weights, y, 2, row, n)
            elif row_taps == 3:
                _blend_rows(first, row_bytes, row_weights, y, 3, row, n)
            else:
                _blend_rows(first, row_bytes, row_weights, y, row_taps, row, n)
            if taps == 2:
                _blend_columns(starts, weights, 2, step, into)
            elif taps == 3:
                _blend_columns(starts, weights, 3, step, into)
            elif taps == 4:
                _blend_columns(starts, weights, 4, step, into)
            else:
                _blend_columns(starts, weights, taps, step, into)
            put_row(blended, 8, channels, out_width, target, out)
        keep_alive(row, levels)
