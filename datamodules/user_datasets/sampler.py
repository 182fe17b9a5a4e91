"""An epoch's order from the user's own `Sampler`."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from datamodules.errors import DataError
from datamodules.loading.hashing import derive_key
from datamodules.loading.order import Order, RowsAt
from datamodules.loading.rows import Rows
from datamodules.loading.user_code import OwnGenerators
from datamodules.targets.sampler import BalancedSampler


def unsharded(sampler: Any) -> Iterable[int] | None:
    """The sampler, drawing for all ranks, since the plan shares its draws out."""
    if isinstance(sampler, BalancedSampler):
        return sampler.unsharded()
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        raise DataError("sampler must not shard the data: DatasetDataModule does that.")
    if isinstance(sampler, Iterator | BatchSampler):
        raise DataError(
            "sampler must give single indices anew in each epoch, as a Sampler or a list does. "
            f"A {type(sampler).__name__} does not."
        )
    return sampler


class SamplerOrder(Order):
    """What the sampler draws, seeded for the epoch, less the rows that are not for training.

    A pass calls `set_epoch` on the user's own object and iterates it, as Lightning does with a
    `DataLoader`. Any other draw, such as that which finds the length, uses a copy.
    """

    def __init__(self, sampler: Iterable[int], rows: Rows, dataset_size: int) -> None:
        self.sampler = sampler
        self._epoch: int | None = None
        self._generators = OwnGenerators(sampler)
        self._allowed = np.zeros(dataset_size, bool)
        self._allowed[rows.array()] = True
        drawn = self._draw(copy.copy(sampler), key=0)
        self._draws, self._length = len(drawn), int(self._allowed[drawn].sum())

    def __len__(self) -> int:
        return self._length

    def at(self, epoch: int) -> Order:
        order = copy.copy(self)
        order._epoch = epoch
        return order

    def for_epoch(self, key: int) -> RowsAt:
        drawn = self._draw(copy.copy(self.sampler) if self._epoch is None else self.sampler, key)
        if len(drawn) != self._draws:
            warnings.warn(
                f"The sampler gave {self._draws:,} indices at first, and now gives another number. "
                "Every epoch has the same length, so its indices are cut short or drawn again.",
                stacklevel=1,
            )
        # Chance decides how many draws were held out, but every epoch must be as long.
        rows = drawn[self._allowed[drawn]]
        while len(rows) < self._length:
            drawn = self._draw(copy.copy(self.sampler), derive_key(key, len(rows)))
            rows = np.concatenate([rows, drawn[self._allowed[drawn]]])
        return rows.take

    def _draw(self, sampler: Any, key: int) -> np.ndarray:
        with self._generators.seeded(key):
            if isinstance(getattr(sampler, "generator", None), torch.Generator):
                sampler.generator.manual_seed(key)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epoch or 0)
            rows = np.array(list(sampler))
        size = len(self._allowed)
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= size:
            raise DataError(f"sampler must yield single indices from 0 to {size - 1}.")
        if not self._allowed[rows].any():
            raise DataError("sampler drew only held-out samples. Give val, or val_split=0.")
        return rows.astype(np.int64)
