"""The learning-rate schedule of every recipe."""

import math
from functools import partial
from typing import Any, Literal

import lightning as L
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from datamodules.errors import DataError

Decay = Literal["cosine", "linear"]


def with_schedule(
    optimizer: Optimizer, trainer: L.Trainer, warmup: float, decay: Decay = "cosine"
) -> Any:
    """For `configure_optimizers`: warm up for the share `warmup` of all steps, then decay to 0."""
    total = trainer.estimated_stepping_batches
    if not 0 <= total < math.inf:
        raise DataError("The learning-rate schedule needs an end: set max_epochs or max_steps.")
    factor = partial(lr_factor, total=int(total), warmup_steps=round(warmup * total), decay=decay)
    # A plain function stays out of the checkpoint, where a partial would be pickled.
    scheduler = LambdaLR(optimizer, lambda step: factor(step))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def lr_factor(step: int, total: int, warmup_steps: int, decay: Decay = "cosine") -> float:
    if step < warmup_steps:
        return (step + 1) / (warmup_steps + 1)
    progress = min((step - warmup_steps) / max(total - warmup_steps, 1), 1)
    return 1 - progress if decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
