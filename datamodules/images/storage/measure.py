"""Passes over an image's pixels while it is at hand."""

import numpy as np

from augment.kernels.jit import kernel

_LANES = 384  # A multiple of the channels, and of any vector width.
_BLOCKS_BEFORE_OVERFLOW = 65_536


def moments(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the mean square of each channel."""
    if pixels.dtype == np.uint8:
        return _byte_moments(pixels.reshape(-1), pixels.shape[2])
    # Neither call makes a float64 copy, which would be gigabytes for a large image.
    squares = np.einsum("yxc,yxc->c", pixels, pixels, dtype=np.float64)
    return pixels.mean((0, 1), np.float64), squares / pixels[..., 0].size


@kernel
def _byte_moments(values: np.ndarray, channels: int) -> tuple[np.ndarray, np.ndarray]:
    mean, mean_square = np.zeros(channels), np.zeros(channels)
    stride = _LANES * _BLOCKS_BEFORE_OVERFLOW
    for first in range(0, len(values), stride):
        sums, squares = np.zeros(_LANES, np.uint32), np.zeros(_LANES, np.uint32)
        for start in range(first, min(first + stride, len(values)), _LANES):
            block = values[start : start + _LANES]
            for lane in range(len(block)):
                value = np.uint32(block[lane])
                sums[lane] += value
                squares[lane] += value * value
        for lane in range(_LANES):
            mean[lane % channels] += sums[lane]
            mean_square[lane % channels] += squares[lane]
    count = len(values) // channels
    return mean / count, mean_square / count


@kernel
def is_grey(values: np.ndarray) -> bool:
    """Whether the three channels of flattened pixels are equal everywhere."""
    for at in range(0, len(values), 3):
        if values[at] != values[at + 1] or values[at] != values[at + 2]:
            return False
    return True
