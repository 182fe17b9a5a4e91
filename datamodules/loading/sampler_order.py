"""An epoch's order from the user's own `Sampler`."""

import copy
from collections.abc import Iterable

import numpy as np
import torch

from datamodules.errors import DataError
from datamodules.loading import user_code
from datamodules.loading.hashing import derive_key
from datamodules.loading.order import Order, RowsAt
from datamodules.loading.rows import Rows


class SamplerOrder(Order):
    """What the sampler draws, seeded for the epoch, less the rows that are not for training."""

    def __init__(self, sampler: Iterable[int], rows: Rows, dataset_size: int) -> None:
        self.sampler = sampler
        self._generators = user_code.OwnGenerators(sampler).generators
        self._allowed = np.zeros(dataset_size, bool)
        self._allowed[rows.array()] = True
        self._length = len(self._draw(0))

    def __len__(self) -> int:
        return self._length

    def for_epoch(self, key: int) -> RowsAt:
        # Chance decides how many draws were held out, but every epoch must be as long.
        rows = self._draw(key)
        while len(rows) < self._length:
            rows = np.concatenate([rows, self._draw(derive_key(key, len(rows)))])
        return rows.take

    def _draw(self, key: int) -> np.ndarray:
        sampler = copy.copy(self.sampler)
        if isinstance(getattr(sampler, "generator", None), torch.Generator):
            sampler.generator = torch.Generator().manual_seed(key)  # type: ignore[attr-defined]
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(key >> 40)
        with user_code.seeded_with(key, generators=self._generators):
            rows = np.array(list(sampler))
        size = len(self._allowed)
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= size:
            raise DataError(f"sampler must yield single indices from 0 to {size - 1}.")
        if not self._allowed[rows].any():
            raise DataError("sampler drew only held-out samples. Give val, or val_split=0.")
        return rows[self._allowed[rows]].astype(np.int64)
