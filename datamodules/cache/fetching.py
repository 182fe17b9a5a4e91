"""Reads the files of a remote cache through whole shards, which are kept on the local disk."""

import errno
import mmap
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from datamodules.cache import locks
from datamodules.cache.checksums import Checksums, DamagedCacheError, ranges
from datamodules.cache.local_disk import SHARDS, LocalDisk, mark_used
from datamodules.cache.mapped import Mapped, Spans, map_file
from datamodules.cache.remote import RemoteFolder
from datamodules.cache.shards import Shard
from datamodules.common.remote import concurrently
from datamodules.errors import DataError, SourceError

# Beside a manifest, it names a shard that a reader found damaged. The next start tries that first.
DAMAGE_REPORT = "damaged"
REMEDY = "Prepare the data again where its source is, and it will be rebuilt."
SHARDS_AT_ONCE = 16
_TRIES_OF_A_WRONG_REPLY = 2
_MOST_BYTES_JOINED_IN_MEMORY = 32 << 20
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # Python 3.13 has it by name.


@dataclass
class ShardStore:
    """Gives the shards of a remote entry, from the local disk if they are there.

    A shard is verified when it is fetched, or when this process first finds it on the disk. It
    stays on the disk for as long as any process has it open.

    Attributes:
        remote: The entry's folder in the remote cache.
        folder: Its local copy.
        has_whole_files: The entry was copied from a local cache, so shards are ranges of its files.
        opened: The shards that are open in this process, by name.
    """

    remote: RemoteFolder
    folder: Path
    disk: LocalDisk
    has_whole_files: bool = False

    def __post_init__(self) -> None:
        self.opened: weakref.WeakValueDictionary[str, memoryview] = weakref.WeakValueDictionary()
        self._verified: set[str] = set()
        self._last: memoryview | None = None  # It stays open, since reads in order need it again.

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardStore, (self.remote, self.folder, self.disk, self.has_whole_files)

    def has_read(self, shard: Shard) -> bool:
        return shard.name in self._verified

    def read(self, shard: Shard) -> memoryview:
        path = self.folder.parent / SHARDS / shard.name
        with self._disk_errors():
            content = self.opened.get(shard.name) or self._open(shard, path)
            if content is None:
                fetched = self.fetch(shard)
                self._verified.add(shard.name)
                self.disk.keep(path, fetched)
                content = self._open(shard, path) or memoryview(fetched)
        mark_used(path)
        self._last = content = self.opened.setdefault(shard.name, content)
        return content

    def fetch(self, shard: Shard) -> bytes:
        """Downloads a shard, and verifies it."""
        for _ in range(_TRIES_OF_A_WRONG_REPLY):
            if self.has_whole_files:
                content = self.remote.read(shard.file, shard.start, shard.start + shard.size)
            else:
                content = (self.remote.parent / SHARDS).read(shard.name)
            if content is not None and shard.matches(content):
                return content
        with suppress(OSError):
            (self.folder / DAMAGE_REPORT).write_text(shard.name, encoding="ascii")
        with suppress(SourceError):  # A key that may only read cannot tell the other machines.
            self.remote.write(DAMAGE_REPORT, shard.name.encode())
        fault = "is missing" if content is None else "is not as it was written"
        raise DamagedCacheError(
            f"The cache {self.remote} is damaged: a shard of {shard.file} {fault}. {REMEDY}"
        )

    def join(self, shards: Sequence[Shard], path: Path) -> None:
        """Writes the shards of a file into `path`."""

        def write(shard: Shard) -> None:
            local = self._open(shard, self.folder.parent / SHARDS / shard.name)
            content = local or self.fetch(shard)
            with path.open("r+b") as file:
                file.seek(shard.start)
                file.write(content)

        with self._disk_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            concurrently(write, shards, SHARDS_AT_ONCE)

    def _open(self, shard: Shard, path: Path) -> memoryview | None:
        try:
            with path.open("rb", buffering=0) as file:
                locks.lease(file.fileno())
                content = map_file(file)
        except FileNotFoundError:
            return None
        if len(content) != shard.size or not (self.has_read(shard) or shard.matches(content)):
            path.unlink(missing_ok=True)
            return None
        self._verified.add(shard.name)
        return content

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                message = f"The disk of {self.disk.root} is full. Lower local_cache_size."
            else:
                message = f"The cache {self.folder} cannot be written to ({error}). Start again."
            raise DataError(message) from error


class Shards:
    """Files of a remote cache, laid end to end, and read through their shards.

    Attributes:
        listed: The shards, in order.
        ids: A number for each, which depends only on its content.
        starts, stops: Where each begins and ends among the bytes of all the files.
    """

    def __init__(
        self, store: ShardStore, files: Sequence[Sequence[Shard]], lease: Checksums
    ) -> None:
        self._lease = lease  # It keeps the entry's folder on the disk.
        self.store, self.listed = store, [shard for file in files for shard in file]
        starts, self.size = [], 0
        for file in filter(None, files):
            starts += [self.size + shard.start for shard in file]
            self.size += file[-1].start + file[-1].size
        self.ids = np.array([int(shard.name[:15], 16) for shard in self.listed], np.int64)
        self.starts = np.array(starts, np.int64)
        self.stops = self.starts + np.array([shard.size for shard in self.listed], np.int64)

    def numbers(self, starts: np.ndarray) -> np.ndarray:
        """The shard in which each of these bytes lies."""
        return self.starts.searchsorted(starts, side="right") - 1

    def needed(self, starts: np.ndarray, sizes: np.ndarray) -> list[Shard]:
        """All that `read` takes these spans from."""
        starts, stops = starts[sizes > 0], (starts + sizes)[sizes > 0]
        firsts = self.numbers(starts)
        counts = np.maximum(self.stops.searchsorted(stops) - firsts, 0) + 1
        return [self.listed[n] for n in np.unique(ranges(firsts, counts)).tolist()]

    def read(self, starts: np.ndarray, sizes: np.ndarray) -> Sequence[bytes | memoryview]:
        """The bytes of each span. They are copied unless a loader has all their shards open."""
        if not self.listed:
            return [b""] * len(starts)
        numbers, stops, opened = self.numbers(starts), starts + sizes, self.store.opened.get
        contents: list[Any] = [opened(self.listed[number].name) for number in numbers.tolist()]
        if not all(contents) or (stops > self.stops[numbers]).any():
            return self._copy(starts, sizes)
        firsts = self.starts[numbers]
        spans = zip(contents, (starts - firsts).tolist(), (stops - firsts).tolist(), strict=True)
        return [content[start:stop] for content, start, stop in spans]

    def _copy(self, starts: np.ndarray, sizes: np.ndarray) -> list[memoryview]:
        """Lets go of each shard at once, so that a read may cover more than the disk holds."""
        pieces = [memoryview(bytearray(size)) for size in sizes.tolist()]
        parts: dict[int, list[tuple[int, memoryview]]] = defaultdict(list)
        firsts = self.numbers(starts).tolist()
        for number, start, rest in zip(firsts, starts.tolist(), pieces, strict=True):
            while len(rest):
                room = self.stops.item(number) - start
                parts[number].append((start - self.starts.item(number), rest[:room]))
                number, start, rest = number + 1, start + room, rest[room:]

        def fill(number: int) -> None:
            content = self.store.read(self.listed[number])
            for offset, part in parts[number]:
                part[:] = content[offset : offset + len(part)]

        new = [number for number in parts if not self.store.has_read(self.listed[number])]
        for number in parts.keys() - new:
            fill(number)
        concurrently(fill, new)
        return pieces


class ShardedFile(Mapped):
    """A file of a remote cache. It fetches the shards of what is read, and `unchecked` is blank."""

    is_contiguous = False

    def __init__(self, path: Path, dtype: DTypeLike | None, shards: Shards) -> None:
        self._shards = shards
        self._whole: np.ndarray | None = None
        super().__init__(path, dtype)
        self._arguments, self._is_verified = (path, dtype, shards), False
        self.has_checksums = True  # The shards' names are their hashes.

    @property
    def array(self) -> np.ndarray:
        if self._whole is None:
            self._whole = self._array_in(self._joined().toreadonly())
        return self._whole

    def checked(self, starts: ArrayLike, counts: ArrayLike = 1) -> np.ndarray:
        if self._whole is not None or not self.unchecked.flags.c_contiguous:
            return self.array
        starts, sizes = self._bytes_of(starts, counts)
        if sizes.max(initial=0) > self._shards.size // 2:
            return self.array
        content = _blank(self._shards.size, writable=True)
        for start, piece in zip(starts.tolist(), self._shards.read(starts, sizes), strict=True):
            content[start : start + len(piece)] = piece
        return self._array_in(content.toreadonly())

    def runs(self, starts: np.ndarray, counts: ArrayLike) -> np.ndarray:
        if not (self.unchecked.flags.c_contiguous and self._row_bytes):
            return super().runs(starts, counts)
        joined = bytearray().join(self._shards.read(*self._bytes_of(starts, counts)))
        return np.frombuffer(joined, self.unchecked.dtype).reshape(-1, *self.unchecked.shape[1:])

    def spans(self, starts: ArrayLike, counts: ArrayLike = 1) -> list[Spans]:
        return [Spans(self._shards, *self._bytes_of(starts, counts))]

    def refuse_shortened(self) -> None:
        """Each shard is checked when it is opened."""

    def _open(self) -> memoryview:
        return _blank(self._shards.size, writable=False)

    def _first_bytes(self, count: int) -> bytes:
        return bytes(self._shards.read(np.array([0]), np.array([count]))[0])

    def _joined(self) -> memoryview:
        size, store = self._shards.size, self._shards.store
        if size <= _MOST_BYTES_JOINED_IN_MEMORY:
            return memoryview(self._shards.read(np.array([0]), np.array([size]))[0])
        if size > store.disk.room():
            raise store.disk.refuse(f"Reading all of {self.path.name} from {store.remote}", size)
        # In the entry's folder it counts towards the limit, for as long as this object lives.
        self._file = tempfile.NamedTemporaryFile(dir=store.folder, buffering=0)  # noqa: SIM115
        self._file.truncate(size)
        store.disk.make_room()
        store.join(self._shards.listed, Path(self._file.name))
        return map_file(self._file)  # type: ignore[arg-type]


def _blank(size: int, writable: bool) -> memoryview:
    """Zeros, of any size, which take memory only where they are overwritten."""
    if sys.platform == "win32" or not size:
        return memoryview(mmap.mmap(-1, size + 1))[:size]
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    content = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE, protection)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # Writing a row would otherwise clear two megabytes.
        with suppress(OSError):
            content.madvise(mmap.MADV_NOHUGEPAGE)
    return memoryview(content)
