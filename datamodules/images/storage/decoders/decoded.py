"""What every decoder returns, and the limits that it applies before it decodes."""

from dataclasses import dataclass

import numpy as np

from datamodules.common import limits
from datamodules.images.formats import Unreadable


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
