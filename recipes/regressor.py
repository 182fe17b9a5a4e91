"""The loss, metrics and predictions of regression, for models that also classify."""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric, R2Score

from datamodules.common import checks
from recipes.classifier import Classifier
from recipes.window_loss import loss_divisor


class ClassifierOrRegressor(Classifier):
    """A subclass supplies `outputs` and `configure_optimizers`.

    Regression learns standardised targets, predicts in the targets' own units, and reports RMSE,
    MAE and R squared.
    """

    target_center: Tensor
    target_scale: Tensor

    def __init__(
        self,
        num_outputs: int,
        task: str | None,
        multi_label: bool,
        label_smoothing: float,
        weighted_loss: bool,
    ) -> None:
        super().__init__(num_outputs, multi_label, label_smoothing, weighted_loss)
        checks.one_of("task", task, ("classification", "regression", None))
        self.regresses = task == "regression"
        if self.regresses:
            self.register_buffer("target_center", torch.zeros(num_outputs))
            self.register_buffer("target_scale", torch.ones(num_outputs))
            self.metrics = nn.ModuleDict({split: _regression_metrics() for split in self.metrics})

    def outputs(self, x: Any) -> Tensor:
        """Logits, or standardised targets."""
        raise NotImplementedError

    def forward(self, x: Any) -> Tensor:
        """Logits, or predicted targets of shape (batch, outputs)."""
        return self._in_own_units(self.outputs(x)) if self.regresses else self.outputs(x)

    def evaluation_logits(self, x: Any) -> Tensor:
        return self.outputs(x) if self.regresses else self(x)

    def setup(self, stage: str) -> None:
        # A checkpoint is restored after this, and then has the last word.
        if self.regresses and stage == "fit" and hasattr(self._datamodule, "measure_targets"):
            scaler = self._datamodule.measure_targets()
            # The steps of a horizon share their statistics.
            self.target_center.view(-1, scaler.center.size)[:] = torch.tensor(scaler.center.ravel())
            self.target_scale.view(-1, scaler.scale.size)[:] = torch.tensor(scaler.scale.ravel())

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        if not self.regresses:
            return super().training_step(batch, batch_idx)
        x, y = batch
        summed = F.mse_loss(self.outputs(x).float(), self._standardised(y)) * len(y)
        self._train_loss.log(self, batch_idx, summed, len(y))
        return summed / loss_divisor(self.trainer, batch_idx, len(y))

    def predict_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> dict[str, Tensor]:
        if not self.regresses:
            return super().predict_step(batch, batch_idx)
        x, index = batch
        return {"index": index, "prediction": self._in_own_units(self.evaluation_logits(x))}

    def _in_own_units(self, outputs: Tensor) -> Tensor:
        return outputs.float() * self.target_scale + self.target_center

    def _standardised(self, y: Tensor) -> Tensor:
        return (y.reshape(len(y), -1).float() - self.target_center) / self.target_scale

    def _evaluate(self, split: str, x: Tensor, y: Tensor) -> None:
        if not self.regresses:
            return super()._evaluate(split, x, y)
        outputs, targets = self.evaluation_logits(x).float(), self._standardised(y)
        self.log(f"{split}_loss", F.mse_loss(outputs, targets), batch_size=len(y), sync_dist=True)
        for name, metric in self.metrics[split].named_children():
            # No metric depends on the center, and leaving it out spares float32's digits.
            unit = 1 if name == "r2" else self.target_scale
            metric.update(outputs * unit, targets * unit)  # type: ignore[operator]

    def _log_metrics(self, split: str) -> None:
        if not self.regresses:
            return super()._log_metrics(split)
        for name, metric in self.metrics[split].named_children():
            assert isinstance(metric, Metric)
            with suppress(ValueError):  # R squared needs two samples.
                self.log(f"{split}_{name}", metric.compute(), prog_bar=True, sync_dist=True)
            metric.reset()


def _regression_metrics() -> nn.ModuleDict:
    metrics = {"rmse": MeanSquaredError(squared=False), "mae": MeanAbsoluteError(), "r2": R2Score()}
    return nn.ModuleDict(metrics)
