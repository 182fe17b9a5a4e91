"""Turns a file's bytes into upright pixels or, from its header alone, into its size."""

from typing import NamedTuple

from PIL import Image

from datamodules.images.formats import Unavailable, Unreadable, image_format
from datamodules.images.storage.decoders import bands, jpeg, pillow, png
from datamodules.images.storage.decoders.decoded import Decoded
from datamodules.images.storage.decoders.orientation import UPRIGHT, orientation_in, swaps_sides


def decode(data: bytes, min_side: int | None = None, channels: int = 3) -> Decoded:
    """Decodes the first frame of any supported format.

    Args:
        data: The whole file.
        min_side: A JPEG may come back halved, up to three times, while its short side stays this
            long. That is several times faster.
        channels: Any number but 1 and 3 asks for just so many bands, in place of a picture.
    """
    kind = image_format(data)
    try:
        if channels not in (1, 3):
            return bands.decode(data, kind, channels)
        if kind == "JPEG":
            return jpeg.decode(data, min_side)
        if kind == "PNG":
            return png.decode(data)
        if kind == "TIFF":
            from datamodules.images.storage.decoders import tiff

            return tiff.decode(data)
        return pillow.decode(data, kind)
    except (Unreadable, ImportError):
        raise
    except Exception as error:  # Decoders raise almost any type, also when memory runs out.
        if isinstance(error, MemoryError) or "memory" in str(error).lower():
            raise Unavailable(f"a {kind} file that there was not enough memory to decode") from None
        raise Unreadable(f"a damaged or unsupported {kind} file ({str(error).strip()})") from error


def read_shape(data: bytes) -> tuple[int, int, int, int]:
    """From the header alone: the height, the width, the channels and the bytes of a value."""
    kind = image_format(data)
    if kind == "TIFF":
        from datamodules.images.storage.decoders import tiff

        return tiff.read_shape(data)
    with pillow.open_image(png.split_metadata(data)[0] if kind == "PNG" else data, kind) as image:
        if image.mode[0] in "IF":
            return image.height, image.width, 1, 2 if ";16" in image.mode else 4
        return image.height, image.width, 1 if image.mode in ("1", "L") else 3, 1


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
