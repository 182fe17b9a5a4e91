"""A detector from torchvision, from transformers or on a timm backbone, with its losses and mAP."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images.finish import NAMED_SCALES
from recipes.command_line.predictions import BoxWriter, ResultsByImage, from_all_ranks
from recipes.training import RecipeModel
from recipes.weights import ClassLayer, torchvision_model, transformers_model

Batch = tuple[list[Tensor], list[dict[str, Tensor]]]
_FAMILIES = ("fasterrcnn", "retinanet", "fcos")
_STRIDES = (8, 16, 32)
_PYRAMID_CHANNELS, _HEAD_WIDTH, _POOLED_SIDE = 64, 256, 7
# One pair for each stride, and one for the pooled level that the pyramid adds.
_ANCHOR_SIZES = ((16, 24), (32, 48), (64, 96), (160, 320))
_MOST_DETECTIONS = 100
_FEW_PROPOSALS = {
    "rpn_pre_nms_top_n_train": 300,
    "rpn_pre_nms_top_n_test": 300,
    "rpn_post_nms_top_n_train": 300,
    "rpn_post_nms_top_n_test": 200,
    "box_batch_size_per_image": 128,
    "box_positive_fraction": 0.5,
}


class Detector(RecipeModel):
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

    prediction_writer = BoxWriter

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
        usual_lr = 2e-4 if pretrained else 1e-3
        super().__init__(usual_lr if lr is None else lr, weight_decay, warmup)
        self.save_hyperparameters()
        self.hparams["lr"] = self.lr  # A checkpoint no longer says that it was pretrained.
        self.num_classes = checks.whole_number("num_classes", num_classes)
        self.net: Any = _network(network, pretrained, num_classes + 1, options or {})
        self._results: ResultsByImage = {}

    def forward(self, images: Sequence[Tensor], targets: Any = None) -> Any:
        """Losses in training, and otherwise each image's boxes, labels and scores."""
        if hasattr(self.net, "transform"):  # It would resize the images once more.
            sides = images[0].shape[1:]
            self.net.transform.min_size, self.net.transform.max_size = (min(sides),), max(sides)
        return self.net([image.expand(3, -1, -1) for image in images], targets)

    def class_layers(self) -> list[ClassLayer]:
        if isinstance(self.net, _TransformersDetector):
            return [
                ClassLayer(layer, after=layer.out_features - self.num_classes)
                for name, layer in self.net.named_modules()
                if isinstance(layer, nn.Linear) and ("class" in name or "score_head" in name)
            ]
        if hasattr(self.net, "roi_heads"):
            boxes = self.net.roi_heads.box_predictor
            return [ClassLayer(layer, before=1) for layer in (boxes.cls_score, boxes.bbox_pred)]
        head = self.net.head.classification_head
        return [ClassLayer(head.cls_logits, before=1, groups=head.num_anchors)]

    def setup(self, stage: str) -> None:
        if getattr(self._data, "target_format", None) != "torchvision":
            raise DataError("Detector needs boxes with target_format='torchvision'.")

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, targets = batch
        loss = torch.stack(list(self(images, targets).values())).sum() * len(images)
        return self._share_of_step(loss, len(images), batch_idx)

    def predict_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> ResultsByImage:
        """By each sample's index, its detections as COCO results."""
        x, index = batch
        return self._detect(list(x), list(index), "predict")

    def _evaluate(self, split: str, batch: Batch, batch_idx: int) -> None:
        self._results |= self._detect(batch[0], [own["image_id"] for own in batch[1]], split)

    def _detect(self, images: list[Tensor], rows: list[Tensor], split: str) -> ResultsByImage:
        results = {}
        for row, found in zip(map(int, rows), self(images), strict=True):
            kept = found["labels"] > 0
            boxes, labels, scores = (found[key][kept] for key in ("boxes", "labels", "scores"))
            results[row] = self._data.to_coco(row, boxes, labels, scores, split, "torchvision")
        return results

    def _log_metrics(self, split: str) -> None:
        results, self._results = from_all_ranks(self._results), {}
        for name, value in self._data.mean_average_precision(results, split).items():
            # Every rank has the same value, so averaging them changes nothing.
            self.log(f"{split}_{name}", value, prog_bar=name == "map", sync_dist=True)


def _network(name: str, pretrained: bool, num_classes: int, options: dict[str, Any]) -> nn.Module:
    """`num_classes` includes the background."""
    from torchvision import models

    known = [own for own in models.list_models(models.detection) if own.startswith(_FAMILIES)]
    if os.path.isdir(name) or ("/" in name and ":" not in name and not name.startswith("timm/")):
        return _TransformersDetector(name, pretrained, num_classes - 1, options)
    if name not in known:
        return _light_faster_rcnn(_Pyramid(name, pretrained, known), num_classes, options)
    arguments = {"num_classes": num_classes, **options}
    network = torchvision_model(name, weights_backbone=None, **arguments)
    if pretrained:
        # With weights, torchvision freezes layers, and a checkpoint would not fit the plain model.
        trained = torchvision_model(name, weights_backbone="IMAGENET1K_V2", **arguments)
        network.load_state_dict(trained.state_dict(), strict=False)
    return network


class _TransformersDetector(nn.Module):
    """DETR or one of its kin, which takes and gives what a torchvision detector does."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, pretrained: bool, num_classes: int, options: dict[str, Any]
    ) -> None:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        super().__init__()
        self.num_classes, settings = num_classes, options | {"num_labels": num_classes}
        self.model = transformers_model(AutoModelForObjectDetection, name, pretrained, settings)
        scale = NAMED_SCALES["imagenet"]
        with suppress(OSError, ValueError):  # A folder need not have a processor.
            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            own = processor.image_mean, processor.image_std
            scale = own if processor.do_normalize else NAMED_SCALES["unit"]
        for key, values in zip(("mean", "std"), scale, strict=True):
            self.register_buffer(key, torch.tensor(values)[:, None, None], persistent=False)

    def forward(self, images: list[Tensor], targets: Any = None) -> Any:
        from torchvision.ops import box_convert

        pixels = (torch.stack(images) - self.mean) / self.std
        sides = pixels.new_tensor([pixels.shape[3], pixels.shape[2]] * 2, dtype=torch.float32)
        if targets is not None:
            labels = []
            for own in targets:
                boxes = box_convert(own["boxes"] / sides, "xyxy", "cxcywh")
                labels.append({"class_labels": own["labels"] - 1, "boxes": boxes})
            return {"loss": self.model(pixel_values=pixels, labels=labels).loss}
        output = self.model(pixel_values=pixels)
        logits = output.logits.float()
        has_no_object = logits.shape[2] > self.num_classes
        chances = logits.softmax(2)[..., :-1] if has_no_object else logits.sigmoid()
        scores, best = chances.flatten(1).topk(min(_MOST_DETECTIONS, chances[0].numel()))
        boxes = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy") * sides
        count = self.num_classes
        return [
            {"boxes": own[found // count], "labels": found % count + 1, "scores": own_scores}
            for own, found, own_scores in zip(boxes, best, scores, strict=True)
        ]


class _Pyramid(nn.Module):
    """A feature pyramid on a timm model."""

    out_channels = _PYRAMID_CHANNELS

    def __init__(self, name: str, pretrained: bool, others: list[str]) -> None:
        import timm
        from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

        super().__init__()
        name = name.removeprefix("timm/")
        try:
            self.body: Any = timm.create_model(name, pretrained, features_only=True)
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"network={name!r} is none of {', '.join(others)}, and timm cannot load it as a "
                f"backbone: {error!s:.300}"
            ) from None
        stages: Any = self.body.feature_info
        is_channels_first = getattr(self.body, "output_fmt", "NCHW") == "NCHW"
        if tuple(stages.reduction()[-len(_STRIDES) :]) != _STRIDES or not is_channels_first:
            raise DataError(f"{name} is no convolutional network with strides of {_STRIDES}.")
        self.pyramid = FeaturePyramidNetwork(
            stages.channels()[-len(_STRIDES) :], self.out_channels, LastLevelMaxPool()
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        stages = self.body(x.contiguous(memory_format=torch.channels_last))[-len(_STRIDES) :]
        return self.pyramid(dict(zip(map(str, _STRIDES), stages, strict=True)))


def _light_faster_rcnn(backbone: _Pyramid, num_classes: int, options: dict[str, Any]) -> nn.Module:
    from torchvision.models.detection import faster_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    ratios = [(0.5, 1.0, 2.0)] * len(_ANCHOR_SIZES)
    scale = backbone.body.pretrained_cfg
    return faster_rcnn.FasterRCNN(
        backbone,
        image_mean=scale["mean"],
        image_std=scale["std"],
        rpn_anchor_generator=faster_rcnn.AnchorGenerator(_ANCHOR_SIZES, ratios),
        box_roi_pool=MultiScaleRoIAlign(list(map(str, _STRIDES)), _POOLED_SIDE, 2),
        box_head=faster_rcnn.TwoMLPHead(_PYRAMID_CHANNELS * _POOLED_SIDE**2, _HEAD_WIDTH),
        box_predictor=faster_rcnn.FastRCNNPredictor(_HEAD_WIDTH, num_classes),
        **(_FEW_PROPOSALS | options),
    )
