"""Operations that send each of an image's 256 levels to another level."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from augment.kernels.transfer import upload
from augment.pixels.engines import engine

LEVELS = np.arange(256, dtype=np.uint8)


def posterize(x: Tensor, bits: np.ndarray) -> Tensor:
    """Keep the highest `bits` of each value."""
    masks = (256 - 2 ** (8 - bits)).astype(np.uint8)
    return _remap(x, lambda _: upload(x.device, LEVELS & masks[:, None, None])[0])


def solarize(x: Tensor, thresholds: np.ndarray) -> Tensor:
    """Invert the values from `thresholds` (0 to 255) upwards."""
    tables = np.where(thresholds[:, None, None] <= LEVELS, 255 - LEVELS, LEVELS)
    return _remap(x, lambda _: upload(x.device, tables)[0])


def autocontrast(x: Tensor) -> Tensor:
    """Stretch each channel from black to white."""
    return _remap(x, _stretching)


def equalize(x: Tensor) -> Tensor:
    """Flatten each channel's histogram."""
    return _remap(x, _equalizing)


def _remap(x: Tensor, tables_for: Callable[[Tensor], Tensor]) -> Tensor:
    """Look `x` up in tables of shape (batch, 1 or channels, 256). Floats go through 8 bits."""
    if x.is_floating_point():
        levels = (x.float() * 255).round().clamp(0, 255).byte()
        return (_remap(levels, tables_for) / 255).to(x.dtype)
    return engine(x).look_up(x, tables_for(x).expand(-1, x.shape[1], -1))


def _stretching(x: Tensor) -> Tensor:
    levels = torch.arange(256, dtype=torch.int32, device=x.device)
    present = engine(x).histograms(x).clamp(max=1)
    high = (present * levels).amax(2, keepdim=True)
    low = 255 - (present * (255 - levels)).amax(2, keepdim=True)
    stretched = ((levels - low) * 255 / (high - low).clamp(min=1)).clamp(0, 255)
    return torch.where(high > low, stretched, levels).byte()


def _equalizing(x: Tensor) -> Tensor:
    levels = torch.arange(256, dtype=torch.int32, device=x.device)
    counts = engine(x).histograms(x)
    darker = counts.cumsum(2, dtype=torch.int32) - counts
    # As in Pillow, the pixels of the brightest level do not count towards the size of a step.
    step = (darker * counts.clamp(max=1)).amax(2, keepdim=True) // 255
    flattened = ((darker + step // 2) // step.clamp(min=1)).clamp(max=255)
    return torch.where(step > 0, flattened, levels).byte()
