"""What the recipes' models share: the optimiser, its schedule, and a loss that is exact."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self, get_args

import lightning as L
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.loader import Loader

Decay = Literal["cosine", "linear"]


class RecipeModel(L.LightningModule):
    """Trains with AdamW, warm-up and decay. Its saved arguments are all plain values."""

    def __init__(
        self, lr: float, weight_decay: float, warmup: float, decay: Decay = "cosine"
    ) -> None:
        super().__init__()
        self.lr = checks.number("lr", lr)
        self.weight_decay = checks.number("weight_decay", weight_decay)
        self.warmup = checks.number("warmup", warmup, below=1)
        self.decay = checks.one_of("decay", decay, get_args(Decay))
        self._window_step: int | None = None
        self._window_totals = torch.zeros(())

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """As Lightning's, but without its parser, which would import what the checkpoint names."""
        kwargs.setdefault("_instantiator", None)
        return super().load_from_checkpoint(*args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "pretrained" in self.hparams:  # It has the weights, so loading it must download none.
            checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]["pretrained"] = False

    def configure_optimizers(self) -> Any:
        total = self.trainer.estimated_stepping_batches
        if not 0 <= total < math.inf:
            raise DataError("The learning-rate schedule needs an end: set max_epochs or max_steps.")
        optimizer, steps = self._new_optimizer(), (int(total), round(self.warmup * total))
        # A plain function stays out of the checkpoint, where a partial would be pickled.
        schedule = LambdaLR(optimizer, lambda step: lr_factor(step, *steps, self.decay))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate("val", batch, batch_idx)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate("test", batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    @property
    def _data(self) -> Any:
        return getattr(self._trainer, "datamodule", None)

    def _new_optimizer(self, **options: Any) -> torch.optim.Optimizer:
        """Biases and norms are not decayed."""
        learned = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in learned if p.ndim >= 2], "weight_decay": self.weight_decay},
            {"params": [p for p in learned if p.ndim < 2], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW([group for group in groups if group["params"]], self.lr, **options)

    def _evaluate(self, split: str, batch: Any, batch_idx: int) -> None:
        raise NotImplementedError

    def _log_metrics(self, split: str) -> None:
        """A subclass that gathers metrics over an evaluation logs them here."""

    def _share_of_step(self, summed: Tensor, count: int, batch_idx: int) -> Tensor:
        """Logs and scales a batch's summed loss, so that every sample of a step weighs the same.

        Lightning divides each loss by the full accumulation, in a short last window too.
        """
        self._log_train_loss(summed, count, batch_idx)
        trainer = self.trainer
        if isinstance(trainer.train_dataloader, Loader):
            return summed / trainer.train_dataloader.loss_divisor(batch_idx)
        # Another loader does not tell its batches' sizes ahead, only their number.
        accumulate = trainer.accumulate_grad_batches
        left = trainer.num_training_batches - (batch_idx - batch_idx % accumulate)
        return summed / (count * min(left, accumulate) / accumulate)

    def _log_train_loss(self, summed: Tensor, count: int, batch_idx: int) -> None:
        """That of a whole optimiser step. Lightning would log only its last batch, on rank 0."""
        totals, _ = self._add_to_window([summed, count], batch_idx)
        self.log("train_loss", totals[0] / totals[1].clamp(min=1), batch_size=1)

    def _add_to_window(self, values: Sequence[Tensor | int], batch_idx: int) -> tuple[Tensor, bool]:
        """The optimiser step's sums so far, and whether they are whole, and so of all ranks."""
        trainer = self.trainer
        totals = torch.stack([_as_float(value, self.device) for value in values])
        starts_window = batch_idx % trainer.accumulate_grad_batches == 0
        if self._window_step == trainer.global_step and not starts_window:
            totals += self._window_totals
        self._window_step, self._window_totals = trainer.global_step, totals
        is_last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if is_last or (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            return trainer.strategy.reduce(totals.clone(), reduce_op="sum"), True
        return totals, False


def lr_factor(step: int, total: int, warmup_steps: int, decay: Decay = "cosine") -> float:
    if step < warmup_steps:
        return (step + 1) / (warmup_steps + 1)
    progress = min((step - warmup_steps) / max(total - warmup_steps, 1), 1)
    return 1 - progress if decay == "linear" else (1 + math.cos(math.pi * progress)) / 2


def _as_float(value: Tensor | int, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().float()
    return torch.full((), value, dtype=torch.float32, device=device)  # No copy from the host.
