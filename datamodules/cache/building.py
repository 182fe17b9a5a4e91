"""Builds an entry in its slot: waits for the lock, fills a draft, and publishes it."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from filelock import Timeout

from datamodules.cache import entries, locks, sharing, slots
from datamodules.cache.builder import LOG
from datamodules.cache.checksums import MANIFEST, DamagedCacheError, digest
from datamodules.cache.drafts import INBOX_SUFFIX, Draft, help_to_build
from datamodules.cache.entries import Entry
from datamodules.cache.executors import ExecutorError
from datamodules.cache.local_disk import SHARDS
from datamodules.cache.remote import Uploader
from datamodules.errors import UnreachableError

_END_OF_RANGE = re.compile(r"(?<=\d\.\.)\d+(?=\})")
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0

Build = Callable[[Draft], Mapping[str, Any]]
Find = Callable[[], Entry | None]


class Content(Protocol):
    """Knows data by its bytes, for when it was moved, copied or touched, and has a new stamp."""

    def outline(self) -> Any:
        """A JSON value that is quick to find, and is the same for the same data in any place."""

    def record(self, earlier: list[Any]) -> Any:
        """A JSON value for a new manifest's "content", given those of the entries it replaces."""

    def is_in(self, entry: Entry) -> bool:
        """Whether an entry with the same settings and outline holds exactly this data."""


@dataclass(frozen=True)
class Recipe:
    """The arguments of `Cache.entry`. `name` is the hash of the stamp."""

    kind: str
    source: str
    settings: Mapping[str, Any]
    name: str
    build: Build
    bulk: Sequence[str]
    content: Content | None

    def slot_name(self, *owner: int) -> str:
        # A range such as "{000..199}.tar" that grows is the same source in a new state.
        source = _END_OF_RANGE.sub("", self.source)
        return f"{self.kind}-{digest([source, dict(self.settings), *owner])}"

    @cached_property
    def outline(self) -> str | None:
        if self.content is None:
            return None
        return digest([dict(self.settings), self.content.outline()])

    def header(self, slot: Path) -> dict[str, Any]:
        """For the manifest."""
        source = os.path.basename(self.source)
        header = {"kind": self.kind, "source": source, "settings": self.settings}
        if self.content:
            manifests = (entries.read_manifest(p.read_bytes()) for p in slot.glob(f"*/{MANIFEST}"))
            earlier = [one["content"] for one in manifests if one and one.get("content")]
            return {**header, "outline": self.outline, "content": self.content.record(earlier)}
        return header


@contextmanager
def turn_to_build(
    slot: Path, recipe: Recipe, find_previous: Find, find_built: Find = lambda: None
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
                help_to_build(inbox, find_previous(), recipe.build)
                pause = _SHORTEST_PAUSE_SECONDS
            time.sleep(pause)
            pause, built = min(1.1 * pause, _LONGEST_PAUSE_SECONDS), find_built()
        yield built


def build(
    folder: Path, recipe: Recipe, find_previous: Find, uploader: Uploader | None = None
) -> Entry:
    """Builds the entry `folder`, and deletes those that it replaces. The caller holds the lock."""
    slot, draft_folder = folder.parent, folder.with_suffix(slots.DRAFT_SUFFIX)
    slots.label(slot, recipe.source)
    locks.remove(folder)  # If it is there, it is damaged.
    for log in slot.glob(f"*{slots.DRAFT_SUFFIX}/{LOG}"):
        if not draft_folder.exists():  # The source has changed since that build was killed.
            log.parent.rename(draft_folder)
    try:
        entry = _fill_and_publish(draft_folder, folder, recipe, find_previous(), uploader)
    except BaseException as error:
        stops = KeyboardInterrupt | SystemExit | ExecutorError | UnreachableError
        if not (isinstance(error, stops) and (draft_folder / LOG).exists()):
            shutil.rmtree(draft_folder, ignore_errors=True)
        raise
    slots.remove_folders(slot, keep=[folder, slot / SHARDS])
    return replace(entry, source=recipe.source)


def _fill_and_publish(
    draft_folder: Path,
    folder: Path,
    recipe: Recipe,
    previous: Entry | None,
    uploader: Uploader | None,
) -> Entry:
    """Our lease on the previous entry ends when this returns."""
    slot = folder.parent
    kept = [draft_folder, slot / SHARDS, previous.folder if previous else None]
    slots.remove_folders(slot, kept)
    try:
        details = recipe.build(draft := Draft(draft_folder, previous, uploader))
    except DamagedCacheError:
        if previous is None or not previous.was_found_damaged:
            raise  # The damage is in another entry, which this one is worked out from.
        if uploader:
            uploader.distrust()
        details = recipe.build(draft := Draft(draft_folder, None, uploader))
    header = {**recipe.header(slot), "details": dict(details), "sharded": uploader is not None}
    packs, summarize = draft.builder.packs(), draft.builder.summarize
    return entries.publish(draft_folder, folder, header, recipe.bulk, packs, summarize)
