"""Finds the entry for a source in a local or remote cache, and has it built if there is none."""

import errno
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any

import platformdirs

from datamodules.cache import building, entries, slots
from datamodules.cache.building import Build, Content, EntrySpec
from datamodules.cache.checksums import MANIFEST, digest
from datamodules.cache.drafts import FREE_SPACE, Draft
from datamodules.cache.entries import Entry
from datamodules.cache.listings import Listings
from datamodules.cache.local_disk import SHARDS, LocalDisk
from datamodules.cache.mirror import Mirror
from datamodules.cache.remote import RemoteFolder
from datamodules.cache.units import LOG
from datamodules.common.access import Access, refuse_url_as_path, without_credentials
from datamodules.common.remote import concurrently
from datamodules.errors import DataError

_MIRROR = "remote-{}"


class Cache:
    """The cache at `root`: by default `DATAMODULES_CACHE`, else the user's cache folder.

    Args:
        root: A folder, or an fsspec URL.
        storage_options: For the file system of a URL.
        local_size: The most bytes that the mirror of a URL may take.

    Attributes:
        root: The local folder. For a URL, it is a mirror inside the default cache.
        remote: The folder at the URL, if one was given.
        notes: Sentences for the summary.
        listings: Kinds of data look at their source through it.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        local_size: int | None = None,
    ) -> None:
        if not isinstance(root, str | os.PathLike | None):
            raise DataError(f"cache_dir must be a path or a URL, not {root!r}.")
        chosen = os.fspath(root or os.environ.get("DATAMODULES_CACHE") or _local_default())
        refuse_url_as_path(chosen)
        self.notes: list[str] = []
        self.listings = Listings()
        self.remote: RemoteFolder | None = None
        self._mirror: Mirror | None = None
        self._sources: set[str] = set()  # What is worked out from a private one is private too.
        if "://" in chosen:
            self.remote = RemoteFolder(*Access(storage_options or {}).taking_secrets_of(chosen))
            self._mirror = self._mirror_of(self.remote, local_size)
            self.root = self._mirror.disk.root
        else:
            self.root = Path(chosen).expanduser().absolute()
            if local_size is not None:
                self.note("local_cache_size is not used, since cache_dir is not a URL.")

    def __str__(self) -> str:
        return str(self.remote or self.root)

    def entry(
        self,
        kind: str,
        source: str,
        settings: Mapping[str, Any],
        stamp: Any,
        build: Build,
        bulk: Sequence[str] = (),
        content: Content | None = None,
    ) -> Entry:
        """Open the entry for this state of the source, building it first if need be.

        Args:
            kind: What sort of data it holds.
            source: Where the data came from.
            settings: Every setting that shapes the files.
            stamp: A JSON value that changes with the source.
            build: Writes the files into the draft's folder, and returns the details.
            bulk: Patterns for the names of files that are too large to verify on opening. These
                must be read through `Entry.mapped`, which verifies or fetches what is read.
            content: With it, an entry of the same data under another source or stamp is used.
        """
        source, name = without_credentials(source), entries.folder_name(stamp)
        spec = EntrySpec(kind, source, settings, name, build, [*bulk, LOG], content)
        self._sources.add(source)
        try:
            return self._find(spec) or self._find_moved(spec) or self._add(spec)
        except OSError as error:
            short_write = error.errno is None and "written" in str(error)  # As NumPy reports it.
            if short_write or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise DataError(
                    f"The disk of the cache {self.root} is full. {FREE_SPACE}"
                ) from error
            if not (os.path.isdir(self.root) and os.access(self.root, os.W_OK)):
                raise DataError(
                    f"The cache folder {self.root} cannot be written to ({error.strerror}). "
                    "Set cache_dir or DATAMODULES_CACHE to one that can."
                ) from error
            raise

    def manifests(self, kind: str) -> dict[str, dict[str, Any]]:
        """That of each whole entry of one kind, by the entry's address: "<slot>/<folder>"."""
        root = self.remote or self.root
        names = [slot for slot in slots.names_in(root) if slot.rpartition("-")[0] == kind]
        listed = zip(names, concurrently(slots.names_in, (root / n for n in names)), strict=True)
        is_entry = slots.ENTRY_NAME.fullmatch
        addresses = [f"{slot}/{name}" for slot, own in listed for name in own if is_entry(name)]
        texts = concurrently(lambda address: slots.read(root / address, MANIFEST), addresses)
        found = zip(addresses, map(entries.read_manifest, texts), strict=True)
        return {address: manifest for address, manifest in found if manifest}

    def reopen(self, address: str, source: str = "") -> Entry | None:
        """The entry at an address, if it is still there and whole."""
        slot, _, folder = address.partition("/")
        if not (slots.SLOT_NAME.fullmatch(slot) and slots.ENTRY_NAME.fullmatch(folder)):
            return None
        entry = self._open(address, source)
        if entry is None and (spare := self._spare()):
            return spare.reopen(address, source)
        return entry

    def mirrors(self) -> list["Cache"]:
        """The local copies of remote caches that lie in this one."""
        return [Cache(folder) for folder in sorted(self.root.glob(_MIRROR.format("*")))]

    def _mirror_of(self, remote: RemoteFolder, size: int | None = None) -> Mirror:
        root = Path(_local_default(), _MIRROR.format(digest([str(remote), slots.user()])))
        return Mirror(remote, LocalDisk(root.expanduser().absolute(), size), self.note)

    def _open(self, address: str, source: str) -> Entry | None:
        if self._mirror:
            return self._mirror.open(address, source)
        folder = self.root / address
        entry = Entry.open(folder, source)
        if entry is None and os.path.isdir(folder.parent / SHARDS):  # It was copied from a bucket.
            copy = RemoteFolder(f"file://{self.root}", Access())
            return self._mirror_of(copy).open(address, source)
        return entry

    def _spare(self) -> "Cache | None":
        """The default cache, which takes what a read-only one lacks."""
        if self.remote or os.access(self.root, os.W_OK) or not slots.sources_in(self.root):
            return None
        spare = Cache()
        spare._sources = self._sources
        return None if spare.root == self.root else spare

    def _find(self, spec: EntrySpec) -> Entry | None:
        """Users who share a cache read each other's entries, but write only to their own slots."""
        names = [spec.slot_name(), *([] if self.remote else [spec.slot_name(slots.user())])]
        found = (self._open(f"{slot}/{spec.name}", spec.source) for slot in names)
        if (entry := next(filter(None, found), None)) and not entry.store:
            slots.tidy(entry)
        return entry

    def _find_moved(self, spec: EntrySpec) -> Entry | None:
        """An entry of the same bytes. A pointer to it is stored, so that they are read once."""
        if spec.content is None:
            return None
        pointer = replace(spec, kind=f"moved-{spec.kind}", content=None)
        known = self._find(pointer)
        if known and (entry := self.reopen(**known.details)):
            return entry
        for address, manifest in self.manifests(spec.kind).items():
            if manifest.get("outline") != spec.outline:
                continue
            # It keeps its first source, by which the entries that derive from it are known.
            slot = (self.remote or self.root) / address.partition("/")[0]
            source = slots.source_of(slot) or spec.source
            entry = self.reopen(address, source)
            if entry and spec.content.is_in(entry):
                self._add(replace(pointer, build=partial(_point_to, address, source)))
                return entry
        return None

    def _add(self, spec: EntrySpec) -> Entry:
        if self._mirror:
            return self._mirror.add(spec)
        if spare := self._spare():
            self.note(f"The cache {self} is read-only, so what it lacks is kept in {spare.root}.")
            return spare._find(spec) or spare._add(spec)
        slots.create_root(self.root)
        denied = reduce(or_, (slots.denied_by(source, self.root) for source in self._sources), 0)
        slot = self.root / spec.slot_name()
        if not slots.claim(slot, denied):
            slots.claim(slot := self.root / spec.slot_name(slots.user()), denied)
        open_entry = partial(Entry.open, source=spec.source)
        find = partial(open_entry, slot / spec.name)
        find_previous = partial(slots.newest_entry, slot, open_entry)
        with building.lock_or_help(slot, spec, find_previous, find) as built:
            return built or find() or building.build(slot / spec.name, spec, find_previous)

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)


def _point_to(address: str, source: str, draft: Draft) -> dict[str, Any]:
    return {"address": address, "source": source}


def _local_default() -> str:
    default = os.environ.get("DATAMODULES_CACHE", "")
    return (
        default if default and "://" not in default else platformdirs.user_cache_dir("datamodules")
    )
