"""A folder of a cache that lies in an object store, or on another file system that fsspec knows."""

import os
import posixpath
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from datamodules.cache.stamps import digest
from datamodules.common.access import Access, options_for, with_s3_defaults
from datamodules.common.extras import import_extra
from datamodules.common.store_errors import Failure, explain, failure_of
from datamodules.common.urls import without_credentials
from datamodules.errors import DataError

CONCURRENT_REQUESTS = 32
PART_BYTES = 8 << 20
_CONCURRENT_PARTS = 4

Task = TypeVar("Task")
Result = TypeVar("Result")

# A forked process cannot use its parent's connections, so each has file systems of its own.
_file_systems: dict[tuple[int, str], tuple[fsspec.AbstractFileSystem, str]] = {}


class RemoteCacheError(DataError):
    """A request to a remote cache failed, after the retries that its library makes."""


class MissingObjectError(RemoteCacheError):
    """An object is not there."""


class RefusedError(RemoteCacheError):
    """The credentials do not allow the request, or the file system is read-only."""


class UnreachableError(RemoteCacheError):
    """The server failed or did not answer. A later try may succeed."""


_ERRORS = {
    Failure.MISSING: MissingObjectError,
    Failure.REFUSED: RefusedError,
    Failure.TRANSIENT: UnreachableError,
}


@dataclass(frozen=True, repr=False)
class RemoteFolder:
    """The folder `path` below the cache at `url`. It may be used from any thread or process."""

    url: str
    storage_options: Mapping[str, Any] = field(default_factory=dict)
    path: str = ""

    def __truediv__(self, name: str) -> "RemoteFolder":
        return replace(self, path=posixpath.join(self.path, name))

    def __repr__(self) -> str:
        return posixpath.join(without_credentials(self.url), self.path).removesuffix("/")

    def names(self) -> list[str]:
        """What the folder holds directly. A folder that is not there holds nothing."""
        with suppress(MissingObjectError), self._request("listed") as (system, path):
            system.invalidate_cache(path)
            found = (name.rstrip("/") for name in system.ls(path, detail=False))
            return sorted(posixpath.basename(name) for name in found if name != path)
        return []

    def size(self) -> int:
        """The bytes of all objects below the folder."""
        with self._request("listed") as (system, path):
            return system.du(path)

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        with (self / name)._request("read") as (system, path):
            return system.cat_file(path, start=start, end=stop)

    def download(self, name: str, target: Path, size: int | None = None) -> None:
        """`target` appears once it is whole. Giving the object's `size` saves a request."""
        if size is None:
            with (self / name)._request("read") as (system, path):
                size = system.size(path)
        unfinished = target.with_name(f"{uuid.uuid4().hex}.part")

        def download_part(start: int) -> None:
            part = self.read(name, start, min(start + PART_BYTES, size))
            with unfinished.open("r+b") as file:
                file.seek(start)
                file.write(part)

        try:
            unfinished.touch()
            concurrently(download_part, range(0, size, PART_BYTES), _CONCURRENT_PARTS)
            unfinished.replace(target)
        finally:
            unfinished.unlink(missing_ok=True)

    def upload(self, name: str, source: Path) -> None:
        with (self / name)._request("written") as (system, path):
            if not system.async_impl:  # Object stores have no folders, and would make a bucket.
                system.makedirs(posixpath.dirname(path), exist_ok=True)
            system.put_file(str(source), path)

    def remove(self) -> None:
        with suppress(MissingObjectError), self._request("deleted") as (system, path):
            system.invalidate_cache(path)
            system.rm(path, recursive=True)

    @contextmanager
    def _request(self, action: str) -> Iterator[tuple[fsspec.AbstractFileSystem, str]]:
        """Gives the file system and the path in it, and names the URL in whatever goes wrong."""
        try:
            system, root = _file_system(self.url, self.storage_options)
            yield system, posixpath.join(root, self.path).rstrip("/")
        except DataError:
            raise
        except Exception as error:
            # A file system that cannot write at all, such as HTTP, is a read-only cache.
            is_read_only = isinstance(error, NotImplementedError)
            kind = RefusedError if is_read_only else _ERRORS.get(failure_of(error))
            message = explain(error, str(self), action, Access(self.storage_options))
            # The original is left out of the traceback, since it may quote a signed URL.
            raise (kind or RemoteCacheError)(message) from None


def concurrently(
    work: Callable[[Task], Result], tasks: Iterable[Task], requests: int = CONCURRENT_REQUESTS
) -> list[Result]:
    """Like `map`, for work that waits on requests. A failure cancels what has not begun."""
    with ThreadPoolExecutor(requests, "datamodules-remote") as pool:
        return list(pool.map(work, tasks))


def _file_system(url: str, options: Mapping[str, Any]) -> tuple[fsspec.AbstractFileSystem, str]:
    options = options_for(options, url)
    key = os.getpid(), digest([url, options])
    if key not in _file_systems:
        if url.startswith(("s3://", "s3a://")):
            import_extra("s3fs", "A cache_dir in S3")
            options = with_s3_defaults(options, max_pool_connections=2 * CONCURRENT_REQUESTS)
        _file_systems.setdefault(key, fsspec.url_to_fs(url, **options))
    return _file_systems[key]
