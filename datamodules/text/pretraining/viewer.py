"""Shows documents, or the windows of a token file."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.common.plain_text import printable
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Histogram, sample_rows
from datamodules.text.pretraining.documents import Documents
from datamodules.text.quality.corpus import Corpus
from datamodules.text.viewer import TextViewer

_PREVIEWED_TOKENS, _SAMPLED_WINDOWS = 200, 256


class TokenViewer(TextViewer):
    def __init__(self, items: Splits, tokenizer: Any, seq_len: int) -> None:
        super().__init__(items, tokenizer)
        self.seq_len = seq_len
        self.noun = "documents" if self.corpus(items["train"]) else "windows"

    def corpus(self, split: SplitData[Any]) -> Corpus | None:
        return split.data.corpus if isinstance(split.data, Documents) else None

    def tokens(self, split: SplitData[Any], row: int) -> tuple[np.ndarray, np.ndarray]:
        if corpus := self.corpus(split):
            return corpus.read(row)
        ids = split.data.windows.take(np.array([row]))[0][: split.data.lengths(np.array(row))]
        return ids, np.ones(len(ids), bool)

    def data(self, split: SplitData[Any], row: int) -> Any:
        if self.corpus(split) is None:
            return self.tokens(split, row)[0].astype(np.int64)
        return super().data(split, row)

    def histograms(self) -> Iterator[Histogram]:
        train = self.items["train"]
        if corpus := self.corpus(train):
            lengths = corpus.lengths[sample_rows(train)]
            yield Histogram("Tokens in a document", lengths, ("seq_len", self.seq_len))
            return
        ids = [self.tokens(train, row)[0] for row in sample_rows(train, _SAMPLED_WINDOWS).tolist()]
        yield Histogram("Token ids", np.concatenate(ids))
        variety = [len(np.unique(window)) / len(window) for window in ids]
        yield Histogram("Share of distinct tokens in a window", np.array(variety))

    def preview(self, train: SplitData[Any]) -> str:
        row = int(train.rows.take(np.arange(1))[0])
        ids, has_loss = (values[:_PREVIEWED_TOKENS] for values in self.tokens(train, row))
        shown = "".join(text for text, _ in self.decode(ids, has_loss))
        return f"{train.names[row]} begins:\n" + printable(shown, keep="\n\t")
