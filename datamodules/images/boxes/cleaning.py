"""Checks annotations against their images, and repairs or drops what does not fit."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from augment.objects import map_boxes
from datamodules.errors import DataError
from datamodules.images.annotations.objects import VOID_LABEL, VOID_NAME, Objects, to_corners
from datamodules.images.annotations.shapes import BrokenAnnotation
from datamodules.images.boxes.target import Boxes, drawing_size, object_hashes
from datamodules.images.formats import Unreadable
from datamodules.images.storage.decode import read_header
from datamodules.images.target import Candidates, Unannotated
from datamodules.loading.hashing import hash_numbers
from datamodules.preparing.split_data import ClassAmounts
from datamodules.targets.classes import class_numbers

_ASPECT_TOLERANCE = 0.02
_HARMLESS_OVERHANG = 1.0  # In pixels.
_LARGEST_RELATIVE_COORDINATE = 1.05
_SLACK = 0.02  # The share of an image's side by which a box that fits may overhang.
_FEW_MISFITS, _MANY_MISFITS = 0.02, 0.1
# For each EXIF orientation that swaps the sides: from the stored unit square to the upright one.
_TURNS = {
    5: [[0, 1, 0], [1, 0, 0]],
    6: [[0, -1, 1], [1, 0, 0]],
    7: [[0, -1, 1], [-1, 0, 1]],
    8: [[0, 1, 0], [-1, 0, 1]],
}


class BoxCleaner:
    """Drops the candidates whose annotations cannot be used, and reports changes in the others."""

    def __init__(self, candidates: Candidates, objects: Objects) -> None:
        self.candidates, self.objects, self.report = candidates, objects, candidates.report
        self.samples = candidates.samples
        self.shapes = candidates.store.records["original_shape"].clip(1)
        self.frames = np.where(objects.frames > 0, objects.frames, self.shapes)

    def clean(
        self,
        classes: list[str],
        unannotated: Unannotated | None,
        drops_repeats: bool,
        has_masks: bool,
        flip_order: Sequence[int] | None,
    ) -> Boxes:
        candidates, objects, rows = self.candidates, self.objects, self.objects.owners
        self._check_box_format()
        candidates.settle_unannotated(
            "no annotation", objects.is_annotated, objects.usual, unannotated
        )
        matrices = self._fit_to_images()
        problems = objects.problems | (self._broken_shapes(matrices) if has_masks else {})
        reasons = {row: f"{objects.file_of(row)}, {problem}" for row, problem in problems.items()}
        candidates.drop("broken annotation", reasons, remedy="Fix the annotations.")

        whole = map_boxes(objects.boxes, matrices.astype(np.float32)[rows])
        boxes = whole.clip(0, self.shapes[:, [1, 0, 1, 0]].astype(np.float32)[rows])
        labels = np.append(class_numbers(objects.classes, classes), VOID_LABEL)[objects.labels]
        names = [*objects.classes, VOID_NAME]
        others = [names[number] for number in np.unique(objects.labels[labels < 0]).tolist()]
        self.report.ledger.close(others, "label", "classes")

        kept, is_lost = labels >= 0, (labels >= 0) & _is_empty(boxes)
        is_repeat = self._is_repeat(boxes, labels) if drops_repeats else np.zeros_like(kept)
        for kind, faulty, reason in (
            ("box without area", _is_empty(objects.boxes), "it has no area"),
            ("box outside the image", _is_empty(boxes), "it lies outside the image"),
            ("repeated box", is_repeat, "it repeats an earlier box"),
        ):
            self._report_boxes(kind, kept & faulty, f"{reason}, so it was left out")
            kept &= ~faulty
        overhangs = kept & (np.abs(whole - boxes) > _HARMLESS_OVERHANG).any(1)
        self._report_boxes("box outside the image", overhangs, "it was clipped to the image")

        numbers, train = np.flatnonzero(kept), candidates.rows.get("train", np.empty(0, np.int64))
        counted, count = numbers[~objects.is_crowd[numbers]], len(self.shapes)
        amounts = ClassAmounts(
            *(rows[counted], labels[counted], np.ones(len(counted)), count, len(classes), "boxes"),
            lost=int(np.isin(rows[is_lost], train).sum()),
        )
        return Boxes(
            *(objects, classes, rows[numbers].searchsorted(np.arange(count + 1)), numbers),
            *(boxes[numbers], labels[numbers], objects.is_crowd[numbers], matrices, self.shapes),
            *(has_masks, flip_order, amounts, amounts.rarest(train)),
        )

    def _check_box_format(self) -> None:
        """Stops if the numbers speak against the format that names or `box_format` gave."""
        objects, details = self.objects, self.samples.details
        readable = np.concatenate([np.empty(0, np.int64), *self.candidates.rows.values()])
        numbers = np.flatnonzero(np.isin(objects.owners, readable))
        if objects.is_relative or not len(numbers):
            return
        doubt, taken = max((own["doubt"], own["box_format"]) for own in details)
        corners, where = objects.boxes[numbers], objects.file_of(objects.owners[numbers[0]])
        if (corners.max(1) <= 2 * _LARGEST_RELATIVE_COORDINATE).mean() > 0.9:
            raise DataError(
                f"The boxes in {where} are no larger than a pixel or two. If their numbers run "
                f"from 0 to 1, pass box_format='relative_{taken}'."
            )
        if not doubt:
            return
        given = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        sides = self.frames[objects.owners[numbers], ::-1]
        if doubt == "standard" and _misfits(corners, sides) <= _MANY_MISFITS:
            return
        formats = ("xyxy", "xywh", "cxcywh") if doubt == "open" else ("xyxy",)
        fitting = [
            own for own in formats if _misfits(to_corners(given, own), sides) <= _FEW_MISFITS
        ]
        if fitting == [taken]:
            self.report.ledger.note_choice("Box format", repr(taken), "box_format=")
        elif fitting or doubt == "open":
            choices = " or ".join(f"box_format={own!r}" for own in fitting or formats)
            raise DataError(
                f"The boxes in {where}, such as {given[0].round(2).tolist()}, may not be a corner "
                f"and the size. Pass {choices}: 'xyxy' is two corners, 'xywh' the top left corner "
                "and the size, and 'cxcywh' the centre and the size."
            )

    def _fit_to_images(self) -> np.ndarray:
        """The map from the frame that each image's annotations were drawn on, to the image."""
        frames, shapes, misfits = self.frames, self.shapes, {}
        matrices, differs = np.tile(np.eye(2, 3), (len(frames), 1, 1)), (frames != shapes).any(1)
        differs[list(self.objects.problems)] = False
        for split, rows in self.candidates.rows.items():
            for row in rows[differs[rows]].tolist():
                (height, width), (own_height, own_width) = frames[row], shapes[row]
                sizes = (
                    f"{self.objects.file_of(row)} gives {width} x {height}, and the image is "
                    f"{own_width} x {own_height}"
                )
                if _same_aspect(frames[row], shapes[row]):
                    kind, reason = "annotation size", f"{sizes}, so its boxes were scaled"
                elif turn := self._exif_turn(row):
                    matrices[row] = turn
                    kind, reason = "EXIF rotation", f"{sizes} upright, so its boxes were turned"
                else:
                    misfits[row] = sizes
                    continue
                self.report.add(kind, "changed", split, [self.samples.paths[row]], reason)
        remedy = "Fix those sizes or, if they are other columns of a table, name them in ignore=."
        self.candidates.drop("annotation size", misfits, remedy=remedy)
        matrices *= shapes[:, ::-1, None]
        matrices[:, :, :2] /= 1 if self.objects.is_relative else frames[:, None, ::-1]
        return matrices

    def _exif_turn(self, row: int) -> list[list[int]] | None:
        if _same_aspect(self.frames[row, ::-1], self.shapes[row]):
            with suppress(Unreadable):
                return _TURNS.get(read_header(self.samples.originals.read(row)).orientation)
        return None

    def _broken_shapes(self, matrices: np.ndarray) -> dict[int, str]:
        problems: dict[int, str] = {}
        for number, row in enumerate(self.objects.owners.tolist()):
            try:
                self.objects.check_shape(number, drawing_size(self.shapes[row], matrices[row]))
            except BrokenAnnotation as error:
                problems.setdefault(row, f"{self.objects.place_of(number)}: {error}")
        return problems

    def _is_repeat(self, boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        kinds, is_repeat = 2 * labels + self.objects.is_crowd, np.zeros(len(boxes), bool)
        keys = object_hashes(boxes, kinds) ^ hash_numbers(1, self.objects.owners)
        ordered = np.sort(keys)
        suspects = np.flatnonzero(np.isin(keys, ordered[1:][ordered[1:] == ordered[:-1]]))
        is_repeat[suspects] = True
        is_repeat[suspects[np.unique(keys[suspects], return_index=True)[1]]] = False
        return is_repeat

    def _report_boxes(self, kind: str, faulty: np.ndarray, reason: str) -> None:
        objects, faults = self.objects, np.flatnonzero(faulty)
        for split, rows in self.candidates.rows.items():
            names, reasons = [], []
            for number in faults[np.isin(objects.owners[faults], rows)].tolist():
                row = objects.owners[number]
                names.append(self.samples.paths[row])
                reasons.append(f"{objects.file_of(row)}, {objects.place_of(number)}: {reason}")
            self.report.add(kind, "changed", split, names, reasons)


def _misfits(corners: np.ndarray, sides: np.ndarray) -> float:
    """The share of the boxes that are upside down, or reach outside their images."""
    starts, ends = corners[:, :2] / sides, corners[:, 2:] / sides
    return float(((starts < -_SLACK) | (ends > 1 + _SLACK) | (ends < starts)).any(1).mean())


def _is_empty(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] <= boxes[:, 0]) | (boxes[:, 3] <= boxes[:, 1])


def _same_aspect(one: np.ndarray, other: np.ndarray) -> bool:
    return bool(abs(one[0] / one[1] * other[1] / other[0] - 1) <= _ASPECT_TOLERANCE)
