"""Blending samples and normalising them, in one pass."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from augment import buffers
from augment.jit import helper, kernel
from augment.pixels import portable
from augment.pixels.compiled.arrays import Array, empty_like, images, planes, rows
from augment.pixels.parameters import Blend

TILE_PIXELS = 1024  # This many pixels, or constants for them, stay in the first-level cache.


def blend(x: Tensor, blend: Blend) -> Tensor:
    """Blend each sample with its partner."""
    source = planes(x) if x.ndim == 4 else np.ascontiguousarray(x.numpy())
    out = empty_like(source)
    rounding = np.float32(0.5 if x.dtype == torch.uint8 else 0)
    _blend_rows(rows(source), rows(out), *blend, rounding)
    return images(out) if x.ndim == 4 else torch.from_numpy(out)


def normalize(
    x: Tensor,
    scale: tuple[float, ...],
    shift: tuple[float, ...],
    channels_last: bool,
    blend: Blend | None,
) -> Tensor:
    """``x * scale + shift`` for each channel, as float32, after `blend` if there is one."""
    count, channels, height, width = x.shape
    source = planes(x)
    depth = channels if channels_last else 1
    if source.shape[4] == depth:
        write = _planes_to_planes if depth == 1 else _pixels_to_pixels
    elif channels == 3:
        write = _pixels_to_planes if depth == 1 else _planes_to_pixels
    else:
        return portable.normalize(x, scale, shift, channels_last, blend)
    out = buffers.empty((count, channels // depth, height, width, depth), np.float32)
    partners, kept = blend or (None, None)
    write(rows(source), rows(out), _tiled(scale), _tiled(shift), channels, partners, kept)
    return images(out)


@lru_cache(maxsize=64)
def _tiled(values: tuple[float, ...]) -> np.ndarray:
    return np.tile(np.array(values, np.float32), TILE_PIXELS)


# Numba compiles one version of each kernel for `kept=None`, which holds no trace of blending.


@helper
def _partner(x: Array, n: int, partners: Array, kept: Array | None) -> tuple[Array, Any]:
    if kept is None:
        return x[n], None
    return x[partners[n]], kept[n]


@helper
def _value(own: Array, other: Array, share: float | None, i: int) -> Any:
    if share is None:
        return np.float32(own[i])
    return np.float32(own[i]) * share + np.float32(other[i]) * (np.float32(1) - share)


@kernel
def _blend_rows(x: Array, out: Array, partners: Array, kept: Array, rounding: float) -> None:
    for n in range(len(x)):
        own, other, share, row = x[n], x[partners[n]], kept[n], out[n]
        for i in range(len(row)):
            row[i] = _value(own, other, share, i) + rounding


@kernel
def _planes_to_planes(
    x: Array, out: Array, scale: Array, shift: Array, channels: int, partners: Array, kept: Array
) -> None:
    size = x.shape[1] // channels
    for n in range(len(x)):
        partner, share = _partner(x, n, partners, kept)
        for c in range(channels):
            own, other, plane = x[n, c * size :], partner[c * size :], out[n, c * size :]
            times, plus = scale[c], shift[c]
            for i in range(size):
                plane[i] = _value(own, other, share, i) * times + plus


@kernel
def _pixels_to_pixels(
    x: Array, out: Array, scale: Array, shift: Array, channels: int, partners: Array, kept: Array
) -> None:
    for n in range(len(x)):
        partner, share = _partner(x, n, partners, kept)
        for start in range(0, x.shape[1], len(scale)):
            own, other, run = x[n, start:], partner[start:], out[n, start:]
            for i in range(min(len(scale), len(run))):
                run[i] = _value(own, other, share, i) * scale[i] + shift[i]


@helper
def _split(pixels: Array, tile: Array, count: int) -> None:
    for i in range(count):
        tile[i] = pixels[3 * i]
        tile[TILE_PIXELS + i] = pixels[3 * i + 1]
        tile[2 * TILE_PIXELS + i] = pixels[3 * i + 2]


@kernel
def _pixels_to_planes(
    x: Array, out: Array, scale: Array, shift: Array, channels: int, partners: Array, kept: Array
) -> None:
    # Splitting a tile first is five times as fast as writing three planes at once,
    # which the compiler does not vectorise.
    size = x.shape[1] // 3
    tiles = np.empty((2, 3 * TILE_PIXELS), x.dtype)
    for n in range(len(x)):
        partner, share = _partner(x, n, partners, kept)
        for start in range(0, size, TILE_PIXELS):
            count = min(TILE_PIXELS, size - start)
            _split(x[n, 3 * start :], tiles[0], count)
            if kept is not None:
                _split(partner[3 * start :], tiles[1], count)
            for c in range(3):
                own, other = tiles[0, c * TILE_PIXELS :], tiles[1, c * TILE_PIXELS :]
                run, times, plus = out[n, c * size + start :], scale[c], shift[c]
                for i in range(count):
                    run[i] = _value(own, other, share, i) * times + plus


@kernel
def _planes_to_pixels(
    x: Array, out: Array, scale: Array, shift: Array, channels: int, partners: Array, kept: Array
) -> None:
    size = x.shape[1] // 3
    times, plus = (scale[0], scale[1], scale[2]), (shift[0], shift[1], shift[2])
    for n in range(len(x)):
        other, share = _partner(x, n, partners, kept)
        red, green, blue, row = x[n], x[n, size:], x[n, 2 * size :], out[n]
        other_green, other_blue = other[size:], other[2 * size :]
        for i in range(size):
            row[3 * i] = _value(red, other, share, i) * times[0] + plus[0]
            row[3 * i + 1] = _value(green, other_green, share, i) * times[1] + plus[1]
            row[3 * i + 2] = _value(blue, other_blue, share, i) * times[2] + plus[2]
