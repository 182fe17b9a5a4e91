"""What the detector and the segmenter share: their optimiser, their hooks, and torchvision."""

from typing import Any

import torch
from torch import nn

from datamodules.common import checks
from datamodules.errors import DataError
from recipes.checkpoints import RecipeModel
from recipes.schedule import with_schedule
from recipes.weight_decay import decay_groups
from recipes.window_loss import WindowLoss

_BATCH_NORM_MOMENTUM = 0.1


class DenseModel(RecipeModel):
    """Trains with AdamW. A subclass saves its hyperparameters, and supplies `_log_metrics`."""

    def __init__(
        self, pretrained: bool, lr: float | None, weight_decay: float, warmup: float
    ) -> None:
        super().__init__()
        if lr is None:
            lr = 2e-4 if pretrained else 1e-3
        self.lr = checks.number("lr", lr)
        self.weight_decay = checks.number("weight_decay", weight_decay)
        self.warmup = checks.number("warmup", warmup, below=1)
        self._train_loss = WindowLoss()

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(decay_groups(self, self.weight_decay), self.lr)
        return with_schedule(optimizer, self.trainer, self.warmup)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The checkpoint has the weights, so loading it must not download any.
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY].update(pretrained=False, lr=self.lr)

    def _log_metrics(self, split: str) -> None:
        raise NotImplementedError


def torchvision_model(name: str, **arguments: Any) -> nn.Module:
    from torchvision import models

    try:
        network = models.get_model(name, **arguments)
    except OSError as error:
        raise DataError(f"The weights of {name} cannot be downloaded ({error}).") from None
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):  # MobileNet's own lags hundreds of steps behind.
            module.momentum = _BATCH_NORM_MOMENTUM
    return network
