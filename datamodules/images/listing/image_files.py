"""Tells the images below a folder from everything else in it."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, compress
from pathlib import Path

import numpy as np

from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images import formats
from datamodules.images.listing.listing import PackedNames
from datamodules.loading.hashing import hash_names
from datamodules.sources.files import File, is_archive_name, map_files, unless_unreadable
from datamodules.sources.folders import Shards, archives_of, list_shards, walk_folder

NOT_AN_IMAGE = "not an image"
_USUAL_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPEG")  # A shortcut for folders of millions.
# There may be one such file for each image, and a look into it may take a request.
_TEXT_SUFFIXES = (".txt", ".json", ".xml", ".cls", ".caption")


@dataclass
class ImageFiles:
    """One folder's contents, as "/"-separated paths below it, sorted.

    Attributes:
        versions: For each of `images`, a uint64 that changes whenever the file does.
        skipped: For each entry that was passed over, the reason.
        stamps: For each of `images`, its stamp. There are none if all lie on a disk as they are.
        shards: If they lie in several archives, the split of the prefix of each one's members.
    """

    root: File
    images: Sequence[str]
    versions: np.ndarray
    skipped: dict[str, str]
    stamps: list[str] = field(default_factory=list)
    shards: dict[str, str | None] = field(default_factory=dict)

    def without(self, names: Collection[str]) -> "ImageFiles":
        kept = [name not in names for name in self.images]
        images, stamps = (list(compress(values, kept)) for values in (self.images, self.stamps))
        return replace(self, images=images, versions=self.versions[kept], stamps=stamps)


def find_images(
    root: Path | File, leave_out: Iterable[Path | File] = (), split: str = "train"
) -> ImageFiles:
    """Lists `root`, which was given for `split`, but none of the places in `leave_out`.

    A file counts as an image if its content says so, or if its extension claims so: a broken
    `.jpg` is an unreadable image, not clutter. A folder without images stands for its archives.
    """
    folder = File.at(root)
    others = [one for other in leave_out for one in archives_of(File.at(other))]
    if isinstance(folder, Shards):
        found = _images_in_shards(folder, split)
    else:
        runs: list[ImageFiles] = []
        skipped = walk_folder(folder, lambda run: runs.append(_images_in(folder, run)), others)
        found = _joined(folder, runs, skipped)
        taken = {other.identity for other in others}
        archives = {name for name in found.skipped.keys() - skipped if is_archive_name(name)}
        names = [name for name in sorted(archives) if (folder / name).identity not in taken]
        if names and not found.images:
            beside = {name: why for name, why in found.skipped.items() if name not in archives}
            shards = Shards(folder.path, folder.access, tuple(names), folder.path)
            found = _images_in_shards(shards, split)
            found.skipped |= beside
    _refuse_medical_sets(found)
    if not found.images:
        examples = [f"{name}: {reason}" for name, reason in found.skipped.items()]
        content = f"it holds only {some(examples, 3)}" if examples else "it holds no files"
        raise DataError(f"There are no images in {root}; {content}. Check the path.")
    return found


def _images_in_shards(shards: Shards, split: str) -> ImageFiles:
    contents, splits = list_shards(shards, split)
    found = _joined(shards, [_images_in(shards, contents.stamps)], contents.skipped)
    return replace(found, shards=splits)


def _images_in(folder: File, stamps: dict[str, str]) -> ImageFiles:
    is_on_disk = folder.is_on_disk and not isinstance(folder, Shards) and not folder.is_archive()
    unusual = [name for name in stamps if not name.endswith(_USUAL_SUFFIXES)]
    paths = [os.path.join(folder, name) for name in unusual]
    reasons = map_files(partial(_why_not_an_image, is_on_disk), paths)
    skipped = {name: reason for name, reason in zip(unusual, reasons, strict=True) if reason}
    images = [name for name in stamps if name not in skipped]
    versions = hash_names(f"{name} {stamps[name]}" for name in images)
    own_stamps = [] if is_on_disk else [stamps[name] for name in images]
    return ImageFiles(folder, PackedNames(images), versions, skipped, own_stamps)


def _joined(folder: File, runs: list[ImageFiles], skipped: dict[str, str]) -> ImageFiles:
    skipped = dict(sorted(chain(skipped.items(), *(run.skipped.items() for run in runs))))
    runs = sorted((run for run in runs if run.images), key=lambda run: run.images[0])
    images = PackedNames(chain.from_iterable(run.images for run in runs))
    versions = np.concatenate([np.empty(0, np.uint64), *(run.versions for run in runs)])
    stamps = [stamp for run in runs for stamp in run.stamps]
    return ImageFiles(folder, images, versions, skipped, stamps)


def _why_not_an_image(is_on_disk: bool, path: str) -> str | None:
    suffix = formats.suffix_of(path)
    if suffix in formats.IMAGE_SUFFIXES:
        return None
    if suffix in formats.CAMERA_RAW_SUFFIXES:
        return "a camera raw file; export it as JPEG or TIFF"
    if suffix in ("dcm", "dicom"):
        return "DICOM"
    if path.lower().endswith((".nii", ".nii.gz")):
        return "NIfTI"
    if not is_on_disk:
        kind = None
        if not path.endswith(_TEXT_SUFFIXES) and not is_archive_name(path):
            with unless_unreadable():
                kind = formats.format_of(File(path).head(formats.HEAD_BYTES))
    elif not os.path.isfile(path):
        return "not a regular file"
    else:
        try:  # There may be one such file for each image, and `File.head` takes longer.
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
