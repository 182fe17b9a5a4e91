"""Reading in `DataLoader` worker processes, for sources that run Python code for each sample."""

import pickle
import shutil
import traceback
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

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
    payload: bytes


@dataclass
class _Failure:
    """An error of ours, carried as a value so that `DataLoader` does not bury its message."""

    error: DataError
    trace: str


def for_transport(batch: Any) -> Any:
    """In a worker: the batch, made to go through the pipe if shared memory is short."""
    if _SHARED_MEMORY.is_dir() and (worker := get_worker_info()):
        needed = 2 * worker.num_workers * tensor_bytes(batch) + _SHARED_MEMORY_MARGIN_BYTES
        if shutil.disk_usage(_SHARED_MEMORY).free < needed:
            return _Pickled(pickle.dumps(batch))
    return batch


def from_transport(batch: Any) -> Any:
    if isinstance(batch, _Failure):
        batch.error.add_note(f"In a worker process:\n{batch.trace}")
        raise batch.error
    return pickle.loads(batch.payload) if isinstance(batch, _Pickled) else batch


class _Reader(Dataset[Any]):
    def __init__(self, source: Source) -> None:
        self.source = source

    def __getitem__(self, step: Step) -> tuple[Step, Any]:
        try:
            return step, for_transport(self.source.read(step))
        except DataError as error:
            return step, _Failure(error, traceback.format_exc())


class _Steps:
    """A sampler whose steps can be swapped while the workers live on."""

    steps: Iterable[Step] = ()

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)


class ProcessPool:
    """Worker processes for one source. Persistent ones live until `close` or an error."""

    def __init__(self, source: Source, execution: Execution) -> None:
        self.execution = execution
        self._source, self._steps = source, _Steps()
        self._loader: DataLoader[Any] | None = None
        self._running: Any = None

    def read(self, steps: Iterable[Step]) -> Generator[tuple[Step, Any], None, None]:
        self._steps.steps = steps
        if self._loader is None:
            self._loader = _data_loader(_Reader(self._source), self.execution, self._steps)
        keep = self.execution.persistent
        try:
            self._running = iter(self._loader)
            for step, batch in _results(self._running):
                yield step, from_transport(batch)
        except (Exception, KeyboardInterrupt):
            keep = False
            raise
        finally:
            if not keep:
                self.close()

    def close(self) -> None:
        if self._running is not None:
            _end_workers(self._running)
        self._running = self._loader = None


def read_stream(stream: IterableDataset[Any], execution: Execution) -> Generator[Any, None, None]:
    """What the stream yields in each of the workers, by turns."""
    running = iter(_data_loader(stream, execution))
    try:
        yield from _results(running)
    finally:
        _end_workers(running)


def _data_loader(
    dataset: Dataset[Any], execution: Execution, sampler: Any = None
) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        num_workers=execution.workers,
        prefetch_factor=execution.prefetch_factor,
        persistent_workers=execution.persistent,
        pin_memory=execution.pin,
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # Or it would draw from the model's generator.
    )


def _results(iterator: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from iterator
    except (EOFError, ConnectionError, FileNotFoundError) as error:
        # A worker's own errors come with its number. These are from one that died as it sent.
        if "worker process" in str(error):
            raise
        raise RuntimeError(
            "A loader worker was killed, most likely for lack of memory. Lower num_workers, "
            "prefetch_factor or batch_size."
        ) from error


def _end_workers(iterator: Any) -> None:
    iterator._shutdown_workers()  # Dropping it would do, but a traceback can keep it alive.


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    keep_process_to_one_core()
