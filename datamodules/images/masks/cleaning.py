"""Drops the images whose masks cannot be used, and reports the masks that were mended."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from datamodules.images.masks import rotation
from datamodules.images.masks.labels import LabelledMasks, Strays
from datamodules.images.masks.originals import MaskListing, MaskOriginals
from datamodules.images.masks.store import BROKEN, ENCODED, MISSING, UNAVAILABLE, MaskStore
from datamodules.images.splits import ANNOTATED_SPLITS, PhotoSplitter
from datamodules.preparing.report import Action
from datamodules.preparing.split_data import Selection

MASK_SIZE, STRAY_VALUES, EXIF_ROTATION = "mask size", "stray values", "exif rotation"

_CHECK_MASKS = "Check the masks, or say which they are with masks=."
_SHAPE_TOLERANCE = 0.02
_LEAST_IOU_OF_LIKE_MASKS, _COMPARED_SHAPE = 0.7, (256, 256)
_ROTATIONS = {
    rotation.TURNED: "its mask did not follow its EXIF rotation, and was turned to match",
    rotation.PROBABLY_TURNED: "its mask fits better once turned by its EXIF rotation, and was",
    rotation.PROBABLY_FITS: "its mask is taken to follow its EXIF rotation; sizes cannot tell",
}


@dataclass(frozen=True)
class MaskCleaner:
    splitter: PhotoSplitter
    listing: MaskListing
    originals: MaskOriginals
    store: MaskStore
    strays: Strays

    def drop_unusable(self) -> None:
        splitter, store, name = self.splitter, self.store, self.originals.name
        states = store.records["state"]
        if (states[self.listing.images.rows_of("test")] == MISSING).all():
            splitter.test_is_for_predicting()
        splitter.drop(
            "no mask",
            _by_row(
                states == MISSING, lambda row: self.listing.why_no_mask.get(row, "it has none")
            ),
            _CHECK_MASKS,
            requested=self.listing.is_partly_annotated,
        )
        is_broken = np.isin(states, (BROKEN, UNAVAILABLE))
        broken = _by_row(is_broken, lambda row: f"{name(row)}: {store.why_broken(row)}")
        is_photo = self._share_of_pixels(self.strays.is_far) > 0.5
        broken |= _by_row(is_photo, lambda row: f"{name(row)}: most of its pixels are of no class")
        splitter.drop("broken mask", broken, _CHECK_MASKS)

        # A mask at another resolution still fits, to within a pixel of its shorter side.
        own, image = store.records["shape"], splitter.store.records["original_shape"]
        scales = own / np.maximum(image, 1)
        tolerance = np.maximum(_SHAPE_TOLERANCE, 1 / np.maximum(own.min(1), 1))
        is_other_shape = np.ptp(scales, axis=1) > tolerance * scales.max(1)
        splitter.drop(MASK_SIZE, _by_row(is_other_shape, self._sizes), _CHECK_MASKS)

    def flag_mended(self) -> None:
        records = self.store.records
        is_resized = (records["shape"] != self.splitter.store.records["original_shape"]).any(1)
        self._add(MASK_SIZE, "flagged", is_resized, lambda row: f"{self._sizes(row)}; it is scaled")

        def turn(row: int) -> str:
            return _ROTATIONS[int(records["rotation"][row])]

        self._add(EXIF_ROTATION, "changed", records["rotation"] == rotation.TURNED, turn)
        self._add(EXIF_ROTATION, "flagged", records["rotation"] > rotation.TURNED, turn)

        shares = self._share_of_pixels(self.strays.is_stray)

        def smear(row: int) -> str:
            if not shares[row]:
                return f"{self.originals.name(row)} is in a lossy format, which changes values"
            return (
                f"{shares[row]:.2%} of {self.originals.name(row)} has the value of no class, as "
                "JPEG or resizing leave; those pixels take the nearest class, or are ignored"
            )

        self._add(STRAY_VALUES, "flagged", (shares > 0) | records["is_lossy"], smear, shares)

    def _share_of_pixels(self, is_counted: np.ndarray) -> np.ndarray:
        store = self.store
        pixels = store.values["pixels"] * is_counted
        totals = np.bincount(store.rows_of_values(), pixels, len(store.records))
        return totals / np.maximum(store.records["shape"].prod(1), 1)

    def _sizes(self, row: int) -> str:
        height, width = self.splitter.store.records["original_shape"][row]
        own_height, own_width = self.store.records["shape"][row]
        mask = self.originals.name(row)
        return f"it is {width} x {height}, but its mask {mask} is {own_width} x {own_height}"

    def _add(
        self,
        kind: str,
        action: Action,
        is_found: np.ndarray,
        reason: Callable[[int], str],
        scores: np.ndarray | None = None,
    ) -> None:
        is_found = is_found & (self.store.records["state"] == ENCODED)
        for split, rows in self.splitter.rows.items():
            if split in ANNOTATED_SPLITS:
                found = rows[is_found[rows]]
                names = Selection(self.listing.images.originals.names, found)
                reasons = [reason(row) for row in found.tolist()]
                own = None if scores is None else scores[found]
                self.splitter.report.add(
                    kind, action, split, names, reasons, scores=own, rows=found
                )


def mask_identities(splitter: PhotoSplitter, masks: LabelledMasks) -> np.ndarray:
    """A number for each mask, equal among copies of an image whose masks say the same.

    Nobody draws the same outline twice, so masks that overlap well are no conflict.
    """
    hashes, rows = masks.store.records["hash"].copy(), splitter.rows.get("train", np.empty(0, int))
    copies = splitter.cleaner.identities[rows]
    _, firsts, groups = np.unique(copies, return_index=True, return_inverse=True)
    originals = rows[firsts[groups]]
    differs = hashes[rows] != hashes[originals]
    for row, first in zip(rows[differs].tolist(), originals[differs].tolist(), strict=True):
        own, other = (masks.whole(one, _COMPARED_SHAPE) for one in (row, first))
        regions = ((own == label, other == label) for label in np.union1d(own, other))
        if all((a & b).sum() >= _LEAST_IOU_OF_LIKE_MASKS * (a | b).sum() for a, b in regions):
            hashes[row] = hashes[first]
    return hashes


def _by_row(is_found: np.ndarray, reason: Callable[[int], str]) -> dict[int, str]:
    return {row: reason(row) for row in np.flatnonzero(is_found).tolist()}
