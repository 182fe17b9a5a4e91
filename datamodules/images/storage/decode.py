"""Turns a file's bytes into upright pixels or, from its header alone, into its size."""

from collections.abc import Iterator
from contextlib import contextmanager

from datamodules.images.formats import Unavailable, Unreadable, image_format
from datamodules.images.storage.decoders import jpeg, pillow, png
from datamodules.images.storage.decoders.decoded import Decoded, Header, check_size


def decode(data: bytes, min_side: int | None = None, channels: int = 3) -> Decoded:
    """Decodes the first frame of any supported format.

    Args:
        data: The whole file.
        min_side: A JPEG may come back halved, up to three times, while its short side stays this
            long. That is several times faster.
        channels: Any number but 1 and 3 asks for just so many bands, in place of a picture.
    """
    kind = image_format(data)
    with decoder_errors(kind):
        if channels not in (1, 3):
            return _decode_bands(data, kind, channels)
        if kind == "JPEG":
            return jpeg.decode(data, min_side)
        if kind == "PNG":
            return png.decode(data)
        if kind == "TIFF":
            from datamodules.images.storage.decoders import tiff

            return tiff.decode(data)
        return pillow.decode(data, kind)


def read_header(data: bytes) -> Header:
    """Callers allocate by its shape, so an image over the limit of pixels is refused here too."""
    kind = image_format(data)
    with decoder_errors(kind):
        if kind == "TIFF":
            from datamodules.images.storage.decoders import tiff

            header = tiff.read_header(data)
        elif kind == "JPEG":
            header = jpeg.read_header(data)
        elif kind == "PNG":
            data, orientation = png.without_metadata(data)
            header = pillow.read_header(data, kind, orientation)
        else:
            header = pillow.read_header(data, kind)
    check_size(*header.shape, pixel_bytes=0)
    return header


@contextmanager
def decoder_errors(kind: str) -> Iterator[None]:
    """Raises `Unreadable` in place of whatever the decoder of this format raises."""
    try:
        yield
    except (Unreadable, ImportError):
        raise
    except Exception as error:  # Decoders raise almost any type, also when memory runs out.
        if isinstance(error, MemoryError) or "memory" in str(error).lower():
            raise Unavailable(f"a {kind} file that there was not enough memory to decode") from None
        raise Unreadable(f"a damaged or unsupported {kind} file ({str(error).strip()})") from error


def _decode_bands(data: bytes, kind: str, bands: int) -> Decoded:
    """Every band is a measurement: none is taken for transparency or left out."""
    from datamodules.images.storage.decoders import tiff

    if kind not in ("TIFF", "PNG"):
        raise Unreadable(f"a {kind} file, but only TIFF and PNG files can have {bands} bands")
    decoded = tiff.decode_bands(data, bands) if kind == "TIFF" else png.decode_bands(data)
    if (found := decoded.pixels.shape[2]) != bands:
        raise Unreadable(f"it has {found} band{'s' if found > 1 else ''}, but channels={bands}")
    return decoded
