"""labelme: a JSON file of shapes for each image."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules.common.missing import cell_text
from datamodules.images.annotations.collector import (
    BrokenAnnotation,
    Collector,
    NamedImage,
    to_numbers,
    to_shape,
)
from datamodules.images.annotations.text_files import as_text, read_all

_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)
_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def read_labelme(paths: Sequence[str], found: Collector) -> None:
    """Adds the JSON files, which are the first of the annotation files."""
    found.place_word, found.is_relative = "shape", False
    for number, (path, read) in enumerate(zip(paths, read_all(paths), strict=True)):
        name = os.path.basename(path)
        image = found.add_image(NamedImage((name[: -len(".json")],), number))
        try:
            fields = found.ledger.open(json.loads(as_text(read())))
            shapes = [found.ledger.open(shape) for shape in fields.pop("shapes")]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            line = getattr(error, "lineno", 1)
            found.fail(image, f"line {line}: it is no labelme file ({error})")
            continue
        sides = fields.pop("imageHeight", None), fields.pop("imageWidth", None)
        found.images[image].shape = to_shape(*sides)
        found.images[image].names += (str(fields.pop("imagePath", name)),)
        for place, shape in enumerate(shapes, 1):
            with found.reading(image, place):
                _add_shape(shape, image, place, found)
            found.ledger.close(shape, "key", name)
        found.ledger.close(fields, "key", name)


def _add_shape(shape: dict[str, Any], image: int, place: int, found: Collector) -> None:
    kind, label = shape.pop("shape_type", None) or "polygon", cell_text(shape.pop("label", None))
    given = shape.pop("points", None)
    if kind in _WITHOUT_AREA:
        found.ledger.close([kind], "kind of shape", "the labelme files")
        return
    pairs = [to_numbers(point) for point in given] if isinstance(given, list) else []
    if not label or len(pairs) < 2 or any(len(pair) != 2 for pair in pairs):
        raise BrokenAnnotation("it needs a label, and points of x and y")
    points = np.array(pairs)
    if kind == "circle":
        outline = _CIRCLE * np.linalg.norm(points[1] - points[0])
        points = points[0] + np.column_stack([outline.real, outline.imag])
    elif kind == "rectangle" and len(points) == 2:
        points = np.column_stack([points[[0, 1, 1, 0], 0], points[[0, 0, 1, 1], 1]])
    elif kind not in ("polygon", "rectangle", "rotation"):
        raise BrokenAnnotation(f"shapes of the kind {kind!r} cannot be read")
    box = [*points.min(0).tolist(), *points.max(0).tolist()]
    found.add_object(image, place, label, box, shape=json.dumps([points.ravel().tolist()]).encode())
