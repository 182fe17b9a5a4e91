"""Flat arrays that one pass over some columns gives, cached if the columns are files."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache, Draft, Unit, UnitResult, address_of, digest

T = TypeVar("T")
# What a pass yields for each block that it reads: values to append to the array of each name.
Results = Iterable[Mapping[str, np.ndarray]]


def derive(
    cache: Cache,
    kind: str,
    columns: Sequence[Column],
    settings: Mapping[str, Any],
    compute: Callable[[], Results],
    bulk: Sequence[str] = (),
) -> dict[str, Shard]:
    """The arrays that `compute` yields. Those named in `bulk` are verified as they are read."""
    shards = [shard for column in columns for shard in column.shards]
    if any(shard.file is None for shard in shards):  # Nothing would tell that memory has changed.
        pieces = defaultdict(list)
        for result in compute():
            for name, values in result.items():
                pieces[name].append(values.reshape(-1))
        return {name: Shard(np.concatenate(some), name) for name, some in pieces.items()}
    paths = [path for column in columns for path in column.paths]
    names, source = list(map(str, paths)), str(paths[0].resolve())
    stamp: Any = [column.stamp for column in columns]
    if all(shard.is_cached for shard in shards):  # These never change, wherever the cache lies.
        names = [f"{address_of(path.parent)}/{path.name}" for path in paths]
        source, stamp = names[0], [column.fingerprint for column in columns]
    places = digest([names, [shard.place for shard in shards], list(map(len, columns))])
    settings = {**settings, "arrays": places}
    return cached_results(cache, kind, source, settings, stamp, compute, bulk)


def derive_json(
    cache: Cache,
    kind: str,
    columns: Sequence[Column],
    settings: Mapping[str, Any],
    compute: Callable[[], Any],
) -> Any:
    """As `derive`, for one JSON value."""

    def as_bytes() -> Results:
        yield {"json": np.frombuffer(json.dumps(compute()).encode(), np.uint8)}

    return json.loads(derive(cache, kind, columns, settings, as_bytes)["json"].checked().tobytes())


def cached_results(
    cache: Cache,
    kind: str,
    source: str,
    settings: Mapping[str, Any],
    stamp: Any,
    compute: Callable[[], Results],
    bulk: Sequence[str] = (),
) -> dict[str, Shard]:
    """Like `Cache.entry`, for an entry whose units are the results that `compute` yields."""
    key = digest(stamp)

    def build(draft: Draft) -> dict[str, Any]:
        flat = ({f"{k}.npy": v.reshape(-1) for k, v in result.items()} for result in compute())
        units = (Unit([key, position], arrays) for position, arrays in enumerate(flat))
        return {"files": list(draft.build_units(units, UnitResult, share=False)[0].spans)}

    entry = cache.entry(kind, source, settings, key, build, bulk=[f"{name}.npy" for name in bulk])
    names = [file.removesuffix(".npy") for file in entry.details["files"]]
    return {name: Shard.in_entry(entry, f"{name}.npy", name) for name in names}


def grouped(items: Iterable[T], size_of: Callable[[T], int], least: int) -> Iterator[list[T]]:
    """Consecutive items whose sizes add up to `least` or more, and then the rest."""
    group: list[T] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= least:
            yield group
            group, size = [], 0
    if group:
        yield group
