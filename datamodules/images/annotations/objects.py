"""The objects of every sample, as the readers left them in the table of samples."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules.cache import Spans
from datamodules.images.annotations import shapes
from datamodules.images.annotations.rows import CORNERS
from datamodules.images.samples.table import Samples
from datamodules.images.target import Unannotated
from datamodules.targets.classes import class_numbers, in_numeric_order

VOID_LABEL, VOID_NAME = -1, "__ignore__"  # That is labelme's name for a region without a class.

_IMAGE_COLUMNS = ["file", "id", "problem", "height", "width", "split"]
_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
_SIDE_WORD = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")


def holds_objects(samples: Samples) -> bool:
    return any("box_format" in own for own in samples.details)


def declared_classes(samples: Samples) -> dict[str, int | str]:
    """Each class with its id: those that the files declare, and then those that only occur."""
    ids: dict[str, int | str] = {}
    for name, number in (pair for own in samples.details for pair in own["class_ids"]):
        ids.setdefault(name, number)
    labels = {name for own in samples.details for name in own["labels"]}
    names = [name for name in (*ids, *in_numeric_order(labels - set(ids))) if name != VOID_NAME]
    return {name: ids.get(name, place) for place, name in enumerate(names)}


class Objects:
    """Objects are numbered through the samples. Those of sample `n` start at `starts[n]`.

    Attributes:
        labels: Each object's index in `classes`, or `VOID_LABEL`.
        boxes: Its left, top, right and bottom as given, so they may be faulty.
        areas: The area of its shape if the file gives it, else NaN.
        owners: Its sample.
        is_annotated: Marks the samples that an annotation names. It may give them no object.
        frames: The height and width that the annotation gives each sample, else zeros.
        problems: By sample, why its annotation cannot be used. Such a sample has no objects.
        usual: What the format means by leaving an image out.
        is_relative: Whether coordinates run from 0 to 1, and are not pixels.
        flip_order: For each keypoint, the one that takes its place in a mirror, if that is known.
    """

    def __init__(self, samples: Samples) -> None:
        rows, details, count = samples.rows, samples.details, len(samples)
        self.classes, self.unit = list(declared_classes(samples)), details[0]["unit"]
        self.is_relative = details[0]["box_format"].startswith("relative")
        omits_empty = all(own["omits_empty_images"] for own in details)
        self.usual: Unannotated = "background" if omits_empty else "drop"

        is_image, owners = np.asarray(rows["file"].is_valid()), samples.sample_of_row
        self._images = rows.select(_IMAGE_COLUMNS).filter(is_image).combine_chunks()
        self._entries, self.problems = self._choose_entries(owners[is_image], count)
        self.is_annotated = self._entries >= 0
        self.frames = np.zeros((count, 2), np.int32)
        sides = np.column_stack([self._images[side] for side in ("height", "width")])
        self.frames[self.is_annotated] = sides[self._entries[self.is_annotated]]

        usable = self._entries.copy()
        usable[list(self.problems)] = -1
        self._rows = np.flatnonzero(~is_image & (usable[owners] == np.cumsum(is_image) - 1))
        own = rows.drop_columns(_IMAGE_COLUMNS).take(self._rows)
        self.owners = owners[self._rows]
        self.starts = self.owners.searchsorted(np.arange(count + 1))
        labels = own["label"].combine_chunks()
        numbers = class_numbers(labels.dictionary.to_pylist(), self.classes)
        self.labels = numbers[np.asarray(labels.indices)]
        self.boxes = np.column_stack([own[corner] for corner in CORNERS])
        self.areas, self.is_crowd = np.asarray(own["area"]), np.asarray(own["is_crowd"])
        self._places = np.asarray(own["place"])
        self._blobs = samples.blobs() if details[0]["has_shapes"] else None

        names = max((own["keypoint_names"] for own in details), key=len)
        self._keypoints = (
            own["keypoints"].combine_chunks() if "keypoints" in own.schema.names else None
        )
        lengths = [] if self._keypoints is None else np.diff(self._keypoints.offsets) // 3
        self.num_keypoints = int(np.max(lengths, initial=len(names)))
        names = [*names, *map(str, range(len(names), self.num_keypoints))]
        self.flip_order = details[0]["flip_order"] or _mirrored_order(names)

    def _choose_entries(self, owners: np.ndarray, count: int) -> tuple[np.ndarray, dict[int, str]]:
        """Each sample's row in `_images`, or -1, and the problems.

        An image that is annotated for two splits is held out, with the objects of that split.
        """
        splits, entries = np.asarray(self._images["split"]), np.full(count, -1)
        order = np.lexsort((splits, owners))
        entries[owners[order]] = order
        problems, texts = {}, self._images["problem"]
        for entry in np.flatnonzero(texts.is_valid()).tolist():
            if entries[owners[entry]] == entry:
                problems[int(owners[entry])] = f"{self._images['file'][entry]}, {texts[entry]}"
        is_rival = (entries[owners] != np.arange(len(owners))) & (splits[entries[owners]] == splits)
        for entry in np.flatnonzero(is_rival).tolist():
            first, second = (self._images["file"][one] for one in (entry, entries[owners[entry]]))
            problems[int(owners[entry])] = (
                f"it is annotated in {first}, and again in {second}. Remove one, or name the "
                "annotations to use"
            )
        return entries, problems

    @property
    def has_shapes(self) -> bool:
        return self._blobs is not None and np.diff(self._blobs[1]).max(initial=0) > len("null")

    def draw(self, number: int, size: tuple[int, int]) -> np.ndarray | None:
        """An object's mask on an image of this height and width, or None if it has no shape."""
        return shapes.to_mask(self._shape(number), *size, self._scale(number, size))

    def check_shape(self, number: int, size: tuple[int, int]) -> None:
        """Raises the `BrokenAnnotation` that `draw` would."""
        shapes.parse(self._shape(number), max(size), self._scale(number, size))

    def shape_spans(self, numbers: np.ndarray) -> list[Spans]:
        """Where in the cache the shapes of these objects lie."""
        assert self._blobs is not None
        (content, starts), rows = self._blobs, self._rows[numbers]
        return content.spans(starts[rows], starts[rows + 1] - starts[rows])

    def keypoints(self, numbers: np.ndarray) -> np.ndarray:
        """(objects, keypoints, 3): x, y, and a visibility that is 0 where none was marked."""
        assert self._keypoints is not None
        padded = np.zeros((len(numbers), 3 * self.num_keypoints), np.float32)
        for row, number in zip(padded, numbers.tolist(), strict=True):
            values = np.asarray(self._keypoints[number].values)
            row[: len(values)] = values
        return padded.reshape(len(numbers), self.num_keypoints, 3)

    def file_of(self, sample: int) -> str:
        return str(self._cell("file", sample))

    def image_id(self, sample: int) -> int | str | None:
        """The id that a COCO file gives the image."""
        return json.loads(self._cell("id", sample) or "null")

    def where(self, number: int) -> str:
        """Names an object, as in "labels/a.txt, line 3"."""
        return f"{self.file_of(self.owners[number])}, {self.unit} {self._places[number]}"

    def _cell(self, column: str, sample: int) -> Any:
        entry = int(self._entries[sample])
        return self._images[column][entry].as_py() if entry >= 0 else None

    def _shape(self, number: int) -> bytes:
        assert self._blobs is not None
        (content, starts), row = self._blobs, self._rows[number]
        return content[int(starts[row]) : int(starts[row + 1])].tobytes()

    def _scale(self, number: int, size: tuple[int, int]) -> tuple[float, float]:
        height, width = (1, 1) if self.is_relative else self.frames[self.owners[number]].tolist()
        return (size[1] / width, size[0] / height) if height else (1, 1)


def _mirrored_order(names: Sequence[str]) -> list[int] | None:
    """For each keypoint, its partner: "right_eye" for "left_eye". None if no name has a side."""
    places = {name.lower(): place for place, name in enumerate(names)}
    partners = [_SIDE_WORD.sub(lambda side: _SIDES[side[0]], name.lower()) for name in names]
    order = [places.get(partner, place) for place, partner in enumerate(partners)]
    return None if order == list(range(len(names))) else order
