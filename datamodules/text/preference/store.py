"""Tokenised pairs in the cache."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from datamodules.cache import Entry
from datamodules.text.chat.grouping import united
from datamodules.text.chat.store import KEPT, ChatStore, ranges
from datamodules.text.quality.corpus import Corpus

PAIR = np.dtype(
    [
        ("prompt", "u8"),  # A hash of the shared prompt.
        ("reversed_identity", "u8"),  # That of the pair with the opposite verdict.
        ("lengths", "i4", 2),  # Of the chosen chat and the rejected one.
        ("reply_lengths", "i4", 2),  # Their tokens with loss, before they were cut.
    ]
)


class PairStore(ChatStore):
    """A row holds the tokens of a pair's chosen chat, and then those of its rejected one."""

    noun = "pair"

    def __init__(self, entry: Entry, split: str) -> None:
        super().__init__(entry, split)
        self._pairs = entry.mapped(f"{split}.pairs.npy")

    @property
    def pairs(self) -> np.ndarray:
        """A `PAIR` for each line of the table."""
        return self._pairs.array

    @property
    def folder(self) -> Path:
        """The cache entry, whose path changes whenever the tokens do."""
        return self._folder

    def read_chats(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `read`, but for the chosen chats of these pairs and then their rejected ones."""
        ids, has_loss, _ = self.read(rows)
        lengths = self.pairs["lengths"][rows].astype(np.int64)
        starts = lengths.cumsum().reshape(-1, 2) - lengths
        places = ranges(starts.T.ravel(), lengths.T.ravel())
        return ids[places], has_loss[places], lengths.T.ravel()

    def split_keys(self, joins_near_duplicates: bool) -> np.ndarray:
        """Those of the chosen chats, joined so that all pairs with one prompt have one key."""
        keys = super().split_keys(joins_near_duplicates).copy()
        rows = np.flatnonzero(self.table["problem"] == KEPT)
        distinct, groups = np.unique(keys[rows], return_inverse=True)
        _, firsts, prompts = np.unique(self.pairs["prompt"][rows], True, True)
        roots = united(np.arange(len(distinct)), groups, groups[firsts][prompts])
        keys[rows] = distinct[roots[groups]]
        return keys

    def corpus(self, with_repeats: bool, with_loss: bool) -> Corpus:
        """The chosen chats. A rejected one is meant to be bad."""
        whole = super().corpus(with_repeats, with_loss)
        return replace(whole, lengths=np.minimum(whole.lengths, self.pairs["lengths"][:, 0]))
