"""What Lightning's prediction writers and Accelerate expect of a `DataLoader`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import numpy as np
import torch
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper

from datamodules.errors import DataError
from datamodules.loading.transfer import map_tensors

_RECENT_BATCHES = 4
_open_passes: list[bool] = []  # The `steps_differ` of each evaluation pass.


class BatchIndices(_IndexBatchSamplerWrapper):
    """The rows of the latest batches, by batch number, for `BasePredictionWriter`.

    Lightning takes them only from a `batch_sampler` of this private class of its own.
    """

    def __init__(self) -> None:
        self.seen_batch_indices: Any = {}

    def add(self, number: int, rows: np.ndarray | torch.Tensor) -> None:
        self.seen_batch_indices[number] = rows.tolist()
        self.seen_batch_indices.pop(number - _RECENT_BATCHES, None)


@contextmanager
def uneven_gathers(steps_differ: bool) -> Iterator[None]:
    """Lets Accelerate's `gather_for_metrics` join batches whose sizes differ between ranks.

    Evaluation repeats no sample to even them out, and Accelerate would abort the process. So its
    method is replaced for as long as any evaluation pass is open.

    Args:
        steps_differ: Some ranks stop a step early, so that the others would wait for ever.
    """
    accelerator = getattr(sys.modules.get("accelerate"), "Accelerator", None)
    if accelerator is None:
        yield
        return
    if not _open_passes:
        accelerator.gather_for_metrics = _joining(accelerator.gather_for_metrics)
    _open_passes.append(steps_differ)
    try:
        yield
    finally:
        _open_passes.remove(steps_differ)
        if not _open_passes:
            accelerator.gather_for_metrics = accelerator.gather_for_metrics.__wrapped__


def _joining(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def gather_for_metrics(self: Any, input_data: Any, use_gather_object: bool = False) -> Any:
        if any(_open_passes):
            raise DataError(
                "Some ranks have one evaluation batch fewer, so gather_for_metrics cannot be "
                "called for each. Collect the results in a list and gather that after the loop. "
                "With data that has an index, a batch_size of 2 or more avoids this too."
            )

        def join(tensor: torch.Tensor) -> torch.Tensor:
            parts = original(self, [torch.atleast_1d(tensor.detach()).cpu()], True)
            return torch.cat(parts).to(tensor.device)

        if use_gather_object or not _is_all_tensors(input_data):
            return original(self, input_data, use_gather_object)
        return map_tensors(join, input_data)

    return gather_for_metrics


def _is_all_tensors(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_all_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor)
