"""The compiled loop behind `SmallImages`."""

import numpy as np
from numba import uint64

from augment.kernels.jit import kernel
from augment.kernels.memory import copy_run, prefetch


@kernel
def gather_jittered(
    images: np.ndarray, draws: np.ndarray, down: np.ndarray, across: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` as `Jitter.draw` and `Jitter.padded_axis` describe.

    Indices are unsigned, since Numba's handling of negative ones keeps loops from vectorising.
    """
    count, height, width, _ = out.shape
    padding = (len(across) - width) // 2
    line, size = width * 3, height * width * 3
    source, target = images.reshape(-1), out.reshape(-1)
    # Room on both sides lets whole lines be copied, wherever the shift puts them.
    margin = padding * 3
    staged = np.zeros(size + 2 * margin, np.uint8)
    one, two, three = uint64(1), uint64(2), uint64(3)
    for i in range(count):
        image, top, left = uint64(draws[0, i] * size), draws[1, i], draws[2, i]
        if draws[3, i]:
            # Reversing every pixel mirrors the image and turns it upside down.
            left = 2 * padding - left
            last = uint64(margin + size - 3)
            for pixel in range(uint64(height * width)):
                at = pixel * three
                staged[last - at] = source[image + at]
                staged[last - at + one] = source[image + at + one]
                staged[last - at + two] = source[image + at + two]
        else:
            copy_run(staged, margin, source, draws[0, i] * size, size)
        # The columns that fall in the padding.
        first, stop = (0, padding - left) if left < padding else (width + padding - left, width)
        upcoming = np.int64(source.ctypes.data) + draws[0, min(i + 2, count - 1)] * size
        for y in range(height):
            prefetch(upcoming + y * line)
            prefetch(upcoming + y * line + line // 2)
            to, shown = uint64(i * size + y * line), down[top + y]
            if shown < 0:
                for byte in range(uint64(line)):
                    target[to + byte] = 0
                continue
            begin = margin + (height - 1 - shown if draws[3, i] else shown) * line
            copy_run(target, i * size + y * line, staged, begin + (left - padding) * 3, line)
            for x in range(first, stop):
                column = across[left + x]
                at, pixel = to + uint64(x * 3), uint64(begin + column * 3)
                target[at] = staged[pixel] if column >= 0 else 0
                target[at + one] = staged[pixel + one] if column >= 0 else 0
                target[at + two] = staged[pixel + two] if column >= 0 else 0
