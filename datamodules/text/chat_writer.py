"""Appends tokenised chats to the files that `ChatStore` reads."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from datamodules.text.chat_store import KEPT
from datamodules.text.chat_tokens import TokenChunk

_MOST_REASONS = 2000


class ChatWriter:
    """Writes one split, a chunk at a time. Only a hash and two flags of each row stay in memory."""

    def __init__(self, stem: Path, closing: ExitStack) -> None:
        self._stem = stem
        self._files = [
            closing.enter_context(stem.with_suffix(suffix).open("wb"))
            for suffix in (".ids", ".loss", ".rows")
        ]
        self._num_tokens = 0
        self._problems: dict[tuple[str, str], int] = {}
        self._identities = [(np.empty(0, np.uint64), np.empty(0, bool), np.empty(0, bool))]

    def write(self, chunk: TokenChunk, origin: int) -> None:
        table = chunk.table
        table["origin"], table["problem"] = origin, KEPT
        for row, problem in chunk.problems.items():
            table["problem"][row] = self._problem(*problem)
        table["start"] = self._num_tokens + np.cumsum(table["length"]) - table["length"]
        self._num_tokens += len(chunk.ids)
        for file, array in zip(self._files, (chunk.ids, chunk.has_loss, table), strict=True):
            file.write(array.data)
        self._identities.append(
            (table["identity"].copy(), table["variant"] > 0, table["length"] > 0)
        )

    def finish(self) -> dict[str, Any]:
        """Finds the duplicates, and returns the split's details for the manifest."""
        identities, is_variant, kept = map(np.concatenate, zip(*self._identities, strict=True))
        self._identities.clear()
        # Originals come first, so that a variant never displaces one.
        rows = np.flatnonzero(kept)
        rows = rows[np.argsort(is_variant[rows], kind="stable")]
        _, firsts, groups = np.unique(identities[rows], return_index=True, return_inverse=True)
        first_copies = np.arange(len(identities))
        first_copies[rows] = rows[firsts][groups]
        np.save(self._stem.with_suffix(".copies.npy"), first_copies)
        return {
            "rows": len(identities),
            "tokens": self._num_tokens,
            "content": xxhash.xxh3_64_hexdigest(identities.tobytes(), self._num_tokens),
            "problems": list(self._problems),
        }

    def _problem(self, kind: str, reason: str) -> int:
        if (kind, reason) not in self._problems and len(self._problems) >= _MOST_REASONS:
            reason = "too many different reasons to keep each"
        return self._problems.setdefault((kind, reason), len(self._problems))
