"""Batches of an image folder's built-in view: a random resized crop, or the evaluation view."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from augment.kernels import buffers
from datamodules.images.crops.boxes import centred_boxes, random_boxes, whole_boxes
from datamodules.loading.source import Source, Step

if TYPE_CHECKING:
    from datamodules.images.crops.reader import Reader

Resize = Literal["crop", "pad", "stretch"]


@dataclass(frozen=True)
class View:
    """How an image becomes `shape`: channels, height, width.

    Attributes:
        resize: The centre, the whole image between black bars, or the whole image distorted.
        crop_scale: Take a random crop with this share of the area instead.
        flip: Mirror half of the images.
    """

    shape: tuple[int, int, int]
    resize: Resize
    crop_scale: tuple[float, float] | None = None
    flip: bool = False

    def draw(self, shapes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """For images of these shapes: the boxes to take, the flips, and the boxes to fill."""
        _, height, width = self.shape
        flips = (rng.random(len(shapes)) < 0.5) & self.flip
        frames = np.tile((height, width), (len(shapes), 1))
        if self.crop_scale is not None:
            return (
                random_boxes(shapes, (height, width), self.crop_scale, rng),
                flips,
                whole_boxes(frames),
            )
        if self.resize == "pad":
            return whole_boxes(shapes), flips, centred_boxes(frames, shapes[:, 1] / shapes[:, 0])
        boxes = (
            centred_boxes(shapes, width / height) if self.resize == "crop" else whole_boxes(shapes)
        )
        return boxes, flips, whole_boxes(frames)


class Crops(Source):
    """Batches of `(x, y)`, or of `x` if `targets` is None. `x` is uint8.

    Its memory is channels-last, which the steps after it prefer, unless `planar` is set.
    """

    work = "native"

    def __init__(
        self, reader: "Reader", view: View, targets: np.ndarray | None, planar: bool
    ) -> None:
        self.reader, self.view, self.targets, self.planar = reader, view, targets, planar

    def read(self, step: Step) -> Any:
        channels, height, width = self.view.shape
        pixels = buffers.empty((len(step.rows), height, width, channels), np.uint8)
        if self.planar:
            pixels = pixels.reshape(-1, *self.view.shape).transpose(0, 2, 3, 1)
        if self.view.resize == "pad":
            pixels.fill(0)
        shapes = self.reader.store.records["shape"][step.rows]
        boxes, flips, places = self.view.draw(shapes, step.rng())
        columns = step.rows, boxes, flips, places, pixels
        step.in_pieces(lambda piece: self.reader.crops(*(column[piece] for column in columns)))
        x = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        return x if self.targets is None else (x, torch.from_numpy(self.targets[step.rows]))
