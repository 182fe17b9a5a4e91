"""Decodes every band of an image as a measurement: none is taken for transparency or left out."""

import numpy as np

from datamodules.images.formats import Unreadable
from datamodules.images.storage.decoders import pillow, png, values
from datamodules.images.storage.decoders.decoded import Decoded, check_size
from datamodules.images.storage.decoders.orientation import orientation_in, upright

_COLOUR_TYPE_AT = 25
_PNG_BANDS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}  # By colour type.


def decode(data: bytes, kind: str, bands: int) -> Decoded:
    """Contiguous (height, width, `bands`) samples. A file with another number is unreadable."""
    if kind == "TIFF":
        from datamodules.images.storage.decoders import tiff

        decoded = tiff.decode_bands(data, bands)
    elif kind == "PNG":
        decoded = _decode_png(data, bands)
    else:
        raise Unreadable(f"a {kind} file, but only TIFF and PNG files can have {bands} bands")
    _check_bands(decoded.pixels.shape[2], bands)
    return decoded


def _check_bands(found: int, wanted: int) -> None:
    if found != wanted:
        raise Unreadable(f"it has {found} band{'s' if found > 1 else ''}, but channels={wanted}")


def _decode_png(data: bytes, bands: int) -> Decoded:
    import imagecodecs

    data, metadata = png.split_metadata(data)
    with pillow.open_image(data, "PNG") as image:
        check_size(image.height, image.width, 8)
    _check_bands(_PNG_BANDS[data[_COLOUR_TYPE_AT]], bands)
    samples = values.in_stored_type(np.atleast_3d(imagecodecs.png_decode(data)))
    pixels = upright(samples, orientation_in(metadata.get("exif"), metadata.get("xmp")))
    return Decoded(pixels, pixels.shape[:2])
