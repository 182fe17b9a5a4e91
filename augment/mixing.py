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
from augment.pieces import Pieces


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

    def steps(self, count: int, rng: np.random.Generator) -> list[Augmentation]:
        return [self] if self.p > 0 and count > 1 else []

    def apply(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        if not self.steps(len(x), rng):
            return x, soft_labels(y, len(x), self.num_classes)
        x, pieces = self.mix(x, rng)
        return x, mix_labels(y, pieces, self.num_classes)

    @abstractmethod
    def mix(self, x: Tensor, rng: np.random.Generator) -> tuple[Tensor, Pieces]:
        """The mixed batch, and what each of its samples is made of."""


class MixUp(Mixing):
    """Blend each sample with another of the batch (Zhang et al., 2018).

    Takes float batches of any shape too, such as (batch, features).

    Args:
        alpha: Each sample keeps a share of itself drawn from Beta(alpha, alpha).
        num_classes: The width of the mixed labels. Needed when labels are class indices.
        p: The chance that a sample is mixed.
    """

    needs_images = False

    def __init__(self, alpha: float = 0.2, num_classes: int | None = None, p: float = 1.0) -> None:
        super().__init__(num_classes, p)
        self.alpha = positive("alpha", alpha)

    def mix(
        self, x: Tensor, rng: np.random.Generator, normalize: Normalize | None = None
    ) -> tuple[Tensor, Pieces]:
        """As `Mixing.mix`. With `normalize`, both happen in one pass and nothing is rounded."""
        sources = draw_sources(rng, len(x), 2)
        kept = _draw_kept(rng, len(x), self.alpha, self.p)
        blend = pixels.Blend(sources[1], kept.astype(np.float32))
        whole_image = np.array([0, 0, *(x.shape[2:] if x.ndim == 4 else (1, 1))])
        pieces = Pieces(sources, whole_image[:, None, None], np.array([kept, 1 - kept]))
        return normalize.finish(x, blend) if normalize else pixels.engine(x).blend(x, blend), pieces


class CutMix(Mixing):
    """Paste a box from another image of the batch into each image (Yun et al., 2019).

    A label's weight is the share of pixels from its image, after the edge has cut the box.

    Args:
        alpha: The box's share of the area, before the edge cuts it, is Beta(alpha, alpha).
        num_classes: The width of the mixed labels. Needed when labels are class indices.
        p: The chance that a sample is mixed.
    """

    def __init__(self, alpha: float = 1.0, num_classes: int | None = None, p: float = 1.0) -> None:
        super().__init__(num_classes, p)
        self.alpha = positive("alpha", alpha)

    def mix(self, x: Tensor, rng: np.random.Generator) -> tuple[Tensor, Pieces]:
        count, _, height, width = x.shape
        sources = draw_sources(rng, count, 2)
        sides = np.sqrt(1 - _draw_kept(rng, count, self.alpha, self.p))
        boxes = draw_boxes(rng, np.rint(sides * [[height], [width]]), height, width)
        top, left, bottom, right = boxes
        # The image itself stays above, below, left and right of its partner's box.
        parts = np.zeros((4, 5, count), np.int64)
        parts[2], parts[3] = height, width
        parts[2, 0], parts[0, 1] = top, bottom
        parts[:, 2:] = boxes[:, None]
        parts[1, 2], parts[3, 2], parts[1, 3], parts[3, 3] = 0, left, right, width
        pieces = Pieces(sources.repeat((4, 1), axis=0), parts)
        return pixels.engine(x).paste(x, sources[1], boxes), pieces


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

    def mix(self, x: Tensor, rng: np.random.Generator) -> tuple[Tensor, Pieces]:
        count, _, height, width = x.shape
        sources = draw_sources(rng, count, 4)
        size = np.array([height, width])[:, None, None]
        places = np.where(chosen(rng, count, self.p), rng.uniform(*self.center, (2, 1, count)), 1)
        meeting = np.rint(places * size).astype(np.int64)
        beyond = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)[..., None]  # below it, right of it
        starts, ends = np.where(beyond, meeting, 0), np.where(beyond, size, meeting)
        origins = (rng.random(starts.shape) * (size - (ends - starts) + 1)).astype(np.int64)
        pieces = Pieces(sources, np.concatenate([starts, ends]), shifts=origins - starts)
        return pixels.engine(x).mosaic(x, sources, pieces.boxes, pieces.shifts), pieces


def draw_sources(rng: np.random.Generator, count: int, each: int) -> np.ndarray:
    """Shape (each, count): every sample, then others for it, distinct if the batch has enough.

    The samples stand in a random circle, and each takes those that follow it. So every sample
    is used equally often.
    """
    circle = rng.permutation(count)
    sources = np.empty((each, count), np.int64)
    sources[0] = np.arange(count)
    for place in range(1, each):
        step = 1 + (place - 1) % (count - 1)
        sources[place][circle] = np.concatenate([circle[step:], circle[:step]])
    return sources


def _draw_kept(rng: np.random.Generator, count: int, alpha: float, p: float) -> np.ndarray:
    """How much of itself each sample keeps."""
    return np.where(chosen(rng, count, p), rng.beta(alpha, alpha, count), 1)
