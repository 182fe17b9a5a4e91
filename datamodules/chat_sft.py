"""Supervised fine-tuning on conversations."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, get_args

from augment import TextAugmentation
from datamodules.base import BaseDataModule
from datamodules.common import checks
from datamodules.loading.source import Split
from datamodules.preparing.split_columns import SplitArguments
from datamodules.text.chat.arguments import ChatArguments
from datamodules.text.chat.kind import Chats
from datamodules.text.chat.templates.formatter import TrainOn
from datamodules.text.chat.vocabulary import TemplateProperties
from datamodules.text.quality.checks import TextArguments


class ChatSFTDataModule(
    TemplateProperties, ChatArguments, SplitArguments, TextArguments, BaseDataModule
):
    """Chats in the model's own template, with loss on the replies and their stop tokens.

    A batch is a dict for `model(**batch)`: `input_ids`, `labels`, and `attention_mask` (padded) or
    `position_ids` and `use_cache` (packed). In training it also has `num_items_in_batch`, which
    makes the model's loss exact under gradient accumulation and DDP.

    Args:
        tokenizer: The model's Hub name or folder, a tokenizer, or a vision-language processor. With
            a processor, rows may hold pictures, and batches also have its `pixel_values`.
        max_length: The most tokens in a chat, and in a packed row.
        packing: Put several chats in a row. `batch_size` then counts rows. The model must keep
            them apart by their positions, as most attention-only models do.
        train_on: What has loss: every reply ("assistant"), the "last" reply, or "all" tokens.
        clean: Drop exact duplicates and chats with an empty reply. Rows that cannot be read or
            have no reply are always dropped.
        columns: Your own column names, such as {"prompt": "ask"}. The keys are messages, prompt,
            completion, input, system, history, reasoning, tools, documents and label.
        overlong: What happens to a chat longer than `max_length`. "truncate" cuts it after the
            last reply that fits, and "drop" leaves it out.
        augment: Text augmentations from `augment`. They reword user turns into extra training rows.
        variants: How many reworded copies to make of each chat, at most.
        batch_size: Chats, or packed rows, in a batch on each device.
    """

    kind_type = Chats
    side_arguments = ("tokenizer", "chat_template")
    placed_after: ClassVar[dict[str, str]] = {
        "train_on": "packing",
        "augment": "max_lost",
        "variants": "augment",
    }

    train_on: TrainOn = "assistant"
    augment: list[TextAugmentation] | None = None
    variants: int = 1
    _: KW_ONLY
    batch_size: int = 8

    def to_dataset(self, split: Split = "train") -> Any:
        """A `datasets.Dataset` of `input_ids` and `labels`, for TRL or the Hugging Face Trainer.

        It has a row for each sample, neither padded nor packed. With `weights`, the training rows
        are one epoch's draw.
        """
        checks.one_of("split", split, get_args(Split))
        return self._data_state.kind.to_dataset(split, self._data_state.prepared_for(split))
