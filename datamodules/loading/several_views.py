"""Batches whose `x` is a list of views of the same images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from augment import Augmentation, Compose
from datamodules.loading.hashing import derive_key
from datamodules.loading.source import Source, Step


@dataclass(frozen=True)
class PendingViews:
    """Stands for `x` until the augmenter, since each view's own operations share its `Compose`."""

    images: Sequence[torch.Tensor]
    operations: Sequence[Augmentation]

    def augmented(self, shared: Augmentation, rng: np.random.Generator) -> list[torch.Tensor]:
        pairs = zip(self.images, self.operations, strict=True)
        return [Compose([own, shared])(x, None, rng)[0] for x, own in pairs]


class ViewsSource(Source):
    """Reads each source with draws of its own. All but `x` comes from the first.

    Args:
        sources: Each gives `x`, or a tuple that begins with it.
        operations: For each source, what is done to its view alone.
    """

    def __init__(self, sources: Sequence[Source], operations: Sequence[Augmentation]) -> None:
        self.sources, self.operations = sources, operations
        self.row_bytes = sum(source.row_bytes for source in sources)
        self.work, self.thread_safe = sources[0].work, sources[0].thread_safe

    def read(self, step: Step) -> Any:
        return [
            source.read(replace(step, key=derive_key(step.key, "view", number)))
            for number, source in enumerate(self.sources)
        ]

    def finish(self, batch: Any, step: Step) -> Any:
        if isinstance(batch[0], torch.Tensor):
            return PendingViews(batch, self.operations)
        return PendingViews([view[0] for view in batch], self.operations), *batch[0][1:]
