"""Weighs and logs the training loss of a whole optimiser step, under gradient accumulation."""

from collections.abc import Sequence

import lightning as L
import torch
from torch import Tensor

from datamodules.loading.loader import Loader


def loss_divisor(trainer: L.Trainer, batch_idx: int, batch_size: int) -> float:
    """Divide a batch's summed loss by this, and every sample of a step weighs the same.

    Lightning divides each loss by the full accumulation, in a short last window too.
    """
    if isinstance(trainer.train_dataloader, Loader):
        return trainer.train_dataloader.loss_divisor(batch_idx)
    # Another loader does not tell its batches' sizes ahead, only their number.
    accumulate = trainer.accumulate_grad_batches
    left = trainer.num_training_batches - (batch_idx - batch_idx % accumulate)
    return batch_size * min(left, accumulate) / accumulate


class WindowTotals:
    """Adds numbers up over all the batches of an accumulation window, and over all ranks."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._totals = torch.zeros(())

    def add(
        self, module: L.LightningModule, batch_idx: int, values: Sequence[Tensor | int]
    ) -> tuple[Tensor | None, bool]:
        """The totals so far, or None without a Trainer, and whether this batch ends the window."""
        try:
            trainer = module.trainer
        except RuntimeError:
            return None, False
        totals = torch.stack([_as_float(value, module.device) for value in values])
        starts_window = batch_idx % trainer.accumulate_grad_batches == 0
        if self._step == trainer.global_step and not starts_window:
            totals += self._totals
        self._step, self._totals = trainer.global_step, totals
        is_last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if is_last or (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            return trainer.strategy.reduce(totals.clone(), reduce_op="sum"), True
        return totals, False


class WindowLoss:
    """`train_loss` over a whole window. Lightning would log only its last batch, on rank 0."""

    def __init__(self) -> None:
        self._totals = WindowTotals()

    def log(
        self,
        module: L.LightningModule,
        batch_idx: int,
        summed: Tensor,
        count: int,
        prog_bar: bool = False,
    ) -> None:
        """Call it in each `training_step`, with the batch's loss summed over `count` items."""
        totals, _ = self._totals.add(module, batch_idx, [summed, count])
        if totals is not None:
            module.log("train_loss", totals[0] / totals[1].clamp(min=1), prog_bar, batch_size=1)


def _as_float(value: Tensor | int, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().float()
    return torch.full((), value, dtype=torch.float32, device=device)  # No copy from the host.
