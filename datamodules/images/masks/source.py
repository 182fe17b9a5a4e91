"""Batches of images and their masks, which share each crop and flip."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from augment import Augmentation
from augment.base import Batch
from augment.fields import VOID
from augment.kernels import buffers
from datamodules.images.crops.source import View
from datamodules.images.masks.target import Masks
from datamodules.images.transform import Parts
from datamodules.loading.source import Source, Step

if TYPE_CHECKING:
    from datamodules.images.crops.reader import Reader


class MaskedCrops(Source):
    """Batches of uint8 `x`, and of `y` with `VOID` around an image that does not fill the frame.

    Args:
        mask_type: int16 is a quarter of the bytes to augment or to send to a GPU.
    """

    work = "native"
    rowwise = True

    def __init__(self, reader: "Reader", view: View, masks: Masks, mask_type: type) -> None:
        self.reader, self.view, self.masks, self.mask_type = reader, view, masks, mask_type

    def read(self, step: Step) -> Any:
        channels, height, width = self.view.shape
        rows = step.rows
        pixels = buffers.empty((len(rows), height, width, channels), np.uint8)
        y = buffers.empty((len(rows), height, width), self.mask_type)
        records = self.reader.store.records[rows]
        boxes, flips, places = self.view.draw(records["shape"], step.row_draws())
        crops = np.column_stack((records["shape"], boxes, flips))
        for at in np.flatnonzero((places[:, 2:] != (height, width)).any(1)).tolist():
            pixels[at], y[at] = 0, VOID

        def fill(piece: slice) -> None:
            self.reader.crops(rows[piece], boxes[piece], flips[piece], places[piece], pixels[piece])
            self.masks.paint(rows[piece], crops[piece], places[piece], y[piece])

        step.in_pieces(fill)
        return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.from_numpy(y)


@dataclass(frozen=True)
class MovableMasks:
    """The masks for a user's transform, which sees classes and `ignore_index`, as the loss will."""

    masks: Masks
    ignore_index: int

    def parts(self, row: int, shape: tuple[int, int]) -> Parts:
        labels = self.masks.whole(row, shape)
        return {"mask": np.where(labels == VOID, np.int32(self.ignore_index), labels)}

    def from_parts(self, row: int, parts: Parts) -> Tensor:
        """int16, with `VOID` for `ignore_index`."""
        mask = parts["mask"]
        is_ignored = mask == self.ignore_index
        with np.errstate(invalid="ignore"):
            labels = mask.astype(np.int16)
        is_class = (labels == mask) & (labels >= 0) & (labels < len(self.masks.classes))
        if not (is_class | is_ignored).all():
            raise ValueError(
                f"the transform put {mask[~is_class & ~is_ignored][0]} in the mask, which is no "
                "class. It must not blend masks, and should pad them with "
                f"ignore_index={self.ignore_index}"
            )
        labels[is_ignored] = VOID
        return torch.from_numpy(labels)


class FinishMasks(Augmentation):
    """Makes masks what a loss takes: int64, with `ignore_index` in place of `VOID`."""

    keeps_places = rowwise = True

    def __init__(self, ignore_index: int) -> None:
        self.ignore_index = ignore_index

    def apply(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        if y is None or (y.dtype == torch.int64 and self.ignore_index == VOID):
            return x, y
        if not y.is_cpu:
            return x, y.long().masked_fill(y == VOID, self.ignore_index)
        from datamodules.images.masks.painting import widen

        out = buffers.empty(y.shape, np.int64)
        widen(y.contiguous().numpy().ravel(), VOID, self.ignore_index, out.ravel())
        return x, torch.from_numpy(out)
