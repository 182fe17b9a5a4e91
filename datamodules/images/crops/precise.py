"""Crop-and-resize with 14-bit weights: for the bicubic filter, and for boxes between pixels.

The bilinear and bicubic filters are Pillow's, and so is the order of the passes: columns first, and
then rows. Since pixels are rounded in between, the other order would change some predictions of a
pretrained model. Only blending rows vectorises well, so each strip of source rows is transposed,
blended, and transposed back.
"""

# Numba calls an intrinsic without its first argument.
# mypy: disable-error-code="call-arg, arg-type"

from typing import Any

import numpy as np
from numba import carray
from numpy import uint64

from augment.kernels.jit import helper, kernel
from augment.kernels.memory import copy_run, keep_alive, prefetch
from augment.kernels.vectors import (
    LANES,
    UNIT_WEIGHT,
    add,
    store_levels,
    transpose_tile,
    weigh_pair,
)
from datamodules.images.crops.resample import (
    ADDRESS,
    CACHE_LINE,
    CHANNELS,
    FLIP,
    HEIGHT,
    IMAGE,
    LEFT,
    OUT_HEIGHT,
    OUT_WIDTH,
    ROW_BYTES,
    ROWS_AHEAD,
    TOP,
    WIDTH,
    pointer,
    put_row,
    resample,
)

# The further columns of a precise job: the filter's radius, and the box inside the crop.
RADIUS, BOX_TOP, BOX_LEFT, BOX_HEIGHT, BOX_WIDTH = range(IMAGE + 1, IMAGE + 6)
STEPS_PER_PIXEL = 1 << 24
STRIP = 2 * LANES
RADII = {"bilinear": 1, "bicubic": 2, "spline36": 3}


def plan_crops(
    boxes: np.ndarray, shapes: np.ndarray, sizes: np.ndarray, interpolation: str
) -> tuple[np.ndarray, np.ndarray]:
    """The whole pixels to read for each box, and the further columns of its job.

    A box of integers is cut out and then resized. A box of floats is a part of the resized image,
    so the filter reaches past its edges.
    """
    radius, crops = RADII[interpolation], boxes
    if boxes.dtype.kind == "f":
        margins = radius * np.maximum(boxes[:, 2:] / sizes, 1)
        starts = np.floor(boxes[:, :2] - margins).clip(0)
        ends = np.minimum(np.ceil(boxes[:, :2] + boxes[:, 2:] + margins), shapes)
        crops = np.hstack((starts, ends - starts)).astype(np.int64)
    elif interpolation == "bilinear":
        return boxes, np.empty((len(boxes), 0), np.int64)
    inside = np.hstack((boxes[:, :2] - crops[:, :2], boxes[:, 2:])) * STEPS_PER_PIXEL
    return crops, np.column_stack((np.full(len(boxes), radius), inside.round().astype(np.int64)))


def run_jobs(jobs: np.ndarray, out: np.ndarray) -> None:
    """As `resample`, for jobs with or without the further columns."""
    if jobs.shape[1] > RADIUS:
        _resample_precisely(jobs, out)
    else:
        resample(jobs, out)


def resize(
    pixels: np.ndarray,
    height: int,
    width: int,
    interpolation: str = "bilinear",
    picture: np.ndarray | None = None,
) -> np.ndarray:
    """One contiguous (height, width, channels) image at another size.

    `picture` is the box to resize, as floats, if the outermost pixels reach past it.
    """
    own_height, own_width, channels = pixels.shape
    whole = np.array([[0, 0, own_height, own_width]])
    box = whole if picture is None else picture[None]
    _, further = plan_crops(box, whole[:, 2:], np.array([[height, width]]), interpolation)
    source = (pixels.ctypes.data, own_width * channels, channels, own_height, own_width)
    out = np.empty((1, height, width, channels), np.uint8)
    run_jobs(np.array([(*source, 0, 0, 0, height, width, 0, *further[0])], np.int64), out)
    return out[0]


@helper
def _weight(distance: float, radius: int) -> float:
    if distance >= radius:
        return 0.0
    if radius == 1:
        return 1 - distance
    if radius == 3:  # It is close to Lanczos's, and needs no sines.
        x = distance - int(distance)
        if distance < 1:
            return ((13 / 11 * x - 453 / 209) * x - 3 / 209) * x + 1
        return ((-6 / 11 * x + 270 / 209) * x - 156 / 209) * x * (1 if distance < 2 else -1 / 6)
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((-0.5 * distance + 2.5) * distance - 4) * distance + 2


@helper
def _filter(
    size: int, box_start: int, box_size: int, out_size: int, radius: int, flip: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Each output position's first source position, its weights in pairs, and how many they are."""
    scale = box_size / STEPS_PER_PIXEL / out_size
    narrowing = 1 / max(scale, 1.0)
    reach = radius * max(scale, 1.0)
    taps = min(int(np.ceil(2 * reach)), size)
    starts, running = np.empty(out_size, np.int64), np.empty(taps)
    weights = np.zeros((out_size, taps + taps % 2), np.int16)
    for position in range(out_size):
        centre = box_start / STEPS_PER_PIXEL + (position + 0.5) * scale
        slot = out_size - 1 - position if flip else position
        start = starts[slot] = max(min(int(centre - reach + 0.5), size - taps), 0)
        total = 0.0
        for tap in range(taps):
            total += _weight(abs(start + tap + 0.5 - centre) * narrowing, radius)
            running[tap] = total
        given, unit = 0, UNIT_WEIGHT / total
        for tap in range(taps):  # Rounding the running total keeps the sum exact.
            due = int(np.rint(running[tap] * unit))
            weights[slot, tap] = due - given
            given = due
    return starts, weights.view(np.int32), taps


@helper
def _blend_unrolled(
    first: int, step: int, pairs: np.ndarray, count: int, last: int, into: int, n: int
) -> None:
    """The last run overlaps the one before it, so that nothing is read past a row of `n` bytes."""
    for run in range(0, n, LANES):
        at = min(run, n - LANES)
        end = first + at + 2 * (count - 1) * step
        sums = weigh_pair(end, end + last, pairs[uint64(count - 1)])
        for pair in range(count - 1):
            row = first + at + 2 * pair * step
            sums = add(sums, weigh_pair(row, row + step, pairs[uint64(pair)]))
        store_levels(into + at, sums)


@helper
def _blend(first: int, step: int, pairs: np.ndarray, taps: int, into: int, n: int) -> None:
    """Constant counts let the compiler unroll the usual cases. An odd last row is read twice."""
    last = 0 if taps % 2 else step
    if len(pairs) == 2:
        _blend_unrolled(first, step, pairs, np.int64(2), last, into, n)
    elif len(pairs) == 3:
        _blend_unrolled(first, step, pairs, np.int64(3), last, into, n)
    elif len(pairs) == 4:
        _blend_unrolled(first, step, pairs, np.int64(4), last, into, n)
    else:
        _blend_unrolled(first, step, pairs, len(pairs), last, into, n)


@helper
def _address(array: np.ndarray) -> Any:
    return np.int64(array.ctypes.data)


@helper
def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    height, width = source.shape
    for top in range(0, height, LANES):
        for left in range(0, width, LANES):
            tile = _address(source) + top * width + left
            transpose_tile(tile, width, _address(target) + left * height + top, height)


@helper
def _strips(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Room for a strip of rows of `n` bytes, and for its transpose."""
    padded = n + -n % LANES
    return np.empty((STRIP, padded), np.uint8), np.empty((padded, STRIP), np.uint8)


@kernel
def _resample_precisely(jobs: np.ndarray, out: np.ndarray) -> None:
    for job in jobs:
        address, row_bytes, channels = job[ADDRESS], job[ROW_BYTES], job[CHANNELS]
        height, width, radius = job[HEIGHT], job[WIDTH], job[RADIUS]
        out_height, out_width, n = job[OUT_HEIGHT], job[OUT_WIDTH], width * channels
        row_starts, row_pairs, row_taps = _filter(
            height, job[BOX_TOP], job[BOX_HEIGHT], out_height, radius, np.int64(0)
        )
        starts, pairs, taps = _filter(
            width, job[BOX_LEFT], job[BOX_WIDTH], out_width, radius, job[FLIP]
        )
        rows, columns = _strips(n)
        line, new_columns = _strips(out_width * channels)
        new_row_bytes, step = len(new_columns), channels * STRIP
        new_rows = np.empty((height + -height % STRIP, new_row_bytes), np.uint8)
        for top in range(0, height, STRIP):
            for y in range(top, min(top + STRIP, height)):
                for offset in range(0, n + CACHE_LINE, CACHE_LINE):
                    prefetch(address + (y + ROWS_AHEAD) * row_bytes + offset)
                source = carray(pointer(address + y * row_bytes), n)
                copy_run(rows, (y - top) * rows.shape[1], source, 0, n)
            _transpose(rows, columns)
            for x in range(out_width):
                first, into = _address(columns) + starts[x] * step, _address(new_columns) + x * step
                _blend(first, step, pairs[x], taps, into, step)
            _transpose(new_columns, new_rows[top : top + STRIP])
        corner = _address(out[job[IMAGE], job[TOP], job[LEFT]])
        for y in range(out_height):
            first = _address(new_rows) + row_starts[y] * new_row_bytes
            _blend(first, new_row_bytes, row_pairs[y], row_taps, _address(line), new_row_bytes)
            put_row(line[0], 0, channels, out_width, corner + y * out.strides[1], out)
        keep_alive(rows, columns, new_columns, new_rows)
