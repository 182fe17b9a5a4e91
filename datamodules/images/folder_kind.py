"""Image folders as a kind of data: list, cache, clean, and crop."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from datamodules.common import checks
from datamodules.images import folder_arguments
from datamodules.images.crops.source import Crops, Resize, View
from datamodules.images.folder_data import Images, deep_range, unit_moments
from datamodules.images.listing import locate
from datamodules.images.listing.folders import Vanished
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.options import LabelOptions
from datamodules.images.pipeline import ImageArguments, ImagePipeline, ImageSplit, image_shape
from datamodules.images.quality import faults, kinds
from datamodules.images.quality.near_duplicates import NearDuplicates
from datamodules.images.quality.review import Review, ReviewArguments
from datamodules.images.transform import ReadImage
from datamodules.images.viewer import FolderViewer, Moments
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.targets.classes import check_class_names

if TYPE_CHECKING:
    from datamodules.images.crops.reader import Reader
    from datamodules.images.storage.ingest import Preparation

Storage = Literal["auto", "raw", "jpeg", "none"]
Place = str | Path | list[str] | locate.HubData

_DEFAULT_VIEW = {"image_size": (224, 224), "channels": 3, "resize": "crop", "value_range": None}


class ImageFolder(Kind):
    """All splits share one listing and one store of pixels."""

    flag_kinds = (*kinds.KINDS, "no group", "shared group")
    restorable = ("normalize", "classes", *_DEFAULT_VIEW)

    def __init__(
        self,
        root: Place,
        labels: Any,
        image_size: int | tuple[int, int] | None,
        val: Place | None,
        test: Place | None,
        predict: Place | None,
        classes: list[str] | None,
        image_column: str | None,
        label_column: str | list[str] | None,
        label_separator: str | None,
        task: str | None,
        group_by: str | None,
        clean: bool,
        crop_scale: tuple[float, float],
        resize: Resize | None,
        channels: int | None,
        value_range: tuple[float, float] | None,
        storage: Storage,
        max_size: int | None,
        jpeg_quality: int,
        images: ImageArguments,
        review: ReviewArguments,
    ) -> None:
        others = {"val": val, "test": test, "predict": predict}
        self.labels, self.places = labels, locate.locate_all(root, labels, others)
        classes = check_class_names(classes)
        self.options = LabelOptions(
            image_column, label_column, label_separator, group_by, task, classes or ()
        )
        given = {
            "classes": classes,
            "image_size": folder_arguments.height_and_width(image_size),
            "channels": checks.one_of("channels", channels, (1, 3, None)),
            "resize": checks.one_of("resize", resize, (*get_args(Resize), None)),
            "value_range": folder_arguments.value_range(value_range),
        }
        self.given: dict[str, Any] = {k: value for k, value in given.items() if value is not None}
        self.clean = checks.switch("clean", clean)
        self.crop_scale = folder_arguments.crop_scale(crop_scale)
        self.storage = checks.one_of("storage", storage, get_args(Storage))
        self.max_size = checks.optional_whole_number("max_size", max_size)
        self.jpeg_quality = checks.whole_number("jpeg_quality", jpeg_quality)
        checks.number("jpeg_quality", jpeg_quality, least=1, below=101)
        self.pipeline, self.review = ImagePipeline(images), Review(review, self.flag_kinds)
        self._listing: Listing | None = None

    def check_settings(self, settings: Settings) -> None:
        self.review.check_drop(settings.drop)
        self.pipeline.check_augmentations(settings.classes.operations)

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        metadata = {**_DEFAULT_VIEW, **restored.metadata, **self.given}
        if "classes" not in metadata:
            self.listing(settings).raise_objection()
            metadata["classes"] = self.listing(settings).classes()
        if "multi_label" not in metadata:
            metadata["multi_label"] = self.listing(settings).multi_label
        return metadata

    def replaced(self, restored: Restored) -> Collection[str]:
        changed = [
            name
            for name, value in self.given.items()
            if name in restored.metadata and restored.metadata[name] != value
        ]
        if "channels" in changed or "value_range" in changed:
            changed += ["mean", "std", "value_range"]
        return [*changed, *self.pipeline.replaced]

    def listing(self, settings: Settings) -> Listing:
        if self._listing is None:
            self._listing = locate.list_images(
                self.places, self.labels, self.options, settings.cache, settings.ignore
            )
        return self._listing

    def open(self, context: Context) -> Splits:
        try:
            return self._open_listing(context)
        except Vanished:  # The listing may be as old as the first look at `classes`.
            self._listing = None
            return self._open_listing(context)

    def _open_listing(self, context: Context) -> Splits:
        from datamodules.images import cleaning, splits
        from datamodules.images.storage import build, unused

        listing, classes = self.listing(context.settings), context.classes
        cache, report, thresholds = context.settings.cache, context.report, self.review.thresholds
        if not context.only_predicts:  # Before the slow part.
            listing.raise_objection()
            listing.encode_accents_like(classes)
            origin = "data" if classes == listing.classes() else "checkpoint"
            cleaning.check_classes(
                listing, classes, "argument" if "classes" in self.given else origin
            )
        images = build.open_store(cache, listing, self._preparation(context), self.storage)
        unused.note_unused_parts(images, listing, report)
        if context.only_predicts:
            return {"predict": splits.prediction_split(listing, images, report)}
        near = NearDuplicates.of(cache, images, thresholds[kinds.NEAR_DUPLICATE])
        found = splits.training_splits(
            listing, images, classes, self.clean, self.options.group_by, near.groups, report
        )
        side = min(context.metadata["image_size"])
        ranks = faults.flag_faults(found, images.records, side, thresholds, report)
        near.flag(found, listing, ranks, report)
        readable = splits.prediction_split(listing, images).rows
        return {name: replace(split, rows_to_predict=readable) for name, split in found.items()}

    def viewer(self, items: Splits, context: Context) -> Viewer:
        def read_image(split: SplitData[Images]) -> ReadImage:
            scale = context.restored.statistics.get("value_range")
            return self.reader(split, context, scale or _deep_range(items.get("train"))).whole

        moments = partial(_moments, channels=context.metadata["channels"])
        return FolderViewer(items, context.classes, read_image, moments)

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        return self.review.checks(viewer, context)

    def measure(self, train: SplitData[Images], context: Context) -> dict[str, Any]:
        channels = context.metadata["channels"]
        scale = self.pipeline.measure(partial(_moments, train, channels), channels)
        return {**scale, "value_range": _deep_range(train)}

    def notes(self, prepared: Prepared) -> Iterator[str]:
        if found := _deep_range(prepared.splits.get("train")):
            low, high = prepared.statistics.get("value_range") or found
            yield f"Deep images run from {low:g} (black) to {high:g} (white); see value_range."

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, pipeline, training = prepared.split(split), self.pipeline, split == "train"
        reader = self.reader(data, prepared, prepared.statistics.get("value_range"))
        crop_scale = self.crop_scale if training and pipeline.crop else None
        shape, resize = image_shape(prepared.metadata), prepared.metadata["resize"]
        view = View(shape, resize, crop_scale, training and pipeline.flip)
        # With nothing left to do to the pixels, they are written in their final layout at once.
        is_augmented = training and prepared.settings.classes.operations
        is_final = pipeline.is_raw(prepared.restored) and not is_augmented
        targets = None if split == "predict" else data.data.targets
        crops = Crops(reader, view, targets, is_final and not pipeline.channels_last)
        return pipeline.batches(split, prepared, ImageSplit(data, reader.whole, targets), crops)

    def reader(
        self, split: SplitData[Images], context: Context, value_range: tuple[float, float] | None
    ) -> "Reader":
        """`value_range` is that of the deep images in training, if it had any."""
        from datamodules.images.crops.reader import Reader

        images = split.data
        originals = images.listing.originals if self.storage == "none" else None
        # If training had no deep image, those of other splits can only be scaled by their own.
        scale = value_range or deep_range(images.store.records) or (0, 255)
        return Reader(images.store, originals, self._preparation(context), scale)

    def _preparation(self, context: Context) -> "Preparation":
        from datamodules.images.storage.ingest import Preparation

        channels, *size = image_shape(context.metadata)
        max_size = self.max_size or (None if self.pipeline.has_transform else 2 * max(size))
        return Preparation(max_size, channels, context.metadata["value_range"], self.jpeg_quality)


def _deep_range(split: SplitData[Images] | None) -> tuple[float, float] | None:
    return deep_range(split.data.store.records, split.rows.array()) if split else None


def _moments(split: SplitData[Images], channels: int) -> Moments:
    return unit_moments(split.data.store.records, split.rows.array(), channels)
