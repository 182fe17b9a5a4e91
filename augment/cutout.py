"""Blanking a box of each image."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from torch import Tensor

from augment.base import FieldAugmentation, chosen
from augment.checks import AugmentError, checks, colour, colour_for
from augment.kernels.lazy import lazy_kernel
from augment.pixels.engines import Erase, engine


class Cutout(FieldAugmentation):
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
        share = checks.positive("size", size)
        self.size = int(size) if isinstance(size, Integral) else share
        if isinstance(self.size, float) and share > 1:
            raise AugmentError(f"size must be an int (pixels) or a share up to 1, but is {size}.")
        self.fill = colour(fill)
        self.p = checks.probability("p", p)

    def draw(self, x: Tensor, rng: np.random.Generator) -> Erase:
        count, _, height, width = x.shape
        side = self.size if isinstance(self.size, int) else round(self.size * min(height, width))
        scales = chosen(rng, count, self.p).astype(float)
        boxes = draw_boxes(rng, scales, (max(side, 1), max(side, 1)), (height, width))
        return Erase(boxes, colour_for(x, self.fill))

    def change_images(self, x: Tensor, erase: Erase) -> Tensor:
        return engine(x).erase(x, erase)


def draw_boxes(
    rng: np.random.Generator, scales: np.ndarray, size: tuple[int, int], limits: tuple[int, int]
) -> np.ndarray:
    """Boxes of `scales` times `size`, centred anywhere on an image of `limits` and cut by it.

    Returns four rows: top, left, bottom and right.
    """
    return _place(rng.random((2, len(scales))), scales, size, limits)


@lazy_kernel
def _place(
    centres: np.ndarray, scales: np.ndarray, size: tuple[int, int], limits: tuple[int, int]
) -> np.ndarray:
    boxes = np.empty((4, len(scales)), np.int64)
    for axis in range(2):
        for n in range(len(scales)):
            length = np.rint(scales[n] * size[axis])
            start = np.rint(centres[axis, n] * limits[axis] - length / 2)
            boxes[axis, n], boxes[axis + 2, n] = max(start, 0), min(start + length, limits[axis])
    return boxes
