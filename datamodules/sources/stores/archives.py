"""Zip and tar files as folders. Their members are read in memory, and never become local paths."""

import io
import json
import lzma
import posixpath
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
from itertools import pairwise
from typing import IO, Any, NamedTuple, cast

import numpy as np
import xxhash
from fsspec.compression import compr

from datamodules.cache import Cache, DamagedCacheError, Draft, Mapped
from datamodules.errors import DataError, SourceError
from datamodules.sources.stores.copies import open_copy, read_copy
from datamodules.sources.stores.stored import (
    BLOCK_BYTES,
    BROKEN_LINK,
    FOLDER,
    Children,
    changed_error,
    folder_tree,
    open_range,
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
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh9": "bz2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}
_ZIP_HEADER = struct.Struct("<4s22xHH")  # It ends with the lengths of two fields that follow.
_LONGEST_ZIP_HEADER = _ZIP_HEADER.size + 2 * 0xFFFF
_INDEX, _KEPT = "members.json", "members.bin"
_INDEX_VERSION = 1
_SMALL_BYTES = 4096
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


class Zip(Archive):
    def __init__(self, packed: Packed) -> None:
        super().__init__(packed)
        self._read_range = packed.read_range
        with self.naming_damage():
            infos = sorted(self._infos(), key=lambda info: info.header_offset)
            ends = pairwise([*(info.header_offset for info in infos), packed.size])
            self._members: dict[str, tuple[zipfile.ZipInfo, int]] = {}
            for info, (start, stop) in zip(infos, ends, strict=True):
                if start < 0 or start + info.compress_size > stop:
                    raise zipfile.BadZipFile(f"{info.filename} overlaps what follows it")
                if not info.filename.endswith(("/", "\\")):
                    length = min(stop - start, info.compress_size + _LONGEST_ZIP_HEADER)
                    self._members[_member_name(info.filename)] = info, length
        self.tree = folder_tree(
            (name, f"{info.file_size} {info.CRC:08x}") for name, (info, _) in self._members.items()
        )

    def _infos(self) -> list[zipfile.ZipInfo]:
        stream = open_range(self._read_range, 0, self.packed.size)
        try:  # macOS writes names as UTF-8, and does not say so.
            return zipfile.ZipFile(stream, metadata_encoding="utf-8").infolist()
        except UnicodeDecodeError:
            pass
        try:
            return zipfile.ZipFile(stream).infolist()
        except UnicodeDecodeError as error:
            raise zipfile.BadZipFile(error) from None

    def open(self, name: str) -> IO[bytes]:
        info, length = self._checked(name)
        stream = open_range(self._read_range, info.header_offset, length)
        stream.seek(_data_start(stream.read(_ZIP_HEADER.size)))
        return cast(IO[bytes], zipfile.ZipExtFile(stream, "r", info))

    def read(self, name: str) -> bytes:
        import imagecodecs  # Its deflate and its CRC are several times as fast as zlib's.

        info, length = self._checked(name)
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            return self.open(name).read(info.file_size)
        record = self._read_range(info.header_offset, info.header_offset + length)
        start = _data_start(record)
        content: Any = memoryview(record)[start : start + info.compress_size]
        if info.compress_type == zipfile.ZIP_DEFLATED:
            content = imagecodecs.deflate_decode(content, raw=True, out=info.file_size + 1)
        data = bytes(content)
        if (imagecodecs.deflate_crc32(data) if data else 0) != info.CRC:
            raise zipfile.BadZipFile("its checksum is wrong")
        return data

    def _checked(self, name: str) -> tuple[zipfile.ZipInfo, int]:
        info, length = self._members[name]
        address, methods = self.packed.address, (0, 8, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
        if info.flag_bits & 1:
            raise SourceError(f"{name} in {address} needs a password. Unpack the archive.")
        if info.compress_type not in methods:
            raise SourceError(
                f"{name} in {address} is compressed in a way that Python cannot read, such as "
                "Deflate64. Unpack the archive."
            )
        self.refuse_expansion(name, info.file_size, info.compress_size)
        return info, length


def _data_start(record: bytes) -> int:
    signature, *lengths = _ZIP_HEADER.unpack_from(record)
    if signature != b"PK\x03\x04":
        raise zipfile.BadZipFile("its header is wrong")
    return _ZIP_HEADER.size + sum(lengths)


class _TarMember(NamedTuple):
    """`start` is in the cache's file if the member `is_kept`, and else in the archive."""

    start: int
    size: int
    checksum: str
    is_kept: bool


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"it is cut short or is no tar file: {error}") from None


class Tar(Archive):
    """A tar file has neither a list of its members nor checksums, so one pass makes both.

    That pass keeps in the cache the members that would be slow to read again: all of a compressed
    archive, and the small ones of an archive on a server.
    """

    def __init__(self, packed: Packed, cache: Cache) -> None:
        super().__init__(packed)
        settings = {"version": _INDEX_VERSION}
        entry = cache.entry("tar", packed.address, settings, packed.stamp, self._scan, [_KEPT])
        index = json.loads((entry.folder / _INDEX).read_bytes())
        self._members = {name: _TarMember(*member) for name, member in index.items() if member}
        is_needed = any(member.is_kept for member in self._members.values())
        self._kept = (entry, entry.mapped(_KEPT, np.uint8)) if is_needed else None
        self.tree = folder_tree(
            (name, f"{member[1]} {member[2]}" if member else BROKEN_LINK)
            for name, member in index.items()
        )

    def open(self, name: str) -> IO[bytes]:
        member = self._members[name]
        return open_range(partial(self._read_range, member), member.start, member.size)

    def read(self, name: str) -> bytes:
        member = self._members[name]
        stop = member.start + member.size
        data = self._read_range(member, member.start, stop) if member.size else b""
        if xxhash.xxh3_64_hexdigest(data) != member.checksum:
            raise changed_error(self.packed.address)
        return data

    def _read_range(self, member: _TarMember, start: int, stop: int) -> bytes:
        if self._kept and member.is_kept:
            return read_copy(self._kept[1], start, stop)
        return self.packed.read_range(start, stop)

    def _scan(self, draft: Draft) -> dict[str, Any]:
        with (
            self.naming_damage(),
            self.packed.open() as stored,
            (draft.folder / _KEPT).open("wb") as kept,
        ):
            head = re.sub(rb"^BZh[1-9]", b"BZh9", stored.read(8))
            stored.seek(0)
            method = next((m for start, m in _COMPRESSIONS.items() if head.startswith(start)), None)
            stream = compr[method](stored, mode="rb") if method else stored
            index = self._index(stream, kept, keeps_all=bool(method))
            # Reading to the end also makes gzip and its like check their checksums.
            while rest := stream.read(BLOCK_BYTES):
                self.refuse_expansion("its padding", stream.tell(), self.packed.size)
                if rest.strip(b"\0"):
                    raise tarfile.ReadError("more follows its end")
            kept.write(b"\0")  # An empty file cannot be mapped.
        (draft.folder / _INDEX).write_text(json.dumps(index), encoding="ascii")
        return {}

    def _index(
        self, stream: IO[bytes], kept: IO[bytes], keeps_all: bool
    ) -> dict[str, _TarMember | None]:
        index: dict[str, _TarMember | None] = {}
        links = {}
        archive = tarfile.TarFile(fileobj=stream, tarinfo=_StrictHeader, encoding="utf-8")
        for info in archive:
            name = _member_name(info.name)
            self.refuse_expansion(name, info.offset_data + info.size, self.packed.size)
            if info.issym():
                target = posixpath.join(posixpath.dirname(name), info.linkname)
                index[name], links[name] = None, posixpath.normpath(target)
            elif info.islnk():
                index[name] = index.get(_member_name(info.linkname))
            elif info.isfile():
                is_small = self.packed.is_far and info.size <= _SMALL_BYTES
                is_kept = keeps_all or is_small or info.issparse()
                start, checksum = kept.tell() if is_kept else info.offset_data, xxhash.xxh3_64()
                for block in _blocks(archive, stream, info):
                    checksum.update(block)
                    if is_kept:
                        kept.write(block)
                index[name] = _TarMember(start, info.size, checksum.hexdigest(), is_kept)
            elif not info.isdir():
                index[name] = None
        return index | {name: index.get(target) for name, target in links.items()}


def _blocks(archive: tarfile.TarFile, stream: IO[bytes], info: tarfile.TarInfo) -> Iterator[bytes]:
    """The stream stands at the member's data, and is quicker to read than `extractfile`."""
    source = archive.extractfile(info) if info.issparse() else stream
    assert source is not None
    if not info.issparse():
        stream.seek(info.offset_data)
    for start in range(0, info.size, BLOCK_BYTES):
        yield source.read(min(BLOCK_BYTES, info.size - start))


def _member_name(name: str) -> str:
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
