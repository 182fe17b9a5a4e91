"""Builds an entry in its slot: waits for the lock, fills a draft, and publishes it."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from filelock import Timeout

from datamodules.cache import entries, locks, slots
from datamodules.cache.checksums import MANIFEST, DamagedCacheError, digest
from datamodules.cache.drafts import INBOX, LEADER, Draft, HelpIsOver
from datamodules.cache.entries import Entry
from datamodules.cache.executors import ExecutorError
from datamodules.cache.local_disk import SHARDS
from datamodules.cache.shards import Summary, summarize_file
from datamodules.cache.units import LOG
from datamodules.cache.uploads import Uploader
from datamodules.errors import UnreachableError

_DRAFT = ".draft"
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
class EntrySpec:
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
        return digest([dict(self.settings), self.content.outline()]) if self.content else None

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
def lock_or_help(
    slot: Path, spec: EntrySpec, find_previous: Find, find_built: Find = lambda: None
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
            for inbox in set(slot.glob(f"{spec.name}*{INBOX}")) - helped:
                if locks.is_locked(inbox / LEADER):
                    helped.add(inbox)
                    pause, folder = _SHORTEST_PAUSE_SECONDS, inbox.with_suffix(_DRAFT)
                    # The leader removes the inbox when it is done, and reports faults of the cache.
                    with suppress(HelpIsOver, OSError, DamagedCacheError):
                        killed = _killed_draft(folder)
                        spec.build(Draft(folder, find_previous(), killed, is_helping=True))
            time.sleep(pause)
            pause, built = min(1.1 * pause, _LONGEST_PAUSE_SECONDS), find_built()
        yield built


def build(
    folder: Path, spec: EntrySpec, find_previous: Find, uploader: Uploader | None = None
) -> Entry:
    """Builds the entry `folder`, and deletes those that it replaces. The caller holds the lock."""
    slot = folder.parent
    slots.label(slot, spec.source)
    locks.remove(folder)  # If it is there, it is damaged.
    previous = find_previous()
    try:
        entry = _fill_and_publish(folder, spec, previous, uploader)
    except DamagedCacheError:
        if previous is None or not previous.was_found_damaged:
            raise  # The damage is in another entry, which this one is worked out from.
        if uploader:
            uploader.upload_all_again()
        entry = _fill_and_publish(folder, spec, None, uploader)
    del previous  # Our lease would keep it.
    slots.remove_folders(slot, keep=[folder, slot / SHARDS])
    return replace(entry, source=spec.source)


def _fill_and_publish(
    folder: Path, spec: EntrySpec, previous: Entry | None, uploader: Uploader | None
) -> Entry:
    slot, draft_folder = folder.parent, Path(f"{folder}.{uuid.uuid4().hex}{_DRAFT}")
    killed = _killed_draft(draft_folder)
    slots.remove_folders(slot, keep=[killed, slot / SHARDS, previous.folder if previous else None])
    draft_folder.mkdir()
    try:
        details = dict(spec.build(draft := Draft(draft_folder, previous, killed, uploader)))
        header = {**spec.header(slot), "details": details, "sharded": uploader is not None}
        # Packs are not read again. They may have been linked from an older entry, or been uploaded.
        packs = {unit.pack_name: Summary(*unit.pack) for unit in draft.units if unit.pack}
        files, bulk = _summarize_files(draft, spec.bulk, packs)
        manifest = entries.write_manifest(draft_folder, header, files | packs, {*bulk, *packs})
        if uploader:
            uploader.finish(draft_folder, manifest, folder.name)
        return entries.publish(draft_folder, folder, manifest, verified=files)
    except BaseException as error:
        stops = KeyboardInterrupt | SystemExit | ExecutorError | UnreachableError
        for one in filter(None, (draft_folder, killed)):
            if not (isinstance(error, stops) and (one / LOG).exists()):
                shutil.rmtree(one, ignore_errors=True)
        raise


def _summarize_files(
    draft: Draft, bulk_patterns: Sequence[str], packs: Mapping[str, Summary]
) -> tuple[dict[str, Summary], list[str]]:
    """The summary of each file that is no pack, and the names of the bulk files among them."""
    paths = (path for path in draft.folder.rglob("*") if path.is_file())
    sizes = {path.relative_to(draft.folder).as_posix(): path.stat().st_size for path in paths}
    names = sorted(sizes.keys() - packs.keys())
    bulk = [name for name in names if any(fnmatchcase(name, one) for one in bulk_patterns)]
    largest, summaries = max((sizes[name] for name in bulk), default=0), {}
    for name in names:
        ends = [(unit.rows(name).stop, unit.checksum) for unit in draft.units if name in unit.spans]
        beside = largest if ends and name in bulk else 0
        summaries[name] = summarize_file(draft.folder / name, ends, beside)
    return summaries, bulk


def _killed_draft(draft_folder: Path) -> Path | None:
    """Of the slot's other drafts, the one that got furthest, if possible with the same stamp."""
    stamp = draft_folder.name.partition(".")[0]
    logs = set(draft_folder.parent.glob(f"*{_DRAFT}/{LOG}")) - {draft_folder / LOG}
    best = max(logs, key=lambda log: (stamp in log.parent.name, log.stat().st_size), default=None)
    return best and best.parent
