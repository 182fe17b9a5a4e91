"""The last step of an image pipeline: pixels to finished floats."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from augment.base import FieldAugmentation
from augment.checks import as_list, checks, for_channels
from augment.pixels.engines import Edit, Scaling, engine


class Normalize(FieldAugmentation):
    """Turn uint8 images, or floats from 0 to 1, into float32 ``(x - mean) / std``.

    Args:
        mean: One value, or one for each channel, on the 0 to 1 scale.
        std: One value, or one for each channel, on the 0 to 1 scale.
        channels_last: Return the batch in channels-last memory instead of contiguous.
    """

    keeps_places = True

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        channels_last: bool = False,
    ) -> None:
        self.mean = tuple(
            checks.number("mean (0 to 1 scale)", value, -1, most=1) for value in as_list(mean)
        )
        self.std = tuple(checks.positive("std", value) for value in as_list(std))
        self.channels_last = bool(channels_last)

    def draw(self, x: Tensor, rng: np.random.Generator) -> None:
        return None

    def change_images(self, x: Tensor, edit: Edit | None) -> Tensor:
        """Normalise `x`, making another operation's `edit` on the way."""
        scaling = _scaling(self.mean, self.std, x.shape[1], 255 if x.dtype == torch.uint8 else 1)
        return engine(x).normalize(x, scaling, self.channels_last, edit)


@lru_cache(maxsize=64)
def _scaling(mean: tuple[float, ...], std: tuple[float, ...], channels: int, white: int) -> Scaling:
    means, stds = for_channels("mean", mean, channels), for_channels("std", std, channels)
    return Scaling(
        times=tuple(1 / (white * std) for std in stds),
        plus=tuple(-mean / std for mean, std in zip(means, stds, strict=True)),
    )
