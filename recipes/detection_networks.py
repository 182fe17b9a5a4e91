"""The networks of the detection recipe: torchvision's, and a light one on any timm backbone."""

from typing import Any

import torch
from torch import Tensor, nn

from datamodules.errors import DataError
from recipes.dense_model import torchvision_model

_FAMILIES = ("fasterrcnn", "retinanet", "fcos")
_STRIDES = (8, 16, 32)
_PYRAMID_CHANNELS, _HEAD_WIDTH, _POOLED_SIDE = 64, 256, 7
# One pair for each stride, and one for the pooled level that the pyramid adds.
_ANCHOR_SIZES = ((16, 24), (32, 48), (64, 96), (160, 320))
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
    if name not in known:
        return _light_faster_rcnn(_Pyramid(name, pretrained, known), num_classes, options)
    arguments = {"num_classes": num_classes, **options}
    network = torchvision_model(name, weights_backbone=None, **arguments)
    if pretrained:
        # With weights, torchvision freezes layers, and a checkpoint would not fit the plain model.
        trained = torchvision_model(name, weights_backbone="IMAGENET1K_V2", **arguments)
        network.load_state_dict(trained.state_dict(), strict=False)
    return network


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
