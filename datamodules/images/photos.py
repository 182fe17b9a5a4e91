"""What every DataModule of photos shares: their cache, cleaning, statistics and pixels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, get_args

from datamodules.common import checks
from datamodules.images import folder_arguments
from datamodules.images.pipeline import ImagePipeline, image_shape
from datamodules.images.quality.review import Review
from datamodules.images.storage.store import Store, deep_range, unit_moments
from datamodules.images.target import ImageData
from datamodules.images.transform import ReadImage
from datamodules.images.viewer import Moments, PhotoViewer
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.kind import Context, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.split_data import SplitData, Splits

if TYPE_CHECKING:
    from datamodules.images.crops.reader import Reader
    from datamodules.images.storage.ingest import DecodeSettings

Storage = Literal["auto", "raw", "jpeg", "none"]


class Table(Protocol):
    """A pandas DataFrame, an Arrow table or a Hugging Face data set, named without importing it."""

    @property
    def shape(self) -> Any: ...


Place = str | Path | list[str] | Table

RESTORABLE = ("normalize", "image_size", "channels", "value_range")


class PhotoArguments(ArgumentGroup):
    """The arguments of DataModules whose images are files or cells of a data set.

    Args:
        val: Validation images that are not inside `root`.
        test: Test images that are not inside `root`.
        predict: Images to predict. By default the test images, else all.
        image_column: The column of a table that holds the images, or their paths or ids. By
            default one with a conventional name, such as "image" or "file_name".
        column_names: The names of the columns of a table that has no header.
        split_column: The column that says "train", "val", "test" or "predict" for each row. By
            default one with a conventional name, such as "split" or "is_test".
        group_by: A column, a list of columns, or a regular expression on file names whose brackets
            capture the group. A group, such as one patient, stays on one side of the split. By
            default a column with a conventional name, such as "patient_id".
        fold_column: The column that gives each image's fold, of which `fold` is held out. By
            default one with a conventional name, such as "fold".
        clean: False keeps duplicates, label conflicts and training copies of held-out images.
        channels: 3 for colour, or 1 for grey. By default that of a loaded checkpoint, else 3.
        value_range: The values of 16-bit and float images that become black and white. By
            default the least and the greatest in the training split.
        storage: Cache decoded pixels ("raw") or JPEGs, or read the originals every epoch
            ("none"). "auto" is raw up to 4 GB; past that, JPEG sources are cached as JPEG.
        max_size: The longest that a cached image's short side may be. By default twice
            `image_size`, and no limit with a transform.
        jpeg_quality: From 1 to 100, for the images that the JPEG cache cannot keep as they are.
    """

    _: KW_ONLY
    val: Place | None = None
    test: Place | None = None
    predict: Place | None = None
    image_column: str | None = None
    column_names: list[str] | None = None
    split_column: str | None = None
    group_by: str | list[str] | None = None
    fold_column: str | None = None
    clean: bool = True
    channels: int | None = None
    value_range: tuple[float, float] | None = None
    storage: Storage = "auto"
    max_size: int | None = None
    jpeg_quality: int = 93


class Photos:
    """The part of a kind of data that does not depend on what the images are annotated with.

    Its methods are named after those of `Kind` that call them.

    Args:
        image_size: As the user gave it.
        default_size: The side to use if neither the user nor a checkpoint gives one.
        longest_view: The longest side of any view that has a size of its own.
        crop_scale: The range of the share of the area that training crops cover.

    Attributes:
        chosen: The metadata that the user gave, which overrules a checkpoint's.
    """

    def __init__(
        self,
        given: PhotoArguments,
        pipeline: ImagePipeline,
        review: Review,
        image_size: int | tuple[int, int] | None,
        default_size: int,
        longest_view: int = 0,
        crop_scale: tuple[float, float] = (1, 1),
    ) -> None:
        self.longest_view = longest_view
        self.usual_crop = sum(crop_scale) / 2 if pipeline.crop else 1
        self.pipeline, self.review, self.default_size = pipeline, review, default_size
        self.chosen: dict[str, Any] = {}
        self.choose(
            image_size=folder_arguments.height_and_width(image_size),
            channels=self.check_channels(given.channels),
            value_range=folder_arguments.value_range(given.value_range),
        )
        self.clean = checks.switch("clean", given.clean)
        self.storage = checks.one_of("storage", given.storage, get_args(Storage))
        self.max_size = checks.optional_whole_number("max_size", given.max_size)
        self.jpeg_quality = checks.whole_number("jpeg_quality", given.jpeg_quality)
        checks.number("jpeg_quality", given.jpeg_quality, least=1, below=101)

    @staticmethod
    def check_channels(channels: Any) -> int | None:
        return checks.one_of("channels", channels, (1, 3, None))

    def choose(self, **metadata: Any) -> None:
        """Adds those arguments to `chosen` that are not None."""
        self.chosen |= {name: value for name, value in metadata.items() if value is not None}

    def describe(self, restored: Restored) -> dict[str, Any]:
        size = (self.default_size, self.default_size)
        defaults = {"image_size": size, "channels": 3, "value_range": None}
        return {**defaults, **restored.metadata, **self.chosen}

    def replaced(self, restored: Restored) -> list[str]:
        changed = restored.changed_by(self.chosen)
        if "channels" in changed or "value_range" in changed:
            changed += ["mean", "std", "value_range"]
        if "image_size" in changed:
            changed.append("cached_side")
        return [*changed, *self.pipeline.replaced]

    def adjusted(self, before: Prepared) -> dict[str, Any]:
        """A run whose `image_size` changes keeps its cache, unless a new one would hold more."""
        size = self.chosen.get("image_size", before.metadata["image_size"])
        if size == before.metadata["image_size"]:
            return {}
        cached, wanted = self.decode_settings(before).max_size, self._side_to_cache(size)
        if self.max_size or cached is None:
            return {"image_size": size}
        short_sides = _store_of(before).records["original_shape"].min(1)
        suffices = cached >= min(wanted, short_sides.max())
        return {"image_size": size, "cached_side": cached if suffices else wanted}

    def viewer(self, items: Splits, context: Context) -> PhotoViewer:
        def read_image(split: SplitData[ImageData]) -> ReadImage:
            scale = context.restored.statistics.get("value_range")
            return self._reader(split, context, scale or _deep_range(items.get("train"))).whole

        return PhotoViewer(items, context.classes, read_image, _moments)

    def measure(self, train: SplitData[ImageData], context: Context) -> dict[str, Any]:
        channels = context.metadata["channels"]
        scale = self.pipeline.measure(partial(_moments, train), channels)
        measured = {**scale, "value_range": _deep_range(train)}
        if train.data.store.entry.details["policy"] == "mixed":
            measured["auto_storage"] = "mixed"  # For `reader_of_one`, where the data is gone.
        return measured

    def notes(self, prepared: Prepared) -> Iterator[str]:
        if found := _deep_range(prepared.splits.get("train")):
            low, high = prepared.statistics.get("value_range") or found
            yield f"Deep images run from {low:g} (black) to {high:g} (white); see value_range."

    def reader(self, split: SplitData[ImageData], prepared: Prepared) -> "Reader":
        """Reads crops and whole images of a split, as uint8."""
        return self._reader(split, prepared, prepared.statistics.get("value_range"))

    def reader_of_one(
        self, image: Any, context: Context, statistics: Mapping[str, Any]
    ) -> "Reader":
        """Reads an image from outside the data as row 0, just as if it were cached."""
        from datamodules.images.one_image import reader_of

        policy: Any = self.storage
        if isinstance(context, Prepared):
            policy = _store_of(context).entry.details["policy"]
        elif policy == "auto":
            policy = statistics.get("auto_storage", "raw")
        return reader_of(
            image, self.decode_settings(context), policy, statistics.get("value_range")
        )

    def decode_settings(self, context: Context) -> "DecodeSettings":
        """The settings that shape the stored pixels."""
        from datamodules.images.storage.ingest import DecodeSettings

        channels, *size = image_shape(context.metadata)
        usual = context.metadata.get("cached_side") or self._side_to_cache(size)
        max_size = self.max_size or (None if self.pipeline.has_transform else usual)
        return DecodeSettings(
            max_size, channels, context.metadata["value_range"], self.jpeg_quality
        )

    def _side_to_cache(self, image_size: Sequence[int]) -> int:
        """Twice the model's, or more if a crop of the usual size would have to be enlarged."""
        for_crops = math.ceil(max(image_size) / math.sqrt(self.usual_crop))
        return max(2 * max(*image_size, self.longest_view), for_crops)

    def _reader(
        self, split: SplitData[ImageData], context: Context, value_range: tuple[float, float] | None
    ) -> "Reader":
        """`value_range` is that of the deep images in training, if it had any."""
        from datamodules.images.crops.reader import Reader

        images = split.data
        originals = images.samples.originals if self.storage == "none" else None
        # If training had no deep image, those of other splits can only be scaled by their own.
        scale = value_range or deep_range(images.store.records) or (0, 255)
        return Reader(images.store, originals, self.decode_settings(context), scale)


def _store_of(prepared: Prepared) -> Store:
    return next(iter(prepared.splits.values())).data.store


def _deep_range(split: SplitData[ImageData] | None) -> tuple[float, float] | None:
    return deep_range(split.data.store.records, split.rows.array()) if split else None


def _moments(split: SplitData[ImageData]) -> Moments:
    return unit_moments(split.data.store.records, split.rows.array())
