"""Blurring."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from augment.kernels.transfer import upload
from augment.pixels.portable.tensors import floats, like


def blur(x: Tensor, weights: np.ndarray, padding_mode: str) -> Tensor:
    """Filter both ways with a kernel for each image: its `weights` at each distance from 0 up."""
    values, radius = floats(x), weights.shape[1] - 1
    by_distance = upload(x.device, weights.T[..., None, None, None])[0]
    # Not a convolution, which autocast and TF32 would round.
    for axis in (2, 3):
        size = x.shape[axis]
        places = np.pad(np.arange(size), radius, padding_mode)  # type: ignore[call-overload]
        padded = values.index_select(axis, upload(x.device, places)[0])
        values = values * by_distance[0]
        for distance in range(1, radius + 1):
            before, after = (padded.narrow(axis, radius + d, size) for d in (-distance, distance))
            values = torch.addcmul(values, before + after, by_distance[distance])
    return like(values, x)
