"""Uploads an entry to a remote cache while it is being built.

An entry's shards are uploaded first, and its manifest last. So jobs need no lock in common, and an
upload that is under way, or was cut off, is never taken for an entry.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from datamodules.cache import entries
from datamodules.cache.checksums import MANIFEST, DamagedCacheError
from datamodules.cache.entries import Manifest, file_names, shards_of
from datamodules.cache.fetching import SHARDS_AT_ONCE
from datamodules.cache.local_disk import SHARDS, LocalDisk
from datamodules.cache.remote import RemoteFolder
from datamodules.cache.shards import Shard
from datamodules.common.remote import concurrently

LATEST = "latest"  # In a remote slot, it names the entry that was uploaded last.
_PACKS_AT_ONCE, _MOST_BYTES_WAITING = 8, 512 << 20


class Uploader:
    """Uploads the shards that the slot `remote` lacks. `slot` is its local copy."""

    def __init__(self, remote: RemoteFolder, slot: Path, disk: LocalDisk) -> None:
        self.disk, self._remote, self._slot = disk, remote, slot
        self._present = (remote / SHARDS).sizes()
        self._pool = ThreadPoolExecutor(_PACKS_AT_ONCE, "datamodules-upload")
        self._waiting: deque[tuple[Future[None], int]] = deque()

    def has(self, shards: Iterable[Shard]) -> bool:
        return all(self._present.get(shard.name) == shard.size for shard in shards)

    def upload_all_again(self) -> None:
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
        self._remote.write(LATEST, name.encode())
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
