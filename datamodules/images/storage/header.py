"""An image's size and EXIF rotation, without decoding it where its format allows."""

from typing import NamedTuple

from PIL import Image

from datamodules.images.formats import Unreadable, image_format
from datamodules.images.storage.decode import decode, read_shape
from datamodules.images.storage.decoders import pillow, png
from datamodules.images.storage.decoders.orientation import UPRIGHT, orientation_in, swaps_sides


class Header(NamedTuple):
    """`shape` is the height and width of the upright image."""

    shape: tuple[int, int]
    orientation: int


def read_header(data: bytes) -> Header:
    kind = image_format(data)
    try:
        if kind == "TIFF":
            return Header(decode(data).size, UPRIGHT)
        height, width = read_shape(data)[:2]
        if kind == "PNG":
            metadata = png.split_metadata(data)[1]
            orientation = orientation_in(metadata.get("exif"), metadata.get("xmp"))
        else:
            with pillow.open_image(data, kind) as image:
                orientation = orientation_of(image, kind)
    except ImportError:
        raise
    except Exception as error:  # Decoders raise almost any type.
        raise Unreadable(f"its image is damaged ({error})") from error
    return Header((width, height) if swaps_sides(orientation) else (height, width), orientation)


def orientation_of(image: Image.Image, kind: str) -> int:
    if kind in ("TIFF", "HEIF"):  # These are turned as they load.
        return UPRIGHT
    return orientation_in(image.info.get("exif"), image.info.get("xmp"))
