"""Mixing samples and normalising them, in one pass.

One kernel serves three kinds of batch. Numba picks the code by type, when it compiles.

| Batch  | Its `plan`                    | One image's `mix`              |
|--------|-------------------------------|--------------------------------|
| plain  | None                          | None                           |
| MixUp  | the share each image keeps    | the share that it keeps        |
| CutMix | boxes, a grid, a spare mask   | a mask of its partner's pixels |
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import overload
from torch import Tensor

from augment.kernels import buffers
from augment.kernels.jit import helper, kernel
from augment.pixels import portable
from augment.pixels.compiled.arrays import Array, empty_like, fill_lines, images, planes, rows
from augment.pixels.compiled.boxes import Shape, fill_box, grid, mark
from augment.pixels.engines import Blend, Edit, Erase, Paste, Scaling

TILE_PIXELS = 1024  # This many pixels stay in the first-level cache.


def blend(x: Tensor, blend: Blend) -> Tensor:
    """Blend each sample with its partner."""
    source = planes(x) if x.ndim == 4 else np.ascontiguousarray(x.numpy())
    out = empty_like(source)
    rounding = np.float32(0.5 if x.dtype == torch.uint8 else 0)
    _blend(rows(source), rows(out), *blend, rounding)
    return images(out) if x.ndim == 4 else torch.from_numpy(out)


def normalize(x: Tensor, scaling: Scaling, channels_last: bool, edit: Edit | None) -> Tensor:
    """Scale each channel to float32, after `edit` if there is one."""
    source = planes(x)
    count, num_planes, height, width, source_depth = source.shape
    channels = num_planes * source_depth
    depth = channels if channels_last else 1
    if depth != source_depth and channels != 3:
        return portable.normalize(x, scaling, channels_last, edit)
    out = buffers.empty((count, channels // depth, height, width, depth), np.float32)
    table, partners = _tiled(scaling), np.arange(count)
    plan: Any = None
    blanks = None
    if isinstance(edit, Blend):
        partners, plan = edit
    elif isinstance(edit, Paste):
        places = grid(height, width, min(depth, source_depth))
        partners, plan = edit.partners, (edit.boxes, places, np.empty(places.shape[1], np.uint8))
    elif isinstance(edit, Erase):
        colour = np.array(edit.fill, np.float32) * table[0, :channels] + table[1, :channels]
        blanks = edit.boxes, fill_lines(tuple(colour), out), out.shape
    _normalize(rows(source), rows(out), source.shape, depth, table, partners, plan, blanks)
    return images(out)


def tally(indices: Tensor, sources: Array, shares: Array, num_classes: int) -> Tensor:
    """For each sample, the sum of the `shares` (patches, batch) that come from each class."""
    totals = np.zeros((sources.shape[1], num_classes), np.float32)
    _tally(np.ascontiguousarray(indices.numpy()), sources, shares, totals)
    return torch.from_numpy(totals)


@lru_cache(maxsize=64)
def _tiled(scaling: Scaling) -> Array:
    # Through torch, which aligns memory to cache lines.
    return torch.tensor(scaling, dtype=torch.float32, device="cpu").repeat(1, 256).numpy()


@kernel
def _tally(indices: Array, sources: Array, shares: Array, totals: Array) -> None:
    for patch in range(len(sources)):
        for n in range(len(totals)):
            totals[n, indices[sources[patch, n]]] += shares[patch, n]


@kernel
def _blend(x: Array, out: Array, partners: Array, kept: Array, rounding: float) -> None:
    for n in range(len(x)):
        own, other, share, row = x[n], x[partners[n]], kept[n], out[n]
        for i in range(len(row)):
            row[i] = mixed(own[i], other[i], share, i) + rounding


@kernel
def _normalize(
    x: Array,
    out: Array,
    shape: Shape,
    depth: int,
    scaling: Array,
    partners: Array,
    plan: Any,
    blanks: Any,
) -> None:
    source_depth, spare = shape[4], np.empty(7 * TILE_PIXELS, x.dtype)
    bytes_to_cache_line = -np.intp(spare.ctypes.data) % 64
    tiles = spare[bytes_to_cache_line // x.itemsize :]
    for n in range(len(x)):
        own, other, mix = x[n], x[partners[n]], mix_for(plan, n)
        if source_depth == depth == 1:
            _planes_to_planes(own, other, mix, out[n], scaling, shape[1])
        elif source_depth == depth:
            _pixels_to_pixels(own, other, mix, out[n], scaling)
        elif depth == 1:
            _pixels_to_planes(own, other, mix, out[n], scaling, tiles)
        else:
            _planes_to_pixels(own, other, mix, out[n], scaling)
        if blanks is not None:
            boxes, lines, out_shape = blanks
            fill_box(lines, out[n], out_shape, boxes[:, n], 0)


@helper
def _scale(own: Array, other: Array, mix: Any, out: Array, times: float, plus: float) -> None:
    for i in range(len(out)):
        out[i] = mixed(own[i], other[i], mix, i) * times + plus


@helper
def _planes_to_planes(
    own: Array, other: Array, mix: Any, out: Array, scaling: Array, channels: int
) -> None:
    size = len(out) // channels
    for c in range(channels):
        at = c * size
        _scale(own[at:], other[at:], mix, out[at : at + size], scaling[0, c], scaling[1, c])


@helper
def _pixels_to_pixels(own: Array, other: Array, mix: Any, out: Array, scaling: Array) -> None:
    times, plus = scaling[0], scaling[1]
    for start in range(0, len(out), len(times)):
        first, second, run, part = own[start:], other[start:], out[start:], rest(mix, start)
        for i in range(min(len(times), len(run))):
            run[i] = mixed(first[i], second[i], part, i) * times[i] + plus[i]


@helper
def _split(pixels: Array, tile: Array, count: int) -> None:
    for i in range(count):
        tile[i] = pixels[3 * i]
        tile[TILE_PIXELS + i] = pixels[3 * i + 1]
        tile[2 * TILE_PIXELS + i] = pixels[3 * i + 2]


@helper
def _pixels_to_planes(
    own: Array, other: Array, mix: Any, out: Array, scaling: Array, tiles: Array
) -> None:
    # Splitting a tile first is five times as fast as writing three planes at once,
    # which the compiler does not vectorise.
    size = len(out) // 3
    for start in range(0, size, TILE_PIXELS):
        count = min(TILE_PIXELS, size - start)
        _split(own[3 * start :], tiles, count)
        if mix is not None:
            _split(other[3 * start :], tiles[3 * TILE_PIXELS :], count)
        # Not a loop: the CPU prefetches a plane well only if it has store instructions of its own.
        _tile_to_plane(tiles, rest(mix, start), out, scaling, 0, start, count)
        _tile_to_plane(tiles, rest(mix, start), out, scaling, 1, start, count)
        _tile_to_plane(tiles, rest(mix, start), out, scaling, 2, start, count)


@helper
def _tile_to_plane(
    tiles: Array, mix: Any, out: Array, scaling: Array, c: int, start: int, count: int
) -> None:
    own, other = tiles[c * TILE_PIXELS :], tiles[(3 + c) * TILE_PIXELS :]
    at = c * (len(out) // 3) + start
    _scale(own, other, mix, out[at : at + count], scaling[0, c], scaling[1, c])


@helper
def _planes_to_pixels(own: Array, other: Array, mix: Any, out: Array, scaling: Array) -> None:
    size = len(out) // 3
    times = scaling[0, 0], scaling[0, 1], scaling[0, 2]
    plus = scaling[1, 0], scaling[1, 1], scaling[1, 2]
    green, blue = own[size:], own[2 * size :]
    other_green, other_blue = other[size:], other[2 * size :]
    for i in range(size):
        out[3 * i] = mixed(own[i], other[i], mix, i) * times[0] + plus[0]
        out[3 * i + 1] = mixed(green[i], other_green[i], mix, i) * times[1] + plus[1]
        out[3 * i + 2] = mixed(blue[i], other_blue[i], mix, i) * times[2] + plus[2]


def _by_type(choose: Callable[..., Any]) -> Any:
    """A function for kernels whose body `choose` returns, given the types of its arguments."""
    overload(choose, strict=False, jit_options={"forceinline": True})(choose)
    return choose


@_by_type
def mix_for(plan: Any, n: Any) -> Any:
    """The mix of image `n`."""

    def masked(plan: Any, n: Any) -> Any:
        boxes, grid, mask = plan
        mark(mask, grid, boxes[:, n])
        return mask

    if isinstance(plan, types.NoneType):
        return lambda plan, n: None
    return (lambda plan, n: plan[n]) if isinstance(plan, types.Array) else masked


@_by_type
def rest(mix: Any, start: Any) -> Any:
    """The mix for the part of a plane from `start` on."""
    if isinstance(mix, types.Array):
        return lambda mix, start: mix[start:]
    return lambda mix, start: mix


@_by_type
def mixed(own: Any, other: Any, mix: Any, i: Any) -> Any:
    """The value at place `i` as float32, from the image's own and its partner's."""
    if isinstance(mix, types.NoneType):
        return lambda own, other, mix, i: np.float32(own)
    if isinstance(mix, types.Array):
        return lambda own, other, mix, i: np.float32(other if mix[i] else own)
    return lambda own, other, mix, i: (
        np.float32(own) * mix + np.float32(other) * (np.float32(1) - mix)
    )
