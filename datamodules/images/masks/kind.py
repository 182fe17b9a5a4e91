"""Images with masks as a kind of data: list, cache, name the classes, clean, and crop."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, get_args

import numpy as np

from augment.fields import VOID
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images import folder_arguments
from datamodules.images.annotations.options import root_and_annotations
from datamodules.images.crops.source import Crops, View
from datamodules.images.folder_data import Images
from datamodules.images.listing import locate
from datamodules.images.listing.folders import Vanished
from datamodules.images.listing.options import LabelOptions
from datamodules.images.masks import cleaning, colours
from datamodules.images.masks.classes import ClassChooser, Naming, check_argument, class_names
from datamodules.images.masks.labels import describe_classes, label_masks
from datamodules.images.masks.layouts import MaskOptions, list_masks
from datamodules.images.masks.originals import MaskListing
from datamodules.images.masks.run_length_tables import RunOrder
from datamodules.images.masks.source import FinishMasks, MaskedCrops
from datamodules.images.masks.store import MaskStore, open_masks
from datamodules.images.masks.stored import FORMS
from datamodules.images.masks.transform import MaskTargets, MaskTransformSource, refuse_image_only
from datamodules.images.masks.values import FoundValues, find_values
from datamodules.images.masks.viewer import MaskViewer
from datamodules.images.photos import FLAG_KINDS, RESTORABLE, PhotoArguments, Photos, Place
from datamodules.images.pipeline import ImageArguments, ImagePipeline, ImageSplit, image_shape
from datamodules.images.quality.kinds import SUSPECT_LABEL
from datamodules.images.quality.review import Review, ReviewArguments
from datamodules.loading.run import Run
from datamodules.loading.source import Source, Split
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.split_record import NEW_RUN
from datamodules.preparing.viewer import Viewer

_CLASS_METADATA = ("classes", "mask_values", "classes_argument")


class Segmentation(Kind):
    """The metadata "mask_values" holds the class of each value, so that checkpoints carry it."""

    flag_kinds = (
        *(kind for kind in FLAG_KINDS if kind != SUSPECT_LABEL),
        *(cleaning.MASK_SIZE, cleaning.STRAY_VALUES, cleaning.EXIF_ROTATION),
    )
    restorable = (*RESTORABLE, "classes")

    def __init__(
        self,
        root: Place,
        masks: Any,
        image_size: int | tuple[int, int] | None,
        ignore_index: int,
        classes: Any,
        crop_scale: tuple[float, float],
        image_column: str | None,
        label_column: str | None,
        run_order: RunOrder | None,
        thresholds: dict[str, float | None] | None,
        photos: PhotoArguments,
        images: ImageArguments,
    ) -> None:
        self.pipeline = ImagePipeline(images)
        refuse_image_only("transform", images.transform)
        refuse_image_only("eval_transform", images.eval_transform)
        review = Review(ReviewArguments(thresholds=thresholds, label_model=False), self.flag_kinds)
        self.photos = Photos(photos, self.pipeline, review, image_size, default_size=512)
        self.root, masks = root_and_annotations(root, masks)
        self.classes = check_argument(classes)
        self.options = MaskOptions(
            _check_masks(masks),
            LabelOptions(image_column, label_column, group_by=photos.group_by),
            checks.one_of("run_order", run_order, (*get_args(RunOrder), None)),
            [str(name) for name in self.classes or ()],
        )
        self.ignore_index = checks.whole_number("ignore_index", ignore_index, least=-(2**31))
        checks.number("ignore_index", ignore_index, least=-(2**31), below=2**31)
        self.crop_scale = folder_arguments.crop_scale(crop_scale)
        self._listing: MaskListing | None = None
        self._store: MaskStore | None = None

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
        if "mask_values" not in metadata:
            naming = self._choose_classes(settings)
            metadata["mask_values"] = [list(pair) for pair in naming.items()]
            metadata["classes"], metadata["classes_argument"] = class_names(naming), self.classes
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
        return [*(_CLASS_METADATA if is_changed else ()), *self.photos.replaced(restored)]

    def open(self, context: Context) -> Splits:
        try:
            return self._open_listing(context)
        except Vanished:  # The listing may be as old as the first look at `classes`.
            self._listing = self._store = None
            return self._open_listing(context)

    def _open_listing(self, context: Context) -> Splits:
        listing = self._list(context.settings)
        if context.only_predicts:
            return self.photos.open(listing.images, context).for_predicting()
        naming = naming_in(context.metadata)
        store, found = self._read_masks(context.settings, map(colours.spelt, naming))
        remedy = "Give it a class, or None for void, in classes={value: name, ...}."
        if "mask_values" in context.restored.metadata:
            remedy = f"Those are the checkpoint's. {NEW_RUN}"
        assert listing.masks is not None
        masks, strays = label_masks(store, found, naming, listing.masks, remedy)

        splitter = self.photos.open(listing.images, context)
        cleaner = cleaning.MaskCleaner(splitter, listing, listing.masks, store, strays)
        cleaner.drop_unusable()
        amounts = masks.amounts(len(context.classes))
        rarest = amounts.rarest(splitter.rows.get("train", np.empty(0, np.int64)))
        content = store.records["hash"].tobytes() + masks.labels.tobytes()
        splits = splitter.splits(masks, content, rarest, cleaning.mask_identities(splitter, masks))
        cleaner.flag_mended()
        return {name: replace(split, amounts=amounts) for name, split in splits.items()}

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return self.photos.viewer(items, context, MaskViewer)

    def measure(self, train: SplitData[Images], context: Context) -> dict[str, Any]:
        return self.photos.measure(train, context)

    def notes(self, prepared: Prepared) -> Iterator[str]:
        if train := prepared.splits.get("train"):
            pixels = train.class_totals(len(prepared.classes))
            yield from describe_classes(naming_in(prepared.metadata), pixels)
        yield from self.photos.notes(prepared)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, training = prepared.split(split), split == "train"
        reader = self.photos.reader(data, prepared)
        crop_scale = self.crop_scale if training and self.pipeline.crop else None
        flips = training and self.pipeline.flip
        view = View(image_shape(prepared.metadata), "pad", crop_scale, flips)
        masks = None if split == "predict" else data.data.targets
        crops: Source = Crops(reader, view, None, planar=False)
        if masks is not None:
            is_augmented = training and prepared.settings.classes.operations
            is_final = run.device.type == "cpu" and not is_augmented and self.ignore_index == VOID
            crops = MaskedCrops(reader, view, masks, np.int64 if is_final else np.int16)
        targets = MaskTargets(masks, len(prepared.classes), self.ignore_index)
        transformed = partial(MaskTransformSource, reader.whole, data.names, targets)
        images = ImageSplit(data, reader.whole, None, transformed)
        batches = self.pipeline.batches(split, prepared, images, crops)
        if masks is not None and isinstance(batches.source, Source):
            batches.source.row_bytes += view.shape[1] * view.shape[2] * np.int64().itemsize
            batches = replace(batches, stored=[*batches.stored, masks.store.blobs.spans])
        return replace(batches, then=[*batches.then, FinishMasks(self.ignore_index)])

    def _list(self, settings: Settings) -> MaskListing:
        if self._listing is None:
            self._listing = settings.cache.listings.get(
                "masks",
                [self.options.columns, self.options.run_order, settings.ignore],
                lambda: list_masks(self.places, self.options, settings.cache, settings.ignore),
                FORMS,
            )
        return self._listing

    def _read_masks(self, settings: Settings, keys: Iterable[str]) -> tuple[MaskStore, FoundValues]:
        """Palettes are read by their colours if any of `keys` is a colour."""
        listing = self._list(settings)
        if listing.masks is None:
            raise DataError(
                f"No masks were found in {listing.images.source}. They can be pictures in a folder "
                "such as masks/ or with a suffix such as _mask, COCO, YOLO or labelme polygons, a "
                "CSV file of run lengths, or a column of a data set. Pass the folder that holds "
                "both images and masks, or say where the masks are with masks=."
            )
        if self._store is None:
            self._store = open_masks(settings.cache, listing.images, listing.masks)
        self._store.refuse_empty(listing.masks)
        wants_colours = any((colours.parse(key) or 0) >= colours.COLOUR for key in keys)
        are_drawn = listing.masks.categories is not None
        return self._store, find_values(self._store, are_drawn, wants_colours)

    def _choose_classes(self, settings: Settings) -> Naming:
        listing = self._list(settings)
        keys = self.classes if isinstance(self.classes, dict) else ()
        store, found = self._read_masks(settings, [*keys, *map(colours.spelt, listing.names)])
        return ClassChooser(listing, store, found).choose(self.classes)


def naming_in(metadata: Mapping[str, Any]) -> Naming:
    return dict(map(tuple, metadata["mask_values"]))


def _check_masks(given: Any) -> str | dict[str, str] | None:
    if given is None:
        return None
    paths = given.values() if isinstance(given, Mapping) else [given]
    if not given or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise DataError(
            "masks must be a folder, a suffix, a file, a column, or COCO files by split, not "
            f"{given!r:.80}."
        )
    if isinstance(given, Mapping):
        return {split: os.fspath(path) for split, path in given.items()}
    return os.fspath(given)
