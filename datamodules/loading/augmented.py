"""A source whose batches are finished by augmentations."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from augment import Augmentation, Compose, Normalize
from datamodules.errors import DataError
from datamodules.loading.source import Source, Step


class Augmented(Source):
    """Applies `ops` to batches that are `(x, y)` or `x`.

    Args:
        source: Reads the batches, and does its own finishing first.
        ops: The augmentations, in order.
        mix_until: The epoch from which mixing is switched off.
    """

    def __init__(
        self, source: Source, ops: Sequence[Augmentation], mix_until: int | None = None
    ) -> None:
        self.source, self.mix_until = source, mix_until
        self.op = Compose(ops)
        self.unmixed_op = self.op.without_mixing()
        self.row_bytes, self.work = source.row_bytes, source.work
        self.thread_safe = source.thread_safe
        self.rowwise = source.rowwise and all(isinstance(op, Normalize) for op in ops)

    def read(self, step: Step) -> Any:
        return self.source.read(step)

    def finish(self, batch: Any, step: Step) -> Any:
        batch = self.source.finish(batch, step)
        mixes = self.mix_until is None or step.epoch < self.mix_until
        op, rng = self.op if mixes else self.unmixed_op, step.rng("finish")
        if isinstance(batch, torch.Tensor):
            return op(batch, None, rng)[0]
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise DataError(
                "mixup, cutmix and augment need batches of (x, y), or of x alone, but these are "
                f"a {type(batch).__name__} of {len(batch)}."
            )
        return op(batch[0], batch[1], rng)

    def inputs(self, batch: Any) -> Any:
        return self.source.inputs(batch)

    def look_ahead(self, steps: Iterator[Step]) -> Iterator[Step]:
        return self.source.look_ahead(steps)

    def resident(self, device: torch.device) -> Source | None:
        resident = self.source.resident(device)
        if resident is None:
            return None
        twin = copy.copy(self)
        twin.source = resident
        return twin
