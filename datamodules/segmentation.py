"""Images with a class for each pixel, in the layouts in which such sets are downloaded."""

from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from augment.fields import VOID
from datamodules.base import BaseDataModule
from datamodules.errors import DataError
from datamodules.images.crops.source import View
from datamodules.images.masks.kind import MaskArguments, Segmentation, naming_in
from datamodules.images.masks.target import Masks
from datamodules.images.photos import PhotoArguments, Place, Table
from datamodules.images.pipeline import ImageArguments
from datamodules.images.properties import ImageProperties
from datamodules.loading.source import Split
from datamodules.preparing.class_settings import ClassArguments


class SegmentationDataModule(  # type: ignore[misc]
    MaskArguments, PhotoArguments, ImageArguments, ClassArguments, BaseDataModule, ImageProperties
):
    """Images with a class for each pixel, from mask images, polygons or run-length encodings.

    A batch is `(x, y)`. `y` is int64 of shape (batch, height, width), for `F.cross_entropy`.

    Args:
        root: A folder of images and their masks, with or without train, val and test folders, or
            a COCO or CSV file in that folder. Or a table with the columns `image` and `mask`. Or
            a Hugging Face data set: an object, a name such as "owner/name", or parquet files.
        masks: Where the masks are, if their names are not conventional: a folder, an ending such
            as "_mask", a COCO file or a table of run lengths, such files by split, or a column.
        image_size: The side of a square, or height and width. By default that of a loaded
            checkpoint, else 512.
        ignore_index: The value in `y` of void pixels and padding, which the loss should ignore.
        crop_scale: The least and the greatest share of the area that a random crop takes.
        thresholds: The scores from which images are flagged, by kind, as for image folders.
    """

    kind_type = Segmentation
    location_arguments = ("masks",)

    root: Place
    masks: str | Path | Table | dict[str, str] | None = None
    image_size: int | tuple[int, int] | None = None
    ignore_index: int = VOID
    _: KW_ONLY
    batch_size: int = 16
    crop_scale: tuple[float, float] = (0.25, 1.0)
    thresholds: dict[str, float | None] | None = None

    @property
    def mask_values(self) -> dict[int | str, str | None]:
        """The class of each value or category in the masks, or None for void."""
        return naming_in(self.model_metadata)

    def original_mask(self, index: int, split: Split = "val") -> torch.Tensor:
        """A sample's `y` at the size of its original image. `index` is as for `to_original`."""
        data, row = self._locate(index, split)
        if not isinstance(data.target, Masks) or not data.target.has_mask(row):
            raise DataError(f"{self.items(index, split)} has no mask.")
        parts = data.target.parts(row, data.store.records["original_shape"][row])
        return torch.from_numpy(parts["mask"]).long()

    def to_original(self, output: torch.Tensor, index: int, split: Split = "val") -> torch.Tensor:
        """Undoes the resizing and padding, and gives the class of each original pixel.

        Args:
            output: For one sample: logits (classes, height, width), or classes (height, width).
                It may be smaller than `image_size`, as SegFormer's is.
            index: The sample's position in the split's loader or, when predicting, the index
                that came with its batch.
            split: The split that the sample is from.
        """
        if self.eval_transform is not None:
            raise DataError(
                "What eval_transform does to an image cannot be undone. Leave it out, to get "
                "results in the original image's coordinates."
            )
        data, row = self._locate(index, split)
        record, view = data.store.records[row], View(self.image_shape, "pad")
        top, left, height, width = view.draw(record["shape"][None], np.random.default_rng(0))[2][0]
        are_logits = output.ndim == 3
        mode = "bilinear" if are_logits else "nearest-exact"
        planes = (output if are_logits else output[None])[None].float()
        planes = F.interpolate(planes, view.shape[1:], mode=mode)
        planes = planes[..., top : top + height, left : left + width]
        size = record["original_shape"].tolist()
        if not are_logits:
            return F.interpolate(planes, size, mode=mode)[0, 0].long()
        # A class at a time, since all classes of a large photo would take gigabytes.
        best = planes.new_full(size, -torch.inf)
        labels = torch.zeros_like(best, dtype=torch.int64)
        for label, plane in enumerate(planes.split(1, dim=1)):
            logits = F.interpolate(plane, size, mode=mode)[0, 0]
            labels.masked_fill_(logits > best, label)
            best = torch.maximum(best, logits)
        return labels

    def _locate(self, index: int, split: Split) -> tuple[Any, int]:
        self.items(index, split)  # This refuses an index that the split lacks.
        data = self._data_state.prepared_for(split).split(split)
        return data.data, int(index if split == "predict" else data.rows.take(np.array([index]))[0])
