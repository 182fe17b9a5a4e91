"""Decodes TIFF by what its tags say.

tifffile reads grey and RGB samples of any type and layout. Pillow reads the kinds whose colours
need converting: palettes, fax, CMYK, Lab and JPEG.
"""

import io
import math
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from datamodules.images.formats import Unavailable, Unreadable
from datamodules.images.storage.decoders import pillow
from datamodules.images.storage.decoders.decoded import (
    LEAST_FINISHED_VALUE,
    Decoded,
    Header,
    check_size,
    in_stored_type,
    without_alpha,
)
from datamodules.images.storage.decoders.orientation import (
    UPRIGHT,
    orientation_in,
    upright,
    upright_shape,
)

MOST_UNMARKED_BANDS = 4  # Red, green, blue and infrared. Of more, the first three are no picture.
_MOST_PAGES_LOOKED_AT = 32
_MOST_BANDS_AS_COLUMNS = 32
_GREY_OR_RGB = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
_PLAIN_COMPRESSIONS = (
    *(COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE),
    *(COMPRESSION.PACKBITS, COMPRESSION.LZMA, COMPRESSION.ZSTD),
)
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


def decode(data: bytes) -> Decoded:
    with TiffFile(io.BytesIO(data)) as file:
        page = _first_page(file)
        unused_pages = _count_other_pages(file) + page.imagedepth - 1
        _refuse_many_bands(file, page)
        if _holds_plain_samples(page):
            decoded = _decode_samples(page, len(data))
        else:
            decoded = _decode_with_pillow(data, page)
    return replace(decoded, unused_frames=unused_pages)


def decode_bands(data: bytes, bands: int) -> Decoded:
    """All samples of the first page, or `bands` pages of one sample each."""
    with TiffFile(io.BytesIO(data)) as file:
        page = _first_page(file)
        if not _holds_plain_samples(page):
            raise Unreadable("a TIFF of a kind whose bands cannot be read; save it with Deflate")
        unused_pages = _count_other_pages(file) + page.imagedepth - 1
        # An array is saved by default as a page for each band, or else for each of its rows.
        is_page_a_band = page.samplesperpixel == 1 and len(file.pages) == bands
        is_page_a_row = page.samplesperpixel == 1 and page.imagewidth == bands and file.is_shaped
        if is_page_a_band or is_page_a_row:
            check_size(page.imagelength, page.imagewidth, 4 * len(file.pages))
            pages = [one.aspage() for one in file.pages]
            if any((one.shape, one.dtype) != (page.shape, page.dtype) for one in pages):
                raise Unreadable("a TIFF whose pages differ in size or type")
            planes = [_read_samples(one, len(data))[..., 0] for one in pages]
            samples, unused_pages = np.stack(planes, 2 if is_page_a_band else 0), 0
        else:
            samples = _read_samples(page, len(data))
        # Gaps take the lowest value of their own band.
        for band in np.moveaxis(samples, 2, 0) if samples.dtype != np.uint8 else ():
            _fill_gaps(band, page)
            if band.dtype.kind == "f" and np.isfinite(band).any():
                band[:] = in_stored_type(band)
        pixels = upright(in_stored_type(samples), _orientation(page))
    return Decoded(pixels, pixels.shape[:2], unused_frames=unused_pages)


def read_header(data: bytes) -> Header:
    with TiffFile(io.BytesIO(data)) as file:
        page = _first_page(file)
        shape = upright_shape(page.imagelength, page.imagewidth, _orientation(page))
        is_colour = page.samplesperpixel > 2 or page.photometric == PHOTOMETRIC.PALETTE
        depth = min(page.dtype.itemsize, 4) if page.dtype else 1
    return Header(shape, UPRIGHT, 3 if is_colour else 1, depth)


def _first_page(file: TiffFile) -> TiffPage:
    if not file.pages:
        raise Unreadable("a truncated TIFF: it has no page")
    return file.pages.first


def _count_other_pages(file: TiffFile) -> int:
    """Smaller copies of the first page, as in a pyramid, are no other pages."""
    count = len(file.pages)
    if count > _MOST_PAGES_LOOKED_AT:
        return count - 1
    try:
        others = (file.pages[number].aspage() for number in range(1, count))
        return sum(not page.is_reduced for page in others)
    except Exception:  # A later page is damaged, which does not spoil the first.
        return count - 1


def _refuse_many_bands(file: TiffFile, page: TiffPage) -> None:
    bands = page.samplesperpixel
    if page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE):
        return
    # An array of height x width x bands is saved by default as a page for each of its rows.
    columns = page.imagewidth
    is_narrow = columns <= _MOST_BANDS_AS_COLUMNS and columns < page.imagelength
    if bands == 1 and is_narrow and columns < len(file.pages) and file.is_shaped:
        bands = max(columns, 1)
    elif bands <= MOST_UNMARKED_BANDS:
        return
    raise Unreadable(
        f"a TIFF with {bands} bands, none of them marked as red, green or blue; "
        f"pass channels={bands} to train on all, or export one or three of them"
    )


def _holds_plain_samples(page: TiffPage) -> bool:
    return (
        page.photometric in _GREY_OR_RGB
        and page.compression in _PLAIN_COMPRESSIONS
        and isinstance(page.bitspersample, int)
        and page.bitspersample >= 8
        and page.dtype is not None
        and page.dtype.kind in "iuf"
    )


def _decode_with_pillow(data: bytes, page: TiffPage) -> Decoded:
    if np.max(page.bitspersample) > 8 and page.photometric in _GREY_OR_RGB:
        compression = getattr(page.compression, "name", page.compression)
        raise Unreadable(
            f"a TIFF of an unsupported kind: {page.bitspersample}-bit samples of the type "
            f"{page.dtype}, with the compression {compression}"
        )
    check_size(page.imagelength, page.imagewidth, 1)
    area = page.imagelength * page.imagewidth
    if Image.MAX_IMAGE_PIXELS and area > 2 * Image.MAX_IMAGE_PIXELS:
        raise Unavailable(f"to decode this TIFF, set PIL.Image.MAX_IMAGE_PIXELS to {area}")
    unused_bands = page.extrasamples.count(EXTRASAMPLE.UNSPECIFIED)
    return replace(pillow.decode(data, "TIFF"), unused_bands=unused_bands)


def _decode_samples(page: TiffPage, file_bytes: int) -> Decoded:
    samples = _read_samples(page, file_bytes)
    bands = samples.shape[2]
    alpha_at = _find_alpha(page, samples)
    # Programs for maps mark three bands as grey unless they are told otherwise.
    colours = 3 if (bands if alpha_at is None else alpha_at) >= 3 else 1
    pixels = samples[..., :colours]
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        black = (1 << page.bitspersample) - 1 if samples.dtype.kind == "u" else 1
        np.subtract(black, pixels, out=pixels)
    if pixels.dtype != np.uint8:
        _fill_gaps(pixels, page)
    used_bands = colours
    if alpha_at is not None:
        premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        pixels = without_alpha(pixels, samples[..., alpha_at], premultiplied)
        used_bands += 1
    pixels = np.ascontiguousarray(in_stored_type(pixels))
    del samples  # Turning makes another copy.
    pixels = upright(pixels, _orientation(page))
    return Decoded(pixels, pixels.shape[:2], unused_bands=bands - used_bands)


def _read_samples(page: TiffPage, file_bytes: int) -> np.ndarray:
    """(height, width, bands), whether the file holds them in planes or interleaved."""
    assert page.dtype is not None
    # Signed numbers may become float32.
    sample_bytes = page.dtype.itemsize if page.dtype.kind == "u" else max(page.dtype.itemsize, 4)
    pixel_bytes = page.imagedepth * page.samplesperpixel * sample_bytes
    check_size(page.imagelength, page.imagewidth, pixel_bytes)
    if page.is_tiled:
        check_size(page.tilelength, page.tilewidth, page.tiledepth * pixel_bytes)
    # tifffile would fill in what is missing.
    ends = list(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)))
    is_cut = max(ends, default=0) > file_bytes and page.compression != COMPRESSION.NONE
    if is_cut or len(ends) < math.prod(page.chunked):
        raise Unreadable("a truncated TIFF: part of the picture is missing")
    planes, _slices, height, width, interleaved = page.shaped
    samples = page.asarray(squeeze=False, maxworkers=1, buffersize=1 << 24)[:, 0]
    return np.moveaxis(samples, 0, 2).reshape(height, width, planes * interleaved)


def _fill_gaps(pixels: np.ndarray, page: TiffPage) -> None:
    """A GeoTIFF's mark for no data, such as -9999, becomes the lowest of the other values."""
    try:
        # `page.nodata` rejects the lowest float32 as programs round it, which is the usual mark.
        mark = float(page.tags.valueof("GDAL_NODATA", 0))
    except (TypeError, ValueError):
        return
    if mark == 0:  # It is black already.
        return
    with np.errstate(over="ignore"):
        gaps = pixels == mark
    if gaps.any() and not gaps.all():
        pixels[gaps] = np.nanmin(pixels[~gaps])


def _find_alpha(page: TiffPage, samples: np.ndarray) -> int | None:
    bands = samples.shape[2]
    meanings = page.extrasamples
    if not meanings and bands == 4 and samples.dtype == np.uint8:
        return 3  # As old programs write RGBA.
    for band, meaning in enumerate(meanings, bands - len(meanings)):
        if meaning in _ALPHAS and band > 0:
            # Many programs mark any fourth band as alpha. True alpha is opaque somewhere.
            top = samples[..., band].max()
            is_measured = samples.dtype == np.uint16 and 0 < top < LEAST_FINISHED_VALUE
            is_measured |= samples.dtype.kind != "u" and top not in (0, 1, 255)
            return None if is_measured else band
    return None


def _orientation(page: TiffPage) -> int:
    tagged: Any = page.tags.valueof("Orientation")
    if isinstance(tagged, int) and 1 <= tagged <= 8:
        return int(tagged)
    xmp = page.tags.valueof("XMP")
    return orientation_in(None, xmp.encode() if isinstance(xmp, str) else xmp)
