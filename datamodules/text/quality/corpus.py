"""Tokenised texts in the cache, as the checks see chats and documents alike."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from datamodules.cache import Mapped

# Of a longer text, such as a whole corpus in one file, only so much is looked at.
MOST_TOKENS = 1 << 20


@dataclass(frozen=True)
class Corpus:
    """One split's texts, by row number.

    Attributes:
        folder: Its cache entry, whose path changes whenever the tokens do.
        ids: All tokens.
        starts: Where each text begins in them.
        lengths: How many each has; 0 for a row that is not to be checked.
        has_loss: For each token, whether it is trained on. None for all.
        is_chat: Whether the texts share a template, and perhaps a system prompt.
    """

    folder: Path
    ids: Mapped | np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    has_loss: Mapped | None = None
    is_chat: bool = False

    def checked(self, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All ids and loss flags, for a kernel to read these spans. No flags means all loss."""
        ids = self.ids.checked(starts, counts) if isinstance(self.ids, Mapped) else self.ids
        if self.has_loss is None:
            return ids, np.frombuffer(b"", bool)
        return ids, self.has_loss.checked(starts, counts)

    def read(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """A text's ids and loss flags."""
        start = int(self.starts[row])
        span = slice(start, start + min(int(self.lengths[row]), MOST_TOKENS))
        ids = self.ids[span]
        return ids, np.ones(len(ids), bool) if self.has_loss is None else self.has_loss[span]
