"""Crop-and-resize in floats: for the bicubic filter, and for boxes that lie between pixels.

The filters are Pillow's. As in `resample`, each output row is blended from source rows, and then
sideways a whole pixel at a time.
"""

# Numba calls an intrinsic without its first argument.
# mypy: disable-error-code="call-arg, arg-type"

import numpy as np
from numba import carray
from numpy import float32, uint64

from augment.kernels.jit import helper, kernel
from augment.kernels.memory import prefetch
from augment.kernels.vectors import (
    add_scaled,
    load_4_floats,
    load_16_bytes,
    scaled,
    store_bytes,
    store_floats,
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
RADII = {"bilinear": 1, "bicubic": 2}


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


@helper
def _weight(distance: float, radius: int) -> float:
    if distance >= radius:
        return 0.0
    if radius == 1:
        return 1 - distance
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((-0.5 * distance + 2.5) * distance - 4) * distance + 2


@helper
def _filter(
    size: int, box_start: int, box_size: int, out_size: int, radius: int, flip: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each output position, its first source position and the weights from there on."""
    scale = box_size / STEPS_PER_PIXEL / out_size
    narrowing = 1 / max(scale, 1.0)
    reach = radius * max(scale, 1.0)
    taps = min(int(np.ceil(2 * reach)), size)
    starts, weights = np.empty(out_size, np.int64), np.empty((out_size, taps), float32)
    for position in range(out_size):
        centre = box_start / STEPS_PER_PIXEL + (position + 0.5) * scale
        slot = out_size - 1 - position if flip else position
        start = starts[slot] = max(min(int(centre - reach + 0.5), size - taps), 0)
        total = 0.0
        for tap in range(taps):
            weight = _weight(abs(start + tap + 0.5 - centre) * narrowing, radius)
            weights[slot, tap] = weight
            total += weight
        unit = float32(1 / total)
        for tap in range(taps):
            weights[slot, tap] *= unit
    return starts, weights


@helper
def _blend_rows(first: int, step: int, weights: np.ndarray, taps: int, row: int, n: int) -> None:
    """The last run of 16 values overlaps the one before it, so nothing is read past a row."""
    for run in range(0, n, 16):
        at = min(run, n - 16)
        total = scaled(load_16_bytes(first + at), weights[0])
        for tap in range(1, taps):
            total = add_scaled(total, load_16_bytes(first + tap * step + at), weights[uint64(tap)])
        store_floats(row + 4 * at, total)


@helper
def _blend_short_rows(first: int, step: int, weights: np.ndarray, row: np.ndarray, n: int) -> None:
    for i in range(n):
        total = float32(0)
        for tap in range(len(weights)):
            total += carray(pointer(first + tap * step), n)[i] * weights[tap]
        row[i] = total


@helper
def _blend_columns(
    row: int, starts: np.ndarray, weights: np.ndarray, taps: int, channels: int, into: int
) -> None:
    """Each pixel is stored as four bytes. The spare ones are overwritten by the next pixel's."""
    step = 4 * channels
    for x in range(len(starts)):
        start, own = row + starts[uint64(x)] * step, x * taps
        total = scaled(load_4_floats(start), weights[uint64(own)])
        for tap in range(1, taps):
            total = add_scaled(total, load_4_floats(start + tap * step), weights[uint64(own + tap)])
        store_bytes(into + x * channels, total)


@kernel
def _resample_precisely(jobs: np.ndarray, out: np.ndarray) -> None:
    for job in jobs:
        address, row_bytes, channels = job[ADDRESS], job[ROW_BYTES], job[CHANNELS]
        height, width, out_width, radius = job[HEIGHT], job[WIDTH], job[OUT_WIDTH], job[RADIUS]
        row_starts, row_weights = _filter(
            height, job[BOX_TOP], job[BOX_HEIGHT], job[OUT_HEIGHT], radius, np.int64(0)
        )
        starts, column_weights = _filter(
            width, job[BOX_LEFT], job[BOX_WIDTH], out_width, radius, job[FLIP]
        )
        row_taps, taps = row_weights.shape[1], column_weights.shape[1]
        weights, n = column_weights.ravel(), width * channels
        floats, blended = np.zeros(n + 4, float32), np.empty(out_width * channels + 4, np.uint8)
        row, into = np.int64(floats.ctypes.data), np.int64(blended.ctypes.data)
        corner = np.int64(out[job[IMAGE], job[TOP], job[LEFT]].ctypes.data)
        fetched = 0
        for y in range(job[OUT_HEIGHT]):
            while fetched < min(row_starts[y] + row_taps + ROWS_AHEAD, height):
                for offset in range(0, n + CACHE_LINE, CACHE_LINE):
                    prefetch(address + fetched * row_bytes + offset)
                fetched += 1
            first = address + row_starts[y] * row_bytes
            # Constant tap counts let the compiler unroll the usual cases.
            if n < 16:
                _blend_short_rows(first, row_bytes, row_weights[y], floats, n)
            elif row_taps == 4:
                _blend_rows(first, row_bytes, row_weights[y], np.int64(4), row, n)
            elif row_taps == 5:
                _blend_rows(first, row_bytes, row_weights[y], np.int64(5), row, n)
            elif row_taps == 6:
                _blend_rows(first, row_bytes, row_weights[y], np.int64(6), row, n)
            else:
                _blend_rows(first, row_bytes, row_weights[y], row_taps, row, n)
            if taps == 4:
                _blend_columns(row, starts, weights, np.int64(4), channels, into)
            elif taps == 5:
                _blend_columns(row, starts, weights, np.int64(5), channels, into)
            elif taps == 6:
                _blend_columns(row, starts, weights, np.int64(6), channels, into)
            elif taps == 7:
                _blend_columns(row, starts, weights, np.int64(7), channels, into)
            else:
                _blend_columns(row, starts, weights, taps, channels, into)
            put_row(blended, 0, channels, out_width, corner + y * out.strides[1], out)
