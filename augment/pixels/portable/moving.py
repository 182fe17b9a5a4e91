"""Operations that move pixels without changing their values."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from augment.pixels.portable.tensors import like
from augment.transfer import upload


def paste(x: Tensor, partners: np.ndarray, boxes: np.ndarray) -> Tensor:
    """Fill each image's box with the same box of its partner."""
    return like(torch.where(_inside(x, boxes), x[upload(x.device, partners)[0]], x), x)


def _inside(x: Tensor, boxes: np.ndarray) -> Tensor:
    """A mask of shape (batch, 1, height, width) that is true inside each box."""
    height, width = x.shape[2:]
    edges = upload(x.device, boxes.reshape(2, 2, -1, 1))[0]
    places = torch.arange(max(height, width), device=x.device)
    rows, columns = (places >= edges[0]) & (places < edges[1])
    return rows[:, None, :height, None] & columns[:, None, None, :width]
