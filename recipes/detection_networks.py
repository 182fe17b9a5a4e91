"""The detection recipe's networks: torchvision's, transformers', and one on a timm backbone."""

import os
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.errors import DataError
from datamodules.images.finish import NAMED_SCALES
from recipes.dense_model import torchvision_model
from recipes.weights import ClassLayer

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


def detection_network(
    name: str, pretrained: bool, num_classes: int, options: dict[str, Any]
) -> nn.Module:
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


def class_layers_of(network: Any, num_classes: int) -> list[ClassLayer]:
    """`num_classes` leaves out the background."""
    if isinstance(network, _TransformersDetector):
        return [
            ClassLayer(layer, after=layer.out_features - num_classes)
            for name, layer in network.named_modules()
            if isinstance(layer, nn.Linear) and ("class" in name or "score_head" in name)
        ]
    if hasattr(network, "roi_heads"):
        predictor = network.roi_heads.box_predictor
        return [ClassLayer(layer, before=1) for layer in (predictor.cls_score, predictor.bbox_pred)]
    head = network.head.classification_head
    return [ClassLayer(head.cls_logits, before=1, groups=head.num_anchors)]


class _TransformersDetector(nn.Module):
    """DETR or one of its kin, which takes and gives what a torchvision detector does."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, pretrained: bool, num_classes: int, options: dict[str, Any]
    ) -> None:
        from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection

        super().__init__()
        local: dict[str, Any] = {"trust_remote_code": False}
        try:
            config = AutoConfig.from_pretrained(name, **options | local)
            config.num_labels = self.num_classes = num_classes
            self.model: Any = (
                AutoModelForObjectDetection.from_pretrained(
                    name, config=config, ignore_mismatched_sizes=True, **local
                ).train()
                if pretrained
                else AutoModelForObjectDetection.from_config(config, **local)
            )
        except (OSError, ValueError) as error:
            raise DataError(
                f"transformers cannot load network={name!r} for detection: {error!s:.300}"
            ) from None
        scale = NAMED_SCALES["imagenet"]
        with suppress(OSError, ValueError):  # A folder need not have a processor.
            processor = AutoImageProcessor.from_pretrained(name, **local)
            own = processor.image_mean, processor.image_std
            scale = own if processor.do_normalize else NAMED_SCALES["unit"]
        for key, values in zip(("mean", "std"), scale, strict=True):
            self.register_buffer(key, torch.tensor(values)[:, None, None], persistent=False)

    def forward(self, images: list[Tensor], targets: Any = None) -> Any:
        from torchvision.ops import box_convert

        pixels = (torch.stack(images) - self.mean) / self.std
        sides = pixels.new_tensor([pixels.shape[3], pixels.shape[2]] * 2, dtype=torch.float32)
        if targets is not None:
            labels = [
                {
                    "class_labels": own["labels"] - 1,
                    "boxes": box_convert(own["boxes"] / sides, "xyxy", "cxcywh"),
                }
                for own in targets
            ]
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
        try:
            self.body: Any = timm.create_model(
                name.removeprefix("timm/"), pretrained, features_only=True
            )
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
