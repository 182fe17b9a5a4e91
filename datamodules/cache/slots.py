"""The folders of a cache. It has one slot for each source and its settings.

    <root>/<kind>-<hash of source and settings>/<hash of stamp>/manifest.json, and the data

The stamp stands for the source's present state. A new stamp makes a new entry, which may reuse
the old one, and replaces it as soon as no job reads that.

A remote cache has the same layout, but an entry's folder holds only its manifest. The data of all
entries of a slot lies in `<slot>/shards/`. A local folder mirrors what is used of it.
"""

import json
import os
import re
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from datamodules.cache import locks
from datamodules.cache.checksums import CHECKSUMS
from datamodules.cache.entries import Entry
from datamodules.cache.remote import RemoteFolder
from datamodules.common.remote import concurrently
from datamodules.errors import RefusedError

# Backup programs and our own readers pass over a folder with this file: https://bford.info/cachedir
TAG = "CACHEDIR.TAG"
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# This is a cache of datamodules.\n"
SOURCE = "source.json"
SLOT_NAME = re.compile(r"[^/\\]+-[0-9a-f]{20}")
ENTRY_NAME = re.compile(r"[0-9a-f]{20}")


def create_root(root: Path, mode: int = 0o777) -> None:
    root.mkdir(mode, parents=True, exist_ok=True)
    # A folder that also holds the user's files must stay in their backups and data sets.
    if all(SLOT_NAME.fullmatch(path.name) for path in root.iterdir()):
        with suppress(PermissionError):
            (root / TAG).write_text(_TAG_TEXT, encoding="ascii")


def sources_in(root: Path) -> dict[Path, str | None]:
    """Each slot of a local cache, with its source if that is known."""
    folders = sorted(path for path in root.glob("*") if SLOT_NAME.fullmatch(path.name))
    signs = (SOURCE, locks.LOCK)
    ours = (slot for slot in folders if any(os.path.exists(slot / sign) for sign in signs))
    return {slot: source_of(slot) for slot in ours}


def remote_sources_in(root: RemoteFolder) -> dict[str, str]:
    """The name of each slot of a remote cache, with its source."""
    names = list(filter(SLOT_NAME.fullmatch, root.sizes()))
    sources = concurrently(source_of, (root / name for name in names))
    return {name: source for name, source in zip(names, sources, strict=True) if source}


def remove(slot: Path) -> bool:
    """Deletes a slot, but for what is being built or read. Returns whether all of it went."""
    try:
        with locks.locked(slot, wait=False):
            if not remove_folders(slot):
                return False
            for name in (SOURCE, TAG):
                (slot / name).unlink(missing_ok=True)
            with suppress(OSError):  # On Windows, the lock file goes when it is released.
                (slot / locks.LOCK).unlink()
    except Timeout:
        return False
    with suppress(OSError):  # A job may have begun to fill it again.
        slot.rmdir()
    return True


def user() -> int:
    return os.geteuid() if hasattr(os, "geteuid") else 0  # Windows gives every file the owner 0.


def claim(slot: Path, denied: int) -> bool:
    """Creates the slot if need be, and returns whether it is this user's.

    Args:
        denied: The bits that its mode must not have.
    """
    with suppress(FileExistsError):
        slot.mkdir(0o777 & ~denied)
    try:
        status = slot.stat()
        if status.st_uid == user() and status.st_mode & denied:
            slot.chmod(stat.S_IMODE(status.st_mode) & ~denied)
    except FileNotFoundError:  # It was cleared just now.
        return True
    return status.st_uid == user()


def denied_by(source: str, root: Path) -> int:
    """The bits of a mode for the group and for others, if they could not read this source."""
    if "://" in source and not source.startswith("file://"):
        return stat.S_IRWXG | stat.S_IRWXO  # Nothing tells who else has the credentials.
    folder = root.stat()
    group = folder.st_gid if folder.st_mode & stat.S_ISGID or os.name == "nt" else os.getegid()
    denied = 0
    for given in filter(os.path.isabs, source.removeprefix("file://").split(", ")):
        own = Path(os.path.realpath(given))
        for path in (own, *own.parents):
            with suppress(OSError):  # The end of a glob, or of a path into an archive, is no file.
                status = path.stat()
                needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
                if not status.st_mode & needed:
                    is_for_group = status.st_gid == group and status.st_mode & needed << 3
                    denied |= stat.S_IRWXO | (0 if is_for_group else stat.S_IRWXG)
    return denied


def names_in(folder: Path | RemoteFolder) -> list[str]:
    if isinstance(folder, RemoteFolder):
        return list(folder.sizes())
    with suppress(OSError):  # It is another user's, or is being deleted.
        return sorted(os.listdir(folder))
    return []


def read(folder: Path | RemoteFolder, name: str) -> bytes | None:
    """None if the file is missing, or is another user's."""
    if isinstance(folder, Path):
        with suppress(OSError):
            return (folder / name).read_bytes()
    else:
        with suppress(RefusedError):
            return folder.read(name)
    return None


def source_of(slot: Path | RemoteFolder) -> str | None:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(read(slot, SOURCE) or b"")["source"])
    return None


def entry_folders(slot: Path) -> list[Path]:
    return [path for path in slot.glob("*") if ENTRY_NAME.fullmatch(path.name)]


def newest_entry(slot: Path, open_entry: Callable[[Path], Entry | None]) -> Entry | None:
    newest_first: list[Path] = []
    with suppress(FileNotFoundError):  # A helper may look just as the leader removes one.
        newest_first = sorted(entry_folders(slot), key=os.path.getmtime, reverse=True)
    return next(filter(None, map(open_entry, newest_first)), None)


def label(slot: Path, source: str) -> None:
    """Creates the slot, with its tag and a note of its source."""
    slot.mkdir(exist_ok=True)
    for name, text in ((TAG, _TAG_TEXT), (SOURCE, json.dumps({"source": source}))):
        if not (slot / name).exists() or (slot / name).read_bytes() != text.encode():
            (slot / name).write_text(text, encoding="ascii", newline="")


def tidy(entry: Entry) -> None:
    """Deletes the entries that this one replaced while other jobs were still reading them."""
    slot = entry.folder.parent
    with suppress(OSError):  # The slot may be busy, read-only or another user's.
        published = entry.folder.stat().st_mtime
        older = [path for path in entry_folders(slot) if path.stat().st_mtime < published]
        if older and slot.stat().st_uid == user():
            with locks.locked(slot, wait=False):
                for folder in older:
                    locks.remove_unless_leased(folder / CHECKSUMS)


def remove_folders(slot: Path, keep: Sequence[Path | None] = ()) -> bool:
    """Returns whether all of them went, which those that a job reads do not."""
    folders = [path for path in slot.iterdir() if path.is_dir() and path not in keep]
    removed = [locks.remove_unless_leased(folder / CHECKSUMS) for folder in folders]
    return all(removed)
