"""Boxes, instance masks and keypoints as the target of photos."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from augment.objects import Placement, place, warp_mask
from datamodules.cache import Spans
from datamodules.images.annotations.objects import CORNERS, Objects
from datamodules.images.boxes.formats import plain_objects
from datamodules.images.samples.table import Samples
from datamodules.images.target import Target
from datamodules.images.transform import Parts
from datamodules.loading.hashing import hash_numbers
from datamodules.preparing.split_data import ClassAmounts
from datamodules.preparing.viewer import Histogram, Overlay

_LEAST_OVERLAP = 0.5  # The IoU from which two boxes mark one object, as in Pascal VOC's metric.
_MOST_PAIRED_BOXES = 2_000  # Pairing takes quadratic time, so more are only counted by class.


@dataclass
class Boxes(Target):
    """The cleaned objects of all images, in the pixels of the upright originals.

    The arrays are flat: the objects of the image `row` run from `starts[row]` to the next start.

    Attributes:
        numbers: Each object's number in `objects`.
        object_labels: Its index in `classes`.
        matrices: For each image, the 2 x 3 map from the annotations' coordinates to its own.
        shapes: The height and width of each image.
        flip_order: None if no keypoints were asked for.
    """

    objects: Objects
    classes: list[str]
    starts: np.ndarray
    numbers: np.ndarray
    boxes: np.ndarray
    object_labels: np.ndarray
    is_crowd: np.ndarray
    matrices: np.ndarray
    shapes: np.ndarray
    has_masks: bool
    flip_order: Sequence[int] | None
    amounts: ClassAmounts | None = None
    labels: np.ndarray | None = None

    def span(self, row: int) -> np.ndarray:
        return np.arange(self.starts[row], self.starts[row + 1])

    def content(self) -> bytes:
        hashes = np.zeros(len(self.shapes), np.uint64)
        own = object_hashes(self.boxes.round(), self.object_labels)
        np.add.at(hashes, self.objects.owners[self.numbers], own)
        return hashes.tobytes() + self.boxes.tobytes()

    def agree(self, row: int, other: int) -> bool:
        """Two people never draw quite the same boxes."""
        return _mark_the_same(*self._relative(row), *self._relative(other))

    def may_be_copy(self, row: int, other: int) -> bool:
        (boxes, labels), theirs = self._relative(row), self._relative(other)
        for is_transposed, *mirrors in product((False, True), repeat=3):
            turned = boxes[:, [1, 0, 3, 2]] if is_transposed else boxes
            turned = np.where(mirrors * 2, 1 - turned[:, [2, 3, 0, 1]], turned)
            if _mark_the_same(turned, labels, *theirs):
                return True
        return False

    def to_table(self, samples: Samples) -> tuple[np.ndarray, dict[str, Any]]:
        columns = {name: pa.array(own) for name, own in zip(CORNERS, self.boxes.T, strict=True)}
        labels = pa.DictionaryArray.from_arrays(self.object_labels, self.classes, ordered=True)
        columns["label"] = labels
        if self.is_crowd.any():
            columns["is_crowd"] = pa.array(self.is_crowd)
        return self.objects.owners[self.numbers], columns

    # For batches.

    def of(self, row: int) -> Parts:
        """An image's objects. Crowds are only for the metric."""
        own = self.span(row)
        own = own[~self.is_crowd[own]]
        parts = {"boxes": self.boxes[own], "labels": self.object_labels[own]}
        if self.has_masks:
            parts["masks"] = self._masks(row, own)
        if self.flip_order is not None:
            keypoints, matrix = self.objects.keypoints(self.numbers[own]), self.matrices[row]
            keypoints[..., :2] = keypoints[..., :2] @ matrix[:, :2].T + matrix[:, 2]
            parts["keypoints"] = keypoints
        return parts

    def of_all(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices of these images' objects, without crowds, and whose in `rows` each is."""
        starts, ends = self.starts[rows], self.starts[rows + 1]
        owners = np.repeat(np.arange(len(rows)), ends - starts)
        indices = np.arange(len(owners)) + (ends - np.cumsum(ends - starts))[owners]
        is_single = ~self.is_crowd[indices]
        return indices[is_single], owners[is_single]

    def parts(self, row: int, shape: tuple[int, int]) -> Parts:
        height, width = self.shapes[row]
        matrix = np.array([[shape[1] / width, 0, 0], [0, shape[0] / height, 0]])
        return place(self.of(row), Placement(0, matrix), shape)

    def from_parts(self, row: int, parts: Parts) -> dict[str, torch.Tensor]:
        target = {key: torch.from_numpy(values) for key, values in parts.items()}
        target["image_id"] = torch.tensor(row)
        if self.flip_order is not None:
            target["flip_order"] = torch.tensor(self.flip_order)
        return target

    def mask_spans(self, rows: np.ndarray) -> list[Spans]:
        """Where in the cache the outlines of these images' objects lie."""
        return self.objects.shape_spans(self.numbers[self.of_all(rows)[0]])

    # For scorers and the report.

    def label(self, row: int) -> tuple[str, ...]:
        return tuple(self.classes[label] for label in np.unique(self.object_labels[self.span(row)]))

    def overlay(self, row: int, shape: tuple[int, int]) -> Overlay:
        return Overlay(**self.parts(row, shape))

    def batch_overlays(self, batch: Any) -> Sequence[Overlay]:
        if not isinstance(batch, dict) and not isinstance(batch[-1], list):
            return ()
        return [Overlay(**own) for own in plain_objects(batch)]

    def histograms(self, rows: np.ndarray) -> Iterator[Histogram]:
        yield Histogram("Boxes in an image", np.diff(self.starts)[rows])
        if len(boxes := self.boxes[self.of_all(rows)[0]]):
            widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
            yield Histogram("Box size, in pixels", np.sqrt(widths * heights))
            yield Histogram("Box width over height", widths / heights)

    def _relative(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        own = self.span(row)
        return self.boxes[own] / self.shapes[row, [1, 0, 1, 0]], self.object_labels[own]

    def _masks(self, row: int, own: np.ndarray) -> np.ndarray:
        """An object that has only a box fills it."""
        shape, matrix = self.shapes[row], self.matrices[row]
        is_turned = matrix[0, 0] == 0
        masks = np.zeros((len(own), *shape), np.uint8)
        for mask, number, box in zip(masks, self.numbers[own], self.boxes[own], strict=True):
            drawn = self.objects.draw(number, drawing_size(shape, matrix))
            if drawn is None:
                left, top, right, bottom = box.round().astype(int)
                mask[top:bottom, left:right] = 1
            elif is_turned:
                turn = np.column_stack([np.sign(matrix[:, :2]), matrix[:, 2]])
                mask[:] = warp_mask(drawn, turn, *shape)
            else:
                mask[:] = drawn
        return masks


def drawing_size(shape: np.ndarray, matrix: np.ndarray) -> tuple[int, int]:
    """An image's height and width before the quarter turn that `matrix` may hold."""
    height, width = shape.tolist()
    return (width, height) if matrix[0, 0] == 0 else (height, width)


def object_hashes(boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A uint64 for each object, which is the same for equal boxes of one class."""
    hashes = hash_numbers(0, labels)
    for half in np.ascontiguousarray(boxes + 0.0, np.float32).view(np.uint64).T:
        hashes = hash_numbers(0, hashes ^ half)
    return hashes


def _mark_the_same(
    boxes: np.ndarray, labels: np.ndarray, others: np.ndarray, other_labels: np.ndarray
) -> bool:
    """Whether each box has a partner of its own, of the same class, that it overlaps."""
    if len(boxes) != len(others):
        return False
    if len(boxes) > _MOST_PAIRED_BOXES:
        return bool(np.array_equal(np.sort(labels), np.sort(other_labels)))
    areas, is_free = (others[:, 2:] - others[:, :2]).prod(1), np.ones(len(others), bool)
    for box, label in zip(boxes, labels, strict=True):
        sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
        shared = sides.clip(0).prod(1) * (is_free & (other_labels == label))
        overlaps = shared / (areas + (box[2:] - box[:2]).prod() - shared)
        if overlaps.max() < _LEAST_OVERLAP:
            return False
        is_free[overlaps.argmax()] = False
    return True
