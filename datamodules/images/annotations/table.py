"""The cached annotations of a listing: a record for each image, and one for each object."""

from collections.abc import Sequence

import numpy as np

from datamodules.cache import Entry, Spans
from datamodules.images.listing.listing import PackedNames

IMAGES = "images.npy"
OBJECTS = "objects.npy"
KEYPOINTS = "keypoints.npy"
SHAPES = "shapes.npy"

# An image's state.
UNANNOTATED = 0  # No annotation names it.
ANNOTATED = 1  # It may have no objects.
ASSUMED_EMPTY = 2  # No annotation names it, which in this format means that it has no objects.
BROKEN = 3  # `Annotations.problem` says why.
UNLISTED = 4  # The set has lists of its splits, and this image is in none.

SPLITS = ("train", "val", "test", "predict")

IMAGE = np.dtype(
    [
        ("first_object", np.int64),
        ("id", np.int64),  # As a COCO file gives it, else -1.
        ("object_count", np.int32),
        ("file", np.int32),  # A place in `Annotations.files`, or -1.
        ("shape", np.int32, 2),  # The height and width that the annotation gives, else zeros.
        ("state", np.uint8),
        ("split", np.uint8),  # A place in SPLITS.
        ("is_relative", np.bool_),  # Its coordinates run from 0 to 1, and are not pixels.
    ],
    align=True,
)
OBJECT = np.dtype(
    [
        ("place", np.int64),  # Its id or line in the file.
        ("shape_start", np.int64),
        ("shape_size", np.int32),
        ("label", np.int32),  # A place in `Annotations.classes`.
        ("box", np.float32, 4),  # Left, top, right and bottom, as given: they may be faulty.
        ("area", np.float32),  # That of its shape if the file gives it, else NaN.
        ("is_crowd", np.bool_),
    ],
    align=True,
)


class Annotations:
    """Row `n` of `images` belongs to row `n` of the listing. It pickles as its paths.

    Attributes:
        files: The annotation files that were read.
        classes: The class names, in the data's own order.
        class_ids: For each of them, its number in the files.
        keypoint_names: Empty unless keypoints were read.
        flip_order: For each keypoint, the one that takes its place in a mirror, if that is known.
    """

    def __init__(self, entry: Entry, files: Sequence[str]) -> None:
        self.entry, self.files = entry, PackedNames(files)
        self._images, self._objects = entry.mapped(IMAGES), entry.mapped(OBJECTS)
        self._keypoints, self._shapes = entry.mapped(KEYPOINTS), entry.mapped(SHAPES)
        details = entry.details
        self.classes: list[str] = details["classes"]
        self.class_ids: list[int | str] = details["class_ids"]
        self.keypoint_names: list[str] = details["keypoint_names"]
        self.flip_order: list[int] | None = details["flip_order"]

    @property
    def images(self) -> np.ndarray:
        return self._images.array

    @property
    def objects(self) -> np.ndarray:
        """Sorted by image, and within an image as in the file."""
        return self._objects.array

    @property
    def keypoints(self) -> np.ndarray:
        """(objects, keypoints, 3): x, y, and a visibility that is 0 where none was marked."""
        return self._keypoints.array

    def objects_of(self, row: int) -> slice:
        image = self.images[row]
        return slice(int(image["first_object"]), int(image["first_object"] + image["object_count"]))

    def shape(self, number: int) -> bytes:
        """An object's `segmentation` as COCO's JSON text, for `shapes.to_mask`. It may be empty."""
        found = self.objects[number]
        start = int(found["shape_start"])
        return self._shapes[start : start + int(found["shape_size"])].tobytes()

    def shape_spans(self, numbers: np.ndarray) -> list[Spans]:
        """Where in the cache `shape` finds these objects."""
        found = self.objects[numbers]
        return self._shapes.spans(found["shape_start"], found["shape_size"])

    def image_id(self, row: int) -> int | str | None:
        """The id that a COCO file gives the image."""
        if str(row) in self.entry.details["text_ids"]:
            return self.entry.details["text_ids"][str(row)]
        number = int(self.images["id"][row])
        return number if number >= 0 else None

    def file_of(self, row: int) -> str:
        return self.files[self.images["file"][row]]

    def where(self, row: int, number: int) -> str:
        """Names object `number`, which belongs to image `row`, as in "labels/a.txt, line 3"."""
        place = self.objects["place"][number]
        return f"{self.file_of(row)}, {self.entry.details['place_word']} {place}"

    def problem(self, row: int) -> str:
        """Why a BROKEN image cannot be used, with the file and the line or id."""
        return f"{self.file_of(row)}, {self.entry.details['problems'][str(row)]}"
