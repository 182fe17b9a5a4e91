"""What every reader fills: the images that annotation files name, and their objects."""

import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.images.annotations.options import AnnotationOptions, BoxFormat
from datamodules.sources.ledger import Ledger

_NUMBERS_OF_AN_OBJECT = 10
_LARGEST_NUMBER = 1e9


class BrokenAnnotation(ValueError):
    """A fault that costs only one image."""


@dataclass(slots=True)
class NamedImage:
    """An image as an annotation file names it.

    Attributes:
        names: What it may be called, the likeliest first.
        file: The place of that file among all annotation files.
        row: Its row in the listing, if the reader knows that.
    """

    names: tuple[str, ...]
    file: int
    split: str | None = None
    shape: tuple[int, int] = (0, 0)
    id: int | str | None = None
    row: int | None = None
    problem: str | None = None


class Collector:
    """Gathers one format's files.

    Attributes:
        place_word: What an object's place in its file is called, such as "line".
        class_ids: The classes that the files declare, in their order, with their numbers.
        box_formats: What the four numbers of a box may mean.
        is_relative: Whether coordinates run from 0 to 1. None if only their values can tell.
        omits_empty_images: Whether the format may leave out an image that has no objects.
        strays: For each annotation that names no image at all, its file and what is wrong.
    """

    def __init__(self, options: AnnotationOptions, ledger: Ledger) -> None:
        self.options, self.ledger = options, ledger
        self.images: list[NamedImage] = []
        self.place_word = "line"
        self.class_ids: dict[str, int | str] = {}
        self.box_formats: tuple[BoxFormat, ...] = ("xyxy",)
        self.is_relative: bool | None = None
        self.omits_empty_images = False
        self.keypoint_names: list[str] = []
        self.flip_order: list[int] | None = None
        self.strays: list[tuple[int, str]] = []
        self.labels: dict[str, int] = {}
        self.shapes = bytearray()
        self.keypoints: dict[int, array[float]] = {}
        self._numbers = array("d")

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
    ) -> None:
        """`shape` is JSON text as bytes, and `keypoints` has x, y and visibility for each."""
        if len(box) != 4:
            raise BrokenAnnotation(f"a box needs 4 numbers, and this one has {len(box)}")
        if not sum(map(abs, box)) < _LARGEST_NUMBER:
            raise BrokenAnnotation(f"the box {list(box)} is not made of usable numbers")
        if keypoints and self.options.keypoints:
            if len(keypoints) % 3 or not sum(map(abs, keypoints)) < _LARGEST_NUMBER:
                raise BrokenAnnotation("the keypoints are not triples of x, y and visibility")
            self.keypoints[len(self._numbers) // _NUMBERS_OF_AN_OBJECT] = array("f", keypoints)
        shape_size = 0
        if self.options.shapes:
            self.shapes += memoryview(shape)
            shape_size = len(shape)
        number = self.labels.setdefault(label, len(self.labels))
        self._numbers.extend((image, place, number, is_crowd, area, shape_size, *box))

    def fail(self, image: int, problem: str) -> None:
        """`problem` starts with its place in the file, as in "line 3: ..."."""
        self.images[image].problem = self.images[image].problem or problem

    @contextmanager
    def reading(self, image: int, place: object) -> Iterator[None]:
        """Puts a fault in the block down to that image."""
        try:
            yield
        except BrokenAnnotation as error:
            self.fail(image, f"{self.place_word} {place}: {error}")

    def columns(self) -> dict[str, np.ndarray]:
        """The objects, in the order in which they were added."""
        numbers = np.frombuffer(self._numbers).reshape(-1, _NUMBERS_OF_AN_OBJECT)
        names = ("image", "place", "label", "is_crowd", "area", "shape_size")
        return {"box": numbers[:, len(names) :], **dict(zip(names, numbers.T, strict=False))}


def to_numbers(cells: Sequence[Any]) -> list[float]:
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
