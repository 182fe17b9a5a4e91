"""Crops, resizes and flips encoded masks, a whole batch in one call without the GIL.

Each output pixel takes the mask's pixel under its centre, as torch's "nearest-exact" does. So it
stays aligned with the image, whose filter has the same centres.
"""

# Numba calls an intrinsic without its first argument, and its integers are all one type.
# mypy: disable-error-code="call-arg, arg-type"

import numpy as np
from numba import carray
from numpy import uint64

from augment.kernels.jit import helper, kernel
from datamodules.images.crops.resample import pointer


@helper
def _under_centre(position: int, start: int, size: int, out_size: int, side: int, own: int) -> int:
    """The mask's row or column. The image has `side` of them, and the mask has `own`."""
    return (2 * start * out_size + (2 * position + 1) * size) * own // (2 * out_size * side)


@kernel
def paint(
    masks: np.ndarray, labels: np.ndarray, crops: np.ndarray, places: np.ndarray, out: np.ndarray
) -> None:
    """Paints crop `i` of mask `i` into the box `places[i]` of `out[i]`.

    Args:
        masks: For each, its address, bytes, height and width, and where its `labels` begin.
        labels: What to paint for each distinct value of each mask.
        crops: The image's height and width; the top, left, height and width in it; and the flip.
        places: Top, left, height and width.
        out: (masks, height, width).
    """
    for n in range(len(masks)):
        address, size, mask_height, mask_width, first_label = masks[n]
        image_height, image_width, top, left, height, width, flip = crops[n]
        out_top, out_left, out_height, out_width = places[n]
        encoded = carray(pointer(address), size).view(np.int32)
        runs = encoded[mask_height + 1 :]

        # How many output columns come from the left of each of the mask's columns.
        columns_before = np.zeros(mask_width + 1, np.int64)
        for x in range(out_width):
            column = _under_centre(x, left, width, out_width, image_width, mask_width)
            columns_before[column + 1] += 1
        columns_before = np.cumsum(columns_before)

        for y in range(out_height):
            row = _under_centre(y, top, height, out_height, image_height, mask_height)
            line = out[n, out_top + y]
            done = 0
            for run in range(encoded[row], encoded[row + 1]):
                reach = columns_before[runs[2 * run]]
                label = labels[first_label + runs[2 * run + 1]]
                start = out_left + (out_width - reach if flip else done)
                for x in range(uint64(start), uint64(start + reach - done)):
                    line[x] = label
                done = reach


@kernel
def widen(labels: np.ndarray, void: int, ignore_index: int, out: np.ndarray) -> None:
    for at in range(len(labels)):
        out[at] = ignore_index if labels[at] == void else labels[at]
