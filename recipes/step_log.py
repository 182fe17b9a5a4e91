"""Logs what a language model's optimiser step did, over all of its batches and ranks."""

import time
from collections.abc import Mapping

import lightning as L
import torch
from torch import Tensor
from torch.optim import Optimizer

from recipes.window_loss import WindowTotals


class StepLog:
    """Means such as `train_loss`, and `tokens`, `tokens_per_second`, `lr` and `grad_norm`.

    Attributes:
        tokens: How many have been trained on, over all ranks.
    """

    def __init__(self) -> None:
        self.tokens = 0
        self._totals = WindowTotals()
        self.restart_clock()

    def restart_clock(self) -> None:
        """Call it after a pause in training, such as a validation."""
        self._started = time.perf_counter()

    def log_batch(
        self,
        module: L.LightningModule,
        batch_idx: int,
        sums: Mapping[str, Tensor],
        count: Tensor | int,
        tokens: Tensor,
    ) -> None:
        """Call it in each `training_step`. Each of `sums` is over `count` items of the batch."""
        totals, is_whole = self._totals.add(module, batch_idx, [*sums.values(), count, tokens])
        if totals is None:
            return
        means = totals[:-2] / totals[-2].clamp(min=1)
        for name, mean in zip(sums, means, strict=True):
            module.log(f"train_{name}", mean, prog_bar=name == "loss", batch_size=1)
        if is_whole:
            step_tokens, started = int(totals[-1]), self._started
            self.restart_clock()
            self.tokens += step_tokens
            module.log("tokens", float(self.tokens), batch_size=1)
            module.log("tokens_per_second", step_tokens / (self._started - started), batch_size=1)

    def log_optimizer(self, module: L.LightningModule, optimizer: Optimizer) -> None:
        """Call it before the gradient is clipped."""
        gradients = [p.grad for p in module.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        if hasattr(norm, "full_tensor"):  # Under FSDP, each rank has the norm of its shards.
            norm = norm.full_tensor()
        module.log("grad_norm", norm, batch_size=1)
        module.log("lr", optimizer.param_groups[0]["lr"], batch_size=1)
