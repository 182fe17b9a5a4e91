"""Tells the images below a folder from everything else in it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images import formats
from datamodules.loading.hashing import hash_names
from datamodules.sources.files import File
from datamodules.sources.folders import list_folder

NOT_AN_IMAGE = "not an image"
_USUAL_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPEG")  # A shortcut for folders of millions.


@dataclass
class ImageFiles:
    """One folder's contents, as "/"-separated paths below it, sorted.

    Attributes:
        versions: For each of `images`, a uint64 that changes whenever the file does.
        skipped: For each entry that was passed over, the reason.
    """

    root: File
    images: list[str]
    versions: np.ndarray
    skipped: dict[str, str]


def find_images(root: Path, leave_out: Iterable[Path] = ()) -> ImageFiles:
    """Lists `root`, but none of the folders in `leave_out`.

    A file counts as an image if its content says so, or if its extension claims so: a broken
    `.jpg` is an unreadable image, not clutter.
    """
    folder = File.at(root)
    contents = list_folder(folder, [File.at(other) for other in leave_out])
    images, skipped = [], dict(contents.skipped)
    for name in contents.stamps:
        if not name.endswith(_USUAL_SUFFIXES) and (reason := _why_not_an_image(folder, name)):
            skipped[name] = reason
        else:
            images.append(name)
    versions = hash_names(f"{name} {contents.stamps[name]}" for name in images)
    found = ImageFiles(folder, images, versions, dict(sorted(skipped.items())))
    _refuse_medical_sets(found)
    if not images:
        examples = [f"{name}: {reason}" for name, reason in found.skipped.items()]
        content = f"it holds only {some(examples, 3)}" if examples else "it holds no files"
        raise DataError(
            f"There are no images in {root}; {content}. Check the path, and unpack any archives."
        )
    return found


def _why_not_an_image(folder: File, name: str) -> str | None:
    suffix = formats.suffix_of(name)
    if suffix in formats.IMAGE_SUFFIXES:
        return None
    if suffix in formats.CAMERA_RAW_SUFFIXES:
        return "a camera raw file; export it as JPEG or TIFF"
    if suffix in ("dcm", "dicom"):
        return "DICOM"
    if name.lower().endswith((".nii", ".nii.gz")):
        return "NIfTI"
    # There may be one such file for each image, and `File.head` takes several times as long.
    path = os.path.join(folder.path, name)
    try:
        if not os.path.isfile(path):
            return "not a regular file"
        with open(path, "rb", buffering=0) as file:
            kind = formats.format_of(file.read(formats.HEAD_BYTES))
    except OSError as error:
        return f"cannot be opened ({error.strerror})"
    if kind is None:
        return NOT_AN_IMAGE
    return kind if kind in formats.MEDICAL else None


def _refuse_medical_sets(found: ImageFiles) -> None:
    """Originals that lie beside their exports are only counted."""
    medical = [name for name, reason in found.skipped.items() if reason in formats.MEDICAL]
    if len(medical) > len(found.images):
        kind = found.skipped[min(medical)]
        raise DataError(
            f"{found.root} holds {len(medical)} medical scans, such as the {kind} file "
            f"{min(medical)}. {formats.medical_advice(kind)}."
        )
    for name in medical:
        found.skipped[name] = formats.medical_advice(found.skipped[name])
