"""Resuming on several ranks: stopping them together, and going on with another number of them."""

import os
import signal
import threading
from datetime import timedelta
from typing import Any

import lightning as L
import torch
import torch.distributed as dist

from datamodules.errors import DataError
from datamodules.loading import lightning_internals
from datamodules.loading.lightning_internals import EpochSums
from datamodules.loading.rest_of_epoch import EpochSegment, StepShape
from datamodules.loading.run import gather_from_all_ranks

_WAIT_AFTER_EXCEPTION = timedelta(seconds=20)


class StopTogether:
    """Makes all ranks stop after the same batch, whichever of them gets SIGTERM, and whenever.

    Lightning's handler broadcasts from wherever the signal finds a rank, so the ranks' messages
    no longer match, and they hang or crash before a checkpoint is saved.
    """

    def __init__(self) -> None:
        """Make it in `setup`, on every rank, before Lightning has installed its handler."""
        self._users_handler = signal.getsignal(signal.SIGTERM)
        self._pid = os.getpid()
        self._was_signalled = False
        self._group: Any = dist.new_group(backend="gloo", timeout=_WAIT_AFTER_EXCEPTION)

    def take_over_sigterm(self) -> None:
        """Lightning puts the user's handler back when the run ends."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def poll(self, trainer: L.Trainer) -> None:
        flag = torch.tensor(int(self._was_signalled), device=trainer.strategy.root_device)
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        if flag.item():
            lightning_internals.stop_as_on_sigterm(trainer)

    def gather_after_exception(self, own: Any) -> list[Any] | None:
        """Every rank's value, or None if some rank does not arrive soon."""
        try:
            return gather_from_all_ranks(own, self._group)
        except RuntimeError:
            return None

    def close(self) -> None:
        dist.destroy_process_group(self._group)

    def _on_sigterm(self, number: int, frame: Any) -> None:
        if os.getpid() != self._pid:  # A process that was forked from this one must still end.
            os._exit(128 + number)
        self._was_signalled = True
        if callable(self._users_handler):
            self._users_handler(number, frame)


def carried_over(saved: dict[str, Any], then: StepShape, now: StepShape) -> dict[str, Any]:
    """The checkpoint's entry as a run in the shape `now` would have saved it."""
    # A callback may have given this epoch another accumulation than the Trainer began with.
    then = then._replace(accumulate=saved.get("accumulate", then.accumulate))
    now = now._replace(accumulate=max(then.samples // (now.world_size * now.batch_size), 1))
    if any(rank.get("stream") for rank in saved["ranks"]):
        raise cannot_change_ranks()
    segment = EpochSegment(*then, saved["step"])
    return saved | {
        "step": segment.stop_in(now),
        "total_steps": saved["total_steps"] * now.accumulate // then.accumulate,
        "accumulate": now.accumulate,
        "earlier": [*saved.get("earlier", ()), list(segment)],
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
