"""An image classifier: a small network of our own, or any timm model."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.common import checks
from datamodules.errors import DataError
from recipes.classifier import Classifier
from recipes.small_net import FilterMuon, SmallNet
from recipes.training import Decay
from recipes.weights import ClassLayer

SMALL = "small"
# The DataModules' names for timm's evaluation views.
RESIZE_OF_CROP_MODE = {"center": "crop", "squash": "stretch", "border": "pad"}
# AdamW's learning rates in the small network, relative to that of its filters.
_BIAS_RATIO, _HEAD_RATIO = 0.125, 1.25


class ImageClassifier(Classifier):
    """Trains with warm-up and then decay, and reports accuracy and recall, or regression's errors.

    Args:
        num_classes: The number of outputs. The command line takes it from the data.
        network: "small", a network for CIFAR-size images, or the name of a timm model.
        pretrained: Start from timm's pretrained weights.
        widths: The channels of the small network's three stages.
        lr: The peak learning rate. By default 0.08 for the small network, which trains with Muon,
            and 0.001 for timm models, which train with AdamW.
        weight_decay: AdamW's decay of a timm model's weights.
        warmup: The share of all steps over which the learning rate rises.
        decay: How it then falls to zero.
        label_smoothing: The share of each label that is spread over all classes in training.
        weighted_loss: Weigh the training loss by the DataModule's `class_weights`.
        tta: Test-time augmentation: also average over the mirror image ("flip"), or over that and
            two one-pixel shifts ("shift").
        in_channels: The images' channels. The command line takes it from the data.
        multi_label: An image can have several classes. The command line takes it from the data.
        task: Whether the labels are classes or values. Likewise.
        num_outputs: The number of values to regress on, in place of `num_classes`. Likewise.
        ema: Evaluate, predict and export with a moving average of the weights that has this
            decay, such as 0.9998. The decay starts lower, so short runs work too. 0 for none.
        drop_path: The rate of stochastic depth, in a timm model that has it.
    """

    def __init__(
        self,
        num_classes: int,
        network: str = SMALL,
        pretrained: bool = False,
        widths: Sequence[int] = (32, 128, 128),
        lr: float | None = None,
        weight_decay: float = 0.05,
        warmup: float = 0.05,
        decay: Decay = "cosine",
        label_smoothing: float = 0.1,
        weighted_loss: bool = False,
        tta: Literal["none", "flip", "shift"] = "none",
        in_channels: int | None = None,
        multi_label: bool | None = None,
        task: Literal["classification", "regression"] | None = None,
        num_outputs: int | None = None,
        ema: float = 0.0,
        drop_path: float = 0.0,
    ) -> None:
        width = num_outputs or num_classes
        usual_lr = 0.08 if network == SMALL else 1e-3
        schedule = usual_lr if lr is None else lr, weight_decay, warmup, decay
        super().__init__(width, task, multi_label, label_smoothing, weighted_loss, *schedule)
        self.save_hyperparameters()
        self.tta = checks.one_of("tta", tta, ("none", "flip", "shift"))
        if network == SMALL and pretrained:
            raise DataError("The small network has no pretrained weights: name a timm network.")
        if checks.number("drop_path", drop_path, below=1) and network == SMALL:
            raise DataError("The small network has no drop_path: name a timm network.")
        if not widths or min(widths) < 1:
            raise DataError(f"widths must be a list of channel counts, not {widths!r}.")
        self.net: nn.Module = (
            SmallNet(width, in_channels or 3, widths)
            if network == SMALL
            else _timm_network(network, pretrained, width, in_channels or 3, drop_path)
        )
        self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        # As a part of the module, the average is saved and restored with the weights.
        self.average: Any = None
        if checks.number("ema", ema, below=1):
            from timm.utils import ModelEmaV3

            # Lightning warns of any module that is not in training mode when a run starts.
            self.average = ModelEmaV3(self.net, ema, use_warmup=True).requires_grad_(False).train()

    @property
    def pretrained_view(self) -> dict[str, Any]:
        """The data's arguments for the normalisation and the view that the weights expect."""
        if not self.hparams["pretrained"]:
            return {}
        config: Any = self.net.pretrained_cfg
        view = {"crop_pct": min(config["crop_pct"], 1.0), "interpolation": config["interpolation"]}
        if self.hparams["in_channels"] in (None, 1, 3):  # Other bands keep their own statistics.
            view["normalize"] = tuple(config["mean"]), tuple(config["std"])
        if config["interpolation"] != "bilinear":
            view["interpolation"] = "bicubic"  # It is also the nearest to Lanczos.
        if config.get("crop_mode") in ("squash", "border"):
            view["resize"] = RESIZE_OF_CROP_MODE[config["crop_mode"]]
        return view

    @property
    def evaluated_net(self) -> nn.Module:
        return self.net if self.average is None else self.average.module

    def class_layers(self) -> list[ClassLayer]:
        network: Any = self.net
        found = network.head if isinstance(network, SmallNet) else network.get_classifier()
        return list(map(ClassLayer, found if isinstance(found, tuple) else [found]))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        for name in ("extras", "views"):
            if getattr(self._data, name, None) and (name == "extras" or stage == "fit"):
                raise DataError(f"ImageClassifier takes one image alone. Leave {name} out.")

    def outputs(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise DataError(f"The model needs normalised images, not {x.dtype}. Set normalize.")
        return self.net(x) if self.training else self.evaluated_net(x)

    def evaluation_logits(self, x: Tensor) -> Tensor:
        plain = super().evaluation_logits
        if self.tta == "none":
            return plain(x)
        views = [x]
        if self.tta == "shift":
            padded = F.pad(x, (1, 1, 1, 1), mode="reflect")
            views += [padded[..., :-2, :-2], padded[..., 2:, 2:]]
        logits = [(plain(view).float() + plain(view.flip(3))) / 2 for view in views]
        return (logits[0] + torch.stack(logits[1:] or logits).mean(0)) / 2

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if isinstance(self.net, SmallNet) and self.global_step == 0 and batch_idx == 0:
            self.net.fit_whitening(batch[0])

    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        super().optimizer_step(*arguments, **options)
        if self.average is not None:
            self.average.update(self.net, self.global_step)

    def _new_optimizer(self, **options: Any) -> torch.optim.Optimizer:
        if not isinstance(self.net, SmallNet):
            return super()._new_optimizer(**options)
        learned = [parameter for parameter in self.net.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in learned if p.ndim == 4], "filter_momentum": 0.6},
            {"params": [p for p in learned if p.ndim < 2], "lr": self.lr * _BIAS_RATIO},
            {"params": [self.net.head.weight], "lr": self.lr * _HEAD_RATIO},
        ]
        return FilterMuon(groups, self.lr, betas=(0.85, 0.99), weight_decay=0)


def _timm_network(
    name: str, pretrained: bool, num_classes: int, in_channels: int, drop_path: float
) -> nn.Module:
    import timm

    name = name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise DataError(f"network must be 'small' or one of timm.list_models(), not {name!r}.")
    options: dict[str, Any] = {"drop_path_rate": drop_path} if drop_path else {}
    network = timm.create_model(
        name, pretrained, num_classes=num_classes, in_chans=in_channels, **options
    )
    patches: Any = getattr(network, "patch_embed", None)
    if getattr(patches, "strict_img_size", False) and (size := getattr(patches, "img_size", None)):
        patches.register_forward_pre_hook(partial(_refuse_other_size, name, tuple(size)))
    return network


def _refuse_other_size(name: str, size: tuple[int, ...], _: nn.Module, inputs: Any) -> None:
    if (given := tuple(inputs[0].shape[2:])) != size:
        raise DataError(f"{name} takes only images of size {size}, not {given}. Set image_size.")
