"""The cache's folder, which has a slot for each source and its settings.

    <root>/<kind>-<hash of source and settings>/<hash of stamp>/manifest.json, and the data

The stamp stands for the source's present state. A new stamp makes a new entry, which may reuse
the old one, and replaces it as soon as no job reads that.

A remote cache has the same layout, and a local folder mirrors what is used of it. There, a token
follows the hash of the stamp, so that builds on several machines never share a folder.
"""

import errno
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import platformdirs
from filelock import Timeout

from datamodules.cache import entries, locks, sharing, transfer
from datamodules.cache.blobs import PACKS
from datamodules.cache.builder import LOG
from datamodules.cache.checksums import CHECKSUMS, MANIFEST, DamagedCacheError
from datamodules.cache.drafts import FREE_SPACE, INBOX_SUFFIX, Draft, help_to_build
from datamodules.cache.entries import Entry
from datamodules.cache.executors import ExecutorError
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
from datamodules.common.urls import without_credentials
from datamodules.errors import DataError

# Backup programs and our own readers pass over a folder with this file: https://bford.info/cachedir
TAG = "CACHEDIR.TAG"
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# This is a cache of datamodules.\n"
_SOURCE = "source.json"
_MIRROR = "remote-{}"
_DRAFT_SUFFIX = ".draft"
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0
_SLOT_NAME = re.compile(r"[^/\\]+-[0-9a-f]{20}")
_ENTRY_NAME = re.compile(r"([0-9a-f]{20})(-[0-9a-f]+)?")

Build = Callable[[Draft], Mapping[str, Any]]


class Content(Protocol):
    """Knows data by its bytes, for when it was moved, copied or touched, and has a new stamp."""

    def outline(self) -> Any:
        """A JSON value that is quick to find, and is the same for the same data in any place."""

    def record(self, earlier: list[Any]) -> Any:
        """A JSON value for a new manifest's "content", given those of the entries it replaces."""

    def is_in(self, entry: Entry) -> bool:
        """Whether an entry with the same settings and outline holds exactly this data."""


@dataclass(frozen=True)
class _Recipe:
    """The arguments of `Cache.entry`. `name` is the hash of the stamp."""

    kind: str
    source: str
    settings: Mapping[str, Any]
    name: str
    build: Build
    bulk: Sequence[str]
    content: Content | None
    is_mirrored: bool

    def slot_name(self, *owner: int) -> str:
        return f"{self.kind}-{digest([self.source, dict(self.settings), *owner])}"

    @cached_property
    def outline(self) -> str | None:
        return self.content and digest([dict(self.settings), self.content.outline()])

    def header(self, slot: Path) -> dict[str, Any]:
        """For the manifest."""
        source = os.path.basename(self.source)
        header = {"kind": self.kind, "source": source, "settings": self.settings}
        if self.content:
            manifests = (entries.read_manifest(p.read_bytes()) for p in slot.glob(f"*/{MANIFEST}"))
            earlier = [one["content"] for one in manifests if one and one.get("content")]
            header |= {"outline": self.outline, "content": self.content.record(earlier)}
        return header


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
        self.remote: RemoteFolder | None = None
        if "://" in chosen:
            self.remote = RemoteFolder(chosen, storage_options or {})
            chosen = os.path.join(local, _MIRROR.format(digest([str(self.remote), _user()])))
        self.root = Path(chosen).expanduser().absolute()
        self.disk = LocalDisk(self.root, local_size)
        self.notes: list[str] = []
        self.listings = Listings()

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
        recipe = _Recipe(kind, source, settings, name, build, [*bulk, PACKS], content, is_mirrored)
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
            return [f"{slot}/{n}" for n in (place / slot).names() if _ENTRY_NAME.fullmatch(n)]

        def read(address: str) -> dict[str, Any] | None:
            with suppress(MissingObjectError, RefusedError):
                return entries.read_manifest((place / address).read(MANIFEST))
            return None

        # In a local cache, whatever cannot be read is another user's, or is being deleted.
        with suppress(*(() if self.remote else (RemoteCacheError,))):
            slots = [slot for slot in place.names() if slot.rpartition("-")[0] == kind]
            addresses = [address for some in concurrently(addresses_in, slots) for address in some]
            found = zip(addresses, concurrently(read, addresses), strict=True)
            return {address: manifest for address, manifest in found if manifest}
        return {}

    def reopen(self, address: str, source: str = "") -> Entry | None:
        """The entry at an address, if it is still there and whole."""
        slot, _, folder = address.partition("/")
        if not (_SLOT_NAME.fullmatch(slot) and _ENTRY_NAME.fullmatch(folder)):
            return None
        if self.remote is None:
            return Entry.open(self.root / address, source)
        self._create()
        if source:
            _label(self.root / slot, source)
        try:
            entry = transfer.fetch(self.remote / address, self.root / address, source)
        except DamagedCacheError as error:
            self.note(f"{error} It is not used.")
            return None
        return entry and entry.fetching_to(self.disk)

    def slots(self) -> dict[Path, str | None]:
        """The folder of each cached source, of any format, with the source if that is known."""
        folders = sorted(path for path in self.root.glob("*") if _SLOT_NAME.fullmatch(path.name))
        return {slot: _source_of(slot) for slot in folders if _is_slot(slot)}

    def remote_slots(self) -> dict[str, str]:
        """The name of each slot in the remote cache, with its source."""
        names = list(filter(_SLOT_NAME.fullmatch, self._place.names()))
        sources = concurrently(_remote_source, (self._place / name for name in names))
        return {name: source for name, source in zip(names, sources, strict=True) if source}

    def mirrors(self) -> list["Cache"]:
        """The local copies of remote caches that lie in this one."""
        return [Cache(folder) for folder in sorted(self.root.glob(_MIRROR.format("*")))]

    def remove(self, slot: Path) -> bool:
        """Deletes a slot, but for what is being built or read. Returns whether all of it went."""
        try:
            with locks.locked(slot, wait=False):
                if not _remove_folders(slot):
                    return False
                for name in (_SOURCE, TAG):
                    (slot / name).unlink(missing_ok=True)
                with suppress(OSError):  # On Windows, the lock file goes when it is released.
                    (slot / locks.LOCK).unlink()
        except Timeout:
            return False
        with suppress(OSError):  # A job may have begun to fill it again.
            slot.rmdir()
        return True

    @property
    def _place(self) -> RemoteFolder:
        """Where the entries lie, in a form that is read alike whether it is local or not."""
        return self.remote or RemoteFolder(str(self.root))

    def _find(self, recipe: _Recipe) -> Entry | None:
        """Users who share a cache read each other's entries, but write only to their own slots."""
        slots = [recipe.slot_name(), recipe.slot_name(_user())]
        if self.remote:
            builds = _builds_of(recipe.name, (self.remote / slots[0]).names())
            found = (self.reopen(f"{slots[0]}/{build}", recipe.source) for build in builds)
        else:
            found = (_open(self.root / slot, recipe.name, recipe.source) for slot in slots)
        if entry := next(filter(None, found), None):
            _tidy(entry)
        return entry

    def _find_moved(self, recipe: _Recipe) -> Entry | None:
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
            source = _remote_source(self._place / address.partition("/")[0]) or recipe.source
            entry = self.reopen(address, source)
            if entry and recipe.content.is_in(entry):
                self._add(replace(pointer, build=partial(_point_to, address, source)))
                return entry
        return None

    def _add(self, recipe: _Recipe) -> Entry:
        slot = self.root / recipe.slot_name()
        if self.remote:
            return self._add_remote(self.remote / slot.name, slot, recipe).fetching_to(self.disk)
        if (
            not os.access(self.root, os.W_OK)
            and self.slots()
            and (spare := Cache()).root != self.root
        ):
            self._note_read_only(spare.root)
            return spare._find(recipe) or spare._add(recipe)
        self._create()
        if not _claim(slot):
            slot = self.root / recipe.slot_name(_user())
        find = partial(_open, slot, recipe.name, recipe.source)
        with _turn_to_build(slot, recipe, find) as built:
            return built or find() or _build(slot / recipe.name, recipe)

    def _add_remote(self, remote: RemoteFolder, slot: Path, recipe: _Recipe) -> Entry:
        name = recipe.name
        self._create()
        with _turn_to_build(slot, recipe):
            _label(slot, recipe.source)
            # Another rank may have built it meanwhile, or an upload may have been cut off.
            for build in _builds_of(name, os.listdir(slot)):
                if (entry := Entry.open(slot / build, recipe.source, remote / build)) and (
                    transfer.is_uploaded(entry)
                ):
                    return entry
            is_writable = self._announce(remote, slot)
            entry, sender = _open(slot, name, recipe.source), None
            if entry is None or (is_writable and not entry.is_intact()):
                # The time comes first, so that a build that replaces a damaged one is preferred.
                build = f"{name}-{time.time_ns():016x}{uuid.uuid4().hex[:8]}"
                if is_writable and self.disk.given_limit is not None:
                    sender = PackSender(remote / build, self.disk.given_limit)
                entry = _build(slot / build, recipe, sender)
            if not is_writable:
                return entry
            transfer.upload(entry, remote / entry.folder.name, sender.sent if sender else ())
            return replace(entry, remote=remote / entry.folder.name)

    def _announce(self, remote: RemoteFolder, slot: Path) -> bool:
        """Returns whether the remote cache may be written to. A wrong bucket fails here, early."""
        try:
            concurrently(lambda name: remote.upload(name, slot / name), (_SOURCE, TAG))
        except RefusedError:
            self._note_read_only(self.root)
            return False
        return True

    def _note_read_only(self, spare: Path) -> None:
        self.note(f"The cache {self} is read-only, so what it lacks is kept in {spare}.")

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def _create(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        # A folder that also holds the user's files must stay in their backups and data sets.
        if all(_SLOT_NAME.fullmatch(path.name) for path in self.root.iterdir()):
            with suppress(PermissionError):
                (self.root / TAG).write_text(_TAG_TEXT, encoding="ascii")


def _point_to(address: str, source: str, draft: Draft) -> dict[str, Any]:
    return {"address": address, "source": source}


def _user_cache() -> str:
    return platformdirs.user_cache_dir("datamodules")


def _user() -> int:
    return os.geteuid() if hasattr(os, "geteuid") else 0  # Windows gives every file the owner 0.


def _claim(slot: Path) -> bool:
    """Creates the slot if need be, and returns whether it is this user's."""
    with suppress(FileExistsError):
        slot.mkdir()
    try:
        return slot.stat().st_uid == _user()
    except FileNotFoundError:  # It was cleared just now.
        return True


def _is_slot(folder: Path) -> bool:
    entry = "[0-9a-f]" * 20 + "*"
    signs = (_SOURCE, locks.LOCK, f"{entry}/{MANIFEST}", entry + _DRAFT_SUFFIX)
    with suppress(OSError):
        return any(any(folder.glob(sign)) for sign in signs)
    return False


def _source_of(slot: Path) -> str | None:
    for path in (slot / _SOURCE, *slot.glob(f"*/{MANIFEST}")):  # Format 1 has only the manifest.
        with suppress(OSError, ValueError, KeyError, TypeError):
            return str(json.loads(path.read_bytes())["source"])
    return None


def _remote_source(slot: RemoteFolder) -> str | None:
    with suppress(MissingObjectError, RefusedError, ValueError, KeyError, TypeError):
        return str(json.loads(slot.read(_SOURCE))["source"])
    return None


def _entry_folders(slot: Path) -> list[Path]:
    return [path for path in slot.glob("*") if _ENTRY_NAME.fullmatch(path.name)]


def _builds_of(name: str, folders: Iterable[str]) -> list[str]:
    """The folders that are for the stamp with this hash, newest first."""
    matches = filter(None, map(_ENTRY_NAME.fullmatch, folders))
    return sorted((match[0] for match in matches if match[1] == name), reverse=True)


def _open(slot: Path, name: str, source: str) -> Entry | None:
    builds = _builds_of(name, (folder.name for folder in _entry_folders(slot)))
    return next(filter(None, (Entry.open(slot / build, source) for build in builds)), None)


def _label(slot: Path, source: str) -> None:
    slot.mkdir(exist_ok=True)
    for name, text in ((TAG, _TAG_TEXT), (_SOURCE, json.dumps({"source": source}))):
        if not (slot / name).exists() or (slot / name).read_bytes() != text.encode():
            (slot / name).write_text(text, encoding="ascii", newline="")


@contextmanager
def _turn_to_build(
    slot: Path, recipe: _Recipe, find_built: Callable[[], Entry | None] = lambda: None
) -> Iterator[Entry | None]:
    """Holds the slot's lock, and until it is free helps whoever is building the same entry.

    If `find_built` gives an entry meanwhile, that is yielded instead, without the lock.
    """
    helped: set[Path] = set()
    pause, built = _SHORTEST_PAUSE_SECONDS, None
    with ExitStack() as stack:
        while built is None:
            with suppress(Timeout):
                stack.enter_context(locks.locked(slot, wait=False))
                break
            inboxes = set(slot.glob(f"{recipe.name}*{INBOX_SUFFIX}"))
            for inbox in filter(sharing.takes_help, inboxes - helped):
                helped.add(inbox)
                help_to_build(inbox, _previous_entry(slot, recipe), recipe.build)
                pause = _SHORTEST_PAUSE_SECONDS
            time.sleep(pause)
            pause, built = min(1.1 * pause, _LONGEST_PAUSE_SECONDS), find_built()
        yield built


def _previous_entry(slot: Path, recipe: _Recipe) -> Entry | None:
    newest_first: list[Path] = []
    with suppress(FileNotFoundError):  # A helper may look just as the leader removes one.
        newest_first = sorted(_entry_folders(slot), key=os.path.getmtime, reverse=True)
    previous = next(filter(None, (Entry.open(path, recipe.source) for path in newest_first)), None)
    if previous and recipe.is_mirrored and not previous.is_intact():
        return None
    return previous


def _build(folder: Path, recipe: _Recipe, sender: PackSender | None = None) -> Entry:
    slot, draft = folder.parent, folder.with_suffix(_DRAFT_SUFFIX)
    _label(slot, recipe.source)
    locks.remove(folder)  # If it is there, it is damaged.
    for log in slot.glob(f"*{_DRAFT_SUFFIX}/{LOG}"):
        if not draft.exists():  # The source has changed since that build was killed.
            log.parent.rename(draft)
    try:
        details, pack_checksums = _fill(draft, recipe, sender)
        header = {**recipe.header(slot), "details": dict(details)}
        manifest, checksums = entries.publish(
            draft, folder, header, recipe.bulk, pack_checksums, sender.sent if sender else {}
        )
    except BaseException as error:
        was_stopped = isinstance(error, KeyboardInterrupt | SystemExit | ExecutorError)
        if not (was_stopped and (draft / LOG).exists()):
            shutil.rmtree(draft, ignore_errors=True)
        raise
    _remove_folders(slot, keep=[folder])
    return Entry(folder, manifest, checksums, recipe.source)


def _fill(
    folder: Path, recipe: _Recipe, sender: PackSender | None
) -> tuple[Mapping[str, Any], Mapping[str, np.ndarray]]:
    """Runs `build` in a draft. Our lease on the previous entry ends when this returns."""
    build, previous = recipe.build, _previous_entry(folder.parent, recipe)
    _remove_folders(folder.parent, keep=[folder, previous.folder if previous else None])
    draft = Draft(folder, previous, sender)
    try:
        return build(draft), draft.builder.pack_checksums
    except DamagedCacheError:
        if previous is None or (previous.folder / MANIFEST).exists():
            raise  # The damage is in another entry, which this one is worked out from.
    draft = Draft(folder, None, sender)
    return build(draft), draft.builder.pack_checksums


def _tidy(entry: Entry) -> None:
    """Deletes the entries that this one replaced while other jobs were still reading them."""
    slot = entry.folder.parent
    with suppress(OSError):  # The slot may be busy, read-only or another user's.
        published = entry.folder.stat().st_mtime
        older = [path for path in _entry_folders(slot) if path.stat().st_mtime < published]
        if older and slot.stat().st_uid == _user():
            with locks.locked(slot, wait=False):
                for folder in older:
                    locks.remove_unless_leased(folder / CHECKSUMS)


def _remove_folders(slot: Path, keep: Sequence[Path | None] = ()) -> bool:
    """Returns whether all of them went, which those that a job reads do not."""
    folders = [path for path in slot.iterdir() if path.is_dir() and path not in keep]
    removed = [locks.remove_unless_leased(folder / CHECKSUMS) for folder in folders]
    return all(removed)
