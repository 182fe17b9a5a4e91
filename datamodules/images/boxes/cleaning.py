"""Checks annotations against their images, and mends or drops what does not fit."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from augment.objects import map_boxes
from datamodules.images.annotations import shapes, table
from datamodules.images.annotations.collector import BrokenAnnotation
from datamodules.images.annotations.table import Annotations
from datamodules.images.boxes.objects import ImageObjects
from datamodules.images.formats import Unreadable
from datamodules.images.splits import ANNOTATED_SPLITS, PhotoSplitter
from datamodules.images.storage.header import read_header
from datamodules.loading.hashing import hash_numbers
from datamodules.targets.classes import class_numbers

NO_ANNOTATION = "no annotation"
_ASPECT_TOLERANCE = 0.02
_HARMLESS_OVERHANG = 1.0  # In pixels.
# For each EXIF orientation that swaps the sides: from the stored unit square to the upright one.
_TURNS = {
    5: [[0, 1, 0], [1, 0, 0]],
    6: [[0, -1, 1], [1, 0, 0]],
    7: [[0, -1, 1], [-1, 0, 1]],
    8: [[0, 1, 0], [-1, 0, 1]],
}


class BoxCleaner:
    """Drops images through the splitter, and reports what it changes in the others."""

    def __init__(self, splitter: PhotoSplitter, annotations: Annotations) -> None:
        self.splitter, self.table, self.report = splitter, annotations, splitter.report
        self.names = splitter.listing.originals.names
        self.shapes = splitter.store.records["original_shape"].clip(1)
        self.rows = np.repeat(np.arange(len(self.shapes)), annotations.images["object_count"])

    def clean(
        self, classes: Sequence[str], has_masks: bool, flip_order: Sequence[int] | None
    ) -> ImageObjects:
        self._drop_unannotated()
        frames, matrices = self._fit_to_images()
        if has_masks:
            self._drop_broken_shapes(frames)
        rows, objects = self.rows, self.table.objects
        given = objects["box"]
        whole = map_boxes(given, matrices.astype(np.float32)[rows])
        boxes = whole.clip(0, self.shapes[:, [1, 0, 1, 0]].astype(np.float32)[rows])
        labels = class_numbers(self.table.classes, classes).astype(np.int64)[objects["label"]]
        other_classes = np.unique(objects["label"][labels < 0]).tolist()
        self.report.ledger.close([self.table.classes[n] for n in other_classes], "label", "classes")

        kept = labels >= 0
        for kind, faulty, reason in (
            ("box without area", _is_empty(given), "it has no area"),
            ("box outside the image", _is_empty(boxes), "it lies outside the image"),
            ("repeated box", self._is_repeat(boxes, labels), "it repeats an earlier box"),
        ):
            self._report_boxes(kind, kept & faulty, f"{reason}, so it was left out")
            kept &= ~faulty
        overhangs = kept & (np.abs(whole - boxes) > _HARMLESS_OVERHANG).any(1)
        self._report_boxes("box outside the image", overhangs, "it was clipped to the image")
        numbers = np.flatnonzero(kept)
        return ImageObjects(
            self.table,
            np.searchsorted(rows[numbers], np.arange(len(self.shapes) + 1)),
            numbers,
            boxes[numbers],
            labels[numbers],
            objects["is_crowd"][numbers],
            frames,
            matrices,
            self.shapes,
            has_masks,
            flip_order,
        )

    def _drop_unannotated(self) -> None:
        splitter, states = self.splitter, self.table.images["state"]
        if "test" in splitter.rows and (states[splitter.rows["test"]] == table.UNANNOTATED).all():
            splitter.test_is_for_predicting()

        def rows_in(state: int) -> list[int]:
            return np.flatnonzero(states == state).tolist()

        unlisted = dict.fromkeys(rows_in(table.UNLISTED), "it is in none of the splits' lists")
        splitter.drop("unused", unlisted, requested=True)
        missing = dict.fromkeys(rows_in(table.UNANNOTATED), "no annotation names it")
        splitter.drop(NO_ANNOTATION, missing, requested=True)
        broken = {row: self.table.problem(row) for row in rows_in(table.BROKEN)}
        splitter.drop("broken annotation", broken, "Mend the annotations.")
        for split in ANNOTATED_SPLITS:
            if split in splitter.rows:
                rows = splitter.rows[split][states[splitter.rows[split]] == table.ASSUMED_EMPTY]
                reason = "no annotation names it, so it counts as background"
                names = [self.names[row] for row in rows.tolist()]
                self.report.add(NO_ANNOTATION, "noted", split, names, reason)

    def _fit_to_images(self) -> tuple[np.ndarray, np.ndarray]:
        """The frame that each image's annotations were drawn on, and the map from there."""
        images = self.table.images
        frames = np.where(images["shape"] > 0, images["shape"], self.shapes)
        matrices = np.tile(np.eye(2, 3), (len(frames), 1, 1))
        differs = (frames != self.shapes).any(1) & (images["state"] == table.ANNOTATED)
        misfits = {}
        for split, rows in self.splitter.rows.items():
            for row in rows[differs[rows]].tolist():
                (height, width), (own_height, own_width) = frames[row], self.shapes[row]
                sizes = (
                    f"{self.table.file_of(row)} gives {width} x {height}, and the image is "
                    f"{own_width} x {own_height}"
                )
                if _same_aspect(frames[row], self.shapes[row]):
                    kind, reason = "annotation size", f"{sizes}, so its boxes were scaled"
                elif turn := self._exif_turn(row, frames[row]):
                    matrices[row] = turn
                    kind, reason = "EXIF rotation", f"{sizes} upright, so its boxes were turned"
                else:
                    misfits[row] = sizes
                    continue
                self.report.add(kind, "changed", split, [self.names[row]], reason)
        self.splitter.drop("annotation size", misfits, "Mend the sizes in the annotations.")
        units = np.where(images["is_relative"][:, None], 1, frames[:, ::-1])
        matrices *= self.shapes[:, ::-1, None]
        matrices[:, :, :2] /= units[:, None]
        return frames, matrices

    def _exif_turn(self, row: int, frame: np.ndarray) -> list[list[int]] | None:
        if _same_aspect(frame[::-1], self.shapes[row]):
            with suppress(Unreadable):
                return _TURNS.get(
                    read_header(self.splitter.listing.originals.read(row)).orientation
                )
        return None

    def _drop_broken_shapes(self, frames: np.ndarray) -> None:
        broken: dict[int, str] = {}
        is_relative = self.table.images["is_relative"]
        for number, row in enumerate(self.rows.tolist()):
            try:
                shapes.check(self.table.shape(number), 1 if is_relative[row] else frames[row].max())
            except BrokenAnnotation as error:
                broken.setdefault(row, f"{self.table.where(row, number)}: {error}")
        self.splitter.drop("broken annotation", broken, "Mend the annotations.")

    def _is_repeat(self, boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        is_repeat = np.zeros(len(boxes), bool)
        if self.splitter.clean:
            kinds = 2 * labels + self.table.objects["is_crowd"]
            keys = object_hashes(boxes, kinds) ^ hash_numbers(1, self.rows)
            ordered = np.sort(keys)
            suspects = np.flatnonzero(np.isin(keys, ordered[1:][ordered[1:] == ordered[:-1]]))
            is_repeat[suspects] = True
            is_repeat[suspects[np.unique(keys[suspects], return_index=True)[1]]] = False
        return is_repeat

    def _report_boxes(self, kind: str, faulty: np.ndarray, reason: str) -> None:
        faults = np.flatnonzero(faulty)
        for split, rows in self.splitter.rows.items():
            numbers = faults[np.isin(self.rows[faults], rows)]
            pairs = list(zip(self.rows[numbers].tolist(), numbers.tolist(), strict=True))
            reasons = [f"{self.table.where(row, number)}: {reason}" for row, number in pairs]
            self.report.add(kind, "changed", split, [self.names[row] for row, _ in pairs], reasons)


def object_hashes(boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A uint64 for each object, which is the same for equal boxes of one class."""
    hashes = hash_numbers(0, labels)
    for half in np.ascontiguousarray(boxes + 0.0, np.float32).view(np.uint64).T:
        hashes = hash_numbers(0, hashes ^ half)
    return hashes


def _is_empty(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] <= boxes[:, 0]) | (boxes[:, 3] <= boxes[:, 1])


def _same_aspect(one: np.ndarray, other: np.ndarray) -> bool:
    return bool(abs(one[0] / one[1] * other[1] / other[0] - 1) <= _ASPECT_TOLERANCE)
