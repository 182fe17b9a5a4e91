"""Pretraining tokens as a kind of data."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.arrays.column import Column
from datamodules.arrays.files import number_type
from datamodules.arrays.read_ahead import ReadAhead
from datamodules.arrays.shard import allow_open_files
from datamodules.cache import Cache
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
from datamodules.sources.origins import Origin
from datamodules.text.model_checks.watcher import check_language_models
from datamodules.text.pretraining import inputs
from datamodules.text.pretraining.documents import Documents
from datamodules.text.pretraining.files import flat_tokens, open_tokens
from datamodules.text.pretraining.source import Windows
from datamodules.text.pretraining.stream import Stream, starts_after
from datamodules.text.pretraining.text import TextPreparation
from datamodules.text.pretraining.viewer import TokenViewer
from datamodules.text.review import FLAG_KINDS, TextArguments, TextReview
from datamodules.text.tokenizer import load_tokenizer, padding_id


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
        self._tokenizer, self._kept_documents = tokenizer, Rows(0)
        given = {"val": val, "test": test}
        given = {"train": data} | {split: some for split, some in given.items() if some is not None}
        self._given = {
            split: inputs.checked_data(some, text_column) for split, some in given.items()
        }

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
        found: dict[str, inputs.Found] = {}
        for split, given in self._given.items():
            sides = inputs.find(given, split, self.dtype is not None)
            inputs.report_other_files(given, sides, split, report)
            found |= sides if split == "train" else {split: sides[split]}
        parts: Any = {}
        for split, sources in found.items():
            if isinstance(sources[0], Origin):
                parts[split] = self._documents(split, sources, report)
            else:
                parts[split] = self._windows(self._stream(sources), split, split, report)
        return parts

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return TokenViewer(items, self.tokenizer, self.seq_len)

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        def is_held_out(documents: np.ndarray) -> np.ndarray:
            kept, lengths = self._kept_documents.array(), viewer.items["train"].data.corpus.lengths
            starts = np.cumsum(np.append(0, lengths[kept]))[kept.searchsorted(documents)]
            return np.isin(starts // self.seq_len, context.splits["val"].rows.array())

        return self.review.checks(viewer, context, is_held_out)

    def rows(self, items: Splits, context: Context) -> Splits:
        parts, report = dict(items), context.report
        for split, part in parts.items():
            if isinstance(part.data, Documents):
                if split == "train":
                    self._kept_documents = part.rows
                kept = part.data.only(part.rows, self.cache)
                starts = kept.starts if self.isolate_documents else None
                stream = Stream(Column([kept.tokens]), self.seq_len, starts)
                parts[split] = self._windows(stream, split, f"{split}/window", report)
        return parts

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
        source = Windows(data.data, pad_id if pad_id < (limit or np.inf) else 0, limit, read_ahead)
        order = BlockShuffle(data.rows, blocks) if blocks and prepared.settings.shuffle else None
        return Batches(source, order)

    def _documents(self, split: str, origins: Any, report: Report) -> SplitData[Documents]:
        if self.tokenizer is None:
            raise DataError(
                f"{origins[0].name} is taken for text, which needs a tokenizer. If it holds "
                "token ids, give their dtype."
            )
        text = TextPreparation(self.tokenizer, self._stop_id(), self.text_column, self.separator)
        return text.open(origins, split, self.cache, report)

    def _windows(
        self, stream: Stream, split: str, prefix: str, report: Report
    ) -> SplitData[Stream]:
        stream.check_ids(self.vocab_size, self.cache)
        report.note(f"{split}: {len(stream.tokens):,} tokens in windows of {self.seq_len:,}.")
        if len(stream) < len(stream.windows):
            last = [f"{prefix}/{len(stream)}"]
            report.add("lone token", "cut", split, last, "a window of one token has no loss")
        rows, names = Rows(len(stream)), Numbered(prefix, len(stream))
        return SplitData(
            stream, rows, names, fingerprint=stream.tokens.fingerprint, hold_out="tail"
        )

    def _stream(self, sources: Any) -> Stream:
        allow_open_files(len(sources))
        files = [
            open_tokens(source, self.dtype, self.vocab_size, self.cache)
            if isinstance(source, Path)
            else flat_tokens(source)
            for source in sources
        ]
        tokens = Column([file.shard for file in files])
        if not self.isolate_documents:
            return Stream(tokens, self.seq_len)
        if not all(file.index for file in files):
            return Stream(tokens, self.seq_len, starts_after(tokens, self._stop_id(), self.cache))
        firsts = np.cumsum([0, *(len(file.shard) for file in files)])
        each = [first + file.indexed_starts() for first, file in zip(firsts, files, strict=False)]
        return Stream(tokens, self.seq_len, np.unique(np.concatenate(each)))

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
