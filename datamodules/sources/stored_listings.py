"""Stores what was found in a source, so that its cache can be used without it.

A listing is recalled only when the main path is missing, and only for the paths that it was made
from. While that path exists, the source is listed each time, so a change is always seen.
"""

import os
import re
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from datamodules.cache import Cache, DamagedCacheError, Draft, Entry, address_of, digest
from datamodules.cache.listings import Form, Listings
from datamodules.common.plain_text import some
from datamodules.common.urls import without_credentials
from datamodules.errors import DataError, MissingFileError
from datamodules.sources import stored_values
from datamodules.sources.contents import hash_of
from datamodules.sources.files import File
from datamodules.sources.finding import is_address, matches_something
from datamodules.sources.ledger import Ledger
from datamodules.sources.stored_values import NotStorable

T = TypeVar("T")

# Raise it when a stored listing would no longer be understood.
VERSION = 3
_KIND, _VALUES, _ARRAYS = "listing", "values.json", "arrays.bin"
_MOST_PATHS = 10_000  # A longer list of strings is data.
_LARGEST_SIDE_FILE = 256 << 20

# An entry's details. By argument, "given" has each path as it was spelt, "places" the absolute
# path of each that existed, and "hashes" the content of the side files, such as a table of labels.
# "state" is a hash of what was found, and "after" the address of the listing that it replaced.
Record = dict[str, Any]


class _Packed(NamedTuple):
    compressed: list[bytes]
    stamps: list[str]


class StoredListings(Listings):
    """The listings of one DataModule.

    Args:
        owner: The name of its kind of data.
        arguments: Those that may name files, with the main one first.
        is_chosen: The user named the cache, so a relative path need not lead where it did.
    """

    def __init__(
        self, cache: Cache, owner: str, arguments: Mapping[str, Any], is_chosen: bool
    ) -> None:
        self._cache, self._owner, self._is_chosen = cache, owner, is_chosen
        self._given = _paths_in(arguments)
        self._unstored: dict[str, _Packed] = {}
        self._entries = Form(Entry, lambda entry: [address_of(entry.folder)], self._reopen)
        self.are_stored = bool(self._given)

    @property
    def are_recalled(self) -> bool:  # type: ignore[override]
        return self.are_stored and not _exists(self._main) and bool(self._matching)

    def get(self, step: str, options: Any, look: Callable[[], T], forms: Sequence[Form] = ()) -> T:
        key, forms = digest([step, options]), [*forms, self._entries]
        if self.are_recalled:
            return self._recall(key, forms)
        found = look()
        try:
            if self.are_stored:
                # It waits in memory for as long as the data is being prepared.
                text, arrays = stored_values.pack(found, forms)
                stamps = [xxhash.xxh3_128_hexdigest(text), xxhash.xxh3_128_hexdigest(arrays)]
                compressed = [zlib.compress(text, 1), zlib.compress(arrays, 1)]
                self._unstored[key] = _Packed(compressed, stamps)
        except NotStorable as reason:
            if self._cache.remote:
                self._cache.note(f"This cache cannot be used without its source, since {reason}.")
        return found

    def store(self) -> None:
        unstored, self._unstored = self._unstored, {}
        if not unstored or not _exists(self._main):  # A Hub name, say, which may change unseen.
            return
        vars(self).pop("_records", None)  # Listings may have been stored since they were read.
        places = {name: _absolute(path) for name, path in self._given.items() if _exists(path)}
        for key, packed in unstored.items():
            try:
                self._store(key, packed, places)
            except (DataError, OSError):
                if self._cache.remote:  # A local cache that has all else still serves this run.
                    raise

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except MissingFileError as error:
            if self.are_recalled:
                raise self._lacking(
                    "lacks what these arguments need. Check that those which shape it, such as "
                    f"image_size or the tokenizer, are as when it was prepared. {str(error)[:-1]}"
                ) from None
            if not (self._is_chosen and self.are_stored) or _exists(self._main):
                raise
            raise MissingFileError(f"{error} The cache {self._cache} {self._holds()}.") from None

    def _holds(self) -> str:
        """What the cache has, for a user whose paths match none of it."""
        for record in self._records.values():
            given, place = record["given"], _main_of(record["places"])
            is_spelt_alike = os.path.normpath(_main_of(given)) == os.path.normpath(self._main)
            if is_spelt_alike and _exists(place):
                return f"was prepared from {place}, which is still there, so give that path"
            if is_spelt_alike or place == _absolute(self._main):
                paths = ", ".join(f"{name}={path!r}" for name, path in given.items())
                return f"can stand in for it only with the paths that it was prepared with: {paths}"
        if held := sorted({_main_of(record["places"]) for record in self._records.values()}):
            return f"was prepared from {some(held)}"
        if self._cache.manifests(_KIND):
            return "was prepared by another DataModule, or by another version of datamodules"
        return "holds no prepared data"

    @property
    def _main(self) -> str:
        return _main_of(self._given)

    def _store(self, key: str, packed: _Packed, places: dict[str, str]) -> None:
        others = {name: File(place) for name, place in list(places.items())[1:]}
        side_files = {name: file for name, file in others.items() if file.is_file()}
        state = digest([packed.stamps, places, [file.stamp() for file in side_files.values()]])
        version = {"state": state, "after": self._replaced(key, places, state)}

        def build(draft: Draft) -> Record:
            for name, content in zip((_VALUES, _ARRAYS), packed.compressed, strict=True):
                (draft.folder / name).write_bytes(zlib.decompress(content))
            small = {n: file for n, file in side_files.items() if file.size() <= _LARGEST_SIDE_FILE}
            hashes = {name: hash_of(file) for name, file in small.items()}
            paths = {"given": self._given, "places": places}
            return {**paths, **version, "hashes": hashes, "time": time.time()}

        settings = {"version": VERSION, "of": self._owner, "key": key, "given": digest(self._given)}
        self._cache.entry(_KIND, _main_of(places), settings, version, build)

    def _replaced(self, key: str, places: dict[str, str], state: str) -> str | None:
        """The address of the last listing of this source in another state.

        A remote cache keeps every listing. When a source goes back to an earlier state, this makes
        it a new listing, and so the one that machines without the source will take.
        """
        for address, record in self._records.items() if self._cache.remote else ():
            if record["key"] == key and record["places"] == places:
                return record["after"] if record["state"] == state else address
        return None

    @cached_property
    def _records(self) -> dict[str, Record]:
        """Those of this kind of data, by their address in the cache, newest first."""
        records = {
            address: manifest["details"] | {"key": settings["key"]}
            for address, manifest in self._cache.manifests(_KIND).items()
            if (settings := manifest["settings"])["version"] == VERSION
            and settings["of"] == self._owner
        }
        return dict(sorted(records.items(), key=lambda pair: -pair[1]["time"]))

    @cached_property
    def _matching(self) -> dict[str, Record]:
        """The records that stand in for the source."""
        for is_same in (self._has_same_places, self._is_spelt_alike):
            matching = {
                address: record
                for address, record in self._records.items()
                if record["given"].keys() == self._given.keys() and is_same(record)
            }
            sources = sorted({_main_of(record["places"]) for record in matching.values()})
            if len(sources) > 1:
                raise DataError(
                    f"{self._main} is not there, and the cache {self._cache} has data of that name "
                    f"from {some(sources)}. Give the full path of the one that you mean."
                )
            if matching:  # The same source may have been prepared later, under another spelling.
                known = [_resolved_paths(record) for record in matching.values()]
                records = self._records.items()
                return {at: record for at, record in records if _resolved_paths(record) in known}
        return {}

    def _has_same_places(self, record: Record) -> bool:
        return all(
            _absolute(path) == record["places"][name]
            if name in record["places"]
            else path == record["given"][name]
            for name, path in self._given.items()
        )

    def _is_spelt_alike(self, record: Record) -> bool:
        """If the source is still where it was, the working folder is wrong, not the machine."""
        spelt = {name: os.path.normpath(path) for name, path in record["given"].items()}
        is_alike = spelt == {name: os.path.normpath(path) for name, path in self._given.items()}
        return self._is_chosen and is_alike and not _exists(_main_of(record["places"]))

    def _recall(self, key: str, forms: Sequence[Form]) -> Any:
        own = ((address, one) for address, one in self._matching.items() if one["key"] == key)
        address, record = next(own, (None, {}))
        if address is None:
            raise self._lacking("was not prepared with these arguments")
        self._refuse_changed_side_files(record)
        entry = self._reopen(address)
        text, arrays = (entry.mapped(name, np.uint8).array for name in (_VALUES, _ARRAYS))
        try:
            found = stored_values.unpack(text.tobytes(), arrays, forms)
        except NotStorable as reason:
            raise self._lacking(f"is from another version of datamodules ({reason})") from None
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(record["time"]))
        if not any(note.startswith(f"{self._main} was not found") for note in self._cache.notes):
            self._cache.note(
                f"{self._main} was not found, so its data comes from the cache {self._cache}, "
                f"which was prepared from {_main_of(record['places'])} on {when}."
            )
        return found

    def _refuse_changed_side_files(self, record: Record) -> None:
        for name, path in self._given.items():
            file, known = File.at(path), record["hashes"].get(name)
            if _exists(path) and not (known and file.is_file() and hash_of(file) == known):
                raise self._lacking(f"may not hold what {path} holds now")

    def _reopen(self, address: str) -> Entry:
        entry = self._cache.reopen(address)
        if entry is None:
            raise self._lacking(f"has lost {address}")
        return entry

    def _lacking(self, fault: str) -> DataError:
        damage = [note for note in self._cache.notes if " is damaged: " in note]
        cause = damage[0] if damage else f"The cache {self._cache} {fault}."
        kind = DamagedCacheError if damage else DataError
        return kind(f"{self._main} is not there. {cause} Prepare it again where the data is.")


def listed(
    cache: Cache,
    step: str,
    options: Any,
    ledger: Ledger,
    look: Callable[[Ledger], T],
    forms: Sequence[Form] = (),
) -> T:
    """As `Listings.get`, for a look that also tells a ledger what it guessed or passed over."""

    def accounted() -> tuple[T, dict[str, Any]]:
        own = Ledger(ledger.ignore)
        return look(own), own.state()

    found, state = cache.listings.get(step, [options, sorted(ledger.ignore)], accounted, forms)
    ledger.merge(state)
    return found


def _paths_in(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Each path by its argument. It is empty if one is data in memory, or holds credentials."""
    paths: dict[str, str] = {}
    for name, value in arguments.items():
        if not isinstance(value, int | None):  # Such as `labels=False`.
            paths |= (own := _paths_of(name, value))
            if not own:
                return {}
    return paths


def _paths_of(name: str, value: Any) -> dict[str, str]:
    if is_address(value):
        path = os.fsdecode(value)
        return {} if _is_prose(path) or path != without_credentials(path) else {name: path}
    if not isinstance(value, Mapping | list | tuple) or len(value) > _MOST_PATHS:
        return {}
    if isinstance(value, Mapping):
        return _paths_in({f"{name}[{key!r}]": item for key, item in value.items()})
    if any(isinstance(item, Mapping | int | None) for item in value):  # Chats, say, or labels.
        return {}
    return _paths_in({f"{name}[{number}]": item for number, item in enumerate(value)})


def _is_prose(text: str) -> bool:
    return not text or "\n" in text or bool(re.search(r"\s.*://", text))


def _resolved_paths(record: Record) -> dict[str, str]:
    return record["given"] | record["places"]


def _main_of(paths: Mapping[str, str]) -> str:
    return next(iter(paths.values()))


def _absolute(path: str) -> str:
    return path.rstrip("/") if "://" in path else os.path.abspath(os.path.expanduser(path))


def _exists(path: str) -> bool:
    """Also as "a.npz:x" names an array in a file, and as Megatron's files go by their prefix."""
    with suppress(OSError):  # A string may be too long for a path.
        file, is_member, _ = path.partition(".npz:")
        spellings = [path, f"{file}.npz" if is_member else f"{path}.bin"]
        return "\0" not in path and any(map(matches_something, spellings))
    return False
