"""The eight ways to mirror and quarter-turn a picture, applied to its sketch and its hash.

A symmetry is a number of three bits. The picture is first transposed, and then mirrored.
"""

import numpy as np

from augment.kernels.jit import helper
from datamodules.images.quality.layout import BLUE_AT, BOX_AT, COLOUR_SIDE, FILLED_AT, RED_AT, SIDE
from datamodules.images.quality.sketching import HASHED_FREQUENCIES

SYMMETRIES = 8
LEFT_RIGHT, TOP_BOTTOM, TRANSPOSED = 1, 2, 4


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
