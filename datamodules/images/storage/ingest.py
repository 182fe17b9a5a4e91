"""The one decode of each image: from a file's bytes to its record and its stored bytes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import simplejpeg
import xxhash
from PIL import Image

from augment.kernels.jit import kernel
from datamodules.images.crops.precise import resize
from datamodules.images.formats import Unavailable, Unreadable, format_of
from datamodules.images.quality.measure import JUDGED_SIDE, measure_quality
from datamodules.images.samples.originals import Originals
from datamodules.images.storage import store
from datamodules.images.storage.decode import decode
from datamodules.images.storage.decoders import jpeg
from datamodules.images.storage.decoders.decoded import Decoded, in_strips
from datamodules.images.storage.decoders.orientation import UPRIGHT, picture_boxes
from datamodules.images.storage.indexed_jpeg.index import index_of

# "mixed" is JPEG for JPEG sources, and pixels for all others.
Policy = Literal["raw", "jpeg", "mixed", "none"]
NOTHING = np.empty(0, np.uint8)
LONGEST_JPEG_SIDE = 65_000
_GREY_WEIGHTS = np.array([[0.299], [0.587], [0.114]])
_LANES = 384  # A multiple of the channels, and of any vector width.
_BLOCKS_BEFORE_OVERFLOW = 65_536


@dataclass(frozen=True)
class DecodeSettings:
    """The settings that shape stored pixels. See `ImageFolderDataModule` for their meaning."""

    max_size: int | None
    channels: int
    value_range: tuple[float, float] | None
    jpeg_quality: int
    full_depth: bool = False

    def convert(self, pixels: np.ndarray) -> np.ndarray:
        if self.channels == 1 and pixels.shape[2] == 3:
            pixels = _to_grey(pixels)
        return pixels if self.value_range is None else to_bytes(pixels, self.value_range)

    def stored_shape(self, height: int, width: int) -> tuple[int, int]:
        scale = min((self.max_size or np.inf) / min(height, width), 1)
        return round(height * scale), round(width * scale)


def to_bytes(pixels: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    """Spreads `value_range` over 0 to 255. 8-bit pixels stay as they are."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = value_range

    def convert(rows: slice) -> np.ndarray:
        scaled = np.subtract(pixels[rows], low, dtype=np.float32)
        scaled *= 255 / (high - low)
        return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)

    return in_strips(len(pixels), pixels.shape[1], convert)


def encoding_for(policy: Policy, kind: str | None, depth: int, shape: tuple[int, int]) -> int:
    if policy == "none":
        return store.ORIGINAL
    wanted = policy == "jpeg" or (policy == "mixed" and kind == "JPEG")
    possible = depth == 1 and max(shape) <= LONGEST_JPEG_SIDE
    return store.JPEG if wanted and possible else store.PIXELS


def ingest(
    originals: Originals,
    row: int,
    decoding: DecodeSettings,
    policy: Policy,
    record: np.void,
    sketch: np.ndarray,
) -> np.ndarray:
    """Fills in `record` and `sketch`, and returns the bytes to store."""
    try:
        data = originals.read(row)
        # The pixels that quality is judged on serve a smaller `max_size` too.
        min_side = decoding.max_size and max(decoding.max_size, JUDGED_SIDE)
        decoded = decode(data, min_side, decoding.channels)
        judged = _judged_pixels(data, decoded)
    except Unreadable as reason:
        return unreadable(record, reason)
    pixels = without_false_colour(decoded.pixels)
    record["file_hash"] = xxhash.xxh3_64_intdigest(data)
    record["pixel_hash"] = hash_pixels(pixels)
    if pixels.shape[:2] == decoded.size:
        record["exact_hash"] = record["pixel_hash"]
    record["original_shape"] = decoded.size
    record["unused_frames"] = min(decoded.unused_frames, 0xFFFF_FFFF)
    record["unused_bands"] = min(decoded.unused_bands, 0xFFFF)
    sketch[:] = measure_quality(judged, record["measures"])

    pixels = decoding.convert(pixels)
    if policy != "none":
        pixels = _shrink(pixels, decoded, decoding)
    if pixels.itemsize > 1:
        record["range"] = [(band.min(), band.max()) for band in np.moveaxis(pixels, 2, 0)]
    record["mean"], record["mean_square"] = _moments(pixels)
    record["shape"], record["channels"] = pixels.shape[:2], pixels.shape[2]
    record["depth"], record["reduction"], record["orientation"] = pixels.itemsize, 1, UPRIGHT
    encoding = encoding_for(policy, format_of(data), pixels.itemsize, pixels.shape[:2])
    record["encoding"] = encoding
    if encoding == store.ORIGINAL:
        return _index_of_original(data, decoded, decoding.max_size, record)
    if encoding == store.JPEG:
        if (stored := _as_jpeg(data, decoded, pixels, decoding.jpeg_quality)) is not None:
            return stored
        record["encoding"] = store.PIXELS
    return pixels.reshape(-1).view(np.uint8)


def _index_of_original(
    data: bytes, decoded: Decoded, max_size: int | None, record: np.void
) -> np.ndarray:
    """Also notes in `record` at which size the file will be decoded for training."""
    if decoded.jpeg is None:
        return NOTHING
    reduction = jpeg.reduction(decoded.size, max_size)
    record["reduction"], record["orientation"] = reduction, decoded.jpeg.orientation
    record["shape"] = [-(-side // reduction) for side in decoded.size]
    index = index_of(data, reduction) if decoded.jpeg.orientation == UPRIGHT else None
    return NOTHING if index is None else index


def _as_jpeg(data: bytes, decoded: Decoded, pixels: np.ndarray, quality: int) -> np.ndarray | None:
    """The file's own scan if that gives `pixels`, else a new one. None if it is too long."""
    unshrunk = decoded.jpeg if pixels.shape[:2] == decoded.size else None
    is_unchanged = unshrunk and unshrunk.orientation == UPRIGHT
    if is_unchanged and (stored := index_of(data, with_scan=True)) is not None:
        return stored
    if pixels.shape[2] == 1:
        colours, sampling = "GRAY", "Gray"
    else:  # Halving the colour is faster, but costs about 6 dB unless the file's was halved too.
        colours, sampling = "RGB", "420" if unshrunk and unshrunk.halved_colour else "444"
    encoded = simplejpeg.encode_jpeg(pixels, quality, colours, sampling, fastdct=False)
    return index_of(encoded, with_scan=True)


def unreadable(record: np.void, reason: Unreadable) -> np.ndarray:
    """Marks `record` as that of a file without an image, and returns the bytes to store."""
    record["encoding"], record["unavailable"] = store.UNREADABLE, isinstance(reason, Unavailable)
    return np.frombuffer(str(reason).encode(errors="replace"), np.uint8)


def _judged_pixels(data: bytes, decoded: Decoded) -> np.ndarray:
    """Quality is judged at a size that depends on the file alone, whatever size is stored."""
    if decoded.jpeg and decoded.jpeg.reduction != jpeg.reduction(decoded.size, JUDGED_SIDE):
        return decode(data, JUDGED_SIDE).pixels
    # Of many bands, the first three are judged. Of two, the first.
    return np.ascontiguousarray(decoded.pixels[..., : 3 if decoded.pixels.shape[2] >= 3 else 1])


def without_false_colour(pixels: np.ndarray) -> np.ndarray:
    """Grey that was saved as RGB becomes one channel: a third of the size, and the same hash."""
    if pixels.shape[2] == 3 and _is_grey(pixels.reshape(-1)):
        return np.ascontiguousarray(pixels[..., :1])
    return pixels


def hash_pixels(pixels: np.ndarray) -> int:
    """Never 0, which stands for "not known"."""
    layout = xxhash.xxh3_64_intdigest(f"{pixels.shape}{pixels.dtype.char}".encode())
    return xxhash.xxh3_64_intdigest(pixels.data, layout) or 1


def _shrink(pixels: np.ndarray, decoded: Decoded, decoding: DecodeSettings) -> np.ndarray:
    shape, box = decoding.stored_shape(*decoded.size), None
    if shape == decoded.size:
        return pixels
    if how := decoded.jpeg:
        (box,) = picture_boxes(*map(np.array, ([decoded.size], [how.reduction], [how.orientation])))
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        # The view filters again, so this filter must leave all that the view keeps as it is.
        return resize(pixels, *shape, "spline36", box)
    shrunk = np.empty((*shape, pixels.shape[2]), pixels.dtype)
    for band in range(pixels.shape[2]):
        # Hamming's filter has no negative weights, so no value leaves the range of the band.
        image = Image.fromarray(pixels[..., band].astype(np.float32))
        resized = np.asarray(image.resize(shape[::-1], Image.Resampling.HAMMING))
        shrunk[..., band] = _rounded_for(pixels.dtype, resized)
    return shrunk


def _to_grey(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return np.array(Image.fromarray(pixels).convert("L"))[..., None]

    def convert(rows: slice) -> np.ndarray:
        return _rounded_for(pixels.dtype, pixels[rows] @ _GREY_WEIGHTS)

    return in_strips(len(pixels), pixels.shape[1], convert)


def _rounded_for(dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    return (values if dtype.kind == "f" else np.rint(values)).astype(dtype)


def _moments(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the mean square of each channel."""
    if pixels.dtype == np.uint8 and _LANES % pixels.shape[2] == 0:
        return _byte_moments(pixels.reshape(-1), pixels.shape[2])
    # Neither call makes a float64 copy, which would be gigabytes for a large image.
    squares = np.einsum("yxc,yxc->c", pixels, pixels, dtype=np.float64)
    return pixels.mean((0, 1), np.float64), squares / pixels[..., 0].size


@kernel
def _byte_moments(values: np.ndarray, channels: int) -> tuple[np.ndarray, np.ndarray]:
    mean, mean_square = np.zeros(channels), np.zeros(channels)
    stride = _LANES * _BLOCKS_BEFORE_OVERFLOW
    for first in range(0, len(values), stride):
        sums, squares = np.zeros(_LANES, np.uint32), np.zeros(_LANES, np.uint32)
        for start in range(first, min(first + stride, len(values)), _LANES):
            block = values[start : start + _LANES]
            for lane in range(len(block)):
                value = np.uint32(block[lane])
                sums[lane] += value
                squares[lane] += value * value
        for lane in range(_LANES):
            mean[lane % channels] += sums[lane]
            mean_square[lane % channels] += squares[lane]
    count = len(values) // channels
    return mean / count, mean_square / count


@kernel
def _is_grey(values: np.ndarray) -> bool:
    """Whether the three channels of flattened pixels are equal everywhere."""
    for at in range(0, len(values), 3):
        if values[at] != values[at + 1] or values[at] != values[at + 2]:
            return False
    return True
