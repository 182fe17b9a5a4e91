"""Reading in `DataLoader` worker processes, for sources that run Python code for each sample."""

import gc
import operator
import os
import pickle
import signal
import stat
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from datamodules.errors import DataError
from datamodules.loading.machine import can_start_workers, keep_process_to_one_core, start_method
from datamodules.loading.settings import Execution
from datamodules.loading.source import Source, Step
from datamodules.loading.transfer import tensor_bytes
from datamodules.loading.transport import for_transport, from_transport

# A round trip to a worker costs about 0.3 ms, so quick, small batches travel several at a time.
_SECONDS_PER_TASK = 0.01
_BYTES_PER_TASK = 1 << 20
_MOST_STEPS_PER_TASK = 64
_DESCRIPTORS = "/proc/self/fd"


class _OpenFile(NamedTuple):
    descriptor: int
    flags: int
    offset: int
    inode: int


class _Reader(Dataset[Any]):
    def __init__(self, source: Source) -> None:
        self.source = source

    def __getitem__(self, steps: list[Step]) -> tuple[Any, int]:
        """The batches, and how many such would be worth one task."""
        start = time.perf_counter()
        try:
            batches = [self.source.read(step) for step in steps]
        except DataError as error:
            error.add_note(f"In a worker process:\n{traceback.format_exc()}")
            return error, 1  # As a value, since `DataLoader` would bury its message.
        seconds = time.perf_counter() - start
        share = max(seconds / _SECONDS_PER_TASK, tensor_bytes(batches) / _BYTES_PER_TASK, 1e-9)
        return for_transport(batches), min(max(int(len(steps) / share), 1), _MOST_STEPS_PER_TASK)


class _TaskSampler:
    """A sampler of lists of steps, which can be swapped while the workers live on."""

    def __init__(self) -> None:
        self.steps: Iterator[Step] = iter(())
        self.size = 1
        self.sent: deque[list[Step]] = deque()

    def __iter__(self) -> Iterator[list[Step]]:
        while steps := list(islice(self.steps, self.size)):
            self.sent.append(steps)
            yield steps


class ProcessPool:
    """Worker processes for one source. Persistent ones live until `close` or an error."""

    def __init__(self, source: Source, execution: Execution) -> None:
        self.execution = execution
        self.source, self._sampler = source, _TaskSampler()
        self._loader: DataLoader[Any] | None = None
        self._running: Any = None

    def read(self, steps: Iterable[Step]) -> Generator[tuple[Step, Any], None, None]:
        sampler = self._sampler
        sampler.steps, sampler.size, sampler.sent = iter(steps), 1, deque()
        if self._loader is None:
            self._loader = _data_loader(_Reader(self.source), self.execution, sampler)
        keep = self.execution.persistent
        try:
            self._running = _start(self._loader)
            for batches, sampler.size in _results(self._running):
                if isinstance(batches, DataError):
                    raise batches
                yield from zip(sampler.sent.popleft(), from_transport(batches), strict=True)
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


def read_stream(
    stream: Any, execution: Execution, collate: Callable[[Any], Any] | None = None
) -> Generator[Any, None, None]:
    """What the stream yields in each of the workers, by turns."""
    running = _start(_data_loader(stream, execution, collate=collate))
    try:
        yield from _results(running)
    finally:
        _end_workers(running)


def call_in_worker(function: Callable[[], Any]) -> Any:
    """For trying a data set, which may open files on first use and must not do so here."""
    if not can_start_workers():
        return function()
    with closing(read_stream([function], Execution("process", 1), operator.call)) as results:
        return next(results)


def _data_loader(
    dataset: Any, execution: Execution, sampler: Any = None, collate: Any = None
) -> DataLoader[Any]:
    inherited = _files_open_for_reading() if start_method() == "fork" else []
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        collate_fn=collate or _unchanged,
        num_workers=execution.workers,
        prefetch_factor=execution.prefetch_factor,
        persistent_workers=execution.persistent,
        pin_memory=execution.pin,
        worker_init_fn=partial(_set_up_worker, inherited),
        multiprocessing_context=start_method(),
        generator=torch.Generator(),  # Or it would draw from the model's generator.
    )


def _start(loader: DataLoader[Any]) -> Iterator[Any]:
    try:
        return iter(loader)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        if "pickle" not in str(error) and "local object" not in str(error):
            raise
        raise DataError(
            f"Worker processes start by {start_method()!r} here, so your data set, transform and "
            f"collate_fn must pickle: {error}. Define them at the top level of a module, with no "
            "lambda or open file, or pass num_workers=0."
        ) from error


def _results(iterator: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from iterator
    except (EOFError, ConnectionError, FileNotFoundError) as error:
        # A worker's own errors come with its number. These are from one that died as it sent.
        if "worker process" in str(error):
            raise
        # torch is about to raise its own error, which could cut the caller's clean-up short.
        _end_workers(iterator)
        raise RuntimeError(
            "A loader worker was killed, most likely for lack of memory. Lower num_workers, "
            "prefetch_factor or batch_size."
        ) from error


def _end_workers(iterator: Any) -> None:
    try:
        iterator._shutdown_workers()  # Dropping it would do, but a traceback can keep it alive.
    finally:  # torch reports a worker's death from a signal handler, once, anywhere.
        for worker in iterator._workers:
            worker.terminate()
            worker.join()
            if worker.exitcode is None:
                # That happened as this one was reaped. Left listed, its pid, by then perhaps
                # another program's, would be sent a signal when Python exits.
                worker._popen.returncode = 0


def _unchanged(batch: Any) -> Any:
    return batch


def _set_up_worker(inherited: list[_OpenFile], _: int) -> None:
    _reopen(inherited)
    # Ctrl-C reaches the workers too, but the training process may want one more batch from them.
    signal.signal(signal.SIGINT, lambda *_: None)
    gc.freeze()  # Collecting what it inherited would copy that: over 100 MB for each worker.
    keep_process_to_one_core()


def _files_open_for_reading() -> list[_OpenFile]:
    """The files in which a forked worker gets its own position, on Linux.

    A fork shares each file's position, so a data set that seeks and then reads would get the rows
    that another worker sought. Files that can be written at that position must go on sharing it,
    or the workers would overwrite each other's output.
    """
    if sys.platform != "linux" or not os.path.isdir(_DESCRIPTORS):
        return []
    import fcntl

    found = []
    for descriptor in map(int, os.listdir(_DESCRIPTORS)):
        with suppress(OSError):  # It has been closed meanwhile, as that of the listing has.
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            mode = flags & (os.O_ACCMODE | os.O_APPEND)
            only_reads_there = mode in (os.O_RDONLY, os.O_RDWR | os.O_APPEND)
            if descriptor > 2 and stat.S_ISREG(status.st_mode) and only_reads_there:
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                kept_flags = flags & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT)
                found.append(_OpenFile(descriptor, kept_flags, offset, status.st_ino))
    return found


def _reopen(files: list[_OpenFile]) -> None:
    """In the worker: open each file anew under its old descriptor, at the offset that it had."""
    for file in files:
        # A file that was closed before the fork, or that may not be opened again, stays as it is.
        with suppress(OSError):
            if os.fstat(file.descriptor).st_ino != file.inode:
                continue
            own = os.open(f"{_DESCRIPTORS}/{file.descriptor}", file.flags)
            os.lseek(own, file.offset, os.SEEK_SET)
            os.dup2(own, file.descriptor, inheritable=os.get_inheritable(file.descriptor))
            os.close(own)
