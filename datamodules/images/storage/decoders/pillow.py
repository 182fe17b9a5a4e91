"""Decodes the formats that need nothing but Pillow."""

import io

import numpy as np
from PIL import Image, ImageFile

from datamodules.images.storage.decoders.decoded import (
    Decoded,
    Header,
    check_size,
    in_stored_type,
    in_strips,
    on_white,
    without_alpha,
)
from datamodules.images.storage.decoders.orientation import orientation_of, upright, upright_shape

# These decoders hold so many copies of the picture at once.
_COPIES = {"WEBP": 3, "AVIF": 2, "HEIF": 2, "JPEG2000": 4, "JPEG": 2}


class _Stream(io.BytesIO):
    """It can refuse to be read past its end."""

    refuses_end = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if self.refuses_end and size and not data:
            raise OSError("image file is truncated")
        return data


def load(image: ImageFile.ImageFile) -> None:
    """Many scripts tell Pillow to fill in what a file lacks, which would hide it from cleaning."""
    stream = image.fp if isinstance(image.fp, _Stream) else _Stream()
    stream.refuses_end = ImageFile.LOAD_TRUNCATED_IMAGES
    try:
        image.load()
    finally:
        stream.refuses_end = False


def open_image(data: bytes, kind: str) -> ImageFile.ImageFile:
    """Reads the header alone, with this format's decoder alone."""
    if kind == "HEIF":
        from pi_heif import HeifImageFile

        return HeifImageFile(io.BytesIO(data))
    Image.init()
    return Image.OPEN[kind][0](_Stream(data), "")


def decode(data: bytes, kind: str, orientation: int | None = None) -> Decoded:
    """The first frame. `orientation` is by default what Pillow finds in the file."""
    with open_image(data, kind) as image:
        is_one_byte = image.mode in ("1", "L") and not image.has_transparency_data
        pixel_bytes = 1 if is_one_byte else 4
        check_size(image.height, image.width, pixel_bytes * _COPIES.get(kind, 1))
        load(image)
        orientation = orientation or orientation_of(image, kind)
        pixels = _pixels(image)
        unused_frames = _count_frames(image) - 1
    pixels = upright(pixels, orientation)
    return Decoded(pixels, pixels.shape[:2], unused_frames=unused_frames)


def read_header(data: bytes, kind: str, orientation: int | None = None) -> Header:
    with open_image(data, kind) as image:
        orientation = orientation or orientation_of(image, kind)
        shape, mode = upright_shape(image.height, image.width, orientation), image.mode
    if mode[0] in "IF":
        return Header(shape, orientation, 1, 2 if ";16" in mode else 4)
    return Header(shape, orientation, 1 if mode in ("1", "L") else 3, 1)


def _pixels(image: Image.Image) -> np.ndarray:
    is_deep = image.mode[0] in "IF"

    def convert(rows: slice) -> np.ndarray:
        is_whole = rows.stop - rows.start == image.height
        strip = image if is_whole else image.crop((0, rows.start, image.width, rows.stop))
        return np.asarray(strip) if is_deep else on_white(strip)

    pixels = in_stored_type(in_strips(image.height, image.width, convert))
    if is_deep and "transparency" in image.info:
        alpha = np.where(pixels == image.info["transparency"], np.uint16(0), np.uint16(0xFFFF))
        return without_alpha(pixels[..., None], alpha)
    return pixels


def _count_frames(image: Image.Image) -> int:
    try:
        return max(getattr(image, "n_frames", 1), 1)
    except Exception:  # A later frame is damaged, which does not spoil the first.
        return 2
