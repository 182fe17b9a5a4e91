"""Changes of colour. On uint8 they round down, as torchvision does."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from augment.kernels.transfer import channel_values, upload
from augment.pixels.parameters import LUMA, Tones
from augment.pixels.portable.tensors import floats, like


def brightness(x: Tensor, factors: np.ndarray) -> Tensor:
    """Scale each image's distance from black."""
    return _clipped(x * upload(x.device, factors.reshape(-1, 1, 1, 1))[0], x)


def contrast(x: Tensor, factors: np.ndarray) -> Tensor:
    """Scale each image's distance from its mean grey."""
    return _away_from(_grey(x).mean((1, 2, 3), keepdim=True), x, factors)


def saturation(x: Tensor, factors: np.ndarray) -> Tensor:
    """Scale each pixel's distance from its grey."""
    return x if x.shape[1] == 1 else _away_from(_grey(x), x, factors)


def color_jitter(
    x: Tensor, lights: np.ndarray, contrasts: np.ndarray, colours: np.ndarray, shifts: np.ndarray
) -> Tensor:
    """Change brightness, contrast, saturation and hue, in that order."""
    x = saturation(contrast(brightness(x, lights), contrasts), colours)
    return hue(x, shifts) if shifts.any() else x


def hue(x: Tensor, shifts: np.ndarray) -> Tensor:
    """Turn each image's colours by a share of the colour circle, from -0.5 to 0.5."""
    if x.shape[1] == 1:
        return x
    values = floats(x)
    red, green, blue = values.split(1, 1)
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    chroma = high - low
    # A place on the circle is measured in levels, and the circle is six times the chroma long.
    place = torch.where(high == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    place = torch.where(high == red, green - blue, place)
    place = place + chroma * upload(x.device, 6 * shifts.reshape(-1, 1, 1, 1))[0]
    place = torch.where(place < 0, place + 6 * chroma, place)
    place = torch.where(place > 6 * chroma, place - 6 * chroma, place)
    reds = (place - 3 * chroma).abs() - chroma
    greens, blues = (2 * chroma - (place - at * chroma).abs() for at in (2, 4))
    return like(low + torch.cat([reds, greens, blues], 1).clamp(min=0).minimum(chroma), x)


def retone(x: Tensor, tones: Tones) -> Tensor:
    """Change each level of uint8 images."""
    masks, thresholds, lifts = upload(x.device, *(part.reshape(-1, 1, 1, 1) for part in tones))
    lifted = torch.where(x < 128, x + lifts, x)
    return like(torch.where(x >= thresholds, 255 - x, lifted) & masks, x)


def sharpness(x: Tensor, factors: np.ndarray) -> Tensor:
    """Scale each image's distance from a blurred copy. The outermost pixels stay."""
    if min(x.shape[2:]) < 3:
        return x
    values = floats(x)
    inner = values[:, :, 1:-1, 1:-1]
    blurred = (F.avg_pool2d(values, 3, 1, divisor_override=1) + 4 * inner) / 13
    detail = inner - (blurred.round() if x.dtype == torch.uint8 else blurred)
    gains = upload(x.device, (factors - 1).reshape(-1, 1, 1, 1))[0]
    return _clipped(values + gains * F.pad(detail, [1] * 4), x)


def histograms(x: Tensor) -> Tensor:
    """For uint8 images, how many pixels have each level: int32 of shape (batch, channels, 256)."""
    levels = x.flatten(2).long()
    counts = torch.zeros(*x.shape[:2], 256, dtype=torch.int32, device=x.device)
    return counts.scatter_add_(2, levels, counts.new_ones(()).expand_as(levels))


def look_up(x: Tensor, tables: Tensor) -> Tensor:
    """Replace each level of uint8 images by its entry in `tables` (batch, channels, 256)."""
    return like(tables.gather(2, x.flatten(2).long()).view(x.shape), x)


def _grey(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return floats(x)
    grey = (x * channel_values(LUMA, x.device)).sum(1, keepdim=True)
    return grey.floor() if x.dtype == torch.uint8 else grey


def _away_from(base: Tensor, x: Tensor, factors: np.ndarray) -> Tensor:
    own, rest = upload(x.device, np.stack([factors, 1 - factors]).reshape(2, -1, 1, 1, 1))[0]
    return _clipped(torch.addcmul(base * rest, x, own), x)


def _clipped(result: Tensor, x: Tensor) -> Tensor:
    return like(result.clamp(0, 255).byte() if x.dtype == torch.uint8 else result.clamp(0, 1), x)
