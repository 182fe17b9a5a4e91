"""Photos as people keep them: in folders, beside a label file, or in a Hugging Face data set."""

from dataclasses import KW_ONLY
from pathlib import Path

import torch
from PIL import Image

from datamodules.base import BaseDataModule
from datamodules.images.crops.source import Interpolation, Resize
from datamodules.images.crops.views import ViewArguments
from datamodules.images.folder_kind import ImageFolder
from datamodules.images.photos import PhotoArguments, Place
from datamodules.images.pipeline import ImageArguments
from datamodules.images.properties import ImageProperties
from datamodules.images.quality.review import ReviewArguments
from datamodules.preparing.arguments import in_use
from datamodules.preparing.class_settings import ClassArguments


class ImageFolderDataModule(
    ViewArguments,
    PhotoArguments,
    ImageArguments,
    ReviewArguments,
    ClassArguments,
    BaseDataModule,
    ImageProperties,
):
    """Any folder of images, cleaned and cached.

    Args:
        root: A folder of class folders, of train, val and test folders, or of plain images. Or a
            Hugging Face data set: an object, a name such as "owner/name", or parquet files.
        labels: A CSV, TSV, JSON or JSONL file with a row for each image, or a list of `path label`
            lines; or such files by split. For a data set, a column. By default, and in splits
            without a file, the folders' names. False for no labels.
        image_size: The side of a square, or height and width. By default that of a loaded
            checkpoint, else 224.
        classes: The classes to use, in label order. By default all, sorted as torchvision does.
        image_column: The column of file names or ids, if it is not recognised.
        label_column: The column of labels, or a list of 0/1 columns, if not recognised.
        label_separator: What divides several labels in one cell, or "" for nothing. By default
            told from the cells.
        task: "classification" says that the labels are classes, even if they look like masks,
            boxes, captions or measurements. By default such data is an error.
        crop_scale: The least and the greatest share of the area that a random crop takes.
        resize: The evaluation view: the centre ("crop"), the whole image between bars, or
            stretched. By default that of a loaded checkpoint, else "crop".
    """

    kind_type = ImageFolder

    root: Place
    labels: bool | str | Path | dict[str, str] | None = None
    image_size: int | tuple[int, int] | None = None
    _: KW_ONLY
    batch_size: int = 64
    classes: list[str] | None = None  # type: ignore[assignment]
    image_column: str | None = None
    label_column: str | list[str] | None = None
    label_separator: str | None = None
    task: str | None = None
    crop_scale: tuple[float, float] = (0.08, 1.0)
    resize: Resize | None = None

    @property
    def multi_label(self) -> bool:
        """Whether `y` is float32 rows of 0 and 1, for `binary_cross_entropy_with_logits`."""
        return self.model_metadata["multi_label"]

    def preprocess(self, image: str | Path | bytes | Image.Image) -> torch.Tensor:
        """An image as evaluation gives it, of shape (channels, height, width).

        With a checkpoint loaded, this needs none of the data.
        """
        statistics = self._restored.statistics if self._prepared is None else None
        if not statistics or "value_range" in self._kind.replaced(self._restored):
            statistics = self.statistics
        return self._kind.preprocess(image, self._context, statistics)

    @in_use("crop_pct")
    def _crop_pct(self) -> float:
        return self.model_metadata["crop_pct"]

    @in_use("interpolation")
    def _interpolation(self) -> Interpolation:
        return self.model_metadata["interpolation"]

    @in_use("resize")
    def _resize(self) -> Resize:
        return self.model_metadata["resize"]
