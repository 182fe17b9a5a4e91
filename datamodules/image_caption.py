"""Images with captions, for contrastive, captioning and text-to-image models."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any

from datamodules.base import BaseDataModule
from datamodules.captions.kind import CaptionedPhotos
from datamodules.images.crops.source import Interpolation, Resize
from datamodules.images.photos import PhotoArguments, Place, Table
from datamodules.images.pipeline import ImageArguments
from datamodules.images.properties import ImageProperties
from datamodules.images.quality.review import ReviewArguments
from datamodules.preparing.class_settings import ClassArguments


class ImageCaptionDataModule(
    PhotoArguments, ImageArguments, ReviewArguments, ClassArguments, BaseDataModule, ImageProperties
):
    """Images with captions, for contrastive, captioning and text-to-image models.

    A batch is `(x, captions)`, with a list of strings. With a `processor`, it is a dict for
    `model(**batch)`.

    Args:
        root: A folder of images, or of train, val and test folders. Or a table with the columns
            `image` and `caption`. Or a Hugging Face data set: an object, a name such as
            "owner/name", or parquet files.
        captions: Where the captions are, if that is not recognised: a table or COCO's JSON file,
            a list of such files or a dict of them by split, a DataFrame, a folder of text files,
            ".txt" for text files beside the images, or a column of a Hugging Face data set.
        processor: The Hub name, folder or object of a processor such as SigLIP's or CLIP's. It
            tokenises the captions, and sets the images' size, filter and normalisation.
        buckets: Batch images of similar aspect ratio together. True or a number of buckets gives
            ratios from 1:2 to 2:1, at the area of `image_size`. You can also list the sizes as
            (height, width), or the ratios.
        image_size: The side of a square, or height and width. By default that of a loaded
            checkpoint or the processor, else 224.
        caption_column: The column of captions, or a list of them, if not recognised.
        split_lines: Each line of a text file is a caption. False takes the whole file for one.
        max_length: The most tokens of a caption. By default the processor's limit.
        crop_scale: The least and the greatest share of the area that a random crop takes.
        resize: The evaluation view: the centre ("crop"), the whole image between bars ("pad"), or
            "stretch". By default that of a loaded checkpoint or the processor, else "crop".
        crop_pct: The share of each side that the evaluation view keeps. By default that of a
            loaded checkpoint or the processor, else 1.
        interpolation: "bilinear" or "bicubic". By default that of a loaded checkpoint or the
            processor, else "bilinear".
        normalize: "dataset", "imagenet", "unit", "raw", or (mean, std) on the 0 to 1 scale. By
            default the processor's, else measured on the training split.
        flip: Mirror half of the training images. It is off by default, because captions may
            mention left, right or lettering.
        thresholds: The scores from which images are flagged, by kind, or None for no check: those
            of image folders, "repeated caption" (2 images) and "suspect caption" (5.5).
        label_model: Flag "suspect caption" with this SigLIP model, given by Hub name or folder.
            True means "google/siglip-base-patch16-224".
    """

    kind_type = CaptionedPhotos
    location_arguments = ("captions",)

    root: Place
    captions: str | Path | Table | list[str] | dict[str, str] | None = None
    processor: Any = None
    buckets: bool | int | list[tuple[int, int]] | list[float] | None = None
    _: KW_ONLY
    image_size: int | tuple[int, int] | None = None
    batch_size: int = 64
    caption_column: str | list[str] | None = None
    split_lines: bool = True
    max_length: int | None = None
    crop_scale: tuple[float, float] = (0.9, 1.0)
    resize: Resize | None = None
    crop_pct: float | None = None
    interpolation: Interpolation | None = None
    normalize: str | Sequence[float | Sequence[float]] | None = None  # type: ignore[assignment]
    flip: bool = False
    thresholds: dict[str, float | None] | None = None
    label_model: bool | str | Path | None = None
