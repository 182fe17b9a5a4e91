"""Photos with masks as a kind of data: find the masks, cache them, name the classes, and crop."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, asdict, replace
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from augment.fields import VOID
from datamodules.common import checks
from datamodules.common.limits import MAX_CLASSES
from datamodules.common.names import COLUMNS, find_column, find_columns
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images import folder_arguments
from datamodules.images.annotations.finding import MASK_FORMATS, find_objects
from datamodules.images.annotations.objects import Document, ObjectOptions, ObjectRows
from datamodules.images.crops.source import Crops, View
from datamodules.images.kind import PhotoKind
from datamodules.images.masks import classes, colours, finding
from datamodules.images.masks.classes import ClassChooser, MaskValues, Naming
from datamodules.images.masks.originals import MaskMode, MaskOriginals, Pictures, Shapes
from datamodules.images.masks.run_lengths import RunLengths, RunOrder, select_runs
from datamodules.images.masks.store import MaskOrientation, MaskReader, MaskStore, open_masks
from datamodules.images.masks.target import (
    CHECK_MASKS,
    FLAGS,
    FinishMasks,
    MaskedCrops,
    Masks,
    clean_masks,
)
from datamodules.images.photos import RESTORABLE, PhotoArguments, Photos, Place
from datamodules.images.pipeline import ImageArguments, ImagePipeline, ImageSplit, image_shape
from datamodules.images.quality.review import Review, ReviewArguments
from datamodules.images.samples import roots
from datamodules.images.samples.listing import Annotations, Listing
from datamodules.images.samples.reading import (
    OTHER_LAYOUTS,
    ColumnOptions,
    MissingTarget,
    Reading,
    Selected,
)
from datamodules.images.samples.table import Samples
from datamodules.images.samples.user_tables import by_split, paired_column_of
from datamodules.images.target import ANNOTATED_SPLITS, Candidates, Target, Unannotated
from datamodules.images.transform import Blank, check_moves
from datamodules.loading.run import Run
from datamodules.loading.source import Source, Split
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.kind import Batches, Context, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_record import NEW_RUN
from datamodules.sources.files import File

_CLASS_METADATA = ("classes", "mask_values", "classes_argument")
_MASK_COLUMNS = (*COLUMNS["mask"], "label", "labels")


class MaskArguments(ArgumentGroup):
    """The arguments that say how masks are read.

    Args:
        classes: Names, in the order of the mask values. Or a dict from values, colours or names to
            class names, in which values with one name become one class and None marks void. By
            default those of a loaded checkpoint, else a class for each value.
        unannotated: "drop" leaves out the images that have no mask, and "background" gives them
            one of the value 0. By default the format decides, and many such images are an error.
        mask_mode: "exact" keeps every value of a mask picture, "lossy" snaps values to the nearest
            class, and "alpha" takes its opaque part. By default only JPEGs and the like are lossy.
        mask_orientation: Whether masks were drawn on the "upright" images, or on the images as
            they are "stored" before their EXIF rotation. It counts only where sizes cannot tell.
        label_column: The column of classes in a table of run lengths. By default one with a
            conventional name, such as "class_id".
        run_order: Whether a table's runs go down the "columns", as by default, or along the "rows".
    """

    _: KW_ONLY
    classes: list[str] | dict[Any, str | None] | None = None
    unannotated: Unannotated | None = None
    mask_mode: MaskMode | None = None
    mask_orientation: MaskOrientation | None = None
    label_column: str | None = None
    run_order: RunOrder | None = None


class Segmentation(PhotoKind):
    """The metadata "mask_values" holds the class of each value, so that checkpoints carry it."""

    flag_kinds = (*PhotoKind.flag_kinds, *FLAGS)
    restorable = (*RESTORABLE, "classes")
    voc_folder = "Segmentation"

    def __init__(
        self,
        root: Place,
        masks: Any,
        image_size: int | tuple[int, int] | None,
        ignore_index: int,
        given: MaskArguments,
        crop_scale: tuple[float, float],
        thresholds: dict[str, float | None] | None,
        photos: PhotoArguments,
        images: ImageArguments,
    ) -> None:
        self.masks = os.fspath(masks) if isinstance(masks, os.PathLike) else masks
        if masks is not None:
            by_split(masks, "masks")  # It refuses any other form.
        self.given, self.classes = given, classes.check_argument(given.classes)
        for name, choices in (
            ("unannotated", Unannotated),
            ("mask_mode", MaskMode),
            ("mask_orientation", MaskOrientation),
            ("run_order", RunOrder),
        ):
            checks.one_of(name, getattr(given, name), (*get_args(choices), None))
        self.ignore_index = checks.whole_number("ignore_index", ignore_index, least=-(2**31))
        checks.number("ignore_index", ignore_index, least=-(2**31), below=2**31)
        self.crop_scale = folder_arguments.crop_scale(crop_scale)
        check_moves("transform", images.transform, "mask")
        check_moves("eval_transform", images.eval_transform, "mask")

        review = Review(ReviewArguments(thresholds=thresholds, label_model=False), self.flag_kinds)
        pixels = Photos(photos, ImagePipeline(images), review, image_size, 512, 0, self.crop_scale)
        text = self.masks if isinstance(self.masks, str) else None
        columns = ColumnOptions(
            "masks",
            target_names=(*COLUMNS["run lengths"], *COLUMNS["mask"]),
            named=checks.names("label_column", given.label_column),
            paired_names=[text] if text and "." not in text else _MASK_COLUMNS,
            skips_missing=True,
        )
        super().__init__(root, photos, pixels, columns)
        self.options = ObjectOptions(shapes=True, label_column=given.label_column)
        self.reading_options = [text, asdict(self.options)]
        self.remedies = {"no targets": f"All their pixels are void. Check classes=. {CHECK_MASKS}"}
        if self.classes is None:
            remedy = f"{CHECK_MASKS} If that is right, name the classes in classes=."
            self.remedies |= {"one class": f"{remedy} {OTHER_LAYOUTS}"}
        self._opened: tuple[Samples, MaskOriginals, MaskStore] | None = None

    # Reading.

    def paired_folders(self) -> list[File]:
        folders = [folder for root in self.roots.values() for folder in roots.folders_in(root)]
        outside = isinstance(self.masks, str) and finding.folder_outside(self.masks, folders)
        return [outside] if outside else []

    def find(self, listing: Listing) -> Reading:
        given: Any = listing.root_file if self.masks is None else self.masks
        is_usual = finding.usual_masks(listing)
        may_name_pictures = isinstance(given, str) and given not in MASK_FORMATS
        if may_name_pictures and (named := finding.named_masks(listing, given)):
            return finding.picture_reading(listing, is_usual, named, given)
        if given is None and is_usual.any():
            finding.refuse_other_forms(listing, is_usual)
            return finding.picture_reading(listing, is_usual, {})
        finding.skip_other_masks(listing, is_usual)
        return find_objects(listing, given, self.options, self.columns, MASK_FORMATS, is_usual)

    def select(self, annotations: Annotations, columns: list[str]) -> Selected:
        if isinstance(annotations, Document):
            return annotations.selected
        details = dict(annotations.details)
        if own := find_column(columns, COLUMNS["mask values"]):
            details["naming"] = _naming_in_table(annotations, own)
        if annotations.paired is not None:
            selected = _select_pictures(annotations, self.columns)
        else:
            column = self._runs_column(annotations, columns)
            details["runs"] = f"column {column!r} of {annotations.name}"
            found = ObjectRows(self.options, annotations.ledger)
            selected = select_runs(annotations, columns, column, found)
        used = [*selected.used, *filter(None, [own])]
        return selected._replace(used=used, details={**details, **(selected.details or {})})

    def _runs_column(self, table: Annotations, columns: list[str]) -> str:
        if table.is_root and self.masks is not None:
            found = find_columns(columns, [str(self.masks)])
        else:
            found = find_columns(columns, COLUMNS["run lengths"])
            found = found or find_columns(columns, COLUMNS["mask"])
        if len(found) != 1:
            advice = "Name it with masks=" if table.is_root else "Call only it 'mask' or 'rle'"
            raise MissingTarget(
                f"Which of the columns {some(table.rows.column_names, 20)} of {table.name} holds "
                f"the masks, their paths or their run lengths? {advice}."
            )
        return found[0]

    # Preparing.

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        metadata = super().describe(settings, restored)
        if "mask_values" not in metadata:
            samples = self.samples(settings)
            samples.require_target()
            final = samples.detail("naming")
            named = dict(map(tuple, final or samples.detail("names") or ()))
            keys = self.classes if isinstance(self.classes, dict) else ()
            found = self._values(settings, [*keys, *named])
            naming = ClassChooser(found, named, bool(final)).choose(self.classes)
            metadata["mask_values"] = [list(pair) for pair in naming.items()]
            metadata["classes"] = classes.class_names(naming)
            metadata["classes_argument"] = self.classes
            if len(metadata["classes"]) > MAX_CLASSES:
                raise DataError(
                    f"The masks, such as {found.mask_with(found.drawn[-1])}, have over "
                    f"{MAX_CLASSES:,} classes. They may number objects. {CHECK_MASKS}"
                )
        if 0 <= self.ignore_index < len(metadata["classes"]):
            name = metadata["classes"][self.ignore_index]
            raise DataError(
                f"ignore_index={self.ignore_index} is the number of the class {name!r}. It is what "
                "batches hold for void, so leave it at -100. To make a value in the masks void, "
                "give it None in classes=, as in {0: None, 1: 'road'}."
            )
        return metadata

    def replaced(self, restored: Restored) -> Collection[str]:
        same = [restored.metadata.get(name) for name in ("classes", "classes_argument")]
        is_changed = self.classes is not None and repr(self.classes) not in map(repr, same)
        return [*(_CLASS_METADATA if is_changed else ()), *super().replaced(restored)]

    def _originals(self, samples: Samples) -> MaskOriginals:
        given = self.given
        are_runs, are_drawn = bool(samples.detail("runs")), bool(samples.detail("box_format"))
        has_use = {"mask_mode": not are_drawn, "label_column": are_runs, "run_order": are_runs}
        for name, is_useful in has_use.items():
            if getattr(given, name) is not None and not is_useful:
                raise DataError(f"{name} has no use with masks of this form. Leave it out.")
        if not are_drawn:
            return Pictures(samples, given.mask_mode == "alpha")
        if are_runs:
            if not all("runs" in own for own in samples.details):
                raise DataError(f"Only some splits have masks that are pictures. {CHECK_MASKS}")
            if given.run_order == "rows" and len({"naming" in own for own in samples.details}) > 1:
                raise DataError(
                    "The runs from to_table() go down the columns, but run_order says that those "
                    "of another split go along the rows. Write all splits with to_table()."
                )
            return RunLengths(samples, given.run_order)
        shapes = Shapes(samples)
        if len(owners := shapes.objects.owners) and not shapes.objects.has_shapes:
            raise DataError(
                f"{shapes.name(owners[0])} has boxes, but no polygons or run lengths. That is data "
                f"for DetectionDataModule. {CHECK_MASKS}"
            )
        return shapes

    def _unannotated(self, samples: Samples) -> Unannotated | None:
        """What `to_table` wrote gives a reason for each image that is not to be used."""
        return self.given.unannotated or ("background" if samples.detail("naming") else None)

    def _values(self, settings: Settings, keys: Iterable[Any]) -> MaskValues:
        """Palettes are read by their colours if any of `keys` is a colour."""
        samples = self.samples(settings)
        if self._opened is None or self._opened[0] is not samples:
            masks = self._originals(samples)
            self._opened = samples, masks, self._open_store(samples, masks, settings)
        _, masks, store = self._opened
        values = (colours.parse(key) if isinstance(key, str) else key for key in keys)
        wants_colours = any((value or 0) >= colours.COLOUR for value in values)
        return MaskValues(store, masks, self.given.mask_mode, wants_colours)

    def _open_store(self, samples: Samples, masks: MaskOriginals, settings: Settings) -> MaskStore:
        is_blank = np.zeros(len(samples), bool)
        if (self._unannotated(samples) or masks.usual) == "background":
            for split in ANNOTATED_SPLITS:
                rows = samples.in_split(split)
                if split == "train" or masks.is_annotated[rows].any():
                    is_blank[rows] = ~masks.is_annotated[rows]
            if "dropped" in samples.cell_names:
                is_blank &= [not reason for reason in samples.cells["dropped"].to_pylist()]
        reader = MaskReader(samples.originals, masks, is_blank, self.given.mask_orientation)
        store = open_masks(settings.cache, samples.source, reader, self.given.mask_mode == "alpha")
        if not store.records["num_values"][masks.is_annotated].any():
            broken = np.flatnonzero(masks.is_annotated)[:1].tolist()
            reasons = [f"{masks.name(row)}: {store.why_broken(row)}" for row in broken]
            reason = reasons[0] if reasons else "all their cells are empty"
            raise DataError(f"No image has a mask that can be read: {reason}. {CHECK_MASKS}")
        return store

    def encode(self, candidates: Candidates, context: Context) -> Target:
        samples, naming, report = candidates.samples, naming_in(context.metadata), context.report
        found, restored = self._values(context.settings, naming), context.restored.metadata
        are_pictures = found.masks.categories is None
        remedy = "Give it a class, or None for void, in classes={value: name, ...}."
        if "mask_values" in restored:
            remedy = f"Those are the checkpoint's. {NEW_RUN}"
            if restored.get("classes_argument") is None:
                classes.refuse_other_names(naming, dict(samples.detail("names") or ()))
        hint = f" {classes.OTHER_MODES}" if are_pictures else ""
        of_values, distances = found.labels(naming, remedy + hint)
        if taken := samples.detail("runs"):
            report.ledger.note_choice("Masks", f"the run lengths in {taken}", "masks=")
        is_unnamed = set(context.classes) <= set(colours.spellings(naming).values())
        if are_pictures and is_unnamed and found.seem_to_number_objects():
            largest = max(set(found.drawn) - {classes.WHITE})
            report.warn(
                "The masks may number their instances and not their classes: see "
                f"{found.mask_with(largest)}. Each number is now a class. To make them one, pass "
                f"classes={{0: 'background', **dict.fromkeys(range(1, {largest + 1}), 'object')}}."
            )

        is_annotated, paired = found.masks.is_annotated, ""
        if are_pictures:
            paired = f" Masks are files such as {samples.paired.names[0]}. {OTHER_LAYOUTS}"
        chosen = self._unannotated(samples)
        candidates.settle_unannotated("no mask", is_annotated, found.masks.usual, chosen, paired)
        clean_masks(candidates, found, distances)
        return Masks(found, of_values, naming, candidates, self.ignore_index)

    def notes(self, prepared: Prepared) -> Iterator[str]:
        if train := prepared.splits.get("train"):
            pixels = train.class_totals(len(prepared.classes))
            yield from classes.describe_classes(naming_in(prepared.metadata), pixels)
        yield from super().notes(prepared)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, training = prepared.split(split), split == "train"
        reader, finish = self.photos.reader(data, prepared), FinishMasks(self.ignore_index)
        crop_scale = self.crop_scale if training and self.pipeline.crop else None
        flips = training and self.pipeline.flip
        view = View(image_shape(prepared.metadata), "pad", crop_scale, flips)
        if split == "predict":
            images = ImageSplit(data, reader.whole, Blank("mask"))
            return self.pipeline.batches(split, prepared, images, Crops(reader, view, None, False))
        masks: Masks = data.data.target
        is_augmented = training and prepared.settings.classes.operations
        is_final = run.device.type == "cpu" and not is_augmented and self.ignore_index == VOID
        crops = MaskedCrops(reader, view, masks, np.int64 if is_final else np.int16)
        images = ImageSplit(data, reader.whole, masks)
        batches = self.pipeline.batches(split, prepared, images, crops)
        assert isinstance(batches.source, Source)
        batches.source.row_bytes += view.shape[1] * view.shape[2] * np.int64().itemsize
        stored = [*batches.stored, masks.store.blobs.spans]
        return replace(batches, then=[*batches.then, finish], stored=stored)


def naming_in(metadata: Mapping[str, Any]) -> Naming:
    return dict(map(tuple, metadata["mask_values"]))


def _select_pictures(table: Annotations, options: ColumnOptions) -> Selected:
    """The join has paired them. A path that leads nowhere must not pass for an empty cell."""
    names = [name for name in table.rows.column_names if name not in table.ledger.ignore]
    column = paired_column_of(table.rows.select(names), options)
    if table.paired is None or column is None:
        return Selected(pa.table({}), ())
    is_filled = np.array([bool(cell) for cell in table.rows[column].to_pylist()], bool)
    lost = np.flatnonzero(is_filled & (table.paired < 0))
    return Selected(pa.table({"missing": table.rows[column].take(lost)}), (), lost)


def _naming_in_table(table: Annotations, column: str) -> list[list[Any]]:
    """The pairs of a value and its class that `to_table` wrote."""
    texts = [text for text in table.rows[column].unique().to_pylist() if text]
    try:
        (pairs,) = map(json.loads, texts or ["[]"])
        if all(isinstance(key, int | str) and isinstance(name, str | None) for key, name in pairs):
            return pairs
    except (ValueError, TypeError, RecursionError):
        pass
    raise DataError(
        f"Column {column!r} of {table.name} must hold the same text in all rows, as to_table() "
        f"wrote it. Or pass ignore=[{column!r}], and name the classes with classes=."
    )
