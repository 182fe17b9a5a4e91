"""Polygons and run lengths, as COCO writes them, turned into masks."""

import warnings
from typing import Any

import msgspec
import numpy as np

from datamodules.common import limits
from datamodules.common.extras import import_extra

# pycocotools walks along every edge, so a stray corner far outside would take it gigabytes.
_FARTHEST_CORNER_IN_SIDES = 4
_POLYGONS_AT_ONCE = 200  # Its time to merge grows with the square of their number.


class BrokenAnnotation(ValueError):
    """A fault that costs only one image."""


class _RunLengths(msgspec.Struct):
    size: tuple[int, int]
    counts: list[int] | str


_Shape = list[list[float] | float] | _RunLengths | None


def pycocotools(module: str) -> Any:
    """One of its modules, such as "mask"."""
    return import_extra(f"pycocotools.{module}", "Working with polygons, run lengths or mAP")


def to_mask(
    shape: bytes, height: int, width: int, scale: tuple[float, float] = (1, 1)
) -> np.ndarray | None:
    """An object's mask as uint8 zeros and ones, or None if it has no shape.

    Args:
        shape: Its `segmentation` as JSON text.
        height: That of the mask. Run lengths of another size are resized to it.
        width: That of the mask.
        scale: What a polygon's x and y are multiplied by, to make them pixels of the mask.

    Raises:
        BrokenAnnotation: The shape is malformed.
    """
    parsed = parse(shape, max(height, width), scale)
    if parsed is None:
        return None
    if isinstance(parsed, _RunLengths):
        return _from_runs(parsed, height, width)
    tools, step = pycocotools("mask"), _POLYGONS_AT_ONCE
    encoded = tools.frPyObjects([corners.ravel().tolist() for corners in parsed], height, width)
    merged = [tools.merge(encoded[at : at + step]) for at in range(0, len(encoded), step)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # From its use of NumPy.
        return tools.decode(tools.merge(merged))


def bounding_box(shape: bytes) -> list[float]:
    """Left, top, width and height, for an object that has a shape but no box."""
    parsed = parse(shape)
    if parsed is None:
        raise BrokenAnnotation("it has neither a bbox nor a segmentation")
    if isinstance(parsed, _RunLengths):
        tools = pycocotools("mask")
        return tools.toBbox(tools.frPyObjects(msgspec.to_builtins(parsed), *parsed.size)).tolist()
    corners = np.concatenate(parsed)
    return [*corners.min(0).tolist(), *np.ptp(corners, axis=0).tolist()]


def parse(
    shape: bytes, longest_side: float = np.inf, scale: tuple[float, float] = (1, 1)
) -> list[np.ndarray] | _RunLengths | None:
    """Scaled polygons as arrays of (corners, 2), or run lengths. None if there is nothing to draw.

    It raises whatever `to_mask` would.
    """
    try:
        parsed = msgspec.json.decode(shape or b"null", type=_Shape, strict=False)
    except ValueError:
        raise BrokenAnnotation("its segmentation is neither polygons nor run lengths") from None
    if not isinstance(parsed, list):
        return parsed and _checked_runs(parsed)
    parts = [parsed] if all(isinstance(part, float) for part in parsed) else parsed
    if sum(len(part) for part in parts if isinstance(part, list)) > 2 * limits.MAX_POLYGON_CORNERS:
        raise BrokenAnnotation(f"its polygon has over {limits.MAX_POLYGON_CORNERS:,} corners")
    flat = [np.array(part, np.float64, ndmin=1) for part in parts if part != []]
    if any(len(own) % 2 or not np.isfinite(own).all() for own in flat):
        raise BrokenAnnotation("its polygon is not made of pairs of x and y")
    polygons = [own.reshape(-1, 2) * scale for own in flat if len(own) >= 6]
    if not polygons:
        return None
    corners = np.concatenate(polygons)
    if np.abs(corners).max() > _FARTHEST_CORNER_IN_SIDES * longest_side:
        raise BrokenAnnotation("a corner of its polygon lies far outside the image")
    if np.abs(np.diff(corners, axis=0)).sum() > limits.MAX_OUTLINE_PIXELS:
        raise BrokenAnnotation(f"its outline is over {limits.MAX_OUTLINE_PIXELS:,} pixels long")
    return polygons


def _checked_runs(runs: _RunLengths) -> _RunLengths:
    height, width = runs.size
    if min(height, width) <= 0 or height * width > limits.MAX_MASK_PIXELS:
        raise BrokenAnnotation(f"its run lengths are for an image of {width} x {height}")
    counts = _expand(runs.counts) if isinstance(runs.counts, str) else runs.counts
    if sum(counts) != height * width or min(counts) < 0:
        raise BrokenAnnotation(f"its run lengths do not add up to {width} x {height} pixels")
    return _RunLengths(runs.size, counts)


def _from_runs(runs: _RunLengths, height: int, width: int) -> np.ndarray:
    """Runs go down the columns. The work depends on the mask's size, not on the declared one."""
    values = (np.arange(len(runs.counts)) % 2).astype(np.uint8)
    if runs.size == (height, width):
        return values.repeat(runs.counts).reshape(width, height).T  # type: ignore[arg-type]
    rows, columns = (
        ((np.arange(side) + 0.5) * declared / side).astype(np.int64)
        for side, declared in zip((height, width), runs.size, strict=True)
    )
    pixels = columns[:, None] * runs.size[0] + rows
    return values[np.cumsum(runs.counts).searchsorted(pixels, "right")].T


def _expand(text: str) -> list[int]:
    """The runs in COCO's compressed text, which pycocotools reads without checking its bounds.

    A character holds five bits and a flag for more. From the fourth on, a number is the
    difference from the run before last.
    """
    counts: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - 48
        value |= (code & 31) << shift
        shift += 5
        if not 0 <= code < 64 or shift > 40:
            raise BrokenAnnotation("its run lengths are not in COCO's compressed form")
        if not code & 32:
            if code & 16:
                value -= 1 << shift
            counts.append(value + counts[-2] if len(counts) > 2 else value)
            value = shift = 0
    return counts
