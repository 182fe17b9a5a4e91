"""Blanking a box of each image."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from torch import Tensor

from augment import pixels
from augment.base import Augmentation, Batch, chosen, colour, colour_for
from augment.errors import AugmentError, positive, probability


class Cutout(Augmentation):
    """Blank a square of each image (DeVries and Taylor, 2017). The edge may cut the square.

    Args:
        size: The square's side: an int for pixels, or a float for a share of the shorter side.
        fill: The square's colour, on the scale of the images: one value, or one for each channel.
        p: The chance that a sample gets a square.
    """

    keeps_places = True

    def __init__(
        self, size: int | float = 0.5, fill: float | Sequence[float] = 0, p: float = 1.0
    ) -> None:
        share = positive("size", size)
        self.size = int(size) if isinstance(size, Integral) else share
        if isinstance(self.size, float) and share > 1:
            raise AugmentError(f"size must be an int (pixels) or a share up to 1, but is {size}.")
        self.fill = colour(fill)
        self.p = probability("p", p)

    def apply(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        count, _, height, width = x.shape
        side = self.size if isinstance(self.size, int) else round(self.size * min(height, width))
        sides = chosen(rng, count, self.p) * max(side, 1)
        boxes = draw_boxes(rng, np.stack([sides, sides]), height, width)
        return pixels.engine(x).erase(x, boxes, colour_for(x, self.fill)), y


def draw_boxes(rng: np.random.Generator, sizes: np.ndarray, height: int, width: int) -> np.ndarray:
    """Boxes of `sizes` (2, count) centred anywhere on the image and cut by its edges.

    Returns four rows: top, left, bottom and right.
    """
    limits = np.array([[height], [width]])
    starts = np.rint(rng.random(sizes.shape) * limits - sizes / 2)
    ends = np.minimum(starts + sizes, limits)
    return np.concatenate([np.maximum(starts, 0), ends]).astype(np.int64)
