"""Captioned images as a kind of data."""

import copy
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, get_args

import numpy as np

from datamodules.captions import faults, locate, matching
from datamodules.captions.columns import check_caption_column
from datamodules.captions.found import CaptionOptions
from datamodules.captions.processor import Processor, check_processor
from datamodules.captions.shapes import Buckets, Size, assign_buckets
from datamodules.captions.source import BucketImages, CaptionedImages
from datamodules.captions.texts import Captions
from datamodules.captions.tokens import CaptionTokens
from datamodules.captions.viewer import CaptionViewer
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images import folder_arguments
from datamodules.images.crops.source import Crops, Interpolation, Resize, View
from datamodules.images.folder_data import Images
from datamodules.images.listing.locate import locate_all
from datamodules.images.listing.options import LabelOptions
from datamodules.images.listing.stored import FORMS
from datamodules.images.photos import FLAG_KINDS, RESTORABLE, PhotoArguments, Photos, Place
from datamodules.images.pipeline import ImageArguments, ImagePipeline, ImageSplit
from datamodules.images.quality.kinds import SUSPECT_LABEL
from datamodules.images.quality.review import Review, ReviewArguments
from datamodules.loading.buckets import ByBucket
from datamodules.loading.order import RowsAt
from datamodules.loading.run import Run
from datamodules.loading.source import Source, Split
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Viewer

_DEFAULT_VIEW = {"resize": "crop", "crop_pct": 1.0, "interpolation": "bilinear"}


class CaptionedPhotos(Kind):
    """A row is an image with all its captions, so they stay on one side of every split."""

    flag_kinds = (*(kind for kind in FLAG_KINDS if kind != SUSPECT_LABEL), *faults.KINDS)
    restorable = (*RESTORABLE, *_DEFAULT_VIEW)

    def __init__(
        self,
        root: Place,
        captions: Any,
        processor: Any,
        buckets: Any,
        image_size: int | tuple[int, int] | None,
        image_column: str | None,
        caption_column: str | list[str] | None,
        split_lines: bool,
        max_length: int | None,
        crop_scale: tuple[float, float],
        resize: Resize | None,
        crop_pct: float | None,
        interpolation: Interpolation | None,
        photos: PhotoArguments,
        images: ImageArguments,
        review: ReviewArguments,
    ) -> None:
        self.captions = locate.check_captions(captions)
        self.given_processor, self.given_normalize = check_processor(processor), images.normalize
        self.buckets = None if buckets is None or buckets is False else Buckets(buckets)
        if self.buckets and self.buckets.sizes:
            if image_size is not None:
                raise DataError("buckets lists the sizes of batches, so leave image_size out.")
            image_size = self.buckets.largest_square
        if images.normalize is None:
            images = copy.copy(images)
            images.normalize = "dataset"
        self.pipeline = ImagePipeline(images)
        self.review = Review(review, self.flag_kinds, faults.THRESHOLDS)
        self.photos = Photos(photos, self.pipeline, self.review, image_size, default_size=224)
        self.root = root
        LabelOptions(image_column, group_by=photos.group_by)  # It checks that they are text.
        caption_column = check_caption_column(caption_column)
        split_lines = checks.switch("split_lines", split_lines)
        self.options = CaptionOptions(image_column, caption_column, split_lines, photos.group_by)
        self.max_length = checks.optional_whole_number("max_length", max_length)
        self.crop_scale = folder_arguments.crop_scale(crop_scale)
        if crop_pct is not None and checks.number("crop_pct", crop_pct, least=0.01) > 1:
            raise DataError(f"crop_pct must be at most 1, not {crop_pct!r}.")
        view = {
            "resize": checks.one_of("resize", resize, (*get_args(Resize), None)),
            "crop_pct": crop_pct,
            "interpolation": checks.one_of(
                "interpolation", interpolation, (*get_args(Interpolation), None)
            ),
        }
        self.chosen = {name: value for name, value in view.items() if value is not None}
        self._tokens: CaptionTokens | None = None

    @cached_property
    def processor(self) -> Processor | None:
        given = self.given_processor
        return None if given is None else Processor(given, self.max_length)

    @cached_property
    def places(self) -> dict[str, Any]:
        return locate_all(self.root, None, self.photos.other_places)

    def check_paths(self) -> None:
        _ = self.places

    def check_settings(self, settings: Settings) -> None:
        self.review.check_drop(settings.drop)
        self.pipeline.check_augmentations(settings.classes.operations)
        if faults.SUSPECT in settings.drop and self.review.label_model is False:
            raise DataError(f"drop names {faults.SUSPECT!r}, but its check is turned off.")
        if settings.classes.mixes_labels or settings.classes.mix_off_epochs:
            raise DataError("Captions cannot be mixed. Leave out mixup, cutmix and mix_off_epochs.")
        if settings.classes.balance != "none":
            raise DataError("balance needs classes, which captioned images lack. Leave it out.")
        if self.buckets and self.pipeline.has_transform:
            raise DataError("buckets and a transform would both set the size. Leave one out.")
        if self.max_length and self.given_processor is None:
            raise DataError("max_length counts tokens, so it needs a processor.")
        if self.given_normalize == "raw" and self.given_processor is not None:
            raise DataError("The model of a processor needs floats, so normalize cannot be 'raw'.")

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        """The arguments come first, then the checkpoint, then the processor."""
        metadata = {**_DEFAULT_VIEW, **self.photos.describe(restored)}
        if self.processor:
            if metadata["channels"] != 3:
                raise DataError("A processor gives 3 channels. Leave out channels or processor.")
            metadata |= {**self.processor.view, "processor": self.processor.settings}
        return {**metadata, **restored.metadata, **self.photos.chosen, **self.chosen}

    def replaced(self, restored: Restored) -> Collection[str]:
        names = [*restored.changed_by(self.chosen), *self.photos.replaced(restored)]
        if self.processor and restored.metadata.get("processor") != self.processor.settings:
            names += ["processor", *self.processor.view, "mean", "std"]
        if self.given_normalize == "dataset" and restored.settings.get("normalize") != "dataset":
            names += ["mean", "std"] if "processor" in restored.metadata else []
        return names

    def open(self, context: Context) -> Splits:
        from datamodules.captions.cleaning import captioned_splits, refuse_uncaptioned

        settings = context.settings
        found = settings.cache.listings.get(
            "captions",
            [self.options, settings.ignore],
            lambda: locate.list_captioned_images(
                self.places, self.captions, self.options, settings
            ),
            FORMS,
        )
        if context.only_predicts:
            return self.photos.open(found.listing, context).for_predicting(Captions(found.by_image))
        refuse_uncaptioned(found)
        splits, captions = captioned_splits(found, self.photos.open(found.listing, context))
        findings = faults.CaptionFindings(captions, splits, context.report)
        findings.flag_texts(settings.cache, found.listing.source, self.review.thresholds)
        if self.processor:
            tokens = CaptionTokens(settings.cache, found.listing.source, captions, self.processor)
            reason = f"only {self.processor.max_length} tokens are kept of"
            findings.add("long caption", tokens.cut, lambda _: reason, action="cut")
            self._tokens = tokens
        return splits

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return self.photos.viewer(items, context, CaptionViewer)

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        model, threshold = self.review.label_model, self.review.thresholds[faults.SUSPECT]
        if model is True or (model is None and faults.SUSPECT in context.settings.drop):
            model = matching.DEFAULT_MODEL
        if not model or "train" not in viewer.items or threshold == math.inf:
            return []
        captions, cache = viewer.items["train"].data.targets, context.settings.cache
        findings = faults.CaptionFindings(captions, viewer.items, context.report)
        run = partial(matching.flag_suspects, str(model), threshold, findings, viewer, cache)
        return [Check((faults.SUSPECT,), run)]

    def measure(self, train: SplitData[Images], context: Context) -> dict[str, Any]:
        statistics = self.photos.measure(train, context)
        if self.processor and self.given_normalize is None:
            statistics |= self.processor.scale
        return statistics

    def notes(self, prepared: Prepared) -> Iterator[str]:
        yield from self.photos.notes(prepared)
        if (train := prepared.splits.get("train")) is None:
            return
        rows = train.rows.array()
        if (counts := train.data.targets.counts(rows)).max() > 1:
            yield (
                f"The training images have {counts.sum():,} captions. Training draws one of an "
                "image's captions in each epoch, and evaluation takes its first."
            )
        if self.buckets:
            sizes, buckets = self._bucketed("train", prepared)
            filled = zip(sizes, np.bincount(buckets[rows]).tolist(), strict=False)
            listed = ", ".join(f"{count:,} at {h} x {w}" for (h, w), count in filled if count)
            yield f"Training images by bucket (height x width): {listed}."

    def unshuffled_rows(self, split: Split, prepared: Prepared) -> RowsAt:
        rows = prepared.split(split).rows
        if not self.buckets:
            return rows.take
        return ByBucket(rows.array(), self._bucketed(split, prepared)[1], shuffle=False).for_epoch(
            0
        )

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, metadata, training = prepared.split(split), prepared.metadata, split == "train"
        reader = self.photos.reader(data, prepared)

        def crops(size: Size) -> Source:
            view = View(
                (metadata["channels"], *size),
                metadata["resize"],
                self.crop_scale if training and self.pipeline.crop else None,
                training and self.pipeline.flip,
                metadata["crop_pct"],
                metadata["interpolation"],
            )
            return Crops(reader, view, None, planar=False)

        sizes, order = [tuple(metadata["image_size"])], None
        built_in = crops(sizes[0])
        if self.buckets:
            sizes, buckets = self._bucketed(split, prepared)
            built_in = BucketImages(list(map(crops, sizes)), buckets)
            order = ByBucket(data.rows.array(), buckets, training and prepared.settings.shuffle)
        images = ImageSplit(data, reader.whole, None)
        batches = self.pipeline.batches(split, prepared, images, built_in)
        assert isinstance(batches.source, Source)
        constants = None
        if self.processor:  # Its model has learned the positions of one size only.
            is_own_size = sizes == [self.processor.view["image_size"]]
            constants = {} if is_own_size else {"interpolate_pos_encoding": True}
        source = CaptionedImages(batches.source, data.data.targets, self._tokens, constants)
        return replace(batches, source=source, order=order)

    def _bucketed(self, split: Split, prepared: Prepared) -> tuple[list[Size], np.ndarray]:
        """The sizes, and each row's bucket. Training needs enough rows in each to fill a batch."""
        assert self.buckets is not None
        data, settings, least = prepared.split(split), prepared.settings, 1
        if split == "train":
            least = settings.batch_size if settings.drop_last else min(2, settings.batch_size)
        sizes = self.buckets.sizes_for(prepared.metadata["image_size"])
        shapes = data.data.store.records["original_shape"]
        return sizes, assign_buckets(shapes, data.rows.array(), sizes, least)
