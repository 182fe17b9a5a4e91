"""What every batch augmentation has in common."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from typing import Any, Self, cast, overload

import numpy as np
import torch
from torch import Tensor

from augment.errors import AugmentError, for_channels, number, several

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
    A subclass writes `apply`.
    """

    needs_images = True  # False if it takes batches of any shape.
    needs_plain_pixels = False  # True if it clips to black and white, so precedes Normalize.
    keeps_places = False  # True if it moves no pixel and ignores the labels.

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
            y: One label for each sample, or None.
            rng: The source of every draw. Left out, `torch.manual_seed` governs.
        """
        self.check(x)
        return self.apply(x, y, generator(rng))

    @abstractmethod
    def apply(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        """Augment a batch that has passed `check`."""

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


def colour(fill: Any) -> tuple[float, ...]:
    """A `fill` argument as a tuple of numbers."""
    return tuple(number("fill", value) for value in several(fill))


def colour_for(x: Tensor, fill: tuple[float, ...]) -> tuple[float, ...]:
    """`fill` with one value for each channel of `x`."""
    if x.dtype == torch.uint8 and not all(0 <= value <= 255 and value % 1 == 0 for value in fill):
        raise AugmentError(f"For uint8 images, fill must be whole numbers from 0 to 255: {fill}.")
    return for_channels("fill", fill, x.shape[1])
