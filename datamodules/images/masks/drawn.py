"""Masks that are drawn from each object's polygons or run lengths, as COCO and YOLO give them."""

from collections.abc import Iterable, Sequence

import numpy as np

from datamodules.errors import DataError
from datamodules.images.annotations import shapes, table
from datamodules.images.annotations.collector import BrokenAnnotation
from datamodules.images.formats import Unreadable
from datamodules.images.masks.originals import BACKGROUND, NO_MASK, RawMask
from datamodules.images.storage.decoders.decoded import check_size
from datamodules.loading.hashing import derive_key, hash_numbers

_BYTES_TO_DRAW_A_PIXEL = 6


def with_background(names: Sequence[str]) -> list[str]:
    return [BACKGROUND, *(name for name in names if name != BACKGROUND)]


def overlaid(objects: Iterable[tuple[int, np.ndarray]], shape: tuple[int, int]) -> np.ndarray:
    """One mask from each object's number and pixels. A smaller object lies over a larger."""
    mask, areas = np.zeros(shape, np.uint16), np.full(shape, np.iinfo(np.int32).max, np.int32)
    for number, pixels in objects:
        rows, columns = (np.flatnonzero(pixels.any(axis)) for axis in (1, 0))
        if len(rows):
            box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            area = np.count_nonzero(pixels[box])
            is_on_top = (pixels[box] != 0) & (areas[box] >= area)
            mask[box][is_on_top], areas[box][is_on_top] = number, area
    return mask


class DrawnMasks:
    """An image without objects is all background."""

    def __init__(self, annotations: table.Annotations) -> None:
        self._annotations, images = annotations, annotations.images
        if len(annotations.objects) and annotations.objects["shape_size"].max() <= len("null"):
            raise DataError(
                f"{annotations.files[0]} has boxes, but no polygons or run lengths. That is data "
                "for DetectionDataModule. If the masks are elsewhere, pass them as masks=."
            )
        self.categories = with_background(annotations.classes)
        self._numbers = [self.categories.index(name) for name in annotations.classes]
        versions = hash_numbers(derive_key(annotations.entry.key), np.arange(len(images)))
        has_none = np.isin(images["state"], (table.UNANNOTATED, table.UNLISTED))
        self.versions = np.where(has_none, np.uint64(NO_MASK), versions)

    def name(self, row: int) -> str:
        has_file = self._annotations.images["file"][row] >= 0
        return self._annotations.file_of(row) if has_file else "its empty mask"

    def read(self, row: int, image_shape: tuple[int, int]) -> RawMask:
        annotations, image = self._annotations, self._annotations.images[row]
        if image["state"] == table.BROKEN:
            raise Unreadable(annotations.problem(row).removeprefix(f"{self.name(row)}, "))
        height, width = image["shape"].tolist() if image["shape"].all() else image_shape
        check_size(height, width, _BYTES_TO_DRAW_A_PIXEL)
        scale = (width, height) if image["is_relative"] else (1, 1)

        def drawn(number: int) -> tuple[int, np.ndarray]:
            try:
                pixels = shapes.to_mask(annotations.shape(number), height, width, scale)
                if pixels is None:
                    raise BrokenAnnotation("it has no polygon or run lengths")
            except BrokenAnnotation as error:
                place = annotations.where(row, number).removeprefix(f"{self.name(row)}, ")
                raise Unreadable(f"{place}: {error}") from None
            return self._numbers[annotations.objects["label"][number]], pixels

        objects = annotations.objects_of(row)
        return RawMask(overlaid(map(drawn, range(objects.start, objects.stop)), (height, width)))
