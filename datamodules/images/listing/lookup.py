"""Finds listed images by the names that a user or an earlier report gave them."""

import filecmp
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable

from datamodules.images.listing.listing import Listing
from datamodules.sources.files import absolute


def find_rows(listing: Listing, names: Iterable[str]) -> dict[int, str]:
    """The row of each name that is found.

    A file may be named by its full path, from the working folder or from its root, or by the path
    that it had before its folder was moved.
    """
    given = {name: name for name in names}
    spellings = {absolute(name): name for name in given} | given
    both = zip(listing.originals.names, listing.short_names, strict=True)
    matches = (spellings.get(full) or given.get(short) for full, short in both)
    rows = {row: name for row, name in enumerate(matches) if name}
    if listing.roots and (others := given.keys() - rows.values()):
        return _find_moved(listing, others) | rows
    return rows


def _find_moved(listing: Listing, names: Iterable[str]) -> dict[int, str]:
    by_file_name = defaultdict(list)
    for name in names:
        by_file_name[posixpath.basename(name.replace("\\", "/"))].append(name)
    by_short_name = defaultdict(list)
    for row, short in enumerate(listing.short_names):
        if posixpath.basename(short) in by_file_name:
            by_short_name[short].append(row)
    rows = {}
    for name in (name for group in by_file_name.values() for name in group):
        parts = name.replace("\\", "/").split("/")
        for start in range(1, len(parts)):  # The longest path below a root comes first.
            if candidates := by_short_name.get("/".join(parts[start:])):
                old_root = "/".join(parts[:start])
                same = [row for row in candidates if _was_below(listing, row, old_root, name)]
                if len(same) == 1:
                    rows[same[0]] = name
                break
    return rows


def _was_below(listing: Listing, row: int, old_root: str, old_path: str) -> bool:
    """Whether the image in `row` is the one that lay at `old_path`, below `old_root`."""
    path = listing.originals.names[row]
    root = path.removesuffix(listing.short_names[row])
    root_names = {os.path.basename(os.path.normpath(one)): one for one in listing.roots}
    # A root that kept its name tells val/cat/1.jpg from train/cat/1.jpg.
    if len(root_names) > 1 and root_names.get(posixpath.basename(old_root), root) != root:
        return False
    if os.path.isfile(old_path):  # The folder was copied, or this is other data with such names.
        return os.path.isfile(path) and filecmp.cmp(old_path, path, shallow=False)
    # If the old folder is still a part of the data, the file was deleted and not moved.
    old_folder = os.path.join(os.path.abspath(os.path.join(root, old_root)), "")
    return not (os.path.isdir(old_folder) and old_folder.startswith(tuple(listing.roots)))
