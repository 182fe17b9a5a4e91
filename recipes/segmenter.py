"""A semantic segmentation model from torchvision or transformers, with its loss and mIoU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.classification import MulticlassJaccardIndex

from augment.fields import VOID
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images.finish import NAMED_SCALES
from datamodules.loading.run import trainer_run
from recipes.classifier import log_by_class
from recipes.command_line.predictions import MaskWriter
from recipes.training import RecipeModel
from recipes.weights import ClassLayer, torchvision_model, transformers_model

SEGFORMER = "segformer"


class Segmenter(RecipeModel):
    """Trains with AdamW on a `SegmentationDataModule`, and scores images at their original size.

    Args:
        num_classes: The number of outputs. The command line takes it from the data.
        network: One of torchvision's segmentation models, such as "deeplabv3_resnet50". Or
            "segformer" for a new SegFormer-B0, or the Hub name or folder of a transformers model.
        pretrained: Start from torchvision's ImageNet backbone, or the transformers model's weights.
        lr: The peak learning rate. By default 0.001, or 0.0002 with pretrained weights.
        weight_decay: AdamW's decay of the weights.
        warmup: The share of all steps over which the learning rate rises.
        weighted_loss: Weigh the training loss by the DataModule's `class_weights`.
    """

    class_weights: Tensor | None
    prediction_writer = MaskWriter

    def __init__(
        self,
        num_classes: int,
        network: str = "lraspp_mobilenet_v3_large",
        pretrained: bool = False,
        lr: float | None = None,
        weight_decay: float = 0.01,
        warmup: float = 0.05,
        weighted_loss: bool = False,
    ) -> None:
        usual_lr = 2e-4 if pretrained else 1e-3
        super().__init__(usual_lr if lr is None else lr, weight_decay, warmup)
        self.save_hyperparameters()
        self.hparams["lr"] = self.lr  # A checkpoint no longer says that it was pretrained.
        self.num_classes = checks.whole_number("num_classes", num_classes, least=2)
        self.weighted_loss = weighted_loss
        self.net = _network(network, pretrained, num_classes)
        self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.register_buffer("class_weights", None, persistent=False)
        self.miou = MulticlassJaccardIndex(num_classes, "macro", VOID, validate_args=False)
        self.class_iou = MulticlassJaccardIndex(num_classes, "none", VOID, validate_args=False)

    @property
    def pretrained_view(self) -> dict[str, Any]:
        """The data's argument for the normalisation that the weights expect."""
        return {"normalize": NAMED_SCALES["imagenet"]} if self.hparams["pretrained"] else {}

    def class_layers(self) -> list[ClassLayer]:
        return [
            ClassLayer(layer)
            for name, layer in self.net.named_modules()
            if "classifier" in name and isinstance(layer, nn.Conv2d)
            if layer.out_channels == self.num_classes and layer.bias is not None
        ]

    def forward(self, x: Tensor) -> Tensor:
        """Logits at the size of `x`."""
        if not x.is_floating_point():
            raise DataError(f"The model needs normalised images, not {x.dtype}. Set normalize.")
        output = self.net(x.expand(-1, 3, -1, -1))
        logits = output["out"] if "out" in output else output["logits"]
        if logits.shape[2:] != x.shape[2:]:
            logits = F.interpolate(logits, x.shape[2:], mode="bilinear")
        return logits

    def setup(self, stage: str) -> None:
        if not hasattr(self._data, "to_original"):
            raise DataError("Segmenter needs a SegmentationDataModule as the Trainer's datamodule.")

    def on_train_start(self) -> None:
        if self.weighted_loss:
            self.class_weights = self._data.class_weights.to(self.device)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        loss = self._summed_loss(self(x), y, self.class_weights)
        return self._share_of_step(loss, len(y), batch_idx)

    def predict_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> dict[int, Tensor]:
        """By each sample's index, the class of every pixel of its original image."""
        x, index = batch
        samples = zip(index.tolist(), self(x), strict=True)
        return {row: self._data.to_original(logits, row, "predict") for row, logits in samples}

    def _summed_loss(self, logits: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
        """The sum of each image's mean, in which void counts as 0."""
        ignored = self._data.ignore_index
        loss = F.cross_entropy(logits.float(), y, weights, ignore_index=ignored, reduction="sum")
        return loss / y[0].numel()

    def _evaluate(self, split: str, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        (x, y), data = batch, self._data
        logits = self(x)
        loss = self._summed_loss(logits, y) / len(y)
        self.log(f"{split}_loss", loss, batch_size=len(y), sync_dist=True)
        loader = getattr(self.trainer, f"{split}_dataloaders")
        step = next(loader.plan(trainer_run(self.trainer)).steps(0, batch_idx))
        for index, own_logits, target in zip(step.positions.tolist(), logits, y, strict=True):
            if data.eval_transform is None:
                predicted = data.to_original(own_logits, index, split)
                target = data.original_mask(index, split).to(self.device)
            else:
                predicted = own_logits.argmax(0)
            target = target.masked_fill(target == data.ignore_index, VOID)
            for metric in (self.miou, self.class_iou):
                metric.update(predicted[None], target[None])

    def _log_metrics(self, split: str) -> None:
        # The values are already those of all ranks, so averaging them changes nothing.
        self.log(f"{split}_miou", self.miou.compute(), prog_bar=True, sync_dist=True)
        log_by_class(self, f"{split}_iou", self.class_iou.compute())
        self.miou.reset()
        self.class_iou.reset()


def _network(name: str, pretrained: bool, num_classes: int) -> nn.Module:
    from torchvision import models

    if name in models.list_models(models.segmentation):
        weights = "DEFAULT" if pretrained else None
        return torchvision_model(name, num_classes=num_classes, weights_backbone=weights)
    from transformers import AutoConfig, AutoModelForSemanticSegmentation

    loader, settings = AutoModelForSemanticSegmentation, {"num_labels": num_classes}
    if name != SEGFORMER:
        return transformers_model(loader, name, pretrained, settings)
    if pretrained:
        raise DataError("For pretrained weights, name a SegFormer, such as 'nvidia/mit-b0'.")
    return loader.from_config(AutoConfig.for_model(name, **settings))
