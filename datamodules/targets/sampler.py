"""Class balancing for a plain `DataLoader`."""

import copy
from collections.abc import Iterator
from typing import Any, Self, get_args

import numpy as np
from torch.utils.data import DistributedSampler

from datamodules.common import checks
from datamodules.loading import run
from datamodules.loading.hashing import derive_key
from datamodules.loading.order import Balance, ByQuota, balanced_counts
from datamodules.loading.rows import Rows
from datamodules.targets.classes import encode_labels


class BalancedSampler(DistributedSampler[int]):
    """Draws classes evenly. Under DDP the ranks share one draw, and each takes its own part.

    Each pass is the next epoch, unless `set_epoch` chooses, as Lightning does. It is a
    `DistributedSampler` so that Lightning does not shard it a second time.

    Args:
        labels: One label for each sample: numbers or text.
        balance: "oversample", "sqrt", "undersample" or "none", as in the DataModules.
        seed: The same on every rank.
        num_replicas: The number of ranks. By default from `torch.distributed`, when iterated.
        rank: This process's rank, with the same default.
    """

    def __init__(
        self,
        labels: Any,
        balance: Balance = "oversample",
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        checks.one_of("balance", balance, get_args(Balance))
        classes, numbers = encode_labels(labels)
        quotas = balanced_counts(np.bincount(numbers, minlength=len(classes)), balance)
        self._order = ByQuota(Rows(len(numbers)), numbers, quotas, shuffle=True)
        num_replicas = checks.optional_whole_number("num_replicas", num_replicas)
        if rank is not None:
            checks.number(
                "rank", checks.whole_number("rank", rank, 0), below=num_replicas or np.inf
            )
        self._ranks = rank, num_replicas
        self._counts_passes = True
        self.seed, self.epoch = checks.whole_number("seed", seed, least=None), 0

    @property
    def rank(self) -> int:  # type: ignore[override]
        return run.distributed_ranks()[0] if self._ranks[0] is None else self._ranks[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._ranks[1] or run.distributed_ranks()[1]

    def unsharded(self) -> Self:
        """A twin that yields the whole draw on every rank."""
        twin = copy.copy(self)
        twin._ranks = 0, 1
        return twin

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._counts_passes = epoch, False

    def __len__(self) -> int:
        return -(-len(self._order) // self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        rows_at = self._order.for_epoch(derive_key(self.seed, self.epoch))
        self.epoch += self._counts_passes
        for turns in Rows(len(self)).chunks():
            # Wrapping round gives the ranks equal lengths, with the fewest repeats.
            yield from rows_at((turns * self.num_replicas + self.rank) % len(self._order)).tolist()
