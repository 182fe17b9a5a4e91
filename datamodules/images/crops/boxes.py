"""Which part of each image is shown, and where in the output. A box is a row of top, left,
height and width, as int64 unless a function says otherwise."""

import numpy as np

from datamodules.loading.source import MergedDraws

ASPECT_JITTER = 4 / 3
ATTEMPTS = 10


def random_boxes(
    shapes: np.ndarray,
    size: tuple[int, int],
    scale: tuple[float, float],
    rng: np.random.Generator | MergedDraws,
) -> np.ndarray:
    """Draws as torchvision's `RandomResizedCrop` does: the first of ten attempts that fits.

    Args:
        shapes: Each image's height and width.
        size: The output's height and width, around whose aspect ratio the boxes vary.
        scale: The least and the greatest share of an image's area.
        rng: The source of all draws.
    """
    count, aspect = len(shapes), size[1] / size[0]
    areas = shapes.prod(1)[:, None] * rng.uniform(*scale, (count, ATTEMPTS))
    ratios = aspect * ASPECT_JITTER ** rng.uniform(-1, 1, (count, ATTEMPTS))
    attempts = np.sqrt(np.stack((areas / ratios, areas * ratios), 2)).round().astype(np.int64)
    fits = ((attempts > 0) & (attempts <= shapes[:, None])).all(2)
    sides = attempts[np.arange(count), fits.argmax(1)]
    corners = (rng.random((count, 2)) * (shapes - sides + 1)).astype(np.int64)
    boxes = np.hstack((corners, sides))
    if (missed := ~fits.any(1)).any():
        own = shapes[missed, 1] / shapes[missed, 0]
        nearest = own.clip(aspect / ASPECT_JITTER, aspect * ASPECT_JITTER)
        boxes[missed] = centred_boxes(shapes[missed], nearest)
    return boxes


def centred_boxes(shapes: np.ndarray, aspect: float | np.ndarray) -> np.ndarray:
    """The largest box with `aspect` = width / height in the middle of each shape."""
    wanted = np.stack((shapes[:, 1] / aspect, shapes[:, 0] * aspect), 1).round()
    sides = wanted.astype(np.int64).clip(1, shapes)
    return np.hstack(((shapes - sides) // 2, sides))


def zoomed_boxes(
    shapes: np.ndarray, resized: np.ndarray, frames: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of images that are resized and centred on frames: what shows, as floats, and where."""
    shown = np.minimum(resized, frames)
    boxes = np.hstack((((resized - shown) / 2).round(), shown)) * np.tile(shapes / resized, 2)
    return boxes, np.hstack(((frames - shown) // 2, shown)).astype(np.int64)


def whole_boxes(shapes: np.ndarray) -> np.ndarray:
    """All of each shape."""
    return np.hstack((np.zeros_like(shapes), shapes))
