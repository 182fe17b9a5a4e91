"""Pretraining data: token files, or text that is tokenised once."""

from dataclasses import KW_ONLY
from typing import Any

from datamodules.base import BaseDataModule
from datamodules.preparing.arguments import in_use
from datamodules.preparing.split_columns import SplitArguments
from datamodules.text.pretraining.kind import Tokens
from datamodules.text.quality.checks import TextArguments


class TokenDataModule(SplitArguments, TextArguments, BaseDataModule):
    """Text or token files for pretraining, cut into windows of `seq_len` tokens.

    The last windows are held out for validation. A batch is a dict for `model(**batch)`.
    It has `input_ids`, unshifted `labels`, and `attention_mask` or, with `isolate_documents`,
    `position_ids` and `use_cache`. In training it also has `num_items_in_batch`, which makes the
    model's loss exact under gradient accumulation and DDP.

    Args:
        data: Token ids in nanoGPT, llm.c, Megatron, lit-gpt or .npy files or an array; or text in
            .txt, JSONL, CSV or parquet files, a `datasets` object or column, or a list. Also a
            folder, a glob, or a list of files.
        seq_len: The tokens in a window.
        tokenizer: A Hub name, a folder or a tokenizer. Text needs one.
        isolate_documents: Keep attention within each document. The model must keep them apart by
            their positions, as most attention-only models do.
        val: Validation data, in any form that `data` takes.
        test: Test data, in any form that `data` takes.
        dtype: The type of the ids in a file with no header. By default uint16, or uint32 if the
            vocabulary is too large for that.
        vocab_size: An id of this size or more is an error. By default the tokenizer's size.
        eos_token_id: The token that ends a document. By default that of the tokenizer.
        text_column: The column with the text. By default a usual name, such as "text".
        separator: The text between documents in a plain text file, such as a newline. By default
            only the stop token, written out, separates them.
        block_shuffle: For slow disks: shuffle blocks of this many windows, and the windows within
            each 64 blocks.
        weights: For each corpus in the list `data`, its share of the tokens in an epoch. Each
            corpus then gives its own last windows for validation.
        column_names: The names of the columns of a CSV or TSV file that has no header.
        batch_size: Windows in a batch on each device.
    """

    kind_type = Tokens
    side_arguments = ("tokenizer",)

    data: Any
    seq_len: int
    tokenizer: Any = None
    isolate_documents: bool = False
    val: Any = None
    test: Any = None
    dtype: Any = None
    vocab_size: int | None = None
    eos_token_id: int | None = None
    text_column: str | None = None
    separator: str | None = None
    block_shuffle: int | None = None
    _: KW_ONLY
    weights: list[float] | None = None
    column_names: list[str] | None = None
    batch_size: int = 8

    @in_use("tokenizer")
    def _tokenizer(self) -> Any:
        return self._data_state.kind.tokenizer

    @in_use("vocab_size")
    def _vocab_size(self) -> int | None:
        return self._data_state.kind.vocab_size

    @in_use("eos_token_id")
    def _eos_token_id(self) -> int | None:
        return self._data_state.kind.eos_token_id
