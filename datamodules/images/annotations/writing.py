"""Joins what the readers collected to the listing, and writes the table."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.common.plain_text import some
from datamodules.images.annotations import table
from datamodules.images.annotations.box_formats import choose_format, refuse_corners, to_corners
from datamodules.images.annotations.collector import Collector, NamedImage
from datamodules.images.annotations.table import SPLITS
from datamodules.images.listing.listing import Listing
from datamodules.targets.classes import in_numeric_order
from datamodules.targets.spelling import usual_spellings

_LARGEST_RELATIVE_COORDINATE = 1.05
_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
_SIDE_WORD = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")


class TableWriter:
    """`claim` the row of each image that the files name, and then `write`.

    Attributes:
        images: The record of each row of the listing.
    """

    def __init__(self, listing: Listing, found: Collector, files: Sequence[str]) -> None:
        self.listing, self.found, self.files = listing, found, files
        self.images = np.zeros(len(listing.splits), table.IMAGE)
        self.images["id"] = self.images["file"] = -1
        self.images["split"] = [SPLITS.index(split) for split in listing.splits]
        self._claims: dict[int, int] = {}  # For a row, the number of its `NamedImage`.
        self._problems: dict[int, str] = {}
        self._in_two_splits: list[int] = []

    @property
    def has_claims(self) -> bool:
        return bool(self._claims)

    def claim(self, row: int, number: int) -> None:
        """An image that is named for two splits is held out. Otherwise two claims are a fault."""
        earlier = self._claims.setdefault(row, number)
        if earlier == number:
            return
        first, second = self.found.images[earlier], self.found.images[number]
        ranks = [SPLITS.index(image.split or "train") for image in (first, second)]
        if ranks[0] == ranks[1]:
            other = Path(self.files[second.file]).name
            self._problems[row] = f"{first.names[0]}: it is annotated again in {other}"
            return
        self._in_two_splits.append(row)
        if ranks[1] > ranks[0]:
            self._claims[row] = number

    def fill_images(self) -> None:
        rows = np.fromiter(self._claims, np.int64)
        named = [self.found.images[number] for number in self._claims.values()]
        self.images["state"][rows] = table.ANNOTATED
        self.images["file"][rows] = [image.file for image in named]
        self.images["shape"][rows] = np.reshape([image.shape for image in named], (-1, 2))
        self.images["id"][rows] = [image.id if _has_number(image) else -1 for image in named]
        splits = self.images["split"]
        for row, image in zip(self._claims, named, strict=True):
            if image.split:
                splits[row] = SPLITS.index(image.split)
            if image.problem:
                self._problems[row] = image.problem
        self.images["state"][list(self._problems)] = table.BROKEN

    def write(self, folder: Path) -> dict[str, Any]:
        """Returns the details of the cache entry."""
        found, images = self.found, self.images
        if found.omits_empty_images:
            annotated = np.isin(images["split"], images["split"][images["file"] >= 0])
            images["state"][annotated & (images["state"] == table.UNANNOTATED)] = (
                table.ASSUMED_EMPTY
            )
        columns = found.columns()
        row_of = np.full(len(found.images), -1)
        row_of[list(self._claims.values())] = list(self._claims)
        rows = row_of[columns["image"].astype(np.int64)]
        kept = np.flatnonzero((rows >= 0) & (images["state"][rows] == table.ANNOTATED))
        kept = kept[np.argsort(rows[kept], kind="stable")]
        rows = rows[kept]
        images["object_count"] = np.bincount(rows, minlength=len(images))
        images["first_object"] = np.cumsum(images["object_count"]) - images["object_count"]

        objects = np.zeros(len(kept), table.OBJECT)
        for name in ("place", "is_crowd", "area", "shape_size"):
            objects[name] = columns[name][kept]
        objects["shape_start"] = (np.cumsum(columns["shape_size"]) - columns["shape_size"])[kept]
        objects["box"] = self._corners(columns["box"][kept], rows)
        spelt = self._spelt_labels(columns["label"])
        classes = [*found.class_ids, *in_numeric_order(set(spelt) - set(found.class_ids))]
        places = {name: place for place, name in enumerate(classes)}
        labels = np.array([places[name] for name in spelt], np.int32)
        objects["label"] = labels[columns["label"][kept].astype(np.int64)]
        keypoints = self._keypoints(kept)

        np.save(folder / table.IMAGES, images)
        np.save(folder / table.OBJECTS, objects)
        np.save(folder / table.KEYPOINTS, keypoints)
        np.save(folder / table.SHAPES, np.frombuffer(found.shapes, np.uint8))
        names = found.keypoint_names
        names = [*names, *map(str, range(len(names), keypoints.shape[1]))]
        claimed = ((row, found.images[number]) for row, number in self._claims.items())
        return {
            "classes": classes,
            "class_ids": [found.class_ids.get(name, places[name]) for name in classes],
            "keypoint_names": names,
            "flip_order": found.flip_order or mirrored_order(names),
            "place_word": found.place_word,
            "problems": self._problems,
            "text_ids": {
                r: im.id for r, im in claimed if im.id is not None and not _has_number(im)
            },
            "strays": found.strays,
            "in_two_splits": self._in_two_splits,
            "ledger": found.ledger.state(),
        }

    def _spelt_labels(self, numbers: np.ndarray) -> list[str]:
        """The labels that were found. A name that no file declares takes its usual spelling."""
        found, names = self.found, list(self.found.labels)
        if set(names) <= set(found.class_ids):
            return names
        typed = (names[int(number)] for number in numbers.tolist())
        spellings = usual_spellings(typed, {*found.class_ids, *(found.options.classes or ())})
        if spellings:
            what, taken = f"the labels {some(spellings)}", some(spellings.values())
            found.ledger.note_choice(what, taken, "all of them as classes=")
        return [spellings.get(name, name) for name in names]

    def _corners(self, boxes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        found = self.found
        is_relative = found.is_relative
        if is_relative is None:
            # A few faulty boxes must not decide it.
            is_small = boxes.max(axis=1, initial=0) <= _LARGEST_RELATIVE_COORDINATE
            is_relative = bool(len(boxes)) and bool(is_small.mean() > 0.9)
        self.images["is_relative"] = is_relative
        originals = None if is_relative else self.listing.originals
        if found.box_formats == ("xywh",) and found.options.box_format is None:
            refuse_corners(boxes, rows, originals, self.files[0])
        name = choose_format(found.box_formats, boxes, rows, originals, found.ledger, self.files[0])
        return to_corners(boxes, name)

    def _keypoints(self, kept: np.ndarray) -> np.ndarray:
        given = self.found.keypoints
        count = max([len(self.found.keypoint_names), *(len(own) // 3 for own in given.values())])
        keypoints = np.zeros((len(kept), count * 3), np.float32)
        if given:
            for place, number in enumerate(kept.tolist()):
                if own := given.get(number):
                    keypoints[place, : len(own)] = own
        return keypoints.reshape(len(kept), count, 3)


def _has_number(image: NamedImage) -> bool:
    return isinstance(image.id, int) and 0 <= image.id < 2**63


def mirrored_order(names: Sequence[str]) -> list[int] | None:
    """For each keypoint, its partner: "right_eye" for "left_eye". None if no name has a side."""
    places = {name.lower(): place for place, name in enumerate(names)}
    partners = [_SIDE_WORD.sub(lambda side: _SIDES[side[0]], name.lower()) for name in names]
    order = [places.get(partner, place) for place, partner in enumerate(partners)]
    return None if order == list(range(len(names))) else order
