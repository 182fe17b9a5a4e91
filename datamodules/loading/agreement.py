"""Ranks must prepare the same data with the same settings, and weigh their metrics rightly."""

from collections.abc import Callable, Mapping
from datetime import timedelta

import lightning as L
import torch.distributed as dist

from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.loading.lightning_internals import ExactMeans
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
    """Add `ExactMeans` to a Trainer with several ranks, ahead of callbacks that read metrics."""
    if trainer.world_size > 1:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        callbacks[:] = [ExactMeans(), *(c for c in callbacks if not isinstance(c, ExactMeans))]
