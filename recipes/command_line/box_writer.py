"""Writes a model's detections as a file of COCO results."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.utilities import rank_zero_info

from datamodules.common.outputs import claim_file
from datamodules.common.plain_text import printable
from datamodules.loading.run import gather_from_all_ranks

_KEYS = ["image_id", "file_name", "category_id", "bbox", "score"]

ResultsByImage = dict[int, list[dict[str, Any]]]


def from_all_ranks(own: ResultsByImage) -> list[dict[str, Any]]:
    """In the order of the images. One that several ranks have seen counts once."""
    parts = gather_from_all_ranks(own)
    by_image = {row: results for part in parts for row, results in part.items()}
    return [result for row in sorted(by_image) for result in by_image[row]]


class BoxWriter(L.Callback):
    """Collects what `predict_step` returns, which is COCO results by each image's index."""

    def __init__(self, path: str | Path, inputs: Iterable[Path] = ()) -> None:
        self.path = claim_file("out", path, _is_our_results, inputs)
        self._results: ResultsByImage = {}

    def on_predict_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._results.update(outputs)

    def on_predict_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        results = from_all_ranks(self._results)
        if trainer.is_global_zero:
            self.path.write_text(json.dumps(results), encoding="utf-8")
        rank_zero_info(printable(f"Wrote {len(results):,} boxes to {self.path}"))


def _is_our_results(path: Path) -> bool:
    try:
        results = json.loads(path.read_bytes())
        return isinstance(results, list) and all(list(result) == _KEYS for result in results)
    except (ValueError, TypeError, RecursionError):
        return False
