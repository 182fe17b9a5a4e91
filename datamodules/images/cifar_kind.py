"""CIFAR-10 as a kind of data."""

import os
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from datamodules.cache import Cache, Draft, Mapped, address_of
from datamodules.cache.listings import Listed
from datamodules.common import checks
from datamodules.errors import MissingFileError
from datamodules.images.cifar_files import find_copy, read_copy
from datamodules.images.pipeline import ImageArguments, ImagePipeline, ImageSplit
from datamodules.images.quality.kinds import SUSPECT_LABEL
from datamodules.images.quality.review import Review, ReviewArguments
from datamodules.images.small import Jitter, SmallImages
from datamodules.images.transform import ReadImage
from datamodules.images.viewer import ImageViewer, Moments
from datamodules.loading.rows import Rows
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import Numbered, SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.sources.contents import FileContents
from datamodules.sources.download import Remote, download
from datamodules.sources.files import File

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
ARCHIVE_NAME = "cifar-10-python.tar.gz"
ARCHIVE_MD5 = "c58f30108f718f92721af3b95e74349a"
MIRRORS = [
    Remote(f"https://www.cs.toronto.edu/~kriz/{ARCHIVE_NAME}", ARCHIVE_MD5),
    Remote(f"https://dataset.bj.bcebos.com/cifar/{ARCHIVE_NAME}", ARCHIVE_MD5),
]
_ARRAYS = ("images", "moments", "labels")


class CIFAR10(Kind):
    """A split's data is its images, and the mean and mean square of each."""

    flag_kinds = (SUSPECT_LABEL,)
    restorable = ("normalize",)

    def __init__(
        self,
        data_dir: str | os.PathLike,
        crop_padding: int,
        padding_mode: str,
        alternate_flip: bool,
        download: bool,
        images: ImageArguments,
        review: ReviewArguments,
    ) -> None:
        self.data_dir = File.at(
            data_dir if "://" in str(data_dir) else checks.path("data_dir", data_dir)
        )
        self.crop_padding = checks.whole_number("crop_padding", crop_padding, least=0)
        checks.number("crop_padding", crop_padding, below=32)
        self.padding_mode = checks.one_of("padding_mode", padding_mode, ("zeros", "reflect"))
        self.alternate_flip = checks.switch("alternate_flip", alternate_flip)
        self.download = checks.switch("download", download)
        self.pipeline, self.review = ImagePipeline(images), Review(review, self.flag_kinds)

    def check_settings(self, settings: Settings) -> None:
        self.review.check_drop(settings.drop)
        self.pipeline.check_augmentations(settings.classes.operations)

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        return {"classes": list(CLASSES), "channels": 3, "image_size": (32, 32)}

    def replaced(self, restored: Restored) -> Collection[str]:
        return self.pipeline.replaced

    def open(self, context: Context) -> Splits:
        cache, report = context.settings.cache, context.report
        address = cache.listings.listed("cifar10", None, partial(self._look, cache)).details
        if (entry := cache.reopen(address)) is None:
            raise MissingFileError(f"{address} is gone.")
        splits: Splits = {}
        for split in ("train", "test"):
            images, moments, labels = (entry.mapped(f"{split}-{name}.npy") for name in _ARRAYS)
            rows, names = Rows(len(labels)), Numbered(split, len(labels))
            fingerprint = entry.details[split]["fingerprint"]
            splits[split] = SplitData(
                (images, moments), rows, names, labels.array, None, fingerprint
            )
        if (counts := [len(split.rows) for split in splits.values()]) != [50_000, 10_000]:
            report.note(f"This copy has {sum(counts):,} of CIFAR-10's 60,000 images.")
        return splits

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return ImageViewer(items, context.classes, _reader, _moments_in_use)

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        return self.review.checks(viewer, context)

    def measure(self, train: SplitData[Any], context: Context) -> dict[str, Any]:
        return self.pipeline.measure(partial(_moments_in_use, train), channels=3)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, jitter = prepared.split(split), Jitter()
        if split == "train":
            jitter = Jitter(
                self.crop_padding if self.pipeline.crop else 0,
                self.padding_mode == "reflect",
                self.pipeline.flip,
                prepared.settings.seed if self.alternate_flip else None,
            )
        assert data.labels is not None
        images = ImageSplit(data, _reader(data), data.labels.astype(np.int64, copy=False))
        built_in = SmallImages(data.data[0], data.labels, jitter)
        return self.pipeline.batches(split, prepared, images, built_in)

    def _look(self, cache: Cache) -> Listed:
        files = find_copy(self.data_dir) or [self._download()]
        stamps = [file.stamp() for file in files]
        content = FileContents(files, stamps, [file.name for file in files])
        build = partial(_write_cache, files)
        entry = cache.entry("cifar10", str(self.data_dir), {}, stamps, build, content=content)
        return Listed(address_of(entry.folder))

    def _download(self) -> File:
        if not self.download or not self.data_dir.is_on_disk:
            raise MissingFileError(
                f"data_dir {self.data_dir} holds no CIFAR-10. Put {ARCHIVE_NAME} there, "
                "or set download=True for a local folder."
            )
        download(MIRRORS, Path(self.data_dir / ARCHIVE_NAME))
        return self.data_dir / ARCHIVE_NAME


def _reader(split: SplitData[tuple[Mapped, Mapped]]) -> ReadImage:
    return split.data[0].__getitem__


def _moments_in_use(split: SplitData[tuple[Mapped, Mapped]]) -> Moments:
    moments = split.data[1][split.rows.array()]
    return moments[:, 0], moments[:, 1]


def _write_cache(files: list[File], draft: Draft) -> dict[str, Any]:
    details = {}
    for split, (images, labels) in read_copy(files).items():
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
