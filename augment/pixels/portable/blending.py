"""Blending samples and normalising them."""

from __future__ import annotations

import torch
from torch import Tensor

from augment.pixels.layout import memory_format
from augment.pixels.parameters import Blend
from augment.pixels.portable.tensors import like
from augment.transfer import channel_values, upload


def blend(x: Tensor, blend: Blend) -> Tensor:
    """Blend each sample with its partner."""
    return like(_blended(x, blend), x)


def normalize(
    x: Tensor,
    scale: tuple[float, ...],
    shift: tuple[float, ...],
    channels_last: bool,
    blend: Blend | None,
) -> Tensor:
    """``x * scale + shift`` for each channel, as float32, after `blend` if there is one."""
    if blend is not None:
        x = _blended(x, blend)
    scales, shifts = channel_values(scale, x.device), channel_values(shift, x.device)
    layout = memory_format(channels_last)
    if x.requires_grad:
        return torch.addcmul(shifts, x, scales).float().contiguous(memory_format=layout)
    # With `out`, one kernel converts the type, normalises and changes the layout.
    out = torch.empty_like(x, dtype=torch.float32, memory_format=layout)
    return torch.addcmul(shifts, x, scales, out=out)


def _blended(x: Tensor, blend: Blend) -> Tensor:
    shape = (-1,) + (1,) * (x.ndim - 1)
    partners, kept, rest = upload(
        x.device, blend.partners, blend.kept.reshape(shape), (1 - blend.kept).reshape(shape)
    )
    return torch.addcmul(x * kept, x[partners], rest)
