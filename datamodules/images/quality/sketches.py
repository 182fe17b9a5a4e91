"""Makes the sketch and the hash by which near-duplicates are found, and turns them. See `layout`.

A symmetry is one of the eight ways to mirror and quarter-turn a picture, as a number of three
bits. The picture is first transposed, and then mirrored.
"""

# Numba widens a sum as it needs to.
# mypy: disable-error-code="assignment"

import numpy as np
from numpy import float32, int32, uint8, uint64

from augment.kernels.jit import helper
from datamodules.images.quality.layout import (
    BLUE_AT,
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
SYMMETRIES = 8
LEFT_RIGHT, TOP_BOTTOM, TRANSPOSED = 1, 2, 4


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


@helper
def spread(values: np.ndarray) -> float:
    """The standard deviation of flat uint8 values."""
    total = squares = 0
    for at in range(uint64(len(values))):
        value = np.int64(values[at])
        total += value
        squares += value * value
    return np.sqrt(max(squares / len(values) - (total / len(values)) ** 2, 0.0))


@helper
def colour_spread(sketch: np.ndarray) -> float:
    return max(spread(sketch[RED_AT:BLUE_AT]), spread(sketch[BLUE_AT:BOX_AT]))


def _hash_tables() -> tuple[np.ndarray, np.ndarray]:
    """Transposing swaps the two frequencies of a wave, and mirroring negates the odd waves."""
    waves = HASHED_FREQUENCIES.tolist()
    sources = np.empty((SYMMETRIES, len(waves)), np.uint64)
    signs = np.ones((SYMMETRIES, len(waves)), np.int8)
    for symmetry in range(SYMMETRIES):
        for at, (down, across) in enumerate(waves):
            sources[symmetry, at] = waves.index([across, down]) if symmetry & TRANSPOSED else at
            if symmetry & LEFT_RIGHT and across % 2:
                signs[symmetry, at] *= -1
            if symmetry & TOP_BOTTOM and down % 2:
                signs[symmetry, at] *= -1
    return sources, signs


_SOURCES, _SIGNS = _hash_tables()


def turned_alike(hashes: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Each hash turned as far towards `direction` as it goes, which makes turned copies equal."""
    directions = np.empty((len(direction), SYMMETRIES), np.float32)
    for symmetry in range(SYMMETRIES):
        directions[_SOURCES[symmetry], symmetry] = direction * _SIGNS[symmetry]
    best = (hashes.astype(np.float32) @ directions).argmax(1)
    turned = np.empty_like(hashes)
    for symmetry in range(SYMMETRIES):
        rows = np.flatnonzero(best == symmetry)
        turned[rows] = hashes[rows][:, _SOURCES[symmetry]] * _SIGNS[symmetry]
    return turned


@helper
def turned_product(one: np.ndarray, other: np.ndarray, symmetry: int) -> int:
    """The product of the hash `one` with the turned hash `other`."""
    product = 0
    for at in range(len(one)):
        product += one[at] * other[_SOURCES[symmetry, at]] * _SIGNS[symmetry, at]
    return product


@helper
def turned_sketch(sketch: np.ndarray, symmetry: int) -> np.ndarray:
    turned = sketch.copy()
    if not symmetry:
        return turned
    for start, side in ((0, SIDE), (RED_AT, COLOUR_SIDE), (BLUE_AT, COLOUR_SIDE)):
        for y in range(side):
            for x in range(side):
                row = side - 1 - y if symmetry & TOP_BOTTOM else y
                column = side - 1 - x if symmetry & LEFT_RIGHT else x
                if symmetry & TRANSPOSED:
                    row, column = column, row
                turned[start + y * side + x] = sketch[start + row * side + column]
    for axis, mirror in ((0, TOP_BOTTOM), (1, LEFT_RIGHT)):
        source = 1 - axis if symmetry & TRANSPOSED else axis
        first, end = sketch[BOX_AT + 2 * source], sketch[BOX_AT + 2 * source + 1]
        turned[BOX_AT + 2 * axis] = 255 - end if symmetry & mirror else first
        turned[BOX_AT + 2 * axis + 1] = 255 - first if symmetry & mirror else end
        turned[FILLED_AT + axis] = sketch[FILLED_AT + source]
    return turned
