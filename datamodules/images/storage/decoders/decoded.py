"""What all decoders share: their result, their limits, and the way from samples to pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from datamodules.common import limits
from datamodules.images.formats import Unreadable

_STRIP_PIXELS = 1 << 22
LEAST_FINISHED_VALUE = 1 << 14  # Sensors give up to 14 bits. Finished pictures use all 16.


@dataclass(frozen=True)
class JpegDecoding:
    """How a JPEG without flaws was decoded.

    Attributes:
        reduction: By how much its sides were divided, rounding up.
        orientation: How it was then turned, as EXIF numbers that.
        halved_colour: The file had colour for only every second row and column.
    """

    reduction: int
    orientation: int
    halved_colour: bool


@dataclass(frozen=True)
class Decoded:
    """An upright image without transparency.

    Attributes:
        pixels: Contiguous (height, width, 1 or 3): uint8, or uint16 or float32 for a deep image.
        size: The height and width at full resolution, which `pixels` may fall short of.
        jpeg: None for other formats, and for JPEGs that were left to Pillow.
        unused_frames: How many more pages or frames the file has.
        unused_bands: How many more bands it has, which are neither colour nor transparency.
    """

    pixels: np.ndarray
    size: tuple[int, int]
    jpeg: JpegDecoding | None = None
    unused_frames: int = 0
    unused_bands: int = 0


class Header(NamedTuple):
    """What is known of an image before it is decoded.

    Attributes:
        shape: The height and width of the upright image.
        orientation: How its stored pixels are turned. A TIFF or HEIF counts as stored upright.
        channels: 1 or 3, as decoding will most likely give them.
        depth: The bytes of a value.
    """

    shape: tuple[int, int]
    orientation: int
    channels: int
    depth: int


def check_size(height: int, width: int, pixel_bytes: float) -> None:
    """Refuses an image from its header. The decoder needs `pixel_bytes` for each pixel."""
    if height * width > limits.MAX_PIXELS:
        raise Unreadable(f"{width} x {height} is over the limit of {limits.MAX_PIXELS:,} pixels")
    if (needed := height * width * pixel_bytes) > limits.MAX_DECODED_BYTES:
        raise Unreadable(
            f"{width} x {height} takes {needed / 1e6:,.0f} MB to decode, which is over the limit "
            f"of {limits.MAX_DECODED_BYTES / 1e6:,.0f} MB; shrink it or cut it into tiles"
        )
    if height * width == 0:
        raise Unreadable("an image without pixels")


def in_strips(height: int, width: int, convert: Callable[[slice], np.ndarray]) -> np.ndarray:
    """Joins what `convert` gives for runs of rows, so that its working copies stay small."""
    step = max(_STRIP_PIXELS // width, 1)
    first = convert(slice(0, min(step, height)))
    if height <= step:
        return first
    joined = np.empty((height, *first.shape[1:]), first.dtype)
    joined[:step] = first
    for top in range(step, height, step):
        joined[top : top + step] = convert(slice(top, min(top + step, height)))
    return joined


def on_white(image: Image.Image) -> np.ndarray:
    """The uint8 grey or RGB values of an 8-bit image, with any transparency laid on white."""
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    mode = "L" if image.mode in ("1", "L") else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def without_alpha(colour: np.ndarray, alpha: np.ndarray, premultiplied: bool = False) -> np.ndarray:
    """Joins (height, width, 1 or 3) samples of any type with their (height, width) alpha."""
    opaque = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1
    if alpha.min() >= opaque:
        return colour
    is_artwork = colour.dtype == np.uint8 or (
        colour.dtype == np.uint16 and colour.max() >= LEAST_FINISHED_VALUE
    )
    if not is_artwork:  # In measurements, what is clear is a gap.
        return np.where(alpha[..., None] > 0, colour, np.nanmin(colour))

    def lay_on_white(rows: slice) -> np.ndarray:
        height, width = alpha[rows].shape
        samples = np.dstack((np.broadcast_to(colour[rows], (height, width, 3)), alpha[rows]))
        high_bytes = (samples >> 8 * (samples.itemsize - 1)).astype(np.uint8)
        mode = "RGBa" if premultiplied else "RGBA"
        return on_white(Image.frombytes(mode, (width, height), high_bytes.tobytes()))

    return in_strips(len(alpha), alpha.shape[1], lay_on_white)


def in_stored_type(values: np.ndarray) -> np.ndarray:
    """uint8 stays. Other whole numbers become uint16 if they fit, and all else float32.

    Gaps (NaN) take the image's lowest value, and infinities its extremes.
    """
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind in "iu" and values.min() >= 0 and values.max() <= 0xFFFF:
        return values.astype(np.uint16, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.require(values, np.float32, "W")
    known = np.isfinite(values)
    if not known.any():
        raise Unreadable("an image without a finite value")
    if not known.all():
        low = values.min(where=known, initial=np.inf)
        high = values.max(where=known, initial=-np.inf)
        np.fmin(np.fmax(values, low, out=values), high, out=values)
    return values
