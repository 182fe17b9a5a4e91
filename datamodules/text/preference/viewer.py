"""Shows pairs: the chosen chat and then the rejected one."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.common.plain_text import printable
from datamodules.preparing.split_data import SplitData
from datamodules.preparing.viewer import Histogram, Runs, sample_rows
from datamodules.text import preview
from datamodules.text.chat.viewer import ChatViewer
from datamodules.text.preference.store import PairStore

_PREVIEWED_PAIRS = 2


class PairViewer(ChatViewer):
    noun = "pairs"

    def runs(self, split: SplitData[PairStore], row: int) -> Runs:
        runs = []
        for side, ids, has_loss in _sides(split.data, row):
            runs += [(f"\n[{side}]\n", False), *self.decode(ids, has_loss)]
        return runs

    def histograms(self) -> Iterator[Histogram]:
        train = self.items["train"]
        pairs = train.data.pairs[sample_rows(train)]
        chosen, rejected = pairs["reply_lengths"].T
        limit = "max_length", self.max_length
        yield Histogram("Tokens in a pair's longer chat", pairs["lengths"].max(1), limit)
        yield Histogram("Tokens in the chosen reply", chosen)
        yield Histogram("Tokens in the rejected reply", rejected)

    def preview(self, train: SplitData[Any]) -> str:
        shown = [preview.legend()]
        for row in train.rows.take(np.arange(min(_PREVIEWED_PAIRS, len(train.rows)))):
            for side, ids, has_loss in _sides(train.data, row):
                counts = f"{len(ids)} tokens, {has_loss.sum()} with loss"
                text = preview.coloured(self.tokenizer, ids, has_loss)
                shown.append(f"{printable(train.names[row])}, {side}: {counts}\n{text}")
        return "\n\n".join(shown)


def _sides(store: PairStore, row: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    ids, has_loss, (length, _) = store.read_chats(np.array([row]))
    yield "chosen", ids[:length], has_loss[:length]
    yield "rejected", ids[length:], has_loss[length:]
