"""Photos with classes or values as a kind of data."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import KW_ONLY, asdict, replace
from typing import Any, Literal, get_args

import torch

from datamodules.common import checks
from datamodules.common.names import COLUMNS
from datamodules.errors import DataError
from datamodules.images import folder_arguments
from datamodules.images.crops.source import Crops, Resize, View
from datamodules.images.crops.views import DEFAULT_VIEW, ViewArguments, Views
from datamodules.images.full_depth import DeepPhotos
from datamodules.images.kind import PhotoKind
from datamodules.images.labels import extras, frames, reading
from datamodules.images.labels.columns import LabelOptions
from datamodules.images.labels.target import Labels, describe_labels, encode_labels
from datamodules.images.photos import RESTORABLE, PhotoArguments, Place
from datamodules.images.pipeline import ImageArguments, ImagePipeline, ImageSplit
from datamodules.images.quality.kinds import SUSPECT_LABEL
from datamodules.images.quality.review import Review, ReviewArguments
from datamodules.images.samples.listing import Annotations, Listing, locate
from datamodules.images.samples.reading import OTHER_LAYOUTS, ColumnOptions, Reading, Selected
from datamodules.images.samples.user_tables import by_split
from datamodules.images.target import Candidates, Target
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.kind import Batches, Context, Prepared
from datamodules.preparing.outcome import Outcome
from datamodules.preparing.restored import Restored
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import Splits
from datamodules.readers.table import is_frame
from datamodules.targets.classes import check_class_names, notes_on_odd_classes

DEFAULT_CROP_SCALE = (0.08, 1.0)
_REMEDIES: Mapping[Outcome, str] = {
    "one class": "Check the root and labels=. For the images alone, pass labels=False, and to "
    f'train on one class, task="classification". {OTHER_LAYOUTS}',
    "too many classes": 'Check label_column=. For values, pass task="regression", and for captions '
    'use ImageCaptionDataModule. If they really are classes, pass task="classification".',
}


class LabelArguments(ArgumentGroup):
    """The arguments that say what an image folder's labels are.

    Args:
        classes: The classes to use, in label order. By default all, sorted as torchvision does.
        label_column: The column of labels. Or a list of columns that hold 0 and 1, class
            probabilities, or regression targets. By default one with a conventional name, such
            as "label", or else the label file's remaining columns.
        label_separator: What separates several labels in one cell. By default a cell is one class.
        label_pattern: A regular expression whose brackets capture the label in each file's name,
            in place of `labels`. Named groups serve as columns.
        task: "regression" makes `y` float32 values. "classification" says that the labels are
            classes, even if the data also has masks or boxes, or the labels are decimals.
        extras: Columns to add to each batch, as a dict of tensors. "index" is for `dm.items`.
        hold_out: Which images `val_split` or `fold` takes: "random" ones, or the "tail" of a
            video. By default the tail if the images look like a video's frames.
    """

    _: KW_ONLY
    classes: list[str] | None = None
    label_column: str | list[str] | None = None
    label_separator: str | None = None
    label_pattern: str | None = None
    task: str | None = None
    extras: list[str] | None = None
    hold_out: Literal["random", "tail"] | None = None


class ImageFolder(PhotoKind):
    flag_kinds = (*PhotoKind.flag_kinds, SUSPECT_LABEL)
    restorable = ("full_depth", *RESTORABLE, "classes", "resize", *DEFAULT_VIEW)
    adjustable = ("image_size",)
    can_relabel = True

    def __init__(
        self,
        root: Place,
        labels: Any,
        image_size: int | tuple[int, int] | None,
        given: LabelArguments,
        crop_scale: tuple[float, float],
        resize: Resize | None,
        full_depth: bool | None,
        photos: PhotoArguments,
        images: ImageArguments,
        review: ReviewArguments,
        views: ViewArguments,
    ) -> None:
        self.labels, self.options = labels, _label_options(given, labels)
        self.extras = list(dict.fromkeys(checks.names("extras", given.extras or None)))
        self.hold_out = checks.one_of("hold_out", given.hold_out, ("random", "tail", None))
        if self.hold_out and photos.fold_column is not None:
            raise DataError("fold_column and hold_out each decide the split: give only one.")
        # An angle, a position or a count would be wrong for a part of its image, or for a mirror.
        self.regresses = given.task == "regression"
        if images.crop is None:
            asks_for_crops = folder_arguments.crop_scale(crop_scale) != DEFAULT_CROP_SCALE
            images.crop = asks_for_crops or not self.regresses
        if images.flip is None:
            images.flip = not self.regresses
        pipeline = ImagePipeline(images)
        self.views = Views(views, crop_scale, pipeline)
        pixels = DeepPhotos(
            *(photos, pipeline, Review(review, self.flag_kinds), image_size),
            default_size=224,
            longest_view=self.views.longest_side,
            crop_scale=self.views.crop_scale,
            full_depth=full_depth,
        )
        pixels.choose(
            classes=list(self.options.classes) or None,
            resize=checks.one_of("resize", resize, (*get_args(Resize), None)),
            **self.views.chosen,
        )
        columns = ColumnOptions(
            "labels",
            extras=[name for name in self.extras if name != extras.INDEX],
            target_names=COLUMNS["label"],
            named=self.options.columns,
            paired_names=COLUMNS["mask"],
        )
        super().__init__(root, photos, pixels, columns)
        column = labels if isinstance(labels, str | bool) else None
        self.reading_options = [asdict(self.options), column]
        if not self.options.confirms_classes:
            self.remedies = _REMEDIES

    def check_paths(self) -> None:
        root = self.roots["train"]
        may_be_column = isinstance(self.labels, str) and "." not in self.labels
        if isinstance(root, list) and self.labels is not None and self.labels is not False:
            for table, _ in by_split(self.labels, "labels"):
                if not is_frame(table) and not may_be_column:
                    locate(table, root, "labels")

    def check_settings(self, settings: Settings) -> None:
        self.views.check_settings(settings)
        super().check_settings(settings)

    def find(self, listing: Listing) -> Reading:
        return reading.find_labels(listing, self.labels, self.options, self.columns)

    def select(self, annotations: Annotations, columns: list[str]) -> Selected:
        return reading.select(annotations, columns, self.labels, self.options)

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        resize = "stretch" if self.regresses else "crop"
        metadata = {"resize": resize, **DEFAULT_VIEW, **super().describe(settings, restored)}
        trained = "regression" if restored.metadata.get("target_names") else "classification"
        if "classes" in restored.metadata and self.options.task not in (None, trained):
            raise DataError(
                f"task is {self.options.task!r}, but the checkpoint was trained for {trained}. "
                "Leave task out, or start a new run from its weights with --init_from."
            )
        if "classes" not in metadata:
            self.samples(settings).require_target()
        if "classes" not in metadata or "multi_label" not in metadata:
            metadata = describe_labels(self.samples(settings)) | metadata
        if self.columns.extras and "extras" not in metadata:
            samples = self.samples(settings)
            cells = samples.cells.filter(samples.is_annotated)
            forms = {n: extras.describe_extra(n, cells[f"extra {n}"]) for n in self.columns.extras}
            metadata["extras"] = forms
        return metadata

    def replaced(self, restored: Restored) -> Collection[str]:
        changed = list(super().replaced(restored))
        if not set(self.columns.extras) <= set(restored.metadata.get("extras", ())):
            changed.append("extras")
        return changed

    def adjusted(self, before: Prepared) -> dict[str, Any]:
        return self.photos.adjusted(before)

    def encode(self, candidates: Candidates, context: Context) -> Target:
        if candidates.samples.rows.num_columns:
            return encode_labels(candidates, context, bool(self.options.classes))
        if self.regresses and self.labels is not False:
            raise DataError(
                'task="regression" needs a table as labels=, label_pattern=, or numbered folders.'
            )
        context.report.note(
            "There are no labels, so a batch is x alone. A label file goes in labels=."
        )
        return Target()

    def open(self, context: Context) -> Splits:
        splits = super().open(context)
        if "val" in splits and self.hold_out:
            raise DataError("hold_out needs data with no validation set of its own. Leave one out.")
        return extras.with_extras(splits, self.extras, context) if self.extras else splits

    def after_copies(self, items: Splits, context: Context) -> Splits:
        items, train = super().after_copies(items, context), items.get("train")
        if train is None or "val" in items or not len(train.rows):
            return items
        return items | {"train": frames.with_hold_out(train, self.hold_out, context)}

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        return self.review.checks(viewer, context)

    def notes(self, prepared: Prepared) -> Iterator[str]:
        yield from super().notes(prepared)
        yield from notes_on_odd_classes(prepared.classes)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, pipeline, training = prepared.split(split), self.pipeline, split == "train"
        reader = self.photos.reader(data, prepared)
        # With nothing left to do to the pixels, they are written in their final layout at once.
        is_augmented = training and (prepared.settings.classes.operations or self.views.each)
        is_final = pipeline.is_raw(prepared.restored) and not is_augmented
        target = data.data.target
        targets = target.for_batches if isinstance(target, Labels) and split != "predict" else None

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


def _label_options(given: LabelArguments, labels: Any) -> LabelOptions:
    columns = checks.names("label_column", given.label_column)
    if not isinstance(given.label_separator, str | None):
        raise DataError(f"label_separator must be text, not {given.label_separator!r}.")
    task = checks.one_of("task", given.task, ("classification", "regression", None))
    classes = check_class_names(given.classes) or []
    if task == "regression" and (classes or given.label_separator):
        name = "classes" if classes else "label_separator"
        raise DataError(f'{name} does not go with task="regression". Leave one out.')
    if given.label_pattern is not None:
        if labels is not None:
            raise DataError("label_pattern takes the place of labels. Give only one of them.")
        reading.check_pattern(given.label_pattern)
    return LabelOptions(columns, given.label_separator, given.label_pattern, task, classes)
