"""The last step for image batches: their scale and memory layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from augment import Augmentation
from augment.base import Batch
from datamodules.common import checks
from datamodules.errors import DataError

Channels = tuple[float, ...]

NAMED_SCALES: dict[str, tuple[Channels, Channels]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unit": ((0.0,), (1.0,)),
    "raw": ((0.0,), (1.0,)),
}


def check_normalize(normalize: Any) -> str | tuple[Channels, Channels]:
    """A name, or a mean and a std with one number or one for each channel."""
    if isinstance(normalize, str):
        return checks.one_of("normalize", normalize, ("dataset", *NAMED_SCALES))
    try:
        pair = (
            (normalize["mean"], normalize["std"]) if isinstance(normalize, Mapping) else normalize
        )
        mean, std = (np.asarray(values, float).reshape(-1) for values in pair)
        valid = bool(np.all(np.abs(mean) <= 1) and np.all((std > 0) & (std <= 1)))
    except (TypeError, ValueError, KeyError):
        valid = False
    if not valid:
        raise DataError(
            "normalize must be 'dataset', 'imagenet', 'unit', 'raw', or (mean, std) on the 0 to 1 "
            f"scale with std above 0, not {normalize!r}."
        )
    return tuple(mean.tolist()), tuple(std.tolist())


def for_channels(values: Channels, channels: int) -> Channels:
    if len(values) not in (1, channels) and channels != 1:
        raise DataError(f"normalize has {len(values)} values for images of {channels} channels.")
    return values if len(values) == channels else (sum(values) / len(values),) * channels


def pooled_mean_and_std(means: np.ndarray, mean_squares: np.ndarray) -> tuple[Channels, Channels]:
    """Over all pixels of all images, from each image's own (images, channels) moments."""
    mean = means.mean(0, dtype=np.float64)
    std = np.sqrt(np.maximum(mean_squares.mean(0, dtype=np.float64) - mean**2, 0))
    # A constant channel has nothing to scale, and rounding must not make it look as if it had.
    return tuple(mean.tolist()), tuple(np.where(std < 1e-3, 1.0, std).tolist())


class MemoryLayout(Augmentation):
    """Sets the layout of batches that are not normalised."""

    keeps_places = rowwise = True

    def __init__(self, channels_last: bool) -> None:
        self.channels_last = channels_last

    def apply(self, x: torch.Tensor, y: torch.Tensor | None, rng: np.random.Generator) -> Batch:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return x.contiguous(memory_format=layout), y
