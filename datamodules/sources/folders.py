"""Lists the files below a folder, and accounts for everything else in it."""

import os
import posixpath
import re
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from datamodules.errors import DataError, MissingFileError
from datamodules.sources.files import File, local_stamp, remote_stamp

HIDDEN = "hidden, or left by the system"
CACHE = "a cache"
OWN_REPORT = "a report that datamodules wrote"
LISTED_ALREADY = "a link to a folder that is listed already"
CACHE_TAG = "CACHEDIR.TAG"

_CLUTTER = frozenset(
    (
        *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "#recycle", "lost+found"),
        *("system volume information", "thumbs.db", "ehthumbs.db", "desktop.ini", "cachedir.tag"),
    )
)
_REPORT_NAME = re.compile(r"report\.html|issues(-\d+)?\.csv")
_REPORT_START = re.compile(rb'<meta name="issues"|\bitem\W+split\W+issue\W+action\b')


@dataclass
class Children:
    """What one folder holds directly, by name.

    Attributes:
        files: The stamp of each entry that is not a folder.
        folders: Whether each folder is a link.
    """

    files: dict[str, str] = field(default_factory=dict)
    folders: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Contents:
    """Everything below a folder, as "/"-separated paths in the order of their text.

    Attributes:
        stamps: Each file, with a stamp that changes when it does. Broken links are among them, so
            that whoever wanted such a file reports it.
        skipped: Each file or folder that was passed over, with the reason.
    """

    stamps: dict[str, str]
    skipped: dict[str, str]


def list_folder(root: File, leave_out: Collection[File] = (), recursive: bool = True) -> Contents:
    """Follows links, but enters no folder twice.

    Args:
        root: The folder.
        leave_out: Folders that are neither listed nor named, such as those of other splits.
        recursive: Without it, the folders in `root` are named as skipped.
    """
    if not root.is_folder():
        raise MissingFileError(f"The folder {root} cannot be listed: it is not there.")
    stamps: dict[str, str] = {}
    skipped: dict[str, str] = {}
    left_out = {_identity(folder) for folder in leave_out if folder.is_folder()} - {_identity(root)}
    seen = _identities_above(root)
    waiting = deque([("", root)])
    while waiting:
        prefix, folder = waiting.pop()
        identity = _identity(folder)
        if identity in left_out:
            continue
        if identity in seen:
            skipped[prefix[:-1]] = LISTED_ALREADY
            continue
        seen.add(identity)
        found = children(folder)
        if prefix and CACHE_TAG in found.files:
            skipped[prefix[:-1]] = CACHE
            continue
        for name, stamp in found.files.items():
            if reason := why_passed_over(folder, name):
                skipped[prefix + name] = reason
            else:
                stamps[prefix + name] = stamp
        for name, is_link in sorted(found.folders.items()):
            if is_hidden(name):
                skipped[prefix + name] = HIDDEN
            elif not recursive:
                skipped[prefix + name] = "a folder"
            elif is_link:  # It waits until last, so that a folder is listed under its real name.
                waiting.appendleft((f"{prefix}{name}/", folder / name))
            else:
                waiting.append((f"{prefix}{name}/", folder / name))
    return Contents({name: stamps[name] for name in sorted(stamps)}, dict(sorted(skipped.items())))


def is_hidden(name: str) -> bool:
    return name[0] == "." or name.lower() in _CLUTTER


def why_passed_over(folder: File, name: str) -> str | None:
    """The reason why a file is nobody's data, if there is one."""
    if is_hidden(name):
        return HIDDEN
    if _REPORT_NAME.fullmatch(name):
        with suppress(DataError):
            if _REPORT_START.search((folder / name).head(1000)):
                return OWN_REPORT
    return None


def children(folder: File) -> Children:
    try:
        return _local_children(folder) if folder.is_local else _remote_children(folder)
    except OSError as error:
        raise DataError(
            f"The folder {folder} cannot be listed ({error.strerror or error}), so its files "
            "would be missed. Make it readable, or move it out of the data."
        ) from error


def _local_children(folder: File) -> Children:
    """fsspec's listing is slower, gives times less exactly, and does not follow links."""
    found = Children()
    with os.scandir(folder.path) as entries:
        for entry in entries:
            try:
                if entry.is_dir():
                    found.folders[entry.name] = entry.is_symlink()
                else:
                    found.files[entry.name] = local_stamp(entry.stat())
            except OSError:
                found.files[entry.name] = "broken link"
    return found


def _remote_children(folder: File) -> Children:
    system, path = folder.file_system()
    found = Children()
    for info in system.ls(path, detail=True):
        address = info["name"].rstrip("/")
        if address == path.rstrip("/"):  # Object stores may list a marker for the folder itself.
            continue
        if info["type"] == "directory":
            found.folders[posixpath.basename(address)] = False
        else:
            found.files[posixpath.basename(address)] = remote_stamp(info)
    return found


def _identity(folder: File) -> tuple[int, int] | str:
    """Some network and bucket mounts number every file 0, so there the path has to serve."""
    if folder.is_local and (status := os.stat(folder.path)).st_ino:
        return status.st_dev, status.st_ino
    return folder.identity


def _identities_above(root: File) -> set[tuple[int, int] | str]:
    """A link to one of these folders would lead back into `root`."""
    if not root.is_local:
        return set()
    return {_identity(File.at(folder)) for folder in root.local_path().resolve().parents}
