"""Opens the entries of a remote cache through a local folder, and adds those that it lacks."""

import shutil
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from datamodules.cache import building, entries, locks, slots
from datamodules.cache.building import EntrySpec
from datamodules.cache.checksums import CHECKSUMS, MANIFEST, DamagedCacheError
from datamodules.cache.entries import Entry, Manifest, file_names, shards_of
from datamodules.cache.fetching import DAMAGE_REPORT, REMEDY, ShardStore
from datamodules.cache.local_disk import LocalDisk, mark_used
from datamodules.cache.remote import RemoteFolder
from datamodules.cache.uploads import LATEST, Uploader
from datamodules.common.remote import concurrently
from datamodules.errors import RefusedError

_PRIVATE = 0o700  # Other users of this machine may lack the credentials.


@dataclass
class Mirror:
    """A remote cache, and the folder `disk.root` that holds what this machine uses of it.

    Attributes:
        note: Takes sentences for the summary.
    """

    remote: RemoteFolder
    disk: LocalDisk
    note: Callable[[str], None]
    _damaged_slots: set[str] = field(default_factory=set)

    def open(self, address: str, source: str, has_lock: bool = False) -> Entry | None:
        """The remote entry, with all but its bulk data on the disk. None if it is not whole."""
        try:
            return self._open(self.disk.root / address, source, has_lock)
        except DamagedCacheError as error:
            self._damaged_slots.add(address.partition("/")[0])
            self.note(str(error).removesuffix(f" {REMEDY}"))
            return None

    def add(self, spec: EntrySpec) -> Entry:
        """Builds an entry and uploads it, or keeps it here if the remote cache is read-only."""
        folder = self.disk.root / spec.slot_name() / spec.name
        slots.create_root(self.disk.root, _PRIVATE)

        def open_copy(folder: Path) -> Entry | None:
            return Entry.open(folder, spec.source, self._store(folder))

        slot, address = folder.parent, entries.address_of(folder)
        with building.lock_or_help(slot, spec, partial(slots.newest_entry, slot, open_copy)):
            # Another rank may have built it meanwhile.
            if folder.exists() and (entry := self.open(address, spec.source, has_lock=True)):
                return entry
            slots.label(slot, spec.source)
            entry = (self._upload if self._may_write(slot) else self._keep_here)(folder, spec)
            self.disk.make_room()
        return entry

    def _store(self, folder: Path, has_whole_files: bool = False) -> ShardStore:
        remote = self.remote / entries.address_of(folder)
        return ShardStore(remote, folder, self.disk, has_whole_files)

    def _open(self, folder: Path, source: str, has_lock: bool) -> Entry | None:
        remote = self.remote / entries.address_of(folder)
        sealed, report = concurrently(remote.read, (MANIFEST, DAMAGE_REPORT))
        if sealed is None:
            return None
        if (manifest := entries.read_manifest(sealed)) is None:
            raise DamagedCacheError(
                f"The cache {remote} is damaged: {MANIFEST} is not as it was written."
            )
        store, reports = self._store(folder, not manifest["sharded"]), {report}
        with suppress(FileNotFoundError):
            reports.add((folder / DAMAGE_REPORT).read_bytes())
        for shard in shards_of(manifest, manifest["shards"]) if any(reports) else ():
            if shard.name.encode() in reports:
                store.fetch(shard)
                (folder / DAMAGE_REPORT).unlink(missing_ok=True)

        def current_copy() -> Entry | None:
            copy = Entry.open(folder, source, store)
            return copy if copy and copy.manifest["checksums"] == manifest["checksums"] else None

        if (entry := current_copy()) is None:
            slots.create_root(self.disk.root, _PRIVATE)
            # The other ranks of this node wait, and share the copy.
            with nullcontext() if has_lock else locks.locked(folder.parent):
                entry = current_copy() or self._download(store, manifest, source)
            self.disk.make_room()
        mark_used(folder)
        if entry.store and entry.is_small:
            bulk = shards_of(entry.manifest, file_names(entry.manifest, bulk=True))
            concurrently(lambda shard: len(store.read(shard)), bulk)
        return entry

    def _download(self, store: ShardStore, manifest: Manifest, source: str) -> Entry:
        folder, names = store.folder, file_names(manifest, bulk=False)
        is_in_use = not locks.remove_unless_leased(folder / CHECKSUMS)
        if is_in_use and (entry := Entry.open(folder, source, store)):
            return entry  # Another job's build of the same source is as good.
        locks.remove(folder)
        if source:
            slots.label(folder.parent, source)
        self.disk.make_room(sum(shard.size for shard in shards_of(manifest, names)), recount=False)
        try:
            concurrently(lambda name: store.join(shards_of(manifest, [name]), folder / name), names)
            (folder / MANIFEST).write_bytes(entries.sealed(manifest | {"sharded": True}))
            if entry := Entry.open(folder, source, store):
                return entry
            raise DamagedCacheError(f"The cache {store.remote} is damaged: its files disagree.")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _may_write(self, slot: Path) -> bool:
        """Finds out by labelling the remote slot, before anything is built."""
        remote, labels = self.remote / slot.name, (slots.SOURCE, slots.TAG)
        with suppress(RefusedError):
            concurrently(lambda name: remote.write(name, (slot / name).read_bytes()), labels)
            return True
        return False

    def _keep_here(self, folder: Path, spec: EntrySpec) -> Entry:
        self.note(
            f"The cache {self.remote} is read-only, so what it lacks is kept in {self.disk.root}."
        )
        open_whole = partial(Entry.open, source=spec.source)
        find_previous = partial(slots.newest_entry, folder.parent, open_whole)
        return open_whole(folder) or building.build(folder, spec, find_previous)

    def _upload(self, folder: Path, spec: EntrySpec) -> Entry:
        slot, remote, previous = folder.parent, self.remote / folder.parent.name, None
        latest = (remote.read(LATEST) or b"").decode("ascii", "replace")
        if latest != folder.name and slots.ENTRY_NAME.fullmatch(latest):
            previous = self.open(f"{slot.name}/{latest}", spec.source, has_lock=True)
        with closing(Uploader(remote, slot, self.disk)) as uploader:
            if slot.name in self._damaged_slots:
                uploader.upload_all_again()
            entry = building.build(folder, spec, lambda: previous, uploader)
        return replace(entry, store=self._store(folder))
