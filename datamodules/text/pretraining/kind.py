"""Pretraining tokens as a kind of data."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any, get_args

import numpy as np
import torch

from datamodules.arrays.column import Column
from datamodules.arrays.files import number_type
from datamodules.arrays.shard import Shard
from datamodules.arrays.stored import listed_shards
from datamodules.cache import Cache
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.order import BlockShuffle, Order
from datamodules.loading.rows import Rows
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.copies import GROUP_FLAGS
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split import hold_out_validation
from datamodules.preparing.split_columns import SplitArguments
from datamodules.preparing.split_data import Identities, Numbered, SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.readers.origins import Origin
from datamodules.sources.ledger import Ledger
from datamodules.text.inputs import Found, Inputs
from datamodules.text.model_checks.watcher import check_language_models, vocabulary_size
from datamodules.text.pretraining import inputs
from datamodules.text.pretraining.documents import (
    EMPTY,
    DocumentBuilder,
    DocumentStore,
    is_plain_text,
)
from datamodules.text.pretraining.files import TokenFile, open_tokens
from datamodules.text.pretraining.windows import (
    IsolatingSource,
    Stream,
    TokenWindows,
    WindowSource,
    starts_after,
    tail_without_repeats,
)
from datamodules.text.quality.checks import OVERLAP, THRESHOLDS, TextArguments, TextReview
from datamodules.text.split_cells import SplitCells
from datamodules.text.store import usable_records
from datamodules.text.tokenizer import load_tokenizer, padding_id
from datamodules.text.viewer import TextViewer

Documents = SplitData[DocumentStore]
Windows = SplitData[TokenWindows]


class Tokens(Kind):
    """Items are documents, or the windows of a token file. Rows are always windows."""

    flag_kinds = (*THRESHOLDS, *GROUP_FLAGS)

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
        column_names: list[str] | None,
        separator: str | None,
        block_shuffle: int | None,
        weights: list[float] | None,
        text: TextArguments,
        split_arguments: SplitArguments,
    ) -> None:
        self.review = TextReview(text)
        self.seq_len = checks.whole_number("seq_len", seq_len, least=2)
        self.isolate_documents = checks.switch("isolate_documents", isolate_documents)
        self.dtype = None if dtype is None else number_type("dtype", dtype)
        self.block_shuffle = checks.optional_whole_number("block_shuffle", block_shuffle)
        if not isinstance(separator, str | None):
            raise DataError(f"separator must be text, not {separator!r}.")
        self.text_column, self.column_names, self.separator = text_column, column_names, separator
        self._vocab_size = checks.optional_whole_number("vocab_size", vocab_size)
        self._eos_token_id = checks.optional_whole_number("eos_token_id", eos_token_id, least=0)
        self._tokenizer, self._split_arguments = tokenizer, split_arguments
        adapt = partial(inputs.checked_data, text_column=text_column)
        self._inputs = Inputs(data, weights, {"val": val, "test": test}, adapt)
        if weights is not None and block_shuffle:
            raise DataError("weights draw single windows, so leave block_shuffle out.")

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
        self._inputs.check_paths()

    def check_settings(self, settings: Settings) -> None:
        self.review.check_drop(settings.drop)

    def has_changed(self, prepared: Prepared) -> bool:
        return any(split.data.tokens.was_touched() for split in prepared.splits.values())

    def open(self, context: Context) -> Splits:
        cache, ledger = context.settings.cache, context.report.ledger
        finder = partial(inputs.find, column_names=self.column_names)
        found = self._inputs.find(cache, ledger, finder, self.column_names)
        if "val" in found and "val" not in self._inputs.others:
            inputs.refuse_partial_validation(found["train"], found["val"].sources)
        files = self._token_files(found, cache, ledger)
        texts = {split: own for split, own in found.items() if split not in files}
        self._refuse_unused_arguments(found["train"], texts, bool(files))
        splits: dict[Any, Any] = self._documents(texts, context) if texts else {}
        if "val" not in found and (marked := splits.get("val")):  # A column says which rows.
            validated = np.unique(marked.data.sources()[marked.rows.array()]).tolist()
            inputs.refuse_partial_validation(found["train"], validated)
        for split, own in files.items():
            sources = found[split].sources if split == "train" else [0] * len(own)
            corpora = groupby(zip(sources, own, strict=True), lambda pair: pair[0])
            streams = [self._stream(split, [f for _, f in some], context) for _, some in corpora]
            splits[split] = self._windows(streams, split, split, context)
        return {split: splits[split] for split in get_args(Split) if split in splits}

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return TextViewer(items, self.tokenizer, ("seq_len", self.seq_len))

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        return self.review.checks(viewer, context)

    def rows(self, items: Splits, context: Context) -> Splits:
        splits = dict(items)
        for split, part in items.items():
            if not isinstance(part.data, DocumentStore):
                continue
            if split == "train" and "val" not in items:
                splits[split] = self._windows_to_split(part, context)
            else:
                streams = self._streams_of(part, split, context)
                splits[split] = self._windows(streams, split, f"{split}/window", context)
        return splits

    def notes(self, prepared: Prepared) -> Iterator[str]:
        if self._inputs.weights is not None:
            train = prepared.split("train")
            order = self._inputs.order(train.rows, train.data.sources(), shuffle=False)
            yield from self._inputs.describe(order, "window")

    def check_model(self, module: torch.nn.Module, prepared: Prepared) -> None:
        check_language_models(module)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        part, shuffle = prepared.split(split), prepared.settings.shuffle
        model_size = None if run.model is None else vocabulary_size(run.model)
        limit = min(filter(None, (self.vocab_size, model_size)), default=None)
        if limit != self.vocab_size:
            part.data.check_ids(limit, prepared.settings.cache)
        pad_id = 0 if self.tokenizer is None else padding_id(self.tokenizer)
        source_type = IsolatingSource if self.isolate_documents else WindowSource
        source = source_type(part.data, pad_id if pad_id < (limit or np.inf) else 0, limit)
        order: Order | None = None
        if split == "train" and self._inputs.weights is not None:
            order = self._inputs.order(part.rows, part.data.sources(), shuffle)
        elif split == "train" and shuffle and self.block_shuffle:
            order = BlockShuffle(part.rows, self.block_shuffle)
        return Batches(source, order, stored=[part.data.windows.spans])

    def _refuse_unused_arguments(
        self, train: Found, texts: Mapping[str, Found], has_ids: bool
    ) -> None:
        are_plain = {
            split: {is_plain_text(origin, self.column_names) for origin in own.origins}
            for split, own in texts.items()
        }
        anywhere, rows = set().union(*are_plain.values()), "rows with columns"
        arguments = [
            ("dtype", self.dtype, has_ids, "token files"),
            ("separator", self.separator, True in anywhere, "plain text files"),
            ("text_column", self.text_column, False in anywhere, rows),
            ("column_names", self.column_names, False in anywhere, rows),
        ]
        for name, value in vars(self._split_arguments).items():
            arguments.append((name, value, False in are_plain.get("train", ()), rows))
        for name, value, is_used, what in arguments:
            if value is not None and not is_used:
                raise DataError(
                    f"{name} is for {what}, but the data ({train.origins[0].name}) has none. "
                    f"Leave {name} out."
                )

    def _documents(self, found: Mapping[str, Found], context: Context) -> Splits:
        settings, report = context.settings, context.report
        if self.tokenizer is None:
            raise DataError(
                f"{next(iter(found.values())).origins[0].name} is taken for text, which needs a "
                "tokenizer. If it holds token ids, give their dtype."
            )
        cells = SplitCells(self._split_arguments, [*settings.ignore, self.text_column or ""])
        builder = DocumentBuilder(
            tokenizer=self.tokenizer,
            stop_id=self._stop_id(),
            column=self.text_column,
            column_names=self.column_names,
            separator=self.separator,
            ignore=settings.ignore,
            cells=cells,
        )
        stores = {
            split: DocumentStore(builder.open(settings.cache, split, own), own)
            for split, own in found.items()
        }
        identities = partial(Identities, drop_copies=False, leak_flag=OVERLAP, noun="text")
        splits = usable_records(stores, cells, identities, _advice, report)
        for store in stores.values():
            store.note_columns(report.ledger)
        for split, part in splits.items():
            report.refuse_heavy_loss(split, len(part.rows))
            if not len(part.rows):
                raise DataError(f"{part.data.name} holds no text. Check the path and text_column.")
        if "train" in found:
            self._refuse_unseparated_text(found["train"].origins, len(splits["train"].rows))
        return splits

    def _refuse_unseparated_text(self, origins: list[Origin], documents: int) -> None:
        """Raises if plain text files should have been cut into documents, but none was."""
        name, are_plain = origins[0].name, all(is_plain_text(o, self.column_names) for o in origins)
        if documents > len(origins) or not are_plain:
            return
        # A shell passes on "\n" as a backslash and a letter.
        if self.separator and (documents == 1 or "\\" in self.separator):
            raise DataError(
                f"separator is {self.separator!r}, which separates nothing in {name}. In a "
                "shell, write a newline as $'\\n'."
            )
        if self.isolate_documents and documents == 1:
            raise DataError(
                f"isolate_documents would isolate nothing, since {name} is one document. "
                "Pass the separator that lies between its documents."
            )

    def _windows_to_split(self, documents: Documents, context: Context) -> Windows:
        """The tail is held out, unless the documents have groups or folds. Then those decide."""
        report, rule, prefix = context.report, context.settings.split_rule, "train/window"
        assert documents.identities is not None
        if documents.identities.groups is None and documents.folds is None:
            whole = self._windows(
                self._streams_of(documents, "train", context), "train", prefix, context
            )
            return replace(whole, carve=partial(tail_without_repeats, documents, report))
        train, val = hold_out_validation(documents, rule, report)
        trained = self._streams_of(train, "train", context)
        held_out = self._streams_of(val, "val", context) if len(val.rows) else []
        whole = self._windows([*trained, *held_out], "train", prefix, context)
        border = int(whole.data.first_rows[len(trained)])
        sides = whole.only(Rows(border)), whole.only(Rows(len(whole.rows), border))
        return replace(whole, carve=lambda *_: sides)

    def _streams_of(self, documents: Documents, split: str, context: Context) -> list[Stream]:
        """One for each corpus of the training split, and one for all of any other."""
        store, rows, streams = documents.data, documents.rows.array(), []
        corpora = [rows]
        if split == "train" and self._inputs.weights is not None:
            firsts = store.sources()[rows].searchsorted(np.arange(1, len(self._inputs.weights)))
            corpora = np.split(rows, firsts)
        for number, own in enumerate(corpora, 1):
            if not len(own):
                raise DataError(f"Corpus {number} has a weight but no documents. Remove it.")
            tokens, lengths = store.tokens_of(own, context.settings.cache), store.lengths[own]
            if len(corpora) > 1:
                tokens = tokens.view(tokens.array, self._inputs.source_names()[number - 1])
            starts = np.cumsum(lengths, dtype=np.int64) - lengths
            streams.append(Stream(Column([tokens]), starts, own))
        return streams

    def _token_files(
        self, found: Mapping[str, Found], cache: Cache, ledger: Ledger
    ) -> dict[str, list[TokenFile]]:
        """Those of each split that holds ids. The cache lists them, to stand in for the source."""
        dtype, vocab_size = self.dtype, self.vocab_size

        def look(ledger: Ledger) -> tuple[Any, list[Shard]]:
            details: dict[str, list[Any]] = {}
            shards: list[Shard] = []
            for split, own in found.items():
                if inputs.hold_ids(own.origins, is_binary=dtype is not None):
                    sources = map(inputs.file_or_array, own.origins)
                    files = [open_tokens(one, dtype, vocab_size, cache, ledger) for one in sources]
                    details[split] = [[file.index is not None, file.filler] for file in files]
                    shards += [s for f in files for s in (f.shard, f.index) if s is not None]
            return details, shards

        # Without a header, the size of the vocabulary decides the type of the ids.
        options = [str(dtype), (vocab_size or 0) > 2**16, self._inputs.weights is None]
        details, shards = listed_shards(cache, "token files", options, ledger, look)
        take = iter(shards).__next__
        return {
            split: [
                TokenFile(take(), take() if indexed else None, filler) for indexed, filler in own
            ]
            for split, own in details.items()
        }

    def _stream(self, split: str, files: list[TokenFile], context: Context) -> Stream:
        report, tokens = context.report, Column([file.shard for file in files])
        report.add(EMPTY, "skipped", split, tokens.empty_shards, "it has no tokens")
        if filler := sum(file.filler for file in files):
            report.note(f"{split}: {filler:,} tokens that only fill up a file are left out.")
        if not self.isolate_documents:
            return Stream(tokens)
        if all(file.index is not None for file in files):
            firsts = accumulate((len(file.shard) for file in files), initial=0)
            each = [at + file.indexed_starts() for at, file in zip(firsts, files, strict=False)]
            return Stream(tokens, np.unique(np.concatenate(each)))
        starts = starts_after(tokens, self._stop_id(), context.settings.cache)
        if not len(starts):
            lack = f"the stop id {self._stop_id():,} never occurs in {tokens.name}"
            if split == "train":
                raise DataError(
                    f"isolate_documents would isolate nothing, since {lack}. Pass the id that ends "
                    "its documents as eos_token_id."
                )
            report.note(f"{split} is one document, since {lack}.")
        return Stream(tokens, starts)

    def _windows(self, streams: list[Stream], split: str, prefix: str, context: Context) -> Windows:
        data, report = TokenWindows(streams, self.seq_len), context.report
        data.check_ids(self.vocab_size, context.settings.cache)
        report.note(f"{split}: {len(data.tokens):,} tokens in windows of {self.seq_len:,}.")
        is_mixture = split == "train" and self._inputs.weights is not None
        first_rows = data.first_rows[:-1].tolist() if is_mixture or len(streams) > 1 else []
        for stream in streams:
            if len(stream.tokens) % self.seq_len == 1:
                last = stream.tokens.name if first_rows else f"{prefix}/{len(data)}"
                report.add("lone token", "cut", split, [last], "a window of one token has no loss")
        return SplitData(
            data,
            Rows(len(data)),
            Numbered(prefix, len(data)),
            fingerprint=data.tokens.fingerprint + "".join(f" {row}" for row in first_rows),
            hold_out="tail",
            corpus_starts=first_rows,
        )

    def _stop_id(self) -> int:
        if self.eos_token_id is None:
            raise DataError(
                "Nothing says which token ends a document. Give eos_token_id, or a tokenizer "
                "that has one."
            )
        return self.eos_token_id


def _advice(kind: str) -> dict[str, Any]:
    remedy = "Fix them, or name the right column in text_column."
    return {"action": "skipped"} if kind == EMPTY else {"remedy": remedy}
