"""What mixed images are made of. Their labels follow from this alone."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from augment.kernels.lazy import lazy_kernel

SHARE_STEPS = 2**24  # Multiples of 1 / 2**24 add up exactly in float32, in any order.
# The sides of an inset's five pieces, as places in (top, left, bottom, right, 0, height, width).
_AROUND = np.array([(4, 4, 0, 6), (2, 4, 5, 6), (0, 4, 2, 1), (0, 3, 2, 6), (0, 1, 2, 3)]).T.copy()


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
    weights: np.ndarray
    shifts: np.ndarray | int = 0

    def shares(self) -> np.ndarray:
        """Each piece's share of its image's pixels, as float32 that sums to exactly 1."""
        return _shares(self.boxes, self.weights)

    def then(self, later: Pieces) -> Pieces:
        """The pieces after `later` has mixed these images again. Its shifts are not kept."""
        count = self.sources.shape[1]
        sources = self.sources[:, later.sources]
        boxes = self.boxes[:, :, later.sources]
        shifts = np.broadcast_to(later.shifts, (2, *later.sources.shape))[:, None]
        starts = np.maximum(boxes[:2] - shifts, later.boxes[:2, None])
        ends = np.maximum(np.minimum(boxes[2:] - shifts, later.boxes[2:, None]), starts)
        weights = self.weights[:, later.sources] * later.weights
        parts = (sources, np.concatenate([starts, ends]), weights)
        return Pieces(*(np.ascontiguousarray(p.reshape(*p.shape[:-3], -1, count)) for p in parts))


def layers(sources: np.ndarray, weights: np.ndarray, height: int, width: int) -> Pieces:
    """Whole images laid over one another."""
    boxes = np.zeros((4, *sources.shape), np.int64)
    boxes[2], boxes[3] = height, width
    return Pieces(sources, boxes, weights)


def inset(sources: np.ndarray, boxes: np.ndarray, height: int, width: int) -> Pieces:
    """A box of `sources[1]`, with `sources[0]` above, below, left and right of it."""
    count = boxes.shape[1]
    lines = np.zeros((7, count), np.int64)
    lines[:4], lines[5], lines[6] = boxes, height, width
    return Pieces(sources.repeat((4, 1), axis=0), lines.take(_AROUND, axis=0), np.ones((5, count)))


@lazy_kernel
def _shares(boxes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    num_pieces, count = weights.shape
    ends, shares = np.zeros((num_pieces + 1, count)), np.empty((num_pieces, count), np.float32)
    for k in range(num_pieces):
        top, left, bottom, right = boxes[0, k], boxes[1, k], boxes[2, k], boxes[3, k]
        for n in range(count):
            area = (bottom[n] - top[n]) * (right[n] - left[n])
            ends[k + 1, n] = ends[k, n] + area * weights[k, n]
    for k in range(num_pieces):
        start, end, total, share = ends[k], ends[k + 1], ends[num_pieces], shares[k]
        for n in range(count):
            steps = SHARE_STEPS / total[n]
            share[n] = (np.rint(end[n] * steps) - np.rint(start[n] * steps)) / SHARE_STEPS
    return shares
