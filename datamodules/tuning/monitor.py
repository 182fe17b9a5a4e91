"""A callback that measures how long a model waits for its batches, and says why."""

import inspect
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import FrameType
from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader, IterableDataset

from datamodules.loading import global_random
from datamodules.loading.lightning_internals import names_about_to_be_logged
from datamodules.loading.loader import Loader
from datamodules.loading.machine import old_objects_frozen
from datamodules.loading.processes import call_in_worker
from datamodules.loading.run import Run
from datamodules.loading.source import Step

ADVICE = {
    "disk": "Most of it is waiting for the disk. Put the data, or cache_dir, on a fast local disk, "
    "or raise num_workers above the number of cores.",
    "decoding": "Most of it is decoding. Cache decoded pixels (ImageFolderDataModule with "
    "storage='raw'), store smaller images, or give the loader more cores.",
    "transform": "Most of it is your transform. Move what you can to batch augmentations "
    "(augment=), which run on the GPU, or raise num_workers if cores are idle.",
    "transfer": "Most of it is the transfer to the device. Set pin_memory=True, and send uint8 "
    "rather than floats.",
    "reading": "Most of it is the code that reads each sample. Run `datamodules tune`, or raise "
    "num_workers if cores are idle.",
    "unknown": "Raise num_workers or prefetch_factor, or give a stream more shards.",
}
_METRIC = "data_wait"
_FETCH_ACTION = "train_dataloader_next"
_STEPS_BEFORE_ADVICE = 10
_PROBE_SECONDS = 1.0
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


class _FetchHooks(Profiler):
    """Reports each fetch of a training batch, and hands all actions on to the user's profiler.

    No callback hook lies just before a fetch. Timed from an earlier one, saving a checkpoint or
    validating would count as waiting.
    """

    def __init__(self, inner: Profiler, monitor: "DataWaitMonitor") -> None:
        super().__init__()
        self.inner, self._monitor = inner, monitor

    def start(self, action_name: str) -> None:
        self.inner.start(action_name)
        if action_name.endswith(_FETCH_ACTION):
            self._monitor._before_fetch()

    def stop(self, action_name: str) -> None:
        if action_name.endswith(_FETCH_ACTION):
            self._monitor._after_fetch()
        self.inner.stop(action_name)

    def profile(self, action_name: str) -> Any:
        return self.inner.profile(action_name)


class DataWaitMonitor(L.Callback):
    """Logs `data_wait`, the share of training steps spent waiting for data, with any loader.

    It goes into the rows that the model logs for its steps or, if there are none, for its epochs.

    Args:
        threshold: Above this share, say once where the time goes and what to change. Finding
            that out takes a second.
        patience: Seconds of training to watch before that.

    Attributes:
        share: The share over the run so far.
        cause: "disk", "decoding", "transform", "transfer", "reading" or "unknown", once found.
    """

    def __init__(self, threshold: float = 0.2, patience: float = 2.0) -> None:
        self.threshold, self.patience = threshold, patience
        self.share, self.cause = 0.0, ""
        self._reset()

    def _reset(self) -> None:
        self._steps, self._fetching, self._waiting, self._total = 0, 0.0, 0.0, 0.0
        self._asked, self._fetched = 0.0, 0.0
        self._last_log, self._logs_steps = (0.0, 0.0), False
        self._event: Any = None
        self._pending: deque[tuple[Any, Any, float]] = deque()

    def on_train_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        self._reset()
        self._device = trainer.strategy.root_device
        trainer.profiler = _FetchHooks(trainer.profiler, self)

    def on_train_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if isinstance(trainer.profiler, _FetchHooks):
            trainer.profiler = trainer.profiler.inner
        self._pending.clear()
        self._event = None

    on_exception = on_train_end

    def _before_fetch(self) -> None:
        self._asked, self._event = time.perf_counter(), self._mark()

    def _after_fetch(self) -> None:
        self._fetched = time.perf_counter()

    def _mark(self) -> Any:
        if self._device.type != "cuda":
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._steps += 1
        if self._steps == 1:  # It starts the workers.
            return
        fetching = self._fetched - self._asked
        if self._event is None:
            self._count(time.perf_counter() - self._asked, fetching)
            return
        self._pending.append((self._event, self._mark(), fetching))
        # A GPU may still be busy while the host waits, so its own idle time is what counts.
        while self._pending and self._pending[0][1].query():
            before, after, fetching = self._pending.popleft()
            self._count(before.elapsed_time(after) / 1000, fetching)

    def _count(self, waiting: float, fetching: float) -> None:
        self._waiting += waiting
        self._fetching += min(fetching, waiting)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        if self._steps == 1:
            return
        self._total += time.perf_counter() - self._asked
        self.share = min(self._waiting / self._total, 1.0)
        if trainer.loggers and names_about_to_be_logged(trainer) - {_METRIC}:
            self._logs_steps = True
            self._log(pl_module)
        watched = self._steps >= _STEPS_BEFORE_ADVICE and self._total >= self.patience
        if watched and self.share > self.threshold and not self.cause and trainer.is_global_zero:
            self.cause = self._find_cause(trainer.train_dataloader)
            rank_zero_warn(
                f"The model waits for data {self.share:.0%} of the time. {ADVICE[self.cause]}"
            )

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.loggers and not self._logs_steps:
            self._log(pl_module)

    def _log(self, pl_module: L.LightningModule) -> None:
        """Log the share since it was last logged."""
        waiting, total = self._last_log
        if self._total > total:
            recent = min((self._waiting - waiting) / (self._total - total), 1.0)
            # With both switches, Lightning neither waits for other ranks nor advises doing so.
            pl_module.log(_METRIC, recent, batch_size=1, sync_dist=True, rank_zero_only=True)
            self._last_log = self._waiting, self._total

    def _find_cause(self, loader: Any) -> str:
        if self._fetching < self._waiting / 2:
            return "transfer"
        try:
            seconds = _seconds_by_stage(loader)
        except Exception:  # Advice is not worth a training run.
            return "unknown"
        return max(seconds, key=seconds.__getitem__, default="unknown")


def _seconds_by_stage(loader: Any) -> dict[str, float]:
    """Seconds for "disk", "decoding", "transform" and other "reading". Empty for a stream."""
    if isinstance(loader, Loader):
        in_worker = loader.execution(Run()).kind == "process"
    elif isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        loader, in_worker = DataLoader(loader.dataset), loader.num_workers > 0
    else:  # Reading a stream might use its samples up.
        return {}
    return call_in_worker(partial(_time_stages, loader)) if in_worker else _time_stages(loader)


def _time_stages(loader: Any) -> dict[str, float]:
    rng = np.random.default_rng(0)
    rows_at = loader.order.for_epoch(0) if isinstance(loader, Loader) else None

    def read(count: int) -> Any:
        at = rng.integers(len(loader.order if rows_at else loader.dataset), size=count)
        if rows_at:
            return loader.source.read(Step(rows_at(at), at, "train"))
        return [loader.dataset[row] for row in at.tolist()]

    stages = {id(_entry_point(function)): stage for stage, function in _stages_of(loader)}
    with global_random.seeded(0), old_objects_frozen():
        read(1)  # Imports and opening files are not to count.
        timer, deadline = _StageTimer(stages), time.perf_counter() + _PROBE_SECONDS
        if sys.getprofile() is None:  # The user's own profiler keeps its place.
            sys.setprofile(timer)
        try:
            while time.perf_counter() < deadline:
                read(_ROWS_AT_A_TIME)
        finally:
            if sys.getprofile() is timer:
                sys.setprofile(None)
        timer.book()
    return timer.seconds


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
