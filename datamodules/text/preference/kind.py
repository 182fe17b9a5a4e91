"""Preference pairs as a kind of data."""

from dataclasses import replace

from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches, Context, Prepared
from datamodules.preparing.split_data import Splits
from datamodules.preparing.viewer import Viewer
from datamodules.text.chat.arguments import ChatArguments
from datamodules.text.chat.kind import Chats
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

    def __init__(self, given: ChatArguments, text: TextArguments) -> None:
        super().__init__(given, text)
        # Pairs are packed a batch at a time, so they need none of the chats' packed rows.
        self.packs_batches, self.packing = self.packing, False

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
