"""Affine warps."""

from __future__ import annotations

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


def warp_masks(masks: Tensor, maps: np.ndarray, fill: int) -> Tensor:
    """Like a nearest `warp`, for one channel of integers of any size."""
    height, width = masks.shape[2:]
    parts = upload(masks.device, maps.astype(np.float32).transpose(2, 1, 0)[..., None, None])[0]
    across, down, origin = parts
    places = torch.arange(max(height, width), dtype=torch.float32, device=masks.device)
    x, y = (across * places[:width] + down * places[:height, None] + origin).round().long()
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    sources = torch.where(is_inside, y * width + x, 0)
    values = masks.flatten(1).gather(1, sources.flatten(1)).view_as(sources)
    return torch.where(is_inside, values, fill)[:, None]
