"""Reading in `DataLoader` worker processes, for sources that run Python code for each sample."""

import pickle
import shutil
import traceback
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from datamodules.errors import DataError
from datamodules.loading.machine import keep_process_to_one_core
from datamodules.loading.settings import Execution
from datamodules.loading.source import Source, Step
from datamodules.loading.transfer import tensor_bytes

_SHARED_MEMORY = Path("/dev/shm")
# Left for other workers and ranks, which may be making the same decision right now.
_SHARED_MEMORY_MARGIN_BYTES = 128 << 20


@dataclass
class _Pickled:
    """A batch that goes through the pipe, since shared memory is short."""

    payload: bytes


@dataclass
class _Failure:
    """An error of ours, carried as a value so that `DataLoader` does not bury its message."""

    error: DataError
    trace: str


class _Reader(Dataset[Any]):
    def __init__(self, source: Source) -> None:
        self.source = source

    def __getitem__(self, step: Step) -> tuple[Step, Any]:
        try:
            batch = self.source.read(step)
        except DataError as error:
            return step, _Failure(error, traceback.format_exc())
        return step, batch if _fits_shared_memory(batch) else _Pickled(pickle.dumps(batch))


class _Steps:
    """A sampler whose steps can be swapped while the workers live on."""

    steps: Iterable[Step] = ()

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)


class ProcessPool:
    """Worker processes for one source. Persistent ones live until `close` or an error."""

    def __init__(self, source: Source, execution: Execution) -> None:
        self.execution = execution
        self._steps = _Steps()
        self._running: Any = None
        self._loader: DataLoader[Any] | None = None
        self._source = source

    def read(self, steps: Iterable[Step]) -> Generator[tuple[Step, Any], None, None]:
        self._steps.steps = steps
        if self._loader is None:
            self._loader = self._new_loader()
        keep = self.execution.persistent
        try:
            self._running = iter(self._loader)
            for step, batch in self._running:
                if isinstance(batch, _Failure):
                    batch.error.add_note(f"In a worker process:\n{batch.trace}")
                    raise batch.error
                yield step, pickle.loads(batch.payload) if isinstance(batch, _Pickled) else batch
        except (Exception, KeyboardInterrupt):
            keep = False
            raise
        finally:
            if not keep:
                self.close()

    def close(self) -> None:
        # Dropping the iterator would do, but a traceback can keep it alive.
        if self._running is not None:
            self._running._shutdown_workers()
        self._running = self._loader = None

    def _new_loader(self) -> DataLoader[Any]:
        return DataLoader(
            _Reader(self._source),
            batch_size=None,
            sampler=self._steps,
            collate_fn=_unchanged,
            num_workers=self.execution.workers,
            prefetch_factor=self.execution.prefetch_factor,
            persistent_workers=self.execution.persistent,
            pin_memory=self.execution.pin,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # Or it would draw from the model's generator.
        )


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    keep_process_to_one_core()


def _fits_shared_memory(batch: Any) -> bool:
    if not _SHARED_MEMORY.is_dir():
        return True
    worker = get_worker_info()
    at_once = 2 * (worker.num_workers if worker else 1) * tensor_bytes(batch)
    return shutil.disk_usage(_SHARED_MEMORY).free > at_once + _SHARED_MEMORY_MARGIN_BYTES
