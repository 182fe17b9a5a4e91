"""Augmentations made of other augmentations."""

import copy
from bisect import bisect
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, combinations
from typing import Self, cast

import numpy as np
from torch import Tensor

from augment.base import Augmentation, Batch, is_plain_label
from augment.checks import AugmentError, as_list, checks
from augment.cutout import Cutout
from augment.erasing import RandomErasing
from augment.fields import Fields
from augment.labels import Patches, mix_labels, soft_labels
from augment.mixing import Mixing
from augment.normalize import Normalize
from augment.pixels.engines import Edit

MOST_PATCHES = 125  # Each mix multiplies them by up to 5, so any four mixes in a row are exact.


class Group(Augmentation):
    """Holds other augmentations, and passes settings on to them."""

    def __init__(self, ops: Sequence[Augmentation]) -> None:
        self.ops: list[Augmentation] = as_list(ops)
        for op in self.ops:
            if not isinstance(op, Augmentation):
                raise AugmentError(
                    f"ops of {type(self).__name__} must be batch augmentations, such as "
                    f"augment.Cutout(), but one is {op!r}."
                )
        self.needs_plain_pixels = any(op.needs_plain_pixels for op in self.ops)
        self.leaves_gaps = any(op.leaves_gaps for op in self.ops)

    @property
    def mixes_labels(self) -> bool:
        return any(op.mixes_labels for op in self.ops)

    @property
    def num_classes(self) -> int | None:
        """The number of classes that the mixing operations inside were given, if any."""
        given = (getattr(op, "num_classes", None) for op in self.ops)
        return next((count for count in given if count), None)

    def with_num_classes(self, num_classes: int) -> Self:
        return self._holding([op.with_num_classes(num_classes) for op in self.ops])

    def without_mixing(self) -> Self:
        return self._holding([op.without_mixing() for op in self.ops])

    def check(self, x: Tensor) -> None:
        for op in self.ops:
            op.check(x)

    def check_field(self, name: str, fields: Fields) -> None:
        for op in self.ops:
            op.check_field(name, fields)

    def apply(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        steps = self.steps(len(x), rng)
        if (
            is_plain_label(y)
            and not self.mixes_labels
            and not any(map(_works_with_normalize, steps))
        ):
            for op in steps:  # Skipping `Fields` shows on small batches.
                x, y = op.apply(x, y, rng)
            return x, y
        fields = self._apply_steps(steps, Fields.of(x, y), rng)
        return fields.x, fields.y

    def apply_to_fields(self, fields: Fields, rng: np.random.Generator) -> Fields:
        if type(self).apply is not Group.apply:  # A user's subclass has its own.
            return super().apply_to_fields(fields, rng)
        return self._apply_steps(self.steps(len(fields.x), rng), fields, rng)

    def _apply_steps(
        self, steps: list[Augmentation], fields: Fields, rng: np.random.Generator
    ) -> Fields:
        waiting = deque(_in_order(steps))
        is_own_copy = False  # Whether the images come straight from a Normalize.
        # Labels wait for the last of several mixes, as a later one may cover an earlier one's box.
        patches: Patches | None = None
        while waiting:
            op = waiting.popleft()
            labels_can_wait = isinstance(op, Mixing) or op.keeps_places
            if patches and (not labels_can_wait or len(patches.sources) > MOST_PATCHES):
                fields, patches = mix_labels(fields, patches, self.num_classes), None
            normalize_follows = bool(waiting) and type(waiting[0]) is Normalize
            if isinstance(op, Mixing):
                mix = op.draw(fields.x, rng)
                patches = patches.then(mix.patches) if patches else mix.patches
                if normalize_follows and mix.edit:
                    fields = op.follow(_normalize(waiting.popleft(), fields, mix.edit), mix)
                else:
                    fields = op.change_fields(fields, mix)
            elif normalize_follows and type(op) is Cutout:
                fields = _normalize(waiting.popleft(), fields, op.draw(fields.x, rng))
            elif is_own_copy and type(op) is RandomErasing:
                fields = fields.change("image", op.change_in_place, op.draw(fields.x, rng))
            else:
                fields = op.apply_to_fields(fields, rng)
            is_own_copy = type(op) is Normalize
        if patches:
            return mix_labels(fields, patches, self.num_classes)
        return soft_labels(fields, self.num_classes) if self.mixes_labels else fields

    def _holding(self, ops: list[Augmentation]) -> Self:
        other = copy.copy(self)
        other.ops = ops
        return other


def _works_with_normalize(op: Augmentation) -> bool:
    return op.follows_normalize or type(op) is Cutout


def _in_order(steps: list[Augmentation]) -> list[Augmentation]:
    """Moves the steps that follow a Normalize to just behind the last one."""
    if not any(step.follows_normalize for step in steps):
        return steps
    ends = [place + 1 for place, step in enumerate(steps) if isinstance(step, Normalize)]
    end = max(ends, default=0)
    return sorted(steps[:end], key=lambda step: step.follows_normalize) + steps[end:]


def _normalize(op: Augmentation, fields: Fields, edit: Edit) -> Fields:
    """Makes `edit` and normalises in one pass over the pixels."""
    return cast("Normalize", op).change_fields(fields, edit)


class Compose(Group):
    """Apply augmentations in order.

    `Normalize` shares one pass with a `MixUp`, `CutMix` or `Cutout` just before it.
    `RandomErasing` waits until after a later `Normalize`.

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
        given = [1] * len(self.ops) if weights is None else as_list(weights)
        self.weights = [checks.number("weights", weight) for weight in given]
        if len(self.weights) != len(self.ops) or not any(self.weights):
            raise AugmentError(
                f"weights must hold one number for each of the {len(self.ops)} ops, "
                f"not all zero, but is {weights!r}."
            )

    def steps(self, count: int, rng: np.random.Generator) -> list[Augmentation]:
        ends = list(accumulate(self.weights))
        return self.ops[bisect(ends, rng.random() * ends[-1])].steps(count, rng)
