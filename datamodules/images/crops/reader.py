"""Reads cached images: a batch of crops at the output size, or one image whole."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import simplejpeg
import xxhash

from augment.kernels import buffers
from datamodules.errors import DataError
from datamodules.images.crops.precise import plan_crops, run_jobs
from datamodules.images.crops.resample import ADDRESS, CHANNELS, ROW_BYTES
from datamodules.images.formats import Unreadable
from datamodules.images.listing.listing import Originals
from datamodules.images.storage import store, tiled_jpeg
from datamodules.images.storage.decode import decode
from datamodules.images.storage.ingest import Preparation, to_bytes
from datamodules.images.storage.store import Store
from datamodules.loading import paging

DECODED_AT_ONCE = 4  # Crops that stay in the processor's cache between decoding and resizing.


@dataclass(frozen=True)
class Reader:
    """Safe to share between threads.

    Attributes:
        originals: Needed only where the store holds no pixels.
        deep_range: The values of deep images that become 0 and 255.
    """

    dtype: ClassVar[type] = np.uint8

    store: Store
    originals: Originals | None
    preparation: Preparation
    deep_range: tuple[float, float]

    def crops(
        self,
        rows: np.ndarray,
        boxes: np.ndarray,
        flips: np.ndarray,
        places: np.ndarray,
        out: np.ndarray,
        interpolation: str = "bilinear",
        into: np.ndarray | None = None,
    ) -> None:
        """Resizes box `i` of each row's image into the box `places[i]` of `out[i]`.

        Args:
            rows: Readable rows of the store.
            boxes: Top, left, height and width, inside each record's `shape`. See `plan_crops`.
            flips: Whether to mirror each.
            places: Top, left, height and width, inside the output.
            out: uint8 (images, height, width, channels), interleaved or in planes.
            interpolation: "bilinear" or "bicubic".
            into: The image of `out` that each crop goes to, if not one each.
        """
        records = self.store.records[rows]
        boxes, filters = plan_crops(boxes, records["shape"], places[:, 2:], interpolation)
        channels = records["channels"].astype(np.int64)
        row_bytes = records["shape"][:, 1] * channels
        offsets = boxes[:, 0] * row_bytes + boxes[:, 1] * channels
        in_place = (records["encoding"] == store.PIXELS) & (records["depth"] == 1)
        tiled = records["encoding"] == store.TILES
        if self.store.outgrows_memory:
            self._request(rows, in_place, offsets, boxes[:, 2] * row_bytes)
        starts = self.store.blobs.addresses(rows)
        images = np.arange(len(rows)) if into is None else into
        jobs = np.column_stack(
            (starts + offsets, row_bytes, channels, boxes[:, 2:], flips, places, images, filters)
        )
        if in_place.any():
            run_jobs(jobs[in_place], out)
        if tiled.any():
            columns = starts, self.store.blobs.sizes[rows], records["shape"], records["tile_height"]
            self._crop_tiles(np.column_stack(columns)[tiled], boxes[tiled], jobs[tiled], out)
        for at in np.flatnonzero(~in_place & ~tiled).tolist():
            top, left, height, width = boxes[at].tolist()
            pixels = self._pixels(int(rows[at]), records[at], top + height)
            crop = to_bytes(pixels[top : top + height, left : left + width], self.deep_range)
            jobs[at, :3] = crop.ctypes.data, crop.strides[0], crop.shape[2]
            run_jobs(jobs[at : at + 1], out)

    def whole(self, row: int) -> np.ndarray:
        """A new uint8 array, (height, width, channels)."""
        record = self.store.records[row]
        if self.store.outgrows_memory:
            blobs = self.store.blobs
            paging.request(blobs.unchecked_addresses(np.array([row])), blobs.sizes[[row]])
        pixels = to_bytes(self._pixels(row, record), self.deep_range)
        return (
            pixels.copy() if pixels.shape[2] == self.preparation.channels else pixels.repeat(3, 2)
        )

    def _request(
        self, rows: np.ndarray, in_place: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
    ) -> None:
        """Asks the disk for a batch at once. Faults would read an image at a time, and more.

        Of pixels that are cropped in place, `sizes` bytes from `offsets` on are enough, unless
        this is their first read, which verifies all of them.
        """
        blobs, in_part = self.store.blobs, in_place & self._was_read[rows]
        starts = blobs.unchecked_addresses(rows) + np.where(in_part, offsets, 0)
        paging.request(starts, np.where(in_part, sizes, blobs.sizes[rows]))
        self._was_read[rows] = True

    @cached_property
    def _was_read(self) -> np.ndarray:
        return np.zeros(len(self.store.blobs), bool)

    def _pixels(self, row: int, record: np.void, rows: int | None = None) -> np.ndarray:
        """At least the first `rows` rows, at the record's depth."""
        height, width = record["shape"].tolist()
        if record["encoding"] == store.PIXELS:
            values = self.store.blobs[row].view(store.DEPTH_TYPES[record["depth"]])
            return values.reshape(height, width, -1)
        if record["encoding"] == store.TILES:
            jpeg = tiled_jpeg.whole(
                self.store.blobs[row], height, width, int(record["tile_height"])
            )
            return _decode_tiles(jpeg, record["channels"])[:, :width]
        return self._decode_original(row, record, rows)

    def _decode_original(self, row: int, record: np.void, rows: int | None) -> np.ndarray:
        assert self.originals is not None
        height, width = record["shape"].tolist()
        min_side = self.preparation.max_size if width < record["original_shape"][1] else None
        try:
            data = self.originals.read(row)
            if xxhash.xxh3_64_intdigest(data) != record["file_hash"]:
                raise Unreadable("it has other content")
            pixels = decode(data, min_side, rows).pixels
            if pixels.shape[1] != width or not (rows or height) <= len(pixels) <= height:
                raise Unreadable("it has another size")  # The kernel would read past its end.
        except Unreadable as reason:
            raise DataError(
                f"{self.originals.names[row]} has changed since it was checked ({reason}). "
                "Start again, and leave the files alone while storage='none' reads them."
            ) from None
        return self.preparation.convert(pixels)

    def _crop_tiles(
        self, stored: np.ndarray, boxes: np.ndarray, jobs: np.ndarray, out: np.ndarray
    ) -> None:
        """`stored` describes the images as `tiled_jpeg.splice` takes them."""
        _, sizes, _, _, tile_heights = stored.T
        tiles = np.full((len(jobs), 2), tiled_jpeg.TILE_WIDTH)
        tiles[:, 0] = tile_heights
        jpegs = buffers.empty((int(sizes.sum()),), np.uint8)
        bounds = tiled_jpeg.splice(stored, boxes, jpegs).tolist()
        margins = boxes[:, :2] % tiles
        spans = -(-(margins + boxes[:, 2:]) // tiles) * tiles
        channels = jobs[:, CHANNELS]
        jobs[:, ROW_BYTES] = spans[:, 1] * channels
        slots = buffers.empty((DECODED_AT_ONCE, int((spans.prod(1) * channels).max())), np.uint8)
        starts = slots.ctypes.data + np.arange(len(jobs)) % DECODED_AT_ONCE * slots.shape[1]
        jobs[:, ADDRESS] = starts + margins[:, 0] * jobs[:, ROW_BYTES] + margins[:, 1] * channels
        for first in range(0, len(jobs), DECODED_AT_ONCE):
            for at, slot in zip(range(first, len(jobs)), slots, strict=False):
                _decode_tiles(jpegs[bounds[at] : bounds[at + 1]], channels[at], slot)
            run_jobs(jobs[first : first + DECODED_AT_ONCE], out)


def _decode_tiles(jpeg: np.ndarray, channels: int, into: np.ndarray | None = None) -> np.ndarray:
    return simplejpeg.decode_jpeg(jpeg, "RGB" if channels == 3 else "GRAY", buffer=into)
