"""Adds further values of each row to its batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from datamodules.loading.source import Source, Step


class WithExtras(Source):
    """Ends each batch with a dict of tensors. No augmentation sees it, so it is never mixed.

    Args:
        source: Gives batches of `x`, or tuples.
        extras: By name, a value for each row.
    """

    def __init__(self, source: Source, extras: Mapping[str, np.ndarray]) -> None:
        self.source, self.extras = source, extras
        self.row_bytes, self.work = source.row_bytes, source.work
        self.thread_safe = source.thread_safe

    def read(self, step: Step) -> Any:
        extras = {name: torch.from_numpy(values[step.rows]) for name, values in self.extras.items()}
        return self.source.read(step), extras

    def finish(self, batch: Any, step: Step) -> Any:
        finished, extras = self.source.finish(batch[0], step), batch[1]
        return (*finished, extras) if isinstance(finished, tuple) else (finished, extras)

    def for_predicting(self, batch: Any, index: torch.Tensor) -> Any:
        return batch[0], index, batch[-1]

    def look_ahead(self, steps: Iterator[Step]) -> Iterator[Step]:
        return self.source.look_ahead(steps)
