"""Operations that move pixels without changing their values."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from augment.jit import kernel
from augment.pixels.compiled.arrays import empty_like, images, planes
from augment.pixels.compiled.memory import copy_run


def paste(x: Tensor, partners: np.ndarray, boxes: np.ndarray) -> Tensor:
    """Fill each image's box with the same box of its partner."""
    source = planes(x)
    out = empty_like(source)
    _paste(source, out, partners, boxes)
    return images(out)


@kernel
def _paste(x, out, partners, boxes):
    count, num_planes, height, width, depth = x.shape
    line, size = width * depth, height * width * depth
    for n in range(count):
        top, left, bottom, right = boxes[0, n], boxes[1, n], boxes[2, n], boxes[3, n]
        for plane in range(num_planes):
            own, other = (n * num_planes + plane) * size, (partners[n] * num_planes + plane) * size
            copy_run(out, own, x, own, size)
            for row in range(top, bottom):
                at = row * line + left * depth
                copy_run(out, own + at, x, other + at, (right - left) * depth)
