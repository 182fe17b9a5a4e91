"""Decides what a split's batches are read from, and in which order."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from datamodules.loading.hashing import derive_key
from datamodules.loading.order import ByQuota, EveryRow
from datamodules.loading.rows import Rows
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches
from datamodules.preparing.split_data import SplitData
from datamodules.text.chat.mixture import Mixture
from datamodules.text.chat.sources import ChatSource, PackedChats, PaddedChats
from datamodules.text.chat.store import ChatStore

if TYPE_CHECKING:
    from datamodules.text.chat.pictures.store import PictureStore


@dataclass
class Batcher:
    """It lasts as long as the data is open, and packs each split once."""

    pad_id: int
    max_length: int
    packing: bool
    mixture: Mixture
    pictures: "PictureStore | None"
    _packed: dict[Split, PackedChats] = field(default_factory=dict)

    def batches(
        self, split: Split, chats: SplitData[ChatStore], shuffle: bool, world_size: int
    ) -> Batches:
        is_training = split == "train"
        source: ChatSource = PaddedChats(chats.data, self.pad_id, self.max_length)
        rows, groups = chats.rows, None
        if self.packing and split != "predict":
            source = self.pack(split, chats, 1 if is_training else world_size)
            rows, groups = Rows(len(source.groups)), source.groups
        if self.pictures:
            source.show(self.pictures)
        if not is_training or self.mixture.weights is None:
            return Batches(source, EveryRow(rows, is_training and shuffle), stored=[source.spans])
        strata = self.mixture.sources_of(chats.data) if groups is None else groups
        quotas = self.mixture.quotas(chats, rows, strata)
        return Batches(source, ByQuota(rows, strata, quotas, shuffle), stored=[source.spans])

    def chats_in_an_epoch(self, split: Split, chats: SplitData[ChatStore], seed: int) -> np.ndarray:
        """The store's rows, unshuffled. With weights, those for training are one epoch's draw."""
        if split != "train" or self.mixture.weights is None:
            return chats.rows.array()
        sources = self.mixture.sources_of(chats.data)
        quotas = self.mixture.quotas(chats, chats.rows, sources)
        order = ByQuota(chats.rows, sources, quotas, shuffle=False)
        return order.for_epoch(derive_key(seed))(np.arange(len(order)))

    def pack(self, split: Split, chats: SplitData[ChatStore], least_rows: int = 1) -> PackedChats:
        """In evaluation, `least_rows` gives every rank a row."""
        store, rows = chats.data, chats.rows.array()
        pack = partial(PackedChats, store, self.pad_id, self.max_length, rows)
        if self.pictures:
            from datamodules.text.chat.pictures.batches import picture_layouts

            pack = partial(pack, layouts=picture_layouts(store, rows, self.pictures))
        if split not in self._packed:
            is_training = split == "train"
            sources = self.mixture.sources_of(store)[rows] if is_training else np.zeros_like(rows)
            self._packed[split] = pack(sources)
        if len(self._packed[split].groups) < least_rows:
            return pack(np.arange(len(rows)) % least_rows)
        return self._packed[split]
