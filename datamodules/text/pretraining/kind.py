"""Pretraining tokens as a kind of data."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from datamodules.arrays.files import number_type
from datamodules.arrays.read_ahead import ReadAhead
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.block_shuffle import BlockShuffle
from datamodules.loading.order import Order
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.report import Report
from datamodules.preparing.restored import Restored
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.readers.origins import Origin, refuse_missing
from datamodules.sources.ledger import Ledger
from datamodules.sources.stored_listings import listed
from datamodules.text.model_checks.watcher import check_language_models
from datamodules.text.pretraining import inputs
from datamodules.text.pretraining.cutting import Cutter
from datamodules.text.pretraining.documents import Documents
from datamodules.text.pretraining.mixture import describe_mixture, mixed_order
from datamodules.text.pretraining.reading import is_plain_text
from datamodules.text.pretraining.repeats import TailSplit, describe_overlap
from datamodules.text.pretraining.source import WindowSource
from datamodules.text.pretraining.tokenising import Tokeniser
from datamodules.text.pretraining.viewer import TokenViewer
from datamodules.text.review import FLAG_KINDS, TextArguments, TextReview
from datamodules.text.tokenizer import load_tokenizer, padding_id
from datamodules.text.weights import weighted_sources

_REPEATS = "leaves_out_repeats"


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
        text: TextArguments,
    ) -> None:
        self.review = TextReview(text)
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
        self._tail: TailSplit | None = None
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

    def check_paths(self) -> None:
        for data in (*self._corpora, *self._evaluation_data.values()):
            refuse_missing(data)

    def check_settings(self, settings: Settings) -> None:
        self.review.check_drop(settings.drop)

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        # A checkpoint from before repeats were left out keeps its windows.
        return {_REPEATS: not restored.settings or _REPEATS in restored.metadata}

    def has_changed(self, prepared: Prepared) -> bool:
        return any(split.data.tokens.was_touched() for split in prepared.splits.values())

    def open(self, context: Context) -> Splits:
        report, self.cache = context.report, context.settings.cache
        options = [self.dtype, self.weights is None]
        found, self._source_counts = listed(self.cache, "files", options, report.ledger, self._find)
        self._refuse_unused_arguments([one for _, sources in found.values() for one in sources])
        splits: Any = {}
        for split, (name, sources) in found.items():
            if isinstance(sources[0], Origin):
                splits[split] = self._documents(split, name, sources, report)
            else:
                splits[split] = self._cutter(report).windows_of_files(split, sources)
        return splits

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return TokenViewer(items, self.tokenizer, self.seq_len)

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        return self.review.checks(viewer, context, self._is_held_out)

    def rows(self, items: Splits, context: Context) -> Splits:
        splits, cutter = dict(items), self._cutter(context.report)
        for split, documents in items.items():
            if isinstance(documents.data, Documents):
                splits[split] = cutter.windows_of_documents(split, documents)
        self._tail = None
        if isinstance(items["train"].data, Documents):
            self._tail = TailSplit(items["train"], context.metadata[_REPEATS], context.report)
            splits["train"] = replace(splits["train"], carve=self._tail.carve)
        return splits

    def notes(self, prepared: Prepared) -> Iterator[str]:
        if self.weights is not None:
            train = prepared.split("train")
            order = mixed_order(train.data, train.rows, self.weights, shuffle=False)
            yield from describe_mixture(train.data, order)
        if self._tail:
            yield from describe_overlap(self._tail.documents, prepared.viewer.items)

    def check_model(self, module: torch.nn.Module, prepared: Prepared) -> None:
        check_language_models(module)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data = prepared.split(split)
        limit = min(filter(None, (self.vocab_size, _vocabulary_of(run.model))), default=None)
        if limit != self.vocab_size:
            data.data.check_ids(limit, prepared.settings.cache)
        pad_id = 0 if self.tokenizer is None else padding_id(self.tokenizer)
        blocks = self.block_shuffle if split == "train" else None
        read_ahead = ReadAhead([data.data.windows], len(data.rows), blocks or 1)
        source = WindowSource(
            data.data, pad_id if pad_id < (limit or np.inf) else 0, limit, read_ahead
        )
        shuffle, stored = prepared.settings.shuffle, [data.data.windows.spans]
        order: Order | None = BlockShuffle(data.rows, blocks) if blocks and shuffle else None
        if split == "train" and self.weights is not None:
            order = mixed_order(data.data, data.rows, self.weights, shuffle)
        return Batches(source, order, stored=stored)

    def _find(self, ledger: Ledger) -> tuple[dict[str, tuple[str, inputs.Found]], list[int]]:
        """Each split's name in the cache and its files or origins, and `_source_counts`."""
        is_binary = self.dtype is not None
        corpora = [inputs.find(corpus, "train", is_binary, ledger) for corpus in self._corpora]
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
        named = {split: (inputs.source_name(*pair), pair[1]) for split, pair in found.items()}
        return named, [len(corpus["train"]) for corpus in corpora]

    def _is_held_out(self, documents: np.ndarray) -> np.ndarray:
        assert self._tail is not None
        return self._tail.is_held_out(documents)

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
        self, split: str, source: str, origins: Any, report: Report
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
        documents = tokeniser.open(f"{source} ({split})", origins, split, self.cache, report)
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

    def _cutter(self, report: Report) -> Cutter:
        return Cutter(
            seq_len=self.seq_len,
            isolate_documents=self.isolate_documents,
            dtype=self.dtype,
            vocab_size=self.vocab_size,
            stop_id=self._stop_id,
            source_counts=None if self.weights is None else self._source_counts,
            cache=self.cache,
            report=report,
        )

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
