"""Finds the image files below a folder, and accounts for everything else in it."""

import os
from array import array
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from datamodules.errors import DataError, MissingFileError
from datamodules.images import formats
from datamodules.loading.hashing import hash_name

CLUTTER = frozenset(
    (
        *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "#recycle", "lost+found"),
        *("system volume information", "thumbs.db", "ehthumbs.db", "desktop.ini"),
    )
)


@dataclass
class Scan:
    """One folder's contents, as "/"-separated paths below it, sorted.

    Attributes:
        versions: For each of `images`, a uint64 that changes whenever the file does.
        skipped: For each entry that was passed over, the reason.
    """

    images: list[str]
    versions: np.ndarray
    skipped: dict[str, str]


def scan(root: Path, ignore: tuple[Path, ...] = ()) -> Scan:
    """Lists `root`, following links but entering no folder twice, and none of `ignore` at all.

    A file counts as an image if its content says so, or if its extension claims so: a broken
    `.jpg` is an unreadable image, not clutter.
    """
    if not root.is_dir():
        raise MissingFileError(f"The folder {root} cannot be listed: it is no longer there.")
    images, versions, skipped = [], array("Q"), {}
    ignored = {_identity(folder) for folder in ignore if folder.is_dir()} - {_identity(root)}
    seen = {_identity(folder) for folder in root.resolve().parents}
    # Linked folders wait at the far end, so that a folder is listed under its real name.
    waiting = deque([("", os.fspath(root))])
    while waiting:
        prefix, folder = waiting.pop()
        identity = _identity(folder)
        if identity in ignored:
            continue
        if identity in seen:
            skipped[prefix[:-1]] = "a link to a folder that is listed already"
            continue
        seen.add(identity)
        for entry in _entries(folder):
            name = prefix + entry.name
            if entry.name[0] == "." or entry.name.lower() in CLUTTER:
                skipped[name] = "hidden, or left by the system"
            elif _is_folder(entry):
                put = waiting.appendleft if entry.is_symlink() else waiting.append
                put((name + "/", entry.path))
            elif reason := _why_not_an_image(entry):
                skipped[name] = reason
            else:
                images.append(name)
                versions.append(hash_name(f"{name} {_version(entry)}"))
    names = np.array(images, object)
    order = names.argsort(kind="stable")
    found = Scan(names[order].tolist(), np.array(versions)[order], dict(sorted(skipped.items())))
    _refuse_medical_sets(root, found)
    return found


def _identity(folder: str | Path) -> tuple[int, int] | str:
    status = os.stat(folder)
    # Some network and bucket mounts number every file 0.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(folder)


def _entries(folder: str) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(
            f"The folder {folder} cannot be listed ({error.strerror}), so its images would be "
            "missed. Make it readable, or move it out of the data."
        ) from error


def _is_folder(entry: os.DirEntry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False


def _why_not_an_image(entry: os.DirEntry) -> str | None:
    suffix = formats.suffix_of(entry.name)
    if suffix in formats.IMAGE_SUFFIXES:
        return None
    if suffix in formats.CAMERA_RAW_SUFFIXES:
        return "a camera raw file; export it as JPEG or TIFF"
    if suffix in ("dcm", "dicom"):
        return "DICOM"
    if entry.name.lower().endswith((".nii", ".nii.gz")):
        return "NIfTI"
    try:
        if not entry.is_file():
            return "not a regular file"
        with open(entry.path, "rb", buffering=0) as file:
            kind = formats.format_of(file.read(formats.HEAD_BYTES))
    except OSError as error:
        return f"cannot be opened ({error.strerror})"
    if kind is None:
        return "not an image"
    return kind if kind in formats.MEDICAL else None


def _version(entry: os.DirEntry) -> str:
    try:
        status = entry.stat()
    except OSError:
        return "broken link"
    # The change time catches a file that was swapped for one of the same size and date.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _refuse_medical_sets(root: Path, found: Scan) -> None:
    """Originals that lie beside their exports are only counted."""
    medical = [name for name, reason in found.skipped.items() if reason in formats.MEDICAL]
    if len(medical) > len(found.images):
        kind = found.skipped[min(medical)]
        raise DataError(
            f"{root} holds {len(medical)} medical scans, such as the {kind} file {min(medical)}. "
            f"{formats.medical_advice(kind)}."
        )
    for name in medical:
        found.skipped[name] = formats.medical_advice(found.skipped[name])
