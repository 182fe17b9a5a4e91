"""CIFAR-10 (Krizhevsky, Nair and Hinton; see Krizhevsky 2009)."""

import os
from functools import partial
from typing import Any, Literal

import numpy as np
import xxhash

from datamodules.cache import Draft, Mapped, file_stamp
from datamodules.common import checks
from datamodules.errors import MissingFileError
from datamodules.images.cifar_files import Copy, find_copy
from datamodules.images.quality.module import ReviewedImageDataModule
from datamodules.images.small import Jitter, SmallImages
from datamodules.images.transform import ReadImage
from datamodules.loading.rows import Rows
from datamodules.loading.source import Source, Split
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import Numbered, SplitData, Splits
from datamodules.sources.download import Remote, download

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
ARCHIVE_NAME = "cifar-10-python.tar.gz"
ARCHIVE_MD5 = "c58f30108f718f92721af3b95e74349a"
MIRRORS = [
    Remote(f"https://www.cs.toronto.edu/~kriz/{ARCHIVE_NAME}", ARCHIVE_MD5),
    Remote(f"https://dataset.bj.bcebos.com/cifar/{ARCHIVE_NAME}", ARCHIVE_MD5),
]


class CIFAR10DataModule(ReviewedImageDataModule):
    """CIFAR-10, from a copy in `data_dir` or downloaded. It takes every image argument too.

    Validation images are held out from the training set. Test and predict use the test set.

    Args:
        data_dir: Holds the Python, binary or parquet files, or their archive, or is to get them.
        batch_size: Samples a batch on each device.
        crop_padding: The random crop shifts an image by up to this many pixels.
        padding_mode: What a shift brings in: black, or the mirrored edge.
        alternate_flip: Mirror each image in every other epoch rather than at random, so that two
            epochs always show both sides.
        download: Download the data if there is no copy.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike = "data",
        batch_size: int = 128,
        crop_padding: int = 4,
        padding_mode: Literal["zeros", "reflect"] = "zeros",
        alternate_flip: bool = False,
        download: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, **options)
        self.data_dir = checks.path("data_dir", data_dir)
        self.crop_padding = checks.whole_number("crop_padding", crop_padding, least=0)
        checks.number("crop_padding", crop_padding, below=32)
        self.padding_mode = checks.one_of("padding_mode", padding_mode, ("zeros", "reflect"))
        self.alternate_flip = checks.switch("alternate_flip", alternate_flip)
        self.download = checks.switch("download", download)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return 3, 32, 32

    def _list_classes(self) -> tuple[str, ...]:
        return CLASSES

    def _open(self, report: Report) -> Splits:
        copy = self._find_or_download()
        build = partial(_write_cache, copy)
        entry = self.cache.entry("cifar10", str(self.data_dir), {}, file_stamp(copy.files), build)
        parts: Splits = {}
        for split in ("train", "test"):
            images, moments, labels = (entry.mapped(f"{split}-{name}.npy") for name in _ARRAYS)
            rows, names = Rows(len(labels)), Numbered(split, len(labels))
            fingerprint = entry.details[split]["fingerprint"]
            parts[split] = SplitData(
                (images, moments), rows, names, labels.array, None, fingerprint
            )
        if (counts := [len(part.rows) for part in parts.values()]) != [50_000, 10_000]:
            report.note(f"This copy has {sum(counts):,} of CIFAR-10's 60,000 images.")
        return parts

    def _find_or_download(self) -> Copy:
        if copy := find_copy(self.data_dir):
            return copy
        if not self.download:
            raise MissingFileError(
                f"data_dir {self.data_dir} holds no CIFAR-10. Put {ARCHIVE_NAME} there, "
                "or set download=True."
            )
        download(MIRRORS, self.data_dir / ARCHIVE_NAME)
        return Copy([self.data_dir / ARCHIVE_NAME])

    def _pixels(self, split: Split, part: SplitData[tuple[Mapped, Mapped]]) -> Source:
        jitter = Jitter(
            self.crop_padding * self.crop,
            self.padding_mode == "reflect",
            self.flip,
            self.seed if self.alternate_flip else None,
        )
        assert part.labels is not None
        return SmallImages(part.data[0], part.labels, jitter if split == "train" else Jitter())

    def _image_reader(self, part: SplitData[tuple[Mapped, Mapped]]) -> ReadImage:
        return part.data[0].__getitem__

    def _channel_moments(
        self, part: SplitData[tuple[Mapped, Mapped]]
    ) -> tuple[np.ndarray, np.ndarray]:
        moments = part.data[1][part.rows.array()]
        return moments[:, 0], moments[:, 1]


_ARRAYS = ("images", "moments", "labels")


def _write_cache(copy: Copy, draft: Draft) -> dict[str, Any]:
    details = {}
    for split, (images, labels) in copy.read().items():
        draft.require_space(images.nbytes)
        moments = np.concatenate(
            [_moments(images[i : i + 256]) for i in range(0, len(images), 256)]
        )
        for name, array in zip(_ARRAYS, (images, moments, labels), strict=True):
            np.save(draft.folder / f"{split}-{name}.npy", array)
        fingerprint = xxhash.xxh3_64_hexdigest(images.data) + xxhash.xxh3_64_hexdigest(labels.data)
        details[split] = {"count": len(labels), "fingerprint": fingerprint}
    return details


def _moments(images: np.ndarray) -> np.ndarray:
    """Each image's mean and mean square by channel: (images, 2, 3)."""
    pixels = images.reshape(len(images), -1, 3).astype(np.float64)
    ones = np.ones(pixels.shape[1])
    sums = np.stack([ones @ pixels / 255, ones @ np.square(pixels) / 255**2], axis=1)
    return sums / len(ones)
