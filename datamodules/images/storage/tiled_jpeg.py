"""JPEGs from which a crop can be decoded without decoding the rest.

A restart marker after every tile makes the tiles independent of each other. The header, with a
new height and width, followed by only the tiles that a crop touches, is a valid small JPEG.
Colour is kept at full resolution, so its pixels are exactly those of a full decode.

Stored form: uint16 lengths of the header and of each tile, then the JPEG itself.
"""

import numpy as np
from numba import carray

from augment import buffers
from augment.jit import kernel
from augment.pixels.compiled.memory import copy_run
from datamodules.images.crops.resample import CACHE_LINE, pointer, prefetch

TILE_HEIGHT, TILE_WIDTH = 8, 32
LONGEST_SIDE = 65_000
FIRST_RESTART, END_OF_IMAGE, START_OF_FRAME, START_OF_SCAN = 0xD0, 0xD9, 0xC0, 0xDA


def encode(pixels: np.ndarray, quality: int) -> np.ndarray:
    """The stored form of a (height, width, 1 or 3) uint8 image."""
    import cv2

    height, width, channels = pixels.shape
    padded = buffers.empty((height, width + -width % TILE_WIDTH, channels), np.uint8)
    _pad_as_bgr(pixels, padded)
    options = {
        cv2.IMWRITE_JPEG_QUALITY: quality,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444,
        cv2.IMWRITE_JPEG_RST_INTERVAL: TILE_WIDTH // 8,
    }
    _, jpeg = cv2.imencode(".jpg", padded, [number for pair in options.items() for number in pair])
    lengths = _measure(jpeg, _count_tiles(height, width))
    return np.concatenate((lengths.view(np.uint8), jpeg))


def whole(stored: np.ndarray, height: int, width: int) -> np.ndarray:
    """The full JPEG, which is wider than the image by up to a tile."""
    return stored[2 * (_count_tiles(height, width) + 1) :]


@kernel
def _pad_as_bgr(pixels: np.ndarray, padded: np.ndarray) -> None:
    """Repeats the last column up to a whole tile, so that no tile runs on into the next row."""
    height, width, channels = pixels.shape
    for y in range(height):
        source, target = pixels[y].ravel(), padded[y].ravel()
        if channels == 1:
            copy_run(target, 0, source, 0, width)
        else:
            for x in range(width):
                red, green, blue = source[3 * x], source[3 * x + 1], source[3 * x + 2]
                target[3 * x], target[3 * x + 1], target[3 * x + 2] = blue, green, red
        for at in range(width * channels, len(target)):
            target[at] = target[at - channels]


@kernel
def _count_tiles(height: int, width: int) -> int:
    return -(-height // TILE_HEIGHT) * -(-width // TILE_WIDTH)


@kernel
def _segment(jpeg: np.ndarray, marker: int) -> tuple[int, int]:
    """Where the header segment with this marker starts and ends."""
    start = 2
    while True:
        end = start + 2 + 256 * jpeg[start + 2] + jpeg[start + 3]
        if jpeg[start + 1] == marker or end + 4 > len(jpeg):
            return start, end
        start = end


@kernel
def _measure(jpeg: np.ndarray, tiles: int) -> np.ndarray:
    """The lengths of the header and of each tile, with the marker that ends it."""
    lengths = np.empty(tiles + 1, np.uint16)
    start = lengths[0] = _segment(jpeg, START_OF_SCAN)[1]
    found = 0
    for at in range(np.uint64(start), np.uint64(len(jpeg) - 1)):
        if jpeg[at] == 0xFF and jpeg[at + np.uint64(1)] != 0 and found < tiles:
            found += 1
            end = np.int64(at) + 2
            lengths[found], start = end - start, end
    if found != tiles:
        raise RuntimeError("The JPEG encoder did not write the restart markers.")
    return lengths


@kernel
def splice(
    addresses: np.ndarray, sizes: np.ndarray, shapes: np.ndarray, boxes: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Builds, for each stored image, the small JPEG that covers its box.

    Args:
        addresses: Where each stored form lies in memory.
        sizes: Its length in bytes.
        shapes: Its height and width.
        boxes: Top, left, height and width. The small JPEG starts at the tile that holds the corner.
        out: Receives the JPEGs end to end. It has room for `sizes.sum()` bytes.

    Returns:
        The n + 1 positions that bound them.
    """
    bounds = np.zeros(len(boxes) + 1, np.int64)
    for index in range(len(boxes)):
        stored = carray(pointer(addresses[index]), sizes[index])
        height, width = shapes[index]
        table = 2 * (_count_tiles(height, width) + 1)
        at = bounds[index]
        size = _splice_one(
            stored[:table].view(np.uint16), stored[table:], width, boxes[index], out[at:]
        )
        bounds[index + 1] = at + size
    return bounds


@kernel
def _splice_one(
    lengths: np.ndarray, jpeg: np.ndarray, image_width: int, box: np.ndarray, out: np.ndarray
) -> int:
    starts = np.cumsum(lengths.astype(np.int64))
    if starts[-1] != len(jpeg):
        raise ValueError("its tiles do not add up")
    top, left, height, width = box
    across = -(-image_width // TILE_WIDTH)
    first_row, end_row = top // TILE_HEIGHT, -(-(top + height) // TILE_HEIGHT)
    first, end = left // TILE_WIDTH, -(-(left + width) // TILE_WIDTH)
    for row in range(first_row, end_row):
        for offset in range(starts[row * across + first], starts[row * across + end], CACHE_LINE):
            prefetch(np.int64(jpeg.ctypes.data) + offset)
    size = starts[0]
    copy_run(out, 0, jpeg, 0, size)
    size_at = _segment(jpeg, START_OF_FRAME)[0] + 5
    out[size_at], out[size_at + 1] = divmod((end_row - first_row) * TILE_HEIGHT, 256)
    out[size_at + 2], out[size_at + 3] = divmod((end - first) * TILE_WIDTH, 256)
    count = 0
    for row in range(first_row, end_row):
        run = starts[row * across + first : row * across + end + 1]
        copy_run(out, size, jpeg, run[0], run[-1] - run[0])
        for tile_end in run[1:]:  # Restart markers must count up, modulo 8.
            out[size + tile_end - run[0] - 1] = FIRST_RESTART + count % 8
            count += 1
        size += run[-1] - run[0]
    out[size - 1] = END_OF_IMAGE
    return size
