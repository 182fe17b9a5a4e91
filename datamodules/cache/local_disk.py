"""Keeps a machine's mirror of a remote cache within its limit, whichever processes use it.

To make room, the shards and entries that no process has open are deleted, least recently used
first. Finding them means listing the mirror, so a file counts what has been added since.
"""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from datamodules.cache import locks
from datamodules.cache.checksums import CHECKSUMS
from datamodules.errors import DataError

SHARDS = "shards"  # The folder of a slot that holds them.
_USED_BYTES = "used-bytes"
_DEFAULT_SHARE_OF_DISK = 0.8
_SHARE_FREED_AHEAD = 0.05  # So that the mirror is not listed again for each shard.
_PAGE_BYTES = 4096


class _Item(NamedTuple):
    """A shard, or a folder with an entry or a draft."""

    last_used: int
    size: int
    path: str
    is_shard: bool


@dataclass(frozen=True)
class LocalDisk:
    """The mirror at `root`. Without a `given_limit`, it leaves a fifth of the free space free."""

    root: Path
    given_limit: int | None

    @cached_property
    def limit(self) -> int:
        if self.given_limit is not None:
            return self.given_limit
        free = shutil.disk_usage(self.root).free
        return int(_DEFAULT_SHARE_OF_DISK * (free + self._list()[0]))

    def room(self) -> int:
        """What the limit leaves for shards, beside the entries that are in use."""
        used, items = self._list(with_shards=False)
        idle = (item for item in items if not locks.is_locked(Path(item.path, CHECKSUMS), True))
        return self.limit - used + sum(item.size for item in idle)

    def refuse(self, what: str, size: int) -> DataError:
        """The error for when `what` needs a `room` of `size`."""
        needed = -(-(self.limit - self.room() + size) // 10**6)
        if self.given_limit is None:
            return DataError(
                f"{what} needs {needed:,} MB in {self.root}, but its disk can spare only "
                f"{self.limit // 10**6:,} MB. Free some, or set DATAMODULES_CACHE to a larger disk."
            )
        return DataError(
            f"local_cache_size is {self.limit / 10**6:,.6g} MB, but {what[0].lower()}{what[1:]} "
            f"needs {needed:,} MB. Raise local_cache_size."
        )

    def make_room(self, size: int = 0, recount: bool = True) -> None:
        """Frees `size` bytes of the limit. Only shards are counted without a `recount`."""
        with self._reserving(size, recount, is_counted=False):
            pass

    def keep(self, path: Path, content: bytes) -> None:
        """Saves a shard, unless all that could make room for it is in use."""
        unfinished = path.with_name(f"{uuid.uuid4().hex}.part")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with suppress(FileNotFoundError), unfinished.open("wb") as file:  # If it is cleared.
                locks.lease(file.fileno())
                with self._reserving(_in_pages(len(content))) as fits:
                    if not fits:
                        return
                    file.truncate(len(content))  # A listing now counts it.
                file.write(content)
                file.close()
                # A listing that is under way would find it by neither name, and count too little.
                with locks.locked_file(self.root / _USED_BYTES):
                    unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    @contextmanager
    def _reserving(
        self, size: int, recount: bool = False, is_counted: bool = True
    ) -> Iterator[bool]:
        """Holds the mirror's lock, and gives whether `size` more bytes fit."""
        with locks.locked_file(self.root / _USED_BYTES) as file:
            counted = os.read(file, 8)
            used = int.from_bytes(counted, "little")
            if recount or not counted or used + size > self.limit:
                used = self._evict(self.limit - size)
            fits = used + size <= self.limit
            os.lseek(file, 0, os.SEEK_SET)
            os.write(file, (used + (size if fits and is_counted else 0)).to_bytes(8, "little"))
            yield fits

    def _evict(self, most: int) -> int:
        """Deletes until no more than `most` bytes are left, if it can. Returns how many are."""
        used, items = self._list()
        if used > most:
            for item in sorted(items):
                if used <= most - _SHARE_FREED_AHEAD * self.limit:
                    break
                if _remove_if_idle(item):
                    used -= item.size
        return used

    def _list(self, with_shards: bool = True) -> tuple[int, list[_Item]]:
        """The bytes in use, and the items that could be deleted."""
        labels, items = _PAGE_BYTES, []
        for slot in _children(self.root):
            labels += _PAGE_BYTES
            for child in _children(slot.path):
                labels += _PAGE_BYTES
                if child.name == SHARDS:
                    for shard in _children(child.path) if with_shards else ():
                        with suppress(FileNotFoundError):
                            size, used = _in_pages(shard.stat().st_size), shard.stat().st_mtime_ns
                            items.append(_Item(used, size, shard.path, True))
                elif child.is_dir():
                    with suppress(FileNotFoundError):
                        used = child.stat().st_mtime_ns
                        items.append(_Item(used, size_of(child.path), child.path, False))
        return labels + sum(item.size for item in items), items


def mark_used(path: Path) -> None:
    with suppress(OSError):
        now = time.time_ns()  # The file system's own clock is too coarse to order shards.
        os.utime(path, ns=(now, now))


def size_of(folder: str | Path) -> int:
    """The bytes that a folder's files take on the disk. Linked files count once."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # A running job may have deleted it since.
                status = os.stat(os.path.join(parent, name))
                sizes[status.st_ino] = _in_pages(status.st_size)
    return sum(sizes.values())


def _in_pages(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


def _children(folder: str | Path) -> list[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as children:
        return list(children)
    return []


def _remove_if_idle(item: _Item) -> bool:
    path = Path(item.path)
    with suppress(Timeout, OSError):
        if not item.is_shard:
            with locks.locked(path.parent, wait=False):  # Or it may be under construction.
                return locks.remove_unless_leased(path / CHECKSUMS)
        if not locks.is_locked(path, or_leased=True):
            path.unlink()
            return True
    return False
