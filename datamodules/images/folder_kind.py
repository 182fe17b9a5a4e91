"""Image folders as a kind of data: list, cache, clean, and crop."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, get_args

import torch

from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images import folder_arguments
from datamodules.images.crops.source import Crops, Resize, View
from datamodules.images.crops.views import DEFAULT_VIEW, ViewArguments, Views
from datamodules.images.deep_photos import DeepPhotos
from datamodules.images.folder_data import Images
from datamodules.images.folder_targets import FolderTargets, TargetArguments
from datamodules.images.listing import locate, stored
from datamodules.images.listing.folders import Vanished
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.relabel import relabel
from datamodules.images.photos import FLAG_KINDS, RESTORABLE, PhotoArguments, Place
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

DEFAULT_CROP_SCALE = (0.08, 1.0)


class ImageFolder(Kind):
    """All splits share one listing and one store of pixels."""

    flag_kinds = FLAG_KINDS
    restorable = ("full_depth", *RESTORABLE, "classes", "resize", *DEFAULT_VIEW)
    adjustable = ("image_size",)
    can_relabel = True

    def __init__(
        self,
        root: Place,
        labels: Any,
        image_size: int | tuple[int, int] | None,
        predict_split: Split | None,
        targets: TargetArguments,
        crop_scale: tuple[float, float],
        resize: Resize | None,
        full_depth: bool | None,
        photos: PhotoArguments,
        images: ImageArguments,
        review: ReviewArguments,
        views: ViewArguments,
    ) -> None:
        # An angle, a position or a count would be wrong for a part of its image, or for a mirror.
        regresses = targets.task == "regression"
        if images.crop is None:
            asks_for_crops = folder_arguments.crop_scale(crop_scale) != DEFAULT_CROP_SCALE
            images.crop = asks_for_crops or not regresses
        if images.flip is None:
            images.flip = not regresses
        self.pipeline, self.review = ImagePipeline(images), Review(review, self.flag_kinds)
        self.views = Views(views, crop_scale, self.pipeline)
        self.photos = DeepPhotos(
            photos,
            self.pipeline,
            self.review,
            image_size,
            default_size=224,
            longest_view=self.views.longest_side,
            full_depth=full_depth,
        )
        self.root, self.labels = root, labels
        self.targets = FolderTargets(targets, photos.group_by)
        choices = ("train", "val", "test", None)
        self.predict_split = checks.one_of("predict_split", predict_split, choices)
        if predict_split is not None and photos.predict is not None:
            raise DataError("predict and predict_split both say what to predict: give only one.")
        chosen = {
            "classes": self.targets.classes,
            "resize": checks.one_of("resize", resize, (*get_args(Resize), None)),
            **self.views.chosen,
        }
        self.chosen: dict[str, Any] = {k: value for k, value in chosen.items() if value is not None}
        self._listing: Listing | None = None

    @cached_property
    def places(self) -> dict[str, Any]:
        others = self.photos.other_places
        return locate.locate_all(self.root, self.labels, others, several_folders=True)

    def check_paths(self) -> None:
        _ = self.places

    def check_settings(self, settings: Settings) -> None:
        self.views.check_settings(settings)
        self.review.check_drop(settings.drop)
        self.pipeline.check_augmentations(settings.classes.operations)

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        metadata = {
            "resize": "stretch" if self.targets.options.regresses else "crop",
            **DEFAULT_VIEW,
            **self.photos.describe(restored),
            **self.chosen,
        }
        self.targets.check_checkpoint(restored)
        if "classes" not in metadata:
            self.listing(settings).raise_objection()
        if "classes" not in metadata or "multi_label" not in metadata:
            metadata = self.targets.describe(self.listing(settings)) | metadata
        if self.targets.options.extras and "extras" not in metadata:
            metadata["extras"] = self.targets.describe_extras(self.listing(settings))
        return metadata

    def replaced(self, restored: Restored) -> Collection[str]:
        changed = [*restored.changed_by(self.chosen), *self.photos.replaced(restored)]
        if not set(self.targets.options.extras) <= set(restored.metadata.get("extras", ())):
            changed.append("extras")
        return changed

    def adjusted(self, before: Prepared) -> dict[str, Any]:
        return self.photos.adjusted(before)

    def listing(self, settings: Settings) -> Listing:
        if self._listing is None:
            options = self.targets.options
            listing = settings.cache.listings.get(
                "images",
                [options, self.labels is False, settings.ignore],
                lambda: locate.list_images(
                    self.places, self.labels, options, settings.cache, settings.ignore
                ),
                stored.FORMS,
            )
            if settings.exclusions.new_labels and self.labels is not False:
                relabel(listing, settings.exclusions.new_labels, options.classes)
            self._listing = listing
        return self._listing

    def open(self, context: Context) -> Splits:
        try:
            return self._open_listing(context)
        except Vanished:  # The listing may be as old as the first look at `classes`.
            self._listing = None
            return self._open_listing(context)

    def _open_listing(self, context: Context) -> Splits:
        listing = self.listing(context.settings)
        if context.only_predicts:
            splits = self.photos.open(listing, context).for_predicting()
        else:
            self.targets.check_listing(listing, context)
            splits = self.targets.splits(self.photos.open(listing, context), context)
        return self.targets.with_extras(splits, context)

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return self.photos.viewer(items, context, FolderViewer)

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        return self.review.checks(viewer, context)

    def measure(self, train: SplitData[Images], context: Context) -> dict[str, Any]:
        return self.photos.measure(train, context)

    def notes(self, prepared: Prepared) -> Iterator[str]:
        yield from self.photos.notes(prepared)
        if "target_names" not in prepared.metadata or "train" not in prepared.splits:
            return
        if self.pipeline.transform is not None:
            return
        if self.pipeline.crop or self.pipeline.flip:
            yield "As asked, training crops or mirrors the images. Their targets stay as they are."
        else:
            yield (
                "Training neither crops nor mirrors, which would falsify angles, positions and "
                "counts. For targets such as an age, pass crop=True, flip=True. Images are shown "
                f"with resize={prepared.metadata['resize']!r}."
            )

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
        batches = replace(batches, extras=data.data.extras)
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
