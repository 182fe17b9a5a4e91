"""The one look at an image, while it is decoded for the cache: its scores, sketch and hash.

Each score reads a small part of the image, or a small copy of it.
"""

# Numba widens numbers as it needs to.
# mypy: disable-error-code="assignment, operator"

import numpy as np
from numpy import float32, int32, uint8, uint16, uint32, uint64

from augment.kernels.jit import helper, kernel
from datamodules.images.quality.layout import (
    BLANK,
    BLURRY,
    COLOUR_SIDE,
    DARK,
    NOISY,
    OVEREXPOSED,
    RED_AT,
)
from datamodules.images.quality.sketches import colour_spread, content_box, draw, spread, write_hash

JUDGED_SIDE = 448  # A JPEG is judged at the smallest fraction whose short side is this long.
VIEW_SIDE = 128  # Blur is judged on a copy whose short side is at most this.
LEAST_HASHED_SPREAD = 2.0
_ROWS_AT_ONCE = 256
LEAST_BLURRED_SIDE = 20  # Below this, a soft edge is the whole picture.
PATCHES, PATCH_HEIGHT, PATCH_WIDTH = 7, 6, 16
COLOUR_FRINGE = 24
LIT, BRIGHT, DULL, WHITE, CLIPPED, BURNT = 64, 160, 220, 240, 250, 254


def measure_quality(pixels: np.ndarray, measures: np.void) -> np.ndarray:
    """Fills in `measures` for contiguous (height, width, 1 or 3) pixels; returns their sketch."""
    if pixels.dtype != uint8:  # Deep images are measurements, which have no right exposure.
        sketch = measure_quality(_stretched(pixels), measures)
        measures["scores"][[OVEREXPOSED, DARK]] = 0
        return sketch
    frozen = pixels.view()
    frozen.flags.writeable = False  # Else Numba compiles once for each kind.
    return _measure(frozen, measures["scores"], measures["hash"])


def _stretched(pixels: np.ndarray) -> np.ndarray:
    """A deep image's own range as 0 to 255."""
    low, high = float(pixels.min()), float(pixels.max())
    stretched = np.empty(pixels.shape, uint8)
    with np.errstate(over="ignore", invalid="ignore"):  # A gap may be marked as -3e38.
        gain = float32(255 / (high - low or 1))
        for top in range(0, len(pixels), _ROWS_AT_ONCE):
            rows = slice(top, top + _ROWS_AT_ONCE)
            stretched[rows] = (pixels[rows] - float32(low)) * gain
    return stretched


@kernel
def _measure(pixels: np.ndarray, found: np.ndarray, image_hash: np.ndarray) -> np.ndarray:
    height, width, _ = pixels.shape
    factor = -(-min(height, width) // VIEW_SIDE)
    view = _grey_view(pixels, factor)
    side = min(height, width) // factor
    # Views differ in size, but small images are not judged as if they had been enlarged.
    scale = (VIEW_SIDE / max(side, 0.7 * VIEW_SIDE)) ** 0.5 if side >= VIEW_SIDE // 2 else 1.0
    found[BLURRY] = _blur(view) * scale
    found[NOISY] = _noise(pixels)
    samples = _samples(pixels, 0, height, 0, width)
    found[OVEREXPOSED], found[DARK] = _exposure(samples)

    top, bottom, left, right = box = content_box(view)
    if (bottom - top) * (right - left) < view.size:
        samples = _samples(pixels, top * factor, bottom * factor, left * factor, right * factor)
    sketch = draw(view, box, samples)
    found[BLANK] = 1 / (1 + max(spread(view.ravel()), colour_spread(sketch)))
    if spread(sketch[:RED_AT]) >= LEAST_HASHED_SPREAD:
        write_hash(sketch, image_hash)
    return sketch


@helper
def _grey_view(pixels: np.ndarray, factor: int) -> np.ndarray:
    """The brightness of each square of `factor` pixels a side. Rows are summed first, in bulk."""
    channels = pixels.shape[2]
    view = np.empty((pixels.shape[0] // factor, pixels.shape[1] // factor), uint8)
    width = view.shape[1] * factor
    sums, line = np.empty(width * channels, uint16), np.empty(width + factor, uint32)
    squares, unit = np.empty(width, uint32), float32(1 / (256 * factor**2))
    for y in range(len(view)):
        sums[:] = 0
        for row in range(y * factor, (y + 1) * factor):
            values = pixels[row].reshape(-1)
            for at in range(uint64(len(sums))):
                sums[at] += values[at]
        if channels == 3:
            for x in range(width):
                line[x] = 77 * sums[3 * x] + 150 * sums[3 * x + 1] + 29 * sums[3 * x + 2]
        else:
            for x in range(width):
                line[x] = 256 * sums[x]
        squares[:] = 0
        for shift in range(factor):  # Summing at every position vectorises; only some are kept.
            shifted = line[shift:]
            for at in range(uint64(width)):
                squares[at] += shifted[at]
        target = view[y]
        for at in range(uint64(len(target))):
            target[at] = uint8(float32(squares[at * uint64(factor)]) * unit + float32(0.5))
    return view


@helper
def _samples(pixels: np.ndarray, top: int, bottom: int, left: int, right: int) -> np.ndarray:
    """An even grid of the pixels in a box, as RGB."""
    height, width, channels = bottom - top, right - left, pixels.shape[2]
    side = COLOUR_SIDE * (3 if min(height, width) > 2 * COLOUR_SIDE else 2)
    samples, step = np.empty((side, side, 3), uint8), uint64(channels // 3)
    columns = np.empty(side, uint64)
    for x in range(side):
        columns[x] = (left + (2 * x + 1) * width // (2 * side)) * channels
    for y in range(side):
        row, target = pixels[top + (2 * y + 1) * height // (2 * side)].reshape(-1), samples[y]
        for x in range(side):
            at = columns[x]
            target[x, 0], target[x, 1], target[x, 2] = (
                row[at],
                row[at + step],
                row[at + step + step],
            )
    return samples


@helper
def _blur(view: np.ndarray) -> float:
    """The width of the sharpest edges, in the direction in which they are widest.

    That is slope over curvature. Fourth powers let the strongest edges decide, so a sharp subject
    before a soft background is sharp, and contrast cancels out.
    """
    height, width = view.shape
    if min(height, width) < LEAST_BLURRED_SIDE:
        return 0.0
    flat, worst = view.reshape(-1), 0.0
    slopes, bends = np.empty(width - 2, float32), np.empty(width - 2, float32)
    for step in (1, width, width - 1, width + 1):
        slopes[:], bends[:] = 0, 0
        for y in range(1, height - 1):
            at = y * width + 1
            before, here, after = flat[at - step :], flat[at:], flat[at + step :]
            for x in range(uint64(width - 2)):
                a, b, c = float32(before[x]), float32(here[x]), float32(after[x])
                slope, bend = (a - c) * (a - c), (a + c - b - b) * (a + c - b - b)
                slopes[x] += slope * slope
                bends[x] += bend * bend
        # The added constant makes a direction without any edge count as sharp.
        ratio = (slopes.sum() / (bends.sum() + height * width)) ** 0.25
        worst = max(worst, ratio * (1.0 if step in (1, width) else 1.2))
    return worst


@helper
def _noise(pixels: np.ndarray) -> float:
    """The grain of the calmest patches, in levels. Texture rarely covers them all."""
    height, width, channels = pixels.shape
    if height < PATCH_HEIGHT + 2 or width < PATCH_WIDTH + 2:
        return 0.0
    rows, columns = min(PATCHES, height // PATCH_HEIGHT), min(PATCHES, width // PATCH_WIDTH)
    green, calmest = pixels.reshape(-1)[channels // 2 :], np.full(rows * columns // 10 + 1, np.inf)
    patch = np.empty((PATCH_HEIGHT + 2, PATCH_WIDTH + 2), float32)
    for number in range(rows * columns):
        top = (2 * (number // columns) + 1) * (height - PATCH_HEIGHT - 2) // (2 * rows)
        left = (2 * (number % columns) + 1) * (width - PATCH_WIDTH - 2) // (2 * columns)
        for y in range(PATCH_HEIGHT + 2):
            line = green[((top + y) * width + left) * channels :]
            for x in range(PATCH_WIDTH + 2):
                patch[y, x] = line[uint64(x * channels)]
        grain = _grain(patch)
        for place in range(len(calmest)):
            calmest[place], grain = min(calmest[place], grain), max(calmest[place], grain)
    return calmest[-1]


@helper
def _grain(patch: np.ndarray) -> float:
    """Both estimates are the variance of white noise. In texture, the coarse one is larger."""
    fine = coarse = float32(0)
    for y in range(PATCH_HEIGHT):
        above, here, below = patch[y], patch[y + 1], patch[y + 2]
        for x in range(PATCH_WIDTH):
            left = above[x] + below[x] - here[x] - here[x]
            middle = above[x + 1] + below[x + 1] - here[x + 1] - here[x + 1]
            right = above[x + 2] + below[x + 2] - here[x + 2] - here[x + 2]
            bend = left + right - middle - middle
            across, down = here[x + 2] - here[x], below[x + 1] - above[x + 1]
            fine += bend * bend
            coarse += across * across + down * down
    count = PATCH_HEIGHT * PATCH_WIDTH
    fine_variance, coarse_variance = fine / (36 * count), coarse / (4 * count)
    return fine_variance**1.5 / max(fine_variance, coarse_variance, 1e-6)


@helper
def _exposure(samples: np.ndarray) -> tuple[float, float]:
    """How overexposed and how dark a grid of RGB samples is, both from 0 to 1.

    Overexposed is the share of lit pixels that are clipped or, if that is higher, how far the
    shadows are lifted in a picture that reaches white.
    Dark is how far the highlights stay below white.
    """
    side = len(samples)
    shadows, highlights = np.zeros(256, int32), np.zeros(256, int32)
    bright = clipped = coloured = clipped_colour = white_border = 0
    for y in range(side):
        for x in range(side):
            red, green, blue = samples[y, x, 0], samples[y, x, 1], samples[y, x, 2]
            least, most = min(red, green, blue), max(red, green, blue)
            # Vivid colours have a dark channel, and JPEG leaves a slightly darker one at edges.
            shadows[min((77 * red + 150 * green + 29 * blue) >> 8, least + COLOUR_FRINGE)] += 1
            highlights[most] += 1
            bright += green >= BRIGHT
            clipped += green >= CLIPPED
            coloured += (least < WHITE) & (most >= LIT)
            clipped_colour += (least < WHITE) & (most >= CLIPPED)
            white_border += (least >= WHITE) & (min(x, y, side - 1 - x, side - 1 - y) == 0)
    count = side * side
    # White skies clip green, and vivid colours clip some channel. Overexposure does both.
    share = clipped_colour / (coloured + count / 25)
    has_backdrop = white_border > 0.9 * 4 * (side - 1)
    share = (share + (0 if has_backdrop else clipped / (bright + count / 100))) / 2
    deepest = _level_at(shadows, count // 200)
    brightest = _level_at(highlights, count - count // 100 - 1)
    # A dull picture has no deep shadows either, but it stays well below white.
    whiteness = min(max((brightest - DULL) / (WHITE - DULL), 0.0), 1.0)
    # If the highlights are not burnt out, the shadows must be paler still.
    washed_out = (0.85 if brightest >= BURNT else 0.68) * whiteness * deepest / 255
    return max(share, washed_out), 1 - brightest / 255


@helper
def _level_at(histogram: np.ndarray, rank: int) -> int:
    level = 0
    while rank >= histogram[level]:
        rank -= histogram[level]
        level += 1
    return level
