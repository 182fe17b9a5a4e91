"""What every store can say of an address, and what the stores share."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import IO, Any, Protocol, TypeVar

from datamodules.errors import SourceError
from datamodules.loading.threads import map_on_threads

Task = TypeVar("Task")
Result = TypeVar("Result")

FOLDER = "folder"
BROKEN_LINK = "broken link"
REQUESTS_AT_ONCE = 32
BLOCK_BYTES = 4 * 2**20


@dataclass
class Children:
    """What one folder holds directly, by name.

    Attributes:
        files: The stamp of each entry that is not a folder.
        folders: Whether each folder is a link.
    """

    files: dict[str, str] = field(default_factory=dict)
    folders: dict[str, bool] = field(default_factory=dict)

    def status_of(self, name: str) -> str | None:
        if (stamp := self.files.get(name, BROKEN_LINK)) != BROKEN_LINK:
            return stamp
        return FOLDER if name in self.folders else None


class Stored(Protocol):
    """One address in one store."""

    def status(self) -> str | None:
        """A file's stamp, which starts with its size; `FOLDER`; or None if there is neither."""

    def children(self, deep: bool) -> Children:
        """`deep` says that the folders in it will be listed too."""

    def open(self, stamp: str) -> AbstractContextManager[IO[bytes]]: ...

    def read(self, stamp: str) -> bytes:
        """The whole file, as it was when it had this stamp."""


def size_in(stamp: str) -> int:
    return int(stamp.partition(" ")[0])


def changed_error(address: str) -> SourceError:
    return SourceError(f"{address} changed while it was being read. Start again.")


def folder_tree(stamps: Iterable[tuple[str, str]]) -> dict[str, Children]:
    """The children of each folder, from the paths and stamps of all files. The top one is ""."""
    tree = {"": Children()}

    def children_of(folder: str) -> Children:
        missing = []
        while folder not in tree:
            missing.append(folder)
            folder = folder.rpartition("/")[0]
        for inner in reversed(missing):
            tree[folder].folders[inner.rpartition("/")[2]] = False
            tree[inner], folder = Children(), inner
        return tree[folder]

    for path, stamp in stamps:
        folder, _, name = path.rpartition("/")
        children_of(folder).files[name] = stamp
    return tree


def concurrently(work: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
    """Like `map`, for work that waits for a server."""
    context = copy_context()
    return map_on_threads(
        lambda task: context.copy().run(work, task), tasks, REQUESTS_AT_ONCE, 2 * REQUESTS_AT_ONCE
    )


def open_range(read: Callable[[int, int], bytes], start: int, size: int) -> IO[bytes]:
    """A stream of `size` bytes from `start`, of anything that can be read in ranges."""
    return io.BufferedReader(_Range(read, start, size), min(max(size, 1), BLOCK_BYTES))


class _Range(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], start: int, size: int) -> None:
        self._read, self._start, self._size, self._position = read, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a place before the start of the file was asked for")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, most: int) -> bytes:
        start, count = self._start + self._position, min(most, self._size - self._position)
        data = self._read(start, start + count) if count > 0 else b""
        self._position += len(data)
        return data
