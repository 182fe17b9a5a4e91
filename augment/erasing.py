"""Random erasing, as timm has it."""

import math
from functools import cache
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from augment.base import FieldAugmentation, chosen
from augment.checks import AugmentError, as_list, checks
from augment.pixels.engines import Overwrite, engine

Mode = Literal["pixel", "rand", "const"]
ATTEMPTS = 10
UINT8_MEAN, UINT8_STD = 128, 64  # What 0 and 1 stand for in images that are not normalised.


class RandomErasing(FieldAugmentation):
    """Overwrite a box of some images with noise (Zhong et al., 2020).

    It is meant for normalised images, so in a `Compose` it waits for a later `Normalize`.

    Args:
        p: The chance that a sample is changed. It is timm's `re_prob`.
        mode: Normal noise for each "pixel", one "rand"om colour for a box, or a "const"ant 0.
        count: The boxes in a changed image, which share the area between them.
        scale: The least and the greatest share of the area.
        ratio: The least and the greatest height over width.
    """

    keeps_places = True
    follows_normalize = True

    def __init__(
        self,
        p: float = 0.25,
        mode: Mode = "pixel",
        count: int = 1,
        scale: tuple[float, float] = (0.02, 1 / 3),
        ratio: tuple[float, float] = (0.3, 1 / 0.3),
    ) -> None:
        self.p = checks.probability("p", p)
        self.mode = checks.one_of("mode", mode, get_args(Mode))
        self.count = checks.whole_number("count", count)
        for name, pair in (("scale", scale), ("ratio", ratio)):
            if len(as_list(pair)) != 2:
                raise AugmentError(f"{name} must be a (low, high) pair, not {pair!r}.")
        self.scale = checks.interval("scale", scale, least=0, most=1)
        self.ratio = checks.interval("ratio", ratio, least=0.001)

    def draw(self, x: Tensor, rng: np.random.Generator) -> Overwrite:
        samples = np.flatnonzero(chosen(rng, len(x), self.p)).repeat(self.count)
        shape, attempts = np.array(x.shape[2:]), (len(samples), ATTEMPTS)
        areas = rng.uniform(*self.scale, attempts) * shape.prod() / self.count
        low, high = map(math.log, self.ratio)
        ratios = np.exp(rng.uniform(low, high, attempts))
        tried = np.sqrt(np.stack((areas * ratios, areas / ratios), 2)).round().astype(np.int64)
        fits = (tried < shape).all(2)
        sides = tried[np.arange(len(samples)), fits.argmax(1)][fits.any(1)]
        corners = rng.integers(shape - sides + 1)
        sizes = x.shape[1] * sides.prod(1)
        values = self._values(sizes, x.shape[1], rng)
        if x.dtype == torch.uint8:
            values = np.rint(UINT8_MEAN + UINT8_STD * values).clip(0, 255).astype(np.uint8)
        return Overwrite(samples[fits.any(1)], np.hstack((corners, sides)), values)

    def change_images(self, x: Tensor, boxes: Overwrite) -> Tensor:
        return self.change_in_place(engine(x).copy(x), boxes)

    def change_in_place(self, x: Tensor, boxes: Overwrite) -> Tensor:
        """The same for images that nobody else holds."""
        engine(x).overwrite(x, boxes)
        return x

    def _values(self, sizes: np.ndarray, channels: int, rng: np.random.Generator) -> np.ndarray:
        if self.mode == "pixel":
            # Looking up random bits is five times as fast as drawing each value.
            bits = rng.integers(2**64, size=sizes.sum() // 4 + 1, dtype=np.uint64)
            return _normal_quantiles().take(bits.view(np.uint16)[: sizes.sum()], mode="wrap")
        if self.mode == "const":
            return np.zeros(sizes.sum(), np.float32)
        colours = rng.standard_normal(len(sizes) * channels, np.float32)
        return colours.repeat((sizes // channels).repeat(channels))


@cache
def _normal_quantiles() -> np.ndarray:
    shares = torch.from_numpy((np.arange(2**16) + 0.5) / 2**16)
    return torch.special.ndtri(shares).float().numpy()
