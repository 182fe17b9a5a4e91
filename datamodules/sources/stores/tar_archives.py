"""Reads the members of a tar file, through an index that is kept in the cache."""

import json
import posixpath
import re
import tarfile
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from fsspec.compression import compr

from datamodules.cache import Cache, Draft
from datamodules.sources.stores.archives import Archive, Packed, member_name
from datamodules.sources.stores.copies import read_copy
from datamodules.sources.stores.stored import (
    BLOCK_BYTES,
    BROKEN_LINK,
    changed_error,
    folder_tree,
    open_range,
)

_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh9": "bz2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}
_INDEX, _KEPT = "members.json", "members.bin"
_INDEX_VERSION = 1
_SMALL_BYTES = 4096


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
            name = member_name(info.name)
            self.refuse_expansion(name, info.offset_data + info.size, self.packed.size)
            if info.issym():
                target = posixpath.join(posixpath.dirname(name), info.linkname)
                index[name], links[name] = None, posixpath.normpath(target)
            elif info.islnk():
                index[name] = index.get(member_name(info.linkname))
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
