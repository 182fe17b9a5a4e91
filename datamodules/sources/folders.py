"""Lists the files below a folder, and accounts for everything else in it."""

import os
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from datamodules.common.access import current_access, using
from datamodules.common.names import split_named
from datamodules.errors import DataError, MissingFileError
from datamodules.sources.backends import Children
from datamodules.sources.files import (
    File,
    check_read_access,
    common_folder,
    map_files,
    unless_unreadable,
)
from datamodules.sources.splits import assign_splits, refuse_doubtful_files, splits_of_files

HIDDEN = "hidden, or left by the system"
CACHE = "a cache"
OWN_REPORT = "a report that datamodules wrote"
LISTED_ALREADY = "a link to a folder that is listed already"
EMPTY_PART = "its name has a '//'"
CACHE_TAG = "CACHEDIR.TAG"

_CLUTTER = frozenset(
    (
        *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "#recycle", "lost+found"),
        *("system volume information", "thumbs.db", "ehthumbs.db", "desktop.ini", "cachedir.tag"),
    )
)
_REPORT_NAME = re.compile(r"report\.html|issues(-\d+)?\.csv")
_REPORT_START = re.compile(rb'<meta name="issues"|\bitem\W+split\W+issue\W+action\b')
_LONGEST_RUN = 1 << 14

TakeRun = Callable[[dict[str, str]], None]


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
    runs: list[dict[str, str]] = []
    skipped = walk_folder(root, runs.append, leave_out, recursive)
    runs.sort(key=min)
    return Contents({name: stamp for run in runs for name, stamp in run.items()}, skipped)


def walk_folder(
    root: File, take: TakeRun, leave_out: Collection[File] = (), recursive: bool = True
) -> dict[str, str]:
    """As `list_folder`, but it holds no more than one folder. Returns what was skipped.

    `take` gets the stamps in sorted runs. No other file's path lies between the ends of a run.
    """
    with using(current_access()):  # A store then gives all that is below `root` in one listing.
        return _walk_folder(root, take, leave_out, recursive)


def _walk_folder(
    root: File, take: TakeRun, leave_out: Collection[File], recursive: bool
) -> dict[str, str]:
    if not root.is_folder():
        raise MissingFileError(f"The folder {root} cannot be listed: it is not there.")
    skipped: dict[str, str] = {}
    left_out = set(map(_identity, leave_out)) - {_identity(root)}
    seen = _identities_above(root)
    waiting = deque([("", root)])
    remote_paths: list[str] = []
    while waiting:
        prefix, folder = waiting.pop()
        identity = _identity(folder)
        if identity in left_out:
            continue
        if identity in seen:
            skipped[prefix[:-1]] = LISTED_ALREADY
            continue
        seen.add(identity)
        found = folder.children(deep=recursive)
        if prefix and CACHE_TAG in found.files:
            skipped[prefix[:-1]] = CACHE
            continue
        for name in found.files:
            if reason := why_passed_over(folder, name):
                skipped[prefix + name] = reason
        for names in _runs(found):
            paths = ((prefix + name, name) for name in names)
            if run := {path: found.files[name] for path, name in paths if path not in skipped}:
                take(run)
                if not root.is_local:
                    remote_paths.extend(run)
        for name, is_link in sorted(found.folders.items()):
            if is_hidden(name):
                skipped[prefix + name] = HIDDEN
            elif not recursive:
                skipped[prefix + name] = "a folder"
            elif is_link:  # It waits until last, so that a folder is listed under its real name.
                waiting.appendleft((f"{prefix}{name}/", folder / name))
            else:
                waiting.append((f"{prefix}{name}/", folder / name))
    check_read_access(root, remote_paths)
    return dict(sorted(skipped.items()))


def _runs(found: Children) -> Iterator[list[str]]:
    """The names of the files in order, divided where the paths below a folder come in between."""
    names = sorted(found.files)
    cuts = {bisect_left(names, f"{folder}/") for folder in found.folders}
    cuts.update(range(0, len(names), _LONGEST_RUN), [len(names)])
    return (names[start:stop] for start, stop in pairwise(sorted(cuts)))


def is_hidden(name: str) -> bool:
    return name[:1] in "." or name.lower() in _CLUTTER


def why_passed_over(folder: File, name: str) -> str | None:
    """The reason why a file is nobody's data, if there is one."""
    if is_hidden(name):
        return HIDDEN
    if name.startswith("/"):
        return EMPTY_PART
    if _REPORT_NAME.fullmatch(name):
        with unless_unreadable():
            if _REPORT_START.search((folder / name).head(1000)):
                return OWN_REPORT
    return None


def without_wrapper(place: File) -> File:
    """The one folder in which an archive holds everything, unless it names a split."""
    if not place.is_archive():
        return place
    top = place.children()
    names = [name for name in (*top.files, *top.folders) if not is_hidden(name)]
    if len(names) != 1 or names[0] in top.files:
        return place
    repeats_name = place.name.lower().startswith(f"{names[0].lower()}.")  # As "val.zip/val" does.
    return place if split_named(names[0]) and not repeats_name else place / names[0]


def inside(root: File, name: str | os.PathLike[str]) -> File:
    """What a relative name means in a folder, or in an archive with or without a top folder."""
    place = (root / name).absolute()
    return place if place.exists() else (without_wrapper(root) / name).absolute()


def _identity(folder: File) -> tuple[int, int] | str:
    """Some network and bucket mounts number every file 0, so there the path has to serve."""
    with suppress(OSError):  # It may lie in an archive.
        if folder.is_local and (status := os.stat(folder.path)).st_ino:
            return status.st_dev, status.st_ino
    return folder.identity


def _identities_above(root: File) -> set[tuple[int, int] | str]:
    """A link to one of these folders would lead back into `root`."""
    if not root.is_local:
        return set()
    return {_identity(File.at(folder)) for folder in Path(root).resolve().parents}


@dataclass(frozen=True)
class Shards(File):
    """The folder `path`, of which only some archives count, such as a WebDataset's shards.

    Attributes:
        names: The archives' paths below the folder.
        given: What the user wrote.
        are_one_split: They were listed one by one, so their names do not decide their splits.
    """

    names: tuple[str, ...] = ()
    given: str = ""
    are_one_split: bool = False

    @classmethod
    def of(cls, files: Sequence[File], given: str, are_one_split: bool) -> "Shards":
        top = common_folder([file.parent.path for file in files])
        if not top or top.endswith("://"):
            raise DataError(f"The archives {given} must lie on one disk or in one bucket.")
        names = tuple(dict.fromkeys(file.path[len(top) :] for file in files))
        if len(names) < len(files):
            raise DataError(f"{given} names an archive twice. Name each once.")
        return cls(File.at(top).path, files[0].access, names, given, are_one_split)

    def __str__(self) -> str:
        return self.given

    def is_folder(self) -> bool:
        return True


def archives_of(place: File) -> list[File]:
    return [place / name for name in place.names] if isinstance(place, Shards) else [place]


def list_shards(shards: Shards, split: str) -> tuple[Contents, dict[str, str | None]]:
    """All members by their paths below the folder, and the split of the prefix of each archive.

    Args:
        shards: The archives.
        split: What they were given for. Those for training may be named for other splits.
    """

    def listed(archive: File) -> tuple[str, Contents]:
        inner = without_wrapper(archive)
        top = inner if inner.children().folders else archive  # A folder of files may be a class.
        return top.path[len(os.path.join(shards, "")) :] + "/", list_folder(top)

    names = shards.names
    sides: Collection[str | None] = [split] * len(names)
    if not shards.are_one_split:
        named = splits_of_files(names)
        if split == "train":
            refuse_doubtful_files(names, named)
        sides = [own if split in ("train", own) else None for own in assign_splits(named, split)]
    stamps, skipped, splits = {}, {}, {}
    for (prefix, inner), side in zip(map_files(listed, archives_of(shards)), sides, strict=True):
        stamps.update({prefix + name: stamp for name, stamp in inner.stamps.items()})
        skipped.update({prefix + name: reason for name, reason in inner.skipped.items()})
        splits[prefix] = side
    return Contents(stamps, skipped), splits
