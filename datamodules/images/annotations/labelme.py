"""labelme: a JSON file of shapes for each image."""

import json
import os
from typing import Any

import numpy as np

from datamodules.common import limits
from datamodules.common.missing import cell_text
from datamodules.images.annotations.coco import top_level
from datamodules.images.annotations.objects import ObjectRows, to_numbers, to_shape
from datamodules.images.annotations.shapes import BrokenAnnotation

_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_READ_KEYS = ("shapes", "imageHeight", "imageWidth")


def read_labelme(content: bytes, image: int, found: ObjectRows) -> None:
    """Shapes that share a label and a `group_id` are one object."""
    found.unit, named = "shape", found.images[image]
    try:
        fields = top_level(content)  # The image itself may be in there, and stays text.
        texts = [bytes(fields.pop(key, b"null")) for key in _READ_KEYS]
        if sum(map(len, texts)) > limits.MAX_ANNOTATION_BYTES:
            raise ValueError(f"its shapes take over {limits.MAX_ANNOTATION_BYTES >> 20} MiB")
        given, height, width = map(json.loads, texts)
        shapes = list(map(found.ledger.open, given))
    except (ValueError, TypeError, RecursionError) as error:
        found.fail(image, f"line {getattr(error, 'lineno', 1)}: it is no labelme file ({error})")
        return
    named.shape, file = to_shape(height, width), os.path.basename(named.file)
    objects: dict[tuple[str, Any], tuple[int, list[np.ndarray]]] = {}
    for place, shape in enumerate(shapes, 1):
        kind, points = shape.pop("shape_type", None) or "polygon", shape.pop("points", None)
        label, group = cell_text(shape.pop("label", None)), cell_text(shape.pop("group_id", None))
        found.ledger.close(shape, "key", file)
        if kind in _WITHOUT_AREA:
            found.ledger.close([kind], "kind of shape", file)
            continue
        with found.reading(image, place):
            if not label:
                raise BrokenAnnotation("it has no label")
            outline = _outline(kind, points)
            objects.setdefault((label, group or place), (place, []))[1].append(outline)
    for (label, _), (place, outlines) in objects.items():
        corners = np.concatenate(outlines)
        polygons = json.dumps([outline.ravel().tolist() for outline in outlines]).encode()
        with found.reading(image, place):
            box = [*corners.min(0).tolist(), *corners.max(0).tolist()]
            found.add_object(image, place, label, box, shape=polygons)
    found.note_unused(fields, "key", file)


def _outline(kind: Any, given: Any) -> np.ndarray:
    pairs = [to_numbers(point) for point in given] if isinstance(given, list) else []
    if len(pairs) < 2 or any(len(pair) != 2 for pair in pairs):
        raise BrokenAnnotation("it needs points of x and y")
    points = np.array(pairs)
    if kind == "circle":
        outline = _CIRCLE * np.linalg.norm(points[1] - points[0])
        return points[0] + np.column_stack([outline.real, outline.imag])
    if kind == "rectangle" and len(points) == 2:
        return np.column_stack([points[[0, 1, 1, 0], 0], points[[0, 0, 1, 1], 1]])
    if kind not in ("polygon", "rectangle", "rotation"):
        raise BrokenAnnotation(f"shapes of the kind {kind!r:.40} cannot be read")
    return points
