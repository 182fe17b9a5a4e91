"""Where in training a run goes on."""

from dataclasses import dataclass, fields
from typing import Any, Literal

# What Lightning does after a step, in its order. "step_end" is the turn of the plateau schedulers
# that go by steps, and "epoch_schedulers" that of those that go by epochs.
Pending = Literal["validation", "step_end", "epoch_schedulers"]


@dataclass(frozen=True)
class Position:
    """A moment between two optimiser steps.

    Attributes:
        step: The batches of this epoch that are done.
        total_steps: The batches of all epochs that are done.
        logger_step: The step that loggers are given.
        is_last: The epoch has no more batches, but its end-of-epoch hooks have not run.
        pending: What remains to be done about the batches before this position.
    """

    epoch: int
    step: int
    total_steps: int
    logger_step: int
    is_last: bool = False
    pending: Pending | None = None

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Position":
        return cls(
            **{field.name: saved[field.name] for field in fields(cls) if field.name in saved}
        )

    @property
    def is_mid_epoch(self) -> bool:
        return self.step > 0 and not self.is_last

    @property
    def next_batch(self) -> tuple[int, int]:
        """Its epoch and step."""
        return (self.epoch + 1, 0) if self.is_last else (self.epoch, self.step)
