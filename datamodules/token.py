"""Pretraining data: token files, or text that is tokenised once."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.files import number_type
from datamodules.arrays.read_ahead import ReadAhead
from datamodules.arrays.shard import allow_open_files
from datamodules.common import checks
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.loading.block_shuffle import BlockShuffle
from datamodules.loading.order import Order
from datamodules.loading.rows import Rows
from datamodules.loading.source import Source, Split
from datamodules.preparing.report import Report
from datamodules.preparing.split import hold_out_tail
from datamodules.preparing.split_data import Numbered, SplitData, Splits
from datamodules.sources.origins import Origin
from datamodules.text.pretraining import inputs
from datamodules.text.pretraining.documents import Documents
from datamodules.text.pretraining.files import flat_tokens, open_tokens
from datamodules.text.pretraining.source import Windows
from datamodules.text.pretraining.stream import Stream, starts_after
from datamodules.text.pretraining.text import TextPreparation
from datamodules.text.quality.corpus import Corpus
from datamodules.text.tokenizer import load_tokenizer, padding_id
from datamodules.text_base import TextDataModule

_PREVIEWED_TOKENS = 200


class TokenDataModule(TextDataModule):
    """Windows of `seq_len` tokens, as dicts for `model(**batch)`. The last ones are held out.

    A batch has `input_ids`, unshifted `labels`, and `attention_mask` or, with `isolate_documents`,
    `position_ids` and `use_cache`. In training it also has `num_items_in_batch`, which makes the
    model's loss exact under gradient accumulation and DDP.

    Args:
        data: Token ids in nanoGPT, llm.c, Megatron or .npy files or an array; or text in .txt,
            JSONL, CSV or parquet files, a `datasets` object or column, or a list. Also a folder,
            a glob, or a list of files.
        seq_len: The tokens in a window.
        tokenizer: A Hub name, a folder or a tokenizer. Text needs one.
        isolate_documents: Keep attention within each document. The model must keep them apart by
            their positions, as most attention-only models do.
        val: Validation data, in any form that `data` takes.
        test: Test data, likewise.
        dtype: The type of the ids in a file with no header. By default uint16, or uint32 if the
            vocabulary is too large for that.
        vocab_size: Ids from here on are an error. By default that of the tokenizer.
        eos_token_id: The token that ends a document. By default that of the tokenizer.
        text_column: The column with the text. By default a usual name, such as "text".
        separator: What parts the documents in a plain text file, such as a newline. By default
            only the stop token, written out, does.
        block_shuffle: For slow disks: shuffle blocks of this many windows, and the windows within
            each 64 blocks.
        batch_size: Windows a batch on each device.
    """

    location_arguments = (*TextDataModule.location_arguments, "tokenizer")

    def __init__(
        self,
        data: Any,
        seq_len: int,
        tokenizer: Any = None,
        isolate_documents: bool = False,
        val: Any = None,
        test: Any = None,
        dtype: Any = None,
        vocab_size: int | None = None,
        eos_token_id: int | None = None,
        text_column: str | None = None,
        separator: str | None = None,
        block_shuffle: int | None = None,
        batch_size: int = 8,
        **options: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, **options)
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

    def preview(self) -> str:
        part = self.parts["train"]
        row = int(part.rows.take(np.arange(1))[0])
        length = min(_PREVIEWED_TOKENS, part.data.lengths(np.array(row)))
        ids = part.data.between(row * self.seq_len, row * self.seq_len + length).tolist()
        shown = " ".join(map(str, ids)) if self.tokenizer is None else self.tokenizer.decode(ids)
        return f"{part.names[row]} begins:\n" + printable(shown, keep="\n\t")

    def setup(self, stage: str | None = None) -> None:
        if self._opened and any(part.data.tokens.was_touched() for part in self.parts.values()):
            self._opened = None
        super().setup(stage)

    def _open(self, report: Report) -> Splits:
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

    def _arrange(self, parts: Splits, report: Report) -> Splits:
        for split, part in parts.items():
            if isinstance(part.data, Documents):
                if split == "train":
                    self._kept_documents = part.rows
                kept = part.data.only(part.rows, self.cache)
                starts = kept.starts if self.isolate_documents else None
                stream = Stream(Column([kept.tokens]), self.seq_len, starts)
                parts[split] = self._windows(stream, split, f"{split}/window", report)
        return parts

    def _corpus(self, part: SplitData[Any]) -> Corpus | None:
        return part.data.corpus if isinstance(part.data, Documents) else None

    def _is_held_out(self, rows: np.ndarray) -> np.ndarray:
        documents = self._data().items["train"]
        kept, lengths = self._kept_documents.array(), documents.data.corpus.lengths
        starts = np.cumsum(np.append(0, lengths[kept]))[kept.searchsorted(rows)]
        return super()._is_held_out(starts // self.seq_len)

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
        return SplitData(stream, rows, names, fingerprint=stream.tokens.fingerprint)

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

    def _hold_out(self, whole: SplitData[Stream]) -> tuple[SplitData[Stream], SplitData[Stream]]:
        return hold_out_tail(whole, self.split_rule)

    def _order(self, split: Split, part: SplitData[Stream]) -> Order:
        if split == "train" and self.shuffle and self.block_shuffle:
            return BlockShuffle(part.rows, self.block_shuffle)
        return super()._order(split, part)

    def _source(self, split: Split, part: SplitData[Stream]) -> Source:
        limit = min(filter(None, (self.vocab_size, self._model_vocabulary())), default=None)
        if limit != self.vocab_size:
            part.data.check_ids(limit, self.cache)
        pad_id = 0 if self.tokenizer is None else padding_id(self.tokenizer)
        blocks = self.block_shuffle if split == "train" else None
        read_ahead = ReadAhead([part.data.windows], len(part.rows), blocks or 1)
        return Windows(part.data, pad_id if pad_id < (limit or np.inf) else 0, limit, read_ahead)

    def _model_vocabulary(self) -> int | None:
        """That of a Hugging Face model inside the Trainer's module."""
        module: Any = self.trainer.lightning_module if self.trainer else None
        for model in module.modules() if module else ():
            if hasattr(model, "get_input_embeddings"):
                return getattr(model.get_input_embeddings(), "num_embeddings", None)
        return None
