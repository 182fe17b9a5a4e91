"""The log-probabilities of a reference model, computed once and kept in the cache.

An entry is keyed by the reference's weights, its config and the precision. Within it, a chat is
found by a hash of its tokens and labels. So no value can be taken for another model's or chat's.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
from xxhash import xxh3_64_intdigest

from datamodules import PreferenceDataModule
from datamodules.cache import Draft, Entry
from datamodules.errors import DataError
from datamodules.loading.run import distributed_ranks, gather_from_all_ranks
from datamodules.loading.source import Split
from datamodules.text.batches import NO_LOSS
from recipes.sequences import Batch, split_sequences

_VERSION = 1
_SCORE = np.dtype([("chat", "u8"), ("log_probability", "f8")])
_NO_CHAT = 0


class _NotCached(Exception):
    pass


class ReferenceScores:
    """For each chat of some splits, the log-probability of its tokens with loss."""

    def __init__(self) -> None:
        self._scores = np.zeros(1, _SCORE)  # Fillers have no tokens with loss.
        self._chats = self._scores["chat"].copy()

    def load(
        self,
        data: PreferenceDataModule,
        split: Split,
        reference: Mapping[str, Any],
        score: Callable[[Batch], Tensor],
    ) -> None:
        """Adds a split's scores. Every rank must call it, and does its share of any that are new.

        Args:
            data: Its cache keeps them.
            split: Whose pairs to score.
            reference: All that tells this reference from another.
            score: Gives the log-probability of each chat in a batch.
        """
        part = data.prepared.split(split)
        source = f"{part.data.folder.parent} ({split})"
        settings = {"version": _VERSION, **reference}
        stamp = [part.data.folder.name, part.rows.digest()]

        def open_entry(scores: np.ndarray | None) -> Entry:
            def build(draft: Draft) -> dict[str, Any]:
                if scores is None:
                    raise _NotCached
                np.save(draft.folder / "scores.npy", scores)
                return {}

            return data.checked_settings.cache.entry("reference", source, settings, stamp, build)

        entry = None
        with suppress(_NotCached):
            entry = open_entry(None)
        is_everywhere = all(gather_from_all_ranks(entry is not None))
        if entry is None or not is_everywhere:
            rank, world_size = distributed_ranks()
            batches = data.each_pair_once(split, rank, world_size)
            count = -(-len(part.rows) // (world_size * data.batch_size))
            hidden = True if rank else None
            own = _scored(
                tqdm(batches, f"Reference, {split}", count, delay=2, disable=hidden), score
            )
            entry = open_entry(np.concatenate(gather_from_all_ranks(own)))
        scores = np.concatenate([self._scores, np.load(entry.folder / "scores.npy")])
        self._chats, firsts = np.unique(scores["chat"], return_index=True)
        self._scores = scores[firsts]

    def of(self, batch: Batch) -> Tensor:
        """The score of each chat in the batch, as float64 on the CPU."""
        chats = _hashes(batch)
        places = self._chats.searchsorted(chats).clip(max=len(self._chats) - 1)
        if (self._chats[places] != chats).any():
            raise DataError(
                "The reference has not scored this batch. Give the Trainer a PreferenceDataModule "
                "and not its loaders, and do not change the data or the batches during a run."
            )
        return torch.from_numpy(self._scores["log_probability"][places])


def _scored(batches: Iterable[Batch], score: Callable[[Batch], Tensor]) -> np.ndarray:
    found = [np.empty(0, _SCORE)]
    for batch in batches:
        chats = _hashes(batch)
        found.append(np.empty(len(chats), _SCORE))
        found[-1]["chat"], found[-1]["log_probability"] = chats, score(batch).cpu().numpy()
    return np.concatenate(found)


def _hashes(batch: Batch) -> np.ndarray:
    hashes = []
    for ids, labels in split_sequences(batch):
        both = np.stack([ids.numpy(), labels.numpy()])
        hashes.append(xxh3_64_intdigest(both.data) if (both[1] != NO_LOSS).any() else _NO_CHAT)
    return np.array(hashes, np.uint64)
