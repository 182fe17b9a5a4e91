"""Photos with classes or values as a kind of data."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import KW_ONLY, asdict, replace
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import torch

from datamodules.common import checks
from datamodules.common.names import COLUMNS, find_column
from datamodules.errors import DataError
from datamodules.images import folder_arguments
from datamodules.images.crops.source import Crops, Resize, View
from datamodules.images.crops.views import DEFAULT_VIEW, ViewArguments, Views
from datamodules.images.full_depth import DeepPhotos
from datamodules.images.kind import PhotoKind
from datamodules.images.labels import extras, folders, frames
from datamodules.images.labels.columns import LabelOptions, note_labels, select_labels
from datamodules.images.labels.target import (
    Labels,
    describe_labels,
    encode_classes,
    encode_values,
    from_folders,
)
from datamodules.images.photos import RESTORABLE, PhotoArguments, Place
from datamodules.images.pipeline import ImageArguments, ImagePipeline, ImageSplit
from datamodules.images.quality.kinds import SUSPECT_LABEL
from datamodules.images.quality.review import Review, ReviewArguments
from datamodules.images.samples import roots
from datamodules.images.samples.listing import Annotations, Listing, locate, stamp_of
from datamodules.images.samples.matching import find_items
from datamodules.images.samples.reading import OTHER_LAYOUTS, ColumnOptions, Reading, Selected
from datamodules.images.samples.user_tables import by_split, user_tables
from datamodules.images.samples.webdataset import CLASS_KEY, JSON_KEY, SampleFiles
from datamodules.images.target import Candidates, ImageData, Target
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.exclusions import RELABELLED
from datamodules.preparing.kind import Batches, Context, Prepared
from datamodules.preparing.outcome import Outcome
from datamodules.preparing.restored import Restored
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_columns import SPLITS
from datamodules.preparing.split_data import Selection, Splits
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
        self.labels, self.options = labels, _label_options(given)
        self.pattern = _label_pattern(given, labels)
        self.extras = extras.check_extras(given.extras)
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
        columns = ColumnOptions(
            "labels",
            extras=[name for name in self.extras if name != extras.INDEX],
            target_names=COLUMNS["label"],
            named=self.options.columns,
            paired_names=COLUMNS["mask"],
        )
        super().__init__(root, photos, pixels, columns)
        column = labels if isinstance(labels, str | bool) else None
        self.reading_options = [asdict(self.options), given.label_pattern, column]
        chosen = {
            "classes": list(self.options.classes) or None,
            "resize": checks.one_of("resize", resize, (*get_args(Resize), None)),
            **self.views.chosen,
        }
        if not self.options.confirms_classes:
            self.remedies = _REMEDIES
        self.chosen: dict[str, Any] = {k: value for k, value in chosen.items() if value is not None}

    def check_paths(self) -> None:
        root = self.roots["train"]
        may_be_column = isinstance(self.labels, str) and "." not in self.labels
        if isinstance(root, list) and self.labels is not None and self.labels is not False:
            for table, _ in by_split(self.labels, "labels"):
                if not is_frame(table) and not may_be_column:
                    locate(table, roots.folders_in(root), "labels")

    def check_settings(self, settings: Settings) -> None:
        self.views.check_settings(settings)
        super().check_settings(settings)

    # Reading.

    def find(self, listing: Listing) -> Reading:
        files, labels = SampleFiles(listing), self.labels
        if labels is False:
            files.note_unused(())
            return Reading(list, files.paths, not_samples=files.ignored_images)
        if self.pattern:
            return Reading(lambda: [folders.labels_in_names(listing, self.pattern)])
        if (labels := listing.root_file if labels is None else labels) is not None:
            return self._with_label_files(listing, labels)
        has_classes = CLASS_KEY in files.keys
        if has_classes or (
            JSON_KEY in files.keys and not any(own.parts for own in listing.folders)
        ):
            return files.reading({CLASS_KEY: CLASS_KEY})
        if self.options.columns or self.options.separator is not None:
            name = "label_column" if self.options.columns else "label_separator"
            raise DataError(f"{name} needs a label file. Pass it as labels=.")
        return self._with_class_folders(listing)

    def _with_class_folders(self, listing: Listing) -> Reading:
        in_mask_folder, has_mask_ending = folders.find_masks(listing)
        if not self.options.confirms_classes:
            folders.refuse_masks(listing, in_mask_folder | has_mask_ending)
        table, is_outside = folders.class_folders(listing, self.options.classes)
        if not folders.has_classes(table) and not self.options.classes:
            folders.refuse_unread_annotations(listing)
        for issue, marks, reason in (
            ("unused", is_outside, "it is in none of the splits in use"),
            ("mask", has_mask_ending, "it is the mask of another image"),
        ):
            paths = Selection(listing.images.names, np.flatnonzero(marks))
            listing.report.add(issue, "skipped", "train", paths, reason)
        rivals = [] if self.options.confirms_classes else folders.tables_beside(listing)

        def read() -> list[Annotations]:
            for path in rivals:
                folders.refuse_rival_table(listing, table, path)
            folders.note_unread_files(listing)
            return [table]

        stamps = list(map(stamp_of, rivals))
        return Reading(read, not_samples=is_outside | has_mask_ending, choices=stamps)

    def _with_label_files(self, listing: Listing, labels: Any) -> Reading:
        """A split that the label files do not cover keeps its class folders."""
        reading = user_tables(listing, labels, self.columns)
        splits = {split for _, split in by_split(labels, "labels")}
        if self.regresses:
            return reading
        table, is_outside = folders.class_folders(listing, self.options.classes, splits)
        if splits & {None, "train"}:  # Then no folder is a class that only looks like a split.
            table = replace(table, rows=table.rows.select(["label"]))
            is_outside[:] = False
        return replace(reading, read=lambda: [*reading.read(), table], not_samples=is_outside)

    def select(self, annotations: Annotations, columns: list[str]) -> Selected:
        rows, options = annotations.rows, self.options
        if self.labels is False or (
            annotations.is_fallback and rows["label"].null_count == len(rows)
        ):
            return Selected(pa.table({}), ["label"] if annotations.is_fallback else ())
        if annotations.is_fallback and not self.regresses:
            is_folder = pa.array(np.ones(len(rows), bool))
            return Selected(pa.table({"label": rows["label"], "is_folder": is_folder}), ["label"])
        if annotations.is_root and (self.pattern or not isinstance(self.labels, str | None)):
            raise DataError("The labels of a table or data set are a column. Name it as labels=.")
        if annotations.is_root and self.labels is not None:
            options = replace(options, columns=[self.labels])
        elif not options.columns and find_column(columns, [CLASS_KEY]):
            options = replace(options, columns=[CLASS_KEY])
        return select_labels(annotations, columns, options)

    # Preparing.

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        metadata = {
            "resize": "stretch" if self.regresses else "crop",
            **DEFAULT_VIEW,
            **super().describe(settings, restored),
            **self.chosen,
        }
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
        changed = [*restored.changed_by(self.chosen), *super().replaced(restored)]
        if not set(self.columns.extras) <= set(restored.metadata.get("extras", ())):
            changed.append("extras")
        return changed

    def adjusted(self, before: Prepared) -> dict[str, Any]:
        return self.photos.adjusted(before)

    def encode(self, candidates: Candidates, context: Context) -> Target:
        samples, metadata, report = candidates.samples, context.metadata, context.report
        if not samples.rows.num_columns:
            if self.regresses and self.labels is not False:
                raise DataError(
                    'task="regression" needs a table as labels=, label_pattern=, or numbered '
                    "folders."
                )
            report.note("There are no labels, so a batch is x alone. A label file goes in labels=.")
            return Target()
        if not self.options.columns:
            note_labels(samples.details, report.ledger)
        if from_folders(samples).any():
            report.ledger.note_choice("Labels", "the names of the folders", "labels=")
        new_labels = self._new_labels(candidates, context.settings.exclusions.new_labels)
        if "label" not in samples.rows.column_names:
            return encode_values(candidates, metadata, new_labels)
        if "target_names" in metadata:
            raise DataError(
                f"The checkpoint predicts the values {metadata['target_names']}, but the labels "
                'were read as classes. Pass task="regression".'
            )
        return encode_classes(candidates, metadata, new_labels, bool(self.options.classes))

    def _new_labels(self, candidates: Candidates, by_item: Mapping[str, str]) -> dict[int, str]:
        """The labels that an edited issues.csv asks for, by row."""
        samples, report = candidates.samples, candidates.report
        found = find_items(samples.paths, by_item) if by_item else {}
        for number, split in enumerate(SPLITS):
            rows = [row for row in found if samples.splits[row] == number]
            names, labels = [samples.paths[row] for row in rows], [by_item[found[r]] for r in rows]
            report.add(RELABELLED, "changed", split, names, labels)
        if unknown := by_item.keys() - found.values():
            report.warn(
                f"exclude relabels {len(unknown):,} items that the data lacks, such as "
                f"{min(unknown)}."
            )
        return {row: by_item[item] for row, item in found.items()}

    def open(self, context: Context) -> Splits:
        splits = super().open(context)
        if "val" in splits and self.hold_out:
            raise DataError("hold_out needs data with no validation set of its own. Leave one out.")
        data: ImageData = next(iter(splits.values())).data
        if isinstance(data.target, Labels) and data.target.form == "values":
            values = data.target.for_batches.__getitem__
            splits = {name: replace(own, target_values=values) for name, own in splits.items()}
        if not self.extras:
            return splits
        encoded = {name: self._encode_extra(name, splits, context) for name in self.extras}
        return {
            name: replace(own, data=replace(data, extras=encoded)) for name, own in splits.items()
        }

    def _encode_extra(self, name: str, splits: Splits, context: Context) -> np.ndarray:
        samples = next(iter(splits.values())).data.samples
        if name == extras.INDEX:
            return np.arange(len(samples))
        form = context.metadata["extras"][name]
        values, gaps = extras.encode_extra(name, samples.cells[f"extra {name}"], form)
        stand_in = "NaN" if form == "float32" else "-1"
        reason = f"its {name!r} is missing or unknown, so it is {stand_in} in batches"
        for split, data in splits.items():
            rows = data.rows.array()
            context.report.add(
                "missing extra", "noted", split, data.names_of(rows[gaps[rows]]), reason
            )
        return values

    def after_copies(self, items: Splits, context: Context) -> Splits:
        items, train = super().after_copies(items, context), items.get("train")
        if train is None or "val" in items or not len(train.rows):
            return items
        if self.hold_out == "random":
            return items | {"train": replace(train, folds=None)}
        samples = train.data.samples
        if self.hold_out is None:
            has_columns = not {"group", "fold"}.isdisjoint(samples.cell_names)
            is_decided = has_columns or context.settings.split_rule.val_split == 0
            if is_decided or not frames.look_like_frames(train):
                return items
            taken = "the last images, since they look like a video's frames"
            context.report.ledger.note_choice("Validation split", taken, "hold_out= or group_by=")
        is_table = any("source" in own for own in samples.details)
        times = frames.times(samples, train.rows.array(), train.labels, is_table)
        return items | {"train": replace(train, hold_out="tail", times=times, folds=None)}

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        return self.review.checks(viewer, context)

    def notes(self, prepared: Prepared) -> Iterator[str]:
        yield from super().notes(prepared)
        yield from notes_on_odd_classes(prepared.classes)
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


def _label_options(given: LabelArguments) -> LabelOptions:
    columns = checks.names("label_column", given.label_column)
    if not isinstance(given.label_separator, str | None):
        raise DataError(f"label_separator must be text, not {given.label_separator!r}.")
    task = checks.one_of("task", given.task, ("classification", "regression", None))
    classes = check_class_names(given.classes) or []
    if task == "regression" and (classes or given.label_separator):
        name = "classes" if classes else "label_separator"
        raise DataError(f'{name} does not go with task="regression". Leave one out.')
    return LabelOptions(columns, given.label_separator, task, classes)


def _label_pattern(given: LabelArguments, labels: Any) -> Any:
    if given.label_pattern is None:
        return None
    if labels is not None:
        raise DataError("label_pattern takes the place of labels. Give only one of them.")
    return folders.check_pattern(given.label_pattern)
