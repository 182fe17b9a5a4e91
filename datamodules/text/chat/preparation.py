"""Builds the cache of a chat data set: origins -> chunks -> texts -> tokens."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice
from typing import Any

from tqdm.auto import tqdm

from datamodules.cache import Cache, Draft, Entry, digest
from datamodules.cache.journal import Journal
from datamodules.loading.threads import map_on_threads
from datamodules.sources.chunks import Chunk
from datamodules.sources.origins import Origin
from datamodules.text.chat.cleaning import CleanChunk, Cleaner, Variants
from datamodules.text.chat.formats.shapes import KNOWN_COLUMNS, ChatReader
from datamodules.text.chat.templates.formatter import ChatFormatter, TrainOn
from datamodules.text.chat.tokens import ChatTokeniser, Overlong
from datamodules.text.chat.writer import ChatWriter
from datamodules.text.encoder import BatchEncoder
from datamodules.text.parallel import map_on_processes
from datamodules.text.tokenizer import tokenizer_fingerprint

# Raise it when the same settings would give other tokens or masks.
VERSION = 3


@dataclass(frozen=True)
class ChatPreparation:
    """Everything that shapes the cache. See `ChatSFTDataModule` for the meanings."""

    tokenizer: Any
    templates: Mapping[str, str]
    template_kwargs: Mapping[str, Any]
    reader: ChatReader
    train_on: TrainOn
    max_length: int
    overlong: Overlong
    clean: bool
    variants: Variants | None
    workers: int | None

    def open(self, cache: Cache, origins: Mapping[str, list[Origin]]) -> Entry:
        """One entry holds all splits, so that a template's clock shows one date in all."""
        settings = {
            "version": VERSION,
            "tokenizer": tokenizer_fingerprint(self.tokenizer),
            "template": digest(dict(self.templates)),
            "template_kwargs": repr(dict(self.template_kwargs)),
            "columns": self.reader.columns,
            "roles": digest(self.reader.roles),
            "train_on": self.train_on,
            "max_length": self.max_length,
            "overlong": self.overlong,
            "clean": self.clean,
            "variants": self.variants and self.variants.fingerprint(),
            "splits": {split: len(some) for split, some in origins.items()},
        }
        every = [origin for some in origins.values() for origin in some]
        source = ", ".join(origin.identity for origin in every)
        stamp = [origin.stamp for origin in every]

        def build(draft: Draft) -> dict[str, Any]:
            with Journal(draft.folder) as journal:
                # Rows that were there before the source changed keep their text, and so their side.
                now = datetime.now().isoformat(timespec="seconds")
                journal.state.setdefault(
                    "date", draft.previous.details["date"] if draft.previous else now
                )
                return self._build(journal, origins)

        return cache.entry("chat", source, settings, stamp, build, resumable=True)

    def _build(self, journal: Journal, origins: Mapping[str, list[Origin]]) -> dict[str, Any]:
        every = [origin for some in origins.values() for origin in some]
        # The head of each origin first: a column map may be meant for the last one alone.
        heads = (chunk for origin in every for chunk in islice(origin.chunks(self._known), 1))
        chunks = chain(heads, (chunk for *_, chunk in self._tasks(origins)))
        self.reader.refuse_absent_columns(row for chunk in chunks for _, row in chunk)
        files = [origin.path for origin in every if origin.path]
        encoder = BatchEncoder(self.tokenizer, sum(file.stat().st_size for file in files))
        now = datetime.fromisoformat(journal.state["date"])
        formatter = ChatFormatter(
            self.tokenizer, self.templates, self.template_kwargs, self.train_on, now
        )
        tokenise = ChatTokeniser(encoder, formatter.control_tokens, self.max_length, self.overlong)
        cleaner = Cleaner(self.reader, formatter, not self.clean, self.variants)
        writers = {split: ChatWriter(journal, split) for split in origins}

        def clean(split: str, origin: int, chunk: Chunk) -> tuple[str, int, CleanChunk]:
            return split, origin, cleaner(chunk, origins[split][origin], split == "train")

        tasks = islice(self._tasks(origins), journal.done, None)
        texts = map_on_processes(clean, tasks, self.workers)
        # Two threads, so that one's NumPy work overlaps the other's tokenising.
        tokens = map_on_threads(lambda job: (*job[:2], tokenise(job[2])), texts, 2, ahead=2)
        bar = tqdm(desc="Preparing", unit=" chats", unit_scale=True, delay=2, disable=None)
        with closing(texts), closing(tokens), bar:
            for split, origin, chunk in tokens:
                writers[split].write(chunk, origin)
                bar.update(len(chunk.table))
        return {
            "date": journal.state["date"],
            "dtype": encoder.dtype.name,
            "stop_tokens": formatter.stop_tokens,
            "splits": {split: writer.finish() for split, writer in writers.items()},
        }

    @property
    def _known(self) -> tuple[str, ...]:
        return *KNOWN_COLUMNS, *self.reader.columns.values()

    def _tasks(self, origins: Mapping[str, list[Origin]]) -> Iterator[tuple[str, int, Chunk]]:
        for split, some in origins.items():
            for number, origin in enumerate(some):
                yield from ((split, number, chunk) for chunk in origin.chunks(self._known))
