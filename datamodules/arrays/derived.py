"""Flat arrays that one pass over some columns gives, cached if the columns are files."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache, Draft, Entry, digest, file_stamp

Pieces = Iterable[tuple[str, np.ndarray]]


def derive(
    cache: Cache,
    kind: str,
    column: Column,
    settings: Mapping[str, Any],
    compute: Callable[[], Pieces],
) -> dict[str, Shard]:
    """The arrays that `compute` yields, as pieces to append to the array of each name."""
    in_files = [shard for shard in column.shards if shard.file is not None]
    if len(in_files) < len(column.shards):  # Nothing would tell that memory has changed.
        pieces = defaultdict(list)
        for name, piece in compute():
            pieces[name].append(piece.reshape(-1))
        return {name: Shard(np.concatenate(some), name) for name, some in pieces.items()}
    source = str(column.paths[0].resolve())
    places = digest([column.paths, [shard.place for shard in in_files]])
    stamp = [file_stamp(column.paths), column.fingerprint]
    settings = {**settings, "arrays": places}
    return open_pieces(cache.entry(kind, source, settings, stamp, partial(write_pieces, compute)))


def write_pieces(compute: Callable[[], Pieces], draft: Draft) -> dict[str, Any]:
    streams: dict[str, IO[bytes]] = {}
    dtypes = {}
    with ExitStack() as stack:
        for name, piece in compute():
            if name not in streams:
                streams[name] = stack.enter_context((draft.folder / name).open("wb"))
                dtypes[name] = piece.dtype.str
            streams[name].write(piece.astype(dtypes[name], copy=False).tobytes())
    return {"dtypes": dtypes}


def open_pieces(entry: Entry) -> dict[str, Shard]:
    shards = {}
    for name, dtype in entry.details["dtypes"].items():
        file = entry.mapped(name, np.uint8)
        count = len(file) // np.dtype(dtype).itemsize
        shards[name] = Shard.in_file(file, name, 0, np.dtype(dtype), (count,))
    return shards
