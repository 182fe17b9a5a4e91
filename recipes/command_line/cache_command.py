"""`datamodules cache`: list and clear caches."""

import argparse
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from datamodules.cache import Cache
from datamodules.common.plain_text import printable


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("datamodules cache", description="List or clear the caches.")
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    parser.add_argument("match", nargs="?", default="", help="only names or sources with this text")
    parser.add_argument("--cache_dir", help="by default DATAMODULES_CACHE, else the user's cache")
    options = parser.parse_intermixed_args(argv)
    cache, total = Cache(options.cache_dir), 0
    for slot, known_source in cache.slots().items():
        source = known_source or "(unfinished)"
        if options.match not in slot.name and options.match not in source:
            continue
        size = _size(slot)
        try:
            if options.action == "clear" and not cache.remove(slot):
                print(f"{slot.name} is being built or read by a job, and stays.")
                continue
        except PermissionError:
            print(f"{slot.name} is not yours to delete, and stays.")
            continue
        total += size
        print(f"{size / 1e6:10,.1f} MB  {slot.name}  {printable(source)}")
    done = "cleared from" if options.action == "clear" else "in"
    print(f"{total / 1e6:10,.1f} MB  {done} {printable(cache.root)}")


def _size(folder: Path) -> int:
    sizes = {}  # By inode, since an entry may share files with the one that it replaces.
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # A running job may have deleted it since.
                status = os.stat(os.path.join(parent, name))
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
