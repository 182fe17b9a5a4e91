"""Objects in the table of samples, which has a row for each image with the list of its objects.

A reader fills `ObjectRows`, and `Objects` reads the rows back.
"""

import json
import math
import re
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from datamodules.cache import Spans
from datamodules.common import limits
from datamodules.images.annotations import shapes
from datamodules.images.annotations.shapes import BrokenAnnotation
from datamodules.images.samples.listing import Annotations
from datamodules.images.samples.reading import Selected
from datamodules.images.samples.table import BLOB, Samples
from datamodules.images.target import Unannotated
from datamodules.preparing.split_columns import SPLITS
from datamodules.readers.cells import whole
from datamodules.sources.ledger import Ledger
from datamodules.targets.classes import class_numbers, in_numeric_order

BoxFormat = Literal["xyxy", "xywh", "cxcywh", "relative_xyxy", "relative_xywh", "relative_cxcywh"]
CORNERS = ("xmin", "ymin", "xmax", "ymax")
VOID_LABEL, VOID_NAME = -1, "__ignore__"  # That is labelme's name for a region without a class.

_NUMBERS_OF_AN_OBJECT = 10
_LARGEST_NUMBER = 1e9
_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
_SIDE_WORD = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")


@dataclass(frozen=True)
class ObjectOptions:
    """The arguments of `DetectionDataModule` that say what to read. `shapes` is for masks."""

    shapes: bool = False
    keypoints: bool = False
    box_format: BoxFormat | None = None
    label_column: str | None = None


@dataclass(frozen=True)
class Document(Annotations):
    """Annotations in a format of its own, whose reader has already selected the target."""

    selected: Selected = field(kw_only=True)


@dataclass(slots=True)
class NamedImage:
    """An image as an annotation file describes it. Its sides are zero if it gives none."""

    file: str
    name: str = ""
    shape: tuple[int, int] = (0, 0)
    id: int | str | None = None
    problem: str | None = None


class ObjectRows:
    """Gathers the images and objects of some files of one format.

    Attributes:
        unit: What an object's place in its file is called, such as "line".
        box_format: What the four numbers of a box mean, unless the user says.
        doubt: "standard" if a standard gives that format, but scripts often break it, and "open"
            if it is only the usual one.
        class_ids: The classes that the files declare, in their order, with their numbers.
        labels: The classes that objects have, in the order in which they came.
        omits_empty_images: Whether the format may leave out an image that has no objects.
    """

    def __init__(self, options: ObjectOptions, ledger: Ledger) -> None:
        self.options, self.ledger = options, ledger
        self.images: list[NamedImage] = []
        self.unit, self.box_format, self.doubt = "row", "xyxy", ""
        self.class_ids: dict[str, int | str] = {}
        self.labels: dict[str, int] = {}
        self.omits_empty_images = False
        self.keypoint_names: list[str] = []
        self.flip_order: list[int] | None = None
        self._image_numbers: dict[int, int] = {}  # For a table, by the index in the listing.
        self._first_rows: list[int] = []
        self._numbers = array("d")
        self._shapes: list[Any] = []
        self._keypoints: list[bytes] = []

    def add_image(self, image: NamedImage) -> int:
        self.images.append(image)
        return len(self.images) - 1

    def image_in_row(self, table: Annotations, row: int, shape: tuple[int, int] = (0, 0)) -> int:
        """The number of the image that a table's row names. Its first row adds it."""
        assert table.images is not None
        if (image := int(table.images[row])) not in self._image_numbers:
            self._image_numbers[image] = self.add_image(NamedImage(table.name, shape=shape))
            self._first_rows.append(row)
        return self._image_numbers[image]

    def add_object(
        self,
        image: int,
        place: int,
        label: str,
        box: Sequence[float],
        is_crowd: bool = False,
        area: float = math.nan,
        shape: Any = b"",
        keypoints: Sequence[float] = (),
        rotation: float = 0,
    ) -> None:
        """Adds an object to the image of this number.

        Args:
            place: Its line or id in the file.
            shape: Its polygons or run lengths, as the bytes of COCO's JSON text.
            keypoints: x, y and visibility for each.
            rotation: The degrees by which the box is turned about its centre.
        """
        if len(box) != 4:
            raise BrokenAnnotation(f"a box needs 4 numbers, and this one has {len(box)}")
        if not sum(map(abs, box), abs(rotation)) < _LARGEST_NUMBER:
            raise BrokenAnnotation(f"the box {list(box)} is not made of usable numbers")
        if self.options.keypoints:
            if len(keypoints) % 3 or not sum(map(abs, keypoints)) < _LARGEST_NUMBER:
                raise BrokenAnnotation("the keypoints are not triples of x, y and visibility")
            if len(keypoints) > 3 * limits.MAX_KEYPOINTS:
                raise BrokenAnnotation(f"it has over {limits.MAX_KEYPOINTS:,} keypoints")
            self._keypoints.append(array("f", keypoints).tobytes())
        if self.options.shapes:
            self._shapes.append(shape)
        number = self.labels.setdefault(label, len(self.labels))
        self._numbers.extend((image, place, number, is_crowd, area, rotation, *box))

    def fail(self, image: int, problem: str) -> None:
        """`problem` starts with its place in the file, as in "line 3: ..."."""
        self.images[image].problem = self.images[image].problem or _storable(problem)

    @contextmanager
    def reading(self, image: int, place: object) -> Iterator[None]:
        """Puts a fault in the block down to that image."""
        try:
            yield
        except BrokenAnnotation as error:
            self.fail(image, f"{self.unit} {place}: {error}")

    def note_unused(self, names: Collection[Any], sort: str, where: str) -> None:
        self.ledger.close(self.ledger.open(dict.fromkeys(names)), sort, where)

    def selected(self, split: str | None, used: Collection[str] = ()) -> Selected:
        """A row for each image."""
        images = self.images
        files: dict[str, int] = {}
        heights, widths = np.array([image.shape for image in images], np.int32).reshape(-1, 2).T
        ids = [str(one.id) if isinstance(one.id, int) else json.dumps(one.id) for one in images]
        columns = {
            "file": _dictionary([files.setdefault(one.file, len(files)) for one in images], files),
            "id": pa.array(ids, pa.string()),
            "height": heights,
            "width": widths,
            "split": np.full(len(images), SPLITS.index(split or "train"), np.int8),
            "problem": pa.array([image.problem for image in images], pa.string()),
        }
        details = {
            "unit": self.unit,
            "box_format": self.options.box_format or self.box_format,
            "doubt": "" if self.options.box_format else self.doubt,
            "class_ids": [[_storable(name), own] for name, own in self.class_ids.items()],
            "labels": list(map(_storable, self.labels)),
            "omits_empty_images": self.omits_empty_images,
            "keypoint_names": self.keypoint_names,
            "flip_order": self.flip_order,
        }
        table = pa.table(columns | self._object_columns())
        return Selected(table, used, np.array(self._first_rows, np.int64), details)

    def _object_columns(self) -> dict[str, Any]:
        """The lists of objects and, if they are wanted, each image's shapes as one text."""
        numbers = np.frombuffer(self._numbers).reshape(-1, _NUMBERS_OF_AN_OBJECT)
        order = numbers[:, 0].astype(np.int32).argsort(kind="stable")
        numbers = numbers.take(order, axis=0)
        images, places, labels, is_crowd, areas, rotations = numbers.T[:6]
        starts = images.searchsorted(np.arange(len(self.images) + 1))
        corners = to_corners(numbers[:, 6:], self.options.box_format or self.box_format)
        turned = np.flatnonzero(rotations)
        corners[turned] = _enclosing(corners[turned], np.radians(rotations[turned]))
        columns: dict[str, Any] = {}
        fields = {
            "box": pa.FixedSizeListArray.from_arrays(corners.astype(np.float32).ravel(), 4),
            "label": _dictionary(labels, self.labels),
            "is_crowd": is_crowd.astype(np.uint8),
            "area": areas.clip(-(_LARGEST_NUMBER**2), _LARGEST_NUMBER**2).astype(np.float32),
            "place": places.astype(np.int64),
        }
        if self.options.keypoints:
            fields["keypoints"] = pa.array(self._keypoints, pa.large_binary()).take(order)
        if self.options.shapes:
            texts = [self._shapes[number] for number in order.tolist()]
            ends = np.cumsum([0, *map(len, texts)])
            fields["shape_start"] = ends[:-1] - ends[starts[:-1]].repeat(np.diff(starts))
            fields["shape_size"] = np.diff(ends)
            buffers = [None, pa.py_buffer(ends[starts]), pa.py_buffer(b"".join(texts))]
            columns[BLOB] = pa.Array.from_buffers(pa.large_binary(), len(self.images), buffers)
        objects = pa.StructArray.from_arrays(list(fields.values()), list(fields))
        return columns | {"objects": pa.LargeListArray.from_arrays(starts, objects)}


def _declared_classes(samples: Samples) -> dict[str, int | str]:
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
        problems: By sample, the fault in its file. Such a sample has no objects.
        usual: What the format means by leaving an image out.
        is_relative: Whether coordinates run from 0 to 1, and are not pixels.
        flip_order: For each keypoint, the one that takes its place in a mirror, if that is known.
    """

    def __init__(self, samples: Samples) -> None:
        details, count = samples.details, len(samples)
        self._rows, lists = samples.rows.drop_columns("objects"), whole(samples.rows["objects"])
        self.class_ids, self.unit = _declared_classes(samples), details[0]["unit"]
        self.classes = list(self.class_ids)
        self.is_relative = details[0]["box_format"].startswith("relative")
        omits_empty = all(own["omits_empty_images"] for own in details)
        self.usual: Unannotated = "background" if omits_empty else "drop"

        self._row_of, self.problems = _choose_rows(self._rows, samples.sample_of_row, count)
        self.is_annotated = self._row_of >= 0
        sides = np.column_stack([self._rows[side] for side in ("height", "width")])
        self.frames = np.vstack([sides, np.zeros(2, np.int32)]).take(self._row_of, axis=0)

        is_usable = self.is_annotated.copy()
        is_usable[list(self.problems)] = False
        counts = np.zeros(count, np.int64)
        if np.count_nonzero(is_usable) < len(lists):
            lists = lists.take(self._row_of[is_usable])
        counts[is_usable], self._objects = np.diff(lists.offsets), lists.flatten()
        self.starts = np.append(0, counts.cumsum())
        self.owners = np.arange(count, dtype=np.int32).repeat(counts)
        labels = self._objects.field("label")
        numbers = class_numbers(labels.dictionary.to_pylist(), self.classes)
        self.labels = numbers.take(np.asarray(labels.indices))
        self.boxes = np.asarray(self._objects.field("box").flatten()).reshape(-1, 4)
        self.areas, self.is_crowd = self._field("area"), self._field("is_crowd").view(bool)

        fields = [own.name for own in self._objects.type]
        self.has_shapes = "shape_size" in fields and (self._field("shape_size") > len("null")).any()
        if "shape_size" in fields:
            self._texts, text_starts = samples.blobs()
            self._shape_starts = text_starts[self._row_of[self.owners]] + self._field("shape_start")
            self._shape_sizes = self._field("shape_size")
        names = max((own["keypoint_names"] for own in details), key=len)
        self.num_keypoints = len(names)
        if "keypoints" in fields:
            sizes = [len(own) // 12 for own in self._objects.field("keypoints").to_pylist()]
            self.num_keypoints = max([len(names), *sizes])
        names = [*names, *map(str, range(len(names), self.num_keypoints))]
        self.flip_order = details[0]["flip_order"] or _mirrored_order(names)

    def draw(self, number: int, size: tuple[int, int]) -> np.ndarray | None:
        """An object's mask on an image of this height and width, or None if it has no shape."""
        return shapes.to_mask(self.shape(number), *size, self._scale(number, size))

    def check_shape(self, number: int, size: tuple[int, int]) -> None:
        """Raises the `BrokenAnnotation` that `draw` would."""
        shapes.parse(self.shape(number), max(size), self._scale(number, size))

    def shape_spans(self, numbers: np.ndarray) -> list[Spans]:
        """Where in the cache the shapes of these objects lie."""
        return self._texts.spans(self._shape_starts[numbers], self._shape_sizes[numbers])

    def keypoints(self, numbers: np.ndarray) -> np.ndarray:
        """(objects, keypoints, 3): x, y, and a visibility that is 0 where none was marked."""
        padded = np.zeros((len(numbers), self.num_keypoints, 3), np.float32)
        cells = self._objects.field("keypoints").take(numbers).to_pylist()
        for own, cell in zip(padded, cells, strict=True):
            points = np.frombuffer(cell, np.float32).reshape(-1, 3)
            own[: len(points)] = points
        return padded

    def file_of(self, sample: int) -> str:
        return str(self._rows["file"][int(self._row_of[sample])])

    def image_id(self, sample: int) -> int | str | None:
        """The id that a COCO file gives the image."""
        row = int(self._row_of[sample])
        return json.loads(self._rows["id"][row].as_py()) if row >= 0 else None

    def place_of(self, number: int) -> str:
        """Where an object is in its file, as in "line 3"."""
        return f"{self.unit} {self._field('place')[number]}"

    def shape(self, number: int) -> bytes:
        """The text of an object's polygons or run lengths."""
        start = int(self._shape_starts[number])
        return self._texts[start : start + int(self._shape_sizes[number])].tobytes()

    def _field(self, name: str) -> np.ndarray:
        return np.asarray(self._objects.field(name))

    def _scale(self, number: int, size: tuple[int, int]) -> tuple[float, float]:
        height, width = (1, 1) if self.is_relative else self.frames[self.owners[number]].tolist()
        return (size[1] / width, size[0] / height) if height else (1, 1)


def _choose_rows(
    rows: pa.Table, samples: np.ndarray, count: int
) -> tuple[np.ndarray, dict[int, str]]:
    """Each sample's row or -1, and the problems, given the sample of each row.

    An image that is annotated for two splits is held out, with the objects of that split.
    """
    splits, row_of, files = np.asarray(rows["split"]), np.full(count, -1), rows["file"]
    order = np.lexsort((splits, samples))
    row_of[samples[order]] = order
    chosen = row_of[samples]
    is_chosen = chosen == np.arange(len(samples))
    broken = np.flatnonzero(is_chosen & np.asarray(rows["problem"].is_valid())).tolist()
    problems = {int(samples[row]): str(rows["problem"][row]) for row in broken}
    for row in np.flatnonzero(~is_chosen & (splits[chosen] == splits)).tolist():
        problems[int(samples[row])] = (
            f"the image is also annotated in {files[row]}. Remove one, or name the file to use"
        )
    return row_of, problems


def _mirrored_order(names: Sequence[str]) -> list[int] | None:
    """For each keypoint, its partner: "right_eye" for "left_eye". None if no name has a side."""
    places = {name.lower(): place for place, name in enumerate(names)}
    partners = [_SIDE_WORD.sub(lambda side: _SIDES[side[0]], name.lower()) for name in names]
    order = [places.get(partner, place) for place, partner in enumerate(partners)]
    return None if order == list(range(len(names))) else order


def to_corners(boxes: np.ndarray, box_format: str) -> np.ndarray:
    first, second = boxes[:, :2], boxes[:, 2:]
    if box_format.endswith("cxcywh"):
        return np.hstack([first - second / 2, first + second / 2])
    return np.hstack([first, first + second if box_format.endswith("xywh") else second])


def to_numbers(cells: Any) -> list[float]:
    try:
        return [float(cell) for cell in cells]
    except (TypeError, ValueError, OverflowError):
        raise BrokenAnnotation(f"{str(cells)[:80]} should be numbers") from None


def to_shape(height: Any, width: Any) -> tuple[int, int]:
    """An image's size as an annotation gives it. Tools write zeros or nothing for none."""
    try:
        sides = round(float(height)), round(float(width))
    except (TypeError, ValueError, OverflowError):
        return 0, 0
    return sides if min(sides) > 0 and max(sides) < _LARGEST_NUMBER else (0, 0)


def _enclosing(corners: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The upright boxes around boxes that are turned about their centres."""
    centres, sizes = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
    sizes = abs(np.cos(angles))[:, None] * sizes + abs(np.sin(angles))[:, None] * sizes[:, ::-1]
    return to_corners(np.hstack([centres, sizes]), "cxcywh")


def _dictionary(indices: Any, texts: Collection[str]) -> pa.DictionaryArray:
    values = pa.array(list(map(_storable, texts)), pa.string())
    return pa.DictionaryArray.from_arrays(np.asarray(indices).astype(np.int32), values)


def _storable(text: str) -> str:
    """JSON and file names can hold half of a surrogate pair, which Arrow cannot."""
    return text.encode(errors="backslashreplace").decode()
