"""Photos as people keep them: in folders, beside a label file, or in a Hugging Face data set."""

from dataclasses import KW_ONLY
from pathlib import Path

from datamodules.base import BaseDataModule
from datamodules.images.crops.source import Resize
from datamodules.images.folder_kind import ImageFolder, Place, Storage
from datamodules.images.pipeline import ImageArguments, image_shape
from datamodules.images.quality.review import ReviewArguments
from datamodules.preparing.arguments import in_use
from datamodules.preparing.class_settings import ClassArguments


class ImageFolderDataModule(ImageArguments, ReviewArguments, ClassArguments, BaseDataModule):
    """Any folder of images, cleaned and cached.

    Args:
        root: A folder of class folders, of train, val and test folders, or of plain images. Or a
            Hugging Face data set: an object, a name such as "owner/name", or parquet files.
        labels: A CSV, TSV, JSON or JSONL file with a row for each image, or a list of `path label`
            lines; or such files by split. For a data set, a column. By default, and in splits
            without a file, the folders' names. False for no labels.
        image_size: The side of a square, or height and width. By default that of a loaded
            checkpoint, else 224.
        val: Validation images that are not inside `root`.
        test: Test images that are not inside `root`.
        predict: Images to predict. By default the test images, else all.
        classes: The classes to use, in label order. By default all, sorted as torchvision does.
        image_column: The column of file names or ids, if it is not recognised.
        label_column: The column of labels, or a list of 0/1 columns, if not recognised.
        label_separator: What divides several labels in one cell, or "" for nothing. By default
            told from the cells.
        task: "classification" says that the labels are classes, even if they look like masks,
            boxes, captions or measurements. By default such data is an error.
        group_by: A column, or a regular expression on file names whose brackets capture the
            group. A group, such as one patient, stays on one side of the split.
        clean: False keeps duplicates, label conflicts and training copies of held-out images.
        crop_scale: The least and the greatest share of the area that a random crop takes.
        resize: The evaluation view: the centre ("crop"), the whole image between bars, or
            stretched. By default that of a loaded checkpoint, else "crop".
        channels: 3 for colour, or 1 for grey. By default that of a loaded checkpoint, else 3.
        value_range: The values of 16-bit and float images that become black and white. By
            default the least and the greatest in the training split.
        storage: Cache decoded pixels ("raw") or JPEGs, or read the originals every epoch
            ("none"). "auto" is raw up to 4 GB; past that, JPEG sources are cached as JPEG.
        max_size: The longest that a cached image's short side may be. By default twice
            `image_size`, and no limit with a transform.
        jpeg_quality: That of the JPEG cache, from 1 to 100.
    """

    kind_type = ImageFolder

    root: Place
    labels: bool | str | Path | dict[str, str] | None = None
    image_size: int | tuple[int, int] | None = None
    _: KW_ONLY
    batch_size: int = 64
    val: Place | None = None
    test: Place | None = None
    predict: Place | None = None
    classes: list[str] | None = None  # type: ignore[assignment]
    image_column: str | None = None
    label_column: str | list[str] | None = None
    label_separator: str | None = None
    task: str | None = None
    group_by: str | None = None
    clean: bool = True
    crop_scale: tuple[float, float] = (0.08, 1.0)
    resize: Resize | None = None
    channels: int | None = None
    value_range: tuple[float, float] | None = None
    storage: Storage = "auto"
    max_size: int | None = None
    jpeg_quality: int = 90

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width of the built-in view."""
        return image_shape(self.model_metadata)

    @property
    def in_channels(self) -> int:
        return self.image_shape[0]

    @property
    def mean(self) -> tuple[float, ...]:
        """What is subtracted from each channel, on the 0 to 1 scale."""
        return tuple(self.statistics["mean"])

    @property
    def std(self) -> tuple[float, ...]:
        """What each channel is then divided by."""
        return tuple(self.statistics["std"])

    @property
    def multi_label(self) -> bool:
        """Whether `y` is float32 rows of 0 and 1, for `binary_cross_entropy_with_logits`."""
        return self.model_metadata["multi_label"]

    @in_use("image_size")
    def _image_size(self) -> int | tuple[int, int]:
        _, height, width = self.image_shape
        return height if height == width else (height, width)

    @in_use("channels")
    def _channels(self) -> int:
        return self.in_channels

    @in_use("resize")
    def _resize(self) -> Resize:
        return self.model_metadata["resize"]
