"""Finishes an epoch that began on another number of ranks, with the same effective batch size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import DataError
from datamodules.loading.buckets import ByBucket
from datamodules.loading.order import EveryRow, Order, RowsAt
from datamodules.loading.plan import Plan, epoch_key
from datamodules.loading.rows import Rows
from datamodules.loading.source import Step


class StepShape(NamedTuple):
    """How the samples of an optimiser step are cut into batches."""

    world_size: int
    batch_size: int
    accumulate: int

    @property
    def samples(self) -> int:
        return self.world_size * self.batch_size * self.accumulate

    def __str__(self) -> str:
        return f"{self.world_size} x {self.batch_size} x {self.accumulate} = {self.samples}"


class EpochSegment(NamedTuple):
    """A part of an epoch that was run in one shape, until `stop` batches were behind a rank."""

    world_size: int
    batch_size: int
    accumulate: int
    stop: int

    @property
    def shape(self) -> StepShape:
        return StepShape(self.world_size, self.batch_size, self.accumulate)

    def stop_in(self, shape: StepShape) -> int:
        """The batches that a rank would have behind it, had the epoch been run in `shape`."""
        optimiser_steps, spare_batches = divmod(self.stop, self.accumulate)
        if shape.samples != self.shape.samples or spare_batches:
            raise DataError(
                f"This state is from the middle of an epoch, where ranks x batch_size x "
                f"accumulation was {self.shape}, and that is now {shape}. The epoch can be "
                "finished only if the product is the same, and the state was saved between two "
                "optimiser steps."
            )
        return optimiser_steps * shape.accumulate


def rest_of_epoch(plan: Plan, epoch: int, earlier: Sequence[EpochSegment]) -> Plan:
    """`plan` for the samples that the earlier segments of this epoch have left."""
    if not earlier:
        return plan
    *before, last = earlier
    last_plan = rest_of_epoch(replace(plan, **last.shape._asdict()), epoch, before)
    own = {field.name: getattr(plan, field.name) for field in fields(plan)}
    return _RestOfEpoch(**own, epoch=epoch, earlier=last_plan, segment=last)


@dataclass(frozen=True, kw_only=True)
class _RestOfEpoch(Plan):
    """Steps and positions keep their numbers within the whole epoch.

    Most optimiser steps hold the same positions in any shape. But the last few are evened out
    among the ranks, and buckets end where they will, so what remains is cut into batches anew.
    """

    epoch: int
    earlier: Plan
    segment: EpochSegment

    @property
    def _first_step(self) -> int:
        return self.segment.stop_in(StepShape(self.world_size, self.batch_size, self.accumulate))

    @cached_property
    def _start(self) -> int:
        """The first position that remains."""
        return _position_after(self.earlier, self.segment.stop)

    @cached_property
    def _remainder(self) -> Plan:
        """A plan for what remains, as if that were an epoch of its own."""
        order: Order
        if isinstance(self.order, ByBucket):
            whole = self.order
            order = ByBucket(
                self._unseen_rows(), whole.buckets, whole.shuffle, whole.shard_rows, whole.shard_of
            )
        else:
            order = EveryRow(Rows(self.earlier.layout.count - self._start), shuffle=False)
        # A Trainer cannot resume into an epoch without a batch.
        drop_last = self.drop_last and len(order) >= self.batch_size * self.world_size
        own = {field.name: getattr(self, field.name) for field in fields(Plan)}
        own.update(order=order, drop_last=drop_last)
        return Plan(**own)

    def _unseen_rows(self) -> np.ndarray:
        sizes = {self.batch_size, self.earlier.batch_size}
        if len(sizes) > 1 and (self.drop_last or 1 in sizes):
            raise DataError(
                "batch_size decides which buckets are too small to be used, so it cannot change in "
                f"the middle of this epoch. Keep it at {self.earlier.batch_size}, and change the "
                "accumulation instead."
            )
        earlier = self.earlier
        rows_at = earlier.rows_at(epoch_key(self.seed, self.epoch))
        first = earlier._start if isinstance(earlier, _RestOfEpoch) else 0
        seen = rows_at(np.arange(first, self._start))
        left = rows_at(np.arange(self._start, _position_after(earlier, len(earlier))))
        unseen = np.setdiff1d(left, seen)  # A row may be repeated, to fill a batch.
        return unseen if len(unseen) else left

    @cached_property
    def layout(self) -> Any:
        return _OffsetLayout(self._remainder.layout, self._first_step, self.world_size, self._start)

    def rows_at(self, key: int, epoch: int = 0) -> RowsAt:
        if isinstance(self.order, ByBucket):
            remaining = self._remainder.rows_at(key)
            return lambda positions: remaining(positions - self._start)
        # An order may arrange the rows within a full optimiser step to suit the shape.
        is_within_step = self._start % self.segment.shape.samples
        return self.earlier.rows_at(key, epoch) if is_within_step else super().rows_at(key, epoch)

    def steps(
        self, epoch: int, first_step: int = 0, merge: int = 1, cycle: int = 0
    ) -> Iterator[Step]:
        return super().steps(epoch, max(first_step, self._first_step), merge, cycle)


def _position_after(plan: Plan, steps: int) -> int:
    return int(plan.layout.starts(np.array([steps * plan.world_size]))[0])


class _OffsetLayout:
    """A layout that begins at a later step and position."""

    def __init__(self, layout: Any, first_step: int, world_size: int, start: int) -> None:
        self._layout, self._first_batch, self._start = layout, first_step * world_size, start
        self.steps, self.count = first_step + layout.steps, start + layout.count
        self.padding = layout.padding

    def starts(self, batches: np.ndarray) -> np.ndarray:
        return self._start + self._layout.starts(np.maximum(batches - self._first_batch, 0))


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
    sums: dict[str, Any] = {}
    for part in saved[rank::world_size]:
        for name, (total, count) in part.get("sums", {}).items():
            earlier_total, earlier_count = sums.get(name, (0, 0))
            sums[name] = total + earlier_total, None if count is None else count + earlier_count
    return own | {"sums": sums}
