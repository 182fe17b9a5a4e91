"""What mixed images are made of. Their labels follow from this alone."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from augment.kernels.lazy import lazy_kernel

SHARE_STEPS = 2**24  # Multiples of 1 / 2**24 add up exactly in float32, in any order.
# `inset` takes each side of its five patches from one of these seven lines.
_TOP, _LEFT, _BOTTOM, _RIGHT, _ZERO, _HEIGHT, _WIDTH = range(7)
_INSET_SIDES = np.column_stack(
    [
        (_ZERO, _ZERO, _TOP, _WIDTH),  # Above the box.
        (_BOTTOM, _ZERO, _HEIGHT, _WIDTH),  # Below it.
        (_TOP, _ZERO, _BOTTOM, _LEFT),  # Left of it.
        (_TOP, _RIGHT, _BOTTOM, _WIDTH),  # Right of it.
        (_TOP, _LEFT, _BOTTOM, _RIGHT),  # The box itself.
    ]
)


class Patches(NamedTuple):
    """Each image as a weighted sum of boxes from the images of the batch.

    Attributes:
        sources: (patches, batch): the image that a patch comes from.
        boxes: (4, patches, batch): the top, left, bottom and right of the place where it lands.
        weights: (patches, batch): its opacity.
        shifts: (2, patches, batch): how far below and right of that place it lay in its source.
    """

    sources: np.ndarray
    boxes: np.ndarray
    weights: np.ndarray
    shifts: np.ndarray | int = 0

    def shares(self) -> np.ndarray:
        """Each patch's share of its image's pixels, as float32 that sums to exactly 1."""
        return _shares(self.boxes, self.weights)

    def then(self, later: Patches) -> Patches:
        """The patches after `later` has mixed these images again. Its shifts are not kept."""
        count = self.sources.shape[1]
        sources = self.sources[:, later.sources]
        boxes = self.boxes[:, :, later.sources]
        shifts = np.broadcast_to(later.shifts, (2, *later.sources.shape))[:, None]
        starts = np.maximum(boxes[:2] - shifts, later.boxes[:2, None])
        ends = np.maximum(np.minimum(boxes[2:] - shifts, later.boxes[2:, None]), starts)
        weights = self.weights[:, later.sources] * later.weights
        parts = (sources, np.concatenate([starts, ends]), weights)
        return Patches(*(np.ascontiguousarray(p.reshape(*p.shape[:-3], -1, count)) for p in parts))


def layers(sources: np.ndarray, weights: np.ndarray, height: int, width: int) -> Patches:
    """Whole images laid over one another."""
    boxes = np.zeros((4, *sources.shape), np.int64)
    boxes[2], boxes[3] = height, width
    return Patches(sources, boxes, weights)


def inset(sources: np.ndarray, boxes: np.ndarray, height: int, width: int) -> Patches:
    """A box of `sources[1]`, with `sources[0]` above, below, left and right of it."""
    count = boxes.shape[1]
    lines = np.zeros((7, count), np.int64)
    lines[:_ZERO], lines[_HEIGHT], lines[_WIDTH] = boxes, height, width
    sides = lines.take(_INSET_SIDES, axis=0)
    return Patches(sources.repeat((4, 1), axis=0), sides, np.ones((5, count)))


@lazy_kernel
def _shares(boxes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    num_patches, count = weights.shape
    ends, shares = np.zeros((num_patches + 1, count)), np.empty((num_patches, count), np.float32)
    for k in range(num_patches):
        top, left, bottom, right = boxes[0, k], boxes[1, k], boxes[2, k], boxes[3, k]
        for n in range(count):
            area = (bottom[n] - top[n]) * (right[n] - left[n])
            ends[k + 1, n] = ends[k, n] + area * weights[k, n]
    for k in range(num_patches):
        start, end, total, share = ends[k], ends[k + 1], ends[num_patches], shares[k]
        for n in range(count):
            steps = SHARE_STEPS / total[n]
            share[n] = (np.rint(end[n] * steps) - np.rint(start[n] * steps)) / SHARE_STEPS
    return shares
