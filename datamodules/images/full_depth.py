"""Photos that keep all their bands and bits: their statistics, and their crops as floats."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F

from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images.photos import Photos
from datamodules.images.storage.store import DEPTH_TYPES, Store, deep_range, unit_moments
from datamodules.images.target import ImageData
from datamodules.images.transform import ReadImage
from datamodules.images.viewer import Moments, PhotoViewer
from datamodules.preparing.kind import Context, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.split_data import SplitData, Splits

if TYPE_CHECKING:
    from datamodules.images.storage.ingest import DecodeSettings

MOST_BANDS = 255
PICTURE_CHANNELS = (1, 3)


def is_full_depth(metadata: Mapping[str, Any]) -> bool:
    return bool(metadata.get("full_depth")) or metadata["channels"] not in PICTURE_CHANNELS


def _samples(store: Store, row: int) -> np.ndarray:
    """(height, width, bands), as stored."""
    record = store.records[row]
    return store.blobs[row].view(DEPTH_TYPES[record["depth"]]).reshape(*record["shape"], -1)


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

    def decode_settings(self, context: Context) -> "DecodeSettings":
        usual = super().decode_settings(context)
        if is_full_depth(context.metadata):  # The range is applied to each crop instead.
            return replace(usual, value_range=None, full_depth=True)
        return usual

    def viewer(self, items: Splits, context: Context) -> PhotoViewer:
        viewer = super().viewer(items, context)

        def read_image(split: SplitData[ImageData]) -> ReadImage:
            ranges = _band_ranges(items.get("train", split), context)
            return FullDepthReader(split.data.store, ranges).whole

        if is_full_depth(context.metadata):
            viewer.reader, viewer.moments = read_image, partial(_moments, context=context)
        return viewer

    def measure(self, train: SplitData[ImageData], context: Context) -> dict[str, Any]:
        if not is_full_depth(context.metadata):
            return super().measure(train, context)
        ranges = _band_ranges(train, context)
        scale = self.pipeline.measure(partial(_moments, train, context), len(ranges))
        return {**scale, "band_ranges": ranges}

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
        return FullDepthReader(split.data.store, _band_ranges(split, prepared))

    def reader_of_one(self, image: Any, context: Context, statistics: Mapping[str, Any]) -> Any:
        reader = super().reader_of_one(image, context, statistics)
        if not is_full_depth(context.metadata):
            return reader
        return FullDepthReader(reader.store, statistics["band_ranges"])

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


def _band_ranges(train: SplitData[ImageData], context: Context) -> list[list[float]]:
    """For each band of the deep images, the values that become 0 and 1.

    They are those in use, else those of a checkpoint, else those that `train` gives. Grey and
    colour pictures have one range, so that they look as they would at 8 bits.
    """
    known = context.statistics if isinstance(context, Prepared) else context.restored.statistics
    if "band_ranges" in known:
        return known["band_ranges"]
    records, rows = train.data.store.records, train.rows.array()
    channels, given = context.metadata["channels"], context.metadata["value_range"]
    deep = records["range"][rows[records["depth"][rows] > 1]].astype(float)
    if given or not len(deep) or channels in PICTURE_CHANNELS:
        shared = given or deep_range(records, rows) or deep_range(records)
        return [list(map(float, shared or (0, 255)))] * channels
    lows, highs = deep.min((0, 2)), deep.max((0, 2))
    return np.column_stack((lows, np.where(highs > lows, highs, lows + 1))).tolist()


def _moments(split: SplitData[ImageData], context: Context) -> Moments:
    return unit_moments(split.data.store.records, split.rows.array(), _band_ranges(split, context))


@dataclass(frozen=True)
class FullDepthReader:
    """As `Reader`, but its crops are float32. Values outside `ranges` are kept, not clipped."""

    dtype: ClassVar[type] = np.float32

    store: Store
    ranges: list[list[float]]

    def crops(
        self,
        rows: np.ndarray,
        boxes: np.ndarray,
        flips: np.ndarray,
        places: np.ndarray,
        out: np.ndarray,
        interpolation: str = "bilinear",
    ) -> None:
        for at, row in enumerate(rows.tolist()):
            top, left, height, width = places[at].tolist()
            crop = self._crop(row, boxes[at], (height, width), interpolation)
            out[at, top : top + height, left : left + width] = crop[:, ::-1] if flips[at] else crop

    def whole(self, row: int) -> np.ndarray:
        """A uint8 picture of the first three bands, or of the first if there are fewer."""
        shown = 3 if len(self.ranges) >= 3 else 1
        scaled = self._scaled(_samples(self.store, row))[..., :shown]
        return np.rint(255 * scaled.clip(0, 1)).astype(np.uint8)

    def _crop(self, row: int, box: np.ndarray, size: tuple[int, int], mode: str) -> np.ndarray:
        """A box of integers is cut out and then resized. One of floats is cut out afterwards."""
        samples = _samples(self.store, row)
        if box.dtype.kind != "f":
            top, left, height, width = box.tolist()
            cut = samples[top : top + height, left : left + width]
            return _resized(self._scaled(cut), size, mode)
        zoom = size / box[2:]
        height, width = np.rint(samples.shape[:2] * zoom).astype(int).tolist()
        top, left = np.rint(box[:2] * zoom).astype(int).tolist()
        resized = _resized(self._scaled(samples), (height, width), mode)
        return resized[top : top + size[0], left : left + size[1]]

    def _scaled(self, samples: np.ndarray) -> np.ndarray:
        """A new float32 array. Grey fills all bands."""
        ranges = [[0, 255]] * len(self.ranges) if samples.dtype == np.uint8 else self.ranges
        lows, highs = np.array(ranges, np.float32).T
        scaled = np.subtract(samples, lows, dtype=np.float32)
        scaled /= highs - lows
        return scaled


def _resized(pixels: np.ndarray, size: tuple[int, int], mode: str) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels
    batch = torch.from_numpy(pixels).permute(2, 0, 1)[None]
    return F.interpolate(batch, size, mode=mode, antialias=True)[0].permute(1, 2, 0).numpy()
