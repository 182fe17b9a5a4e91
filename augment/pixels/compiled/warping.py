"""Affine warps of uint8 images.

Each image is first packed into one 32-bit word a pixel, inside a frame of the fill colour.
Then one read fetches all channels, and clamping a place is all that the outside needs.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from augment.kernels.jit import helper, kernel
from augment.kernels.memory import copy_run
from augment.kernels.vectors import UNIT_WEIGHT, add, store_levels, store_pixel, weigh_pair
from augment.pixels.compiled.arrays import Array, empty_like, images, planes, rows, uint8_only

FRAME = 2  # How far a cubic filter reaches past the edge.


@uint8_only
def warp(x: Tensor, maps: Array, nearest: bool, fill: tuple[float, ...]) -> Tensor:
    """Read output pixel (x, y) of image i from ``maps[i] @ (x, y, 1)``, with `fill` outside."""
    source = planes(x)
    out = empty_like(source)
    _, _, height, width, depth = source.shape
    # The last row and column of the frame are only ever read with a weight of zero.
    framed = np.full((height + 3, width + 3), _word(fill), np.uint32)
    _warp(rows(source), rows(out), framed, maps.astype(np.float32), len(fill), depth, nearest)
    return images(out)


@uint8_only
def warp_with_hard_edges(x: Tensor, maps: Array, cubic: bool, fill: tuple[float, ...]) -> Tensor:
    """As `warp`, but as Pillow does it: bicubic or bilinear, and never blended with `fill`."""
    source = planes(x)
    out = empty_like(source)
    _, _, height, width, depth = source.shape
    framed = np.empty((height + 2 * FRAME, width + 2 * FRAME), np.uint32)
    settings = len(fill), depth, np.float32(cubic), np.uint32(_word(fill))
    _warp_with_hard_edges(rows(source), rows(out), framed, maps.astype(np.float32), *settings)
    return images(out)


def warp_masks(masks: Tensor, maps: Array, fill: int) -> Tensor:
    """Like a nearest `warp`, for one channel of integers of any size."""
    source = np.ascontiguousarray(masks.numpy()[:, 0])
    out = empty_like(source)
    _warp_masks(source, out, maps.astype(np.float32), fill)
    return torch.from_numpy(out[:, None])


def _word(colour: tuple[float, ...]) -> int:
    return sum(int(value) << 8 * channel for channel, value in enumerate(colour))


@kernel
def _warp_with_hard_edges(
    x: Array,
    out: Array,
    framed: Array,
    maps: Array,
    channels: int,
    depth: int,
    cubic: float,
    outside: int,
) -> None:
    """`cubic` is 1 or 0. One read fetches four pixels of a row, with all their channels."""
    height, width = framed.shape[0] - 2 * FRAME, framed.shape[1] - 2 * FRAME
    size, step = height * width, framed.strides[0]
    packed, result = np.empty(size, np.uint32), np.empty(width, np.uint32)
    places, pairs = np.empty(width, np.int32), np.empty(2 * width, np.int32)
    right, below = np.empty(width, np.float32), np.empty(width, np.float32)
    across = np.empty(4 * width, np.float32)
    words, into = np.int64(framed.ctypes.data), np.int64(result.ctypes.data)
    for n in range(len(x)):
        m = maps[n]
        _pack(x[n], packed, channels, depth)
        _frame_with_edges(packed, framed)
        for row in range(height):
            start, y = m[0, 1] * row + m[0, 2], m[1, 1] * row + m[1, 2]
            only_slides = m[0, 0] == 1 and m[1, 0] == 0 and (start % 1 == 0 or y % 1 == 0)
            if not (only_slides and _slide_row(framed, start, y, cubic, outside, result)):
                _locate_inside(m, row, height, places, right, below)
                _weigh_all(right, below, cubic, across, pairs)
                for i in range(width):
                    if places[i] < 0:
                        result[i] = outside
                        continue
                    sums = _four_taps(words + 4 * places[i], step, pairs[2 * i], pairs[2 * i + 1])
                    store_pixel(into + 4 * i, sums, np.int64(across.ctypes.data) + 16 * i)
            _unpack(result, out[n, row * width * depth :], size, channels, depth)


@helper
def _four_taps(first: int, step: int, first_pair: int, second_pair: int) -> Any:
    sums = weigh_pair(first, first + step, first_pair)
    return add(sums, weigh_pair(first + 2 * step, first + 3 * step, second_pair))


@helper
def _slide_row(
    framed: Array, x: float, y: float, cubic: float, outside: int, result: Array
) -> bool:
    """A row that is read from (x, y) onwards, where one of the two is whole.

    All its pixels have the same weights, so four are made at a time. False if too few are inside.
    """
    height, width, step = framed.shape[0] - 2 * FRAME, len(result), framed.strides[0]
    begin, end = max(int(np.ceil(-0.5 - x)), 0), min(int(np.ceil(width - 0.5 - x)), width)
    result[:] = outside
    if not -0.5 <= y < height - 0.5:
        return True
    if end - begin < 4:
        return False
    left, top = int(np.floor(x)), int(np.floor(y))
    tap_step = 4 if y == top else step
    first_pair, second_pair = _in_pairs(_weights(np.float32(x - left + y - top), cubic))
    first = np.int64(framed.ctypes.data) + (top + FRAME) * step + 4 * (left + FRAME) - tap_step
    for run in range(begin, end, 4):
        at = 4 * min(run, end - 4)
        sums = _four_taps(first + at, tap_step, first_pair, second_pair)
        store_levels(np.int64(result.ctypes.data) + at, sums)
    return True


@helper
def _frame_with_edges(packed: Array, framed: Array) -> None:
    height, width = framed.shape[0] - 2 * FRAME, framed.shape[1] - 2 * FRAME
    for row in range(len(framed)):
        start = min(max(row - FRAME, 0), height - 1) * width
        copy_run(framed[row], FRAME, packed, start, width)
        for column in range(FRAME):
            framed[row, column] = packed[start]
            framed[row, FRAME + width + column] = packed[start + width - 1]


@helper
def _locate_inside(
    m: Array, row: int, height: int, places: Array, right: Array, below: Array
) -> None:
    """For each pixel of a row, the first of the 16 words that it reads, or -1 if it is outside."""
    width, half = len(places), np.float32(0.5)
    xx, xy, x0, yx, yy, y0 = m[0, 0], m[0, 1], m[0, 2], m[1, 0], m[1, 1], m[1, 2]
    last_x, last_y = np.float32(width) - half, np.float32(height) - half
    for i in range(width):
        column = np.float32(np.int32(i))
        x, y = xx * column + xy * np.float32(row) + x0, yx * column + yy * np.float32(row) + y0
        left, top = np.floor(x), np.floor(y)
        place = (np.int32(top) + FRAME - 1) * (width + 2 * FRAME) + np.int32(left) + FRAME - 1
        is_inside = (x >= -half) & (x < last_x) & (y >= -half) & (y < last_y)
        places[i] = np.int32(place) if is_inside else np.int32(-1)
        right[i], below[i] = x - left, y - top


@helper
def _weights(past: np.float32, cubic: np.float32) -> tuple[np.float32, ...]:
    """Pillow's, for a place `past` the second of four pixels. Without `cubic` they are bilinear."""
    short = np.float32(1) - past
    first, last = -cubic * past * short * short, -cubic * past * past * short
    return first, short - first, past - last, last


@helper
def _in_pairs(weights: tuple[float, float, float, float]) -> tuple[np.int32, np.int32]:
    unit = np.float32(UNIT_WEIGHT)
    a, b = np.int32(weights[0] * unit), np.int32(weights[1] * unit)
    c, d = np.int32(weights[2] * unit), np.int32(weights[3] * unit)
    return np.int32(a & 0xFFFF | b << 16), np.int32(c & 0xFFFF | d << 16)


@helper
def _weigh_all(right: Array, below: Array, cubic: float, across: Array, pairs: Array) -> None:
    for i in range(len(right)):
        a, b, c, d = _weights(right[i], cubic)
        across[4 * i], across[4 * i + 1], across[4 * i + 2], across[4 * i + 3] = a, b, c, d
    for i in range(len(below)):
        pairs[2 * i], pairs[2 * i + 1] = _in_pairs(_weights(below[i], cubic))


@kernel
def _warp_masks(masks: Array, out: Array, maps: Array, fill: int) -> None:
    count, height, width = masks.shape
    for n in range(count):
        m = maps[n]
        for row in range(height):
            for column in range(width):
                x = np.rint(m[0, 0] * np.float32(column) + m[0, 1] * np.float32(row) + m[0, 2])
                y = np.rint(m[1, 0] * np.float32(column) + m[1, 1] * np.float32(row) + m[1, 2])
                is_inside = 0 <= x < width and 0 <= y < height
                out[n, row, column] = masks[n, int(y), int(x)] if is_inside else fill


@kernel
def _warp(
    x: Array, out: Array, framed: Array, maps: Array, channels: int, depth: int, nearest: bool
) -> None:
    height, width = framed.shape[0] - 3, framed.shape[1] - 3
    size, words = height * width, framed.reshape(-1)
    # Several short rows are handled as one run, so that the loops stay long enough to vectorise.
    run = width * max(1, 512 // width)
    across, down = np.empty(run, np.float32), np.empty(run, np.float32)
    for i in range(run):
        across[i], down[i] = i % width, i // width
    places, result = np.empty(run, np.uint32), np.empty(run, np.uint32)
    right, below = np.empty(run, np.float32), np.empty(run, np.float32)
    upper, lower = np.empty(2 * run, np.uint32), np.empty(2 * run, np.uint32)
    packed = np.empty(size, np.uint32)
    for n in range(len(x)):
        _pack(x[n], packed, channels, depth)
        for row in range(height):
            copy_run(framed, (row + 1) * (width + 3) + 1, packed, row * width, width)
        for start in range(0, size, run):
            count = min(run, size - start)
            _locate(
                maps[n], across, down, start // width, height, width, nearest, places, right, below
            )
            if nearest:
                for i in range(count):
                    result[i] = words[places[i]]
            else:
                # Fetching in a loop of its own lets the arithmetic vectorise.
                for i in range(count):
                    copy_run(upper, 2 * i, words, places[i], 2)
                    copy_run(lower, 2 * i, words, places[i] + width + 3, 2)
                _interpolate(upper, lower, right, below, result[:count])
            _unpack(result[:count], out[n, start * depth :], size, channels, depth)


@helper
def _locate(
    m: Array,
    across: Array,
    down: Array,
    first_row: int,
    height: int,
    width: int,
    nearest: bool,
    places: Array,
    right: Array,
    below: Array,
) -> None:
    """For a run of output pixels, the word above left of each source, and the way from there."""
    xx, xy, x0, yx, yy, y0 = m[0, 0], m[0, 1], m[0, 2], m[1, 0], m[1, 1], m[1, 2]
    for i in range(len(places)):
        row = down[i] + np.float32(first_row)
        x = min(max(xx * across[i] + xy * row + x0, np.float32(-1)), np.float32(width))
        y = min(max(yx * across[i] + yy * row + y0, np.float32(-1)), np.float32(height))
        left, top = (np.rint(x), np.rint(y)) if nearest else (np.floor(x), np.floor(y))
        places[i] = (np.int32(top) + 1) * (width + 3) + np.int32(left) + 1
        right[i], below[i] = x - left, y - top


@helper
def _interpolate(upper: Array, lower: Array, right: Array, below: Array, result: Array) -> None:
    for i in range(len(result)):
        a, b, c, d = upper[2 * i], upper[2 * i + 1], lower[2 * i], lower[2 * i + 1]
        red = _channel(a, b, c, d, 0, right[i], below[i])
        green = _channel(a, b, c, d, 8, right[i], below[i])
        blue = _channel(a, b, c, d, 16, right[i], below[i])
        result[i] = red | green << 8 | blue << 16


@helper
def _channel(a: int, b: int, c: int, d: int, shift: int, right: float, below: float) -> np.int32:
    upper = _between(_byte(a, shift), _byte(b, shift), right)
    lower = _between(_byte(c, shift), _byte(d, shift), right)
    return np.int32(_between(upper, lower, below) + np.float32(0.5))


@helper
def _byte(word: int, shift: int) -> np.float32:
    return np.float32(np.int32((word >> shift) & 255))


@helper
def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


@helper
def _pack(image: Array, words: Array, channels: int, depth: int) -> None:
    size = len(words)
    if channels == 1:
        for i in range(size):
            words[i] = image[i]
    elif depth == 1:
        green, blue = image[size:], image[2 * size :]
        for i in range(size):
            words[i] = image[i] | green[i] << 8 | blue[i] << 16
    else:
        for i in range(size):
            words[i] = image[3 * i] | image[3 * i + 1] << 8 | image[3 * i + 2] << 16


@helper
def _unpack(words: Array, image: Array, size: int, channels: int, depth: int) -> None:
    if depth == 1:
        for channel in range(channels):
            plane = image[channel * size :]
            for i in range(len(words)):
                plane[i] = words[i] >> 8 * channel
    else:
        for i in range(len(words)):
            word = words[i]
            image[3 * i], image[3 * i + 1], image[3 * i + 2] = word, word >> 8, word >> 16
