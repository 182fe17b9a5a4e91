"""Fuzzes the kernel that cuts a crop's tiles out of a cached JPEG.

The input is a stored form, after seven bytes that give the image's shape and the box. The kernel
must refuse it, or stay inside it and its output. Guard bytes around both show when it does not.
"""

from pathlib import Path

import numpy as np
import simplejpeg

from datamodules.images.storage import tiled_jpeg
from fuzz import harness

GUARD_BYTES, GUARD = 4096, 0xA5
PREFIX_BYTES = 7


def example(height: int, width: int, channels: int, halved: bool) -> bytes:
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    box = (height // 3, width // 3, height // 2 + 1, width // 2 + 1)
    prefix = bytes((height, width, tiled_jpeg.tile_height(halved), *box))
    return prefix + tiled_jpeg.encode(pixels, 30, halved).tobytes()


def guarded(size: int, guard: int) -> tuple[np.ndarray, np.ndarray]:
    whole = np.full(size + 2 * GUARD_BYTES, guard, np.uint8)
    return whole, whole[GUARD_BYTES : GUARD_BYTES + size]


def splice(data: bytes, folder: Path) -> None:
    height, width, tile_height, *box = data[:PREFIX_BYTES].ljust(PREFIX_BYTES, b"\1")
    content = np.frombuffer(data[PREFIX_BYTES:], np.uint8)
    results = []
    for guard in (GUARD, 0):  # A read outside the input would make the two results differ.
        _, stored = guarded(len(content), guard)
        stored[:] = content
        around_out, out = guarded(len(content), GUARD)
        image = (stored.ctypes.data, len(stored), height, width, tile_height or 8)
        try:
            _, end = tiled_jpeg.splice(np.array([image]), np.array([box]), out)
        finally:
            assert (around_out[:GUARD_BYTES] == GUARD).all()
            assert (around_out[-GUARD_BYTES:] == GUARD).all()
        assert 0 < end <= len(out)
        results.append(out[:end].tobytes())
    assert results[0] == results[1]
    simplejpeg.decode_jpeg(results[0], buffer=np.empty(3 * 512 * 512, np.uint8))


if __name__ == "__main__":
    shapes = [(1, 1, 1, False), (9, 17, 3, False), (40, 50, 3, True), (33, 70, 1, False)]
    tokens = [b"\xff\xc0", b"\xff\xda", b"\xff\xd0", b"\xff\xd9", b"\1\0", b"\2\0"]
    harness.run(splice, [example(*shape) for shape in shapes], tokens, allowed=(ValueError,))
