"""A multilayer perceptron for arrays, tables and windows: classification or regression."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.tables.encoding import CODES
from recipes.classifier import Classifier
from recipes.training import Decay
from recipes.weights import ClassLayer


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
        schedule = lr, weight_decay, warmup, decay
        super().__init__(num_outputs, task, multi_label, label_smoothing, weighted_loss, *schedule)
        self.save_hyperparameters()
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

    def class_layers(self) -> list[ClassLayer]:
        return [ClassLayer(self.net[-1])]

    def _pair(self, batch: Any) -> tuple[Any, Tensor]:
        if isinstance(batch, tuple | list):
            return batch[0], batch[1]
        key = self._data.label_key
        if not isinstance(batch, dict) or key not in batch:
            raise DataError("This data has no labels to score. Give labels, or use predict.")
        return {name: values for name, values in batch.items() if name != key}, batch[key]

    def outputs(self, x: Tensor | Mapping[str, Tensor]) -> Tensor:
        if len(self.embeddings) and isinstance(x, Mapping):
            embedded = [table(x[CODES][..., at]) for at, table in enumerate(self.embeddings)]
            x = {**x, CODES: torch.cat(embedded, -1)}
        pieces = [x[key] for key in sorted(x)] if isinstance(x, Mapping) else [x]
        flat = [piece.unsqueeze(-1).flatten(1).to(self.dtype) for piece in pieces]
        return self.net(flat[0] if len(flat) == 1 else torch.cat(flat, 1))
