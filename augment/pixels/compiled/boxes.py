"""Filling a box of each image, with a colour or from another image."""

from functools import lru_cache

import numpy as np
from torch import Tensor

from augment.kernels.jit import helper, kernel
from augment.kernels.memory import copy_run
from augment.pixels.compiled.arrays import Array, empty_like, fill_lines, images, planes, rows
from augment.pixels.engines import Erase, Paste

Shape = tuple[int, ...]
SHORT_LINE = 256  # On rows shorter than this, a mask beats a copy for each row.


def paste(x: Tensor, paste: Paste) -> Tensor:
    """Fill each image's box with the same box of its partner."""
    source = planes(x)
    out = empty_like(source)
    _, _, height, width, depth = source.shape
    if width * depth < SHORT_LINE:
        _paste_masked(rows(source), rows(out), *paste, grid(height, width, depth))
    else:
        _paste(rows(source), rows(out), source.shape, *paste)
    return images(out)


def erase(x: Tensor, erase: Erase) -> Tensor:
    """Fill each image's box with a colour."""
    source = planes(x)
    out = empty_like(source)
    _erase(rows(source), rows(out), source.shape, erase.boxes, fill_lines(erase.fill, source))
    return images(out)


@lru_cache(maxsize=16)
def grid(height: int, width: int, depth: int) -> Array:
    """The row and the column of each value of a plane."""
    dtype = np.uint16 if max(height, width) < 2**16 else np.uint32
    return np.indices((height, width, depth), dtype)[:2].reshape(2, -1)


@helper
def mark(mask: Array, grid: Array, box: Array) -> None:
    """Set `mask` to whether each place of `grid` lies in `box`."""
    narrow, rows, columns = grid.dtype.type, grid[0], grid[1]
    top, left, bottom, right = narrow(box[0]), narrow(box[1]), narrow(box[2]), narrow(box[3])
    for i in range(len(mask)):
        row, column = rows[i], columns[i]
        mask[i] = (row >= top) & (row < bottom) & (column >= left) & (column < right)


@helper
def fill_box(filling: Array, out: Array, shape: Shape, box: Array, row_step: int) -> None:
    """Copy into the `box` of the flat image `out`, from planes of whole images or of one line."""
    _, num_planes, height, width, depth = shape
    left, length = box[1] * depth, (box[3] - box[1]) * depth
    plane_step = filling.size // num_planes
    for plane in range(num_planes):
        for row in range(box[0], box[2]):
            to = (plane * height + row) * width * depth + left
            copy_run(out, to, filling, plane * plane_step + row * row_step + left, length)


@kernel
def _paste(x: Array, out: Array, shape: Shape, partners: Array, boxes: Array) -> None:
    line = shape[3] * shape[4]
    for n in range(len(x)):
        copy_run(out[n], 0, x[n], 0, x.shape[1])
        fill_box(x[partners[n]], out[n], shape, boxes[:, n], line)


@kernel
def _paste_masked(x: Array, out: Array, partners: Array, boxes: Array, grid: Array) -> None:
    mask = np.empty(grid.shape[1], np.uint8)
    for n in range(len(x)):
        mark(mask, grid, boxes[:, n])
        for start in range(0, x.shape[1], len(mask)):
            own, other, result = x[n, start:], x[partners[n], start:], out[n, start:]
            for i in range(len(mask)):
                kept, pasted = own[i], other[i]
                result[i] = pasted if mask[i] else kept


@kernel
def _erase(x: Array, out: Array, shape: Shape, boxes: Array, fill: Array) -> None:
    for n in range(len(x)):
        copy_run(out[n], 0, x[n], 0, x.shape[1])
        fill_box(fill, out[n], shape, boxes[:, n], 0)
