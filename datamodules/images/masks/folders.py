"""The files in the user's folders, before it is known which are images and which are masks."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from datamodules.common.plain_text import some
from datamodules.images.listing.folders import list_files
from datamodules.images.listing.image_files import find_images
from datamodules.images.listing.listing import Listing
from datamodules.images.masks.pairing import split_of_folder
from datamodules.preparing.report import Report
from datamodules.sources.files import File, common_folder
from datamodules.sources.folders import inside


class Folders:
    """All paths are absolute.

    Args:
        roots: The folder of each split that the user named. That of "train" may hold the others.

    Attributes:
        pictures: Each image or mask, with the split whose folder it was found in.
        others: Each other file, with the reason for which it would be passed over.
    """

    def __init__(self, roots: Mapping[str, File], cache_root: Path, report: Report) -> None:
        self.roots, self.cache_root, self.report = roots, cache_root, report
        self.root = roots["train"].path
        self.pictures: dict[str, str] = {}
        self.others: dict[str, str] = {}
        for split, root in roots.items():
            self.add(root, split)

    def add(self, folder: File, split: str = "train") -> list[str]:
        """Lists one more folder, and returns its pictures."""
        found = find_images(folder, (self.cache_root, *self.roots.values()), split)
        prefix = os.path.join(folder, "")
        paths = [prefix + name for name in found.images]
        self.pictures = dict.fromkeys(paths, split) | self.pictures
        self.others |= {prefix + name: reason for name, reason in found.skipped.items()}
        return paths

    def short(self, path: str) -> str:
        return path.removeprefix(os.path.join(self.root, ""))

    def named(self, given: str) -> str | None:
        """The file or folder that an argument names, inside the root or by itself."""
        places = (inside(self.roots["train"], given), File.at(given).absolute())
        return next((place.path for place in places if place.exists()), None)

    def splits_of(self, images: Sequence[str]) -> dict[str, str]:
        """By the argument that each came through, or else by the names of its folders."""
        in_root = [path for path in images if self.pictures[path] == "train"]
        folders = {path: os.path.dirname(self.short(path)) for path in in_root}
        named = {folder: split_of_folder(folder) for folder in dict.fromkeys(folders.values())}
        if not {"train", None} & set(named.values()):  # Whatever they are called, they are all.
            named = dict.fromkeys(named)
        if taken := {split: folder for folder, split in reversed(named.items()) if split}:
            listed = ", ".join(f"{folder!r} for {split}" for split, folder in sorted(taken.items()))
            self.report.ledger.note_choice(
                "the split", f"folders such as {listed}", "val= or test="
            )
        splits = {path: self.pictures[path] for path in images}
        return splits | {path: named[folder] or "train" for path, folder in folders.items()}

    def listing(self, splits: Mapping[str, str | None], used: Collection[str] = ()) -> Listing:
        """The images that have a split. `used` are the other files that were read."""

        def is_in_use(path: str, split: str | None) -> bool:
            # A split that the user gave by itself replaces the one inside the root.
            return split is not None and (split == self.pictures[path] or split not in self.roots)

        images = {path: split for path, split in splits.items() if split and is_in_use(path, split)}
        self.skip("unused", (path for path in splits if path not in images), "in no split in use")
        others = [path for path in self.others if path not in used]
        self.report.add("non-image", "skipped", "train", others, [self.others[p] for p in others])
        listing = self.files(sorted(images), [images[path] for path in sorted(images)])
        listing.source = ", ".join(map(str, self.roots.values()))
        listing.roots = [os.path.join(root, "") for root in self.roots.values()]
        return listing

    def files(self, paths: Sequence[str], splits: Sequence[str]) -> Listing:
        roots = [root.path for root in self.roots.values()]
        top = common_folder([*roots, *set(map(os.path.dirname, paths))])
        names = [path[len(top) :] for path in paths]
        return list_files(top, names, splits, self.report)

    def skip(self, kind: str, paths: Iterable[str], reason: str) -> None:
        self.report.add(kind, "skipped", "train", sorted(paths), reason)

    def examples(self, paths: Iterable[str]) -> str:
        return some(map(self.short, paths), 3)
