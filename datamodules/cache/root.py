"""The cache's folder, which has a slot for each source and its settings.

    <root>/<kind>-<hash of source and settings>/<hash of stamp>/manifest.json, and the data

The stamp stands for the source's present state. A new stamp makes a new entry, which may reuse
the old one, and replaces it as soon as no job reads that.
"""

import errno
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import Timeout

from datamodules.cache import entries, locks
from datamodules.cache.blobs import PACKS
from datamodules.cache.builder import LOG
from datamodules.cache.checksums import CHECKSUMS, MANIFEST, DamagedCacheError
from datamodules.cache.drafts import FREE_SPACE, Draft
from datamodules.cache.entries import Entry
from datamodules.cache.stamps import digest
from datamodules.errors import DataError

# Backup programs and our own readers pass over a folder with this file: https://bford.info/cachedir
TAG = "CACHEDIR.TAG"
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# This is a cache of datamodules.\n"
_SOURCE = "source.json"
_DRAFT_SUFFIX = ".draft"
_SLOT_NAME = re.compile(r".+-[0-9a-f]{20}")
_ENTRY_NAMES = "[0-9a-f]" * 20

Build = Callable[[Draft], Mapping[str, Any]]


class Cache:
    """The cache under `root`: by default `DATAMODULES_CACHE`, else the user's cache folder."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(root, str | os.PathLike | None):
            raise DataError(f"cache_dir must be a path, not {root!r}.")
        chosen = root or os.environ.get("DATAMODULES_CACHE")
        self.root = (
            Path(chosen or platformdirs.user_cache_dir("datamodules")).expanduser().absolute()
        )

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
        # Users who share a cache read each other's entries, but write only to their own slots.
        identity = [source, dict(settings)]
        common = self.root / f"{kind}-{digest(identity)}"
        personal = self.root / f"{kind}-{digest([*identity, _user()])}"
        name = entries.folder_name(stamp)
        header = {"kind": kind, "source": os.path.basename(source), "settings": settings}
        try:
            for slot in (common, personal):
                if entry := Entry.open(slot / name, source):
                    _tidy(entry)
                    return entry
            self._create()
            slot = common if _claim(common) else personal
            with locks.locked(slot):
                return Entry.open(slot / name, source) or _build(
                    slot / name, source, header, build, [*bulk, PACKS]
                )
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

    def _create(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        # A folder that also holds the user's files must stay in their backups and data sets.
        if all(_SLOT_NAME.fullmatch(path.name) for path in self.root.iterdir()):
            with suppress(PermissionError):
                (self.root / TAG).write_text(_TAG_TEXT, encoding="ascii")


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
    signs = (_SOURCE, locks.LOCK, f"{_ENTRY_NAMES}/{MANIFEST}", _ENTRY_NAMES + _DRAFT_SUFFIX)
    with suppress(OSError):
        return any(any(folder.glob(sign)) for sign in signs)
    return False


def _source_of(slot: Path) -> str | None:
    for path in (slot / _SOURCE, *slot.glob(f"*/{MANIFEST}")):  # Format 1 has only the manifest.
        with suppress(OSError, ValueError, KeyError, TypeError):
            return str(json.loads(path.read_bytes())["source"])
    return None


def _build(
    folder: Path, source: str, header: dict[str, Any], build: Build, bulk: Sequence[str]
) -> Entry:
    slot, draft = folder.parent, folder.with_suffix(_DRAFT_SUFFIX)
    (slot / TAG).write_text(_TAG_TEXT, encoding="ascii")
    (slot / _SOURCE).write_text(json.dumps({"source": source}), encoding="ascii")
    locks.remove(folder)  # If it is there, it is damaged.
    for log in slot.glob(f"*{_DRAFT_SUFFIX}/{LOG}"):
        if not draft.exists():  # The source has changed since that build was killed.
            log.parent.rename(draft)
    try:
        details, pack_checksums = _fill(draft, source, build)
        header = {**header, "details": dict(details)}
        manifest, checksums = entries.publish(draft, folder, header, bulk, pack_checksums)
    except BaseException as error:
        was_stopped = isinstance(error, KeyboardInterrupt | SystemExit)
        if not (was_stopped and (draft / LOG).exists()):
            shutil.rmtree(draft, ignore_errors=True)
        raise
    _remove_folders(slot, keep=[folder])
    return Entry(folder, manifest, checksums, source)


def _fill(
    folder: Path, source: str, build: Build
) -> tuple[Mapping[str, Any], Mapping[str, np.ndarray]]:
    """Runs `build` in a draft. Our lease on the previous entry ends when this returns."""
    newest_first = sorted(folder.parent.glob(_ENTRY_NAMES), key=os.path.getmtime, reverse=True)
    previous = next(filter(None, (Entry.open(path, source) for path in newest_first)), None)
    _remove_folders(folder.parent, keep=[folder, previous.folder if previous else None])
    draft = Draft(folder, previous)
    try:
        return build(draft), draft.builder.pack_checksums
    except DamagedCacheError:
        if previous is None or (previous.folder / MANIFEST).exists():
            raise  # The damage is in another entry, which this one is worked out from.
    draft = Draft(folder, None)
    return build(draft), draft.builder.pack_checksums


def _tidy(entry: Entry) -> None:
    """Deletes the entries that this one replaced while other jobs were still reading them."""
    slot = entry.folder.parent
    with suppress(OSError):  # The slot may be busy, read-only or another user's.
        published = entry.folder.stat().st_mtime
        older = [path for path in slot.glob(_ENTRY_NAMES) if path.stat().st_mtime < published]
        if older and slot.stat().st_uid == _user():
            with locks.locked(slot, wait=False):
                for folder in older:
                    locks.remove_unless_leased(folder / CHECKSUMS)


def _remove_folders(slot: Path, keep: Sequence[Path | None] = ()) -> bool:
    """Returns whether all of them went, which those that a job reads do not."""
    folders = [path for path in slot.iterdir() if path.is_dir() and path not in keep]
    removed = [locks.remove_unless_leased(folder / CHECKSUMS) for folder in folders]
    return all(removed)
