"""Finds the entry for a source in a local or remote cache, and has it built if there is none."""

import errno
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs

from datamodules.cache import building, entries, slots, transfer
from datamodules.cache.blobs import PACKS
from datamodules.cache.building import Build, Content, Recipe
from datamodules.cache.checksums import MANIFEST, DamagedCacheError
from datamodules.cache.drafts import FREE_SPACE, Draft
from datamodules.cache.entries import Entry
from datamodules.cache.listings import Listings
from datamodules.cache.local_disk import LocalDisk
from datamodules.cache.remote import (
    MissingObjectError,
    RefusedError,
    RemoteCacheError,
    RemoteFolder,
    concurrently,
)
from datamodules.cache.sending import PackSender
from datamodules.cache.stamps import digest
from datamodules.common.urls import refuse_url_as_path, without_credentials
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
        disk: Keeps the mirror within its size.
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
        default = os.environ.get("DATAMODULES_CACHE", "")
        local = default if default and "://" not in default else _user_cache()
        chosen = os.fspath(root or default or local)
        refuse_url_as_path(chosen)
        self.remote: RemoteFolder | None = None
        if "://" in chosen:
            self.remote = RemoteFolder(chosen, storage_options or {})
            chosen = os.path.join(local, _MIRROR.format(digest([str(self.remote), slots.user()])))
        self.root = Path(chosen).expanduser().absolute()
        self.disk = LocalDisk(self.root, local_size)
        self.notes: list[str] = []
        self.listings = Listings()
        if local_size is not None and self.remote is None:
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
                must be read through `Entry.mapped`, which verifies them block by block.
            content: With it, an entry of the same data under another source or stamp is used.
        """
        source, name = without_credentials(source), entries.folder_name(stamp)
        is_mirrored = self.remote is not None
        recipe = Recipe(kind, source, settings, name, build, [*bulk, PACKS], content, is_mirrored)
        try:
            return self._find(recipe) or self._find_moved(recipe) or self._add(recipe)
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
        place = self._place

        def addresses_in(slot: str) -> list[str]:
            return [f"{slot}/{n}" for n in (place / slot).names() if slots.ENTRY_NAME.fullmatch(n)]

        def read(address: str) -> dict[str, Any] | None:
            with suppress(MissingObjectError, RefusedError):
                return entries.read_manifest((place / address).read(MANIFEST))
            return None

        # In a local cache, whatever cannot be read is another user's, or is being deleted.
        with suppress(*(() if self.remote else (RemoteCacheError,))):
            names = [slot for slot in place.names() if slot.rpartition("-")[0] == kind]
            addresses = [address for some in concurrently(addresses_in, names) for address in some]
            found = zip(addresses, concurrently(read, addresses), strict=True)
            return {address: manifest for address, manifest in found if manifest}
        return {}

    def reopen(self, address: str, source: str = "") -> Entry | None:
        """The entry at an address, if it is still there and whole."""
        slot, _, folder = address.partition("/")
        if not (slots.SLOT_NAME.fullmatch(slot) and slots.ENTRY_NAME.fullmatch(folder)):
            return None
        if self.remote is None:
            return Entry.open(self.root / address, source)
        slots.create_root(self.root)
        if source:
            slots.label(self.root / slot, source)
        try:
            entry = transfer.fetch(self.remote / address, self.root / address, source)
        except DamagedCacheError as error:
            self.note(f"{error} It is not used.")
            return None
        return entry and entry.fetching_to(self.disk)

    def mirrors(self) -> list["Cache"]:
        """The local copies of remote caches that lie in this one."""
        return [Cache(folder) for folder in sorted(self.root.glob(_MIRROR.format("*")))]

    @property
    def _place(self) -> RemoteFolder:
        """Where the entries lie, in a form that is read alike whether it is local or not."""
        return self.remote or RemoteFolder(str(self.root))

    def _find(self, recipe: Recipe) -> Entry | None:
        """Users who share a cache read each other's entries, but write only to their own slots."""
        names = [recipe.slot_name(), recipe.slot_name(slots.user())]
        if self.remote:
            builds = slots.builds_of(recipe.name, (self.remote / names[0]).names())
            found = (self.reopen(f"{names[0]}/{build}", recipe.source) for build in builds)
        else:
            found = (
                slots.open_entry(self.root / slot, recipe.name, recipe.source) for slot in names
            )
        if entry := next(filter(None, found), None):
            slots.tidy(entry)
        return entry

    def _find_moved(self, recipe: Recipe) -> Entry | None:
        """An entry of the same bytes. A pointer to it is stored, so that they are read once."""
        if recipe.content is None:
            return None
        pointer = replace(recipe, kind=f"moved-{recipe.kind}", content=None)
        known = self._find(pointer)
        if known and (entry := self.reopen(**known.details)):
            return entry
        for address, manifest in self.manifests(recipe.kind).items():
            if manifest.get("outline") != recipe.outline:
                continue
            # It keeps its first source, by which the entries that derive from it are known.
            source = slots.remote_source(self._place / address.partition("/")[0]) or recipe.source
            entry = self.reopen(address, source)
            if entry and recipe.content.is_in(entry):
                self._add(replace(pointer, build=partial(_point_to, address, source)))
                return entry
        return None

    def _add(self, recipe: Recipe) -> Entry:
        slot = self.root / recipe.slot_name()
        if self.remote:
            return self._add_remote(self.remote / slot.name, slot, recipe).fetching_to(self.disk)
        if (
            not os.access(self.root, os.W_OK)
            and slots.sources_in(self.root)
            and (spare := Cache()).root != self.root
        ):
            self._note_read_only(spare.root)
            return spare._find(recipe) or spare._add(recipe)
        slots.create_root(self.root)
        if not slots.claim(slot):
            slot = self.root / recipe.slot_name(slots.user())
        find = partial(slots.open_entry, slot, recipe.name, recipe.source)
        with building.turn_to_build(slot, recipe, find) as built:
            return built or find() or building.build(slot / recipe.name, recipe)

    def _add_remote(self, remote: RemoteFolder, slot: Path, recipe: Recipe) -> Entry:
        name = recipe.name
        slots.create_root(self.root)
        with building.turn_to_build(slot, recipe):
            slots.label(slot, recipe.source)
            # Another rank may have built it meanwhile, or an upload may have been cut off.
            for build in slots.builds_of(name, os.listdir(slot)):
                if (entry := Entry.open(slot / build, recipe.source, remote / build)) and (
                    transfer.is_uploaded(entry)
                ):
                    return entry
            is_writable = self._announce(remote, slot)
            entry, sender = slots.open_entry(slot, name, recipe.source), None
            if entry is None or (is_writable and not entry.is_intact()):
                # The time comes first, so that a build that replaces a damaged one is preferred.
                build = f"{name}-{time.time_ns():016x}{uuid.uuid4().hex[:8]}"
                if is_writable and self.disk.given_limit is not None:
                    sender = PackSender(remote / build, self.disk.given_limit)
                entry = building.build(slot / build, recipe, sender)
            if not is_writable:
                return entry
            transfer.upload(entry, remote / entry.folder.name, sender.sent if sender else ())
            return replace(entry, remote=remote / entry.folder.name)

    def _announce(self, remote: RemoteFolder, slot: Path) -> bool:
        """Returns whether the remote cache may be written to. A wrong bucket fails here, early."""
        try:
            concurrently(lambda name: remote.upload(name, slot / name), (slots.SOURCE, slots.TAG))
        except RefusedError:
            self._note_read_only(self.root)
            return False
        return True

    def _note_read_only(self, spare: Path) -> None:
        self.note(f"The cache {self} is read-only, so what it lacks is kept in {spare}.")

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)


def _point_to(address: str, source: str, draft: Draft) -> dict[str, Any]:
    return {"address": address, "source": source}


def _user_cache() -> str:
    return platformdirs.user_cache_dir("datamodules")
