"""The one callback that a DataModule adds to its Trainer, to make resuming exact."""

from typing import Any

import lightning as L
import torch.distributed as dist

from datamodules.loading import global_random

CHECKPOINT_KEY = "datamodules_resume"
_COUNTERS = ("ready", "started", "processed", "completed")


class ExactResume(L.Callback):
    """Saves the place of the next batch and each rank's random state, and goes on from there.

    Lightning's own counters depend on the hook in which a checkpoint was saved, and from some
    hooks they skip or repeat batches. On loading they are rewritten to one of two plain states:
    between epochs, or between two batches of an epoch. A checkpoint from inside an accumulation
    window has lost that window's gradients, so the window is taken again.
    """

    def __init__(self) -> None:
        self._last_started: tuple[int, int, int] | None = None
        self._loaded: dict[str, Any] | None = None
        self._random_states: list[dict[str, Any]] = []

    @classmethod
    def add_to(cls, trainer: L.Trainer) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, cls) for callback in callbacks):
            callbacks.insert(0, cls())  # First, so that it has seen a batch before others save.

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        total = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        self._last_started = trainer.current_epoch, batch_idx, total

    def on_save_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._last_started is None:
            if self._loaded:
                checkpoint[CHECKPOINT_KEY] = self._loaded
            return
        epoch, step, total = self._last_started
        progress = trainer.fit_loop.epoch_loop.batch_progress
        finished = progress.total.processed > total
        step, total = step + finished, total + finished
        if finished and (progress.is_last_batch or step >= trainer.num_training_batches):
            epoch, step = epoch + 1, 0
        lost = step % trainer.accumulate_grad_batches
        checkpoint[CHECKPOINT_KEY] = {
            "epoch": epoch,
            "step": step - lost,
            "total_steps": total - lost,
            "random_states": _gather_random_states(trainer),
        }

    def on_load_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._last_started, self._loaded = None, checkpoint.get(CHECKPOINT_KEY)
        if self._loaded is None or "loops" not in checkpoint:
            return
        epoch, step = self._loaded["epoch"], self._loaded["step"]
        if check := getattr(trainer.datamodule, "check_resume", None):  # type: ignore[attr-defined]
            check(mid_epoch=step > 0)
        self._random_states = self._loaded["random_states"]
        loop = checkpoint["loops"]["fit_loop"]
        epochs = dict(zip(_COUNTERS, [epoch + (step > 0)] * 2 + [epoch] * 2, strict=True))
        loop["epoch_progress"] = {"total": epochs, "current": epochs}
        loop["epoch_loop.batch_progress"] = {
            "total": dict.fromkeys(_COUNTERS, self._loaded["total_steps"]),
            "current": dict.fromkeys(_COUNTERS, step),
            "is_last_batch": False,
        }

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        states, self._random_states = self._random_states, []
        if len(states) == trainer.world_size:
            global_random.restore(states[trainer.global_rank], trainer.strategy.root_device)


def _gather_random_states(trainer: L.Trainer) -> list[Any]:
    states = [global_random.capture(trainer.strategy.root_device)] * trainer.world_size
    # After an exception the other ranks may never arrive.
    if trainer.world_size > 1 and dist.is_initialized() and not trainer.interrupted:
        dist.all_gather_object(states, states[0])
        return states
    return states[:1]
