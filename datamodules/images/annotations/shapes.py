"""Polygons and run lengths, as COCO writes them, turned into masks by pycocotools."""

import warnings
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from datamodules.common.extras import import_extra
from datamodules.images.annotations.collector import BrokenAnnotation

# pycocotools walks along every edge, so a stray corner far outside would take it gigabytes.
_FARTHEST_CORNER_IN_SIDES = 4
_MOST_PIXELS = 1 << 30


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
        shape: What `Annotations.shape` gives.
        height: That of the mask. Run lengths of another size are resized to it.
        width: That of the mask.
        scale: What a polygon's x and y are multiplied by, to make them pixels of the mask.

    Raises:
        BrokenAnnotation: The shape is malformed.
    """
    parsed = parse(shape)
    if parsed is None:
        return None
    tools = pycocotools("mask")
    if isinstance(parsed, _RunLengths):
        mask = _decode(_compressed(parsed))
        if mask.shape == (height, width):
            return mask
        return np.array(Image.fromarray(mask).resize((width, height), Image.Resampling.NEAREST))
    polygons = [(corners * scale).ravel() for corners in parsed]
    _refuse_far_corners(polygons, max(height, width))
    return _decode(
        tools.merge(tools.frPyObjects([own.tolist() for own in polygons], height, width))
    )


def check(shape: bytes, longest_side: float) -> None:
    """Raises what `to_mask` would, without drawing."""
    parsed = parse(shape)
    if isinstance(parsed, _RunLengths):
        _compressed(parsed)
    elif parsed:
        _refuse_far_corners(parsed, longest_side)


def _refuse_far_corners(polygons: list[np.ndarray], longest_side: float) -> None:
    if max(np.abs(own).max() for own in polygons) > _FARTHEST_CORNER_IN_SIDES * longest_side:
        raise BrokenAnnotation("a corner of its polygon lies far outside the image")


def bounding_box(shape: bytes) -> list[float]:
    """Left, top, width and height, for an object that has a shape but no box."""
    parsed = parse(shape)
    if parsed is None:
        raise BrokenAnnotation("it has neither a bbox nor a segmentation")
    if isinstance(parsed, _RunLengths):
        return pycocotools("mask").toBbox(_compressed(parsed)).tolist()
    corners = np.concatenate(parsed)
    return [*corners.min(0).tolist(), *np.ptp(corners, axis=0).tolist()]


def parse(shape: bytes) -> list[np.ndarray] | _RunLengths | None:
    """Polygons as arrays of (corners, 2), or run lengths. None if there is nothing to draw."""
    try:
        parsed = msgspec.json.decode(shape or b"null", type=_Shape, strict=False)
    except ValueError:
        raise BrokenAnnotation("its segmentation is neither polygons nor run lengths") from None
    if not isinstance(parsed, list):
        return parsed
    is_flat = all(isinstance(part, float) for part in parsed)
    polygons = [np.array(part, np.float64, ndmin=1) for part in ([parsed] if is_flat else parsed)]
    if any(len(own) % 2 or not np.isfinite(own).all() for own in polygons):
        raise BrokenAnnotation("its polygon is not made of pairs of x and y")
    return [own.reshape(-1, 2) for own in polygons if len(own) >= 6] or None


def _compressed(runs: _RunLengths) -> dict[str, Any]:
    """The form that pycocotools works on. It leaves pixels unset if the runs fall short."""
    tools, (height, width) = pycocotools("mask"), runs.size
    if min(height, width) <= 0 or height * width > _MOST_PIXELS:
        raise BrokenAnnotation(f"its run lengths are for an image of {width} x {height}")
    counts = _expand(runs.counts) if isinstance(runs.counts, str) else runs.counts
    if sum(counts) != height * width or min(counts) < 0:
        raise BrokenAnnotation(f"its run lengths do not add up to {width} x {height} pixels")
    return tools.frPyObjects({"size": [height, width], "counts": counts}, height, width)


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


def _decode(compressed: dict[str, Any]) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # From its use of NumPy.
        return pycocotools("mask").decode(compressed)
