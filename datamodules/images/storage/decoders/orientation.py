"""Which way up an image is. Orientations are numbered from 1 to 8, as in EXIF."""

import re

import numpy as np
from PIL import ExifTags, Image

UPRIGHT, _FIRST_TRANSPOSED = 1, 5
_IN_XMP = re.compile(rb"""tiff:Orientation\s{0,99}(?:=\s{0,99}["']|>)\s{0,99}([1-8])""")
# For each orientation, whether its rows and whether its columns end up in reverse order.
_IS_REVERSED = np.array([[n in (3, 4, 7, 8), n in (2, 3, 6, 7)] for n in range(9)])


def orientation_in(exif: bytes | None, xmp: bytes | None) -> int:
    """EXIF decides. XMP counts where EXIF says nothing."""
    if exif:
        tags = Image.Exif()
        try:
            tags.load(exif)
            orientation = tags.get(ExifTags.Base.Orientation, 0)
        except Exception:  # Broken metadata does not spoil the picture.
            orientation = 0
        if orientation in range(1, 9):
            return int(orientation)
    match = _IN_XMP.search(xmp or b"")
    return int(match[1]) if match else UPRIGHT


def orientation_of(image: Image.Image, kind: str) -> int:
    if kind in ("TIFF", "HEIF"):  # These are turned as they load.
        return UPRIGHT
    return orientation_in(image.info.get("exif"), image.info.get("xmp"))


def upright_shape(height: int, width: int, orientation: int) -> tuple[int, int]:
    return (width, height) if orientation >= _FIRST_TRANSPOSED else (height, width)


def picture_boxes(
    sizes: np.ndarray, reductions: np.ndarray, orientations: np.ndarray
) -> np.ndarray:
    """Where each picture lies in its reduced, upright pixels: top, left, height and width.

    Reducing rounds the sides up, so the file's last row and column reach past the picture.
    """
    sides = sizes / reductions[:, None]
    return np.hstack(((np.ceil(sides) - sides) * _IS_REVERSED[orientations], sides))


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """The pixels the right way up, as a contiguous array of (height, width, channels)."""
    pixels = np.ascontiguousarray(np.atleast_3d(pixels))
    if orientation == UPRIGHT:
        return pixels
    whole_pixels = pixels.view(f"V{pixels[0, 0].nbytes}")  # NumPy then copies a pixel at a time.
    if orientation >= _FIRST_TRANSPOSED:
        whole_pixels = whole_pixels.swapaxes(0, 1)
    reversed_axes = tuple(np.flatnonzero(_IS_REVERSED[orientation]).tolist())
    return np.flip(whole_pixels, reversed_axes).copy().view(pixels.dtype)
