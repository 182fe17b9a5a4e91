"""A callback that measures how long a model waits for its batches, and says why."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.loading.lightning_internals import names_about_to_be_logged
from datamodules.tuning.stages import seconds_by_stage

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


class _FetchHooks(Profiler):
    """Reports each fetch of a training batch, and hands all actions on to the user's profiler.

    No callback hook lies just before a fetch. Timed from an earlier one, saving a checkpoint or
    validating would count as waiting.
    """

    def __init__(
        self, inner: Profiler, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        super().__init__()
        self.inner, self._before, self._after = inner, before, after

    def start(self, action_name: str) -> None:
        self.inner.start(action_name)
        if action_name.endswith(_FETCH_ACTION):
            self._before()

    def stop(self, action_name: str) -> None:
        if action_name.endswith(_FETCH_ACTION):
            self._after()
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
        trainer.profiler = _FetchHooks(trainer.profiler, self._before_fetch, self._after_fetch)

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
            seconds = seconds_by_stage(loader)
        except Exception:  # Advice is not worth a training run.
            return "unknown"
        return max(seconds, key=seconds.__getitem__, default="unknown")
