"""Masks as the target of photos: their class numbers, their cleaning, and their batches."""

import json
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from augment import Augmentation
from augment.base import Batch
from augment.fields import VOID
from augment.kernels import buffers
from datamodules.errors import DataError
from datamodules.images.crops.source import View
from datamodules.images.masks import store as stored
from datamodules.images.masks.classes import FAR, MaskValues, Naming, class_names
from datamodules.images.masks.run_lengths import encode_runs
from datamodules.images.masks.store import MaskStore
from datamodules.images.samples.table import Samples
from datamodules.images.target import ANNOTATED_SPLITS, Candidates, Target
from datamodules.images.transform import Parts
from datamodules.loading.source import Source, Step
from datamodules.preparing.report import Action
from datamodules.preparing.split_data import ClassAmounts, Selection
from datamodules.preparing.viewer import Histogram, Overlay

if TYPE_CHECKING:
    from datamodules.images.crops.reader import Reader

FLAGS = MASK_SIZE, STRAY_VALUES, EXIF_ROTATION = "mask size", "stray values", "exif rotation"
CHECK_MASKS = "Check the masks, or say which they are with masks=."

_SHAPE_TOLERANCE = 0.02
_LEAST_IOU_OF_LIKE_MASKS, _COMPARED_SHAPE = 0.7, (256, 256)
_ROTATIONS = {
    stored.TURNED: "its mask did not follow its EXIF rotation, and was turned to match",
    stored.UNSURE: "its mask is taken to follow its EXIF rotation; sizes cannot tell",
    stored.SEEMS_UNTURNED: "its mask would fit better if turned; see mask_orientation",
}


class Masks(Target):
    """Reads cached masks as class numbers. Each image is an example of its rarest class.

    Args:
        of_values: A class number, or `VOID`, for each of `found.entries`.
        ignore_index: What a user's transform sees in place of `VOID`, as the loss will.
    """

    def __init__(
        self,
        found: MaskValues,
        of_values: np.ndarray,
        naming: Naming,
        candidates: Candidates,
        ignore_index: int,
    ) -> None:
        self.store, self.categories = found.store, found.masks.categories
        self.of_values, self.naming, self.classes = of_values, naming, class_names(naming)
        self.images, self.ignore_index = candidates.store, ignore_index
        counts, num_rows = of_values != VOID, len(self.store.records)
        rows, pixels = found.rows[counts], self.store.values["pixels"][counts]
        labels = of_values[counts].astype(np.int64)
        self.amounts = ClassAmounts(rows, labels, pixels, num_rows, len(self.classes), "pixels")
        self.labels = self.amounts.rarest(candidates.rows.get("train", np.empty(0, np.int64)))

    def __getstate__(self) -> dict[str, Any]:
        """Workers only paint."""
        return vars(self) | {"amounts": None, "labels": None}

    def has_mask(self, row: int) -> bool:
        return self.store.records["state"][row] == stored.ENCODED

    def paint(
        self, rows: np.ndarray, crops: np.ndarray, places: np.ndarray, out: np.ndarray
    ) -> None:
        """See `painting.paint`. Every row must have a mask."""
        from datamodules.images.masks.painting import paint

        store, blobs = self.store, self.store.blobs
        where = blobs.addresses(rows), blobs.sizes[rows]
        masks = np.column_stack((*where, store.records["shape"][rows], store.first_values[rows]))
        paint(masks, self.of_values, np.ascontiguousarray(crops), np.ascontiguousarray(places), out)

    def whole(self, row: int, shape: Sequence[int]) -> np.ndarray:
        """int16, resized to this height and width."""
        height, width = map(int, shape)
        out = np.empty((1, height, width), np.int16)
        crops, places = np.array([[1, 1, 0, 0, 1, 1, 0]]), np.array([[0, 0, height, width]])
        self.paint(np.array([row]), crops, places, out)
        return out[0]

    def parts(self, row: int, shape: tuple[int, int]) -> Parts:
        labels = self.whole(row, shape)
        return {"mask": np.where(labels == VOID, np.int32(self.ignore_index), labels)}

    def from_parts(self, row: int, parts: Parts) -> Tensor:
        """int16, with `VOID` for `ignore_index`."""
        mask = parts["mask"]
        is_ignored = mask == self.ignore_index
        with np.errstate(invalid="ignore"):
            labels = mask.astype(np.int16)
        is_class = (labels == mask) & (labels >= 0) & (labels < len(self.classes))
        if not (is_class | is_ignored).all():
            raise ValueError(
                f"the transform put {mask[~is_class & ~is_ignored][0]} in the mask, which is no "
                "class. It must not blend masks, and should pad them with "
                f"ignore_index={self.ignore_index}"
            )
        labels[is_ignored] = VOID
        return torch.from_numpy(labels)

    def content(self) -> bytes:
        return self.store.records["hash"].tobytes() + self.of_values.tobytes()

    def agree(self, row: int, other: int) -> bool:
        """Nobody draws the same outline twice, so masks that overlap well are no conflict."""
        if not self.has_mask(row) or not self.has_mask(other):
            return False
        if self.store.records["hash"][row] == self.store.records["hash"][other]:
            return True
        one, two = (self.whole(own, _COMPARED_SHAPE) for own in (row, other))
        regions = ((one == label, two == label) for label in np.union1d(one, two))
        return all((a & b).sum() >= _LEAST_IOU_OF_LIKE_MASKS * (a | b).sum() for a, b in regions)

    def to_table(self, samples: Samples) -> tuple[np.ndarray, dict[str, Any]]:
        """Pictures stay as they are, and drawn masks become a row of run lengths a category."""
        if self.categories is None:
            rows, paired = np.arange(len(samples)), samples.paired_rows
            cells = samples.as_cells(samples.paired).take(pa.array(paired, mask=paired < 0))
            columns = {"mask": cells}
        else:
            rows, columns = self._run_lengths(self.categories)
        naming = pa.array([json.dumps(list(self.naming.items()))]).dictionary_encode()
        return rows, columns | {"mask_values": naming.take(np.zeros(len(rows), np.int32))}

    def _run_lengths(self, categories: Sequence[str]) -> tuple[np.ndarray, dict[str, Any]]:
        as_drawn, shapes = copy(self), self.images.records["original_shape"]
        as_drawn.of_values = self.store.values["value"].astype(np.int16)
        rows, labels, runs = [], [], []
        for row in filter(self.has_mask, range(len(shapes))):
            mask = as_drawn.whole(row, shapes[row])
            for value in np.unique(mask[mask > 0]).tolist() or [0]:
                rows.append(row)
                labels.append(categories[value] if value else None)
                runs.append(encode_runs(mask == value) if value else "")
        cells = {"label": pa.array(labels, pa.string()), "rle": pa.array(runs, pa.large_string())}
        return np.array(rows, np.int64), cells

    def label(self, row: int) -> Any:
        """The names of the classes in the mask."""
        if not self.has_mask(row):
            return None
        first, count = self.store.first_values[row], self.store.records["num_values"][row]
        labels = np.unique(self.of_values[first : first + count])
        return tuple(self.classes[label] for label in labels if label != VOID)

    def overlay(self, row: int, shape: tuple[int, int]) -> Overlay | None:
        return Overlay(self.whole(row, shape)) if self.has_mask(row) else None

    def batch_overlays(self, batch: Any) -> Sequence[Overlay]:
        return [Overlay(mask) for mask in batch[1].cpu().numpy()]

    def histograms(self, rows: np.ndarray) -> Iterator[Histogram]:
        shares = _share_of_pixels(self.store, self.of_values > 0)[rows]
        yield Histogram(f"Share of each mask that is a class other than {self.classes[0]}", shares)


def _share_of_pixels(store: MaskStore, is_counted: np.ndarray) -> np.ndarray:
    pixels = store.values["pixels"] * is_counted
    totals = np.bincount(store.rows_of_values(), pixels, len(store.records))
    return totals / np.maximum(store.records["shape"].prod(1), 1)


def clean_masks(candidates: Candidates, found: MaskValues, distances: np.ndarray) -> None:
    """Drops the images whose masks cannot be used, and flags those that may not fit.

    Args:
        distances: How far each of `found.entries` is from its class.
    """
    store, name, records = found.store, found.masks.name, found.store.records
    shapes, image_shapes = records["shape"], candidates.store.records["original_shape"]

    def drop(issue: str, marks: np.ndarray, reason: Callable[[int], str]) -> None:
        reasons = {row: reason(row) for row in np.flatnonzero(marks).tolist()}
        candidates.drop(issue, reasons, remedy=CHECK_MASKS)

    def add(issue: str, action: Action, marks: np.ndarray, reason: Callable[[int], str]) -> None:
        for split in ANNOTATED_SPLITS:
            if (own := candidates.rows.get(split)) is not None:
                rows = own[marks[own]]
                names, why = Selection(candidates.samples.paths, rows), list(map(reason, rows))
                scores = strays[rows] if issue == STRAY_VALUES else None
                candidates.report.add(issue, action, split, names, why, scores=scores, rows=rows)

    def sizes(row: int) -> str:
        (height, width), (own_height, own_width) = image_shapes[row], shapes[row]
        return f"it is {width} x {height}, but its mask {name(row)} is {own_width} x {own_height}"

    def snapped(row: int) -> str:
        return (
            f"{name(row)} is lossy, and {strays[row]:.2%} of it has the value of no class; those "
            "pixels take the nearest class, or are ignored"
        )

    is_broken = np.isin(records["state"], (stored.BROKEN, stored.UNAVAILABLE))
    is_broken &= found.masks.is_annotated
    drop("broken mask", is_broken, lambda row: f"{name(row)}: {store.why_broken(row)}")
    is_photo = _share_of_pixels(store, distances > FAR) > 0.5
    drop("broken mask", is_photo, lambda row: f"{name(row)}: most of its pixels are of no class")
    drop("no mask", records["state"] != stored.ENCODED, lambda _: "it has none")

    # A mask at another resolution still fits, to within a pixel of its shorter side.
    scales = shapes / np.maximum(image_shapes, 1)
    tolerance = np.maximum(_SHAPE_TOLERANCE, 1 / np.maximum(shapes.min(1), 1))
    is_own = found.masks.is_annotated
    drop(MASK_SIZE, is_own & (np.ptp(scales, axis=1) > tolerance * scales.max(1)), sizes)
    is_scaled = is_own & (shapes != image_shapes).any(1)
    add(MASK_SIZE, "flagged", is_scaled, lambda row: f"{sizes(row)}; it is scaled")

    rotations = records["rotation"]
    _refuse_unturned_masks(rotations, name)
    is_unsure = np.isin(rotations, (stored.UNSURE, stored.SEEMS_UNTURNED))
    add(EXIF_ROTATION, "changed", rotations == stored.TURNED, lambda _: _ROTATIONS[stored.TURNED])
    add(EXIF_ROTATION, "flagged", is_unsure, lambda row: _ROTATIONS[rotations[row]])
    strays = _share_of_pixels(store, distances > 0)
    is_lossy = is_own & (_share_of_pixels(store, found.is_lossy) > 0)
    add(STRAY_VALUES, "flagged", is_lossy, snapped)


def _refuse_unturned_masks(rotations: np.ndarray, name: Callable[[int], str]) -> None:
    suspects = np.flatnonzero(rotations == stored.SEEMS_UNTURNED)
    if len(suspects) and len(suspects) >= np.count_nonzero(rotations == stored.UNSURE):
        raise DataError(
            f"{len(suspects):,} masks, such as {name(suspects[0])}, seem to have been drawn on "
            "their images as those are stored, before their EXIF rotation. Pass "
            "mask_orientation='stored' to turn them, or mask_orientation='upright' not to."
        )


class MaskedCrops(Source):
    """Batches of uint8 `x`, and of `y` with `VOID` around an image that does not fill the frame.

    Args:
        mask_type: int16 is a quarter of the bytes to augment or to send to a GPU.
    """

    work = "native"
    rowwise = True

    def __init__(self, reader: "Reader", view: View, masks: Masks, mask_type: type) -> None:
        self.reader, self.view, self.masks, self.mask_type = reader, view, masks, mask_type

    def read(self, step: Step) -> Any:
        channels, height, width = self.view.shape
        rows = step.rows
        pixels = buffers.empty((len(rows), height, width, channels), np.uint8)
        y = buffers.empty((len(rows), height, width), self.mask_type)
        records = self.reader.store.records[rows]
        boxes, flips, places = self.view.draw(records["shape"], step.row_draws())
        crops = np.column_stack((records["shape"], boxes, flips))
        for at in np.flatnonzero((places[:, 2:] != (height, width)).any(1)).tolist():
            pixels[at], y[at] = 0, VOID

        def fill(piece: slice) -> None:
            self.reader.crops(rows[piece], boxes[piece], flips[piece], places[piece], pixels[piece])
            self.masks.paint(rows[piece], crops[piece], places[piece], y[piece])

        step.in_pieces(fill)
        return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.from_numpy(y)


class FinishMasks(Augmentation):
    """Makes masks what a loss takes: int64, with `ignore_index` in place of `VOID`."""

    keeps_places = rowwise = True

    def __init__(self, ignore_index: int) -> None:
        self.ignore_index = ignore_index

    def apply(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        if y is None or (y.dtype == torch.int64 and self.ignore_index == VOID):
            return x, y
        if not y.is_cpu:
            return x, y.long().masked_fill(y == VOID, self.ignore_index)
        from datamodules.images.masks.painting import widen

        out = buffers.empty(y.shape, np.int64)
        widen(y.contiguous().numpy().ravel(), VOID, self.ignore_index, out.ravel())
        return x, torch.from_numpy(out)
