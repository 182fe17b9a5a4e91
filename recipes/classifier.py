"""The loss, metrics and predictions of classification and of regression."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MeanAbsoluteError, MeanSquaredError, R2Score, classification

from datamodules.common import checks
from recipes.training import RecipeModel

_MOST_CLASSES_LISTED = 100


class Classifier(RecipeModel):
    """A subclass supplies `outputs`, which gives logits or standardised targets.

    Regression learns standardised targets, and predicts in the targets' own units.

    Attributes:
        predicts_probabilities: `predict_step` also gives every class's probability.
    """

    target_center: Tensor
    target_scale: Tensor
    class_weights: Tensor | None
    predicts_probabilities = False

    def __init__(
        self,
        num_classes: int,
        task: str | None,
        multi_label: bool | None,
        label_smoothing: float,
        weighted_loss: bool,
        *schedule: Any,
    ) -> None:
        super().__init__(*schedule)
        self.num_classes = checks.whole_number("num_classes (has the data labels?)", num_classes)
        checks.one_of("task", task, ("classification", "regression", None))
        self.regresses = task == "regression"
        self.multi_label, self.weighted_loss = bool(multi_label), weighted_loss
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, below=1)
        self.register_buffer("class_weights", None, persistent=False)
        if self.regresses:
            self.register_buffer("target_center", torch.zeros(num_classes))
            self.register_buffer("target_scale", torch.ones(num_classes))
        self.metrics: Any = nn.ModuleDict({split: self._new_metrics() for split in ("val", "test")})

    def outputs(self, x: Any) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Any) -> Tensor:
        """Logits, or predicted targets of shape (batch, outputs)."""
        return self._in_own_units(self.outputs(x)) if self.regresses else self.outputs(x)

    def evaluation_logits(self, x: Any) -> Tensor:
        return self.outputs(x) if self.regresses else self(x)

    def setup(self, stage: str) -> None:
        # A checkpoint is restored after this, and then has the last word.
        if self.regresses and stage == "fit" and hasattr(self._data, "measure_targets"):
            scaler = self._data.measure_targets()
            # The steps of a horizon share their statistics.
            self.target_center.view(-1, scaler.center.size)[:] = torch.tensor(scaler.center.ravel())
            self.target_scale.view(-1, scaler.scale.size)[:] = torch.tensor(scaler.scale.ravel())

    def on_train_start(self) -> None:
        if self.weighted_loss:
            self.class_weights = self._data.class_weights.to(self.device).float()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        x, y = self._pair(batch)
        outputs = self.outputs(x) if self.regresses else self(x)
        loss = self._summed_loss(outputs, y, self.label_smoothing, self.class_weights)
        return self._share_of_step(loss, len(y), batch_idx)

    def predict_step(self, batch: tuple[Any, Tensor], batch_idx: int) -> dict[str, Tensor]:
        x, index = batch
        logits = self.evaluation_logits(x).float()
        if self.regresses:
            return {"index": index, "prediction": self._in_own_units(logits)}
        chances = logits.sigmoid() if self.multi_label else logits.softmax(1)
        if self.multi_label:
            confidence, label = torch.maximum(chances, 1 - chances).amin(1), chances > 0.5
        else:
            confidence, label = chances.max(1)
        columns = {"index": index, "class": label, "confidence": confidence}
        if self.predicts_probabilities:
            columns["probability"] = chances
        return columns

    def _pair(self, batch: Any) -> tuple[Any, Tensor]:
        return batch[0], batch[1]

    def _in_own_units(self, outputs: Tensor) -> Tensor:
        return outputs.float() * self.target_scale + self.target_center

    def _standardised(self, y: Tensor) -> Tensor:
        return (y.reshape(len(y), -1).float() - self.target_center) / self.target_scale

    def _summed_loss(
        self, outputs: Tensor, y: Tensor, smoothing: float = 0.0, weights: Tensor | None = None
    ) -> Tensor:
        outputs, y = outputs.float(), y.float() if y.ndim == 2 else y
        if self.regresses:
            return F.mse_loss(outputs, self._standardised(y)) * len(y)
        if self.multi_label:
            return F.binary_cross_entropy_with_logits(outputs, y, reduction="none").mean(1).sum()
        return F.cross_entropy(outputs, y, weights, reduction="sum", label_smoothing=smoothing)

    def _new_metrics(self) -> nn.ModuleDict:
        if self.regresses:
            errors = {"rmse": MeanSquaredError(squared=False), "mae": MeanAbsoluteError()}
            return nn.ModuleDict({**errors, "r2": R2Score()})
        count = max(self.num_classes, 2)
        accuracy: Any = classification.MulticlassAccuracy
        recall: Any = classification.MulticlassRecall
        if self.multi_label:
            accuracy, recall = classification.MultilabelAccuracy, classification.MultilabelRecall
        metrics = {"accuracy": accuracy(count, average="micro", validate_args=False)}
        if count <= _MOST_CLASSES_LISTED:
            metrics["recall"] = recall(count, average=None, validate_args=False)
        return nn.ModuleDict(metrics)

    def _evaluate(self, split: str, batch: Any, batch_idx: int) -> None:
        x, y = self._pair(batch)
        outputs = self.evaluation_logits(x).float()
        loss = self._summed_loss(outputs, y) / len(y)
        self.log(f"{split}_loss", loss, batch_size=len(y), sync_dist=True)
        if self.regresses:
            for name, metric in self.metrics[split].items():
                # No metric depends on the center, and leaving it out spares float32's digits.
                unit = 1 if name == "r2" else self.target_scale
                metric.update(outputs * unit, self._standardised(y) * unit)
            return
        predicted = (outputs > 0).long() if self.multi_label else outputs.argmax(1)
        if y.ndim == 2:  # A soft label counts as its likeliest class, or classes.
            y = y > 0.5 if self.multi_label else y.argmax(1)
        for metric in self.metrics[split].values():
            metric.update(predicted, y.long())

    def _log_metrics(self, split: str) -> None:
        # The values are already those of all ranks, so averaging them changes nothing.
        for name, metric in self.metrics[split].items():
            if name == "recall":
                log_by_class(self, f"{split}_recall", metric.compute()[: self.num_classes])
            else:
                with suppress(ValueError):  # R squared needs two samples.
                    self.log(f"{split}_{name}", metric.compute(), prog_bar=True, sync_dist=True)
            metric.reset()


def log_by_class(model: RecipeModel, title: str, scores: Tensor) -> None:
    """Under names that loggers and terminals take as plain text, unless there are too many."""
    classes = getattr(model._data, "classes", ())
    names: Sequence[Any] = [re.sub(r"[^\w.-]", "_", str(name)) for name in classes]
    if len(set(names)) != len(scores):
        names = range(len(scores))
    if len(scores) <= _MOST_CLASSES_LISTED:
        named = zip(names, scores, strict=True)
        model.log_dict({f"{title}/{name}": score for name, score in named}, sync_dist=True)
