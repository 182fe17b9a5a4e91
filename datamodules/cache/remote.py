"""A cache in an object store, or on any file system of fsspec, and uploading shards to it."""

import posixpath
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from fsspec import AbstractFileSystem

from datamodules.cache.checksums import DamagedCacheError
from datamodules.cache.local_disk import SHARDS, LocalDisk
from datamodules.cache.shards import Shard
from datamodules.common.access import Access
from datamodules.common.remote import concurrently, request
from datamodules.errors import MissingFileError

SHARDS_AT_ONCE = 16
_MOST_BYTES_WAITING = 512 << 20

Result = TypeVar("Result")


@dataclass(frozen=True, repr=False)
class RemoteFolder:
    """A folder at a URL without credentials. It may be used from any thread or process."""

    url: str
    access: Access

    def __truediv__(self, name: str) -> "RemoteFolder":
        return replace(self, url=posixpath.join(self.url, name))

    def __repr__(self) -> str:
        return self.url.removesuffix("/")

    @property
    def parent(self) -> "RemoteFolder":
        return replace(self, url=posixpath.dirname(self.url))

    def sizes(self) -> dict[str, int | None]:
        """What the folder holds directly, by name. A folder that is not there holds nothing."""

        def list_folder(system: AbstractFileSystem, path: str) -> dict[str, int | None]:
            system.invalidate_cache(path)
            found = {item["name"].rstrip("/"): item.get("size") for item in system.ls(path, True)}
            found.pop(path.rstrip("/"), None)
            return {posixpath.basename(name): found[name] for name in sorted(found)}

        return self._unless_missing(list_folder, "listed") or {}

    def size(self) -> int:
        """The bytes of all objects below the folder."""
        return self._unless_missing(lambda system, path: system.du(path), "listed") or 0

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        """None if there is no such object."""
        return (self / name)._unless_missing(
            lambda system, path: system.cat_file(path, start=start, end=stop), "read"
        )

    def write(self, name: str, content: bytes) -> None:
        """The object appears whole."""

        def write(system: AbstractFileSystem, path: str) -> None:
            if system.async_impl:  # Object stores have no folders, and would make a bucket.
                system.pipe_file(path, content)
                return
            system.makedirs(posixpath.dirname(path), exist_ok=True)
            system.pipe_file(unfinished := f"{path}.{uuid.uuid4().hex}.part", content)
            system.mv(unfinished, path)

        request((self / name).url, self.access, write, "written")

    def remove(self) -> None:
        def remove(system: AbstractFileSystem, path: str) -> None:
            system.invalidate_cache(path)
            system.rm(path, recursive=True)

        self._unless_missing(remove, "deleted")

    def _unless_missing(
        self, call: Callable[[AbstractFileSystem, str], Result], action: str
    ) -> Result | None:
        with suppress(MissingFileError):
            return request(self.url, self.access, call, action)
        return None


class Uploader:
    """Uploads the shards that a remote slot lacks, while the build goes on.

    Args:
        remote, slot: The slot, and its local copy.
        trusts_remote: False once damage was found there. Then every shard is uploaded.
    """

    def __init__(
        self, remote: RemoteFolder, slot: Path, disk: LocalDisk, trusts_remote: bool
    ) -> None:
        self.disk, self._remote, self._local = disk, remote / SHARDS, slot / SHARDS
        self._present = self._remote.sizes() if trusts_remote else {}
        self._pool = ThreadPoolExecutor(SHARDS_AT_ONCE, "datamodules-upload")
        self._waiting: deque[tuple[list[Future[None]], Path, int]] = deque()

    def has(self, shards: Iterable[Shard]) -> bool:
        return all(self._present.get(shard.name) == shard.size for shard in shards)

    def distrust(self) -> None:
        self._present = {}

    def move(self, path: Path, shards: Sequence[Shard]) -> None:
        """Uploads a file and replaces it by its shards. It blocks while too much is waiting."""
        uploads = [self._pool.submit(self._upload, path, shard, True) for shard in shards]
        size = sum(shard.size for shard in shards)
        self._waiting.append((uploads, path, size))
        # The files that wait here, and those that are being written, are not shards yet.
        self.disk.make_room(min(self.disk.limit // 2, 32 * size), recount=False)
        self.wait(min(self.disk.limit // 8, _MOST_BYTES_WAITING))

    def copy(self, folder: Path, shards: Iterable[Shard]) -> None:
        """Uploads the missing shards of an entry, from its files or else from the local shards."""
        missing = [shard for shard in shards if not self.has([shard])]
        concurrently(lambda shard: self._upload(folder / shard.file, shard, False), missing)

    def wait(self, most_bytes: int = -1) -> None:
        """Until no more than so much is left to upload. A failed upload raises here."""
        while self._waiting and (
            sum(size for _, _, size in self._waiting) > most_bytes
            or all(upload.done() for upload in self._waiting[0][0])
        ):
            uploads, path, _ = self._waiting.popleft()
            try:
                for upload in uploads:
                    upload.result()
            except BaseException:
                for upload in (upload for some, _, _ in self._waiting for upload in some):
                    upload.cancel()
                self._waiting.clear()
                raise
            path.unlink()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _upload(self, path: Path, shard: Shard, keeps: bool) -> None:
        content = b""
        path, start = (path, shard.start) if path.exists() else (self._local / shard.name, 0)
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(start)
            content = file.read(shard.size)
        if not shard.matches(content):
            raise DamagedCacheError(f"{path} changed before it was uploaded. Start again.")
        if not self.has([shard]):
            self._remote.write(shard.name, content)
            self._present[shard.name] = shard.size
        if keeps:
            self.disk.keep(self._local / shard.name, content)
