"""Blending samples and normalising them."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from augment.kernels.transfer import channel_values, upload
from augment.pixels.layout import memory_format
from augment.pixels.parameters import Blend, Edit, Paste, Scaling
from augment.pixels.portable.moving import erase, paste
from augment.pixels.portable.tensors import like


def blend(x: Tensor, blend: Blend) -> Tensor:
    """Blend each sample with its partner."""
    return like(_blended(x, blend), x)


def normalize(x: Tensor, scaling: Scaling, channels_last: bool, edit: Edit | None) -> Tensor:
    """Scale each channel to float32, after `edit` if there is one."""
    if isinstance(edit, Blend):
        x = _blended(x, edit)
    elif edit:
        x = paste(x, edit) if isinstance(edit, Paste) else erase(x, edit)
    scales, shifts = (channel_values(values, x.device) for values in scaling)
    layout = memory_format(channels_last)
    if x.requires_grad:
        return torch.addcmul(shifts, x, scales).float().contiguous(memory_format=layout)
    # With `out`, one kernel converts the type, normalises and changes the layout.
    out = torch.empty_like(x, dtype=torch.float32, memory_format=layout)
    return torch.addcmul(shifts, x, scales, out=out)


def tally(indices: Tensor, sources: np.ndarray, shares: np.ndarray, num_classes: int) -> Tensor:
    """For each sample, the sum of the `shares` (patches, batch) that come from each class."""
    rows, weights = upload(indices.device, sources.T, shares.T)
    return weights.new_zeros(len(indices), num_classes).scatter_add_(1, indices.take(rows), weights)


def _blended(x: Tensor, blend: Blend) -> Tensor:
    one_for_each_sample = (len(x),) + (1,) * (x.ndim - 1)
    weights = np.stack([blend.kept, 1 - blend.kept]).reshape(2, *one_for_each_sample)
    partners, (kept, rest) = upload(x.device, blend.partners, weights)
    return torch.addcmul(x * kept, x[partners], rest)
