"""Affine warps."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from augment.kernels.transfer import channel_values, upload
from augment.pixels.portable.tensors import floats, like


def warp(x: Tensor, maps: np.ndarray, nearest: bool, fill: tuple[float, ...]) -> Tensor:
    """Read output pixel (x, y) of image i from ``maps[i] @ (x, y, 1)``, with `fill` outside."""
    height, width = x.shape[2:]
    values = floats(x)
    scaled = (maps + np.array([0, 0, 0.5])) * [[2 / width], [2 / height]] - [0, 0, 1]
    parts = upload(x.device, scaled.transpose(2, 0, 1)[:, :, None, None])[0]
    across, down, origin = parts.to(values.dtype)
    places = torch.arange(max(height, width), dtype=values.dtype, device=x.device)
    # Not `affine_grid`: its matrix product loses whole pixels under autocast or TF32.
    grid = torch.addcmul(origin, across, places[:width, None])
    grid = torch.addcmul(grid, down, places[:height, None, None])
    mode = "nearest" if nearest else "bilinear"
    if not any(fill):
        return like(F.grid_sample(values, grid, mode, align_corners=False), x)
    outside = channel_values(fill, x.device, values.dtype)
    return like(F.grid_sample(values - outside, grid, mode, align_corners=False) + outside, x)


def warp_with_hard_edges(
    x: Tensor, maps: np.ndarray, cubic: bool, fill: tuple[float, ...]
) -> Tensor:
    """As `warp`, but as Pillow does it: bicubic or bilinear, and never blended with `fill`."""
    count, channels, height, width = x.shape
    columns, rows = _places(x, maps)
    flat, result = x.flatten(2), torch.zeros((), device=x.device)
    across = list(_taps(columns, width, cubic))
    for row, row_weight in _taps(rows, height, cubic):
        for column, column_weight in across:
            places = (row * width + column).view(count, 1, -1).expand(-1, channels, -1)
            values = floats(flat.gather(2, places).view(x.shape))
            result = torch.addcmul(result, values, (row_weight * column_weight)[:, None])
    is_inside = (columns >= -0.5) & (columns < width - 0.5) & (rows >= -0.5) & (rows < height - 0.5)
    result = result.clamp(0, 1 if x.is_floating_point() else 255)
    return like(torch.where(is_inside[:, None], result, channel_values(fill, x.device)), x)


def warp_masks(masks: Tensor, maps: np.ndarray, fill: int) -> Tensor:
    """Like a nearest `warp`, for one channel of integers of any size."""
    height, width = masks.shape[2:]
    x, y = _places(masks, maps).round().long()
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    sources = torch.where(is_inside, y * width + x, 0)
    values = masks.flatten(1).gather(1, sources.flatten(1)).view_as(sources)
    return torch.where(is_inside, values, fill)[:, None]


def _places(x: Tensor, maps: np.ndarray) -> Tensor:
    """The column and the row that each pixel is read from, with shape (2, batch, height, width)."""
    height, width = x.shape[2:]
    parts = upload(x.device, maps.astype(np.float32).transpose(2, 1, 0)[..., None, None])[0]
    across, down, origin = parts
    places = torch.arange(max(height, width), dtype=torch.float32, device=x.device)
    return across * places[:width] + down * places[:height, None] + origin


def _taps(places: Tensor, size: int, cubic: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Along one axis, each neighbour of the places and its weight."""
    before = places.floor()
    past = places - before
    short = 1 - past
    weights = {0: short, 1: past}
    if cubic:
        first, last = -past * short * short, -past * past * short
        weights = {-1: first, 0: short - first, 1: past - last, 2: last}
    for offset, weight in weights.items():
        yield (before.long() + offset).clamp(0, size - 1), weight
