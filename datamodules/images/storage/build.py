"""Opens the cache of a listing. Its units are runs of images, each decoded by one thread."""

import getpass
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import xxhash
from tqdm.auto import tqdm

from datamodules.cache import (
    Cache,
    Draft,
    Entry,
    Unit,
    UnitResult,
    digest,
    stable_groups,
    write_blobs,
)
from datamodules.images.formats import NO_PERMISSION, Unavailable, Unreadable, format_of
from datamodules.images.quality.layout import SKETCH_BYTES
from datamodules.images.samples.originals import Originals
from datamodules.images.storage import copies
from datamodules.images.storage.decode import decode, read_header
from datamodules.images.storage.ingest import (
    DecodeSettings,
    Policy,
    encoding_for,
    ingest,
    unreadable,
)
from datamodules.images.storage.moved import RowContents
from datamodules.images.storage.store import INDEX, PIXELS, SKETCHES, UNREADABLE, Store, record_type
from datamodules.loading.threads import map_on_threads

LAYOUT_VERSION = 8
MOST_THREADS = 32  # They share one interpreter and one disk.
FEWEST_UNITS, SMALLEST_UNIT, LARGEST_UNIT = 64, 4, 2048
LARGEST_AUTO_RAW_BYTES = 4_000_000_000
# The size of a cache is estimated from a sample of headers.
_FEWEST_SAMPLES, _MOST_SAMPLES, _SAMPLING_THREADS = 4, 200, 8
_JPEG_SHARE = 0.15  # Of the pixels' size, for a detailed photo at the default quality.
_INDEX_SHARE = 0.15  # Of a JPEG's size.
# Stands in for the version of a file that this user may not read, so that they get an entry of
# their own in place of one with its pixels.
DENIED_VERSION = 0
_UNIT_RECORDS = "unit-records.npy"  # As the index, before copies are told apart.


def open_store(
    cache: Cache, source: str, originals: Originals, decoding: DecodeSettings, storage: str
) -> Store:
    """The cache of some images, with a record for each, built or updated if need be."""
    settings = {"layout": LAYOUT_VERSION, "storage": storage, **asdict(decoding)}

    def store_for(versions: np.ndarray, retry: Any = None, content: Any = None) -> Store:
        stamp = [xxhash.xxh3_128_hexdigest(versions.data), retry]
        build = partial(_build, originals, versions, decoding, storage)
        bulk = (SKETCHES, _UNIT_RECORDS)
        return Store(cache.entry("images", source, settings, stamp, build, bulk, content))

    versions = originals.versions
    content = RowContents(
        source, versions, INDEX, partial(_is_same, originals, lru_cache(1)(Store))
    )
    store = store_for(versions, content=content)
    # What a user has read, they may still read: new permissions give a file a new version.
    if store.entry.details["read_by"] != _user() and len(denied := originals.denied()):
        versions = versions.copy()
        versions[denied] = DENIED_VERSION
        store = store_for(versions)
    missed = np.flatnonzero(store.records["unavailable"]).tolist()
    if (
        missed
        and not cache.listings.are_recalled
        and any(_is_available(originals, row) for row in missed)
    ):
        store = store_for(versions, retry=[store.entry.key, _user()])
    return store


def _user() -> str:
    """Stands for all that decides which files this process may read."""
    if sys.platform == "win32":
        return digest(getpass.getuser())
    return digest([os.geteuid(), os.getegid(), sorted(os.getgroups())])


def _is_same(
    originals: Originals,
    store_of: Callable[[Entry], Store],
    entry: Entry,
    row: int,
    record: np.void,
) -> bool:
    """A file without an image has no hash, but is as good as another with the same fault."""
    try:
        data = originals.read(row)
        if record["encoding"] == UNREADABLE:
            decode(data)
    except Unreadable as reason:
        return (
            record["encoding"] == UNREADABLE
            and not isinstance(reason, Unavailable)
            and str(reason) == store_of(entry).why_unreadable(row)
        )
    return xxhash.xxh3_64_intdigest(data) == record["file_hash"]


def _is_available(originals: Originals, row: int) -> bool:
    try:
        decode(originals.read(row))
    except Unreadable as reason:
        return not isinstance(reason, Unavailable)
    return True


@dataclass(frozen=True)
class _UnitBuilder:
    """Builds a run of images. Those that the previous entry holds are copied, and not decoded.

    Attributes:
        previous_rows: Each image's row in `previous`, or -1.
    """

    inbox: Path
    originals: Originals
    versions: np.ndarray
    decoding: DecodeSettings
    policy: Policy
    previous: Store | None
    previous_rows: np.ndarray

    def __call__(self, run: slice) -> UnitResult:
        records = np.zeros(run.stop - run.start, record_type(self.decoding.channels))
        sketches = np.zeros((len(records), SKETCH_BYTES), np.uint8)
        blobs = write_blobs(self.inbox, self._blobs(run, records, sketches))
        return UnitResult({_UNIT_RECORDS: records, SKETCHES: sketches}, blobs=blobs)

    def __getstate__(self) -> dict[str, Any]:
        # Another machine may not see the previous entry. Decoding gives it the same bytes.
        return vars(self) | {"previous": None, "previous_rows": None}

    def _blobs(self, run: slice, records: np.ndarray, sketches: np.ndarray) -> Iterator[np.ndarray]:
        """Yields each image's bytes, and fills in its record and its sketch."""
        records["version"] = self.versions[run]
        for at, row in enumerate(range(run.start, run.stop)):
            if self.previous and (old := int(self.previous_rows[row])) >= 0:
                records[at], sketches[at] = self.previous.records[old], self.previous.sketches[old]
                yield self.previous.blobs[old]
            elif self.versions[row] == DENIED_VERSION:  # Not to be retried: the version says it.
                yield unreadable(records[at], Unreadable(NO_PERMISSION))
            else:
                yield ingest(
                    self.originals, row, self.decoding, self.policy, records[at], sketches[at]
                )


def _build(
    originals: Originals, versions: np.ndarray, decoding: DecodeSettings, storage: str, draft: Draft
) -> dict[str, Any]:
    policy = _choose_policy(storage, originals, decoding)
    previous = None
    if draft.previous and draft.previous.details["policy"] == policy:
        previous = Store(draft.previous)
    previous_rows, to_retry = _find_in(previous, versions)
    units, is_new = [], np.zeros(len(versions), bool)
    for run in stable_groups(originals.versions, _unit_size(len(versions))):
        retry = previous.entry.key if previous and to_retry[run].any() else None
        units.append(Unit([policy, xxhash.xxh3_128_hexdigest(versions[run].data), retry], run))
        is_new[run] = not draft.knows(units[-1].key)

    to_decode = np.flatnonzero(is_new & (previous_rows < 0))
    needed = _estimate_bytes(originals, to_decode, decoding, policy)
    if previous:
        needed += int(previous.blobs.sizes[previous_rows[is_new & (previous_rows >= 0)]].sum())
    row_bytes = SKETCH_BYTES + 2 * record_type(decoding.channels).itemsize
    draft.require_space(needed + len(versions) * row_bytes)
    work = _UnitBuilder(draft.inbox, originals, versions, decoding, policy, previous, previous_rows)
    with tqdm(total=is_new.sum(), desc="Caching images", unit="img", delay=1, leave=False) as bar:
        draft.build_units(
            units,
            work,
            threads=MOST_THREADS,
            on_result=lambda result: bar.update(len(result.arrays[SKETCHES])),
            share=not to_retry.any(),  # It may be the other machines that cannot read them.
        )

    np.save(draft.folder / INDEX, draft.mapped(_UNIT_RECORDS).array)
    records = np.load(draft.folder / INDEX, mmap_mode="r+")
    if previous:
        kept = previous_rows >= 0
        records["exact_hash"][kept] = previous.records["exact_hash"][previous_rows[kept]]
    copies.settle_exact_hashes(records, originals)
    records.flush()
    is_all_own = previous is None or previous.entry.details["read_by"] == _user()
    return {
        "images": len(records),
        "decoded": len(to_decode),
        "policy": policy,
        "read_by": _user() if is_all_own else None,
    }


def _find_in(previous: Store | None, versions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's row in the previous entry or -1, and whether it was unavailable then."""
    previous_rows, to_retry = np.full(len(versions), -1), np.zeros(len(versions), bool)
    if previous:
        known = previous.records
        _, rows, known_rows = np.intersect1d(versions, known["version"], return_indices=True)
        to_retry[rows] = known["unavailable"][known_rows]
        previous_rows[rows] = np.where(to_retry[rows], -1, known_rows)
    return previous_rows, to_retry


def _unit_size(images: int) -> int:
    """A power of two, so that it seldom changes as a set grows. It is the same on any machine."""
    wanted = min(max(images // FEWEST_UNITS, SMALLEST_UNIT), LARGEST_UNIT)
    return 1 << (wanted.bit_length() - 1)


def _choose_policy(storage: str, originals: Originals, decoding: DecodeSettings) -> Policy:
    """What "auto" means for this data. Nothing about the machine counts."""
    if decoding.full_depth:
        return "raw"
    if storage != "auto":
        return cast(Policy, storage)
    raw_bytes = _estimate_bytes(originals, np.arange(len(originals.names)), decoding, "raw")
    return "raw" if raw_bytes <= LARGEST_AUTO_RAW_BYTES else "mixed"


def _estimate_bytes(
    originals: Originals, rows: np.ndarray, decoding: DecodeSettings, policy: Policy
) -> int:
    """How much the cache needs for these images."""

    def stored_bytes(row: int) -> float:
        try:
            data = originals.read(row)
            header = read_header(data)
            shape = decoding.stored_shape(*header.shape)
        except Exception:  # The decode will say what is wrong with it.
            return 0
        kind = format_of(data)
        if policy == "none":
            return len(data) * _INDEX_SHARE if kind == "JPEG" else 0
        channels = header.channels if decoding.channels == 3 else decoding.channels
        depth = header.depth if decoding.value_range is None else 1
        size = shape[0] * shape[1] * channels * depth
        if encoding_for(policy, kind, depth, shape) == PIXELS:
            return size
        is_kept = kind == "JPEG" and shape == header.shape
        return len(data) * (1 + _INDEX_SHARE) if is_kept else size * _JPEG_SHARE

    if not len(rows):
        return 0
    count = min(_FEWEST_SAMPLES + len(rows) // 50, _MOST_SAMPLES, len(rows))
    sample = rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)].tolist()
    sizes = list(map_on_threads(stored_bytes, sample, _SAMPLING_THREADS, ahead=_SAMPLING_THREADS))
    return int(np.mean(sizes) * len(rows))
