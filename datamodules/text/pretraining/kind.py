"""Pretraining tokens as a kind of data."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.arrays.column import Column
from datamodules.arrays.files import number_type
from datamodules.arrays.read_ahead import ReadAhead
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache
from datamodules.cache.mapped import allow_open_files
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.block_shuffle import BlockShuffle
from datamodules.loading.rows import Rows
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.report import Report
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import Numbered, SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger
from datamodules.sources.origins import Origin
from datamodules.text.model_checks.watcher import check_language_models
from datamodules.text.pretraining import inputs
from datamodules.text.pretraining.documents import Documents
from datamodules.text.pretraining.files import (
    TokenFile,
    flat_tokens,
    open_tokens,
    refuse_other_type,
)
from datamodules.text.pretraining.mixture import JoinedStream, describe_mixture, mixed_order
from datamodules.text.pretraining.reading import is_plain_text
from datamodules.text.pretraining.source import WindowSource
from datamodules.text.pretraining.stream import TokenStream, starts_after
from datamodules.text.pretraining.tokenising import Tokeniser
from datamodules.text.pretraining.viewer import TokenViewer
from datamodules.text.quality.findings import NEAR_DUPLICATE, OVERLAP
from datamodules.text.review import FLAG_KINDS, TextArguments, TextReview
from datamodules.text.tokenizer import load_tokenizer, padding_id
from datamodules.text.weights import weighted_sources


class Tokens(Kind):
    """Items are documents, or the windows of a token file. Rows are always windows."""

    flag_kinds = FLAG_KINDS

    def __init__(
        self,
        data: Any,
        seq_len: int,
        tokenizer: Any,
        isolate_documents: bool,
        val: Any,
        test: Any,
        dtype: Any,
        vocab_size: int | None,
        eos_token_id: int | None,
        text_column: str | None,
        separator: str | None,
        block_shuffle: int | None,
        weights: list[float] | None,
        cache_dir: str | Path | None,
        text: TextArguments,
    ) -> None:
        self.review, self.cache = TextReview(text), Cache(cache_dir)
        self.seq_len = checks.whole_number("seq_len", seq_len, least=2)
        self.isolate_documents = checks.switch("isolate_documents", isolate_documents)
        self.dtype = None if dtype is None else number_type("dtype", dtype)
        self.block_shuffle = checks.optional_whole_number("block_shuffle", block_shuffle)
        if not isinstance(separator, str | None):
            raise DataError(f"separator must be text, not {separator!r}.")
        self.text_column, self.separator = text_column, separator
        self._vocab_size = checks.optional_whole_number("vocab_size", vocab_size)
        self._eos_token_id = checks.optional_whole_number("eos_token_id", eos_token_id, least=0)
        self._tokenizer = tokenizer
        self._documents_kept: SplitData[Documents] | None = None
        corpora, self.weights = weighted_sources(data, weights)
        if weights is not None and block_shuffle:
            raise DataError("weights draw single windows, so leave block_shuffle out.")
        self._corpora = [inputs.checked_data(corpus, text_column) for corpus in corpora]
        self._evaluation_data = {
            split: inputs.checked_data(given, text_column)
            for split, given in {"val": val, "test": test}.items()
            if given is not None
        }
        # For each corpus, how many files or origins it has in the training split.
        self._source_counts: list[int] = []

    @cached_property
    def tokenizer(self) -> Any:
        return None if self._tokenizer is None else load_tokenizer(self._tokenizer)

    @property
    def vocab_size(self) -> int | None:
        return self._vocab_size or (None if self.tokenizer is None else len(self.tokenizer))

    @property
    def eos_token_id(self) -> int | None:
        given = self._eos_token_id
        return getattr(self.tokenizer, "eos_token_id", None) if given is None else given

    def check_settings(self, settings: Settings) -> None:
        self.review.check_drop(settings.drop)

    def has_changed(self, prepared: Prepared) -> bool:
        return any(split.data.tokens.was_touched() for split in prepared.splits.values())

    def open(self, context: Context) -> Splits:
        report = context.report
        found = self._find(report.ledger)
        splits: Any = {}
        for split, (given, sources) in found.items():
            if isinstance(sources[0], Origin):
                splits[split] = self._documents(split, given, sources, report)
            else:
                stream = self._stream_of_files(split, sources, report)
                splits[split] = self._windows(stream, split, split, report)
        return splits

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return TokenViewer(items, self.tokenizer, self.seq_len)

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        return self.review.checks(viewer, context, partial(self._is_held_out, context))

    def rows(self, items: Splits, context: Context) -> Splits:
        splits = dict(items)
        for split, documents in items.items():
            if isinstance(documents.data, Documents):
                if split == "train":
                    self._documents_kept = documents
                stream = self._stream_of_documents(split, documents)
                splits[split] = self._windows(stream, split, f"{split}/window", context.report)
        return splits

    def notes(self, prepared: Prepared) -> Iterator[str]:
        if self.weights is not None:
            train = prepared.split("train")
            order = mixed_order(train.data, train.rows, self.weights, shuffle=False)
            yield from describe_mixture(train.data, order)
        yield from self._describe_repeats(prepared)

    def _describe_repeats(self, prepared: Prepared) -> Iterator[str]:
        """Repeats of whole documents. Those that are only alike are found by the checks."""
        kept, items = self._documents_kept, prepared.viewer.items
        if kept is None:
            return
        rows = kept.rows.array()
        trained = kept.data.hashes[rows]
        evaluated = {name: (s, s.rows.array()) for name, s in items.items() if name != "train"}
        if "val" in prepared.splits and "val" not in items:
            is_held_out = self._is_held_out(prepared, rows)
            trained, evaluated["val"] = trained[~is_held_out], (kept, rows[is_held_out])
        for name, (split, theirs) in evaluated.items():
            if not isinstance(split.data, Documents):
                continue
            hashes = split.data.hashes[theirs]
            leaked = theirs[np.isin(hashes, trained[np.isin(trained, hashes)])]
            if len(leaked):
                kind = OVERLAP if name in items else NEAR_DUPLICATE
                yield (
                    f"{len(leaked):,} of {len(theirs):,} {name} documents are duplicates of "
                    f"training documents, such as {split.names[int(leaked[0])]}. They flatter its "
                    f"scores: drop=[{kind!r}] keeps one of each."
                )

    def check_model(self, module: torch.nn.Module, prepared: Prepared) -> None:
        check_language_models(module)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data = prepared.split(split)
        limit = min(filter(None, (self.vocab_size, _vocabulary_of(run.model))), default=None)
        if limit != self.vocab_size:
            data.data.check_ids(limit, self.cache)
        pad_id = 0 if self.tokenizer is None else padding_id(self.tokenizer)
        blocks = self.block_shuffle if split == "train" else None
        read_ahead = ReadAhead([data.data.windows], len(data.rows), blocks or 1)
        source = WindowSource(
            data.data, pad_id if pad_id < (limit or np.inf) else 0, limit, read_ahead
        )
        shuffle = prepared.settings.shuffle
        if split == "train" and self.weights is not None:
            return Batches(source, mixed_order(data.data, data.rows, self.weights, shuffle))
        return Batches(source, BlockShuffle(data.rows, blocks) if blocks and shuffle else None)

    def _find(self, ledger: Ledger) -> dict[str, tuple[Any, inputs.Found]]:
        """For each split, the argument that it comes from, and its files or origins."""
        is_binary = self.dtype is not None
        corpora = [inputs.find(corpus, "train", is_binary, ledger) for corpus in self._corpora]
        self._source_counts = [len(corpus["train"]) for corpus in corpora]
        if "val" not in self._evaluation_data:
            inputs.refuse_partial_validation(corpora)
        main = self._corpora[0] if len(corpora) == 1 else self._corpora
        found = {side: (main, sources) for side, sources in inputs.joined(corpora).items()}
        seen = [inputs.name_of(source) for _, sources in found.values() for source in sources]
        for split, given in self._evaluation_data.items():
            sides = inputs.find(given, split, is_binary, ledger)
            seen += [inputs.name_of(source) for sources in sides.values() for source in sources]
            found[split] = given, sides[split]
        used = [source for _, sources in found.values() for source in sources]
        unused = set(seen) - set(map(inputs.name_of, used))
        ledger.close(sorted(unused), "file", "val and test, which take their place")
        self._refuse_unused_arguments(used)
        return found

    def _is_held_out(self, context: Context, documents: np.ndarray) -> np.ndarray:
        """Whether these documents of the main data begin in a validation window."""
        kept = self._documents_kept
        assert kept is not None
        starts = kept.data.starts_among(kept.rows)[kept.rows.array().searchsorted(documents)]
        val = context.splits["val"]
        return np.isin(val.data.rows_at(starts), val.rows.array())

    def _refuse_unused_arguments(self, sources: list[Any]) -> None:
        texts = [source for source in sources if isinstance(source, Origin)]
        plain_texts = sum(map(is_plain_text, texts))
        for name, value, count, what in (
            ("dtype", self.dtype, len(sources) - len(texts), "token files"),
            ("separator", self.separator, plain_texts, "plain text files"),
            ("text_column", self.text_column, len(texts) - plain_texts, "rows with columns"),
        ):
            if value is not None and not count:
                raise DataError(
                    f"{name} is for {what}, but the data ({inputs.name_of(sources[0])}) has none. "
                    f"Leave {name} out."
                )

    def _documents(
        self, split: str, given: Any, origins: Any, report: Report
    ) -> SplitData[Documents]:
        name = origins[0].name
        if self.tokenizer is None:
            raise DataError(
                f"{name} is taken for text, which needs a tokenizer. If it holds token ids, give "
                "their dtype."
            )
        tokeniser = Tokeniser(
            self.tokenizer, self._stop_id(), self.text_column, self.separator, report.ledger.ignore
        )
        source = f"{inputs.source_name(given, origins)} ({split})"
        documents = tokeniser.open(source, origins, split, self.cache, report)
        count = len(documents.rows)
        if split == "train" and all(map(is_plain_text, origins)) and count <= len(origins):
            # A shell passes on "\n" as a backslash and a letter.
            if self.separator and (count == 1 or "\\" in self.separator):
                raise DataError(
                    f"separator is {self.separator!r}, which parts nothing in {name}. In a shell, "
                    "write a newline as $'\\n'."
                )
            if self.isolate_documents and count == 1:
                raise DataError(
                    f"isolate_documents would isolate nothing, since {name} is one document. "
                    "Pass the separator that parts its documents."
                )
        return documents

    def _windows(
        self, stream: TokenStream, split: str, prefix: str, report: Report
    ) -> SplitData[TokenStream]:
        stream.check_ids(self.vocab_size, self.cache)
        report.note(f"{split}: {len(stream.tokens):,} tokens in windows of {self.seq_len:,}.")
        corpora, first_rows = [stream], []
        if isinstance(stream, JoinedStream):
            corpora, first_rows = list(stream.corpora), stream.first_rows[:-1].tolist()
        for corpus in corpora:
            if len(corpus) < len(corpus.windows):
                last = corpus.tokens.name if first_rows else f"{prefix}/{len(stream)}"
                report.add("lone token", "cut", split, [last], "a window of one token has no loss")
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
        if split != "train" or self.weights is None:
            isolated = starts if self.isolate_documents else None
            return TokenStream(Column([tokens]), self.seq_len, isolated)
        origin_stops = [0, *documents.names.stops]
        row_bounds = [origin_stops[at] for at in accumulate(self._source_counts, initial=0)]
        bounds, corpora = documents.rows.array().searchsorted(row_bounds), []
        for number, (first, stop) in enumerate(pairwise(bounds), 1):
            if first == stop:
                raise DataError(f"Corpus {number} has a weight but no documents. Remove it.")
            begin, end = starts[first], starts[stop] if stop < len(starts) else len(tokens)
            own = Column([tokens.view(tokens.array[begin:end], f"corpus {number}")])
            isolated = starts[first:stop] - begin if self.isolate_documents else None
            corpora.append(TokenStream(own, self.seq_len, isolated))
        return JoinedStream(corpora)

    def _stream_of_files(self, split: str, sources: Any, report: Report) -> TokenStream:
        allow_open_files(len(sources))
        if split != "train" or self.weights is None:
            return self._stream(split, sources, report)
        bounds = pairwise(accumulate(self._source_counts, initial=0))
        return JoinedStream([self._stream(split, sources[a:b], report) for a, b in bounds])

    def _stream(self, split: str, sources: Any, report: Report) -> TokenStream:
        files = [self._tokens(source, report) for source in sources]
        tokens = Column([file.shard for file in files])
        report.add("empty", "skipped", split, tokens.empty_shards, "it has no tokens")
        if filler := sum(file.filler for file in files):
            report.note(f"{split}: {filler:,} tokens that only fill up a file are left out.")
        if not self.isolate_documents:
            return TokenStream(tokens, self.seq_len)
        if all(file.index for file in files):
            firsts = accumulate((len(file.shard) for file in files), initial=0)
            each = [at + file.indexed_starts() for at, file in zip(firsts, files, strict=False)]
            return TokenStream(tokens, self.seq_len, np.unique(np.concatenate(each)))
        starts = starts_after(tokens, self._stop_id(), self.cache)
        if not len(starts):
            lack = f"the stop id {self._stop_id():,} never occurs in {tokens.name}"
            if split == "train":
                raise DataError(
                    f"isolate_documents would isolate nothing, since {lack}. Pass the id that ends "
                    "its documents as eos_token_id."
                )
            report.note(f"{split} is one document, since {lack}.")
        return TokenStream(tokens, self.seq_len, starts)

    def _tokens(self, source: File | Shard, report: Report) -> TokenFile:
        if isinstance(source, Shard):
            refuse_other_type(source, self.dtype)
            return flat_tokens(source)
        path = source.local_path()
        file = open_tokens(path, self.dtype, self.vocab_size, self.cache, report.ledger)
        if file.is_guessed:
            report.ledger.guess(
                "the ids of files with no header", file.shard.array.dtype.name, "dtype"
            )
        return file

    def _stop_id(self) -> int:
        if self.eos_token_id is None:
            raise DataError(
                "Nothing says which token ends a document. Give eos_token_id, or a tokenizer "
                "that has one."
            )
        return self.eos_token_id


def _vocabulary_of(module: torch.nn.Module | None) -> int | None:
    """That of a Hugging Face model inside the Trainer's module."""
    models: Any = () if module is None else module.modules()
    for model in models:
        if hasattr(model, "get_input_embeddings"):
            return getattr(model.get_input_embeddings(), "num_embeddings", None)
    return None
