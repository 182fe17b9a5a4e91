"""Appends tokenised chats to the files that `ChatStore` reads."""

from typing import Any

import numpy as np
import xxhash

from datamodules.cache import Mapped
from datamodules.cache.journal import Journal
from datamodules.text.chat.store import KEPT, ROW
from datamodules.text.chat.tokens import TokenChunk

_MOST_REASONS = 2000
_SUFFIXES = ("ids", "loss", "rows")


class ChatWriter:
    """Writes one split, a chunk at a time, after whatever the journal already holds of it."""

    def __init__(self, journal: Journal, split: str) -> None:
        self._journal, self._split = journal, split
        self._problems: list[list[str]] = journal.state.setdefault(f"{split}.problems", [])
        self._codes = {tuple(problem): code for code, problem in enumerate(self._problems)}
        for suffix in _SUFFIXES:
            journal.append(f"{split}.{suffix}", b"")

    @property
    def _num_tokens(self) -> int:
        return self._journal.size(f"{self._split}.loss")

    def write(self, chunk: TokenChunk, origin: int) -> None:
        table = chunk.table
        table["origin"], table["problem"] = origin, KEPT
        for row, problem in chunk.problems.items():
            table["problem"][row] = self._code(*problem)
        table["start"] = self._num_tokens + np.cumsum(table["length"]) - table["length"]
        for suffix, array in zip(_SUFFIXES, (chunk.ids, chunk.has_loss, table), strict=True):
            self._journal.append(f"{self._split}.{suffix}", array)
        self._journal.commit()

    def finish(self) -> dict[str, Any]:
        """Finds the duplicates, and returns the split's details for the manifest."""
        table = Mapped(self._journal.folder / f"{self._split}.rows", ROW).array
        identities = np.ascontiguousarray(table["identity"])
        # Originals come first, so that a variant never displaces one.
        rows = np.flatnonzero(table["length"])
        rows = rows[np.argsort(table["variant"][rows] > 0, kind="stable")]
        _, firsts, groups = np.unique(identities[rows], return_index=True, return_inverse=True)
        first_copies = np.arange(len(table))
        first_copies[rows] = rows[firsts][groups]
        self._journal.append(f"{self._split}.copies", first_copies)
        return {
            "rows": len(table),
            "tokens": self._num_tokens,
            "content": xxhash.xxh3_64_hexdigest(identities.tobytes(), self._num_tokens),
            "problems": self._problems,
        }

    def _code(self, kind: str, reason: str) -> int:
        if (kind, reason) not in self._codes and len(self._codes) >= _MOST_REASONS:
            reason = "too many different reasons to keep each"
        if (kind, reason) not in self._codes:
            self._codes[kind, reason] = len(self._problems)
            self._problems.append([kind, reason])
        return self._codes[kind, reason]
