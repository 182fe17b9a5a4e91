"""YOLO: a text file for each image, and perhaps a `data.yaml` with the classes and splits."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import yaml

from datamodules.common.names import split_named
from datamodules.errors import DataError
from datamodules.images.annotations.collector import (
    BrokenAnnotation,
    Collector,
    NamedImage,
    to_numbers,
)
from datamodules.images.annotations.text_files import (
    as_text,
    read_all,
    read_lines,
    read_shared_text,
)
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger

_LARGEST_CLASS_NUMBER = 100_000
_FILES_TO_SAMPLE = 100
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
        if (file := File(place).absolute()).exists():
            return file.path
    return None


def read_yolo(paths: Sequence[str], description: Description, found: Collector) -> None:
    """Adds the label files, which are the first of the annotation files."""
    found.box_formats, found.is_relative, found.omits_empty_images = ("cxcywh",), True, True
    if description.keypoint_shape is None and (shape := _find_keypoints(paths)):
        description = replace(description, keypoint_shape=shape)
        taken = f"{shape[0]} keypoints, and no polygon"
        found.ledger.note_choice("the numbers after each box", taken, "a data.yaml with kpt_shape")
    for number, (path, read) in enumerate(zip(paths, read_all(paths), strict=True)):
        image = found.add_image(NamedImage((os.path.basename(path)[: -len(".txt")],), number))
        lines: list[str] = []
        with found.reading(image, 1):
            lines = as_text(read()).splitlines()
        for place, line in enumerate(lines, 1):
            if cells := line.split():
                with found.reading(image, place):
                    _add_object(to_numbers(cells), image, place, description, found)
    declare_classes(description.names, found)
    if description.keypoint_shape and found.options.keypoints:
        found.keypoint_names = [str(n) for n in range(description.keypoint_shape[0])]
        found.flip_order = description.flip_order


def declare_classes(names: dict[int, str], found: Collector) -> None:
    """Without names, every number up to the largest is a class."""
    if not names:
        names = {n: str(n) for n in range(max(map(int, found.labels), default=-1) + 1)}
    for number, name in names.items():
        found.class_ids.setdefault(name, number)


def class_name(label: float, names: dict[int, str]) -> str:
    if not (label.is_integer() and 0 <= label <= _LARGEST_CLASS_NUMBER):
        raise BrokenAnnotation(f"{label:g} is no class number")
    if names and int(label) not in names:
        raise BrokenAnnotation(f"class {label:g} is not among the {len(names)} named")
    return names.get(int(label), str(int(label)))


def _find_keypoints(paths: Sequence[str]) -> tuple[int, int] | None:
    """Rows of one length are poses if their first four numbers make a box around the rest."""
    rows = []
    for read in read_all(paths[:: len(paths) // _FILES_TO_SAMPLE + 1]):
        with suppress(BrokenAnnotation):
            rows += [to_numbers(line.split()[1:]) for line in as_text(read()).splitlines()]
    rows = [row for row in rows if row]
    if len(set(map(len, rows))) != 1 or len(rows[0]) < 6:
        return None
    centres, sizes, rest = np.split(np.array(rows)[:, None], [2, 4], axis=2)
    if rest.shape[2] % 3 == 0 and np.isin(rest[..., 2::3], (0, 1, 2)).all():
        return rest.shape[2] // 3, 3
    for numbers in (2, 3):
        if rest.shape[2] % numbers == 0:
            points = rest.reshape(len(rows), -1, numbers)[..., :2]
            offsets = np.where(points.any(2, keepdims=True), points - centres, 0)
            are_inside = (np.abs(offsets) <= 0.55 * sizes).all((1, 2))
            # A small polygon passes that test too, but it lies to one side of its first point.
            surround = ((offsets.min(1) < 0) & (offsets.max(1) > 0)).any(1)
            spread = (np.ptp(offsets, axis=1) >= 0.4 * sizes[:, 0]).any(1)
            is_single = points.shape[1] == 1
            if are_inside.mean() > 0.8 and (is_single or (surround & spread).mean() > 0.6):
                return points.shape[1], numbers
    return None


def _add_object(
    numbers: list[float], image: int, place: int, description: Description, found: Collector
) -> None:
    label, *values = numbers
    name = class_name(label, description.names)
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
    found.add_object(image, place, name, values, shape=shape, keypoints=keypoints)


def _keypoints(values: list[float], count: int, numbers: int) -> list[float]:
    if len(values) != count * numbers:
        raise BrokenAnnotation(f"kpt_shape asks for {count * numbers} numbers after the box")
    if numbers == 3:
        return values
    points = zip(values[0::2], values[1::2], strict=True)
    return [value for x, y in points for value in (x, y, 2 if x > 0 or y > 0 else 0)]
