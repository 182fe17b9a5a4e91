"""Decodes JPEG, at a fraction of its size where that is enough."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import simplejpeg

from datamodules.images.formats import Unreadable
from datamodules.images.storage.decoders import pillow
from datamodules.images.storage.decoders.decoded import Decoded, Header, JpegDecoding, check_size
from datamodules.images.storage.decoders.orientation import orientation_in, upright, upright_shape

_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_MARKERS = frozenset((0xC2, 0xC6, 0xCA, 0xCE))
START_OF_SCAN, _APP1, _APP2 = 0xDA, 0xE1, 0xE2
_END_OF_IMAGE = b"\xff\xd9"
_EXIF, _XMP, _MULTI_PICTURE = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0", b"MPF\0"
_UNWRITTEN = bytes(256)
_PICTURE_LIST_TAG = 0xB002


@dataclass(frozen=True)
class _Header:
    height: int
    width: int
    components: int
    halved_colour: bool
    progressive: bool
    multi_picture: bool
    orientation: int


def reduction(size: tuple[int, int], min_side: int | None) -> int:
    """By how much a JPEG of this size is reduced, so that its short side keeps `min_side`."""
    return next((by for by in (8, 4, 2) if min_side and min(size) >= by * min_side), 1)


def decode(data: bytes, min_side: int | None) -> Decoded:
    if data.endswith(_UNWRITTEN):
        # A download that stopped leaves zeros, which would decode as pixels without complaint.
        data = data.rstrip(b"\0") + bytes(2)
    header = _parse_header(data)
    decoded = _decode_quickly(data, header, min_side)
    if decoded is None:
        decoded = replace(pillow.decode(data, "JPEG", header.orientation), unused_frames=0)
    if header.multi_picture:
        return replace(decoded, unused_frames=_count_other_pictures(data))
    return decoded


def read_header(data: bytes) -> Header:
    """Pillow would refuse the photos of the largest cameras, which `decode` takes."""
    header = _parse_header(data)
    shape = upright_shape(header.height, header.width, header.orientation)
    return Header(shape, header.orientation, 1 if header.components == 1 else 3, 1)


def decode_reduced(
    jpeg: bytes | np.ndarray,
    size: tuple[int, int],
    channels: int,
    shrink: int,
    into: np.ndarray | None = None,
) -> np.ndarray:
    """The pixels of a JPEG of this height and width. Any flaw raises `ValueError`."""
    height, width = (-(-size[0] // shrink), -(-size[1] // shrink)) if shrink > 1 else (0, 0)
    colours = "GRAY" if channels == 1 else "RGB"
    return simplejpeg.decode_jpeg(jpeg, colours, min_height=height, min_width=width, buffer=into)


def segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, the start and the end of the content of each segment before the first scan."""
    end = marker = 2
    while marker != START_OF_SCAN and (segment := _SEGMENT.search(data, end)):
        marker, start = segment[1][0], segment.end()
        end = start + int.from_bytes(segment[2]) - 2
        yield marker, start, end


def _parse_header(data: bytes) -> _Header:
    marker, size_at, exif, xmp = 0, 0, b"", b""
    progressive = multi_picture = False
    for marker, start, end in segments(data):
        if marker in _FRAME_MARKERS and not size_at:  # Decoders obey the first.
            size_at, progressive = start + 1, marker in _PROGRESSIVE_MARKERS
        elif marker == _APP1 and not exif and data.startswith(_EXIF, start):
            exif = data[start:end]
        elif marker == _APP1 and not xmp and data.startswith(_XMP, start):
            xmp = data[start:end]
        elif marker == _APP2 and data.startswith(_MULTI_PICTURE, start):
            multi_picture = True
    if marker != START_OF_SCAN or not size_at:
        raise Unreadable("a truncated JPEG: the file ends in its header")
    height, width = (int.from_bytes(data[at : at + 2]) for at in (size_at, size_at + 2))
    components, _, luma_sampling = data[size_at + 4 : size_at + 7]
    halved_colour = components == 3 and luma_sampling == 0x22
    orientation = orientation_in(exif, xmp)
    return _Header(
        height, width, components, halved_colour, progressive, multi_picture, orientation
    )


def _decode_quickly(data: bytes, header: _Header, min_side: int | None) -> Decoded | None:
    """None leaves the file to Pillow: CMYK, rare sampling, or harmless flaws."""
    height, width = header.height, header.width
    size = upright_shape(height, width, header.orientation)
    shrink = reduction(size, min_side)
    if header.progressive:  # Two bytes of each sample are held until the last scan.
        check_size(height, width, 3 if header.halved_colour else 2 * header.components)
    check_size(height, width, header.components / shrink**2)
    if not data.endswith(_END_OF_IMAGE):
        data += _END_OF_IMAGE  # Some writers omit it from a complete picture.
    try:
        pixels = decode_reduced(data, (height, width), header.components, shrink)
    except ValueError as error:
        if "premature end" in str(error).lower():
            raise Unreadable("a truncated JPEG: part of the picture is missing") from None
        return None
    how = JpegDecoding(shrink, header.orientation, header.halved_colour)
    return Decoded(upright(pixels, header.orientation), size, how)


def _count_other_pictures(data: bytes) -> int:
    """Those of a stereo pair or a burst. A camera's preview of the first is no other picture."""
    try:
        with pillow.open_image(data, "JPEG") as image:
            others = getattr(image, "mpinfo", {}).get(_PICTURE_LIST_TAG, [])[1:]
    except Exception:  # Broken metadata does not spoil the picture.
        return 0
    return sum("Thumbnail" not in other["Attribute"]["MPType"] for other in others)
