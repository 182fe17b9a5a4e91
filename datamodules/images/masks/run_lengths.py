"""Masks in a table, as Kaggle gives them: pairs of a first pixel, counted from 1, and a length."""

from contextlib import suppress
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from datamodules.common.missing import cell_text
from datamodules.common.names import COLUMNS, find_column, require_column
from datamodules.errors import DataError
from datamodules.images.formats import Unreadable
from datamodules.images.masks import originals
from datamodules.images.masks.originals import BACKGROUND, FOREGROUND, MaskOriginals, RawMask
from datamodules.images.samples.listing import Annotations
from datamodules.images.samples.originals import Originals
from datamodules.images.samples.reading import OTHER_LAYOUTS, Selected
from datamodules.images.samples.table import BLOB, Samples
from datamodules.images.storage.decode import decode
from datamodules.images.storage.decoders.decoded import check_size
from datamodules.loading.hashing import derive_key, hash_numbers
from datamodules.readers.table import distinct_cells
from datamodules.targets.classes import in_numeric_order

RunOrder = Literal["columns", "rows"]

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".parquet")

_NO_RUNS = ("-1", "0", "0 0", "1 0")
_MASKS_TO_TRY = 12
_CLEARLY_MORE = 1.5


def select_runs(
    table: Annotations, columns: list[str], column: str, label_column: str | None
) -> Selected:
    """A row for each object, with its class and its runs. An empty cell is an empty mask."""
    if label_column:
        label_column = require_column(columns, label_column, "label_column", table.name)
    else:
        label_column = find_column(columns, COLUMNS["object class"])
    texts, indices = distinct_cells(table.rows[column], _runs_text)
    runs = pa.array(texts, pa.large_string()).take(indices)
    names, of_rows = [""], np.zeros(len(runs), np.int32)
    if label_column:
        names, of_rows = distinct_cells(table.rows[label_column])
    labels = [names[n] or (texts[i] and FOREGROUND) for n, i in zip(of_rows, indices, strict=True)]
    cells = {"label": labels, "file": [table.name] * len(runs)}
    rows = {name: pa.array(own, pa.string()).dictionary_encode() for name, own in cells.items()}
    details = {
        "runs": f"column {column!r} of {table.name}",
        "has_empty_rows": any(not texts[index] for index in np.unique(indices)),
    }
    return Selected(pa.table({**rows, BLOB: runs}), [column, label_column or column], None, details)


def _runs_text(cell: Any) -> str:
    text = " ".join(map(str, cell)) if isinstance(cell, list) else cell_text(cell)
    return "" if text in _NO_RUNS else text


def encode_runs(pixels: np.ndarray) -> str:
    """The cell for the pixels that are true, going down the columns."""
    edges = np.flatnonzero(np.diff(pixels.ravel("F"), prepend=False, append=False)) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges.tolist()))


class RunLengths(MaskOriginals):
    """Without an `order` the runs go down the columns, and `check` stops if they seem not to.

    Args:
        are_upright: The masks are known to follow their images' EXIF rotation.
    """

    def __init__(self, samples: Samples, order: RunOrder | None, are_upright: bool) -> None:
        self._order, self._are_upright = order, are_upright
        self._starts, (self._runs, bounds) = np.array(samples.starts), samples.blobs()
        self._bounds = np.array(bounds)
        self._files, self._file_of = distinct_cells(samples.rows["file"], str)
        labels, indices = distinct_cells(samples.rows["label"], str)
        in_use = {labels[index] for index in np.unique(indices)} - {""}
        self.categories = list(dict.fromkeys([BACKGROUND, *in_numeric_order(in_use)]))
        value_of = {name: value for value, name in enumerate(self.categories)}
        self._values = np.array([value_of.get(label, 0) for label in labels])[indices]
        # A table that lists its empty masks says nothing about the images that it leaves out.
        has_empty_rows = any(own.get("has_empty_rows") for own in samples.details)
        self.usual = "drop" if has_empty_rows else "background"
        self.is_annotated = np.diff(self._starts) > 0
        key = derive_key(f"{samples.entry.key} {order}")
        self.versions = hash_numbers(key, np.arange(len(samples)))

    def name(self, row: int) -> str:
        return self._files[self._file_of[self._starts[row]]]

    def read(self, row: int, image_shape: tuple[int, int]) -> RawMask:
        check_size(*image_shape, originals.BYTES_TO_CACHE_A_PIXEL)
        pixels = self._drawn(row, image_shape, self._order or "columns")
        return RawMask(pixels, is_upright=self._are_upright)

    def check(self, images: Originals) -> None:
        """The wrong order tears an object into stripes or, in a square, mirrors it."""
        filled = np.flatnonzero(np.diff(self._bounds[self._starts])).tolist()
        votes = []
        for row in [] if self._order else filled[:: len(filled) // _MASKS_TO_TRY + 1]:
            with suppress(Unreadable):
                photo = decode(images.read(row)).pixels
                check_size(photo.shape[0], photo.shape[1], originals.BYTES_TO_CACHE_A_PIXEL)
                votes.append(self._seems_along_rows(row, photo))
        if 2 * sum(votes) > len(votes):
            raise DataError(
                f"The runs in {self.name(filled[0])} seem to go along the rows of the images, and "
                "not down their columns as usual. Pass run_order='rows' or run_order='columns', "
                "and check the result with show_batch()."
            )

    def _seems_along_rows(self, row: int, photo: np.ndarray) -> bool:
        shape = photo.shape[0], photo.shape[1]
        down, along = self._drawn(row, shape, "columns"), self._drawn(row, shape, "rows")
        borders = [
            sum(np.count_nonzero(np.diff(mask, axis=axis)) for axis in (0, 1))
            for mask in (down, along)
        ]
        if max(borders) > _CLEARLY_MORE * min(borders):
            return bool(borders[1] < borders[0])
        return originals.fits_better(along, down, photo)

    def _drawn(self, row: int, shape: tuple[int, int], order: RunOrder) -> np.ndarray:
        numbers = range(self._starts[row], self._starts[row + 1])
        filled = (at for at in numbers if self._bounds[at + 1] > self._bounds[at])
        layout: Any = "F" if order == "columns" else "C"
        objects = (
            (self._values[at], self._pixels(at, shape[0] * shape[1]).reshape(shape, order=layout))
            for at in filled
        )
        return originals.overlaid(objects, shape)

    def _pixels(self, number: int, size: int) -> np.ndarray:
        words = self._runs[int(self._bounds[number]) : int(self._bounds[number + 1])].tobytes()
        cells = words.split()
        if len(cells) % 2 or not all(map(bytes.isdigit, cells)) or max(map(len, cells)) > 12:
            raise Unreadable(f"{words[:30].decode(errors='replace')!r} are not pairs of numbers")
        starts, lengths = np.array(list(map(int, cells)), np.int64).reshape(-1, 2).T
        if starts[0] == 0 or (np.diff(starts) < 0).any():
            raise DataError(
                f"In {self._files[self._file_of[number]]}, the starts of {words[:40].decode()!r} "
                "must count the image's pixels from 1, and ascend. If they count from 0, add 1. If "
                'they count from the end of the run before, add them up as "Run lengths" in the '
                f"manual shows. {OTHER_LAYOUTS}"
            )
        starts -= 1
        if (starts + lengths).max() > size:
            raise Unreadable(f"its runs go past the image's {size:,} pixels")
        changes = np.zeros(size + 1, np.int32)
        np.add.at(changes, starts, 1)
        np.add.at(changes, starts + lengths, -1)
        return np.cumsum(changes[:-1], dtype=np.int32) > 0
