"""Gradient accumulation: how many batches make a step, and what each of them weighs."""

import math
from typing import Literal

import lightning as L

from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.loader import Loader

LrScaling = Literal["none", "sqrt", "linear"]


def accumulation_for(effective_batch_size: int, batch_size: int, devices: int) -> int:
    checks.whole_number("effective_batch_size", effective_batch_size)
    step = batch_size * devices
    if effective_batch_size % step:
        raise DataError(
            f"effective_batch_size {effective_batch_size} is not a multiple of batch_size "
            f"{batch_size} x {devices} devices. Change batch_size, or use "
            f"{math.ceil(effective_batch_size / step) * step}."
        )
    return effective_batch_size // step


def lr_multiplier(scaling: LrScaling, effective_batch_size: int, tuned_batch_size: int) -> float:
    ratio = effective_batch_size / tuned_batch_size
    return {"none": 1.0, "sqrt": math.sqrt(ratio), "linear": ratio}[scaling]


def loss_divisor(trainer: L.Trainer, batch_idx: int, batch_size: int) -> float:
    """Divide a batch's summed loss by this, and every sample of a step weighs the same.

    Lightning divides each loss by the full accumulation, in a short last window too.
    """
    if isinstance(trainer.train_dataloader, Loader):
        return trainer.train_dataloader.loss_divisor(batch_idx)
    # Another loader does not tell its batches' sizes ahead, only their number.
    accumulate = trainer.accumulate_grad_batches
    left = trainer.num_training_batches - (batch_idx - batch_idx % accumulate)
    return batch_size * min(left, accumulate) / accumulate
