"""One of the user's files or folders: on a disk, at a URL, or inside an archive."""

import os
import posixpath
import re
import shutil
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from fsspec.compression import compr
from fsspec.utils import compressions

from datamodules.cache import Mapped
from datamodules.common.access import Access, current_access, protocol_of
from datamodules.common.remote import REQUESTS_AT_ONCE, concurrently
from datamodules.errors import DataError, MissingFileError, RefusedError, SourceError
from datamodules.sources import archives, backends
from datamodules.sources.backends import FOLDER, Backend, Children, OnDisk, OnServer, OnWeb, size_in

T = TypeVar("T")
Result = TypeVar("Result")

# fsspec knows Zstandard only as ".zst".
_SUFFIX_ALIASES = {"zstd": "zst"}
# How fsspec and `datasets` name a member of an archive.
_CHAINED_MEMBER = re.compile(r"(?:zip|tar)://(?P<member>.*?)::(?P<archive>.+)")
_may_read = partial(os.access, mode=os.R_OK, effective_ids=os.access in os.supports_effective_ids)
_CHECKED_FILES, _CHECKED_FOLDERS = 128, 2048  # See `check_read_access`.
_BYTES_AHEAD = 32 * 2**20  # For each thread that reads listed files.


@dataclass(frozen=True)
class File:
    """The address of a file or folder. It is always taken literally, and need not exist.

    An archive is both a file and a folder: "data.zip/train/a.jpg" is one of its members. It
    is fsspec that reaches URLs, but it would read "::" and "[" in a name as syntax.

    Attributes:
        path: A local path, or a URL without credentials. `str(file)` gives it too.
        access: By default that of the DataModule at work. It is pickled with the file.
    """

    path: str
    access: Access = field(default_factory=current_access, compare=False, repr=False)

    @classmethod
    def at(cls, given: "File | str | os.PathLike[str]") -> "File":
        """The file that an argument names, with "~" expanded."""
        if isinstance(given, File):
            return given
        text = os.fspath(given)
        if chained := _CHAINED_MEMBER.fullmatch(text):
            return cls.at(chained["archive"]) / chained["member"]
        text = text.removeprefix("file://")
        if "://" not in text:
            return cls(str(Path(os.path.expanduser(text))))
        url, access = current_access().taking_secrets_of(text)
        return cls(re.sub(r"(?<=[^:/])/+$", "", url), access)

    def __str__(self) -> str:
        return self.path

    def __fspath__(self) -> str:
        return self.path

    def __truediv__(self, name: "str | os.PathLike[str]") -> "File":
        """As with `Path`, a name that is a whole address replaces this one."""
        if "://" in (name := os.fspath(name)):
            return File.at(name)
        if self.is_local or os.path.isabs(name):
            return File(str(Path(self.path, name)), self.access)
        return File(posixpath.join(self.path, name), self.access) if name else self

    @property
    def is_local(self) -> bool:
        """Whether it is no URL. It may still lie in an archive."""
        return "://" not in self.path

    @property
    def is_on_disk(self) -> bool:
        """Whether the operating system knows it by this path."""
        return self.is_local and not self._container()

    @property
    def is_in_zip(self) -> bool:
        """Then it is slow to read out of order."""
        return (outer := self._container()) is not None and outer.suffix == ".zip"

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> "File":
        return File(os.path.dirname(self.path) or ".", self.access)

    @property
    def suffix(self) -> str:
        """The last suffix in lower case: ".gz" for "a.jsonl.GZ"."""
        return os.path.splitext(self.path)[1].lower()

    @property
    def compression(self) -> str | None:
        """fsspec's name for the compression that the suffix shows. A zip file is an archive."""
        ending = self.suffix[1:]
        return None if ending == "zip" else compressions.get(_SUFFIX_ALIASES.get(ending, ending))

    @property
    def format(self) -> str:
        """The suffix that tells what the content is: ".jsonl" for "a.JSONL.gz"."""
        return File(os.path.splitext(self.path)[0]).suffix if self.compression else self.suffix

    @property
    def identity(self) -> str:
        """The same for every spelling of the address."""
        return os.path.realpath(self.path) if self.is_local else self.path

    def absolute(self) -> "File":
        """Without "." and "..", and for a local path from the root of the disk."""
        if self.is_local:
            return File(os.path.abspath(self.path), self.access)
        protocol, _, rest = self.path.partition("://")
        return File(f"{protocol}://{posixpath.normpath(rest)}", self.access)

    def with_suffix(self, suffix: str) -> "File":
        return File(os.path.splitext(self.path)[0] + suffix, self.access)

    def exists(self) -> bool:
        return self._status() is not None

    def is_file(self) -> bool:
        return self._status() not in (None, FOLDER)

    def is_folder(self) -> bool:
        status = self._status()
        return status == FOLDER or (status is not None and is_archive_name(self.name))

    def is_archive(self) -> bool:
        return is_archive_name(self.name) and self.is_file()

    def size(self) -> int:
        """In bytes, as stored."""
        return size_in(self._stamp())

    def stamp(self) -> str:
        """Changes when the file is written or replaced. It is for caches, not for checkpoints."""
        self.refuse_unreadable()  # A stamp is the key to what a shared cache holds of the file.
        return self._stamp()

    def _stamp(self) -> str:
        status = self._status()
        if status is None or status == FOLDER:
            raise MissingFileError(f"{self} is missing, or is a broken link or no regular file.")
        return status

    def refuse_unreadable(self) -> None:
        """Raises `RefusedError` for a local path that the user may not read, or even look for."""
        try:
            if not self.is_local or _may_read(self.path):
                return
            mode = os.stat(self.path).st_mode  # Only an attempt tells why not.
            if stat.S_ISREG(mode):
                os.close(os.open(self.path, os.O_RDONLY))
            elif stat.S_ISDIR(mode):
                os.scandir(self.path).close()
        except PermissionError as error:
            raise RefusedError(f"{self} cannot be read ({error.strerror}).") from None
        except (OSError, ValueError):
            pass

    def children(self, deep: bool = False) -> Children:
        """What a folder holds. `deep` says that the folders in it will be listed too."""
        backend = archives.Member(self._archive(), "") if self.is_archive() else self._backend()
        try:
            return backend.children(deep)
        except DataError:
            raise
        except OSError as error:
            kind = RefusedError if isinstance(error, PermissionError) else DataError
            raise kind(
                f"The folder {self} cannot be listed ({error.strerror or error}), so its files "
                "would be missed. Make it readable, or move it out of the data."
            ) from error

    def cached_copy(self) -> Mapped:
        """The bytes as stored, mapped from a copy in the cache."""
        stamp, backend = self.stamp(), self._backend()
        if isinstance(backend, OnWeb):
            return backend.cached_copy(stamp)

        def write(target: Path) -> None:
            with backend.open(stamp) as stream, target.open("wb") as copy:
                shutil.copyfileobj(stream, copy, backends.BLOCK_BYTES)

        return backends.cached_copy(self.path, stamp, self.access, write)

    @contextmanager
    def open(self, decompress: bool = True) -> Iterator[IO[bytes]]:
        """Opens the file for reading. A failure, also while reading, is an error that names it."""
        stamp = self._stamp()
        with self._naming_errors(), self._backend().open(stamp) as stored:
            if decompress and self.compression:
                with compr[self.compression](stored, mode="rb") as plain:
                    yield plain
            else:
                yield stored

    def head(self, size: int) -> bytes:
        """The first bytes, as stored."""
        with self.open(decompress=False) as stream:
            return stream.read(size)

    def read(self, stamp: str | None = None, limit: int | None = None) -> bytes:
        """All bytes, as stored.

        Args:
            stamp: From a listing. It saves a request, and must still hold.
            limit: A file of more bytes is refused unread. See `common.limits`.
        """
        backend, stamp = self._backend(is_listed=stamp is not None), stamp or self._stamp()
        if limit is not None and stamp != backends.BROKEN_LINK and size_in(stamp) > limit:
            raise DataError(
                f"{self} has {size_in(stamp):,} bytes. The limit for such a file is "
                f"{limit >> 20:,} MiB."
            )
        with self._naming_errors():
            return backend.read(stamp)

    def _status(self) -> str | None:
        return self._backend().status()

    def _container(self, is_listed: bool = False) -> "File | None":
        """The innermost archive that the address leads through."""
        for match in reversed(list(archives.SUFFIX.finditer(self.path.rpartition("/")[0]))):
            outer = File(self.path[: match.end()], self.access)
            if (is_listed and outer._opened_archive()) or outer.is_file():
                return outer
        return None

    def _backend(self, is_listed: bool = False) -> Backend:
        """What `is_listed` was there a moment ago, and is checked as it is read."""
        if outer := self._container(is_listed):
            archive = (is_listed and outer._opened_archive()) or outer._archive()
            return archives.Member(archive, self.path[len(outer.path) + 1 :].rstrip("/"))
        if self.is_local:
            return OnDisk(self.path)
        return (OnWeb if protocol_of(self.path) == "https" else OnServer)(self.path, self.access)

    def _opened_archive(self) -> archives.Archive | None:
        return archives.opened.get((self.path, self.access.key))

    def _archive(self) -> archives.Archive:
        stamp, archive = self._stamp(), self._opened_archive()
        if archive is None or archive.packed.stamp != stamp:
            self.refuse_unreadable()
            with self._naming_errors():
                archive = self._open_archive(stamp)
            archives.remember((self.path, self.access.key), archive)
        return archive

    def _open_archive(self, stamp: str) -> archives.Archive:
        backend, pack = self._backend(), partial(archives.Packed, self.path, stamp)
        if isinstance(backend, OnDisk | OnServer) and not isinstance(backend, OnWeb):
            reader = partial(backend.open, stamp)
            packed = pack(size_in(stamp), reader, backend.read_range, not self.is_local)
        else:
            copy = self.cached_copy()
            reader = partial(backends.open_copy, copy)
            packed = pack(len(copy), reader, partial(backends.read_copy, copy))
        if self.suffix == ".zip":
            return archives.Zip(packed)
        return archives.Tar(packed, backends.local_cache(self.access))

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except FileNotFoundError:
            raise MissingFileError(f"{self} is missing, or is a broken link.") from None
        except archives.READ_ERRORS as error:
            raise DataError(
                f"{self} cannot be read ({error}). If it is damaged, copy it again."
            ) from None


class ListedFiles:
    """Reads the files of a listing by row. Any number of threads may read, each its own run.

    A request takes far longer than decoding a photo. So while a thread reads URLs in order, those
    that follow are requested too, and none twice. Unlike `cache.read_ahead`, this has no plan that
    would say which rows come next.

    Args:
        stamps: What each file's stamp was when it was listed, and must still be.
    """

    def __init__(self, paths: Sequence[str], stamps: Sequence[str], access: Access) -> None:
        self.paths, self.stamps, self.access = paths, stamps, access
        self._start()

    def _start(self) -> None:
        self._process, self._lock, self._thread = os.getpid(), threading.Lock(), threading.local()
        self._was_requested = np.zeros(len(self.paths), bool)
        self._waiting: dict[int, Future[bytes]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ListedFiles, (self.paths, self.stamps, self.access)

    def read(self, row: int) -> bytes:
        if "://" not in self.paths[row]:
            return self._fetch(row)
        if self._process != os.getpid():  # A forked process has none of the threads.
            self._start()
        with self._lock:
            request, self._was_requested[row] = self._waiting.pop(row, None), True
            if 0 < row - getattr(self._thread, "row", -1) <= 2:
                self._request_after(row)
        self._thread.row = row
        try:
            return request.result() if request else self._fetch(row)
        except BaseException:
            with self._lock:  # A later try must not meet the failures of this one.
                self._keep_newest(0)
            raise

    def _fetch(self, row: int) -> bytes:
        return File(self.paths[row], self.access).read(self.stamps[row])

    def _request_after(self, row: int) -> None:
        window = _BYTES_AHEAD
        for later in range(row + 1, min(row + 1 + REQUESTS_AT_ONCE, len(self.paths))):
            if not (stamp := self.stamps[later])[:1].isdecimal():
                continue
            if (window := window - size_in(stamp)) < 0:
                return self._keep_newest(16 * (later - row))
            if not self._was_requested[later]:
                self._was_requested[later] = True
                self._waiting[later] = _requests(self._process).submit(self._fetch, later)
        self._keep_newest(16 * REQUESTS_AT_ONCE)

    def _keep_newest(self, count: int) -> None:
        while len(self._waiting) > count:
            self._waiting.pop(next(iter(self._waiting))).cancel()


@cache
def _requests(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS_AT_ONCE, "datamodules-source")


def check_read_access(folder: File, names: Sequence[str]) -> None:
    """Raises `RefusedError` if a store lists these files of a folder, but refuses to serve one.

    A cache would otherwise serve them. Each check is a request, so a large set is checked at evenly
    spaced files, and at one file of each subfolder, since stores grant access by prefix.
    """

    def check(name: str) -> None:
        backend = (folder / name)._backend()
        if type(backend) is OnServer:  # A web server's listing has asked for each file already.
            backend.own_status()

    if not (folder.is_local or folder.is_archive() or folder._container()):
        one_per_folder = list({name.rpartition("/")[0]: name for name in names}.values())
        sample = _evenly_spaced(names, _CHECKED_FILES)
        concurrently(check, sorted({*sample, *_evenly_spaced(one_per_folder, _CHECKED_FOLDERS)}))


def _evenly_spaced(names: Sequence[str], count: int) -> list[str]:
    """Up to `count` names, which include the first and the last."""
    return [names[at] for at in np.linspace(0, len(names) - 1, min(count, len(names)), dtype=int)]


def is_archive_name(name: str) -> bool:
    return archives.SUFFIX.search(os.path.basename(name)) is not None


def absolute(address: str | os.PathLike[str]) -> str:
    """`os.path.abspath`, for URLs too."""
    return File(os.fspath(address)).absolute().path


def common_folder(addresses: Sequence[str]) -> str:
    """`os.path.commonpath`, for URLs too. It ends in a separator, or is "" if there is none."""
    prefix = os.path.commonprefix([os.path.join(one, "") for one in addresses])  # noqa: RUF071
    return prefix[: max(prefix.rfind("/"), prefix.rfind(os.sep)) + 1]


def map_files(work: Callable[[T], Result], addresses: Sequence[T]) -> Iterator[Result]:
    """Like `map`. Where the addresses are URLs, many are worked on at once."""
    if len(addresses) > 1 and "://" in str(addresses[0]):
        return iter(concurrently(work, addresses))
    return map(work, addresses)


@contextmanager
def unless_unreadable(*errors: type[Exception]) -> Iterator[None]:
    """Passes over a file that is at fault itself, but not over a server or an archive that is."""
    passed_over: tuple[type[Exception], ...] = (DataError, *errors)
    try:
        yield
    except SourceError:
        raise
    except passed_over:
        pass
