"""Lists arrays in the cache, so that they can be opened again without their source."""

import functools
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from datamodules.arrays.shard import Shard
from datamodules.cache import Cache, Draft, Mapped, address_of
from datamodules.cache.listings import Listed
from datamodules.errors import MissingFileError
from datamodules.sources.backends import COPY
from datamodules.sources.contents import FileContents
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger


def listed_shards(
    cache: Cache,
    step: str,
    options: Any,
    ledger: Ledger,
    look: Callable[[Ledger], tuple[Any, Sequence[Shard]]],
) -> tuple[Any, list[Shard]]:
    """`Listings.listed`, for a `look` that is given a ledger, and finds JSON details and shards."""
    opened: list[Shard] = []

    def look_and_copy() -> Listed:
        own = Ledger(ledger.ignore)
        details, shards = look(own)
        opened.extend(_in_cache(shards, cache) if cache.listings.needs_copies else shards)
        return Listed([details, own.state(), list(map(_reference, opened))])

    found = cache.listings.listed(step, [options, sorted(ledger.ignore)], look_and_copy)
    details, ledger_state, references = found.details
    ledger.merge(ledger_state)
    if opened:
        return details, opened

    reopen = functools.cache(cache.reopen)

    @functools.cache
    def mapped(address: str, file_name: str) -> Mapped:
        if (entry := reopen(address)) is None:
            raise MissingFileError(f"{address} is gone.")
        return entry.mapped(file_name, np.uint8)

    for name, place, file in references:
        if file is None:
            raise MissingFileError(f"{name} is read in place, so this cache has no copy of it.")
        opened.append(Shard.in_file(mapped(*file), name, *place))
    return details, opened


def _reference(shard: Shard) -> list[Any]:
    if shard.file is None or not shard.is_cached or shard.array.dtype.names:
        return [shard.name, None, None]
    offset, dtype, shape, strides = shard.place
    file = [address_of(shard.file.path.parent), shard.file.path.name]
    return [shard.name, [offset, dtype.str, shape, strides], file]


def _in_cache(shards: Sequence[Shard], cache: Cache) -> list[Shard]:
    """The same arrays, as views of the cache's own copies of their files."""
    # The copy of a file from a server or an archive lies only in this machine's own cache.
    own = {
        shard.file.path: shard
        for shard in shards
        if shard.file and (not shard.is_cached or shard.file.path.name == COPY)
    }
    if not own:
        return list(shards)
    for shard in own.values():
        shard.write_back()
    files = [File.at(path) for path in own]
    stamps, names = [file.stamp() for file in files], [f"{n}.bin" for n in range(len(own))]

    def build(draft: Draft) -> dict[str, Any]:
        draft.require_space(sum(file.size() for file in files))
        for path, name in zip(own, names, strict=True):
            shutil.copyfile(path, draft.folder / name)
        return {}

    stamp, content = [[file.identity for file in files], stamps], FileContents(files, stamps)
    entry = cache.entry("arrays", files[0].identity, {}, stamp, build, ["*.bin"], content)
    copies = {path: entry.mapped(name, np.uint8) for path, name in zip(own, names, strict=True)}
    return [
        Shard.in_file(copies[shard.file.path], shard.name, *shard.place)
        if shard.file and shard.file.path in copies
        else shard
        for shard in shards
    ]
