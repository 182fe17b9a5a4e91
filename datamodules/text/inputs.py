"""From `data`, `weights`, `val`, `test` and `predict` to the origins of each split."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from datamodules.cache import Cache
from datamodules.cache.listings import Listed
from datamodules.common import checks
from datamodules.errors import DataError, MissingFileError
from datamodules.loading.order import ByQuota, apportion
from datamodules.loading.rows import Rows
from datamodules.readers.origins import Origin, refuse_missing
from datamodules.sources.files import File
from datamodules.sources.finding import is_address
from datamodules.sources.ledger import Ledger

# Gives the origins of each split that some data holds, given the split that it was passed for.
Finder = Callable[[Any, str, Ledger], Mapping[str, Sequence[Origin]]]


@dataclass(frozen=True)
class Found:
    """What one split is read from.

    Attributes:
        name: What the cache knows it by. It stays the same when a folder or a range grows.
        origins: Its files, data sets or lists.
        sources: For each origin, which of the weighted sources it belongs to.
    """

    name: str
    origins: list[Origin]
    sources: list[int]


class Inputs:
    """The data of a DataModule for text. Without weights, all of `data` is one source.

    Args:
        weights: For each source in `data`, its share of an epoch.
        others: What was given for each other split, or None.
        adapt: Applied to each source, and to the data of each other split.
    """

    def __init__(
        self,
        data: Any,
        weights: Any,
        others: Mapping[str, Any],
        adapt: Callable[[Any], Any] = lambda data: data,
    ) -> None:
        self.weights = None if weights is None else _checked_weights(weights, data)
        self.sources = list(map(adapt, [data] if weights is None else data))
        self.others = {split: adapt(given) for split, given in others.items() if given is not None}

    def check_paths(self) -> None:
        for data in (*self.sources, *self.others.values()):
            refuse_missing(data)

    def name(self, cache: Cache) -> str:
        """The files, folders and globs of the main data, as the cache knows them."""
        return cache.listings.listed("name", None, lambda: Listed(_name_of(self.sources))).details

    def find(self, cache: Cache, ledger: Ledger, finder: Finder, options: Any) -> dict[str, Found]:
        """`options` are the arguments that shape what `finder` gives."""
        found: dict[str, Found] = {}

        def look() -> Listed:
            own = Ledger(ledger.ignore)
            found.update(self._find(finder, own))
            splits = {
                split: [one.name, list(map(_described, one.origins)), one.sources]
                for split, one in found.items()
            }
            return Listed({"splits": splits, "ledger": own.state()})

        options = [options, self.weights is None, sorted(ledger.ignore)]
        details = cache.listings.listed("origins", options, look).details
        ledger.merge(details["ledger"])
        return found or {
            split: Found(name, [_absent(*origin) for origin in origins], sources)
            for split, (name, origins, sources) in details["splits"].items()
        }

    def order(
        self, rows: Rows, sources: np.ndarray, shuffle: bool, samples: np.ndarray | None = None
    ) -> ByQuota:
        """An epoch of the usual length, drawn from the sources by their weights.

        `sources` has that of every row. `samples` is how many each has, if a row packs several.
        """
        assert self.weights is not None
        sizes = rows.count_by(sources, len(self.weights))
        samples = sizes if samples is None else samples
        for source in np.flatnonzero((samples == 0) & (self.weights > 0))[:1]:
            raise DataError(
                f"Source {source + 1} in data has a weight, but nothing of it is left to train on. "
                "Remove it, or check subset, drop and exclude."
            )
        wanted = apportion(self.weights, int(samples.sum()))
        return ByQuota(rows, sources, -(-sizes * wanted // np.maximum(samples, 1)), shuffle)

    def source_names(self) -> list[str]:
        """Their paths, if those tell them apart."""
        names = [str(source) if is_address(source) else "" for source in self.sources]
        return distinct_or_numbered(names)

    def describe(self, order: ByQuota, noun: str) -> Iterator[str]:
        for name, size, quota in zip(self.source_names(), order.sizes, order.quotas, strict=True):
            yield (
                f"weights: {name} gives {quota / len(order):.1%} of an epoch, "
                f"{quota:,} {noun}s drawn from its {size:,}."
            )

    def _find(self, finder: Finder, ledger: Ledger) -> dict[str, Found]:
        given = {split: finder(data, split, ledger)[split] for split, data in self.others.items()}
        held_out = {origin.identity for split in ("val", "test") for origin in given.get(split, ())}
        main: dict[str, list[tuple[Origin, int]]] = {"train": []}
        for number, source in enumerate(self.sources):
            for split, origins in finder(source, "train", ledger).items():
                # A folder or glob may take in the held-out files, whatever they are called.
                others = [origin for origin in origins if origin.identity not in held_out]
                if split in given:
                    for origin in others:
                        ledger.close([origin.name], "file" if origin.file else "split", f"{split}=")
                    continue
                if split == "train" and 0 < len(others) < len(origins):
                    origins = others
                    taken = "the files not given as val or test"
                    ledger.note_choice("Training data", taken, "a list of files")
                main.setdefault(split, []).extend((origin, number) for origin in origins)
        found = {}
        for split, numbered in main.items():
            origins, numbers = [one for one, _ in numbered], [number for _, number in numbered]
            found[split] = Found(f"{_name_of(self.sources, origins)} ({split})", origins, numbers)
        for split, origins in given.items():
            name = f"{_name_of([self.others[split]], origins)} ({split})"
            found[split] = Found(name, list(origins), [0] * len(origins))
        return found


def distinct_or_numbered(names: list[str]) -> list[str]:
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"source {number}" for number in range(1, len(names) + 1)]


def _checked_weights(weights: Any, data: Any) -> np.ndarray:
    if not isinstance(weights, Iterable) or isinstance(weights, str | Mapping):
        raise DataError(f"weights must list a number for each source, not {weights!r}.")
    checked = np.array([checks.number("weights", weight) for weight in weights])
    if not isinstance(data, list | tuple) or len(data) != len(checked):
        count = len(data) if isinstance(data, list | tuple) else 1
        raise DataError(
            f"data must list as many sources as there are weights, but it has {count:,} for "
            f"{len(checked):,}."
        )
    if not checked.any():
        raise DataError("weights must not all be 0.")
    return checked


def _name_of(sources: list[Any], origins: Sequence[Origin] = ()) -> str:
    """Of listed shards that differ only in their numbers, the first stands for all."""
    given = (
        one for some in sources for one in (some if isinstance(some, list | tuple) else [some])
    )
    paths = (File.at(one).identity for one in given if is_address(one))
    firsts = (next(shards) for _, shards in groupby(paths, _without_shard_number))
    return ", ".join([*firsts, *(origin.identity for origin in origins if not origin.file)])


def _without_shard_number(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return folder, re.sub(r"\d+", "", name)


def _described(origin: Origin) -> list[Any]:
    path = origin.file and origin.file.path
    return [origin.name, origin.identity, origin.stamp, path, origin.partition]


def _absent(name: str, identity: str, stamp: Any, path: str | None, partition: Any) -> Origin:
    """An origin as a stored listing recalls it. Only its cache can be read."""

    def chunks(_: Any) -> Any:
        raise MissingFileError(f"{name} is not there.")

    return Origin(name, identity, stamp, chunks, File(path) if path else None, partition=partition)
