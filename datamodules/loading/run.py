"""Where a loader runs: its rank, its device and its place in training."""

import os
import re
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities.model_helpers import is_overridden

from datamodules.errors import DataError
from datamodules.loading.lightning_internals import batches_done

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Run:
    """A snapshot, taken when a pass begins.

    Attributes:
        device: Where batches are finished. Lightning moves them on, if that is not its device.
        limit: The Trainer's number of training batches an epoch, once it is known.
        epoch: The Trainer's epoch, or None if the loader is to count its own passes.
        resumed_step: How many batches of this epoch a resumed Trainer has behind it.
        max_epochs: The Trainer's.
        model: The Trainer's module.
    """

    rank: int = 0
    world_size: int = 1
    ranks_on_node: int = 1
    device: torch.device = CPU
    accumulate: int = 1
    limit: int | None = None
    epoch: int | None = None
    resumed_step: int = 0
    max_epochs: int | None = None
    model: torch.nn.Module | None = None


def running(trainer: L.Trainer | None) -> L.Trainer | None:
    """The Trainer, if it is at work. A DataModule keeps its `trainer` after a run has ended."""
    return trainer if trainer and trainer.state.status == TrainerStatus.RUNNING else None


def distributed_ranks() -> tuple[int, int]:
    """This process's rank and the number of ranks, from `torch.distributed` if it is running."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def gather_from_all_ranks(own: Any, group: Any = None) -> list[Any]:
    """Every rank's value, in the order of the ranks. Each rank must call this."""
    values = [own] * distributed_ranks()[1]
    if len(values) > 1:
        dist.all_gather_object(values, own, group)
    return values


def global_seed() -> int | None:
    """The seed of `seed_everything`, if it was called."""
    seed = os.environ.get("PL_GLOBAL_SEED")
    return None if seed is None else int(seed)


def shared_seed(seed: int | None, trainer: L.Trainer | None) -> int | None:
    """Rank 0's seed. Ranks are often seeded apart, but they must deal from one shuffle."""
    seeds = [global_seed() if seed is None else seed]
    if trainer is not None:
        return trainer.strategy.broadcast(seeds[0])
    if seeds[0] is not None and distributed_ranks()[1] > 1:
        dist.broadcast_object_list(seeds)
    return seeds[0]


def plain_device(name: str | torch.device | None) -> torch.device:
    known = re.fullmatch(r"(cpu|cuda)(:\d+)?", str(name or "cpu"))
    if not known or (known[1] == "cuda" and not torch.cuda.is_available()):
        raise DataError(f"device must be 'cpu' or an available CUDA device, not {name!r}.")
    return torch.device(name or "cpu")


def plain_run(device: torch.device, accumulate: int) -> Run:
    rank, world_size = distributed_ranks()
    on_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size)) if world_size > 1 else 1
    return Run(rank, world_size, on_node, device, accumulate)


def warn_accelerate_of_uneven_batches() -> None:
    """Accelerate's default gather aborts or hangs on tensors whose sizes differ between ranks."""
    state = sys.modules.get("accelerate.state")
    if state is not None and state.is_initialized():
        warnings.warn(
            "Evaluation repeats no sample, so the ranks' last batches may differ in size or "
            "number. With Accelerate, collect the results in a list, and call gather_for_metrics "
            "on that list after the loop.",
            stacklevel=1,
        )


def trainer_run(trainer: L.Trainer) -> Run:
    shard = trainer.distributed_sampler_kwargs or {}
    device = trainer.strategy.root_device
    owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    # Such hooks expect the batch to be on the CPU still.
    if any(is_overridden(hook, owner) for hook in _TRANSFER_HOOKS for owner in owners):
        device = CPU
    limit, epoch, resumed_step = None, None, 0
    if trainer.state.fn == TrainerFn.FITTING:
        # Lightning only cuts the count for `overfit_batches`, so the epoch is frozen here.
        epoch = 0 if trainer.overfit_batches else trainer.current_epoch  # type: ignore[attr-defined]
        if trainer.training and trainer.num_training_batches != float("inf"):
            limit = int(trainer.num_training_batches)
        if trainer.train_dataloader is not None:
            resumed_step = batches_done(trainer)
    return Run(
        shard.get("rank", 0),
        shard.get("num_replicas", 1),
        trainer.num_devices,
        device if device.type == "cuda" else CPU,
        trainer.accumulate_grad_batches,
        limit,
        epoch,
        resumed_step,
        trainer.max_epochs,
        trainer.lightning_module,
    )
