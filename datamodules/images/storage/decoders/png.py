"""Decodes PNG, whatever the size of its text and its colour profile.

Pillow refuses over 1 MB of either, and its limit is one for the whole process. So those chunks
are taken out before Pillow sees the file.
"""

import struct
import zlib
from contextlib import suppress

import numpy as np

from datamodules.images.formats import Unreadable
from datamodules.images.storage.decoders import pillow
from datamodules.images.storage.decoders.decoded import Decoded, check_size, without_alpha
from datamodules.images.storage.decoders.orientation import orientation_in, upright

_SIGNATURE_BYTES = 8
_CHUNK_START = struct.Struct(">I4s")  # The length of its content, and its type.
_CHECKSUM_BYTES = 4
_BIT_DEPTH_AT, _COLOUR_TYPE_AT, _GREY = 24, 25, 0
_BANDS_OF_COLOUR_TYPE = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
_METADATA_CHUNKS = frozenset((b"tEXt", b"zTXt", b"iTXt", b"iCCP", b"eXIf"))
_MOST_TEXT_BYTES = 16_000_000  # Of one text, this much is searched for an orientation.
_RAW_PROFILE = b"Raw profile type "  # ImageMagick's: a name, a length, and hexadecimal digits.
_STANDARD_OF_KEYWORD = {
    b"exif": "exif",
    _RAW_PROFILE + b"exif": "exif",
    _RAW_PROFILE + b"APP1": "exif",
    b"XML:com.adobe.xmp": "xmp",
    _RAW_PROFILE + b"xmp": "xmp",
}


def decode(data: bytes) -> Decoded:
    data, orientation = without_metadata(data)
    if data[_BIT_DEPTH_AT] < 16 or data[_COLOUR_TYPE_AT] == _GREY:
        return pillow.decode(data, "PNG", orientation)
    pixels, unused_frames = _read_samples(data)
    if pixels.shape[2] in (2, 4):
        pixels = without_alpha(pixels[..., :-1], pixels[..., -1])
    pixels = upright(pixels, orientation)
    return Decoded(pixels, pixels.shape[:2], unused_frames=unused_frames)


def decode_bands(data: bytes) -> Decoded:
    """The bands that the file stores. A colour that it marks as transparent adds none."""
    data, orientation = without_metadata(data)
    samples, unused_frames = _read_samples(data)
    pixels = upright(samples[..., : _BANDS_OF_COLOUR_TYPE[data[_COLOUR_TYPE_AT]]], orientation)
    return Decoded(pixels, pixels.shape[:2], unused_frames=unused_frames)


def _read_samples(data: bytes) -> tuple[np.ndarray, int]:
    """The first frame as (height, width, bands), and the number of other frames.

    Pillow keeps only the high byte of 16-bit colour, which leaves 12-bit data nearly black.
    """
    import imagecodecs

    with pillow.open_image(data, "PNG") as image:
        check_size(image.height, image.width, 8)
        unused_frames = getattr(image, "n_frames", 1) - 1
    try:
        return np.atleast_3d(imagecodecs.png_decode(data)), unused_frames
    except (imagecodecs.PngError, ValueError):
        raise Unreadable("a damaged or truncated PNG file") from None


def without_metadata(data: bytes) -> tuple[bytes, int]:
    """The file without its text and profile, and the orientation that those give."""
    whole = memoryview(data)
    kept, kept_from = [], 0
    chunks: dict[str, tuple[bytes, memoryview]] = {}
    start, chunk_type = _SIGNATURE_BYTES, b""
    while start + _CHUNK_START.size <= len(data) and chunk_type != b"IEND":
        length, chunk_type = _CHUNK_START.unpack_from(data, start)
        if not chunk_type.isalpha():  # The file is damaged from here on.
            break
        content_at = start + _CHUNK_START.size
        end = content_at + length + _CHECKSUM_BYTES
        if chunk_type in _METADATA_CHUNKS:
            kept.append(whole[kept_from:start])
            kept_from = end
            content = whole[content_at : content_at + min(length, _MOST_TEXT_BYTES)]
            keyword = bytes(content[:80]).partition(b"\0")[0]
            if standard := "exif" if chunk_type == b"eXIf" else _STANDARD_OF_KEYWORD.get(keyword):
                chunks[standard] = chunk_type, content
        start = end
    metadata = {}
    for standard, (chunk_type, content) in chunks.items():
        with suppress(ValueError, zlib.error):  # Broken metadata does not spoil the picture.
            metadata[standard] = _unpack(chunk_type, bytes(content))
    orientation = orientation_in(metadata.get("exif"), metadata.get("xmp"))
    return b"".join((*kept, whole[kept_from:])) if kept else data, orientation


def _unpack(chunk_type: bytes, content: bytes) -> bytes:
    if chunk_type == b"eXIf":
        return content
    keyword, _, text = content.partition(b"\0")
    is_compressed = chunk_type == b"zTXt"
    if is_compressed:
        text = text[1:]
    elif chunk_type == b"iTXt":
        is_compressed = text.startswith(b"\1")
        _language, _translation, text = text[2:].split(b"\0", 2)
    if is_compressed:
        text = zlib.decompressobj().decompress(text, _MOST_TEXT_BYTES)
    if keyword.startswith(_RAW_PROFILE):
        _name, _length, digits = text.split(maxsplit=2)
        return bytes.fromhex(digits.decode())
    return text
