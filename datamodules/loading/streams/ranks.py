"""Keeping ranks in step when nobody knows how long their streams are."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.errors import DataError
from datamodules.loading.run import warn_accelerate_of_uneven_batches


@cache
def _cpu_group(world: Any) -> Any:
    """Talking over Gloo keeps the GPU out of it."""
    return dist.new_group(backend="gloo")


def from_all_ranks(number: int) -> list[int]:
    numbers = [torch.zeros((), dtype=torch.int64) for _ in range(dist.get_world_size())]
    dist.all_gather(numbers, torch.tensor(int(number)), group=_cpu_group(dist.group.WORLD))
    return [int(number) for number in numbers]


def from_rank_zero(value: Any) -> Any:
    objects = [value]
    dist.broadcast_object_list(objects, 0, _cpu_group(dist.group.WORLD), torch.device("cpu"))
    return objects[0]


def in_step(batches: Iterator[Any], training: bool, fresh: bool) -> Iterator[Any]:
    """This rank's batches. Once its own run out, ranks that have more hand it theirs.

    Fewer batches than there are ranks may be left at the end. Training goes without them, since
    a step needs every rank; in evaluation the ranks that hold them take one more step.
    """
    if not training:
        warn_accelerate_of_uneven_batches()
    while True:
        batch, holders = _share(batches)
        if len(holders) == dist.get_world_size():
            fresh = False
            yield batch
            continue
        if fresh and holders:
            raise DataError(
                f"The stream has {len(holders)} batches for {dist.get_world_size()} ranks, so a "
                "rank would get none. Lower batch_size, or use fewer devices."
            )
        if holders and training:
            rank_zero_warn(f"The stream's last {len(holders)} batches are too few for a step.")
        elif batch is not None:
            yield batch
        return


def _share(batches: Iterator[Any]) -> tuple[Any, list[int]]:
    """A batch for as many ranks as can have one, and which ranks those are."""
    rank, group = dist.get_rank(), _cpu_group(dist.group.WORLD)
    batch = next(batches, None)
    has = from_all_ranks(batch is not None)
    senders = [other for other, yes in enumerate(has) if yes]
    receivers = [other for other, yes in enumerate(has) if not yes]
    while receivers and senders:
        asked = senders[: len(receivers)]
        spare = next(batches, None) if rank in asked else None
        offers = from_all_ranks(spare is not None)
        for sender in asked:
            if not offers[sender]:
                senders.remove(sender)
                continue
            receiver, objects = receivers.pop(0), [spare]
            if rank == sender:
                dist.send_object_list(objects, receiver, group, device=torch.device("cpu"))
            elif rank == receiver:
                dist.recv_object_list(objects, sender, group, device=torch.device("cpu"))
                batch = objects[0]
    return batch, [other for other in range(len(has)) if other not in receivers]
