"""Writes a model's predictions as a CSV file."""

import csv
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from datamodules.common.plain_text import csv_cell
from datamodules.errors import DataError

Columns = dict[str, torch.Tensor]


class PredictionWriter(L.Callback):
    """One line an item, in the data's order, from a `predict_step` that returns columns.

    The column "index" becomes the item's path or id, and "class" the class's name.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._batches: list[Columns] = []

    def on_predict_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self.path.is_dir():
            raise DataError(f"out must name a CSV file, but {self.path} is a folder.")
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def on_predict_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if isinstance(outputs, dict) and "index" in outputs:
            self._batches.append({name: column.cpu() for name, column in outputs.items()})
        else:
            rank_zero_warn(
                f"Nothing is written to {self.path}: predict_step must return a dict of tensors "
                'with the batch\'s index, such as {"index": index, "class": logits.argmax(1)}.'
            )

    def on_predict_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        ranks, self._batches = [self._batches] * trainer.world_size, []
        if trainer.world_size > 1:
            dist.all_gather_object(ranks, ranks[0])
        batches = [batch for rank in ranks for batch in rank]
        if batches and trainer.is_global_zero:
            columns = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
            self._write(columns, trainer.datamodule)  # type: ignore[attr-defined]

    def _write(self, columns: Columns, data: Any) -> None:
        index, order = columns.pop("index").sort()
        index, order = index[index >= 0], order[index >= 0]
        table = {"path" if hasattr(data, "root") else "item": map(csv_cell, data.items(index))}
        for name, column in columns.items():
            table |= _cells(name, column[order], data)
        with self.path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
            csv.writer(file).writerows([list(table), *zip(*table.values(), strict=True)])
        rank_zero_info(f"Wrote {len(index):,} predictions to {self.path}")


def _cells(name: str, column: torch.Tensor, data: Any) -> dict[str, Any]:
    if name == "class":
        classes = [str(label) for label in data.classes]
        if column.ndim == 1:
            names = [classes[label] for label in column.tolist()]
        else:
            names = ["|".join(classes[i] for i in row.nonzero()[:, 0]) for row in column]
        numeric = all(isinstance(label, int | float) for label in data.classes)
        return {name: names if numeric else map(csv_cell, names)}
    values = column.reshape(len(column), -1).T.tolist()
    names = [name] if len(values) == 1 else [f"{name}_{i}" for i in range(len(values))]
    return {key: [f"{v:.7g}" for v in row] for key, row in zip(names, values, strict=True)}
