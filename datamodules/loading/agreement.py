"""Ranks must prepare the same data with the same settings, and weigh their metrics rightly."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import lightning as L
import torch
import torch.distributed as dist

from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.loading.run import distributed_ranks, gather_from_all_ranks

Described = Mapping[str, str]
_FOR_EVER = timedelta(days=365)


def agree(prepare: Callable[[], Described], waits_for_ever: bool = False) -> None:
    """Call `prepare` on every rank, and raise on all of them if any fails or they differ.

    Args:
        prepare: Prepares this rank's data, and describes it and its settings by name.
        waits_for_ever: Wait for a slow rank beyond the process group's timeout, as nodes that each
            build a cache may finish hours apart. A rank that dies still ends the wait.
    """
    if distributed_ranks()[1] == 1:
        prepare()
        return
    group = dist.new_group(backend="gloo", timeout=_FOR_EVER) if waits_for_ever else None
    try:
        described = dict(prepare())
    except Exception as error:
        # The other ranks are waiting for this.
        gather_from_all_ranks(f"{type(error).__name__}: {error}", group)
        raise
    else:
        outcomes = gather_from_all_ranks(described, group)
    finally:
        if group is not None:
            dist.destroy_process_group(group)
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            raise DataError(f"Rank {rank} could not prepare its data. {outcome}")
    refuse_differences(outcomes)


def refuse_differences(ranks: list[Described]) -> None:
    """Name what differs between rank 0 and the first rank that is unlike it."""
    first = ranks[0]
    for rank, other in enumerate(ranks):
        differences = "; ".join(
            f"{name} is {first.get(name, 'missing')} on rank 0 and "
            f"{other.get(name, 'missing')} on rank {rank}"
            for name in {**first, **other}
            if first.get(name) != other.get(name)
        )
        if differences:
            raise DataError(
                f"The ranks disagree: {printable(differences)}. Give every rank the same arguments "
                "and the same files, and start again once no files are being added or changed."
            )


def average_counts_exactly(trainer: L.Trainer) -> None:
    """Keep the Trainer from rounding down when it averages whole numbers over ranks.

    For `self.log(..., sync_dist=True)` it divides the ranks' mean sum by their mean count of
    samples. With 11 and 10 samples, that count would be 10, and every metric 5% too high.
    """
    strategy: Any = trainer.strategy
    if trainer.world_size > 1 and "reduce" not in vars(strategy):
        strategy.reduce = _ReduceAsFloats(strategy.reduce)


class _ReduceAsFloats:
    def __init__(self, reduce: Callable[..., Any]) -> None:
        self._reduce = reduce

    def __call__(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        is_mean = isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")
        if is_mean and torch.is_tensor(tensor) and tensor.dtype == torch.int64:
            tensor = tensor.float()
        return self._reduce(tensor, group=group, reduce_op=reduce_op)
