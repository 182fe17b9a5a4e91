"""Groups of near-duplicates. Hashes propose a few pairs for each image, and sketches decide.

Hashes are sorted by the signs of random projections, which brings alike ones close, and each is
compared with a fixed number of those that follow. So the work grows with the number of images,
however many are alike. A second search finds mirrored and quarter-turned copies: it first turns
all hashes by one rule, which makes those of such copies alike.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy import int32, uint64

from augment.kernels.jit import helper, kernel
from datamodules.images.quality.compare import similarity
from datamodules.images.quality.layout import HASH_BYTES, HASH_NORM
from datamodules.images.quality.sketches import (
    SYMMETRIES,
    turned_alike,
    turned_product,
    turned_sketch,
)

NEIGHBOURS, TURNED_NEIGHBOURS = 6, 2
LEAST_PRODUCT = int(0.5 * HASH_NORM**2)
LEAST_TURNED_PRODUCT = int(0.8 * HASH_NORM**2)  # Higher, since a pair has eight chances.
TURNED_SORTS, LEAST_TURNED_COMPARISONS = 8, 500_000
MOST_COMPARED_IN_FULL = 5000
SORTS, WINDOW = 24, 48
LONGEST_CHAIN = 12
MOST_PASSES = 12
_CHUNK = 1 << 14
_MOST_BYTES_IN_MEMORY = 1 << 22


def find_groups(
    hashes: np.ndarray, sketches: np.ndarray, threshold: float, folder: Path | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's group, as the number of one of its images, and its similarity to a copy.

    Args:
        hashes: int8 (images, HASH_BYTES). An image with only zeros stays alone.
        sketches: uint8 (images, SKETCH_BYTES).
        threshold: Copies are at least this similar.
        folder: Where a large search keeps its tables, in place of memory.
    """
    # Contiguous and writeable, so that the kernels compile only once.
    hashes = _table(hashes.shape, np.int8, hashes, folder)
    leaders, sizes = np.arange(len(hashes), dtype=int32), np.ones(len(hashes), int32)
    similarities = np.zeros(len(hashes), np.float32)
    rows = np.flatnonzero(hashes.any(1)).astype(int32)
    for _ in range(MOST_PASSES):
        most_misses, joins = 100_000 + len(rows) // 2, 0
        for propose, turned in ((likely_pairs, False), (likely_turned_pairs, True)):
            joins += _join(
                propose(hashes, rows, folder),
                turned,
                hashes,
                sketches,
                threshold,
                most_misses,
                leaders,
                sizes,
                similarities,
            )
        if not joins:
            break
        # An image with many copies saw only those, so the groups now look at each other.
        rows = rows[(leaders[rows] == rows) & (sizes[rows] > 1)]
    return leaders, similarities


def likely_pairs(hashes: np.ndarray, rows: np.ndarray, folder: Path | None = None) -> np.ndarray:
    """Each of `rows` with its nearest few among them. The nearest pairs come first."""
    nearest, products = _no_neighbours(len(hashes), LEAST_PRODUCT, folder)
    if len(rows) <= MOST_COMPARED_IN_FULL:
        _scan_in_chunks(hashes, rows, len(rows), nearest, products)
    else:
        rng = np.random.default_rng(0)
        for _ in range(SORTS):
            order = _random_order(hashes, rows, rng)
            _scan_in_chunks(hashes, order, WINDOW, nearest, products)
    return _best_first(nearest, products)


def likely_turned_pairs(
    hashes: np.ndarray, rows: np.ndarray, folder: Path | None = None
) -> np.ndarray:
    """As `likely_pairs`, but with no regard to how each image is mirrored or turned."""
    if len(rows) < 2:
        return np.empty((0, 2), int32)
    nearest, products = _no_neighbours(len(hashes), LEAST_TURNED_PRODUCT, folder)
    turned = _table(hashes.shape, np.int8, 0, folder)
    window = max(WINDOW, LEAST_TURNED_COMPARISONS // len(rows))
    rng = np.random.default_rng(0)
    for _ in range(TURNED_SORTS):  # Each has its own rule, since edited copies may fall apart.
        direction = rng.standard_normal(HASH_BYTES, np.float32)
        for chunk in _chunks(rows):
            turned[chunk] = turned_alike(hashes.take(chunk, 0), direction)
        order = _random_order(turned, rows, rng) if len(rows) > window else rows
        _scan_in_chunks(turned, order, window, nearest, products)
    nearest[:, TURNED_NEIGHBOURS:] = -1
    return _best_first(nearest, products)


def _table(shape: tuple[int, ...], dtype: type, content: Any, folder: Path | None) -> np.ndarray:
    """A working array. A large one lies in a file without a name, so the kernel can page it out."""
    table: np.ndarray = np.zeros(shape, dtype)
    if folder is not None and table.nbytes > _MOST_BYTES_IN_MEMORY:
        with tempfile.TemporaryFile(dir=folder) as file:
            table.tofile(file)  # A full disk is then an error, and not a crash in a kernel.
            table = np.asarray(np.memmap(file, dtype, "r+", shape=shape))
    table[:] = content
    return table


def _no_neighbours(count: int, product: int, folder: Path | None) -> tuple[np.ndarray, np.ndarray]:
    shape = count, NEIGHBOURS
    return _table(shape, int32, -1, folder), _table(shape, int32, product, folder)


def _chunks(rows: np.ndarray, overlap: int = 0) -> Iterator[np.ndarray]:
    return (rows[at : at + _CHUNK + overlap] for at in range(0, len(rows), _CHUNK))


def _scan_in_chunks(
    hashes: np.ndarray, order: np.ndarray, window: int, nearest: np.ndarray, products: np.ndarray
) -> None:
    for rows in _chunks(order, overlap=window):
        _scan(hashes.take(rows, 0), rows, window, nearest, products)


@kernel
def _best_first(nearest: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Each pair once. A counting sort, since any other needs several times the pairs' memory."""
    better = np.zeros(HASH_BYTES * 128**2 + 1, np.int64)  # Pairs with a higher product than this.
    for one in range(len(nearest)):
        for place in range(NEIGHBOURS):
            other = nearest[one, place]
            if 0 <= other < one and _holds(nearest[other], one):
                nearest[one, place] = -1
            elif other >= 0:
                better[products[one, place] - 1] += 1
    for product in range(len(better) - 2, -1, -1):
        better[product] += better[product + 1]
    pairs = np.empty((better[0], 2), int32)
    for one in range(len(nearest)):
        for place in range(NEIGHBOURS):
            other, product = nearest[one, place], products[one, place]
            if other >= 0:
                at = better[product]
                pairs[at, 0], pairs[at, 1] = min(one, other), max(one, other)
                better[product] += 1
    return pairs


@helper
def _holds(rows: np.ndarray, row: int) -> bool:
    found = False
    for own in rows:
        found |= own == row
    return found


def _random_order(hashes: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    directions = rng.standard_normal((HASH_BYTES, 32), np.float32)
    # Splitting at the median keeps the halves even when all images have much in common.
    middles = np.median(hashes[rows[rng.integers(len(rows), size=1000)]] @ directions, 0)
    keys = rows.astype(uint64)
    for chunk, own_keys in zip(_chunks(rows), _chunks(keys), strict=True):
        signs = np.packbits(hashes.take(chunk, 0).astype(np.float32) @ directions > middles)
        own_keys |= signs.view(">u4").astype(uint64) << uint64(32)
    keys.sort()
    return keys.astype(int32)  # The lower half of a key is its row.


@kernel
def _scan(
    hashes: np.ndarray, rows: np.ndarray, window: int, nearest: np.ndarray, products: np.ndarray
) -> None:
    """Compares each hash with the next `window`. `hashes[i]` is that of the row `rows[i]`."""
    floors = np.empty(len(rows), int32)
    for at in range(len(rows)):
        floors[at] = products[rows[at], -1]
    for one in range(len(rows)):
        for other in range(one + 1, min(one + 1 + window, len(rows))):
            a, b, product = hashes[uint64(one)], hashes[uint64(other)], int32(0)
            for at in range(uint64(len(a))):
                product = int32(product + int32(a[at]) * int32(b[at]))
            if product > floors[one]:
                floors[one] = _insert(nearest[rows[one]], products[rows[one]], rows[other], product)
            if product > floors[other]:
                row = rows[other]
                floors[other] = _insert(nearest[row], products[row], rows[one], product)


@helper
def _insert(nearest: np.ndarray, products: np.ndarray, row: int, product: int) -> int:
    """Keeps both lists in falling order of product, and returns the last."""
    for place in range(NEIGHBOURS):
        if nearest[place] == row:
            break
        if product > products[place]:
            for later in range(NEIGHBOURS - 1, place, -1):
                nearest[later], products[later] = nearest[later - 1], products[later - 1]
            nearest[place], products[place] = row, product
            break
    return products[-1]


@kernel
def _join(
    pairs: np.ndarray,
    turned: bool,
    hashes: np.ndarray,
    sketches: np.ndarray,
    threshold: float,
    most_misses: int,
    leaders: np.ndarray,
    sizes: np.ndarray,
    similarities: np.ndarray,
) -> int:
    """Joins the groups of the pairs that are copies, and counts the joins.

    Large groups join only if their leaders are copies. Else the frames of a video, each like the
    next, would all become one group.
    """
    joins = misses = 0
    for at in range(len(pairs)):
        one, other = pairs[at, 0], pairs[at, 1]
        first, second = _leader(leaders, one), _leader(leaders, other)
        if first == second:
            continue
        if sizes[first] + sizes[second] > LONGEST_CHAIN:
            one, other = first, second
        score = _best_similarity(hashes, sketches, one, other, turned)
        if score >= threshold and score > 0:
            if sizes[first] < sizes[second]:
                first, second = second, first
            leaders[second] = first
            sizes[first] += sizes[second]
            similarities[one] = max(similarities[one], score)
            similarities[other] = max(similarities[other], score)
            joins += 1
        elif (misses := misses + 1) > most_misses:  # The pairs that are left are ever less alike.
            break
    for row in range(len(leaders)):
        leaders[row] = _leader(leaders, row)
    return joins


@helper
def _best_similarity(
    hashes: np.ndarray, sketches: np.ndarray, one: int, other: int, turned: bool
) -> float:
    """That of the images as they are or, if `turned`, in the symmetries that their hashes allow."""
    best = 0.0
    for turn in range(SYMMETRIES if turned else 1):
        if turned:
            product = turned_product(hashes[one], hashes[other], turn)
            if product < LEAST_TURNED_PRODUCT:
                continue
        best = max(best, similarity(sketches[one], turned_sketch(sketches[other], turn)))
    return best


@helper
def _leader(leaders: np.ndarray, row: int) -> int:
    while leaders[row] != row:
        row = leaders[row]
    return row
