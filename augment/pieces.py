"""What mixed images are made of. Their labels follow from this alone."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

SHARE_STEPS = 2**24  # Multiples of 1 / 2**24 add up exactly in float32, in any order.


class Pieces(NamedTuple):
    """Each image as a weighted sum of boxes from the images of the batch.

    Attributes:
        sources: (pieces, batch): the image that a piece comes from.
        boxes: (4, pieces, batch): the top, left, bottom and right of the place where it lands.
        weights: (pieces, batch): its opacity.
        shifts: (2, pieces, batch): how far below and right of that place it lay in its source.
    """

    sources: np.ndarray
    boxes: np.ndarray
    weights: np.ndarray | float = 1.0
    shifts: np.ndarray | int = 0

    def shares(self) -> np.ndarray:
        """Each piece's share of its image's pixels, as float32 that sums to exactly 1."""
        top, left, bottom, right = self.boxes
        ends = np.add.accumulate((bottom - top) * (right - left) * self.weights)
        ends = np.rint(ends * (SHARE_STEPS / ends[-1])).astype(np.float32)
        ends[1:] -= ends[:-1].copy()
        return ends / SHARE_STEPS

    def then(self, later: Pieces) -> Pieces:
        """The pieces after `later` has mixed these images again. Its shifts are not kept."""
        count = self.sources.shape[1]
        sources = self.sources[:, later.sources]
        boxes = np.broadcast_to(self.boxes, (4, *self.sources.shape))[:, :, later.sources]
        shifts = np.broadcast_to(later.shifts, (2, *later.sources.shape))[:, None]
        starts = np.maximum(boxes[:2] - shifts, later.boxes[:2, None])
        ends = np.maximum(np.minimum(boxes[2:] - shifts, later.boxes[2:, None]), starts)
        weights = (
            np.broadcast_to(self.weights, self.sources.shape)[:, later.sources] * later.weights
        )
        return Pieces(
            sources.reshape(-1, count),
            np.concatenate([starts, ends]).reshape(4, -1, count),
            weights.reshape(-1, count),
        )
