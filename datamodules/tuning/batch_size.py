"""The largest batch that a model fits, and how fast the model takes it."""

import tempfile
import time
from pathlib import Path
from typing import Any

import lightning as L
import psutil
import torch
from lightning.pytorch.utilities.memory import garbage_collection_cuda, is_oom_error

from datamodules.errors import DataError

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


class _Done(Exception):
    """Ends the trials without the hooks of a finished fit, in which a model may export itself."""


class _Doubling(L.Callback):
    """Doubles the batch size after each epoch, until time or main memory would run out.

    A process that runs out of main memory is killed with no error to catch, so that is estimated.

    Attributes:
        step_seconds: The quickest step of each size that got through its trial.
    """

    def __init__(self, datamodule: Any, seconds: float, largest: int, folder: Path) -> None:
        self.step_seconds: dict[int, float] = {}
        self._datamodule, self._largest, self._folder = datamodule, largest, folder
        self._deadline = time.perf_counter() + seconds
        self._steps: list[float] = []
        self._saved: set[str] = set()
        self._started, self._idle_memory, self._peak_memory = 0.0, _memory(), 0

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx == 0:
            self._back_up(pl_module)
        self._started = _now(pl_module.device)

    def on_before_backward(self, *_: Any) -> None:
        self._peak_memory = max(self._peak_memory, _memory())

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, *_: Any) -> None:
        self._steps.append(_now(pl_module.device) - self._started)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        size, steps, self._steps = self._datamodule.batch_size, self._steps, []
        self.step_seconds[size] = min(steps)
        if (
            len(steps) == 1  # One batch holds all the data.
            or 2 * size > self._largest
            or time.perf_counter() + 2 * len(steps) * min(steps) > self._deadline
            or 2 * (self._peak_memory - self._idle_memory) > psutil.virtual_memory().available / 2
        ):
            raise _Done
        self._datamodule.batch_size = 2 * size

    def _back_up(self, model: torch.nn.Module) -> None:
        """Add to the folder what a trial may now change. Weights wait while they are frozen."""
        weights = model.named_parameters(remove_duplicate=False)
        skipped = self._saved | {name for name, weight in weights if not weight.requires_grad}
        state = model.state_dict()
        for name in skipped & state.keys():
            del state[name]
        if state:
            torch.save(state, self._folder / f"{len(self._saved)}.backup")
            self._saved.update(state)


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
) -> tuple[int, float, str]:
    """The size, the batches a second at that size, and the device. The model keeps its weights."""
    given_size = datamodule.batch_size
    with tempfile.TemporaryDirectory() as folder:
        doubling = _Doubling(datamodule, seconds, divisor_of or _LARGEST, Path(folder))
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
        except (_Done, RuntimeError) as error:
            if not isinstance(error, _Done) and not is_oom_error(error):
                raise
            model.teardown("fit")
        finally:
            datamodule.batch_size = given_size
            model.zero_grad()
            for path in Path(folder).glob("*.backup"):
                model.load_state_dict(torch.load(path, "cpu", weights_only=False), strict=False)
    garbage_collection_cuda()
    if not doubling.step_seconds:
        raise DataError("The model does not fit in memory even with the smallest batch.")
    size = largest = max(doubling.step_seconds)
    while divisor_of and divisor_of % size:
        size -= 1
    device = trainer.strategy.root_device
    rate = largest / size / doubling.step_seconds[largest]
    return size, rate, str(device) if device.type == "cuda" else "cpu"
