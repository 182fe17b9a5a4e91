"""Batches of an image folder's built-in view: a random resized crop, or the evaluation view."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from augment.kernels import buffers
from datamodules.images.crops.boxes import centred_boxes, random_boxes, whole_boxes, zoomed_boxes
from datamodules.loading.source import MergedDraws, Source, Step

if TYPE_CHECKING:
    from datamodules.images.crops.reader import Reader

Resize = Literal["crop", "pad", "stretch"]
Interpolation = Literal["bilinear", "bicubic"]


@dataclass(frozen=True)
class View:
    """How an image becomes `shape`: channels, height, width.

    Attributes:
        resize: The centre, the whole image between black bars, or the whole image distorted.
        crop_scale: Take a random crop with this share of the area instead.
        flip: Mirror half of the images.
        crop_pct: Without a random crop, the share of each side that is kept around the centre.
        interpolation: The filter.
    """

    shape: tuple[int, int, int]
    resize: Resize
    crop_scale: tuple[float, float] | None = None
    flip: bool = False
    crop_pct: float = 1.0
    interpolation: Interpolation = "bilinear"

    def draw(
        self,
        shapes: np.ndarray,
        rng: np.random.Generator | MergedDraws,
        originals: np.ndarray | None = None,
    ) -> tuple[np.ndarray, ...]:
        """For images of these shapes: the boxes to take, the flips, and the boxes to fill.

        `originals` are the images' shapes before the cache shrank them.
        """
        _, height, width = self.shape
        flips = (rng.random(len(shapes)) < 0.5) & self.flip
        frames = np.tile((height, width), (len(shapes), 1))
        if self.crop_scale is not None:
            return (
                random_boxes(shapes, (height, width), self.crop_scale, rng),
                flips,
                whole_boxes(frames),
            )
        if self.crop_pct < 1 or self.resize != "pad":
            resized = self._resized_shapes(shapes if originals is None else originals)
            boxes, places = zoomed_boxes(shapes, resized, frames)
            return boxes, flips, places
        return whole_boxes(shapes), flips, centred_boxes(frames, shapes[:, 1] / shapes[:, 0])

    def _resized_shapes(self, shapes: np.ndarray) -> np.ndarray:
        """The shapes that timm resizes to before it crops the centre, rounded as it rounds."""
        frame = np.floor(np.array(self.shape[1:]) / self.crop_pct)
        if self.resize == "stretch":
            return np.tile(frame, (len(shapes), 1))
        if self.resize == "crop" and frame[0] == frame[1]:
            return np.floor(frame * shapes / shapes.min(1, keepdims=True))
        ratios = shapes / frame
        ratio = ratios.max(1) if self.resize == "pad" else ratios.min(1)
        return (shapes / ratio[:, None]).round().clip(1)


class Crops(Source):
    """Batches of `(x, y)`, or of `x` if `targets` is None. `x` has the reader's type.

    Its memory is channels-last, which the steps after it prefer, unless `planar` is set.
    """

    work = "native"
    rowwise = True

    def __init__(
        self, reader: "Reader", view: View, targets: np.ndarray | None, planar: bool
    ) -> None:
        self.reader, self.view, self.targets, self.planar = reader, view, targets, planar

    def read(self, step: Step) -> Any:
        channels, height, width = self.view.shape
        pixels = buffers.empty((len(step.rows), height, width, channels), self.reader.dtype)
        if self.planar:
            pixels = pixels.reshape(-1, *self.view.shape).transpose(0, 2, 3, 1)
        if self.view.resize == "pad":
            pixels.fill(0)
        records = self.reader.store.records[step.rows]
        drawn = self.view.draw(records["shape"], step.row_draws(), records["original_shape"])
        crops = partial(self.reader.crops, interpolation=self.view.interpolation)
        columns = step.rows, *drawn, pixels
        step.in_pieces(lambda piece: crops(*(column[piece] for column in columns)))
        x = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        return x if self.targets is None else (x, torch.from_numpy(self.targets[step.rows]))
