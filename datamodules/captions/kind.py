"""Captioned images as a kind of data."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, get_args

import numpy as np

from datamodules.captions import cleaning, matching
from datamodules.captions.processor import CaptionTokens, Processor
from datamodules.captions.reading import find_captions, select_captions
from datamodules.captions.shapes import BucketImages, Buckets, Size
from datamodules.captions.source import CaptionedImages
from datamodules.common import checks
from datamodules.common.names import COLUMNS
from datamodules.errors import DataError
from datamodules.images.crops.source import Crops, Interpolation, Resize
from datamodules.images.crops.views import DEFAULT_VIEW, ViewArguments, Views
from datamodules.images.kind import PhotoKind
from datamodules.images.photos import RESTORABLE, PhotoArguments, Photos, Place
from datamodules.images.pipeline import ImageArguments, ImagePipeline, ImageSplit
from datamodules.images.quality.review import Review, ReviewArguments
from datamodules.images.samples.listing import Annotations, Listing
from datamodules.images.samples.reading import ColumnOptions, Reading, Selected
from datamodules.images.samples.user_tables import by_split
from datamodules.images.target import Candidates, Target
from datamodules.loading.buckets import ByBucket
from datamodules.loading.order import RowsAt
from datamodules.loading.run import Run
from datamodules.loading.source import Source, Split
from datamodules.preparing.kind import Batches, Context, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits

_DEFAULT_VIEW = {"resize": "crop", **DEFAULT_VIEW}


class CaptionedPhotos(PhotoKind):
    """A row is an image with all its captions, so they stay on one side of every split."""

    flag_kinds = (*PhotoKind.flag_kinds, *cleaning.KINDS)
    restorable = (*RESTORABLE, *_DEFAULT_VIEW)

    def __init__(
        self,
        root: Place,
        captions: Any,
        processor: Any,
        buckets: Any,
        image_size: int | tuple[int, int] | None,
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
        self.captions = captions
        if captions is not None:
            by_split(captions, "captions")  # It refuses any other form.
        self.given_processor, self.given_normalize = processor, images.normalize
        self.buckets = None if buckets is None or buckets is False else Buckets(buckets)
        if self.buckets and self.buckets.sizes:
            if image_size is not None:
                raise DataError("buckets lists the sizes of batches, so leave image_size out.")
            image_size = self.buckets.largest_square
        if images.normalize is None:
            images.normalize = "dataset"
        pipeline = ImagePipeline(images)
        view = ViewArguments(crop_pct=crop_pct, interpolation=interpolation)
        self.views = Views(view, crop_scale, pipeline)
        checked = Review(review, self.flag_kinds, cleaning.THRESHOLDS)
        pixels = Photos(photos, pipeline, checked, image_size, 224, 0, self.views.crop_scale)
        resize = checks.one_of("resize", resize, (*get_args(Resize), None))
        pixels.choose(resize=resize, **self.views.chosen)
        named = checks.names("caption_column", caption_column)
        columns = ColumnOptions("captions", target_names=COLUMNS["caption"], named=named)
        super().__init__(root, photos, pixels, columns)
        self.split_lines = checks.switch("split_lines", split_lines)
        self.reading_options = [split_lines, isinstance(captions, str) and captions]
        self.max_length = checks.optional_whole_number("max_length", max_length)
        self._tokens: CaptionTokens | None = None

    @cached_property
    def processor(self) -> Processor | None:
        given = self.given_processor
        return None if given is None else Processor(given, self.max_length)

    def check_settings(self, settings: Settings) -> None:
        super().check_settings(settings)
        if cleaning.SUSPECT in settings.drop and self.review.label_model is False:
            raise DataError(f"drop names {cleaning.SUSPECT!r}, but its check is turned off.")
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
        return {**metadata, **restored.metadata, **self.photos.chosen}

    def replaced(self, restored: Restored) -> Collection[str]:
        names = self.photos.replaced(restored)
        if self.processor and restored.metadata.get("processor") != self.processor.settings:
            names += ["processor", *self.processor.view, "mean", "std"]
        if self.given_normalize == "dataset" and restored.settings.get("normalize") != "dataset":
            names += ["mean", "std"] if "processor" in restored.metadata else []
        return names

    def find(self, listing: Listing) -> Reading:
        given = listing.root_file if self.captions is None else self.captions
        return find_captions(listing, given, self.columns, self.split_lines)

    def select(self, annotations: Annotations, columns: list[str]) -> Selected:
        named = self.columns.named
        if not self.split_lines and (annotations.is_root or annotations.image_column):
            raise DataError("split_lines is for captions in text files, but these are in a table.")
        if annotations.is_root and self.captions is not None:
            if named:
                raise DataError("Name the column in only one of captions and caption_column.")
            named = checks.names("captions", self.captions)
        return select_captions(annotations, columns, named)

    def encode(self, candidates: Candidates, context: Context) -> Target:
        return cleaning.encode_captions(candidates, self.photos.clean)

    def after_copies(self, items: Splits, context: Context) -> Splits:
        items = super().after_copies(items, context)
        if context.only_predicts:
            return items
        findings = cleaning.CaptionFindings(items, context)
        findings.flag_texts(self.review.thresholds)
        if self.processor:
            cache, source = findings.cache, findings.source
            self._tokens = CaptionTokens(cache, source, findings.captions, self.processor)
            reason = f"only {self.processor.max_length} tokens are kept of"
            numbers = self._tokens.truncated.array
            findings.add("long caption", numbers, lambda _: reason, action="cut")
        return items

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        model, threshold = self.review.label_model, self.review.thresholds[cleaning.SUSPECT]
        if model is True or (model is None and cleaning.SUSPECT in context.settings.drop):
            model = matching.DEFAULT_MODEL
        if not model or "train" not in viewer.items or threshold == math.inf:
            return []
        findings = cleaning.CaptionFindings(viewer.items, context)
        run = partial(matching.flag_suspects, str(model), threshold, findings, viewer)
        return [Check((cleaning.SUSPECT,), run)]

    def measure(self, train: SplitData[Any], context: Context) -> dict[str, Any]:
        statistics = self.photos.measure(train, context)
        if self.processor and self.given_normalize is None:
            statistics |= self.processor.scale
        return statistics

    def notes(self, prepared: Prepared) -> Iterator[str]:
        yield from self.photos.notes(prepared)
        if self.buckets and "train" in prepared.splits:
            sizes, buckets = self.buckets.assign("train", prepared)
            counts = np.bincount(buckets[prepared.splits["train"].rows.array()])
            filled = zip(sizes, counts.tolist(), strict=False)
            listed = ", ".join(f"{count:,} at {h} x {w}" for (h, w), count in filled if count)
            yield f"Training images by bucket (height x width): {listed}."

    def unshuffled_rows(self, split: Split, prepared: Prepared) -> RowsAt:
        rows = prepared.split(split).rows
        if not self.buckets:
            return rows.take
        _, buckets = self.buckets.assign(split, prepared)
        return ByBucket(rows.array(), buckets, shuffle=False).for_epoch(0)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, metadata, training = prepared.split(split), prepared.metadata, split == "train"
        reader = self.photos.reader(data, prepared)

        def crops(size: Size) -> Source:
            view = self.views.view({**metadata, "image_size": size}, training)
            return Crops(reader, view, None, planar=False)

        sizes, order = [tuple(metadata["image_size"])], None
        built_in = crops(sizes[0])
        if self.buckets:
            sizes, buckets = self.buckets.assign(split, prepared)
            built_in = BucketImages(list(map(crops, sizes)), buckets)
            order = ByBucket(data.rows.array(), buckets, training and prepared.settings.shuffle)
        images = ImageSplit(data, reader.whole, None)
        batches = self.pipeline.batches(split, prepared, images, built_in)
        assert isinstance(batches.source, Source)
        constants = None
        if self.processor:  # Its model has learned the positions of one size only.
            is_own_size = sizes == [self.processor.view["image_size"]]
            constants = {} if is_own_size else {"interpolate_pos_encoding": True}
        source = CaptionedImages(batches.source, data.data.target, self._tokens, constants)
        return replace(batches, source=source, order=order)
