"""The cache of a set's masks. It holds their values as found, whatever the classes are."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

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
from datamodules.errors import DataError
from datamodules.images.formats import Unavailable, Unreadable
from datamodules.images.listing.listing import Listing, Originals
from datamodules.images.masks import colours, rotation, runs
from datamodules.images.masks.originals import NO_MASK, MaskOriginals
from datamodules.images.masks.pictures import MaskPictures
from datamodules.images.storage.build import MOST_THREADS
from datamodules.images.storage.decoders.pillow import refusing_truncated_files
from datamodules.images.storage.header import read_header
from datamodules.images.storage.moved import RowContents

LAYOUT_VERSION = 2
_RECORDS, _VALUES = "records.npy", "values.npy"
_MOST_VALUES = 50_000
_SMALLEST_UNIT, _MOST_UNITS = 32, 256

# What a row's blob holds: nothing, `runs.Runs.encoded`, or a reason as text for the last two.
MISSING, ENCODED, BROKEN, UNAVAILABLE = range(4)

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
        ("inner_pixels", np.int32),
        ("palette_index", np.int32),  # -1 without a palette.
    ]
)


class MaskStore:
    """A record and a blob for each row of a listing. It pickles as its paths."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.blobs = entry, Blobs(entry)
        self.records, self.values = entry.mapped(_RECORDS).array, entry.mapped(_VALUES).array
        counts = self.records["num_values"]
        self.first_values = np.cumsum(counts, dtype=np.int64) - counts

    def rows_of_values(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.records)), self.records["num_values"])

    def why_broken(self, row: int) -> str:
        return self.blobs[row].tobytes().decode(errors="replace")

    def refuse_empty(self, masks: MaskOriginals) -> None:
        if not len(self.values):
            broken = np.flatnonzero(self.records["state"] != MISSING)[:1].tolist()
            example = "".join(f" {masks.name(row)}: {self.why_broken(row)}." for row in broken)
            raise DataError(f"No image has a mask that can be read.{example} Check masks=.")

    def __reduce__(self) -> tuple[Any, ...]:
        return MaskStore, (self.entry,)


def open_masks(cache: Cache, images: Listing, masks: MaskOriginals) -> MaskStore:
    """Built or updated if need be. A mask is turned like its image, so it depends on that too."""
    versions = np.column_stack((images.originals.versions, masks.versions))

    def is_same(entry: Entry, row: int, record: np.void) -> bool:
        if masks.versions[row] == NO_MASK:
            return record["state"] == MISSING
        try:
            return _file_hash(images.originals.read(row), masks, row) == record["file_hash"]
        except Unreadable:
            return False

    def store_for(retry: str | None) -> MaskStore:
        joined = _joined_versions(images.originals, masks, slice(None))
        content = None if retry else RowContents(images.source, joined, _RECORDS, is_same)
        stamp = [xxhash.xxh3_128_hexdigest(versions.data), retry]
        build = partial(_build, images.originals, masks, versions, retry)
        with refusing_truncated_files():
            settings = {"layout": LAYOUT_VERSION}
            return MaskStore(
                cache.entry("masks", images.source, settings, stamp, build, (), content)
            )

    store = store_for(None)
    if cache.listings.are_recalled:
        return store
    for row in np.flatnonzero(store.records["state"] == UNAVAILABLE).tolist():
        record = np.zeros(1, RECORD)[0]
        _ingest(images.originals, masks, row, record)
        if record["state"] != UNAVAILABLE:
            return store_for(store.entry.key)
    return store


@dataclass(frozen=True)
class _UnitBuilder:
    inbox: Path
    images: Originals
    masks: MaskOriginals

    def __call__(self, rows: slice) -> UnitResult:
        records, values = np.zeros(rows.stop - rows.start, RECORD), []
        records["version"] = _joined_versions(self.images, self.masks, rows)

        def blobs() -> Iterator[bytes | np.ndarray]:
            for row, record in enumerate(records, rows.start):
                blob, own_values = _ingest(self.images, self.masks, row, record)
                values.append(own_values)
                yield blob

        with refusing_truncated_files():  # A worker elsewhere has a setting of its own.
            pack = write_blobs(self.inbox, blobs())
        return UnitResult({_RECORDS: records, _VALUES: np.concatenate(values)}, blobs=pack)


def _build(
    images: Originals, masks: MaskOriginals, versions: np.ndarray, retry: str | None, draft: Draft
) -> dict[str, Any]:
    unit_size = max(1 << (len(versions) // _MOST_UNITS).bit_length(), _SMALLEST_UNIT)
    units = [
        Unit([xxhash.xxh3_128_hexdigest(versions[rows].data), retry], rows)
        for rows in stable_groups(images.versions, unit_size)
    ]
    total = sum(unit.task.stop - unit.task.start for unit in units if not draft.knows(unit.key))
    with tqdm(total=total, desc="Caching masks", unit="mask", delay=1, leave=False) as bar:
        draft.build_units(
            units,
            _UnitBuilder(draft.inbox, images, masks),
            threads=MOST_THREADS,
            on_result=lambda result: bar.update(len(result.arrays[_RECORDS])),
            share=retry is None,  # It may be the other machines that cannot read them.
        )
    return {"masks": len(versions)}


def _joined_versions(images: Originals, masks: MaskOriginals, rows: slice) -> np.ndarray:
    return images.versions[rows] * np.uint64(3) + masks.versions[rows]


def _file_hash(image: bytes, masks: MaskOriginals, row: int) -> int:
    """The version of a mask that is drawn from annotations already stands for its content."""
    mask = masks.file(row) if isinstance(masks, MaskPictures) else masks.versions[row].tobytes()
    return xxhash.xxh3_64_intdigest(mask, xxhash.xxh3_64_intdigest(image))


def _ingest(
    images: Originals, masks: MaskOriginals, row: int, record: np.void
) -> tuple[bytes | np.ndarray, np.ndarray]:
    """Fills in `record`, and returns the blob and the distinct values."""
    if masks.versions[row] == NO_MASK:
        return b"", np.empty(0, VALUE)
    try:
        image = images.read(row)
        record["file_hash"] = _file_hash(image, masks, row)
        header = read_header(image)
        mask = masks.read(row, header.shape)
        pixels, record["rotation"] = rotation.turned_like_image(mask, header, image)
        found = runs.encode(pixels)
        if len(found.values) > _MOST_VALUES:
            raise Unreadable(f"it has {len(found.values):,} different values, as a photo does")
    except Unreadable as reason:
        record["state"] = UNAVAILABLE if isinstance(reason, Unavailable) else BROKEN
        return str(reason).encode(errors="replace"), np.empty(0, VALUE)

    values = np.zeros(len(found.values), VALUE)
    values["pixels"], values["inner_pixels"] = found.pixels, found.inner_pixels
    if mask.meanings is not None:
        values["value"], values["palette_index"] = mask.meanings[found.values], found.values
    else:
        values["value"] = colours.from_packed(found.values) if mask.is_colour else found.values
        values["palette_index"] = -1
    record["state"], record["is_lossy"] = ENCODED, mask.is_lossy
    record["shape"], record["num_values"] = pixels.shape, len(values)
    seed = xxhash.xxh3_64_intdigest(values["value"].tobytes())
    record["hash"] = xxhash.xxh3_64_intdigest(found.encoded.data, seed)
    return found.encoded, values
