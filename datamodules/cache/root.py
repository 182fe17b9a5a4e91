"""The cache's folder, which has a slot for each source and its settings.

    <root>/<kind>-<hash of source and settings>/<hash of stamp>/manifest.json, and the data

The stamp stands for the source's present state. A new stamp makes a new entry, which may reuse
the old one, and replaces it as soon as no job reads that.

A remote cache has the same layout, and a local folder mirrors what is used of it. There, a token
follows the hash of the stamp, so that builds on several machines never share a folder.
"""

import errno
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import Timeout

from datamodules.cache import entries, locks, transfer
from datamodules.cache.blobs import PACKS
from datamodules.cache.builder import LOG
from datamodules.cache.checksums import CHECKSUMS, MANIFEST, DamagedCacheError
from datamodules.cache.drafts import FREE_SPACE, Draft
from datamodules.cache.entries import Entry
from datamodules.cache.executors import ExecutorError
from datamodules.cache.local_disk import LocalDisk
from datamodules.cache.remote import RefusedError, RemoteFolder, concurrently
from datamodules.cache.stamps import digest
from datamodules.common.urls import without_credentials
from datamodules.errors import DataError

# Backup programs and our own readers pass over a folder with this file: https://bford.info/cachedir
TAG = "CACHEDIR.TAG"
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# This is a cache of datamodules.\n"
_SOURCE = "source.json"
_DRAFT_SUFFIX = ".draft"
_SLOT_NAME = re.compile(r".+-[0-9a-f]{20}")
_ENTRY_NAME = re.compile(r"([0-9a-f]{20})(-[0-9a-f]+)?")

Build = Callable[[Draft], Mapping[str, Any]]


@dataclass(frozen=True)
class _Recipe:
    """How to build an entry. `header` goes into its manifest."""

    source: str
    header: dict[str, Any]
    build: Build
    bulk: Sequence[str]
    is_mirrored: bool


class Cache:
    """The cache at `root`: by default `DATAMODULES_CACHE`, else the user's cache folder.

    Args:
        root: A folder, or an fsspec URL.
        storage_options: For the file system of a URL.
        local_size: The most bytes that the mirror of a URL may take.

    Attributes:
        root: The local folder. For a URL, it is a mirror inside the default cache.
        remote: The folder at the URL, if one was given.
        disk: Keeps the mirror within its size.
        notes: Sentences for the summary.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        local_size: int | None = None,
    ) -> None:
        if not isinstance(root, str | os.PathLike | None):
            raise DataError(f"cache_dir must be a path or a URL, not {root!r}.")
        default = os.environ.get("DATAMODULES_CACHE", "")
        local = default if default and "://" not in default else _user_cache()
        chosen = os.fspath(root or default or local)
        self.remote: RemoteFolder | None = None
        if "://" in chosen:
            self.remote = RemoteFolder(chosen, storage_options or {})
            chosen = os.path.join(local, f"remote-{digest([str(self.remote), _user()])}")
        self.root = Path(chosen).expanduser().absolute()
        self.disk = LocalDisk(self.root, local_size)
        self.notes: list[str] = []

    def __str__(self) -> str:
        return str(self.remote or self.root)

    def entry(
        self,
        kind: str,
        source: str,
        settings: Mapping[str, Any],
        stamp: Any,
        build: Build,
        bulk: Sequence[str] = (),
    ) -> Entry:
        """Open the entry for this state of the source, building it first if need be.

        Args:
            kind: What sort of data it holds.
            source: Where the data came from.
            settings: Every setting that shapes the files.
            stamp: A JSON value that changes with the source.
            build: Writes the files into the draft's folder, and returns the details.
            bulk: Patterns for the names of files that are too large to verify on opening. These
                must be read through `Entry.mapped`, which verifies them block by block.
        """
        source = without_credentials(source)
        header = {"kind": kind, "source": os.path.basename(source), "settings": settings}
        recipe = _Recipe(source, header, build, [*bulk, PACKS], self.remote is not None)
        identity, name = [source, dict(settings)], entries.folder_name(stamp)
        slot = self.root / f"{kind}-{digest(identity)}"
        try:
            if self.remote:
                entry = self._remote_entry(self.remote / slot.name, slot, name, recipe)
                return entry.fetching_to(self.disk)
            personal = self.root / f"{kind}-{digest([*identity, _user()])}"
            return self._local_entry(slot, personal, name, recipe)
        except OSError as error:
            short_write = error.errno is None and "written" in str(error)  # As NumPy reports it.
            if short_write or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise DataError(
                    f"The disk of the cache {self.root} is full. {FREE_SPACE}"
                ) from error
            if not (os.path.isdir(self.root) and os.access(self.root, os.W_OK)):
                raise DataError(
                    f"The cache folder {self.root} cannot be written to ({error.strerror}). "
                    "Set cache_dir or DATAMODULES_CACHE to one that can."
                ) from error
            raise

    def slots(self) -> dict[Path, str | None]:
        """The folder of each cached source, of any format, with the source if that is known."""
        folders = sorted(path for path in self.root.glob("*") if _SLOT_NAME.fullmatch(path.name))
        return {slot: _source_of(slot) for slot in folders if _is_slot(slot)}

    def remove(self, slot: Path) -> bool:
        """Deletes a slot, but for what is being built or read. Returns whether all of it went."""
        try:
            with locks.locked(slot, wait=False):
                if not _remove_folders(slot):
                    return False
                for name in (_SOURCE, TAG):
                    (slot / name).unlink(missing_ok=True)
                with suppress(OSError):  # On Windows, the lock file goes when it is released.
                    (slot / locks.LOCK).unlink()
        except Timeout:
            return False
        with suppress(OSError):  # A job may have begun to fill it again.
            slot.rmdir()
        return True

    def _local_entry(self, common: Path, personal: Path, name: str, recipe: _Recipe) -> Entry:
        """Users who share a cache read each other's entries, but write only to their own slots."""
        for slot in (common, personal):
            if entry := _open(slot, name, recipe.source):
                _tidy(entry)
                return entry
        self._create()
        slot = common if _claim(common) else personal
        with locks.locked(slot):
            return _open(slot, name, recipe.source) or _build(slot / name, recipe)

    def _remote_entry(self, remote: RemoteFolder, slot: Path, name: str, recipe: _Recipe) -> Entry:
        self._create()
        _label(slot, recipe.source)
        if entry := self._fetch(remote, slot, name, recipe.source):
            _tidy(entry)
            return entry
        with locks.locked(slot):
            # Another rank may have built it meanwhile, or an upload may have been cut off.
            for build in _builds_of(name, os.listdir(slot)):
                if (entry := Entry.open(slot / build, recipe.source, remote / build)) and (
                    transfer.is_uploaded(entry)
                ):
                    return entry
            is_writable = self._announce(remote, slot)
            entry = _open(slot, name, recipe.source)
            if entry is None or (is_writable and not entry.is_intact()):
                # The time comes first, so that a build that replaces a damaged one is preferred.
                build = f"{name}-{time.time_ns():016x}{uuid.uuid4().hex[:8]}"
                entry = _build(slot / build, recipe, remote / build if is_writable else None)
            if not is_writable:
                return entry
            transfer.upload(entry, remote / entry.folder.name)
            return replace(entry, remote=remote / entry.folder.name)

    def _fetch(self, remote: RemoteFolder, slot: Path, name: str, source: str) -> Entry | None:
        for build in _builds_of(name, remote.names()):
            try:
                if entry := transfer.fetch(remote / build, slot / build, source):
                    return entry
            except DamagedCacheError as error:
                self.note(f"{error} It is not used.")
        return None

    def _announce(self, remote: RemoteFolder, slot: Path) -> bool:
        """Returns whether the remote cache may be written to. A wrong bucket fails here, early."""
        try:
            concurrently(lambda name: remote.upload(name, slot / name), (_SOURCE, TAG))
        except RefusedError:
            self.note(f"The cache {self} is read-only, so what it lacks is kept in {self.root}.")
            return False
        return True

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def _create(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        # A folder that also holds the user's files must stay in their backups and data sets.
        if all(_SLOT_NAME.fullmatch(path.name) for path in self.root.iterdir()):
            with suppress(PermissionError):
                (self.root / TAG).write_text(_TAG_TEXT, encoding="ascii")


def _user_cache() -> str:
    return platformdirs.user_cache_dir("datamodules")


def _user() -> int:
    return os.geteuid() if hasattr(os, "geteuid") else 0  # Windows gives every file the owner 0.


def _claim(slot: Path) -> bool:
    """Creates the slot if need be, and returns whether it is this user's."""
    with suppress(FileExistsError):
        slot.mkdir()
    try:
        return slot.stat().st_uid == _user()
    except FileNotFoundError:  # It was cleared just now.
        return True


def _is_slot(folder: Path) -> bool:
    entry = "[0-9a-f]" * 20 + "*"
    signs = (_SOURCE, locks.LOCK, f"{entry}/{MANIFEST}", entry + _DRAFT_SUFFIX)
    with suppress(OSError):
        return any(any(folder.glob(sign)) for sign in signs)
    return False


def _source_of(slot: Path) -> str | None:
    for path in (slot / _SOURCE, *slot.glob(f"*/{MANIFEST}")):  # Format 1 has only the manifest.
        with suppress(OSError, ValueError, KeyError, TypeError):
            return str(json.loads(path.read_bytes())["source"])
    return None


def _entry_folders(slot: Path) -> list[Path]:
    return [path for path in slot.glob("*") if _ENTRY_NAME.fullmatch(path.name)]


def _builds_of(name: str, folders: Iterable[str]) -> list[str]:
    """The folders that are for the stamp with this hash, newest first."""
    matches = filter(None, map(_ENTRY_NAME.fullmatch, folders))
    return sorted((match[0] for match in matches if match[1] == name), reverse=True)


def _open(slot: Path, name: str, source: str) -> Entry | None:
    builds = _builds_of(name, (folder.name for folder in _entry_folders(slot)))
    return next(filter(None, (Entry.open(slot / build, source) for build in builds)), None)


def _label(slot: Path, source: str) -> None:
    slot.mkdir(exist_ok=True)
    for name, text in ((TAG, _TAG_TEXT), (_SOURCE, json.dumps({"source": source}))):
        if not (slot / name).exists() or (slot / name).stat().st_size != len(text):
            (slot / name).write_text(text, encoding="ascii", newline="")


def _build(folder: Path, recipe: _Recipe, remote: RemoteFolder | None = None) -> Entry:
    slot, draft = folder.parent, folder.with_suffix(_DRAFT_SUFFIX)
    _label(slot, recipe.source)
    locks.remove(folder)  # If it is there, it is damaged.
    for log in slot.glob(f"*{_DRAFT_SUFFIX}/{LOG}"):
        if not draft.exists():  # The source has changed since that build was killed.
            log.parent.rename(draft)
    try:
        details, pack_checksums = _fill(draft, recipe, remote)
        header = {**recipe.header, "details": dict(details)}
        manifest, checksums = entries.publish(draft, folder, header, recipe.bulk, pack_checksums)
    except BaseException as error:
        was_stopped = isinstance(error, KeyboardInterrupt | SystemExit | ExecutorError)
        if not (was_stopped and (draft / LOG).exists()):
            shutil.rmtree(draft, ignore_errors=True)
        raise
    _remove_folders(slot, keep=[folder])
    return Entry(folder, manifest, checksums, recipe.source)


def _fill(
    folder: Path, recipe: _Recipe, remote: RemoteFolder | None
) -> tuple[Mapping[str, Any], Mapping[str, np.ndarray]]:
    """Runs `build` in a draft. Our lease on the previous entry ends when this returns."""
    source, build = recipe.source, recipe.build
    newest_first = sorted(_entry_folders(folder.parent), key=os.path.getmtime, reverse=True)
    previous = next(filter(None, (Entry.open(path, source) for path in newest_first)), None)
    if previous and recipe.is_mirrored and not previous.is_intact():
        previous = None
    _remove_folders(folder.parent, keep=[folder, previous.folder if previous else None])
    draft = Draft(folder, previous, remote)
    try:
        return build(draft), draft.builder.pack_checksums
    except DamagedCacheError:
        if previous is None or (previous.folder / MANIFEST).exists():
            raise  # The damage is in another entry, which this one is worked out from.
    draft = Draft(folder, None, remote)
    return build(draft), draft.builder.pack_checksums


def _tidy(entry: Entry) -> None:
    """Deletes the entries that this one replaced while other jobs were still reading them."""
    slot = entry.folder.parent
    with suppress(OSError):  # The slot may be busy, read-only or another user's.
        published = entry.folder.stat().st_mtime
        older = [path for path in _entry_folders(slot) if path.stat().st_mtime < published]
        if older and slot.stat().st_uid == _user():
            with locks.locked(slot, wait=False):
                for folder in older:
                    locks.remove_unless_leased(folder / CHECKSUMS)


def _remove_folders(slot: Path, keep: Sequence[Path | None] = ()) -> bool:
    """Returns whether all of them went, which those that a job reads do not."""
    folders = [path for path in slot.iterdir() if path.is_dir() and path not in keep]
    removed = [locks.remove_unless_leased(folder / CHECKSUMS) for folder in folders]
    return all(removed)
