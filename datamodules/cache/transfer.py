"""Copies entries between a remote cache and the local folder that mirrors it.

Each build is uploaded to a folder that no other has, with its manifest last. So jobs need no lock
in common, and an upload that is under way, or was cut off, is never taken for an entry.
"""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from datamodules.cache import entries, locks
from datamodules.cache.checksums import CHECKSUMS, MANIFEST, DamagedCacheError
from datamodules.cache.entries import Entry
from datamodules.cache.remote import MissingObjectError, RemoteFolder, concurrently


def upload(entry: Entry, remote: RemoteFolder, sent: Collection[str] = ()) -> None:
    """`sent` are the files that were uploaded during the build."""
    names = [name for name in (CHECKSUMS, *entry.manifest["files"]) if name not in sent]
    concurrently(lambda name: remote.upload(name, entry.folder / name), names)
    remote.upload(MANIFEST, entry.folder / MANIFEST)


def is_uploaded(entry: Entry) -> bool:
    assert entry.remote is not None
    try:
        return entries.read_manifest(entry.remote.read(MANIFEST)) == entry.manifest
    except MissingObjectError:
        return False


def fetch(remote: RemoteFolder, folder: Path, source: str) -> Entry | None:
    """Opens the local copy of a remote entry, making it if need be. None if it is unfinished.

    Raises:
        DamagedCacheError: The remote entry is not as it was written.
    """
    try:
        sealed = remote.read(MANIFEST)
    except MissingObjectError:
        return None
    manifest = entries.read_manifest(sealed)
    if manifest is None:
        raise _damaged(remote, f"{MANIFEST} is not as it was written")

    def open_copy() -> Entry | None:
        entry = Entry.open(folder, source, remote)
        return entry if entry and entry.manifest == manifest else None

    if entry := open_copy():
        return entry
    with locks.locked(folder.parent):  # The other ranks of this node wait, and share the copy.
        if entry := open_copy():
            return entry
        locks.remove(folder)
        try:
            _download(remote, folder, manifest)
            (folder / MANIFEST).write_bytes(sealed)
            return Entry.verified(folder, manifest, source, remote)
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, DamagedCacheError | MissingObjectError):
                raise _damaged(remote, "a file is missing, or is not as it was written") from error
            raise


def _download(remote: RemoteFolder, folder: Path, manifest: dict[str, Any]) -> None:
    sizes = {name: manifest["files"][name]["size"] for name in entries.needed_on_opening(manifest)}
    sizes[CHECKSUMS] = entries.checksums_size(manifest)

    def download(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        remote.download(name, folder / name, sizes[name])

    concurrently(download, sorted(sizes, key=sizes.__getitem__, reverse=True))


def _damaged(remote: RemoteFolder, cause: str) -> DamagedCacheError:
    return DamagedCacheError(f"The cache {remote} is damaged: {cause}.")
