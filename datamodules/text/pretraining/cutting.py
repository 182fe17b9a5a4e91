"""Cuts a split's token files or tokenised documents into windows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from datamodules.arrays import stored
from datamodules.arrays.column import Column
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache
from datamodules.cache.mapped import allow_open_files
from datamodules.errors import DataError
from datamodules.loading.rows import Rows
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import Numbered, SplitData
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger
from datamodules.sources.stored_listings import listed
from datamodules.text.pretraining.documents import Documents
from datamodules.text.pretraining.files import (
    TokenFile,
    flat_tokens,
    open_tokens,
    refuse_other_type,
)
from datamodules.text.pretraining.mixture import JoinedStream
from datamodules.text.pretraining.stream import TokenStream, starts_after


@dataclass(frozen=True)
class Cutter:
    """See `TokenDataModule` for the meanings of its settings.

    Attributes:
        stop_id: Gives the id that ends a document, or raises if none is known.
        source_counts: For each corpus of a mixture, how many files or origins it has in the
            training split. None without a mixture.
    """

    seq_len: int
    isolate_documents: bool
    dtype: np.dtype | None
    vocab_size: int | None
    stop_id: Callable[[], int]
    source_counts: list[int] | None
    cache: Cache
    report: Report

    def windows_of_files(self, split: str, sources: Any) -> SplitData[TokenStream]:
        return self._windows(self._stream_of_files(split, sources), split, split)

    def windows_of_documents(
        self, split: str, documents: SplitData[Documents]
    ) -> SplitData[TokenStream]:
        return self._windows(self._stream_of_documents(split, documents), split, f"{split}/window")

    def _windows(self, stream: TokenStream, split: str, prefix: str) -> SplitData[TokenStream]:
        stream.check_ids(self.vocab_size, self.cache)
        self.report.note(f"{split}: {len(stream.tokens):,} tokens in windows of {self.seq_len:,}.")
        corpora, first_rows = [stream], []
        if isinstance(stream, JoinedStream):
            corpora, first_rows = list(stream.corpora), stream.first_rows[:-1].tolist()
        for corpus in corpora:
            if len(corpus) < len(corpus.windows):
                last = corpus.tokens.name if first_rows else f"{prefix}/{len(stream)}"
                self.report.add(
                    "lone token", "cut", split, [last], "a window of one token has no loss"
                )
        return SplitData(
            stream,
            Rows(len(stream)),
            Numbered(prefix, len(stream)),
            fingerprint=stream.tokens.fingerprint + "".join(f" {row}" for row in first_rows),
            hold_out="tail",
            corpus_starts=first_rows,
        )

    def _stream_of_documents(self, split: str, documents: Any) -> TokenStream:
        tokens = documents.data.tokens_of(documents.rows, self.cache)
        starts = documents.data.starts_among(documents.rows)
        if split != "train" or self.source_counts is None:
            isolated = starts if self.isolate_documents else None
            return TokenStream(Column([tokens]), self.seq_len, isolated)
        origin_stops = [0, *documents.names.stops]
        row_bounds = [origin_stops[at] for at in accumulate(self.source_counts, initial=0)]
        bounds, corpora = documents.rows.array().searchsorted(row_bounds), []
        for number, (first, stop) in enumerate(pairwise(bounds), 1):
            if first == stop:
                raise DataError(f"Corpus {number} has a weight but no documents. Remove it.")
            begin, end = starts[first], starts[stop] if stop < len(starts) else len(tokens)
            name = documents.names.origin_of(row_bounds[number - 1])
            own = Column([tokens.view(tokens.array[begin:end], f"corpus {number} ({name})")])
            isolated = starts[first:stop] - begin if self.isolate_documents else None
            corpora.append(TokenStream(own, self.seq_len, isolated))
        return JoinedStream(corpora)

    def _stream_of_files(self, split: str, sources: Any) -> TokenStream:
        allow_open_files(len(sources))
        # Without a header, the size of the vocabulary decides the type of the ids.
        options = [split, self.dtype, (self.vocab_size or 0) > 2**16]
        look, forms = partial(self._open_files, sources), stored.forms(self.cache)
        files = listed(self.cache, "token files", options, self.report.ledger, look, forms)
        if split != "train" or self.source_counts is None:
            return self._stream(split, files)
        bounds = pairwise(accumulate(self.source_counts, initial=0))
        return JoinedStream([self._stream(split, files[a:b]) for a, b in bounds])

    def _open_files(self, sources: Any, ledger: Ledger) -> list[TokenFile]:
        files = [self._tokens(source, ledger) for source in sources]
        copies = stored.Copies((file.shard for file in files), self.cache)
        return [replace(file, shard=copies.shard(file.shard)) for file in files]

    def _stream(self, split: str, files: list[TokenFile]) -> TokenStream:
        tokens = Column([file.shard for file in files])
        self.report.add("empty", "skipped", split, tokens.empty_shards, "it has no tokens")
        if filler := sum(file.filler for file in files):
            self.report.note(f"{split}: {filler:,} tokens that only fill up a file are left out.")
        if not self.isolate_documents:
            return TokenStream(tokens, self.seq_len)
        if all(file.index for file in files):
            firsts = accumulate((len(file.shard) for file in files), initial=0)
            each = [at + file.indexed_starts() for at, file in zip(firsts, files, strict=False)]
            return TokenStream(tokens, self.seq_len, np.unique(np.concatenate(each)))
        starts = starts_after(tokens, self.stop_id(), self.cache)
        if not len(starts):
            lack = f"the stop id {self.stop_id():,} never occurs in {tokens.name}"
            if split == "train":
                raise DataError(
                    f"isolate_documents would isolate nothing, since {lack}. Pass the id that ends "
                    "its documents as eos_token_id."
                )
            self.report.note(f"{split} is one document, since {lack}.")
        return TokenStream(tokens, self.seq_len, starts)

    def _tokens(self, source: File | Shard, ledger: Ledger) -> TokenFile:
        if isinstance(source, Shard):
            refuse_other_type(source, self.dtype)
            return flat_tokens(source)
        file = open_tokens(source, self.dtype, self.vocab_size, self.cache, ledger)
        if file.is_guessed:
            ledger.note_choice(
                "the ids of files with no header", file.shard.array.dtype.name, "dtype"
            )
        return file
