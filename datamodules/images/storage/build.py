"""Builds and updates the cache, decoding only what it does not hold yet.

Each build appends to one new pack. A large pack of the previous entry that is mostly still in use
is linked into the new entry as it is; what lives on in any other is copied over. Finished records
go to a journal, from which a build that was killed goes on.
"""

import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from tqdm.auto import tqdm

from datamodules.cache import Cache, Draft
from datamodules.images.listing.listing import Listing, Originals
from datamodules.images.quality.layout import SKETCH_BYTES
from datamodules.images.storage import copies, estimate, store
from datamodules.images.storage.decoders.pillow import refusing_truncated_files
from datamodules.images.storage.ingest import Policy, Preparation, ingest
from datamodules.images.storage.store import RECORD, Store, pack_name
from datamodules.loading.machine import usable_cores
from datamodules.loading.threads import map_on_threads

LAYOUT_VERSION = 3
JOURNAL = "journal.bin"
SMALLEST_LINKED_BYTES = 256 << 20
MOST_LINKED_PACKS = 7
LEAST_LIVE_SHARE = 0.75
LARGEST_CHUNK = 64
MOST_THREADS = 32  # They share one interpreter and one disk.
MOST_WAITING_BYTES = 4 << 20
ALIGNMENT = 16

_Item = tuple[np.void, np.ndarray, np.ndarray]  # A record, its bytes and its sketch.


def open_store(cache: Cache, listing: Listing, preparation: Preparation, storage: str) -> Store:
    """The cache of a listing, with a record for each of its rows, built or updated if need be."""
    settings = {"layout": LAYOUT_VERSION, "storage": storage, **asdict(preparation)}
    stamp = xxhash.xxh3_128_hexdigest(listing.originals.versions.data)

    def build(draft: Draft) -> dict[str, Any]:
        with refusing_truncated_files():
            return _build(draft, listing.originals, preparation, storage)

    return Store(cache.entry("images", listing.source, settings, stamp, build, resumable=True))


class _PackWriter:
    """Appends from any thread, while the bytes are still in the processor's cache."""

    def __init__(self, file: BinaryIO, number: int) -> None:
        self._file, self._number, self._end = file, number, file.tell()
        self._lock = threading.Lock()

    def append(self, items: Iterable[_Item]) -> None:
        """Stores each record's bytes. While another thread writes, this one draws more items."""
        waiting, waiting_bytes = [], 0
        for item in items:
            waiting.append(item)
            waiting_bytes += len(item[1])
            if waiting_bytes > MOST_WAITING_BYTES or not self._lock.locked():
                self._write(waiting)
                waiting, waiting_bytes = [], 0
        self._write(waiting)

    def _write(self, items: list[_Item]) -> None:
        with self._lock:
            for record, stored, sketch in items:
                padding = -self._end % ALIGNMENT
                record["pack"], record["offset"] = self._number, self._end + padding
                record["size"] = len(stored)
                self._end += padding + len(stored) + len(sketch)
                self._file.write(bytes(padding))
                self._file.write(stored.data)
                self._file.write(sketch.data)


def _build(
    draft: Draft, originals: Originals, preparation: Preparation, storage: str
) -> dict[str, Any]:
    policy = estimate.choose_policy(storage, originals, preparation)
    records = np.zeros(len(originals.names), RECORD)
    reusable = draft.previous is not None and draft.previous.details["policy"] == policy
    previous = Store(draft.previous) if draft.previous and reusable else None
    inherited = _adopt(records, originals, previous.records if previous else records[:0])
    linked = _link_packs(previous, records[inherited], draft.folder) if previous else []
    to_copy = inherited & ~np.isin(records["pack"], linked)
    for number, old_number in enumerate(linked):  # In rising order, so no number is reused early.
        records["pack"][inherited & ~to_copy & (records["pack"] == old_number)] = number

    resumed = _adopt(records, originals, _read_journal(draft.folder, len(linked)))
    to_copy &= ~resumed
    to_decode = np.flatnonzero(~inherited & ~resumed)
    new_bytes = estimate.stored_bytes(originals, to_decode, preparation, policy)
    new_bytes += SKETCH_BYTES * (len(to_decode) + int(to_copy.sum()))
    draft.require_space(new_bytes + int(records["size"][to_copy].sum()) + 2 * records.nbytes)

    journal_path, pack_path = draft.folder / JOURNAL, draft.folder / pack_name(len(linked))
    with pack_path.open("ab") as pack_file, journal_path.open("ab") as journal:
        pack = _PackWriter(pack_file, len(linked))
        if previous:
            moving = (records[row] for row in np.flatnonzero(to_copy))
            pack.append((old, previous.stored(old), previous.sketch(old)) for old in moving)
        for chunk in _decode_all(originals, to_decode, preparation, policy, records, pack):
            pack_file.flush()  # The journal must never be ahead of the pack.
            journal.write(records[chunk].tobytes())
            journal.flush()
    copies.settle_exact_hashes(records, originals)
    np.save(draft.folder / store.INDEX, records)
    journal_path.unlink()
    return {
        "images": len(records),
        "decoded": len(to_decode),
        "policy": policy,
        "packs": len(linked) + 1,
    }


def _adopt(records: np.ndarray, originals: Originals, known: np.ndarray) -> np.ndarray:
    """Copies in the known records of files that have not changed, and marks their rows."""
    _, rows, known_rows = np.intersect1d(originals.versions, known["version"], return_indices=True)
    records[rows] = known[known_rows]
    adopted = np.zeros(len(records), bool)
    adopted[rows] = True
    return adopted


def _link_packs(previous: Store, live: np.ndarray, folder: Path) -> list[int]:
    """The numbers of the previous packs that are now this entry's first, in order."""
    linked: list[int] = []
    for number in range(previous.entry.details["packs"]):
        path = previous.entry.folder / pack_name(number)
        live_bytes = (live["size"][live["pack"] == number] + SKETCH_BYTES).sum()
        worth_it = live_bytes >= max(SMALLEST_LINKED_BYTES, LEAST_LIVE_SHARE * path.stat().st_size)
        if worth_it and len(linked) < MOST_LINKED_PACKS:
            target = folder / pack_name(len(linked))
            target.unlink(missing_ok=True)
            try:
                os.link(path, target)
            except OSError:  # The file system has no hard links.
                shutil.copyfile(path, target)
            linked.append(number)
    return linked


def _read_journal(folder: Path, pack: int) -> np.ndarray:
    """The whole records of a killed build, if their bytes reached the pack. Else a fresh start."""
    journal, pack_path = folder / JOURNAL, folder / pack_name(pack)
    if journal.exists() and pack_path.exists():
        count = journal.stat().st_size // RECORD.itemsize
        os.truncate(journal, count * RECORD.itemsize)
        done = np.fromfile(journal, RECORD)
        ends = done["offset"] + done["size"] + SKETCH_BYTES
        if (done["pack"] == pack).all() and ends.max(initial=0) <= pack_path.stat().st_size:
            os.truncate(pack_path, ends.max(initial=0))
            return done
    journal.unlink(missing_ok=True)
    pack_path.unlink(missing_ok=True)
    return np.zeros(0, RECORD)


def _decode_all(
    originals: Originals,
    rows: np.ndarray,
    preparation: Preparation,
    policy: Policy,
    records: np.ndarray,
    pack: _PackWriter,
) -> Iterator[np.ndarray]:
    """Ingests `rows` on all cores, and yields each chunk of them when it is in the pack."""

    def decode_chunk(chunk: np.ndarray) -> np.ndarray:
        own = ((row, records[row]) for row in chunk.tolist())
        pack.append(
            (record, *ingest(originals, row, preparation, policy, record)) for row, record in own
        )
        return chunk

    workers = min(usable_cores(), MOST_THREADS)
    size = min(max(len(rows) // (16 * workers), 1), LARGEST_CHUNK)
    chunks = (rows[start : start + size] for start in range(0, len(rows), size))
    with tqdm(total=len(rows), desc="Caching images", unit="img", delay=1, leave=False) as progress:
        for chunk in map_on_threads(decode_chunk, chunks, workers, ahead=4 * workers):
            progress.update(len(chunk))
            yield chunk
