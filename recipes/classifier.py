"""The loss, metrics and predictions that classifiers share."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import classification

from datamodules.common import checks
from recipes.checkpoints import RecipeModel
from recipes.window_loss import WindowLoss, loss_divisor

_MOST_CLASSES_WITH_RECALL = 1000  # torchmetrics counts every pair of classes.
_MOST_CLASSES_LISTED = 100


class Classifier(RecipeModel):
    """A subclass supplies `forward`, which gives logits, and `configure_optimizers`.

    Args:
        num_classes: The number of outputs.
        multi_label: Labels are rows of zeros and ones, and classes do not exclude each other.
        label_smoothing: The share of each label that is spread over all classes in training.
        weighted_loss: Weigh the training loss by the DataModule's `class_weights`.

    Attributes:
        predicts_probabilities: `predict_step` also gives every class's probability.
    """

    class_weights: Tensor | None
    predicts_probabilities = False

    def __init__(
        self,
        num_classes: int,
        multi_label: bool = False,
        label_smoothing: float = 0.0,
        weighted_loss: bool = False,
    ) -> None:
        super().__init__()
        self.num_classes = checks.whole_number("num_classes (has the data labels?)", num_classes)
        self.multi_label, self.weighted_loss = bool(multi_label), weighted_loss
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, below=1)
        self._train_loss = WindowLoss()
        self.register_buffer("class_weights", None, persistent=False)
        self.metrics = nn.ModuleDict({split: self._new_metrics() for split in ("val", "test")})

    def evaluation_logits(self, x: Tensor) -> Tensor:
        return self(x)

    def on_train_start(self) -> None:
        if self.weighted_loss:
            self.class_weights = self._datamodule.class_weights.to(self.device)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        loss = self._summed_loss(self(x), y, self.label_smoothing, self.class_weights)
        self._train_loss.log(self, batch_idx, loss, len(y))
        return loss / loss_divisor(self.trainer, batch_idx, len(y))

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._evaluate("val", *batch)

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._evaluate("test", *batch)

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def predict_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> dict[str, Tensor]:
        x, index = batch
        logits = self.evaluation_logits(x).float()
        chances = logits.sigmoid() if self.multi_label else logits.softmax(1)
        if self.multi_label:
            confidence, label = torch.maximum(chances, 1 - chances).amin(1), chances > 0.5
        else:
            confidence, label = chances.max(1)
        columns = {"index": index, "class": label, "confidence": confidence}
        if self.predicts_probabilities:
            columns["probability"] = chances
        return columns

    @property
    def _datamodule(self) -> Any:
        return getattr(self.trainer, "datamodule", None)

    def _summed_loss(
        self, logits: Tensor, y: Tensor, smoothing: float = 0.0, weights: Tensor | None = None
    ) -> Tensor:
        logits, y = logits.float(), y.float() if y.ndim == 2 else y
        if self.multi_label:
            return F.binary_cross_entropy_with_logits(logits, y, reduction="none").mean(1).sum()
        weights = None if weights is None else weights.float()
        return F.cross_entropy(logits, y, weights, reduction="sum", label_smoothing=smoothing)

    def _new_metrics(self) -> nn.ModuleDict:
        count = max(self.num_classes, 2)
        accuracy: Any = classification.MulticlassAccuracy
        recall: Any = classification.MulticlassRecall
        if self.multi_label:
            accuracy, recall = classification.MultilabelAccuracy, classification.MultilabelRecall
        metrics = {"accuracy": accuracy(count, average="micro", validate_args=False)}
        if count <= _MOST_CLASSES_WITH_RECALL:
            metrics["recall"] = recall(count, average=None, validate_args=False)
        return nn.ModuleDict(metrics)

    def _evaluate(self, split: str, x: Tensor, y: Tensor) -> None:
        logits = self.evaluation_logits(x).float()
        loss = self._summed_loss(logits, y) / len(y)
        self.log(f"{split}_loss", loss, batch_size=len(y), sync_dist=True)
        predicted = (logits > 0).long() if self.multi_label else logits.argmax(1)
        if y.ndim == 2:  # A soft label counts as its likeliest class, or classes.
            y = y > 0.5 if self.multi_label else y.argmax(1)
        for metric in self.metrics[split].children():
            metric.update(predicted, y.long())  # type: ignore[operator]

    def _log_metrics(self, split: str) -> None:
        values = {}
        for name, metric in self.metrics[split].named_children():
            values[name] = metric.compute()  # type: ignore[operator]
            metric.reset()  # type: ignore[operator]
        # The values are already those of all ranks, so averaging them changes nothing.
        self.log(f"{split}_accuracy", values["accuracy"], prog_bar=True, sync_dist=True)
        if "recall" in values and self.num_classes <= _MOST_CLASSES_LISTED:
            classes = loggable_names(getattr(self._datamodule, "classes", ()), self.num_classes)
            names = (f"{split}_recall/{name}" for name in classes)
            self.log_dict(dict(zip(names, values["recall"], strict=False)), sync_dist=True)


def loggable_names(classes: Sequence[Any], num_classes: int) -> list[str]:
    """Names that loggers and terminals take as plain text."""
    names = [re.sub(r"[^\w.-]", "_", str(name)) for name in classes]
    if len(set(names)) == num_classes:
        return names
    return [str(label) for label in range(num_classes)]
