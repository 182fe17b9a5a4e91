"""`Photos` for a kind of data that can also train on all the bands and bits of its images."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images.full_depth import (
    PICTURE_CHANNELS,
    BandStatistics,
    FullDepthReader,
    is_full_depth,
)
from datamodules.images.photos import Photos
from datamodules.images.target import ImageData
from datamodules.images.transform import ReadImage
from datamodules.images.viewer import PhotoViewer
from datamodules.preparing.kind import Context, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.split_data import SplitData, Splits

if TYPE_CHECKING:
    from datamodules.images.storage.ingest import Preparation

MOST_BANDS = 255


class DeepPhotos(Photos):
    """Unless the arguments or a checkpoint ask for full depth, it is just `Photos`."""

    def __init__(self, *arguments: Any, full_depth: bool | None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if full_depth is not None:
            self.chosen["full_depth"] = checks.switch("full_depth", full_depth)
        self._refuse_conflicts({"channels": 3, **self.chosen}, Restored())

    @staticmethod
    def check_channels(channels: Any) -> int | None:
        if (checks.optional_whole_number("channels", channels) or 0) > MOST_BANDS:
            raise DataError(f"channels must be at most {MOST_BANDS}, not {channels}.")
        return None if channels is None else int(channels)

    def describe(self, restored: Restored) -> dict[str, Any]:
        metadata = super().describe(restored)
        self._refuse_conflicts(metadata, restored)
        return metadata

    def replaced(self, restored: Restored) -> list[str]:
        changed = super().replaced(restored)
        return [*changed, "band_ranges"] if "value_range" in changed else changed

    def preparation(self, context: Context) -> "Preparation":
        usual = super().preparation(context)
        if is_full_depth(context.metadata):  # The range is applied to each crop instead.
            return replace(usual, value_range=None, full_depth=True)
        return usual

    def viewer(self, items: Splits, context: Context) -> PhotoViewer:
        viewer = super().viewer(items, context)

        def read_image(split: SplitData[ImageData]) -> ReadImage:
            ranges = self._ranges(items.get("train", split), context)
            return FullDepthReader(split.data.store, ranges).whole

        def moments(split: SplitData[ImageData]) -> Any:
            return _bands(split, context).moments(split.rows.array(), self._ranges(split, context))

        if is_full_depth(context.metadata):
            viewer.reader, viewer.moments = read_image, moments
        return viewer

    def measure(self, train: SplitData[ImageData], context: Context) -> dict[str, Any]:
        if not is_full_depth(context.metadata):
            return super().measure(train, context)
        ranges = self._ranges(train, context)
        moments = partial(_bands(train, context).moments, train.rows.array(), ranges)
        return {**self.pipeline.measure(moments, len(ranges)), "band_ranges": ranges}

    def notes(self, prepared: Prepared) -> Iterator[str]:
        if not is_full_depth(prepared.metadata):
            yield from super().notes(prepared)
            return
        spans = [f"{low:g} to {high:g}" for low, high in prepared.statistics["band_ranges"]]
        listed = ", ".join(spans if len(set(spans)) > 1 else spans[:1])
        yield f"Images keep their full depth. By band, 0 to 1 stands for {listed}; see value_range."

    def reader(self, split: SplitData[ImageData], prepared: Prepared) -> Any:
        if not is_full_depth(prepared.metadata):
            return super().reader(split, prepared)
        return FullDepthReader(split.data.store, self._ranges(split, prepared))

    def reader_of_one(self, image: Any, context: Context, statistics: Mapping[str, Any]) -> Any:
        reader = super().reader_of_one(image, context, statistics)
        if not is_full_depth(context.metadata):
            return reader
        return FullDepthReader(reader.store, statistics["band_ranges"])

    def _ranges(self, train: SplitData[ImageData], context: Context) -> list[list[float]]:
        """Those in use, else those of a checkpoint, else those that `train` gives."""
        known = context.statistics if isinstance(context, Prepared) else context.restored.statistics
        if "band_ranges" in known:
            return known["band_ranges"]
        return _bands(train, context).ranges(train.rows.array(), context.metadata["value_range"])

    def _refuse_conflicts(self, metadata: Mapping[str, Any], restored: Restored) -> None:
        """The checkpoint's statistics hold only for the depth that it was trained at."""
        channels = metadata["channels"]
        has_bands = channels not in PICTURE_CHANNELS
        if has_bands and self.chosen.get("full_depth") is False:
            raise DataError(f"channels={channels} needs full_depth. Leave full_depth=False out.")
        was_full_depth = "band_ranges" in restored.statistics
        if "mean" in restored.statistics and was_full_depth != is_full_depth(metadata):
            raise DataError(f"The checkpoint was trained with full_depth={was_full_depth}.")
        if not is_full_depth(metadata):
            return
        asked = f"channels={channels}" if has_bands else "full_depth=True"
        conflicts = {
            f"storage={self.storage!r}": self.storage not in ("auto", "raw"),
            "normalize='raw'": self.pipeline.normalize == "raw",
            "a transform": self.pipeline.has_transform,
        }
        for setting, is_given in conflicts.items():
            if is_given:
                raise DataError(
                    f"{asked} crops floats from the raw cache, so it cannot go with {setting}. "
                    "Leave one of them out."
                )


def _bands(split: SplitData[ImageData], context: Context) -> BandStatistics:
    return BandStatistics(context.settings.cache, split.data.store, context.metadata["channels"])
