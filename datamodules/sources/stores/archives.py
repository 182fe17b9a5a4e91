"""Archives as folders. Their members are read in memory, and never become local paths."""

import io
import lzma
import re
import struct
import sys
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO

from datamodules.cache import DamagedCacheError, Mapped
from datamodules.errors import DataError, SourceError
from datamodules.sources.stores.copies import open_copy, read_copy
from datamodules.sources.stores.stored import (
    BLOCK_BYTES,
    FOLDER,
    Children,
    changed_error,
    size_in,
)

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

SUFFIX = re.compile(r"\.(?:zip|t[gx]z|tbz2?|tar(?:\.(?:gz|bz2|xz|zstd?))?)(?=/|$)", re.IGNORECASE)
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, ZstdError)
# Only what is both this large and this much larger than its packed form is refused.
HARMLESS_BYTES, LARGEST_EXPANSION = 256 * 2**20, 200

_ERRORS = (*READ_ERRORS, zipfile.BadZipFile, tarfile.TarError, struct.error, RuntimeError)
_MOST_OPEN = 256

ReadRange = Callable[[int, int], bytes]


@dataclass(frozen=True)
class Packed:
    """The file of an archive.

    Attributes:
        is_far: Each read is a request.
    """

    address: str
    stamp: str
    size: int
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    read_range: ReadRange
    is_far: bool

    @classmethod
    def of_copy(cls, address: str, stamp: str, copy: Mapped) -> "Packed":
        reader, read_range = partial(open_copy, copy), partial(read_copy, copy)
        return cls(address, stamp, len(copy), reader, read_range, is_far=False)


class Archive:
    """Of several members with one name the last counts, as it would after unpacking."""

    tree: dict[str, Children]

    def __init__(self, packed: Packed) -> None:
        self.packed = packed

    def open(self, name: str) -> IO[bytes]:
        raise NotImplementedError

    def read(self, name: str) -> bytes:
        """The member, checked against its checksum."""
        raise NotImplementedError

    @contextmanager
    def naming_damage(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except _ERRORS as error:
            if getattr(error, "errno", None) and not name:  # The cache names the faults of a disk.
                raise
            cause = f"{name}: {error}" if name else str(error)
            raise SourceError(
                f"The archive {self.packed.address} is damaged, or changed while it was read "
                f"({cause}). Copy it again."
            ) from None

    def refuse_expansion(self, name: str, size: int, packed_size: int) -> None:
        if size > max(HARMLESS_BYTES, LARGEST_EXPANSION * packed_size):
            raise SourceError(
                f"In {self.packed.address}, {packed_size:,} bytes expand to {size >> 20:,} MiB "
                f"with {name}. The limit is {LARGEST_EXPANSION} times the packed size, or "
                f"{HARMLESS_BYTES >> 20} MiB. If you trust the archive, unpack it."
            )


def member_name(name: str) -> str:
    """Without a leading "/" or "./", and with "/" for Windows' separator."""
    parts = name.replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))


@dataclass(frozen=True)
class Member:
    """A file or folder in an archive. The name "" stands for the whole."""

    archive: Archive
    name: str

    def status(self) -> str | None:
        folder, _, name = self.name.rpartition("/")
        siblings = self.archive.tree.get(folder)
        if not self.name:
            return FOLDER
        return siblings.status_of(name) if siblings else None

    def children(self, deep: bool) -> Children:
        return self.archive.tree[self.name]

    @contextmanager
    def open(self, stamp: str) -> Iterator[IO[bytes]]:
        if size_in(stamp) <= BLOCK_BYTES:
            yield io.BytesIO(self.read(stamp))
            return
        with self._reading(), self.archive.open(self.name) as stream:
            yield stream

    def read(self, stamp: str) -> bytes:
        if self.status() != stamp:
            raise changed_error(self.archive.packed.address)
        with self._reading():
            return self.archive.read(self.name)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with self.archive.naming_damage(self.name):
                yield
        except (DamagedCacheError, SourceError):  # The next try starts from the file as it is then.
            opened.clear()
            raise


class _Opened:
    """The archives whose lists of members this process holds."""

    def __init__(self) -> None:
        self._archives: dict[tuple[str, int], Archive] = {}
        self._lock = threading.Lock()

    def get(self, key: tuple[str, int]) -> Archive | None:
        return self._archives.get(key)

    def add(self, key: tuple[str, int], archive: Archive) -> None:
        with self._lock:
            self._archives[key] = archive
            if len(self._archives) > _MOST_OPEN:
                del self._archives[next(iter(self._archives))]

    def clear(self) -> None:
        with self._lock:
            self._archives.clear()


opened = _Opened()
