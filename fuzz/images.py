"""Fuzzes the image decoders, and the kernels that measure, shrink and store what they give."""

import io
import logging
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import tifffile
from PIL import Image, PngImagePlugin

from datamodules.common import limits
from datamodules.images.formats import Unreadable
from datamodules.images.quality.layout import SKETCH_BYTES
from datamodules.images.storage import store
from datamodules.images.storage.ingest import DecodeSettings, ingest
from fuzz import harness

DEEP = np.random.default_rng(0).integers(0, 65536, (20, 24, 5), np.uint16)
PHOTO = Image.fromarray(DEEP[:3, :3, :3].astype(np.uint8)).resize((40, 34))
XMP = b'<x tiff:Orientation="6"/>'
TOKENS = [b"\xff\xc0", b"\xff\xc2", b"\xff\xe1", b"\xff\xda", b"zTXt", b"eXIf", b"\1\0", b"\3\0"]


def saved(kind: str, mode: str = "RGB", frames: int = 1, **options: Any) -> bytes:
    if frames > 1:
        options |= {"save_all": True, "append_images": [PHOTO.rotate(90)] * (frames - 1)}
    PHOTO.convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tiff(samples: np.ndarray, **options: Any) -> bytes:
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()


def examples() -> list[bytes]:
    import cv2

    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 5
    text.add_itxt("XML:com.adobe.xmp", XMP.decode(), zip=True)
    text.add_text("Raw profile type exif", f"\nexif\n32\n{exif.tobytes().hex()}", zip=True)
    small = DEEP[:5, :6]
    return [
        *(saved("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
        saved("JPEG", exif=exif, progressive=True),
        saved("JPEG", xmp=XMP),
        saved("PNG", "RGBA", pnginfo=text),
        cv2.imencode(".png", small[..., :4].copy())[1].tobytes(),
        *(saved(kind, frames=2) for kind in ("MPO", "PNG", "GIF", "WEBP", "AVIF", "TIFF")),
        *(saved(kind) for kind in ("BMP", "PPM", "JPEG2000")),
        saved("TIFF", "P", compression="tiff_lzw"),
        tiff(small[..., :4], compression="lzw", predictor=True),
        tiff(small[..., 0], photometric="miniswhite", bigtiff=True),
        tiff(small[..., 0].astype(np.float32), compression="zlib", predictor=True),
        tiff(small[:3], photometric="rgb", planarconfig="separate", compression="packbits"),
        tiff(
            DEEP // 4096,
            photometric="rgb",
            planarconfig="contig",
            tile=(16, 16),
            compression="zstd",
        ),
    ]


def cache(data: bytes, folder: Path) -> None:
    originals: Any = SimpleNamespace(read=lambda row: data)
    channels = 1 if len(data) % 3 == 0 else 3
    record, sketch = np.zeros(1, store.record_type(channels))[0], np.zeros(SKETCH_BYTES, np.uint8)
    policy: Any = "raw" if len(data) % 2 else "jpeg"
    blob = ingest(originals, 0, DecodeSettings(16, channels, None, 90), policy, record, sketch)
    if record["encoding"] == store.UNREADABLE:
        raise Unreadable(blob.tobytes().decode())
    assert record["channels"] in (1, 3) and record["shape"].min() > 0
    assert np.isfinite(record["measures"]["scores"]).all() and np.isfinite(record["mean"]).all()
    if record["encoding"] == store.PIXELS:
        assert len(blob) == record["shape"].prod() * record["channels"] * record["depth"]


if __name__ == "__main__":
    limits.MAX_DECODED_BYTES = 20_000_000  # Huge images would use up the time.
    warnings.simplefilter("ignore")
    logging.disable()
    harness.run(cache, examples(), TOKENS, allowed=(Unreadable,))
