"""Lists the images of folders, archives and lists of paths, and the other files beside them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.common.names import split_of_folder, splits_of_siblings
from datamodules.common.plain_text import some
from datamodules.errors import DataError, MissingFileError, RefusedError
from datamodules.images import formats
from datamodules.images.samples.originals import ImageCells, ImageFiles, PackedNames, Paths
from datamodules.loading.hashing import derive_key, hash_names, hash_numbers
from datamodules.preparing.report import Report
from datamodules.sources.files import (
    File,
    common_folder,
    is_archive_name,
    map_files,
    unless_unreadable,
)
from datamodules.sources.folders import Shards, archives_of, inside, list_shards, walk_folder
from datamodules.sources.ledger import Ledger

NOT_AN_IMAGE = "not an image"
_USUAL_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPEG")  # A shortcut for folders of millions.
# There may be one such file for each image, and a look into it may take a request.
_TEXT_SUFFIXES = (".txt", ".json", ".xml", ".cls", ".caption")
_README = re.compile(r"readme|licen[cs]e", re.IGNORECASE)


@dataclass(frozen=True)
class Annotations:
    """What a reader yields: rows that each name an image, in columns with conventional names.

    Attributes:
        rows: Several rows may name one image. Any column that nobody uses is named in the summary.
        name: What messages call them, such as the name of their file.
        images: Each row's index in the listing, or -1, if the reader knows it. Otherwise the join
            matches the image column to the listing.
        is_root: They were given as a root, so they hold the images too.
        image_column: The column that `images` was worked out from, if it is still in `rows`.
        paired: As `images`, for the picture that goes with each image, such as its mask.
        folder: Relative names start from here.
        split: The split that all rows are for.
        details: JSON values for the kind, such as the classes that a file declares.
        ledger: The join sets it, for what `select` decides or leaves unused.
    """

    rows: pa.Table
    name: str
    images: np.ndarray | None = None
    is_root: bool = False
    image_column: str | None = None
    paired: np.ndarray | None = None
    folder: str = ""
    split: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    ledger: Ledger = field(default_factory=Ledger)


@dataclass(frozen=True)
class Folder:
    """A folder that has images.

    Attributes:
        root: The index of the root that it lies in.
        parts: Its path below that root. Shards count as if they were unpacked into one folder.
        given: The split that its root was given for: "train" for `root`, and None for a folder
            that holds only masks.
        split: The split that its argument, its archive or its path gives it.
        split_by: The archive or the folder whose name gives that split, if any.
        in_split_archive: `split_by` is an archive.
    """

    root: int
    parts: tuple[str, ...]
    given: str | None
    split: str | None
    split_by: str = ""
    in_split_archive: bool = False


@dataclass(frozen=True)
class Listing:
    """Every picture that was found, masks included. No file has been decoded.

    Attributes:
        source: Where they are, which names their cache.
        folder_of: The index in `folders` of each picture.
        others: The full path of every other file, with the reason why it is no image.
        tables: The annotations that came with the images, if a root is a table or a data set.
        report: What was passed over or decided while listing and reading.
        root_file: The file of annotations that was given as `root`, in place of its folder.
    """

    source: str
    images: ImageFiles | ImageCells
    folders: list[Folder]
    folder_of: np.ndarray
    others: dict[str, str]
    tables: list[Annotations]
    report: Report
    root_file: File | None = None

    def __len__(self) -> int:
        return len(self.folder_of)

    @property
    def short_names(self) -> PackedNames:
        """Each picture's path below its root."""
        return self.images.names.short

    @property
    def roots(self) -> Sequence[str]:
        """Each ends in a separator. The first is that of `root`."""
        return self.images.names.prefixes

    def short(self, path: str) -> str:
        """A path below the root that it lies in."""
        return min((path.removeprefix(root) for root in self.roots), key=len)

    def other_files(self, *suffixes: str) -> list[str]:
        """The files with these suffixes, in any letter case. Hidden files are never among them."""
        files = (path for path, reason in self.others.items() if reason == NOT_AN_IMAGE)
        return [path for path in files if path.lower().endswith(suffixes)]

    def unread_files(self, *suffixes: str) -> list[str]:
        """Those of `other_files` that may hold annotations, the outermost first."""
        files = (p for p in self.other_files(*suffixes) if not _README.match(os.path.basename(p)))
        return sorted(files, key=lambda path: (path.count("/"), path))

    def by_folder(self, values: Sequence[Any], dtype: Any) -> np.ndarray:
        """Each picture's value, given that of each folder."""
        return np.array(values, dtype)[self.folder_of]

    def locate(self, given: str | os.PathLike[str], argument: str) -> File:
        """The file or folder that an argument names, in the working folder or else in a root."""
        return locate(given, [File.at(root) for root in self.roots if root], argument)


def locate(given: str | os.PathLike[str], roots: Sequence[File], argument: str) -> File:
    if (place := File.at(given).absolute()).exists():
        return place
    found = [place for root in roots if (place := inside(root, given)).exists()]
    if len(found) > 1:
        raise DataError(
            f"{argument}={str(given)!r} may be {found[0]} or {found[1]}. Give its full path."
        )
    if not found:
        places = " nor in ".join(map(str, [os.getcwd(), *roots]))
        raise MissingFileError(f"{argument}={str(given)!r} is neither in {places}.")
    return found[0]


@dataclass
class RootFiles:
    """What lies below one root, as sorted "/"-separated paths.

    Attributes:
        prefix: The root, with a separator at its end.
        stamps: Those of `images`, unless all lie on a disk as they are.
        skipped: For each entry that is no image, the reason.
        shards: If the images lie in archives, the split of each archive's prefix.
    """

    prefix: str
    images: PackedNames
    versions: np.ndarray
    stamps: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    shards: dict[str, str | None] = field(default_factory=dict)


def list_folder(root: File, leave_out: Iterable[File], split: str) -> RootFiles:
    """Lists `root`, which was given for `split`, but none of the places in `leave_out`.

    A file counts as an image if its content says so, or if its extension claims so: a broken
    `.jpg` is an unreadable image, not clutter. A folder without images stands for its archives.
    """
    others = [one for other in leave_out for one in archives_of(other)]
    if isinstance(root, Shards):
        found = _list_shards(root, split)
    else:
        runs: list[RootFiles] = []
        skipped = walk_folder(root, lambda run: runs.append(_sort_out(root, run)), others)
        found = _concatenated(root, runs, skipped)
        taken = {other.identity for other in others}
        archives = {name for name in found.skipped.keys() - skipped if is_archive_name(name)}
        names = [name for name in sorted(archives) if (root / name).identity not in taken]
        if names and not found.images:
            beside = {name: why for name, why in found.skipped.items() if name not in archives}
            found = _list_shards(Shards(root.path, root.access, tuple(names), root.path), split)
            found.skipped |= beside
    _refuse_medical_sets(root, found)
    if not found.images:
        examples = [f"{name}: {reason}" for name, reason in found.skipped.items()]
        content = f"it holds only {some(examples, 3)}" if examples else "it holds no files"
        raise DataError(f"There are no images in {root}; {content}. Check the path.")
    return found


def list_paths(paths: Iterable[str]) -> RootFiles:
    """Lists those of these absolute paths that are files."""
    paths = sorted(set(paths))
    found = zip(paths, map_files(stamp_of, paths), strict=True)
    stamps = {path: stamp for path, stamp in found if stamp}
    prefix = common_folder(sorted({os.path.dirname(path) for path in stamps}))
    names = PackedNames(path[len(prefix) :] for path in stamps)
    versions = hash_names(f"{path[len(prefix) :]} {stamp}" for path, stamp in stamps.items())
    elsewhere = ["" if File(path).is_on_disk else stamp for path, stamp in stamps.items()]
    return RootFiles(prefix, names, versions, elsewhere if any(elsewhere) else [])


def combine(roots: Sequence[tuple[str | None, RootFiles]], source: str, report: Report) -> Listing:
    """One listing of several roots, each with the split that it was given for."""
    files = [found for _, found in roots]
    names, stamps = files[0].images, None
    if len(files) > 1:
        names = PackedNames(chain.from_iterable(found.images for found in files))
    if any(found.stamps for found in files):
        stamps = PackedNames(chain(*(f.stamps or repeat("", len(f.images)) for f in files)))
    root_of = np.repeat(np.arange(len(files), dtype=np.int16), [len(f.images) for f in files])
    versions = [hash_numbers(derive_key(str(given)), found.versions) for given, found in roots]
    paths = Paths([found.prefix for found in files], root_of, names)
    folders: list[Folder] = []
    folder_of = []
    for number, (given, found) in enumerate(roots):
        own, indices = _folders_of(found, number, given)
        folder_of.append(indices + len(folders))
        folders += own
    others = {f.prefix + name: reason for f in files for name, reason in f.skipped.items()}
    images = ImageFiles(paths, np.concatenate(versions), stamps)
    return Listing(source, images, folders, np.concatenate(folder_of), others, [], report)


def _folders_of(found: RootFiles, root: int, given: str | None) -> tuple[list[Folder], np.ndarray]:
    """The folders below a root, and the index of each image's."""
    numbers: dict[str, int] = {}
    paths = (name[: name.rfind("/") + 1] for name in found.images)
    indices = np.fromiter((numbers.setdefault(path, len(numbers)) for path in paths), np.int32)
    # Shards have numbers. Archives that differ in more than that are named for what they hold.
    unnamed = [prefix for prefix, split in found.shards.items() if split == given]
    are_named = len({re.sub(r"\d+", "", prefix) for prefix in unnamed}) > 1
    places = []
    for path in numbers:
        starts = (path[: end + 1] for end, character in enumerate(path) if character == "/")
        shard = next((start for start in starts if start in found.shards), "")
        parts = path[len(shard) :].split("/")[:-1]
        if shard and not parts and are_named:
            parts = [shard.split("/")[-2].partition(".")[0]]
        places.append((shard, tuple(parts)))

    named, folders = _named_splits(path for _, path in places), []
    for shard, below in places:
        split = found.shards.get(shard, given)
        if split is None or given != "train":
            own = given if split else None
            folders.append(Folder(root, below, own, own))
        elif split != given:
            folders.append(Folder(root, below, given, split, shard.partition("/")[0], True))
        else:
            above = (below[:end] for end in range(1, len(below) + 1))
            outermost = next(filter(named.get, above), ())
            folders.append(Folder(root, below, given, named.get(outermost), "/".join(outermost)))
    return folders, indices


def _named_splits(paths: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], str | None]:
    """The split that each folder along the paths is named for, alone or beside its siblings."""
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in paths:
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    splits: dict[tuple[str, ...], str | None] = {}
    for parent, names in children.items():
        together = splits_of_siblings(list(names))
        splits |= {(*parent, name): split_of_folder(name) or together.get(name) for name in names}
    return splits


def stamp_of(path: str) -> str | None:
    """None if there is no such file."""
    try:
        return File(path).stamp()
    except MissingFileError:
        return None
    except RefusedError:
        if not File(path).is_on_disk:
            raise
        return "denied"  # Whoever reads the file reports it as unreadable.


def _list_shards(shards: Shards, split: str) -> RootFiles:
    contents, splits = list_shards(shards, split)
    found = _concatenated(shards, [_sort_out(shards, contents.stamps)], contents.skipped)
    found.shards = splits
    return found


def _sort_out(folder: File, stamps: dict[str, str]) -> RootFiles:
    """Tells the images among some files from the others."""
    prefix = os.path.join(folder.path, "")
    is_on_disk = folder.is_on_disk and not isinstance(folder, Shards) and not folder.is_archive()
    unusual = [name for name in stamps if not name.endswith(_USUAL_SUFFIXES)]
    reasons = map_files(partial(_why_not_an_image, is_on_disk), [prefix + n for n in unusual])
    skipped = {name: reason for name, reason in zip(unusual, reasons, strict=True) if reason}
    images = [name for name in stamps if name not in skipped]
    versions = hash_names(f"{name} {stamps[name]}" for name in images)
    own_stamps = [] if is_on_disk else [stamps[name] for name in images]
    return RootFiles(prefix, PackedNames(images), versions, own_stamps, skipped)


def _concatenated(folder: File, runs: list[RootFiles], skipped: dict[str, str]) -> RootFiles:
    skipped = dict(sorted(chain(skipped.items(), *(run.skipped.items() for run in runs))))
    runs = sorted((run for run in runs if run.images), key=lambda run: run.images[0])
    images = PackedNames(chain.from_iterable(run.images for run in runs))
    versions = np.concatenate([np.empty(0, np.uint64), *(run.versions for run in runs)])
    stamps = [stamp for run in runs for stamp in run.stamps]
    return RootFiles(os.path.join(folder.path, ""), images, versions, stamps, skipped)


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
    if path.lower().endswith(_TEXT_SUFFIXES) or is_archive_name(path):
        return NOT_AN_IMAGE
    if is_on_disk and not os.path.isfile(path):
        return "not a regular file"
    kind = None
    with unless_unreadable(*([RefusedError] if is_on_disk else [])):
        kind = formats.format_of(File(path).head(formats.HEAD_BYTES))
    if kind is None:
        return NOT_AN_IMAGE
    return kind if kind in formats.MEDICAL else None


def _refuse_medical_sets(root: File, found: RootFiles) -> None:
    """Originals that lie beside their exports are only counted."""
    medical = [name for name, reason in found.skipped.items() if reason in formats.MEDICAL]
    if len(medical) > len(found.images):
        kind = found.skipped[min(medical)]
        raise DataError(
            f"{root} holds {len(medical)} medical scans, such as the {kind} file "
            f"{min(medical)}. {formats.medical_advice(kind)}."
        )
    for name in medical:
        found.skipped[name] = formats.medical_advice(found.skipped[name])
