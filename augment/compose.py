"""Augmentations made of other augmentations."""

from __future__ import annotations

import copy
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate, combinations
from typing import Self, cast

import numpy as np
from torch import Tensor

from augment.base import Augmentation, Batch
from augment.cutout import Cutout
from augment.errors import AugmentError, number, several
from augment.labels import mix_labels, soft_labels
from augment.mixing import Mixing
from augment.normalize import Normalize
from augment.pieces import Pieces

MOST_PIECES = 125  # Each mix multiplies them by up to 5, so any four mixes in a row are exact.


class Group(Augmentation):
    """Holds other augmentations, and passes settings on to them."""

    def __init__(self, ops: Sequence[Augmentation]) -> None:
        self.ops: list[Augmentation] = several(ops)
        for op in self.ops:
            if not isinstance(op, Augmentation):
                raise AugmentError(
                    f"ops of {type(self).__name__} must be batch augmentations, such as "
                    f"augment.Cutout(), but one is {op!r}."
                )
        self.needs_plain_pixels = any(op.needs_plain_pixels for op in self.ops)

    @property
    def mixes_labels(self) -> bool:
        return any(op.mixes_labels for op in self.ops)

    @property
    def num_classes(self) -> int | None:
        """The number of classes that the mixing operations inside were given, if any."""
        return next(filter(None, (getattr(op, "num_classes", None) for op in self.ops)), None)

    def with_num_classes(self, num_classes: int) -> Self:
        return self._holding([op.with_num_classes(num_classes) for op in self.ops])

    def without_mixing(self) -> Self:
        return self._holding([op.without_mixing() for op in self.ops])

    def check(self, x: Tensor) -> None:
        for op in self.ops:
            op.check(x)

    def apply(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        waiting = self.steps(len(x), rng)[::-1]
        # Labels wait for the last of several mixes, as a later one may cover an earlier one's box.
        pieces: Pieces | None = None
        while waiting:
            op = waiting.pop()
            is_mixing = isinstance(op, Mixing)
            if pieces and (len(pieces.sources) > MOST_PIECES or not (is_mixing or op.keeps_places)):
                y, pieces = mix_labels(y, pieces, self.num_classes), None
            fused = (is_mixing or type(op) is Cutout) and waiting and type(waiting[-1]) is Normalize
            normalize = cast("Normalize", waiting.pop()) if fused else None
            if isinstance(op, Mixing):
                x, latest = op.mix(x, rng, normalize)
                pieces = pieces.then(latest) if pieces else latest
            elif normalize:
                x = normalize.finish(x, cast("Cutout", op).draw(x, rng))
            else:
                x, y = op.apply(x, y, rng)
        if pieces:
            return x, mix_labels(y, pieces, self.num_classes)
        return x, soft_labels(y, len(x), self.num_classes) if self.mixes_labels else y

    def _holding(self, ops: list[Augmentation]) -> Self:
        other = copy.copy(self)
        other.ops = ops
        return other


class Compose(Group):
    """Apply augmentations in order.

    `Normalize` shares one pass with a `MixUp`, `CutMix` or `Cutout` just before it.

    Args:
        ops: The augmentations.
    """

    def __init__(self, ops: Sequence[Augmentation]) -> None:
        super().__init__(ops)
        for first, later in combinations(self.ops, 2):
            if isinstance(first, Normalize) and later.needs_plain_pixels:
                raise AugmentError(
                    f"{later!r} clips pixels to black and white, so it must come before Normalize."
                )

    def steps(self, count: int, rng: np.random.Generator) -> list[Augmentation]:
        return [step for op in self.ops for step in op.steps(count, rng)]


class OneOf(Group):
    """Apply one augmentation, drawn for each batch.

    If any of them mixes labels, the labels are soft whichever is drawn.

    Args:
        ops: The augmentations to draw from.
        weights: How likely each is, relative to the others. Equal by default.
    """

    def __init__(self, ops: Sequence[Augmentation], weights: Sequence[float] | None = None) -> None:
        super().__init__(ops)
        if not self.ops:
            raise AugmentError("ops of OneOf must hold at least one augmentation.")
        given = [1] * len(self.ops) if weights is None else several(weights)
        self.weights = [number("weights", weight, low=0) for weight in given]
        if len(self.weights) != len(self.ops) or not any(self.weights):
            raise AugmentError(
                f"weights must hold one number for each of the {len(self.ops)} ops, "
                f"not all zero, but is {weights!r}."
            )

    def steps(self, count: int, rng: np.random.Generator) -> list[Augmentation]:
        ends = list(accumulate(self.weights))
        return self.ops[bisect(ends, rng.random() * ends[-1])].steps(count, rng)
