"""Builds an entry in its slot: waits for the lock, fills a draft, and publishes it."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from filelock import Timeout

from datamodules.cache import entries, locks, sharing, slots
from datamodules.cache.builder import LOG
from datamodules.cache.checksums import MANIFEST, DamagedCacheError
from datamodules.cache.drafts import INBOX_SUFFIX, Draft, help_to_build
from datamodules.cache.entries import Entry
from datamodules.cache.executors import ExecutorError
from datamodules.cache.sending import PackSender
from datamodules.cache.stamps import digest

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0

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
class Recipe:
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
    slot: Path, recipe: Recipe, find_built: Callable[[], Entry | None] = lambda: None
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


def _previous_entry(slot: Path, recipe: Recipe) -> Entry | None:
    newest_first: list[Path] = []
    with suppress(FileNotFoundError):  # A helper may look just as the leader removes one.
        newest_first = sorted(slots.entry_folders(slot), key=os.path.getmtime, reverse=True)
    previous = next(filter(None, (Entry.open(path, recipe.source) for path in newest_first)), None)
    if previous and recipe.is_mirrored and not previous.is_intact():
        return None
    return previous


def build(folder: Path, recipe: Recipe, sender: PackSender | None = None) -> Entry:
    """Builds the entry `folder`, and deletes those that it replaces. The caller holds the lock."""
    slot, draft = folder.parent, folder.with_suffix(slots.DRAFT_SUFFIX)
    slots.label(slot, recipe.source)
    locks.remove(folder)  # If it is there, it is damaged.
    for log in slot.glob(f"*{slots.DRAFT_SUFFIX}/{LOG}"):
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
    slots.remove_folders(slot, keep=[folder])
    return Entry(folder, manifest, checksums, recipe.source)


def _fill(
    folder: Path, recipe: Recipe, sender: PackSender | None
) -> tuple[Mapping[str, Any], Mapping[str, np.ndarray]]:
    """Runs the recipe in a draft. Our lease on the previous entry ends when this returns."""
    previous = _previous_entry(folder.parent, recipe)
    slots.remove_folders(folder.parent, keep=[folder, previous.folder if previous else None])
    draft = Draft(folder, previous, sender)
    try:
        return recipe.build(draft), draft.builder.pack_checksums
    except DamagedCacheError:
        if previous is None or (previous.folder / MANIFEST).exists():
            raise  # The damage is in another entry, which this one is worked out from.
    draft = Draft(folder, None, sender)
    return recipe.build(draft), draft.builder.pack_checksums
