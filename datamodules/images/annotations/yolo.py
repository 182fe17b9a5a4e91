"""YOLO: a text file for each image, and perhaps a `data.yaml` with the classes and splits."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from datamodules.errors import DataError
from datamodules.images.annotations.collector import (
    BrokenAnnotation,
    Collector,
    NamedImage,
    to_numbers,
)
from datamodules.images.annotations.text_files import read_lines, read_shared_text, read_text
from datamodules.sources.ledger import Ledger
from datamodules.sources.splits import split_named

_LARGEST_CLASS_NUMBER = 100_000
_LARGEST_COORDINATE = 1.5  # Tools let a box overhang the image a little.


@dataclass
class Description:
    """What `data.yaml` or `classes.txt` says.

    Attributes:
        places: For each split, the folders of its images, or text files that list them.
        keypoint_shape: The number of keypoints, and whether each has 2 or 3 numbers.
    """

    names: dict[int, str] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)
    keypoint_shape: tuple[int, int] | None = None
    flip_order: list[int] | None = None


def read_description(path: str, ledger: Ledger) -> Description:
    if not path.lower().endswith((".yaml", ".yml")):
        return Description(dict(enumerate(read_lines(path))))
    try:
        # Every value stays text, so that a class called "no" or "007" keeps its name.
        fields = ledger.open(yaml.load(read_shared_text(path), yaml.BaseLoader))
        description = _describe(fields, os.path.dirname(path))
    except DataError:
        raise
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{path} does not describe a YOLO set ({cause}). Mend it.") from None
    ledger.close(fields, "key", os.path.basename(path))
    return description


def _describe(fields: dict[str, Any], folder: str) -> Description:
    names, count = fields.pop("names", []), int(fields.pop("nc", 0) or 0)
    if isinstance(names, str) or count > _LARGEST_CLASS_NUMBER:
        raise ValueError("names must list the classes")
    if names and count and count != len(names):
        raise ValueError(f"nc is {count}, but there are {len(names)} names")
    numbered = names.items() if isinstance(names, dict) else enumerate(names or range(count))
    found = Description(dict(sorted((int(number), str(name)) for number, name in numbered)))
    base = fields.pop("path", "")
    for key in [key for key in fields if split_named(key)]:
        given = fields.pop(key)
        entries = [given] if isinstance(given, str) else given
        places = [_locate(entry, folder, base) for entry in entries if entry]
        found.places.setdefault(str(split_named(key)), []).extend(filter(None, places))
    if shape := fields.pop("kpt_shape", None):
        keypoints, numbers = map(int, shape)
        if numbers not in (2, 3):
            raise ValueError("kpt_shape must end in 2 or 3")
        found.keypoint_shape = keypoints, numbers
        found.flip_order = [int(place) for place in fields.pop("flip_idx", ())] or None
    return found


def _locate(entry: str, folder: str, base: str) -> str | None:
    """Such paths were often written on another machine, so their start may have to go."""
    parts = [part for part in entry.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    tails = [os.path.join(folder, *parts[start:]) for start in range(len(parts))]
    # Without its split's name, "test/images" would become the "images" of all splits.
    named = [at for at, part in enumerate(parts) if split_named(part)]
    tails = tails[: named[-1] + 1] if named else tails
    for place in (*tails[:1], os.path.join(folder, base, entry), *tails[1:]):
        if os.path.exists(place):
            return os.path.abspath(place)
    return None


def read_yolo(paths: Sequence[str], description: Description, found: Collector) -> None:
    """Adds the label files, which are the first of the annotation files."""
    found.box_formats, found.is_relative, found.omits_empty_images = ("cxcywh",), True, True
    for number, path in enumerate(paths):
        image = found.add_image(NamedImage((os.path.basename(path)[: -len(".txt")],), number))
        lines: list[str] = []
        with found.reading(image, 1):
            lines = read_text(path).splitlines()
        for place, line in enumerate(lines, 1):
            if cells := line.split():
                with found.reading(image, place):
                    _add_object(to_numbers(cells), image, place, description, found)
    names = description.names
    if not names:
        names = {n: str(n) for n in range(max(map(int, found.labels), default=-1) + 1)}
    for number, name in names.items():
        found.class_ids.setdefault(name, number)
    if description.keypoint_shape and found.options.keypoints:
        found.keypoint_names = [str(n) for n in range(description.keypoint_shape[0])]
        found.flip_order = description.flip_order


def _add_object(
    numbers: list[float], image: int, place: int, description: Description, found: Collector
) -> None:
    label, *values = numbers
    if not (label.is_integer() and 0 <= label <= _LARGEST_CLASS_NUMBER):
        raise BrokenAnnotation(f"it starts with {label:g}, which is no class number")
    if description.names and int(label) not in description.names:
        raise BrokenAnnotation(f"class {label:g} is not among the {len(description.names)} named")
    shape, keypoints = b"", None
    if description.keypoint_shape:
        values, keypoints = values[:4], _keypoints(values[4:], *description.keypoint_shape)
    elif len(values) == 5:
        found.ledger.close(["the sixth number"], "column", "the label files")
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise BrokenAnnotation(f"{len(values)} numbers are neither a box nor a polygon")
    if not all(abs(value) <= _LARGEST_COORDINATE for value in values):
        raise BrokenAnnotation("its coordinates must run from 0 to 1")
    if len(values) > 4:
        shape = json.dumps([values]).encode() if found.options.shapes else b""
        xs, ys = values[0::2], values[1::2]
        left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
        values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    name = description.names.get(int(label), str(int(label)))
    found.add_object(image, place, name, values, shape=shape, keypoints=keypoints)


def _keypoints(values: list[float], count: int, numbers: int) -> list[float]:
    if len(values) != count * numbers:
        raise BrokenAnnotation(f"kpt_shape asks for {count * numbers} numbers after the box")
    if numbers == 3:
        return values
    points = zip(values[0::2], values[1::2], strict=True)
    return [value for x, y in points for value in (x, y, 2 if x > 0 or y > 0 else 0)]
