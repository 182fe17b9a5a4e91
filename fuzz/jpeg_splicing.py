"""Fuzzes the kernels that index a JPEG and cut crops out of it.

Run it with `NUMBA_BOUNDSCHECK=1` and an empty `NUMBA_CACHE_DIR`, so that any access outside an
array is a fault. The input is four bytes that give a box, and then a file or a cached JPEG.
A file must be refused or indexed, and if it decodes without complaint, its crop must equal the
full decode's. A cached JPEG must be refused or cut.
"""

import io
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image

from datamodules.images.storage.indexed_jpeg.index import index_of
from datamodules.images.storage.indexed_jpeg.splice import splice
from fuzz import harness

BOX_BYTES = 4
MOST_PIXEL_BYTES = 1 << 22


def examples() -> list[bytes]:
    found = []
    for height, width, mode, options in (
        (1, 1, "L", {}),
        (9, 17, "RGB", {"subsampling": 0, "quality": 100}),
        (40, 50, "RGB", {"optimize": True, "quality": 20}),
        (24, 70, "RGB", {"subsampling": 1, "restart_marker_blocks": 3}),
        (33, 70, "L", {"optimize": True, "restart_marker_rows": 1}),
    ):
        pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        file = io.BytesIO()
        Image.fromarray(pixels).convert(mode).save(file, "JPEG", **options)
        box = bytes((height // 3, width // 3, height // 2 + 1, width // 2 + 1))
        stored = index_of(file.getvalue(), with_scan=True)
        assert stored is not None
        found += [box + file.getvalue(), box + stored.tobytes()]
    return found


def cut(stored: np.ndarray, box: list[int]) -> tuple[np.ndarray, np.ndarray]:
    images = np.array([(stored.ctypes.data, len(stored)) * 2])
    jpeg, (covered,) = splice(images, np.array([box]), np.empty(0, np.uint8))
    return jpeg, covered


def index_and_cut(data: bytes, folder: Path) -> None:
    box, content = list(data[:BOX_BYTES].ljust(BOX_BYTES, b"\1")), data[BOX_BYTES:]
    if not content.startswith(b"\xff\xd8"):
        cut(np.frombuffer(content, np.uint8), box)
        return
    if (stored := index_of(content, with_scan=True)) is None:
        raise ValueError("It has no index.")
    whole = simplejpeg.decode_jpeg(content, buffer=np.empty(MOST_PIXEL_BYTES, np.uint8))
    top, left, height, width = box
    if (wanted := whole[top:, left:][:height, :width]).shape[:2] != (height, width) or 0 in box[2:]:
        cut(stored, box)
        raise AssertionError("A box outside the image was cut.")
    try:
        jpeg, covered = cut(stored, box)
        part = simplejpeg.decode_jpeg(jpeg)
    except ValueError as error:
        raise AssertionError("It was readable as a whole.") from error
    assert np.array_equal(part[top - covered[0] :, left - covered[1] :][:height, :width], wanted)


if __name__ == "__main__":
    markers = [bytes((0xFF, marker)) for marker in (0xC0, 0xC4, 0xD0, 0xD9, 0xDA, 0xDD, 0)]
    harness.run(index_and_cut, examples(), [*markers, b"\1\0", b"\x22"], allowed=(ValueError,))
