"""A detection model from torchvision, with its losses and mAP."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from datamodules.common import checks
from datamodules.errors import DataError
from recipes.command_line.accumulation import loss_divisor
from recipes.command_line.box_writer import BoxWriter, ResultsByImage, from_all_ranks
from recipes.schedule import with_schedule
from recipes.weight_decay import decay_groups
from recipes.window_loss import WindowLoss

Batch = tuple[list[Tensor], list[dict[str, Tensor]]]

_FAMILIES = ("fasterrcnn", "retinanet", "fcos")
_BATCH_NORM_MOMENTUM = 0.1


class Detector(L.LightningModule):
    """Trains with AdamW on a `DetectionDataModule`, and scores boxes in the original images.

    Args:
        num_classes: The classes, without the background. The command line takes it from the data.
        network: One of torchvision's Faster R-CNN, RetinaNet and FCOS models.
        pretrained: Start from torchvision's ImageNet backbone.
        lr: The peak learning rate. By default 0.001, or 0.0002 with pretrained weights.
        weight_decay: AdamW's decay of the weights.
        warmup: The share of all steps over which the learning rate rises.
        options: Further arguments of the torchvision model, such as `box_score_thresh`.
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
        super().__init__()
        self.save_hyperparameters()
        self.num_classes = checks.whole_number("num_classes", num_classes)
        self.lr = checks.number("lr", (2e-4 if pretrained else 1e-3) if lr is None else lr)
        self.weight_decay = checks.number("weight_decay", weight_decay)
        self.warmup = checks.number("warmup", warmup, below=1)
        self.net: Any = _network(network, pretrained, num_classes, options or {})
        self._train_loss = WindowLoss()
        self._results: ResultsByImage = {}

    def forward(self, images: Sequence[Tensor], targets: Any = None) -> Any:
        """Losses in training, and otherwise each image's boxes, labels and scores."""
        # The model would otherwise resize the images once more, to its own default.
        sides = images[0].shape[1:]
        self.net.transform.min_size, self.net.transform.max_size = (min(sides),), max(sides)
        return self.net([image.expand(3, -1, -1) for image in images], targets)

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

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def predict_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> ResultsByImage:
        """By each sample's index, its detections as COCO results."""
        x, index = batch
        return self._detect(list(x), list(index), "predict")

    def prediction_writer(self, out: str | None, inputs: Iterable[Path]) -> L.Callback:
        """What the command line's `predict` writes with."""
        return BoxWriter(out or "predictions.json", inputs)

    def configure_optimizers(self) -> Any:
        groups = decay_groups(self, self.weight_decay)
        optimizer = torch.optim.AdamW(groups, self.lr)
        return with_schedule(optimizer, self.trainer, self.warmup)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The checkpoint has the weights, so loading it must not download any.
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY].update(pretrained=False, lr=self.lr)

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
            results[row] = data.to_coco(row, boxes, labels - 1, scores, split)
        return results

    def _log_metrics(self, split: str) -> None:
        results, self._results = from_all_ranks(self._results), {}
        for name, value in self._check_data().mean_average_precision(results, split).items():
            # Every rank has the same value, so averaging them changes nothing.
            self.log(f"{split}_{name}", value, prog_bar=name == "map", sync_dist=True)


def _network(name: str, pretrained: bool, num_classes: int, options: dict[str, Any]) -> nn.Module:
    from torchvision import models

    known = [own for own in models.list_models(models.detection) if own.startswith(_FAMILIES)]
    checks.one_of("network", name, known)
    arguments = {"num_classes": num_classes + 1, **options}
    network = models.get_model(name, weights_backbone=None, **arguments)
    if pretrained:
        # With weights, torchvision freezes layers, and a checkpoint would not fit the plain model.
        weights = "IMAGENET1K_V2"
        try:
            trained = models.get_model(name, weights_backbone=weights, **arguments)
        except OSError as error:
            raise DataError(f"The weights of {name} cannot be downloaded ({error}).") from None
        network.load_state_dict(trained.state_dict(), strict=False)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):  # MobileNet's own lags hundreds of steps behind.
            module.momentum = _BATCH_NORM_MOMENTUM
    return network
