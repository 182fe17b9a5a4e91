"""What every reader fills: a row for each image that the annotations name, and for each object."""

import json
import math
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from datamodules.common import limits
from datamodules.images.samples.join import Selected
from datamodules.images.samples.listing import Annotations
from datamodules.images.samples.table import BLOB
from datamodules.preparing.split_columns import SPLITS
from datamodules.sources.ledger import Ledger

BoxFormat = Literal["xyxy", "xywh", "cxcywh", "relative_xyxy", "relative_xywh", "relative_cxcywh"]
CORNERS = ("xmin", "ymin", "xmax", "ymax")

_NUMBERS_OF_AN_OBJECT = 10
_LARGEST_NUMBER = 1e9


class BrokenAnnotation(ValueError):
    """A fault that costs only one image."""


@dataclass(frozen=True)
class ObjectOptions:
    """What to read beside the boxes, and what the files cannot say themselves.

    Attributes:
        shapes: Keep each object's polygons or run lengths.
        keypoints: Keep each object's keypoints.
        box_format: What the four numbers of a box mean, in place of the format's own rule.
        label_column: The column or key of the classes in a table.
    """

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
        doubt: For `check_box_format`: "standard" if a standard gives that format, but scripts
            often break it, and "open" if it is only the usual one.
        class_ids: The classes that the files declare, in their order, with their numbers.
        labels: The classes that objects have, in the order in which they came.
        omits_empty_images: Whether the format may leave out an image that has no objects.
    """

    def __init__(self, options: ObjectOptions, ledger: Ledger) -> None:
        self.options, self.ledger = options, ledger
        self.images: list[NamedImage] = []
        self.unit, self.box_format, self.doubt = "line", "xyxy", ""
        self.class_ids: dict[str, int | str] = {}
        self.labels: dict[str, int] = {}
        self.omits_empty_images = False
        self.keypoint_names: list[str] = []
        self.flip_order: list[int] | None = None
        self._numbers, self._shapes = array("d"), bytearray()
        self._keypoints: dict[int, array[float]] = {}
        self._rotations: dict[int, float] = {}

    def add_image(self, image: NamedImage) -> int:
        self.images.append(image)
        return len(self.images) - 1

    def add_object(
        self,
        image: int,
        place: int,
        label: str,
        box: Sequence[float],
        is_crowd: bool = False,
        area: float = math.nan,
        shape: Any = b"",
        keypoints: Sequence[float] | None = None,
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
        if keypoints and self.options.keypoints:
            if len(keypoints) % 3 or not sum(map(abs, keypoints)) < _LARGEST_NUMBER:
                raise BrokenAnnotation("the keypoints are not triples of x, y and visibility")
            if len(keypoints) > 3 * limits.MAX_KEYPOINTS:
                raise BrokenAnnotation(f"it has over {limits.MAX_KEYPOINTS:,} keypoints")
            self._keypoints[len(self._numbers) // _NUMBERS_OF_AN_OBJECT] = array("f", keypoints)
        if rotation:
            self._rotations[len(self._numbers) // _NUMBERS_OF_AN_OBJECT] = rotation
        if self.options.shapes:
            self._shapes += memoryview(shape)
        number = self.labels.setdefault(label, len(self.labels))
        self._numbers.extend((image, place, number, is_crowd, area, len(self._shapes), *box))

    def fail(self, image: int, problem: str) -> None:
        """`problem` starts with its place in the file, as in "line 3: ..."."""
        self.images[image].problem = self.images[image].problem or problem

    @contextmanager
    def reading(self, image: int, place: object) -> Iterator[None]:
        """Puts a fault in the block down to that image."""
        try:
            yield
        except BrokenAnnotation as error:
            self.fail(image, f"{self.unit} {place}: {error}")

    def note_unused(self, names: Collection[Any], sort: str, where: str) -> None:
        self.ledger.close(self.ledger.open(dict.fromkeys(names)), sort, where)

    def selected(self, rows: np.ndarray, split: str | None, used: Collection[str] = ()) -> Selected:
        """The images, and then the objects. `rows` has each image's row of annotations, or -1."""
        numbers = np.frombuffer(self._numbers).reshape(-1, _NUMBERS_OF_AN_OBJECT)
        tables = [self._image_table(split), self._object_table(numbers)]
        table = pa.concat_tables(tables, promote_options="default")
        parents = np.concatenate([rows, rows[numbers[:, 0].astype(np.int64)]])
        if (parents < 0).any():
            table, parents = table.filter(parents >= 0), parents[parents >= 0]
        details = {
            "unit": self.unit,
            "has_shapes": self.options.shapes,
            "box_format": self.options.box_format or self.box_format,
            "doubt": "" if self.options.box_format else self.doubt,
            "class_ids": [[_storable(name), own] for name, own in self.class_ids.items()],
            "labels": list(map(_storable, self.labels)),
            "omits_empty_images": self.omits_empty_images,
            "keypoint_names": self.keypoint_names,
            "flip_order": self.flip_order,
        }
        return Selected(table, used, parents, details)

    def _image_table(self, split: str | None) -> pa.Table:
        images = self.images
        files: dict[str, int] = {}
        numbers = [files.setdefault(image.file, len(files)) for image in images]
        heights, widths = np.array([image.shape for image in images], np.int32).reshape(-1, 2).T
        ids = [str(one.id) if isinstance(one.id, int) else json.dumps(one.id) for one in images]
        problems = [image.problem and _storable(image.problem) for image in images]
        columns = {"file": _dictionary(numbers, files), "height": heights, "width": widths}
        columns |= {"id": pa.array(ids, pa.string()), "problem": pa.array(problems, pa.string())}
        return pa.table(columns | {"split": np.full(len(images), SPLITS.index(split or "train"))})

    def _object_table(self, numbers: np.ndarray) -> pa.Table:
        _, places, labels, is_crowd, areas, shape_ends = numbers.T[:6]
        corners = to_corners(numbers[:, 6:], self.options.box_format or self.box_format)
        turned = list(self._rotations)
        corners[turned] = _enclosing(corners[turned], np.radians(list(self._rotations.values())))
        with np.errstate(over="ignore"):
            columns: dict[str, Any] = {"area": areas.astype(np.float32)}
        columns |= {"label": _dictionary(labels, self.labels), "place": places.astype(np.int64)}
        columns |= dict(zip(CORNERS, corners.T.astype(np.float32, order="C"), strict=True))
        columns["is_crowd"] = is_crowd > 0
        if self.options.keypoints:
            lengths = np.zeros(len(numbers) + 1, np.int64)
            lengths[1:][list(self._keypoints)] = list(map(len, self._keypoints.values()))
            values = np.frombuffer(b"".join(self._keypoints.values()), np.float32)
            columns["keypoints"] = pa.LargeListArray.from_arrays(lengths.cumsum(), values)
        if self.options.shapes:
            offsets = pa.py_buffer(np.append(0, shape_ends).astype(np.int64))
            buffers = [None, offsets, pa.py_buffer(self._shapes)]
            columns[BLOB] = pa.Array.from_buffers(pa.large_binary(), len(numbers), buffers)
        return pa.table(columns)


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
