"""Photos with boxes as a kind of data."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from typing import Any, get_args

import numpy as np

from datamodules.common import checks
from datamodules.common.names import COLUMNS
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images import finish
from datamodules.images.annotations.finding import find_objects
from datamodules.images.annotations.objects import (
    BoxFormat,
    Document,
    ObjectOptions,
    ObjectRows,
    Objects,
)
from datamodules.images.annotations.tables import HEADER_NAMES, select_boxes
from datamodules.images.boxes.cleaning import BoxCleaner
from datamodules.images.boxes.formats import ARRANGERS, USUAL_SCALES, TargetFormat
from datamodules.images.boxes.source import BoxedImages, Framing
from datamodules.images.boxes.target import Boxes
from datamodules.images.kind import PhotoKind
from datamodules.images.photos import RESTORABLE, PhotoArguments, Photos, Place
from datamodules.images.pipeline import ImageArguments, ImagePipeline, ImageSplit, image_shape
from datamodules.images.quality.review import Review, ReviewArguments
from datamodules.images.samples.listing import Annotations, Listing
from datamodules.images.samples.reading import OTHER_LAYOUTS, ColumnOptions, Reading, Selected
from datamodules.images.samples.table import Samples
from datamodules.images.target import Candidates, Unannotated
from datamodules.images.transform import Blank, check_moves
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches, Context, Prepared
from datamodules.preparing.outcome import Outcome
from datamodules.preparing.report import Report
from datamodules.preparing.restored import Restored
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData
from datamodules.targets.classes import check_class_names, notes_on_odd_classes

_REMEDIES: dict[Outcome, str] = {
    "no targets": "Check annotations=, classes= and box_format=.",
    "targets lost": "They have no area, or lie outside their images. Check box_format=.",
}
_WITHOUT_CLASSES: dict[Outcome, str] = {
    "too many classes": "Name the column of classes with label_column=, or list them as classes=."
}


class Detection(PhotoKind):
    """The metadata "class_ids" holds each class's number in the annotations, for predictions."""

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
        label_column: str | None,
        unannotated: Unannotated | None,
        thresholds: dict[str, float | None] | None,
        photos: PhotoArguments,
        images: ImageArguments,
    ) -> None:
        self.target_format = checks.one_of("target_format", target_format, get_args(TargetFormat))
        # As with "dataset", the default follows a checkpoint. Only what is measured differs.
        self.usual_scale = USUAL_SCALES[target_format] if images.normalize is None else None
        images.normalize = "dataset" if images.normalize is None else images.normalize
        review = Review(ReviewArguments(thresholds=thresholds, label_model=False), self.flag_kinds)
        pixels = Photos(photos, ImagePipeline(images), review, image_size, default_size=640)
        self.annotations, self.classes = annotations, check_class_names(classes)
        if not isinstance(label_column, str | None):
            raise DataError(f"label_column must be the name of a column, not {label_column!r}.")
        columns = ColumnOptions(
            "annotations",
            target_names=[*HEADER_NAMES, *COLUMNS["object class"]],
            named=[name for name in (label_column, annotations) if isinstance(name, str)],
            skips_missing=True,
        )
        super().__init__(root, photos, pixels, columns)
        self.options = ObjectOptions(
            checks.switch("instance_masks", instance_masks),
            checks.switch("keypoints", keypoints),
            checks.one_of("box_format", box_format, (*get_args(BoxFormat), None)),
            label_column,
        )
        self.reading_options = asdict(self.options)
        self.unannotated = checks.one_of("unannotated", unannotated, (*get_args(Unannotated), None))
        for name in ("transform", "eval_transform"):
            check_moves(name, getattr(images, name), "boxes")
        if keypoints and self.pipeline.has_transform:
            raise DataError(
                "A transform cannot be used with keypoints=True, since its flips would not swap "
                "left and right. Use augment= instead."
            )
        self.scale_jitter = checks.interval("scale_jitter", scale_jitter, middle=1, least=0.01)
        self.mosaic = checks.probability("mosaic", mosaic)
        if mosaic and (images.transform is not None or not images.crop):
            raise DataError(
                "mosaic crops its images, so it goes with neither crop=False nor a transform. "
                "Pass augment=[augment.Mosaic()] instead."
            )
        self.remedies = _REMEDIES | ({} if self.classes else _WITHOUT_CLASSES)
        self._objects: tuple[Samples, Objects | None] | None = None

    # Reading.

    def find(self, listing: Listing) -> Reading:
        return find_objects(listing, self.annotations, self.options, self.columns)

    def select(self, annotations: Annotations, columns: list[str]) -> Selected:
        if isinstance(annotations, Document):
            return annotations.selected
        named = self.annotations if annotations.is_root else None
        if not isinstance(named, str | None):
            raise DataError("The objects of a table are a column. Name it as annotations=.")
        return select_boxes(
            annotations, columns, named, ObjectRows(self.options, annotations.ledger)
        )

    def objects(self, samples: Samples) -> Objects | None:
        if self._objects is None or self._objects[0] is not samples:
            self._objects = samples, Objects(samples) if samples.detail("box_format") else None
        return self._objects[1]

    # Preparing.

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        metadata = super().describe(settings, restored)
        if "class_ids" in metadata:
            return metadata
        samples = self.samples(settings)
        samples.require_target()
        ids = self._readable_objects(samples).class_ids
        if not ids:
            raise DataError(f"The annotations of {samples.source} hold no objects.")
        classes = self.classes or list(ids)
        if not set(classes) & set(ids):
            raise DataError(f"classes names none of the classes in the annotations: {some(ids)}.")
        numbers = [ids.get(name) for name in classes]
        if None in numbers or len(set(numbers)) < len(numbers):
            numbers = list(range(len(classes)))
        return metadata | {"classes": classes, "class_ids": numbers}

    def replaced(self, restored: Restored) -> Collection[str]:
        is_changed = self.classes not in (None, restored.metadata.get("classes"))
        return [*(("classes", "class_ids") if is_changed else ()), *super().replaced(restored)]

    def encode(self, candidates: Candidates, context: Context) -> Boxes:
        objects, options = self._readable_objects(candidates.samples), self.options
        where = candidates.samples.source
        if self.classes is None:
            labels = np.flatnonzero(np.bincount(objects.labels + 1)[1:]).tolist()
            context.restored.refuse_new_classes([objects.classes[label] for label in labels])
        if options.shapes and not objects.has_shapes:
            raise DataError(f"instance_masks=True, but {where} has no polygons or run lengths.")
        if options.keypoints and not objects.num_keypoints:
            raise DataError(f"keypoints=True, but {where} has no keypoints.")
        flip_order = _flip_order(objects, context.report) if options.keypoints else None
        return BoxCleaner(candidates, objects).clean(
            context.classes, self.unannotated, self.photos.clean, options.shapes, flip_order
        )

    def _readable_objects(self, samples: Samples) -> Objects:
        if (objects := self.objects(samples)) is None:
            raise DataError(f"{samples.source} has no column of boxes. {OTHER_LAYOUTS}")
        if objects.problems and not len(objects.labels):
            row, problem = min(objects.problems.items())
            raise DataError(f"No object could be read: {objects.file_of(row)}, {problem}.")
        return objects

    def measure(self, train: SplitData[Any], context: Context) -> dict[str, Any]:
        """A checkpoint's statistics are kept, so only a new run comes here."""
        is_asked_for = self.pipeline.normalize == "dataset" and not self.usual_scale
        if is_asked_for and self.target_format == "torchvision":
            raise DataError(
                "torchvision's models normalise images themselves, so normalize='dataset' would "
                "do it twice. Pass normalize='unit', or leave it out."
            )
        measured = super().measure(train, context)
        if self.usual_scale:
            scale = zip(("mean", "std"), finish.NAMED_SCALES[self.usual_scale], strict=True)
            channels = context.metadata["channels"]
            measured |= {name: list(finish.for_channels(own, channels)) for name, own in scale}
        return measured

    def notes(self, prepared: Prepared) -> Iterator[str]:
        if train := prepared.splits.get("train"):
            target = train.data.target
            if empty := np.count_nonzero(np.diff(target.starts)[train.rows.array()] == 0):
                yield f"{empty:,} training images have no objects, and serve as background."
            if crowds := np.count_nonzero(target.is_crowd):
                yield f"{crowds:,} crowds are in no batch. The mAP ignores detections on them."
        yield from notes_on_odd_classes(prepared.classes)
        yield from super().notes(prepared)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, pipeline = prepared.split(split), self.pipeline
        reader = self.photos.reader(data, prepared)
        framing, mix_until = Framing(image_shape(prepared.metadata)[1:]), None
        if split == "train":
            jitter = self.scale_jitter if pipeline.crop else None
            framing = Framing(framing.size, jitter, pipeline.flip, self.mosaic)
            mix_until = prepared.settings.classes.mix_until(run)
        target: Boxes | None = None if split == "predict" else data.data.target
        images = ImageSplit(data, reader.whole, target or Blank("boxes"))
        built_in = BoxedImages(reader, framing, target, mix_until)
        batches = pipeline.batches(split, prepared, images, built_in)
        if target is None:
            return batches
        stored = [*batches.stored, *([target.mask_spans] if target.has_masks else [])]
        return replace(batches, stored=stored, arrange=ARRANGERS[self.target_format])


def _flip_order(objects: Objects, report: Report) -> list[int]:
    unchanged = list(range(objects.num_keypoints))
    if objects.flip_order is None:
        report.note("No keypoint is named left or right, so a flip swaps none of them.")
    elif sorted(objects.flip_order) != unchanged:
        raise DataError(f"flip_idx must list each of the {len(unchanged)} keypoints once.")
    return objects.flip_order or unchanged
