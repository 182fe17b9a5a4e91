"""Tensors as the plain arrays that kernels take."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from augment import buffers
from augment.pixels.layout import is_channels_last


def planes(x: Tensor) -> np.ndarray:
    """Images in memory order, with shape (batch, planes, height, width, values in a pixel).

    Contiguous RGB has 3 planes of 1 value. Channels-last RGB has 1 plane of 3 values.
    """
    if is_channels_last(x):
        return np.ascontiguousarray(x.numpy().transpose(0, 2, 3, 1))[:, None]
    return np.ascontiguousarray(x.numpy())[..., None]


def images(array: np.ndarray) -> Tensor:
    """The tensor of shape (batch, channels, height, width) whose `planes` are `array`."""
    if array.shape[4] > 1:
        return torch.from_numpy(array[:, 0].transpose(0, 3, 1, 2))
    return torch.from_numpy(array[..., 0])


def empty_like(array: np.ndarray) -> np.ndarray:
    return buffers.empty(array.shape, array.dtype)


def rows(array: np.ndarray) -> np.ndarray:
    """A view with one flat row for each sample."""
    return array.reshape(len(array), -1)
