"""What mixed images are made of, and the labels that follow from that."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from augment.checks import AugmentError
from augment.fields import Fields
from augment.kernels.lazy import lazy_kernel
from augment.kernels.transfer import upload
from augment.pixels.engines import engine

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


def mix_labels(fields: Fields, patches: Patches, num_classes: int | None) -> Fields:
    """Give each sample the labels of its patches, weighted by their shares, as float32.

    Class indices count as one-hot rows.
    """
    fields = fields.change("values", _mixed, patches, num_classes)
    return fields.change("class", _mixed, patches, num_classes)


def soft_labels(fields: Fields, num_classes: int | None) -> Fields:
    """The labels of unmixed samples, in the form that mixed labels have."""
    count = len(fields.x)
    whole_images = layers(np.arange(count)[None], np.ones((1, count)), 1, 1)
    return mix_labels(fields, whole_images, num_classes)


def _mixed(y: Tensor | None, patches: Patches, num_classes: int | None) -> Tensor | None:
    if y is None:
        return None
    count = patches.sources.shape[1]
    _check(y, count, num_classes)
    if y.ndim == 1 and not y.is_floating_point():
        y = y.long()
        return engine(y).tally(y, patches.sources, patches.shares(), num_classes)
    rows, shares = upload(y.device, patches.sources, patches.shares())
    return (y.float()[rows] * (shares if y.ndim == 1 else shares[..., None])).sum(0)


def _check(y: Tensor, count: int, num_classes: int | None) -> None:
    if not isinstance(y, Tensor):
        raise AugmentError(f"y must be a torch.Tensor to be mixed, but is a {type(y).__name__}.")
    if y.ndim not in (1, 2) or y.shape[0] != count:
        raise AugmentError(
            f"y must have shape ({count},) or ({count}, k) to match the {count} samples of x, "
            f"but has shape {tuple(y.shape)}."
        )
    if y.ndim == 2:
        if num_classes not in (None, y.shape[1]):
            raise AugmentError(
                f"y has {y.shape[1]} column(s), but num_classes is {num_classes}. "
                f"Give class indices of shape ({count},), or one column for each class."
            )
    elif not y.is_floating_point():
        if num_classes is None:
            raise AugmentError(
                "Mixing class indices needs num_classes, as in MixUp(num_classes=10). "
                "If y holds regression targets, pass it as floats."
            )
        # On a GPU this would wait for the device, whose own bounds check stops a wrong index.
        if not y.is_cpu:
            return
        indices = y.numpy()
        if indices.min() < 0 or indices.max() >= num_classes:
            raise AugmentError(
                f"y holds class indices from {indices.min()} to {indices.max()}, "
                f"but num_classes={num_classes} allows 0 to {num_classes - 1}."
            )
