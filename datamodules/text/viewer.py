"""Shows chats and documents to scorers and to the report."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from datamodules.cache import address_of
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Runs, Viewer
from datamodules.text.preview import loss_runs
from datamodules.text.quality.corpus import Corpus


class TextViewer(Viewer, ABC):
    """A subclass says where a row's tokens are."""

    is_text = True

    def __init__(self, items: Splits, tokenizer: Any) -> None:
        super().__init__(items)
        self.tokenizer = tokenizer

    @abstractmethod
    def corpus(self, split: SplitData[Any]) -> Corpus | None:
        """The texts of a split, or None if it holds bare token ids."""

    @abstractmethod
    def tokens(self, split: SplitData[Any], row: int) -> tuple[np.ndarray, np.ndarray]:
        """A row's ids, and whether each has loss."""

    def data(self, split: SplitData[Any], row: int) -> Any:
        return "".join(text for text, _ in self.runs(split, row))

    def runs(self, split: SplitData[Any], row: int) -> Runs:
        return self.decode(*self.tokens(split, row))

    def decode(self, ids: np.ndarray, has_loss: np.ndarray) -> Runs:
        if not len(ids):
            return []
        if self.tokenizer is None:
            return super().decode(ids, has_loss)
        return list(loss_runs(self.tokenizer, ids, has_loss))

    def stamp(self, split: SplitData[Any]) -> Any:
        corpus = self.corpus(split)
        return corpus and address_of(corpus.folder)
