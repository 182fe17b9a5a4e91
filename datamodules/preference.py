"""Pairs of a better and a worse reply, for DPO and its kin."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.base import BaseDataModule
from datamodules.loading.run import Run
from datamodules.loading.source import Split, Step
from datamodules.text.chat.properties import TemplateProperties
from datamodules.text.chat.tokens import Overlong
from datamodules.text.preference.kind import Pairs
from datamodules.text.review import TextArguments


class PreferenceDataModule(TemplateProperties, TextArguments, BaseDataModule):
    """Pairs of chats in the model's own template, with loss on what follows their shared prompt.

    A batch has the keys of a batch of chats. It holds the chosen chats first, and then the rejected
    ones in the same order. In training, `num_items_in_batch` is what to divide the sum of the
    pairs' losses by, for an exact gradient under accumulation and DDP.

    Args:
        data: JSONL, JSON, CSV or parquet (compressed too), a folder, a glob, a Hub name, a
            `datasets` object, a list of dicts, or a list of such sources.
        tokenizer: The model's Hub name or folder, or a tokenizer.
        max_length: The most tokens in each of a pair's two chats.
        packing: Lay a batch's chats end to end in one row, with no padding. The model must keep
            them apart by their positions, as most attention-only models do.
        clean: Drop exact duplicates, contradictory pairs and pairs with an empty reply. Pairs with
            equal replies or no shared prompt are always dropped.
        chat_template: A template in place of the tokenizer's, as `ChatSFTDataModule` takes it.
        chat_template_kwargs: Variables for the template, such as {"enable_thinking": False}.
        val: Validation data, in any form that `data` takes.
        test: Test data, likewise.
        weights: For each source in `data`, its share of the pairs in an epoch.
        columns: Your column for each of prompt, messages, chosen, rejected, input, system, history
            and tools that is not recognised, such as {"chosen": "winner", "rejected": "loser"}.
        roles: What your own roles mean, such as {"customer": "user"}. None drops their pairs.
        overlong: What becomes of a pair with a chat longer than `max_length`.
        max_lost: The share of reply tokens that `max_length` and the template may take before
            that is an error.
        convert: A function from a row of your own to one of the known shapes, or to None to leave
            the row out. It runs each time that the data is opened.
        batch_size: Pairs in a batch on each device, packed or not.
    """

    kind_type = Pairs
    location_arguments = (*BaseDataModule.location_arguments, "tokenizer", "chat_template")

    data: Any
    tokenizer: Any
    max_length: int = 2048
    packing: bool = False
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
    _: KW_ONLY
    convert: Callable[[Any], Any] | None = None
    batch_size: int = 8

    def each_pair_once(self, split: Split, rank: int = 0, world_size: int = 1) -> Iterator[Any]:
        """Batches with one rank's share of a split's pairs, whatever an epoch would draw.

        They are for work that is done once for each pair, such as scoring it by another model.
        """
        rows = self.prepared.split(split).rows.array()
        source = self._kind.batches(split, self.prepared, Run()).source
        longest_first = rows[np.argsort(-source.store.table["length"][rows], kind="stable")]
        own = longest_first[rank::world_size].astype(np.int64)
        for start in range(0, len(own), self.batch_size):
            batch_rows = own[start : start + self.batch_size]
            yield source.read(Step(batch_rows, batch_rows, split))
