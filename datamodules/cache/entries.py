"""An entry: a folder of flat files, with their checksums and a manifest that lists them.

It holds no absolute path, so it can be copied elsewhere and opened there. If its manifest says
"sharded", the bulk files are not in the folder, and are read from the shards of a remote cache.
"""

import json
import os
import re
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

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
    digest,
)
from datamodules.cache.fetching import DAMAGE_REPORT, ShardedFile, Shards, ShardStore
from datamodules.cache.mapped import Mapped
from datamodules.cache.shards import Shard, Summary, summarize_file

FORMAT_VERSION = 4
# Up to this much bulk data is verified on opening too, so that damage costs a rebuild and no run.
MOST_BULK_BYTES_VERIFIED_ON_OPENING = 32 << 20
_LEAVES_ITS_FOLDER = re.compile(r"^/|\.\.|[\\:]")
_SHARD_NAME = re.compile(r"[0-9a-f]{32}")

Manifest = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Entry:
    """A published cache folder. It stays on disk while this object, or a map from it, lives.

    Attributes:
        source: Where the data came from, as the caller of `Cache.entry` put it.
        store: Has the bulk files, if the folder does not.
    """

    folder: Path
    manifest: Manifest
    checksums: Checksums
    source: str = ""
    store: ShardStore | None = None

    @classmethod
    def open(
        cls, folder: Path, source: str = "", store: ShardStore | None = None
    ) -> "Entry | None":
        """The entry in `folder`, with all but its bulk data verified. None if it is not whole."""
        try:
            manifest = read_manifest((folder / MANIFEST).read_bytes())
            if manifest is None or (manifest["sharded"] and store is None):
                return None
            checksums = Checksums(folder, manifest["checksums"])
            entry = cls(folder, manifest, checksums, source, store if manifest["sharded"] else None)
            entry._verify()
        except (FileNotFoundError, PermissionError, DamagedCacheError):
            return None
        return entry

    @property
    def details(self) -> dict[str, Any]:
        """What the builder returned: counts, statistics and the like."""
        return self.manifest["details"]

    @property
    def key(self) -> str:
        """Stands for this entry's content, in the stamps of what is worked out from it."""
        return digest([self.manifest["settings"], self.manifest["checksums"]])

    @property
    def is_small(self) -> bool:
        bulk = (file["size"] for file in self.manifest["files"].values() if file["bulk"])
        return sum(bulk) <= MOST_BULK_BYTES_VERIFIED_ON_OPENING

    @property
    def was_found_damaged(self) -> bool:
        return not (self.folder / MANIFEST).exists() or (self.folder / DAMAGE_REPORT).exists()

    def mapped(self, name: str, dtype: DTypeLike | None = None) -> Mapped:
        if self.store and self.manifest["files"][name]["bulk"]:
            return ShardedFile(self.folder / name, dtype, self.shards([name]))
        return Mapped(self.folder / name, dtype, self.file_checksums(name))

    def shards(self, names: Sequence[str]) -> Shards:
        assert self.store is not None
        files = [shards_of(self.manifest, [name]) for name in names]
        return Shards(self.store, files, self.checksums)

    def file_checksums(self, name: str) -> FileChecksums:
        file = self.manifest["files"][name]
        return FileChecksums(self.checksums, name, file["first_block"], file["size"])

    def refuse(self, name: str) -> NoReturn:
        """Withdraws the entry, since a file makes no sense, and raises the error that says so."""
        self.checksums.refuse(name)

    def _verify(self) -> None:
        is_small = self.is_small
        for name, file in self.manifest["files"].items():
            if file["bulk"] and self.store:
                continue
            if os.stat(f"{self.folder}/{name}").st_size != file["size"]:
                self.refuse(name)
            if not file["bulk"] or is_small:
                self.mapped(name, np.uint8).array  # noqa: B018 (Asking for it verifies it.)


def file_names(manifest: Manifest, bulk: bool) -> list[str]:
    """The bulk files, or all others."""
    names = [name for name, file in manifest["files"].items() if file["bulk"] == bulk]
    return names if bulk else [*names, CHECKSUMS]


def shards_of(manifest: Manifest, names: Iterable[str]) -> list[Shard]:
    return [Shard(name, *shard) for name in names for shard in manifest["shards"][name]]


def read_manifest(sealed: bytes | None) -> Manifest | None:
    """None if it is damaged, is of another format, or names a file outside its folder."""
    text = b"{" + (sealed or b"").partition(b", ")[2]
    manifest = json.loads(text) if _with_seal(text) == sealed else None
    if manifest is None or manifest["format"] != FORMAT_VERSION:
        return None
    shard_names = (shard[0] for shards in manifest["shards"].values() for shard in shards)
    is_safe = all(map(_SHARD_NAME.fullmatch, shard_names))
    return (
        manifest if is_safe and not any(map(_LEAVES_ITS_FOLDER.search, manifest["files"])) else None
    )


def sealed(manifest: Mapping[str, Any]) -> bytes:
    return _with_seal(json.dumps(manifest, default=str).encode())


def _with_seal(text: bytes) -> bytes:
    """Puts the checksum of a JSON object into the object, as its first member."""
    return b'{"seal": "%s", %s' % (xxh3_64_hexdigest(text).encode(), text[1:])


def address_of(folder: Path) -> str:
    """Names an entry's folder within its cache, wherever that lies."""
    return f"{folder.parent.name}/{folder.name}"


def folder_name(stamp: Any) -> str:
    return digest([FORMAT_VERSION, stamp])


def write_manifest(
    draft: Path, header: Mapping[str, Any], summaries: Mapping[str, Summary], bulk: Container[str]
) -> Manifest:
    """Adds checksums and a manifest to `draft`. They list the files in the order given."""
    files, shards, table = {}, {}, bytearray()
    for name, summary in summaries.items():
        first_block = len(table) // CHECKSUM_TYPE.itemsize
        files[name] = {"size": summary.size, "first_block": first_block, "bulk": name in bulk}
        shards[name] = summary.shards
        table += bytes.fromhex(summary.checksums)
    (draft / CHECKSUMS).write_bytes(table)
    shards[CHECKSUMS] = summarize_file(draft / CHECKSUMS).shards
    contents = {"files": files, "shards": shards, "checksums": xxh3_64_hexdigest(table)}
    (draft / MANIFEST).write_bytes(text := sealed({"format": FORMAT_VERSION, **header, **contents}))
    manifest = read_manifest(text)
    assert manifest is not None
    return manifest


def publish(draft: Path, folder: Path, manifest: Manifest, verified: Iterable[str]) -> Entry:
    """Syncs `draft` to the disk, and renames it. The `verified` files have just been summarized."""
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    draft.rename(folder)
    sync(folder.parent)
    entry = Entry(folder, manifest, Checksums(folder, manifest["checksums"]))
    for name in verified:
        entry.file_checksums(name).verified[:] = True
    return entry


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
