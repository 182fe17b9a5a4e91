"""Stores what was found in a source, and decides when that may stand in for the source.

While the main path exists, the source is listed each time, so a change is always seen. A listing
is recalled only if that path is missing, the user allows it, and it was made from the same paths.
A path that the user may not read is not missing.
"""

import json
import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import xxhash

from datamodules.cache import Cache, DamagedCacheError, Draft, digest
from datamodules.cache.listings import Listed, Listings
from datamodules.common.access import without_credentials
from datamodules.common.plain_text import some
from datamodules.errors import DataError, MissingFileError, RefusedError
from datamodules.sources.contents import hash_of
from datamodules.sources.files import File
from datamodules.sources.finding import is_address, matches_something

if TYPE_CHECKING:
    import pyarrow as pa

# Raise it when a stored listing would no longer be understood.
VERSION = 4
_KIND, _DETAILS, _TABLE = "listing", "details.json", "{}.arrow"
_MOST_PATHS = 10_000  # A longer list of strings is data.
_LARGEST_SIDE_FILE = 256 << 20
_ROWS_AT_ONCE = 1 << 16

# An entry's details. By argument, "given" has each path as it was spelt, "places" the absolute
# path of each that existed, and "hashes" the content of the side files, such as a table of labels.
# "state" is a hash of what was found, and "after" the address of the listing that it replaced.
Record = dict[str, Any]


class StoredListings(Listings):
    """The listings of one DataModule.

    Args:
        owner: The name of its kind of data.
        arguments: Those that may name files, with the main one first.
        is_chosen: The user named the cache, so a relative path need not lead where it did.
        require_source: A missing source is an error, unless the cache is at a URL.
    """

    def __init__(
        self,
        cache: Cache,
        owner: str,
        arguments: Mapping[str, Any],
        is_chosen: bool,
        require_source: bool = True,
    ) -> None:
        self._cache, self._owner, self._is_chosen = cache, owner, is_chosen
        self._may_recall = cache.remote is not None or not require_source
        self._given = _paths_in(arguments)
        self._unstored: dict[str, tuple[bytes, Mapping[str, pa.Table]]] = {}
        self.are_stored = bool(self._given)
        self.needs_copies = self.are_stored and cache.remote is not None

    @property
    def are_recalled(self) -> bool:  # type: ignore[override]
        if not (self._may_recall and self._is_missing()):
            return False
        sources = sorted({_main_of(record["places"]) for record in self._matching.values()})
        if len(sources) > 1:
            raise DataError(
                f"{self._main} is not there, and the cache {self._cache} has data of that name "
                f"from {some(sources)}. Give the full path of the one that you mean."
            )
        return bool(sources)

    def listed(self, step: str, options: Any, look: Callable[[], Listed]) -> Listed:
        key = digest([step, options])
        self._refuse_unreadable()
        if self.are_recalled:
            return self._recall(key)
        found = look()
        details = json.dumps(found.details)
        self._unstored[key] = details.encode(), dict(found.tables)
        return Listed(json.loads(details), found.tables)

    def store(self) -> None:
        unstored, self._unstored = self._unstored, {}
        # Data in memory has no path, and a Hub name none that exists. Both may change unseen.
        if not (unstored and self.are_stored) or self._is_missing():
            return
        vars(self).pop("_records", None)  # Listings may have been stored since they were read.
        places = {name: _absolute(path) for name, path in self._given.items() if _exists(path)}
        for key, (details, tables) in unstored.items():
            try:
                self._store(key, details, tables, places)
            except (DataError, OSError):
                if self._cache.remote:  # A local cache that has all else still serves this run.
                    raise

    @contextmanager
    def explaining(self) -> Iterator[None]:
        self._refuse_unreadable()
        try:
            yield
        except MissingFileError as error:
            if self.are_recalled:
                raise self._lacking(
                    "lacks what these arguments need. Check that those which shape it, such as "
                    f"image_size or the tokenizer, are as when it was prepared. {str(error)[:-1]}"
                ) from None
            if self._is_missing() and (holds := self._holds()):
                raise MissingFileError(f"{error} The cache {self._cache} {holds}.") from None
            raise

    @property
    def _main(self) -> str:
        return _main_of(self._given)

    def _is_missing(self) -> bool:
        return self.are_stored and not _exists(self._main)

    def _refuse_unreadable(self) -> None:
        for path in self._given.values():
            File.at(path).refuse_unreadable()

    def _holds(self) -> str | None:
        """What the cache has, for a user whose source is missing."""
        if not self._may_recall:
            offer = "has a copy of what was there. To use that, pass require_source=False"
            return offer if self._matching else None
        if held := {" with ".join(_resolved_paths(one).values()) for one in self._records.values()}:
            return f"was prepared from {some(sorted(held))}, and serves only those paths"
        return "holds no prepared data of this DataModule and version"

    def _store(
        self, key: str, details: bytes, tables: Mapping[str, "pa.Table"], places: dict[str, str]
    ) -> None:
        others = {name: File(place) for name, place in list(places.items())[1:]}
        side_files = {name: file for name, file in others.items() if file.is_file()}
        hashes = [xxhash.xxh3_128_hexdigest(details), *map(_hash_table, tables.values())]
        stamps = [file.stamp() for file in side_files.values()]
        state = digest([hashes, list(tables), places, stamps])
        version = {"state": state, "after": self._replaced(key, places, state)}

        def build(draft: Draft) -> Record:
            (draft.folder / _DETAILS).write_bytes(details)
            for number, table in enumerate(tables.values()):
                with (draft.folder / _TABLE.format(number)).open("wb") as stream:
                    _write_table(table, stream)
            small = {n: file for n, file in side_files.items() if file.size() <= _LARGEST_SIDE_FILE}
            return {
                **version,
                "given": self._given,
                "places": places,
                "hashes": {name: hash_of(file) for name, file in small.items()},
                "tables": list(tables),
                "machine": _machine(),
                "time": time.time(),
            }

        settings = {"version": VERSION, "of": self._owner, "key": key, "given": digest(self._given)}
        self._cache.entry(_KIND, _main_of(places), settings, version, build, [_TABLE.format("*")])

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
        """The records that could stand in for the source."""
        records = {
            address: record
            for address, record in self._records.items()
            if record["given"].keys() == self._given.keys()
        }
        matching = [record for record in records.values() if self._has_same_places(record)]
        if not matching and self._is_chosen:
            matching = [one for address, one in records.items() if self._has_moved(address, one)]
        # The same source may have been prepared later, under another spelling.
        known = list(map(_resolved_paths, matching))
        return {address: one for address, one in records.items() if _resolved_paths(one) in known}

    def _has_same_places(self, record: Record) -> bool:
        return all(
            _absolute(path) == record["places"][name]
            if name in record["places"]
            else path == record["given"][name]
            for name, path in self._given.items()
        )

    def _has_moved(self, address: str, record: Record) -> bool:
        """Whether the record is of the same relative paths, in a project that has since moved.

        If its source is still there, only the working folder is wrong. And in a folder that users
        share, the "data/" of one is not that of another.
        """
        spelt = {name: os.path.normpath(path) for name, path in record["given"].items()}
        if spelt != {name: os.path.normpath(path) for name, path in self._given.items()}:
            return False
        is_own = self._cache.remote is not None or _is_own(self._cache.root / address)
        return is_own and not _is_still_there(record)

    def _recall(self, key: str) -> Listed:
        own = ((address, one) for address, one in self._matching.items() if one["key"] == key)
        address, record = next(own, (None, {}))
        if address is None:
            raise self._lacking("was not prepared with these arguments")
        self._refuse_changed_side_files(record)
        if (entry := self._cache.reopen(address)) is None:
            raise self._lacking(f"has lost {address}")
        details = json.loads(entry.mapped(_DETAILS, np.uint8).array.tobytes())
        tables = {
            name: _read_table(entry.mapped(_TABLE.format(number), np.uint8).array)
            for number, name in enumerate(record["tables"])
        }
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(record["time"]))
        if not any(note.startswith(f"{self._main} was not found") for note in self._cache.notes):
            self._cache.note(
                f"{self._main} was not found, so its data comes from the cache {self._cache}, "
                f"which was prepared from {_main_of(record['places'])} on {when}."
            )
        return Listed(details, tables)

    def _refuse_changed_side_files(self, record: Record) -> None:
        for name, path in self._given.items():
            file, known = File.at(path), record["hashes"].get(name)
            if _exists(path) and not (known and file.is_file() and hash_of(file) == known):
                raise self._lacking(f"may not hold what {path} holds now")

    def _lacking(self, fault: str) -> DataError:
        damage = [note for note in self._cache.notes if " is damaged: " in note]
        cause = damage[0] if damage else f"The cache {self._cache} {fault}."
        kind = DamagedCacheError if damage else DataError
        return kind(f"{self._main} is not there. {cause} Prepare it again where the data is.")


def _write_table(table: "pa.Table", stream: "IO[bytes] | pa.NativeFile") -> None:
    import pyarrow as pa

    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table, max_chunksize=_ROWS_AT_ONCE)


def _hash_table(table: "pa.Table") -> str:
    """In pieces, since a second copy of a large listing would set the peak of memory."""
    import pyarrow as pa

    state = xxhash.xxh3_128()
    _write_table(table, pa.PythonFile(SimpleNamespace(write=state.update, closed=False), "w"))
    return state.hexdigest()


def _read_table(stored: np.ndarray) -> "pa.Table":
    import pyarrow as pa

    table = pa.ipc.open_stream(pa.py_buffer(stored)).read_all()
    table.validate(full=True)  # The cache may be somebody else's, and Arrow trusts its offsets.
    return table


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


def _is_own(folder: Path) -> bool:
    return not hasattr(os, "geteuid") or folder.stat().st_uid == os.geteuid()


def _machine() -> str:
    return digest(platform.node())


def _is_still_there(record: Record) -> bool:
    """On the machine that prepared it, a source that this user may not read counts as there."""
    try:
        return _exists(_main_of(record["places"]))
    except RefusedError:
        return record["machine"] == _machine()


def _exists(path: str) -> bool:
    """Also as "a.npz:x" names an array in a file, and as Megatron's files go by their prefix."""
    File.at(path).refuse_unreadable()
    with suppress(OSError):  # A string may be too long for a path.
        file, is_member, _ = path.partition(".npz:")
        spellings = [path, f"{file}.npz" if is_member else f"{path}.bin"]
        return "\0" not in path and any(map(matches_something, spellings))
    return False
