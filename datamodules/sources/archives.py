"""Zip and tar files as folders. Their members are read in memory, and never become local paths.

`zipfile` and `tarfile` parse and unpack them. The index is ours, so that each member is one range
of bytes, which any thread reads with one request. The readers of `zipfile` and fsspec share one
stream. They hold 500 bytes for each member of a zip file, and we hold 130. fsspec scans a tar file
in each process, which takes 0.64 s for 10,000 members, and our stored index takes 0.02 s.
"""

import bz2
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
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, pairwise
from typing import IO, Any, NamedTuple, cast

import numpy as np
import xxhash
from fsspec.compression import compr

from datamodules.cache import Cache, DamagedCacheError, Draft, Entry, Mapped
from datamodules.common import limits
from datamodules.errors import DataError, SourceError
from datamodules.sources.backends import (
    BLOCK_BYTES,
    BROKEN_LINK,
    Children,
    ReadRange,
    Tree,
    changed_error,
    open_range,
    read_copy,
    size_in,
)

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

SUFFIX = re.compile(r"\.(?:zip|t[gx]z|tbz2?|tar(?:\.(?:gz|bz2|xz|zstd?))?)(?=/|$)", re.IGNORECASE)
# How a tar file's member is named if a later one has its name: "0001~earlier1.jpg".
EARLIER = re.compile(r"~earlier\d+(\.[^/]*)?$")
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, ZstdError)

_DAMAGE = (*READ_ERRORS, zipfile.BadZipFile, tarfile.TarError, struct.error, RuntimeError)
_MOST_INDEXED_MEMBERS = 5_000_000  # A process holds about 130 bytes for each.


@dataclass(frozen=True)
class Packed:
    """The file of an archive. If it `is_remote`, each read is a request."""

    address: str
    stamp: str
    size: int
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    read_range: ReadRange
    is_remote: bool = False


class Span(NamedTuple):
    """Where a member lies, and how it is stored there. `length` includes a zip file's header."""

    start: int
    length: int
    packed_size: int
    size: int
    checksum: int
    method: int


_NO_FILE = 2**20  # As a method: a broken link, a pipe or a device.
_LINK = Span(0, 0, 0, 0, 0, _NO_FILE)


class Archive(ABC):
    """The index of an archive's members, and their content."""

    def __init__(self, packed: Packed) -> None:
        self.packed = packed
        with self.naming_damage():
            members = self._members()
        names = sorted(members)
        numbers = chain.from_iterable(map(members.__getitem__, names))
        self._spans = np.fromiter(numbers, np.uint64).reshape(-1, len(Span._fields))
        self.tree = Tree(names, self._stamp_at)
        folders = {name.rpartition("/")[0] for name in names}
        if sum(name.count("/") for name in folders) > limits.MAX_SPARE_FOLDERS + 10 * len(names):
            raise self._refusal("has far more folders than files")

    @abstractmethod
    def _members(self) -> Mapping[str, Sequence[int]]: ...

    @abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    def read(self, name: str) -> bytes:
        """The member, checked against its checksum."""
        return self.open(name).read()

    def _span_of(self, name: str) -> Span:
        return Span(*self._spans[self.tree.row_of(name)].tolist())

    def _stamp_at(self, row: int) -> str:
        *_, size, checksum, method = self._spans[row].tolist()
        return BROKEN_LINK if method == _NO_FILE else f"{size} {checksum:08x}"

    @contextmanager
    def naming_damage(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except _DAMAGE as error:
            if getattr(error, "errno", None) and not name:  # The cache names the faults of a disk.
                raise
            cause = f"{name}: {error}" if name else str(error)
            raise SourceError(
                f"The archive {self.packed.address} is damaged, or changed while it was read "
                f"({cause}). Copy it again."
            ) from None

    def _checked_name(self, name: str) -> str:
        """Without a leading "/" or "./", and with "/" for Windows' separator."""
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
        if len(name) > limits.MAX_NAME_LENGTH or len(parts) > limits.MAX_NESTING:
            raise self._refusal(
                f"has a name of over {limits.MAX_NAME_LENGTH:,} characters or {limits.MAX_NESTING} "
                f"folders, which starts with {name[:40]!r}"
            )
        return "/".join(parts)

    def _refuse_expansion(self, name: str, size: int, packed_size: int) -> None:
        if size > max(limits.MAX_HARMLESS_BYTES, limits.MAX_EXPANSION * packed_size):
            raise self._refusal(
                f"expands from {packed_size:,} bytes to {size >> 20:,} MiB with {name}. The limit "
                f"is {limits.MAX_EXPANSION} times the packed size, or "
                f"{limits.MAX_HARMLESS_BYTES >> 20} MiB"
            )

    def _refusal(self, fault: str) -> SourceError:
        return SourceError(
            f"The archive {self.packed.address} {fault}. If you trust it, unpack it."
        )


@dataclass(frozen=True)
class Member:
    """The `Backend` of a file or folder in an archive. The name "" stands for the whole."""

    archive: Archive
    name: str

    def status(self) -> str | None:
        return self.archive.tree.status(self.name)

    def children(self, deep: bool) -> Children:
        return self.archive.tree.children(self.name)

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
            forget_all()
            raise


# The archives whose indexes this process holds, by their address and the key of their access.
opened: dict[tuple[str, int], Archive] = {}
_opening = threading.Lock()


def remember(key: tuple[str, int], archive: Archive) -> None:
    with _opening:
        opened[key] = archive
        members = sum(len(one.tree.paths) for one in opened.values())
        while members > _MOST_INDEXED_MEMBERS and len(opened) > 1:
            members -= len(opened.pop(next(iter(opened))).tree.paths)


def forget_all() -> None:
    with _opening:
        opened.clear()
    _kept_members.cache_clear()


_ZIP_HEADER = struct.Struct("<4s22xHH")  # It ends with the lengths of two fields that follow.
_LONGEST_ZIP_HEADER = _ZIP_HEADER.size + 2 * 0xFFFF
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ENCRYPTED = 2**16  # As a method. Those of the format have 16 bits.


class Zip(Archive):
    """Of two members with one name, the later counts."""

    def _members(self) -> dict[str, Span]:
        stream = open_range(self.packed.read_range, 0, self.packed.size)
        try:
            try:  # macOS writes names as UTF-8, and does not say so.
                infos = zipfile.ZipFile(stream, metadata_encoding="utf-8").infolist()
            except UnicodeDecodeError:
                infos = zipfile.ZipFile(stream).infolist()
        except UnicodeDecodeError as error:
            raise zipfile.BadZipFile(error) from None
        infos.sort(key=lambda info: info.header_offset)
        ends = pairwise([*(info.header_offset for info in infos), self.packed.size])
        members = {}
        for info, (start, stop) in zip(infos, ends, strict=True):
            if start < 0 or start + info.compress_size > stop:
                raise zipfile.BadZipFile(f"{info.filename[:100]} overlaps what follows it")
            if not info.filename.endswith(("/", "\\")):
                length = min(stop - start, info.compress_size + _LONGEST_ZIP_HEADER)
                method = _ENCRYPTED if info.flag_bits & 1 else info.compress_type
                span = Span(start, length, info.compress_size, info.file_size, info.CRC, method)
                members[self._checked_name(info.filename)] = span
        return members

    def open(self, name: str) -> IO[bytes]:
        span = self._readable_span(name)
        stream: Any = open_range(self.packed.read_range, span.start, span.length)
        signature, *lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
        if signature != b"PK\x03\x04":
            raise zipfile.BadZipFile("its header is wrong")
        start = span.start + stream.seek(sum(lengths), io.SEEK_CUR)
        info = zipfile.ZipInfo(name)
        info.file_size, info.compress_size, info.CRC = span.size, span.size, span.checksum
        # zipfile would expand bzip2 and LZMA without a limit, so it only checks their content.
        if span.method == zipfile.ZIP_BZIP2:
            stream = bz2.BZ2File(open_range(self.packed.read_range, start, span.packed_size))
        elif span.method == zipfile.ZIP_LZMA:
            stream = _lzma_member(stream.read(span.packed_size), span.size)
        else:
            info.compress_type, info.compress_size = span.method, span.packed_size
        member = zipfile.ZipExtFile(stream, "r", info)
        member.MAX_N = span.size + 1  # Or `read()` would inflate up to 1 GiB, whatever is declared.
        return cast(IO[bytes], member)

    def _readable_span(self, name: str) -> Span:
        span, address = self._span_of(name), self.packed.address
        if span.method == _ENCRYPTED:
            raise SourceError(f"{name} in {address} needs a password. Unpack the archive.")
        if span.method not in _ZIP_METHODS:
            raise SourceError(
                f"{name} in {address} is compressed in a way that Python cannot read, such as "
                "Deflate64. Unpack the archive."
            )
        self._refuse_expansion(name, span.size, span.packed_size)
        return span


def _lzma_member(packed: bytes, size: int) -> lzma.LZMAFile:
    code, dictionary_size = struct.unpack_from("<4xBI", packed)
    options = {"lc": code % 9, "lp": code // 9 % 5, "pb": code // 45}
    options |= {"id": lzma.FILTER_LZMA1, "dict_size": min(dictionary_size, max(size, 4096))}
    return lzma.LZMAFile(io.BytesIO(packed[9:]), format=lzma.FORMAT_RAW, filters=[options])


_TAR_COMPRESSIONS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh[1-9]": "bz2",
    rb"\xfd7zXZ": "xz",
    rb"\x28\xb5\x2f\xfd": "zstd",
}
_INDEX, _KEPT, _INDEX_VERSION = "members.json", "members.bin", 2
_IN_ARCHIVE, _IN_CACHE = 0, 1  # The methods of a tar file's members.
_SMALL_BYTES = 4096


class _StrictHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        """`tarfile` takes a damaged or missing header for the end of the archive."""
        try:
            info = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"it is cut short or is no tar file: {error}") from None
        if info.size < 0:  # It would step back, and read the same header for ever.
            raise tarfile.ReadError("a member's size is negative")
        return info

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """`tarfile`'s hook for subclasses. It would read a long name whole, whatever its size."""
        if self.type in b"LKxgX" and not 0 <= self.size <= limits.MAX_HEADER_BYTES:
            raise tarfile.ReadError(f"a member's header has {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


class Tar(Archive):
    """A tar file has neither a list of its members nor checksums, so one pass makes both.

    That pass keeps in the cache the members that would be slow to read again: all of a compressed
    archive, and the small ones of an archive on a server.
    """

    def __init__(self, packed: Packed, cache: Cache) -> None:
        self._cache = cache
        super().__init__(packed)

    def entry(self) -> Entry:
        packed, settings = self.packed, {"version": _INDEX_VERSION}
        return self._cache.entry("tar", packed.address, settings, packed.stamp, self._scan, [_KEPT])

    def _members(self) -> dict[str, list[int]]:
        entry = self.entry()  # It stays on the disk for as long as it is held.
        return json.loads((entry.folder / _INDEX).read_bytes())

    def open(self, name: str) -> IO[bytes]:
        span = self._span_of(name)
        return open_range(self._reader_of(span), span.start, span.size)

    def read(self, name: str) -> bytes:
        span = self._span_of(name)
        data = self._reader_of(span)(span.start, span.start + span.size) if span.size else b""
        if xxhash.xxh3_64_intdigest(data) != span.checksum:
            raise changed_error(self.packed.address)
        return data

    def _reader_of(self, span: Span) -> ReadRange:
        is_kept = span.method == _IN_CACHE
        return partial(read_copy, _kept_members(self)) if is_kept else self.packed.read_range

    def _scan(self, draft: Draft) -> dict[str, Any]:
        with (
            self.naming_damage(),
            self.packed.open() as stored,
            (draft.folder / _KEPT).open("wb") as kept,
        ):
            head = stored.read(8)
            stored.seek(0)
            methods = [name for start, name in _TAR_COMPRESSIONS.items() if re.match(start, head)]
            stream = compr[methods[0]](stored, mode="rb") if methods else stored
            index = self._index(stream, kept, keeps_all=bool(methods))
            # Reading to the end also makes gzip and its like check their checksums.
            while rest := stream.read(BLOCK_BYTES):
                self._refuse_expansion("its padding", stream.tell(), self.packed.size)
                if rest.strip(b"\0"):
                    raise tarfile.ReadError("more follows its end")
            kept.write(b"\0")  # An empty file cannot be mapped.
        (draft.folder / _INDEX).write_text(json.dumps(index), encoding="ascii")
        return {}

    def _index(self, stream: IO[bytes], kept: IO[bytes], keeps_all: bool) -> dict[str, Span]:
        members: list[tuple[str, Span]] = []
        latest: dict[str, Span] = {}
        links: dict[str, str] = {}
        sparse_bytes = 0
        archive = tarfile.TarFile(fileobj=stream, tarinfo=_StrictHeader, encoding="utf-8")
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            name, span = self._checked_name(info.name), _LINK
            self._refuse_expansion(
                name, sparse_bytes + info.offset_data + info.size, self.packed.size
            )
            sparse_bytes += info.size if info.issparse() else 0
            links.pop(name, None)
            if info.issym():
                target = posixpath.join(posixpath.dirname(name), info.linkname)
                links[name] = posixpath.normpath(target)
            elif info.islnk():
                span = latest.get(self._checked_name(info.linkname), _LINK)
            elif info.isfile():
                is_small = self.packed.is_remote and info.size <= _SMALL_BYTES
                is_kept = keeps_all or is_small or info.issparse()
                span = _scan_member(archive, stream, info, kept if is_kept else None)
            # tar stores a file that it was given twice as a link to itself.
            if not info.isdir() and latest.get(name) != span:
                members.append((name, span))
                latest[name] = span
        index = _with_distinct_names(members) if len(latest) < len(members) else latest
        return index | {name: latest.get(target, _LINK) for name, target in links.items()}


@lru_cache(512)  # Each holds a file open.
def _kept_members(archive: Tar) -> Mapped:
    return archive.entry().mapped(_KEPT, np.uint8)


def _scan_member(
    archive: tarfile.TarFile, stream: IO[bytes], info: tarfile.TarInfo, kept: IO[bytes] | None
) -> Span:
    stream.seek(info.offset_data)  # The stream is quicker to read than `extractfile`.
    source: Any = archive.extractfile(info) if info.issparse() else stream
    start, checksum = kept.tell() if kept else info.offset_data, xxhash.xxh3_64()
    for done in range(0, info.size, BLOCK_BYTES):
        checksum.update(block := source.read(min(BLOCK_BYTES, info.size - done)))
        if kept:
            kept.write(block)
    method = _IN_CACHE if kept else _IN_ARCHIVE
    return Span(start, info.size, info.size, info.size, checksum.intdigest(), method)


def _with_distinct_names(members: Sequence[tuple[str, Span]]) -> dict[str, Span]:
    """As in WebDataset, consecutive members whose names agree up to the first dot are a sample.

    The last of several members keeps their name, as it would after unpacking. The sample of each
    earlier one gets a stem of its own, so that none is lost and none is mixed with another.
    """
    samples: list[tuple[str, dict[str, Span]]] = []
    for name, span in members:
        dot = name.find(".", name.rfind("/") + 1)
        stem, ending = (name, "") if dot < 0 else (name[:dot], name[dot:])
        if not samples or samples[-1][0] != stem or ending in samples[-1][1]:
            samples.append((stem, {}))
        samples[-1][1][ending] = span
    remaining = Counter(name for name, _ in members)
    taken, numbers = {stem for stem, _ in samples}, Counter[str]()
    index = {}
    for stem, spans in samples:
        remaining.subtract(stem + ending for ending in spans)
        own = stem
        while any(remaining[stem + ending] for ending in spans) and own in taken:
            numbers[stem] += 1
            own = f"{stem}~earlier{numbers[stem]}"
        index.update({own + ending: span for ending, span in spans.items()})
    return index
