"""Tells what the four numbers of a box mean, where the file does not say."""

import io
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from datamodules.errors import DataError
from datamodules.images.annotations.options import BoxFormat
from datamodules.images.listing.listing import Originals
from datamodules.images.storage.decoders.orientation import UPRIGHT, orientation_in, swaps_sides
from datamodules.sources.ledger import Ledger

_IMAGES_TO_MEASURE = 300
_MOST_MISFITS = 0.02
_SLACK = 0.02  # Of the image's side.


def to_corners(boxes: np.ndarray, box_format: BoxFormat) -> np.ndarray:
    first, second = boxes[:, :2], boxes[:, 2:]
    if box_format == "xywh":
        return np.hstack([first, first + second])
    if box_format == "cxcywh":
        return np.hstack([first - second / 2, first + second / 2])
    return boxes


def stored_shape(originals: Originals, row: int) -> tuple[tuple[int, int], int]:
    """An image's height and width before it is turned upright, and its EXIF orientation."""
    from PIL import Image

    formats = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")
    # A damaged file can raise nearly anything. It is reported when the images are decoded.
    with suppress(Exception), Image.open(io.BytesIO(originals.read(row)), formats=formats) as image:
        orientation = orientation_in(image.info.get("exif"), image.info.get("xmp"))
        return (image.height, image.width), orientation
    return (0, 0), UPRIGHT


def choose_format(
    candidates: Sequence[BoxFormat],
    boxes: np.ndarray,
    rows: np.ndarray,
    originals: Originals | None,
    ledger: Ledger,
    where: str,
) -> BoxFormat:
    """The only format in which the boxes have an area and lie inside their images.

    Args:
        candidates: The formats that the file allows.
        boxes: As they were read.
        rows: The image of each box.
        originals: The images, or None if the boxes run from 0 to 1.
        ledger: Gets the choice.
        where: Names the file in an error.
    """
    if len(candidates) == 1 or not len(boxes):
        return candidates[0]
    sides = np.ones((len(boxes), 2))
    if originals is not None:
        sides[:] = np.nan
        distinct = np.unique(rows)
        for row in distinct[:: len(distinct) // _IMAGES_TO_MEASURE + 1].tolist():
            (height, width), orientation = stored_shape(originals, row)
            if height:
                sides[rows == row] = (
                    (height, width) if swaps_sides(orientation) else (width, height)
                )
    is_measured = ~np.isnan(sides[:, 0])
    misfits = {
        name: _misfits(to_corners(boxes[is_measured], name), sides[is_measured])
        for name in candidates
    }
    fitting = [name for name in candidates if misfits[name] <= _MOST_MISFITS]
    if len(fitting) != 1:
        raise DataError(
            f"The boxes in {where}, such as {boxes[0].tolist()}, could be "
            f"{' or '.join(map(repr, fitting or candidates))}. Pass box_format= to say which: "
            "'xyxy' for two corners, 'xywh' for the top left corner and the size, or 'cxcywh' for "
            "the centre and the size."
        )
    ledger.guess("the format of the boxes", repr(fitting[0]), "box_format=")
    return fitting[0]


def _misfits(corners: np.ndarray, sides: np.ndarray) -> float:
    starts, ends = corners[:, :2] / sides, corners[:, 2:] / sides
    is_wrong = (starts < -_SLACK) | (ends > 1 + _SLACK) | (ends < starts)
    return float(is_wrong.any(axis=1).mean()) if len(corners) else 0.0
