"""Operations that move pixels without changing their values."""

from functools import lru_cache

import numpy as np
from torch import Tensor

from augment.kernels import buffers
from augment.kernels.jit import helper, kernel
from augment.kernels.memory import copy_run
from augment.pixels.compiled.arrays import Array, empty_like, fill_lines, images, planes
from augment.pixels.engines import Overwrite, Windows


def copy(x: Tensor) -> Tensor:
    """A copy for `put` to write into."""
    return take(x, np.arange(len(x)))


def take(x: Tensor, rows: Array) -> Tensor:
    """The samples at `rows`."""
    source = planes(x)
    out = buffers.empty((len(rows), *source.shape[1:]), source.dtype)
    return images(np.take(source, rows, axis=0, out=out, mode="clip"))


def put(out: Tensor, rows: Array, part: Tensor) -> None:
    """Write `part` over the samples at `rows`."""
    out.numpy()[rows] = part.numpy()


def overwrite(x: Tensor, boxes: Overwrite) -> None:
    """Write new values into boxes of `x` itself."""
    pixels = x.numpy()
    for index, part, shape in boxes.regions(x.shape[1]):
        pixels[index] = boxes.values[part].reshape(shape)


def flip(x: Tensor, flipped: Array, vertical: bool) -> Tensor:
    """Mirror the images where `flipped` is true."""
    source = planes(x)
    out = empty_like(source)
    _flip(source, out, flipped, vertical)
    return images(out)


def crop(x: Tensor, windows: Windows) -> Tensor:
    """Pad the images and cut a window from each."""
    source = planes(x)
    count, num_planes, height, width, depth = source.shape
    out = buffers.empty((count, num_planes, *windows.size, depth), source.dtype)
    rows, columns = (_padded(n, windows.padding, windows.padding_mode) for n in (height, width))
    fill = fill_lines(windows.fill, out)
    _crop(source, out, windows.tops, windows.lefts, rows, columns, windows.padding, fill)
    return images(out)


def mosaic(x: Tensor, sources: Array, boxes: Array, shifts: Array) -> Tensor:
    """Join four crops into each image, given as in `Patches` and in reading order."""
    source = planes(x)
    out = empty_like(source)
    _mosaic(source, out, sources, boxes, shifts)
    return images(out)


@lru_cache(maxsize=64)
def _padded(length: int, padding: int, mode: str) -> Array:
    """Which row or column each padded one repeats; -1 for the fill colour."""
    return np.pad(np.arange(1, length + 1), padding, mode) - 1  # type: ignore[call-overload]


@helper
def _reverse_pixels(values: Array, out: Array, depth: int) -> None:
    last = len(values) - depth
    if depth == 1:
        for i in range(len(values)):
            out[i] = values[np.uintp(last - i)]
    elif depth == 3:
        for i in range(len(values) // 3):
            for c in range(3):
                out[np.uintp(3 * i + c)] = values[np.uintp(last - 3 * i + c)]
    else:
        for at in range(0, len(values), depth):
            copy_run(out, at, values, last - at, depth)


@kernel
def _flip(x: Array, out: Array, flipped: Array, vertical: bool) -> None:
    _, num_planes, height, width, depth = x.shape
    line, size = width * depth, height * width * depth
    values, turned = x.reshape(-1), np.empty(size, x.dtype)
    for start in range(0, x.size, size):
        if not flipped[start // (size * num_planes)]:
            copy_run(out, start, x, start, size)
            continue
        # A mirror is a half turn, then upside down: one long loop, which vectorises well.
        plane = values[start : start + size]
        if not vertical:
            _reverse_pixels(plane, turned, depth)
            plane = turned
        for row in range(height):
            copy_run(out, start + row * line, plane, (height - 1 - row) * line, line)


@kernel
def _crop(
    x: Array,
    out: Array,
    tops: Array,
    lefts: Array,
    rows: Array,
    columns: Array,
    padding: int,
    fill: Array,
) -> None:
    count, num_planes, height, width, depth = out.shape
    line, source_line = width * depth, x.shape[3] * depth
    values, result, colours = x.reshape(-1), out.reshape(-1), fill.reshape(-1)
    mirrors_or_repeats = columns[0] >= 0
    for n in range(count):
        top, left = tops[n], lefts[n]
        # Output columns from `first` to `end` lie on the image. The rest are padding.
        first = min(max(padding - left, 0), width)
        end = max(min(padding + x.shape[3] - left, width), first)
        for plane in range(num_planes):
            for row in range(height):
                to = ((n * num_planes + plane) * height + row) * line
                source_row = rows[top + row]
                if source_row < 0:
                    copy_run(result, to, colours, plane * line, line)
                    continue
                start = ((n * num_planes + plane) * x.shape[2] + source_row) * source_line
                inside = start + (left + first - padding) * depth
                copy_run(result, to + first * depth, values, inside, (end - first) * depth)
                if mirrors_or_repeats:
                    for edge in range(first + width - end):
                        column = edge if edge < first else edge - first + end
                        at = start + columns[left + column] * depth
                        copy_run(result, to + column * depth, values, at, depth)
                    continue
                if first > 0:
                    copy_run(result, to, colours, plane * line, first * depth)
                if end < width:
                    copy_run(result, to + end * depth, colours, plane * line, (width - end) * depth)


@kernel
def _mosaic(x: Array, out: Array, sources: Array, boxes: Array, shifts: Array) -> None:
    count, num_planes, height, width, depth = x.shape
    line, size = width * depth, height * width * depth
    for n in range(count):
        for tile in range(4):
            top, left = boxes[0, tile, n], boxes[1, tile, n]
            bottom, length = boxes[2, tile, n], (boxes[3, tile, n] - left) * depth
            jump = (sources[tile, n] - n) * num_planes * size
            jump += shifts[0, tile, n] * line + shifts[1, tile, n] * depth
            for plane in range(num_planes):
                start = (n * num_planes + plane) * size + left * depth
                for to in range(start + top * line, start + bottom * line, line):
                    copy_run(out, to, x, to + jump, length)
