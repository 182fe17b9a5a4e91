"""Photos as people keep them: in folders, beside a label file, or in a Hugging Face data set."""

from dataclasses import KW_ONLY
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image

from datamodules.base import BaseDataModule
from datamodules.images.crops.source import Resize
from datamodules.images.crops.views import ViewArguments
from datamodules.images.labels.kind import DEFAULT_CROP_SCALE, ImageFolder, LabelArguments
from datamodules.images.photos import PhotoArguments, Place, Table
from datamodules.images.pipeline import ImageArguments
from datamodules.images.properties import ImageProperties
from datamodules.images.quality.review import ReviewArguments
from datamodules.preparing.arguments import in_use
from datamodules.preparing.class_settings import ClassArguments

if TYPE_CHECKING:
    from datamodules.arrays.scaler import Scaler


class ImageFolderDataModule(  # type: ignore[misc]
    LabelArguments,
    ViewArguments,
    PhotoArguments,
    ImageArguments,
    ReviewArguments,
    ClassArguments,
    BaseDataModule,
    ImageProperties,
):
    """Photos for classification or regression, cleaned and cached.

    A batch is `(x, y)`. `x` is float32 of shape (batch, channels, height, width), and `y` holds
    int64 indices into `classes`, or float32 values in a regression. Your files are only read.

    Args:
        root: A folder of class folders, of train, val and test folders, or of plain images, or a
            list of such folders. Or a table with the columns `image` and `label`: a DataFrame, an
            Arrow table, or a CSV or parquet file. Or a Hugging Face data set: an object, a name
            such as "owner/name", or parquet files.
        labels: A CSV, TSV, JSON, JSONL or parquet file or a DataFrame with a row for each image,
            or a file of `path label` lines, or a dict with one of these for each split. If `root`
            is a table or a data set, the name of a column. Without it, the folders' names are the
            labels. False means that there are no labels.
        image_size: The side of a square, or height and width. By default that of a loaded
            checkpoint, else 224.
        crop: Crop at random in training. With False, training images are resized as in
            evaluation. By default True, but a regression is cropped only if `crop_scale` is set.
        flip: Mirror half of the training images. By default True, except in a regression.
        crop_scale: The least and the greatest share of the area that a random crop takes.
        resize: How evaluation fits an image to `image_size`: "crop" takes the centre, "pad" adds
            black bars, and "stretch" changes the aspect ratio. By default that of a loaded
            checkpoint, else "crop", or in a regression "stretch".
        channels: 3 for colour, 1 for grey, or the number of bands, such as 4 or 13, to train on all
            of them at full depth. By default that of a loaded checkpoint, else 3.
        full_depth: Crop 16-bit and float images as floats, without rounding them to 8 bits.
    """

    kind_type = ImageFolder
    location_arguments = ("labels",)

    root: Place
    labels: bool | str | Path | Table | dict[str, str | Table] | None = None
    image_size: int | tuple[int, int] | None = None
    _: KW_ONLY
    batch_size: int = 64
    crop: bool | None = None  # type: ignore[assignment]
    flip: bool | None = None  # type: ignore[assignment]
    crop_scale: tuple[float, float] = DEFAULT_CROP_SCALE
    resize: Resize | None = None
    channels: int | None = None
    full_depth: bool | None = None

    @property
    def multi_label(self) -> bool:
        """Whether `y` is float32 rows of 0 and 1, for `binary_cross_entropy_with_logits`."""
        return self.model_metadata["multi_label"]

    def preprocess(self, image: str | Path | bytes | Image.Image) -> torch.Tensor:
        """An image as evaluation gives it, of shape (channels, height, width).

        With a checkpoint loaded, this needs none of the data.
        """
        state = self._data_state
        statistics = None if state.is_prepared else state.restored.statistics
        if not statistics or "value_range" in state.kind.replaced(state.restored):
            statistics = self.statistics
        with state.reaching():
            return state.kind.preprocess(image, state.context, statistics)

    @property
    def target_names(self) -> list[str]:
        """The columns of `y` in a regression."""
        return list(self.model_metadata.get("target_names", ()))

    @property
    def num_outputs(self) -> int:
        """The number of classes, or of values to regress on."""
        return len(self.target_names) or self.num_classes

    @property
    def extra_classes(self) -> dict[str, list[str]]:
        """For each extra column of text, the text that each number in a batch stands for."""
        forms = self.model_metadata.get("extras", {})
        return {name: list(form) for name, form in forms.items() if not isinstance(form, str)}

    def measure_targets(self) -> "Scaler":
        """A scaler that standardises the regression targets. Batches hold them unscaled."""
        from datamodules.arrays.scaler import Scaler

        train = self.prepared.split("train")
        values = train.data.target.for_batches[train.rows.array()].astype(np.float64)
        deviations = values.std(0)
        return Scaler(values.mean(0), np.where(deviations > 0, deviations, 1))

    def run_settings(self) -> dict[str, object]:
        return super().run_settings() | {"crop": self.crop, "flip": self.flip}

    @in_use("crop")
    def _crop(self) -> bool:
        return self._data_state.kind.pipeline.crop

    @in_use("flip")
    def _flip(self) -> bool:
        return self._data_state.kind.pipeline.flip

    @in_use("task")
    def _task(self) -> str | None:
        if self.target_names:
            return "regression"
        return "classification" if self.classes else None
