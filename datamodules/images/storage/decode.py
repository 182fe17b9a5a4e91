"""Turns a file's bytes into upright pixels, or says why it cannot."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import Image, ImageFile

from datamodules.images import formats
from datamodules.images.formats import Unreadable

MAX_PIXELS = 500_000_000  # The largest cameras reach 400 million, by combining several shots.
ORIENTATION_TAG = 0x0112
BITS_PER_SAMPLE_TAG = 0x0102
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)


@dataclass(frozen=True)
class Decoded:
    """An upright image without transparency.

    Attributes:
        pixels: Contiguous (height, width, 1 or 3): uint8, or uint16 or float32 for a deep image.
        size: The height and width at full resolution, which `pixels` may fall short of.
        halved_colour: The file had colour for only every second row and column.
    """

    pixels: np.ndarray
    size: tuple[int, int]
    halved_colour: bool = False


@dataclass(frozen=True)
class JpegHeader:
    """`size_at` is where the height and width stand in the file."""

    height: int
    width: int
    components: int
    halved_colour: bool
    orientation: int
    size_at: int


def decode(data: bytes, min_side: int | None = None, rows: int | None = None) -> Decoded:
    """Decodes the first frame of any supported format.

    Args:
        data: The whole file.
        min_side: A JPEG may come back halved, up to three times, while its short side stays this
            long. That is several times faster.
        rows: Only so many rows of the result are needed, so a JPEG may end soon after them.
            This skips the check for damage: use it on files that have been decoded before.
    """
    kind = formats.format_of(data)
    if kind is None:
        raise Unreadable(_describe_other(data))
    if kind in formats.MEDICAL:
        raise Unreadable(formats.medical_advice(kind))
    try:
        decoded = _decode_jpeg(data, min_side, rows) if kind == "JPEG" else None
        return decoded or _decode_with_pillow(data, kind)
    except (Unreadable, MemoryError, ImportError):
        raise
    except Exception as error:  # Decoders raise almost any type on damaged input.
        raise Unreadable(f"a damaged or unsupported {kind} file ({str(error).strip()})") from error


@contextmanager
def refusing_truncated_files() -> Iterator[None]:
    """Many scripts tell Pillow to fill in what a file lacks, which would hide it from cleaning."""
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient


def _describe_other(data: bytes) -> str:
    if not data:
        return "an empty file"
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; fetch the image with `git lfs pull`"
    if data[:64].lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "a web page, not an image"
    return "not an image in any supported format"


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise Unreadable(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels")
    if height * width == 0:
        raise Unreadable("an image without pixels")


def jpeg_header(data: bytes) -> JpegHeader:
    """Walks the segments that come before the compressed pixels."""
    position, size_at, exif = 2, 0, b""
    while (segment := _MARKER.search(data, position)) and segment[1] != b"\xda":
        start, position = segment.end(), segment.end() + int.from_bytes(segment[2]) - 2
        if segment[1][0] in _FRAME_MARKERS:
            size_at = start + 1
        elif segment[1] == b"\xe1" and not exif and data.startswith(b"Exif\0\0", start):
            exif = data[start:position]
    if not segment or not size_at:
        raise Unreadable("a truncated JPEG: the file ends in its header")
    height, width = (int.from_bytes(data[at : at + 2]) for at in (size_at, size_at + 2))
    components, _, luma_sampling = data[size_at + 4 : size_at + 7]
    halved_colour = components == 3 and luma_sampling == 0x22
    return JpegHeader(height, width, components, halved_colour, _orientation(exif), size_at)


def _orientation(exif: bytes | None) -> int:
    if not exif:
        return 1
    tags = Image.Exif()
    try:
        tags.load(exif)
        orientation = tags.get(ORIENTATION_TAG, 1)
    except Exception:  # Broken metadata does not spoil the picture.
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation == 1:
        return np.ascontiguousarray(pixels)
    import cv2

    turned = cv2.transpose(pixels) if orientation > 4 else pixels
    axis = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return np.atleast_3d(turned if axis is None else cv2.flip(turned, axis))


def _decode_jpeg(data: bytes, min_side: int | None, rows: int | None) -> Decoded | None:
    """The fast path. None leaves the file to Pillow: CMYK, rare sampling, or harmless flaws."""
    header = jpeg_header(data)
    height, width = header.height, header.width
    _check_size(height, width)
    size = (width, height) if header.orientation > 4 else (height, width)
    shrink = next((by for by in (8, 4, 2) if min_side and min(size) >= by * min_side), 1)
    if rows is not None and header.orientation == 1:
        # Claiming a lower height stops the decoder early. The margin feeds chroma smoothing.
        height = min(height, (rows + 2) * shrink)
        whole = memoryview(data)
        data = b"".join((whole[: header.size_at], height.to_bytes(2), whole[header.size_at + 2 :]))
    elif not data.endswith(b"\xff\xd9"):
        data += b"\xff\xd9"  # Some writers omit the end marker from a complete picture.
    try:
        pixels = simplejpeg.decode_jpeg(
            data,
            "GRAY" if header.components == 1 else "RGB",
            min_height=-(-height // shrink),
            min_width=-(-width // shrink),
            strict=rows is None,
        )
    except ValueError as error:
        if "premature end" in str(error).lower():
            raise Unreadable("a truncated JPEG: part of the picture is missing") from None
        return None
    return Decoded(_upright(pixels, header.orientation), size, header.halved_colour)


def open_image(data: bytes, kind: str) -> ImageFile.ImageFile:
    """Reads the header alone, with this format's decoder alone, and applies the pixel limit."""
    image: ImageFile.ImageFile
    if kind == "HEIF":
        from pillow_heif import HeifImageFile

        image = HeifImageFile(io.BytesIO(data))
    else:
        Image.init()
        image = Image.OPEN[kind][0](io.BytesIO(data), "")
    _check_size(image.height, image.width)
    if kind == "TIFF" and image.height * image.width > (Image.MAX_IMAGE_PIXELS or MAX_PIXELS):
        Image.MAX_IMAGE_PIXELS = image.height * image.width  # TIFF checks it again on loading.
    return image


def _decode_with_pillow(data: bytes, kind: str) -> Decoded:
    with open_image(data, kind) as image:
        image.load()
        # TIFF and HEIF are turned as they load.
        orientation = 1 if kind in ("TIFF", "HEIF") else _orientation(image.info.get("exif"))
        if image.mode[0] in "IF":
            pixels = _deep_grey(image)
        elif _has_deep_colour(image, data):
            pixels = _deep_colour(data)
        else:
            pixels = _eight_bit(image)
    pixels = _upright(np.atleast_3d(pixels), orientation)
    return Decoded(pixels, pixels.shape[:2])


def _eight_bit(image: Image.Image) -> np.ndarray:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    mode = "L" if image.mode in ("1", "L") else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _deep_grey(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    if "transparency" in image.info and (clear := values == image.info["transparency"]).any():
        return np.where(clear, 255, values >> 8).astype(np.uint8)
    if values.dtype.kind in "iu" and values.min() >= 0 and values.max() <= 0xFFFF:
        return values.astype(np.uint16)
    return _finite(values)


def _finite(values: np.ndarray) -> np.ndarray:
    """Gaps (NaN) take the image's lowest value, and infinities its extremes."""
    known = values[np.isfinite(values)]
    if not known.size:
        raise Unreadable("an image without a finite value")
    low, high = known.min(), known.max()
    return np.nan_to_num(values, nan=low, neginf=low, posinf=high).astype(np.float32)


def _has_deep_colour(image: ImageFile.ImageFile, data: bytes) -> bool:
    if image.format == "TIFF" and image.mode in ("RGB", "RGBA"):
        return max(image.tag_v2.get(BITS_PER_SAMPLE_TAG, (8,))) > 8  # type: ignore[attr-defined]
    return image.format == "PNG" and data[24] == 16


def _deep_colour(data: bytes) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour, which leaves 12-bit data nearly black."""
    import cv2

    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise Unreadable("a 16-bit colour image of an unsupported kind")
    colour, alpha = values[..., 2::-1], values[..., 3:]
    if (alpha == 0xFFFF).all():
        return colour
    # Transparency marks artwork, which uses the whole range, rather than measurements.
    artwork = np.dstack((colour, alpha)) // 256
    return _eight_bit(Image.fromarray(artwork.astype(np.uint8)))
