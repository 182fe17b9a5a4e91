"""The largest batch that a model fits, and how fast the model takes it."""

import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import psutil
import torch
from lightning.pytorch.utilities.memory import garbage_collection_cuda, is_oom_error

from datamodules.errors import DataError
from datamodules.loading.run import CPU

_STEPS_PER_TRIAL = 3
_LARGEST = 8192
# Each epoch is the trial of one size. These take the place of the user's own options.
_TRAINER_OPTIONS: dict[str, Any] = {
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "reload_dataloaders_every_n_epochs": 1,
    "limit_val_batches": 1,
    "val_check_interval": None,
    "check_val_every_n_epoch": 1,
    "max_epochs": _LARGEST.bit_length(),
    "max_steps": -1,
    "min_epochs": None,
    "min_steps": None,
}


class Fit(NamedTuple):
    batch_size: int
    batches_per_second: float
    device: torch.device


class _Doubling(L.Callback):
    """Doubles the batch size after each epoch, until time or main memory would run out.

    A process that runs out of main memory is killed with no error to catch, so that is estimated.

    Attributes:
        step_seconds: The quickest step of each size that got through its trial.
    """

    def __init__(self, datamodule: Any, seconds: float, largest: int, weights: Path) -> None:
        self.step_seconds: dict[int, float] = {}
        self._datamodule, self._largest, self._weights = datamodule, largest, weights
        self._deadline = time.perf_counter() + seconds
        self._steps: dict[int, list[float]] = defaultdict(list)
        self._started, self._idle_memory, self._peak_memory = 0.0, _memory(), 0

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        torch.save(pl_module.state_dict(), self._weights)

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: Any, *_: Any) -> None:
        self._started = _now(pl_module.device)

    def on_before_backward(self, *_: Any) -> None:
        self._peak_memory = max(self._peak_memory, _memory())

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, *_: Any) -> None:
        self._steps[self._datamodule.batch_size].append(_now(pl_module.device) - self._started)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        size = self._datamodule.batch_size
        steps = self._steps[size]
        self.step_seconds[size] = min(steps)
        if (
            len(steps) == 1  # One batch holds all the data.
            or 2 * size > self._largest
            or time.perf_counter() + 2 * len(steps) * min(steps) > self._deadline
            or 2 * (self._peak_memory - self._idle_memory) > psutil.virtual_memory().available / 2
        ):
            trainer.should_stop = True
        else:
            self._datamodule.batch_size = 2 * size


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _memory() -> int:
    return psutil.Process().memory_info().rss


def largest_batch(
    model: L.LightningModule,
    datamodule: Any,
    seconds: float,
    trainer_options: dict[str, Any],
    divisor_of: int | None,
) -> Fit:
    """Double the batch size from 2 until it no longer fits. The model keeps its weights."""
    given_size = datamodule.batch_size
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "weights.pt")
        doubling = _Doubling(datamodule, seconds, divisor_of or _LARGEST, weights)
        batches = _STEPS_PER_TRIAL * trainer_options.get("accumulate_grad_batches", 1)
        own: dict[str, Any] = {
            "callbacks": [doubling],
            "default_root_dir": folder,
            "limit_train_batches": batches,
        }
        trainer = L.Trainer(**trainer_options | _TRAINER_OPTIONS | own)
        datamodule.batch_size = 2
        try:
            trainer.fit(model, datamodule)
        except RuntimeError as error:
            if not is_oom_error(error):
                raise
        finally:
            datamodule.batch_size = given_size
            model.zero_grad()
            if weights.exists():
                model.load_state_dict(torch.load(weights, CPU, weights_only=False, mmap=True))
    garbage_collection_cuda()
    if not doubling.step_seconds:
        raise DataError("The model does not fit in memory even with the smallest batch.")
    size = largest = max(doubling.step_seconds)
    while divisor_of and divisor_of % size:
        size -= 1
    device = trainer.strategy.root_device
    rate = largest / size / doubling.step_seconds[largest]
    return Fit(size, rate, device if device.type == "cuda" else CPU)
