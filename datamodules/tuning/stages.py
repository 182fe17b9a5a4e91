"""Where a loader's time goes, from timing its stages while it reads a few samples."""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from datamodules.loading import global_random, processes
from datamodules.loading.loader import Loader
from datamodules.loading.machine import old_objects_frozen
from datamodules.loading.run import Run
from datamodules.loading.settings import Execution
from datamodules.loading.source import Step

PROBE_SECONDS = 1.0
_ROWS_AT_A_TIME = 8
# The attributes in which sources and data sets keep their stages, and what they wrap.
_STAGES = {
    "decoding": ("loader", "read_image", "crops"),
    "transform": ("transform", "transforms", "target_transform", "augment", "augmentation"),
}
_WRAPPED = ("source", "dataset", "reader")
# These decode inside a data set's own code, if their modules are in use.
_DECODERS = {
    "cv2": ("imread", "imdecode"),
    "PIL.Image": ("open",),
    "PIL.ImageFile": ("ImageFile.load",),
    "torchvision.io": ("decode_image", "decode_jpeg", "read_image"),
}


class StageTimer:
    """Books one thread's time to the stage that is running. Outside any, that is "reading"."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._stage, self._thread = "reading", threading.get_ident()
        self._wall, self._busy = time.perf_counter(), _busy_seconds()

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with its time booked to `stage`."""

        def run(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return function(*args, **kwargs)
            outer = self.switch_to(stage)
            try:
                return function(*args, **kwargs)
            finally:
                self.switch_to(outer)

        return run

    def switch_to(self, stage: str) -> str:
        """Book the time since the last switch, and return the stage that it went to."""
        wall, busy = time.perf_counter(), _busy_seconds()
        working, ended = busy - self._busy, self._stage
        self.seconds[ended] += working
        # Time off the processor is waiting, and outside a transform that means for storage.
        self.seconds[ended if ended == "transform" else "disk"] += wall - self._wall - working
        self._stage, self._wall, self._busy = stage, wall, busy
        return ended


def _busy_seconds() -> float:
    """This thread's time on a processor and, where Linux tells, in the queue for one."""
    queued = 0.0
    with suppress(OSError, IndexError):
        queued = int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    return time.thread_time() + queued


@dataclass
class _Probe(IterableDataset[dict[str, float]]):
    """Yields, once, the seconds spent in each stage. As a data set, it can run in a worker."""

    loader: Any

    def __iter__(self) -> Iterator[dict[str, float]]:
        rng, read, count = np.random.default_rng(0), *self._reading()
        with global_random.seeded(0), old_objects_frozen(), ExitStack() as patches:
            read(rng.integers(count, size=1))  # Imports and opening files are not to count.
            timer = StageTimer()
            for stage, owner, name in _stages_of(self.loader):
                timed = timer.timed(stage, getattr(owner, name))
                patches.enter_context(mock.patch.object(owner, name, timed))
            deadline = time.perf_counter() + PROBE_SECONDS
            while time.perf_counter() < deadline:
                read(rng.integers(count, size=_ROWS_AT_A_TIME))
            timer.switch_to("reading")
        yield timer.seconds

    def _reading(self) -> tuple[Callable[[np.ndarray], Any], int]:
        """A function that reads the samples at some places, and the number of places."""
        if isinstance(self.loader, Loader):
            source, rows_at = self.loader.source, self.loader.order.for_epoch(0)
            return lambda at: source.read(Step(rows_at(at), at, "train")), len(self.loader.order)
        dataset = self.loader.dataset
        return lambda rows: [dataset[row] for row in rows.tolist()], len(dataset)


def seconds_by_stage(loader: Any) -> dict[str, float]:
    """Seconds for "disk", "decoding", "transform" and other "reading". Empty for a stream."""
    if isinstance(loader, Loader):
        probe, in_process = _Probe(loader), loader.execution(Run()).kind == "process"
    elif isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        probe, in_process = _Probe(DataLoader(loader.dataset)), loader.num_workers > 0
    else:  # Reading a stream might use its samples up.
        return {}
    # A data set that opens its files in each worker must not be made to open them here.
    if not in_process:
        return next(iter(probe))
    with closing(processes.read_stream(probe, Execution("process", 1))) as results:
        return next(results)


def _stages_of(loader: Any) -> Iterator[tuple[str, Any, str]]:
    """Each stage, with the object and the attribute that hold its function."""
    for module, paths in _DECODERS.items():
        for path in paths if module in sys.modules else ():
            holder, _, name = path.rpartition(".")
            owner = getattr(sys.modules[module], holder) if holder else sys.modules[module]
            yield "decoding", owner, name
    owner = loader
    while inner := [vars(owner)[name] for name in _WRAPPED if name in vars(owner)]:
        if not hasattr(owner := inner[0], "__dict__"):
            return
        for stage, names in _STAGES.items():
            for name in names:
                if callable(getattr(owner, name, None)):
                    yield stage, owner, name
