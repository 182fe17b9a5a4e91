"""A language model's figures for an optimiser step or an evaluation, over all batches and ranks."""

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


class EvaluationMeans:
    """Adds up the metrics of an evaluation's batches, so that every item weighs the same."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}

    def add(self, sums: Mapping[str, Tensor], count: Tensor | int) -> None:
        """Each of `sums` is over `count` items of one batch."""
        for name, value in {**sums, "count": count}.items():
            self._sums[name] = self._sums.get(name, 0.0) + float(value)

    def take(self, trainer: L.Trainer) -> dict[str, float]:
        """The means over all ranks, which must all call it. The sums then start again."""
        sums, self._sums = self._sums, {}
        if not sums:
            return {}
        strategy = trainer.strategy
        own = torch.tensor(list(sums.values()), dtype=torch.float32, device=strategy.root_device)
        *totals, count = strategy.reduce(own, reduce_op="sum").tolist()
        return {name: total / max(count, 1) for name, total in zip(sums, totals, strict=False)}
