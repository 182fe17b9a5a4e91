"""JPEGs from which a crop can be decoded without decoding the rest.

A restart marker after every tile makes the tiles independent of each other. The header, with a
new height and width, followed by only the tiles that a crop touches, is a valid small JPEG.
Its pixels are those of a full decode, but for the smoothing of halved colour along its edges.

Stored form: uint16 lengths of the header and of each tile, then the JPEG itself.
"""

import numpy as np
from numba import carray

from augment.kernels import buffers
from augment.kernels.jit import helper, kernel
from augment.kernels.memory import copy_run, prefetch
from datamodules.images.crops.resample import CACHE_LINE, pointer

TILE_WIDTH = 16
LONGEST_SIDE = 65_000
MARKER_BYTES, SHORTEST_HEADER = 2, 16
FIRST_RESTART, END_OF_IMAGE, START_OF_FRAME, START_OF_SCAN = 0xD0, 0xD9, 0xC0, 0xDA


def tile_height(halved_colour: bool) -> int:
    return 16 if halved_colour else 8


def encode(pixels: np.ndarray, quality: int, halved_colour: bool) -> np.ndarray:
    """The stored form of a (height, width, 1 or 3) uint8 image.

    Halving the colour (4:2:0) is faster, but costs about 6 dB unless the source's was halved too.
    """
    import cv2

    height, width, channels = pixels.shape
    padded = buffers.empty((height, width + -width % TILE_WIDTH, channels), np.uint8)
    _pad_as_bgr(pixels, padded)
    full, halved = cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420
    block = tile_height(halved_colour)
    options = {
        cv2.IMWRITE_JPEG_QUALITY: quality,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: halved if halved_colour else full,
        cv2.IMWRITE_JPEG_RST_INTERVAL: TILE_WIDTH // block,
    }
    _, jpeg = cv2.imencode(".jpg", padded, [number for pair in options.items() for number in pair])
    lengths = _measure(jpeg, _count_tiles(height, width, block))
    return np.concatenate((lengths.view(np.uint8), jpeg))


def whole(stored: np.ndarray, height: int, width: int, tile_height: int) -> np.ndarray:
    """The full JPEG, which is wider than the image by up to a tile."""
    return stored[2 * (_count_tiles(height, width, tile_height) + 1) :]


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


@helper
def _count_tiles(height: int, width: int, tile_height: int) -> int:
    return -(-height // tile_height) * -(-width // TILE_WIDTH)


@helper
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
def splice(images: np.ndarray, boxes: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Builds, for each stored image, the small JPEG that starts at its box's first tile.

    Args:
        images: Rows of the stored form's address and size, then height, width and tile height.
        boxes: Rows of top, left, height and width.
        out: Receives the JPEGs end to end. It has room for all the stored forms.

    Returns:
        The n + 1 positions that bound them.

    Raises:
        ValueError: A stored form is not as `encode` makes it, or a box is outside its image.
    """
    bounds = np.zeros(len(boxes) + 1, np.int64)
    for index in range(len(boxes)):
        size = _splice_one(images[index], boxes[index], out[bounds[index] :])
        bounds[index + 1] = bounds[index] + size
    return bounds


@helper
def _splice_one(image: np.ndarray, box: np.ndarray, out: np.ndarray) -> int:
    address, stored_size, image_height, image_width, tile_height = image
    stored = carray(pointer(address), stored_size)  # type: ignore[call-arg]
    table = 2 * (_count_tiles(image_height, image_width, tile_height) + 1)
    if not 0 < table < stored_size:
        raise ValueError("The tile table is longer than the stored image.")
    lengths, jpeg = stored[:table].view(np.uint16), stored[table:]
    starts = np.cumsum(lengths.astype(np.int64))
    if starts[-1] != len(jpeg) or lengths.min() < MARKER_BYTES or lengths[0] < SHORTEST_HEADER:
        raise ValueError("The tile table does not fit the stored image.")
    size_at = _segment(jpeg[: starts[0]], START_OF_FRAME)[0] + 5
    if size_at + 4 > starts[0]:
        raise ValueError("The stored image has no frame header.")
    top, left, height, width = box
    if not (0 <= top < top + height <= image_height and 0 <= left < left + width <= image_width):
        raise ValueError("The box is not inside the image.")
    across = -(-image_width // TILE_WIDTH)
    first_row, end_row = top // tile_height, -(-(top + height) // tile_height)
    first, end = left // TILE_WIDTH, -(-(left + width) // TILE_WIDTH)
    for row in range(first_row, end_row):
        for offset in range(starts[row * across + first], starts[row * across + end], CACHE_LINE):
            prefetch(address + table + offset)
    size = starts[0]
    copy_run(out, 0, jpeg, 0, size)
    out[size_at], out[size_at + 1] = divmod((end_row - first_row) * tile_height, 256)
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
