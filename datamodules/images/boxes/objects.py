"""The cleaned objects of all images, in the pixels of the upright originals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from augment.objects import Objects, Placement, place, warp_mask
from datamodules.cache import Spans
from datamodules.images.annotations import shapes
from datamodules.images.annotations.table import Annotations


@dataclass(frozen=True)
class ImageObjects:
    """Flat arrays, in which the objects of the image `row` run from `starts[row]` to the next.

    Attributes:
        numbers: Each object's number in `table`.
        labels: Places in the DataModule's classes.
        frames: For each image, the height and width of what its annotations were drawn on.
        matrices: For each image, the 2 x 3 map from the table's coordinates to the original's.
        original_shapes: The height and width of each upright original.
    """

    table: Annotations
    starts: np.ndarray
    numbers: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    is_crowd: np.ndarray
    frames: np.ndarray
    matrices: np.ndarray
    original_shapes: np.ndarray
    has_masks: bool
    flip_order: Sequence[int] | None  # None if no keypoints were asked for.

    def span(self, row: int) -> np.ndarray:
        return np.arange(self.starts[row], self.starts[row + 1])

    def mask_spans(self, rows: np.ndarray) -> list[Spans]:
        """Where in the cache the outlines of these images' objects lie."""
        return self.table.shape_spans(self.numbers[np.concatenate(list(map(self.span, rows)))])

    def of(self, row: int) -> Objects:
        """An image's objects for a batch. Crowds are only for the metric."""
        own = self.span(row)
        own = own[~self.is_crowd[own]]
        objects = {"boxes": self.boxes[own], "labels": self.labels[own]}
        if self.has_masks:
            objects["masks"] = self._masks(row, own)
        if self.flip_order is not None:
            keypoints, matrix = self.table.keypoints[self.numbers[own]], self.matrices[row]
            keypoints[..., :2] = keypoints[..., :2] @ matrix[:, :2].T + matrix[:, 2]
            objects["keypoints"] = keypoints
        return objects

    def of_all(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places of these images' objects, without crowds, and whose in `rows` each is."""
        starts, ends = self.starts[rows], self.starts[rows + 1]
        owners = np.repeat(np.arange(len(rows)), ends - starts)
        places = np.arange(len(owners)) + (ends - np.cumsum(ends - starts))[owners]
        is_single = ~self.is_crowd[places]
        return places[is_single], owners[is_single]

    def at_size(self, row: int, size: tuple[int, int]) -> Objects:
        """The same for the whole image at another height and width."""
        height, width = self.original_shapes[row]
        matrix = np.array([[size[1] / width, 0, 0], [0, size[0] / height, 0]])
        return place(self.of(row), Placement(0, matrix), size)

    def _masks(self, row: int, own: np.ndarray) -> np.ndarray:
        """An object that has only a box fills it."""
        height, width = self.frames[row].tolist()
        scale = (width, height) if self.table.images["is_relative"][row] else (1, 1)
        matrix = self.matrices[row] / (*scale, 1)
        masks = np.zeros((len(own), *self.original_shapes[row]), np.uint8)
        for mask, number, box in zip(masks, self.numbers[own], self.boxes[own], strict=True):
            drawn = shapes.to_mask(self.table.shape(number), height, width, scale)
            if drawn is None:
                left, top, right, bottom = box.round().astype(int)
                mask[top:bottom, left:right] = 1
            else:
                mask[:] = warp_mask(drawn, matrix, *mask.shape)
        return masks
