"""`datamodules cache`: list and clear caches."""

import argparse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from datamodules.cache import Cache, slots
from datamodules.cache.local_disk import size_of
from datamodules.cache.remote import RemoteFolder
from datamodules.common.plain_text import printable
from datamodules.common.remote import concurrently

Line = tuple[int, str, str]  # A slot's size, name and source.


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("datamodules cache", description="List or clear the caches.")
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    parser.add_argument("match", nargs="?", default="", help="only names or sources with this text")
    parser.add_argument("--cache_dir", help="a folder or URL; by default that of DataModules")
    options = parser.parse_intermixed_args(argv)
    cache, clears = Cache(options.cache_dir), options.action == "clear"

    def matches(name: str, source: str) -> bool:
        return options.match in name or options.match in source

    if cache.remote:
        found = slots.remote_sources_in(cache.remote)
        sources = {name: source for name, source in found.items() if matches(name, source)}
        _show(_remote_slots(cache.remote, sources, clears), cache.remote, clears)
    for local in (cache, *cache.mirrors()):
        known = slots.sources_in(local.root)
        folders = {slot: source or "(unfinished)" for slot, source in known.items()}
        if folders or (local is cache and not cache.remote):
            chosen = {slot: text for slot, text in folders.items() if matches(slot.name, text)}
            _show(_local_slots(chosen, clears), local.root, clears)


def _show(lines: Iterable[Line], place: object, clears: bool) -> None:
    total = 0
    for size, name, source in lines:
        total += size
        print(f"{size / 1e6:10,.1f} MB  {name}  {printable(source)}")
    print(f"{total / 1e6:10,.1f} MB  {'cleared from' if clears else 'in'} {printable(place)}")


def _remote_slots(remote: RemoteFolder, sources: Mapping[str, str], clears: bool) -> Iterator[Line]:
    sizes = concurrently(RemoteFolder.size, (remote / name for name in sources))
    for size, (name, source) in zip(sizes, sources.items(), strict=True):
        if clears:
            (remote / name).remove()
        yield size, name, source


def _local_slots(sources: Mapping[Path, str], clears: bool) -> Iterator[Line]:
    for slot, source in sources.items():
        size = size_of(slot)
        try:
            if clears and not slots.remove(slot):
                print(f"{slot.name} is being built or read by a job, and stays.")
            else:
                yield size, slot.name, source
        except PermissionError:
            print(f"{slot.name} is not yours to delete, and stays.")
