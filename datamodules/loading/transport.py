"""How a batch gets from a worker process to the main one: by shared memory, or through a pipe."""

import io
import pickle
import shutil
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import get_worker_info

from datamodules.errors import DataError
from datamodules.loading.transfer import tensor_bytes, tensors_in

_SHARED_MEMORY = Path("/dev/shm")
# Left for other workers and ranks, which may be making the same decision right now.
_SHARED_MEMORY_MARGIN_BYTES = 128 << 20
# Sharing a tensor takes as long as piping this much.
_BYTES_WORTH_SHARING = 256 << 10


@dataclass
class _Pickled:
    payload: bytes


class Failure:
    """An error of ours, carried as a value so that `DataLoader` does not bury its message."""

    def __init__(self, error: DataError) -> None:
        self.error, self.trace = error, traceback.format_exc()


class _Pickler(pickle.Pickler):
    """Pickles tensors as arrays, which is ten times as quick as their own way."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_contiguous():
            with suppress(TypeError, RuntimeError):  # NumPy lacks some types.
                return torch.tensor, (value.numpy(),)
        return NotImplemented


def for_transport(batch: Any) -> Any:
    """In a worker: the batch, made to go through the pipe if it is small or shared memory short."""
    worker, size = get_worker_info(), tensor_bytes(batch)
    if size > _BYTES_WORTH_SHARING * sum(1 for _ in tensors_in(batch)):
        needed = 2 * (worker.num_workers if worker else 1) * size + _SHARED_MEMORY_MARGIN_BYTES
        if not _SHARED_MEMORY.is_dir() or shutil.disk_usage(_SHARED_MEMORY).free > needed:
            return batch
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(batch)
    return _Pickled(file.getvalue())


def from_transport(batch: Any) -> Any:
    if isinstance(batch, Failure):
        batch.error.add_note(f"In a worker process:\n{batch.trace}")
        raise batch.error
    return pickle.loads(batch.payload) if isinstance(batch, _Pickled) else batch
