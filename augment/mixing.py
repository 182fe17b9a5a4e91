"""Augmentations that combine samples, and their labels with them."""

from __future__ import annotations

import copy
from abc import abstractmethod
from typing import Self

import numpy as np
from torch import Tensor

from augment import pixels
from augment.base import Augmentation, Batch, chosen
from augment.cutout import draw_boxes
from augment.errors import AugmentError, interval, positive, probability, several, whole
from augment.labels import mix_labels, soft_labels
from augment.normalize import Normalize


class Mixing(Augmentation):
    """An augmentation whose labels become weighted sums of the batch's labels."""

    def __init__(self, num_classes: int | None, p: float) -> None:
        self.num_classes = None if num_classes is None else whole("num_classes", num_classes, 1)
        self.p = probability("p", p)

    @property
    def mixes_labels(self) -> bool:
        return True

    def with_num_classes(self, num_classes: int) -> Self:
        other = copy.copy(self)
        other.num_classes = self.num_classes or whole("num_classes", num_classes, 1)
        return other

    def without_mixing(self) -> Self:
        other = copy.copy(self)
        other.p = 0.0
        return other

    def apply(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        if self._idle(x):
            return x, soft_labels(y, len(x), self.num_classes)
        return self._mix(x, y, rng)

    def _idle(self, x: Tensor) -> bool:
        return self.p == 0 or x.shape[0] == 1

    @abstractmethod
    def _mix(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch: ...


class Pairing(Mixing):
    """Mixes each sample with one other, in shares drawn from a Beta distribution."""

    def __init__(self, alpha: float, num_classes: int | None, p: float) -> None:
        super().__init__(num_classes, p)
        self.alpha = positive("alpha", alpha)

    def _draw_shares(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """How much of itself each sample keeps."""
        return np.where(chosen(rng, count, self.p), rng.beta(self.alpha, self.alpha, count), 1)

    def _pair_labels(
        self, y: Tensor | None, sources: np.ndarray, kept: np.ndarray
    ) -> Tensor | None:
        shares = np.empty(sources.shape, np.float32)
        shares[:, 0], shares[:, 1] = kept, 1 - kept
        return mix_labels(y, sources, shares, self.num_classes)


class MixUp(Pairing):
    """Blend each sample with another of the batch (Zhang et al., 2018).

    Takes float batches of any shape too, such as (batch, features).

    Args:
        alpha: Each sample keeps a share of itself drawn from Beta(alpha, alpha).
        num_classes: The width of the mixed labels. Needed when labels are class indices.
        p: The chance that a sample is mixed.
    """

    needs_images = False

    def __init__(self, alpha: float = 0.2, num_classes: int | None = None, p: float = 1.0) -> None:
        super().__init__(alpha, num_classes, p)

    def apply_and_normalize(
        self, x: Tensor, y: Tensor | None, rng: np.random.Generator, normalize: Normalize
    ) -> Batch:
        if self._idle(x):
            return super().apply_and_normalize(x, y, rng, normalize)
        blend, y = self._draw(len(x), y, rng)
        return normalize.finish(x, blend), y

    def _mix(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        blend, y = self._draw(len(x), y, rng)
        return pixels.engine(x).blend(x, blend), y

    def _draw(
        self, count: int, y: Tensor | None, rng: np.random.Generator
    ) -> tuple[pixels.Blend, Tensor | None]:
        sources = draw_sources(rng, count, 2)
        kept = self._draw_shares(rng, count).astype(np.float32)
        return pixels.Blend(sources[:, 1].copy(), kept), self._pair_labels(y, sources, kept)


class CutMix(Pairing):
    """Paste a box from another image of the batch into each image (Yun et al., 2019).

    A label's weight is the share of pixels from its image, after the edge has cut the box.

    Args:
        alpha: The box's share of the area, before the edge cuts it, is Beta(alpha, alpha).
        num_classes: The width of the mixed labels. Needed when labels are class indices.
        p: The chance that a sample is mixed.
    """

    def __init__(self, alpha: float = 1.0, num_classes: int | None = None, p: float = 1.0) -> None:
        super().__init__(alpha, num_classes, p)

    def _mix(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        count, _, height, width = x.shape
        sources = draw_sources(rng, count, 2)
        sides = np.sqrt(1 - self._draw_shares(rng, count))
        boxes = draw_boxes(rng, np.rint(sides * [[height], [width]]), height, width)
        top, left, bottom, right = boxes
        y = self._pair_labels(y, sources, 1 - (bottom - top) * (right - left) / (height * width))
        return pixels.engine(x).paste(x, sources[:, 1].copy(), boxes), y


class Mosaic(Mixing):
    """Join crops of four images around a random point (Takahashi et al., 2018).

    The top left crop comes from the sample itself. Each label weighs as much as its area.

    Args:
        center: The range for the meeting point, as a share of the height and of the width.
        num_classes: The width of the mixed labels. Needed when labels are class indices.
        p: The chance that a sample is mixed.
    """

    def __init__(
        self,
        center: tuple[float, float] = (0.25, 0.75),
        num_classes: int | None = None,
        p: float = 1.0,
    ) -> None:
        super().__init__(num_classes, p)
        if len(several(center)) != 2:
            raise AugmentError(f"center must be a (low, high) pair, but is {center!r}.")
        self.center = interval("center", center, low=0, high=1)

    def _mix(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        count, _, height, width = x.shape
        sources = draw_sources(rng, count, 4)
        places = np.where(chosen(rng, count, self.p), rng.uniform(*self.center, (2, count)), 1)
        upper, left = np.rint(places * [[height], [width]]).astype(np.int64)
        heights = np.stack([upper, upper, height - upper, height - upper], axis=1)
        widths = np.stack([left, width - left, left, width - left], axis=1)
        tops = (rng.random((count, 4)) * (height - heights + 1)).astype(np.int64)
        lefts = (rng.random((count, 4)) * (width - widths + 1)).astype(np.int64)
        y = mix_labels(y, sources, heights * widths / (height * width), self.num_classes)
        return pixels.engine(x).mosaic(x, pixels.Tiles(upper, left, sources, tops, lefts)), y


def draw_sources(rng: np.random.Generator, count: int, each: int) -> np.ndarray:
    """For each sample, itself and then ``each - 1`` others, distinct if the batch has enough.

    The samples stand in a random circle, and each takes those that follow it. So every sample
    is used equally often.
    """
    circle = rng.permutation(count)
    sources = np.empty((count, each), np.int64)
    sources[:, 0] = np.arange(count)
    for place in range(1, each):
        step = 1 + (place - 1) % max(count - 1, 1)
        sources[circle, place] = np.concatenate([circle[step:], circle[:step]])
    return sources
