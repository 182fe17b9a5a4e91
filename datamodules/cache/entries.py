"""An entry: a folder of flat files, with their checksums and a manifest that lists them.

It holds no absolute path, so it can be copied elsewhere and opened there.
"""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_64_hexdigest

from datamodules.cache.checksums import (
    CHECKSUM_TYPE,
    CHECKSUMS,
    MANIFEST,
    Checksums,
    DamagedCacheError,
    FileChecksums,
    checksums_of,
    count_blocks,
)
from datamodules.cache.fetching import Fetcher
from datamodules.cache.local_disk import LocalDisk
from datamodules.cache.mapped import Mapped
from datamodules.cache.remote import RemoteFolder
from datamodules.cache.stamps import digest

FORMAT_VERSION = 2
# Up to this much bulk data is verified on opening too, so that damage costs a rebuild and no run.
MOST_BULK_BYTES_VERIFIED_ON_OPENING = 32 << 20
_LEAVES_ITS_FOLDER = re.compile(r"^/|\.\.|[\\:]")


@dataclass(frozen=True, eq=False)
class Entry:
    """A published cache folder. It stays on disk while this object, or a map from it, lives.

    Attributes:
        source: Where the data came from, as the caller of `Cache.entry` put it.
        remote: The folder in a remote cache, of which `folder` is the copy.
    """

    folder: Path
    manifest: dict[str, Any]
    checksums: Checksums
    source: str = ""
    remote: RemoteFolder | None = None

    @classmethod
    def open(
        cls, folder: Path, source: str = "", remote: RemoteFolder | None = None
    ) -> "Entry | None":
        """The entry in `folder`, with all but its bulk data verified. None if it is not whole."""
        try:
            manifest = read_manifest((folder / MANIFEST).read_bytes())
            return None if manifest is None else cls.verified(folder, manifest, source, remote)
        except (FileNotFoundError, PermissionError, DamagedCacheError):
            return None

    @classmethod
    def verified(
        cls, folder: Path, manifest: dict[str, Any], source: str, remote: RemoteFolder | None
    ) -> "Entry":
        """As `open`, but a fault is raised."""
        entry = cls(folder, manifest, Checksums(folder, manifest["checksums"]), source, remote)
        entry._verify()
        return entry

    @property
    def details(self) -> dict[str, Any]:
        """What the builder returned: counts, statistics and the like."""
        return self.manifest["details"]

    @property
    def key(self) -> str:
        """Stands for this entry's content, in the stamps of what is worked out from it."""
        return digest([self.manifest["settings"], self.manifest["checksums"]])

    def mapped(
        self, name: str, dtype: DTypeLike | None = None, shape: tuple[int, ...] | None = None
    ) -> Mapped:
        return Mapped(self.folder / name, dtype, shape, checksums=self.file_checksums(name))

    def file_checksums(self, name: str) -> FileChecksums:
        file = self.manifest["files"][name]
        return FileChecksums(self.checksums, name, file["first_block"], file["size"])

    def fetching_to(self, disk: LocalDisk) -> "Entry":
        """The entry as readers get it: a remote one fetches its bulk data when that is needed."""
        if self.remote is None or _is_small(self.manifest):
            return self
        fetcher = Fetcher(self.folder, self.checksums.digest, self.remote, disk)
        entry = replace(self, checksums=fetcher)
        for name in needed_on_opening(self.manifest):
            entry.file_checksums(name).verified[:] = self.file_checksums(name).verified
        return entry

    def is_intact(self) -> bool:
        """Reads all of it. The copy of a remote entry may have holes where nothing was fetched."""
        return all(
            np.array_equal(checksums_of(self.folder / name), self.file_checksums(name).expected)
            for name in self.manifest["files"]
        )

    def _verify(self) -> None:
        files, is_small = self.manifest["files"], _is_small(self.manifest)
        for name in needed_on_opening(self.manifest) if self.remote else files:
            if os.stat(f"{self.folder}/{name}").st_size != files[name]["size"]:
                self.checksums.refuse(name)
            if not files[name]["bulk"] or is_small:
                self.mapped(name, np.uint8).array  # noqa: B018 (Asking for it verifies it.)


def needed_on_opening(manifest: Mapping[str, Any]) -> list[str]:
    """The files of a remote entry that must be on the local disk before it is used."""
    files, is_small = manifest["files"], _is_small(manifest)
    return [name for name, file in files.items() if is_small or not (file["bulk"] and file["size"])]


def _is_small(manifest: Mapping[str, Any]) -> bool:
    bulk_bytes = sum(file["size"] for file in manifest["files"].values() if file["bulk"])
    return bulk_bytes <= MOST_BULK_BYTES_VERIFIED_ON_OPENING


def checksums_size(manifest: Mapping[str, Any]) -> int:
    blocks = sum(count_blocks(file["size"]) for file in manifest["files"].values())
    return blocks * CHECKSUM_TYPE.itemsize


def read_manifest(sealed: bytes) -> dict[str, Any] | None:
    """None if it is damaged, is of another format, or names a file outside its folder."""
    manifest = _unseal(sealed)
    if manifest is None or manifest["format"] != FORMAT_VERSION:
        return None
    return None if any(map(_LEAVES_ITS_FOLDER.search, manifest["files"])) else manifest


def address_of(folder: Path) -> str:
    """Names an entry's folder within its cache, wherever that lies."""
    return f"{folder.parent.name}/{folder.name}"


def folder_name(stamp: Any) -> str:
    return digest([FORMAT_VERSION, stamp])


def publish(
    draft: Path,
    folder: Path,
    header: Mapping[str, Any],
    bulk: Sequence[str],
    known_checksums: Mapping[str, np.ndarray],
    sent: Mapping[str, int],
) -> tuple[dict[str, Any], Checksums]:
    """Adds checksums and a manifest to `draft`, syncs it to the disk, and renames it `folder`.

    `sent` has the size of each file that is already in a remote cache, and no longer in `draft`.
    """
    paths = (path for path in draft.rglob("*") if path.is_file())
    sizes = {path.relative_to(draft).as_posix(): path.stat().st_size for path in paths}
    files, table = {}, bytearray()
    first_block = 0
    for name, size in sorted({**sizes, **sent}.items()):
        is_bulk = any(fnmatchcase(name, pattern) for pattern in bulk)
        files[name] = {"size": size, "first_block": first_block, "bulk": is_bulk}
        first_block += count_blocks(size)
        sums = known_checksums[name] if name in known_checksums else checksums_of(draft / name)
        table += sums.tobytes()
    manifest = {"format": FORMAT_VERSION, **header, "files": files}
    text = json.dumps({**manifest, "checksums": xxh3_64_hexdigest(table)}, default=str).encode()
    (draft / CHECKSUMS).write_bytes(table)
    (draft / MANIFEST).write_bytes(_seal(text))
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    draft.rename(folder)
    sync(folder.parent)
    manifest = json.loads(text)
    checksums = Checksums(folder, manifest["checksums"])
    checksums.verified[:] = True  # They were computed from these very files.
    for name in known_checksums:  # These may be links to files that were written long ago.
        Entry(folder, manifest, checksums).file_checksums(name).verified[:] = False
    return manifest, checksums


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    is_windows = sys.platform == "win32"
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _seal(text: bytes) -> bytes:
    """Puts the checksum of a JSON object into the object, as its first member."""
    return b'{"seal": "%s", %s' % (xxh3_64_hexdigest(text).encode(), text[1:])


def _unseal(sealed: bytes) -> dict[str, Any] | None:
    text = b"{" + sealed.partition(b", ")[2]
    return json.loads(text) if _seal(text) == sealed else None
