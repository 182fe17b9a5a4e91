"""One image from outside the data, read just as if it were in the cache."""

import io
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from datamodules.errors import DataError, MissingFileError
from datamodules.images.crops.reader import Reader
from datamodules.images.quality.layout import SKETCH_BYTES
from datamodules.images.storage import store
from datamodules.images.storage.ingest import DecodeSettings, Policy, ingest
from datamodules.sources.files import File

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def reader_of(
    image: Any, decoding: DecodeSettings, policy: Policy, value_range: tuple[float, float] | None
) -> Reader:
    """A reader whose row 0 is the image: a path, an image file's bytes, or a Pillow image."""
    name = File.at(image).path if isinstance(image, str | os.PathLike) else "The image"
    data = _encoded(image)
    originals: Any = SimpleNamespace(names=[name], read=lambda row: data)
    records = np.zeros(1, store.record_type(decoding.channels))
    blob = ingest(originals, 0, decoding, policy, records[0], np.zeros(SKETCH_BYTES, np.uint8))
    if records["encoding"][0] == store.UNREADABLE:
        raise DataError(f"{name} cannot be read: {blob.tobytes().decode(errors='replace')}.")
    stored: Any = SimpleNamespace(records=records, blobs=_Blob(blob))
    return Reader(stored, originals, decoding, value_range or store.deep_range(records) or (0, 255))


def _encoded(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        return _file_behind(image) or _without_loss(image)
    if not isinstance(image, str | os.PathLike):
        raise DataError(
            f"image must be a path, bytes or a Pillow image, not a {type(image).__name__}. "
            "For an array, pass PIL.Image.fromarray(array)."
        )
    if not (file := File.at(image)).exists():
        raise MissingFileError(f"The image {file} does not exist.")
    return file.read()


def _file_behind(image: Image.Image) -> bytes | None:
    """The file that the image was opened from, unless the image has been changed since.

    The cache decodes large JPEGs at a reduced size, so only the file gives its very pixels.
    """
    try:
        if (opened := getattr(image, "fp", None)) is not None:
            place = opened.tell()
            opened.seek(0)
            data = opened.read()
            opened.seek(place)
        else:
            data = Path(getattr(image, "filename", "")).read_bytes()
        with Image.open(io.BytesIO(data)) as fresh:
            same_form = (fresh.mode, fresh.size) == (image.mode, image.size)
            return data if same_form and fresh.tobytes() == image.tobytes() else None
    except (OSError, ValueError):
        return None


def _without_loss(image: Image.Image) -> bytes:
    file = io.BytesIO()
    if image.mode in _PNG_MODES:
        image.save(file, "PNG", compress_level=0, exif=image.getexif())
    else:
        image.save(file, "TIFF", compression="raw")
    return file.getvalue()


class _Blob:
    """What a reader asks of `Blobs`."""

    def __init__(self, data: np.ndarray) -> None:
        self.data, self.sizes = data, np.array([len(data)])

    def __getitem__(self, row: int) -> np.ndarray:
        return self.data

    def addresses(self, rows: np.ndarray) -> np.ndarray:
        return np.full(len(rows), self.data.ctypes.data, np.int64)
