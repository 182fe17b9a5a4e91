"""Conversions that the portable functions share."""

from __future__ import annotations

import torch
from torch import Tensor

from augment.pixels.layout import is_channels_last, memory_format


def floats(x: Tensor) -> Tensor:
    """`x` on its own scale, in a type exact enough to compute with."""
    return x if x.dtype == torch.float64 else x.float()


def like(result: Tensor, x: Tensor) -> Tensor:
    """`result` in the dtype and layout of `x`, rounded if that is uint8."""
    if x.dtype == torch.uint8 and result.is_floating_point():
        result = result.round()
    layout = memory_format(is_channels_last(x))
    return result.to(x.dtype, memory_format=layout).contiguous(memory_format=layout)
