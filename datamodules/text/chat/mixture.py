"""Several sources of chats, each with its share of an epoch."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from datamodules.errors import DataError
from datamodules.loading.order import apportion
from datamodules.loading.rows import Rows
from datamodules.preparing.split_data import SplitData
from datamodules.readers.origins import Origin, find_origins
from datamodules.sources.finding import is_address
from datamodules.sources.ledger import Ledger
from datamodules.text.chat.store import ChatStore
from datamodules.text.weights import weighted_sources

_MOST_LISTED = 20


class Mixture:
    """The main data. Without weights it is one source, and every chat comes once an epoch."""

    def __init__(self, data: Any, weights: Sequence[float] | None) -> None:
        self._sources, self.weights = weighted_sources(data, weights)
        self.source_of_origin: list[int] = []

    def find_origins(
        self, ledger: Ledger, held_out: Collection[str], adapt: Callable[[Any], Any]
    ) -> dict[str, list[Origin]]:
        """The origins of each split.

        Args:
            ledger: It is told what is passed over.
            held_out: The identities of the files given as `val` and `test`.
            adapt: Applied to each source first.
        """
        origins: dict[str, list[Origin]] = {"train": []}
        self.source_of_origin = []
        for number, source in enumerate(self._sources):
            found = find_origins(adapt(source), ledger=ledger)
            # A folder or glob may take in those files, whatever they are called.
            others = [origin for origin in found["train"] if origin.identity not in held_out]
            if 0 < len(others) < len(found["train"]):
                found["train"] = others
                ledger.note_choice(
                    "training", "the files not given as val or test", "a list of files"
                )
            self.source_of_origin += [number] * len(found["train"])
            for split, some in found.items():
                origins.setdefault(split, []).extend(some)
        return origins

    def sources_of(self, store: ChatStore) -> np.ndarray:
        """The source of each row of the training store."""
        return np.array(self.source_of_origin, np.int32)[store.table["origin"]]

    def quotas(self, train: SplitData[ChatStore], rows: Rows, sources: np.ndarray) -> np.ndarray:
        """Rows an epoch from each source, be they chats or packed rows."""
        have, wanted = self._chats(train)
        return np.ceil(rows.count_by(sources, len(have)) * wanted / np.maximum(have, 1)).astype(int)

    def describe(self, train: SplitData[ChatStore]) -> str:
        counts = (
            f"{wanted:,} from {have:,}" for have, wanted in zip(*self._chats(train), strict=True)
        )
        return f"weights: chats an epoch, by source: {', '.join(counts)}."

    def describe_loss(self, train: SplitData[ChatStore], origins: list[Origin]) -> Iterator[str]:
        """Each source's share of an epoch's loss tokens. Without weights, each file's."""
        if len(origins if self.weights is None else self.weights) < 2:
            return
        rows, names = train.rows.array(), [origin.name for origin in origins]
        loss_tokens = train.data.table["loss_tokens"][rows]
        if self.weights is None:
            tokens = np.bincount(train.data.table["origin"][rows], loss_tokens, len(names))
        else:
            have, wanted = self._chats(train)
            tokens = np.bincount(self.sources_of(train.data)[rows], loss_tokens, len(have))
            tokens *= wanted / np.maximum(have, 1)
            names = [str(s) if is_address(s) else "" for s in self._sources]
        if len(set(names)) < len(names) or "" in names:
            names = [f"source {number}" for number in range(1, len(names) + 1)]
        largest = np.sort(np.argsort(-tokens, kind="stable")[:_MOST_LISTED])
        shares = [f"{names[at]} {tokens[at] / tokens.sum():.1%}" for at in largest]
        if len(names) > len(largest):
            shares.append(f"{len(names) - len(largest):,} smaller ones")
        yield f"share of the loss tokens: {', '.join(shares)}."

    def _chats(self, train: SplitData[ChatStore]) -> tuple[np.ndarray, np.ndarray]:
        """How many chats each source has, and how many an epoch of the same length takes."""
        assert self.weights is not None
        have = train.rows.count_by(self.sources_of(train.data), len(self.weights))
        for source in np.flatnonzero((have == 0) & (self.weights > 0))[:1]:
            raise DataError(f"Source {source + 1} has a weight but no training chats. Remove it.")
        return have, apportion(self.weights, int(have.sum()))
