"""Scores of one image's faults. Each reads a small part of it, or a small copy."""

# Numba widens numbers as it needs to.
# mypy: disable-error-code="assignment, operator"

import numpy as np
from numpy import float32, int32, uint64

from augment.kernels.jit import helper

LEAST_BLURRED_SIDE = 20  # Below this, a soft edge is the whole picture.
PATCHES, PATCH_HEIGHT, PATCH_WIDTH = 7, 6, 16
COLOUR_FRINGE = 24
LIT, BRIGHT, DULL, WHITE, CLIPPED, BURNT = 64, 160, 220, 240, 250, 254


@helper
def blur(view: np.ndarray) -> float:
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
def noise(pixels: np.ndarray) -> float:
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
def exposure(samples: np.ndarray) -> tuple[float, float]:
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


@helper
def spread(values: np.ndarray) -> float:
    """The standard deviation of flat uint8 values."""
    total = squares = 0
    for at in range(uint64(len(values))):
        value = np.int64(values[at])
        total += value
        squares += value * value
    return np.sqrt(max(squares / len(values) - (total / len(values)) ** 2, 0.0))
