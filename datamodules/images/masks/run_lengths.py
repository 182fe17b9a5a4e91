"""Masks in a table, as Kaggle gives them: pairs of a first pixel, counted from 1, and a length."""

from contextlib import suppress
from typing import Any, Literal

import numpy as np

from datamodules.common.missing import cell_text
from datamodules.common.names import COLUMNS, find_column, require_column
from datamodules.errors import DataError
from datamodules.images.annotations.objects import ObjectRows
from datamodules.images.annotations.shapes import BrokenAnnotation
from datamodules.images.formats import Unreadable
from datamodules.images.masks.originals import FOREGROUND, RawMask, Shapes, fits_better
from datamodules.images.samples.listing import Annotations
from datamodules.images.samples.reading import OTHER_LAYOUTS, Selected
from datamodules.images.samples.table import Samples
from datamodules.images.storage.decode import decode
from datamodules.loading.hashing import derive_key, hash_numbers
from datamodules.readers.table import distinct_cells

RunOrder = Literal["columns", "rows"]

_NO_RUNS = ("-1", "0", "0 0", "1 0")
_NO_BOX = (0, 0, 0, 0)
_MASKS_TO_TRY = 12
_CLEARLY_MORE = 1.5


def select_runs(table: Annotations, columns: list[str], column: str, found: ObjectRows) -> Selected:
    """Each row is an object, whose shape is its runs. An empty cell is an empty mask."""
    label_column = find_column(columns, COLUMNS["object class"])
    if named := found.options.label_column:
        label_column = require_column(columns, named, "label_column", table.name)
    texts, text_of = distinct_cells(table.rows[column], _runs_text)
    labels, label_of = [""], np.zeros(len(text_of), np.int32)
    if label_column:
        labels, label_of = distinct_cells(table.rows[label_column])
    found.omits_empty_images = True
    for row, (text, label) in enumerate(zip(text_of.tolist(), label_of.tolist(), strict=True)):
        image, runs, name = found.image_in_row(table, row), texts[text], labels[label]
        if runs:
            found.add_object(image, row + 1, name or FOREGROUND, _NO_BOX, shape=runs.encode())
            continue
        # A table that lists its empty masks says nothing about the images that it leaves out.
        found.omits_empty_images = False
        if name:
            found.labels.setdefault(name, len(found.labels))
    return found.selected(table.split, [column, label_column or column])


def _runs_text(cell: Any) -> str:
    text = " ".join(map(str, cell)) if isinstance(cell, list) else cell_text(cell)
    return "" if text in _NO_RUNS else text


def encode_runs(pixels: np.ndarray) -> str:
    """The cell for the pixels that are true, going down the columns."""
    edges = np.flatnonzero(np.diff(pixels.ravel("F"), prepend=False, append=False)) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges.tolist()))


class RunLengths(Shapes):
    """Without an `order` the runs go down the columns, and `check` stops if they seem not to."""

    def __init__(self, samples: Samples, order: RunOrder | None) -> None:
        super().__init__(samples)
        # What `to_table` wrote goes down the columns of the upright image.
        self._are_own, self._images = bool(samples.detail("naming")), samples.originals
        self._order = "columns" if self._are_own else order
        self.versions = hash_numbers(derive_key(str(self._order)), self.versions)

    def read(self, row: int, image_shape: tuple[int, int]) -> RawMask:
        return RawMask(self._overlaid(row, image_shape), is_upright=self._are_own)

    def check(self) -> None:
        """The wrong order tears an object into stripes or, in a square, mirrors it."""
        if self._order:
            return
        filled, votes = np.flatnonzero(np.diff(self.objects.starts)).tolist(), []
        for row in filled[:: len(filled) // _MASKS_TO_TRY + 1]:
            with suppress(Unreadable):
                votes.append(self._seems_along_rows(row, decode(self._images.read(row)).pixels))
        if 2 * sum(votes) > len(votes):
            raise DataError(
                f"The runs in {self.name(filled[0])} seem to go along the rows of the images, and "
                "not down their columns as usual. Pass run_order='rows' or run_order='columns', "
                "and check the result with show_batch()."
            )

    def _seems_along_rows(self, row: int, photo: np.ndarray) -> bool:
        down = self._overlaid(row, photo.shape[:2])
        along = down.ravel("F").reshape(down.shape)
        borders = [
            sum(np.count_nonzero(np.diff(mask, axis=axis)) for axis in (0, 1))
            for mask in (down, along)
        ]
        if max(borders) > _CLEARLY_MORE * min(borders):
            return bool(borders[1] < borders[0])
        return fits_better(along, down, photo)

    def _draw(self, number: int, shape: tuple[int, int]) -> np.ndarray:
        text, size = self.objects.shape(number), shape[0] * shape[1]
        words, start = text.split(), text[:40].decode(errors="replace")
        if len(words) % 2 or not all(map(bytes.isdigit, words)) or max(map(len, words)) > 12:
            raise BrokenAnnotation(f"{start!r} are not pairs of numbers")
        starts, lengths = np.array(list(map(int, words)), np.int64).reshape(-1, 2).T
        if starts[0] == 0 or (np.diff(starts) < 0).any():
            raise DataError(
                f"In {self.name(self.objects.owners[number])}, the starts of {start!r} must count "
                "the image's pixels from 1, and ascend. If they count from 0, add 1. If they count "
                'from the end of the run before, add them up as "Run lengths" in the manual '
                f"shows. {OTHER_LAYOUTS}"
            )
        starts -= 1
        if (starts + lengths).max() > size:
            raise BrokenAnnotation(f"its runs go past the image's {size:,} pixels")
        changes = np.zeros(size + 1, np.int32)
        np.add.at(changes, starts, 1)
        np.add.at(changes, starts + lengths, -1)
        pixels = np.cumsum(changes[:-1], dtype=np.int32) > 0
        return pixels.reshape(shape, order="C" if self._order == "rows" else "F")
