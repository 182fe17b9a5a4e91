"""Pairs of a better and a worse reply, for DPO and similar methods."""

from collections.abc import Iterator
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from datamodules.base import BaseDataModule
from datamodules.loading.run import Run
from datamodules.loading.source import Split, Step
from datamodules.preparing.split_columns import SplitArguments
from datamodules.text.chat.arguments import ChatArguments
from datamodules.text.chat.kind import Pairs
from datamodules.text.chat.vocabulary import TemplateProperties
from datamodules.text.quality.checks import TextArguments


class PreferenceDataModule(
    TemplateProperties, ChatArguments, SplitArguments, TextArguments, BaseDataModule
):
    """Pairs of chats in the model's own template, with loss on what follows their shared prompt.

    A batch has the keys of a batch of chats. It holds the chosen chats first, and then the rejected
    ones in the same order. In training, `num_items_in_batch` is what to divide the sum of the
    pairs' losses by, for an exact gradient under accumulation and DDP.

    Args:
        max_length: The most tokens in each of a pair's two chats.
        packing: Lay a batch's chats end to end in one row, with no padding. The model must keep
            them apart by their positions, as most attention-only models do.
        clean: Drop exact duplicates, contradictory pairs and pairs with an empty reply. Pairs with
            equal replies or no shared prompt are always dropped.
        columns: Your own column names, such as {"chosen": "winner", "rejected": "loser"}. The keys
            are prompt, messages, chosen, rejected, input, system, history and tools.
        overlong: Whether to "truncate" or "drop" a pair with a chat longer than `max_length`.
        batch_size: Pairs in a batch on each device, packed or not.
    """

    kind_type = Pairs
    side_arguments = ("tokenizer", "chat_template")

    _: KW_ONLY
    batch_size: int = 8

    def each_pair_once(self, split: Split, rank: int = 0, world_size: int = 1) -> Iterator[Any]:
        """Batches with one rank's share of a split's pairs, whatever an epoch would draw.

        They are for work that is done once for each pair, such as scoring it by another model.
        """
        rows = self.prepared.split(split).rows.array()
        source = self._data_state.kind.batches(split, self.prepared, Run()).source
        longest_first = rows[np.argsort(-source.store.table["length"][rows], kind="stable")]
        own = longest_first[rank::world_size].astype(np.int64)
        for start in range(0, len(own), self.batch_size):
            batch_rows = own[start : start + self.batch_size]
            yield source.read(Step(batch_rows, batch_rows, split))
