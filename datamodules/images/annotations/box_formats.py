"""Tells what the four numbers of a box mean, where the file does not say."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from datamodules.errors import DataError
from datamodules.images.annotations.options import BoxFormat
from datamodules.images.formats import Unreadable
from datamodules.images.listing.listing import Originals
from datamodules.images.storage.header import read_header
from datamodules.sources.ledger import Ledger

_IMAGES_TO_MEASURE = 300
_MOST_MISFITS = 0.02
_MANY_MISFITS = 0.1
_SLACK = 0.02  # Of the image's side.


def to_corners(boxes: np.ndarray, box_format: BoxFormat) -> np.ndarray:
    first, second = boxes[:, :2], boxes[:, 2:]
    if box_format == "xywh":
        return np.hstack([first, first + second])
    if box_format == "cxcywh":
        return np.hstack([first - second / 2, first + second / 2])
    return boxes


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
    misfits = _misfits_by_format(candidates, boxes, rows, originals)
    fitting = [name for name in candidates if misfits[name] <= _MOST_MISFITS]
    if len(fitting) != 1:
        raise DataError(
            f"The boxes in {where}, such as {boxes[0].tolist()}, could be "
            f"{' or '.join(map(repr, fitting or candidates))}. Pass box_format= to say which: "
            "'xyxy' for two corners, 'xywh' for the top left corner and the size, or 'cxcywh' for "
            "the centre and the size."
        )
    ledger.note_choice("the format of the boxes", repr(fitting[0]), "box_format=")
    return fitting[0]


def refuse_corners(
    boxes: np.ndarray, rows: np.ndarray, originals: Originals | None, where: str
) -> None:
    """Scripts often write two corners where the format asks for a corner and the size."""
    if not len(boxes) or (boxes[:, 2:] < boxes[:, :2]).any(1).mean() > _MOST_MISFITS:
        return
    misfits = _misfits_by_format(("xywh", "xyxy"), boxes, rows, originals)
    if misfits["xyxy"] <= _MOST_MISFITS and misfits["xywh"] > _MANY_MISFITS:
        raise DataError(
            f"The boxes in {where}, such as {boxes[0].tolist()}, should be a corner and the size, "
            f"but then {misfits['xywh']:.0%} of them reach outside their images. As two corners "
            "they fit. Pass box_format='xyxy' for that, or box_format='xywh' to have them clipped."
        )


def _misfits_by_format(
    formats: Sequence[BoxFormat], boxes: np.ndarray, rows: np.ndarray, originals: Originals | None
) -> dict[BoxFormat, float]:
    sides = np.ones((len(boxes), 2))
    if originals is not None:
        sides[:] = np.nan
        distinct = np.unique(rows)
        for row in distinct[:: len(distinct) // _IMAGES_TO_MEASURE + 1].tolist():
            with suppress(Unreadable):  # It is reported when the images are decoded.
                sides[rows == row] = read_header(originals.read(row)).shape[::-1]
    known = ~np.isnan(sides[:, 0])
    return {name: _misfits(to_corners(boxes[known], name), sides[known]) for name in formats}


def _misfits(corners: np.ndarray, sides: np.ndarray) -> float:
    starts, ends = corners[:, :2] / sides, corners[:, 2:] / sides
    is_wrong = (starts < -_SLACK) | (ends > 1 + _SLACK) | (ends < starts)
    return float(is_wrong.any(axis=1).mean()) if len(corners) else 0.0
