"""Reads cached images: a batch of crops at the output size, or one image whole."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np
import xxhash

from augment.kernels import buffers
from datamodules.errors import DataError
from datamodules.images.crops.precise import plan_crops, run_jobs
from datamodules.images.crops.resample import ADDRESS, CHANNELS, ROW_BYTES
from datamodules.images.formats import Unreadable
from datamodules.images.samples.originals import Originals
from datamodules.images.storage import store
from datamodules.images.storage.decode import decode
from datamodules.images.storage.decoders.jpeg import decode_reduced
from datamodules.images.storage.decoders.orientation import picture_boxes
from datamodules.images.storage.indexed_jpeg.splice import splice
from datamodules.images.storage.ingest import DecodeSettings, to_bytes
from datamodules.images.storage.store import Store

# Python's share of the work holds the GIL, so it is done for as many images at once as can be.
PIXELS_SPLICED_AT_ONCE = 16_000_000  # Of the whole images, whose files may all be in memory.
BYTES_DECODED_AT_ONCE = 2_000_000  # They stay in the processor's cache until they are resized.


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
    decoding: DecodeSettings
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
        if boxes.dtype.kind == "f" and (records["reduction"] > 1).any():
            boxes = _inside_pictures(boxes, records)
        boxes, filters = plan_crops(boxes, records["shape"], places[:, 2:], interpolation)
        channels = records["channels"].astype(np.int64)
        row_bytes = records["shape"][:, 1] * channels
        offsets = boxes[:, 0] * row_bytes + boxes[:, 1] * channels
        in_place = (records["encoding"] == store.PIXELS) & (records["depth"] == 1)
        indexed = (records["encoding"] != store.PIXELS) & (self.store.blobs.sizes[rows] > 0)
        starts = self.store.blobs.addresses(rows)
        images = np.arange(len(rows)) if into is None else into
        jobs = np.column_stack(
            (starts + offsets, row_bytes, channels, boxes[:, 2:], flips, places, images, filters)
        )
        if in_place.any():
            run_jobs(jobs[in_place], out)
        if indexed.any():
            self._crop_jpegs(rows[indexed], boxes[indexed], jobs[indexed], out)
        for at in np.flatnonzero(~in_place & ~indexed).tolist():
            top, left, height, width = boxes[at].tolist()
            pixels = self._pixels(int(rows[at]), records[at])
            crop = to_bytes(pixels[top : top + height, left : left + width], self.deep_range)
            jobs[at, :3] = crop.ctypes.data, crop.strides[0], crop.shape[2]
            run_jobs(jobs[at : at + 1], out)

    def whole(self, row: int) -> np.ndarray:
        """A new uint8 array, (height, width, channels)."""
        record = self.store.records[row]
        pixels = to_bytes(self._pixels(row, record), self.deep_range)
        return pixels.copy() if pixels.shape[2] == self.decoding.channels else pixels.repeat(3, 2)

    def _pixels(self, row: int, record: np.void) -> np.ndarray:
        """The whole image, at the record's depth."""
        height, width = record["shape"].tolist()
        blob = self.store.blobs[row]
        if record["encoding"] == store.PIXELS:
            return blob.view(store.DEPTH_TYPES[record["depth"]]).reshape(height, width, -1)
        if record["encoding"] == store.JPEG:
            image = np.array([(blob.ctypes.data, len(blob)) * 2])
            jpeg, _ = splice(image, np.array([(0, 0, height, width)]), np.empty(0, np.uint8))
            return decode_reduced(jpeg, (height, width), record["channels"], 1)
        min_side = self.decoding.max_size if record["reduction"] > 1 else None
        try:
            pixels = decode(self._read_original(row, record["file_hash"]), min_side).pixels
            if pixels.shape[:2] != (height, width):
                raise Unreadable("it has another size")  # The kernel would read past its end.
        except Unreadable as reason:
            raise self._changed(row, reason) from None
        return self.decoding.convert(pixels)

    def _read_original(self, row: int, file_hash: int) -> bytes:
        assert self.originals is not None
        try:
            data = self.originals.read(row)
        except Unreadable as reason:
            raise self._changed(row, reason) from None
        if xxhash.xxh3_64_intdigest(data) != file_hash:
            raise self._changed(row, "it has other content")
        return data

    def _changed(self, row: int, reason: object) -> DataError:
        assert self.originals is not None
        return DataError(
            f"{self.originals.names[row]} has changed since it was checked ({reason}). "
            "Start again, and leave the files alone while storage='none' reads them."
        )

    def _crop_jpegs(
        self, rows: np.ndarray, boxes: np.ndarray, jobs: np.ndarray, out: np.ndarray
    ) -> None:
        """Decodes only what lies under the boxes, and runs the jobs on that."""
        records, blobs = self.store.records[rows], self.store.blobs
        images = np.tile(np.column_stack((blobs.addresses(rows), blobs.sizes[rows])), 2)
        reductions = records["reduction"].astype(np.int64)[:, None]
        sizes = np.where(reductions > 1, records["original_shape"], records["shape"])
        full_boxes = boxes * reductions
        np.minimum(full_boxes[:, 2:], sizes - full_boxes[:, :2], out=full_boxes[:, 2:])
        for run in _runs(sizes.prod(1), PIXELS_SPLICED_AT_ONCE):
            if records["encoding"][0] == store.ORIGINAL:  # Then all are.
                hashes = records["file_hash"][run].tolist()
                files = list(map(self._read_original, rows[run].tolist(), hashes))
                images[run, 2:] = [(_address_of(data), len(data)) for data in files]
            room = _scratch(2 * images[run, 3].sum())
            jpegs, parts = splice(images[run], full_boxes[run], room)
            _decode_and_run(jpegs, parts, reductions[run], boxes[run], jobs[run], out)


def _decode_and_run(
    jpegs: np.ndarray,
    parts: np.ndarray,
    reductions: np.ndarray,
    boxes: np.ndarray,
    jobs: np.ndarray,
    out: np.ndarray,
) -> None:
    """`jpegs` and `parts` are what `splice` made for the boxes."""
    channels, decoded = jobs[:, CHANNELS], -(-parts[:, :4] // reductions)
    jobs[:, ROW_BYTES] = decoded[:, 3] * channels
    sizes = decoded[:, 2] * jobs[:, ROW_BYTES]
    places = sizes.cumsum() - sizes
    places %= BYTES_DECODED_AT_ONCE  # Each of the runs below uses the same memory again.
    pixels = _scratch((places + sizes).max())
    top, left = (boxes - decoded).T[:2]
    jobs[:, ADDRESS] = pixels.ctypes.data + places + top * jobs[:, ROW_BYTES] + left * channels
    columns = np.column_stack((parts[:, 2:], channels, reductions, places)).tolist()
    for run in _runs(sizes, BYTES_DECODED_AT_ONCE):
        for height, width, start, count, reduction, place in columns[run]:
            decode_reduced(jpegs[start:], (height, width), count, reduction, pixels[place:])
        run_jobs(jobs[run], out)


def _runs(sizes: np.ndarray, length: int) -> list[slice]:
    """Of items laid end to end, those that start in each stretch of `length`."""
    stretches = (sizes.cumsum() - sizes) // length
    starts = np.flatnonzero(stretches[1:] != stretches[:-1]) + 1
    return [slice(*ends) for ends in pairwise((0, *starts.tolist(), len(sizes)))]


def _scratch(size: int) -> np.ndarray:
    """At least so many bytes. With few different sizes, there is nearly always some to recycle."""
    return buffers.empty((1 << int(size).bit_length(),), np.uint8)


def _address_of(data: bytes) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data


def _inside_pictures(boxes: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Corrects boxes for reduced JPEGs, whose pixels reach a little past their pictures."""
    is_reduced = records["reduction"][:, None] > 1
    sizes = np.where(is_reduced, records["original_shape"], records["shape"])
    pictures = picture_boxes(sizes, records["reduction"], records["orientation"])
    boxes = boxes * np.tile(pictures[:, 2:] / records["shape"], 2)
    boxes[:, :2] += pictures[:, :2]
    return boxes
