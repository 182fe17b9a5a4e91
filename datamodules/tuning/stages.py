"""Where a loader's time goes, from timing its stages while it reads a few samples."""

import inspect
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import FrameType
from typing import Any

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


class _StageTimer:
    """A function for `sys.setprofile`, which books this thread's time to the running stage.

    Time outside any stage is "reading". It only watches calls, so no function is replaced.

    Args:
        stages: The stage of each function, by the id of its `_entry_point`.
    """

    def __init__(self, stages: dict[int, str]) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._stages, self._running = stages, ["reading"]
        self._wall, self._busy = time.perf_counter(), _busy_seconds()

    def __call__(self, frame: FrameType, event: str, builtin: Any) -> None:
        stage = self._stages.get(id(builtin if event.startswith("c_") else frame.f_code))
        if stage is None:
            return
        self.book()
        if event in ("call", "c_call"):
            self._running.append(stage)
        else:
            self._running.pop()

    def book(self) -> None:
        """Add the time since the last call to the running stage."""
        wall, busy = time.perf_counter(), _busy_seconds()
        working, stage = busy - self._busy, self._running[-1]
        self.seconds[stage] += working
        # Time off the processor is waiting, and outside a transform that means for storage.
        self.seconds[stage if stage == "transform" else "disk"] += wall - self._wall - working
        self._wall, self._busy = wall, busy


def _entry_point(function: Any) -> Any:
    """What a profiler sees when `function` is called: a code object, or a built-in function."""
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    return getattr(function, "__code__", function)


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
        stages = {id(_entry_point(function)): stage for stage, function in _stages_of(self.loader)}
        with global_random.seeded(0), old_objects_frozen():
            read(rng.integers(count, size=1))  # Imports and opening files are not to count.
            timer, deadline = _StageTimer(stages), time.perf_counter() + PROBE_SECONDS
            if sys.getprofile() is None:  # The user's own profiler keeps its place.
                sys.setprofile(timer)
            try:
                while time.perf_counter() < deadline:
                    read(rng.integers(count, size=_ROWS_AT_A_TIME))
            finally:
                if sys.getprofile() is timer:
                    sys.setprofile(None)
            timer.book()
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


def _stages_of(loader: Any) -> Iterator[tuple[str, Any]]:
    """The functions that make up a stage, each with the name of that stage."""
    for module, paths in _DECODERS.items():
        for path in paths if module in sys.modules else ():
            yield "decoding", attrgetter(path)(sys.modules[module])
    owner = loader
    while inner := [vars(owner)[name] for name in _WRAPPED if name in vars(owner)]:
        if not hasattr(owner := inner[0], "__dict__"):
            return
        for stage, names in _STAGES.items():
            for name in names:
                if callable(getattr(owner, name, None)):
                    yield stage, getattr(owner, name)
