"""Writes a model's predictions as a CSV file."""

import csv
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from datamodules.common.outputs import claim_file
from datamodules.common.plain_text import csv_cell, some
from datamodules.errors import DataError
from datamodules.loading.run import gather_from_all_ranks

Columns = dict[str, Any]
_RECIPES_HEADER = re.compile(
    rb'(path|item),(class,confidence(,"?probability_.*)?'
    rb"|(loss,tokens|chosen_reward,rejected_reward)(,reply)?"
    rb'|prediction|"?prediction_.*,"?prediction_.*)\r\n'
)
# The user's own model may write any columns, even those of a label file. Its file is known by a
# digest of the content, in an extended attribute.
_DIGEST_ATTRIBUTE = "user.datamodules.predictions"


class PredictionWriter(L.Callback):
    """One line an item, in the data's order, from a `predict_step` that returns columns.

    The column "index" becomes the item's path or id, and "class" the class's name.

    Args:
        path: The file to write.
        inputs: The files that are being read.
        append: Keep the file's lines for other items.
    """

    def __init__(self, path: str | Path, inputs: Iterable[Path] = (), append: bool = False) -> None:
        self.append = append
        self.path = claim_file("out", path, holds_predictions, inputs)
        self._batches: list[Columns] = []

    def on_predict_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if isinstance(outputs, dict) and "index" in outputs:
            self._batches.append({name: _on_cpu(column) for name, column in outputs.items()})
        else:
            rank_zero_warn(
                f"Nothing is written to {self.path}: predict_step must return a dict of tensors "
                'with the batch\'s index, such as {"index": index, "class": logits.argmax(1)}.'
            )

    def on_predict_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        own, self._batches = self._batches, []
        ranks = gather_from_all_ranks(own) if trainer.world_size > 1 else [own]
        batches = [batch for rank in ranks for batch in rank]
        if batches and trainer.is_global_zero:
            columns = {name: _joined([batch[name] for batch in batches]) for name in batches[0]}
            self._write(columns, trainer.datamodule)  # type: ignore[attr-defined]

    def _write(self, columns: Columns, data: Any) -> None:
        index, order = columns.pop("index").sort()
        index, order = index[index >= 0], order[index >= 0]
        table = {"path" if hasattr(data, "root") else "item": map(csv_cell, data.items(index))}
        for name, column in columns.items():
            if isinstance(column, list):
                table[name] = map(csv_cell, [column[at] for at in order.tolist()])
            else:
                table |= _cells(name, column[order], data)
        rows: list[Sequence[str]] = list(zip(*table.values(), strict=True))
        if self.append and self.path.is_file() and self.path.stat().st_size:
            rows = self._earlier_rows(list(table), {row[0] for row in rows}) + rows
        with self._open("w") as file:
            csv.writer(file).writerows([list(table), *rows])
        mark_as_predictions(self.path)
        rank_zero_info(f"Wrote {len(index):,} predictions to {self.path}")

    def _open(self, mode: str) -> IO[str]:
        return self.path.open(mode, newline="", encoding="utf-8", errors="surrogateescape")

    def _earlier_rows(self, header: list[str], replaced: set[str]) -> list[Sequence[str]]:
        with self._open("r") as file:
            earlier_header, *rows = csv.reader(file)
        if earlier_header != header:
            raise DataError(
                f"--append cannot add the columns {some(header)} to {self.path}, which has "
                f"{some(earlier_header)}. Name another file with --out."
            )
        kept: list[Sequence[str]] = [row for row in rows if row[0] not in replaced]
        if len(kept) < len(rows):
            rank_zero_warn(
                f"--append replaces the earlier lines of {len(rows) - len(kept):,} items. To "
                "average several models, write a file for each and run `datamodules submit`."
            )
        return kept


def _on_cpu(column: Any) -> Any:
    return column if isinstance(column, list) else column.cpu()


def _joined(parts: list[Any]) -> Any:
    """A column is a tensor, or a list of texts."""
    if isinstance(parts[0], list):
        return [text for part in parts for text in part]
    return torch.cat(parts)


def mark_as_predictions(path: Path) -> None:
    with suppress(OSError, AttributeError):  # Not every system has extended attributes.
        if path.is_file():
            os.setxattr(path, _DIGEST_ATTRIBUTE, _digest(path))


def holds_predictions(path: Path) -> bool:
    """A file that has been edited since it was written is the user's."""
    with suppress(OSError, AttributeError):
        return os.getxattr(path, _DIGEST_ATTRIBUTE) == _digest(path)
    with path.open("rb") as file:
        return bool(_RECIPES_HEADER.fullmatch(file.readline(1 << 20)))


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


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
    parts = {"probability": "classes", "prediction": "target_names"}
    suffixes = getattr(data, parts[name], ()) if name in parts else ()
    if len(suffixes) != len(values):
        suffixes = range(len(values))
    names = [name] if len(values) == 1 else [f"{name}_{suffix}" for suffix in suffixes]
    return {key: [f"{v:.7g}" for v in row] for key, row in zip(names, values, strict=True)}
