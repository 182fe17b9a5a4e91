"""Operations that send each of an image's 256 levels to another level."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from augment.pixels.engines import Tones, engine

TONE_CHANGES = ("posterize", "solarize", "lift_shadows")


def retone(x: Tensor, names: np.ndarray, amounts: np.ndarray) -> Tensor:
    """Give each image one of `TONE_CHANGES`.

    "posterize" keeps so many of the highest bits. "solarize" inverts the levels from the amount
    upwards. "lift_shadows" adds the amount, up to 128, to the levels below 128.
    """
    bits = np.where(names == "posterize", amounts, 8).clip(0, 8).astype(np.int64)
    tones = Tones(
        masks=(256 - 2 ** (8 - bits)).astype(np.uint8),
        thresholds=np.where(names == "solarize", np.ceil(amounts), 256).astype(np.int16),
        lifts=np.where(names == "lift_shadows", amounts, 0).astype(np.uint8),
    )
    return _in_8_bits(x, lambda levels: engine(levels).retone(levels, tones))


def autocontrast(x: Tensor) -> Tensor:
    """Stretch each channel from black to white."""
    return _remap(x, _stretching)


def equalize(x: Tensor) -> Tensor:
    """Flatten each channel's histogram."""
    return _remap(x, _equalizing)


def _remap(x: Tensor, tables_for: Callable[[Tensor], Tensor]) -> Tensor:
    """Look `x` up in tables of shape (batch, channels, 256)."""
    return _in_8_bits(x, lambda levels: engine(levels).look_up(levels, tables_for(levels)))


def _in_8_bits(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    if not x.is_floating_point():
        return change(x)
    return (change((x.float() * 255).round().clamp(0, 255).byte()) / 255).to(x.dtype)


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
