"""Augmentations that combine samples, and their labels with them."""

import copy
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from augment.base import Augmentation, FieldAugmentation, chosen
from augment.checks import AugmentError, as_list, checks
from augment.cutout import draw_boxes
from augment.fields import Fields
from augment.kernels.lazy import lazy_kernel
from augment.kernels.transfer import upload
from augment.labels import Patches, inset, layers, mix_labels, soft_labels
from augment.objects import Placement, shift
from augment.pixels.engines import Blend, Paste, engine

_FAINTEST_VISIBLE_IMAGE = 0.1
# Steps along the rows and the columns whose sums spread evenly from 0 to 1 in any small region.
_DITHER_STEPS = (0.5698402910, 0.7548776662)
_CORNERS = [1, 0, 3, 2]  # Left, top, right and bottom, among the sides of a patch.


class Mix(NamedTuple):
    """What a mixing operation draws.

    Attributes:
        patches: What each sample will be made of.
        edit: The same as the engines take it, if `Normalize` can make it in its own pass.
    """

    patches: Patches
    edit: Blend | Paste | None = None


class Mixing(FieldAugmentation):
    """An augmentation whose labels become weighted sums of the batch's labels."""

    def __init__(self, num_classes: int | None, p: float) -> None:
        self.num_classes = checks.optional_whole_number("num_classes", num_classes)
        self.p = checks.probability("p", p)

    @property
    def mixes_labels(self) -> bool:
        return True

    def with_num_classes(self, num_classes: int) -> Self:
        other = copy.copy(self)
        other.num_classes = self.num_classes or checks.whole_number("num_classes", num_classes, 1)
        return other

    def without_mixing(self) -> Self:
        other = copy.copy(self)
        other.p = 0.0
        return other

    def steps(self, count: int, rng: np.random.Generator) -> list[Augmentation]:
        return [self] if self.p > 0 and count > 1 else []

    def _draw_and_change(self, fields: Fields, rng: np.random.Generator) -> Fields:
        if not self.steps(len(fields.x), rng):
            return soft_labels(fields, self.num_classes)
        mix = self.draw(fields.x, rng)
        return mix_labels(self.change_fields(fields, mix), mix.patches, self.num_classes)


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
        self.alpha = checks.positive("alpha", alpha)

    def draw(self, x: Tensor, rng: np.random.Generator) -> Mix:
        sources = draw_sources(rng, len(x), 2)
        kept = _draw_kept(rng, len(x), self.alpha, self.p)
        blend = Blend(sources[1], kept.astype(np.float32))
        height, width = x.shape[2:] if x.ndim == 4 else (1, 1)
        return Mix(layers(sources, np.array([kept, 1 - kept]), height, width), blend)

    def change_images(self, x: Tensor, mix: Mix) -> Tensor:
        return engine(x).blend(x, mix.edit)

    def change_masks(self, masks: Tensor, mix: Mix) -> Tensor:
        """Classes cannot be blended, so each image supplies its share of the pixels of a region.

        A loss that sums over pixels then comes to the weighted sum of the two images' losses.
        """
        if masks.is_floating_point():
            return self.change_images(masks, mix)
        rows, columns = map(np.multiply, map(np.arange, masks.shape[2:]), _DITHER_STEPS)
        dither = ((rows[:, None] + columns) % 1).astype(np.float32).clip(0, 0.999999)
        weights = mix.patches.weights[0].astype(np.float32)
        dithered, kept, partners = upload(masks.device, dither, weights, mix.patches.sources[1])
        return torch.where(dithered < kept[:, None, None, None], masks, masks[partners])

    def placements(self, mix: Mix, size: tuple[int, int]) -> list[list[Placement]]:
        """A blend has the objects of both images, unless one of them is too faint to see."""
        shows = mix.patches.weights >= _FAINTEST_VISIBLE_IMAGE
        pairs = zip(mix.patches.sources.T, shows.T, strict=True)
        return [[Placement(source, shift()) for source in both[seen]] for both, seen in pairs]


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
        self.alpha = checks.positive("alpha", alpha)

    def draw(self, x: Tensor, rng: np.random.Generator) -> Mix:
        count, _, height, width = x.shape
        sources = draw_sources(rng, count, 2)
        sides = np.sqrt(1 - _draw_kept(rng, count, self.alpha, self.p))
        paste = Paste(sources[1], draw_boxes(rng, sides, (height, width), (height, width)))
        return Mix(inset(sources, paste.boxes, height, width), paste)

    def change_images(self, x: Tensor, mix: Mix) -> Tensor:
        return engine(x).paste(x, mix.edit)

    change_masks = change_images

    def placements(self, mix: Mix, size: tuple[int, int]) -> list[list[Placement]]:
        partners, boxes = mix.patches.sources[-1], mix.patches.boxes[_CORNERS, -1].T.tolist()
        return [
            [Placement(own, shift(), hole=box), Placement(partners[own], shift(), window=box)]
            for own, box in enumerate(boxes)
        ]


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
        if len(as_list(center)) != 2:
            raise AugmentError(f"center must be a (low, high) pair, but is {center!r}.")
        self.center = checks.interval("center", center, least=0, most=1)

    def draw(self, x: Tensor, rng: np.random.Generator) -> Mix:
        count, _, height, width = x.shape
        sources = draw_sources(rng, count, 4)
        size = np.array([height, width])[:, None, None]
        places = np.where(chosen(rng, count, self.p), rng.uniform(*self.center, (2, 1, count)), 1)
        meeting = np.rint(places * size).astype(np.int64)
        # For the four crops in reading order: which lie below that point, and which right of it.
        beyond = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)[..., None]
        starts, ends = np.where(beyond, meeting, 0), np.where(beyond, size, meeting)
        origins = (rng.random(starts.shape) * (size - (ends - starts) + 1)).astype(np.int64)
        boxes, shifts = np.concatenate([starts, ends]), origins - starts
        return Mix(Patches(sources, boxes, np.ones(sources.shape), shifts))

    def change_images(self, x: Tensor, mix: Mix) -> Tensor:
        return engine(x).mosaic(x, mix.patches.sources, mix.patches.boxes, mix.patches.shifts)

    change_masks = change_images

    def placements(self, mix: Mix, size: tuple[int, int]) -> list[list[Placement]]:
        sources, windows = mix.patches.sources.T, mix.patches.boxes[_CORNERS].T.tolist()
        moves = -np.asarray(mix.patches.shifts)[::-1].T
        return [
            [Placement(s, shift(*move), window) for s, move, window in zip(*four, strict=True)]
            for four in zip(sources, moves, windows, strict=True)
        ]


def draw_sources(rng: np.random.Generator, count: int, each: int) -> np.ndarray:
    """Shape (each, count): every sample, then others for it, distinct if the batch has enough.

    The samples stand in a random circle, and each takes those that follow it. So every sample
    is used equally often.
    """
    return _followers(rng.random(count), each)


@lazy_kernel
def _followers(draws: np.ndarray, each: int) -> np.ndarray:
    count = len(draws)
    following = np.empty(count, np.int64)
    following[0] = 0
    for n in range(1, count):  # Each sample steps into the circle behind a random one.
        ahead = int(draws[n] * n)
        following[n], following[ahead] = following[ahead], n
    sources = np.empty((each, count), np.int64)
    for n in range(count):
        sources[0, n] = other = n
        for place in range(1, each):
            other = following[other] if following[other] != n else following[n]
            sources[place, n] = other
    return sources


def _draw_kept(rng: np.random.Generator, count: int, alpha: float, p: float) -> np.ndarray:
    """How much of itself each sample keeps."""
    # Beta(1, 1) is the uniform distribution, which is ten times as quick to draw from.
    kept = rng.random(count) if alpha == 1 else rng.beta(alpha, alpha, count)
    return kept if p == 1 else np.where(chosen(rng, count, p), kept, 1)
