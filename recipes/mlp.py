"""A multilayer perceptron for arrays, tables and windows: classification or regression."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric, R2Score

from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.tables.encoding import CODES
from recipes.classifier import Classifier
from recipes.command_line.accumulation import loss_divisor
from recipes.schedule import Decay, with_schedule


class MLP(Classifier):
    """Flattens each sample. It reports accuracy and recall, or RMSE, MAE and R squared.

    Regression learns standardised targets, and predicts in the targets' own units.

    Args:
        num_features: The values in one sample. The command line takes it from the data.
        num_outputs: The number of classes or target values. Likewise.
        task: What the labels are. Likewise.
        hidden: The width of each hidden layer. None at all gives a linear model.
        dropout: After each hidden layer.
        lr: The peak learning rate of AdamW.
        weight_decay: AdamW's decay of the weight matrices.
        warmup: The share of all steps over which the learning rate rises.
        decay: How it then falls to zero.
        label_smoothing: The share of each label that is spread over all classes in training.
        weighted_loss: Weigh the training loss by the DataModule's `class_weights`.
        multi_label: A sample can have several classes. The command line takes it from the data.
        code_counts: How many codes each text column of a table has. Likewise.
        codes_per_sample: How many of `num_features` are codes, over all steps. Likewise.
        embedding_size: The most values that stand for one code.
    """

    target_center: Tensor
    target_scale: Tensor

    def __init__(
        self,
        num_features: int,
        num_outputs: int,
        task: Literal["classification", "regression"] | None = "classification",
        hidden: Sequence[int] = (512, 256),
        dropout: float = 0.1,
        lr: float = 2e-3,
        weight_decay: float = 0.05,
        warmup: float = 0.05,
        decay: Decay = "cosine",
        label_smoothing: float = 0.0,
        weighted_loss: bool = False,
        multi_label: bool | None = None,
        code_counts: Sequence[int] | None = None,
        codes_per_sample: int | None = None,
        embedding_size: int = 16,
    ) -> None:
        if not num_outputs:
            raise DataError("The MLP needs labels that are classes or regression targets.")
        super().__init__(num_outputs, bool(multi_label), label_smoothing, weighted_loss)
        self.save_hyperparameters()
        self.regresses = (
            checks.one_of("task", task, ("classification", "regression")) == "regression"
        )
        self.lr, self.weight_decay = (
            checks.number("lr", lr),
            checks.number("weight_decay", weight_decay),
        )
        self.warmup = checks.number("warmup", warmup, below=1)
        self.decay = checks.one_of("decay", decay, ("cosine", "linear"))
        checks.number("dropout", dropout, below=1)
        self.net, width = nn.Sequential(), checks.whole_number("num_features", num_features)
        largest = checks.whole_number("embedding_size", embedding_size)
        sizes = [(count, min(count, largest)) for count in code_counts or ()]
        self.embeddings = nn.ModuleList(nn.Embedding(*size) for size in sizes)
        if sizes:
            steps = (codes_per_sample or len(sizes)) // len(sizes)
            width += steps * sum(size - 1 for _, size in sizes)
        for weight in self.embeddings.parameters():
            # The code for unseen values may never be trained, and should then say nothing.
            nn.init.normal_(weight, std=0.1)[-1].detach().zero_()
        for size in hidden:
            self.net.append(nn.Linear(width, checks.whole_number("hidden", size)))
            self.net.extend([nn.GELU(), nn.Dropout(dropout)])
            width = size
        self.net.append(nn.Linear(width, num_outputs))
        if self.regresses:
            self.register_buffer("target_center", torch.zeros(num_outputs))
            self.register_buffer("target_scale", torch.ones(num_outputs))
            self.metrics = nn.ModuleDict({split: _regression_metrics() for split in self.metrics})

    def forward(self, x: Tensor | Mapping[str, Tensor]) -> Tensor:
        """Logits, or predicted targets of shape (batch, num_outputs)."""
        outputs = self._outputs(x)
        return (
            outputs.float() * self.target_scale + self.target_center if self.regresses else outputs
        )

    def setup(self, stage: str) -> None:
        # A checkpoint is restored after this, and then has the last word.
        if self.regresses and stage == "fit" and hasattr(self._datamodule, "measure_targets"):
            scaler = self._datamodule.measure_targets()
            # The steps of a horizon share their statistics.
            self.target_center.view(-1, scaler.center.size)[:] = torch.tensor(scaler.center.ravel())
            self.target_scale.view(-1, scaler.scale.size)[:] = torch.tensor(scaler.scale.ravel())

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        x, y = self._pair(batch)
        if not self.regresses:
            return super().training_step((x, y), batch_idx)
        summed = F.mse_loss(self._outputs(x).float(), self._standardised(y)) * len(y)
        self._train_loss.log(self, batch_idx, summed, len(y))
        return summed / loss_divisor(self.trainer, batch_idx, len(y))

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate("val", *self._pair(batch))

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate("test", *self._pair(batch))

    def predict_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> dict[str, Tensor]:
        if not self.regresses:
            return super().predict_step(batch, batch_idx)
        return {"index": batch[1], "prediction": self(batch[0])}

    def configure_optimizers(self) -> Any:
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters() if p.ndim > 1]},
            {"params": [p for p in self.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, self.lr, weight_decay=self.weight_decay)
        return with_schedule(optimizer, self.trainer, self.warmup, self.decay)

    def _pair(self, batch: Any) -> tuple[Any, Tensor]:
        if isinstance(batch, tuple | list):
            return batch[0], batch[1]
        key = self._datamodule.label_key
        if not isinstance(batch, dict) or key not in batch:
            raise DataError("This data has no labels to score. Give labels, or use predict.")
        return {name: values for name, values in batch.items() if name != key}, batch[key]

    def _outputs(self, x: Tensor | Mapping[str, Tensor]) -> Tensor:
        if len(self.embeddings) and isinstance(x, Mapping):
            embedded = [table(x[CODES][..., at]) for at, table in enumerate(self.embeddings)]
            x = {**x, CODES: torch.cat(embedded, -1)}
        pieces = [x[key] for key in sorted(x)] if isinstance(x, Mapping) else [x]
        flat = [piece.unsqueeze(-1).flatten(1).to(self.dtype) for piece in pieces]
        return self.net(flat[0] if len(flat) == 1 else torch.cat(flat, 1))

    def _standardised(self, y: Tensor) -> Tensor:
        return (y.reshape(len(y), -1).float() - self.target_center) / self.target_scale

    def _evaluate(self, split: str, x: Tensor, y: Tensor) -> None:
        if not self.regresses:
            return super()._evaluate(split, x, y)
        outputs, targets = self._outputs(x).float(), self._standardised(y)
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
