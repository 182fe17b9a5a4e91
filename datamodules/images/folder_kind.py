"""Image folders as a kind of data: list, cache, clean, and crop."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, get_args

import torch

from datamodules.common import checks
from datamodules.images.crops.source import Crops, Resize, View
from datamodules.images.crops.views import DEFAULT_VIEW, ViewArguments, Views
from datamodules.images.folder_data import Images
from datamodules.images.listing import locate
from datamodules.images.listing.folders import Vanished
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.options import LabelOptions
from datamodules.images.photos import FLAG_KINDS, RESTORABLE, PhotoArguments, Photos, Place
from datamodules.images.pipeline import ImageArguments, ImagePipeline, ImageSplit
from datamodules.images.quality.review import Review, ReviewArguments
from datamodules.images.viewer import FolderViewer
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.targets.classes import check_class_names
from datamodules.targets.spelling import notes_on_odd_classes


class ImageFolder(Kind):
    """All splits share one listing and one store of pixels."""

    flag_kinds = FLAG_KINDS
    restorable = (*RESTORABLE, "classes", "resize", *DEFAULT_VIEW)
    adjustable = ("image_size",)

    def __init__(
        self,
        root: Place,
        labels: Any,
        image_size: int | tuple[int, int] | None,
        classes: list[str] | None,
        image_column: str | None,
        label_column: str | list[str] | None,
        label_separator: str | None,
        task: str | None,
        crop_scale: tuple[float, float],
        resize: Resize | None,
        photos: PhotoArguments,
        images: ImageArguments,
        review: ReviewArguments,
        views: ViewArguments,
    ) -> None:
        self.pipeline, self.review = ImagePipeline(images), Review(review, self.flag_kinds)
        self.views = Views(views, crop_scale, self.pipeline)
        self.photos = Photos(
            photos,
            self.pipeline,
            self.review,
            image_size,
            default_size=224,
            longest_view=self.views.longest_side,
        )
        self.root, self.labels = root, labels
        classes = check_class_names(classes)
        self.options = LabelOptions(
            image_column, label_column, label_separator, photos.group_by, task, classes or ()
        )
        chosen = {
            "classes": classes,
            "resize": checks.one_of("resize", resize, (*get_args(Resize), None)),
            **self.views.chosen,
        }
        self.chosen: dict[str, Any] = {k: value for k, value in chosen.items() if value is not None}
        self._listing: Listing | None = None

    @cached_property
    def places(self) -> dict[str, Any]:
        return locate.locate_all(self.root, self.labels, self.photos.other_places)

    def check_paths(self) -> None:
        _ = self.places

    def check_settings(self, settings: Settings) -> None:
        self.views.check_settings(settings)
        self.review.check_drop(settings.drop)
        self.pipeline.check_augmentations(settings.classes.operations)

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        metadata = {
            "resize": "crop",
            **DEFAULT_VIEW,
            **self.photos.describe(restored),
            **self.chosen,
        }
        if "classes" not in metadata:
            self.listing(settings).raise_objection()
            metadata["classes"] = self.listing(settings).classes()
        if "multi_label" not in metadata:
            metadata["multi_label"] = self.listing(settings).multi_label
        return metadata

    def replaced(self, restored: Restored) -> Collection[str]:
        return [*restored.changed_by(self.chosen), *self.photos.replaced(restored)]

    def adjusted(self, before: Prepared) -> dict[str, Any]:
        return self.photos.adjusted(before)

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
        from datamodules.images import cleaning

        listing, classes = self.listing(context.settings), context.classes
        if context.only_predicts:
            return self.photos.open(listing, context).for_predicting()
        listing.raise_objection()
        listing.encode_accents_like(classes)
        origin = "data" if classes == listing.classes() else "checkpoint"
        cleaning.check_classes(listing, classes, "argument" if "classes" in self.chosen else origin)

        splitter, report = self.photos.open(listing, context), context.report
        if all(label is None for label in listing.labels):
            report.note("There are no labels, so a batch is x alone. A label file goes in labels=.")
            return splitter.splits()
        if all(listing.labels[row] is None for row in listing.rows_of("test").tolist()):
            splitter.test_is_for_predicting()
        for split, rows in splitter.rows.items():
            if split != "predict":
                splitter.rows[split] = splitter.cleaner.labelled(split, rows, classes)
        targets = listing.encode(classes)
        report.notes += notes_on_odd_classes(classes)
        if listing.multi_label and (left_out := listing.classes_in("train") - set(classes)):
            report.ledger.close(sorted(left_out), "label", "classes")
        return splitter.splits(targets, targets.data, None if listing.multi_label else targets)

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return self.photos.viewer(items, context, FolderViewer)

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        return self.review.checks(viewer, context)

    def measure(self, train: SplitData[Images], context: Context) -> dict[str, Any]:
        return self.photos.measure(train, context)

    def notes(self, prepared: Prepared) -> Iterator[str]:
        return self.photos.notes(prepared)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, pipeline, training = prepared.split(split), self.pipeline, split == "train"
        reader = self.photos.reader(data, prepared)
        # With nothing left to do to the pixels, they are written in their final layout at once.
        is_augmented = training and (prepared.settings.classes.operations or self.views.each)
        is_final = pipeline.is_raw(prepared.restored) and not is_augmented
        targets = None if split == "predict" else data.data.targets

        def crops(view: View) -> Crops:
            return Crops(reader, view, targets, is_final and not pipeline.channels_last)

        view = self.views.view(prepared.metadata, training)
        images = ImageSplit(data, reader.whole, targets)
        batches = pipeline.batches(split, prepared, images, crops(view))
        return self.views.for_training(batches, view, crops) if training else batches

    def preprocess(
        self, image: Any, context: Context, statistics: Mapping[str, Any]
    ) -> torch.Tensor:
        """`statistics` may lack what `normalize` gives."""
        reader = self.photos.reader_of_one(image, context, statistics)
        crops = Crops(reader, self.views.view(context.metadata, training=False), None, planar=False)
        scale = {**statistics, **self.pipeline.given_statistics(context.metadata["channels"])}
        return self.pipeline.evaluated(
            reader.whole, crops, context.restored, (scale["mean"], scale["std"])
        )
