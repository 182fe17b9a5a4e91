"""Logs the training loss of a whole optimiser step."""

import lightning as L
import torch
from torch import Tensor


class WindowLoss:
    """`train_loss` over all the batches of an accumulation window, and over all ranks.

    By itself, Lightning would log only the window's last batch, on rank 0.
    """

    def __init__(self) -> None:
        self._step: int | None = None
        self._totals = torch.zeros(2)

    def log(
        self,
        module: L.LightningModule,
        batch_idx: int,
        summed: Tensor,
        count: int,
        prog_bar: bool = False,
    ) -> None:
        """Call it in each `training_step`, with the batch's loss summed over `count` items."""
        summed = summed.detach().float()
        totals = torch.stack([summed, torch.full_like(summed, count)])
        try:
            trainer = module.trainer
        except RuntimeError:  # Without a Trainer there is nowhere to log.
            return
        starts_window = batch_idx % trainer.accumulate_grad_batches == 0
        if self._step == trainer.global_step and not starts_window:
            totals += self._totals
        self._step, self._totals = trainer.global_step, totals
        is_last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if is_last or (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            totals = trainer.strategy.reduce(totals.clone(), reduce_op="sum")
        module.log("train_loss", totals[0] / totals[1].clamp(min=1), prog_bar, batch_size=1)
