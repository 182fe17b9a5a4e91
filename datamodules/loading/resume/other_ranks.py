"""Carries what a checkpoint saved in the middle of an epoch over to another number of ranks."""

from typing import Any

from datamodules.errors import DataError
from datamodules.loading.rest_of_epoch import StepShape, Stretch
from datamodules.loading.resume.loops import EpochSums


def carried_over(saved: dict[str, Any], then: StepShape, now: StepShape) -> dict[str, Any]:
    """The checkpoint's entry as a run in the shape `now` would have saved it."""
    # A callback may have given this epoch another accumulation than the Trainer began with.
    then = then._replace(accumulate=saved.get("accumulate", then.accumulate))
    now = now._replace(accumulate=max(then.samples // (now.world_size * now.batch_size), 1))
    if any(rank.get("stream") for rank in saved["ranks"]):
        raise cannot_change_ranks()
    stretch = Stretch(*then, saved["step"])
    return saved | {
        "step": stretch.stop_in(now),
        "total_steps": saved["total_steps"] * now.accumulate // then.accumulate,
        "accumulate": now.accumulate,
        "earlier": [*saved.get("earlier", ()), list(stretch)],
        "ranks": [_part(saved["ranks"], rank, now.world_size) for rank in range(now.world_size)],
    }


def cannot_change_ranks() -> DataError:
    return DataError(
        "This checkpoint is from the middle of an epoch, and the number of ranks, batch_size or "
        "accumulate_grad_batches has changed. A stream, or a loader of your own, cannot finish the "
        "epoch like that. Undo the change, or resume from the end of an epoch."
    )


def _part(saved: list[dict[str, Any]], rank: int, world_size: int) -> dict[str, Any]:
    """A rank that is new keeps its own random state. Every old rank's sums go to one rank."""
    own = saved[rank] if rank < len(saved) else saved[0].copy()
    if rank >= len(saved):
        own.pop("random", None)
    sums: EpochSums = {}
    for part in saved[rank::world_size]:
        for name, (total, count) in part.get("sums", {}).items():
            earlier_total, earlier_count = sums.get(name, (0, 0))
            sums[name] = total + earlier_total, None if count is None else count + earlier_count
    return own | {"sums": sums}
