"""Puts array files into a remote cache, so that it can be used without them."""

import functools
import shutil
from collections.abc import Iterable
from typing import Any

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache, Draft, Mapped, address_of
from datamodules.cache.listings import Form
from datamodules.errors import MissingFileError
from datamodules.sources.contents import FileContents
from datamodules.sources.files import File
from datamodules.sources.stored_values import NotStorable
from datamodules.sources.stores.copies import COPY

_COPIES = "*.bin"


class Copies:
    """The cache's copies of the user's files that `shards` look into. A local cache makes none."""

    def __init__(self, shards: Iterable[Shard], cache: Cache) -> None:
        self._maps: dict[Any, Mapped] = {}
        # The copy of a file from a server or an archive lies only in this machine's own cache.
        own = {
            shard.file.path: shard
            for shard in shards
            if shard.file and (not shard.is_cached or shard.file.path.name == COPY)
        }
        if not (own and cache.remote and cache.listings.are_stored):
            return
        for shard in own.values():
            shard.write_back()
        files = [File.at(path) for path in own]
        stamps, names = [file.stamp() for file in files], [f"{n}.bin" for n in range(len(own))]

        def build(draft: Draft) -> dict[str, Any]:
            draft.require_space(sum(file.size() for file in files))
            for path, name in zip(own, names, strict=True):
                shutil.copyfile(path, draft.folder / name)
            return {}

        stamp = [[file.identity for file in files], stamps]
        content = FileContents(files, stamps)
        entry = cache.entry("arrays", files[0].identity, {}, stamp, build, [_COPIES], content)
        self._maps = {path: entry.mapped(n, np.uint8) for path, n in zip(own, names, strict=True)}

    def shard(self, shard: Shard) -> Shard:
        if shard.file is None or shard.file.path not in self._maps:
            return shard
        return _cached_shard(self._maps[shard.file.path], shard.name, shard.place)

    def column(self, column: Any) -> Any:
        if column is None or not self._maps:
            return column
        return _column(list(map(self.shard, column.shards)), column.name, column.empty_shards)


def forms(cache: Cache) -> list[Form]:
    reopen = functools.cache(cache.reopen)

    @functools.cache  # The shards of one file share its map.
    def mapped(address: str, name: str) -> Mapped:
        if (entry := reopen(address)) is None:
            raise MissingFileError(f"{address} is gone.")
        return entry.mapped(name, np.uint8)

    def pack(shard: Shard) -> list[Any]:
        if shard.file is None:
            return [shard.name, shard.array]
        if not shard.is_cached:
            raise NotStorable(f"{shard.name} is read in place")
        return [shard.name, shard.place, address_of(shard.file.path.parent), shard.file.path.name]

    def unpack(name: str, place: Any, *file: str) -> Shard:
        if not file:
            return Shard(place, name)
        return _cached_shard(mapped(*file), name, place)

    return [
        Form(Shard, pack, unpack),
        Form(Column, lambda column: [column.shards, column.name, column.empty_shards], _column),
    ]


def _column(shards: list[Shard], name: str, empty_shards: list[str]) -> Column:
    """A column's name counts its empty shards, which it does not keep."""
    column = Column(shards)
    column.name, column.empty_shards = name, empty_shards
    return column


def _cached_shard(file: Mapped, name: str, place: Any) -> Shard:
    offset, dtype, shape, strides = place
    return Shard.in_file(file, name, offset, dtype, shape, strides, is_cached=True)
