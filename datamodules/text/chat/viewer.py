"""Shows chats, with the tokens that have loss picked out."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.common.plain_text import printable
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Histogram, Runs, sample_rows
from datamodules.text import preview
from datamodules.text.chat.store import ChatStore
from datamodules.text.quality.corpus import Corpus
from datamodules.text.viewer import TextViewer

_PREVIEWED_CHATS = 3
_PICTURE_TOKENS = re.compile(r"(?:<[^<>\s]+>\n*){8,}")


class ChatViewer(TextViewer):
    noun = "chats"
    highlights_loss = True

    def __init__(
        self,
        items: Splits,
        tokenizer: Any,
        max_length: int,
        clean: bool,
        train_on: str,
        pictures: Any = None,
    ) -> None:
        super().__init__(items, tokenizer)
        self.max_length, self.clean, self.train_on = max_length, clean, train_on
        self._pictures = pictures

    def pictures(self, split: SplitData[ChatStore], row: int) -> list[np.ndarray]:
        if self._pictures is None:
            return []
        return self._pictures.first_few(split.data.pictures_of(np.array([row])))

    def decode(self, ids: np.ndarray, has_loss: np.ndarray) -> Runs:
        runs = super().decode(ids, has_loss)
        if self._pictures is None:
            return runs
        return [(_PICTURE_TOKENS.sub("[picture]", text), flag) for text, flag in runs]

    def corpus(self, split: SplitData[ChatStore]) -> Corpus:
        return split.data.corpus(with_repeats=not self.clean, with_loss=self.train_on != "all")

    def tokens(self, split: SplitData[ChatStore], row: int) -> tuple[np.ndarray, np.ndarray]:
        return split.data.read(np.array([row]))[:2]

    def histograms(self) -> Iterator[Histogram]:
        train = self.items["train"]
        table = train.data.table[sample_rows(train)]
        yield Histogram("Tokens in a chat", table["full_length"], ("max_length", self.max_length))
        yield Histogram("Tokens with loss in a chat", table["loss_tokens"])
        yield Histogram("Share of a chat with loss", table["loss_tokens"] / table["length"])

    def preview(self, train: SplitData[ChatStore]) -> str:
        shown = [preview.legend()]
        for row in train.rows.take(np.arange(min(_PREVIEWED_CHATS, len(train.rows)))):
            ids, has_loss = self.tokens(train, row)
            title = f"{printable(train.names[row])}: {len(ids)} tokens, {has_loss.sum()} with loss"
            shown.append(f"{title}\n{preview.coloured(self.tokenizer, ids, has_loss)}")
        return "\n\n".join(shown)
