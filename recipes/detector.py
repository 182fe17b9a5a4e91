"""A detection model, with its losses and mAP."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor

from datamodules.common import checks
from datamodules.errors import DataError
from recipes.command_line.predictions import BoxWriter, ResultsByImage, from_all_ranks
from recipes.dense_model import DenseModel
from recipes.detection_networks import class_layers_of, detection_network
from recipes.weights import ClassLayer
from recipes.window_loss import loss_divisor

Batch = tuple[list[Tensor], list[dict[str, Tensor]]]


class Detector(DenseModel):
    """Trains with AdamW on a `DetectionDataModule`, and scores boxes in the original images.

    Args:
        num_classes: The classes, without the background. The command line takes it from the data.
        network: One of torchvision's Faster R-CNN, RetinaNet and FCOS models. Or a timm model,
            such as "resnet18.a1_in1k", as the backbone of a light Faster R-CNN. Or the Hub name or
            folder of a transformers model, such as "facebook/detr-resnet-50".
        pretrained: Start from the backbone's pretrained weights, or the transformers model's.
        lr: The peak learning rate. By default 0.001, or 0.0002 with pretrained weights.
        weight_decay: AdamW's decay of the weights.
        warmup: The share of all steps over which the learning rate rises.
        options: Further arguments of the torchvision model, such as `box_score_thresh`, or
            settings of the transformers model's config.
    """

    def __init__(
        self,
        num_classes: int,
        network: str = "fasterrcnn_mobilenet_v3_large_fpn",
        pretrained: bool = False,
        lr: float | None = None,
        weight_decay: float = 0.01,
        warmup: float = 0.05,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(pretrained, lr, weight_decay, warmup)
        self.save_hyperparameters()
        self.num_classes = checks.whole_number("num_classes", num_classes)
        self.net: Any = detection_network(network, pretrained, num_classes + 1, options or {})
        self._results: ResultsByImage = {}

    def forward(self, images: Sequence[Tensor], targets: Any = None) -> Any:
        """Losses in training, and otherwise each image's boxes, labels and scores."""
        if hasattr(self.net, "transform"):  # It would resize the images once more.
            sides = images[0].shape[1:]
            self.net.transform.min_size, self.net.transform.max_size = (min(sides),), max(sides)
        return self.net([image.expand(3, -1, -1) for image in images], targets)

    def class_layers(self) -> list[ClassLayer]:
        return class_layers_of(self.net, self.num_classes)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, targets = batch
        self._check_data()
        loss = torch.stack(list(self(images, targets).values())).sum() * len(images)
        self._train_loss.log(self, batch_idx, loss, len(images))
        return loss / loss_divisor(self.trainer, batch_idx, len(images))

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._results |= self._detect(batch[0], [own["image_id"] for own in batch[1]], "val")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._results |= self._detect(batch[0], [own["image_id"] for own in batch[1]], "test")

    def predict_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> ResultsByImage:
        """By each sample's index, its detections as COCO results."""
        x, index = batch
        return self._detect(list(x), list(index), "predict")

    def prediction_writer(self, out: str | None, inputs: Iterable[Path]) -> L.Callback:
        """What the command line's `predict` writes with."""
        return BoxWriter(out or "predictions.json", inputs)

    def _check_data(self) -> Any:
        data: Any = getattr(self.trainer, "datamodule", None)
        if getattr(data, "target_format", None) != "torchvision":
            raise DataError(
                'Detector needs a DetectionDataModule with target_format="torchvision".'
            )
        return data

    def _detect(self, images: list[Tensor], rows: list[Tensor], split: str) -> ResultsByImage:
        data, results = self._check_data(), {}
        for row, found in zip(map(int, rows), self(images), strict=True):
            kept = found["labels"] > 0
            boxes, labels, scores = (found[key][kept] for key in ("boxes", "labels", "scores"))
            results[row] = data.to_coco(row, boxes, labels, scores, split, "torchvision")
        return results

    def _log_metrics(self, split: str) -> None:
        results, self._results = from_all_ranks(self._results), {}
        for name, value in self._check_data().mean_average_precision(results, split).items():
            # Every rank has the same value, so averaging them changes nothing.
            self.log(f"{split}_{name}", value, prog_bar=name == "map", sync_dist=True)
