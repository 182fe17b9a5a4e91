"""Images that keep all their bands and bits: their statistics, and their crops as floats."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F

from datamodules.cache import Cache, Draft
from datamodules.images.storage.store import DEPTH_TYPES, PIXELS, Store, deep_range
from datamodules.loading.machine import usable_cores
from datamodules.loading.threads import map_on_threads

PICTURE_CHANNELS = (1, 3)
_MEASURES = "bands.npy"
_LEAST, _GREATEST, _MEAN, _VARIANCE = range(4)


def is_full_depth(metadata: Mapping[str, Any]) -> bool:
    return bool(metadata.get("full_depth")) or metadata["channels"] not in PICTURE_CHANNELS


def _samples(store: Store, row: int) -> np.ndarray:
    """(height, width, bands), as stored."""
    record = store.records[row]
    return store.blobs[row].view(DEPTH_TYPES[record["depth"]]).reshape(*record["shape"], -1)


class BandStatistics:
    """The range, mean and variance of each band of each image, measured once and cached."""

    def __init__(self, cache: Cache, store: Store, channels: int) -> None:
        def measure(row: int) -> np.ndarray:
            if store.records["encoding"][row] != PIXELS:
                return np.zeros((4, channels))
            bands = np.moveaxis(_samples(store, row), 2, 0)
            found = [
                (band.min(), band.max(), band.mean(dtype=float), band.var(dtype=float))
                for band in bands
            ]
            return np.broadcast_to(np.array(found, float).T, (4, channels))

        def build(draft: Draft) -> dict[str, Any]:
            rows, workers = range(len(store.records)), usable_cores()
            measures = list(map_on_threads(measure, rows, workers, ahead=4 * workers))
            np.save(draft.folder / _MEASURES, measures)
            return {"images": len(rows), "bands": channels}

        entry = cache.entry("bands", store.name, {}, store.entry.key, build)
        self._measures, self._records = entry.mapped(_MEASURES).array, store.records
        self._channels = channels

    def ranges(self, rows: np.ndarray, given: tuple[float, float] | None) -> list[list[float]]:
        """For each band of the deep images, the values that become 0 and 1.

        Grey and colour pictures have one range, so that they look as they would at 8 bits.
        """
        deep = rows[self._records["depth"][rows] > 1]
        if given or not len(deep) or self._channels in PICTURE_CHANNELS:
            shared = given or deep_range(self._records, rows) or deep_range(self._records)
            return [list(map(float, shared or (0, 255)))] * self._channels
        lows, highs = self._measures[deep, _LEAST].min(0), self._measures[deep, _GREATEST].max(0)
        return np.column_stack((lows, np.where(highs > lows, highs, lows + 1))).tolist()

    def moments(self, rows: np.ndarray, ranges: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each row's mean and mean square by band, once it is scaled by `ranges`."""
        is_deep = self._records["depth"][rows, None] > 1
        lows, highs = np.transpose(ranges)
        lows, spans = np.where(is_deep, lows, 0), np.where(is_deep, highs - lows, 255)
        means = (self._measures[rows, _MEAN] - lows) / spans
        return means, self._measures[rows, _VARIANCE] / spans**2 + means**2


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
