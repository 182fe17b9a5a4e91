"""Reads splits and classes from the names of folders."""

import posixpath
from collections import defaultdict
from collections.abc import Collection

from datamodules.common.names import split_named
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.listing.image_files import ImageFiles
from datamodules.preparing.report import Report
from datamodules.sources.files import File
from datamodules.targets.classes import Label

# What people call the one folder that torchvision makes them put unlabelled images in.
_PLACEHOLDERS = frozenset(("images", "imgs", "unknown", "unlabeled", "unlabelled", "test", "data"))


def image_places(
    found: ImageFiles,
    given: str,
    by_folder: bool,
    classes: Collection[str],
    label_files: Collection[str | None],
    report: Report,
) -> list[tuple[str | None, str]]:
    """Each image's split, or None if it lies outside all, and its folder below the split's.

    Such a folder is "" or ends in "/". The images of a folder share one tuple.
    """
    numbers: dict[str, int] = {}
    own = [numbers.setdefault(name[: name.rfind("/") + 1], len(numbers)) for name in found.images]
    places = _folder_places(
        found.root, list(numbers), given, by_folder, classes, label_files, report
    )
    return [places[number] for number in own]


def _folder_places(
    top_folder: File,
    names: list[str],
    given: str,
    by_folder: bool,
    classes: Collection[str],
    label_files: Collection[str | None],
    report: Report,
) -> list[tuple[str | None, str]]:
    wrapper = _wrapper_of_splits(names, classes)
    inner = [name[len(wrapper) :] for name in names]
    folders = {}
    if given == "train":
        root = top_folder / wrapper.rstrip("/")
        folders = _split_folders(root, inner, by_folder, classes, label_files)
    if not folders:
        return [(given, name) for name in names]
    taken = ", ".join(f"{wrapper + top!r} for {split}" for top, split in folders.items())
    report.ledger.note_choice("the split", f"the folders {taken}", "val=, test= or classes=")
    has_training_folder = "train" in folders.values()
    places: list[tuple[str | None, str]] = []
    for name in inner:
        top, _, rest = name.partition("/")
        if top in folders:
            places.append((folders[top], rest))
        elif not has_training_folder and label_files:
            places.append((given, name))
        else:
            # A label file may still name it, but its folder is no class.
            places.append((None if by_folder else given, ""))
    return places


def _wrapper_of_splits(names: list[str], classes: Collection[str]) -> str:
    """Such as "pets/", when that is all an archive holds, and train/ and test/ lie inside it."""
    wrapper = posixpath.commonpath([posixpath.dirname(min(names)), posixpath.dirname(max(names))])
    if not wrapper or any(split_named(part) or part in classes for part in wrapper.split("/")):
        return ""
    tops = {name[len(wrapper) + 1 :].partition("/")[0] for name in names}
    return f"{wrapper}/" if len(set(map(split_named, tops)) - {None}) > 1 else ""


def _split_folders(
    root: File,
    names: list[str],
    by_folder: bool,
    classes: Collection[str],
    with_label_file: Collection[str | None],
) -> dict[str, str]:
    """The split of each top folder that is one. "train" beside "car" and "plane" is a class."""
    depths: dict[str, set[int]] = defaultdict(set)
    for folder in dict.fromkeys(name.rpartition("/")[0] for name in names):
        if folder:
            depths[folder.partition("/")[0]].add(folder.count("/") + 1)
    named = {top: split for top in depths if top not in classes and (split := split_named(top))}
    others = [top for top in depths if top not in named]
    kinds = set(named.values())
    if not by_folder or not others or ("train" in kinds and len(kinds) > 1):
        return named
    if not kinds.isdisjoint(with_label_file):
        return {top: split for top, split in named.items() if split != "train"}
    for top, split in named.items():
        if split == "train" and 1 not in depths[top]:
            raise DataError(
                f"In {root}, {top!r} may be the training split or a class beside {some(others)}. "
                f"Pass {root / top} as the root, or list the class folders in classes=."
            )
        inside = {name.split("/")[1] for name in names if name.startswith(f"{top}/")}
        if split != "train" and inside <= set(others):
            raise DataError(
                f"In {root}, {top!r} holds folders named like the classes beside it. Pass "
                f"{split}={str(root / top)!r}, or if it is a class, list them all in classes=."
            )
        if split != "train" and f"in{top.lower()}" not in map(str.lower, others):  # "invalid"
            raise DataError(
                f"In {root}, {top!r} may be the {split} split or a class beside {some(others)}. "
                f"Pass {split}={str(root / top)!r}, or if it is a class, list them all in classes=."
            )
    return {}


def folder_labels(
    places: list[tuple[str, str]], known: Collection[str], report: Report
) -> list[Label]:
    """Each image's class folder. `places` are those of `image_places`."""
    label_of: dict[tuple[str, str], Label] = dict.fromkeys(places)
    classes = set(known)
    for split in ("train", "val", "test"):
        folders = [folder for own, folder in label_of if own == split]
        tops = _top_folders(folders, classes, report)
        found = set(tops) - {None}
        only_placeholder = len(found) == 1 and str(*found).lower() in _PLACEHOLDERS
        if split == "test" and only_placeholder and not found & classes:
            continue
        for folder, top in zip(folders, tops, strict=True):
            label_of[split, folder] = top
        classes |= {top for top in found if top}
    return [label_of[place] for place in places]


def _top_folders(names: list[str], classes: set[str], report: Report) -> list[str | None]:
    """Each name's first folder, inside any lone folder that an archive wrapped the classes in."""
    tops = [name.partition("/")[0] if "/" in name else None for name in names]
    if len(set(tops)) == 1 and tops[0] and tops[0] not in classes:
        inner = _top_folders([name.partition("/")[2] for name in names], classes, report)
        if None not in inner and (len(set(inner)) > 1 or inner[0] in classes):
            report.note(
                f"The classes are the folders inside {tops[0]!r}, the only folder above them."
            )
            return inner
    return tops
