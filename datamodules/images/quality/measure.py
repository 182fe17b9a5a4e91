"""The one look at an image, while it is decoded for the cache: its scores, sketch and hash."""

import numpy as np
from numpy import float32, uint8, uint16, uint32, uint64

from augment.kernels.jit import helper, kernel
from datamodules.images.quality import scores, sketching
from datamodules.images.quality.layout import (
    BLANK,
    BLUE_AT,
    BLURRY,
    BOX_AT,
    COLOUR_SIDE,
    DARK,
    NOISY,
    OVEREXPOSED,
    RED_AT,
)

JUDGED_SIDE = 448  # A JPEG is judged at the smallest fraction whose short side is this long.
VIEW_SIDE = 128  # Blur is judged on a copy whose short side is at most this.
LEAST_HASHED_SPREAD = 2.0
_ROWS_AT_ONCE = 256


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
    found[BLURRY] = scores.blur(view) * scale
    found[NOISY] = scores.noise(pixels)
    samples = _samples(pixels, 0, height, 0, width)
    found[OVEREXPOSED], found[DARK] = scores.exposure(samples)

    top, bottom, left, right = box = sketching.content_box(view)
    if (bottom - top) * (right - left) < view.size:
        samples = _samples(pixels, top * factor, bottom * factor, left * factor, right * factor)
    sketch = sketching.draw(view, box, samples)
    colourful = max(scores.spread(sketch[RED_AT:BLUE_AT]), scores.spread(sketch[BLUE_AT:BOX_AT]))
    found[BLANK] = 1 / (1 + max(scores.spread(view.ravel()), colourful))
    if scores.spread(sketch[:RED_AT]) >= LEAST_HASHED_SPREAD:
        sketching.write_hash(sketch, image_hash)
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
