"""YOLO: a text file for each image, or Keras' one for all, and perhaps a `data.yaml`."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import yaml

from datamodules.common import limits
from datamodules.common.names import SPLITS, split_named
from datamodules.errors import DataError
from datamodules.images.annotations.objects import NamedImage, ObjectRows, to_numbers
from datamodules.images.annotations.shapes import BrokenAnnotation
from datamodules.images.samples.user_tables import read_lines
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger

YAML_SUFFIXES = (".yaml", ".yml")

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

    def class_name(self, label: float) -> str:
        if label in self.names:
            return self.names[int(label)]
        if self.names:
            raise BrokenAnnotation(f"class {label:g} is not among the {len(self.names)} named")
        if not (label.is_integer() and 0 <= label < limits.MAX_CLASSES):
            raise BrokenAnnotation(f"{label:g} is no class number below {limits.MAX_CLASSES:,}")
        return str(int(label))

    def declare(self, found: ObjectRows) -> None:
        """Without names, every number up to the largest is a class."""
        numbers = range(0 if self.names else max(map(int, found.labels), default=-1) + 1)
        for number, name in (self.names or {n: str(n) for n in numbers}).items():
            found.class_ids.setdefault(name, number)
        if self.keypoint_shape and found.options.keypoints:
            found.keypoint_names = [str(n) for n in range(self.keypoint_shape[0])]
            found.flip_order = self.flip_order


def read_description(file: File, ledger: Ledger) -> Description:
    content = file.read(limit=limits.MAX_ANNOTATION_BYTES)
    try:
        text = content.decode("utf-8-sig")
        if file.suffix not in YAML_SUFFIXES:
            return _describe({"names": list(filter(None, map(str.strip, text.splitlines())))}, "")
        if len(content) > limits.MAX_YAML_BYTES:
            raise ValueError(f"it is larger than {limits.MAX_YAML_BYTES >> 10} KiB")
        # Every value stays text, so that a class called "no" or "007" keeps its name.
        fields = ledger.open(yaml.load(text, yaml.BaseLoader))
        description = _describe(fields, file.parent.path)
    except DataError:
        raise
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise DataError(f"{file} does not describe a YOLO set ({cause}). Fix it.") from None
    ledger.close(fields, "key", file.name)
    return description


def _describe(fields: dict[str, Any], folder: str) -> Description:
    given, count = fields.pop("names", []), int(fields.pop("nc", 0) or 0)
    if isinstance(given, str):
        raise ValueError("names must list the classes")
    if max(count, len(given)) > limits.MAX_CLASSES:
        raise ValueError(f"it has over {limits.MAX_CLASSES:,} classes")
    if given and count and count != len(given):
        raise ValueError(f"nc is {count}, but there are {len(given)} names")
    is_numbered = isinstance(given, dict)
    names = _texts(list(given.values()) if is_numbered else given, "names")
    names = names or list(map(str, range(count)))
    numbers = map(int, given) if is_numbered and given else range(len(names))
    found = Description(dict(sorted(zip(numbers, names, strict=True))))
    base = fields.pop("path", "")
    for split, keys in SPLITS.items():
        entries = {entry: None for key in keys for entry in _texts(fields.pop(key, []), key)}
        if places := [place for entry in entries if (place := _locate(entry, folder, base))]:
            found.places[split] = places
    if shape := fields.pop("kpt_shape", None):
        keypoints, per_point = map(int, shape)
        if per_point not in (2, 3) or not 0 < keypoints <= limits.MAX_KEYPOINTS:
            raise ValueError(f"kpt_shape must be up to {limits.MAX_KEYPOINTS:,}, and then 2 or 3")
        found.keypoint_shape = keypoints, per_point
        found.flip_order = [int(place) for place in fields.pop("flip_idx", ())] or None
    return found


def _texts(value: Any, key: str) -> list[str]:
    """Aliases can nest a billion values in a few lines, so nothing nested is ever expanded."""
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) and len(text) <= limits.MAX_NAME_LENGTH for text in texts):
        raise ValueError(f"{key} must be a flat list of names")
    return texts


def _locate(entry: str, folder: str, base: str) -> str | None:
    """Such paths were often written on another machine, so their start may have to go."""
    if not entry:
        return None
    parts = [part for part in entry.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    parts = parts[-limits.MAX_NESTING :]
    tails = [os.path.join(folder, *parts[start:]) for start in range(len(parts))]
    # Without its split's name, "test/images" would become the "images" of all splits.
    named = [at for at, part in enumerate(parts) if split_named(part)]
    tails = tails[: named[-1] + 1] if named else tails
    for place in (*tails[:1], os.path.join(folder, base, entry), *tails[1:]):
        if (file := File(place).absolute()).exists():
            return file.path
    return None


def read_yolo(description: Description, content: bytes, image: int, found: ObjectRows) -> None:
    """A line is a class and then a box, a polygon or, with `kpt_shape`, a box and its keypoints."""
    found.unit, found.box_format, found.omits_empty_images = "line", "relative_cxcywh", True
    lines = content.decode("utf-8-sig", "replace").splitlines()
    try:
        for place, cells in enumerate(map(str.split, lines), 1):
            if cells:
                _add_object(to_numbers(cells), image, place, description, found)
    except BrokenAnnotation as error:
        found.fail(image, f"line {place}: {error}")


def read_keras(description: Description, file: File, found: ObjectRows) -> None:
    """A line is an image and its objects, as in "a.jpg 10,20,110,220,3 5,5,40,40,0"."""
    found.unit = "entry"
    for place, words in enumerate(map(str.split, read_lines(file)), 1):
        boxes = []
        while len(words) > 1 and "," in words[-1] and words[-1][-1] in "0123456789,":
            boxes.append(words.pop())
        image = found.add_image(NamedImage(file.path, " ".join(words)))
        with found.reading(image, place):
            for box in reversed(boxes):
                *corners, label = to_numbers(box.split(","))
                found.add_object(image, place, description.class_name(label), corners)


def _add_object(
    numbers: list[float], image: int, place: int, description: Description, found: ObjectRows
) -> None:
    label, *values = numbers
    name, shape, keypoints = description.class_name(label), b"", []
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


def _keypoints(values: list[float], count: int, per_point: int) -> list[float]:
    if len(values) != count * per_point:
        raise BrokenAnnotation(f"kpt_shape asks for {count * per_point} numbers after the box")
    if per_point == 3:
        return values
    points = zip(values[0::2], values[1::2], strict=True)
    return [value for x, y in points for value in (x, y, 2 if x > 0 or y > 0 else 0)]


def refuse_undeclared_poses(contents: Iterable[bytes], where: str) -> None:
    """Without `kpt_shape`, poses would be read as polygons, and give wrong boxes."""
    rows: list[list[float]] = []
    for content in contents:
        with suppress(BrokenAnnotation):
            rows += filter(None, [to_numbers(line.split()[1:]) for line in content.splitlines()])
    if len(set(map(len, rows))) == 1 and (shape := _pose_shape(np.array(rows))):
        raise DataError(
            f"The lines of {where} look like boxes with keypoints. Add `kpt_shape: {shape}` to a "
            "data.yaml beside the folders. If they are polygons, pass instance_masks=True."
        )


def _pose_shape(rows: np.ndarray) -> list[int] | None:
    """Rows look like poses if their first four numbers make a box around the rest."""
    centres, sizes, rest = np.split(rows[:, None], [2, 4], axis=2)
    count = rest.shape[2]
    if count and count % 3 == 0 and np.isin(rest[..., 2::3], (0, 1, 2)).all():
        return [count // 3, 3]
    for per_point in (own for own in (2, 3) if count and count % own == 0):
        points = rest.reshape(len(rows), -1, per_point)[..., :2]
        offsets = np.where(points.any(2, keepdims=True), points - centres, 0)
        are_inside = (np.abs(offsets) <= 0.55 * sizes).all((1, 2))
        # A small polygon passes that test too, but it lies to one side of its first point.
        surround = ((offsets.min(1) < 0) & (offsets.max(1) > 0)).any(1)
        spread = (np.ptp(offsets, axis=1) >= 0.4 * sizes[:, 0]).any(1)
        if are_inside.mean() > 0.8 and (count == per_point or (surround & spread).mean() > 0.6):
            return [count // per_point, per_point]
    return None
