"""How a batch gets from a worker process to the main one: by shared memory, or through a pipe."""

import io
import pickle
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

from datamodules.loading.transfer import tensor_bytes, tensors_in

_SHARED_MEMORY = Path("/dev/shm")
# Left for other workers and ranks, which may be making the same decision right now.
_SHARED_MEMORY_MARGIN_BYTES = 128 << 20
# Sharing a tensor takes as long as piping this much.
_BYTES_WORTH_SHARING = 256 << 10


@dataclass
class _Pickled:
    payload: bytes


class _Pickler(pickle.Pickler):
    """Pickles tensors as arrays, which is ten times as quick as their own way."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_contiguous():
            with suppress(TypeError, RuntimeError):  # NumPy lacks some types.
                return torch.tensor, (value.numpy(),)
        return NotImplemented


def _worth_sharing(size: int, tensors: int = 1) -> bool:
    if size <= _BYTES_WORTH_SHARING * tensors:
        return False
    worker = get_worker_info()
    needed = 2 * (worker.num_workers if worker else 1) * size + _SHARED_MEMORY_MARGIN_BYTES
    return not _SHARED_MEMORY.is_dir() or shutil.disk_usage(_SHARED_MEMORY).free > needed


def default_collate(samples: list[Any]) -> Any:
    """As torch's, which in a worker stacks into shared memory whether there is room or not."""
    functions = default_collate_fn_map
    if get_worker_info() and functions[torch.Tensor] is collate_tensor_fn:
        functions = functions | {torch.Tensor: _stack}
    return collate(samples, collate_fn_map=functions)


def _stack(tensors: Any, **options: Any) -> torch.Tensor:
    first = tensors[0]
    is_plain = first.layout == torch.strided and not first.is_nested
    if is_plain and not _worth_sharing(first.nbytes * len(tensors)):
        return torch.stack(tensors)
    return collate_tensor_fn(tensors, **options)


def for_transport(batch: Any) -> Any:
    """In a worker: the batch, made to go through the pipe if it is small or shared memory short."""
    if _worth_sharing(tensor_bytes(batch), tensors=sum(1 for _ in tensors_in(batch))):
        return batch
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(batch)
    return _Pickled(file.getvalue())


def from_transport(batch: Any) -> Any:
    return pickle.loads(batch.payload) if isinstance(batch, _Pickled) else batch
