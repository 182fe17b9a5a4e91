"""The largest batch that a model fits, by Lightning's tuner, and how fast the model takes it."""

import tempfile
import time
from typing import Any, NamedTuple
from unittest import mock

import lightning as L
import psutil
import torch
from lightning.pytorch.tuner import Tuner

from datamodules.errors import DataError
from datamodules.loading.run import CPU

_STEPS_PER_TRIAL = 3
_LARGEST = 8192
_QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Fit(NamedTuple):
    batch_size: int
    batches_per_second: float
    device: torch.device


class _Watch:
    """Times the steps, and ends the doubling before it takes too long or, on a CPU, too much.

    A process that runs out of main memory is killed, and gets no error that the tuner could catch.
    The tuner removes callbacks, so this stands in for two of the model's hooks.
    """

    def __init__(
        self, model: L.LightningModule, datamodule: Any, seconds: float, most: int
    ) -> None:
        self.model, self.datamodule, self.most = model, datamodule, most
        self.deadline = time.perf_counter() + seconds
        self.step_seconds: dict[int, list[float]] = {}
        self._hooks = model.on_train_batch_start, model.on_train_batch_end
        self._started, self._idle_memory, self._peak_memory = 0.0, _memory(), 0

    def on_train_batch_start(self, *arguments: Any) -> Any:
        size = self.datamodule.batch_size
        if size not in self.step_seconds and self.step_seconds and self._too_large(size):
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")  # The tuner's cue.
        self._started = self._now()
        return self._hooks[0](*arguments)

    def on_before_backward(self, *arguments: Any) -> None:
        self._peak_memory = max(self._peak_memory, _memory())
        type(self.model).on_before_backward(self.model, *arguments)

    def on_train_batch_end(self, *arguments: Any) -> None:
        self._hooks[1](*arguments)
        self.step_seconds.setdefault(self.datamodule.batch_size, []).append(
            self._now() - self._started
        )

    def _too_large(self, size: int) -> bool:
        next_trial = 2 * _STEPS_PER_TRIAL * min(self.step_seconds[max(self.step_seconds)])
        next_memory = 2 * (self._peak_memory - self._idle_memory)
        out_of_time = time.perf_counter() + next_trial > self.deadline
        return (
            size > self.most or out_of_time or next_memory > psutil.virtual_memory().available / 2
        )

    def _now(self) -> float:
        if self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)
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
    watch = _Watch(model, datamodule, seconds, divisor_of or _LARGEST)
    names = ("on_train_batch_start", "on_before_backward", "on_train_batch_end")
    hooks = mock.patch.multiple(model, **{name: getattr(watch, name) for name in names})
    # The tuner reloads a checkpoint of its own, which is not to count as the user's.
    with (
        tempfile.TemporaryDirectory() as folder,
        hooks,
        mock.patch.object(datamodule, "load_state_dict"),
    ):
        options = {**trainer_options, **_QUIET, "devices": 1, "default_root_dir": folder}
        trainer = L.Trainer(**{"max_epochs": 1, **options})
        tuner = Tuner(trainer)
        tuner.scale_batch_size(model, datamodule=datamodule, steps_per_trial=_STEPS_PER_TRIAL)
    datamodule.teardown()
    fitted = [size for size, steps in watch.step_seconds.items() if size <= datamodule.batch_size]
    if not fitted:
        raise DataError("The model does not fit in memory even with the smallest batch.")
    size = largest = max(fitted)
    while divisor_of and divisor_of % size:
        size -= 1
    rate = largest / size / min(watch.step_seconds[largest])
    device = trainer.strategy.root_device
    return Fit(size, rate, device if device.type == "cuda" else CPU)
