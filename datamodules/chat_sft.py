"""Supervised fine-tuning on conversations."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any, get_args

from augment import TextAugmentation
from datamodules.base import BaseDataModule
from datamodules.common import checks
from datamodules.loading.source import Split
from datamodules.text.chat.kind import Chats
from datamodules.text.chat.properties import TemplateProperties
from datamodules.text.chat.templates.formatter import TrainOn
from datamodules.text.chat.tokens import Overlong
from datamodules.text.review import TextArguments


class ChatSFTDataModule(TemplateProperties, TextArguments, BaseDataModule):
    """Chats in the model's own template, with loss on the replies and their stop tokens.

    A batch is a dict for `model(**batch)`: `input_ids`, `labels`, and `attention_mask` (padded) or
    `position_ids` and `use_cache` (packed). In training it also has `num_items_in_batch`, which
    makes the model's loss exact under gradient accumulation and DDP.

    Args:
        data: JSONL, JSON, CSV or parquet (compressed too), a folder, a glob, a Hub name, a
            `datasets` object, a list of dicts, or a list of such sources.
        tokenizer: The model's Hub name or folder, a tokenizer, or a vision-language processor. With
            a processor, rows may hold pictures, and batches also have its `pixel_values`.
        max_length: The most tokens in a chat, and in a packed row.
        packing: Put several chats in a row. `batch_size` then counts rows. The model must keep
            them apart by their positions, as most attention-only models do.
        train_on: What has loss: every reply, the last reply, or all tokens.
        clean: Drop exact duplicates and chats with an empty reply. Rows that cannot be read or
            have no reply are always dropped.
        chat_template: In place of the tokenizer's template: "chatml", "llama3", another model's
            name, Jinja text or a .jinja file.
        chat_template_kwargs: Variables for the template, such as {"enable_thinking": False}.
        val: Validation data, in any form that `data` takes.
        test: Test data, likewise.
        weights: For each source in `data`, its share of the chats in an epoch.
        columns: Your column for each of messages, prompt, completion, input, system, history,
            reasoning, tools, documents and label that is not recognised, such as {"prompt": "ask"}.
        roles: What your own roles mean, such as {"customer": "user"}. None drops their chats.
        overlong: What becomes of a chat longer than `max_length`. "truncate" cuts it after the
            last reply that fits.
        max_lost: The share of reply tokens that `max_length` and the template may take before
            that is an error.
        augment: Text augmentations from `augment`. They reword user turns into extra training rows.
        variants: How many such rows to make of each chat.
        convert: A function from a row of your own to one of the known shapes, or to None to leave
            the row out. It runs each time that the data is opened.
        add_tokens: Add the template's markers that the tokenizer lacks to a copy of it, which is
            then `dm.tokenizer`. The model's embeddings must be resized to match.
        batch_size: Chats, or packed rows, in a batch on each device.
    """

    kind_type = Chats
    location_arguments = (*BaseDataModule.location_arguments, "tokenizer", "chat_template")

    data: Any
    tokenizer: Any
    max_length: int = 2048
    packing: bool = False
    train_on: TrainOn = "assistant"
    clean: bool = True
    chat_template: str | Path | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    val: Any = None
    test: Any = None
    weights: list[float] | None = None
    columns: dict[str, str] | None = None
    roles: dict[str, str | None] | None = None
    overlong: Overlong = "truncate"
    max_lost: float = 0.5
    augment: list[TextAugmentation] | None = None
    variants: int = 1
    _: KW_ONLY
    convert: Callable[[Any], Any] | None = None
    add_tokens: bool = True
    batch_size: int = 8

    def to_dataset(self, split: Split = "train") -> Any:
        """A `datasets.Dataset` of `input_ids` and `labels`, for TRL or the Hugging Face Trainer.

        It has a row for each sample, neither padded nor packed. With `weights`, the training rows
        are one epoch's draw.
        """
        checks.one_of("split", split, get_args(Split))
        return self._kind.to_dataset(split, self._prepared_for(split))
