"""Knows files by their bytes, so that moving or copying them costs no rebuild."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from datamodules.cache import Entry, digest
from datamodules.sources.files import File

_READ_AT_ONCE = 1 << 20


def hash_of(file: File) -> str:
    state = xxhash.xxh3_128()
    with file.open(decompress=False) as stream:
        while block := stream.read(_READ_AT_ONCE):
            state.update(block)
    return state.hexdigest()


@dataclass(frozen=True)
class FileContents:
    """The `Content` of an entry that depends on nothing but some files' bytes and formats.

    Attributes:
        stamps: Those that the files had when they were listed.
        arrangement: Whatever else shapes the entry, such as the split of each file.
    """

    files: Sequence[File]
    stamps: Sequence[str]
    arrangement: Any = None

    def outline(self) -> Any:
        files = [[file.format, file.compression, file.size()] for file in self.files]
        return [self.arrangement, files, self._is_as_listed()]

    def record(self, earlier: list[Any]) -> Any:
        hashes = list(self._hashes(dict(pair for record in earlier for pair in record)))
        # A file that was written during the build may not be what the entry holds.
        return hashes if self._is_as_listed() else None

    def is_in(self, entry: Entry) -> bool:
        record = entry.manifest["content"]
        return record is not None and all(
            found == expected
            for (_, found), (_, expected) in zip(self._hashes(dict(record)), record, strict=True)
        )

    def _hashes(self, known: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        """Each file's version and hash. Only files of a version that is not `known` are read."""
        for file, stamp in zip(self.files, self.stamps, strict=True):
            version = digest([file.identity, stamp])
            yield version, known.get(version) or hash_of(file)

    def _is_as_listed(self) -> bool:
        return [file.stamp() for file in self.files] == list(self.stamps)
