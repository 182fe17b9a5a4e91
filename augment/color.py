"""Brightness, contrast, saturation, hue, greyscale and solarising."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from augment.base import FieldAugmentation, chosen
from augment.checks import AugmentError, checks
from augment.kernels.transfer import upload
from augment.pixels.engines import engine
from augment.tones import retone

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


class Hue(Recolouring):
    """Turn each image's colours around the colour circle.

    Args:
        shift: The range, as shares of the circle from -0.5 to 0.5: (low, high), or a number for
            plus or minus it.
        p: The chance that a sample is changed.
    """

    def __init__(self, shift: Factors = 0.1, p: float = 1.0) -> None:
        self.shift = _hue_range("shift", shift)
        self.p = checks.probability("p", p)

    def draw(self, x: Tensor, rng: np.random.Generator) -> np.ndarray:
        return _factors(rng, self.shift, chosen(rng, len(x), self.p), unchanged=0)

    def change_images(self, x: Tensor, shifts: np.ndarray) -> Tensor:
        return engine(x).hue(x, shifts)


class Grayscale(Recolouring):
    """Turn some images grey. They keep their number of channels.

    Args:
        p: The chance that a sample is changed.
    """

    def __init__(self, p: float = 0.2) -> None:
        self.p = checks.probability("p", p)

    def draw(self, x: Tensor, rng: np.random.Generator) -> np.ndarray:
        return chosen(rng, len(x), self.p)

    def change_images(self, x: Tensor, changed: np.ndarray) -> Tensor:
        return engine(x).saturation(x, np.where(changed, 0, 1).astype(np.float32))


class Solarize(Recolouring):
    """Invert the bright values of some images.

    Args:
        threshold: The first value to invert: a level up to 255, or a float up to 1 for a share
            of white. Either suits both uint8 and float images.
        p: The chance that a sample is changed.
    """

    needs_grey_or_rgb = False

    def __init__(self, threshold: int | float = 128, p: float = 0.2) -> None:
        number = checks.number("threshold", threshold, most=256)
        self.threshold = int(number) if isinstance(threshold, Integral) else number
        self.p = checks.probability("p", p)

    def draw(self, x: Tensor, rng: np.random.Generator) -> np.ndarray:
        return chosen(rng, len(x), self.p)

    def change_images(self, x: Tensor, changed: np.ndarray) -> Tensor:
        is_share = isinstance(self.threshold, float) and self.threshold <= 1
        level = 255 * self.threshold if is_share else self.threshold
        if not x.is_floating_point():
            return retone(x, np.where(changed, "solarize", "identity"), np.full(len(x), level))
        is_changed = upload(x.device, changed.reshape(-1, 1, 1, 1))[0]
        return torch.where((x >= level / 255) & is_changed, 1 - x, x)


class ColorJitter(Recolouring):
    """Change brightness, contrast, saturation and hue, in that order.

    Args:
        brightness: The range of factors: (low, high), or a number for 1 plus or minus it.
        contrast: The same for contrast.
        saturation: The same for saturation.
        p: The chance that a sample is changed.
        hue: The range of shifts, as `Hue` takes it.
    """

    def __init__(
        self,
        brightness: Factors = 0.4,
        contrast: Factors = 0.4,
        saturation: Factors = 0.4,
        p: float = 1.0,
        hue: Factors = 0,
    ) -> None:
        self.hue = _hue_range("hue", hue)
        self.brightness = checks.interval("brightness", brightness, middle=1, least=0)
        self.contrast = checks.interval("contrast", contrast, middle=1, least=0)
        self.saturation = checks.interval("saturation", saturation, middle=1, least=0)
        self.p = checks.probability("p", p)

    def arguments(self) -> dict[str, Any]:
        # Checkpoints compare this, and those from before there was a hue must still resume.
        return {
            name: value
            for name, value in super().arguments().items()
            if name != "hue" or any(value)
        }

    def draw(self, x: Tensor, rng: np.random.Generator) -> list[np.ndarray]:
        changed = chosen(rng, len(x), self.p)
        ranges = (self.brightness, self.contrast, self.saturation)
        drawn = [_factors(rng, ends, changed) for ends in ranges]
        if not any(self.hue):
            return [*drawn, np.zeros(len(x), np.float32)]
        return [*drawn, _factors(rng, self.hue, changed, unchanged=0)]

    def change_images(self, x: Tensor, factors: list[np.ndarray]) -> Tensor:
        return engine(x).color_jitter(x, *factors)


def _hue_range(name: str, value: Any) -> tuple[float, float]:
    low, high = checks.interval(name, value)
    if low < -0.5 or high > 0.5:
        raise AugmentError(f"{name} must stay between -0.5 and 0.5, but is {value!r}.")
    return low, high


def _factors(
    rng: np.random.Generator, ends: tuple[float, float], changed: np.ndarray, unchanged: float = 1
) -> np.ndarray:
    return np.where(changed, rng.uniform(*ends, len(changed)), unchanged).astype(np.float32)
