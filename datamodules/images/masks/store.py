"""The cache of a set's masks. It holds their values as found, whatever the classes are.

A mask is stored as runs of equal pixels, so it is small at any size, and a crop of it is painted by
runs. The encoding is int32. It starts with the number of the first run of each row, and the number
of all runs. Then come two numbers for each run: the column after its last, and the place of its
value among the mask's distinct values.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from tqdm.auto import tqdm

from datamodules.cache import (
    Blobs,
    Cache,
    Draft,
    Entry,
    Unit,
    UnitResult,
    stable_groups,
    write_blobs,
)
from datamodules.common.limits import MAX_CLASSES
from datamodules.images.formats import Unavailable, Unreadable
from datamodules.images.masks import colours
from datamodules.images.masks.originals import COMPARED_SIDE, MaskOriginals, RawMask, fits_better
from datamodules.images.samples.originals import Originals
from datamodules.images.storage.build import MOST_THREADS
from datamodules.images.storage.decode import Header, decode, read_header
from datamodules.images.storage.decoders.orientation import UPRIGHT, upright
from datamodules.images.storage.moved import RowContents

MaskOrientation = Literal["upright", "stored"]

LAYOUT_VERSION = 5
_RECORDS, _VALUES = "records.npy", "values.npy"
_SMALLEST_UNIT, _MOST_UNITS = 32, 256
# A photo has very many values, or many and hardly any region of one.
_MOST_VALUES, _MANY_VALUES, _LEAST_INNER_SHARE = 5 * MAX_CLASSES, 256, 0.1

# What a row's blob holds: nothing, its runs, or a reason as text for the last two.
MISSING, ENCODED, BROKEN, UNAVAILABLE = range(4)
# How a mask lies on an image with an EXIF rotation. Where sizes cannot tell, it is left as it is.
FITS, TURNED, UNSURE, SEEMS_UNTURNED = range(4)

RECORD = np.dtype(
    [
        ("hash", np.uint64),
        ("version", np.uint64),  # Of the image and the mask together, from the listing.
        ("file_hash", np.uint64),  # Likewise of their bytes.
        ("shape", np.int32, 2),
        ("num_values", np.int32),
        ("state", np.uint8),
        ("rotation", np.uint8),
        ("is_lossy", np.bool_),
    ],
    align=True,
)
# One of a mask's distinct values.
VALUE = np.dtype(
    [
        ("value", np.int64),  # See `colours`.
        ("pixels", np.int32),
        ("inner_pixels", np.int32),  # Those that have the same value on all four sides.
        ("palette_index", np.int32),  # -1 without a palette.
        ("ramp_share", np.float32),  # Of its runs, those between a smaller and a larger number.
    ]
)


class MaskStore:
    """A record and a blob for each sample. It pickles as its paths."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.blobs = entry, Blobs(entry)
        self.records, self.values = entry.mapped(_RECORDS).array, entry.mapped(_VALUES).array
        counts = self.records["num_values"]
        self.first_values = np.cumsum(counts, dtype=np.int64) - counts

    def rows_of_values(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.records)), self.records["num_values"])

    def why_broken(self, row: int) -> str:
        return self.blobs[row].tobytes().decode(errors="replace")

    def __reduce__(self) -> tuple[Any, ...]:
        return MaskStore, (self.entry,)


@dataclass(frozen=True)
class MaskReader:
    """Reads and encodes the masks. A mask is turned like its image, so it depends on that too.

    Attributes:
        is_blank: Marks the samples without a mask that get one of the value 0.
        orientation: How masks lie on images with an EXIF rotation, where sizes cannot tell.
    """

    images: Originals
    masks: MaskOriginals
    is_blank: np.ndarray
    orientation: MaskOrientation | None

    def versions(self, rows: slice = slice(None)) -> np.ndarray:
        masks = self.masks
        own = np.where(masks.is_annotated[rows], masks.versions[rows], self.is_blank[rows])
        return self.images.versions[rows] * np.uint64(3) + own

    def build_unit(self, inbox: Path, rows: slice) -> UnitResult:
        records, values = np.zeros(rows.stop - rows.start, RECORD), []
        records["version"] = self.versions(rows)

        def blobs() -> Iterator[bytes | np.ndarray]:
            for row, record in enumerate(records, rows.start):
                blob, own_values = self.ingest(row, record)
                values.append(own_values)
                yield blob

        pack = write_blobs(inbox, blobs())
        return UnitResult({_RECORDS: records, _VALUES: np.concatenate(values)}, blobs=pack)

    def is_same(self, entry: Entry, row: int, record: np.void) -> bool:
        if not self._has_mask(row):
            return record["state"] == MISSING
        try:
            return self._file_hash(row, self.images.read(row)) == record["file_hash"]
        except Unreadable:
            return False

    def ingest(self, row: int, record: np.void) -> tuple[bytes | np.ndarray, np.ndarray]:
        """Fills in `record`, and returns the blob and the distinct values."""
        if not self._has_mask(row):
            return b"", np.empty(0, VALUE)
        try:
            image = self.images.read(row)
            record["file_hash"], header = self._file_hash(row, image), read_header(image)
            if self.is_blank[row]:
                mask = RawMask(np.zeros(header.shape, np.uint8), is_upright=True)
            else:
                mask = self.masks.read(row, header.shape)
            pixels, record["rotation"] = self._turned_like_image(mask, header, image)
            encoded, values = encode(pixels)
            is_noise = values["inner_pixels"].sum() < _LEAST_INNER_SHARE * pixels.size
            if len(values) > (_MANY_VALUES if is_noise else _MOST_VALUES):
                raise Unreadable(
                    f"it has {len(values):,} different values, as a photo does. If it is a "
                    "cut-out, pass mask_mode='alpha'"
                )
        except Unreadable as reason:
            record["state"] = UNAVAILABLE if isinstance(reason, Unavailable) else BROKEN
            return str(reason).encode(errors="replace"), np.empty(0, VALUE)

        if mask.palette is not None:
            values["palette_index"], values["ramp_share"] = values["value"], 0
            values["value"] = mask.palette[values["value"]]
        elif mask.is_colour:
            values["value"] = colours.from_packed(values["value"])
        record["state"], record["is_lossy"] = ENCODED, mask.is_lossy
        record["shape"], record["num_values"] = pixels.shape, len(values)
        seed = xxhash.xxh3_64_intdigest(values["value"].tobytes())
        record["hash"] = xxhash.xxh3_64_intdigest(encoded.data, seed)
        return encoded, values

    def _has_mask(self, row: int) -> bool:
        return self.masks.is_annotated[row] or self.is_blank[row]

    def _file_hash(self, row: int, image: bytes) -> int:
        mask = b"" if self.is_blank[row] else self.masks.content(row)
        return xxhash.xxh3_64_intdigest(mask, xxhash.xxh3_64_intdigest(image))

    def _turned_like_image(
        self, mask: RawMask, header: Header, image: bytes
    ) -> tuple[np.ndarray, int]:
        pixels, (height, width) = mask.pixels, header.shape
        if header.orientation == UPRIGHT or mask.is_upright:
            return pixels, FITS
        turned = upright(pixels.copy(), header.orientation)[..., 0]
        if turned.shape != pixels.shape and height != width:
            fits = (pixels.shape[0] > pixels.shape[1]) == (height > width)
            return (pixels, FITS) if fits else (turned, TURNED)
        if self.orientation == "upright" or np.array_equal(turned, pixels):
            return pixels, FITS
        if self.orientation == "stored":
            return turned, TURNED
        photo = decode(image, COMPARED_SIDE).pixels
        return pixels, SEEMS_UNTURNED if fits_better(turned, pixels, photo) else UNSURE


def encode(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The runs of a mask, and a `VALUE` for each of its distinct numbers."""
    height, width = mask.shape
    is_last = np.ones(mask.shape, bool)
    np.not_equal(mask[:, 1:], mask[:, :-1], out=is_last[:, :-1])
    ends = np.flatnonzero(is_last) + 1
    starts = np.concatenate(([0], ends[:-1]))
    numbers, places = np.unique(mask[starts // width, starts % width], return_inverse=True)
    steps = np.sign(np.diff(places, prepend=places[0], append=places[-1]))

    is_inner = ~is_last
    is_inner[:, 1:] &= ~is_last[:, :-1]
    is_as_above = mask[1:] == mask[:-1]
    is_inner[1:] &= is_as_above
    is_inner[:-1] &= is_as_above
    inner_pixels = np.add.reduceat(is_inner.ravel(), starts, dtype=np.int32)
    values = np.zeros(len(numbers), VALUE)
    values["value"], values["palette_index"] = numbers, -1
    values["pixels"] = np.bincount(places, ends - starts)
    values["inner_pixels"] = np.bincount(places, inner_pixels)
    values["ramp_share"] = np.bincount(places, steps[:-1] == steps[1:]) / np.bincount(places)

    first_runs = starts.searchsorted(np.arange(height + 1) * width)
    runs = np.column_stack(((ends - 1) % width + 1, places))
    return np.concatenate((first_runs, runs.ravel()), dtype=np.int32), values


def open_masks(cache: Cache, source: str, reader: MaskReader, only_alpha: bool) -> MaskStore:
    """Built or updated if need be."""
    versions = reader.versions()
    settings = {"layout": LAYOUT_VERSION, "alpha": only_alpha, "orientation": reader.orientation}

    def store_for(retry: str | None) -> MaskStore:
        content = None if retry else RowContents(source, versions, _RECORDS, reader.is_same)
        stamp = [xxhash.xxh3_128_hexdigest(versions.data), retry]
        build = partial(_build, reader, versions, retry)
        return MaskStore(cache.entry("masks", source, settings, stamp, build, (), content))

    store = store_for(None)
    if cache.listings.are_recalled:
        return store
    for row in np.flatnonzero(store.records["state"] == UNAVAILABLE).tolist():
        record = np.zeros(1, RECORD)[0]
        reader.ingest(row, record)
        if record["state"] != UNAVAILABLE:
            return store_for(store.entry.key)
    return store


def _build(
    reader: MaskReader, versions: np.ndarray, retry: str | None, draft: Draft
) -> dict[str, Any]:
    reader.masks.check()
    unit_size = max(1 << (len(versions) // _MOST_UNITS).bit_length(), _SMALLEST_UNIT)
    units = [
        Unit([xxhash.xxh3_128_hexdigest(versions[rows].data), retry], rows)
        for rows in stable_groups(reader.images.versions, unit_size)
    ]
    total = sum(unit.task.stop - unit.task.start for unit in units if not draft.knows(unit.key))
    with tqdm(total=total, desc="Caching masks", unit="mask", delay=1, leave=False) as bar:
        draft.build_units(
            units,
            partial(reader.build_unit, draft.inbox),
            threads=MOST_THREADS,
            on_result=lambda result: bar.update(len(result.arrays[_RECORDS])),
            share=retry is None,  # It may be the other machines that cannot read them.
        )
    return {"masks": len(versions)}
