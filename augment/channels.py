"""Arguments that give one value for all channels, or one for each."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from augment.checks import AugmentError, as_list, checks


def colour(fill: Any) -> tuple[float, ...]:
    """A `fill` argument as a tuple of numbers."""
    return tuple(checks.number("fill", value, least=-math.inf) for value in as_list(fill))


def colour_for(x: Tensor, fill: tuple[float, ...]) -> tuple[float, ...]:
    """`fill` with one value for each channel of `x`."""
    if x.dtype == torch.uint8 and not all(0 <= value <= 255 and value % 1 == 0 for value in fill):
        raise AugmentError(f"For uint8 images, fill must be whole numbers from 0 to 255: {fill}.")
    return for_channels("fill", fill, x.shape[1])


def for_channels(name: str, values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    if len(values) not in (1, channels):
        raise AugmentError(
            f"{name} has {len(values)} values, but the images have {channels} channel(s). "
            "Give one value, or one for each channel; x must be (batch, channels, height, width)."
        )
    return values * (channels // len(values))
