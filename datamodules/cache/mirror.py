"""Opens the entries of a remote cache through a local folder, and uploads those that it lacks.

An entry's shards are uploaded first, and its manifest last. So jobs need no lock in common, and an
upload that is under way, or was cut off, is never taken for an entry.
"""

import shutil
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from datamodules.cache import building, entries, locks, slots
from datamodules.cache.building import Recipe
from datamodules.cache.checksums import CHECKSUMS, MANIFEST, DamagedCacheError
from datamodules.cache.entries import Entry, Manifest, file_names, shards_of
from datamodules.cache.fetching import DAMAGE_REPORT, REMEDY, SHARDS_AT_ONCE, ShardStore
from datamodules.cache.local_disk import SHARDS, LocalDisk, mark_used
from datamodules.cache.remote import RemoteFolder
from datamodules.cache.shards import Shard
from datamodules.common.remote import concurrently
from datamodules.errors import RefusedError

_LATEST = "latest"  # In a remote slot, it names the entry that was uploaded last.
_PRIVATE = 0o700  # Other users of this machine may lack the credentials.
_PACKS_AT_ONCE, _MOST_BYTES_WAITING = 8, 512 << 20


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

    def add(self, recipe: Recipe) -> Entry:
        """Builds an entry and uploads it, or keeps it here if the remote cache is read-only."""
        folder = self.disk.root / recipe.slot_name() / recipe.name
        slots.create_root(self.disk.root, _PRIVATE)

        def open_copy(folder: Path) -> Entry | None:
            return Entry.open(folder, recipe.source, self._store(folder))

        slot, address = folder.parent, entries.address_of(folder)
        with building.turn_to_build(slot, recipe, partial(slots.newest_entry, slot, open_copy)):
            # Another rank may have built it meanwhile.
            if folder.exists() and (entry := self.open(address, recipe.source, has_lock=True)):
                return entry
            slots.label(slot, recipe.source)
            entry = (self._upload if self._may_write(slot) else self._keep_here)(folder, recipe)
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

    def _keep_here(self, folder: Path, recipe: Recipe) -> Entry:
        self.note(
            f"The cache {self.remote} is read-only, so what it lacks is kept in {self.disk.root}."
        )
        open_whole = partial(Entry.open, source=recipe.source)
        find_previous = partial(slots.newest_entry, folder.parent, open_whole)
        return open_whole(folder) or building.build(folder, recipe, find_previous)

    def _upload(self, folder: Path, recipe: Recipe) -> Entry:
        slot, remote, previous = folder.parent, self.remote / folder.parent.name, None
        latest = (remote.read(_LATEST) or b"").decode("ascii", "replace")
        if latest != folder.name and slots.ENTRY_NAME.fullmatch(latest):
            previous = self.open(f"{slot.name}/{latest}", recipe.source, has_lock=True)
        with closing(Uploader(remote, slot, self.disk)) as uploader:
            if slot.name in self._damaged_slots:
                uploader.distrust()
            entry = building.build(folder, recipe, lambda: previous, uploader)
        return replace(entry, store=self._store(folder))


class Uploader:
    """Uploads the shards that the slot `remote` lacks. `slot` is its local copy."""

    def __init__(self, remote: RemoteFolder, slot: Path, disk: LocalDisk) -> None:
        self.disk, self._remote, self._slot = disk, remote, slot
        self._present = (remote / SHARDS).sizes()
        self._pool = ThreadPoolExecutor(_PACKS_AT_ONCE, "datamodules-upload")
        self._waiting: deque[tuple[Future[None], int]] = deque()

    def has(self, shards: Iterable[Shard]) -> bool:
        return all(self._present.get(shard.name) == shard.size for shard in shards)

    def distrust(self) -> None:
        """Has every shard uploaded again, once damage was found in the slot."""
        self._present = {}

    def move(self, pack: Path, shards: Sequence[Shard]) -> None:
        """Replaces a pack by its shards while the build goes on, unless too much is waiting."""

        def move() -> None:
            concurrently(partial(self._upload, pack.parent, True), shards, _PACKS_AT_ONCE)
            pack.unlink()

        size = pack.stat().st_size
        self._waiting.append((self._pool.submit(move), size))
        # The packs that wait here, and those that are being written, are not shards yet.
        self.disk.make_room(min(self.disk.limit // 2, 32 * size), recount=False)
        self.wait(min(self.disk.limit // 8, _MOST_BYTES_WAITING))

    def wait(self, most_bytes: int = -1) -> None:
        """Until no more than so much is left to upload. A failed upload raises here."""
        waiting = self._waiting
        while waiting and (waiting[0][0].done() or sum(size for _, size in waiting) > most_bytes):
            if error := waiting.popleft()[0].exception():
                while waiting:
                    waiting.pop()[0].cancel()
                raise error

    def finish(self, draft: Path, manifest: Manifest, name: str) -> None:
        """Uploads the rest of a draft as the entry `name`. Its bulk files become local shards."""
        self.disk.make_room()  # This counts the draft.
        bulk = [file for file in file_names(manifest, bulk=True) if (draft / file).exists()]
        for files, keeps in ((bulk, True), (file_names(manifest, bulk=False), False)):
            upload = partial(self._upload, draft, keeps)
            concurrently(upload, shards_of(manifest, files), SHARDS_AT_ONCE)
        (self._remote / name).write(MANIFEST, entries.sealed(manifest))
        self._remote.write(_LATEST, name.encode())
        for file in bulk:
            (draft / file).unlink()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _upload(self, draft: Path, keeps: bool, shard: Shard) -> None:
        with (draft / shard.file).open("rb") as file:
            file.seek(shard.start)
            content = file.read(shard.size)
        if not shard.matches(content):
            raise DamagedCacheError(f"{file.name} changed before it was uploaded. Start again.")
        if not self.has([shard]):
            (self._remote / SHARDS).write(shard.name, content)
            self._present[shard.name] = shard.size
        if keeps:
            self.disk.keep(self._slot / SHARDS / shard.name, content)
