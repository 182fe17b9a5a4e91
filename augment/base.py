"""What every batch augmentation has in common."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from typing import Any, Self, cast, overload

import numpy as np
import torch
from torch import Tensor

from augment.checks import AugmentError
from augment.fields import VOID, Fields, Sort, as_images, holds_class_indices, with_room_for_void
from augment.objects import Placement, rearrange, why_not_objects
from augment.padded import is_padded, pad_like, unpad, why_not_padded

Batch = tuple[Tensor, Tensor | None]


class Configured:
    """Prints and compares by its constructor's arguments, kept as attributes of the same names."""

    def arguments(self) -> dict[str, Any]:
        """The constructor arguments that rebuild this object."""
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self.arguments().items())
        return f"{type(self).__name__}({listed})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Configured) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


class Augmentation(Configured, ABC):
    """An operation on a whole batch: ``x, y = op(x, y)``.

    Every random value is drawn on the host, so one seed gives the same draws on any device.
    Inputs are never modified, and an operation keeps no state, so threads can share it.
    A subclass writes `apply`, and is itself responsible for the `y` that it is given.
    """

    needs_images = True  # False if it takes batches of any shape.
    needs_plain_pixels = False  # True if it clips to black and white, so precedes Normalize.
    follows_normalize = False  # True if, in a group, it waits for a later Normalize.
    keeps_places = False  # True if it moves no pixel and ignores the labels.
    leaves_gaps = False  # True if some pixels of its result may come from outside the image.

    @overload
    def __call__(
        self, x: Tensor, y: Tensor, rng: np.random.Generator | None = None
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def __call__(
        self, x: Tensor, y: None = None, rng: np.random.Generator | None = None
    ) -> tuple[Tensor, None]: ...

    def __call__(
        self, x: Tensor, y: Tensor | None = None, rng: np.random.Generator | None = None
    ) -> Batch:
        """Augment a batch.

        Args:
            x: Images of shape (batch, channels, height, width): uint8, or floats from 0 to 1.
            y: One label or one mask for each sample, or None.
            rng: The source of every draw. Left out, `torch.manual_seed` governs.
        """
        self.check(x)
        if is_plain_label(y):
            return self.apply(x, y, generator(rng))
        fields = self._on_checked_images(Fields.of(x, y), rng)
        return fields.x, fields.y

    def on_fields(self, fields: Fields, rng: np.random.Generator | None = None) -> Fields:
        """Augment a batch of any number of fields."""
        self.check(fields.x)
        return self._on_checked_images(fields, rng)

    def _on_checked_images(self, fields: Fields, rng: np.random.Generator | None) -> Fields:
        for name, sort in fields.sorts.items():
            if sort in ("mask", "boxes", "text"):
                self.check_field(name, fields)
        if self.leaves_gaps:
            fields = fields.change("mask", with_room_for_void)
        return self.apply_to_fields(fields, generator(rng))

    @abstractmethod
    def apply(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        """Augment a batch that has passed `check`."""

    def apply_to_fields(self, fields: Fields, rng: np.random.Generator) -> Fields:
        """Augment fields that have passed `check` and `check_field`."""
        return fields.with_pair(*self.apply(fields.x, fields.y, rng))

    def steps(self, count: int, rng: np.random.Generator) -> list[Augmentation]:
        """The single operations that this one comes to, for a batch of `count` samples."""
        return [self]

    @property
    def mixes_labels(self) -> bool:
        """Whether class indices come back as float32 rows of shape (batch, num_classes)."""
        return False

    def with_num_classes(self, num_classes: int) -> Self:
        """This operation, with `num_classes` filled in wherever it was left out."""
        return self

    def without_mixing(self) -> Self:
        """This operation with mixing switched off. Labels keep their shape: they are one-hot."""
        return self

    def check(self, x: Tensor) -> None:
        """Raise `AugmentError` unless `x` is a batch that this operation takes."""
        name = type(self).__name__
        if not isinstance(x, Tensor):
            raise AugmentError(f"{name} takes x as a torch.Tensor, but got {type(x).__name__}.")
        if x.dtype != torch.uint8 and not x.is_floating_point():
            raise AugmentError(f"{name} takes x as uint8 or floats, but got {x.dtype}.")
        if self.needs_images and x.ndim != 4:
            raise AugmentError(
                f"{name} takes x of shape (batch, channels, height, width), but got "
                f"{tuple(x.shape)}." + (" For one image, pass x[None]." if x.ndim == 3 else "")
            )
        if x.ndim == 0 or x.numel() == 0:
            raise AugmentError(f"{name} got an empty batch: x has shape {tuple(x.shape)}.")
        if self.needs_images and x.shape[3] in (1, 3) and min(x.shape[1:3]) > 16:
            raise AugmentError(
                f"{name} takes x of shape (batch, channels, height, width), but "
                f"{tuple(x.shape)} has its channels at the end. Pass x.permute(0, 3, 1, 2)."
            )

    def check_field(self, name: str, fields: Fields) -> None:
        """Raise `AugmentError` unless this operation treats a mask, boxes or text rightly."""
        if name != fields.target and fields.sorts[name] != "text" and not self.keeps_places:
            raise AugmentError(
                f"{type(self).__name__}.apply sees only x and y, so it would leave the "
                f"{fields.sorts[name]} in {name!r} behind. If it moves no pixel, give its class "
                "`keeps_places = True`."
            )


class FieldAugmentation(Augmentation):
    """An operation that first draws its parameters, and then applies them to each field.

    A subclass writes `draw` and `change_images`. If it moves pixels, it also writes
    `change_masks` and `placements`, or else masks and boxes are refused.
    """

    @abstractmethod
    def draw(self, x: Tensor, rng: np.random.Generator) -> Any:
        """The parameters for a batch of the shape of `x`."""

    @abstractmethod
    def change_images(self, x: Tensor, drawn: Any, /) -> Tensor:
        """New images, from `x` and what `draw` returned."""

    def change_masks(self, masks: Tensor, drawn: Any, /) -> Tensor:
        """The same for masks of shape (batch, channels, height, width). It blends no values."""
        raise NotImplementedError

    def placements(self, drawn: Any, size: tuple[int, int], /) -> list[list[Placement]]:
        """For each new image of this height and width, where its sources went. Boxes follow it."""
        raise NotImplementedError

    def change_objects(self, targets: Any, drawn: Any, size: tuple[int, int]) -> Any:
        """Moves a list with a dict of objects for each image."""
        return rearrange(targets, self.placements(drawn, size), size)

    def change_fields(self, fields: Fields, drawn: Any) -> Fields:
        return self.follow(fields.change("image", self.change_images, drawn), drawn)

    def follow(self, fields: Fields, drawn: Any) -> Fields:
        """Moves all that lies on the images as `drawn` moves their pixels."""
        if self.keeps_places:
            return fields
        fields = fields.change("boxes", self._change_boxes, drawn, tuple(fields.x.shape[2:]))
        return fields.change("mask", as_images, self.change_masks, drawn)

    def apply(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        if is_plain_label(y) and not self.mixes_labels:
            return self.change_images(x, self.draw(x, rng)), y
        fields = self._draw_and_change(Fields.of(x, y), rng)
        return fields.x, fields.y

    def apply_to_fields(self, fields: Fields, rng: np.random.Generator) -> Fields:
        if self.has_own_apply:
            return super().apply_to_fields(fields, rng)
        return self._draw_and_change(fields, rng)

    @property
    def has_own_apply(self) -> bool:
        """Whether this is a user's subclass of one of our operations that overrides `apply`."""
        return type(self).apply is not FieldAugmentation.apply

    def check_field(self, name: str, fields: Fields) -> None:
        if self.has_own_apply:
            super().check_field(name, fields)
        if not self.keeps_places and (problem := self._why_not(fields.sorts[name], name, fields)):
            raise AugmentError(
                f"{type(self).__name__} cannot change the {fields.sorts[name]} in {name!r} along "
                f"with the images: {problem}. Leave it out, or augment both in your own transform."
            )

    def _change_boxes(self, targets: Any, drawn: Any, size: tuple[int, int]) -> Any:
        if is_padded(targets):
            return pad_like(targets, self.change_objects(unpad(targets), drawn, size))
        return self.change_objects(targets, drawn, size)

    def _draw_and_change(self, fields: Fields, rng: np.random.Generator) -> Fields:
        return self.change_fields(fields, self.draw(fields.x, rng))

    def _why_not(self, sort: Sort, name: str, fields: Fields) -> str | None:
        if sort == "text":
            return "text cannot be mixed" if self.mixes_labels else None
        if sort == "boxes":
            inherited = FieldAugmentation.placements, FieldAugmentation.change_objects
            if (type(self).placements, type(self).change_objects) == inherited:
                return "it has no way to move boxes"
            targets = fields.values[name]
            if not is_padded(targets):
                return why_not_objects(targets, fields.x)
            problem = why_not_padded(targets, name == fields.target)
            return problem or why_not_objects(unpad(targets), fields.x)
        if type(self).change_masks is FieldAugmentation.change_masks:
            return "it has no way to change masks"
        masks, x = fields.values[name], fields.x
        if not isinstance(masks, Tensor):
            return f"masks must be one tensor for the batch, not a {type(masks).__name__}"
        if masks.ndim > 4 or len(masks) != len(x) or masks.shape[-2:] != x.shape[2:]:
            return f"its shape {tuple(masks.shape)} does not fit images of {tuple(x.shape)}"
        if self.leaves_gaps and not holds_class_indices(masks):
            return (
                f"pixels from outside the image become {VOID}, which suits only one channel of "
                f"class indices, not {masks.dtype} of shape {tuple(masks.shape)}"
            )
        return None


def is_plain_label(y: Any) -> bool:
    """Such a `y` lies nowhere on the image. Skipping `Fields` for it shows on small batches."""
    return y is None or (isinstance(y, Tensor) and y.ndim < 3)


class _TorchSeeds(np.random.bit_generator.ISeedSequence):
    """Seeds straight from torch's global generator, without NumPy's slow hashing of them."""

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return torch.randint(2**63 - 1, (n_words,), device="cpu").numpy().astype(dtype)


def generator(rng: np.random.Generator | None) -> np.random.Generator:
    """`rng`, or a new generator seeded from torch's global one."""
    if rng is None:
        return np.random.Generator(np.random.PCG64(cast("Any", _TorchSeeds())))
    if not isinstance(rng, np.random.Generator):
        raise AugmentError(f"rng must come from numpy.random.default_rng(seed), but is {rng!r}.")
    return rng


def chosen(rng: np.random.Generator, count: int, p: float) -> np.ndarray:
    """Which of `count` samples an operation with probability `p` applies to."""
    return np.ones(count, bool) if p == 1 else rng.random(count) < p
