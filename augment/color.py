"""Brightness, contrast and saturation."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from augment.base import FieldAugmentation, chosen
from augment.checks import AugmentError, checks
from augment.pixels.engines import engine

Factors = float | tuple[float, float]


class Recolouring(FieldAugmentation):
    """An augmentation that needs black at 0 and white at 255, or at 1 for floats."""

    keeps_places = True
    needs_plain_pixels = True
    needs_grey_or_rgb = True

    def check(self, x: Tensor) -> None:
        super().check(x)
        name = type(self).__name__
        if self.needs_grey_or_rgb and x.shape[1] not in (1, 3):
            raise AugmentError(f"{name} takes 1 or 3 channels, but x has shape {tuple(x.shape)}.")
        # A sample is enough to notice a wrong scale. On a GPU even that would stall the step.
        if x.is_floating_point() and x.is_cpu:
            darkest, brightest = map(float, x.detach()[:8, :, ::3, ::3].aminmax())
            if darkest < -0.25 or brightest > 1.25:
                raise AugmentError(
                    f"{name} takes uint8, or floats from 0 to 1, but x has values from "
                    f"{darkest:.3g} to {brightest:.3g}. Apply it before normalising."
                )


class Adjustment(Recolouring):
    """Scales one quality of each image by a factor of its own."""

    def __init__(self, factor: Factors = 0.4, p: float = 1.0) -> None:
        """
        Args:
            factor: The range of factors: (low, high), or a number for 1 plus or minus it.
            p: The chance that a sample is changed.
        """
        self.factor = checks.interval("factor", factor, middle=1, least=0)
        self.p = checks.probability("p", p)

    def draw(self, x: Tensor, rng: np.random.Generator) -> np.ndarray:
        return _factors(rng, self.factor, chosen(rng, len(x), self.p))


class Brightness(Adjustment):
    """Darken or brighten each image. A factor of 0 gives black, and 1 changes nothing."""

    needs_grey_or_rgb = False

    def change_images(self, x: Tensor, factors: np.ndarray) -> Tensor:
        return engine(x).brightness(x, factors)


class Contrast(Adjustment):
    """Lower or raise each image's contrast. A factor of 0 gives its mean grey."""

    def change_images(self, x: Tensor, factors: np.ndarray) -> Tensor:
        return engine(x).contrast(x, factors)


class Saturation(Adjustment):
    """Weaken or strengthen each image's colours. A factor of 0 gives greyscale."""

    def change_images(self, x: Tensor, factors: np.ndarray) -> Tensor:
        return engine(x).saturation(x, factors)


class ColorJitter(Recolouring):
    """Change brightness, contrast and saturation, in that order.

    Args:
        brightness: The range of factors: (low, high), or a number for 1 plus or minus it.
        contrast: The same for contrast.
        saturation: The same for saturation.
        p: The chance that a sample is changed.
    """

    def __init__(
        self,
        brightness: Factors = 0.4,
        contrast: Factors = 0.4,
        saturation: Factors = 0.4,
        p: float = 1.0,
    ) -> None:
        self.brightness = checks.interval("brightness", brightness, middle=1, least=0)
        self.contrast = checks.interval("contrast", contrast, middle=1, least=0)
        self.saturation = checks.interval("saturation", saturation, middle=1, least=0)
        self.p = checks.probability("p", p)

    def draw(self, x: Tensor, rng: np.random.Generator) -> list[np.ndarray]:
        changed = chosen(rng, len(x), self.p)
        ranges = (self.brightness, self.contrast, self.saturation)
        return [_factors(rng, ends, changed) for ends in ranges]

    def change_images(self, x: Tensor, factors: list[np.ndarray]) -> Tensor:
        brightness, contrast, saturation = factors
        x = engine(x).brightness(x, brightness)
        x = engine(x).contrast(x, contrast)
        return engine(x).saturation(x, saturation)


def _factors(
    rng: np.random.Generator, ends: tuple[float, float], changed: np.ndarray
) -> np.ndarray:
    return np.where(changed, rng.uniform(*ends, len(changed)), 1).astype(np.float32)
