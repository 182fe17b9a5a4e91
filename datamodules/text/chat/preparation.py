"""Builds the cache of a chat data set: origins -> chunks -> texts -> tokens.

Each chunk of rows is a unit of the cache's builder, keyed by its content. So a build that was
killed goes on, and when files are added or grow, only the new chunks are tokenised.
"""

import pickle
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import xxhash
from tqdm.auto import tqdm

from datamodules.cache import Cache, Draft, Entry, Unit, UnitResult, digest
from datamodules.errors import DataError
from datamodules.loading.threads import map_on_threads
from datamodules.readers.json_rows import Chunk
from datamodules.readers.origins import Namer, Origin, contents_of
from datamodules.text.chat.cleaning import CleanChunk, Cleaner, Variants
from datamodules.text.chat.formats.chat import Chat
from datamodules.text.chat.formats.fields import combined
from datamodules.text.chat.formats.pictures import PICTURE_COLUMNS
from datamodules.text.chat.formats.reader import ChatReader, RowFormat
from datamodules.text.chat.merging import Problems, merge_split
from datamodules.text.chat.store import BULK_FILES, KEPT
from datamodules.text.chat.templates.formatter import ChatFormatter, Formatted, TrainOn
from datamodules.text.chat.templates.rendering import NO_TEMPLATE
from datamodules.text.chat.templates.samples import samples_of
from datamodules.text.chat.tokens import ChatTokeniser, Overlong, TokenChunk
from datamodules.text.encoder import BatchEncoder
from datamodules.text.parallel import map_on_processes
from datamodules.text.tokenizer import tokenizer_fingerprint

if TYPE_CHECKING:
    from datamodules.text.chat.pictures.store import PictureStore

# Raise it when the same settings would give other tokens or masks.
VERSION = 8
_MOST_REASONS_IN_A_CHUNK = 200
_MOST_CHARACTERS_PER_TOKEN = 16


class _Task(NamedTuple):
    split: str
    namer: Namer
    pickled_chunk: bytes


@dataclass(frozen=True)
class ChatPreparation:
    """Everything that shapes the cache. See `ChatSFTDataModule` for the meanings.

    Attributes:
        templates: Empty if the tokenizer has none, which rows that are tokenised do not need.
        date: What a template's clock shows, if a template has one.
        keeps_replies_whole: Make several samples of a chat if that saves reply text, and cut long
            chats at the end of a reply.
        processor: The vision-language processor, if rows may hold pictures.
        pictures: What `with_pictures` found.
    """

    cache_kind: ClassVar[str] = "chat"

    tokenizer: Any
    templates: Mapping[str, str]
    template_kwargs: Mapping[str, Any]
    date: str | None
    row_format: RowFormat
    train_on: TrainOn
    max_length: int
    overlong: Overlong
    clean: bool
    variants: Variants | None
    workers: int | None
    keeps_replies_whole: bool = True
    processor: Any = None
    pictures: "PictureStore | None" = None

    def with_pictures(self, cache: Cache, source: str, origins: Mapping[str, list[Origin]]) -> Self:
        """Prepares the data's pictures. They come first, since their sizes decide the tokens."""
        if self.processor is None:
            return self
        from datamodules.text.chat.pictures.store import open_pictures

        every = [origin for some in origins.values() for origin in some]
        pictures = open_pictures(
            cache, source, every, self.row_format, self.processor, self.workers
        )
        return replace(self, pictures=pictures)

    @property
    def _known_columns(self) -> tuple[str, ...]:
        return (
            *self.row_format.known_columns,
            *(PICTURE_COLUMNS if self.processor else ()),
        )

    def open(self, cache: Cache, source: str, origins: Mapping[str, list[Origin]]) -> Entry:
        """One entry holds all splits. It replaces that of an earlier state of `source`."""
        settings = {
            "version": VERSION,
            "tokenizer": tokenizer_fingerprint(self.tokenizer),
            "template": digest(dict(self.templates)),
            "template_kwargs": repr(dict(self.template_kwargs)),
            "date": self.date,
            "rows": self.row_format.key(),
            "train_on": self.train_on,
            "max_length": self.max_length,
            "overlong": self.overlong,
            "clean": self.clean,
            "whole_replies": self.keeps_replies_whole,
            "variants": self.variants and self.variants.fingerprint(),
        }
        stamp: dict[str, Any] = {
            split: [[o.identity, o.stamp] for o in some] for split, some in origins.items()
        }
        if self.pictures:
            stamp["pictures"] = self.pictures.key
        arrangement = [[split, len(some)] for split, some in origins.items()], stamp.get("pictures")
        return cache.entry(
            self.cache_kind,
            source,
            settings,
            stamp,
            lambda d: self._build(d, origins),
            bulk=BULK_FILES,
            content=contents_of([o for some in origins.values() for o in some], arrangement),
        )

    def _build(self, draft: Draft, origins: Mapping[str, list[Origin]]) -> dict[str, Any]:
        files = [origin.file for some in origins.values() for origin in some if origin.file]
        now = datetime.fromisoformat(self.date) if self.date else datetime.now()
        work = _ChunkBuilder(self, now, sum(file.size() for file in files))
        places: list[tuple[str, int]] = []
        with tqdm(desc="Preparing", unit=" chats", unit_scale=True, delay=2, disable=None) as bar:
            units = draft.build_units(
                self._units(origins, places),
                work,
                map_here=_ChunkBuilder.in_stages,
                on_result=lambda result: bar.update(result.details["rows"]),
            )
        splits = {}
        for split in origins:
            own = [
                (n, unit) for (side, n), unit in zip(places, units, strict=True) if side == split
            ]
            splits[split] = merge_split(draft, split, own, self.clean)
            splits[split]["accounts"] = [
                combined(("", unit.details["account"]) for _, unit in of_one_origin)
                for _, of_one_origin in groupby(own, lambda numbered: numbered[0])
            ]
        stops = work.formatter.stop_tokens if work.formatter else [self.tokenizer.eos_token or ""]
        return {"stop_tokens": stops, "splits": splits}

    def _units(
        self, origins: Mapping[str, list[Origin]], places: list[tuple[str, int]]
    ) -> Iterator[Unit]:
        """At least one for each origin. Adds the split and the origin of each to `places`."""
        for split, some in origins.items():
            for number, origin in enumerate(some):
                chunks = origin.chunks(self._known_columns)
                for chunk in chain([next(chunks, Chunk((), ()))], chunks):
                    pickled = pickle.dumps(chunk)
                    key = [split, origin.namer.is_file, xxhash.xxh3_128_hexdigest(pickled)]
                    if self.pictures:
                        needs_marks = origin.name in self.pictures.originals.marked_origins
                        key += [self.pictures.key, origin.identity, needs_marks]
                    places.append((split, number))
                    yield Unit(key, _Task(split, origin.namer, pickled))

    def _as_rows(
        self, chunk: CleanChunk, tokens: TokenChunk, split: str
    ) -> tuple[TokenChunk, dict[str, np.ndarray]]:
        """The store's rows for a chunk, and by name any further arrays with a line for each."""
        return tokens, {"sketches": chunk.sketches} if split == "train" else {}

    def _cleaner(self, formatter: ChatFormatter | None, encoder: BatchEncoder) -> Cleaner:
        def new_reader(**options: Any) -> ChatReader:
            if formatter:
                options["template_reads"] = formatter.reads_key
            return ChatReader(self.row_format, trains_prompts=self.train_on == "all", **options)

        longest = _MOST_CHARACTERS_PER_TOKEN * self.max_length

        def samples(chat: Chat) -> list[Formatted]:
            if formatter is None:
                raise DataError(NO_TEMPLATE)
            if not self.keeps_replies_whole:
                return [formatter(chat)]
            return samples_of(chat, formatter, self.train_on, longest)

        return Cleaner(
            new_reader,
            samples,
            self.train_on,
            keeps_empty_replies=not self.clean,
            variants=self.variants,
            id_limit=encoder.id_limit,
            pictures=self.pictures,
        )


class _ChunkBuilder:
    """Cleans and tokenises chunks. Each process that unpickles it sets up its own tools."""

    def __init__(self, settings: ChatPreparation, now: datetime, expected_characters: int) -> None:
        self._settings, self._arguments = settings, (settings, now, expected_characters)
        encoder = BatchEncoder(settings.tokenizer, expected_characters)
        self.formatter = None
        if settings.templates:
            self.formatter = ChatFormatter(
                settings.tokenizer,
                settings.templates,
                settings.template_kwargs,
                settings.train_on,
                now,
            )
        self._cleaner = settings._cleaner(self.formatter, encoder)
        self._tokeniser = ChatTokeniser(
            encoder,
            self.formatter.control_tokens if self.formatter else [],
            settings.max_length,
            settings.overlong,
            settings.keeps_replies_whole,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _ChunkBuilder, self._arguments

    def __call__(self, task: _Task) -> UnitResult:
        return self._tokenise(self._clean(task))

    def in_stages(self, tasks: Iterator[_Task]) -> Generator[UnitResult, None, None]:
        """Uses all cores of one machine: processes clean, and the tokenizer has its own threads."""
        texts = map_on_processes(self._clean, tasks, self._settings.workers)
        # Two threads, so that one's NumPy work overlaps the other's tokenising.
        results = map_on_threads(self._tokenise, texts, 2, ahead=2)
        with closing(texts), closing(results):
            yield from results

    def _clean(self, task: _Task) -> tuple[str, CleanChunk]:
        chunk = pickle.loads(task.pickled_chunk)
        return task.split, self._cleaner(chunk, task.namer, task.split)

    def _tokenise(self, cleaned: tuple[str, CleanChunk]) -> UnitResult:
        split, chunk = cleaned
        tokens, arrays = self._settings._as_rows(chunk, self._tokeniser(chunk), split)
        problems = Problems(_MOST_REASONS_IN_A_CHUNK)
        tokens.table["problem"] = KEPT
        for row, problem in tokens.problems.items():
            tokens.table["problem"][row] = problems.code(*problem)
        arrays |= {"ids": tokens.ids, "loss": tokens.has_loss, "chunk_rows": tokens.table}
        shown = [p for row, p in chunk.pictures.items() if tokens.table["pictures"][row]]
        arrays["pictures"] = np.array([n for some in shown for n, _, _ in some], np.int64)
        files = {f"{split}.{name}.npy": array for name, array in arrays.items()}
        details = {"problems": list(problems.codes), "account": chunk.account}
        return UnitResult(files, details | {"rows": len(tokens.table)})
