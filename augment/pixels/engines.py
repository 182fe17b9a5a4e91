"""Chooses between two engines that offer the same functions, and holds the parameters of both.

`portable` is plain torch: it runs on any device and dtype, and passes gradients. `compiled` is its
fast twin for uint8 and float32 on a CPU.
"""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

COMPILED_DTYPES = (torch.uint8, torch.float32, torch.int64)  # int64 is for classes and masks.
LUMA = (0.2989, 0.587, 0.114)  # How much red, green and blue count towards grey.


def engine(x: Tensor) -> Any:
    """The fastest engine that takes `x`."""
    fast = x.is_cpu and x.dtype in COMPILED_DTYPES and not x.requires_grad
    return _load("compiled" if fast else "portable")


@cache
def _load(name: str) -> Any:
    return import_module(f"augment.pixels.{name}")


def is_channels_last(x: Tensor) -> bool:
    """Whether the channels of each pixel lie side by side in memory."""
    return x.ndim == 4 and x.shape[1] > 1 and x.stride(1) == 1 and not x.is_contiguous()


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


class Blend(NamedTuple):
    """Sample i becomes ``kept[i] * x[i] + (1 - kept[i]) * x[partners[i]]``."""

    partners: np.ndarray
    kept: np.ndarray


class Paste(NamedTuple):
    """Image i gets a box of ``x[partners[i]]``. `boxes` has rows top, left, bottom and right."""

    partners: np.ndarray
    boxes: np.ndarray


class Erase(NamedTuple):
    """Each image's box, given as in `Paste`, gets the colour `fill`."""

    boxes: np.ndarray
    fill: tuple[float, ...]


Edit = Blend | Paste | Erase  # What normalising can do in the same pass.


class Overwrite(NamedTuple):
    """Boxes that get new values.

    Attributes:
        samples: The image that each box lies in.
        boxes: Rows of top, left, height and width.
        values: Those of all boxes, end to end, each in the order (channels, height, width).
    """

    samples: np.ndarray
    boxes: np.ndarray
    values: np.ndarray

    def regions(self, channels: int) -> Iterator[tuple[tuple[Any, ...], slice, tuple[int, ...]]]:
        """For each box: its index into the batch, its part of `values`, and its shape."""
        start = 0
        for sample, box in zip(self.samples.tolist(), self.boxes.tolist(), strict=True):
            top, left, height, width = box
            index = sample, slice(None), slice(top, top + height), slice(left, left + width)
            end = start + channels * height * width
            yield index, slice(start, end), (channels, height, width)
            start = end


class Tones(NamedTuple):
    """In image i, levels below 128 rise by `lifts[i]`, those from `thresholds[i]` upwards are
    inverted, and only the bits in `masks[i]` are kept."""

    masks: np.ndarray
    thresholds: np.ndarray
    lifts: np.ndarray


class Scaling(NamedTuple):
    """Channel c becomes ``x * times[c] + plus[c]``."""

    times: tuple[float, ...]
    plus: tuple[float, ...]


class Windows(NamedTuple):
    """Crops of `size` at (`tops`, `lefts`), counted on the padded images."""

    tops: np.ndarray
    lefts: np.ndarray
    size: tuple[int, int]
    padding: int
    padding_mode: str
    fill: tuple[float, ...]
