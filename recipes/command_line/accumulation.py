"""Gradient accumulation: how many batches make a step, and what each of them weighs."""

import math
from typing import Any, Literal

import lightning as L
from jsonargparse import ArgumentParser
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.loader import Loader

LrScaling = Literal["none", "sqrt", "linear"]


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--effective_batch_size",
        type=int | None,
        help="Samples in an optimiser step, over all devices. It sets the accumulation.",
    )
    parser.add_argument(
        "--lr_scaling",
        type=LrScaling,
        default="none",
        help="Scale the learning rate by effective_batch_size / lr_batch_size, or its root.",
    )
    parser.add_argument(
        "--lr_batch_size",
        type=int | None,
        help="The batch size that the learning rate is meant for. By default data.batch_size.",
    )


def apply_options(
    options: Any, trainer: L.Trainer, model: Any, batch_size: int | None, is_recorded: bool
) -> None:
    """Set the Trainer's accumulation and the model's learning rate, and print them.

    Args:
        is_recorded: The Trainer's accumulation is only what an earlier run came to use.
    """
    if not batch_size:
        if options.effective_batch_size or options.lr_scaling != "none":
            raise DataError("effective_batch_size and lr_scaling need data with a batch_size.")
        return
    devices = trainer.world_size
    if options.effective_batch_size is not None:
        needed = accumulation_for(options.effective_batch_size, batch_size, devices)
        if trainer.accumulate_grad_batches not in (1, needed):
            if not is_recorded:
                raise DataError("Give effective_batch_size or accumulate_grad_batches, not both.")
            rank_zero_warn(
                f"accumulate_grad_batches is {needed}, and not {trainer.accumulate_grad_batches} "
                "as in the config, so that effective_batch_size is met."
            )
        trainer.accumulate_grad_batches = needed
    batches = trainer.accumulate_grad_batches
    effective = batch_size * batches * devices
    line = f"batch x accumulation x devices: {batch_size} x {batches} x {devices} = {effective}"
    if options.lr_scaling != "none":
        if not isinstance(getattr(model, "lr", None), float):
            raise DataError("lr_scaling needs a model that keeps its learning rate in `lr`.")
        tuned = checks.optional_whole_number("lr_batch_size", options.lr_batch_size)
        model.lr *= lr_multiplier(options.lr_scaling, effective, tuned or batch_size)
        line += f", learning rate {model.lr:g}"
    if trainer.is_global_zero:
        print(line, flush=True)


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
