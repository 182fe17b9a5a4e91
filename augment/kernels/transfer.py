"""Moves drawn parameters to a batch's device without waiting for it."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """The arrays as tensors on `device`."""
    tensors = [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
    if device.type == "cuda":
        return [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors]
    return tensors if device.type == "cpu" else [tensor.to(device) for tensor in tensors]


def channel_values(
    values: tuple[float, ...], device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """A constant of shape (1, channels, 1, 1) on `device`, uploaded only once."""
    # Each stream gets its own copy, since only that stream is ordered after the upload.
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    return _constant(values, device, dtype, stream)


@lru_cache(maxsize=256)
def _constant(
    values: tuple[float, ...], device: torch.device, dtype: torch.dtype, stream: object
) -> Tensor:
    with torch.inference_mode(False):
        return upload(device, np.array(values, np.float32).reshape(1, -1, 1, 1))[0].to(dtype)
