"""Where a loader's time goes, from following the calls while it reads a few samples."""

import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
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
_TRANSFORM = re.compile(r"transform|augment|albumentations|kornia", re.IGNORECASE)
_DECODING = re.compile(r"^PIL\.|decod|jpeg|imread|imageio|\.crops\.|torchvision\.io", re.IGNORECASE)
# These fetch a sample as well as transform it, so their names say nothing of the time in them.
_READERS = re.compile(r"__getitems?__|^datamodules\.(?!.*UserTransform)")


class _Stopwatch:
    """A profile function that books time to the cause of the call that is running."""

    def __init__(self, transforms: list[Any]) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._causes: dict[CodeType, str] = dict.fromkeys(transforms, "transform")
        self._stack = ["reading"]
        self._wall, self._busy = time.perf_counter(), _busy_seconds()

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        before = self._stack[-1]
        if event in ("call", "c_call"):
            own = self._cause_of(frame) if event == "call" else _native_cause(function)
            self._stack.append(before if before == "transform" else own or before)
        elif len(self._stack) > 1:
            self._stack.pop()
        if self._stack[-1] != before:
            self.book(before)

    def book(self, cause: str) -> None:
        wall, busy = time.perf_counter(), _busy_seconds()
        working = busy - self._busy
        self.seconds[cause] += working
        # Time off the processor is waiting, and outside a transform that means for storage.
        self.seconds["transform" if cause == "transform" else "disk"] += wall - self._wall - working
        self._wall, self._busy = wall, busy

    def _cause_of(self, frame: FrameType) -> str:
        if frame.f_code not in self._causes:
            name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
            transforms = _TRANSFORM.search(name) and not _READERS.search(name)
            decodes = _DECODING.search(name) and "__getitem" not in name
            self._causes[frame.f_code] = (
                "transform" if transforms else "decoding" if decodes else ""
            )
        return self._causes[frame.f_code]


def _native_cause(function: Any) -> str:
    return "decoding" if function.__name__.startswith(("imread", "imdecode", "decode_")) else ""


def _busy_seconds() -> float:
    """This thread's time on a processor and, where Linux tells, in the queue for one."""
    queued = 0.0
    with suppress(OSError, IndexError):
        queued = int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    return time.thread_time() + queued


@dataclass
class _Probe(IterableDataset[dict[str, float]]):
    """Yields, once, the seconds spent on each cause. As a data set, it can run in a worker."""

    read: Callable[[np.ndarray], Any]
    count: int
    dataset: Any

    def __iter__(self) -> Iterator[dict[str, float]]:
        rng, profiler = np.random.default_rng(0), sys.getprofile()
        with global_random.seeded(0), old_objects_frozen():
            self.read(rng.integers(self.count, size=1))  # Imports and opening files are no cause.
            stopwatch = _Stopwatch(_transforms(self.dataset))
            deadline = time.perf_counter() + PROBE_SECONDS
            sys.setprofile(stopwatch)
            try:
                while time.perf_counter() < deadline:
                    self.read(rng.integers(self.count, size=_ROWS_AT_A_TIME))
            finally:
                sys.setprofile(profiler)
            stopwatch.book("reading")
        yield stopwatch.seconds


@dataclass
class _ReadOurs:
    loader: Loader

    def __call__(self, positions: np.ndarray) -> None:
        if not hasattr(self, "_rows_at"):
            self._rows_at = self.loader.order.for_epoch(0)
        self.loader.source.read(Step(self._rows_at(positions), positions, "train"))


@dataclass
class _ReadTheirs:
    dataset: Any

    def __call__(self, rows: np.ndarray) -> None:
        for row in rows.tolist():
            self.dataset[row]


def seconds_by_cause(loader: Any) -> dict[str, float]:
    """Seconds for "disk", "decoding", "transform" and other "reading". Empty for a stream."""
    if isinstance(loader, Loader):
        source = getattr(loader.source, "source", loader.source)
        probe = _Probe(_ReadOurs(loader), len(loader.order), getattr(source, "dataset", None))
        in_process = loader.execution(Run()).kind == "process"
    elif isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        dataset: Any = loader.dataset
        probe = _Probe(_ReadTheirs(dataset), len(dataset), dataset)
        in_process = loader.num_workers > 0
    else:  # Reading a stream might use its samples up.
        return {}
    # A data set that opens its files in each worker must not be made to open them here.
    if not in_process:
        return next(iter(probe))
    with closing(processes.read_stream(probe, Execution("process", 1))) as results:
        return next(results)


def _transforms(dataset: Any) -> list[Any]:
    """The code of whatever a data set keeps under a name like `transform`."""
    found = []
    for name, value in getattr(dataset, "__dict__", {}).items():
        if name == "dataset":
            found += _transforms(value)
        elif _TRANSFORM.search(name) and callable(value):
            function = getattr(value, "forward", value)
            found.append(
                getattr(function, "__code__", getattr(type(value).__call__, "__code__", None))
            )
    return found
