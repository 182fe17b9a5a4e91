"""Photos as people keep them: in folders, beside a label file, or in a Hugging Face data set."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from datamodules.common import checks
from datamodules.images import folder_arguments
from datamodules.images.crops.source import Crops, Resize, View
from datamodules.images.folder_part import Images, deep_range, unit_moments
from datamodules.images.listing import locate
from datamodules.images.listing.folders import Vanished
from datamodules.images.listing.label_join import ColumnChoice
from datamodules.images.listing.listing import Listing
from datamodules.images.quality import faults, kinds
from datamodules.images.quality.module import ReviewedImageDataModule
from datamodules.images.quality.near_duplicates import NearDuplicates
from datamodules.images.transform import ReadImage
from datamodules.loading import run
from datamodules.loading.source import Source, Split
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import SplitData, Splits

if TYPE_CHECKING:
    from datamodules.images.crops.reader import Reader
    from datamodules.images.storage.ingest import Preparation

Storage = Literal["auto", "raw", "jpeg", "none"]
Place = str | Path | list[str] | locate.HubData


class ImageFolderDataModule(ReviewedImageDataModule):
    """Any folder of images, cleaned and cached. It takes every image argument too.

    Args:
        root: A folder of class folders, of train, val and test folders, or of plain images. Or a
            Hugging Face data set: an object, a name such as "owner/name", or parquet files.
        labels: A CSV, TSV, JSON or JSONL file with a row for each image, or such files by split.
            For a data set, a column. By default the folders' names; False for no labels.
        image_size: The side of a square, or height and width.
        batch_size: Samples a batch on each device.
        val: Validation images that are not inside `root`.
        test: Test images that are not inside `root`.
        predict: Images to predict. By default the test images, else all.
        classes: The classes to use, in label order. By default all, sorted as torchvision does.
        image_column: The column of file names or ids, if it is not recognised.
        label_column: The column of labels, or a list of 0/1 columns, if not recognised.
        label_separator: What divides several labels in one cell, or "" for nothing. By default
            told from the cells.
        group_by: A column, or a regular expression on file names whose brackets capture the
            group. A group, such as one patient, stays on one side of the split.
        clean: False keeps duplicates, label conflicts and training copies of held-out images.
        crop_scale: The least and the greatest share of the area that a random crop takes.
        resize: The evaluation view: the centre, the whole image between bars, or stretched.
        channels: 3 for colour, or 1 for grey.
        value_range: The values of 16-bit and float images that become black and white. By
            default the least and the greatest in the training split.
        storage: Cache decoded pixels ("raw") or JPEGs, or read the originals every epoch
            ("none"). "auto" is raw up to 4 GB; past that, JPEG sources are cached as JPEG.
        max_size: The longest that a cached image's short side may be. By default twice
            `image_size`, and no limit with a transform.
        jpeg_quality: That of the JPEG cache, from 1 to 100.
    """

    flag_kinds = (*kinds.KINDS, "no group", "shared group")

    def __init__(
        self,
        root: Place,
        labels: bool | str | Path | dict[str, str] | None = None,
        image_size: int | tuple[int, int] = 224,
        batch_size: int = 64,
        val: Place | None = None,
        test: Place | None = None,
        predict: Place | None = None,
        classes: list[str] | None = None,
        image_column: str | None = None,
        label_column: str | list[str] | None = None,
        label_separator: str | None = None,
        group_by: str | None = None,
        clean: bool = True,
        crop_scale: tuple[float, float] = (0.08, 1.0),
        resize: Resize = "crop",
        channels: int = 3,
        value_range: tuple[float, float] | None = None,
        storage: Storage = "auto",
        max_size: int | None = None,
        jpeg_quality: int = 90,
        **options: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, **options)
        self.root, self.labels = root, labels
        self._places = locate.locate_all(
            root, labels, {"val": val, "test": test, "predict": predict}
        )
        self._columns = ColumnChoice(image_column, label_column, label_separator, group_by)
        self._given_classes = folder_arguments.class_names(classes)
        self._given_facts = {
            "image_size": folder_arguments.height_and_width(image_size),
            "channels": checks.one_of("channels", channels, (1, 3)),
            "resize": checks.one_of("resize", resize, get_args(Resize)),
            "value_range": folder_arguments.value_range(value_range),
        }
        self.clean = checks.switch("clean", clean)
        self.crop_scale = folder_arguments.crop_scale(crop_scale)
        self.storage = checks.one_of("storage", storage, get_args(Storage))
        self.max_size = checks.optional_whole_number("max_size", max_size)
        self.jpeg_quality = checks.whole_number("jpeg_quality", jpeg_quality)
        checks.number("jpeg_quality", jpeg_quality, least=1, below=101)
        # A Trainer that only predicts is not stopped by faults that would matter in training.
        self._only_predicts: bool | None = None

    @property
    def image_shape(self) -> tuple[int, int, int]:
        height, width = self._fact("image_size")
        return self._fact("channels"), height, width

    @property
    def image_size(self) -> int | tuple[int, int]:
        """That of a loaded checkpoint, else the argument."""
        _, height, width = self.image_shape
        return height if height == width else (height, width)

    @property
    def multi_label(self) -> bool:
        """Whether `y` is float32 rows of 0 and 1, for `binary_cross_entropy_with_logits`."""
        restored = self._restored_fact("multi_label")
        return self._listing.multi_label if restored is None else restored

    @property
    def statistics(self) -> dict[str, Any]:
        if "statistics" not in self._restored:
            self._open_all_splits()
        return super().statistics

    def setup(self, stage: str | None = None) -> None:
        if stage != "predict":
            self._open_all_splits()
        elif self._only_predicts is None and self._opened is None:
            self._only_predicts = True
        super().setup(stage)

    @cached_property
    def _listing(self) -> Listing:
        known = self._given_classes or ()
        return locate.list_images(self._places, self.labels, self._columns, self.cache.root, known)

    @cached_property
    def _listed_classes(self) -> list[str]:
        return self._given_classes or self._listing.classes()

    def _list_classes(self) -> Sequence[str]:
        return self._listed_classes

    def _fact(self, name: str) -> Any:
        return self._restored_fact(name, self._given_facts[name])

    def _facts(self) -> dict[str, Any]:
        facts = {name: self._fact(name) for name in self._given_facts}
        return {**super()._facts(), **facts, "multi_label": self.multi_label}

    def _preparation(self) -> "Preparation":
        from datamodules.images.storage.ingest import Preparation

        channels, *size = self.image_shape
        transformed = self.transform is not None or self.eval_transform is not None
        max_size = self.max_size or (None if transformed else 2 * max(size))
        return Preparation(max_size, channels, self._fact("value_range"), self.jpeg_quality)

    def _open(self, report: Report) -> Splits:
        try:
            return self._open_listing(report)
        except Vanished:  # The listing may be as old as the first look at `classes`.
            del self._listing
            return self._open_listing(report)

    def _open_listing(self, report: Report) -> Splits:
        from datamodules.images import cleaning, splits
        from datamodules.images.storage import build, unused

        listing, classes = self._listing, self.classes
        if self._only_predicts is None and (trainer := run.running(self.trainer)):
            self._only_predicts = trainer.state.fn == "predict"
        if not self._only_predicts:  # Before the slow part.
            origin = "argument" if self._given_classes else "data"
            restored = classes != self._listed_classes
            cleaning.check_classes(listing, classes, "checkpoint" if restored else origin)
        images = build.open_store(self.cache, listing, self._preparation(), self.storage)
        unused.note_unused_parts(images, listing, report)
        if self._only_predicts:
            return {"predict": splits.prediction_part(listing, images, report)}
        near = NearDuplicates.of(self.cache, images, self.thresholds[kinds.NEAR_DUPLICATE])
        parts = splits.training_parts(
            listing, images, classes, self.clean, self._columns.group_by, near.groups, report
        )
        side = min(self.image_shape[1:])
        ranks = faults.flag_faults(parts, images.records, side, self.thresholds, report)
        near.flag(parts, listing, ranks, report)
        return parts

    def _pixel_versions(self, part: SplitData[Images]) -> tuple[str, np.ndarray]:
        store = part.data.store
        return store.name, store.records["file_hash"]

    def _open_all_splits(self) -> None:
        if self._only_predicts:
            self._opened = None
        self._only_predicts = False

    def _part(self, split: Split) -> SplitData[Images]:
        if split != "predict":
            self._open_all_splits()
        return super()._part(split)

    def _summarise(self, parts: Splits, report: Report) -> None:
        from datamodules.images import splits

        super()._summarise(parts, report)
        images: Images = parts["predict"].data
        if "predict" not in report.counts:
            everything = splits.prediction_part(images.listing, images.store)
            excluded = everything.find(self.exclude) if self.exclude else ()
            parts["predict"] = everything.without(np.array(list(excluded), np.int64))
        if "train" in parts and (found := self._deep_range(parts["train"])):
            low, high = self._restored.get("statistics", {}).get("value_range") or found
            report.note(
                f"Deep images run from {low:g} (black) to {high:g} (white); see value_range."
            )

    def _deep_range(self, part: SplitData[Images]) -> tuple[float, float] | None:
        return deep_range(part.data.store.records, part.rows.array())

    def _measure(self, train: SplitData[Images]) -> dict[str, Any]:
        return {**super()._measure(train), "value_range": self._deep_range(train)}

    def _channel_moments(self, part: SplitData[Images]) -> tuple[np.ndarray, np.ndarray]:
        return unit_moments(part.data.store.records, part.rows.array(), self.image_shape[0])

    def _targets(self, part: SplitData[Images]) -> np.ndarray | None:
        return part.data.targets

    def _reader(self, part: SplitData[Images]) -> "Reader":
        from datamodules.images.crops.reader import Reader

        images = part.data
        originals = images.listing.originals if self.storage == "none" else None
        # If training had no deep image, those of other splits can only be scaled by their own.
        scale = self.statistics.get("value_range") or deep_range(images.store.records) or (0, 255)
        return Reader(images.store, originals, self._preparation(), scale)

    def _pixels(self, split: Split, part: SplitData[Images]) -> Source:
        training = split == "train"
        crop_scale = self.crop_scale if training and self.crop else None
        view = View(self.image_shape, self._fact("resize"), crop_scale, training and self.flip)
        # With nothing left to do to the pixels, they are written in their final layout at once.
        is_final = self.normalize == "raw" and not (training and self._training_ops())
        targets = None if split == "predict" else self._targets(part)
        return Crops(self._reader(part), view, targets, is_final and not self.channels_last)

    def _image_reader(self, part: SplitData[Images]) -> ReadImage:
        return self._reader(part).whole
