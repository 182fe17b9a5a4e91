"""Lists and reads one address: on a local disk, through fsspec, or on a web server."""

import hashlib
import io
import os
import stat
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol
from urllib.parse import unquote, urlsplit

import numpy as np
from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile

from datamodules.cache import Cache, Draft, Mapped
from datamodules.common.access import Access, answers, protocol_of
from datamodules.common.remote import concurrently, request, server_of
from datamodules.errors import MissingFileError, SourceError

FOLDER, BROKEN_LINK = "folder", "broken link"
BLOCK_BYTES = 4 * 2**20
COPY = "copy.bin"

# What file systems call the fields that change with a file's content, the most telling first.
_VERSION_FIELDS = (
    *("ETag", "etag", "md5Hash", "blob_id", "generation"),
    *("Last-Modified", "LastModified", "mtime", "modify", "created"),
)
# These list all that is below a folder in pages. On other file systems, fsspec's `find` would list
# each folder in turn, and silently leave out those that it cannot list.
_OBJECT_STORES = ("s3", "gcs", "az", "abfs", "abfss", "hf")
_LARGEST_HASHED_BYTES = 64 * 2**10  # To fetch so much takes about as long as to ask for its date.
_servers_with_two_spellings: set[str] = set()

ReadRange = Callable[[int, int], bytes]


@dataclass
class Children:
    """What one folder holds directly, by name.

    Attributes:
        files: The stamp of each entry that is not a folder.
        folders: Whether each folder is a link.
    """

    files: dict[str, str] = field(default_factory=dict)
    folders: dict[str, bool] = field(default_factory=dict)


class Backend(Protocol):
    """One address. A file's stamp starts with its size, and changes when the file does."""

    def status(self) -> str | None:
        """A file's stamp, `FOLDER`, or None if there is neither."""

    def children(self, deep: bool) -> Children:
        """`deep` says that the folders in it will be listed too."""

    def open(self, stamp: str) -> AbstractContextManager[IO[bytes]]: ...

    def read(self, stamp: str) -> bytes:
        """The whole file, as it was when it had this stamp."""


def size_in(stamp: str) -> int:
    return int(stamp.partition(" ")[0])


def changed_error(address: str) -> SourceError:
    return SourceError(f"{address} changed while it was being read. Start again.")


@dataclass(frozen=True)
class Tree:
    """Sorted paths, such as a bucket's keys or an archive's members, seen as folders.

    A path that ends in "/" only marks a folder.
    """

    paths: Sequence[str]
    stamp_at: Callable[[int], str]

    def row_of(self, path: str) -> int | None:
        row = bisect_left(self.paths, path)
        return row if row < len(self.paths) and self.paths[row] == path else None

    def status(self, path: str) -> str | None:
        if (row := self.row_of(path)) is not None and (stamp := self.stamp_at(row)) != BROKEN_LINK:
            return stamp
        return FOLDER if self._rows_below(path) or not path else None

    def children(self, folder: str) -> Children:
        """What follows a "//" is no folder that could be named, so its files keep their "/"."""
        found, rows = Children(), self._rows_below(folder)
        row, start = rows.start, len(folder) + 1 if folder else 0
        while row < rows.stop:
            path = self.paths[row]
            if (end := path.find("/", start)) > start:
                found.folders[path[start:end]] = False
                row = self._rows_below(path[:end]).stop
            else:
                if not path.endswith("/"):
                    found.files[path[start:]] = self.stamp_at(row)
                row += 1
        return found

    def _rows_below(self, folder: str) -> range:
        if not folder:
            return range(len(self.paths))
        # "0" is the character that follows "/".
        return range(bisect_left(self.paths, f"{folder}/"), bisect_left(self.paths, f"{folder}0"))


@dataclass(frozen=True)
class OnDisk:
    """fsspec rounds times, and takes 0.051 s to list 10,000 files. `walk_folder` takes 0.036 s."""

    path: str

    def status(self) -> str | None:
        """A pipe is no file, since opening it would never return."""
        try:
            status = os.stat(self.path)
        except (OSError, ValueError):
            return None
        if stat.S_ISREG(status.st_mode):
            return _local_stamp(status)
        return FOLDER if stat.S_ISDIR(status.st_mode) else None

    def children(self, deep: bool) -> Children:
        found = Children()
        with os.scandir(self.path) as entries:
            for entry in entries:
                try:
                    if entry.is_dir():
                        found.folders[entry.name] = entry.is_symlink()
                    else:
                        found.files[entry.name] = _local_stamp(entry.stat())
                except OSError:
                    found.files[entry.name] = BROKEN_LINK
        return found

    def open(self, stamp: str) -> IO[bytes]:
        return open(self.path, "rb")

    def read(self, stamp: str) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            return file.read()

    def read_range(self, start: int, stop: int) -> bytes:
        # Without a buffer there are fewer system calls, but one read gives at most 2 GiB.
        with open(self.path, "rb", buffering=0 if stop - start < 2**30 else -1) as file:
            file.seek(start)
            return file.read(stop - start)


def _local_stamp(status: os.stat_result) -> str:
    """The change time and inode tell a file from another that has its size and date."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


@dataclass(frozen=True)
class OnServer:
    """An object on any file system that fsspec knows. `url` holds no credentials."""

    url: str
    access: Access

    def status(self) -> str | None:
        if listed := self._in_listing(self.url.rpartition("/")[0], deep=False):
            return Tree.status(*listed)
        return self.own_status()

    def own_status(self) -> str | None:
        """Not from a listing, so it takes permission to read the object."""
        known = answers()
        if self.url not in known:
            known[self.url] = self._ask_status()
        return known[self.url]

    def children(self, deep: bool) -> Children:
        deep = deep and protocol_of(self.url) in _OBJECT_STORES
        if listed := self._in_listing(self.url, deep):
            return Tree.children(*listed)
        answers()[self.url, deep] = tree = self._ask_tree(deep)
        return tree.children("")

    @contextmanager
    def open(self, stamp: str) -> Iterator[IO[bytes]]:
        if size_in(stamp) <= BLOCK_BYTES:
            yield io.BytesIO(self.read(stamp))
            return
        try:
            yield open_range(self.read_range, 0, size_in(stamp))
        except SourceError:
            raise
        except Exception:  # Parts of two versions may look like a damaged file.
            self._refuse_change(stamp)
            raise
        self._refuse_change(stamp)

    def read(self, stamp: str) -> bytes:
        data = self._fetch()
        if _md5(data) not in stamp:  # Most ETags are the MD5 of the content, which saves a request.
            self._refuse_change(stamp)
        return data

    def read_range(self, start: int, stop: int) -> bytes:
        if len(data := self._fetch(start=start, end=stop)) != stop - start:
            raise changed_error(self.url)
        return data

    def _fetch(self, **ends: int) -> bytes:
        return request(self.url, self.access, lambda system, path: system.cat_file(path, **ends))

    def _refuse_change(self, stamp: str) -> None:
        """A file system may spell a version one way in a listing, and another way in `info`.

        So a listing has the last word. Once it has overruled `info`, only sizes are compared.
        """
        status, server = self._ask_status(), server_of(self.url)
        if status == stamp:
            return
        if status is None or status == FOLDER or size_in(status) != size_in(stamp):
            raise changed_error(self.url)
        if server not in _servers_with_two_spellings:
            folder, _, name = self.url.rpartition("/")
            if OnServer(f"{folder}/", self.access)._ask_tree(deep=False).status(name) != stamp:
                raise changed_error(self.url)
            _servers_with_two_spellings.add(server)

    def _in_listing(self, folder: str, deep: bool) -> tuple[Tree, str] | None:
        """An earlier listing that has what `folder` holds, and this object's path in it."""
        known = answers()
        while "://" in folder:
            if tree := known.get((folder, True)) or known.get((folder, deep)):
                return tree, self.url[len(folder) + 1 :]
            folder, deep = folder.rpartition("/")[0], True
        return None

    def _ask_status(self) -> str | None:
        def ask(system: AbstractFileSystem, path: str) -> dict[str, Any]:
            system.invalidate_cache(path)
            return system.info(path)

        try:
            return self._status_from(request(self.url, self.access, ask))
        except MissingFileError:
            return None

    def _status_from(self, info: Mapping[str, Any]) -> str:
        if info["type"] == "directory":
            return FOLDER
        version = next(filter(None, map(info.get, _VERSION_FIELDS)), "")
        text = str(version.timestamp() if isinstance(version, datetime) else version).strip('"')
        return f"{info['size'] or 0} {text}"

    def _ask_tree(self, deep: bool) -> Tree:
        listing = self._ask_listing(deep).items()
        stamps = {name + "/" * (status == FOLDER): status for name, status in listing if name}
        paths = sorted(stamps)
        return Tree(paths, [stamps[path] for path in paths].__getitem__)

    def _ask_listing(self, deep: bool) -> dict[str, str]:
        def ask(system: AbstractFileSystem, path: str) -> dict[str, Any]:
            system.invalidate_cache(path)
            found = system.find(path, detail=True).values() if deep else system.ls(path, True)
            return {info["name"][len(path.rstrip("/")) + 1 :]: info for info in found}

        infos = request(self.url, self.access, ask, "listed")
        return {name: self._status_from(info) for name, info in infos.items()}


class OnWeb(OnServer):
    """Many web servers cannot send a part of a file, so a large file is copied into the cache."""

    @contextmanager
    def open(self, stamp: str) -> Iterator[IO[bytes]]:
        if 0 < size_in(stamp) <= BLOCK_BYTES:
            yield io.BytesIO(self.read(stamp))
        else:
            yield open_copy(self.cached_copy(stamp))

    def cached_copy(self, stamp: str) -> Mapped:
        def download(target: Path) -> None:
            request(self.url, self.access, lambda system, path: system.get_file(path, str(target)))
            self._refuse_change(stamp)

        return cached_copy(self.url, stamp, self.access, download)

    def _refuse_change(self, stamp: str) -> None:
        if self._ask_status() != stamp:
            raise changed_error(self.url)

    def _status_from(self, info: Mapping[str, Any]) -> str:
        if urlsplit(info["url"]).path[-1:] in "/":  # A server redirects a folder's address to that.
            return FOLDER
        # Files that are swapped keep their dates, and small ones often have one size.
        if not info.get("ETag") and 0 < (info["size"] or 0) <= _LARGEST_HASHED_BYTES:
            data = self._fetch()
            return f"{len(data)} {_md5(data)}"
        return super()._status_from(info)

    def _ask_listing(self, deep: bool) -> dict[str, str]:
        """A folder holds what its page links to. The page gives no sizes or dates."""

        def ask(system: AbstractFileSystem, path: str) -> list[str]:
            return [link[len(path) + 1 :].rstrip("/") for link in system.ls(f"{path}/", False)]

        links = set(request(self.url, self.access, ask, "listed")) - {"", ".", ".."}
        names = sorted({unquote(link) for link in links if not set(link) & set("/?#:")})
        statuses = concurrently(lambda n: OnWeb(f"{self.url}/{n}", self.access).status(), names)
        return {name: status for name, status in zip(names, statuses, strict=True) if status}


def _md5(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def local_cache(access: Access) -> Cache:
    """For copies of a source, which are not sent to a cache at a URL."""
    return Cache(None if "://" in str(access.cache_dir) else access.cache_dir)


def cached_copy(address: str, stamp: str, access: Access, write: Callable[[Path], None]) -> Mapped:
    """The bytes of a file that has to be on a local disk and is not."""

    def build(draft: Draft) -> dict[str, Any]:
        draft.require_space(size_in(stamp))
        write(draft.folder / COPY)
        return {}

    entry = local_cache(access).entry("copy", address, {}, stamp, build, bulk=[COPY])
    return entry.mapped(COPY, np.uint8)


def read_copy(copy: Mapped, start: int, stop: int) -> bytes:
    return copy[start:stop].tobytes()


def open_copy(copy: Mapped) -> IO[bytes]:
    return open_range(partial(read_copy, copy), 0, len(copy))


def open_range(read: ReadRange, start: int, size: int) -> IO[bytes]:
    """A stream of `size` bytes from `start`, of anything that can be read in ranges."""
    stream: Any = _Range(read, start, size)
    return io.BufferedReader(stream, min(max(size, 1), BLOCK_BYTES))


class _Range(AbstractBufferedFile):
    def __init__(self, read: ReadRange, start: int, size: int) -> None:
        self._read, self._start = read, start
        super().__init__(None, "", cache_type="none", size=size)

    def seek(self, loc: int, whence: int = io.SEEK_SET) -> int:
        try:
            return super().seek(loc, whence)
        except ValueError as error:  # Readers expect what a file on a disk would raise.
            raise OSError(str(error)) from None

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._read(self._start + start, self._start + min(end, self.size))
