"""Makes the sketch and the hash by which near-duplicates are found. See `layout`."""

# Numba widens a sum as it needs to.
# mypy: disable-error-code="assignment"

import numpy as np
from numpy import float32, int32, uint8, uint64

from augment.kernels.jit import helper
from datamodules.images.quality.layout import (
    BOX_AT,
    COLOUR_SIDE,
    FILLED_AT,
    HASH_BYTES,
    HASH_NORM,
    RED_AT,
    SIDE,
    SKETCH_BYTES,
)

PLAIN_CORNERS, PLAIN_BACKGROUND = 6, 16  # By how many levels they may vary.
_FREQUENCIES = 7
_COSINES = np.cos(np.outer(np.arange(_FREQUENCIES), np.arange(SIDE) + 0.5) * np.pi / SIDE)
_COSINES = _COSINES.astype(float32)
# Pairs of frequencies, down and across. With each pair, its transpose must be among them.
HASHED_FREQUENCIES = np.array(
    sorted(np.ndindex(_FREQUENCIES, _FREQUENCIES), key=lambda pair: np.hypot(*pair))
)[1 : HASH_BYTES + 1]
# Photos are mostly their lowest frequencies, which would make all hashes alike.
_WEIGHTS = np.hypot(*HASHED_FREQUENCIES.T) ** 0.5


@helper
def content_box(view: np.ndarray) -> tuple[int, int, int, int]:
    """Top, bottom, left and right of all that differs from a plain background, if there is one.

    Else a small thing on white would be a few pixels of its sketch, and look like any other.
    """
    height, width = view.shape
    a, b, c, d = int32(view[0, 0]), int32(view[0, -1]), int32(view[-1, 0]), int32(view[-1, -1])
    if max(a, b, c, d) - min(a, b, c, d) > PLAIN_CORNERS:
        return 0, height, 0, width
    background = (a + b + c + d) // 4
    top, bottom, left, right = height, 0, width, 0
    for y in range(height):
        row, first, end = view[y], 0, width
        while first < end and abs(row[first] - background) <= PLAIN_BACKGROUND:
            first += 1
        while first < end and abs(row[end - 1] - background) <= PLAIN_BACKGROUND:
            end -= 1
        if first < end:
            top, bottom, left, right = min(top, y), y + 1, min(left, first), max(right, end)
    if not bottom:
        return 0, height, 0, width
    if min(bottom - top, right - left) < SIDE // 2:
        return top, bottom, left, right
    # The outermost pixels are part background, by a share that differs from copy to copy.
    return top + (top > 0), bottom - (bottom < height), left + (left > 0), right - (right < width)


@helper
def draw(view: np.ndarray, box: tuple[int, int, int, int], samples: np.ndarray) -> np.ndarray:
    """The sketch of a box of the grey view, with the colour of that box's samples."""
    top, bottom, left, right = box
    sketch = np.empty(SKETCH_BYTES, uint8)
    grey = _squeeze(_squeeze(view, top, bottom, left, right), 0, right - left, 0, SIDE).ravel()
    for at in range(SIDE**2):
        sketch[at] = uint8(grey[at] + float32(0.5))
    _pool_colour(samples, sketch[RED_AT:])
    for edge in range(4):
        sketch[BOX_AT + edge] = 255 * box[edge] // view.shape[edge // 2]
    sketch[FILLED_AT], sketch[FILLED_AT + 1] = min(bottom - top, SIDE), min(right - left, SIDE)
    return sketch


@helper
def _pool_colour(samples: np.ndarray, colour: np.ndarray) -> None:
    """Half of red less green, then of blue less green, around 128."""
    cell = len(samples) // COLOUR_SIDE
    unit = 1 / (2 * cell**2)
    for at in range(COLOUR_SIDE**2):
        red = blue = 0
        for y in range(cell):
            row = samples[at // COLOUR_SIDE * cell + y, at % COLOUR_SIDE * cell :]
            for x in range(cell):
                red += int32(row[x, 0]) - int32(row[x, 1])
                blue += int32(row[x, 2]) - int32(row[x, 1])
        colour[at], colour[COLOUR_SIDE**2 + at] = int(red * unit + 128), int(blue * unit + 128)


@helper
def _squeeze(image: np.ndarray, top: int, bottom: int, left: int, right: int) -> np.ndarray:
    """Blends the rows of a box into `SIDE` with a triangle filter, and transposes the result."""
    height, width = bottom - top, right - left
    scale = height / SIDE
    reach = max(scale, 1.0)
    out, blend = np.empty((width, SIDE), float32), np.empty(width, float32)
    for y in range(SIDE):
        centre, total = (y + 0.5) * scale, float32(0)
        blend[:] = 0
        for row in range(max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), height)):
            weight, values = float32(reach - abs(row + 0.5 - centre)), image[top + row][left:]
            total += weight
            for x in range(uint64(width)):
                blend[x] += weight * float32(values[x])
        unit = float32(1) / total
        for x in range(uint64(width)):
            out[x, y] = blend[x] * unit
    return out


@helper
def write_hash(sketch: np.ndarray, image_hash: np.ndarray) -> None:
    waves = np.zeros((_FREQUENCIES, SIDE), float32)
    for frequency in range(_FREQUENCIES):
        for y in range(SIDE):
            for x in range(SIDE):
                waves[frequency, x] += _COSINES[frequency, y] * float32(sketch[y * SIDE + x])
    values, squares = np.zeros(HASH_BYTES), 1.0
    for at in range(HASH_BYTES):
        down, across, total = (
            waves[HASHED_FREQUENCIES[at, 0]],
            _COSINES[HASHED_FREQUENCIES[at, 1]],
            0.0,
        )
        for x in range(SIDE):
            total += down[x] * across[x]
        values[at] = total * _WEIGHTS[at]
        squares += values[at] ** 2
    for at in range(HASH_BYTES):
        image_hash[at] = np.rint(values[at] * HASH_NORM / np.sqrt(squares))
