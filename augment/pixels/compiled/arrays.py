"""Tensors as the plain arrays that kernels take."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from augment.kernels import buffers
from augment.pixels import portable
from augment.pixels.engines import is_channels_last

Array = np.ndarray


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


def fill_lines(fill: tuple[float, ...], like: np.ndarray) -> np.ndarray:
    """For each plane of `like`, one line of pixels in the colour `fill`."""
    _, num_planes, _, width, depth = like.shape
    return np.tile(np.array(fill, like.dtype).reshape(num_planes, depth), width)


def uint8_only(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Leave floats, and images that are neither grey nor RGB, to the portable twin."""

    @wraps(function)
    def choose(x: Tensor, *parameters: Any) -> Tensor:
        fits = x.dtype == torch.uint8 and x.shape[1] in (1, 3)
        return (function if fits else getattr(portable, function.__name__))(x, *parameters)

    return choose
