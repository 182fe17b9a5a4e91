"""Reads the members of a zip file by byte ranges."""

import struct
import zipfile
from itertools import pairwise
from typing import IO, Any, cast

from datamodules.errors import SourceError
from datamodules.sources.stores.archives import Archive, Packed, member_name
from datamodules.sources.stores.stored import (
    folder_tree,
    open_range,
)

_ZIP_HEADER = struct.Struct("<4s22xHH")  # It ends with the lengths of two fields that follow.
_LONGEST_ZIP_HEADER = _ZIP_HEADER.size + 2 * 0xFFFF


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
                    self._members[member_name(info.filename)] = info, length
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
