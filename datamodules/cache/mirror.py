"""Opens the entries of a remote cache through a local folder, and builds those that it lacks.

An entry's shards are uploaded first, and its manifest last. So jobs need no lock in common, and an
upload that is under way, or was cut off, is never taken for an entry.
"""

import shutil
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from datamodules.cache import building, entries, locks, slots
from datamodules.cache.building import Recipe
from datamodules.cache.checksums import CHECKSUMS, MANIFEST, DamagedCacheError
from datamodules.cache.entries import Entry, Manifest, file_names, shards_of
from datamodules.cache.fetching import DAMAGE_REPORT, REMEDY, ShardStore
from datamodules.cache.local_disk import LocalDisk, mark_used
from datamodules.cache.remote import RemoteFolder, Uploader
from datamodules.common.remote import concurrently
from datamodules.errors import RefusedError

_LATEST = "latest"  # In a remote slot, it names the entry that was uploaded last.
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

    def manifests(self, kind: str) -> dict[str, Manifest]:
        def addresses_in(slot: str) -> list[str]:
            names = filter(slots.ENTRY_NAME.fullmatch, (self.remote / slot).sizes())
            return [f"{slot}/{name}" for name in names]

        def read(address: str) -> Manifest | None:
            with suppress(RefusedError):
                return entries.read_manifest((self.remote / address).read(MANIFEST))
            return None

        names = [slot for slot in self.remote.sizes() if slot.rpartition("-")[0] == kind]
        addresses = [address for some in concurrently(addresses_in, names) for address in some]
        found = zip(addresses, concurrently(read, addresses), strict=True)
        return {address: manifest for address, manifest in found if manifest}

    def open(self, address: str, source: str, has_lock: bool = False) -> Entry | None:
        """The remote entry, with all but its bulk data on the disk. None if it is not whole."""
        try:
            return self._open(self.disk.root / address, source, has_lock)
        except DamagedCacheError as error:
            self._damaged_slots.add(address.partition("/")[0])
            self.note(str(error).removesuffix(f" {REMEDY}"))
            return None

    def add(self, recipe: Recipe) -> Entry:
        """Builds an entry and uploads it, or keeps it here if the remote cache is read-only."""
        slot = self.disk.root / recipe.slot_name()
        folder, address = slot / recipe.name, f"{slot.name}/{recipe.name}"
        slots.create_root(self.disk.root, _PRIVATE)
        open_copy = partial(self._open_copy, source=recipe.source)
        with building.turn_to_build(slot, recipe, partial(slots.newest_entry, slot, open_copy)):
            # Another rank may have built it meanwhile.
            if folder.exists() and (entry := self.open(address, recipe.source, has_lock=True)):
                return entry
            slots.label(slot, recipe.source)
            entry = self._upload(folder, recipe) if self._may_write(slot) else None
            entry = entry or self._keep_here(folder, recipe)
            self.disk.make_room()
        return entry

    def _open(self, folder: Path, source: str, has_lock: bool) -> Entry | None:
        remote = self.remote / entries.address_of(folder)
        sealed, report = concurrently(remote.read, (MANIFEST, DAMAGE_REPORT))
        if sealed is None:
            return None
        if (manifest := entries.read_manifest(sealed)) is None:
            raise DamagedCacheError(
                f"The cache {remote} is damaged: {MANIFEST} is not as it was written."
            )
        store = ShardStore(remote, folder, self.disk, has_whole_files=not manifest["sharded"])
        reports = {report} - {None}
        with suppress(FileNotFoundError):
            reports.add((folder / DAMAGE_REPORT).read_bytes())
        for shard in shards_of(manifest) if reports else ():
            if shard.name.encode() in reports:
                store.fetch(shard)
                (folder / DAMAGE_REPORT).unlink(missing_ok=True)

        entry = Entry.open(folder, source, store)
        if entry is None or entry.manifest["checksums"] != manifest["checksums"]:
            del entry
            slots.create_root(self.disk.root, _PRIVATE)
            # The other ranks of this node wait, and share the copy.
            with nullcontext() if has_lock else locks.locked(folder.parent):
                entry = self._download(store, manifest, source)
            self.disk.make_room()
        mark_used(folder)
        if entry.store and entry.is_small:
            bulk = shards_of(entry.manifest, file_names(entry.manifest, bulk=True))
            concurrently(lambda shard: len(store.read(shard)), bulk)
        return entry

    def _download(self, store: ShardStore, manifest: Manifest, source: str) -> Entry:
        folder = store.folder
        if entry := Entry.open(folder, source, store):
            # Another job's build of the same source is as good, and it may be in use here.
            is_same = entry.manifest["checksums"] == manifest["checksums"]
            del entry
            if is_same or not locks.remove_unless_leased(folder / CHECKSUMS):
                return Entry.open(folder, source, store) or self._download(store, manifest, source)
        locks.remove(folder)
        if source:
            slots.label(folder.parent, source)

        def download(name: str) -> None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
            store.join(shards_of(manifest, [name]), folder / name)

        names = file_names(manifest, bulk=False)
        self.disk.make_room(sum(shard.size for shard in shards_of(manifest, names)), recount=False)
        try:
            concurrently(download, names)
            (folder / MANIFEST).write_bytes(entries.sealed(manifest | {"sharded": True}))
            if entry := Entry.open(folder, source, store):
                return entry
            raise DamagedCacheError(f"The cache {store.remote} is damaged: its files disagree.")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _open_copy(self, folder: Path, source: str) -> Entry | None:
        return Entry.open(folder, source, self._store(folder))

    def _store(self, folder: Path) -> ShardStore:
        return ShardStore(self.remote / entries.address_of(folder), folder, self.disk)

    def _may_write(self, slot: Path) -> bool:
        """Finds out by labelling the remote slot, before anything is built."""
        remote, labels = self.remote / slot.name, (slots.SOURCE, slots.TAG)
        try:
            concurrently(lambda name: remote.write(name, (slot / name).read_bytes()), labels)
        except RefusedError:
            return False
        return True

    def _keep_here(self, folder: Path, recipe: Recipe) -> Entry:
        self.note(
            f"The cache {self.remote} is read-only, so what it lacks is kept in {self.disk.root}."
        )
        open_whole = partial(Entry.open, source=recipe.source)
        find_previous = partial(slots.newest_entry, folder.parent, open_whole)
        return open_whole(folder) or building.build(folder, recipe, find_previous)

    def _upload(self, folder: Path, recipe: Recipe) -> Entry:
        slot, remote = folder.parent, self.remote / folder.parent.name
        is_trusted = slot.name not in self._damaged_slots
        with closing(Uploader(remote, slot, self.disk, is_trusted)) as uploader:
            # An upload may have been cut off, or the bucket may have lost what is still here.
            if entry := self._open_copy(folder, recipe.source):
                try:
                    _send(entry, uploader)
                except DamagedCacheError:
                    entry = None
            if entry is None:
                find_previous = partial(self._previous, slot, recipe.source, uploader)
                entry = building.build(folder, recipe, find_previous, uploader)
                entry = replace(entry, store=self._store(folder))
                _send(entry, uploader)
        (remote / folder.name).write(MANIFEST, entries.sealed(entry.manifest | {"sharded": True}))
        remote.write(_LATEST, folder.name.encode())
        (folder / DAMAGE_REPORT).unlink(missing_ok=True)
        return entry

    def _previous(self, slot: Path, source: str, uploader: Uploader) -> Entry | None:
        """The entry that was uploaded last, from any machine, if all of its shards are there."""
        name = ((self.remote / slot.name).read(_LATEST) or b"").decode("ascii", "replace")
        if slot.name in self._damaged_slots or not slots.ENTRY_NAME.fullmatch(name):
            return None
        previous = self.open(f"{slot.name}/{name}", source, has_lock=True)
        if slot.name in self._damaged_slots:
            uploader.distrust()
        return previous if previous and uploader.has(shards_of(previous.manifest)) else None


def _send(entry: Entry, uploader: Uploader) -> None:
    """Uploads an entry's shards. Bulk files that are still in its folder become local shards."""
    uploader.disk.make_room()  # This counts those files.
    for name in file_names(entry.manifest, bulk=True) if entry.store else ():
        if (entry.folder / name).exists():
            uploader.move(entry.folder / name, shards_of(entry.manifest, [name]))
    uploader.wait()
    uploader.copy(entry.folder, shards_of(entry.manifest))
