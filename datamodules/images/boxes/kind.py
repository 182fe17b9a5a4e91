"""Images with boxes as a kind of data: list, read the annotations, cache, clean, and frame."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, get_args

import numpy as np

from datamodules.cache.listings import Form
from datamodules.common import checks
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.annotations import opening
from datamodules.images.annotations.finding import READABLE
from datamodules.images.annotations.options import (
    AnnotationOptions,
    BoxFormat,
    root_and_annotations,
)
from datamodules.images.annotations.table import BROKEN, Annotations
from datamodules.images.boxes.cleaning import BoxCleaner, object_hashes
from datamodules.images.boxes.formats import ARRANGERS, TargetFormat
from datamodules.images.boxes.source import BoxedImages, Framing
from datamodules.images.boxes.transform import TransformedBoxes, check_transform
from datamodules.images.boxes.viewer import BoxViewer
from datamodules.images.folder_data import Images
from datamodules.images.listing import folders, hub, locate, stored
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.options import LabelOptions
from datamodules.images.photos import FLAG_KINDS, RESTORABLE, PhotoArguments, Photos, Place
from datamodules.images.pipeline import ImageArguments, ImagePipeline, ImageSplit, image_shape
from datamodules.images.quality.kinds import SUSPECT_LABEL
from datamodules.images.quality.review import Review, ReviewArguments
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.report import Report
from datamodules.preparing.restored import Restored
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import ClassAmounts, SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.targets.classes import check_class_names

_FORMS = (Form(Annotations, lambda table: [table.entry, table.files], Annotations), *stored.FORMS)


class Detection(Kind):
    """The metadata "class_ids" holds each class's number in the annotations, for predictions."""

    flag_kinds = tuple(kind for kind in FLAG_KINDS if kind != SUSPECT_LABEL)
    restorable = (*RESTORABLE, "classes")

    def __init__(
        self,
        root: Place,
        annotations: Any,
        image_size: int | tuple[int, int] | None,
        target_format: TargetFormat,
        classes: list[str] | None,
        scale_jitter: tuple[float, float],
        mosaic: float,
        instance_masks: bool,
        keypoints: bool,
        box_format: BoxFormat | None,
        image_column: str | None,
        label_column: str | None,
        thresholds: dict[str, float | None] | None,
        photos: PhotoArguments,
        images: ImageArguments,
    ) -> None:
        self.target_format = checks.one_of("target_format", target_format, get_args(TargetFormat))
        self.pipeline = ImagePipeline(images)
        if target_format == "torchvision" and self.pipeline.normalize == "dataset":
            self.pipeline.normalize = "unit"  # Its models normalise images themselves.
        review = Review(ReviewArguments(thresholds=thresholds, label_model=False), self.flag_kinds)
        self.photos = Photos(photos, self.pipeline, review, image_size, default_size=640)
        self.root, self.annotations = root_and_annotations(root, annotations)
        self.listing_options = LabelOptions(image_column, label_column, group_by=photos.group_by)
        self.classes = check_class_names(classes)
        self.options = AnnotationOptions(
            checks.switch("instance_masks", instance_masks),
            checks.switch("keypoints", keypoints),
            box_format,
            image_column,
            label_column,
            classes=self.classes,
        )
        check_transform("transform", images.transform, keypoints)
        check_transform("eval_transform", images.eval_transform, keypoints)
        self.scale_jitter = checks.interval("scale_jitter", scale_jitter, middle=1, least=0.01)
        self.mosaic = checks.probability("mosaic", mosaic)
        if mosaic and (images.transform is not None or not images.crop):
            raise DataError(
                "mosaic crops its images, so it goes with neither crop=False nor a transform. "
                "Pass augment=[augment.Mosaic()] instead."
            )
        self._opened: tuple[Listing, Annotations | None] | None = None

    @cached_property
    def places(self) -> dict[str, Any]:
        return locate.locate_all(self.root, None, self.photos.other_places)

    def check_paths(self) -> None:
        _ = self.places

    def check_settings(self, settings: Settings) -> None:
        self.photos.review.check_drop(settings.drop)
        self.pipeline.check_augmentations(settings.classes.operations)

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        metadata = self.photos.describe(restored)
        if "class_ids" not in metadata:
            table = self._required(*self._open_annotations(settings))
            ids = dict(zip(table.classes, table.class_ids, strict=True))
            classes = self.classes or table.classes
            if not ids:
                raise DataError(f"{table.files[0]} holds no objects. Check annotations=.")
            if not set(classes) & set(ids):
                raise DataError(
                    f"classes names none of the classes in the annotations: {some(ids)}."
                )
            numbers = [ids.get(name) for name in classes]
            if None in numbers or len(set(numbers)) < len(numbers):
                numbers = list(range(len(classes)))
            metadata |= {"classes": classes, "class_ids": numbers}
        return metadata

    def replaced(self, restored: Restored) -> Collection[str]:
        is_changed = self.classes not in (None, restored.metadata.get("classes"))
        return [*(("classes", "class_ids") if is_changed else ()), *self.photos.replaced(restored)]

    def open(self, context: Context) -> Splits:
        try:
            return self._open_listing(context)
        except folders.Vanished:  # The listing may be as old as the first look at `classes`.
            self._opened = None
            return self._open_listing(context)

    def _open_listing(self, context: Context) -> Splits:
        listing, table = self._open_annotations(context.settings)
        if context.only_predicts:
            return self.photos.open(listing, context).for_predicting()
        table = self._required(listing, table)
        flip_order = self._flip_order(table, context.report) if self.options.keypoints else None
        splitter = self.photos.open(listing, context)
        objects = BoxCleaner(splitter, table).clean(
            context.classes, self.options.shapes, flip_order
        )
        count, single = len(listing.splits), ~objects.is_crowd
        rows = np.repeat(np.arange(count), np.diff(objects.starts))
        ones, num_classes = np.ones(single.sum()), len(context.classes)
        amounts = ClassAmounts(
            rows[single], objects.labels[single], ones, count, num_classes, "boxes"
        )
        rarest = amounts.rarest(splitter.rows.get("train", np.empty(0, np.int64)))
        hashes = np.zeros(count, np.uint64)
        np.add.at(hashes, rows, object_hashes(objects.boxes.round(), objects.labels))
        splits = splitter.splits(
            objects, hashes.tobytes() + objects.boxes.tobytes(), rarest, hashes
        )
        return {name: replace(split, amounts=amounts) for name, split in splits.items()}

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return self.photos.viewer(items, context, BoxViewer)

    def measure(self, train: SplitData[Images], context: Context) -> dict[str, Any]:
        return self.photos.measure(train, context)

    def notes(self, prepared: Prepared) -> Iterator[str]:
        if train := prepared.splits.get("train"):
            objects = train.data.targets
            if empty := np.count_nonzero(np.diff(objects.starts)[train.rows.array()] == 0):
                yield f"{empty:,} training images have no objects, and serve as background."
            if crowds := np.count_nonzero(objects.is_crowd):
                yield f"{crowds:,} crowds are in no batch. The mAP ignores detections on them."
        yield from self.photos.notes(prepared)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, pipeline = prepared.split(split), self.pipeline
        reader = self.photos.reader(data, prepared)
        framing = Framing(image_shape(prepared.metadata)[1:])
        mix_until = None
        if split == "train":
            jitter = self.scale_jitter if pipeline.crop else None
            framing = Framing(framing.size, jitter, pipeline.flip, self.mosaic)
            mix_until = prepared.settings.classes.mix_until(run)
        objects = None if split == "predict" else data.data.targets
        transformed = partial(TransformedBoxes, reader.whole, data.names, objects)
        images = ImageSplit(data, reader.whole, None, transformed)
        built_in = BoxedImages(reader, framing, objects, mix_until)
        batches = pipeline.batches(split, prepared, images, built_in)
        if objects is not None and objects.has_masks:
            batches = replace(batches, stored=[*batches.stored, objects.mask_spans])
        return replace(batches, arrange=None if objects is None else ARRANGERS[self.target_format])

    def annotated_id(self, row: int, settings: Settings) -> int | str | None:
        """The id that a COCO file gives an image."""
        _, table = self._open_annotations(settings)
        return None if table is None else table.image_id(row)

    def _open_annotations(self, settings: Settings) -> tuple[Listing, Annotations | None]:
        if self._opened is None:
            options = [self.listing_options, self.options, settings.ignore]
            look = partial(self._list, settings)
            self._opened = settings.cache.listings.get("boxes", options, look, _FORMS)
        return self._opened

    def _list(self, settings: Settings) -> tuple[Listing, Annotations | None]:
        cache, report, given = settings.cache, Report(ignore=settings.ignore), self.annotations
        if tables := locate.data_set_tables(self.places, cache, report):
            options = replace(self.listing_options, label_column=None)
            listing = hub.list_rows(tables, options, False, report)
            datasets = [one.dataset for one in tables]
            return listing, opening.open_columns(listing, datasets, given, self.options, cache)
        listing = folders.list_folders(self.places, cache.root, LabelOptions(), report, None)
        layout = opening.find_layout(listing, given, self.options)
        if layout is None:
            return listing, None
        return listing, opening.open_annotations(listing, layout, self.options, cache)

    def _required(self, listing: Listing, table: Annotations | None) -> Annotations:
        if table is None:
            raise DataError(
                f"No annotations were found in {listing.source}. They can be {READABLE}, or a "
                "column of a data set. Pass the folder that holds both images and annotations, or "
                "say where the annotations are with annotations=."
            )
        broken = np.flatnonzero(table.images["state"] == BROKEN)
        if len(broken) and not len(table.objects):
            raise DataError(f"No object could be read: {table.problem(broken[0])}. Mend that.")
        if self.options.shapes and not table.objects["shape_size"].any():
            raise DataError(f"{table.files[0]} has no polygons or run lengths for instance_masks.")
        return table

    def _flip_order(self, table: Annotations, report: Report) -> list[int]:
        count = len(table.keypoint_names)
        if not count:
            raise DataError(f"keypoints=True, but {table.files[0]} has no keypoints.")
        if table.flip_order is None:
            report.note("No keypoint is named left or right, so a flip swaps none of them.")
        elif sorted(table.flip_order) != list(range(count)):
            raise DataError(f"flip_idx must list each of the {count} keypoints once.")
        return table.flip_order or list(range(count))
