"""Finishing batches with augmentations."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from augment import Augmentation, Compose, Normalize
from datamodules.errors import DataError
from datamodules.loading.source import Source, Step

_INPUT_KEYS = ("image", "img", "pixel_values", "x")
LABEL_KEYS = ("label", "labels", "y")


class BatchAugmenter:
    """Applies `ops` to a batch that is `(x, y)`, `x`, or a dict with an image and a label.

    Args:
        ops: The augmentations, in order.
        mix_until: The epoch from which mixing is switched off.
    """

    def __init__(self, ops: Sequence[Augmentation], mix_until: int | None = None) -> None:
        self.op, self.mix_until = Compose(ops), mix_until
        self.unmixed_op = self.op.without_mixing()
        self.rowwise = all(isinstance(op, Normalize) for op in ops)

    def __call__(self, batch: Any, step: Step) -> Any:
        mixes = self.mix_until is None or step.epoch < self.mix_until
        op, rng = self.op if mixes else self.unmixed_op, step.rng("finish")
        if isinstance(batch, torch.Tensor):
            return op(batch, None, rng)[0]
        if isinstance(batch, tuple | list) and len(batch) == 2:
            return op(batch[0], batch[1], rng)
        if isinstance(batch, Mapping) and (x_key := _first_key(batch, _INPUT_KEYS)):
            y_key = _first_key(batch, LABEL_KEYS)
            if y_key or not op.mixes_labels:  # Or labels under another name would go unmixed.
                x, y = op(batch[x_key], batch.get(y_key), rng)
                return {**batch, x_key: x, **({y_key: y} if y_key else {})}
        raise DataError(
            "mixup, cutmix and augment need batches of (x, y), of x alone, or dicts with one of "
            f"{_INPUT_KEYS} and one of {LABEL_KEYS}. These are a {type(batch).__name__} of "
            f"{list(batch) if isinstance(batch, Mapping) else len(batch)}."
        )


def _first_key(batch: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    return next((key for key in keys if key in batch), None)


class Augmented(Source):
    """A source, followed by an augmenter."""

    def __init__(self, source: Source, augmenter: BatchAugmenter) -> None:
        self.source, self.augmenter = source, augmenter
        self.row_bytes, self.work = source.row_bytes, source.work
        self.thread_safe = source.thread_safe
        self.rowwise = source.rowwise and augmenter.rowwise

    def read(self, step: Step) -> Any:
        return self.source.read(step)

    def finish(self, batch: Any, step: Step) -> Any:
        return self.augmenter(self.source.finish(batch, step), step)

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
