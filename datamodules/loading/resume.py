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
        self._resuming = False

    @classmethod
    def of(cls, trainer: L.Trainer) -> "ExactResume | None":
        """The Trainer's own. It has none while Lightning's tuner has set the callbacks aside."""
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        return next((callback for callback in callbacks if isinstance(callback, cls)), None)

    @classmethod
    def add_to(cls, trainer: L.Trainer) -> None:
        if cls.of(trainer) is None:
            # First, so that it has seen a batch before others save.
            trainer.callbacks.insert(0, cls())  # type: ignore[attr-defined]

    def stream_start(self, trainer: L.Trainer) -> dict[str, Any] | None:
        """Where this rank's stream is to go on, if a checkpoint was loaded."""
        return self._loaded and (
            self._for_rank(trainer, "stream") or {"epoch": self._loaded["epoch"]}
        )

    def _for_rank(self, trainer: L.Trainer, name: str) -> Any:
        """What this rank saved, or None if there was no checkpoint or it had other ranks."""
        ranks = self._loaded["ranks"] if self._loaded else []
        return ranks[trainer.global_rank].get(name) if len(ranks) == trainer.world_size else None

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        self._last_started = trainer.current_epoch, batch_idx, progress.total.processed

    def on_save_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._last_started is None:
            if self._loaded:
                checkpoint[CHECKPOINT_KEY] = self._loaded
            return
        epoch, step, total = self._last_started
        progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        finished = progress.total.processed > total
        step, total = step + finished, total + finished
        if finished and (progress.is_last_batch or step >= trainer.num_training_batches):
            epoch, step = epoch + 1, 0
        lost = step % trainer.accumulate_grad_batches
        own = {"random": global_random.capture(trainer.strategy.root_device)}
        if stream_state := getattr(trainer.train_dataloader, "stream_state", None):
            own["stream"] = stream_state(epoch, step - lost)
        checkpoint[CHECKPOINT_KEY] = {
            "epoch": epoch,
            "step": step - lost,
            "total_steps": total - lost,
            "ranks": _from_all_ranks(trainer, own),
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
        self._resuming = True
        loop = checkpoint["loops"]["fit_loop"]
        epochs = dict(zip(_COUNTERS, [epoch + (step > 0)] * 2 + [epoch] * 2, strict=True))
        loop["epoch_progress"] = {"total": epochs, "current": epochs}
        loop["epoch_loop.batch_progress"] = {
            "total": dict.fromkeys(_COUNTERS, self._loaded["total_steps"]),
            "current": dict.fromkeys(_COUNTERS, step),
            "is_last_batch": False,
        }

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._resuming and (states := self._for_rank(trainer, "random")):
            global_random.restore(states, trainer.strategy.root_device)
        self._resuming = False


def _from_all_ranks(trainer: L.Trainer, own: dict[str, Any]) -> list[Any]:
    # After an exception the other ranks may never arrive.
    if trainer.world_size == 1 or not dist.is_initialized() or trainer.interrupted:
        return [own]
    gathered: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(gathered, own)
    return gathered
