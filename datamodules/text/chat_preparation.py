"""Builds the cache of a chat data set: origins -> chunks -> texts -> tokens."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from datamodules.cache import Cache, Draft, Entry, digest
from datamodules.loading.threads import map_on_threads
from datamodules.text.chat_tokens import ChatTokeniser, Overlong
from datamodules.text.chat_writer import ChatWriter
from datamodules.text.chunks import Chunk
from datamodules.text.cleaning import CleanChunk, Cleaner, Variants
from datamodules.text.encoder import BatchEncoder
from datamodules.text.formatter import ChatFormatter, TrainOn
from datamodules.text.origins import Origin
from datamodules.text.parallel import map_on_processes
from datamodules.text.shapes import KNOWN_COLUMNS, ChatReader
from datamodules.text.tokenizer import tokenizer_fingerprint

# Raise it when the same settings would give other tokens or masks.
VERSION = 1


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
        variants = self.variants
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
            "variants": variants
            and [[op.fingerprint() for op in variants.operations], variants.count, variants.seed],
            "splits": {split: len(some) for split, some in origins.items()},
        }
        every = [origin for some in origins.values() for origin in some]
        source = ", ".join(origin.identity for origin in every)
        stamp = [origin.stamp for origin in every]
        return cache.entry("chat", source, settings, stamp, lambda d: self._build(d, origins))

    def _build(self, draft: Draft, origins: Mapping[str, list[Origin]]) -> dict[str, Any]:
        now = datetime.now().replace(microsecond=0)
        if draft.previous:  # Rows that were there before keep their text, and so their side.
            now = datetime.fromisoformat(draft.previous.details["date"])
        files = [origin.path for some in origins.values() for origin in some if origin.path]
        encoder = BatchEncoder(self.tokenizer, sum(file.stat().st_size for file in files))
        formatter = ChatFormatter(
            self.tokenizer, self.templates, self.template_kwargs, self.train_on, now
        )
        tokenise = ChatTokeniser(encoder, formatter.control_tokens, self.max_length, self.overlong)
        cleaner = Cleaner(self.reader, formatter, not self.clean, self.variants)

        def clean(split: str, origin: int, chunk: Chunk) -> tuple[str, int, CleanChunk]:
            return split, origin, cleaner(chunk, origins[split][origin], split == "train")

        with ExitStack() as stack:
            writers = {split: ChatWriter(draft.folder / split, stack) for split in origins}
            texts = map_on_processes(clean, self._tasks(origins), self.workers)
            stack.enter_context(closing(texts))
            # Two threads, so that one's NumPy work overlaps the other's tokenising.
            tokens = map_on_threads(lambda job: (*job[:2], tokenise(job[2])), texts, 2, ahead=2)
            for split, origin, chunk in stack.enter_context(closing(tokens)):
                writers[split].write(chunk, origin)
            splits = {split: writer.finish() for split, writer in writers.items()}
        return {
            "date": now.isoformat(),
            "dtype": encoder.dtype.name,
            "stop_tokens": formatter.stop_tokens,
            "splits": splits,
        }

    def _tasks(self, origins: Mapping[str, list[Origin]]) -> Iterator[tuple[str, int, Chunk]]:
        known = (*KNOWN_COLUMNS, *self.reader.columns.values())
        for split, some in origins.items():
            for number, origin in enumerate(some):
                yield from ((split, number, chunk) for chunk in origin.chunks(known))
