"""Preference pairs as a kind of data."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules.common import checks
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches, Context, Prepared
from datamodules.preparing.split_data import Splits
from datamodules.preparing.viewer import Viewer
from datamodules.text.chat.kind import Chats
from datamodules.text.chat.tokens import Overlong
from datamodules.text.preference.findings import (
    CONTRADICTORY,
    LENGTH_BIAS,
    flag_length_bias,
    without_contradictions,
)
from datamodules.text.preference.preparation import PairPreparation
from datamodules.text.preference.source import PairSource
from datamodules.text.preference.store import PairStore
from datamodules.text.preference.viewer import PairViewer
from datamodules.text.review import TextArguments
from datamodules.text.tokenizer import padding_id


class Pairs(Chats):
    """A split's data is a `PairStore`, and its rows are pairs, packed or not."""

    flag_kinds = (*Chats.flag_kinds, CONTRADICTORY, LENGTH_BIAS)
    preparation_type = PairPreparation
    store_type = PairStore
    takes_pictures = False

    def __init__(
        self,
        data: Any,
        tokenizer: Any,
        max_length: int,
        packing: bool,
        clean: bool,
        chat_template: str | Path | None,
        chat_template_kwargs: dict[str, Any] | None,
        val: Any,
        test: Any,
        weights: list[float] | None,
        columns: dict[str, str] | None,
        roles: dict[str, str | None] | None,
        overlong: Overlong,
        max_lost: float,
        convert: Callable[[Any], Any] | None,
        text: TextArguments,
    ) -> None:
        # Pairs are packed a batch at a time, so they need none of the chats' packed rows.
        self.packs_batches = checks.switch("packing", packing)
        super().__init__(
            data=data,
            tokenizer=tokenizer,
            max_length=max_length,
            packing=False,
            train_on="assistant",
            clean=clean,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            val=val,
            test=test,
            weights=weights,
            columns=columns,
            roles=roles,
            overlong=overlong,
            max_lost=max_lost,
            augment=None,
            variants=1,
            convert=convert,
            text=text,
        )

    def open(self, context: Context) -> Splits:
        splits = {
            split: without_contradictions(data, split, self.clean, context.report)
            for split, data in super().open(context).items()
        }
        flag_length_bias(splits["train"], context.report)
        return splits

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return PairViewer(items, self.tokenizer, self.max_length, self.clean, self.train_on)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        store, pad_id = prepared.split(split).data, padding_id(self.tokenizer)
        source = PairSource(store, pad_id, self.max_length, self.packs_batches)
        return replace(super().batches(split, prepared, run), source=source)
