"""CIFAR-10 (Krizhevsky, Nair and Hinton; see Krizhevsky 2009)."""

import os
from dataclasses import KW_ONLY
from typing import Literal

from datamodules.base import BaseDataModule
from datamodules.images.cifar_kind import CIFAR10
from datamodules.images.pipeline import ImageArguments
from datamodules.images.properties import PixelProperties
from datamodules.images.quality.review import ReviewArguments
from datamodules.preparing.class_settings import ClassArguments


class CIFAR10DataModule(
    ImageArguments, ReviewArguments, ClassArguments, BaseDataModule, PixelProperties
):
    """CIFAR-10, from a copy in `data_dir` or downloaded.

    Validation images are held out from the training set. Test and predict use the test set.

    Args:
        data_dir: The folder with the Python, binary or parquet files, or with their archive. A
            download is saved here.
        crop_padding: The random crop shifts an image by up to this many pixels.
        padding_mode: Pad for that crop with black ("zeros") or with the mirrored edge ("reflect").
        alternate_flip: Mirror each image in every other epoch rather than at random, so that two
            epochs always show both sides.
        download: Download the data if there is no copy.
    """

    kind_type = CIFAR10
    machine_arguments = ("download",)

    data_dir: str | os.PathLike = "data"
    _: KW_ONLY
    batch_size: int = 128
    crop_padding: int = 4
    padding_mode: Literal["zeros", "reflect"] = "zeros"
    alternate_flip: bool = False
    download: bool = True
